"""Writing the explorer's page.

Python writes the heading as HTML, and the boxes, edges and panels as JSON, with every sentence and figure ready. The
scripts in `assets/explorer/` lay that JSON out in the browser. `circuit_page` and `graph_page` each fill in an
`Explorer`, and call `write_explorer`.
"""

from __future__ import annotations

import html
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from jaxtyping import UInt8
from PIL import Image
from torch import Tensor

from lch_lens.plots.explorer.drawn_items import EDGES_IN_OUTPUT_PANEL, EDGES_IN_PANEL, Item, Link, links_to_keep
from lch_lens.plots.explorer.scripted_page import PANEL_SCRIPTS, write_scripted_page
from lch_lens.plots.markup import thumbnail_url
from lch_lens.plots.page import Html, Section

_SCRIPTS = (
    *PANEL_SCRIPTS,
    "state",
    "boxes",
    "edges",
    "node_drawing",
    "group_layout",
    "group_drawing",
    "prompt",
    "panel",
    "charts",
    "controls",
)
"""The scripts, each after those that it needs as it loads."""
_TABS = '<span><button data-view="groups">Groups</button> <button data-view="nodes">All nodes</button></span>'
_CONTROLS = """<span><button id="zoom-in">Zoom in</button> <button id="zoom-out">Zoom out</button>
<button id="fit">Fit</button></span>
<label class="for-nodes">Hide small effects <input id="threshold" type="range" value="0"></label>
<span id="count" class="for-nodes"></span>
<span><button id="save-svg">Save as SVG</button> <button id="save-notes">Save with notes</button></span>"""
_SHARED_LEGEND = (
    "A line into a head is dashed for its query, dotted for its key, and solid for its value.",
    "Choose a box with a click, or with the arrow keys and Enter. Escape closes it.",
)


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


class Column(NamedTuple):
    """One of the columns that nodes are drawn in."""

    text: str
    position: int | None = None


@dataclass(kw_only=True)
class Explorer:
    """All that one page shows."""

    title: str
    heading: Html
    """What stands between the title and the drawing."""
    prompt_caption: str | None = None
    """If given, the prompt is drawn with its words or regions shaded, and this says what by."""
    legend: Sequence[str]
    """Sentences on how to read the drawing."""
    examples: Mapping[int, PageExample]
    """Every example that a panel refers to."""
    prompt_key: int
    """The key in `examples` of the one that the nodes are drawn over."""
    grid: Sequence[int] | None
    """How many patches an image has down and across."""
    columns: Sequence[Column]
    nodes: Sequence[Item]
    """The units and tokens, and last the output."""
    edges: Sequence[Link]
    """The edges among `nodes`, the most important first."""
    groups: Sequence[Item] = ()
    group_edges: Sequence[Link] = ()
    first_drawing: Literal["groups", "nodes"] = "nodes"
    measuring_line: str
    """Python that measures a group which the reader makes. The page fills in its NAME and its ROWS."""
    other_data: Mapping[str, object] = field(default_factory=dict)
    """More JSON for the scripts: a circuit's `curve` and `map`, or a graph's `words`."""
    sections: Sequence[Section] = ()
    """What follows the drawing."""


def write_explorer(path: str | os.PathLike[str], explorer: Explorer) -> None:
    """Write the interactive page of a circuit or of one prompt's graph, with its styles, data and scripts inside it."""
    notes = '<script type="application/json" id="notes">{}</script>'  # "Save with notes" fills this in.
    top = Html(explorer.heading.markup + _explorer_markup(explorer) + notes)
    write_scripted_page(path, explorer.title, [("", top), *explorer.sections], _SCRIPTS, _script_data(explorer))


def _explorer_markup(explorer: Explorer) -> str:
    """Return the places that the scripts fill, which are the prompt, the drawing and the panel, with their controls."""
    prompt = ""
    if explorer.prompt_caption is not None:
        prompt = (
            f'<figure class="prompt {"of-image" if explorer.grid else "of-text"}"><div id="prompt"></div>'
            f"<figcaption>{html.escape(explorer.prompt_caption)}</figcaption></figure>"
        )
    legend = "".join(f"<li>{html.escape(sentence)}</li>" for sentence in [*explorer.legend, *_SHARED_LEGEND])
    return (
        f'<div class="explorer">{prompt}<main><div class="controls">{_TABS if explorer.groups else ""}{_CONTROLS}</div>'
        '<div id="drawing"></div><div id="groups"></div></main>'
        '<aside id="side"><div id="panel"></div><p id="warning" role="alert"></p>'
        f'<h4>How to read the drawing</h4><ul class="note">{legend}</ul></aside></div>'
    )


def _script_data(explorer: Explorer) -> dict[str, object]:
    """Return the JSON from which the scripts draw the page."""
    edges = links_to_keep(explorer.edges, output=len(explorer.nodes) - 1)
    examples = {
        key: {"tokens": list(example.tokens), "picture": example.picture_url()}
        for key, example in explorer.examples.items()
    }
    return {
        "nodes": [_as_json(node) for node in explorer.nodes],
        "edges": [_as_json(edge) for edge in edges],
        "groups": [_as_json(group) for group in explorer.groups],
        "groupEdges": [_as_json(edge) for edge in explorer.group_edges],
        "firstDrawing": explorer.first_drawing,
        "edgesInPanel": EDGES_IN_PANEL,
        "edgesInOutputPanel": EDGES_IN_OUTPUT_PANEL,
        "columns": [column._asdict() for column in explorer.columns],
        "examples": examples,
        "shown": explorer.prompt_key,
        "grid": explorer.grid,
        "measuringLine": explorer.measuring_line,
        **explorer.other_data,
    }


def _as_json(part: Item | Link) -> dict[str, object]:
    """Return an item's or an edge's fields in camel case. What is false or None is left out, to keep the page small."""
    fields = dict(vars(part))
    if isinstance(part, Item):
        fields |= vars(fields.pop("panel"))
    if part.size is not None:
        fields["size"] = round(part.size, 4)
    return {
        re.sub("_(.)", lambda letter: letter[1].upper(), name): value
        for name, value in fields.items()
        if value is not None and value is not False
    }
