"""What a circuit's units do: to each other, to the logits, and where in the prompt."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import torch
from einops import einsum, reduce
from jaxtyping import Float
from torch import Tensor

from lch_lens.circuits.direct_effects import edges_of
from lch_lens.circuits.experiment import Experiment, PairPatcher
from lch_lens.circuits.integration import STEPS, integrated_gradients
from lch_lens.circuits.pairs import Pair
from lch_lens.circuits.tables import nodes_in
from lch_lens.circuits.task_data import require_one_sequence
from lch_lens.engine.attention import Pattern
from lch_lens.engine.forward import run
from lch_lens.logit_readout import norms_after_mlps
from lch_lens.models.experts import mixture_of
from lch_lens.models.tokens import vocabulary_texts
from lch_lens.models.unembed import through_norm
from lch_lens.patching.edges import EdgeTable
from lch_lens.patching.units import UnitTable
from lch_lens.spans import Span

_N_TOKENS, _N_EXAMPLES = 8, 4


@dataclass(frozen=True, repr=False)
class Explanation:
    """Tables about a circuit's units. In each, `unit` is a row of `nodes`. Effects other than the
    edges' are by integrated gradients.

    Attributes:
        edges: As `Circuit.edges` gives them.
        tokens: unit, token, logit: what a neuron's firing most promotes and suppresses, by the direct path to the
            logits.
        examples: unit, example, effect, tokens, effects: where a unit's effect is largest, and that effect at each
            token.
        attention: unit, example, query, tokens, weights: where a head attends in those examples, from where it matters
            most.
        places: unit, position, token: where a unit's mean effect is largest.
        effect_map: kind, layer, position, token, effect: the effects of all units, summed. If the prompts differ
            in length, positions here and in `places` count back from the last token, which is -1.
        nodes: The circuit's `to_frame`. For a circuit of edges: the input, heads and MLPs that they join, each with
            the summed effect of its edges onward.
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

    def __repr__(self) -> str:
        return f"Explanation of {len(self.places)} units and {len(self.edges)} edges, on {self.n_examples} examples"


def _spread(pairs: Sequence[Pair], count: int) -> list[Pair]:
    return [
        pairs[index] for index in np.unique(np.linspace(0, len(pairs) - 1, min(count, len(pairs))).round().astype(int))
    ]


def _nodes_among(experiment: Experiment) -> UnitTable:
    units: Any = experiment.units
    return units.sources if isinstance(units, EdgeTable) else units


def explain(experiment: Experiment, chosen: pd.DataFrame, n_examples: int, n_exact: int) -> Explanation:
    """Return the explanation of the units or the edges in a table."""
    table = nodes_in(chosen).reset_index(drop=True) if "source" in chosen else chosen
    require_one_sequence(experiment.units.anatomy, "An explanation")
    pairs = _spread(experiment.pairs, n_examples)
    edge_pairs = _spread(pairs, max(1, n_examples // 4))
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
        else own.abs().argmax(dim=1).numpy()
    )
    effect_map = [
        (units.kind, units.layer, *cell)
        for units, row in zip(experiment.units.groups, layers.tolist(), strict=True)
        for cell in zip(positions, names, row, strict=True)
    ]

    examples, attention = [], []
    for unit in table.index:
        for each in sorted(seen, key=lambda each: -abs(each.own[unit].sum()))[:_N_EXAMPLES]:
            examples.append((unit, each.index, float(each.own[unit].sum()), each.tokens, each.own[unit].tolist()))
            if unit in each.attention:
                attention.append((unit, each.index, each.attention[unit][0], each.tokens, each.attention[unit][1]))
    return Explanation(
        edges_of(experiment, chosen, edge_pairs, n_exact),
        _direct_tokens(experiment, table),
        pd.DataFrame(examples, columns=["unit", "example", "effect", "tokens", "effects"]),
        pd.DataFrame(attention, columns=["unit", "example", "query", "tokens", "weights"]),
        pd.DataFrame({"unit": table.index, "position": positions[where], "token": names[where]}),
        pd.DataFrame(effect_map, columns=["kind", "layer", "position", "token", "effect"]),
        len(pairs),
        len(edge_pairs),
        table.assign(effect=own.sum(dim=1).numpy(), stderr=np.nan) if "source" in chosen else table.copy(),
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
        tokens = experiment.data.preprocessor.token_texts(pair.tokens) or [
            f"{n} " for n in range(experiment.data.n_positions)
        ]
        n_prompt, row, attention = len(tokens), i * batch.rows_each, {}
        tokens += ["…"] * max(map(len, pair.tails))  # The answers' own tokens.
        for unit, layer, index in heads[["layer", "index"]].itertuples():
            if patterns[layer] is not None:
                query = int(own[i, unit, : len(tokens)].abs().argmax())
                attention[unit] = query, patterns[layer][row, index, query, : len(tokens)].tolist()
        parts = (part[i, :, : len(tokens)].clone() for part in (own, layers))
        found.append(_ByToken(pair.case.index, tokens, n_prompt, next(parts), next(parts), attention))
    return found


@torch.no_grad()
def _direct_tokens(experiment: Experiment, table: pd.DataFrame) -> pd.DataFrame:
    """Return the logits that each neuron's output weights move most, leaving out the final norm's scale."""
    anatomy, rows = experiment.units.anatomy, list[Any]()
    columns, classes = ["unit", "token", "logit"], {number: name for name, number in anatomy.classes.items()}
    if (unembed := anatomy.unembed()) is None:
        return pd.DataFrame(columns=columns)
    norms = norms_after_mlps(anatomy, experiment.data.preprocessor.batch([experiment.pairs[0].prompt]))
    for layer, neurons in table[table["kind"] == "neurons"].groupby("layer"):
        mlp, w_u, chosen = anatomy.mlp(layer), unembed.unembedding, neurons["index"].tolist()
        writer: Any = mlp.hidden or mixture_of(mlp)
        to_norm = through_norm(unembed.norm, torch.eye(len(w_u), device=w_u.device), w_u)
        if (norm := norms.get(layer)) is not None:
            to_norm = through_norm(norm, to_norm, w_u)
        w_out = (writer.weights().w_out[chosen] if mlp.hidden else writer.w_out(chosen)).to(to_norm)
        logits = (einsum(w_out, to_norm, "neuron before, after before -> neuron after").to(w_u) @ w_u).float().cpu()
        for unit, own in zip(neurons.index, logits - logits.mean(dim=-1, keepdim=True), strict=True):
            order, n = own.argsort(descending=True), min(_N_TOKENS, len(own) // 2 or 1)
            best = torch.cat([order[:n], order[n:][-n:]])
            names = (
                [classes[i] for i in best.tolist()]
                if classes
                else vocabulary_texts(experiment.data.preprocessor.known_tokenizer, best.tolist())
            )
            rows += [(unit, name, logit) for name, logit in zip(names, own[best].tolist(), strict=True)]
    return pd.DataFrame(rows, columns=columns).sort_values("unit", kind="stable", ignore_index=True)
