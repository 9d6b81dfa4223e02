"""Choosing which units become a graph's nodes.

A *readout position* is one whose residual stream the logits read, such as the last token. A unit at any other position
reaches the logits only through a *carrier*: a head in a later layer, at a readout position. So the strongest units
alone would often make a graph in pieces. The rule is:

1. Rank the units by the magnitude of their effects. A graph shows what the answer needs, so only the strongest
   `size // 10` hindering units are ranked among the helping ones, and the other hindering units come last.
2. Go down the ranking, and take each unit if there is room for it. A unit that needs a carrier, and has none among the
   units taken so far, brings the strongest one along. Then both are taken, or neither.

`rank_units` is step 1, and `take_with_carriers` is step 2. `select_nodes` runs them on predicted effects, and
`choose_measured` on measured ones. There, each further neuron at one position counts for less, so that many like
neurons at the last token leave room for the heads that show a route.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pandas as pd
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from lch_lens.errors import CentroidError
from lch_lens.models.parts.layer_units import Units, whole_place
from lch_lens.patching.kinds import KINDS
from lch_lens.patching.units.unit_set import UnitTable

_PLACES_PER_HINDERING_UNIT = 10
_SPARE_CANDIDATES = 16
"""The ranking takes twice `size` units of each sign and this many more, since step 2 may pass over some."""
_CROWDING = 10
"""A neuron counts for half once a tenth as many as the graph's `size` at its position are stronger."""
_CARRYING_SITES = ("resid_pre", "z", "attn_out", "resid_mid", "resid_post")
"""An SAE at one of these sites sees what attention brought from other positions, so its units can be carriers too."""


@dataclass(frozen=True)
class Candidate:
    """One unit at one position, with all that step 2 needs to know of it."""

    unit_id: int
    """The unit's index in the flattened `[position, unit]` effects."""
    layer: int
    magnitude: float
    """The absolute value of its effect."""
    is_at_readout: bool
    """Whether the logits read the residual stream at its position."""
    sees_other_positions: bool
    """Whether it is a head, or a unit of an SAE that sees the heads' output."""

    def can_carry(self, other: Candidate) -> bool:
        """Return whether this unit could bring the effect of another unit to a position that the logits read."""
        return self.sees_other_positions and self.is_at_readout and self.layer > other.layer


class UnitEffects(NamedTuple):
    """Some units, each at one position, and their effects. Both are on the CPU."""

    ids: Int[Tensor, " chosen"]
    effects: Float[Tensor, " chosen"]

    def select(self, rows: Tensor) -> UnitEffects:
        """Return those that some indices or a mask of booleans pick."""
        return UnitEffects(self.ids[rows], self.effects[rows])

    @classmethod
    def joined(cls, parts: Sequence[UnitEffects]) -> UnitEffects:
        """Concatenate several lists of units."""
        return cls(torch.cat([part.ids for part in parts]), torch.cat([part.effects for part in parts]))


def select_nodes(
    units: UnitTable,
    effects_by_group: Iterator[Float[Tensor, "position unit"]],
    is_readout: Bool[Tensor, " position"],
    token_positions: Sequence[int],
    size: int,
) -> Int[Tensor, " node"]:
    """Return the ids of up to `size` units by their predicted effects, and then of up to as many of some tokens."""
    positions = torch.tensor(token_positions, dtype=torch.long, device="cpu")
    token_effects = next(effects_by_group).cpu()[positions, 0]  # The token is the first unit at each position.
    token_ids = positions[_largest_positive(token_effects.abs(), size)] * units.count
    strongest, carriers = _strongest_of_groups(units, effects_by_group, is_readout, size)
    ranking = strongest.select(rank_units(strongest.effects, size))
    taken = take_with_carriers(
        _as_candidates(units, ranking, is_readout), _as_candidates(units, carriers, is_readout), size
    )
    return torch.cat([_ids_of(taken), token_ids])


def choose_measured(
    units: UnitTable,
    measured: UnitEffects,
    is_readout: Bool[Tensor, " position"],
    size: int,
    *,
    room: int,
    first: Sequence[int] = (),
) -> UnitEffects:
    """Return up to `room` of some measured units for a graph of `size`. Those with the ids `first` are always taken."""
    candidates = _as_candidates(units, measured, is_readout)
    by_id = {unit.unit_id: unit for unit in candidates}
    ranking = [candidates[row] for row in rank_units(_after_crowding(units, measured, candidates, size), size)]
    carriers = [unit for unit in candidates if unit.magnitude > 0]
    taken = take_with_carriers(ranking, carriers, room, [by_id[unit_id] for unit_id in first])
    row_by_id = {unit_id: row for row, unit_id in enumerate(measured.ids.tolist())}
    return measured.select(torch.tensor([row_by_id[unit_id] for unit_id in _ids_of(taken).tolist()], device="cpu"))


