"""A set of units: how well it explains a task, using it in one's own code, and its file."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from lch_lens.calls import public, warn
from lch_lens.circuits.edges import edges_of
from lch_lens.circuits.explanation import Explanation, explain
from lch_lens.circuits.patching import Baseline, Patching, patching, zeros_of
from lch_lens.circuits.report import Report, measure
from lch_lens.circuits.task import Task
from lch_lens.circuits.unit_effects import warn_if_not_done, warn_if_unaligned
from lch_lens.circuits.unit_table import NAME, UnitTable
from lch_lens.engine.batch import Batch
from lch_lens.engine.edits import Edit
from lch_lens.engine.forward import following, run
from lch_lens.engine.layout import TokenLayout
from lch_lens.engine.reads import Activation, SiteTensor
from lch_lens.errors import CentroidError, check_choice, check_count
from lch_lens.files import Format
from lch_lens.models import Anatomy, anatomy_of
from lch_lens.models.units import KINDS, Units

_FORMAT = Format("circuit", 1, "Circuit.save")


@public
class Circuit:
    """Some of a model's neurons and heads. `find` returns one; make one yourself to test units that you chose.

    Args:
        table: A row for each unit, with `kind`, `layer`, `index` and perhaps `position`, as `Effects.top` gives. Or a
            list of such tuples, such as `[("heads", 9, 6)]`. Or a table of `layer` and `neuron`, as from a sweep or
            `latent_neurons`.
        units: The kinds of which all other units are removed. Left out: the kinds in the table. A table from
            `to_frame` brings its circuit's `units`, `baseline` and `layers`.
        baseline: As in `effects`.
        layers: The layers in which they are removed. Left out: all.

    Attributes:
        report: From `find`, its `Report` on the pairs that were held out, or on the fitted ones if none were.
        curve: From `find`, a row for each size up to its own: `error`, `faithfulness` and `knockout` on those pairs,
            the same for random units, `fitted_error`, and whether the first six are `held_out`.
        held_out: From `find`, the places in the task of the pairs that were held out.
        model: From `find`, the model's name.

    Example:
        >>> lch.circuits.Circuit([("heads", 9, 6), ("heads", 9, 9)]).evaluate(model, task).knockout
    """

    def __init__(
        self,
        table: pd.DataFrame | Sequence[tuple[Any, ...]],
        units: str | Sequence[str] | None = None,
        baseline: Baseline = None,
        *,
        layers: Sequence[int] | None = None,
    ) -> None:
        check_choice("baseline", baseline, (None, "counterfactual", "mean", "zero"))
        self._table = _checked(table)
        # A table from `to_frame`, edited or not, remembers which other units its circuit removes.
        made = getattr(table, "attrs", {}).get("circuit", {})
        units, baseline = units or made.get("units"), baseline or made.get("baseline")
        layers = made.get("layers") if layers is None else layers
        listed = [units] if isinstance(units, str) else self._table["kind"] if units is None else units
        self.units, self.baseline = list(dict.fromkeys(listed)), baseline
        self.layers = None if layers is None else list(map(int, layers))
        self.by_position = bool(self._table["position"].notna().all())
        self.report: Report | None = None
        self.curve: pd.DataFrame | None = None
        self.held_out: list[int] = []
        self.model: str | None = None
        self._fitted_keys: set[int] = set()
        self._means: dict[str, Tensor] = {}
        """By "kind.layer", each unit's mean over the task."""

    def __len__(self) -> int:
        return len(self._table)

    def __repr__(self) -> str:
        return self.summary()

    def summary(self) -> str:
        """Return what the circuit is and how well it does, in a sentence or two."""
        counts = self._table["kind"].value_counts()
        parts = " and ".join(f"{n:,} {kind if n > 1 else kind[:-1]}" for kind, n in counts.items())
        if (report := self.report) is None or self.curve is None:
            return f"Circuit of {parts}"
        examples = f"{report.n_examples:,} {'held-out' if report.held_out else 'fitted'} example" + "s" * (
            report.n_examples > 1
        )
        random = self.curve.iloc[-1]["random_error"]
        where = "" if self.layers is None else f" in layers {', '.join(map(str, self.layers))}"
        text = f"With only {parts} kept, of all the {' and '.join(self.units)}{where}, "
        text += f"{report.error:.0%} of the behaviour is unexplained on {examples}; "
        text += f"with as many random units, {random:.0%}."
        if not pd.isna(report.knockout):
            text += f" Knocking the circuit out removes {report.knockout:.0%} of the behaviour."
        return text + ("" if report.held_out else " Nothing was held out, so these figures flatter the circuit.")

    def to_frame(self) -> pd.DataFrame:
        """Return a row for each unit, in the order chosen: kind, layer, index, position, and its path effect on the
        fitted pairs with that effect's standard error."""
        table = self._table.copy()
        table.attrs = {"circuit": {"units": self.units, "baseline": self.baseline, "layers": self.layers}}
        return table

    def top(self, n: int) -> Circuit:
        """Return the circuit of the first `n` units, which is the one at that size of the curve. It has no report until
        you `evaluate` it.

        Args:
            n: How many units.
        """
        check_count("n", n)
        part = Circuit(self._table[:n], self.units, self.baseline, layers=self.layers)
        part.model, part.held_out, part._fitted_keys, part._means = (
            self.model,
            self.held_out,
            self._fitted_keys,
            self._means,
        )
        return part

    def _patching(
        self, model: nn.Module, task: Task, label: str, options: Mapping[str, Any]
    ) -> AbstractContextManager[Patching]:
        options = dict(options)
        baseline = options.pop("baseline", None) or self.baseline
        return patching(model, task, self.units, self.layers, baseline, self.by_position, label=label, **options)

    def evaluate(self, model: nn.Module, task: Task, **options: Any) -> Report:
        """Keep only the circuit, and then remove only it, on a task.

        Args:
            model: The circuit's model.
            task: Any task. The report counts those of its pairs that the circuit was fitted on.
            **options: `baseline`, if not the circuit's own, and the options of `effects`.

        Returns:
            Its `faithfulness`, `error` and `knockout`.
        """
        with self._patching(model, task, "Evaluate", options) as setting:
            warn_if_unaligned(setting)
            ids = setting.table.ids(self._table)
            if self.by_position and (last := self._table["position"].max()) >= setting.n_positions:
                warn(f"The circuit has units at position {last}, which none of these prompts reaches.")
            measured = measure(setting, setting.pairs, {"kept": (ids, 1), "removed": (ids, 0)})
            warn_if_not_done(task, measured.whole)
            n_fitted = sum(pair.keys[0] in self._fitted_keys for pair in setting.pairs)
            return measured.report("kept", "removed", n_fitted, setting.n_skipped)

    def edges(self, model: nn.Module, task: Task, *, n_exact: int = 200, **options: Any) -> pd.DataFrame:
        """Return the direct effects among the circuit's units, and from each to the logits, by path patching.

        An edge's effect is ``m(M)`` less the metric when the target alone sees the source at its baseline: every unit
        between them is held as it was, and all that follows the target runs as usual.

        Args:
            model: The circuit's model.
            task: The examples to average over. Each unit, and each exact edge, costs a pass over them.
            n_exact: How many of the largest edges are really patched. The others are first-order estimates.
            **options: As for `evaluate`.

        Returns:
            A row for each edge, largest first: `source` and `target` as rows of `to_frame` (-1 for the logits), their
            names, `effect`, `stderr` and `exact`.
        """
        check_count("n_exact", n_exact, least=0)
        with self._patching(model, task, "Edges", options) as setting:
            return edges_of(setting, self._table, setting.pairs, n_exact)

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
        with self._patching(model, task, "Explain", options) as setting:
            return explain(setting, self._table, n_examples, n_exact)

    # ---- In the user's own code

    def knockout(
        self, model: nn.Module, *, baseline: Baseline = None, counterfactuals: Any = None
    ) -> AbstractContextManager[None]:
        """Return a context in which the circuit's units are at their baseline, in every pass and in `generate`.

        Args:
            model: The circuit's model.
            baseline: "mean", over the task that it was found on, or "zero". Left out: the counterfactuals if they are
                given, zero if the circuit was found with that, and else the mean. Only the circuit's own baseline
                gives the figures of its report.
            counterfactuals: An input as the model takes it, of the same shape as the one that you will pass.

        Example:
            >>> with circuit.knockout(model):
            ...     logits = model("The keys to the cabinet")
        """
        return self._applied(anatomy_of(model), 0, baseline, counterfactuals)

    def only(
        self, model: nn.Module, *, baseline: Baseline = None, counterfactuals: Any = None
    ) -> AbstractContextManager[None]:
        """Return a context in which all other units of the circuit's kinds are at their baseline. See `knockout`.

        Args:
            model: The circuit's model.
            baseline: "mean" or "zero", as in `knockout`.
            counterfactuals: An input of the same shape as the one that you will pass.
        """
        return self._applied(anatomy_of(model), 1, baseline, counterfactuals)

    @contextmanager
    def _applied(self, anatomy: Anatomy, inside: int, baseline: Baseline, counterfactuals: Any) -> Iterator[None]:
        table = UnitTable(anatomy, self.units, self.layers, self.by_position)
        ids = table.ids(self._table)
        # By position, the last row serves every position after those that the circuit names.
        keep = torch.full((int(ids.max()) // table.count + 1 + self.by_position, table.count), 1.0 - inside)
        keep.view(-1)[ids] = inside

        def at_positions(keep: Tensor, tensor: Tensor, layout: TokenLayout) -> Tensor:
            if not self.by_position:
                return keep[0]
            return keep[torch.from_numpy(forward.positions(layout.length(tensor))).clamp(0, len(keep) - 1)]

        baselines = self._baselines(anatomy, table.units, baseline, counterfactuals)
        edits = [
            Edit(units.site, partial(at_positions, units.spread(part)), partial(_of_the_same_shape, values))
            for units, part, values in zip(table.units, table.split(keep), baselines, strict=True)
            if (part != 1).any()
        ]
        with following(anatomy, {}, edits) as forward:
            yield

    def _baselines(
        self, anatomy: Anatomy, units: Sequence[Units], baseline: Baseline, counterfactuals: Any
    ) -> list[Tensor | SiteTensor]:
        usual = "counterfactual" if counterfactuals is not None else "zero" if self.baseline == "zero" else "mean"
        check_choice(
            "baseline", baseline or usual, ("mean", "zero") if counterfactuals is None else ("counterfactual",)
        )
        if counterfactuals is not None:
            if isinstance(counterfactuals, Task):
                raise CentroidError(
                    "counterfactuals= takes texts or tensors, as the model does. For a task, use evaluate."
                )
            batch = Batch(counterfactuals, text_lengths=anatomy.check_input(counterfactuals, {}))
            found = run(anatomy, batch, {each: Activation(each.site) for each in units})
            return [found[each] for each in units]
        if (baseline or usual) == "zero":
            return list(zeros_of(anatomy, units))
        if not self._means:
            raise CentroidError('Only a circuit from find has means. Pass baseline="zero", or counterfactuals=.')
        names = [f"{each.kind}.{each.layer}" for each in units]
        if set(names) != self._means.keys():
            raise CentroidError(
                f"This circuit's means are those of {self.model}, which has other layers. Use that model."
            )
        if baseline is None and self.baseline == "counterfactual":
            warn(
                "This circuit was found against counterfactuals, and without them its units take their means, "
                'which has other effects than its report says. Pass counterfactuals=, or baseline="mean".'
            )
        return [self._means[name] for name in names]

    # ---- Its file

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the circuit, with its curve, report and means, as a safetensors file.

        Args:
            path: The file to write.
        """
        fields = {name: getattr(self, name) for name in ("units", "baseline", "layers", "held_out", "model")}
        fields |= {"table": _as_lists(self._table), "curve": _as_lists(self.curve)}
        fields |= {"report": self.report and asdict(self.report), "fitted": sorted(self._fitted_keys)}
        _FORMAT.save(path, self._means, fields)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Circuit:
        """Read what `save` wrote.

        Args:
            path: The file to read.
        """
        tensors, fields = _FORMAT.load(path)
        circuit = cls(pd.DataFrame(fields["table"]), fields["units"], fields["baseline"], layers=fields["layers"])
        circuit.report = fields["report"] and Report(**fields["report"])
        circuit.curve = None if fields["curve"] is None else pd.DataFrame(fields["curve"])
        circuit.model, circuit.held_out = fields["model"], fields["held_out"]
        circuit._fitted_keys, circuit._means = set(fields["fitted"]), tensors
        return circuit


def _checked(table: pd.DataFrame | Sequence[tuple[Any, ...]]) -> pd.DataFrame:
    refusal = CentroidError(
        f"A circuit is a table, or a list of one or more tuples, of kind ({' or '.join(map(repr, KINDS))}), "
        "layer, index and perhaps position, each from 0. Either every unit has a position, or none."
    )
    try:
        if not isinstance(table, pd.DataFrame):
            table = pd.DataFrame([dict(zip(NAME, unit, strict=False)) for unit in table])
        elif "neuron" in table:
            table = table[["layer", "neuron"]].dropna().set_axis(["layer", "index"], axis=1).assign(kind="neurons")
        table = table.reindex(columns=[*NAME, "effect", "stderr"]).drop_duplicates(NAME).reset_index(drop=True)
        table = table.astype(dict.fromkeys(NAME[1:], "Int64")).astype({"layer": int, "index": int, "kind": str})
    except (TypeError, ValueError):
        raise refusal from None
    is_mixed = table["position"].isna().nunique() != 1
    if is_mixed or not table["kind"].isin(KINDS).all() or (table[NAME[1:]] < 0).any(axis=None):
        raise refusal
    return table


def _of_the_same_shape(baseline: Tensor | SiteTensor, tensor: Tensor, layout: TokenLayout) -> Tensor:
    if isinstance(baseline, SiteTensor):
        own, other = np.asarray(baseline[1].token_mask), np.asarray(layout.token_mask)
        baseline = baseline[0]
        if baseline.shape == tensor.shape and not np.array_equal(own, other):
            raise CentroidError(
                "Each counterfactual needs as many tokens as its prompt, and these differ. Reword them."
            )
    if baseline.shape not in (tensor.shape, tensor.shape[-1:]):
        raise CentroidError(
            f"The baseline has the shape {tuple(baseline.shape)}, and this pass's units {tuple(tensor.shape)}. "
            'Counterfactuals need the shape of the input; around generate, use baseline="mean".'
        )
    return baseline


def _as_lists(table: pd.DataFrame | None) -> Any:
    return None if table is None else table.to_dict("list")
