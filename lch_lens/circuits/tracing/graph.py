"""`Graph`: one prompt's nodes and edges, with their use on a model and their files."""

from __future__ import annotations

import copy
import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any

import pandas as pd
from torch import Tensor, nn

from lch_lens.calls import public
from lch_lens.circuits.circuit import Circuit
from lch_lens.circuits.circuit_baselines import BlockBaseline
from lch_lens.circuits.circuit_definition import CircuitDefinition
from lch_lens.circuits.circuit_edits import KNOCKOUT, edit_block_with_baseline
from lch_lens.circuits.formats.neuronpedia import write_neuronpedia
from lch_lens.circuits.formats.stored_counterfactual import StoredCounterfactual
from lch_lens.circuits.formats.stored_prompt import StoredPrompt
from lch_lens.circuits.provenance import Provenance
from lch_lens.circuits.tracing.graph_file import read_graph_fields, save_graph
from lch_lens.circuits.tracing.graph_summary import graph_finding, graph_summary
from lch_lens.circuits.tracing.grouping.group_tables import GROUP_COLUMNS, GROUP_EDGE_COLUMNS, with_groups
from lch_lens.circuits.tracing.grouping.node_choice import NodeChoice, chosen_rows, new_names
from lch_lens.circuits.tracing.grouping.regrouping import regroup
from lch_lens.errors import CentroidError
from lch_lens.patching.baselines import BaselineName
from lch_lens.patching.run_settings import RunSettings
from lch_lens.patching.units.unit_set import UNIT_COLUMNS
from lch_lens.reference.reference_data import Description, model_arguments
from lch_lens.tasks.displayed_example import DisplayedExample


def _no_swaps() -> pd.DataFrame:
    return pd.DataFrame(columns=["node", "token", "token_id", "measured"])


def _no_groups() -> pd.DataFrame:
    return pd.DataFrame(columns=GROUP_COLUMNS).rename_axis("group")


def _no_group_edges() -> pd.DataFrame:
    return pd.DataFrame(columns=GROUP_EDGE_COLUMNS)


