"""Choosing which units become a graph's nodes.

A *readout position* is one whose residual stream the logits read, such as the last token. A unit at any other position
reaches the logits only through a *carrier*: a head in a later layer, at a readout position. So the strongest units
alone would often make a graph in pieces. The rule is:

1. Rank the units by the magnitude of their effects. A graph shows what the answer needs, so only the strongest
   `size // 10` hindering units are ranked among the helping ones, and the other hindering units come last.
2. Go down the ranking, and take each unit if there is room for it. A unit that needs a carrier, and has none among the
   units taken so far, brings the strongest one along. Then both are taken, or neither.
3. Order the units by magnitude, and add up to `size` of the prompt's strongest tokens, in order of position.

Only each group's strongest units can be chosen, so only those leave the model's device.
`rank_units` is step 1, `take_with_carriers` is step 2, and `select_nodes` runs all three.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from lch_lens.errors import CentroidError
from lch_lens.models.parts.layer_units import Units
from lch_lens.patching.kinds import KINDS
from lch_lens.patching.units.unit_set import UnitTable

_TOKEN = 0
"""A graph's table of units has the token as its first unit at each position."""
_PLACES_PER_HINDERING_UNIT = 10
_SPARE_CANDIDATES = 16
"""The ranking takes twice `size` units of each sign and this many more, since step 2 may pass over some."""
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
    """Some units, each at one position, and their predicted effects. Both are on the CPU."""

    ids: Int[Tensor, " chosen"]
    effects: Float[Tensor, " chosen"]

    def select(self, rows: Tensor) -> UnitEffects:
        """Return those that some indices or a mask of booleans pick."""
        return UnitEffects(self.ids[rows], self.effects[rows])


def select_nodes(
    units: UnitTable,
    effects_by_group: Iterable[Float[Tensor, "position unit"]],
    is_readout: Bool[Tensor, " position"],
    size: int,
) -> UnitEffects:
    """Return a graph's nodes: up to `size` units, strongest first, and then up to `size` of the tokens.

    Units that help the answer are preferred. One at a position that the logits don't read (`is_readout`) brings a later
    head that can carry its effect there, so that the graph is connected.
    """
    strongest, carriers = _strongest_of_groups(units, effects_by_group, is_readout, size)
    is_token = strongest.ids % units.count == _TOKEN
    tokens = strongest.select(is_token)
    others = strongest.select(~is_token)  # Tokens don't compete with the other units for places.
    ranking = others.select(rank_units(others.effects, size))
    taken = take_with_carriers(
        _as_candidates(units, ranking, is_readout), _as_candidates(units, carriers, is_readout), size
    )
    if not taken:
        raise CentroidError(
            "No unit differs from its baseline in a way that matters. A causal model's first token is never removed, "
            "so give a longer prompt, or another."
        )
    strongest_first = sorted(taken, key=lambda unit: -unit.magnitude)
    tokens = tokens.select(_largest_positive(tokens.effects.abs(), size))
    ids = [unit.unit_id for unit in strongest_first] + sorted(tokens.ids.tolist())
    known = _joined([ranking, carriers, tokens])
    row_by_id = {unit_id: row for row, unit_id in enumerate(known.ids.tolist())}
    return known.select(torch.tensor([row_by_id[unit_id] for unit_id in ids], device="cpu"))


def _strongest_of_groups(
    units: UnitTable,
    effects_by_group: Iterable[Float[Tensor, "position unit"]],
    is_readout: Bool[Tensor, " position"],
    size: int,
) -> tuple[UnitEffects, UnitEffects]:
    """Return each group's strongest units of each sign, and the strongest carrier of each group that has any."""
    strongest: list[UnitEffects] = []
    carriers: list[UnitEffects] = []
    first_id = 0
    for group, effects in zip(units.groups, effects_by_group, strict=True):
        flat = effects.flatten()
        places = torch.cat([_largest_positive(sign * flat, _n_candidates(size)) for sign in (1, -1)])
        carrier_places = places[:0]
        if _sees_other_positions(group):
            at_readouts = effects.abs() * is_readout.to(effects.device)[:, None]
            carrier_places = _largest_positive(at_readouts.flatten(), 1)
        for shortlist, chosen in ((strongest, places), (carriers, carrier_places)):
            positions, indices = np.divmod(chosen.cpu().numpy(), group.count)
            shortlist.append(
                UnitEffects(torch.from_numpy(positions * units.count + first_id + indices), flat[chosen].cpu())
            )
        first_id += group.count
    return _joined(strongest), _joined(carriers)


def _joined(parts: Sequence[UnitEffects]) -> UnitEffects:
    """Concatenate several lists of units."""
    return UnitEffects(torch.cat([part.ids for part in parts]), torch.cat([part.effects for part in parts]))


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


def take_with_carriers(ranking: Iterable[Candidate], carriers: Sequence[Candidate], size: int) -> list[Candidate]:
    """Take up to `size` units from the top of a ranking, with the later heads that connect them to the logits.

    A unit at a position that the logits don't read needs a carrier: a later head at a position that they do read.
    Unless one was taken before, it brings the strongest of `carriers` that can carry it, if there is any.
    """
    taken: dict[int, Candidate] = {}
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
    return KINDS[group.kind].mixes_positions or group.place in _CARRYING_SITES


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
