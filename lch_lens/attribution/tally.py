"""Running means of scores."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from lch_lens.errors import CentroidError


@dataclass(frozen=True)
class Rows:
    """Some of a batch's scored positions."""

    index: Int[Tensor, " row"]
    """Where each lies among the batch's flattened positions."""
    example: Int[Tensor, " row"]
    position: Int[Tensor, " row"]
    """Its place among the scored positions of its example."""

    def split(self, size: int) -> Iterator[Rows]:
        """Yield the rows, `size` at a time."""
        for first in range(0, len(self.index), size):
            yield Rows(*(column[first : first + size] for column in (self.index, self.example, self.position)))


def rows_of(shape: torch.Size, keep: Bool[Tensor, "*rows 1"] | None, device: torch.device) -> Rows:
    """Return the rows that `keep` marks in a ``[batch, ...]`` grid of positions."""
    marked = torch.ones(shape, dtype=torch.bool, device=device) if keep is None else keep.expand(*shape, 1)
    marked = marked.reshape(shape[0] if shape else 1, -1)
    example, column = marked.nonzero(as_tuple=True)
    return Rows(example * marked.shape[1] + column, example, marked.cumsum(dim=1)[example, column] - 1)


@dataclass(frozen=True)
class Block:
    """How far each neuron's removal moves the centroid, for some rows and a run of samples."""

    rows: Rows
    first_sample: int
    shifts: Float[Tensor, "row sample neuron"]
    lengths: Float[Tensor, "row sample"]
    """The centroid's own length."""


class Tally:
    """One layer's scores so far."""

    def __init__(self, layer: int) -> None:
        self.layer = layer
        self.total: Tensor | int = 0
        self.count = self.skipped = 0

    def add(self, blocks: Iterable[Block]) -> None:
        """Take in one batch."""
        for block in blocks:
            # Where the centroid is zero, as when every ReLU is off, a relative change has no meaning.
            valid = block.lengths != 0
            scores = block.shifts.mul_((1 / block.lengths).where(valid, 0)[..., None])
            self.total = self.total + scores.sum(dim=(0, 1)).double()
            self.count += int(valid.sum())
            self.skipped += int((~valid).sum())

    def mean(self) -> Float[Tensor, " neuron"]:
        """Return the scores."""
        if not self.count:
            raise CentroidError(
                f"The centroid is identically zero, so layer {self.layer} has no scores. A hook may overwrite "
                "the span, every ReLU may be off, or pos may lie outside end_pos."
            )
        assert isinstance(self.total, Tensor)
        if not self.total.isfinite().all():
            raise CentroidError(
                f"The scores of layer {self.layer} are not finite. Check the input, the weights and your hooks."
            )
        return (self.total / self.count).float().cpu()
