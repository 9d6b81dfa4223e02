"""Choosing a graph's units by measurement.

Most places go to the shortlisted units whose removal matters most. The others are open to what the heads among those
read, and to what the heads among those sources read in turn. That second step reaches a previous-token head, where the
induction heads that read it have backups and so matter only to later heads' queries.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from lch_lens.circuits.tracing.node_gradients import PromptEffects
from lch_lens.circuits.tracing.node_selection import UnitEffects, choose_measured
from lch_lens.circuits.tracing.removals.variants import Variant, VariantRunner
from lch_lens.circuits.tracing.shortlist import shortlist_units
from lch_lens.circuits.tracing.upstream import Reading, find_readings
from lch_lens.patching.units.unit_set import UnitTable

_PLACES_PER_SOURCE = 4
"""One of this many places in a graph is open to a unit that a head reads. As many heads are followed at first."""
_WEIGHT_BEFORE_READOUT = 1 / 3
"""A head at an earlier token counts for less in being followed, as the heads that the metric reads end every route."""


class ChosenUnits(NamedTuple):
    """The units of a measured graph."""

    units: UnitEffects
    """With their measured effects."""
    source_ids: set[int]
    """Those that are there only because a head reads them."""
    readings: list[Reading]
    """The measured paths among them."""


def choose_units(runner: VariantRunner, effects: PromptEffects, size: int) -> ChosenUnits:
    """Remove each shortlisted unit, take the strongest, and give some places to what the heads among them read."""
    units = runner.units
    measured = _removed_alone(runner, shortlist_units(units, effects, size).tolist())
    by_effect = choose_measured(units, measured, effects.is_readout, size, room=size)
    if not units.by_position:  # A pooled head reads a little from very many units, and none of them stands out.
        return ChosenUnits(by_effect, source_ids=set(), readings=[])
    n_sources = size // _PLACES_PER_SOURCE
    core = choose_measured(units, measured, effects.is_readout, size, room=size - n_sources)
    taken = core.ids.tolist()

    weights = core.effects * torch.where(effects.is_readout[core.ids // units.count], 1, _WEIGHT_BEFORE_READOUT)
    heads = _strongest_heads(units, dict(zip(taken, weights.tolist(), strict=True)), n_sources)
    readings = find_readings(runner, effects, heads, n_proposals=size)
    n_later_sources = n_sources // 2
    taken = _with_sources(taken, readings, room=size - n_later_sources)

    weights_as_sources = dict.fromkeys((unit_id for unit_id in taken if unit_id not in heads), 0.0)
    for reading in readings:
        if reading.source_id in weights_as_sources:
            weights_as_sources[reading.source_id] += reading.importance
    later_heads = _strongest_heads(units, weights_as_sources, n_later_sources)
    later_readings = find_readings(runner, effects, later_heads, n_proposals=size // 3)
    readings = [*later_readings, *readings]
    taken = _with_sources(taken, readings, room=size)

    unmeasured = [unit_id for unit_id in taken if unit_id not in measured.ids]
    measured = UnitEffects.joined([measured, _removed_alone(runner, unmeasured)])
    chosen = choose_measured(units, measured, effects.is_readout, size, room=size, first=taken)
    source_ids = set(taken) - {*core.ids.tolist(), *by_effect.ids.tolist()}
    return ChosenUnits(chosen, source_ids, [reading for reading in readings if reading.source_id in chosen.ids])


def _removed_alone(runner: VariantRunner, unit_ids: Sequence[int]) -> UnitEffects:
    """Return some units with how far the metric falls when each is removed alone."""
    ids = torch.tensor(unit_ids, dtype=torch.long, device="cpu")
    return UnitEffects(ids, runner.falls([Variant(unit_id[None]) for unit_id in ids]))


def _strongest_heads(units: UnitTable, weights: Mapping[int, float], count: int) -> dict[int, float]:
    """Return up to `count` heads among some units, by their positive weights. The first layer's read only tokens."""
    group_numbers = units.group_of(torch.tensor(list(weights), dtype=torch.long, device="cpu"))
    heads = [
        unit_id
        for unit_id, number in zip(weights, group_numbers, strict=True)
        if units.groups[number].kind == "heads" and units.groups[number].layer > 0 and weights[unit_id] > 0
    ]
    return {unit_id: weights[unit_id] for unit_id in sorted(heads, key=lambda unit_id: -weights[unit_id])[:count]}


def _with_sources(unit_ids: Sequence[int], readings: Sequence[Reading], room: int) -> list[int]:
    """Return some units followed by the sources of some readings, in order and each once, as far as there is room."""
    return list(dict.fromkeys([*unit_ids, *(reading.source_id for reading in readings)]))[:room]