def _after_crowding(
    units: UnitTable, measured: UnitEffects, candidates: Sequence[Candidate], size: int
) -> Float[Tensor, " unit"]:
    """Return the effects by which units are ranked. Beside heads, each further neuron at a position counts for less."""
    mixes = [unit.sees_other_positions for unit in candidates]
    if not (any(mixes) and units.by_position):
        return measured.effects
    crowds = [(measured.ids // units.count).numpy(), (measured.effects > 0).numpy(), mixes]
    n_stronger = pd.Series(measured.effects.abs().numpy()).groupby(crowds).rank(method="first", ascending=False) - 1
    return measured.effects / torch.tensor((1 + _CROWDING * n_stronger.mask(mixes, 0) / size).to_numpy(), device="cpu")


def _ids_of(taken: Sequence[Candidate]) -> Int[Tensor, " chosen"]:
    """Return the ids of a graph's units, and refuse a graph without any."""
    if not taken:
        raise CentroidError(
            "No unit differs from its baseline in a way that matters. A causal model's first token is never removed, "
            "so give a longer prompt, or another."
        )
    return torch.tensor([unit.unit_id for unit in taken], device="cpu")


def _strongest_of_groups(
    units: UnitTable,
    effects_by_group: Iterable[Float[Tensor, "position unit"]],
    is_readout: Bool[Tensor, " position"],
    size: int,
) -> tuple[UnitEffects, UnitEffects]:
    """Return each group's strongest units of each sign, and the strongest carrier of each group that has any.

    `effects_by_group` begins after the tokens' group. Only these few units leave the model's device.
    """
    strongest: list[UnitEffects] = []
    carriers: list[UnitEffects] = []
    for number, (group, effects) in enumerate(zip(units.groups[1:], effects_by_group, strict=True), start=1):
        flat = effects.flatten()
        places = torch.cat([_largest_positive(sign * flat, _n_candidates(size)) for sign in (1, -1)])
        carrier_places = places[:0]
        if _sees_other_positions(group):
            at_readouts = effects.abs() * is_readout.to(effects.device)[:, None]
            carrier_places = _largest_positive(at_readouts.flatten(), 1)
        for shortlist, chosen in ((strongest, places), (carriers, carrier_places)):
            shortlist.append(UnitEffects(units.ids_in_group(number, chosen.cpu()), flat[chosen].cpu()))
    return UnitEffects.joined(strongest), UnitEffects.joined(carriers)


def _n_candidates(size: int) -> int:
    """Return how many units of each sign are ranked for a graph of `size` units."""
    return 2 * size + _SPARE_CANDIDATES


def rank_units(effects: Float[Tensor, " unit"], size: int) -> Int[Tensor, " ranked"]:
    """Return the ids of the strongest units, in the order in which they are considered for a graph of `size` units.

    The helping units and the strongest `size // 10` hindering units come first, by magnitude. The other hindering units
    follow, in case too few units help. A unit with no effect isn't ranked.
    """
    n_candidates = _n_candidates(size)
    helping = _largest_positive(effects, n_candidates)
    hindering = _largest_positive(-effects, n_candidates)
    n_hindering = size // _PLACES_PER_HINDERING_UNIT
    preferred = torch.cat([helping, hindering[:n_hindering]])
    by_magnitude = effects[preferred].abs().argsort(descending=True, stable=True)
    return torch.cat([preferred[by_magnitude], hindering[n_hindering:]])


def take_with_carriers(
    ranking: Iterable[Candidate], carriers: Sequence[Candidate], size: int, first: Sequence[Candidate] = ()
) -> list[Candidate]:
    """Take up to `size` units from the top of a ranking, with the later heads that connect them to the logits.

    A unit at a position that the logits don't read needs a carrier: a later head at a position that they do read.
    Unless one was taken before, it brings the strongest of `carriers` that can carry it, if there is any. The
    units of `first` are taken before all others.
    """
    taken = {unit.unit_id: unit for unit in first}
    for unit in ranking:
        if len(taken) == size:
            break
        if unit.unit_id in taken:  # It was brought along as a carrier.
            continue
        newcomers = [unit]
        needs_carrier = not unit.is_at_readout and not any(other.can_carry(unit) for other in taken.values())
        able_carriers = [carrier for carrier in carriers if carrier.can_carry(unit)]
        if needs_carrier and able_carriers:
            newcomers.append(max(able_carriers, key=lambda carrier: carrier.magnitude))
        if len(taken) + len(newcomers) <= size:
            taken |= {newcomer.unit_id: newcomer for newcomer in newcomers}
    return list(taken.values())


def _largest_positive(values: Float[Tensor, " entry"], count: int) -> Int[Tensor, " largest"]:
    """Return the indices of up to `count` positive values, largest first, so that a zero effect never makes a node."""
    largest = values.topk(min(count, len(values)))
    return largest.indices[largest.values > 0]


def _sees_other_positions(group: Units) -> bool:
    """Return whether a group's units can carry another position's effect: heads, or an SAE's that sees heads."""
    return KINDS[group.kind].mixes_positions or whole_place(group.place) in _CARRYING_SITES


def _as_candidates(units: UnitTable, chosen: UnitEffects, is_readout: Bool[Tensor, " position"]) -> list[Candidate]:
    """Return, for each unit in order, the facts by which `take_with_carriers` decides whether it becomes a node."""
    groups = [units.groups[number] for number in units.group_of(chosen.ids)]
    fields = zip(
        chosen.ids.tolist(),
        [group.layer for group in groups],
        chosen.effects.abs().tolist(),
        is_readout[chosen.ids // units.count].tolist(),
        map(_sees_other_positions, groups),
        strict=True,
    )
    return [Candidate(*values) for values in fields]
