"""The boxes and edges of the explorer's drawings, as its scripts take them.

An item's id is its place among the nodes, which the output follows, and then the groups.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lch_lens.patching.kinds import KINDS, stage_of
from lch_lens.plots.explorer.figure_wording import Tone
from lch_lens.plots.explorer.panels import Panel
from lch_lens.tasks.displayed_example import DisplayedExample

EDGES_IN_PANEL = 6
"""How many edges a node's panel lists in each direction."""
EDGES_IN_OUTPUT_PANEL = 3 * EDGES_IN_PANEL
_FIRST_EDGES = 300
"""How many edges the page holds, beside those that panels list."""
_OUTPUT_ROW = 10**6
"""Sorts after the row of any layer."""


@dataclass(kw_only=True)
class Item:
    """A node, a group or the output: a box that can be chosen, with its panel."""

    name: str
    short: str
    """What its box says."""
    panel: Panel
    row: float
    """Sorts the items from the input to the output."""
    tone: Tone = "unknown"
    size: float | None = None
    """Its figure's share of the largest of its sort, from 0 to 1."""
    guessed: bool = False
    """Whether its shade is the gradient's guess, which nothing has checked."""
    figure: str | None = None
    """Its figure in a few characters, for the drawing of groups."""

    # ---- Of a node

    row_name: str | None = None
    column: int | None = None
    round: bool = False
    in_group: str | None = None
    """What its box says inside an open group."""
    table_rows: list[int] | None = None
    """The rows of the user's table that remove it, if not its own."""

    # ---- Of a group

    label: str | None = None
    members: list[int] | None = None
    word: int | None = None
    """The id of the token that most of its members are at, if that is a node."""


@dataclass(kw_only=True)
class Link:
    """An edge between two items."""

    source: int
    target: int
    via: str | None
    tone: Tone
    size: float
    """How thick it is drawn, from 0 to 1."""
    text: str
    """A sentence on its figures, and on what was done to get them."""
    only_if_chosen: bool = False
    """Whether it is drawn only while one of its ends is chosen."""
    on_route: bool = False
    """Whether it is a step of a route that a graph's finding names. Those come first, in their order."""


def row_name(kind: str, layer: int, sae_site: object = None) -> str:
    """Return the name of the drawing's row for a layer's units of one kind. An SAE's row is named for its site."""
    if isinstance(sae_site, str):
        return f"{sae_site.rpartition('.')[2].removeprefix('hook_').partition('_')[0]} {layer}"
    return KINDS[kind].row_label.format(layer=layer)


def row_order(kind: str, layer: int, sae_site: object = None) -> int:
    """Return a number that sorts the drawing's rows from the input to the output."""
    return -1 if kind in ("tokens", "input") else stage_of(kind, layer, sae_site)


def unit_item(unit: Mapping[str, Any], name: str, column: int, panel: Panel) -> Item:
    """Return the unshaded item of one row of a table of units."""
    kind = KINDS[unit["kind"]]
    return Item(
        name=name,
        short=kind.node_label.format_map(unit),
        panel=panel,
        row=row_order(kind.name, unit["layer"], unit.get("site")),
        row_name=row_name(kind.name, unit["layer"], unit.get("site")),
        column=column,
        round=kind.is_drawn_round,
    )


def output_item(example: DisplayedExample, column: int, panel: Panel) -> Item:
    """Return the item that all edges lead to: the logits, or else the neuron, latent or direction that is explained."""
    name = "The logits" if example.target is None else f"The target, {example.target}"
    short = example.target or "logits"
    return Item(name=name, short=short, panel=panel, row=_OUTPUT_ROW, row_name="output", column=column, tone="neutral")


def via_of(edge: Any) -> str | None:
    """Return by which of a head's inputs a row of a table of edges enters it, or None for any other edge."""
    return edge.via if isinstance(edge.via, str) and edge.via else None


def links_to_keep(links: Sequence[Link], output: int) -> list[Link]:
    """Return the edges that the page holds, as all would make it huge: the first overall, and at each node."""
    at_source: Counter[int] = Counter()
    at_target: Counter[int] = Counter()
    kept = []
    for rank, link in enumerate(links):
        at_source[link.source] += 1
        at_target[link.target] += 1
        room_at_target = EDGES_IN_OUTPUT_PANEL if link.target == output else EDGES_IN_PANEL
        if rank < _FIRST_EDGES or at_source[link.source] <= EDGES_IN_PANEL or at_target[link.target] <= room_at_target:
            kept.append(link)
    return kept
