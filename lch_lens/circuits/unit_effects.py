"""`effects`: each unit's effect on a behaviour."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import pandas as pd
import torch
from torch import nn

from lch_lens.calls import public, warn
from lch_lens.circuits.formats.mib_file import read_mib, write_mib
from lch_lens.circuits.measuring.exact_ablation import exact_effects
from lch_lens.circuits.measuring.experiment import Experiment, baseline_for
from lch_lens.circuits.measuring.gaps import warn_if_not_done, warn_if_unaligned
from lch_lens.circuits.measuring.integrated_gradients import STEPS, integrate, integrate_closely
from lch_lens.circuits.measuring.precision_trials import exact_trial, gradient_trial, path_trial
from lch_lens.errors import CentroidError, check_choice, check_count
from lch_lens.patching.baselines import BaselineName
from lch_lens.patching.precision import N_LARGEST
from lch_lens.patching.units.edge_graph import EdgeGraph
from lch_lens.tasks.task import Task
from lch_lens.tasks.task_data import Scope, task_data


@public
@dataclass(frozen=True, repr=False)
class Effects:
    """Each unit's mean effect on a task. A positive one helps the behaviour.

    Attributes:
        metric: The whole model's mean.
        gap: The mean of ``m(M) − m(∅)``. NaN for gradients, which don't need that pass.
        completeness: The sum of the path effects as a share of the gap: 1 but for the integral's error. NaN for other
            methods.
        n_steps: The points on the path at which a gradient was taken.
        n_skipped: Pairs that were left out because their halves differ in length.
        tokens: Those of the first prompt.
        noise: If they were computed in half precision, about how far rounding moves each exact effect. It is 0 in
            float32, and NaN for other methods.
        computed_in: The dtype that they were computed in. For a model in half precision it is "float32", unless
            rounding was found to be harmless.
    """

    _table: pd.DataFrame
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
    computed_in: str | None = None
    _is_widened: bool = False

    def to_frame(self) -> pd.DataFrame:
        """Return a row for each unit: kind, layer, index, position, effect, and its standard error over examples.
        With `method="exact"`, an `exact` column says which effects are. An edge has a source and a target in place of
        the first three, and a position only if that was asked for."""
        return self._table.copy()

    def top(self, n: int = 10, *, sign: Literal["positive", "negative"] | None = None) -> pd.DataFrame:
        """Return the `n` rows of `to_frame` with the largest effects.

        Args:
            n: How many rows.
            sign: Take only the units that help the behaviour, "positive", or that hinder it. Left out: either.
        """
        check_count("n", n)
        check_choice("sign", sign, (None, "positive", "negative"))
        effect = self._table["effect"]
        sizes = effect.abs() if sign is None else effect[effect > 0 if sign == "positive" else effect < 0].abs()
        return self._table.loc[sizes.nlargest(n).index].reset_index(drop=True)

    def to_mib(self, path: str | os.PathLike[str]) -> None:
        """Write the effects of edges as the scores of MIB's JSON file.

        Args:
            path: The file to write.
        """
        if self._graph is None or "position" in self._table:
            raise CentroidError('MIB\'s file is of edges. Take the effects with units="edges", and not by_position.')
        write_mib(path, self._graph, self._table, in_graph=False)

    @classmethod
    def from_mib(cls, path: str | os.PathLike[str]) -> Effects:
        """Read the scores in MIB's JSON file, as the effects of edges. Nothing else is known of them.

        Args:
            path: The file to read.
        """
        graph, table = read_mib(path)
        table = table.drop(columns="in_graph").assign(stderr=math.nan)
        return cls(table, "a file", "unknown", math.nan, math.nan, math.nan, 0, 0, 0, None, _graph=graph)

    def __repr__(self) -> str:
        text = f"Effects of {len(self._table):,} {'edges' if self._graph else 'units'} by {self.method}"
        if self.n_examples:
            text += f", on {self.n_examples:,} {'examples' if self.n_examples > 1 else 'example'}"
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
    **options: Any,
) -> Effects:
    """Return the signed effect of every neuron, head or edge on a task, with its standard error.

    Args:
        model: A model of any supported kind.
        task: The behaviour.
        units: "neurons", "heads" or a mixture's "experts"; or a list of heads and one of the others. Or "edges",
            from the embedding, each head and each MLP to every later query, key, value, MLP and the logits. Or
            SAELens SAEs and transcoders, alone or in a list with heads and neurons. Each has latents and an error.
        baseline: What a removed unit becomes: its value on the "counterfactual", its "mean" over tokens, its
            "position_mean", or "zero". Left out: the first if the task has counterfactuals, and else the second.
        method: "path" is integrated gradients, which shares out the gap between the whole model and the one with all
            these units removed. "gradient" is attribution patching, at about two forward passes. "exact" is activation
            patching: it removes each of the best `n_exact` alone.
        by_position: Give a unit an effect at each position, and not one for all positions together.
        layers: Take only these layers' units. The others run as usual.
        n_steps: How many gradients to take along the path. Left out: 5, doubled until the effects sum to the gap within
            2%.
        n_exact: How many units "exact" removes at least. It goes on until the top 20 are exact.
        reference: The data for the means: texts, tensors, a dataset, the `Path` of a file, or a task. Left out: the
            task's prompts.
        **options: `batch_size`, `processor`, `progress`, `distributed` and the model's own arguments, as in
            `neuron_attribution`. And `precision`, for a model in half precision: "auto" computes in float32 unless a
            trial shows that rounding is harmless, "float32" always does, and "model" never does.

    Returns:
        The effects, with `to_frame()` and `top(n)`.

    Example:
        >>> lch.circuits.effects(model, lch.circuits.Task.example(), units="heads").top(5)
    """
    check_choice("method", method, ("path", "gradient", "exact"))
    check_count("n_steps", 1 if n_steps is None else n_steps)
    check_count("n_exact", n_exact)
    scope = Scope(units, layers, by_position, baseline or (None if reference is None else "mean"))
    with task_data(model, task, scope, "Effects", **options) as data:
        if task.metric == "kl" and method == "gradient":
            raise CentroidError(
                'The KL divergence is flat at the whole model, so its gradient is zero. Use method="path".'
            )
        if method == "path":
            data.units.require_no_bottlenecks('method="path"')
        experiment, anatomy = Experiment(data, baseline_for(data, reference=reference)), data.units.anatomy
        warn_if_unaligned(experiment)
        if method == "path":
            experiment.choose_precision(partial(path_trial, experiment), data.pairs)
            found = integrate_closely(experiment, n_steps)
        else:
            if method == "gradient":
                experiment.choose_precision(partial(gradient_trial, experiment), data.pairs)
            found = integrate(experiment, data.pairs, STEPS if task.metric == "kl" else 0)
        table = data.units.to_frame(torch.arange(len(found.totals.total), device="cpu"))
        table = table.assign(effect=found.totals.mean, stderr=found.totals.stderr)
        if "latents" in data.units.kinds:  # So that a circuit of its rows knows their SAEs.
            table.attrs = {"circuit": {"keys": data.units.keys}}
        warn_if_not_done(task, found.gaps.clean)
        if method == "exact":
            _make_exact(experiment, table, n_exact)
        completeness = math.nan
        if method == "path" and (cause := found.gaps.why_unusable(anatomy)):
            warn(f"{cause}, so the effects can't be read as shares of it.")
        elif method == "path":
            completeness = found.completeness
        first = data.pairs[0].tokens
        tokens = None if first is None else data.preprocessor.token_texts(first)
        return Effects(
            table,
            method=method,
            baseline=data.baseline_name,
            metric=float(found.gaps.clean.mean()),
            gap=float(found.gaps.each.mean()),
            completeness=completeness,
            n_steps=found.n_steps or 1,
            n_examples=len(data.pairs),
            n_skipped=data.n_skipped,
            tokens=tokens,
            noise=data.precision.noise if method == "exact" else math.nan,
            _graph=getattr(data.units, "graph", None),
            computed_in=data.precision.computed_in,
            _is_widened=data.precision.is_widened,
        )


def _make_exact(experiment: Experiment, table: pd.DataFrame, n_exact: int) -> None:
    """Put exact effects in place of the largest estimates, until no estimate is near the exact top 20."""
    table["exact"] = False
    sizes = table["effect"].abs()
    best = sizes.nlargest(n_exact).index
    largest = torch.tensor(best[:N_LARGEST].to_numpy(), device="cpu")
    experiment.choose_precision(partial(exact_trial, experiment, largest), experiment.pairs)
    # A gradient can't tell which whole layers matter, so all of those are removed.
    whole_layers = table.index[experiment.units.are_whole_layers(torch.arange(len(table), device="cpu"))]
    best = best.append(whole_layers.difference(best))
    while len(best):
        totals = exact_effects(experiment, experiment.pairs, torch.tensor(best.to_numpy(), device="cpu"))
        table.loc[best, "effect"] = totals.mean
        table.loc[best, "stderr"] = totals.stderr
        table.loc[best, "exact"] = True
        bar = table["effect"][table["exact"]].abs().nlargest(min(N_LARGEST, n_exact)).min()
        best = table.index[~table["exact"] & (1.5 * sizes > bar)]
