"""How large a difference between two results can be put down to rounding."""

import torch

_SMALLEST_TOLERANCE = 1e-5
"""In float32 and float64, long sums err by far more than one rounding does."""


def tolerance(dtype: torch.dtype) -> float:
    """Return the relative difference up to which two results that were computed in a dtype count as the same."""
    return max(2 * torch.finfo(dtype).eps, _SMALLEST_TOLERANCE)
