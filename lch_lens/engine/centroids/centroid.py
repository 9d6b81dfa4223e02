"""What can be asked of a span's centroid, and what a pass gives back."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from lch_lens.engine.positions import Columns, EndPos, Pos, TokenLayout
from lch_lens.errors import CentroidError


class NotFinite(CentroidError):
    """A centroid holds NaN or infinity."""


@dataclass(frozen=True)
class Request:
    """Which product ``Jᵀv`` is wanted of a span, and at which positions."""

    readout: Tensor | Callable[[Tensor], Tensor] | None = None
    """`v` itself, or a function of the span's end whose gradient is `v`. None means all ones."""
    end_pos: EndPos = None
    """The positions of the span's end that are summed. None means every real token."""
    pos: Pos | Columns = None
    """The positions of the span's start at which the centroid is returned. None means all."""
    with_end: bool = False
    """Whether the result is to hold the `SpanEnd` too."""
    allows_zero: bool = False
    """Whether to accept a batch whose centroids are all zero, as a caller does that sees other batches too."""


@dataclass(frozen=True)
class SpanEnd:
    """A span's end tensor at every position, with the readout that was applied to it."""

    activation: Tensor
    """The end tensor, detached."""
    layout: TokenLayout
    """The end tensor's position axis and padding."""
    v: Tensor
    """The readout, in the end tensor's shape, and zero at the positions that aren't summed."""


@dataclass(frozen=True)
class SpanResult:
    """What one pass found for one span."""

    centroid: Tensor
    """In the shape of the span's start, at the request's `pos`. It is zero at padding."""
    layout: TokenLayout
    """The start tensor's position axis and padding."""
    length: int
    """The start tensor's number of positions, before `pos` chose among them."""
    kept_end: SpanEnd | None = None
    """None unless the request had `with_end`."""

    @property
    def end(self) -> SpanEnd:
        """The span's end tensor and readout, for a caller whose request had `with_end`."""
        assert self.kept_end is not None
        return self.kept_end
