"""The page of one prompt's graph."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from lch_lens.calls import public
from lch_lens.circuits import Graph
from lch_lens.errors import CentroidError
from lch_lens.plots.explorer import Explorer, Headline, PageExample, write_explorer
from lch_lens.plots.page import as_markup, folded
from lch_lens.plots.panels import AttentionRow, EffectRow, Panel

_NOTE = (
    "The graph shows what this answer needs most, not all that adds to it. Over 100% means that removing the "
    "units made the answer likelier. A node has a ! where removing it missed its prediction by over a third."
)
_PROMPT_KEY = 0
"""The key of the page's only example."""
_ALL_HELPING_UNITS_ROW = 2
_RANDOM_UNITS_ROW = 3
"""The rows of `Graph.checks` in which every unit that helps, and as many random units, are removed."""


@public
def write_graph_page(path: str | os.PathLike[str], graph: Graph) -> None:
    """Write one self-contained page to explore a prompt's graph: its checks, its nodes, and what each of them means.

    Args:
        path: The file to write.
        graph: What `circuits.trace` returned.

    Example:
        >>> lch.plots.write_graph_page("graph.html", graph)
    """
    if not isinstance(graph, Graph):
        raise CentroidError("The page needs a path, and then what circuits.trace returned.")
    prompt = graph._example
    nodes = graph.nodes.assign(column=graph.nodes["position"], disagrees=graph.nodes.get("disagrees", False))
    nodes["unsure"] = nodes["effect"] * nodes.get("measured", 0) < 0  # Prediction and removal differ in sign.
    predictions = graph.predictions.itertuples(index=False)
    likeliest = ", ".join(f"{token!r} {probability:.1%}" for token, probability in predictions)
    has_counterfactual = prompt.counterfactual is not None
    baseline = "its value on the counterfactual" if has_counterfactual else f"its mean over {graph.reference}"
    tables = {"The checks": graph.checks, "Every node": graph.nodes}
    explorer = Explorer(
        title=f"Why {graph._provenance.model} says {prompt.toward}",
        prompt=prompt,
        prompt_key=_PROMPT_KEY,
        examples={_PROMPT_KEY: PageExample(prompt.tokens, graph._picture)},
        facts={"Likeliest": likeliest, "A removed unit": f"takes {baseline}"},
        headlines=_headlines(graph),
        note=_NOTE,
        nodes=nodes,
        edges=graph.edges,
        panels=[*_node_panels(graph), _logits_panel(graph, likeliest)],
        columns=prompt.tokens,
        sections=[("", folded(title, as_markup(table))) for title, table in tables.items() if table is not None],
    )
    write_explorer(path, explorer)


def _headlines(graph: Graph) -> list[Headline]:
    """Return the page's main numbers: the answer's probability and, if checked, what really removing units showed."""
    probability = Headline("Probability", f"{graph.probability:.1%}", "of this answer")
    if graph.checks is None:
        return [probability]
    helping = graph.checks.iloc[_ALL_HELPING_UNITS_ROW]
    random = graph.checks.iloc[_RANDOM_UNITS_ROW]
    units = graph.nodes[graph.nodes["kind"] != "tokens"]
    n_agreeing = (~units["disagrees"]).sum()
    return [
        probability,
        Headline("Left of that", f"{helping['left']:.1%}", f"with the {helping['size']} units that help removed"),
        Headline("Left of that", f"{random['left']:.1%}", "with as many random units removed"),
        Headline("Predicted well", f"{n_agreeing} of {len(units)}", "units, each really removed alone"),
    ]


def _node_panels(graph: Graph) -> list[Panel]:
    """Return each node's panel: its effects, a neuron's examples and promoted tokens, and a head's attention."""
    panels = [Panel(_node_facts(node)) for node in graph.nodes.to_dict("records")]
    for meaning in graph._neurons.itertuples():
        panels[meaning.unit].add_meaning(meaning, graph.reference)
    for unit, tokens in graph.promoted.groupby("unit"):
        panels[unit].add_promoted(tokens)
    for unit, weights in graph._attention.itertuples(index=False):
        query = int(graph.nodes["position"][unit])
        panels[unit].add_attention([AttentionRow(_PROMPT_KEY, query, weights)])
    return panels


def _node_facts(node: Mapping[str, Any]) -> list[str]:
    """Return sentences on a node's predicted and measured effects, and on a neuron's or a latent's activation."""
    effect = (
        f"Its predicted effect is {node['effect']:+.3g}, of which {node['rest']:+.3g} goes to units outside the graph."
    )
    if "measured" in node:
        verdict = ", which disagrees" if node["disagrees"] else ""
        effect += f" Really removing it gave {node['measured']:+.3g}{verdict}."
    if node["kind"] not in ("neurons", "latents"):
        return [effect]
    activation = f"On {node['token']!r} it is {node['activation']:.3g}, against a baseline of {node['baseline']:.3g}."
    return [effect, activation]


def _logits_panel(graph: Graph, likeliest: str) -> Panel:
    """Return the panel that the page opens with. For an image, it also maps the graph's effects over the patches."""
    panel = Panel([f"The metric is {graph.metric:.3g}. The likeliest answers are {likeliest}."])
    if graph._example.grid:
        positions = range(len(graph._example.tokens))
        effects = graph.nodes.groupby("position")["effect"].sum().reindex(positions, fill_value=0)
        panel.add_effects("The graph's effects, by patch", [EffectRow(_PROMPT_KEY, effects)])
    return panel
