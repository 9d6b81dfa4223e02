"""What a graph found, in words: its one-sentence finding, its summary, and phrases that the command and page share."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pandas as pd

from lch_lens.circuits.tracing.grouping.graph_route import are_plain_readings, main_routes
from lch_lens.circuits.tracing.grouping.group_labels import listed, word_at, word_of
from lch_lens.circuits.tracing.grouping.group_links import last_token, main_words, words_that_matter

if TYPE_CHECKING:
    from lch_lens.circuits.tracing.graph import Graph

_HELPING_UNITS_ROW = 2
"""The row of `checks` that removes the units that help. The row after it is their random control."""
_SMALLEST_PLAIN_SHARE = 0.001
_SMALLEST_SHOWN_SHARE = 1e-6
_MOST_NAMED_ROUTES = 2
"""`main_routes` may give more that are all alike, and one phrase then describes them."""
_PLURALS = {"query": "queries", "key": "keys", "value": "values"}


def percent(share: float) -> str:
    """Return a probability, or a share of one, as a percentage that is never rounded to 0% or to 100%."""
    if share < _SMALLEST_SHOWN_SHARE:
        return "under 0.0001%"
    if share < _SMALLEST_PLAIN_SHARE:
        return f"{100 * share:.1g}%"
    if 1 - _SMALLEST_PLAIN_SHARE < share < 1:
        return "over 99.9%"
    return f"{share:.1%}"


def likeliest_answers(graph: Graph) -> str:
    """Return the model's likeliest tokens or classes with their probabilities, as in "' a' 41.0%, ' the' 9.5%"."""
    return ", ".join(f"{token!r} {percent(chance)}" for token, chance in graph.predictions.itertuples(index=False))


def says_answer(graph: Graph) -> bool:
    """Return whether the answer that the graph explains is the model's likeliest one."""
    return not graph.predictions.empty and graph._example.toward == repr(graph.predictions["token"].iloc[0])


def graph_finding(graph: Graph) -> str:
    """Return `Graph.finding`: what is explained, the words that it rests on most, and the main route."""
    subject = _subject(graph)
    if graph.groups["measured"].isna().all():
        helping = graph.groups.index[graph.groups["effect"] > 0]
        guess = f"may rest most on the {helping[0]}" if len(helping) else "may rest on none of these units"
        return f"A guess from one gradient, with no group removed: {subject} {guess}."
    routes = _routes(graph)
    if graph.swaps.empty:
        return f"For {subject.removesuffix(',')}, {routes}."
    words = [word_of(graph, row) for row in main_words(graph).index]
    last = last_token(graph)
    if last is not None and words_that_matter(graph).get(last, 0) > 0:
        last_word = f"the last token ({graph.tokens[-1]!r})"
        if words:
            return f"Besides {last_word}, {subject} rests most on {listed(words)}; {routes}."
        words = [last_word]
    rests = f"rests most on {listed(words)}" if words else "rests clearly on no one part of the input"
    return f"{subject[0].upper()}{subject[1:]} {rests}; {routes}."


def _subject(graph: Graph) -> str:
    """Return what the graph explains, as a sentence's subject. It is called the answer only if the model gives it."""
    example = graph._example
    if example.target is not None:
        place = (
            ""
            if example.target_position is None or example.grid
            else f" at {word_at(example.tokens, example.target_position)}"
        )
        return f"the value of {example.target}{place}"
    if example.versus is not None:
        return f"the margin of {example.toward} over {example.versus}"
    if says_answer(graph):
        return f"the answer {example.toward}"
    if "' or " in str(example.toward):  # A set of tokens, which may hold the likeliest.
        return f"the support for {example.toward}"
    return f"the support for {example.toward}, which isn't the model's first choice,"


def _routes(graph: Graph) -> str:
    """Return a clause on the main routes through the groups, or on the strongest group if no route was measured."""
    routes = main_routes(graph)
    if not routes:
        return f"the group that matters most is the {graph.groups.index[0]}"
    if len(routes) > _MOST_NAMED_ROUTES and are_plain_readings(graph, routes):
        words = [word_of(graph, steps["token"].iloc[0]) for steps in routes]
        clause = f"main routes run from {listed(words)}, each through heads that read it, straight to {_end(graph)}"
    else:
        phrases = [_route(graph, steps, routes[:number]) for number, steps in enumerate(routes)]
        clause = f"a main route runs {', and another '.join(phrases)}"
    strongest = graph.groups["measured"].idxmax()
    if graph.groups["measured"][strongest] > 0 and strongest not in _groups_on(routes):
        return f"{clause}; the group that helps most is the {strongest}"
    return clause


