"""Choosing a graph's groups, by merging units of like role.

A unit's role is a few traits, such as its kind and its position. Units with the same traits start as one group. Then
the two groups that lose least by it are merged, again and again. A merged group loses each trait that its parts don't
share, and the loss is the trait's worth times the weight of the units that had it. So strong groups keep a sharp
role, and weak ones end up together. Merging stops once the groups are few enough and any further loss is large.
"""

from __future__ import annotations

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from lch_lens.circuits.tracing.grouping.node_roles import NodeRoles

MOST_GROUPS = 12
_WORTH_OF_TRAITS = {
    "helps": 8,
    "pattern": 12,
    "position": 4,
    "kind": 1,
    "attended": 5,
    "is_early": 2,
    "is_direct": 1,
    "depth": 0.25,
}
_NEGLIGIBLE_LOSS = 0.03
"""A merge that loses less is made even if the groups are few enough. All units together weigh 1."""
_MIXED = -1
"""The code of a trait that a group has lost. `pd.factorize` gives it to a trait that is None, too."""


def merge_like_roles(roles: NodeRoles) -> list[list[int]]:
    """Return up to `MOST_GROUPS` groups of a graph's units, as lists of their rows."""
    rows = roles.graph._unit_nodes.index.tolist()
    table = pd.DataFrame([_traits(roles, row) for row in rows], columns=list(_WORTH_OF_TRAITS))
    codes = np.column_stack([pd.factorize(table[trait])[0] for trait in table])
    traits, group_of_unit = np.unique(codes, axis=0, return_inverse=True)
    groups = [np.compress(group_of_unit.ravel() == number, rows).tolist() for number in range(len(traits))]
    # A weak unit may still be a step of the mechanism, so half of the weight is shared out evenly.
    unit_weights = (roles.weights(rows) + 1 / len(rows)) / 2
    weights = np.bincount(group_of_unit.ravel(), weights=unit_weights)

    while len(groups) > 1:
        losses = _losses_of_merging(traits, weights)
        kept, merged = np.unravel_index(losses.argmin(), losses.shape)
        if len(groups) <= MOST_GROUPS and losses[kept, merged] > _NEGLIGIBLE_LOSS:
            break
        traits[kept, traits[kept] != traits[merged]] = _MIXED
        weights[kept] += weights[merged]
        groups[kept] = sorted(groups[kept] + groups[merged])
        traits = np.delete(traits, merged, axis=0)
        weights = np.delete(weights, merged)
        del groups[merged]
    return groups


def _traits(roles: NodeRoles, row: int) -> dict[str, object]:
    """Return one unit's role. A head that attends to some word is known by that, whatever its depth."""
    # Of two words that a head reads, the earlier is likelier to be what it is there to fetch.
    attended = min(roles.words_read([row]), key=roles.graph.tokens.index, default=None)
    depth = roles.depth([row]) if attended is None else None
    return {
        "helps": roles.helps[row],
        "pattern": roles.pattern([row]),
        "position": roles.position([row]),
        "kind": roles.graph.nodes["kind"][row],
        "attended": attended,
        "is_direct": roles.acts_directly([row]),
        "is_early": None if depth is None else depth == "early",
        "depth": depth,
    }


def _losses_of_merging(
    traits: Int[np.ndarray, "group trait"], weights: Float[np.ndarray, " group"]
) -> Float[np.ndarray, "group group"]:
    """Return what each two groups would lose by being merged. It is infinite for a group and itself."""
    is_lost = (traits[:, None] != traits[None]) & (traits[:, None] != _MIXED)
    loss_of_first = weights[:, None] * (is_lost @ np.array(list(_WORTH_OF_TRAITS.values())))
    losses = loss_of_first + loss_of_first.T
    np.fill_diagonal(losses, np.inf)
    return losses
