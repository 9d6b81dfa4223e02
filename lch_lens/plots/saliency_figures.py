"""Saliency maps: a photo beside its maps, or highlighted tokens."""

from __future__ import annotations

import io
import os
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from plotly.colors import sample_colorscale, unlabel_rgb
from torch import Tensor

from lch_lens.calls import public
from lch_lens.errors import CentroidError
from lch_lens.files import write_atomically
from lch_lens.plots.markup import highlighted, joined
from lch_lens.plots.page import Html, write_page
from lch_lens.saliency import Saliency
from lch_lens.spans import Span

_SIDE, _CAPTION, _GAP = 224, 20, 6


def _name(span: Span) -> str:
    return f"to {span.end or 'the output'}"


@public
def saliency_picture(saliency: Saliency) -> Image.Image:
    """Draw the image and, for each span, its centroid in colour and that centroid's strength.

    Those of random weights come below. Each map has its own scale, which saturates at its 99th percentile.

    Args:
        saliency: What `saliency_maps` returned.

    Returns:
        A Pillow image.

    Example:
        >>> lch.plots.saliency_picture(lch.saliency_maps(vision_model, Path("photo.jpg"), n_samples=2))
    """
    if saliency.pixels is None:
        raise CentroidError("These maps are of a text. Use saliency_text, or write them to an .html file.")
    colours = np.array([unlabel_rgb(colour) for colour in sample_colorscale("Inferno", 256)], dtype=np.uint8)
    rows = []
    for random, centroids in enumerate(filter(None, (saliency.centroids, saliency.random))):
        rows.append([(None, "random weights:") if random else (_rgb(saliency.pixels), "the image")])
        for span, centroid in centroids.items():
            heat = (255 * _scaled(saliency.strengths(span, random=bool(random)))).byte().numpy()
            rows[-1] += [(_rgb((1 + _scaled(centroid)) / 2), _name(span)), (Image.fromarray(colours[heat]), "strength")]
    size = (_SIDE, round(_SIDE * saliency.pixels.shape[1] / saliency.pixels.shape[2]))
    across, down = size[0] + _GAP, size[1] + _CAPTION + _GAP
    sheet = Image.new("RGB", (across * len(rows[0]) - _GAP, down * len(rows) - _GAP), "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(14)
    for y, row in enumerate(rows):
        for x, (image, caption) in enumerate(row):
            pen.text((x * across, y * down), caption[-32:], "black", font)
            if image is not None:
                sheet.paste(image.resize(size, Image.Resampling.NEAREST), (x * across, y * down + _CAPTION))
    return sheet


def _scaled(values: Tensor) -> Tensor:
    return (values / (float(np.quantile(values.abs().numpy(), 0.99)) or float(values.abs().max()))).clamp(-1, 1)


def _rgb(values: Tensor) -> Image.Image:
    three = values if len(values) == 3 else values.mean(dim=0).expand(3, -1, -1)
    return Image.fromarray((255 * three).round().byte().permute(1, 2, 0).numpy())


@public
def saliency_text(saliency: Saliency) -> Html:
    """Show the tokens once for each span, each as dark as its centroid is long. Random weights' come below.

    Args:
        saliency: What `saliency_maps` returned.

    Returns:
        HTML, which a notebook shows.

    Example:
        >>> lch.plots.saliency_text(saliency)
    """
    if saliency.tokens is None:
        raise CentroidError("These maps are of an image. Use saliency_picture, or write them to a .png file.")
    lines = []
    for random, centroids in enumerate((saliency.centroids, saliency.random)):
        for span in centroids:
            values = saliency.strengths(span, random=bool(random)).tolist()
            lines.append(highlighted(saliency.tokens, values, max(values), "random weights, " * random + _name(span)))
    return joined(lines)


@public
def write_saliency(path: str | os.PathLike[str], saliency: Saliency) -> None:
    """Write an image's maps to a .png file, or a text's to an .html file.

    Args:
        path: The file to write.
        saliency: What `saliency_maps` returned.

    Example:
        >>> lch.plots.write_saliency("map.html", saliency)
    """
    check_saliency_path(path, is_text=saliency.tokens is not None)
    if saliency.tokens is not None:
        check = [("Beside random weights", saliency.similarity())] if saliency.random else []
        write_page(path, "Local centroids", [("", saliency_text(saliency)), *check])
        return
    file = io.BytesIO()
    saliency_picture(saliency).save(file, "PNG")
    write_atomically(path, file.getvalue())


def check_saliency_path(path: str | os.PathLike[str], *, is_text: bool) -> None:
    """Refuse a file name whose suffix isn't that of what would be written."""
    kind, suffix = ("a text", ".html") if is_text else ("an image", ".png")
    if Path(path).suffix.lower() != suffix:
        raise CentroidError(f"The maps of {kind} are written as {suffix}. Give {Path(path).name} that suffix.")
