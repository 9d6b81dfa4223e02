"""What a circuit's units do: to each other, to the logits, and where in the prompt."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import torch
from einops import reduce
from jaxtyping import Float
from torch import Tensor

from lch_lens.circuits.explaining.path_patching import edges_of
from lch_lens.circuits.explaining.promoted_tokens import promoted_tokens
from lch_lens.circuits.measuring.experiment import Experiment, PairPatcher, spread
from lch_lens.circuits.measuring.integrated_gradients import STEPS, integrated_gradients
from lch_lens.circuits.unit_tables import nodes_in
from lch_lens.engine.attention import Pattern
from lch_lens.engine.edits import Edit
from lch_lens.engine.forward import run
from lch_lens.patching.one_sequence import require_one_sequence
from lch_lens.patching.totals import EffectTotals
from lch_lens.patching.units.edge_units import EdgeTable
from lch_lens.patching.units.unit_set import UnitTable
from lch_lens.spans import Span
from lch_lens.tasks.displayed_example import Shown, picture_of, shown
from lch_lens.tasks.pairs import Pair

_N_EXAMPLES = 4


@dataclass(frozen=True, repr=False)
class Explanation:
    """Tables about a circuit's units. In each, `unit` is a row of `nodes`. Effects other than the
    edges' are by integrated gradients.

    Attributes:
        edges: As `Circuit.edges` gives them.
        tokens: unit, token, logit: what a neuron's firing most promotes and suppresses, by the direct path to the
            logits. `direct` is the share of its effect that takes that path. Where it is small, the tokens are noise.
        examples: unit, example, effect, tokens, effects: where a unit's effect is largest, and that effect at each
            token.
        attention: unit, example, query, tokens, weights: where a head attends in those examples, from where it matters
            most.
        places: unit, position, token: where a unit's effect is largest in the longest example. There is no position
            if it has no effect there.
        effect_map: kind, layer, position, token, effect: the effects of all units, summed. If the prompts differ
            in length, positions here and in `places` count back from the last token, which is -1.
        nodes: The circuit's `to_frame`. For a circuit of edges: the input, heads and MLPs that they join, each with
            the summed effect of its edges onward.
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
    _shown: Shown | None = None
    _shown_index: int = 0
    _pictures: Mapping[int, Tensor] = field(default_factory=dict)
    _baseline: str = "counterfactual"
    computed_in: str | None = None

    def __repr__(self) -> str:
        return f"Explanation of {len(self.places)} units and {len(self.edges)} edges, on {self.n_examples} examples"


def _nodes_among(experiment: Experiment) -> UnitTable:
    units: Any = experiment.units
    return units.sources if isinstance(units, EdgeTable) else units


