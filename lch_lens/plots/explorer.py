"""The explorer: the page that circuits of units, circuits of edges and one prompt's graphs share.

Python writes the heading as HTML, and the nodes, edges and panels as JSON. In the browser, `assets/explorer.js` lays
that JSON out as a graph, with layers going up and tokens going across. `circuit_page` and `graph_page` each fill in an
`Explorer`, and call `write_explorer`.
"""

from __future__ import annotations

import html
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pandas as pd
from jaxtyping import UInt8
from PIL import Image
from torch import Tensor

from lch_lens.patching.kinds import KINDS, stage_of
from lch_lens.patching.units.unit_set import labels
from lch_lens.plots.markup import thumbnail_url
from lch_lens.plots.page import Html, Section, asset, with_line_breaks_shown, write_page
from lch_lens.plots.panels import Panel, rounded
from lch_lens.tasks.displayed_example import DisplayedExample

_EDGES_IN_PANEL = 6
"""How many edges a node's panel lists in each direction."""
_EDGES_IN_LOGITS_PANEL = 3 * _EDGES_IN_PANEL
_LARGEST_EDGES = 300
"""How many of the largest edges the page holds, beside those that panels list."""
_SMALLEST_EDGE = 1e-5
"""An edge below this share of the largest is taken for rounding noise."""
_LOGITS_ROW = 10**6
"""Sorts after the row of any layer."""
_LONGEST_ROW_NAME = 8
_ROUND_KINDS = ("neurons", "experts", "mlps", "latents")
_METRICS = {
    "logit_diff": "the answer's logit, less the mean logit",
    "prob_diff": "the answer's probability",
    "kl": "minus the KL divergence from the whole model's prediction",
    "function": "your own function of the logits",
}
_METRICS_OF_TWO_ANSWERS = _METRICS | {
    "logit_diff": "the first answer's logit, less the second's",
    "prob_diff": "the first answer's probability, less the second's",
}
_CONTROLS = """<div class="controls"><span><button id="zoom-in">Zoom in</button>
<button id="zoom-out">Zoom out</button> <button id="fit">Fit</button></span>
<label>Hide small effects <input id="threshold" type="range" value="0"></label>
<span id="count"></span>
<span><button id="save-svg">Save as SVG</button> <button id="save-notes">Save with notes</button>
</span></div><div id="groups"></div><div class="explorer"><div id="drawing"></div><aside id="panel"></aside></div>"""
_LEGEND = (
    "Choose a node to see what it does. Squares are heads and inputs, and circles are the rest. Blue helps the "
    "answer, orange hinders it, and grey is too uncertain to say. A line into a head is dashed for its query, dotted "
    "for its key, and solid for its value."
)


class Headline(NamedTuple):
    """One of the large numbers at the top of the page."""

    name: str
    value: str
    meaning: str


class PageExample(NamedTuple):
    """An input that the graph or a panel draws values over."""

    tokens: Sequence[str]
    picture: UInt8[Tensor, "3 height width"] | None
    """For an image, a small copy of it."""

    def picture_url(self) -> str | None:
        """Return the picture as a URL that holds it, or None for a text."""
        if self.picture is None:
            return None
        return thumbnail_url(Image.fromarray(self.picture.permute(1, 2, 0).numpy()))


@dataclass(kw_only=True)
class Explorer:
    """All that one page shows."""

    title: str
    prompt: DisplayedExample
    """The example that heads the page, and that the graph is drawn over."""
    prompt_key: int
    """That example's key in `examples`."""
    examples: Mapping[int, PageExample]
    """Every example that a panel refers to."""
    facts: Mapping[str, str]
    """Named lines that follow the prompt, its answer and the metric."""
    headlines: Sequence[Headline]
    note: str
    """How to read the headlines."""
    nodes: pd.DataFrame
    """The units, with their `effect` and `column`, and whether each is `unsure` and `disagrees` with its prediction."""
    edges: pd.DataFrame
    """The edges, largest first. `source` and `target` are rows of `nodes`, and a negative target is the logits."""
    panels: Sequence[Panel]
    """Each node's panel, and then that of the logits."""
    columns: Sequence[str]
    """The label of each of the graph's columns."""
    charts: Mapping[str, object] = field(default_factory=dict)
    """The JSON of the script's other drawings: `curve`, and `map` with `mapColumns`."""
    sections: Sequence[Section] = ()
    """What follows the graph."""


def row_name(kind: str, layer: int, sae_site: object = None) -> str:
    """Return the short name of the graph's row for a layer's units of one kind. An SAE's row is named for its site."""
    if isinstance(sae_site, str):
        return f"{sae_site.partition('_')[0]} {layer}"[-_LONGEST_ROW_NAME:]
    return KINDS[kind].row_label.format(layer=layer)


def row_order(kind: str, layer: int, sae_site: object = None) -> int:
    """Return a number that sorts the graph's rows from the input to the logits."""
    return -1 if kind in ("tokens", "input") else stage_of(kind, layer, sae_site)


def write_explorer(path: str | os.PathLike[str], explorer: Explorer) -> None:
    """Write the interactive page of a circuit or of one prompt's graph, with its styles, data and script inside it."""
    graph = (
        f"<style>{asset('explorer.css')}</style>{_behaviour_markup(explorer)}{_headlines_markup(explorer.headlines)}"
        f'<p class="note">{html.escape(explorer.note)}</p><h2>The graph</h2><p class="note">{_LEGEND}</p>{_CONTROLS}'
    )
    data = json.dumps(_script_data(explorer), separators=(",", ":"), allow_nan=False)
    escaped_data = data.replace("<", "\\u003c")  # A token such as "</script>" must not end the element.
    scripts = (
        f'<script type="application/json" id="data">{escaped_data}</script>'
        '<script type="application/json" id="notes">{}</script>'  # "Save with notes" fills this in.
        f"<script>{asset('explorer.js')}</script>"
    )
    write_page(path, explorer.title, [("", Html(graph)), *explorer.sections, ("", Html(scripts))])