@public
@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Graph:
    """The units that one answer needs most, and the edges between them. A positive effect helps the answer.

    If it was traced with a `target=`, that stands for the answer and the logits. Its value is the `metric`,
    `predictions` and `promoted` are empty, and every probability is NaN.

    Attributes:
        nodes: The tokens and the units, by the size of their `measured` effect, or of `effect` if the graph wasn't
            checked. `kind` ("tokens", "heads", "neurons", "mlps", or with SAEs "latents" and "error"), `layer`,
            `index`, `position`, `token` and `group`. `activation` and `baseline`, which for a head or a token are
            norms. The gradient's guess, `effect`, which is the sum of a unit's edges onward and its `rest`, the part
            that goes to units outside the graph. If it was checked: `measured`, which is how far the metric falls when
            the unit is removed or the token is swapped; a token's `stderr`; whether the guess `disagrees` by over a
            third; and whether a unit was `chosen_for` its "effect" or for a "path" into a head.
        edges: `source` and `target` as rows of `nodes`, with -1 for the logits; `via` a head's "query", "key" or
            "value"; and the guessed `effect`. Where an edge was measured, `measured` is the metric's fall when only
            the target sees the source removed, and `share` is how much of the target's departure from its baseline
            that takes away. A token's edge has only the `share` under its swaps, by any route.
        swaps: A row for each swap of a token: its `node`, the `token` put in with its `token_id`, and the `measured`
            fall.
        groups: By the name of each `group`: a `label` from the evidence, its `size`, the `measured` effect of removing
            its members together, a `stderr` if it holds tokens, and the sum of the gradient's guesses, `effect`.
        group_edges: The few strongest edges among the groups, with `via`, `measured`, `share` and `effect` as in
            `edges`. `source` is a group's name, or else `token` is a token's row. `target` is missing for the logits.
            A group with no strong direct edge has one like a token's: only the `share` of its removal, by any route.
        regions: For an image, the `position` of each patch of each token `node`, which is a region. Else None.
        patches: For an image, where each unit acts: its `node`, a `position`, its `change` from its baseline there,
            which for a head is a norm, and the gradient's guess at that change's `effect`. Else None. An image's units
            are pooled: each is removed at all positions, so in `nodes` it has none, and its `activation` is a mean.
        checks: For the graph's units together, for those that help, and for a random control of each: the `predicted`
            and the `measured` effect of removing them, the answer's `probability` then, and the share of it that is
            `left`. None if the graph wasn't checked.
        predictions: The model's likeliest tokens or classes: `token` and `probability`.
        probability: The answer's probability.
        metric: The answer's logit, less that of `versus` or the mean one.
        reference: What the means and the neurons' examples are from, in words. `to_circuit` has the means themselves.
        promoted: `unit`, `token`, `logit`: what a neuron's firing, or a head's departure from its baseline, promotes
            and suppresses. Only units are listed whose direct path to the logits carries a quarter of their effect.
        computed_in: The name of the dtype that the passes were computed in, if it was recorded.
    """

    nodes: pd.DataFrame
    edges: pd.DataFrame
    swaps: pd.DataFrame = field(default_factory=_no_swaps)
    groups: pd.DataFrame = field(default_factory=_no_groups)
    group_edges: pd.DataFrame = field(default_factory=_no_group_edges)
    regions: pd.DataFrame | None = None
    patches: pd.DataFrame | None = None
    checks: pd.DataFrame | None
    predictions: pd.DataFrame
    probability: float
    metric: float
    reference: str
    promoted: pd.DataFrame
    computed_in: str | None = None
    _neurons: pd.DataFrame
    """The usual range and the top examples of each node that is a neuron or a latent, for the graph's page."""
    _reference_tokens: int | None = None
    """How many tokens the neurons' top examples were chosen from, if that is known."""
    _attention: pd.DataFrame
    """For each node that is a head, its row as `unit` and its attention `weights`."""
    _example: DisplayedExample
    """The prompt, the counterfactual and the answers, as text."""
    _picture: Tensor | None
    """A thumbnail of the prompt, if that is an image."""
    _kinds: list[str]
    """The kinds of unit that the nodes were chosen among."""
    _provenance: Provenance
    """The model's name and architecture, the tokenisation and the reference's means, which `to_circuit` passes on."""
    _prompt: StoredPrompt | None = None
    """The input, the answers and the settings, for `regroup`. None for a file before version 3."""
    _counterfactual: StoredCounterfactual | None
    """None if the graph was traced without a counterfactual, or was read from a file of version 1."""

    def __post_init__(self) -> None:
        """Mark `reference` as a description, so that it is refused if it is passed as `reference=` by mistake."""
        object.__setattr__(self, "reference", Description(self.reference))

    @property
    def tokens(self) -> list[str]:
        """The text of each of the prompt's tokens, or the names of an image's patches."""
        return self._example.tokens

    @property
    def template_options(self) -> dict[str, Any]:
        """What the chat template was given, with any day that it wrote as "strftime_now". `to_circuit` keeps them."""
        return copy.deepcopy(dict(self._provenance.template_options))

    @property
    def _unit_nodes(self) -> pd.DataFrame:
        """The nodes that are units of the model, and not tokens of the prompt."""
        return self.nodes[self.nodes["kind"] != "tokens"]

    @property
    def _has_counterfactual(self) -> bool:
        """Whether the graph was measured against a counterfactual, even if its file was too old to hold it."""
        return self._example.counterfactual is not None

    @property
    def finding(self) -> str:
        """One sentence on what was found: which words matter, and by what route."""
        return graph_finding(self)

    def summary(self) -> str:
        """Return what the graph explains, what was found and how it held up, in a few sentences."""
        return graph_summary(self)

    __repr__ = summary

    def regroup(
        self,
        model: nn.Module,
        groups: Mapping[str, NodeChoice],
        *,
        batch_size: int | None = None,
        progress: bool = True,
        **model_kwargs: Any,
    ) -> Graph:
        """Return a new graph in which some nodes are in groups of your own, with all groups and their edges measured.

        Every other node keeps its group, and a group that is left empty is dropped. A group may hold tokens, which are
        then swapped together while its units are removed.

        Args:
            model: The graph's model. Any other is refused.
            groups: By a group's name, the nodes that go there: rows of `nodes`, a mask over them, or groups' names.
                Under a name that a group has already, they join it.
            batch_size: How many rows go in one pass. By default a size is chosen.
            progress: Whether to show a progress bar, once the call has taken two seconds.
            **model_kwargs: Arguments of the model's forward pass. The graph remembers those of `trace` that are
                numbers, texts or booleans.
        """
        settings = RunSettings(batch_size=batch_size, progress=progress, model_kwargs=model_kwargs)
        return regroup(self, model, groups, settings)

    def rename(self, names: Mapping[str, str]) -> Graph:
        """Return a copy in which some groups have other names. It needs no model, since no figure changes.

        Args:
            names: The new name of each of those groups, by its present one.
        """
        renamed = new_names(self, names)
        edges = self.group_edges
        return replace(
            self,
            nodes=self.nodes.assign(group=self.nodes["group"].map(renamed)),
            groups=self.groups.rename(index=renamed),
            group_edges=edges.assign(source=edges["source"].map(renamed), target=edges["target"].map(renamed)),
        )

    def to_circuit(self, *, by_position: bool = False) -> Circuit:
        """Return the graph's units as a circuit, with the reference's means, to `evaluate` on a task.

        A unit's `effect` there is its measured one, or the gradient's guess if the graph wasn't checked.

        Args:
            by_position: Keep each unit to its position, which suits only prompts of this one's template. Otherwise a
                unit's effects at its positions are summed. An image's units are pooled, and have no positions to keep.
        """
        return self._circuit_of(self._unit_nodes, by_position=by_position)

    def _circuit_of(self, units: pd.DataFrame, *, by_position: bool) -> Circuit:
        """Return some rows of `nodes` as a circuit."""
        name_columns = [*UNIT_COLUMNS, "site"] if "site" in units else UNIT_COLUMNS  # Only SAEs' units have a site.
        table = units[name_columns].assign(effect=units.get("measured", units["effect"]))
        if not by_position or table["position"].isna().all():
            unit_columns = [column for column in name_columns if column != "position"]
            table = table.groupby(unit_columns, as_index=False, sort=False, dropna=False)["effect"].sum()
        baseline = "counterfactual" if self._has_counterfactual else "mean"
        definition = CircuitDefinition.checked(table, self._kinds, baseline, layers=None, provenance=self._provenance)
        return Circuit._from_definition(definition)

    def knockout(
        self,
        model: nn.Module,
        *,
        nodes: NodeChoice | None = None,
        baseline: BaselineName | None = None,
        counterfactuals: Any = None,
        reference: Any = None,
        batch_size: int | None = None,
        processor: Any = None,
        progress: bool = True,
        **model_kwargs: Any,
    ) -> AbstractContextManager[None]:
        """Return a context in which the graph's units are removed, each at its position, as they were in `checks`.

        They take their values on the graph's counterfactual if it has one, and else the reference's means. For another
        edit, give `baseline`, `counterfactuals` or `reference`, which work as in `Circuit.knockout`.

        The positions are those of the graph's prompt, whatever you pass. If your inputs end before some of the
        units, the block warns as it ends, and if they end before all, it raises.

        Args:
            model: The graph's model.
            nodes: Remove only these units: rows of `nodes`, a mask over them, or groups' names. Defaults to all.
            baseline: "mean", "position_mean" or "zero". Defaults to the baseline that the graph was measured with.
            counterfactuals: An input to take the units' values from, of the same shape as the one that you will pass.
            reference: The data to take the means over. Defaults to the means that the graph has.
            batch_size: How many of the reference's examples go in one pass.
            processor: The tokenizer or image processor for `counterfactuals` or `reference`.
            progress: Show a progress bar while means are taken.
            **model_kwargs: `prepend_bos`, `template_options`, `padding_side`, and the arguments of the model's forward
                pass, for running the counterfactuals or the reference.
        """
        circuit = self._circuit_of(self._units_to_knock_out(nodes), by_position=True)
        gives_other_data = counterfactuals is not None or reference is not None
        wants_measured_edit = baseline in (None, "counterfactual") and not gives_other_data
        if not (self._has_counterfactual and wants_measured_edit):
            return circuit.knockout(
                model,
                baseline=baseline,
                counterfactuals=counterfactuals,
                reference=reference,
                batch_size=batch_size,
                processor=processor,
                progress=progress,
                **model_kwargs,
            )
        if self._counterfactual is None:
            raise CentroidError(
                f"This graph was measured against a counterfactual ({self._example.counterfactual}), which its file is "
                'too old to hold. Pass that as counterfactuals=, or for another edit baseline="mean".'
            )
        units = circuit._definition.units_in(model)
        counterfactual_values = self._counterfactual.baseline(units, model_arguments(units, model_kwargs))
        return edit_block_with_baseline(circuit._definition, units, KNOCKOUT, BlockBaseline(counterfactual_values))

    def _units_to_knock_out(self, choice: NodeChoice | None) -> pd.DataFrame:
        """Return the nodes that `knockout` was given, and refuse a token among them."""
        if choice is None:
            return self._unit_nodes
        chosen = self.nodes.loc[chosen_rows(self, choice)]
        tokens = chosen["token"][chosen["kind"] == "tokens"]
        if len(tokens):
            raise CentroidError(
                f"Node {tokens.index[0]} is the input's {tokens.iloc[0]!r}, which is swapped and can't be removed. "
                "Change it in the input that you pass to the model, and give nodes= only units."
            )
        return chosen

    def to_neuronpedia(self, path: str | os.PathLike[str], *, slug: str | None = None, scan: str | None = None) -> None:
        """Write the graph in the JSON format of Neuronpedia's attribution graphs. It is untested against the live site.

        Args:
            path: The file to write.
            slug: The graph's name on Neuronpedia, which no other graph there may have. Defaults to "lch-lens-" and a
                hash of the graph.
            scan: Neuronpedia's own id of the model. Defaults to the last part of the model's name in lower case, and
                for GPT-2 to "gpt2-small".
        """
        if self._example.target is not None:
            raise CentroidError(
                f"Neuronpedia's graphs end at a logit, and this one ends at {self._example.target}. Use save, or "
                "plots.write_graph_page."
            )
        model = str(self._provenance.model)
        write_neuronpedia(
            path, model, self.nodes, self.edges, self._example, self.probability, self.finding, scan=scan, slug=slug
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the graph, with the reference's means and any counterfactual, as a safetensors file.

        Args:
            path: The file to write.
        """
        save_graph(path, self)

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, saes: nn.Module | Sequence[nn.Module] = ()) -> Graph:
        """Read a graph that `save` wrote.

        Args:
            path: The file to read.
            saes: The SAEs of its latents, and of its target. The file doesn't hold them, and running it needs them.
        """
        graph = cls(**read_graph_fields(path, saes))
        return with_groups(graph) if graph.groups.empty else graph  # A file before version 3 has no groups.
