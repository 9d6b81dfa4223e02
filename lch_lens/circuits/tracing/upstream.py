"""Following the mechanism upstream: what a graph's heads read through their queries, keys and values.

Removing such a source may hardly move the metric, because backups stand in for it. So it is judged by what it does to
the head that reads it. For each of the strongest heads and each of its three inputs, the gradient proposes the units
that contribute most to the head's departure from its baseline. Each is then removed on that path alone.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from lch_lens.circuits.tracing.cut_pass import CutGradients, CutPass
from lch_lens.circuits.tracing.node_gradients import Node, PromptEffects
from lch_lens.circuits.tracing.removals.graph_paths import GraphPath, path_changes, path_effects
from lch_lens.circuits.tracing.removals.variants import VariantRunner

_SMALLEST_SHARE = 0.1
"""A head reads a source if that gives it this share of its departure from its baseline, and of its effect."""
_DECISIVE_SHARE = 0.3
"""With this share of its departure the effect is no condition, since backups of the head itself may hide that."""
_PROPOSALS_PER_INPUT = 2


class Reading(NamedTuple):
    """A source that a head was measured to read."""

    source_id: int
    head_id: int
    via: str | None
    share: float
    """How much of the head's departure from its baseline is lost when it alone sees the source removed."""
    measured: float
    """How far the metric then falls."""
    importance: float
    """The share, times the head's own weight."""


def find_readings(
    runner: VariantRunner, effects: PromptEffects, weights: Mapping[int, float], n_proposals: int
) -> list[Reading]:
    """Return what some heads read, most important first.

    Args:
        weights: By each head's id, how much it was measured to matter.
        n_proposals: How many sources, each with one input, are measured.
    """
    if not weights:
        return []
    units = runner.units
    head_ids = dict(zip(effects.nodes(torch.tensor(list(weights), device="cpu")), weights, strict=True))
    heads = {head: weights[head_id] for head, head_id in head_ids.items()}
    cut_pass = CutPass(units, runner.metric_batch, list(heads), {group: group.site for group in units.groups})
    proposals = _propose(cut_pass, runner, effects, heads)[:n_proposals]
    projections = cut_pass.projections
    del cut_pass  # Its autograd graph is as large as the passes that follow.

    # One row shows what a source does to every later head, so those that didn't propose it are read too.
    paths = []
    for source_id, via in proposals:
        source = torch.tensor([source_id], device="cpu")
        source_layer = units.groups[units.group_of(source)[0]].layer
        for head in heads:
            is_split = head.group.layer in projections and not head.group.mixer
            if head.group.layer >= source_layer and is_split == (via is not None):
                paths.append(GraphPath(source, [head], via))
    changes = [change for change in path_changes(runner, paths, projections) if change.shares[0] >= _SMALLEST_SHARE]
    changes.sort(key=lambda change: -change.shares[0] * heads[change.path.targets[0]])
    changes = changes[: 3 * n_proposals // 2]

    readings = []
    for change, measured in zip(changes, path_effects(runner, changes).tolist(), strict=True):
        (head,) = change.path.targets
        (share,) = change.shares
        if share >= _DECISIVE_SHARE or measured >= _SMALLEST_SHARE * heads[head]:
            source_id = int(change.path.sources)
            readings.append(Reading(source_id, head_ids[head], change.path.via, share, measured, share * heads[head]))
    return _taking_turns(readings)


def _taking_turns(readings: Sequence[Reading]) -> list[Reading]:
    """Sort readings so that keys, values and queries take turns, each with its strongest sources first.

    Queries share many sources at the last token. Those would crowd out the others, which say where a head looks.
    """
    strongest_first = sorted(readings, key=lambda reading: -reading.importance)
    turns: defaultdict[str | None, dict[int, int]] = defaultdict(dict)
    for reading in strongest_first:
        turns[reading.via].setdefault(reading.source_id, len(turns[reading.via]))
    return sorted(strongest_first, key=lambda reading: turns[reading.via][reading.source_id])


def _propose(
    cut_pass: CutPass, runner: VariantRunner, effects: PromptEffects, heads: Mapping[Node, float]
) -> list[tuple[int, str | None]]:
    """Return the ids of sources, each with the input that it may feed, most promising first.

    A saturated softmax shrinks all of an input's gradients alike. So each input's best source precedes any second best.
    """
    sites = list(dict.fromkeys(group.site for group in runner.units.groups if group.kind != "tokens"))
    ranked = []
    for head, measured in heads.items():
        departure = head.value - head.baseline
        gradient = measured * departure / departure.square().sum()
        for via, gradients in cut_pass.from_node(head, gradient, sites):
            for rank, (contribution, source_id) in enumerate(_largest_contributions(runner, effects, gradients)):
                ranked.append((rank, -contribution, source_id, via))
    ranked.sort(key=lambda entry: entry[:2])
    return list(dict.fromkeys((source_id, via) for _, _, source_id, via in ranked))


def _largest_contributions(
    runner: VariantRunner, effects: PromptEffects, gradients: CutGradients
) -> Sequence[tuple[float, int]]:
    """Return the largest positive products of a unit's change with some gradients, each with the unit's id."""
    units = runner.units
    contributions: list[tuple[float, int]] = []
    for number, group in enumerate(units.groups):
        if group.site in gradients and group.kind != "tokens":
            by_unit = effects.products_with(group, gradients[group.site]).flatten()
            largest = by_unit.topk(min(_PROPOSALS_PER_INPUT, len(by_unit)))
            ids = units.ids_in_group(number, largest.indices.cpu())
            contributions += zip(largest.values.tolist(), ids.tolist(), strict=True)
    return [entry for entry in sorted(contributions, reverse=True)[:_PROPOSALS_PER_INPUT] if entry[0] > 0]
