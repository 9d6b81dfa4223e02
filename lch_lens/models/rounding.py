"""How large a difference rounding can explain."""

import torch


def tolerance(dtype: torch.dtype) -> float:
    """Return the relative size below which a difference is rounding."""
    return max(2 * torch.finfo(dtype).eps, 1e-5)
