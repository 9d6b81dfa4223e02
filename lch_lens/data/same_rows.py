"""Whether a model still gives the rows that it gave before: by what it does, since a hook leaves no other trace."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lch_lens.models import Anatomy


def machine_of(anatomy: Anatomy) -> str:
    """Return what rounding depends on, apart from the batch."""
    device = anatomy.like.device
    if device.type == "cuda":
        name = f"{torch.cuda.get_device_name(device)}, {torch.get_float32_matmul_precision()} precision"
    else:
        name = f"{device.type}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    return f"torch {torch.__version__}, {name}"


def gives_again(
    old: Sequence[Tensor], compute: Callable[[], Sequence[Tensor]], dtype: torch.dtype, *, alike: bool
) -> bool:
    """Return whether `compute` gives the old rows, but for rounding.

    Args:
        dtype: The coarser of the model's and the rows'.
        alike: Whether the machine and the batch are the same. Then rows may differ only as two passes do, which shows
            the ablation of one neuron in any dtype.
    """
    new = compute()
    if [tensor.shape for tensor in old] != [tensor.shape for tensor in new]:
        return False
    errors = _errors(old, new)
    if alike:
        return bool(errors.max() <= 1e-5 or errors.max() <= 4 * _errors(new, compute()).max())
    # Elsewhere a few rows may fall on the other side of a ReLU's kink, and a GPU's convolutions have only ten bits.
    return int((errors > (0.15 if dtype.itemsize < 4 else 2e-3)).sum()) <= max(len(errors) // 100, len(errors) > 8)


def _errors(old: Sequence[Tensor], new: Sequence[Tensor]) -> Tensor:
    pairs = ((a.cpu().double(), b.cpu().double()) for a, b in zip(old, new, strict=True))
    return torch.stack([(a - b).norm(dim=1) / a.norm(dim=1).clamp(min=1e-30) for a, b in pairs]).amax(dim=0)
