"""Saliency maps: a photo beside its maps, or highlighted tokens."""

from __future__ import annotations

import io
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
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

_TILE_WIDTH = 224
_CAPTION_HEIGHT = 20
_LONGEST_CAPTION = 32
_GAP = 6


class _Tile(NamedTuple):
    """One cell of the picture's grid."""

    image: Image.Image | None
    """None leaves the cell blank under its caption."""
    caption: str


def _span_caption(span: Span) -> str:
    """Return a span's caption. Every map's span starts at the input, so its end is enough to name it."""
    return f"to {span.end or 'the output'}"


@public
def saliency_picture(saliency: Saliency) -> Image.Image:
    """Draw the image and, for each span, its centroid in colour and that centroid's strength.

    The maps from random weights come below. Each map has its own scale, which saturates at its 99th percentile.

    Args:
        saliency: What `saliency_maps` returned.

    Returns:
        A Pillow image.

    Example:
        >>> lch.plots.saliency_picture(lch.saliency_maps(vision_model, Path("photo.jpg"), n_samples=2))
    """
    if saliency.pixels is None:
        raise CentroidError("These maps are of a text. Use saliency_text, or write them to an .html file.")
    rows = [[_Tile(_rgb_image(saliency.pixels), "the image"), *_map_tiles(saliency, random=False)]]
    if saliency.random:
        rows.append([_Tile(None, "random weights:"), *_map_tiles(saliency, random=True)])
    _, height, width = saliency.pixels.shape
    return _grid_of_tiles(rows, tile_height=round(_TILE_WIDTH * height / width))


def _map_tiles(saliency: Saliency, *, random: bool) -> list[_Tile]:
    """Return two tiles for each span: its centroid, and a heat map of its length. `random` is for random weights."""
    heat_colours = np.array([unlabel_rgb(colour) for colour in sample_colorscale("Inferno", 256)], dtype=np.uint8)
    centroids = saliency.random if random else saliency.centroids
    tiles = []
    for span, centroid in centroids.items():
        centred_on_grey = (1 + _saturated(centroid)) / 2
        tiles.append(_Tile(_rgb_image(centred_on_grey), _span_caption(span)))
        heat = (255 * _saturated(saliency.strengths(span, random=random))).byte().numpy()
        tiles.append(_Tile(Image.fromarray(heat_colours[heat]), "strength"))
    return tiles


def _grid_of_tiles(rows: list[list[_Tile]], tile_height: int) -> Image.Image:
    """Return one white picture with the rows of tiles on it, each tile under its caption."""
    cell_width = _TILE_WIDTH + _GAP
    cell_height = tile_height + _CAPTION_HEIGHT + _GAP
    picture = Image.new("RGB", (cell_width * len(rows[0]) - _GAP, cell_height * len(rows) - _GAP), "white")
    pen = ImageDraw.Draw(picture)
    font = ImageFont.load_default(14)
    for row, tiles in enumerate(rows):
        for column, tile in enumerate(tiles):
            left = column * cell_width
            top = row * cell_height
            pen.text((left, top), tile.caption[-_LONGEST_CAPTION:], "black", font)
            if tile.image is not None:
                resized = tile.image.resize((_TILE_WIDTH, tile_height), Image.Resampling.NEAREST)
                picture.paste(resized, (left, top + _CAPTION_HEIGHT))
    return picture


def _saturated(values: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
    """Scale values into [-1, 1] by the 99th percentile of their sizes, so that a few huge ones don't dim the rest."""
    sizes = values.abs()
    scale = float(np.quantile(sizes.numpy(), 0.99))
    if scale == 0:  # Nearly all are zero.
        scale = float(sizes.max())
    return (values / scale).clamp(-1, 1)


def _rgb_image(values: Float[Tensor, "channel height width"]) -> Image.Image:
    """Return values from 0 to 1 as an image. Unless there are three channels, their mean is shown in grey."""
    rgb = values if len(values) == 3 else values.mean(dim=0).expand(3, -1, -1)
    return Image.fromarray((255 * rgb).round().byte().permute(1, 2, 0).numpy())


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
    paragraphs = []
    for is_random, spans in ((False, saliency.centroids), (True, saliency.random)):
        prefix = "random weights, " if is_random else ""
        for span in spans:
            strengths = saliency.strengths(span, random=is_random).tolist()
            paragraphs.append(highlighted(saliency.tokens, strengths, max(strengths), prefix + _span_caption(span)))
    return joined(paragraphs)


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
    """Refuse a path that doesn't end in .html for a text's maps, or in .png for an image's."""
    kind = "a text" if is_text else "an image"
    suffix = ".html" if is_text else ".png"
    if Path(path).suffix.lower() != suffix:
        raise CentroidError(f"The maps of {kind} are written as {suffix}. Give {Path(path).name} that suffix.")
