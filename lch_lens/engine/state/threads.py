"""Refusing to end a `with` block of edits while another thread is still running the model.

Streaming generates in a second thread, so `knockout`, `only` and `steer` edit the passes of every thread. If such a
block ended in the middle of a generation, the remaining tokens would come from the unedited model without any sign.

As the block ends, each thread that may be using the model gets a moment to finish. One that is still alive after that
counts as running the model if any of these holds:

- it is inside a call of the model, or began one during the wait, as hooks on the model show;
- it was made to run a method of the model, as `Thread(target=model.generate)` is;
- it made the latest pass, and the key-value cache that this pass was given still exists, so another step may follow.

The idle worker of a thread pool is none of these. Nor, which is the limit of this check, is a generation that was
started through another function, and that stands still for the whole wait before any pass that is given a cache.
"""

from __future__ import annotations

import gc
import threading
import weakref
from contextlib import ExitStack
from functools import partial

from lch_lens.engine.taps import RunningCalls
from lch_lens.errors import CentroidError
from lch_lens.models.anatomy import Anatomy
from lch_lens.models.kv_cache import first_keys
from lch_lens.models.model_input import PassMarkers

_SECONDS_TO_FINISH = 0.2
"""A streamer hands over its last token just before its thread ends, so the block may end slightly before the thread."""


class ThreadWatch:
    """Watches other threads' use of a model for the length of one `with` block."""

    def __init__(self, anatomy: Anatomy, markers: PassMarkers, stack: ExitStack) -> None:
        """Watch other threads' calls of the model until `stack` closes, so that edits don't end in mid-generation."""
        self._anatomy = anatomy
        self._threads_before_block = set(threading.enumerate())
        # A pass that calls `forward` directly skips the root's hooks, but still goes through the marked modules.
        modules = {anatomy.root, *(module for module, _ in markers.entries)}
        self._calls = RunningCalls(stack, modules, every_thread=True)
        self._other_threads_cache: weakref.ref[object] | None = None

    def refuse_running_threads(self, latest_thread: threading.Thread) -> None:
        """Refuse to end a `with` block of edits while another thread runs the model, which would go on unedited.

        Call this while the edits are still on.

        Args:
            latest_thread: The thread of the latest pass. Non-daemon threads that began in the block count too.
        """
        new_threads = {thread for thread in threading.enumerate() if thread.is_alive() and not thread.daemon}
        new_threads -= self._threads_before_block
        for thread in {*new_threads, latest_thread} - {threading.current_thread()}:
            if self._is_running_after_wait(thread):
                raise _still_running_error()

    def _is_running_after_wait(self, thread: threading.Thread) -> bool:
        """Give a thread a moment to finish, and return whether it is still using the model after that."""
        n_calls_before = self._calls.n_begun(thread)
        thread.join(_SECONDS_TO_FINISH)
        if not thread.is_alive():
            return False
        began_another_call = self._calls.n_begun(thread) > n_calls_before
        return self._calls.is_inside(thread) or began_another_call or self._runs_a_method_of_the_model(thread)

    def _runs_a_method_of_the_model(self, thread: threading.Thread) -> bool:
        """Return whether a thread's `target` is the model or its method, to catch one that is yet to begin a pass."""
        target = getattr(thread, "_target", None)
        while isinstance(target, partial):
            target = target.func
        owner = getattr(target, "__self__", target)
        return owner is self._anatomy.model or owner is self._anatomy.root

    def note_latest_cache(self, latest_thread: threading.Thread, kv_cache: object) -> None:
        """Weakly keep the key-value cache of another live thread's pass. While it exists, generation may go on."""
        if kv_cache is None or latest_thread is threading.current_thread() or not latest_thread.is_alive():
            return
        # Older models take their cache as nested tuples, which allow no weak reference. Their keys do.
        referent = first_keys(kv_cache) if isinstance(kv_cache, tuple | list) else kv_cache
        if referent is not None:
            self._other_threads_cache = weakref.ref(referent)

    def refuse_paused_generation(self) -> None:
        """Refuse to end the edits if another thread's key-value cache still exists, as between steps of a generation.

        Call this after the `with` block has let go of its own references to the cache.
        """
        if self._other_threads_cache is None or self._other_threads_cache() is None:
            return
        gc.collect()  # A reference cycle may be all that is left of a finished generation.
        if self._other_threads_cache() is not None:
            raise _still_running_error()


def _still_running_error() -> CentroidError:
    """Return the error for a `with` block of edits that ends before another thread has finished with the model."""
    return CentroidError(
        "Another thread is still running the model as this block ends, so the rest of its output would be "
        "unedited. Read the stream, or join the thread, inside the block."
    )
