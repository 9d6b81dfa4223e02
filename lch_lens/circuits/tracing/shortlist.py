"""The shortlist: which units and tokens are worth really removing.

A unit's *promise* is its predicted effect, plus a share of the largest effect that a change and a gradient of their
lengths could have. The second part finds heads whose gradient happens to be at right angles to their change, and which
matter all the same. For a neuron the two parts are alike.

A pooled unit comes last if most of its changes from its mean cancel over the patches. Such are a vision transformer's
neurons that fire hugely on a few patches of every image, and its first heads that pass on local detail. Holding them at
their means breaks the model on any image, so they would fill the graph and explain nothing.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from jaxtyping import Float, Int
from torch import Tensor

from lch_lens.circuits.tracing.node_gradients import PromptEffects
from lch_lens.models.parts.layer_units import Units
from lch_lens.patching.units.unit_set import UnitTable

_SHARE_OF_BOUND = 0.2
_HINDERING_WEIGHT = 0.3
"""A graph has few places for units that hinder, so a negative prediction counts for less."""
_LEAST_STEADINESS = 0.5
_UNSTEADY_WEIGHT = 1e-3
"""What a less steady pooled unit's promise counts for. It is listed only if there are too few others."""
_SIZES_AT_READOUT = 4
_SIZES_ELSEWHERE = 3
"""How many times the graph's `size` are shortlisted at a causal model's last token, where each costs a pass over one
token, and at all others."""
_SIZES_ELSEWHERE_IF_MIXED = 2
"""The second of those where heads share the graph's places with neurons or latents, and so get fewer."""
_SIZES_WITHOUT_CACHE = 2
"""The same for each of the two in any other model, where every removal runs all positions."""


def shortlist_units(units: UnitTable, effects: PromptEffects, size: int) -> Int[Tensor, " listed"]:
    """Return the ids of the most promising units, from the positions that the metric reads and from the others.

    The gradient predicts a neuron or a latent well, so beside wider units they need few places: `size` at the
    metric's positions, and half as many elsewhere.
    """
    n_wanted = _list_lengths(units, size)
    n_narrow = {True: size, False: math.ceil(size / 2)}
    pools: defaultdict[tuple[bool, bool], list[tuple[float, int]]] = defaultdict(list)
    for number, group in enumerate(units.groups):
        if group.kind == "tokens":
            continue
        promises = _promises(effects, group)
        if not units.by_position:
            promises = promises.where(effects.steadiness_of(group) >= _LEAST_STEADINESS, _UNSTEADY_WEIGHT * promises)
        for at_readout, count in n_wanted.items():
            in_pool = (promises * (effects.is_readout == at_readout).to(promises.device)[:, None]).flatten()
            largest = in_pool.topk(min(count, len(in_pool)))
            ids = units.ids_in_group(number, largest.indices.cpu())
            pools[at_readout, group.width > 1] += zip(largest.values.tolist(), ids.tolist(), strict=True)

    listed = []
    for at_readout, count in n_wanted.items():
        wide = _most_promising(pools[at_readout, True])
        narrow = _most_promising(pools[at_readout, False])[: max(n_narrow[at_readout], count - len(wide))]
        listed += [*narrow, *wide[: count - len(narrow)]]
    return torch.tensor(listed, dtype=torch.long, device="cpu")


def _list_lengths(units: UnitTable, size: int) -> dict[bool, int]:
    """Return how many units are shortlisted, by whether they are at a position that the metric reads."""
    if not units.anatomy.is_causal:
        return {True: _SIZES_WITHOUT_CACHE * size, False: _SIZES_WITHOUT_CACHE * size}
    is_mixed = len({group.width > 1 for group in units.groups if group.kind != "tokens"}) > 1
    sizes_elsewhere = _SIZES_ELSEWHERE_IF_MIXED if is_mixed else _SIZES_ELSEWHERE
    return {True: _SIZES_AT_READOUT * size, False: sizes_elsewhere * size}


def shortlist_tokens(units: UnitTable, effects: PromptEffects, positions: Sequence[int], size: int) -> list[int]:
    """Return up to `size` of some positions: those whose tokens the metric is most sensitive to, in order.

    A swap moves an embedding by about as much anywhere, so the length of the gradient decides.
    """
    lengths = effects.gradient_lengths(units.groups[0])[:, 0].tolist()
    return sorted(_most_promising([(lengths[position], position) for position in positions])[:size])


def _promises(effects: PromptEffects, group: Units) -> Float[Tensor, "position unit"]:
    """Return the promise of each of a group's units. It is zero for one that can't matter."""
    predicted = effects.effects_of(group)
    bound = effects.bounds_of(group) if group.width > 1 else predicted.abs()
    return torch.maximum(predicted, -_HINDERING_WEIGHT * predicted) + _SHARE_OF_BOUND * bound


def _most_promising(pool: Sequence[tuple[float, int]]) -> list[int]:
    """Sort pairs of a promise and an id, and return the ids of those with any promise, best first."""
    return [unit_id for promise, unit_id in sorted(pool, reverse=True) if promise > 0]
