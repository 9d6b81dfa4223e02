"""Naming and labelling a graph's groups. Every phrase rests on evidence in the graph's tables, and on nothing else."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import pandas as pd

from lch_lens.circuits.tracing.grouping.node_roles import DUPLICATE_TOKEN, INDUCTION, PREVIOUS_TOKEN, NodeRoles
from lch_lens.patching.kinds import KINDS

if TYPE_CHECKING:
    from lch_lens.circuits.tracing.graph import Graph

_MAJORITY = 0.5
_LEAST_STEERING_SHARE = 0.15
_LEAST_STEERING_EFFECT = 1 / 3
"""An edge into queries or keys is in a label if it has that share, and this much of its group's largest effect."""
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


def name_groups(roles: NodeRoles, groups: Sequence[list[int]], effects: Iterable[float]) -> list[str]:
    """Return a short name for each of some groups of units, given their effects. Like names get their layers."""
    plain_names = [_name(roles, rows, effect) for rows, effect in zip(groups, effects, strict=True)]
    names: list[str] = []
    for plain_name, rows in zip(plain_names, groups, strict=True):
        name = plain_name if plain_names.count(plain_name) == 1 else f"{plain_name} ({_layers(roles, rows)})"
        names.append(f"{name} #{len(names) + 1}" if name in names else name)
    return names


def _layers(roles: NodeRoles, rows: list[int]) -> str:
    """Return the layers of some units, such as "layer 4" or "layers 7-9"."""
    layers = roles.graph.nodes["layer"][rows]
    return f"layer {layers.min()}" if layers.nunique() == 1 else f"layers {layers.min()}-{layers.max()}"


def _name(roles: NodeRoles, rows: list[int], effect: float) -> str:
    """Return a short name for some units, such as "previous-token heads at ' owl'" or "heads copying ' Mary'"."""
    pattern = roles.pattern(rows)
    words = [repr(word) for word in roles.words_read(rows)]
    place = _place(roles, rows)
    if pattern is not None:
        parts = [pattern, _noun(roles, rows), place]
    elif words:
        is_last = roles.position(rows) == len(roles.graph.tokens) - 1
        copies = words == [roles.graph._example.toward] and roles.acts_directly(rows) and roles.direct[rows].sum() > 0
        parts = [_noun(roles, rows), None if is_last else place, "copying" if copies else "reading", listed(words)]
    else:
        parts = [roles.depth(rows), _noun(roles, rows), place]
    opposes = effect < 0 and not roles.helps[rows].any()
    return " ".join(part for part in ["opposing" if opposes else None, *parts] if part)


def label_group(roles: NodeRoles, rows: list[int], links: pd.DataFrame) -> str:
    """Return a phrase on what a group's nodes are and what they do. `links` are its edges onward."""
    kinds = roles.graph.nodes["kind"]
    units = [row for row in rows if kinds[row] != "tokens"]
    words = [word_of(roles.graph, row) for row in rows if row not in units]
    if not units:
        return listed(words)
    attends = _attends(roles, units)
    subject = [_noun(roles, units)] if attends else [roles.depth(units), _noun(roles, units), _place(roles, units)]
    label = " ".join(part for part in subject if part)
    # Each of these begins with a verb in the plural.
    deeds = [attends, _fires_on(roles, units), _moves_output(roles, units, links), _steers(links)]
    clauses = [deed if len(units) > 1 else _in_singular(deed) for deed in deeds if deed]
    if clauses:
        label += f" that {listed(clauses)}"
    return f"{listed(words)}, with {label}" if words else label


def _in_singular(deed: str) -> str:
    """Return a phrase that begins with a regular verb, with that verb in the third person singular."""
    verb, rest = deed.split(" ", 1)
    return f"{verb}es {rest}" if verb.endswith("s") else f"{verb}s {rest}"


def _noun(roles: NodeRoles, rows: list[int]) -> str:
    """Return what some units are, such as "head 8.11", "neurons" or "heads and neurons"."""
    units = roles.graph.nodes.loc[rows]
    kinds = [KINDS[kind] for kind in sorted(set(units["kind"]))]
    if len(rows) == 1:
        return kinds[0].label.format(noun=kinds[0].noun, layer=units["layer"].item(), index=units["index"].item())
    return listed([f"{kind.noun}s" for kind in kinds])


def _place(roles: NodeRoles, rows: list[int]) -> str | None:
    """Return where some units are, such as "at ' Jordan'". None if they are pooled over an image.

    Of many tokens, only those with the most important units are named.
    """
    by_importance = sorted(rows, key=lambda row: -roles.importance[row])
    positions = list(dict.fromkeys(at for row in by_importance if (at := roles.position([row])) is not None))
    if not positions:
        return None
    named = positions if len(positions) <= _LISTED_WORDS else positions[: _LISTED_WORDS - 1]
    words = [_own_word(roles.graph.tokens, position) for position in sorted(named)]
    if len(named) < len(positions):
        words.append(f"{len(positions) - len(named)} more tokens")
    return f"at {listed(words)}"


