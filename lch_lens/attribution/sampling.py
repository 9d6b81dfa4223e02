"""The ball of samples around an activation, over which scores are averaged."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import torch
from jaxtyping import Float
from torch import Tensor

from lch_lens.errors import CentroidError, check_count

_MOST_VALUES = 2**30
"""How many numbers a ball's offsets may hold in all: 4 GB."""


@dataclass(frozen=True)
class Ball:
    """Points drawn uniformly from a ball, as offsets from its centre.

    Every activation gets the same offsets, so a score depends neither on how examples are batched
    nor on which other layers are scored.
    """

    radius: float
    """At 0, the only sample is the centre."""
    n_samples: int
    seed: int
    _cache: dict[tuple[int, torch.device], Tensor] = field(default_factory=dict, compare=False, repr=False)
    """The offsets that have been drawn, by their size and device."""

    def __post_init__(self) -> None:
        if not 0 <= self.radius < math.inf:
            raise CentroidError(f"radius must be finite and at least 0, not {self.radius}. 0 scores the point alone.")
        check_count("n_samples", self.n_samples)
        check_count("seed", self.seed, least=0)

    def __len__(self) -> int:
        """Return how many samples are really taken. At radius 0 they would all be the centre, so one is enough."""
        return self.n_samples if self.radius else 1

    def offsets(self, size: int, device: torch.device) -> Float[Tensor, "sample size"]:
        """Return each sample's offset from the centre, in `size` dimensions. They are drawn once, and then reused."""
        if (size, device) not in self._cache:
            self._cache[size, device] = self._draw(size).to(device)
        return self._cache[size, device]

    def _draw(self, size: int) -> Float[Tensor, "sample size"]:
        """Draw the offsets. That is done on the CPU, so that a seed gives the same samples on every device."""
        if len(self) * size > _MOST_VALUES:
            raise CentroidError(
                f"{len(self):,} samples of {size:,} values each are past the limit of 2³⁰ values. Lower n_samples."
            )
        generator = torch.Generator().manual_seed(int(self.seed))
        # If a point is uniform on the sphere in `size + 2` dimensions, its first `size` are uniform in the ball.
        normal = torch.randn(len(self), size + 2, generator=generator, dtype=torch.float32, device="cpu")
        on_sphere = self.radius * normal / normal.norm(dim=1, keepdim=True)
        return on_sphere[:, :size]
