"""The page on which a sweep's top neurons are explored."""

from __future__ import annotations

import html
import os
from typing import Any

import pandas as pd

from lch_lens.attribution import Attribution
from lch_lens.attribution.sweep_result import Settings
from lch_lens.attribution.sweep_summary import (
    ablation_phrase,
    aim_phrase,
    controls_summary,
    positions_phrase,
    sweep_summary,
)
from lch_lens.calls import public
from lch_lens.errors import CentroidError
from lch_lens.plots.explorer.page_parts import Chart, Series, definitions, meter, note, ranked_line, token_chips
from lch_lens.plots.explorer.panels import Panel, ShadedRow, rounded
from lch_lens.plots.explorer.scripted_page import Entry, Listing, SearchTerm, write_listing
from lch_lens.plots.markup import joined
from lch_lens.plots.page import BLUE, ORANGE, Html, as_markup, folded
from lch_lens.plots.sweep_figures import map_title, top_by_position

_ABOUT_SCORES = (
    "How far removing it moves the centroid, as a share of the centroid's length. A centroid stands for the linear map "
    "that a span of the model applies to a token. A score has no sign, so it doesn't say whether the neuron helps an "
    "answer."
)
_UNLISTED_SETTINGS = ("tokens", "keep", "n_layers", "toward", "versus")
_PROMPT_KEY = 0


@public
def write_sweep_page(
    path: str | os.PathLike[str],
    result: Attribution,
    *,
    n: int = 20,
    positions: Attribution | None = None,
    interventions: pd.DataFrame | None = None,
) -> None:
    """Write one self-contained page: the sweep's aim, its top neurons, what ablating them does, and the map.

    Args:
        path: The file to write.
        result: What `neuron_attribution` returned.
        n: How many of the top neurons to list.
        positions: The sweep that the map is drawn from. Defaults to `result`, if it kept its positions.
        interventions: A table from `intervene`, to show too. Its neurons are listed, even if they aren't in the top.

    Example:
        >>> lch.plots.write_sweep_page("sweep.html", sweep)
    """
    if positions is None and result.settings.keep == "position":
        positions = result
    ablations = None if interventions is None else _Ablations(interventions)
    score_map = None if positions is None else _ScoreMap(positions)
    if score_map is not None and not score_map.has_several_positions:
        score_map = None
    extras = [extra for extra in (score_map, ablations) if extra is not None]

    neurons = _listed_neurons(result, n, ablations)
    columns = _score_columns(result, neurons)
    for extra in extras:
        columns |= extra.column()
    aim = aim_phrase(result)
    listing = Listing(
        title=f"Neuron sweep of {result.settings.model}" + (f", aimed at {aim}" if aim else ""),
        heading=_heading(result, interventions),
        noun="neuron",
        columns=columns,
        entries=[_entry(result, neuron, score_map, ablations) for neuron in neurons.itertuples()],
        roles=["ranked by its score at"],
        sections=[("", folded("Settings", as_markup(_settings_text(result.settings))))],
    )
    if score_map is not None:
        listing.below_table = score_map.markup(result)
        listing.other_data = score_map.script_data()
        listing.other_scripts = ["score_map"]
    write_listing(path, listing)


def _heading(result: Attribution, interventions: pd.DataFrame | None) -> Html:
    """Return the top of the page: what was found, and on what, toward what and how the sweep was run."""
    settings = result.settings
    if settings.tokens:
        facts = {"Prompt": "".join(settings.tokens)}
    else:
        facts = {"Data": f"{settings.n_examples:,} example{'' if settings.n_examples == 1 else 's'}"}
    other_readouts = {"ones": "nothing: the readout is all ones", "custom": "the readout= that you gave"}
    facts["Aimed at"] = aim_phrase(result) or other_readouts[settings.readout]
    facts["Centroid of"] = settings.span or "each neuron's own MLP"
    facts["Scored"] = f"{positions_phrase(result)}, {_samples_phrase(settings)}"
    finding = Html(f'<p class="finding">{html.escape(sweep_summary(result, interventions))}</p>')
    return joined([finding, definitions(facts)])


def _samples_phrase(settings: Settings) -> str:
    """Return words for the points that a score is the mean over."""
    if not settings.radius:
        return "on the activation alone"
    return f"over {settings.n_samples:,} samples within {settings.radius:g} of the activation"


def _settings_text(settings: Settings) -> str:
    """Return a sweep's recorded settings on one line, less the unset and the `_UNLISTED_SETTINGS`."""
    listed = {name: value for name, value in vars(settings).items() if name not in _UNLISTED_SETTINGS}
    return ", ".join(f"{name} = {value!r}" for name, value in listed.items() if value is not None)


