"""Naming and labelling a graph's groups. Every phrase rests on evidence in the graph's tables, and on nothing else."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import pandas as pd

from lch_lens.circuits.tracing.grouping.node_roles import DUPLICATE_TOKEN, INDUCTION, PREVIOUS_TOKEN, NodeRoles
from lch_lens.patching.kinds import KINDS

if TYPE_CHECKING:
    from lch_lens.circuits.tracing.graph import Graph

_LEAST_ATTENTION_OF_TWO = 0.1
_MAJORITY = 0.5
_LISTED_WORDS = 3
_LARGE_REFERENCE = 50_000
"""The top examples among fewer tokens than this say little of what a neuron fires on."""


def word_at(tokens: Sequence[str], position: int) -> str:
    """Return a token in quotes, and if it is repeated, which copy it is, as in "the 2nd ' John'"."""
    token = tokens[position]
    if tokens.count(token) == 1:
        return repr(token)
    number = tokens[: position + 1].count(token)
    suffix = "th" if 10 <= number % 100 < 20 else {1: "st", 2: "nd", 3: "rd"}.get(number % 10, "th")
    return f"the {number}{suffix} {token!r}"


def word_of(graph: Graph, row: int) -> str:
    """Return what a sentence calls a token's node: its word, or its region of an image."""
    position = graph.nodes["position"][row]
    return f"the {graph.nodes['token'][row]}" if pd.isna(position) else word_at(graph.tokens, position)


def listed(phrases: Sequence[str]) -> str:
    """Return some phrases as "a, b and c"."""
    return phrases[0] if len(phrases) == 1 else f"{', '.join(phrases[:-1])} and {phrases[-1]}"


def name_groups(roles: NodeRoles, groups: Iterable[list[int]]) -> dict[str, list[int]]:
    """Return groups of units under short names that differ. Of two with one role, the stronger has the plainer."""
    named: dict[str, list[int]] = {}
    for rows in sorted(groups, key=lambda rows: -roles.importance[rows].sum()):
        plain_name = _name(roles, rows)
        name = plain_name if plain_name not in named else f"other {plain_name}"
        named[name if name not in named else f"{plain_name} ({len(named) + 1})"] = rows
    return named


def _name(roles: NodeRoles, rows: list[int]) -> str:
    """Return a short name for some units, such as "previous-token heads at ' owl'" or "late neurons at ' of'"."""
    focus = roles.focus(rows)
    pattern = roles.pattern(rows)
    position = roles.position(rows)
    tokens = roles.graph.tokens
    if pattern is not None:
        words = [pattern, _noun(roles, rows), _place(roles, rows)]
    elif focus is not None:
        place = None if position == len(tokens) - 1 else _place(roles, rows)
        words = [_noun(roles, rows), place, f"reading {tokens[focus.position]!r}"]
    else:
        words = [roles.depth(rows), _noun(roles, rows), _place(roles, rows)]
    hinders = not any(map(roles.helps, rows))
    return " ".join(word for word in ["opposing" if hinders else None, *words] if word)


def label_group(roles: NodeRoles, rows: list[int], via: str | None) -> str:
    """Return a phrase on what a group's nodes are, and on what the evidence shows that they do.

    `via` is the input of later heads through which the group was measured to move them most, if it moves any much.
    """
    units = [row for row in rows if row in roles.graph._unit_nodes.index]
    words = [word_of(roles.graph, row) for row in rows if row not in units]
    if not units:
        return listed(words)
    # Each of these begins with a verb in the plural.
    deeds = [_attends(roles, units), _fires_on(roles, units), _acts(roles, units, via)]
    subject = [_noun(roles, units)] if deeds[0] else [roles.depth(units), _noun(roles, units), _place(roles, units)]
    label = " ".join(word for word in subject if word)
    clauses = [deed if len(units) > 1 else _in_singular(deed) for deed in deeds if deed]
    if clauses:
        label += f" that {listed(clauses)}"
    return f"{listed(words)}, with {label}" if words else label


def _in_singular(deed: str) -> str:
    """Return a phrase that begins with a regular verb, with that verb in the third person singular."""
    verb, rest = deed.split(" ", 1)
    return f"{verb}es {rest}" if verb.endswith("s") else f"{verb}s {rest}"


def _noun(roles: NodeRoles, rows: list[int]) -> str:
    """Return what some units are, such as "head", "neurons" or "heads and neurons"."""
    nouns = [KINDS[kind].noun for kind in sorted(set(roles.graph.nodes["kind"][rows]))]
    return nouns[0] if len(rows) == 1 else listed([f"{noun}s" for noun in nouns])


