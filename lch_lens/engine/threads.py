"""Which threads' passes a block of ours follows."""

from __future__ import annotations

import sys
import threading
import traceback
from collections.abc import Iterable

from lch_lens.calls import warn
from lch_lens.models.sites import is_untapped


def acts_here(thread: int | None) -> bool:
    """Return whether what belongs to a thread, or with None to every thread, acts in this one."""
    return not is_untapped() if thread is None else thread == threading.get_ident()


def warn_if_still_running(threads: Iterable[threading.Thread]) -> None:
    """Point out a `generate` that outlives the block in which it began."""
    for thread in threads:
        thread.join(0.2)  # A streamer's last token comes just before its thread ends.
        frame = sys._current_frames().get(thread.ident or 0)
        callers = [] if frame is None else [each.f_code.co_name for each, _ in traceback.walk_stack(frame)]
        if any(name.startswith(("generate", "forward")) for name in callers):
            warn(
                "Another thread is still running the model as this block ends, so the rest of its output is unedited. "
                "Read the stream, or join the thread, inside the block."
            )