def _behaviour_markup(explorer: Explorer) -> str:
    """Return the list at the top of the page: the prompt or its picture, the answers, the metric and other facts."""
    prompt = explorer.prompt
    answers = prompt.toward
    if prompt.toward and prompt.versus:
        answers = f"{prompt.toward}, not {prompt.versus}"
    metrics = _METRICS_OF_TWO_ANSWERS if prompt.versus else _METRICS
    texts = {
        "Prompt": "".join(prompt.tokens),
        "Counterfactual": prompt.counterfactual,
        "Answer": answers,
        "Metric": metrics[prompt.metric],
        **explorer.facts,
    }
    cells = {name: html.escape(with_line_breaks_shown(text)) for name, text in texts.items() if text}
    picture_url = explorer.examples[explorer.prompt_key].picture_url()
    if picture_url is not None:
        cells["Prompt"] = f'<img src="{picture_url}" alt="the input">'
    entries = "".join(f"<dt>{name}</dt><dd>{cell}</dd>" for name, cell in cells.items())
    return f'<dl class="behaviour">{entries}</dl>'


def _headlines_markup(headlines: Sequence[Headline]) -> str:
    """Return the page's main numbers as a row of boxes, each with its name and its meaning."""
    boxes = ""
    for headline in headlines:
        name, value, meaning = map(html.escape, headline)
        boxes += f"<div>{name}<br><strong>{value}</strong><small>{meaning}</small></div>"
    return f'<div class="figures">{boxes}</div>'


def _script_data(explorer: Explorer) -> dict[str, object]:
    """Return the JSON from which `explorer.js` draws the page. Its last node stands for the logits."""
    grid = explorer.prompt.grid
    units = explorer.nodes.to_dict("records")
    nodes = [_node_data(name, unit) for name, unit in zip(labels(explorer.nodes), units, strict=True)]
    logits_column = 0 if grid else len(explorer.prompt.tokens) - 1
    logits = {"name": "The logits", "short": "logits", "row": _LOGITS_ROW, "rowName": "output", "column": logits_column}
    examples = {
        key: {"tokens": list(example.tokens), "picture": example.picture_url()}
        for key, example in explorer.examples.items()
    }
    return {
        "nodes": [node | vars(panel) for node, panel in zip([*nodes, logits], explorer.panels, strict=True)],
        "edges": [
            _edge_data(edge, logits_node=len(nodes)) for edge in _edges_to_keep(explorer.edges).to_dict("records")
        ],
        "edgesInPanel": _EDGES_IN_PANEL,
        "columns": [name.removeprefix("patch ") if grid else name for name in explorer.columns],
        "examples": examples,
        "shown": explorer.prompt_key,
        "grid": grid,
        **explorer.charts,
    }


def _node_data(name: str, unit: Mapping[str, Any]) -> dict[str, object]:
    """Return the JSON by which the script names, places, shapes and colours one row of `Explorer.nodes`."""
    kind = unit["kind"]
    return {
        "name": f"{name}: {unit['token']!r}" if kind == "tokens" else name,
        "short": KINDS[kind].node_label.format_map(unit),
        "row": row_order(kind, unit["layer"], unit.get("site")),
        "rowName": row_name(kind, unit["layer"], unit.get("site")),
        "round": kind in _ROUND_KINDS,
        "effect": rounded([unit["effect"]])[0],
        "column": unit["column"],
        "unsure": unit["unsure"],
        "disagrees": unit["disagrees"],
    }


def _edges_to_keep(edges: pd.DataFrame) -> pd.DataFrame:
    """Return the edges that the page holds, as all would make it huge: the largest overall, and at each node.

    Edges at the level of rounding noise are dropped first. Each node keeps its largest outgoing edge, unless zero.
    """
    sizes = edges["effect"].abs()
    is_sources_largest = ~edges["source"].duplicated() & (sizes > 0)
    is_above_noise = sizes > _SMALLEST_EDGE * sizes.max()
    edges = edges[is_sources_largest | is_above_noise].reset_index(drop=True)

    rank_at_source = edges.groupby("source").cumcount()
    rank_at_target = edges.groupby("target").cumcount()
    is_listed_at_source = rank_at_source < _EDGES_IN_PANEL
    is_listed_at_target = rank_at_target < _EDGES_IN_PANEL
    is_listed_at_logits = (edges["target"] < 0) & (rank_at_target < _EDGES_IN_LOGITS_PANEL)
    return edges[is_listed_at_source | is_listed_at_target | is_listed_at_logits | (edges.index < _LARGEST_EDGES)]


def _edge_data(edge: Mapping[str, Any], logits_node: int) -> dict[str, object]:
    """Return one edge's JSON. What is false or unknown is left out, to keep the page small."""
    data = {
        "source": edge["source"],
        "target": logits_node if edge["target"] < 0 else edge["target"],
        "effect": rounded([edge["effect"]])[0],
    }
    if isinstance(edge["via"], str) and edge["via"]:
        data["via"] = edge["via"]
    if not edge.get("exact", True):
        data["estimated"] = True
    if abs(edge["effect"]) < 2 * edge.get("stderr", 0):
        data["unsure"] = True
    return data
