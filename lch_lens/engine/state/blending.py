"""Blending a tensor with its baseline under a mask by position, while keeping little for the backward pass.

Autograd would keep the mask and the tensor, each with a number for every unit at every token. Here the mask is looked
up again in the backward pass. And a gated MLP's neurons are the product of two tensors that autograd keeps anyway, so
they are multiplied again.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

_FEWEST_ENTRIES_TO_FACTOR = 2**16
"""Checking a tensor's factors makes a GPU wait, which isn't worth it for a tensor with fewer entries than this."""


def lean_blend(tensor: Tensor, make_keep: Callable[[], Tensor], baseline: Tensor) -> Tensor:
    """Return ``baseline + keep (tensor − baseline)``, with gradients in `tensor` and in `keep`, but not in `baseline`.

    `make_keep` returns `keep`, now and again in the backward pass.
    """
    keep = make_keep()
    factors = _factors_of(tensor) if keep.requires_grad else []  # Only the gradient in `keep` needs the tensor.
    return _LeanBlend.apply(tensor, keep, baseline, make_keep, factors)


def _factors_of(tensor: Tensor) -> list[Tensor]:
    """Return two tensors that autograd already keeps and whose product is `tensor`, or else just `tensor`."""
    product = tensor if tensor._base is None else tensor._base
    node: Any = product.grad_fn
    if node is not None and node.name() == "MulBackward0" and tensor.numel() >= _FEWEST_ENTRIES_TO_FACTOR:
        factors = [node._saved_self, node._saved_other]
        if all(factor is not None and factor.numel() == tensor.numel() for factor in factors):
            with torch.no_grad():
                # A hook may have changed the product without autograd's knowledge.
                if torch.equal(_product_of(factors, tensor.shape), tensor):
                    return [factor.detach() for factor in factors]
    return [tensor.detach()]


def _product_of(factors: list[Tensor], shape: torch.Size) -> Tensor:
    """Multiply what `_factors_of` returned, to get the tensor of this shape back."""
    return reduce(torch.mul, factors).reshape(shape)


class _LeanBlend(torch.autograd.Function):
    """`torch.lerp`, but saving the tensor's factors and a function that makes the mask, in place of those two."""

    @staticmethod
    def forward(
        ctx: Any, tensor: Tensor, keep: Tensor, baseline: Tensor, make_keep: Callable[[], Tensor], factors: list[Tensor]
    ) -> Tensor:
        """Return the blend, and save what `backward` needs."""
        ctx.make_keep = make_keep
        ctx.shape = tensor.shape
        ctx.save_for_backward(baseline, *factors)
        return torch.lerp(baseline, tensor, keep)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor | None, None, None, None]:
        """Return the gradients in the tensor and in the mask."""
        (gradient,) = gradients
        baseline, *factors = ctx.saved_tensors
        keep = ctx.make_keep()
        keep_shape = keep.shape
        tensor_gradient = gradient * keep
        del keep  # This is the pass's peak, so each tensor is freed before the next is made.
        if not factors:
            return tensor_gradient, None, None, None, None
        tensor = _product_of(factors, ctx.shape)
        is_own_copy = len(factors) > 1
        change = tensor.sub_(baseline) if is_own_copy else tensor - baseline
        return tensor_gradient, change.mul_(gradient).sum_to_size(keep_shape), None, None, None
