"""The page of one prompt's graph."""

from __future__ import annotations

import os

from lch_lens.calls import public
from lch_lens.circuits import Graph
from lch_lens.errors import CentroidError
from lch_lens.plots.explorer import Panel, example_of, rounded, write_explorer
from lch_lens.plots.page import as_markup, folded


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
    seen, nodes = graph._shown, graph.nodes
    nodes = nodes.assign(column=nodes["position"], disagrees=nodes.get("disagrees", False))
    nodes["unsure"] = nodes["effect"] * nodes.get("measured", 0) < 0
    panels = [Panel(_facts(own)) for own in nodes.to_dict("records")]
    for neuron in graph._neurons.itertuples():
        panels[neuron.unit].add_meaning(neuron, graph.reference)
    for unit, tokens in graph.promoted.groupby("unit"):
        panels[unit].add_promoted(tokens)
    for unit, weights in graph._attention.itertuples(index=False):
        row = {
            "example": 0,
            "values": [round(w, 3) for w in weights],
            "marked": int(nodes["position"][unit]),
            "caption": "",
        }
        panels[unit].add("Where it attends, from the marked token", rows=[row], attention=True)
    likely = ", ".join(f"{token!r} {chance:.1%}" for token, chance in graph.predictions.itertuples(index=False))
    logits = Panel([f"The metric is {graph.metric:.3g}. The likeliest answers are {likely}."])
    if seen.grid:
        effects = nodes.groupby("position")["effect"].sum().reindex(range(len(seen.tokens)), fill_value=0)
        logits.add("The graph's effects, by patch", rows=[{"example": 0, "values": rounded(effects), "caption": ""}])

    units, figures = nodes[nodes["kind"] != "tokens"], [("Probability", f"{graph.probability:.1%}", "of this answer")]
    if (checks := graph.checks) is not None:
        meanings = (f"with the {checks['size'][2]} units that help removed", "with as many random units removed")
        figures += [
            ("Left of that", f"{checks['left'][row]:.1%}", text) for row, text in zip((2, 3), meanings, strict=True)
        ]
        figures += [
            ("Predicted well", f"{(~units['disagrees']).sum()} of {len(units)}", "units, each really removed alone")
        ]
    baseline = f"its mean over {graph.reference}" if seen.counterfactual is None else "its value on the counterfactual"
    tables = {"The checks": checks, "Every node": graph.nodes}
    write_explorer(
        path,
        f"Why {graph._known.model} says {seen.toward}",
        seen,
        facts={"Likeliest": likely, "A removed unit": f"takes {baseline}"},
        figures=figures,
        note="The graph shows what this answer needs most, not all that adds to it. Over 100% means that removing the "
        "units made the answer likelier. A node has a ! where removing it missed its prediction by over a third.",
        nodes=nodes,
        edges=graph.edges,
        panels=[*panels, logits],
        columns=seen.tokens,
        examples={0: example_of(seen.tokens, graph._picture)},
        shown=0,
        more={},
        sections=[("", folded(name, as_markup(table))) for name, table in tables.items() if table is not None],
    )


def _facts(node: dict) -> list[str]:
    facts = [
        f"Its predicted effect is {node['effect']:+.3g}, of which {node['rest']:+.3g} goes to units outside the graph."
    ]
    if "measured" in node:
        facts[0] += f" Really removing it gave {node['measured']:+.3g}{', which disagrees' * node['disagrees']}."
    if node["kind"] in ("neurons", "latents"):
        facts.append(
            f"On {node['token']!r} it is {node['activation']:.3g}, against a baseline of {node['baseline']:.3g}."
        )
    return facts
