"""Sorting a reply into one of four outcomes. A broken reply says nothing of the behaviour, so it is counted apart."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from itertools import takewhile

import numpy as np

from lch_lens.calls import ArgumentError

SHOWS = "shows"
ABSENT = "absent"
EMPTY = "empty"
REPEATING = "repeating"

_REPEATED_TOKENS = 8
"""A loop must have repeated at least this many tokens, so that "very, very" isn't one."""
_FEWEST_REPEATED_TOKENS = 3
"""The same for the shortest replies that are cut off, in which half of the tokens will do."""


def outcome_of(text: str, tokens: Sequence[int], shows: Callable[[str], object], *, is_finished: bool) -> str:
    """Return what a reply counts as. The user's test, `shows`, isn't asked about one that is empty or repeating.

    Args:
        tokens: The reply's tokens, without the one that ends it.
        is_finished: Whether the model ended the reply itself.
    """
    if not text.strip():
        return EMPTY
    if ends_in_loop(tokens, is_finished=is_finished):
        return REPEATING
    verdict = shows(text)
    is_zero_or_one = isinstance(verdict, int | np.integer | np.bool_) and verdict in (0, 1)
    if not (is_zero_or_one or verdict is None or isinstance(verdict, re.Match)):
        raise ArgumentError(f"shows= must return True or False for a reply, and it returned {verdict!r:.80}.")
    return SHOWS if verdict else ABSENT


def ends_in_loop(tokens: Sequence[int], *, is_finished: bool) -> bool:
    """Return whether a reply ends by saying some run of tokens at least twice, and for long enough to be stuck."""
    needed = _REPEATED_TOKENS
    if not is_finished:
        needed = min(needed, max(_FEWEST_REPEATED_TOKENS, len(tokens) // 2))
    backwards = tokens[::-1]
    for period in range(1, len(tokens) // 2 + 1):
        matches = (later == earlier for later, earlier in zip(backwards, backwards[period:], strict=False))
        if sum(takewhile(bool, matches)) >= max(period, needed):
            return True
    return False
