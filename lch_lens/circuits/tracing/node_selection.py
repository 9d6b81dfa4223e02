"""Choosing which units become a graph's nodes.

A *readout position* is one whose residual stream the logits read, such as the last token. A unit at any other position
reaches the logits only through a *carrier*: a head in a later layer, at a readout position. So the strongest units
alone would often make a graph in pieces. The rule is:

1. Rank the units by the magnitude of their effects. A graph shows what the answer needs, so only the strongest
   `size // 10` hindering units are ranked among the helping ones, and the other hindering units come last.
2. Go down the ranking, and take each unit if there is room for it. A unit that needs a carrier, and has none among the
   units taken so far, brings the strongest one along. Then both are taken, or neither.
3. Order the units by magnitude, and add up to `size` of the prompt's strongest tokens, in order of position.

`rank_units` is step 1, `take_with_carriers` is step 2, and `select_nodes` runs all three.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import pandas as pd
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from lch_lens.errors import CentroidError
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


def select_nodes(
    units: UnitTable, effects: Float[Tensor, "position unit"], is_readout: Bool[Tensor, " position"], size: int
) -> Int[Tensor, " node"]:
    """Return the ids of a graph's nodes: up to `size` units, strongest first, and then up to `size` of the tokens.

    Units that help the answer are preferred. One at a position that the logits don't read (`is_readout`) brings a later
    head that can carry its effect there, so that the graph is connected.
    """
    unit_effects = effects.clone()
    unit_effects[:, _TOKEN] = 0  # Tokens don't compete with the other units for places.
    magnitudes = unit_effects.abs()
    ranking = _as_candidates(units, rank_units(unit_effects.flatten(), size), magnitudes, is_readout)
    carriers = _as_candidates(units, _strongest_carrier_ids(units, magnitudes, is_readout), magnitudes, is_readout)
    taken = take_with_carriers(ranking, carriers, size)
    if not taken:
        raise CentroidError(
            "No unit differs from its baseline in a way that matters. A causal model's first token is never removed, "
            "so give a longer prompt, or another."
        )
    strongest_first = sorted(taken, key=lambda unit: -unit.magnitude)
    unit_ids = torch.tensor([unit.unit_id for unit in strongest_first], device="cpu")
    token_positions = _largest_positive(effects[:, _TOKEN].abs(), size).sort().values
    return torch.cat([unit_ids, token_positions * units.count + _TOKEN])


def rank_units(effects: Float[Tensor, " unit"], size: int) -> Int[Tensor, " ranked"]:
    """Return the ids of the strongest units, in the order in which they are considered for a graph of `size` units.

    The helping units and the strongest `size // 10` hindering units come first, by magnitude. The other hindering units
    follow, in case too few units help. A unit with no effect isn't ranked.
    """
    n_candidates = 2 * size + _SPARE_CANDIDATES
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


def _sees_other_positions(table: pd.DataFrame) -> pd.Series:
    """Return whether each unit can carry another position's effect: a head, or a unit of an SAE that sees heads."""
    mixes_positions = table["kind"].isin([name for name, kind in KINDS.items() if kind.mixes_positions])
    if "site" not in table:
        return mixes_positions
    return mixes_positions | table["site"].isin(_CARRYING_SITES)


def _strongest_carrier_ids(
    units: UnitTable, magnitudes: Float[Tensor, "position unit"], is_readout: Bool[Tensor, " position"]
) -> Int[Tensor, " carrier"]:
    """Return the id of each layer's strongest head, or SAE unit that sees heads, at a position that the logits read.

    These can connect a graph's units at other positions to the logits. A layer where none has an effect is left out.
    """
    table = units.to_frame(torch.arange(units.count, device="cpu"))
    carriers = table[_sees_other_positions(table)]
    readout_positions = is_readout.nonzero()[:, 0]
    largest = magnitudes[readout_positions][:, carriers.index.tolist()].max(dim=0)
    positions = readout_positions[largest.indices].numpy()
    carriers = carriers.assign(id=positions * units.count + carriers.index, magnitude=largest.values.numpy())
    strongest_rows = carriers[carriers["magnitude"] > 0].groupby("layer")["magnitude"].idxmax()
    return torch.tensor(carriers["id"].loc[strongest_rows].tolist(), dtype=torch.long, device="cpu")


def _as_candidates(
    units: UnitTable,
    ids: Int[Tensor, " chosen"],
    magnitudes: Float[Tensor, "position unit"],
    is_readout: Bool[Tensor, " position"],
) -> list[Candidate]:
    """Return, for each id in order, the facts by which `take_with_carriers` decides whether it becomes a node."""
    table = units.to_frame(ids)
    fields = zip(
        ids.tolist(),
        table["layer"].tolist(),
        magnitudes.flatten()[ids].tolist(),
        is_readout[ids // units.count].tolist(),
        _sees_other_positions(table).tolist(),
        strict=True,
    )
    return [Candidate(*values) for values in fields]
