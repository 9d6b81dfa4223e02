"""The vector ``v`` of ``Jᵀv``."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from lch_lens.engine.modes import differentiating
from lch_lens.engine.positions import plain
from lch_lens.errors import CentroidError
from lch_lens.models.rounding import tolerance

Readout = Tensor | Sequence[float] | Callable[[Tensor], Tensor] | None


class ReadoutError(CentroidError, RuntimeError):
    """A user's readout function raised an error."""


def checked(readout: Readout) -> Tensor | Callable[[Tensor], Tensor] | None:
    """Return the readout as None, a function or a finite tensor."""
    if readout is None or callable(readout):
        return readout
    try:
        v = (
            readout.detach()
            if isinstance(readout, Tensor)
            else torch.tensor(readout, dtype=torch.float64, device="cpu")
        )
    except (TypeError, ValueError, RuntimeError):
        raise CentroidError(
            f"readout must be a tensor or a function of the end tensor, not {type(readout).__name__}."
        ) from None
    if not (v.isfinite().all() and v.any()):
        raise CentroidError("The readout is all zero or not finite, so it gives no centroid. Check its values.")
    return v


def described(readout: Readout) -> Any:
    """Return a readout as files record it: None, its values, or "function"."""
    return "function" if callable(readout) else plain(readout)


def direction(
    readout: Tensor | Callable[[Tensor], Tensor] | None,
    end: Float[Tensor, "batch ..."],
    keep: Bool[Tensor, "..."] | None = None,
    later: Callable[[Tensor, Callable[[], Any]], None] | None = None,
) -> Float[Tensor, "..."]:
    """Return `v`, in a shape that broadcasts to `end`. Only a function reads the values of `end`.

    Args:
        keep: The positions that are summed.
        later: `ForwardPass.later`, for the check that `v` reads some of those.
    """
    if readout is None:
        return end.new_ones(end.shape[-1:])
    if callable(readout):
        v = _gradient(readout, end)
    else:
        fits = all(a in (1, b) for a, b in zip(reversed(readout.shape), reversed(end.shape), strict=False))
        if not fits or readout.ndim > end.ndim:
            raise CentroidError(
                f"A readout of shape {tuple(readout.shape)} doesn't broadcast to the span's end, of shape "
                f"{tuple(end.shape)}. Give a vector of length {end.shape[-1]}, or a tensor of that shape."
            )
        v = readout.to(end.dtype).to(end.device, non_blocking=end.is_cuda)
        v = v.expand(*v.shape[:-1], *end.shape[-1:])
    if keep is not None and later is not None and v.ndim > 1:
        read, kept = ((mask & (v != 0)).flatten(1).any(dim=1) for mask in (torch.ones_like(keep), keep))
        later((read & ~kept).any(), _refuse_padding)
    return v


def reads_the_mean(readout: Callable[[Tensor], Tensor], end: Tensor, v: Tensor) -> Bool[Tensor, ""]:
    """Return whether a function's gradient `v` would be another if each vector of `end` had another mean."""
    shifts = torch.randn((*end.shape[:-1], 1), generator=torch.Generator().manual_seed(0), device="cpu").to(end)
    moved, small = _gradient(readout, end + shifts * end.std()).float(), 8 * tolerance(end.dtype)
    v = v.float()
    return (v.sum(dim=-1).abs() > small * v.abs().sum(dim=-1)).any() | ((moved - v).norm() > 10 * small * v.norm())


def _refuse_padding() -> None:
    raise CentroidError(
        "For some example, the readout reads only padding or positions outside end_pos. To read each "
        "example's last token, let the readout sum over positions and pass end_pos=-1."
    )


def _gradient(readout: Callable[[Tensor], Tensor], end: Tensor) -> Tensor:
    with differentiating():
        leaf = end.detach().clone().requires_grad_()
        try:
            value = readout(leaf.clone())
        except (IndexError, RuntimeError, TypeError, AttributeError) as error:
            raise ReadoutError(
                f"The readout function failed on the span's end, of shape {tuple(end.shape)}: {error}. If it is "
                "written for logits, name a span that ends at them, such as Span(); an MLP's end is its own output."
            ) from error
        batch = len(end) if end.ndim > 1 else 1
        if not isinstance(value, Tensor) or value.numel() != batch:
            got = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
            raise CentroidError(
                f"A readout function must return one scalar for each of the {batch} examples, not {got}. "
                f"It is given the end tensor, of shape {tuple(end.shape)}: sum over the other axes."
            )
        v = torch.autograd.grad(value.sum(), leaf, allow_unused=True)[0] if value.requires_grad else None
    if v is None:
        raise CentroidError("The readout function isn't differentiable in the end tensor. Don't detach or argmax it.")
    return v
