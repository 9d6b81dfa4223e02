"""Parts of a page in the explorer's look: notes, tables, bars and charts. Users' text is escaped here."""

from __future__ import annotations

import html
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from lch_lens.plots.explorer.panels import rounded
from lch_lens.plots.page import BLUE, Html, with_line_breaks_shown

_RANKS_DRAWN = 80
_DIGITS_OF_RANGE = 3
"""A chart's values are kept to this many digits after the first of their range, which is finer than a pixel."""


def note(text: str) -> Html:
    """Return an explanation in the page's small type."""
    return Html(f'<p class="note">{html.escape(text)}</p>')


def definitions(texts: Mapping[str, str], css_class: str = "") -> Html:
    """Return names, each beside its text."""
    entries = "".join(
        f"<dt>{html.escape(name)}</dt><dd>{html.escape(with_line_breaks_shown(text))}</dd>"
        for name, text in texts.items()
    )
    return Html(f'<dl class="behaviour {css_class}">{entries}</dl>')


def token_chips(tokens: Iterable[str]) -> str:
    """Return the HTML of tokens side by side, each quoted so that its spaces show."""
    return "".join(f"<code>{html.escape(repr(token))}</code>" for token in tokens)


def table_markup(header: Sequence[str], rows: Iterable[Sequence[str]], css_class: str = "") -> Html:
    """Return a table whose header is plain text, and whose cells are HTML."""
    head = "".join(f"<th>{html.escape(name)}</th>" for name in header)
    body = "".join("<tr>" + "".join(f"<td>{cell}</td>" for cell in row) + "</tr>" for row in rows)
    return Html(f'<table class="{css_class}"><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>')


def meter(
    value: float, ends: tuple[float, float], colour: str, *, mark: float = 0, band: tuple[float, float] | None = None
) -> str:
    """Return the HTML of a bar from 0 to a value, on a scale between two `ends`, with a mark and any grey `band`."""
    low, high = ends
    percent_per_unit = 100 / ((high - low) or 1)

    def stretch(start: float, stop: float, fill: str) -> str:
        """Return a coloured part of the scale."""
        left = (min(start, stop) - low) * percent_per_unit
        width = abs(stop - start) * percent_per_unit
        return f'<span style="left: {left:.1f}%; width: {width:.1f}%; background: {fill}"></span>'

    band_markup = "" if band is None else stretch(*band, "#71809680")
    return f'<span class="meter">{stretch(0, value, colour)}{band_markup}{stretch(mark, mark, "black")}</span>'


class Series(NamedTuple):
    """One set of a chart's points. In a line, NaN lifts the pen. Bars are evenly spaced."""

    kind: Literal["points", "line", "bars"]
    x: ArrayLike
    y: ArrayLike
    z: ArrayLike | None = None
    """With this, the chart is in 3D."""
    name: str = ""
    """Its entry in the legend, if it has one."""
    colour: str = BLUE


class Backdrop(NamedTuple):
    """A picture behind a chart's points, and the coordinates of its edges."""

    url: str
    x: tuple[float, float]
    y: tuple[float, float]


@dataclass(frozen=True)
class Chart:
    """A chart that `assets/explorer/xy_chart.js` draws."""

    title: str
    """What a screen reader calls it."""
    series: Sequence[Series]
    x_title: str = ""
    y_title: str = ""
    height: int = 320
    log_x: bool = False
    log_y: bool = False
    x_range: Sequence[float] = ()
    """Values that the x axis has to reach, besides those of the points."""
    backdrop: Backdrop | None = None

    def as_json(self) -> dict[str, object]:
        """Return the chart as its script takes it."""
        series = [
            each._asdict()
            | {
                "x": _compact(each.x, is_log=self.log_x),
                "y": _compact(each.y, is_log=self.log_y),
                "z": None if each.z is None else _compact(each.z, is_log=False),
            }
            for each in self.series
        ]
        return {
            "title": self.title,
            "series": series,
            "xTitle": self.x_title,
            "yTitle": self.y_title,
            "height": self.height,
            "logX": self.log_x,
            "logY": self.log_y,
            "xRange": [float(value) for value in self.x_range],
            "backdrop": None if self.backdrop is None else self.backdrop._asdict(),
        }

    def as_markup(self) -> Html:
        """Return the chart's place in a page, which holds its data."""
        chart_json = json.dumps(self.as_json(), separators=(",", ":"), allow_nan=False)
        return Html(f'<div data-chart="{html.escape(chart_json)}"></div>')


def ranked_line(values: Float[np.ndarray, " unit"], name: str = "") -> Series:
    """Return values in falling order against their ranks, at few enough ranks for a page. It suits a log scale of x."""
    ranks = np.unique(np.geomspace(1, len(values), _RANKS_DRAWN).round().astype(int))
    return Series("line", ranks, np.sort(values)[::-1][ranks - 1], name=name)


def _compact(values: ArrayLike, *, is_log: bool) -> list[float | None]:
    """Return a series' values with no more digits than can be seen. What isn't finite becomes None."""
    array = np.asarray(values, dtype=float)
    finite = array[np.isfinite(array)]
    spread = np.ptp(finite) if len(finite) else 0
    if is_log or not spread:
        return rounded(array)
    decimals = _DIGITS_OF_RANGE - math.floor(math.log10(spread))
    return [round(value, decimals) if math.isfinite(value) else None for value in array.tolist()]