def explain(experiment: Experiment, chosen: pd.DataFrame, n_examples: int, n_exact: int) -> Explanation:
    """Return the explanation of the units or the edges in a table."""
    table = nodes_in(chosen).reset_index(drop=True) if "source" in chosen else chosen
    require_one_sequence(experiment.units.anatomy, "An explanation")
    pairs = spread(experiment.pairs, n_examples)
    edge_pairs = spread(pairs, max(1, n_examples // 4))
    seen = [each for patcher in experiment.patchers(pairs) for each in _by_token(experiment, patcher, table, chosen)]
    seen = sorted((each for part in experiment.processes.gather(seen) for each in part), key=lambda each: each.index)

    # Prompts of several lengths are lined up at their ends, under the tokens of the longest.
    longest = max(seen, key=lambda each: each.n_prompt)
    is_aligned = experiment.units.by_position or len({each.n_prompt for each in seen}) == 1
    width = experiment.data.n_positions
    own, layers = (
        torch.zeros(len(table), width, device="cpu"),
        torch.zeros(len(experiment.units.groups), width, device="cpu"),
    )
    for each in seen:
        first = 0 if is_aligned else longest.n_prompt - each.n_prompt
        for total, part in ((own, each.own), (layers, each.layers)):
            total[:, first : first + len(each.tokens)] += part / len(seen)
    positions = np.arange(width) - (0 if is_aligned else longest.n_prompt)
    names = np.array([*longest.tokens, *[""] * width][:width], dtype=object)
    where = (
        table["position"].to_numpy(int).clip(max=width - 1)
        if experiment.units.by_position
        else longest.own.abs().argmax(dim=1).numpy()
    )
    places = pd.DataFrame({"unit": table.index, "position": pd.array(positions[where], "Int64"), "token": names[where]})
    places.loc[~longest.own.any(dim=1).numpy() & (not experiment.units.by_position), ["position", "token"]] = None
    effect_map = [
        (units.kind, units.layer, *cell, units.place)
        for units, row in zip(experiment.units.groups, layers.tolist(), strict=True)
        for cell in zip(positions, names, row, strict=True)
    ]

    examples, attention = [], []
    for unit in table.index:
        for each in sorted(seen, key=lambda each: -abs(each.own[unit].sum()))[:_N_EXAMPLES]:
            examples.append((unit, each.index, float(each.own[unit].sum()), each.tokens, each.own[unit].tolist()))
            if unit in each.attention:
                attention.append((unit, each.index, each.attention[unit][0], each.tokens, each.attention[unit][1]))
    if len(tokens := promoted_tokens(experiment.data, table).assign(direct=np.nan)):
        tokens["direct"] = _direct_shares(experiment, table, edge_pairs[:_N_EXAMPLES])[tokens["unit"]]
    by_index = {pair.case.index: pair for pair in pairs}
    pictures = {
        index: picture_of(experiment.data, by_index[index].prompt)
        for index in {longest.index, *(row[1] for row in examples)}
    }
    return Explanation(
        edges_of(experiment, chosen, edge_pairs, n_exact),
        tokens,
        pd.DataFrame(examples, columns=["unit", "example", "effect", "tokens", "effects"]),
        pd.DataFrame(attention, columns=["unit", "example", "query", "tokens", "weights"]),
        places,
        pd.DataFrame(effect_map, columns=["kind", "layer", "position", "token", "effect", "site"]).dropna(
            axis="columns", how="all"
        ),
        len(pairs),
        len(edge_pairs),
        table.assign(effect=own.sum(dim=1).numpy(), stderr=np.nan) if "source" in chosen else table.copy(),
        shown(experiment.data, by_index[longest.index]),
        longest.index,
        {index: own for index, own in pictures.items() if own is not None},
        experiment.data.baseline_name,
        experiment.data.precision.computed_in,
    )


@dataclass(frozen=True)
class _ByToken:
    """One example's effects at each of its positions."""

    index: int
    tokens: list[str]
    n_prompt: int
    own: Float[Tensor, "chosen position"]
    layers: Float[Tensor, "layer position"]
    attention: dict[int, tuple[int, list[float]]]


def _by_token(
    experiment: Experiment, patcher: PairPatcher, table: pd.DataFrame, chosen: pd.DataFrame
) -> list[_ByToken]:
    units, nodes = experiment.units, _nodes_among(experiment)
    anatomy, ids = units.anatomy, nodes.ids(table)
    batch, length = patcher.batch, experiment.n_positions(patcher.batch)
    effects = integrated_gradients(
        patcher, torch.zeros(length, experiment.units.count, device=anatomy.like.device), STEPS
    )
    own = effects
    if isinstance(units, EdgeTable):
        own, effects = units.by_source(effects * units.mask(units.ids(chosen), 1)), units.by_source(effects)
    own = own[..., (ids % nodes.count).to(effects.device)].mT.cpu()
    if experiment.units.by_position:
        own = own * (torch.arange(length, device="cpu") == (ids // experiment.units.count)[:, None])
    layers = torch.stack(
        [reduce(part, "pair pos unit -> pair pos", "sum") for part in nodes.split(effects)], dim=1
    ).cpu()
    heads = table[table["kind"] == "heads"]
    reads = {layer: Pattern(anatomy.locate(Span.attn(layer))) for layer in set(heads["layer"])}
    patterns = run(anatomy, batch.whole_prompts, reads) if reads else {}
    found = []
    for i, pair in enumerate(batch.pairs):
        tokens = shown(experiment.data, pair).tokens
        n_prompt, row, attention = len(tokens), i * batch.rows_each, {}
        tokens += ["…"] * max(map(len, pair.tails))  # The answers' own tokens.
        for unit, layer, index in heads[["layer", "index"]].itertuples():
            if patterns[layer] is not None:
                query = int(own[i, unit, : len(tokens)].abs().argmax())
                attention[unit] = query, patterns[layer][row, index, query, : len(tokens)].tolist()
        parts = (part[i, :, : len(tokens)].clone() for part in (own, layers))
        found.append(_ByToken(pair.case.index, tokens, n_prompt, next(parts), next(parts), attention))
    return found


def _direct_shares(experiment: Experiment, table: pd.DataFrame, pairs: Sequence[Pair]) -> Float[np.ndarray, " chosen"]:
    """Return how much of each unit's effect, by its gradient, goes straight along the residual stream to the logits."""
    units, anatomy, totals = experiment.units, experiment.units.anatomy, EffectTotals()
    spans = [
        *map(Span.mlp, anatomy.mlp_layers()),
        *map(Span.attn, filter(anatomy.has_attention, range(anatomy.n_layers))),
    ]
    held = [
        Edit(anatomy.locate(span).start, baseline=lambda live, _: live.detach()) for span in spans if anatomy.blocks
    ]
    ids = units.ids(table)
    for patcher in experiment.patchers(pairs):
        # The KL divergence is flat at the whole model.
        mask = units.mask(ids[:0], experiment.data.n_positions) + (0.5 if experiment.data.metric == "kl" else 1)
        metrics = (
            patcher.under([*edits, *patcher.edits(mask.requires_grad_()[None, None])])[0].sum() for edits in (held, [])
        )
        slopes = [torch.autograd.grad(own, mask)[0].flatten().cpu() for own in metrics]
        totals.add(torch.stack(slopes)[None, :, ids.clamp(max=mask.numel() - 1)])
    direct, whole = totals.gathered(experiment.processes).mean.reshape(2, -1)
    return np.divide(direct, whole, out=np.zeros_like(whole), where=whole != 0)
