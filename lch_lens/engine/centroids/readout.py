"""The readout: the vector ``v`` of ``Jᵀv``. A user gives it as a tensor, or as a function whose gradient it is."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from lch_lens.engine.modes import gradients_enabled
from lch_lens.engine.positions import to_json_value
from lch_lens.engine.state.pending_checks import Check
from lch_lens.errors import CentroidError
from lch_lens.models.rounding import tolerance

ReadoutFunction = Callable[[Tensor], Tensor]
"""Is given a span's end tensor, and returns one number for each example."""
Readout = Tensor | Sequence[float] | ReadoutFunction | None
"""A readout as a user may pass it. None means all ones."""

_SUM_TOLERANCES = 8
"""How many rounding tolerances the sum of a gradient may have, beside its size, and still count as zero."""
_CHANGE_TOLERANCES = 80
"""By how many rounding tolerances a gradient may change when its input's mean does, and still count as the same."""


class ReadoutError(CentroidError, RuntimeError):
    """A user's readout function raised an error."""


def check_readout(readout: Readout) -> Tensor | ReadoutFunction | None:
    """Return a user's readout as None, a function or a tensor. Values that are all zero or not finite are refused."""
    if readout is None or callable(readout):
        return readout
    v = readout.detach() if isinstance(readout, Tensor) else _numbers_as_tensor(readout)
    if not (v.isfinite().all() and v.any()):
        raise CentroidError("The readout is all zero or not finite, so it gives no centroid. Check its values.")
    return v


def _numbers_as_tensor(readout: Sequence[float]) -> Tensor:
    """Return a list or an array of numbers as a float64 tensor on the CPU, and refuse anything else."""
    try:
        return torch.tensor(readout, dtype=torch.float64, device="cpu")
    except torch.OutOfMemoryError:  # It is a RuntimeError too, but no fault of the argument's.
        raise
    except (TypeError, ValueError, RuntimeError):
        raise CentroidError(
            f"readout must be a tensor or a function of the end tensor, not {type(readout).__name__}."
        ) from None


def describe_readout(readout: Readout) -> Any:
    """Return a readout as saved files record it: None, a list of its values, or the word "function"."""
    return "function" if callable(readout) else to_json_value(readout)


def readout_vector(
    readout: Tensor | ReadoutFunction | None,
    end: Float[Tensor, "batch ..."],
    is_summed: Bool[Tensor, "..."] | None = None,
    check_later: Callable[[Tensor, Check], None] | None = None,
) -> Float[Tensor, "..."]:
    """Return the vector `v` that a readout stands for, in a shape that broadcasts to a span's end tensor.

    Only a readout function looks at the values of `end`.

    Args:
        is_summed: A mask of the real positions within `end_pos`. It isn't applied to `v`, and serves only the check.
        check_later: Queues a check on the pass. With `is_summed`, it refuses a `v` that reads no summed position of
            some example, as `end[:, -1]` doesn't under right padding.
    """
    if readout is None:
        return end.new_ones(end.shape[-1:])
    v = _gradient(readout, end) if callable(readout) else _fitted_to_end(readout, end)
    if is_summed is not None and check_later is not None and v.ndim > 1:
        reads_anything = _reads_any(v, torch.ones_like(is_summed))
        reads_summed = _reads_any(v, is_summed)
        check_later((reads_anything & ~reads_summed).any(), _refuse_reading_only_padding)
    return v


def _fitted_to_end(readout: Tensor, end: Tensor) -> Tensor:
    """Return a readout tensor in the end's dtype, on its device and with its last axis. Refuse another shape."""
    sizes = zip(reversed(readout.shape), reversed(end.shape), strict=False)
    axes_fit = all(readout_size in (1, end_size) for readout_size, end_size in sizes)
    if not axes_fit or readout.ndim > end.ndim:
        raise CentroidError(
            f"A readout of shape {tuple(readout.shape)} doesn't broadcast to the span's end, of shape "
            f"{tuple(end.shape)}. Give a vector of length {end.shape[-1]}, or a tensor of that shape."
        )
    v = readout.to(end.dtype).to(end.device, non_blocking=end.is_cuda)
    return v.expand(*v.shape[:-1], *end.shape[-1:])


def _reads_any(v: Tensor, mask: Bool[Tensor, "batch ..."]) -> Bool[Tensor, " batch"]:
    """Return, for each example, whether `v` is nonzero anywhere within a mask."""
    return (mask & (v != 0)).flatten(1).any(dim=1)


def _refuse_reading_only_padding() -> NoReturn:
    """Raise the error for a readout that is zero at all of an example's summed positions, but not at the others."""
    raise CentroidError(
        "For some example, the readout reads only padding or positions outside end_pos. To read each "
        "example's last token, let the readout sum over positions and pass end_pos=-1."
    )


def _gradient(readout: ReadoutFunction, end: Tensor) -> Tensor:
    """Return the gradient of a readout function at a span's end tensor, which is the `v` that it stands for."""
    with gradients_enabled():
        leaf = end.detach().clone().requires_grad_()
        scores = _call_readout(readout, leaf.clone())  # A copy, as the function may work in place.
        v = torch.autograd.grad(scores.sum(), leaf, allow_unused=True)[0] if scores.requires_grad else None
    if v is None:
        raise CentroidError("The readout function isn't differentiable in the end tensor. Don't detach or argmax it.")
    return v


def _call_readout(readout: ReadoutFunction, end: Tensor) -> Tensor:
    """Call a user's readout function, and explain the mistake if it fails or doesn't give one number an example."""
    shape = tuple(end.shape)
    n_examples = len(end) if end.ndim > 1 else 1
    try:
        scores = readout(end)
    except torch.OutOfMemoryError:  # It is a RuntimeError too, but no fault of the function's.
        raise
    except (IndexError, RuntimeError, TypeError, AttributeError) as error:
        raise ReadoutError(
            f"The readout function failed on the span's end, of shape {shape}: {error}. If it is "
            "written for logits, name a span that ends at them, such as Span(); an MLP's end is its own output."
        ) from error
    if not isinstance(scores, Tensor) or scores.numel() != n_examples:
        returned = f"shape {tuple(scores.shape)}" if isinstance(scores, Tensor) else type(scores).__name__
        raise CentroidError(
            f"A readout function must return one scalar for each of the {n_examples} examples, not {returned}. "
            f"It is given the end tensor, of shape {shape}: sum over the other axes."
        )
    return scores


def reads_the_mean(readout: ReadoutFunction, end: Tensor, v: Tensor) -> Bool[Tensor, ""]:
    """Return whether a readout function depends on the mean of the end's vectors, which centred weights have lost.

    It does if its gradient `v` doesn't sum to zero, or if that gradient changes when each vector is given another mean.
    """
    rounding = tolerance(end.dtype)
    mean_shifts = fixed_noise((*end.shape[:-1], 1), end) * end.std()
    v_after_shift = _gradient(readout, end + mean_shifts).float()
    v = v.float()
    has_nonzero_sum = (v.sum(dim=-1).abs() > _SUM_TOLERANCES * rounding * v.abs().sum(dim=-1)).any()
    changes_with_mean = (v_after_shift - v).norm() > _CHANGE_TOLERANCES * rounding * v.norm()
    return has_nonzero_sum | changes_with_mean


def fixed_noise(shape: Sequence[int], template: Tensor) -> Tensor:
    """Return Gaussian noise for a check, in the dtype and on the device of `template`.

    It has a generator of its own with a fixed seed, so checks are repeatable and leave the user's random state alone.
    """
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu").to(template)
