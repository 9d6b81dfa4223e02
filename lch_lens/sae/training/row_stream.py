"""Training batches in an order that depends on the seed alone, and that can be entered at any step.

Rows are taken from their source in one fixed order until they fill a buffer, which is shuffled and served in batches.
When the source ends, the next epoch starts. A place in that stream is three numbers, so a resumed run refills one
buffer and goes on with the very same batch.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from lch_lens.errors import DataError
from lch_lens.sae.training.row_sources import RowSource

RowsByKind = list[Float[Tensor, "row d"]]
"""Centroids, and after them the same tokens' activations if a second SAE is trained on those."""


@dataclass
class StreamPlace:
    """Where a stream's next batch is. A checkpoint stores these fields."""

    epoch: int = 0
    """How many times the whole data has been served."""
    cursor: int = 0
    """The row source's cursor at the start of the current buffer."""
    batch: int = 0
    """How many batches of that buffer have been served."""
    in_runs: bool = True
    """Whether the cursor is in the order that reads a store in runs. In older checkpoints it isn't."""

    def next_epoch(self) -> StreamPlace:
        """Return the place of the next epoch's first batch."""
        return StreamPlace(epoch=self.epoch + 1, in_runs=self.in_runs)


class RowStream:
    """An endless stream of shuffled batches from a source of rows.

    Args:
        source: The rows.
        place: Where to start.
        buffer_size: The buffer is full once it has at least this many rows.
        batch_size: Rows in a batch.
        seed: Decides how each buffer is shuffled.
    """

    def __init__(self, source: RowSource, place: StreamPlace, buffer_size: int, batch_size: int, seed: int) -> None:
        self.place = place
        self.buffer: RowsByKind = []
        self.source = source
        self._buffer_size = buffer_size
        self._batch_size = batch_size
        self._seed = seed
        self._chunks = source.training(place.cursor, in_runs=place.in_runs)
        self._cursor_after_buffer = place.cursor
        self._fill_buffer()

    def __next__(self) -> RowsByKind:
        """Return the next training batch, and advance `place`, which a checkpoint records to resume from."""
        if self.place.batch == len(self._batch_indices):
            self._start_next_buffer()
        indices = self._batch_indices[self.place.batch]
        self.place.batch += 1
        return [rows[indices] for rows in self.buffer]

    def buffer_statistic(self) -> float:
        """Return the standard deviation of the lengths of the buffer's centroids.

        A checkpoint records it, so that a resumed run can tell whether it has refilled the buffer with the same rows.
        """
        centroids = self.buffer[0]
        lengths = centroids.norm(dim=1, dtype=torch.promote_types(centroids.dtype, torch.float32))
        return float(lengths.std())

    def _start_next_buffer(self) -> None:
        """Move on from a buffer that is used up. One that holds all the data is only reshuffled, and not recomputed."""
        holds_all_data = self.place.cursor == 0 and len(self.buffer[0]) < self._buffer_size
        if holds_all_data:
            self.place = self.place.next_epoch()
            self._shuffle()
        else:
            self.place = replace(self.place, cursor=self._cursor_after_buffer, batch=0)
            self._fill_buffer()

    def _fill_buffer(self) -> None:
        """Replace the buffer with the source's next rows, and shuffle it. If none are left, start the next epoch."""
        self.buffer = []  # The old rows are freed first, so that two buffers are never held.
        parts: list[RowsByKind] = []
        n_rows = 0
        for rows, next_cursor in self._chunks:
            self._cursor_after_buffer = next_cursor
            parts.append([*rows.centroids, *rows.activations])
            n_rows += len(rows.example)
            if n_rows >= self._buffer_size:
                break
        if n_rows > 0:
            self.buffer = [torch.cat(parts_of_kind) for parts_of_kind in zip(*parts, strict=True)]
            self._shuffle()
        elif self.place.cursor == 0:
            raise DataError(
                "The data gives no rows to train on. A text's first token gives none. Pass more, or longer, "
                "examples, or prepend_bos=True."
            )
        else:
            self.place = self.place.next_epoch()
            self._chunks = self.source.training(0, in_runs=self.place.in_runs)
            self._fill_buffer()

    def _shuffle(self) -> None:
        """Deal the buffer's rows into batches. The seed and `place` fix the order, so resuming repeats it."""
        n_rows = len(self.buffer[0])
        # NumPy ignores trailing zeros in a seed, so without the 1 the first buffer would repeat the source's shuffle.
        generator = np.random.default_rng([self._seed, self.place.epoch, self.place.cursor, 1])
        n_batches = math.ceil(n_rows / self._batch_size)
        # `resize` repeats its input, so a short last batch is filled up with rows of the first.
        indices = np.resize(generator.permutation(n_rows), (n_batches, self._batch_size))
        self._batch_indices = torch.from_numpy(indices).to(self.buffer[0].device)
