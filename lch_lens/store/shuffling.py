"""A random order of a store's rows that is quick to read.

Rows that are drawn one by one each cost a visit to a shard, and to the disk. So the rows are cut into *runs* of
consecutive ones, and the runs are shuffled and dealt into *windows*. A window is read at once, and its rows are
shuffled together. It has about 2,000 runs from all over the store, so a batch has few rows from any one text.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import torch
from jaxtyping import Int
from torch import Tensor

WINDOW_BYTES = 2**28
RUNS_IN_A_WINDOW = 2048


class Windows:
    """The windows in which some rows are shuffled and read. Each row takes `row_bytes` of memory."""

    def __init__(self, n_rows: int, row_bytes: int) -> None:
        self._n_rows = n_rows
        most_rows = max(1, WINDOW_BYTES // row_bytes)
        self._run_length = max(1, most_rows // RUNS_IN_A_WINDOW)
        self.count = max(1, math.ceil(n_rows / most_rows))
        """How many windows there are. They are of equal size, so that the last is as well mixed as the others."""

    def _ends(self) -> list[int]:
        """Return the place, in the shuffled order, at which each window ends."""
        return [self._n_rows * (window + 1) // self.count for window in range(self.count)]

    def shuffled(self, permutation: Callable[[int], Int[Tensor, " place"]]) -> Int[Tensor, " row"]:
        """Return the rows' numbers in a random order. `permutation(n)` draws an order of `n` things.

        Rows that all fit in one window need no runs, and get the order that `permutation` draws for them.
        """
        if self.count == 1:
            return permutation(self._n_rows)
        run_starts = permutation(math.ceil(self._n_rows / self._run_length)) * self._run_length
        rows = (run_starts[:, None] + torch.arange(self._run_length, device="cpu")).flatten()
        rows = rows[rows < self._n_rows]  # The store's last run may be short.
        for window in rows.tensor_split(self._ends()[:-1]):
            window.copy_(window[permutation(len(window))])
        return rows

    def reads(self, batch_size: int, start: int = 0) -> Iterator[slice]:
        """Yield the stretches of the shuffled order to read at once, from `start` on: windows, as whole batches."""
        for end in self._ends():
            if end > start:
                stop = start + batch_size * math.ceil((end - start) / batch_size)
                yield slice(start, stop)
                start = stop
