"""The neighbourhood that scores are averaged over."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import torch
from jaxtyping import Float
from torch import Tensor

from lch_lens.errors import CentroidError, check_count


@dataclass(frozen=True)
class Ball:
    """Points drawn uniformly from a ball.

    Every activation gets the same offsets, so a score depends neither on how examples are batched
    nor on which other layers are scored.
    """

    radius: float
    n_samples: int
    seed: int
    _drawn: dict[tuple[int, torch.device], Tensor] = field(default_factory=dict, compare=False, repr=False)

    def __post_init__(self) -> None:
        if not 0 <= self.radius < math.inf:
            raise CentroidError(f"radius must be finite and at least 0, not {self.radius}. 0 scores the point alone.")
        check_count("n_samples", self.n_samples)
        check_count("seed", self.seed, least=0)

    def __len__(self) -> int:
        return self.n_samples if self.radius else 1

    def offsets(self, size: int, device: torch.device) -> Float[Tensor, "sample size"]:
        """Return the offsets from the centre, which are the same on every device."""
        if (size, device) not in self._drawn:
            if len(self) * size > 2**30:
                raise CentroidError(
                    f"{len(self):,} samples of {size:,} values each are past the limit of 2³⁰ values. Lower n_samples."
                )
            generator = torch.Generator().manual_seed(int(self.seed))
            # The first coordinates of a point on the sphere in two more dimensions are uniform in the ball.
            points = torch.randn(len(self), size + 2, generator=generator, dtype=torch.float32, device="cpu")
            self._drawn[size, device] = (self.radius * points / points.norm(dim=1, keepdim=True))[:, :size].to(device)
        return self._drawn[size, device]
