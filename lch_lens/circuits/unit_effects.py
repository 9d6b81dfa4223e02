"""`effects`: each unit's effect on a task, by integrated gradients, attribution patching or activation patching."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Int
from torch import Tensor, nn

from lch_lens.calls import public, warn
from lch_lens.circuits.formats.mib_file import read_mib_scores, write_mib
from lch_lens.circuits.measuring.effect_table import EffectTable
from lch_lens.circuits.measuring.exact_ablation import exact_effects
from lch_lens.circuits.measuring.experiment import Experiment, baseline_for
from lch_lens.circuits.measuring.gaps import warn_if_model_fails_task, warn_if_unaligned
from lch_lens.circuits.measuring.integrated_gradients import (
    GradientEffects,
    attribution_patching,
    cheapest_estimates,
    integrate_until_complete,
)
from lch_lens.circuits.measuring.precision_trials import exact_trial, gradient_trial, path_trial
from lch_lens.circuits.table_origin import TableOrigin, with_origin
from lch_lens.errors import CentroidError, check_choice, check_count
from lch_lens.models import Anatomy
from lch_lens.models.parts.layer_units import SAE_KINDS
from lch_lens.patching.baselines import BaselineName
from lch_lens.patching.precision import N_LARGEST, PrecisionName
from lch_lens.patching.run_settings import RunSettings
from lch_lens.patching.totals import EffectTotals
from lch_lens.patching.units.edge_graph import EdgeGraph
from lch_lens.patching.units.edge_units import EdgeTable
from lch_lens.tasks.task import Task
from lch_lens.tasks.task_data import Scope, task_data

_SIGNS = {"positive": 1, "negative": -1}
_ESTIMATE_MARGIN = 1.5
"""A unit is patched exactly if this many times its estimate would put it among the largest exact effects."""


@public
@dataclass(frozen=True, repr=False)
class Effects:
    """Each unit's mean effect on a task, from `effects`. A positive effect helps the behaviour.

    Attributes:
        method: How the effects were measured: "path", "gradient" or "exact".
        baseline: What a removed unit became.
        metric: The whole model's mean metric.
        gap: The mean of ``m(M) − m(∅)``. NaN unless the method is "path", as no other needs that pass.
        completeness: The sum of the path effects as a share of the gap: 1 but for the integral's error. NaN for other
            methods.
        n_steps: At how many points on the path a gradient was taken.
        n_examples: How many pairs the effects are the mean of.
        n_skipped: Pairs that were left out because the prompt and its counterfactual differ in length.
        tokens: The first prompt's tokens, if it is text.
        noise: If the effects were computed in half precision, about how far rounding moves each exact one. It is 0 in
            float32, and NaN for other methods.
        computed_in: The dtype that the effects were computed in. For a model in half precision it is "float32", unless
            rounding was found to be harmless.
    """

    _table: EffectTable
    method: str
    baseline: str
    metric: float
    gap: float
    completeness: float
    n_steps: int
    n_examples: int
    n_skipped: int
    tokens: list[str] | None
    noise: float = math.nan
    _graph: EdgeGraph | None = None
    """If the units are edges, the model's graph, which MIB's file describes."""
    computed_in: str | None = None
    _is_widened: bool = False
    """Whether a model in half precision was run in float32."""
    _sae_keys: Sequence[str] = ()
    """The keys of any SAEs' units, each with its SAE's fingerprint."""
    _lengths_differ: bool = False
    """Whether the prompts have several lengths, so that `tokens` doesn't say what stands at a position."""

    def to_frame(self) -> pd.DataFrame:
        """Return a row for each unit, in the model's order. By position that can be a billion rows, which `top` avoids.

        Returns:
            Each unit's `kind`, `layer`, `index` and `position`, its `effect`, and that effect's `stderr` over examples.
            An edge has a `source` and a `target` in place of the first three, and a position only if that was asked
            for. With `method="exact"`, the `exact` column says which effects are. With SAEs, `circuit_origin` holds
            their fingerprints, so that a `Circuit` of these rows refuses other SAEs.
        """
        return self._for_user(self._table.to_frame())

    def top(self, n: int = 10, *, sign: Literal["positive", "negative"] | None = None) -> pd.DataFrame:
        """Return the `n` rows of `to_frame` whose effects are largest in absolute value.

        Args:
            n: How many rows.
            sign: Take only the units that help the behaviour, "positive", or that hinder it. Defaults to both.
        """
        check_count("n", n)
        check_choice("sign", sign, (None, "positive", "negative"))
        return self._for_user(self._table.top(n, None if sign is None else _SIGNS[sign]))

    def _for_user(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Return rows as users get them: naming any SAEs, so that a circuit of the rows can check its own."""
        if self._sae_keys:
            return with_origin(rows, TableOrigin(sae_keys=self._sae_keys))
        return rows

    def to_mib(self, path: str | os.PathLike[str]) -> None:
        """Write the effects of edges as the scores of MIB's JSON file.

        Args:
            path: The file to write.
        """
        if self._graph is None or self._table.names.by_position:
            raise CentroidError('MIB\'s file is of edges. Take the effects with units="edges", and not by_position.')
        table = self._table.to_frame()
        write_mib(path, self._graph, table.assign(score=table["effect"]), in_graph=False)

    @classmethod
    def from_mib(cls, path: str | os.PathLike[str]) -> Effects:
        """Read the scores in MIB's JSON file, as effects. The file doesn't say how they were measured.

        They are of edges, or of heads and MLPs if the file scores only its nodes.

        Args:
            path: The file to read.
        """
        table, graph = read_mib_scores(path)
        return cls(
            table,
            method="a file",
            baseline="unknown",
            metric=math.nan,
            gap=math.nan,
            completeness=math.nan,
            n_steps=0,
            n_examples=0,
            n_skipped=0,
            tokens=None,
            _graph=graph,
        )

    def __repr__(self) -> str:
        text = f"Effects of {len(self._table):,} {'edges' if self._graph else 'units'} by {self.method}"
        if self.n_examples:
            text += f", on {self.n_examples:,} {'examples' if self.n_examples > 1 else 'example'}"
            text += f", against the {self.baseline} baseline"
        if not math.isnan(self.completeness):
            text += f", summing to {self.completeness:.1%} of the gap {self.gap:.3g}"
        if self._is_widened:
            text += ". They were computed in float32, as the model's half precision could have swamped them"
        return text


@public
def effects(
    model: nn.Module,
    task: Task,
    units: str | nn.Module | Sequence[str | nn.Module] = "neurons",
    baseline: BaselineName | None = None,
    method: Literal["path", "gradient", "exact"] = "path",
    by_position: bool = False,
    *,
    layers: int | Iterable[int] | None = None,
    n_steps: int | None = None,
    n_exact: int = 200,
    reference: Any = None,
    batch_size: int | None = None,
    processor: Any = None,
    progress: bool = True,
    distributed: bool = False,
    precision: PrecisionName = "auto",
    **model_kwargs: Any,
) -> Effects:
    """Return the signed effect of every neuron, head or edge on a task, with its standard error.

    Args:
        model: A model of any supported kind.
        task: The behaviour.
        units: "neurons", "heads" or a mixture's "experts"; or a list of heads and one of the others. Or "edges",
            from the embedding, each head and each MLP to every later query, key, value, MLP and the logits. Or
            SAELens SAEs and transcoders, alone or in a list with heads and neurons. Each has latents and an error.
            "mlps" are whole MLPs' outputs, alone or with heads. "residual" is the stream entering each block, which
            over several layers needs the method "exact" or "gradient".
        baseline: What a removed unit becomes: its value on the "counterfactual", its "mean" over tokens, its
            "position_mean", or "zero". Defaults to "counterfactual" if the task has counterfactuals and no `reference`
            is given, and else to "mean".
        method: "path" is integrated gradients, which shares out the gap between the whole model and the one with all
            these units removed. "gradient" is attribution patching, at about two forward passes. "exact" is activation
            patching: it removes each of the best `n_exact` alone.
        by_position: Give a unit an effect at each position, and not one for all positions together.
        layers: Take only these layers' units. The others run as usual.
        n_steps: How many gradients to take along the path. Defaults to 5, doubled until the effects sum to the gap
            within 2%.
        n_exact: How many units "exact" removes at least. It goes on until the top 20, or the top `n_exact` if that
            is fewer, are exact. Of "mlps" and "residual" it removes all.
        reference: The data for the means: texts, tensors, a dataset, the `Path` of a file, a task, or a `Reference`.
            Defaults to the task's prompts.
        batch_size: How many pairs go in one pass. Defaults to a size that suits the model and the prompts.
        processor: The tokenizer or image processor. Defaults to the model's.
        progress: Show a progress bar.
        distributed: Share the pairs among the processes of a `torchrun` job.
        precision: For a model in half precision. "auto" computes in float32 unless a trial shows that rounding is
            harmless, "float32" always does, and "model" never does.
        **model_kwargs: Arguments of the model's forward pass, `prepend_bos` and `template_options`.

    Returns:
        The effects, with `to_frame()` and `top(n)`.

    Example:
        >>> lch.circuits.effects(model, lch.circuits.Task.example(), units="heads").top(5)
    """
    check_choice("method", method, ("path", "gradient", "exact"))
    if n_steps is not None:
        check_count("n_steps", n_steps)
    check_count("n_exact", n_exact)
    if not baseline and reference is not None:
        baseline = "mean"
    settings = RunSettings(
        batch_size=batch_size,
        processor=processor,
        progress=progress,
        distributed=distributed,
        precision=precision,
        model_kwargs=model_kwargs,
    )
    with task_data(model, task, Scope(units, layers, by_position, baseline), "Effects", settings=settings) as data:
        if task.metric == "kl" and method == "gradient":
            raise CentroidError(
                'The KL divergence is flat at the whole model, so its gradient is zero. Use method="path".'
            )
        if method == "path":
            data.units.require_no_bottlenecks('method="path"')
        experiment = Experiment(data, baseline_for(data, reference=reference))
        return _measure_effects(task, experiment, method, n_steps, n_exact)


def _measure_effects(task: Task, experiment: Experiment, method: str, n_steps: int | None, n_exact: int) -> Effects:
    """Estimate every unit's effect by gradients, patch the largest if the method is "exact", and return the result."""
    data = experiment.data
    units = data.units
    warn_if_unaligned(experiment)
    estimates = _estimate_effects(experiment, method, n_steps)
    warn_if_model_fails_task(task, estimates.gaps.clean)
    exact_ids = _patch_largest(experiment, estimates.totals, n_exact) if method == "exact" else None
    first_tokens = data.pairs[0].tokens
    return Effects(
        EffectTable(units.names, estimates.totals, exact_ids),
        method=method,
        baseline=data.baseline_name,
        metric=float(estimates.gaps.clean.mean()),
        gap=float(estimates.gaps.per_pair.mean()),
        completeness=_completeness(estimates, units.anatomy) if method == "path" else math.nan,
        n_steps=estimates.n_steps,
        n_examples=len(data.pairs),
        n_skipped=data.n_skipped,
        tokens=None if first_tokens is None else data.preprocessor.token_texts(first_tokens),
        noise=data.precision.noise if method == "exact" else math.nan,
        _graph=units.graph if isinstance(units, EdgeTable) else None,
        computed_in=data.precision.computed_in,
        _is_widened=data.precision.is_widened,
        _sae_keys=[key for key in units.keys if key.startswith(SAE_KINDS)],
        _lengths_differ=len({pair.length for pair in data.pairs}) > 1,
    )


def _estimate_effects(experiment: Experiment, method: str, n_steps: int | None) -> GradientEffects:
    """Return every unit's effect by the method's gradients. For "exact", they only choose which units are patched."""
    if method == "path":
        experiment.choose_precision(path_trial(experiment), experiment.pairs)
        return integrate_until_complete(experiment, n_steps)
    if method == "gradient":
        experiment.choose_precision(gradient_trial(experiment), experiment.pairs)
        return attribution_patching(experiment, experiment.pairs)
    # The precision is chosen later, by a trial on the units that these estimates single out.
    return cheapest_estimates(experiment, experiment.pairs)


def _completeness(path_effects: GradientEffects, anatomy: Anatomy) -> float:
    """Return the sum of the effects as a share of the gap. If the gap is too near zero, warn and return NaN."""
    cause = path_effects.gaps.why_unusable(anatomy)
    if cause is not None:
        warn(f"{cause}, so the effects can't be read as shares of it.")
        return math.nan
    return path_effects.completeness


def _patch_largest(experiment: Experiment, totals: EffectTotals, n_exact: int) -> Int[Tensor, " chosen"]:
    """Replace the largest estimates among the totals by exact effects, and return the ids of those units.

    The first round patches `n_exact` units. Further rounds patch any unit whose estimate comes near the 20 largest
    exact effects (or `n_exact`, if that is fewer), so that an estimate isn't left among the top rows.
    """
    ids = totals.largest(n_exact).indices
    experiment.choose_precision(partial(exact_trial, experiment, ids[:N_LARGEST]), experiment.pairs)
    # A gradient can't tell which whole layers matter, so all of those are removed.
    whole_layers = _whole_layer_ids(experiment, len(totals))
    ids = torch.cat([ids, whole_layers[~torch.isin(whole_layers, ids)]])
    exact_ids = ids[:0]
    while len(ids):
        totals.replace(ids, exact_effects(experiment, experiment.pairs, ids))
        exact_ids = torch.cat([exact_ids, ids])
        smallest_of_top = totals.select(exact_ids).largest(min(N_LARGEST, n_exact)).scores[-1]
        near_top = totals.ids_where(partial(_comes_near, float(smallest_of_top)))
        ids = near_top[~torch.isin(near_top, exact_ids)]
    return exact_ids


def _comes_near(size: float, estimates: EffectTotals) -> Bool[Tensor, " unit"]:
    """Return whether each unit's estimate is near enough to an effect of this size that it could really exceed it."""
    return _ESTIMATE_MARGIN * estimates.means.abs() > size


def _whole_layer_ids(experiment: Experiment, n_ids: int) -> Int[Tensor, " chosen"]:
    """Return the ids below `n_ids` of the units that are a whole MLP or residual stream, at every position."""
    units = experiment.units
    at_first_position = np.flatnonzero(units.are_whole_layers(torch.arange(units.count, device="cpu")))
    offsets = np.arange(0, n_ids, units.count)
    return torch.from_numpy((offsets[:, None] + at_first_position).flatten())
