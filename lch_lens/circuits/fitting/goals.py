"""What a circuit is fitted to do."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from jaxtyping import Float
from torch import Tensor

from lch_lens.circuits.measuring.gaps import Gaps


@dataclass(frozen=True)
class Demand:
    """That under a mask made from the circuit, each example's metric is that of the whole model or of the empty one."""

    figure: str
    """The name of how far it is missed."""
    inside: int
    """The mask at the circuit's units. At the others it is one less that."""

    def mask(self, chosen: Float[Tensor, "*rows unit"]) -> Float[Tensor, "*rows unit"]:
        """Return the mask, given how far each unit is in the circuit."""
        return chosen if self.inside else 1 - chosen

    def target(self, gaps: Gaps) -> Float[Tensor, " pair"]:
        """Return the metric that meets it."""
        return gaps.clean if self.inside else gaps.empty


KEEP, REMOVE = Demand("error", 1), Demand("remainder", 0)
GoalName = Literal["both", "keep", "remove"]
Goal = tuple[Demand, ...]
"""Its loss is the sum of their figures."""
GOALS: dict[str, Goal] = {"both": (KEEP, REMOVE), "keep": (KEEP,), "remove": (REMOVE,)}
