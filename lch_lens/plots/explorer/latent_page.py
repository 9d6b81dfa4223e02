"""The page on which an SAE's latents are explored."""

from __future__ import annotations

import operator
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from jaxtyping import Float

import lch_lens as lch
from lch_lens.calls import public
from lch_lens.data.readers.images import decode_image
from lch_lens.data.sources import Data, open_data
from lch_lens.errors import CentroidError, SpanError, check_count
from lch_lens.plots.explorer.page_parts import Chart, Series, note, ranked_line, token_chips
from lch_lens.plots.explorer.panels import Panel, rounded
from lch_lens.plots.explorer.scripted_page import Entry, Listing, SearchTerm, write_listing
from lch_lens.plots.markup import joined, thumbnail_url
from lch_lens.plots.page import Html, Section
from lch_lens.plots.sae_figures import CONTEXT, has_token_values, read_examples, text_start

if TYPE_CHECKING:
    from lch_lens.sae.interpreting.profiles import Profile

_DEFAULT_N_LATENTS = 50
_ROWS_FOR_LIST_TOKENS = 30
_TOKENS_IN_LIST = 4
_LOWER_RANGES = {"From a third to two thirds of its highest": (1 / 3, 2 / 3), "Below a third": (0, 1 / 3)}
"""Ranges of a latent's value, as shares of its highest. Top examples alone make a latent look cleaner than it is."""
_BINS = 24
_NEURONS_LISTED = 8
_THUMBNAIL_SIDE = 112
_ROLES = ("fires on", "switching it off promotes", "switching it off suppresses", "fires in")
_FIRES_ON, _PROMOTES, _SUPPRESSES, _FIRES_IN = range(len(_ROLES))
_ABOUT_ROWS = "A row is what the SAE encodes: one token of a text, or one patch of an image."
_COLUMNS = {"latent": "Its number in the SAE.", "fires on": "The share of rows on which it isn't zero."}
_TOKENS_COLUMN = {"top tokens": "The tokens at which it is strongest in its top examples."}
_ABOUT_CHANGES = (
    "Points of probability for the next token, on its top examples. Listed are changes of at least 0.1 that are larger "
    "than random changes of the same size give."
)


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
    check_count("n", n)
    latents = _common_latents(codes) if latents is None else list(dict.fromkeys(map(operator.index, latents)))
    profile_by_latent, why_no_profiles = _profiles(sae, model, codes, latents, data)
    examples = _TokenExamples(codes) if has_token_values(codes) else _WholeExamples(codes, data)
    shown_by_latent = {latent: _rows_by_strength(codes, latent, n) for latent in latents}
    examples.read([rows for shown in shown_by_latent.values() for rows in shown.values()])
    entries = [
        _entry(codes, latent, shown, examples, profile_by_latent.get(latent))
        for latent, shown in shown_by_latent.items()
    ]
    listing = Listing(
        title=f"The latents of {codes._description or 'an SAE'}",
        heading=_heading(codes, len(latents), why_no_profiles),
        noun="latent",
        columns=(_COLUMNS | _TOKENS_COLUMN) if codes._is_text else _COLUMNS,
        entries=entries,
        roles=_ROLES,
        has_wide_panel=True,
        sections=_frequency_sections(codes),
        other_data={"examples": examples.by_key},
    )
    write_listing(path, listing)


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


def _heading(codes: lch.sae.Codes, n_listed: int, why_no_profiles: str) -> Html:
    """Return the top of the page: the figures of the codes' report, and how many latents are listed."""
    report = codes.report()
    figures = [
        ("Explained", f"{report['explained_variance']:.0%}", "of the variance of what the SAE reconstructs"),
        ("L0", f"{report['l0']:.3g}", "latents fire on a row, on average"),
        ("Dead latents", f"{report['dead']:,}", "are those that never fire here"),
        ("Dense latents", f"{report['dense']:,}", "fire on over a tenth of the rows"),
    ]
    boxes = "".join(
        f"<div>{name}<br><strong>{value}</strong><small>{text}</small></div>" for name, value, text in figures
    )
    scope = f"The page lists {n_listed:,} of {report['latents']:,} latents, on {report['rows']:,} rows."
    return joined([Html(f'<div class="figures">{boxes}</div>'), note(f"{scope} {_ABOUT_ROWS} {why_no_profiles}")])


def _frequency_sections(codes: lch.sae.Codes) -> list[Section]:
    """Return the chart of how often all live latents fire, if there are any."""
    frequencies = codes.frequencies.numpy()
    if not frequencies.any():
        return []
    title = "How often each live latent fires"
    line = ranked_line(frequencies[frequencies > 0])
    chart = Chart(title, [line], "rank among all live latents", "share of rows", height=240, log_x=True, log_y=True)
    return [(title, chart.as_markup())]


