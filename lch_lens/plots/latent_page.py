"""The page on which an SAE's latents are explored."""

from __future__ import annotations

import html
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

import lch_lens as lch
from lch_lens.calls import public
from lch_lens.data.sources import Data, open_data
from lch_lens.errors import CentroidError, SpanError
from lch_lens.plots.markup import joined, token_chips
from lch_lens.plots.page import BLUE, GREY, Html, as_markup, asset, folded, write_page
from lch_lens.plots.sae_figures import examples_in, firing_frequencies

if TYPE_CHECKING:
    from lch_lens.sae.interpreting.profiles import Profile

_USUAL_COUNT, _BINS = 50, 24
_ROWS = (
    "A row is what the SAE encodes: one token of a text, or one patch of an image. The percentage beside a latent is "
    "the share of rows on which it fires. In an example, a deeper colour is a larger value."
)
_CHANGES = (
    "Points of probability for the next token, on its top examples. Listed are changes of at least 0.1 that are larger "
    "than random changes of the same size give."
)
_NEURONS = "A neuron's contribution is its part of the latent's value before the threshold, on its top examples."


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
        latents: Left out: fifty, spread evenly over the half of the live latents that fire most often.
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
        shares, order = codes.frequencies.sort(descending=True, stable=True)
        common = order[: (int((shares > 0).sum()) + 1) // 2]
        latents = common[:: max(1, len(common) // _USUAL_COUNT)][:_USUAL_COUNT].tolist()
    found, note = {}, "Pass sae= and model= to see each latent's neurons, and what switching it off does."
    if sae is not None:
        from lch_lens.sae.interpreting.profiles import profiles

        try:
            found, note = profiles(sae, model, codes, latents, codes._source if data is None else open_data(data)), ""
        except SpanError as refusal:
            note = str(refusal)
    buttons, panels = (
        zip(*(_latent(codes, latent, n, data, found.get(latent)) for latent in latents), strict=True)
        if len(latents)
        else ((), ())
    )
    search = '<input type="search" aria-label="Search" placeholder="Search by token or number">'
    listing = f'<nav>{search}<div>{"".join(buttons)}<p class="none" hidden>No latent here matches.</p></div></nav>'
    report, style, script = codes.report(), asset("latents.css"), asset("latents.js")
    explorer = f'<div class="latents">{listing}<main>{"".join(panels)}</main></div>'
    lead = (
        f"{len(latents)} of {report['latents']:,} latents, on {report['rows']:,} rows. The SAE explains "
        f"{report['explained_variance']:.0%} of their variance with {report['l0']:.3g} latents each, and "
        f"{report['dead']:,} never fire."
    )
    sections: list[tuple[str, Any]] = [
        ("", Html(f'<p class="lead">{lead}</p>')),
        ("", f"{_ROWS} {note}"),
        ("", Html(f"<style>{style}</style>{explorer}<script>{script}</script>")),
        ("", firing_frequencies(codes)),
        ("", folded("The report", as_markup(pd.DataFrame([report])))),
    ]
    write_page(path, f"The latents of {codes._about or 'an SAE'}", sections)


def _latent(codes: lch.sae.Codes, latent: int, n: int, data: Data | None, profile: Profile | None) -> tuple[str, str]:
    """Return a latent's entry in the list, and its panel."""
    ranked, share = codes._ranked(latent), float(codes.frequencies[latent])
    tokens = list(dict.fromkeys(codes._texts(ranked["row"][:30].tolist())))
    parts = {"Top examples": examples_in(codes, latent, ranked[:n], data)}
    rest, highest = ranked[n:], ranked["value"].abs().max()
    for title, low, high in (("From a third to two thirds of its highest", 1 / 3, 2 / 3), ("Below a third", 0, 1 / 3)):
        own = rest[rest["value"].abs().between(low * highest, high * highest, inclusive="right")]
        if len(own):
            parts[title] = examples_in(
                codes, latent, own[:: max(1, len(own) // max(1, n // 3))][: max(1, n // 3)], data, highest
            )
    if len(ranked):
        parts = {"Its values where it fires": _histogram(codes._column(latent))} | parts
    if profile is not None:
        for title, changes in (("promotes", profile.promoted), ("suppresses", profile.suppressed)):
            if changes:
                chips = token_chips([token for token, _ in changes], [f"{100 * change:+.2g}" for _, change in changes])
                parts[f"Switching it off {title}"] = joined([_remark(_CHANGES), chips])
        parts["Its neurons"] = joined([_remark(_NEURONS), as_markup(profile.neurons)])
    entry = html.escape(f"{latent} · {share:.1%}  {' '.join(map(repr, tokens[:4]))}")
    button = f'<button data-latent="{latent}">{entry}</button>'
    body = "".join(f"<h4>{title}</h4>{content.markup}" for title, content in parts.items())
    return button, f"<section hidden><h3>Latent {latent}, on {share:.2%} of rows</h3>{body}</section>"


def _remark(text: str) -> Html:
    return Html(f'<p class="remark">{html.escape(text)}</p>')


def _histogram(values: np.ndarray) -> Html:
    counts, edges = np.histogram(values[values != 0], _BINS, (min(0, values.min()), max(0, values.max())))
    bars = (
        f'<rect x="{16 * i}" y="{60 - height:.1f}" width="15" height="{height:.1f}" fill="{BLUE}">'
        f"<title>{count} rows from {edges[i]:.3g} to {edges[i + 1]:.3g}</title></rect>"
        for i, (count, height) in enumerate(zip(counts, 60 * counts / counts.max(), strict=True))
    )
    axis = f'<text y="74">{edges[0]:.3g}</text><text x="{16 * _BINS}" y="74" text-anchor="end">{edges[-1]:.3g}</text>'
    line = f'<path d="M0 60.5H{16 * _BINS}" stroke="{GREY}"/>'
    size = f'width="{16 * _BINS}" viewBox="0 0 {16 * _BINS} 78"'
    return Html(f'<svg {size} font-size="12" fill="{GREY}">{"".join(bars)}{line}{axis}</svg>')
