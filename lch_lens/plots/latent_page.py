"""The page on which an SAE's latents are explored."""

from __future__ import annotations

import html
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from jaxtyping import Float

import lch_lens as lch
from lch_lens.calls import public
from lch_lens.data.sources import Data, open_data
from lch_lens.errors import CentroidError, SpanError
from lch_lens.plots.markup import joined, token_chips
from lch_lens.plots.page import BLUE, GREY, Html, Section, as_markup, asset, folded, write_page
from lch_lens.plots.sae_figures import examples_in, firing_frequencies

if TYPE_CHECKING:
    from lch_lens.sae.interpreting.profiles import Profile

_DEFAULT_N_LATENTS = 50
_ROWS_FOR_LIST_TOKENS = 30
_TOKENS_IN_LIST = 4
_LOWER_RANGES = {"From a third to two thirds of its highest": (1 / 3, 2 / 3), "Below a third": (0, 1 / 3)}
"""Ranges of a latent's value, as shares of its highest. Top examples alone make a latent look cleaner than it is."""
_BINS = 24
_BIN_WIDTH = 16
_BAR_HEIGHT = 60
_ABOUT_ROWS = (
    "A row is what the SAE encodes: one token of a text, or one patch of an image. The percentage beside a latent is "
    "the share of rows on which it fires. In an example, a deeper colour is a larger value."
)
_ABOUT_CHANGES = (
    "Points of probability for the next token, on its top examples. Listed are changes of at least 0.1 that are larger "
    "than random changes of the same size give."
)
_ABOUT_NEURONS = "A neuron's contribution is its part of the latent's value before the threshold, on its top examples."


@public
def write_sae_page(
    path: str | os.PathLike[str],
    codes: lch.sae.Codes,
    latents: Sequence[int] | None = None,
    *,
    n: int = 9,
    data: Data | None = None,
    sae: Any = None,
    model: Any = None,
) -> None:
    """Write one self-contained page with a searchable list of latents, and each one's examples and histogram.

    Args:
        path: The file to write.
        codes: What `sae.encode` returned.
        latents: Which latents to list. Defaults to fifty, spread evenly over the half of the live latents that fire
            most often.
        n: How many top examples to show. Two lower ranges get a third as many each.
        data: What the codes were computed from. It is needed only if they came from a store.
        sae: With `model`, for an SAE of an MLP's centroids: also show each latent's neurons, and the tokens that
            switching it off promotes and suppresses.
        model: The SAE's model.

    Example:
        >>> lch.plots.write_sae_page("sae.html", codes)
    """
    if (sae is None) != (model is None):
        raise CentroidError("The latents' neurons need both sae= and model=. Pass both, or neither.")
    if latents is None:
        latents = _common_latents(codes)
    profile_by_latent, why_no_profiles = _profiles(sae, model, codes, latents, data)
    buttons = "".join(_list_entry(codes, latent) for latent in latents)
    panels = "".join(_panel(codes, latent, n, data, profile_by_latent.get(latent)) for latent in latents)
    search = '<input type="search" aria-label="Search" placeholder="Search by token or number">'
    listing = f'<nav>{search}<div>{buttons}<p class="none" hidden>No latent here matches.</p></div></nav>'
    browser = f'<div class="latents">{listing}<main>{panels}</main></div>'
    report = codes.report()
    lead = (
        f"{len(latents)} of {report['latents']:,} latents, on {report['rows']:,} rows. The SAE explains "
        f"{report['explained_variance']:.0%} of their variance with {report['l0']:.3g} latents each, and "
        f"{report['dead']:,} never fire."
    )
    sections: list[Section] = [
        ("", Html(f'<p class="lead">{lead}</p>')),
        ("", f"{_ABOUT_ROWS} {why_no_profiles}"),
        ("", Html(f"<style>{asset('latents.css')}</style>{browser}<script>{asset('latents.js')}</script>")),
        ("", firing_frequencies(codes)),
        ("", folded("The report", as_markup(pd.DataFrame([report])))),
    ]
    write_page(path, f"The latents of {codes._description or 'an SAE'}", sections)


