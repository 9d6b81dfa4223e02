"""Figures of an SAE's codes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from torch import Tensor

import lch_lens as lch
from lch_lens.calls import public
from lch_lens.data.example import Example
from lch_lens.data.readers.images import decode_image
from lch_lens.data.sources import Data, open_data
from lch_lens.errors import CentroidError
from lch_lens.plots.markup import highlighted, image_grid, joined
from lch_lens.plots.page import Html, label, styled

CONTEXT = 24
"""How many tokens are shown on each side of the one where a latent is highest."""
_LONGEST_TEXT = 600
_SIMILARITY_BINS = 50


@public
def firing_frequencies(codes: lch.sae.Codes | Mapping[str, lch.sae.Codes]) -> go.Figure:
    """Plot how often each live latent fires, most often first, for one set of codes or several by name.

    Args:
        codes: What `sae.encode` returned.

    Returns:
        A plotly figure.

    Example:
        >>> lch.plots.firing_frequencies(codes)
    """
    codes_by_name = codes if isinstance(codes, Mapping) else {"codes": codes}
    figure = go.Figure()
    for name, named_codes in codes_by_name.items():
        frequencies, latents = named_codes.frequencies.sort(descending=True)
        is_live = frequencies > 0
        figure.add_scatter(
            y=frequencies[is_live].numpy(),
            customdata=latents[is_live].numpy(),
            name=label(name),
            hovertemplate="latent %{customdata}: %{y:.3g}",
        )
    return styled(figure, "Firing frequencies", "live latents, in order", "share of rows").update_yaxes(type="log")


@public
def similarity_histogram(similarity: pd.DataFrame) -> go.Figure:
    """Plot a table from `dictionary_similarity`, beside its random baseline.

    Args:
        similarity: What `sae.dictionary_similarity` returned.

    Returns:
        A plotly figure.

    Example:
        >>> lch.plots.similarity_histogram(lch.sae.dictionary_similarity(sae, sae))
    """
    lowest = similarity[["cosine", "random"]].min(axis=None)
    edges = np.linspace(min(0, lowest), 1, _SIMILARITY_BINS + 1)
    figure = go.Figure()
    for column, name in (("cosine", "the other SAE"), ("random", "a random dictionary")):
        counts, _ = np.histogram(similarity[column].clip(upper=1), edges)  # Rounding can take a cosine past 1.
        figure.add_bar(x=(edges[1:] + edges[:-1]) / 2, y=counts, name=name, opacity=0.7)
    figure.update_layout(barmode="overlay", bargap=0)
    return styled(figure, "Each latent's nearest direction", "cosine", "latents")


@public
def top_examples(codes: lch.sae.Codes, latent: int, n: int = 9, *, data: Data | None = None) -> Html:
    """Show the examples on which a latent fires hardest, as highlighted text or a grid of images.

    Args:
        codes: What `sae.encode` returned.
        latent: The latent's number.
        n: How many examples to show.
        data: What the codes were computed from. It is needed only if they came from a store.

    Returns:
        HTML, which a notebook shows.

    Example:
        >>> lch.plots.top_examples(codes, latent)
    """
    table = codes.top(latent, n)
    if table.empty:
        return Html("<p>It never fires on this data.</p>")
    captions = [f"{value:.3g}" for value in table["value"]]
    if not has_token_values(codes):
        return _whole_examples(codes, table["example"].tolist(), captions, data)
    values = codes._latent_values(latent)
    largest = table["value"].abs().max()
    paragraphs = []
    for row, caption in zip(table["row"], captions, strict=True):
        context = codes._text_around(row, CONTEXT)
        shown_values = [0.0 if other is None else float(values[other]) for _, other in context]
        paragraphs.append(highlighted([text for text, _ in context], shown_values, largest, caption))
    return joined(paragraphs)


@public
def nearest_examples(codes: lch.sae.Codes, row: int, n: int = 8, *, data: Data | None = None) -> Html:
    """Show a row's example, and then those of its Jaccard neighbours. `data` is as in `top_examples`.

    Args:
        codes: What `sae.encode` returned.
        row: The row's number.
        n: How many neighbours to show.
        data: What the codes were computed from. It is needed only if they came from a store.

    Returns:
        HTML, which a notebook shows.

    Example:
        >>> lch.plots.nearest_examples(codes, 0)
    """
    table = codes.neighbours(row, n)
    captions = ["this one", *(f"{value:.2f}" for value in table["jaccard"])]
    return _whole_examples(codes, [int(codes.examples[row]), *table["example"]], captions, data)


def has_token_values(codes: lch.sae.Codes) -> bool:
    """Return whether a latent can be shown on each token of a text. Otherwise its examples are shown whole."""
    has_one_row_an_example = len(codes.examples.unique()) == len(codes)
    return codes._is_text and not has_one_row_an_example


def read_examples(codes: lch.sae.Codes, indices: Sequence[int], data: Data | None) -> list[Example]:
    """Read some of the examples that were encoded again, from `data` or else from the codes' own source."""
    source = codes._source if data is None else open_data(data)
    if source is None or (source.length is not None and source.length <= int(codes.examples[-1])):
        raise CentroidError("Showing examples needs the texts or images that were encoded. Pass them as data=.")
    return source.pick(indices)


def text_start(example: Example) -> str | None:
    """Return the start of an example's text, or None for an image. A tensor has an empty text."""
    if isinstance(example.value, str):
        return example.value[:_LONGEST_TEXT]
    return "" if isinstance(example.value, Tensor) else None


def _whole_examples(codes: lch.sae.Codes, indices: Sequence[int], captions: Sequence[str], data: Data | None) -> Html:
    """Show examples without highlighting, as images or as the starts of texts."""
    examples = read_examples(codes, indices, data)
    names = [f"{caption} · {example.name}" for caption, example in zip(captions, examples, strict=True)]
    texts = [text_start(example) for example in examples]
    if texts[0] is None:
        return image_grid([decode_image(example) for example in examples], names)
    return joined([highlighted([text or ""], [0], 1, name) for text, name in zip(texts, names, strict=True)])
