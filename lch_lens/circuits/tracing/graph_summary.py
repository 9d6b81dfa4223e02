"""What a graph found, in words: its one-sentence finding, its summary, and phrases that the command and page share."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lch_lens.circuits.tracing.graph import Graph

_HELPING_UNITS_ROW = 2
"""The row of `checks` that removes the units that help. The row after it is their random control."""
_SMALLEST_PLAIN_SHARE = 0.001
_SMALLEST_SHOWN_SHARE = 1e-6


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
    """Return `Graph.finding`."""
    return f"{graph._provenance.model} gives {graph._example.toward} a probability of {percent(graph.probability)}."


def graph_summary(graph: Graph) -> str:
    """Return `Graph.summary`."""
    example = graph._example
    n_units = len(graph._unit_nodes)
    subject = f"The graph sets it against {example.versus}. It" if example.versus else "The graph"
    noun = "units" if n_units > 1 else "unit"
    baseline = "its counterfactual value" if graph._has_counterfactual else f"its mean over {graph.reference}"
    text = f"{graph_finding(graph)} {subject} has {n_units} {noun}, and a removed unit takes {baseline}."
    if graph.checks is None:
        return text
    helping = graph.checks.iloc[_HELPING_UNITS_ROW]
    control = graph.checks.iloc[_HELPING_UNITS_ROW + 1]
    return (
        f"{text} Without the {helping['size']} that help, {percent(helping['left'])} of that probability is left; "
        f"without as many random units, {percent(control['left'])}."
    )
