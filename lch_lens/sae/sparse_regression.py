"""Ridge regression from sparse codes to dense targets, in memory that is linear in the number of latents.

The normal equations have a number for every pair of latents, so they are never built. The codes are kept sparse, and
conjugate gradients solve the equations by multiplying with the codes and with their transpose. The targets aren't kept,
only their products with the codes. Centring both takes care of the bias, and the diagonal is the preconditioner.

SciPy's solvers take one column of targets at a time, and only on the CPU. Here all columns share each step.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn import functional

from lch_lens.calls import warn

_MIN_BLOCK_ROWS = 2**12
_MAX_STEPS = 1000
_RECENT_STEPS = 5
_NEGLIGIBLE_GAIN = 1e-6
"""The solver stops once its last `_RECENT_STEPS` steps have together explained under this share of the variance."""
_TINY = 1e-30


class _SparseMatrix(NamedTuple):
    """A matrix in compressed sparse row form."""

    row_starts: Int[Tensor, " row+1"]
    columns: Int[Tensor, " entry"]
    values: Float[Tensor, " entry"]

    @classmethod
    def from_entries(
        cls, rows: Int[Tensor, " entry"], columns: Int[Tensor, " entry"], values: Float[Tensor, " entry"], n_rows: int
    ) -> _SparseMatrix:
        """Return the matrix that has these entries, which may be in any order."""
        order = rows.argsort(stable=True)
        row_starts = functional.pad(rows.bincount(minlength=n_rows).cumsum(dim=0), (1, 0))
        return cls(row_starts.int(), columns[order].int(), values[order])

    def times(self, dense: Float[Tensor, "column d"]) -> Float[Tensor, "row d"]:
        """Return the product with a dense matrix. Unlike sparse tensors, `embedding_bag` works on every device."""
        return functional.embedding_bag(
            self.columns, dense, self.row_starts, mode="sum", per_sample_weights=self.values, include_last_offset=True
        )


class SparseRegression:
    """Collects codes and their targets, and solves for the affine map from the one to the other.

    Attributes:
        n_rows: How many rows have been added.
        n_firings: How many of their codes aren't zero.
    """

    def __init__(self, n_latents: int) -> None:
        self.n_rows = 0
        self.n_firings = 0
        self._n_latents = n_latents
        self._blocks: list[tuple[_SparseMatrix, _SparseMatrix]] = []
        """Consecutive rows' codes, and their transpose."""
        self._pending: list[tuple[Tensor, Tensor, Tensor, Tensor]] = []
        """What isn't in a block yet: its codes' rows, latents and values, and its targets."""
        self._n_pending_rows = 0
        self._origin: Float[Tensor, " d"] | None = None
        """The first targets' mean. It is taken off all targets, so that float32 sums keep their precision."""
        self._sums: dict[str, Tensor] = {}

    def add(self, codes: Float[Tensor, "row latent"], targets: Float[Tensor, "row d"]) -> None:
        """Add some rows. The codes are dense, or a coalesced sparse tensor."""
        if not len(codes):
            return
        targets = targets.to(codes.device, torch.float32)
        if self._origin is None:
            self._origin = targets.mean(dim=0)
        rows, latents = codes.indices() if codes.is_sparse else codes.nonzero(as_tuple=True)
        values = (codes.values() if codes.is_sparse else codes[rows, latents]).float()
        self._pending.append((rows + self._n_pending_rows, latents, values, targets - self._origin))
        self._n_pending_rows += len(codes)
        self.n_rows += len(codes)
        self.n_firings += len(values)
        # A product with a block's transpose has a row for each latent, so a shorter block would waste time.
        if self._n_pending_rows >= max(_MIN_BLOCK_ROWS, self._n_latents):
            self._close_block()

    def _close_block(self) -> None:
        """Store the pending codes as a block, and keep only sums of their targets."""
        rows, latents, values, targets = (torch.cat(parts) for parts in zip(*self._pending, strict=True))
        self._pending = []
        self._n_pending_rows = 0
        transposed = _SparseMatrix.from_entries(latents, rows, values, self._n_latents)
        self._blocks.append((_SparseMatrix.from_entries(rows, latents, values, len(targets)), transposed))
        ones = targets.new_ones(len(targets), 1)
        sums = {
            "codes": transposed.times(ones)[:, 0],
            "squared codes": transposed._replace(values=transposed.values.square()).times(ones)[:, 0],
            "targets": targets.sum(dim=0),
            "squared targets": targets.square().sum(),
            "products": transposed.times(targets),
        }
        self._sums = {name: total + self._sums.get(name, 0) for name, total in sums.items()}

    def solve(self) -> tuple[Float[Tensor, "latent d"], Float[Tensor, " d"]]:
        """Return each latent's direction among the targets, and the bias. Some latent must have fired."""
        assert self._origin is not None
        if self._pending:
            self._close_block()
        sums = self._sums
        mean_code = sums["codes"] / self.n_rows
        mean_target = sums["targets"] / self.n_rows
        # The penalty is as if each latent had fired once more, at the typical size, and added nothing to the target.
        # That keeps a rare latent from being fitted to its few rows.
        penalty = sums["squared codes"].sum() / self.n_firings

        def times_normal_matrix(weight: Float[Tensor, "latent d"]) -> Float[Tensor, "latent d"]:
            mean_prediction = mean_code @ weight
            product = penalty * weight
            for codes, transposed in self._blocks:
                product += transposed.times(codes.times(weight).sub_(mean_prediction))
            return product

        weight = _conjugate_gradients(
            times_normal_matrix,
            right_side=sums["products"] - sums["codes"].outer(mean_target),
            diagonal=(sums["squared codes"] - sums["codes"] * mean_code).clamp(min=0) + penalty,
            negligible_gain=_NEGLIGIBLE_GAIN * float(sums["squared targets"] - sums["targets"] @ mean_target),
        )
        return weight, self._origin + mean_target - mean_code @ weight


def _conjugate_gradients(
    times_matrix: Callable[[Tensor], Tensor],
    right_side: Float[Tensor, "latent d"],
    diagonal: Float[Tensor, " latent"],
    negligible_gain: float,
) -> Float[Tensor, "latent d"]:
    """Solve normal equations for every column of `right_side`, until the squared error has all but stopped falling."""
    solution = torch.zeros_like(right_side)
    residual = right_side
    direction = residual / diagonal[:, None]
    residual_size = (residual * direction).sum(dim=0)
    gains = []
    for _ in range(_MAX_STEPS):
        product = times_matrix(direction)
        curvature = (direction * product).sum(dim=0)
        step = torch.where(curvature > 0, residual_size / curvature, 0)  # A column that is solved has no direction.
        solution.addcmul_(step, direction)
        residual = residual.addcmul(step, product, value=-1)
        gains.append(float(step @ residual_size))
        if not sum(gains[-_RECENT_STEPS:]) > negligible_gain:
            return solution
        preconditioned = residual / diagonal[:, None]
        new_size = (residual * preconditioned).sum(dim=0)
        direction = preconditioned.addcmul_(new_size / residual_size.clamp(min=_TINY), direction)
        residual_size = new_size
    warn(f"The decoder's fit was still improving after {_MAX_STEPS:,} steps. Are this SAE's codes sparse?")
    return solution
