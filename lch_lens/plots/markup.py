"""Highlighted text and grids of images."""

from __future__ import annotations

import base64
import html
import io
from collections.abc import Sequence

from PIL import Image

from lch_lens.plots.page import Html, with_line_breaks_shown

_ORANGE_RGB = "221, 107, 32"
_DEEPEST_OPACITY = 0.85


def highlighted(tokens: Sequence[str], values: Sequence[float], largest: float, caption: str = "") -> Html:
    """Return a paragraph of tokens, each on orange whose depth is the size of its value as a share of `largest`."""
    spans = "".join(_highlighted_token(token, value, largest) for token, value in zip(tokens, values, strict=True))
    lead = f'<small style="color: #718096">{html.escape(caption)} </small>' if caption else ""
    return Html(f'<p style="white-space: pre-wrap; margin: .3rem 0">{lead}{spans}</p>')


def _highlighted_token(token: str, value: float, largest: float) -> str:
    """Return one escaped token on its background, with its value as a tooltip."""
    opacity = _DEEPEST_OPACITY * abs(value) / (largest or 1)
    style = f"background: rgba({_ORANGE_RGB}, {opacity:.2f})"
    if not token:  # Part of a character has no text of its own, and its colour still has to show.
        style += "; padding: 0 .15rem"
    return f'<span title="{value:.4g}" style="{style}">{html.escape(with_line_breaks_shown(token))}</span>'


def thumbnail_url(image: Image.Image, side: int = 224) -> str:
    """Return a `data:` URL that holds a JPEG of the image, at most `side` pixels each way, so a page needs no files."""
    thumbnail = image.copy()
    thumbnail.thumbnail((side, side))
    jpeg = io.BytesIO()
    thumbnail.save(jpeg, "JPEG", quality=80)
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}"


def image_grid(images: Sequence[Image.Image], captions: Sequence[str], side: int = 112) -> Html:
    """Return thumbnails, each above its caption."""
    cells = []
    for image, caption in zip(images, captions, strict=True):
        source = thumbnail_url(image, 2 * side)  # Sharp on screens with two pixels to a point.
        cells.append(
            f'<figure style="margin: 0; width: {side}px; font-size: 11px; overflow-wrap: anywhere">'
            f'<img src="{source}" alt="" width="{side}" height="{side}" style="object-fit: cover">'
            f"<figcaption>{html.escape(caption)}</figcaption></figure>"
        )
    return Html(f'<div style="display: flex; flex-wrap: wrap; gap: 6px">{"".join(cells)}</div>')


def joined(parts: Sequence[Html]) -> Html:
    """Return the parts, one after another."""
    return Html("\n".join(part.markup for part in parts))