def _place(roles: NodeRoles, rows: list[int]) -> str | None:
    """Return where some units are, such as "at ' Jordan'". None if they are pooled over an image."""
    positions = sorted(set(roles.graph.nodes["position"][rows].dropna()))
    if not positions:
        return None
    if len(positions) >= _LISTED_WORDS:
        return f"at {len(positions)} tokens"
    return f"at {listed([_own_word(roles.graph.tokens, position) for position in positions])}"


def _own_word(tokens: Sequence[str], position: int) -> str:
    """Return what a label calls the token that a unit is at."""
    return "the last token" if position == len(tokens) - 1 else word_at(tokens, position)


def _attends(roles: NodeRoles, rows: list[int]) -> str | None:
    """Return where some heads attend, if that is to one word or two."""
    position = roles.position(rows)
    if position is None:
        return None
    tokens = roles.graph.tokens
    focus = roles.focus(rows)
    if focus is None:
        words = roles.attended_words(rows).head(2)
        if len(words) < 2 or words.min() < _LEAST_ATTENTION_OF_TWO:
            return None
        return f"attend from {_own_word(tokens, position)} to {listed([repr(word) for word in words.index])}"
    pattern = roles.pattern(rows)
    word = repr(tokens[focus.position])
    if pattern == PREVIOUS_TOKEN:
        return f"attend from {word_at(tokens, position)} to the token before it ({word})"
    if pattern == DUPLICATE_TOKEN:
        return f"attend from {word_at(tokens, position)} to its earlier copy"
    if pattern == INDUCTION:
        return f"attend to the token after an earlier {tokens[position]!r} ({word})"
    return f"attend from {_own_word(tokens, position)} to {word}"


def _fires_on(roles: NodeRoles, rows: list[int]) -> str | None:
    """Return the word that most of some neurons' top examples in the reference are at, if there is one."""
    nodes = roles.graph.nodes
    weights = roles.weights(rows)
    votes: Counter[str] = Counter()
    for neuron in roles.graph._neurons.itertuples():
        if neuron.unit not in rows:
            continue
        is_below_baseline = nodes["activation"][neuron.unit] < nodes["baseline"][neuron.unit]
        if neuron.lowest == is_below_baseline and len(neuron.examples) > 1:  # Else they don't show what it does here.
            for example in neuron.examples:
                votes[example["token"]] += weights[neuron.unit] / len(neuron.examples)
    word = _most_voted(votes)
    if not word:
        return None
    is_small = (roles.graph._reference_tokens or 0) < _LARGE_REFERENCE
    return f"fire on {word!r} (in a small reference)" if is_small else f"fire on {word!r}"


def _acts(roles: NodeRoles, rows: list[int], via: str | None) -> str | None:
    """Return what some units do to the answer by the direct path if that matters, or else to later heads' attention."""
    if not roles.acts_directly(rows):
        return "steer later heads' attention" if via in ("query", "key") else None
    example = roles.graph._example
    raises = roles.direct[rows].sum() > 0
    if roles.graph.predictions.empty:  # The graph is of a unit inside the model, and not of an answer.
        return f"{'raise' if raises else 'lower'} {example.toward} directly"
    if example.versus is not None:
        ahead, behind = (example.toward, example.versus) if raises else (example.versus, example.toward)
        return f"favour {ahead} over {behind}"
    focus = roles.focus(rows)
    attended = None if focus is None else repr(roles.graph.tokens[focus.position])
    answer = "it" if attended == example.toward else example.toward
    if not raises:
        return f"suppress {answer}"
    favourite = _most_promoted(roles, rows)
    if favourite is None or repr(favourite) == example.toward:
        return f"promote {answer}"
    return f"promote {'it' if repr(favourite) == attended else repr(favourite)} more than {example.toward}"


def _most_promoted(roles: NodeRoles, rows: list[int]) -> str | None:
    """Return the token that is the first choice of most of some units' direct paths, as they are on this prompt."""
    nodes = roles.graph.nodes
    weights = roles.weights(rows)
    promoted: pd.DataFrame = roles.graph.promoted
    votes: Counter[str] = Counter()
    for row, tokens in promoted[promoted["unit"].isin(rows)].groupby("unit")["token"]:
        # A neuron's tokens are those of its firing, so one below its baseline promotes the last of them.
        is_reversed = nodes["kind"][row] == "neurons" and nodes["activation"][row] < nodes["baseline"][row]
        votes[tokens.iloc[-1 if is_reversed else 0]] += weights[row]
    return _most_voted(votes)


def _most_voted(votes: Counter[str]) -> str | None:
    """Return the word with more than half of all votes, which are shares of 1, if any has."""
    return next((word for word, share in votes.most_common(1) if share > _MAJORITY), None)
