"""A circuit as an SVG graph: layers go up to the logits, and positions go across."""

from __future__ import annotations

import math
from collections.abc import Sequence

import pandas as pd

from lch_lens.circuits import Explanation
from lch_lens.plots.markup import token_markup
from lch_lens.plots.page import BLUE, GREY, ORANGE

_CELL_WIDTH, _CELL_HEIGHT, _MARGIN, _MOST_ACROSS, _MOST_EDGES = 46, 42, 70, 5, 40
_EDGES_FOR_EACH = 3


def graph(table: pd.DataFrame, names: Sequence[str], explanation: Explanation) -> str:
    """Return the markup. A node's `data-pick`, and an edge's `data-source` and `data-target`, are rows of the table."""
    nodes = table.assign(column=explanation.places["position"])
    tokens = dict(zip(explanation.effect_map["position"], explanation.effect_map["token"], strict=True))
    cells = nodes.groupby(["layer", "kind", "column"])
    nodes["place"], nodes["crowd"] = cells.cumcount(), cells["index"].transform("size")
    across = nodes.groupby("column")["crowd"].max().clip(upper=_MOST_ACROSS)

    x, lefts, parts = _MARGIN, {}, []
    for column, token in tokens.items():
        if column in across or len(tokens) <= 24:
            width = max(across.get(column, 0) * _CELL_WIDTH, 7 * min(len(token), 14) + 8)
            lefts[column], x = (x, width), x + width
    y, tops = 56, {}
    for (layer, kind), row in reversed(list(nodes.groupby(["layer", "kind"]))):
        tops[layer, kind], height = y, math.ceil(row["crowd"].max() / _MOST_ACROSS) * _CELL_HEIGHT
        shade = "#f7fafc" if len(tops) % 2 else "white"
        parts.append(f'<rect y="{y}" width="{x}" height="{height}" fill="{shade}"/>')
        parts.append(f'<text x="2" y="{y + 20}" fill="{GREY}">{"attn" if kind == "heads" else "MLP"} {layer}</text>')
        y += height
    for column, (left, width) in lefts.items():
        parts.append(f'<path d="M{left} 56V{y + 22}" stroke="#e2e8f0"/>')
        text = token_markup(tokens[column][:14])
        parts.append(f'<text class="token" x="{left + width / 2}" y="{y + 18}" text-anchor="middle">{text}</text>')

    left, width = lefts[max(lefts)]
    points = {-1: (min(left + width / 2, x - 30), 24.0)}
    for unit, row in nodes.iterrows():
        (left, width), (line, place) = lefts[row["column"]], divmod(row["place"], _MOST_ACROSS)
        offset = (place + 0.5 - min(row["crowd"], _MOST_ACROSS) / 2) * _CELL_WIDTH
        points[unit] = left + width / 2 + offset, tops[row["layer"], row["kind"]] + line * _CELL_HEIGHT + 15
    parts += _edges(explanation.edges, points)
    sizes = nodes["effect"].abs().fillna(1)
    for unit, row in nodes.iterrows():
        r, (cx, cy) = 4 + 8 * math.sqrt(sizes[unit] / (sizes.max() or 1)), points[unit]
        colour = GREY if pd.isna(row["effect"]) else BLUE if row["effect"] > 0 else ORANGE
        corner = 2 if row["kind"] == "heads" else r
        parts.append(_node(unit, names[unit], f"{row['layer']}.{row['index']}", cx, cy, r, corner, colour))
    parts.append(_node(-1, "the logits", "logits", *points[-1], 10, 5, "#1a202c"))
    size = f'viewBox="0 0 {x + 1} {y + 26}" style="width: 100%; max-width: {1.25 * x}px; min-width: {0.7 * x}px"'
    return f'<svg {size} font-size="12">{"".join(parts)}</svg>'


def _node(unit: int, name: str, caption: str, x: float, y: float, r: float, corner: float, colour: str) -> str:
    return (
        f'<g class="unit" data-pick="{unit}" tabindex="0" role="button"><title>{name}</title>'
        f'<rect x="{x - r:.1f}" y="{y - r:.1f}" width="{2 * r:.1f}" height="{2 * r:.1f}" rx="{corner:.1f}" '
        f'fill="{colour}"/>'
        f'<text x="{x:.1f}" y="{y + 23:.1f}" text-anchor="middle" font-size="10" stroke="white" stroke-width="3" '
        f'paint-order="stroke">{caption}</text></g>'
    )


def _edges(edges: pd.DataFrame, points: dict[int, tuple[float, float]]) -> list[str]:
    """Draw the largest edges, and hold back each unit's own largest until it is chosen."""
    is_large = edges.index < _MOST_EDGES
    is_own = (edges.groupby("source").cumcount() < _EDGES_FOR_EACH) | (
        edges.groupby("target").cumcount() < _EDGES_FOR_EACH
    )
    most, parts = edges["effect"].abs().max() or 1, []
    for edge in edges[(is_large | is_own) & (edges["effect"] != 0)][::-1].itertuples():
        (x0, y0), (x1, y1) = points[edge.source], points[edge.target]
        bend = (y0 - y1) / 6
        parts.append(
            f'<path class="edge{"" if is_large[edge.Index] else " small"}" data-source="{edge.source}" '
            f'data-target="{edge.target}" d="M{x0:.1f} {y0:.1f}Q{(x0 + x1) / 2 - bend:.1f} {(y0 + y1) / 2:.1f} '
            f'{x1:.1f} {y1:.1f}" '
            f'fill="none" stroke="{BLUE if edge.effect > 0 else ORANGE}" '
            f'stroke-width="{0.7 + 5 * abs(edge.effect) / most:.1f}"/>'
        )
    return parts
