"""The page that circuits of units, circuits of edges and one prompt's graphs share. `assets/explorer.js` draws it."""

from __future__ import annotations

import html
import json
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd
from PIL import Image
from torch import Tensor

from lch_lens.patching.kinds import KINDS, stage_of
from lch_lens.patching.units.unit_set import labels
from lch_lens.plots.markup import image_source
from lch_lens.plots.page import Html, asset, with_line_breaks_shown, write_page
from lch_lens.tasks.displayed_example import Shown

_EDGES_IN_PANEL, _LARGEST_EDGES = 6, 300
_SMALLEST_EDGE = 1e-5
"""As a share of the largest. Each node's first edge onward is drawn however small it is."""
_METRICS = {
    "logit_diff": ("the answer's logit, less the mean logit", "the first answer's logit, less the second's"),
    "prob_diff": ("the answer's probability", "the first answer's probability, less the second's"),
    "kl": ("minus the KL divergence from the whole model's prediction",) * 2,
    "function": ("your own function of the logits",) * 2,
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


@dataclass
class Panel:
    """What is said of one node."""

    facts: list[str] = field(default_factory=list)
    sections: list[dict[str, Any]] = field(default_factory=list)

    def add(self, title: str, **content: Any) -> None:
        """Add a section of `chips`, `quotes` or `rows`, if it has any."""
        if any(own for own in content.values() if isinstance(own, list)):
            self.sections.append({"title": title, **content})

    def add_promoted(self, tokens: pd.DataFrame) -> None:
        """Add what a neuron's firing does to the logits."""
        self.add("When it fires, it promotes", chips=tokens["token"][tokens["logit"] > 0].tolist())
        self.add("and suppresses", chips=tokens["token"][tokens["logit"] < 0].tolist()[::-1])

    def add_meaning(self, neuron: Any, reference: str) -> None:
        """Add a neuron's or a latent's range and examples."""
        self.facts.append(f"Its usual range is {neuron.low:.2g} to {neuron.high:.2g}.")
        quotes = [
            [
                f"{own['value']:.3g}",
                own["before"],
                own["token"] or f"example {own['example']}, position {own['position']}",
                own["after"],
            ]
            for own in neuron.examples
        ]
        self.add(f"Where it is {'lowest' if neuron.lowest else 'highest'}, in {reference}", quotes=quotes)


def rounded(values: Iterable[Any]) -> list[float | None]:
    """Return numbers as the page holds them."""
    return [None if pd.isna(value) or math.isinf(value) else float(f"{value:.3g}") for value in values]


def row_name(kind: str, layer: int, site: object = None) -> str:
    """Return what the graph calls a layer's units of one kind."""
    if isinstance(site, str):
        return f"{site.partition('_')[0]} {layer}"[-8:]
    return KINDS[kind].row_label.format(layer=layer)


def row_order(kind: str, layer: int, site: object = None) -> int:
    """Return a number that grows from the input to the logits."""
    return -1 if kind in ("tokens", "input") else stage_of(kind, layer, site)


def example_of(tokens: Sequence[str], picture: Tensor | None) -> dict[str, Any]:
    """Return one that a panel's rows can refer to."""
    source = None if picture is None else image_source(Image.fromarray(picture.permute(1, 2, 0).numpy()))
    return {"tokens": list(tokens), "picture": source}


def _heading(seen: Shown, picture: str | None, facts: Mapping[str, str], figures: Sequence[Sequence[str]]) -> str:
    answers = seen.toward and seen.toward + f", not {seen.versus}" * bool(seen.versus)
    rows = {"Prompt": "".join(seen.tokens), "Counterfactual": seen.counterfactual, "Answer": answers}
    rows |= {"Metric": _METRICS[seen.metric][bool(seen.versus)], **facts}
    cells = {name: html.escape(with_line_breaks_shown(text)) for name, text in rows.items() if text}
    cells |= {} if picture is None else {"Prompt": f'<img src="{picture}" alt="the input">'}
    boxes = ("<div>{}<br><strong>{}</strong><small>{}</small></div>".format(*map(html.escape, own)) for own in figures)
    listed = "".join(f"<dt>{name}</dt><dd>{cell}</dd>" for name, cell in cells.items())
    return f'<dl class="behaviour">{listed}</dl><div class="figures">{"".join(boxes)}</div>'


def _edges(edges: pd.DataFrame, logits: int) -> list[dict[str, Any]]:
    """Return the largest, and those that any panel lists."""
    sizes, is_first = edges["effect"].abs(), ~edges["source"].duplicated()
    edges = edges[sizes > _SMALLEST_EDGE * sizes.max() * ~is_first].reset_index(drop=True)
    ranks = [edges.groupby(end).cumcount() for end in ("source", "target")]
    is_listed = (ranks[0] < _EDGES_IN_PANEL) | (ranks[1] < _EDGES_IN_PANEL * (1 + 2 * (edges["target"] < 0)))
    found = []
    for own in edges[is_listed | (edges.index < _LARGEST_EDGES)].to_dict("records"):
        rest = {
            "via": own["via"] if isinstance(own["via"], str) else None,
            "estimated": not own.get("exact", True),
            "unsure": abs(own["effect"]) < 2 * own.get("stderr", 0),
        }
        ends = {"source": own["source"], "target": logits if own["target"] < 0 else own["target"]}
        found.append(ends | {"effect": rounded([own["effect"]])[0]} | {name: x for name, x in rest.items() if x})
    return found


def write_explorer(
    path: str | os.PathLike[str],
    title: str,
    seen: Shown,
    *,
    facts: Mapping[str, str],
    figures: Sequence[Sequence[str]],
    note: str,
    nodes: pd.DataFrame,
    edges: pd.DataFrame,
    panels: Sequence[Panel],
    columns: Sequence[str],
    examples: Mapping[int, Mapping[str, Any]],
    shown: int,
    more: Mapping[str, Any],
    sections: Sequence[tuple[str, Any]],
) -> None:
    """Write the page.

    Args:
        figures: Each one's name, value and meaning.
        nodes: Units with their `effect`, their `column`, and whether each is `unsure` and `disagrees`.
        panels: Each node's, and then that of the logits.
        examples: What the panels' rows refer to. The graph is drawn over the one that is `shown`.
        more: The `curve` and the `map`, if there are any.
        sections: What follows the graph.
    """
    listed = [
        {
            "name": f"{name}: {own['token']!r}" if own["kind"] == "tokens" else name,
            "short": KINDS[own["kind"]].node_label.format_map(own),
            "row": row_order(own["kind"], own["layer"], own.get("site")),
            "rowName": row_name(own["kind"], own["layer"], own.get("site")),
            "round": own["kind"] in ("neurons", "experts", "mlps", "latents"),
            "effect": rounded([own["effect"]])[0],
            **{key: own[key] for key in ("column", "unsure", "disagrees")},
        }
        for name, own in zip(labels(nodes), nodes.to_dict("records"), strict=True)
    ]
    last = 0 if seen.grid else len(seen.tokens) - 1
    listed.append({"name": "The logits", "short": "logits", "row": 10**6, "rowName": "output", "column": last})
    content = {
        "nodes": [own | vars(panel) for own, panel in zip(listed, panels, strict=True)],
        "edges": _edges(edges, len(nodes)),
        "edgesInPanel": _EDGES_IN_PANEL,
        "columns": [name.removeprefix("patch ") if seen.grid else name for name in columns],
        "examples": examples,
        "shown": shown,
        "grid": seen.grid,
        **more,
    }
    data = json.dumps(content, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    top = f"<style>{asset('explorer.css')}</style>{_heading(seen, examples[shown]['picture'], facts, figures)}"
    scripts = (
        f'<script type="application/json" id="data">{data}</script><script type="application/json" id="notes">{{}}'
        f"</script><script>{asset('explorer.js')}</script>"
    )
    graph = f'{top}<p class="note">{html.escape(note)}</p><h2>The graph</h2><p class="note">{_LEGEND}</p>{_CONTROLS}'
    write_page(path, title, [("", Html(graph)), *sections, ("", Html(scripts))])
