"""The damage that a circuit's knockout does to retained text, as a term of the fit's loss.

The damage is the KL divergence for each token, from real passes under the very baseline that `knockout` uses. Its
gradient is zero in a unit that isn't yet removed, so a second-order estimate says what removing that one would cost.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn import functional

from lch_lens.circuits.interventions.damage import row_damage
from lch_lens.circuits.interventions.retained_text import RetainedBatch, RetainedRow
from lch_lens.circuits.measuring.experiment import Experiment
from lch_lens.data.example import Unpadded
from lch_lens.data.pass_limit import Part
from lch_lens.engine.forward import run
from lch_lens.patching.baselines import Constant
from lch_lens.patching.patch_batch import PatchBatch
from lch_lens.patching.patcher import Patcher
from lch_lens.patching.units.sparse_masks import SparseMask

_MOST_PREDICTED = 32
"""How many of a row's first predictions are fitted on."""
_TOKENS_PER_STEP = 224
_FEWEST_ROWS_PER_STEP = 2
_MOST_ROWS_PER_STEP = 8
_ROWS_FOR_ESTIMATES = 24
_ROWS_FOR_FINALISTS = 12
_ESTIMATE_FACTOR = 3
"""The second-order estimate of a unit's damage is multiplied by this, as real damage is several times larger."""
_BYTES_KEPT = 2**28
"""How much of the unedited model's logits is kept from one step to the next."""


class _Rows(NamedTuple):
    """Some rows that are run together."""

    numbers: tuple[int, ...]
    """Their indices among the retained rows."""
    places: slice
    """Where they lie among the rows that were asked for."""
    batch: RetainedBatch
    unedited: Float[Tensor, "row step vocab"]


