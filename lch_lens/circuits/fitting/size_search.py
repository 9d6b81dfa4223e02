"""Finding the smallest circuit that reaches a target error or remainder.

A circuit of the largest allowed size is fitted first, and is cut to the shortest start of its ranking that reaches the
target. A fit does best near its own size, so a second circuit is fitted at the size of that cut, and is cut likewise.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from jaxtyping import Int
from torch import Tensor

from lch_lens.circuits.fitting.fitter import Fitter
from lch_lens.circuits.fitting.goals import Demand
from lch_lens.circuits.fitting.measurements import CircuitTest, measure
from lch_lens.errors import CentroidError
from lch_lens.tasks.pairs import Pair

_SIZE_GROWTH = 1.5
"""The ratio between the sizes that are tried first."""
_SIZE_RESOLUTION = 20
"""The bisection stops once it knows the size to one part in this many."""


@dataclass(frozen=True)
class SizeSearch:
    """A search for the smallest circuit whose shortfall on one demand is at most a target."""

    fitter: Fitter
    demand: Demand
    """`KEEP` if the target is for the error, and `REMOVE` if it is for the remainder."""
    target: float
    pairs: Sequence[Pair]
    """The pairs on which the shortfall is judged."""

    def smallest_circuit(self, largest_size: int) -> Int[Tensor, " chosen"]:
        """Return the ids of the smallest circuit found to reach the target error or remainder, and refuse if none does.

        A fit does best near its own size, so a second one is made at the size that the first turns out to need.
        """
        ranking = self.fitter.fit(largest_size)
        first_cut = self._shortest_start(ranking)
        if first_cut is None:
            sparing = "" if self.fitter.sparing is None else " Units that would damage the retained text were avoided."
            raise CentroidError(
                f"Even the circuit of {len(ranking)} units misses the target {self.demand.figure} of {self.target}: it "
                f"has {self._shortfall(ranking, len(ranking)):.3f}. Pass a larger size or a higher target. For that "
                f"circuit itself, leave out error=.{sparing}"
            )
        second_cut = self._shortest_start(self.fitter.fit(len(first_cut)))
        return first_cut if second_cut is None else second_cut

    def _shortest_start(self, ranking: Int[Tensor, " ranked"]) -> Int[Tensor, " chosen"] | None:
        """Return the fewest top units of a ranking, to within 5%, that reach the target error or remainder, or None."""
        # The shortfall needn't fall with every unit, so a bisection of the whole range could miss a small circuit.
        sizes = _growing_sizes(len(ranking))
        shortfalls = self._shortfalls(ranking, sizes)
        enough = next((size for size in sizes if shortfalls[size] <= self.target), None)
        if enough is None:
            return None
        too_few = max((size for size in sizes if size < enough), default=0)
        while enough - too_few > max(1, enough // _SIZE_RESOLUTION):
            middle = (too_few + enough) // 2
            if self._shortfall(ranking, middle) <= self.target:
                enough = middle
            else:
                too_few = middle
        return self.fitter.experiment.units.best_of_ranking(ranking, enough)

    def _shortfalls(self, ranking: Int[Tensor, " ranked"], sizes: Iterable[int]) -> dict[int, float]:
        """Return the error or remainder of a ranking's top units at each of several sizes, all measured in one go."""
        experiment = self.fitter.experiment
        tests = {size: CircuitTest(experiment.units.best_of_ranking(ranking, size), (self.demand,)) for size in sizes}
        measurements = measure(experiment, self.pairs, tests, quiet=True)
        return {size: measurements.shortfall(size, self.demand).value for size in tests}

    def _shortfall(self, ranking: Int[Tensor, " ranked"], size: int) -> float:
        """Measure the first `size` units of a ranking, and return their error or remainder."""
        return self._shortfalls(ranking, [size])[size]


def _growing_sizes(largest_size: int) -> list[int]:
    """Return the circuit sizes to try before bisecting: growing geometrically from 1, and ending at `largest_size`."""
    sizes = {largest_size}
    power = 0
    while _SIZE_GROWTH**power < largest_size:
        sizes.add(round(_SIZE_GROWTH**power))
        power += 1
    return sorted(sizes)
