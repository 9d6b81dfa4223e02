"""`Circuit`: a set of units that a user can test, explain, apply to a model and save.

This module is the public class and its documentation. The work is done in the modules that it imports.
"""

from __future__ import annotations

import copy
import math
import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, Literal

import pandas as pd
from torch import nn

from lch_lens.calls import public
from lch_lens.circuits.circuit_baselines import BaselineRequest, take_means
from lch_lens.circuits.circuit_definition import CircuitDefinition
from lch_lens.circuits.circuit_edits import KNOCKOUT, ONLY, MaskValues, donor_block, edit_block
from lch_lens.circuits.circuit_evaluation import circuit_on_task, evaluate_circuit, share_chosen_again
from lch_lens.circuits.explaining.explanation import Explanation, explain_circuit
from lch_lens.circuits.explaining.path_patching import edge_effects
from lch_lens.circuits.fitting.report import Report
from lch_lens.circuits.fitting.report_summary import circuit_summary
from lch_lens.circuits.fitting.retention import RetainRequest
from lch_lens.circuits.formats.circuit_file import load_circuit, save_circuit
from lch_lens.circuits.formats.mib_file import read_mib_circuit, write_mib_circuit
from lch_lens.circuits.table_origin import with_origin
from lch_lens.errors import CentroidError, check_count
from lch_lens.patching.baselines import BaselineName
from lch_lens.patching.precision import PrecisionName
from lch_lens.patching.run_settings import RunSettings
from lch_lens.tasks.task import Task


