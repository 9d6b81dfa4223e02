"""Which threads' passes a block of ours follows."""

from __future__ import annotations

import sys
import threading
import traceback
from collections.abc import Iterable

from lch_lens.errors import CentroidError
from lch_lens.models.anatomy import Anatomy
from lch_lens.models.unhooked_calls import is_untapped


def acts_here(thread: int | None) -> bool:
    """Return whether what belongs to a thread, or with None to every thread, acts in this one."""
    return not is_untapped() if thread is None else thread == threading.get_ident()


def refuse_if_still_running(threads: Iterable[threading.Thread], anatomy: Anatomy) -> None:
    """Refuse a call of the model that outlives the block in which it began."""
    for thread in threads:
        thread.join(0.2)  # A streamer's last token comes just before its thread ends.
        frame = sys._current_frames().get(thread.ident or 0)
        callers = [] if frame is None else [each.f_locals.get("self") for each, _ in traceback.walk_stack(frame)]
        if any(caller is anatomy.model or caller is anatomy.root for caller in callers):
            raise CentroidError(
                "Another thread is still running the model as this block ends, so the rest of its output would be "
                "unedited. Read the stream, or join the thread, inside the block."
            )