def _listed_neurons(result: Attribution, n: int, ablations: _Ablations | None) -> pd.DataFrame:
    """Return the sweep's rows for its top neurons and for any others that were ablated, the highest score first."""
    top = result.top(n)
    if ablations is None:
        return top
    ablated = result.to_frame().merge(ablations.chosen[["layer", "neuron"]])
    if len(ablated) < len(ablations.chosen):
        raise CentroidError("The sweep has no scores for some neurons of interventions=. Pass this sweep's table.")
    both = pd.concat([top, ablated]).drop_duplicates(["layer", "neuron"])
    return both.sort_values("score", ascending=False, kind="stable")


def _score_columns(result: Attribution, neurons: pd.DataFrame) -> dict[str, str]:
    """Return the names and meanings of the columns that every sweep's table has."""
    n_neurons = sum(len(scores) for scores in result.values())
    about_scores = _ABOUT_SCORES
    if result.settings.span is None:
        about_scores += " Each layer has its own centroid, so layers aren't on one scale."
    if not neurons["exact"].all():
        about_scores += " A score with ≈ is the screen's estimate."
    return {
        "neuron": f"Its layer, and its number there. The table lists {len(neurons):,} of {n_neurons:,} neurons.",
        "score": about_scores,
        "rank": "Its place by score within its own layer, where 1 is the highest.",
    }


def _with_error(figure: str, stderr: float) -> str:
    """Return a figure with its standard error, if it has one."""
    return figure if pd.isna(stderr) else f"{figure} ± {stderr:.2g}"


def _entry(result: Attribution, row: Any, score_map: _ScoreMap | None, ablations: _Ablations | None) -> Entry:
    """Return a neuron's row in the table and its panel, from its row in `Attribution.to_frame`."""
    layer_scores = result[row.layer].numpy()
    score = f"{row.score:.3g}"
    cells = [score if row.exact else f"≈{score}", str(row.rank)]
    terms: list[SearchTerm] = []
    panel = Panel()
    panel.facts.append(
        f"Its score {positions_phrase(result)} is {_with_error(score, row.stderr)}"
        f"{'' if row.exact else ', as the screen estimates it'}. "
        f"That is rank {row.rank:,} of the {len(layer_scores):,} neurons in layer {row.layer}."
    )
    if score_map is not None:
        cell, terms = score_map.describe(row.layer, row.neuron, panel)
        cells.append(cell)
    if ablations is not None:
        cells.append(ablations.describe(row.layer, row.neuron, panel))
    key = f"{row.layer}.{row.neuron}"
    title = f"Among the neurons of layer {row.layer}"
    marker = Series("points", [row.rank], [row.score], name=f"neuron {key}", colour=ORANGE)
    chart = Chart(title, [ranked_line(layer_scores, "the layer"), marker], "rank", "score", height=200, log_x=True)
    panel.sections.append({"title": title, "chart": chart.as_json()})
    return Entry(key, cells, terms, panel)


class _Ablations:
    """What the page says of a table from `intervene`."""

    def __init__(self, table: pd.DataFrame) -> None:
        self._table = table
        self.chosen = table[~table["control"]]
        controls = table["change"][table["control"]]
        self._control_range = (controls.min(), controls.max()) if len(controls) else None
        self._ends = (min(0, table["change"].min()), max(0, table["change"].max()))

    def column(self) -> dict[str, str]:
        """Return the name and the meaning of the column of changes."""
        band = "" if self._control_range is None else " The grey band is their range."
        return {
            "change": f"How {_measure(self._table)} changes when this neuron alone is {_ablated(self._table)}. It is "
            f"empty if that wasn't tried. {controls_summary(self._table)}{band}"
        }

    def describe(self, layer: int, neuron: int, panel: Panel) -> str:
        """Add what ablating a neuron did to its panel, and return its cell in the table."""
        rows = self.chosen[(self.chosen["layer"] == layer) & (self.chosen["neuron"] == neuron)]
        if rows.empty:
            panel.facts.append("It wasn't ablated, so its effect on the output isn't known.")
            return ""
        cell = ""
        for index, row in enumerate(rows.itertuples()):  # Tables of several calls may have been joined.
            own_table = rows.iloc[[index]]
            change = f"{row.change:+.3g}"
            panel.facts.append(
                f"When it is {_ablated(own_table)}, {_measure(own_table)} changes by "
                f"{_with_error(change, row.stderr)}, from {row.before:.3g}."
            )
            colour = BLUE if row.change < 0 else ORANGE  # As in a graph, a blue unit's removal lowers the metric.
            cell += change + meter(row.change, self._ends, colour, band=self._control_range)
        panel.facts.append(controls_summary(self._table))
        return cell


