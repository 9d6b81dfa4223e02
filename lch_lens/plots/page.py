"""The look that all figures share, and self-contained pages. Users' text is escaped here."""

from __future__ import annotations

import html
import os
from collections.abc import Iterable
from dataclasses import dataclass
from importlib import resources

import pandas as pd
import plotly.graph_objects as go
from plotly.offline import get_plotlyjs

from lch_lens.files import write_atomically

BLUE, ORANGE, GREY, GREEN = "#2b6cb0", "#dd6b20", "#718096", "#2f855a"
_PLOTLY = {"displaylogo": False, "showSendToCloud": False, "modeBarButtonsToRemove": ["sendChartToCloud"]}
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1a202c; max-width: 70rem; margin: 2rem auto; padding: 0 1rem; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: .2rem .8rem; text-align: right; border-bottom: 1px solid #e2e8f0; white-space: pre-wrap; }
p { white-space: pre-wrap; overflow-wrap: anywhere; } h1 { overflow-wrap: anywhere; }
.lead { font-size: 1.2rem; }
details { margin: .6rem 0; overflow: auto; } summary { cursor: pointer; }
"""


@dataclass(frozen=True)
class Html:
    """Markup in which every piece of users' text has been escaped. A notebook shows it."""

    markup: str

    def _repr_html_(self) -> str:
        return self.markup


def asset(name: str) -> str:
    """Return a page's script or its styles."""
    return resources.files(__package__).joinpath("assets").joinpath(name).read_text("utf-8")


def with_line_breaks_shown(text: str) -> str:
    """Return a text with its line breaks as Python writes them, which is how every page and table shows them."""
    return text.replace("\n", "\\n").replace("\r", "\\r")


def label(text: object) -> str:
    """Return text that plotly shows as it is: it reads some HTML in any label, and TeX between dollar signs."""
    return html.escape(with_line_breaks_shown(str(text)), quote=False).replace("$", "&#36;")


def styled(figure: go.Figure, title: str, x: str, y: str) -> go.Figure:
    """Return the figure with its titles."""
    titles = {"title": label(title), "xaxis_title": label(x), "yaxis_title": label(y)}
    return figure.update_layout(template="plotly_white", hoverlabel_namelength=-1, **titles)


def as_markup(content: str | Html | pd.DataFrame) -> Html:
    """Return a paragraph or a table as markup."""
    if isinstance(content, pd.DataFrame):
        table = content.to_html(index=False, border=0, na_rep="", float_format="{:.4g}".format, escape=True)
        return Html(f'<div style="overflow-x: auto">{table}</div>')
    return Html(f"<p>{html.escape(content)}</p>") if isinstance(content, str) else content


def folded(title: str, content: Html) -> Html:
    """Return content that is hidden until its title is chosen."""
    return Html(f"<details><summary>{html.escape(title)}</summary>{content.markup}</details>")


def write_page(
    path: str | os.PathLike[str], title: str, sections: Iterable[tuple[str, str | Html | pd.DataFrame | go.Figure]]
) -> None:
    """Write one file that needs no network, with a heading over each paragraph, table or figure."""
    body, script = [], ""
    for index, (heading, content) in enumerate(sections):
        if not isinstance(content, go.Figure):
            shown = as_markup(content).markup
        else:
            script = script or f"<script>{get_plotlyjs()}</script>"
            height = f"{content.layout.height or 480}px"
            options = {"div_id": f"figure-{index}", "default_height": height, "config": _PLOTLY}
            shown = content.to_html(full_html=False, include_plotlyjs=False, **options)
        body.append(f"<h2>{html.escape(heading)}</h2>\n{shown}" if heading else shown)
    head = f'<meta charset="utf-8"><title>{html.escape(title)}</title><link rel="icon" href="data:,">'
    head += '<meta name="viewport" content="width=device-width, initial-scale=1">'
    page = (
        f'<!doctype html>\n<html lang="en"><head>{head}<style>{_STYLE}</style>{script}</head>'
        f"<body><h1>{html.escape(title)}</h1>\n{''.join(body)}</body></html>"
    )
    write_atomically(path, page.encode(errors="replace"))