def _groups_on(routes: list[pd.DataFrame]) -> list[str]:
    """Return the names of the groups that some routes pass, in order."""
    ends = [name for steps in routes for name in steps[["source", "target"]].to_numpy().ravel()]
    return list(dict.fromkeys(name for name in ends if pd.notna(name)))


def _end(graph: Graph) -> str:
    """Return what a route ends at."""
    return "the output" if graph._example.target is None else "that value"


def _route(graph: Graph, steps: pd.DataFrame, earlier: list[pd.DataFrame]) -> str:
    """Return a phrase for one route, given its rows of `group_edges` and those of the routes named before it."""
    start = ""
    if pd.notna(steps["token"].iloc[0]):
        start = f"from {word_of(graph, steps['token'].iloc[0])} "
        if len(steps) == 1 and steps["target"].iloc[0] in _groups_on(earlier):
            return f"{start}joins it at the {steps['target'].iloc[0]}"
    vias = steps.dropna(subset="target").set_index("target")["via"]
    stops = []
    for name in _groups_on([steps]):
        via = vias.get(name)
        stops.append(f"the {_PLURALS[via]} of the {name}" if via in ("query", "key") else f"the {name}")
    end = ""
    if pd.isna(steps["target"].iloc[-1]):
        end = f", to {_end(graph)}" if len(stops) > 1 else f" to {_end(graph)}"
    return f"{start}through {', then '.join(stops)}{end}"


def graph_summary(graph: Graph) -> str:
    """Return `Graph.summary`: the finding, what was done, and the main figures."""
    example = graph._example
    model = graph._provenance.model
    n_units = len(graph._unit_nodes)
    subject = f"The graph sets it against {example.versus}. It" if example.versus else "The graph"
    baseline = "its counterfactual value" if graph._has_counterfactual else f"its mean over {graph.reference}"
    sentences = [
        graph.finding,
        f"The model is {model}."
        if example.target
        else f"{model} gives {example.toward} a probability of {percent(graph.probability)}.",
        f"{subject} has {_counted(n_units, 'unit')}, in {_counted(len(graph.groups), 'group')}. A removed unit "
        f"takes {baseline}.",
        _largest_effects(graph),
        _checks(graph),
    ]
    return " ".join(sentence for sentence in sentences if sentence)


def _checks(graph: Graph) -> str:
    """Return a sentence on what removing all the helping units does beside random ones, or that nothing was checked."""
    if graph.checks is None:
        return "Its nodes are chosen by the gradient's guesses, which check=True replaces by measurements."
    helping = graph.checks.iloc[_HELPING_UNITS_ROW]
    control = graph.checks.iloc[_HELPING_UNITS_ROW + 1]
    if graph._example.target is None:
        left = f"{percent(helping['left'])} of the probability is left"
        left_by_control = percent(control["left"])
    else:
        left = f"the value is {graph.metric - helping['measured']:.3g}"
        left_by_control = f"{graph.metric - control['measured']:.3g}"
    return f"Without the {helping['size']} that help, {left}; without as many random units, {left_by_control}."


def _largest_effects(graph: Graph) -> str:
    """Return a sentence on the token and the group with the largest measured effects, or "" if there are none."""
    clauses = []
    for row, fall in words_that_matter(graph).head(1).items():
        stderr = graph.nodes["stderr"][row]
        error = f" ± {stderr:.2g}" if stderr > 0 else ""
        clauses.append(f"swapping {word_of(graph, row)} {_moves_it(fall)}{error}")
    for name, fall in graph.groups["measured"].dropna().head(1).items():
        clauses.append(f'removing the group "{name}" {_moves_it(fall)}')
    return f"The metric is {graph.metric:.3g}: {', and '.join(clauses)}." if clauses else ""


def _moves_it(fall: float) -> str:
    """Return what a measured effect says, such as "lowers it by 4.6"."""
    return f"{'lowers' if fall >= 0 else 'raises'} it by {abs(fall):.3g}"


def _counted(count: int, noun: str) -> str:
    """Return a number with its noun, such as "1 unit" or "30 units"."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
