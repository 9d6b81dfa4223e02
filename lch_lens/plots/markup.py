"""Highlighted text and grids of images."""

from __future__ import annotations

import base64
import html
import io
from collections.abc import Sequence

from PIL import Image

from lch_lens.plots.page import Html, with_line_breaks_shown

_ORANGE = "221, 107, 32"


def token_markup(token: str) -> str:
    """Return a token as text that shows its line breaks."""
    return html.escape(with_line_breaks_shown(token))


def highlighted(tokens: Sequence[str], values: Sequence[float], most: float, caption: str = "") -> Html:
    """Return tokens on backgrounds whose depth is their value as a share of `most`."""
    spans = (
        f'<span title="{value:.4g}" style="background: rgba({_ORANGE}, '
        f'{0.85 * abs(value) / (most or 1):.2f}){"; padding: 0 .15rem" * (not token)}">{token_markup(token)}</span>'
        for token, value in zip(tokens, values, strict=True)
    )
    lead = f'<small style="color: #718096">{html.escape(caption)} </small>' if caption else ""
    return Html(f'<p style="white-space: pre-wrap; margin: .3rem 0">{lead}{"".join(spans)}</p>')


def token_chips(tokens: Sequence[str], notes: Sequence[str] | None = None) -> Html:
    """Return tokens side by side, quoted so that their spaces show, each perhaps with a note."""
    style = "background: #edf2f7; padding: 0 .2rem; white-space: pre; display: inline-block"
    afters = [""] * len(tokens) if notes is None else [f" <small>{html.escape(note)}</small>" for note in notes]
    return Html(
        " ".join(
            f'<code style="{style}">{html.escape(repr(t))}{after}</code>'
            for t, after in zip(tokens, afters, strict=True)
        )
    )


def image_source(image: Image.Image, side: int = 224) -> str:
    """Return a thumbnail, as an address that holds it."""
    small, file = image.copy(), io.BytesIO()
    small.thumbnail((side, side))
    small.save(file, "JPEG", quality=80)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


def image_grid(images: Sequence[Image.Image], captions: Sequence[str], side: int = 112) -> Html:
    """Return thumbnails, each above its caption."""
    cells = []
    for image, caption in zip(images, captions, strict=True):
        source = image_source(image, 2 * side)
        cells.append(
            f'<figure style="margin: 0; width: {side}px; font-size: 11px; overflow-wrap: anywhere">'
            f'<img src="{source}" alt="" width="{side}" height="{side}" style="object-fit: cover">'
            f"<figcaption>{html.escape(caption)}</figcaption></figure>"
        )
    return Html(f'<div style="display: flex; flex-wrap: wrap; gap: 6px">{"".join(cells)}</div>')


def joined(parts: Sequence[Html]) -> Html:
    """Return the parts, one after another."""
    return Html("\n".join(part.markup for part in parts))
