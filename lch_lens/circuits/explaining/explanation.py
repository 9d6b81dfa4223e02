"""`Explanation`: what a circuit's units do to each other and to the logits, and where in the prompt they do it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from lch_lens.circuits.explaining.direct_shares import direct_shares
from lch_lens.circuits.explaining.example_effects import ExampleEffects, example_effects
from lch_lens.circuits.explaining.path_patching import edge_effects
from lch_lens.circuits.explaining.promoted_tokens import promoted_tokens
from lch_lens.circuits.measuring.experiment import Experiment, evenly_spaced
from lch_lens.circuits.unit_tables import nodes_in
from lch_lens.patching.one_sequence import require_one_sequence
from lch_lens.patching.units.edge_units import EdgeTable
from lch_lens.tasks.displayed_example import DisplayedExample, display_example, picture_of
from lch_lens.tasks.pairs import Pair

_EXAMPLES_PER_NODE = 4
_PAIRS_FOR_DIRECT_SHARES = 4
_EXAMPLES_PER_EDGE_EXAMPLE = 4
"""Edges cost a pass for each unit, so they are measured on only one example in this many."""


@dataclass(frozen=True, repr=False)
class Explanation:
    """Tables about a circuit's units, from `Circuit.explain`. In each table, `unit` is a row of `nodes`.

    The edges' effects are by path patching, and all other effects are by integrated gradients.

    Attributes:
        edges: As `Circuit.edges` gives them.
        tokens: unit, token, logit: what a neuron's firing most promotes and suppresses, by the direct path to the
            logits. `direct` is the share of its effect that takes that path. Where it is small, the tokens are noise.
            It is empty if the task has a target.
        examples: unit, example, effect, tokens, effects: the examples in which a unit's effect is largest, and that
            effect at each token.
        attention: unit, example, query, tokens, weights: where a head attends in its examples, from the position at
            which it matters most.
        places: unit, position, token: where a unit's effect is largest in the longest example. There is no position
            if it has no effect there.
        effect_map: kind, layer, position, token, effect: the effects of all units, summed. If the prompts differ
            in length, a position holds other words in each, so `token` is empty. Unless the units have positions of
            their own, those here and in `places` then count back from the last token, which is -1.
        n_examples: How many examples the effects are from.
        n_edge_examples: How many examples the edges are from.
        nodes: The circuit's units, with the effects in its own table. Those aren't measured again on this task. For a
            circuit of edges: the input, heads and MLPs that the edges join, each with the summed effect of its edges
            onward.
        computed_in: The name of the dtype that the edges were computed in. The rest is in float32 wherever a model in
            half precision can be run so.
    """

    edges: pd.DataFrame
    tokens: pd.DataFrame
    examples: pd.DataFrame
    attention: pd.DataFrame
    places: pd.DataFrame
    effect_map: pd.DataFrame
    n_examples: int
    n_edge_examples: int
    nodes: pd.DataFrame = field(default_factory=pd.DataFrame)
    _example: DisplayedExample | None = None
    """The longest example, which a page shows above the graph."""
    _example_index: int = 0
    """That example's number in the task."""
    _pictures: Mapping[int, Tensor] = field(default_factory=dict)
    """If the examples are images, a small copy of each one that a page shows, by its number."""
    _baseline: str = "counterfactual"
    """The name of the baseline that the effects are against, which may differ from the circuit's."""
    computed_in: str | None = None
    _example_map: pd.DataFrame | None = None
    """If the prompts differ in length, the `effect_map` of `_example` alone, which a page can put over its words."""

    def __repr__(self) -> str:
        return f"Explanation of {len(self.places)} units and {len(self.edges)} edges, on {self.n_examples} examples"


