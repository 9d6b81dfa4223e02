"""The look that all figures share, and self-contained pages. Users' text is escaped here."""

from __future__ import annotations

import html
import os
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from typing import TypeAlias

import pandas as pd
import plotly.graph_objects as go

from lch_lens.files import write_atomically

BLUE = "#2b6cb0"
ORANGE = "#dd6b20"
GREY = "#718096"
GREEN = "#2f855a"
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1a202c; max-width: 70rem; margin: 2rem auto; padding: 0 1rem; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: .2rem .8rem; text-align: right; border-bottom: 1px solid #e2e8f0; white-space: pre-wrap; }
p { white-space: pre-wrap; overflow-wrap: anywhere; } h1 { overflow-wrap: anywhere; }
/* A shadow at the right shows that a table goes on. The white part scrolls with the table, and covers it at the end. */
.scrolls {
  overflow: auto;
  background: linear-gradient(white, white) right / 1rem 100% no-repeat local,
    linear-gradient(to left, #a0aec0, white) right / 1rem 100% no-repeat;
}
details { margin: .6rem 0; overflow: auto; } summary { cursor: pointer; }
"""


@dataclass(frozen=True)
class Html:
    """Markup in which every piece of users' text has been escaped. A notebook shows it."""

    markup: str

    def _repr_html_(self) -> str:
        """Give the markup to Jupyter, which looks for a method of this name."""
        return self.markup


Content: TypeAlias = str | Html | pd.DataFrame
"""What a page can show: a paragraph of plain text, markup or a table."""
Section = tuple[str, Content]
"""A heading, which is left out if it is empty, and what stands under it."""


def asset(name: str) -> str:
    """Return the text of a script or a style sheet in `assets/`."""
    return resources.files(__package__).joinpath("assets").joinpath(name).read_text("utf-8")


def with_line_breaks_shown(text: str) -> str:
    """Return a text with its line breaks spelt as Python does, so that a token which is a line break can be seen."""
    return text.replace("\n", "\\n").replace("\r", "\\r")


def label(text: object) -> str:
    """Escape users' text for a plotly label, in which plotly would read some HTML, and TeX between dollar signs."""
    return html.escape(with_line_breaks_shown(str(text)), quote=False).replace("$", "&#36;")


def styled(figure: go.Figure, title: str, x_title: str, y_title: str) -> go.Figure:
    """Give a figure the shared look and its escaped titles, and return it."""
    return figure.update_layout(
        template="plotly_white",
        hoverlabel_namelength=-1,  # Long names aren't cut short.
        title=label(title),
        xaxis_title=label(x_title),
        yaxis_title=label(y_title),
    )


def as_markup(content: Content) -> Html:
    """Return plain text as an escaped paragraph, or a DataFrame as an escaped table. Markup is returned as it is."""
    if isinstance(content, pd.DataFrame):
        table = content.to_html(index=False, border=0, na_rep="", float_format="{:.4g}".format, escape=True)
        return Html(f'<div class="scrolls" tabindex="0">{table}</div>')
    if isinstance(content, str):
        return Html(f"<p>{html.escape(content)}</p>")
    return content


def folded(title: str, content: Html) -> Html:
    """Return content that is hidden until its title is chosen."""
    return Html(f"<details><summary>{html.escape(title)}</summary>{content.markup}</details>")


def write_page(path: str | os.PathLike[str], title: str, sections: Sequence[Section]) -> None:
    """Write one HTML file that needs no network."""
    body = "".join(_section_markup(section) for section in sections)
    escaped_title = html.escape(title)
    page = (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<title>{escaped_title}</title><link rel="icon" href="data:,">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<style>{_STYLE}</style></head>"
        f"<body><h1>{escaped_title}</h1>\n{body}</body></html>"
    )
    write_atomically(path, page.encode(errors="replace"))


def _section_markup(section: Section) -> str:
    """Return one section as HTML."""
    heading, content = section
    markup = as_markup(content).markup
    return f"<h2>{html.escape(heading)}</h2>\n{markup}" if heading else markup
