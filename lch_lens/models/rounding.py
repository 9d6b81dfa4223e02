"""How large a difference between two results can be put down to rounding."""

import torch

from lch_lens import versions

_SMALLEST_TOLERANCE = 1e-5
"""In float32 and float64, long sums err by far more than one rounding does."""


def tolerance(dtype: torch.dtype) -> float:
    """Return the relative difference up to which two results that were computed in a dtype count as the same."""
    return max(2 * torch.finfo(dtype).eps, _SMALLEST_TOLERANCE)


def product_tolerance(operand: torch.Tensor) -> float:
    """Return `tolerance` for matrix products of a tensor, which autocast or TF32 may make coarser than its dtype."""
    is_coarser = torch.is_autocast_enabled(operand.device.type) or versions.allows_coarse_products()
    return tolerance(torch.bfloat16 if is_coarser and operand.dtype != torch.float64 else operand.dtype)
