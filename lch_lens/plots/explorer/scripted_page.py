"""Writing a page with the explorer's styles, data and scripts inside it; and the page that lists things by a panel."""

from __future__ import annotations

import hashlib
import html
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from lch_lens.plots.explorer.page_parts import definitions, table_markup
from lch_lens.plots.explorer.panels import Panel
from lch_lens.plots.page import Html, Section, asset, write_page

CHART_SCRIPTS = ("elements", "xy_chart")
PANEL_SCRIPTS = (*CHART_SCRIPTS, "shading", "side_panel")


def write_scripted_page(
    path: str | os.PathLike[str],
    title: str,
    sections: Sequence[Section],
    scripts: Sequence[str] = (),
    data: Mapping[str, object] | None = None,
) -> None:
    """Write a page in the explorer's look. `scripts` are names in `assets/explorer/`, and they read `data` as JSON."""
    style = f"<style>{asset('explorer/explorer.css')}</style>"
    data_json = json.dumps(data, separators=(",", ":"), allow_nan=False)
    escaped_data = data_json.replace("<", "\\u003c")  # A token such as "</script>" must not end the element.
    digest = hashlib.sha256(data_json.encode()).hexdigest()[:16]  # The browser keeps the reader's notes under it.
    code = "\n".join(asset(f"explorer/{name}.js") for name in scripts)
    script_elements = (
        f'<script type="application/json" id="data" data-digest="{digest}">{escaped_data}</script>'
        f'<script>"use strict";\n{code}</script>'
    )
    write_page(path, title, [("", Html(style)), *sections, ("", Html(script_elements))])


class SearchTerm(NamedTuple):
    """A token or a text by which the search finds an entry."""

    text: str
    spelling: str
    """How the page writes it."""
    weight: float
    """From 0 to 1. Among entries that match equally well, that with the heaviest term comes first."""
    role: int
    """The index in `Listing.roles` of what it has to do with the entry."""


class Entry(NamedTuple):
    """One latent or neuron of a listing."""

    key: str
    """Its number, as its address and the first cell of its row have it."""
    cells: Sequence[str]
    """The HTML of the rest of its row."""
    terms: Sequence[SearchTerm]
    panel: Panel


@dataclass(kw_only=True)
class Listing:
    """All that a page shows which has a searchable table, beside the panel of the chosen row."""

    title: str
    heading: Html
    noun: str
    """What an entry is. It is also the name of the field in the page's address."""
    columns: Mapping[str, str]
    """The name of each column, with what it means."""
    entries: Sequence[Entry]
    roles: Sequence[str]
    """Words that go before a term that matched, such as "fires on"."""
    has_wide_panel: bool = False
    below_table: Html = field(default_factory=lambda: Html(""))
    """What follows the table, beside the panel."""
    sections: Sequence[Section] = ()
    """What follows both."""
    other_data: Mapping[str, object] = field(default_factory=dict)
    other_scripts: Sequence[str] = ()


def write_listing(path: str | os.PathLike[str], listing: Listing) -> None:
    """Write the page of an SAE's latents or of a sweep's neurons."""
    data = {
        "noun": listing.noun,
        "roles": listing.roles,
        "entries": [{"key": entry.key, "terms": entry.terms, **vars(entry.panel)} for entry in listing.entries],
        **listing.other_data,
    }
    sections = [("", listing.heading), ("", _listing_markup(listing)), *listing.sections]
    write_scripted_page(path, listing.title, sections, [*PANEL_SCRIPTS, "listing", *listing.other_scripts], data)


def _listing_markup(listing: Listing) -> Html:
    """Return the search, the table with the meanings of its columns, and the place of the panel."""
    rows = []
    for entry in listing.entries:
        key = html.escape(entry.key)
        rows.append([f'<a href="#{listing.noun}={key}">{key}</a>', *entry.cells])
    return Html(
        f'<div class="explorer listing{" wide-panel" if listing.has_wide_panel else ""}"><main>'
        '<input id="search" type="search" aria-label="Search" placeholder="Search by token or number">'
        '<p id="count" class="note" role="status"></p>'
        f'<div id="rows">{table_markup(list(listing.columns), rows).markup}</div>'
        f"{definitions(listing.columns, 'columns').markup}{listing.below_table.markup}</main>"
        '<aside id="side"><p id="warning" role="alert"></p><div id="panel"></div></aside></div>'
    )