def _ablated(interventions: pd.DataFrame) -> str:
    """Return words for what `intervene` did to one neuron."""
    return ablation_phrase(interventions).replace("their means", "its mean")


def _measure(interventions: pd.DataFrame) -> str:
    """Return the name of what `intervene` measured, if all of these rows agree on it."""
    names = set(interventions.get("measure", ()))
    return names.pop() if len(names) == 1 else "the measure"


class _ScoreMap:
    """What the page says of a sweep that kept each position's scores."""

    def __init__(self, sweep: Attribution) -> None:
        self._sweep = sweep
        self._tokens = sweep.settings.tokens
        self._top_scores, self._top_neurons = top_by_position(sweep)
        self.has_several_positions = len(self._top_scores.columns) > 1

    def column(self) -> dict[str, str]:
        """Return the name and the meaning of the column of top positions."""
        place = "position" if self._tokens is None else "token"
        return {"highest at": f"The {place} at which it scores highest, in the sweep that the map is drawn from."}

    def describe(self, layer: int, neuron: int, panel: Panel) -> tuple[str, list[SearchTerm]]:
        """Add a neuron's scores by position to its panel. Return its cell in the table, and its search terms."""
        scores = self._sweep.kept(layer)[neuron].dropna() if layer in self._sweep else pd.Series()
        if scores.empty:
            return "", []
        best = int(scores.idxmax())
        text = f"It is highest at {self._place(best)}, with {scores[best]:.3g}. These are the map's scores."
        if self._tokens is None:
            chart = Chart(
                "Its score at each position", [Series("line", scores.index, scores)], "position", "score", 160
            )
            panel.sections.append({"title": chart.title, "text": text, "chart": chart.as_json()})
            return str(best), []
        row = ShadedRow(_PROMPT_KEY, scores.reindex(range(len(self._tokens))))
        panel.add_shaded("Its score at each token", text, [row], unsigned=True)
        return token_chips([self._tokens[best]]), self._terms(scores, self._tokens)

    def _terms(self, scores: pd.Series, tokens: list[str]) -> list[SearchTerm]:
        """Return each scored token, weighed so that a search for it ranks the neurons by their scores there."""
        highest_by_token = scores.groupby([tokens[position] for position in scores.index]).max()
        weights = highest_by_token / (self._top_scores.max(axis=None) or 1)
        return [SearchTerm(token, repr(token), round(weight, 3), 0) for token, weight in weights.items()]

    def _place(self, position: int) -> str:
        """Return words for a position, with its token if that is known."""
        return f"position {position}" if self._tokens is None else f"{self._tokens[position]!r} (position {position})"

    def markup(self, result: Attribution) -> Html:
        """Return the map's title, what its cells are, and its place. `result` is the sweep of the page's table."""
        settings = self._sweep.settings
        text = (
            f"A row is a layer. Each cell is scored at its own position, {_samples_phrase(settings)}. The table's "
            f"scores are {positions_phrase(result)}, so the darkest cell can be another neuron's. A dot marks a neuron "
            "of the table."
        )
        is_read_at_each_position = settings.span is None or settings.end_pos in (None, "own")
        if settings.readout == "aimed" and is_read_at_each_position:
            text += (
                " The aim is the same in every cell. In a causal language model, a cell is about whether that answer "
                "would come right after the cell's token, and not after the whole prompt."
            )
        title = Html(f"<h2>{html.escape(map_title(self._sweep))}</h2>")
        return joined([title, note(text), Html('<div id="score-map"></div>')])

    def script_data(self) -> dict[str, object]:
        """Return the JSON of the map, with the last layer first, and of the prompt that the panels shade."""
        rows = [
            {
                "layer": layer,
                "scores": rounded(self._top_scores.loc[layer]),
                "neurons": self._top_neurons.loc[layer].fillna(-1).astype(int).tolist(),
            }
            for layer in reversed(list(self._sweep))
        ]
        columns = [
            {"text": str(position) if self._tokens is None else self._tokens[position], "place": self._place(position)}
            for position in self._top_scores.columns
        ]
        return {"map": {"rows": rows, "columns": columns}, "examples": {_PROMPT_KEY: {"tokens": self._tokens}}}
