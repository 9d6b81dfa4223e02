"""The difference of two classes' means, from sums that take the same memory however many rows there are."""

from __future__ import annotations

from dataclasses import dataclass

from jaxtyping import Float
from torch import Tensor


@dataclass(frozen=True)
class ClassSums:
    """Sums over one class's vectors. They can be added to those of more rows, and rows can be taken out again."""

    count: int
    total: Float[Tensor, "*layer d"]
    squares: Float[Tensor, " *layer"]
    """The sum of the vectors' squared lengths."""

    @classmethod
    def of(cls, rows: Float[Tensor, "row *layer d"]) -> ClassSums:
        """Return the sums of some vectors, which should be in float64."""
        return cls(len(rows), rows.sum(dim=0), rows.square().sum(dim=(0, -1)))

    def __add__(self, other: ClassSums) -> ClassSums:
        return ClassSums(self.count + other.count, self.total + other.total, self.squares + other.squares)

    def __sub__(self, other: ClassSums) -> ClassSums:
        return ClassSums(self.count - other.count, self.total - other.total, self.squares - other.squares)

    @property
    def mean(self) -> Float[Tensor, "*layer d"]:
        """The mean vector."""
        return self.total / self.count

    @property
    def squared_error(self) -> Float[Tensor, " *layer"]:
        """The squared length by which the mean of so many rows is expected to miss the true mean."""
        spread = self.squares / self.count - self.mean.square().sum(dim=-1)
        return spread.clamp(min=0) / (self.count - 1)


def mean_difference(positive: ClassSums, negative: ClassSums, rounding: float) -> Float[Tensor, "*layer d"]:
    """Return the vector from the negatives' mean to the positives', or zeros where they differ only by rounding.

    `rounding` is the share of a typical vector's length that is put down to that.
    """
    difference = positive.mean - negative.mean
    both = positive + negative
    typical_length = (both.squares / both.count).sqrt()
    is_rounding = difference.norm(dim=-1) <= rounding * typical_length
    return difference.masked_fill(is_rounding[..., None], 0)


def separation(positive: ClassSums, negative: ClassSums) -> Float[Tensor, " *layer"]:
    """Return the distance between the means over the one that chance gives. It is about 1 if the classes are alike."""
    chance_distance = (positive.squared_error + negative.squared_error).sqrt()
    return (positive.mean - negative.mean).norm(dim=-1) / chance_distance
