"""A set of units: how well it explains a task, using it in one's own code, and its file."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import asdict, replace
from functools import partial
from typing import Any, Literal

import numpy as np
import pandas as pd
from torch import nn

from lch_lens.calls import public
from lch_lens.circuits.circuit_edits import applied, on_counterfactuals
from lch_lens.circuits.explaining.explanation import Explanation, explain
from lch_lens.circuits.explaining.path_patching import edges_of
from lch_lens.circuits.fitting.fitter import Fitter
from lch_lens.circuits.fitting.goals import GOALS
from lch_lens.circuits.fitting.report import Report, also_under_means, measure
from lch_lens.circuits.fitting.report_summary import summary_of
from lch_lens.circuits.formats import provenance
from lch_lens.circuits.formats.mib_file import read_mib, write_mib
from lch_lens.circuits.formats.provenance import Provenance
from lch_lens.circuits.measuring.experiment import Experiment, baseline_for
from lch_lens.circuits.measuring.gaps import warn_if_not_done, warn_if_unaligned
from lch_lens.circuits.measuring.precision_trials import path_trial, report_trial
from lch_lens.circuits.unit_tables import checked, kinds_in
from lch_lens.errors import CentroidError, check_choice, check_count
from lch_lens.latents.marks import are_among, marks_in, matching_key, without_mark
from lch_lens.models import anatomy_of
from lch_lens.models.architecture import Architecture
from lch_lens.models.parts.layer_units import CODED
from lch_lens.models.unhooked_calls import untapped
from lch_lens.patching.baselines import BASELINES, MEANS, BaselineName, Constant, zero_baseline
from lch_lens.patching.means import Means
from lch_lens.patching.units.edge_graph import on_paths
from lch_lens.patching.units.edge_units import EdgeTable
from lch_lens.patching.units.kinds import as_list, given_saes, marks_of, require_own_saes, saes_in, units_of
from lch_lens.patching.units.unit_set import UnitSet
from lch_lens.reference.reference import Reference, means_in
from lch_lens.reference.reference_data import means_of_reference, model_arguments
from lch_lens.reference.stored_means import OtherModel, StoredMeans
from lch_lens.tasks.task import Task
from lch_lens.tasks.task_data import Scope, TaskData, task_data


@public
class Circuit:
    """Some of a model's neurons and heads, or its edges. `find` returns one; make one to test units that you chose.

    Args:
        table: A row for each unit, with `kind`, `layer`, `index` and perhaps `position`, as `Effects.top` gives. Or a
            list of such tuples, such as `[("heads", 9, 6)]`. Or a table of `layer` and `neuron`, as from a sweep or
            `latent_neurons`. For edges, `source` and `target` in MIB's names, such as
            `[("a2.h11", "a3.h2<k>")]`.
        units: The kinds of which all other units are removed. Left out: the kinds in the table. A table from
            `to_frame` brings its circuit's `units`, `baseline`, `layers` and `prepend_bos`. For "latents" and their
            "error", pass the SAEs. The circuit remembers them as they are now, and refuses any others.
        baseline: As in `effects`.
        layers: The layers in which they are removed. Left out: all.

    Attributes:
        report: From `find`, its `Report` on the pairs that were held out, or on the fitted ones if none were.
        curve: From `find`, a row for the sizes 1, 5, 10, 20, 50 and so on up to its own, on those pairs: the report's
            four shares, each with the `_low` and `_high` of its interval; those of `random_` units and of the `top_`
            ones by effect, where they were measured; `fitted_error`; and whether the others are `held_out`.
        held_out: From `find`, the places in the task of the pairs that were held out.
        model: From `find`, the model's name.
        goal: From `find`, what it was fitted to do.

    Example:
        >>> lch.circuits.Circuit([("heads", 9, 6), ("heads", 9, 9)]).evaluate(model, task).knockout
    """

    def __init__(
        self,
        table: pd.DataFrame | Sequence[tuple[Any, ...]],
        units: str | nn.Module | Sequence[str | nn.Module] | None = None,
        baseline: BaselineName | None = None,
        *,
        layers: Sequence[int] | None = None,
    ) -> None:
        # A table from `to_frame`, edited or not, remembers how its circuit is run, but not how it was chosen.
        made = getattr(table, "attrs", {}).get("circuit", {})
        saes, baseline = saes_in(units), baseline or made.get("baseline")
        if saes:
            units = [*(own for own in as_list(units) if isinstance(own, str)), *CODED]
        units = units or made.get("units")
        known = Provenance(
            architecture=made.get("architecture") and Architecture(**made["architecture"]),
            prepend_bos=made.get("prepend_bos"),
            had_bos=made.get("had_bos"),
            saes=saes,
            marks_by_hand=marks_of(saes),
        )
        self._assemble(table, known, units, baseline, made.get("layers") if layers is None else layers)
        keys = made.get("keys", ())
        table_marks = marks_in(keys) or made.get("sae_marks", ())
        if saes:
            require_own_saes(self._table, keys, table_marks, known.marks_by_hand)
        elif self._is_of_saes:  # It can't be run yet, but it can be saved and then loaded with them.
            self._provenance = replace(known, marks_by_hand=table_marks)

    def _assemble(self, table: Any, known: Provenance, units: Any, baseline: str | None, layers: Any) -> None:
        check_choice("baseline", baseline, (None, *BASELINES))
        self._table, self._provenance = checked(table), known
        listed = [units] if isinstance(units, str) else kinds_in(self._table) if units is None else units
        self.units, self.baseline = list(dict.fromkeys(listed)), baseline
        self.layers = None if layers is None else list(map(int, layers))
        self.by_position = "position" in self._table and bool(self._table["position"].notna().all())
        if ("edges" in self.units) != ("source" in self._table):
            raise CentroidError('A table of edges goes with units="edges", and no other does. Leave out units=.')
        self.report, self.curve, self.held_out = known.report, known.curve, list(known.held_out)
        self.model, self.goal = known.model, known.goal

    @classmethod
    def _whole(cls, table: pd.DataFrame, known: Provenance, units: Any, baseline: str | None, layers: Any) -> Circuit:
        """Return a circuit that knows where it came from."""
        circuit = cls.__new__(cls)
        circuit._assemble(table, known, units, baseline, layers)
        return circuit

    def _untested(self, table: pd.DataFrame, baseline: str | None, **changes: Any) -> Circuit:
        known = replace(self._provenance, report=None, curve=None, **changes)
        return self._whole(table, known, self.units, baseline, self.layers)

    def __len__(self) -> int:
        return len(self._table)

    def __repr__(self) -> str:
        return self.summary()

    def summary(self) -> str:
        """Return what the circuit is and how well it does, in a few sentences."""
        return summary_of(self._table, self.units, self.layers, self.report, self.curve)

    def to_frame(self) -> pd.DataFrame:
        """Return a row for each unit, in the order chosen: kind, layer, index, position, and its effect on the fitted
        pairs by integrated gradients, with that effect's standard error. An edge has a source and a target in place
        of the first four."""
        table, known = self._table.copy(), self._provenance
        scope = {"units": self.units, "baseline": self.baseline, "layers": self.layers, "keys": [*known.counts]}
        architecture = None if known.architecture is None else asdict(known.architecture)
        origin = {"architecture": architecture, "prepend_bos": known.prepend_bos, "had_bos": known.had_bos}
        table.attrs = {"circuit": scope | origin | {"sae_marks": known.sae_marks}}
        return table

    def top(self, n: int) -> Circuit:
        """Return the circuit of the first `n` units, which is the one at that size of the curve. It has no report until
        you `evaluate` it. Of edges, it has up to `n` of the first that lie on whole paths.

        Args:
            n: How many units.
        """
        check_count("n", n)
        table = self._table.iloc[on_paths(self._table, n)] if "edges" in self.units else self._table[:n]
        if table.empty:
            raise CentroidError(f"No {n} of these edges make a path from the input to the logits. Ask for more.")
        return self._untested(table, self.baseline)

    def with_means(
        self, model: nn.Module, reference: Any, baseline: Literal["mean", "position_mean"] = "mean", **options: Any
    ) -> Circuit:
        """Return the same units, with means over some data as their baseline. They are taken once, and saved with it.

        Args:
            model: The model to take them from.
            reference: Texts, tensors, a dataset, the `Path` of a file, a task, or a `Reference`.
            baseline: One mean for each unit, or one for each unit and position.
            **options: `batch_size`, `processor`, `prepend_bos` and the model's own arguments.

        Example:
            >>> by_hand = lch.circuits.Circuit([("heads", 9, 6)]).with_means(model, ["The cat sat", "A dog ran off"])
        """
        check_choice("baseline", baseline, MEANS)
        units, options = self._units_of(model), self._provenance.options(options)
        kwargs = model_arguments(units, options)
        if isinstance(reference, Reference):
            stored = reference._means_for(units, kwargs)
        else:
            stored = StoredMeans.of(means_of_reference(units, reference, baseline, **options), units, kwargs)
        return self._untested(self._table, baseline, means=stored)

    @property
    def _is_of_saes(self) -> bool:
        return not set(self.units).isdisjoint(CODED)

    @property
    def _kinds(self) -> list[Any]:
        """Its `units`, as `effects` takes them."""
        if self._is_of_saes and not self._provenance.saes:
            raise CentroidError(
                "This circuit is of SAEs' latents. Pass those SAEs as Circuit's units=, or as load's saes=."
            )
        return [*(kind for kind in self.units if kind not in CODED), *self._provenance.saes]

    def _units_of(self, model: nn.Module) -> UnitSet:
        self._require_architecture(model)
        units = units_of(anatomy_of(model), self._kinds, self.layers, self.by_position)
        self._require_units(units)
        return units

    def _require_architecture(self, model: nn.Module) -> None:
        """Refuse a model in which the circuit's numbers name unrelated units. A fine-tune passes."""
        found_in = self._provenance.architecture
        if found_in is not None and not found_in.fits(given := Architecture.of(anatomy_of(model))):
            raise self._other_architecture(f"its architecture is {found_in}, and this model's is {given}")

    def _require_units(self, units: UnitSet) -> None:
        """Refuse units that aren't those that the circuit was chosen from."""
        known = self._provenance
        if not self._has_its_saes(units):
            raise CentroidError(
                "These aren't the SAEs whose latents this circuit is of, or they have changed since it was made. "
                "Pass those as they were, all of them and no others; or make the circuit again with these."
            )
        then, now = ({without_mark(key): n for key, n in counts.items()} for counts in (known.counts, units.counts))
        is_other_graph = known.graph and isinstance(units, EdgeTable) and known.graph.shapes != units.graph.shapes
        if is_other_graph or (then and then != now):
            raise self._other_architecture("its layers differ from this model's in number or size")

    def _has_its_saes(self, units: UnitSet) -> bool:
        """Return whether some units are of just the circuit's SAEs, each at its own place if that is known."""
        known = self._provenance
        given = marks_in(units.keys)
        are_in_place = all(matching_key(key, units.keys) for key in known.counts if key.startswith(CODED))
        return are_in_place and are_among(known.sae_marks, given) and are_among(given, known.sae_marks)

    def _other_architecture(self, cause: str) -> CentroidError:
        return CentroidError(
            f"This circuit was found in {self.model or 'another model'}: {cause}. So its units mean nothing here. Use "
            "that model or a fine-tune of it, or find a circuit in this one."
        )

    def _baseline_name(self, given: str | None, reference: Any) -> str | None:
        return given or ("mean" if reference is not None and self.baseline not in MEANS else self.baseline)

    @contextmanager
    def _experiment(
        self, model: nn.Module, task: Task, label: str, given: Mapping[str, Any]
    ) -> Iterator[tuple[Experiment, pd.DataFrame]]:
        """Yield a task's experiment, and the circuit's table with its positions as that task counts them."""
        self._require_architecture(model)
        known = self._provenance
        options = known.options(given)
        reference = options.pop("reference", None)
        scope = Scope(
            self._kinds, self.layers, self.by_position, self._baseline_name(options.pop("baseline", None), reference)
        )
        with task_data(model, task, scope, label, known.had_bos, **options) as data:
            self._require_units(data.units)
            data.units.require_no_bottlenecks("Testing or explaining a circuit")
            table = self._table_for(data)
            means = None
            if data.baseline_name in MEANS and reference is None and known.means is not None:
                means = known.means.for_units(data.units, data.preprocessor.kwargs).means
                if data.baseline_name == "position_mean":
                    _require_same_start(self._bos_of(means), data.has_bos, "these prompts")
            yield Experiment(data, baseline_for(data, means, reference)), table

    def _table_for(self, data: TaskData) -> pd.DataFrame:
        """Return the table with each unit at the same word as before, where a BOS token has come or gone."""
        if not self.by_position:
            return self._table
        had_bos = self._provenance.had_bos
        shift = 0 if had_bos is None or data.has_bos is None else int(data.has_bos) - int(had_bos)
        positions = self._table["position"] + shift
        if positions.min() < 0:
            raise CentroidError(
                "The circuit has units at the BOS token, and these prompts have none. Tokenise them with "
                "prepend_bos=True."
            )
        if positions.max() >= data.n_positions:
            raise CentroidError(
                f"The circuit has units at position {positions.max()}, which none of these prompts reaches. Use "
                "prompts of its own template, or a circuit that isn't by position."
            )
        return self._table.assign(position=positions)

    def _bos_of(self, means: Means) -> bool | None:
        """Return whether some means' positions were counted from a BOS token. Older files say only the circuit's."""
        return self._provenance.had_bos if means.has_bos is None else means.has_bos

    def evaluate(self, model: nn.Module, task: Task, **options: Any) -> Report:
        """Keep only the circuit, and then remove only it, on a task.

        Args:
            model: The circuit's model.
            task: Any task. The report counts those of its pairs that the circuit was fitted on.
            **options: `baseline`, if not the circuit's own, and the `**options` of `effects`. Means are over
                `reference` if you give one; else those that the circuit has; else over this task's prompts.

        Returns:
            Its `error`, `remainder`, `faithfulness` and `knockout`, with their `intervals`. Against counterfactuals,
            `under_means` has the same against the circuit's means.
        """
        with self._experiment(model, task, "Evaluate", options) as (experiment, table):
            warn_if_unaligned(experiment)
            data = experiment.data
            ids = data.units.ids(table)
            experiment.choose_precision(partial(report_trial, experiment, ids), data.pairs)
            measured = measure(experiment, data.pairs, {"circuit": (ids, GOALS["both"])})
            warn_if_not_done(task, measured.gaps.clean)
            report = measured.report("circuit", self._n_fitted(data), data.n_skipped)
            stored = self._provenance.means
            if data.baseline_name == "counterfactual" and stored is not None:
                with suppress(OtherModel):  # On a fine-tune, `knockout` refuses these means too.
                    means = stored.for_units(data.units, data.preprocessor.kwargs).means
                    report = also_under_means(report, experiment, means, data.pairs, ids)
            return report

    def _n_fitted(self, data: TaskData) -> int | None:
        """Return how many of a task's pairs had a part in choosing the circuit, if that is known."""
        if (fitted := self._provenance.fitted) is None:
            return None
        return sum(not fitted.isdisjoint({pair.keys[0], *pair.text_keys[:1]}) for pair in data.pairs)

    def stability(
        self, model: nn.Module, task: Task, *, n_resamples: int = 10, seed: int = 0, **options: Any
    ) -> pd.DataFrame:
        """Fit a circuit of this size and goal to resamples of a task, and count how often each unit is chosen again.

        Args:
            model: The circuit's model.
            task: The pairs to resample, with replacement.
            n_resamples: How many. Each costs about as much as `find`.
            seed: For the resamples and their fitting.
            **options: As for `evaluate`.

        Returns:
            The rows of `to_frame`, each with the `share` of the resamples that choose it.

        Example:
            >>> circuit.stability(model, task, n_resamples=3)
        """
        check_count("n_resamples", n_resamples)
        check_count("seed", seed, least=0)
        with self._experiment(model, task, "Resample", options) as (experiment, table):
            ids, pairs, random = experiment.units.ids(table), experiment.pairs, np.random.default_rng(seed)
            if len({pair.keys for pair in pairs}) < 2:
                raise CentroidError("Every resample of one example is that example. Give a task of several.")
            experiment.choose_precision(partial(path_trial, experiment), pairs)
            chosen = []
            for _ in range(n_resamples):
                resample = [pairs[index] for index in random.integers(len(pairs), size=len(pairs))]
                fitter = Fitter(experiment, resample, GOALS[self.goal or "both"], random)
                chosen.append(np.isin(ids, fitter.fit(len(self))))
            shares = self.to_frame().assign(share=np.mean(chosen, axis=0))
            shares.attrs["computed_in"] = experiment.data.precision.computed_in
            return shares

    def edges(self, model: nn.Module, task: Task, *, n_exact: int = 200, **options: Any) -> pd.DataFrame:
        """Return the direct effects among the circuit's units, and from each to the logits, by path patching.

        An edge's effect is ``m(M)`` less the metric when the target alone sees the source at its baseline: every unit
        of the circuit's kinds between them is held as it was, and all else runs as usual. In a circuit of edges,
        these are its own edges.

        Args:
            model: The circuit's model.
            task: The examples to average over. Each unit, and each exact edge, costs a pass over them.
            n_exact: How many of the largest edges are really patched. The others are first-order estimates.
            **options: As for `evaluate`.

        Returns:
            A row for each edge, largest first: `source` and `target` as rows of `to_frame` (-1 for the logits), their
            names, `effect`, `stderr` and `exact`. For an edge into a head, `query`, `key` and `value` estimate its
            effect through each of those alone, and `via` names the largest. In a circuit of edges, `source` and
            `target` are rows of the explanation's `nodes`.
        """
        check_count("n_exact", n_exact, least=0)
        with self._experiment(model, task, "Edges", options) as (experiment, table):
            return edges_of(experiment, table, experiment.pairs, n_exact)

    def explain(
        self, model: nn.Module, task: Task, *, n_examples: int = 64, n_exact: int = 30, **options: Any
    ) -> Explanation:
        """Return what each unit does, for `plots.write_circuit_page`.

        Args:
            model: The circuit's model.
            task: The examples.
            n_examples: How many of them to take, evenly spread. The edges take a quarter as many.
            n_exact: As for `edges`.
            **options: As for `evaluate`.

        Returns:
            The edges, each neuron's tokens, each unit's examples, each head's attention, and a map of effects.
        """
        check_count("n_examples", n_examples)
        check_count("n_exact", n_exact, least=0)
        with self._experiment(model, task, "Explain", options) as (experiment, table):
            return explain(experiment, table, n_examples, n_exact)

    # ---- In the user's own code

    def knockout(
        self,
        model: nn.Module,
        *,
        baseline: BaselineName | None = None,
        counterfactuals: Any = None,
        reference: Any = None,
        **options: Any,
    ) -> AbstractContextManager[None]:
        """Return a context in which the circuit's units are at their baseline: in every pass, in `generate`, and in
        any thread.

        Args:
            model: The circuit's model.
            baseline: "mean", "position_mean" or "zero". Left out: the counterfactuals if they are given, and else the
                circuit's own. One that was found against counterfactuals then takes its means, and its
                `report.under_means` has the figures of that edit.
            counterfactuals: An input as the model takes it, of the same shape as the one that you will pass.
            reference: The data for the means, as in `with_means`. Left out: the means that the circuit has.
            **options: How the counterfactuals or the reference are run: `processor`, `prepend_bos`, `padding_side`,
                `batch_size` and the model's own arguments.

        Example:
            >>> with circuit.knockout(model):
            ...     logits = model("The keys to the cabinet")
        """
        return self._applied(model, (0, 1), baseline, counterfactuals, reference, options)

    def only(
        self,
        model: nn.Module,
        *,
        baseline: BaselineName | None = None,
        counterfactuals: Any = None,
        reference: Any = None,
        **options: Any,
    ) -> AbstractContextManager[None]:
        """Return a context in which all other units of the circuit's kinds are at their baseline. See `knockout`.

        Args:
            model: The circuit's model.
            baseline: "mean", "position_mean" or "zero", as in `knockout`.
            counterfactuals: An input of the same shape as the one that you will pass.
            reference: The data for the means, if not the circuit's own.
            **options: As in `knockout`.
        """
        return self._applied(model, (1, 0), baseline, counterfactuals, reference, options)

    def scaled(
        self, model: nn.Module, factor: float, *, baseline: BaselineName = "zero", reference: Any = None, **options: Any
    ) -> AbstractContextManager[None]:
        """Return a context in which the circuit's units are some times as far from their baseline. See `knockout`.

        Args:
            model: The circuit's model.
            factor: 0 removes them, 1 changes nothing, and 2 doubles them.
            baseline: "zero", "mean" or "position_mean".
            reference: The data for the means, if not the circuit's own.
            **options: As in `knockout`.
        """
        if not math.isfinite(factor):
            raise CentroidError(f"factor must be a finite number, not {factor}.")
        return self._applied(model, (factor, 1), baseline, None, reference, options)

    def _applied(self, model: nn.Module, mask: tuple[float, float], *arguments: Any) -> AbstractContextManager[None]:
        units = self._units_of(model)
        return self._masked(units, mask, *self._live_baseline(units, *arguments))

    def _masked(
        self, units: UnitSet, mask: tuple[float, float], baseline: Constant, means: Means | None = None
    ) -> AbstractContextManager[None]:
        """Return the context for a mask's values inside and outside the circuit. `means` are the baseline's."""
        if mask[1] != 1:
            units.require_no_bottlenecks("only")
        had_bos = self._provenance.had_bos if self.by_position else None
        if means is not None and baseline.name == "position_mean":
            _require_same_start(self._bos_of(means), had_bos, "the circuit's own prompts")
            had_bos = self._bos_of(means)
        return applied(units, units.ids(self._table), *mask, baseline, had_bos)

    def _live_baseline(
        self, units: UnitSet, given: str | None, counterfactuals: Any, reference: Any, options: Mapping[str, Any]
    ) -> tuple[Constant, Means | None]:
        """Return the baseline that a context's arguments ask for, and any means that it is made of."""
        options, own = self._provenance.options(options), self._baseline_name(None, reference)
        name = given or (
            "counterfactual" if counterfactuals is not None else own if own in (*MEANS, "zero") else "mean"
        )
        if counterfactuals is not None and name != "counterfactual":
            raise CentroidError(f"counterfactuals= and baseline={name!r} each say what a unit becomes. Choose one.")
        if counterfactuals is None:
            check_choice("baseline", name, (*MEANS, "zero"))
        kwargs = model_arguments(units, options)
        if reference is not None:
            check_choice("With reference=, the baseline", name, MEANS)
            # Without any open block's edits, so that nested blocks give what one block of all their units does.
            take_means = partial(means_of_reference, units, reference, name, **options)
            means = means_in(reference, units, kwargs) or untapped(take_means)
            return means.baseline(name, units), means
        if counterfactuals is not None:
            return on_counterfactuals(units, counterfactuals, options), None
        if name == "zero":
            return zero_baseline(units), None
        if (stored := self._provenance.means) is None:
            raise CentroidError(
                'This circuit has no means. Pass reference=, the data to take them over; or baseline="zero", or '
                "counterfactuals=."
            )
        means = stored.for_units(units, kwargs).means
        return means.baseline(name, units), means

    # ---- Its file

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the circuit, with its curve, report and means, as a safetensors file.

        Args:
            path: The file to write.
        """
        shown = {name: getattr(self, name) for name in ("report", "curve", "held_out", "model")}
        scope = Scope(self.units, self.layers, self.by_position, self.baseline)
        provenance.save(path, self._table, scope, replace(self._provenance, **shown))

    def to_mib(self, path: str | os.PathLike[str], model: nn.Module | None = None, *, by_rank: bool = False) -> None:
        """Write a circuit of edges as MIB's JSON file. Each has its effect as its score, and all other edges have 0.

        Args:
            path: The file to write.
            model: The circuit's model. Only a circuit made by hand needs it.
            by_rank: Give scores that fall with each row, so that MIB's own curve takes the edges in this order.
        """
        if "edges" not in self.units:
            raise CentroidError('MIB\'s file is of edges. Find a circuit with units="edges".')
        units = None if model is None else self._units_of(model)
        graph = units.graph if isinstance(units, EdgeTable) else self._provenance.graph
        if graph is None:
            raise CentroidError("MIB's file lists all of a model's edges, so a circuit made by hand needs model=.")
        scores = range(len(self), 0, -1) if by_rank else self._table["effect"].fillna(1)
        write_mib(path, graph, self._table.assign(effect=scores), in_graph=True)

    @classmethod
    def from_mib(cls, path: str | os.PathLike[str], size: int | None = None) -> Circuit:
        """Read MIB's JSON file. The edges come in the order of their absolute scores, which are their `effect`.

        Args:
            path: The file to read.
            size: Take this many of the best edges that lie on whole paths. Left out: those that are `in_graph`.
        """
        check_count("size", 1 if size is None else size)
        graph, table = read_mib(path)
        table = table.sort_values("effect", key=abs, ascending=False, kind="stable")
        table = table[table["in_graph"]] if size is None else table.iloc[on_paths(table, size)]
        if table.empty:
            raise CentroidError(f"{path} has scores, but no edge is in_graph. Pass size=, or use Effects.from_mib.")
        known = Provenance(graph=graph)
        return cls._whole(table, known, "edges", None, None)

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, saes: nn.Module | Sequence[nn.Module] = ()) -> Circuit:
        """Read what `save` wrote.

        Args:
            path: The file to read.
            saes: To run a circuit of latents, its SAEs. The file knows them, but doesn't hold them.
        """
        table, scope, known = provenance.load(path)
        known = replace(known, saes=given_saes(saes))
        if not known.sae_marks and not set(scope["units"]).isdisjoint(CODED):
            # The file names no SAEs, so these become the circuit's own.
            known = replace(known, marks_by_hand=marks_of(known.saes))
        return cls._whole(table, known, **scope)


def _require_same_start(means_have_bos: bool | None, prompts_have_bos: bool | None, prompts: str) -> None:
    """Refuse means by position from other first tokens. A first token's activations are like no other's, so moving the
    means along by one wouldn't mend that."""
    if None not in (means_have_bos, prompts_have_bos) and means_have_bos != prompts_have_bos:
        raise CentroidError(
            f"These means by position are of texts {'with' if means_have_bos else 'without'} a BOS token, unlike "
            f"{prompts}. Give both the same prepend_bos, or take the means again with reference= or with_means."
        )
