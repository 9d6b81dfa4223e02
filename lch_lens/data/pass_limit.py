"""`PassLimit`: running a batch in parts that fit in memory.

A batch is cut into parts by its number of tokens. If a part runs out of memory, it is run again in halves, and later
parts are no larger than those. Each process of a job does that on its own: the batches that the processes share among
them stay as they were, so they need no word with each other.
"""

from __future__ import annotations

import gc
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

import torch

from lch_lens.errors import CentroidError, is_out_of_memory

Result = TypeVar("Result")

USUAL_REMEDY = 'Use shorter inputs, or load the model over more devices with device_map="auto".'


class DoesNotFit(CentroidError, torch.OutOfMemoryError):
    """Memory ran out, and no smaller batch can be tried. It is torch's error too, for programs that catch that."""


class Part(NamedTuple):
    """Some consecutive examples of a batch, which are to be run together."""

    rows: slice
    copies: int
    """How many copies of them one pass may hold."""


class PassLimit:
    """The most tokens that one pass of a call may hold. It is halved each time that memory runs out.

    Args:
        most_tokens: The limit to start with. Padding counts, and a pass always holds at least one example.
        is_fixed: Whether the user chose the batches, which are then run as they are.
        remedy: What the user can do if a single example doesn't fit.
    """

    def __init__(self, most_tokens: float = math.inf, *, is_fixed: bool = False, remedy: str = USUAL_REMEDY) -> None:
        self._most_tokens = math.inf if is_fixed else most_tokens
        self.is_fixed = is_fixed
        self._remedy = remedy
        self.has_run_out = False
        """Whether memory has run out in this call, after which nothing should be cached for speed."""

    def lower_to(self, most_tokens: float) -> None:
        """Allow no more than so many tokens in a pass, unless batches are to be run whole for as long as they fit."""
        if math.isfinite(self._most_tokens):
            self._most_tokens = min(self._most_tokens, most_tokens)

    def map(self, work: Callable[[Part], Result], lengths: Sequence[int], room: int = 1) -> Iterator[Result]:
        """Yield the result of `work` on each part of a batch, in order. Usually the only part is the whole batch.

        Args:
            work: Runs a part. It may be broken off and called again, so it must add to no totals: its caller does that.
            lengths: Each example's number of tokens.
            room: How many rows a pass should have, if a smaller batch can fill it with copies of itself.
        """
        start = 0
        while start < len(lengths):
            part = self._next_part(lengths, start, room)
            try:
                results = [work(part)]
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                self._halve(lengths[part.rows], part.copies, error)
            else:
                yield results.pop()  # No name here keeps the result in memory during the next pass.
                start = part.rows.stop
                continue
            gc.collect()  # The error is gone, but the failed pass's tensors may be held in cycles.

    def _next_part(self, lengths: Sequence[int], start: int, room: int) -> Part:
        """Return the most examples from `start` on that are within the limit when padded, and how many copies are."""
        longest = lengths[start]
        stop = start + 1
        while stop < len(lengths) and (stop + 1 - start) * max(longest, lengths[stop]) <= self._most_tokens:
            longest = max(longest, lengths[stop])
            stop += 1
        n_rows = int(min(room, self._most_tokens / longest))
        return Part(slice(start, stop), copies=max(1, n_rows // (stop - start)))

    def _halve(self, lengths: Sequence[int], copies: int, error: Exception) -> None:
        """Lower the limit to half of a pass that ran out of memory. Refuse if that pass can't be made smaller."""
        n_rows = copies * len(lengths)
        if n_rows == 1:
            raise self._refusal("A single example", error) from error
        if self.is_fixed:
            raise DoesNotFit(
                f"A batch of {n_rows} ran out of memory. Pass a smaller batch_size (--batch-size).\n{error}"
            ) from error
        self._most_tokens = math.ceil(n_rows / 2) * max(lengths)
        self.has_run_out = True

    @contextmanager
    def refusing(self) -> Iterator[None]:
        """Give the remedy if memory runs out in the `with` block, in a step that has no batch to halve."""
        try:
            yield
        except RuntimeError as error:
            if isinstance(error, DoesNotFit) or not is_out_of_memory(error):
                raise
            raise self._refusal("A step that has no batch to halve", error) from error

    def _refusal(self, step: str, error: Exception) -> DoesNotFit:
        """Return the error for a step that can't be made smaller. It ends with torch's account of the memory."""
        if isinstance(error, DoesNotFit):
            return DoesNotFit(*error.args)
        return DoesNotFit(f"{step} ran out of memory. {self._remedy}\n{error}")
