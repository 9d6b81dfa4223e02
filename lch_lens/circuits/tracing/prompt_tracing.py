"""`trace`: one prompt's graph."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from lch_lens.calls import public, warn
from lch_lens.circuits.explaining.promoted_tokens import FAIR_SHARE, promoted_tokens
from lch_lens.circuits.formats.provenance import Provenance
from lch_lens.circuits.formats.stored_counterfactual import StoredCounterfactual
from lch_lens.circuits.measuring.experiment import Experiment
from lch_lens.circuits.tracing.graph import Graph
from lch_lens.circuits.tracing.node_ablation import checked_nodes, checked_sets
from lch_lens.circuits.tracing.node_gradients import PromptEffects
from lch_lens.engine.attention import Pattern
from lch_lens.engine.forward import run
from lch_lens.engine.logits import Logits
from lch_lens.errors import CentroidError, DataError, check_count
from lch_lens.models import anatomy_of
from lch_lens.models.architecture import Architecture
from lch_lens.models.parts.layer_units import Units
from lch_lens.patching.baselines import Baseline, Counterfactual
from lch_lens.patching.kinds import KINDS
from lch_lens.patching.units.kinds import names_in, require_traceable, saes_in, with_tokens
from lch_lens.patching.units.unit_set import NAME, UnitTable
from lch_lens.reference.reference import Reference
from lch_lens.reference.stored_means import model_name
from lch_lens.spans import Span
from lch_lens.tasks.answers import Branch
from lch_lens.tasks.displayed_example import logit_names, picture_of, shown
from lch_lens.tasks.pairs import Pair, answered
from lch_lens.tasks.task import Task
from lch_lens.tasks.task_data import Scope, TaskData, require_one_sequence, task_data

_MOST_NODES, _N_PREDICTIONS = 1000, 5
_CARRYING = ("resid_pre", "z", "attn_out", "resid_mid", "resid_post")
_OF_THE_CALL = ("progress", "distributed", "precision")


@public
def trace(
    model: nn.Module,
    prompt: Any,
    toward: Any = None,
    versus: Any = None,
    size: int = 30,
    reference: Any = None,
    *,
    counterfactual: Any = None,
    step: int = 0,
    units: str | nn.Module | Sequence[str | nn.Module] = ("heads", "neurons"),
    check: bool = True,
    seed: int = 0,
    separator: str | None = None,
    **options: Any,
) -> Graph:
    """Return the graph of the units that one answer to one prompt needs most, and check it by removing them.

    Args:
        model: A language model or a transformer classifier, of any supported kind.
        prompt: A text, a chat, a tensor of tokens, or an image.
        toward: The answer: a text, a token's number, a class, or a set of tokens. Left out: the model's top token.
        versus: Another answer. The metric is the logit of `toward` less this one's, or else less the mean logit.
        size: How many heads and neurons, each at one position. They are those that help the answer most, and for up to
            a tenth of them, those that hinder it most. A unit at an earlier token brings a later head that can carry
            it. Up to as many of the prompt's tokens are nodes too.
        reference: A `Reference`, or the data for one. A removed unit takes its mean there. Left out: a sample of the
            model's own text; or for a model that writes none, this prompt's own tokens.
        counterfactual: Another input, whose values removed units then take in place of the means.
        step: Which token of a longer reply to explain, from 0. The reply is `toward`, or else the model's greedy one.
            Only that token of `toward` and `versus` counts.
        units: "heads", "neurons", SAEs, or a list of those. Edges pass through whatever is left out. An SAE of a
            layer's output takes the place of that layer's own units.
        check: Whether to remove each node, and the whole graph. That takes a pass for each.
        seed: For the model's own text, and the random units.
        separator: What is put before an answer, as for `Task`. Left out: a word gets a space before it.
        **options: `batch_size`, `processor`, `progress`, `precision`, `prepend_bos` and the model's own arguments.

    Returns:
        The graph, with its `nodes`, `edges` and `checks`.

    Example:
        >>> graph = lch.circuits.trace(model, "Michael Jordan plays the sport of", size=5, reference=["The cat sat"])
        >>> graph.nodes
    """
    anatomy, kinds = anatomy_of(model), [units] if isinstance(units, str | nn.Module) else list(units)
    for name, value, least in (("size", size, 1), ("step", step, 0), ("seed", seed, 0)):
        check_count(name, value, least=least)
    if size > _MOST_NODES:
        raise CentroidError(f"A graph has up to {_MOST_NODES:,} nodes. Pass a smaller size.")
    require_traceable(kinds)
    if not (anatomy.has_logits and anatomy.blocks):
        raise CentroidError("A graph explains a transformer's logit, and this model has none. Load one with its head.")
    require_one_sequence(anatomy, "A graph")
    align: Literal["end"] | None = None if counterfactual is None else "end"
    task = Task(prompt, counterfactual, metric="kl", align=align, separator=separator)
    if len(task) > 1:
        raise DataError(f"A graph is of one prompt, and these are {len(task)}. For several, make a Task and use find.")
    with task_data(model, task, Scope(kinds, None, True, None), "Trace", **options) as data:
        anatomy = data.units.anatomy
        data.preprocessor.find_tokenizer()
        if surplus := data.pairs[0].surplus:
            warn(
                f"The counterfactual is {abs(surplus)} {'longer' if surplus > 0 else 'shorter'} in tokens than the "
                "prompt. After their shared beginning, the two are lined up from their ends."
            )
        data, chances = _with_answers(data, toward, versus, step)
        batch, preprocessor = data.batch(data.pairs), data.preprocessor
        table = with_tokens(anatomy, batch.prompts, _without_overlap(data.units.groups))
        is_given = isinstance(reference, Reference)
        reference = _reference(
            data,
            reference,
            seed,
            {k: v for k, v in options.items() if k not in _OF_THE_CALL}
            | {"saes": saes_in(kinds), "units": names_in(kinds)},
        )
        every_unit = with_tokens(anatomy, batch.prompts, data.units.groups)
        stored = reference._means_for(every_unit, preprocessor.kwargs) if is_given else reference._means
        baseline: Baseline = stored.means.baseline("mean", table) if counterfactual is None else Counterfactual()
        found = PromptEffects(table, baseline, batch)
        nodes, edges = _on_paths(*found.graph(_chosen(table, found, size)))
        seen, checks = shown(data, data.pairs[0]), None
        nodes["rest"] = nodes["effect"] - edges.groupby("source")["effect"].sum()
        nodes["token"] = [seen.tokens[position] for position in nodes["position"]]
        if check:
            experiment = Experiment(replace(data, units=table), baseline)
            nodes, checks = checked_nodes(experiment, nodes), checked_sets(experiment, nodes, seed)
        direct = edges[edges["target"] < 0].set_index("source")["effect"].reindex(nodes.index) / nodes["effect"]
        best = chances.topk(min(_N_PREDICTIONS, len(chances)))
        known = Provenance(
            model=model_name(table),
            counts=data.units.counts,
            architecture=Architecture.of(anatomy),
            prepend_bos=preprocessor.prepend_bos,
            had_bos=data.has_bos,
            processor=options.get("processor"),
            saes=saes_in(kinds),
            means=stored.only(data.units.keys),
        )
        return Graph(
            nodes=nodes,
            edges=edges,
            checks=checks,
            predictions=pd.DataFrame({"token": logit_names(preprocessor, best[1].tolist()), "probability": best[0]}),
            probability=float(chances[list(data.pairs[0].answers[0][0].lasts)].sum()),
            metric=found.metric,
            reference=reference.description,
            promoted=promoted_tokens(data, nodes[direct >= FAIR_SHARE]),
            computed_in=data.precision.computed_in,
            _neurons=reference._described(nodes, table.keys),
            _attention=_attention(data, nodes),
            _shown=seen,
            _picture=picture_of(data, data.pairs[0].prompt),
            _kinds=list(data.units.kinds),
            _known=known,
            _counterfactual=StoredCounterfactual.of(batch, preprocessor),
        )


def _without_overlap(groups: Sequence[Units]) -> list[Units]:
    """Leave out the groups whose computation an SAE in the same layer describes, so that nothing counts twice."""
    sae_places = {(group.layer, group.place) for group in groups if group.coding}
    return [
        group
        for group in groups
        if not any((group.layer, place) in sae_places for place in KINDS[group.kind].sae_places)
    ]


def _reference(data: TaskData, given: Any, seed: int, options: Any) -> Reference:
    anatomy = data.units.anatomy
    if given is None and (anatomy.classes or not anatomy.is_causal):
        return replace(Reference.of(anatomy.model, data.task, **options), description="the input's own tokens")
    return given if isinstance(given, Reference) else Reference.of(anatomy.model, given, seed=seed, **options)


def _with_answers(data: TaskData, toward: Any, versus: Any, step: int) -> tuple[TaskData, Float[Tensor, " vocab"]]:
    """Return the task of one token of the reply, and the model's probabilities there."""
    (pair,), preprocessor, task = data.pairs, data.preprocessor, data.task[:]
    if step and not (pair.length and preprocessor.anatomy.is_causal):
        raise CentroidError("step= counts the tokens of a reply, and this model writes none. Leave it out.")

    def chances(pair: Pair) -> Tensor:
        batch = data.batch([pair])
        return run(preprocessor.anatomy, batch.prompts, {0: Logits(batch.columns)})[0][0, 0].float().softmax(-1).cpu()

    def followed(pair: Pair, tokens: Sequence[int]) -> Pair:
        halves: Any = (pair.prompt, pair.counterfactual)
        more = torch.tensor(tokens, dtype=torch.long, device="cpu")
        prompt, other = (half and replace(half, value=torch.cat([half.value, more])) for half in halves)
        return replace(pair, prompt=prompt, counterfactual=other)

    task.metric = "logit_diff"
    pair, right, wrong = answered(task, toward, versus, preprocessor, paired=pair.counterfactual is not None)
    for _ in range(step if right is None else 0):
        pair = followed(pair, [int(chances(pair).argmax())])
    if right is not None:
        if len(right) > 1 or step > len(right[0].tail):
            raise CentroidError(f"toward={toward!r} has no one token at step {step}. Give a longer text, or one token.")
        pair = followed(pair, right[0].tail[:step]) if step else pair
    if wrong is not None and len(wrong) > 1:
        raise CentroidError(f"The members of versus={versus!r} must be one token each.")
    found = chances(pair)
    token = Branch((), (int(found.argmax()),)) if right is None else _at(right[0], step)
    answers = (token,) if wrong is None else (token, _at(wrong[0], step if step <= len(wrong[0].tail) else 0))
    if len(set(answers)) < len(answers):
        raise CentroidError("The answer and versus= are the same token there. Choose another, or another step=.")
    pairs = [replace(pair, answers=tuple((each,) for each in answers))]
    return replace(data, task=task, pairs=pairs, n_positions=pair.length or data.n_positions), found