def explain_circuit(experiment: Experiment, table: pd.DataFrame, n_examples: int, n_exact: int) -> Explanation:
    """Do the work of `Circuit.explain` for the circuit in `table`. `n_examples` and `n_exact` are its arguments."""
    is_of_edges = "source" in table
    nodes = nodes_in(table).reset_index(drop=True) if is_of_edges else table.copy()
    require_one_sequence(experiment.units.anatomy, "An explanation")
    pairs = evenly_spaced(experiment.pairs, n_examples)
    edge_pairs = evenly_spaced(pairs, max(1, n_examples // _EXAMPLES_PER_EDGE_EXAMPLE))
    pair_by_index = {pair.case.index: pair for pair in pairs}

    examples = example_effects(experiment, pairs, table, nodes)
    axis = _PositionAxis.of(experiment, examples)
    top_examples = {node: _top_examples(examples, node) for node in nodes.index}
    examples_table = _examples_table(top_examples)
    tokens = _promoted_tokens_table(experiment, nodes, edge_pairs[:_PAIRS_FOR_DIRECT_SHARES])
    shown_indices = {axis.longest.index, *examples_table["example"]}
    pictures = _pictures(experiment, [pair_by_index[index] for index in shown_indices])
    # The edges come last, because their trial may take the rest of the call back to half precision.
    edges = edge_effects(experiment, table, edge_pairs, n_exact)
    if is_of_edges:
        node_effects = axis.mean_over(examples, [example.node_effects for example in examples])
        nodes = nodes.assign(effect=node_effects.sum(dim=1).numpy(), stderr=np.nan)
    effect_map = _effect_map_table(experiment, examples, axis)
    example_map = None
    if len({example.n_prompt_tokens for example in examples}) > 1:
        effect_map = effect_map.assign(token="")
        example_map = _effect_map_table(experiment, [axis.longest], axis)
    return Explanation(
        edges=edges,
        tokens=tokens,
        examples=examples_table,
        attention=_attention_table(top_examples),
        places=_places_table(nodes, axis, experiment.units.by_position),
        effect_map=effect_map,
        n_examples=len(pairs),
        n_edge_examples=len(edge_pairs),
        nodes=nodes,
        _example=display_example(experiment.data, pair_by_index[axis.longest.index]),
        _example_index=axis.longest.index,
        _pictures=pictures,
        _baseline=experiment.data.baseline_name,
        computed_in=experiment.data.precision.computed_in,
        _example_map=example_map,
    )


@dataclass(frozen=True)
class _PositionAxis:
    """The columns in which the effects of all examples are lined up, under the tokens of the longest example."""

    longest: ExampleEffects
    width: int
    """The number of columns."""
    aligns_ends: bool
    """True if prompts are lined up at their last tokens, where the answer is read, and False if at their first."""

    @classmethod
    def of(cls, experiment: Experiment, examples: Sequence[ExampleEffects]) -> _PositionAxis:
        """Return how to line up examples' effects: at their ends if lengths differ and no unit has a position."""
        longest = max(examples, key=lambda example: example.n_prompt_tokens)
        lengths = {example.n_prompt_tokens for example in examples}
        aligns_ends = len(lengths) > 1 and not experiment.units.by_position
        return cls(longest, experiment.data.n_positions, aligns_ends)

    @property
    def positions(self) -> np.ndarray:
        """Each column's position in an explanation's tables: from 0, or, if ends are aligned, with -1 at the last."""
        columns = np.arange(self.width)
        return columns - self.longest.n_prompt_tokens if self.aligns_ends else columns

    @property
    def tokens(self) -> np.ndarray:
        """The label of each column in an explanation's tables: the longest example's token, or "" past its end."""
        padded = self.longest.tokens + [""] * self.width
        return np.array(padded[: self.width], dtype=object)

    def mean_over(
        self, examples: Sequence[ExampleEffects], effects: Sequence[Float[Tensor, "row position"]]
    ) -> Float[Tensor, "row column"]:
        """Return the mean of the examples' `effects`, lined up at their prompts' starts or ends, padded with zeros."""
        mean = torch.zeros(len(effects[0]), self.width, device="cpu")
        for example, rows in zip(examples, effects, strict=True):
            first = self.longest.n_prompt_tokens - example.n_prompt_tokens if self.aligns_ends else 0
            mean[:, first : first + len(example.tokens)] += rows / len(examples)
        return mean


def _top_examples(examples: Sequence[ExampleEffects], node: int) -> list[ExampleEffects]:
    """Return the few examples that an explanation shows for a node: where its total effect is largest in magnitude."""
    ranked = sorted(examples, key=lambda example: -abs(example.node_effects[node].sum()))
    return ranked[:_EXAMPLES_PER_NODE]


def _examples_table(top_examples: Mapping[int, Sequence[ExampleEffects]]) -> pd.DataFrame:
    """Return `Explanation.examples`: a row for each node and each of its top examples, with its effect by token."""
    rows = []
    for node, examples in top_examples.items():
        for example in examples:
            effects = example.node_effects[node]
            rows.append((node, example.index, float(effects.sum()), example.tokens, effects.tolist()))
    return pd.DataFrame(rows, columns=["unit", "example", "effect", "tokens", "effects"])


def _attention_table(top_examples: Mapping[int, Sequence[ExampleEffects]]) -> pd.DataFrame:
    """Return `Explanation.attention`: a row for each head and each of its top examples, with its attention weights."""
    rows = []
    for node, examples in top_examples.items():
        for example in examples:
            if node in example.attention:
                query, weights = example.attention[node]
                rows.append((node, example.index, query, example.tokens, weights))
    return pd.DataFrame(rows, columns=["unit", "example", "query", "tokens", "weights"])


def _places_table(nodes: pd.DataFrame, axis: _PositionAxis, by_position: bool) -> pd.DataFrame:
    """Return `Explanation.places`: each node's own position, or else where it matters most in the longest example."""
    effects = axis.longest.node_effects
    if by_position:
        columns = nodes["position"].to_numpy(int).clip(max=axis.width - 1)
    else:
        columns = effects.abs().argmax(dim=1).numpy()
    positions = pd.array(axis.positions[columns], "Int64")
    places = pd.DataFrame({"unit": nodes.index, "position": positions, "token": axis.tokens[columns]})
    if not by_position:
        has_no_effect = ~effects.any(dim=1).numpy()
        places.loc[has_no_effect, ["position", "token"]] = None
    return places


def _effect_map_table(experiment: Experiment, examples: Sequence[ExampleEffects], axis: _PositionAxis) -> pd.DataFrame:
    """Return `Explanation.effect_map`: the mean effect of all units of each kind and layer, at each position."""
    mean_effects = axis.mean_over(examples, [example.group_effects for example in examples])
    rows = []
    units = experiment.units
    groups = units.sources.groups if isinstance(units, EdgeTable) else units.groups
    for group, effects in zip(groups, mean_effects.tolist(), strict=True):
        for position, token, effect in zip(axis.positions, axis.tokens, effects, strict=True):
            rows.append((group.kind, group.layer, position, token, effect, group.place))
    table = pd.DataFrame(rows, columns=["kind", "layer", "position", "token", "effect", "site"])
    # A layer with two mixers has two groups of heads.
    totals = table.groupby(["kind", "layer", "position", "site"], sort=False, dropna=False)["effect"].transform("sum")
    table = table.assign(effect=totals).drop_duplicates(["kind", "layer", "position", "site"], ignore_index=True)
    return table.dropna(axis="columns", how="all")  # Only SAEs have a site.


def _promoted_tokens_table(experiment: Experiment, nodes: pd.DataFrame, pairs: Sequence[Pair]) -> pd.DataFrame:
    """Return `Explanation.tokens`: each neuron's tokens, with the `direct` share of its effect on some pairs."""
    of_logits = nodes if experiment.data.target is None else nodes[:0]  # They say nothing of an effect on a target.
    tokens = promoted_tokens(experiment.data, of_logits).assign(direct=np.nan)
    if len(tokens):
        tokens["direct"] = direct_shares(experiment, nodes, pairs)[tokens["unit"]]
    return tokens


def _pictures(experiment: Experiment, pairs: Iterable[Pair]) -> dict[int, Tensor]:
    """Return a small copy of each prompt that is an image, by its example's number, for a page to show."""
    pictures = {pair.case.index: picture_of(experiment.data, pair.prompt) for pair in pairs}
    return {index: picture for index, picture in pictures.items() if picture is not None}
