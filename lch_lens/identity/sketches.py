"""Sketches: a few numbers that change with every entry of a matrix, and with their order.

A checksum changes as much under rounding as under training. A sketch is linear, so rounding moves it only a little.
Each row is projected on a few fixed directions, and the rows of each group are summed with fixed multipliers.
"""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn

_ENTRIES_AT_ONCE = {"cpu": 2**18, "other": 2**26}
"""The most of one matrix that is widened at a time. On a CPU, a small copy stays in the cache."""
_FEWEST_CENTRED = 8
"""Shorter rows would lose too much with their means."""


@dataclass(frozen=True, eq=False)
class Sketch:
    """For each group of a matrix's rows, its sums and then its size, which is about the group's Frobenius norm."""

    numbers: Float[np.ndarray, "group number"]

    @property
    def sums(self) -> Float[np.ndarray, "group direction"]:
        """One for each direction."""
        return self.numbers[:, :-1].astype(np.float64)

    @property
    def centred_sums(self) -> Float[np.ndarray, "group direction"]:
        """Those that don't depend on the rows' means, which TransformerLens's processing takes out."""
        return self.sums[:, 1:]

    @property
    def sizes(self) -> Float[np.ndarray, " group"]:
        """What a difference in the sums is small or large beside."""
        return self.numbers[:, -1].astype(np.float64)

    def to_text(self) -> str:
        """Return it as JSON holds it."""
        return f"{len(self.numbers)}:{base64.b64encode(self.numbers.astype('<f4').tobytes()).decode()}"

    @classmethod
    def from_text(cls, text: str) -> Sketch:
        """Undo `to_text`."""
        n_groups, _, content = text.partition(":")
        return cls(np.frombuffer(base64.b64decode(content), "<f4").reshape(int(n_groups), -1))


def root_mean_square(sums: Float[np.ndarray, "group direction"]) -> Float[np.ndarray, " group"]:
    """Return the size of each group's sums, or of a difference between them."""
    return np.sqrt(np.square(sums).mean(axis=-1))


class Sketcher:
    """Makes sketches on the matrices' own devices, and brings them all to the host at once."""

    def __init__(self, n_directions: int, *, widen: bool = True) -> None:
        """Without `widen`, half precision is projected as it is. That is quicker, but machines round it differently."""
        self._widen = widen
        self._n_directions = n_directions
        self._multipliers: dict[tuple[str, int, torch.device], Tensor] = {}

    def __call__(self, matrix: Float[Tensor, "row column"], n_groups: int) -> Float[Tensor, "group number"]:
        """Return the numbers of a sketch. Row `i` is in the group `i % n_groups`."""
        n_rows, n_columns = matrix.shape
        directions = self._fixed("columns", n_columns, matrix.device)
        # On a CPU, the product is quicker with the few directions on its left.
        if not self._widen and matrix.dtype in (torch.bfloat16, torch.float16):
            projected = (directions.to(matrix.dtype) @ matrix.T).float()
        else:
            rows_at_once = max(1, _ENTRIES_AT_ONCE["cpu" if matrix.is_cpu else "other"] // n_columns)
            projected = torch.cat([directions @ piece.float().T for piece in matrix.split(rows_at_once)], dim=1)
        terms = projected * self._fixed("rows", n_rows, matrix.device)
        if n_rows % n_groups:
            terms = nn.functional.pad(terms, (0, -n_rows % n_groups))
        terms = terms.view(self._n_directions, -1, n_groups)
        sizes = torch.linalg.vector_norm(terms, dim=(0, 1)) / self._n_directions**0.5
        return torch.cat([terms.sum(dim=1).T, sizes[:, None]], dim=1)

    def _fixed(self, axis: str, length: int, device: torch.device) -> Float[Tensor, "direction length"]:
        """Return numbers of either sign, near one in size. They come from a hash, which no release can change."""
        if (axis, length, device) not in self._multipliers:
            content = hashlib.shake_128(axis.encode()).digest(length * self._n_directions)
            uniform = (np.frombuffer(content, np.uint8).reshape(length, -1) - 127.5) / 127.5
            values = 0.75 * np.sign(uniform) + 0.5 * uniform
            if axis == "columns" and length >= _FEWEST_CENTRED:
                values[:, 1:] -= values[:, 1:].mean(axis=0)
            self._multipliers[axis, length, device] = torch.from_numpy(values.T.astype(np.float32, "C")).to(device)
        return self._multipliers[axis, length, device]


def on_host(numbers: Sequence[Float[Tensor, "group number"]]) -> list[Sketch]:
    """Return what a `Sketcher` gave, with one wait for the device."""
    if not numbers:
        return []
    joined = torch.cat([each.to(numbers[0].device) for each in numbers]).cpu().numpy()
    ends = np.cumsum([len(each) for each in numbers])
    return [Sketch(part) for part in np.split(np.nan_to_num(joined), ends[:-1])]