def _at(branch: Branch, step: int) -> Branch:
    return Branch((), branch.tail[step : step + 1] or branch.lasts)


def _ranked(effects: Float[Tensor, " unit"], size: int) -> Int[Tensor, " ranked"]:
    """Return the ids by the size of their effects. A graph shows what the answer needs, so those that hinder it get
    only a tenth of the places, unless too few help."""
    best = ((sign * effects).topk(min(2 * size + 16, len(effects))) for sign in (1, -1))
    helping, hindering = (own.indices[own.values > 0] for own in best)
    first = torch.cat([helping, hindering[: size // 10]])
    return torch.cat([first[effects[first].abs().argsort(descending=True, stable=True)], hindering[size // 10 :]])


def _chosen(units: UnitTable, found: PromptEffects, size: int) -> Int[Tensor, " chosen"]:
    """Return the first units of `_ranked`, and then the tokens. One at a position that the logits don't read needs a
    later head at a position that they do, and brings the best if there is none yet."""
    sizes = found.effects.abs()
    tokens = sizes[:, 0].topk(min(size, len(sizes)))
    sizes[:, 0] = 0
    read = found.is_read.nonzero()[:, 0]
    every = units.to_frame(torch.arange(units.count, device="cpu"))
    # Of an SAE of the stream or of attention, a latent can carry an earlier token's effect, as a head can.
    carries = (every["kind"] == "heads") | every.get("site", every["kind"]).isin(_CARRYING)
    heads = every[carries]
    best, at = sizes[read][:, heads.index.tolist()].max(dim=0)
    heads = heads.assign(id=read[at].numpy() * units.count + heads.index, size=best.numpy()).query("size > 0")
    ids, chosen, top = _ranked(found.effects.where(sizes > 0, 0).flatten(), size), dict[int, None](), -1
    for id, (_, layer, _, position) in zip(
        ids.tolist(), units.to_frame(ids)[NAME].itertuples(index=False), strict=True
    ):
        new, reach = [id], layer if carries[id % units.count] and found.is_read[position] else -1
        if not found.is_read[position] and top <= layer and len(later := heads[heads["layer"] > layer]):
            carrier = later.loc[later["size"].idxmax()]
            new, reach = [id, int(carrier["id"])], carrier["layer"]
        if len(chosen.keys() | new) <= size:
            chosen, top = chosen | dict.fromkeys(new), max(top, reach)
    if not chosen:
        raise CentroidError(
            "No unit differs from its baseline in a way that matters. A causal model's first token is never removed, "
            "so give a longer prompt, or another."
        )
    own = torch.tensor(list(chosen), device="cpu")
    own = own[sizes.flatten()[own].argsort(descending=True, stable=True)]
    return torch.cat([own, tokens.indices[tokens.values > 0].sort().values * units.count])


def _on_paths(nodes: pd.DataFrame, edges: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Leave out any node from which no edges lead to the logits, as past a sliding window."""
    leading = {-1}
    while more := set(edges["source"][edges["target"].isin(leading)]) - leading:
        leading |= more
    rows = {old: new for new, old in enumerate(sorted(leading), start=-1)}
    edges = edges[edges["target"].isin(leading)].reset_index(drop=True)
    nodes = nodes.loc[list(rows)[1:]].reset_index(drop=True)
    return nodes, edges.assign(source=edges["source"].map(rows), target=edges["target"].map(rows))


def _attention(data: TaskData, nodes: pd.DataFrame) -> pd.DataFrame:
    """Return where each head attends from its position."""
    anatomy, heads = data.units.anatomy, nodes[nodes["kind"] == "heads"]
    rows = {layer: own[["index", "position"]].to_numpy(int).T.tolist() for layer, own in heads.groupby("layer")}
    reads = {layer: Pattern(anatomy.locate(Span.attn(layer)), own) for layer, own in rows.items()}
    found = run(anatomy, data.batch(data.pairs).prompts, reads) if reads else {}
    weights = [
        (unit, row)
        for layer, own in heads.groupby("layer")
        if found[layer] is not None
        for unit, row in zip(own.index, found[layer][0].tolist(), strict=True)
    ]
    return pd.DataFrame(weights, columns=["unit", "weights"])
