"""Checking, before a job resumes, that the model still gives the rows that it gave before.

A hook, a readout function or a processor leaves no trace in the weights, so a few rows are computed again and compared.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from lch_lens.models import Anatomy

_NEGLIGIBLE_ERROR = 1e-5
_TIMES_RERUN_ERROR = 4
"""On one machine, rows may differ from the old ones by this many times as much as two reruns differ."""
_HALF_PRECISION_TOLERANCE = 0.15
_FLOAT32_TOLERANCE = 2e-3
"""Between machines. A GPU's convolutions keep only ten bits of a float32."""
_ROWS_PER_OUTLIER = 100
_FEWEST_ROWS_FOR_OUTLIER = 9


def machine_of(anatomy: Anatomy) -> str:
    """Return a description of the torch version and the hardware, which decide how a given batch is rounded.

    A job records it, and can expect exactly the same rows later only if it is unchanged.
    """
    device = anatomy.activation_template.device
    if device.type == "cuda":
        name = f"{torch.cuda.get_device_name(device)}, {torch.get_float32_matmul_precision()} precision"
    else:
        name = f"{device.type}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    return f"torch {torch.__version__}, {name}"


def reproduces_rows(
    old: Sequence[Float[Tensor, "row d"]],
    compute: Callable[[], Sequence[Float[Tensor, "row d"]]],
    dtype: torch.dtype,
    *,
    alike: bool,
) -> bool:
    """Return whether `compute` gives the `old` centroids again but for rounding, as it must for a job to resume.

    Args:
        old: The recorded rows, with a tensor for each span.
        compute: Computes the same rows on the present model.
        dtype: The coarser of the model's dtype and the recorded rows'.
        alike: Whether the machine and the batch are the same as before. Then rows may differ only by 1e-5, or by four
            times as much as two reruns do, which is strict enough to show the ablation of one neuron in any dtype.
    """
    new = compute()
    if [tensor.shape for tensor in old] != [tensor.shape for tensor in new]:
        return False
    errors = _relative_errors(old, new)
    if not alike:
        return _is_rounding_between_machines(errors, dtype)
    if errors.max() <= _NEGLIGIBLE_ERROR:
        return True
    rerun_errors = _relative_errors(new, compute())  # Some kernels aren't deterministic.
    return bool(errors.max() <= _TIMES_RERUN_ERROR * rerun_errors.max())


def _is_rounding_between_machines(errors: Float[Tensor, " row"], dtype: torch.dtype) -> bool:
    """Return whether recomputed centroids' relative errors are only the rounding of another machine or batch.

    The tolerance is far wider in half precision. Unless there are very few rows, one row, or one in a hundred, may be
    far off, because rounding can put it on the other side of a ReLU's kink.
    """
    tolerance = _HALF_PRECISION_TOLERANCE if dtype.itemsize < 4 else _FLOAT32_TOLERANCE
    n_outliers = int((errors > tolerance).sum())
    if len(errors) < _FEWEST_ROWS_FOR_OUTLIER:
        return n_outliers == 0
    return n_outliers <= max(1, len(errors) // _ROWS_PER_OUTLIER)


def _relative_errors(
    old: Sequence[Float[Tensor, "row d"]], new: Sequence[Float[Tensor, "row d"]]
) -> Float[Tensor, " row"]:
    """Return how far each recomputed centroid is from the old, relative to the old norm. The worst span counts."""
    errors_by_span = []
    for old_rows, new_rows in zip(old, new, strict=True):
        before = old_rows.cpu().double()
        after = new_rows.cpu().double()
        errors_by_span.append((before - after).norm(dim=1) / before.norm(dim=1).clamp(min=1e-30))
    return torch.stack(errors_by_span).amax(dim=0)
