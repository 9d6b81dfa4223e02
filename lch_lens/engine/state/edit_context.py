"""`EditContext`: what `knockout`, `steer` and every other edit return. It can be entered any number of times."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, ContextDecorator
from types import TracebackType
from typing import TypeVar

from lch_lens.errors import CentroidError
from lch_lens.models.anatomy import Anatomy

Given = TypeVar("Given")


class EditContext(AbstractContextManager[Given], ContextDecorator):
    """An edit of one model, which is on inside a `with` block. Each entry starts afresh.

    Args:
        anatomy: The anatomy of the model that is edited.
        new_block: Returns a context that puts the edit on once. It is called at each entry, so what is costly, such as
            a baseline, is computed beforehand.
        counts_from_end: Whether it chooses positions from the end of each pass. One pass over a prompt and its reply
            then isn't edited as the steps of `generate` are.
    """

    def __init__(
        self, anatomy: Anatomy, new_block: Callable[[], AbstractContextManager[Given]], *, counts_from_end: bool = False
    ) -> None:
        self.anatomy = anatomy
        self.counts_from_end = counts_from_end
        self._new_block = new_block
        self._open_block: AbstractContextManager[Given] | None = None

    @property
    def is_entered(self) -> bool:
        """Whether the edit is on now."""
        return self._open_block is not None

    def __enter__(self) -> Given:
        if self.is_entered:
            raise CentroidError("This edit is already on. Leave its `with` block first; to apply it twice, make two.")
        block = self._new_block()
        given = block.__enter__()
        self._open_block = block
        return given

    def __exit__(
        self, error_type: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool | None:
        block = self._open_block
        self._open_block = None
        return None if block is None else block.__exit__(error_type, error, traceback)
