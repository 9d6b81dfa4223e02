"""Figures of an SAE's codes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from torch import Tensor

import lch_lens as lch
from lch_lens.calls import public
from lch_lens.data.readers.images import decoded
from lch_lens.data.sources import Data, open_data
from lch_lens.errors import CentroidError
from lch_lens.plots.markup import highlighted, image_grid, joined
from lch_lens.plots.page import Html, label, styled

_CONTEXT = 24
"""Tokens shown on each side of the highest."""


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
    figure = go.Figure()
    for name, each in (codes if isinstance(codes, Mapping) else {"codes": codes}).items():
        shares, latents = each.frequencies.sort(descending=True)
        live = shares > 0
        hover = "latent %{customdata}: %{y:.3g}"
        figure.add_scatter(
            y=shares[live].numpy(), customdata=latents[live].numpy(), name=label(name), hovertemplate=hover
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
    figure, edges = go.Figure(), np.linspace(min(0, similarity[["cosine", "random"]].min(axis=None)), 1, 51)
    for column, name in (("cosine", "the other SAE"), ("random", "a random dictionary")):
        counts, _ = np.histogram(similarity[column].clip(upper=1), edges)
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
    return examples_in(codes, latent, codes.top(latent, n), data)


def examples_in(
    codes: lch.sae.Codes, latent: int, table: pd.DataFrame, data: Data | None, most: float | None = None
) -> Html:
    """Show some rows of `Codes.top`. The deepest colour stands for `most`, or else for their highest value."""
    if table.empty:
        return Html("<p>It never fires on this data.</p>")
    captions = [f"{value:.3g}" for value in table["value"]]
    if not codes._is_text or len(codes.examples.unique()) == len(codes):
        return _whole_examples(codes, table["example"].tolist(), captions, data)
    values, most = codes._column(latent), most or table["value"].abs().max()
    nears = (codes._near(row, _CONTEXT) for row in table["row"])
    return joined(
        [
            highlighted(codes._texts(near), values[near].tolist(), most, caption)
            for near, caption in zip(nears, captions, strict=True)
        ]
    )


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


def _whole_examples(codes: lch.sae.Codes, indices: Sequence[int], captions: Sequence[str], data: Data | None) -> Html:
    source = codes._source if data is None else open_data(data)
    if source is None or (source.length is not None and source.length <= int(codes.examples[-1])):
        raise CentroidError("Showing examples needs the texts or images that were encoded. Pass them as data=.")
    examples = source.pick(indices)
    names = [f"{caption} · {example.name}" for caption, example in zip(captions, examples, strict=True)]
    if not isinstance(examples[0].value, str | Tensor):
        return image_grid([decoded(example) for example in examples], names)
    texts = [example.value[:600] if isinstance(example.value, str) else "" for example in examples]
    return joined([highlighted([text], [0], 1, name) for text, name in zip(texts, names, strict=True)])