@public
class Circuit:
    """Some of a model's neurons and heads, or its edges. `find` returns one; make one to test units that you chose.

    Args:
        table: A row for each unit, with `kind`, `layer`, `index` and perhaps `position`, as `Effects.top` gives. Or a
            list of such tuples, such as `[("heads", 9, 6)]`. Or a table of `layer` and `neuron`, as from a sweep or
            `latent_neurons`. For edges, `source` and `target` in MIB's names, such as `[("a2.h11", "a3.h2<k>")]`.
            A table from `to_frame` brings its circuit's `units`, `baseline`, `layers` and tokenisation in its
            `circuit_origin` column, and the arguments below replace them.
        units: The kinds of which all other units are removed when only the circuit is kept. Defaults to the kinds in
            the table. For "latents" and their "error", pass the SAEs. The circuit remembers them as they are now, and
            refuses any others.
        baseline: What a removed unit becomes, as in `effects`.
        layers: The layers in which units are removed. Defaults to all.

    Attributes:
        report: From `find`, its `Report` on the pairs that were held out, or on the fitted ones if none were.
        curve: From `find`, a row for the sizes 1, 5, 10, 20, 50 and so on up to its own, on the report's pairs. It has
            the report's four shares, each with the `_low` and `_high` of its interval; the same shares for `random_`
            units and for the `top_` units by effect, where they were measured; the `fitted_error`; whether the
            other figures are `held_out`; and the `kl` of each size's knockout on the retained text.
        retained: From `find`, the text that its side effects were measured on, as data for `side_effects`. It isn't
            saved.
        held_out: From `find`, the indices in the task of the pairs that were held out.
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
        self._set_attributes(CircuitDefinition.by_hand(table, units, baseline, layers))

    @classmethod
    def _from_definition(cls, definition: CircuitDefinition) -> Circuit:
        """Return a circuit with what `find`, `trace` or a file recorded. The constructor would drop most of it."""
        circuit = cls.__new__(cls)
        circuit._set_attributes(definition)
        return circuit

    def _set_attributes(self, definition: CircuitDefinition) -> None:
        """Fill in a new circuit's attributes from its definition, for both the constructor and `_from_definition`."""
        provenance = definition.provenance
        self._table = definition.table
        self._provenance = provenance
        self.units = list(definition.kinds)
        self.baseline = definition.baseline
        self.layers = None if definition.layers is None else list(definition.layers)
        self.by_position = definition.by_position
        self.report = provenance.report
        self.curve = provenance.curve
        self.held_out = list(provenance.held_out)
        self.retained = provenance.retained
        self.model = provenance.model
        self.goal = provenance.goal

    @property
    def _definition(self) -> CircuitDefinition:
        """The circuit as the plain data that other modules take. It is made anew, as users may set its attributes."""
        provenance = replace(
            self._provenance, report=self.report, curve=self.curve, held_out=self.held_out, model=self.model
        )
        return CircuitDefinition(self._table, self.units, self.baseline, self.layers, provenance)

    @property
    def template_options(self) -> dict[str, Any]:
        """What its chats' template was given, with any day that it wrote as "strftime_now". Its methods reuse them."""
        return copy.deepcopy(dict(self._provenance.template_options))

    def __len__(self) -> int:
        return len(self._table)

    def __repr__(self) -> str:
        return self.summary()

    def summary(self) -> str:
        """Return what the circuit is and how well it does, in a few sentences."""
        return circuit_summary(self._table, self.units, self.layers, self.report, self.curve, self._provenance.target)

    def to_frame(self) -> pd.DataFrame:
        """Return a row for each unit, in the order in which they were chosen.

        Returns:
            Each unit's `kind`, `layer`, `index` and `position`, or an edge's `source` and `target`. Its `effect` on
            the fitted pairs by integrated gradients, or by one gradient if it spares other text, with that
            effect's `stderr`. And `circuit_origin`, a text by which `Circuit(table)` runs these rows, or some of them,
            as this circuit does.
        """
        return with_origin(self._table, self._definition.origin)

    def top(self, n: int) -> Circuit:
        """Return the circuit of the first `n` units, which is the one at that size of the curve.

        It has no report until you `evaluate` it. Of edges, it has up to `n` of the first that lie on whole paths from
        the input to the logits.

        Args:
            n: How many units.
        """
        check_count("n", n)
        return self._from_definition(self._definition.first(n))

    def with_means(
        self,
        model: nn.Module,
        reference: Any,
        baseline: Literal["mean", "position_mean"] = "mean",
        *,
        batch_size: int | None = None,
        processor: Any = None,
        progress: bool = True,
        **model_kwargs: Any,
    ) -> Circuit:
        """Return the same units, with means over some data as their baseline. They are taken once, and saved with it.

        Args:
            model: The model to take the means from.
            reference: Texts, tensors, a dataset, the `Path` of a file, a task, or a `Reference`.
            baseline: One mean for each unit, or one for each unit and position.
            batch_size: How many of the reference's examples go in one pass.
            processor: The tokenizer or image processor. Defaults to the circuit's, or else the model's.
            progress: Show a progress bar while means are taken.
            **model_kwargs: Arguments of the model's forward pass, `prepend_bos` and `template_options`.

        Example:
            >>> by_hand = lch.circuits.Circuit([("heads", 9, 6)]).with_means(model, ["The cat sat", "A dog ran off"])
        """
        settings = RunSettings(batch_size=batch_size, processor=processor, progress=progress, model_kwargs=model_kwargs)
        means = take_means(self._definition, model, reference, baseline, settings)
        definition = self._definition.untested().with_provenance(means=means)
        return self._from_definition(replace(definition, baseline=baseline))

    # ---- On a task

    def evaluate(
        self,
        model: nn.Module,
        task: Task,
        *,
        baseline: BaselineName | None = None,
        reference: Any = None,
        retain: Any = None,
        batch_size: int | None = None,
        processor: Any = None,
        progress: bool = True,
        distributed: bool = False,
        precision: PrecisionName = "auto",
        **model_kwargs: Any,
    ) -> Report:
        """Keep only the circuit, and then remove only it, on a task.

        Args:
            model: The circuit's model.
            task: Any task. The report counts how many of its pairs the circuit was fitted on.
            baseline: What a removed unit becomes, as in `effects`. Defaults to the circuit's baseline, or to "mean"
                if you pass a `reference` and the circuit's baseline is no mean.
            reference: The data for a mean baseline, as in `with_means`. Defaults to the means that the circuit has,
                or else to this task's prompts.
            retain: The data for the side effects, with the same default as in `find`. Examples that the circuit was
                fitted to spare are left out.
            batch_size: How many pairs go in one pass.
            processor: The tokenizer or image processor. Defaults to the circuit's, or else the model's.
            progress: Show a progress bar.
            distributed: Share the pairs among the processes of a `torchrun` job.
            precision: Whether a half-precision model is run in float32, as in `effects`.
            **model_kwargs: Arguments of the model's forward pass, `prepend_bos` and `template_options`.

        Returns:
            The circuit's `error`, `remainder`, `faithfulness` and `knockout`, with their `intervals`, and its
            knockout's `side_effects`. Against counterfactuals, `under_means` has the same figures against the circuit's
            means.
        """
        settings = RunSettings(
            batch_size=batch_size,
            processor=processor,
            progress=progress,
            distributed=distributed,
            precision=precision,
            model_kwargs=model_kwargs,
        )
        retention, reference = RetainRequest.beside(retain, reference)
        with circuit_on_task(self._definition, model, task, baseline, reference, settings, "Evaluate") as circuit:
            return evaluate_circuit(circuit, retention)

    def stability(
        self,
        model: nn.Module,
        task: Task,
        *,
        n_resamples: int = 10,
        seed: int = 0,
        baseline: BaselineName | None = None,
        reference: Any = None,
        retain: Any = None,
        batch_size: int | None = None,
        processor: Any = None,
        progress: bool = True,
        distributed: bool = False,
        precision: PrecisionName = "auto",
        **model_kwargs: Any,
    ) -> pd.DataFrame:
        """Fit a circuit of this size and goal to resamples of a task, and count how often each unit is chosen again.

        Args:
            model: The circuit's model.
            task: The pairs to resample, with replacement.
            n_resamples: How many resamples to fit. Each costs about as much as `find`.
            seed: For the resamples and their fitting.
            baseline: What a removed unit becomes. Defaults to the circuit's baseline.
            reference: The data for a mean baseline, as in `evaluate`.
            retain: Under the goal "remove", the data to spare, as in `find`.
            batch_size: How many pairs go in one pass.
            processor: The tokenizer or image processor. Defaults to the circuit's, or else the model's.
            progress: Show a progress bar.
            distributed: Share the pairs among the processes of a `torchrun` job.
            precision: Whether a half-precision model is run in float32, as in `effects`.
            **model_kwargs: Arguments of the model's forward pass, `prepend_bos` and `template_options`.

        Returns:
            The rows of `to_frame`, each with the `share` of the resamples that choose it, and with the dtype that the
            fits were `computed_in`.

        Example:
            >>> circuit.stability(model, task, n_resamples=3)
        """
        check_count("n_resamples", n_resamples)
        check_count("seed", seed, least=0)
        settings = RunSettings(
            batch_size=batch_size,
            processor=processor,
            progress=progress,
            distributed=distributed,
            precision=precision,
            model_kwargs=model_kwargs,
        )
        retention, reference = RetainRequest.beside(retain, reference)
        with circuit_on_task(self._definition, model, task, baseline, reference, settings, "Resample") as circuit:
            shares = share_chosen_again(circuit, retention, n_resamples, seed)
            return self.to_frame().assign(share=shares, computed_in=circuit.experiment.data.precision.computed_in)

    def edges(
        self,
        model: nn.Module,
        task: Task,
        *,
        n_exact: int = 200,
        baseline: BaselineName | None = None,
        reference: Any = None,
        batch_size: int | None = None,
        processor: Any = None,
        progress: bool = True,
        distributed: bool = False,
        precision: PrecisionName = "auto",
        **model_kwargs: Any,
    ) -> pd.DataFrame:
        """Return the direct effects among the circuit's units, and from each to the logits, by path patching.

        An edge's effect is ``m(M)`` less the metric when the target alone sees the source at its baseline: every unit
        of the circuit's kinds between them is held as it was, and all else runs as usual. In a circuit of edges,
        these are its own edges.

        Args:
            model: The circuit's model.
            task: The examples to average over. Each unit, and each exact edge, costs a pass over them.
            n_exact: How many of the largest edges are really patched. The others are first-order estimates.
            baseline: What a removed unit becomes. Defaults to the circuit's baseline.
            reference: The data for a mean baseline, as in `evaluate`.
            batch_size: How many pairs go in one pass.
            processor: The tokenizer or image processor. Defaults to the circuit's, or else the model's.
            progress: Show a progress bar.
            distributed: Share the pairs among the processes of a `torchrun` job.
            precision: Whether a half-precision model is run in float32, as in `effects`.
            **model_kwargs: Arguments of the model's forward pass, `prepend_bos` and `template_options`.

        Returns:
            A row for each edge, largest first: `source` and `target` as rows of `to_frame` (-1 for the logits), their
            names, `effect`, `stderr`, `exact`, and the dtype that it was `computed_in`. For an edge into a head,
            `query`, `key` and `value` estimate its effect through each of those alone, and `via` names the largest.
            In a circuit of edges, `source` and `target` are rows of the explanation's `nodes`. If the task has a
            `target=`, that takes the place of the logits.
        """
        check_count("n_exact", n_exact, least=0)
        settings = RunSettings(
            batch_size=batch_size,
            processor=processor,
            progress=progress,
            distributed=distributed,
            precision=precision,
            model_kwargs=model_kwargs,
        )
        with circuit_on_task(self._definition, model, task, baseline, reference, settings, "Edges") as circuit:
            return edge_effects(circuit.experiment, circuit.table, circuit.experiment.pairs, n_exact)

    def explain(
        self,
        model: nn.Module,
        task: Task,
        *,
        n_examples: int = 64,
        n_exact: int = 30,
        baseline: BaselineName | None = None,
        reference: Any = None,
        batch_size: int | None = None,
        processor: Any = None,
        progress: bool = True,
        distributed: bool = False,
        precision: PrecisionName = "auto",
        **model_kwargs: Any,
    ) -> Explanation:
        """Return what each unit does, for `plots.write_circuit_page`.

        Args:
            model: The circuit's model.
            task: The examples.
            n_examples: How many of them to take, evenly spread. The edges take a quarter as many.
            n_exact: How many of the largest edges are really patched, as in `edges`.
            baseline: What a removed unit becomes. Defaults to the circuit's baseline.
            reference: The data for a mean baseline, as in `evaluate`.
            batch_size: How many pairs go in one pass.
            processor: The tokenizer or image processor. Defaults to the circuit's, or else the model's.
            progress: Show a progress bar.
            distributed: Share the pairs among the processes of a `torchrun` job.
            precision: Whether a half-precision model is run in float32, as in `effects`.
            **model_kwargs: Arguments of the model's forward pass, `prepend_bos` and `template_options`.

        Returns:
            The edges, each neuron's tokens, each unit's examples, each head's attention, and a map of effects.
        """
        check_count("n_examples", n_examples)
        check_count("n_exact", n_exact, least=0)
        settings = RunSettings(
            batch_size=batch_size,
            processor=processor,
            progress=progress,
            distributed=distributed,
            precision=precision,
            model_kwargs=model_kwargs,
        )
        with circuit_on_task(self._definition, model, task, baseline, reference, settings, "Explain") as circuit:
            return explain_circuit(circuit.experiment, circuit.table, n_examples, n_exact)

    # ---- In the user's own code

    def knockout(
        self,
        model: nn.Module,
        *,
        baseline: BaselineName | None = None,
        counterfactuals: Any = None,
        reference: Any = None,
        batch_size: int | None = None,
        processor: Any = None,
        progress: bool = True,
        **model_kwargs: Any,
    ) -> AbstractContextManager[None]:
        """Return a context in which the circuit's units are at their baseline, in `generate` and in any thread too.

        Args:
            model: The circuit's model.
            baseline: "mean", "position_mean" or "zero". Defaults to the counterfactuals if they are given, and else to
                the circuit's baseline. A circuit that was found against counterfactuals then takes its means, and its
                `report.under_means` has the figures of that edit.
            counterfactuals: An input as the model takes it, of the same shape as the one that you will pass.
            reference: The data for the means, as in `with_means`. Defaults to the means that the circuit has.
            batch_size: How many of the reference's examples go in one pass.
            processor: The tokenizer or image processor. Defaults to the circuit's, or else the model's.
            progress: Show a progress bar while means are taken.
            **model_kwargs: For running the counterfactuals or the reference: arguments of the model's forward pass,
                `prepend_bos`, `template_options` and `padding_side`.

        Example:
            >>> with circuit.knockout(model):
            ...     logits = model("The keys to the cabinet")
        """
        settings = RunSettings(batch_size=batch_size, processor=processor, progress=progress, model_kwargs=model_kwargs)
        request = BaselineRequest(baseline, counterfactuals, reference, settings)
        return edit_block(self._definition, model, KNOCKOUT, request)

    def only(
        self,
        model: nn.Module,
        *,
        baseline: BaselineName | None = None,
        counterfactuals: Any = None,
        reference: Any = None,
        batch_size: int | None = None,
        processor: Any = None,
        progress: bool = True,
        **model_kwargs: Any,
    ) -> AbstractContextManager[None]:
        """Return a context in which all other units of the circuit's kinds are at their baseline. See `knockout`.

        Args:
            model: The circuit's model.
            baseline: "mean", "position_mean" or "zero", as in `knockout`.
            counterfactuals: An input of the same shape as the one that you will pass.
            reference: The data for the means. Defaults to the means that the circuit has.
            batch_size: How many of the reference's examples go in one pass.
            processor: The tokenizer or image processor. Defaults to the circuit's, or else the model's.
            progress: Show a progress bar while means are taken.
            **model_kwargs: For running the counterfactuals or the reference: arguments of the model's forward pass,
                `prepend_bos`, `template_options` and `padding_side`.
        """
        settings = RunSettings(batch_size=batch_size, processor=processor, progress=progress, model_kwargs=model_kwargs)
        request = BaselineRequest(baseline, counterfactuals, reference, settings)
        return edit_block(self._definition, model, ONLY, request)

    def scaled(
        self,
        model: nn.Module,
        factor: float,
        *,
        baseline: BaselineName = "zero",
        reference: Any = None,
        batch_size: int | None = None,
        processor: Any = None,
        progress: bool = True,
        **model_kwargs: Any,
    ) -> AbstractContextManager[None]:
        """Return a context in which the circuit's units are `factor` times as far from their baseline. See `knockout`.

        Args:
            model: The circuit's model.
            factor: 0 removes the units, 1 changes nothing, and 2 doubles them.
            baseline: "zero", "mean" or "position_mean".
            reference: The data for the means. Defaults to the means that the circuit has.
            batch_size: How many of the reference's examples go in one pass.
            processor: The tokenizer or image processor. Defaults to the circuit's, or else the model's.
            progress: Show a progress bar while means are taken.
            **model_kwargs: For running the reference: arguments of the model's forward pass, `prepend_bos` and
                `template_options`.
        """
        if not math.isfinite(factor):
            raise CentroidError(f"factor must be a finite number, not {factor}.")
        settings = RunSettings(batch_size=batch_size, processor=processor, progress=progress, model_kwargs=model_kwargs)
        request = BaselineRequest(baseline, counterfactuals=None, reference=reference, settings=settings)
        return edit_block(self._definition, model, MaskValues(inside=factor, outside=1), request)

    def set_to(
        self,
        model: nn.Module,
        donors: Any,
        strength: float = 1.0,
        *,
        batch_size: int | None = None,
        processor: Any = None,
        progress: bool = True,
        **model_kwargs: Any,
    ) -> AbstractContextManager[None]:
        """Return a context in which the circuit's units have the values that other prompts give them.

        Each unit is held at its mean over the donors' last tokens, from the last token of your prompt on, and so
        through all that `generate` adds. A pass that goes on from the one before by a token counts as a step of
        generation, and any other as a new prompt.

        Args:
            model: The circuit's model, which must be a causal language model.
            donors: One or more prompts that draw the behaviour: texts, chats, tokens, a task or any other data.
            strength: How far each unit moves from its live value to the donors': 0 not at all, and 2 twice as far.
            batch_size: How many donors go in one pass.
            processor: The tokenizer. Defaults to the circuit's, or else the model's.
            progress: Show a progress bar while the donors are run.
            **model_kwargs: For running the donors: arguments of the model's forward pass, `prepend_bos` and
                `template_options`.

        Example:
            >>> with circuit.set_to(model, ["The keys", "Both of my dogs"]):
            ...     logits = model("The key to the cabinet")
        """
        settings = RunSettings(batch_size=batch_size, processor=processor, progress=progress, model_kwargs=model_kwargs)
        return donor_block(self._definition, model, donors, strength, settings)

    # ---- Its files

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the circuit, with its curve, report and means, as a safetensors file.

        Args:
            path: The file to write.
        """
        save_circuit(path, self._definition)

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, saes: nn.Module | Sequence[nn.Module] = ()) -> Circuit:
        """Read the circuit that `save` wrote.

        Args:
            path: The file to read.
            saes: To run a circuit of latents, its SAEs. The file has their fingerprints, but not their weights.
        """
        return cls._from_definition(load_circuit(path, saes))

    def to_mib(self, path: str | os.PathLike[str], model: nn.Module | None = None, *, by_rank: bool = True) -> None:
        """Write a circuit of edges as MIB's JSON file. MIB takes the edges with the highest signed scores.

        Args:
            path: The file to write.
            model: The circuit's model. Only a circuit made by hand needs it.
            by_rank: Give the circuit's edges positive scores that fall with each row, and all others 0, so that MIB
                takes just this circuit, in this order. With False, an edge's score is its effect, and MIB would leave
                out those that hinder the behaviour.
        """
        write_mib_circuit(path, self._definition, model, by_rank)

    @classmethod
    def from_mib(cls, path: str | os.PathLike[str], size: int | None = None) -> Circuit:
        """Read MIB's JSON file. The edges come in the order of their absolute scores.

        A score becomes the `effect`, unless `to_mib` saved that too. A file that scores only its nodes, or marks only
        those, gives a circuit of heads and MLPs.

        Args:
            path: The file to read.
            size: Take this many of the best edges that lie on whole paths from the input to the logits, or of the best
                heads and MLPs. Defaults to those that are `in_graph`.
        """
        if size is not None:
            check_count("size", size)
        return cls._from_definition(read_mib_circuit(path, size))