def _own_word(tokens: Sequence[str], position: int) -> str:
    """Return what a label calls the token that a unit is at."""
    return "the last token" if position == len(tokens) - 1 else word_at(tokens, position)


def _attends(roles: NodeRoles, rows: list[int]) -> str | None:
    """Return where some heads attend, if that is to one word or two."""
    position = roles.position(rows)
    if position is None or not roles.words_read(rows):
        return None
    tokens = roles.graph.tokens
    words = listed([repr(word) for word in roles.words_read(rows)])
    pattern = roles.pattern(rows)
    if pattern == PREVIOUS_TOKEN:
        return f"attend from {word_at(tokens, position)} to the token before it ({words})"
    if pattern == DUPLICATE_TOKEN:
        return f"attend from {word_at(tokens, position)} to its earlier copy"
    if pattern == INDUCTION:
        return f"attend to the token after an earlier {tokens[position]!r} ({words})"
    return f"attend from {_own_word(tokens, position)} to {words}"


def _fires_on(roles: NodeRoles, rows: list[int]) -> str | None:
    """Return the word that most of some neurons' top examples in the reference are at, if there is one."""
    votes: defaultdict[str, float] = defaultdict(float)
    neurons = roles.graph._neurons
    for neuron in neurons[neurons["unit"].isin(rows)].itertuples():
        shows_this_side = neuron.lowest == _is_below_baseline(roles, neuron.unit)
        if shows_this_side and len(neuron.examples) > 1:
            for example in neuron.examples:
                votes[example["token"]] += 1 / len(neuron.examples) / len(rows)
    word = _most_voted(votes)
    if not word:
        return None
    is_small = (roles.graph._reference_tokens or 0) < _LARGE_REFERENCE
    return f"fire on {word!r} (in a small reference)" if is_small else f"fire on {word!r}"


def _is_below_baseline(roles: NodeRoles, row: int) -> bool:
    """Return whether a neuron's or a latent's activation on this prompt is below its baseline."""
    return bool(roles.graph.nodes["activation"][row] < roles.graph.nodes["baseline"][row])


def _steers(links: pd.DataFrame) -> str | None:
    """Return that a group steers attention, if it helps the answer by a clear edge into queries or keys."""
    vias = links["via"][
        (links["share"] >= _LEAST_STEERING_SHARE)
        & (links["measured"] >= _LEAST_STEERING_EFFECT * links["measured"].abs().max())
    ]
    return "steer later heads' attention" if vias.isin(["query", "key"]).any() else None


def _moves_output(roles: NodeRoles, rows: list[int], links: pd.DataFrame) -> str | None:
    """Return what some units do to the answer or the target by the direct path, if that path matters."""
    measured = links["measured"][links["target"].isna()].dropna()
    direct = measured.iloc[0] if len(measured) else roles.direct[rows].sum()
    if not roles.acts_directly(rows, direct):
        return None
    example = roles.graph._example
    if example.target is not None:
        return f"{'raise' if direct > 0 else 'lower'} {example.target} directly"
    if example.versus is not None:
        ahead, behind = (example.toward, example.versus) if direct > 0 else (example.versus, example.toward)
        return f"favour {ahead} over {behind}"
    attended = [repr(word) for word in roles.words_read(rows)]
    answer = "it" if attended == [example.toward] else example.toward
    if direct < 0:
        return f"suppress {answer}"
    favourite = _promoted_instead(roles, rows)
    # A head's first token is often noise, unless it copies what it attends to.
    if favourite is None or (attended and attended != [favourite]):
        return f"promote {answer}"
    return f"promote {'it' if attended else favourite} more than {example.toward}"


def _promoted_instead(roles: NodeRoles, rows: list[int]) -> str | None:
    """Return the token, in quotes, that most of some units promote first, without the answer among their next few."""
    promoted = roles.graph.promoted
    votes: defaultdict[str, float] = defaultdict(float)
    for row, tokens in promoted[promoted["unit"].isin(rows)].groupby("unit")["token"]:
        quoted = [repr(token) for token in tokens]
        if roles.graph.nodes["kind"][row] == "neurons" and _is_below_baseline(roles, row):
            quoted.reverse()  # A neuron's tokens are those of its firing.
        raised = quoted[: len(quoted) // 2]
        if raised and not any(token in str(roles.graph._example.toward) for token in raised):
            votes[raised[0]] += 1 / len(rows)
    return _most_voted(votes)


def _most_voted(votes: Mapping[str, float]) -> str | None:
    """Return the word with more than half of all votes, which are shares of 1, if any has."""
    return next((word for word, share in votes.items() if share > _MAJORITY), None)