class _TokenExamples:
    """Shows a latent's value on each token around the rows where it is strong."""

    def __init__(self, codes: lch.sae.Codes) -> None:
        self._codes = codes
        self.by_key: dict[int, dict[str, Any]] = {}
        """The `tokens` around each row that is shown, which the page holds once for all latents."""
        self._contexts: dict[int, list[tuple[str, int | None]]] = {}
        """Those tokens, each with its own row. One that the SAE doesn't cover has none."""

    def read(self, tables: Sequence[pd.DataFrame]) -> None:
        """Decode the tokens around the rows of these tables."""
        for row in sorted({row for table in tables for row in table["row"]}):
            self._contexts[row] = self._codes._text_around(row, CONTEXT)
            self.by_key[row] = {"tokens": [token for token, _ in self._contexts[row]]}

    def section(self, table: pd.DataFrame, values: Float[np.ndarray, " row"]) -> dict[str, object]:
        """Return the content of a panel's section. All of a latent's sections are shaded on one scale."""
        rows = []
        for row in table["row"]:
            shades = rounded(None if other is None else values[other] for _, other in self._contexts[row])
            shades = [0 if shade == 0 else shade for shade in shades]  # Most are zero, and 0 is shorter than 0.0.
            rows.append({"example": row, "values": shades, "caption": f"{values[row]:.3g}"})
        return {"rows": rows, "unsigned": True, "scale": rounded([np.abs(values).max()])[0]}

    def terms(self, table: pd.DataFrame, values: Float[np.ndarray, " row"]) -> list[SearchTerm]:
        """Return every token that is shaded around these rows, weighed by its share of the shading."""
        totals: dict[str, float] = defaultdict(float)
        for row in table["row"]:
            for token, other in self._contexts[row]:
                if other is not None:
                    totals[token] += abs(float(values[other]))
        total = sum(totals.values())
        return [_token_term(token, size / total, _FIRES_ON) for token, size in totals.items() if size]


class _WholeExamples:
    """Shows examples without shading, as thumbnails or as the starts of texts."""

    def __init__(self, codes: lch.sae.Codes, data: Data | None) -> None:
        self._codes = codes
        self._data = data
        self.by_key: dict[int, dict[str, Any]] = {}
        """The `picture` of each image that is shown, which the page holds once for all latents."""
        self._names: dict[int, str] = {}
        self._texts: dict[int, str] = {}

    def read(self, tables: Sequence[pd.DataFrame]) -> None:
        """Read the examples of these tables, in one pass over the data."""
        indices = sorted({index for table in tables for index in table["example"]})
        if not indices:
            return
        for index, example in zip(indices, read_examples(self._codes, indices, self._data), strict=True):
            self._names[index] = example.name
            text = text_start(example)
            if text is None:
                self.by_key[index] = {"picture": thumbnail_url(decode_image(example), _THUMBNAIL_SIDE)}
            else:
                self._texts[index] = text

    def section(self, table: pd.DataFrame, values: Float[np.ndarray, " row"]) -> dict[str, object]:
        """Return the content of a panel's section."""
        thumbnails = []
        quotes = []
        for index, row in zip(table["example"], table["row"], strict=True):
            caption = f"{values[row]:.3g} · {self._names[index]}"
            if index in self._texts:
                quotes.append([caption, self._texts[index], "", ""])
            else:
                thumbnails.append({"example": index, "caption": caption})
        return {"thumbnails": thumbnails, "quotes": quotes}

    def terms(self, table: pd.DataFrame, values: Float[np.ndarray, " row"]) -> list[SearchTerm]:
        """Return each example's text, or else its name, weighed by the latent's value there."""
        terms = []
        for index, row in zip(table["example"], table["row"], strict=True):
            name = self._names[index]
            weight = round(float(abs(values[row]) / np.abs(values).max()), 3)
            terms.append(SearchTerm(self._texts.get(index, name), name, weight, _FIRES_IN))
        return terms


def _token_term(token: str, weight: float, role: int) -> SearchTerm:
    """Return the term by which the search finds a token."""
    return SearchTerm(token, repr(token), round(weight, 3), role)


