"""Sketches: a few numbers that stand for a matrix, and change with every one of its entries and with their order.

A checksum changes as much under rounding as under training. A sketch is linear in the matrix, so rounding moves it
only a little. To make one, each row is projected on a few fixed directions, and each projection is multiplied by a
fixed number that depends on the row's index. The rows are dealt into groups, and each group's terms are summed for
each direction. A group's size, about its Frobenius norm, is kept as the scale against which those sums are compared.
"""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn

# The most entries of a matrix that are converted to float32 at a time. On a CPU, a small copy stays in the cache.
_ENTRIES_AT_ONCE_ON_CPU = 2**18
_ENTRIES_AT_ONCE_ELSEWHERE = 2**26
_SHORTEST_CENTRED_ROW = 8
"""A shorter row would lose too much of its information if its mean were ignored."""
_MIDDLE_BYTE = 127.5


@dataclass(frozen=True, eq=False)
class Sketch:
    """A matrix's sketch, in NumPy."""

    numbers: Float[np.ndarray, "group number"]
    """For each group of the matrix's rows, its sum in each direction and then its size."""

    @property
    def sums(self) -> Float[np.ndarray, "group direction"]:
        """For each group of the matrix's rows, a weighted sum of their projections on each fixed direction.

        Two matrices are compared by these sums.
        """
        return self.numbers[:, :-1].astype(np.float64)

    @property
    def centred_sums(self) -> Float[np.ndarray, "group direction"]:
        """The sums without the first direction, which is the only one that depends on each row's mean.

        TransformerLens's weight processing subtracts those means, so processed and plain models are compared by these.
        """
        return self.sums[:, 1:]

    @property
    def sizes(self) -> Float[np.ndarray, " group"]:
        """Roughly the Frobenius norm of each group of the matrix's rows. Differences are judged as a share of this."""
        return self.numbers[:, -1].astype(np.float64)

    def to_text(self) -> str:
        """Return the sketch as a short string for JSON: the number of groups, a colon, and its float32s in base64."""
        content = base64.b64encode(self.numbers.astype("<f4").tobytes()).decode()
        return f"{len(self.numbers)}:{content}"

    @classmethod
    def from_text(cls, text: str) -> Sketch:
        """Return the sketch in a string that `to_text` made."""
        n_groups, _, content = text.partition(":")
        numbers = np.frombuffer(base64.b64decode(content), "<f4")
        return cls(numbers.reshape(int(n_groups), -1))


def root_mean_square(sums: Float[np.ndarray, "group direction"]) -> Float[np.ndarray, " group"]:
    """Return one magnitude for each group of rows in a sketch, or in a difference of two, to compare with a limit."""
    return np.sqrt(np.square(sums).mean(axis=-1))


class Sketcher:
    """Computes the numbers of sketches on each matrix's own device. `fetch_sketches` then makes `Sketch`es of them.

    Args:
        n_directions: How many directions each row is projected on.
        widen: Project a half-precision matrix in float32. Without that it is quicker, but machines round it
            differently, so the result can only be compared with one from the same machine.
    """

    def __init__(self, n_directions: int, *, widen: bool = True) -> None:
        self._n_directions = n_directions
        self._widen = widen
        self._cached_weights: dict[tuple[str, int, torch.device], Tensor] = {}

    def __call__(self, matrix: Float[Tensor, "row column"], n_groups: int) -> Float[Tensor, "group number"]:
        """Return a matrix's sketch as a tensor on its device, with the matrix's row `i` in group `i % n_groups`.

        Each group gets a weighted sum of its rows' projections on each fixed direction, and last its approximate norm.
        """
        n_rows = len(matrix)
        terms = self._project(matrix) * self._fixed_weights("rows", n_rows, matrix.device)
        n_missing_rows = -n_rows % n_groups
        if n_missing_rows:
            terms = nn.functional.pad(terms, (0, n_missing_rows))
        terms = terms.view(self._n_directions, -1, n_groups)
        sums = terms.sum(dim=1).T
        sizes = torch.linalg.vector_norm(terms, dim=(0, 1)) / self._n_directions**0.5
        return torch.cat([sums, sizes[:, None]], dim=1)

    def _project(self, matrix: Float[Tensor, "row column"]) -> Float[Tensor, "direction row"]:
        """Return each row's projections on a few fixed directions, as float32. A large matrix is never copied whole.

        Without `widen`, a half-precision matrix is multiplied in its own dtype, which is quicker.
        """
        n_columns = matrix.shape[1]
        directions = self._fixed_weights("columns", n_columns, matrix.device)
        # On a CPU, the product is quicker with the few directions on its left.
        if not self._widen and matrix.dtype in (torch.bfloat16, torch.float16):
            return (directions.to(matrix.dtype) @ matrix.T).float()
        entries_at_once = _ENTRIES_AT_ONCE_ON_CPU if matrix.is_cpu else _ENTRIES_AT_ONCE_ELSEWHERE
        pieces = matrix.split(max(1, entries_at_once // n_columns))
        return torch.cat([directions @ piece.float().T for piece in pieces], dim=1)

    def _fixed_weights(
        self, axis: Literal["rows", "columns"], length: int, device: torch.device
    ) -> Float[Tensor, "direction length"]:
        """Return the pseudo-random numbers by which a sketch weighs a matrix's columns, or its rows, in each direction.

        They come from a hash and not from a random generator, so that no release of torch or NumPy can change them
        and spoil saved sketches.
        """
        key = (axis, length, device)
        if key not in self._cached_weights:
            content = hashlib.shake_128(axis.encode()).digest(length * self._n_directions)
            random_bytes = np.frombuffer(content, np.uint8).reshape(length, -1)
            uniform = (random_bytes - _MIDDLE_BYTE) / _MIDDLE_BYTE
            # Each is 0.75 to 1.25 in size, of either sign. One near zero would hide a row or a column.
            weights = 0.75 * np.sign(uniform) + 0.5 * uniform
            if axis == "columns" and length >= _SHORTEST_CENTRED_ROW:
                # Every direction but the first sums to zero, so that it ignores a row's mean.
                weights[:, 1:] -= weights[:, 1:].mean(axis=0)
            self._cached_weights[key] = torch.from_numpy(weights.T.astype(np.float32, "C")).to(device)
        return self._cached_weights[key]


def fetch_sketches(numbers: Sequence[Float[Tensor, "group number"]]) -> list[Sketch]:
    """Return a `Sketch` for each tensor that a `Sketcher` gave. All are copied at once, to wait for a GPU only once."""
    if not numbers:
        return []
    device = numbers[0].device
    joined = torch.cat([tensor.to(device) for tensor in numbers]).cpu().numpy()
    finite = np.nan_to_num(joined)  # A NaN would differ even from itself.
    ends = np.cumsum([len(tensor) for tensor in numbers])
    return [Sketch(part) for part in np.split(finite, ends[:-1])]