def _common_latents(codes: lch.sae.Codes) -> list[int]:
    """Return the page's default latents: a sample of the more frequent half, as rare latents have too few examples."""
    frequencies, by_frequency = codes.frequencies.sort(descending=True, stable=True)
    n_live = int((frequencies > 0).sum())
    frequent_half = by_frequency[: (n_live + 1) // 2]
    step = max(1, len(frequent_half) // _DEFAULT_N_LATENTS)
    return frequent_half[::step][:_DEFAULT_N_LATENTS].tolist()


def _profiles(
    sae: Any, model: Any, codes: lch.sae.Codes, latents: Sequence[int], data: Data | None
) -> tuple[dict[int, Profile], str]:
    """Return each latent's neurons and its effect on the next token; or no profiles, and a sentence that says why."""
    if sae is None:
        return {}, "Pass sae= and model= to see each latent's neurons, and what switching it off does."
    from lch_lens.sae.interpreting.profiles import profile_latents  # SAELens takes seconds to import.

    source = codes._source if data is None else open_data(data)
    try:
        return profile_latents(sae, model, codes, latents, source), ""
    except SpanError as refusal:  # The SAE isn't of one MLP's centroids. The rest of the page is still of use.
        return {}, str(refusal)


def _list_entry(codes: lch.sae.Codes, latent: int) -> str:
    """Return a latent's button in the list: its number, how often it fires, and a few tokens where it fires hardest."""
    top_rows = codes._strongest_row_per_example(latent)["row"][:_ROWS_FOR_LIST_TOKENS].tolist()
    distinct_tokens = list(dict.fromkeys(codes._token_texts(top_rows)))
    tokens = " ".join(repr(token) for token in distinct_tokens[:_TOKENS_IN_LIST])
    text = f"{latent} · {float(codes.frequencies[latent]):.1%}  {tokens}"
    return f'<button data-latent="{latent}">{html.escape(text)}</button>'


def _panel(codes: lch.sae.Codes, latent: int, n: int, data: Data | None, profile: Profile | None) -> str:
    """Return one latent's HTML, hidden until it is chosen: its histogram, examples by strength, and any neurons."""
    ranked = codes._strongest_row_per_example(latent)
    parts = {}
    if len(ranked):
        parts["Its values where it fires"] = _histogram(codes._latent_values(latent))
    parts["Top examples"] = examples_in(codes, latent, ranked[:n], data)
    highest = ranked["value"].abs().max()
    remaining = ranked[n:]
    for title, (low, high) in _LOWER_RANGES.items():
        in_range = remaining[remaining["value"].abs().between(low * highest, high * highest, inclusive="right")]
        if len(in_range):
            parts[title] = examples_in(codes, latent, _evenly_spaced(in_range, max(1, n // 3)), data, highest)
    if profile is not None:
        parts |= _profile_parts(profile)
    body = "".join(f"<h4>{title}</h4>{content.markup}" for title, content in parts.items())
    return (
        f"<section hidden><h3>Latent {latent}, on {float(codes.frequencies[latent]):.2%} of rows</h3>{body}</section>"
    )


def _evenly_spaced(table: pd.DataFrame, count: int) -> pd.DataFrame:
    """Return up to `count` rows at equal steps, so that the examples shown cover a range of a latent's values."""
    step = max(1, len(table) // count)
    return table[::step][:count]


def _profile_parts(profile: Profile) -> dict[str, Html]:
    """Return, by heading, the tokens that switching a latent off promotes and suppresses, and the latent's neurons."""
    parts = {}
    for verb, changes in (("promotes", profile.promoted), ("suppresses", profile.suppressed)):
        if changes:
            tokens = [token for token, _ in changes]
            percentage_points = [f"{100 * change:+.2g}" for _, change in changes]
            parts[f"Switching it off {verb}"] = joined(
                [_remark(_ABOUT_CHANGES), token_chips(tokens, percentage_points)]
            )
    parts["Its neurons"] = joined([_remark(_ABOUT_NEURONS), as_markup(profile.neurons)])
    return parts


def _remark(text: str) -> Html:
    """Return an explanation in the page's small type."""
    return Html(f'<p class="remark">{html.escape(text)}</p>')


def _histogram(values: Float[np.ndarray, " row"]) -> Html:
    """Return a histogram of a latent's nonzero values. It is plain SVG, since a plotly figure each would be slow."""
    range_with_zero = (min(0, values.min()), max(0, values.max()))
    counts, edges = np.histogram(values[values != 0], _BINS, range_with_zero)
    heights = _BAR_HEIGHT * counts / counts.max()
    bars = "".join(
        f'<rect x="{_BIN_WIDTH * number}" y="{_BAR_HEIGHT - height:.1f}" width="{_BIN_WIDTH - 1}" '
        f'height="{height:.1f}" fill="{BLUE}">'
        f"<title>{counts[number]} rows from {edges[number]:.3g} to {edges[number + 1]:.3g}</title></rect>"
        for number, height in enumerate(heights)
    )
    width = _BIN_WIDTH * _BINS
    axis = f'<path d="M0 {_BAR_HEIGHT + 0.5}H{width}" stroke="{GREY}"/>'
    end_labels = f'<text y="74">{edges[0]:.3g}</text><text x="{width}" y="74" text-anchor="end">{edges[-1]:.3g}</text>'
    return Html(
        f'<svg width="{width}" viewBox="0 0 {width} 78" font-size="12" fill="{GREY}">{bars}{axis}{end_labels}</svg>'
    )