class KnockoutDamage:
    """Runs retained rows with units removed. Every process gets the same results.

    Args:
        experiment: The task's experiment, for its units, its processes and its limit on a pass.
        baseline: What `knockout` turns a unit into.
        rows: The retained text that may be fitted on.
    """

    def __init__(self, experiment: Experiment, baseline: Constant, rows: Sequence[RetainedRow]) -> None:
        self._experiment = experiment
        self._baseline = baseline
        n_positions = experiment.data.n_positions
        n_predicted = max(_MOST_PREDICTED, n_positions) if experiment.units.by_position else _MOST_PREDICTED
        self._rows = [_cut(row, n_predicted) for row in rows]
        self._lengths = [n_positions if row.n_prompt is None else len(row.tokens) for row in self._rows]
        self._mean_predicted = float(np.mean([row.n_predicted for row in self._rows]))
        self._kept_logits: dict[tuple[int, ...], Tensor] = {}
        rows_per_step = np.clip(_TOKENS_PER_STEP // np.mean(self._lengths), _FEWEST_ROWS_PER_STEP, _MOST_ROWS_PER_STEP)
        groups = np.array_split(np.arange(len(rows)), math.ceil(len(rows) / rows_per_step))
        self._groups: list[list[int]] = [group.tolist() for group in groups]

    def rows_of_steps(self, random: np.random.Generator) -> Iterator[list[int]]:
        """Yield the rows of each step of a fit without end: fixed groups, in a new order in each epoch."""
        while True:
            yield from (self._groups[number] for number in random.permutation(len(self._groups)))

    def gradients(
        self, rows: Sequence[int], candidates: Int[Tensor, " candidate"], memberships: Float[Tensor, "row candidate"]
    ) -> Float[Tensor, "row candidate"]:
        """Return the gradient of each row's damage in how far each candidate is in the circuit that is knocked out."""
        keeps = 1 - functional.pad(memberships, (0, 1))

        def gradients_of(part: _Rows) -> Float[Tensor, "row candidate"]:
            masks = SparseMask(candidates, keeps[None, part.places])
            return -self._patcher(part, partial(self._damage, part)).gradients(masks).gradients[0, :, :-1]

        return self._map(gradients_of, rows).to(memberships)

    def estimates(self, candidates: Int[Tensor, " candidate"], seed: int) -> Float[Tensor, " candidate"]:
        """Return about how much damage each candidate would do alone, from one backward pass over some rows.

        To second order it is half the Fisher information, which is the mean square of the gradient of a random sum of
        the log-probabilities.
        """
        whole_model = SparseMask(candidates, torch.ones(1, 1, len(candidates) + 1, device="cpu"))

        def squares_of(part: _Rows) -> Float[Tensor, "row candidate"]:
            weights = _random_weights(part, seed)

            def random_sum(logits: Float[Tensor, "row step vocab"]) -> Float[Tensor, " row"]:
                log_probabilities = logits.log_softmax(dim=-1, dtype=weights.dtype)
                return (weights * log_probabilities.where(weights != 0, 0)).sum(dim=(1, 2))

            return self._patcher(part, random_sum).gradients(whole_model).gradients[0, :, :-1].float().square()

        squares = torch.cat([self._map(squares_of, rows) for rows in self._first_groups(_ROWS_FOR_ESTIMATES)])
        return _ESTIMATE_FACTOR * squares.mean(dim=0) / (2 * self._mean_predicted)

    def of_circuits(self, circuits: Sequence[Int[Tensor, " chosen"]]) -> list[float]:
        """Return the damage that each circuit's knockout does to the first rows."""

        def damages_of(part: _Rows) -> Float[Tensor, "row circuit"]:
            return self._patcher(part, partial(self._damage, part)).metrics(map(SparseMask.removing, circuits)).T

        damages = torch.cat([self._map(damages_of, rows) for rows in self._first_groups(_ROWS_FOR_FINALISTS)])
        return damages.mean(dim=0).tolist()

    def _first_groups(self, n_rows: int) -> list[list[int]]:
        """Return the groups that hold the first `n_rows` rows."""
        return [group for group in self._groups if group[0] < n_rows]

    def _damage(self, part: _Rows, logits: Float[Tensor, "row step vocab"]) -> Float[Tensor, " row"]:
        """Return each row's summed KL divergence, scaled so that its mean over the rows is that for each token."""
        return row_damage(part.unedited, logits, part.batch.next_tokens, part.batch.counts).kl / self._mean_predicted

    def _patcher(self, part: _Rows, metric: Callable[[Tensor], Tensor]) -> Patcher[PatchBatch]:
        """Return the patcher of some rows, whose metric is a function of their logits."""
        batch = PatchBatch(
            prompts=part.batch.batch, metric=lambda logits, _: metric(logits), columns=part.batch.columns
        )
        return Patcher(self._experiment.units, self._baseline, batch, 1, self._experiment.data.bar.update)

    def _map(self, work: Callable[[_Rows], Tensor], rows: Sequence[int]) -> Float[Tensor, "row ..."]:
        """Return what `work` gives for each of the rows, on the CPU. The processes share them, in parts that fit."""
        experiment = self._experiment
        processes = experiment.processes
        lengths = [self._lengths[row] for row in rows]
        rows_that_fit = experiment.data.batch_size or max(1, experiment.token_budget // max(lengths))
        batch_size = min(rows_that_fit, math.ceil(len(rows) / processes.world))

        def run_part(first: int, part: Part) -> tuple[int, Tensor]:
            places = slice(first + part.rows.start, first + part.rows.stop)
            return places.start, work(self._prepared(tuple(rows[places]), places)).cpu()

        results: dict[int, Tensor] = {}
        for first in processes.share(range(0, len(rows), batch_size)):
            results.update(experiment.limit.map(partial(run_part, first), lengths[first : first + batch_size]))
        for share in processes.gather(dict(results)):
            results |= share
        return torch.cat([results[first] for first in sorted(results)])

    def _prepared(self, numbers: tuple[int, ...], places: slice) -> _Rows:
        """Return some rows as a batch, with the unedited model's logits, which are kept while memory allows."""
        experiment = self._experiment
        batch = RetainedBatch.of(experiment.data.preprocessor, [self._rows[number] for number in numbers])
        if experiment.limit.has_run_out:
            self._kept_logits.clear()
        logits = self._kept_logits.get(numbers)
        if logits is None:
            logits = run(experiment.units.anatomy, batch.batch, {"logits": batch.read})["logits"].detach()
            if sum(kept.nbytes for kept in self._kept_logits.values()) + logits.nbytes <= _BYTES_KEPT:
                self._kept_logits[numbers] = logits
        return _Rows(numbers, places, batch, logits)


def _cut(row: RetainedRow, n_predicted: int) -> RetainedRow:
    """Return a row with at most `n_predicted` predictions."""
    if row.n_prompt is None:
        return row
    return row._replace(example=Unpadded(row.tokens[: row.n_prompt + n_predicted], row.example.name))


def _random_weights(part: _Rows, seed: int) -> Float[Tensor, "row step vocab"]:
    """Return the roots of the unedited probabilities, with random signs that don't depend on a row's batch."""
    weights = part.unedited.float().softmax(dim=-1).sqrt_()
    for row_weights, number in zip(weights, part.numbers, strict=True):
        signs = 2 * np.random.default_rng([seed, number]).integers(2, size=row_weights.shape, dtype=np.int8) - 1
        row_weights.mul_(torch.from_numpy(signs).to(weights.device))
    return weights * part.batch.counts.to(weights.device)[..., None]