def _entry(
    codes: lch.sae.Codes,
    latent: int,
    shown: Mapping[str, pd.DataFrame],
    examples: _TokenExamples | _WholeExamples,
    profile: Profile | None,
) -> Entry:
    """Return a latent's row in the list, its panel, and all that it can be found by."""
    values = codes._latent_values(latent)
    n_firing = np.count_nonzero(values)
    share = f"{100 * n_firing / len(values):.2g}%" if n_firing < len(values) / 10 else f"{n_firing / len(values):.0%}"
    top_rows = codes._strongest_row_per_example(latent)["row"][:_ROWS_FOR_LIST_TOKENS].tolist()
    top_tokens = list(dict.fromkeys(codes._token_texts(top_rows)))[:_TOKENS_IN_LIST]
    cells = [share, token_chips(top_tokens)] if codes._is_text else [share]
    if not n_firing:
        return Entry(str(latent), cells, [], Panel(["It never fires on this data."]))

    panel = Panel([f"It fires on {n_firing:,} of {len(values):,} rows, which is {share}."])
    panel.sections += [{"title": title, **examples.section(rows, values)} for title, rows in shown.items()]
    panel.sections.append({"title": "Its values where it fires", "chart": _histogram(values).as_json()})
    terms = examples.terms(pd.concat(shown.values()), values)
    terms += [_token_term(token, 0, _FIRES_ON) for token in top_tokens]
    if profile is not None:
        terms += _add_profile(panel, profile)
    return Entry(str(latent), cells, terms, panel)


def _rows_by_strength(codes: lch.sae.Codes, latent: int, n: int) -> dict[str, pd.DataFrame]:
    """Return, by heading, the rows to show for a latent: its top `n` examples', and some from each lower range."""
    ranked = codes._strongest_row_per_example(latent)
    shown = {"Top examples": ranked[:n]}
    highest = ranked["value"].abs().max()
    remaining = ranked[n:]
    for title, (low, high) in _LOWER_RANGES.items():
        in_range = remaining[remaining["value"].abs().between(low * highest, high * highest, inclusive="right")]
        if len(in_range):
            shown[title] = _evenly_spaced(in_range, max(1, n // 3))
    return shown


def _evenly_spaced(table: pd.DataFrame, count: int) -> pd.DataFrame:
    """Return up to `count` rows at equal steps, so that the examples shown cover a range of a latent's values."""
    step = max(1, len(table) // count)
    return table[::step][:count]


def _add_profile(panel: Panel, profile: Profile) -> list[SearchTerm]:
    """Add a latent's neurons to its panel, and the tokens that switching it off affects. Return their terms."""
    terms = []
    for role, changes in ((_PROMOTES, profile.promoted), (_SUPPRESSES, profile.suppressed)):
        chips = [f"{token!r} {100 * change:+.2g}" for token, change in changes]
        panel.add_chips(_ROLES[role].capitalize(), chips, _ABOUT_CHANGES)
        terms += [_token_term(token, 0, role) for token, _ in changes]
    panel.sections.append(_neurons_section(profile.neurons))
    return terms


def _neurons_section(table: pd.DataFrame) -> dict[str, object]:
    """Return the table of the neurons that add most to a latent, with rows for all that it leaves out."""
    neurons = table[:-1]
    constant = table["contribution"].iloc[-1]
    listed = neurons[:_NEURONS_LISTED]
    others = neurons["contribution"][_NEURONS_LISTED:]
    parts = {f"{row.layer}.{row.neuron}": row.contribution for row in listed.itertuples()}
    for verb, contributions in (("add", others[others >= 0]), ("subtract", others[others < 0])):
        if len(contributions):
            parts[f"{len(contributions):,} more that {verb}"] = contributions.sum()
    parts["the constant"] = constant
    parts["the sum"] = table["contribution"].sum()
    text = (
        "A neuron's contribution is its part of the latent's value before the threshold, on its top examples. "
        f"These {len(listed)} of {len(neurons):,} neurons add {listed['contribution'].sum():.3g}, and the others "
        f"together {others.sum():.3g}. The constant is the value with every neuron at its mean gain."
    )
    rows = [[name, f"{contribution:+.3g}"] for name, contribution in parts.items()]
    return {"title": "Its neurons", "text": text, "table": [["neuron", "contribution"], *rows]}


def _histogram(values: Float[np.ndarray, " row"]) -> Chart:
    """Return a histogram of a latent's nonzero values."""
    range_with_zero = (min(0, values.min()), max(0, values.max()))
    counts, edges = np.histogram(values[values != 0], _BINS, range_with_zero)
    bars = Series("bars", (edges[1:] + edges[:-1]) / 2, counts)
    return Chart("A histogram of its values", [bars], "value", "rows", height=130, x_range=range_with_zero)
