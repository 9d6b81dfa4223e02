"""Holding out some of a task's pairs, so that no held-out prompt is seen during the fit.

Two pairs are linked if they have the same prompt, or if one's counterfactual is the other's prompt. Linked pairs form a
group, and each group goes to one side of the split as a whole.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from lch_lens.tasks.pairs import Pair


class PairSplit(NamedTuple):
    """A task's pairs in two parts that have no prompt in common."""

    used: list[Pair]
    """The pairs that may have a part in choosing the circuit. There is always at least one."""
    held_out: list[Pair]
    """The other pairs. It is empty if none were asked for, or if all pairs are linked."""


def split_pairs(pairs: Sequence[Pair], share: float, random: np.random.Generator) -> PairSplit:
    """Hold out about a `share` of the pairs at random. Pairs that share a prompt stay on one side, so none leaks."""
    groups = _linked_groups(pairs)
    n_wanted = max(1, round(share * len(pairs))) if share else 0
    held_out_groups = _draw_groups(groups, n_wanted, random)
    split = PairSplit(used=[], held_out=[])
    for pair, group in zip(pairs, groups, strict=True):
        side = split.held_out if group in held_out_groups else split.used
        side.append(pair)
    return split


def _linked_groups(pairs: Sequence[Pair]) -> Int[np.ndarray, " pair"]:
    """Return a group number for each pair, so that a held-out split can keep together pairs that share a prompt."""
    _, input_numbers = np.unique([pair.keys for pair in pairs], return_inverse=True)
    input_numbers = input_numbers.reshape(len(pairs), -1)
    prompts = input_numbers[:, 0]
    counterfactuals = input_numbers[:, -1]  # Without counterfactuals, these are the prompts again.
    # A counterfactual links pairs only if it is some pair's prompt. Otherwise one that all pairs share would link all.
    linked_prompts = np.where(np.isin(counterfactuals, prompts), counterfactuals, prompts)
    n_inputs = input_numbers.max() + 1
    links = coo_array((np.ones(len(pairs)), (prompts, linked_prompts)), shape=(n_inputs, n_inputs))
    _, group_of_input = connected_components(links, directed=False)
    return group_of_input[prompts]


def _draw_groups(groups: Int[np.ndarray, " pair"], n_wanted: int, random: np.random.Generator) -> set[int]:
    """Draw groups of pairs to hold out, with at most `n_wanted` pairs in all, leaving at least one group to fit on.

    If pairs are wanted and every group has too many, the smallest group is taken.
    """
    numbers, sizes = np.unique(groups, return_counts=True)
    drawn: set[int] = set()
    room = n_wanted
    for index in random.permutation(len(numbers)):
        leaves_a_group = len(drawn) + 1 < len(numbers)
        if sizes[index] <= room and leaves_a_group:
            drawn.add(numbers[index])
            room -= sizes[index]
    if n_wanted and not drawn and len(numbers) > 1:
        return {numbers[sizes.argmin()]}
    return drawn
