"""What a circuit is fitted to do.

A *demand* is one test of a circuit. `KEEP` demands that the circuit alone gives the whole model's metric, so that it is
sufficient. `REMOVE` demands that the model without the circuit gives the empty circuit's metric, so that it is
necessary. A *goal* is one demand or both.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from jaxtyping import Float
from torch import Tensor

from lch_lens.circuits.measuring.gaps import Gaps


@dataclass(frozen=True)
class Demand:
    """One test of a circuit: the mask to run, and the metric that each pair should have under that mask."""

    figure: str
    """The field of a `Report` that says how far the demand is missed."""
    keeps_circuit: bool
    """True if the circuit is kept and all other units are removed, and False for the reverse."""

    def mask(self, membership: Float[Tensor, "*rows unit"]) -> Float[Tensor, "*rows unit"]:
        """Return the mask to run, given how far each unit is in the circuit, from 0 to 1."""
        return membership if self.keeps_circuit else 1 - membership

    def target(self, gaps: Gaps) -> Float[Tensor, " pair"]:
        """Return each pair's ideal metric: the whole model's, or for a removed circuit, that with all units removed."""
        return gaps.clean if self.keeps_circuit else gaps.empty


KEEP = Demand("error", keeps_circuit=True)
REMOVE = Demand("remainder", keeps_circuit=False)

Goal = tuple[Demand, ...]
"""The demands that a circuit should meet. Its loss is the sum of their figures."""
GoalName = Literal["both", "keep", "remove"]
GOALS: dict[str, Goal] = {"both": (KEEP, REMOVE), "keep": (KEEP,), "remove": (REMOVE,)}
