"""The page of a circuit."""

from __future__ import annotations

import html
import os
from typing import NamedTuple

import pandas as pd

from lch_lens.calls import public
from lch_lens.circuits import Circuit, Explanation, Reference
from lch_lens.circuits.fitting.report_summary import kinds_in_words, kl_interval
from lch_lens.circuits.table_origin import ORIGIN_COLUMN
from lch_lens.errors import CentroidError
from lch_lens.patching.baselines import BASELINES
from lch_lens.plots.circuit_figures import CurveLine, curve_lines, side_effect_lines
from lch_lens.plots.explorer.circuit_items import circuit_columns, circuit_links, circuit_nodes, effect_source
from lch_lens.plots.explorer.drawn_items import row_name, row_order
from lch_lens.plots.explorer.explorer_page import Explorer, PageExample, write_explorer
from lch_lens.plots.explorer.figure_wording import Wording, answer_in_words, metric_in_words
from lch_lens.plots.explorer.panels import rounded
from lch_lens.plots.page import Html, Section, as_markup, folded, with_line_breaks_shown
from lch_lens.tasks.displayed_example import DisplayedExample

_HEADLINES = {
    "error": ("Error", "is unexplained with only the circuit kept"),
    "remainder": ("Remainder", "is left with the circuit knocked out"),
    "faithfulness": ("Faithfulness", "of the mean behaviour is kept"),
    "knockout": ("Knockout", "of the mean behaviour is removed"),
    "error_share": ("SAEs' errors", "of the mean behaviour is carried by them"),
}
"""For each number of a `Report`, its name on the page and the words that follow its value."""
_BASELINE_PHRASES = {name: f"its {name.replace('_', ' ')} value" for name in BASELINES} | {"zero": "zero"}
_MOST_TOKENS_IN_MAP = 256
_LEGEND = (
    "Each node lies over the token where it matters most in the prompt above. Heads have square corners.",
    "Blue helps the behaviour, and orange hinders it. The deeper the shade, the larger the effect. What is too "
    "uncertain to say has no colour.",
)
_MEASURING_LINE = "circuits.Circuit(circuit.to_frame().loc[ROWS]).evaluate(model, task).knockout"


class _Headline(NamedTuple):
    """One of the large numbers at the top of the page."""

    name: str
    value: str
    meaning: str


@public
def write_circuit_page(
    path: str | os.PathLike[str], circuit: Circuit, explanation: Explanation, *, reference: Reference | None = None
) -> None:
    """Write one self-contained page: the behaviour, the circuit's results, a graph to explore, and its curve.

    Args:
        path: The file to write.
        circuit: A circuit of units or of edges.
        explanation: What `circuit.explain(model, task)` returned.
        reference: The model's `circuits.Reference`, to show each neuron's and latent's usual range and top examples.

    Example:
        >>> lch.plots.write_circuit_page("circuit.html", circuit, explanation)
    """
    prompt = _prompt_of_matching_explanation(circuit, explanation)
    if reference is not None and circuit.model not in (None, reference._means.model):
        raise CentroidError(f"This reference is of {reference._means.model}, not {circuit.model}. Pass that model's.")
    wording = Wording.of(prompt, [*explanation.nodes["effect"], *explanation.edges["effect"]])
    examples = _page_examples(explanation, prompt)
    columns, column_of_node = circuit_columns(explanation, prompt)

    charts: dict[str, object] = {}
    sections: list[Section] = []
    if circuit.curve is not None:
        lines = [_line_data(circuit.curve, line) for line in curve_lines(circuit.curve)]
        charts["curve"] = {"sizes": circuit.curve["size"].tolist(), "lines": lines}
        if kl_lines := [_line_data(circuit.curve, line) for line in side_effect_lines(circuit.curve)]:
            charts["klCurve"] = {"sizes": circuit.curve["size"].tolist(), "lines": kl_lines, "inNats": True}
        sections.append(("Smaller circuits", Html('<div id="curve"></div>')))
    if prompt.grid or len(prompt.tokens) <= _MOST_TOKENS_IN_MAP:
        map_columns = [column._asdict() for column in columns if column.position is not None]
        charts["map"] = {"rows": _map_rows(explanation, wording), "columns": map_columns}
        sections.append(("The effects of all units, by layer and position", _map_markup(explanation, wording)))

    explorer = Explorer(
        title=_title(circuit, prompt),
        heading=_heading(circuit, explanation, prompt, examples[explanation._example_index]),
        legend=_LEGEND,
        examples=examples,
        prompt_key=explanation._example_index,
        grid=prompt.grid,
        columns=columns,
        nodes=circuit_nodes(circuit, explanation, reference, column_of_node, wording),
        edges=circuit_links(explanation, wording),
        measuring_line=_MEASURING_LINE,
        other_data=charts,
        sections=[*sections, *_method_and_tables(circuit, explanation)],
    )
    write_explorer(path, explorer)


def _prompt_of_matching_explanation(circuit: Circuit, explanation: Explanation) -> DisplayedExample:
    """Return the example that an explanation shows. Refuse one whose number of units or edges isn't the circuit's."""
    if isinstance(circuit, Circuit) and isinstance(explanation, Explanation) and explanation._example:
        explained_rows = explanation.edges if "edges" in circuit.units else explanation.places
        if len(explained_rows) == len(circuit):
            return explanation._example
    raise CentroidError("The page needs a path, a circuit, and what that circuit's explain(model, task) returned.")


def _title(circuit: Circuit, prompt: DisplayedExample) -> str:
    """Return a title such as "How gpt2 chooses ' are' over ' is'"."""
    model = circuit.model or "the model"
    if prompt.target is not None:
        return f"What drives {prompt.target} in {model}"
    if not prompt.toward:
        return f"How {model} makes its prediction"
    if not prompt.versus:
        return f"How {model} chooses {prompt.toward}"
    return f"How {model} chooses {prompt.toward} over {prompt.versus}"


def _page_examples(explanation: Explanation, prompt: DisplayedExample) -> dict[int, PageExample]:
    """Return the example that heads the page and each unit's top examples, by their numbers in the task."""
    tokens_by_example = {explanation._example_index: prompt.tokens}
    tokens_by_example.update(zip(explanation.examples["example"], explanation.examples["tokens"], strict=True))
    return {
        example: PageExample(tokens, explanation._pictures.get(example))
        for example, tokens in tokens_by_example.items()
    }


def _heading(circuit: Circuit, explanation: Explanation, prompt: DisplayedExample, example: PageExample) -> Html:
    """Return the top of the page: the prompt or its picture, the answers, the metric, and the circuit's results."""
    texts = {
        "Prompt": "".join(prompt.tokens),
        "Counterfactual": prompt.counterfactual,
        "Answer": answer_in_words(prompt),
        "Metric": metric_in_words(prompt),
        **_baseline_facts(circuit, explanation),
    }
    cells = {name: html.escape(with_line_breaks_shown(text)) for name, text in texts.items() if text}
    if example.picture is not None:
        cells["Prompt"] = f'<img src="{example.picture_url()}" alt="the input">'
    entries = "".join(f"<dt>{name}</dt><dd>{cell}</dd>" for name, cell in cells.items())
    boxes = ""
    for headline in _headlines(circuit):
        name, value, meaning = map(html.escape, headline)
        boxes += f"<div>{name}<br><strong>{value}</strong><small>{meaning}</small></div>"
    return Html(
        f'<dl class="behaviour">{entries}</dl><div class="figures">{boxes}</div>'
        f'<p class="note">{html.escape(_note_on_headlines(circuit))}</p><h2>The graph</h2>'
    )


def _baseline_facts(circuit: Circuit, explanation: Explanation) -> dict[str, str]:
    """Return a line on the circuit's size and baseline, and another if the explanation used a different baseline."""
    baseline = circuit.baseline or explanation._baseline
    size = f"{len(circuit):,} of its {kinds_in_words(circuit.units)}"
    facts = {"Circuit": f"{size}. One that is removed takes {_BASELINE_PHRASES[baseline]}"}
    if explanation._baseline != baseline:
        graph_baseline = _BASELINE_PHRASES[explanation._baseline]
        facts["Graph"] = f"For the graph's effects and the map, it takes {graph_baseline} instead"
    return facts


def _headlines(circuit: Circuit) -> list[_Headline]:
    """Return the percentages for the top of the page, such as error and faithfulness, each with any finite interval."""
    if circuit.report is None:
        return []
    headlines = []
    for field, (name, meaning) in _HEADLINES.items():
        value = getattr(circuit.report, field)
        if pd.isna(value):
            continue
        low, high = rounded(circuit.report.intervals.get(field, (None, None)))
        interval = "" if low is None or high is None else f" ({low:.0%} to {high:.0%})"
        headlines.append(_Headline(name, f"{value:.0%}", meaning + interval))
    if circuit.report.probability is not None:
        before, after = circuit.report.probability
        headlines.append(
            _Headline("Probability", f"{after:.1%}", f"is left to the answer by the knockout, of {before:.1%}")
        )
    side_effects = circuit.report.side_effects
    if side_effects is not None:
        meaning = f"nats of KL divergence from the knockout, on {side_effects.data}{kl_interval(side_effects)}"
        headlines.append(_Headline("Side effects", f"{side_effects.kl:.2g}", meaning))
    return headlines


def _note_on_headlines(circuit: Circuit) -> str:
    """Return the note under the page's percentages: what they were measured on, and how random units compare."""
    report = circuit.report
    if report is None or circuit.curve is None:
        return "Only a circuit from find has figures here. For this one's, print circuit.evaluate(model, task)."
    reason = report.why_no_side_effects
    unmeasured = "" if reason is None else f" Side effects weren't measured, because {reason}."
    return (
        f"The shares of the behaviour are from {report.n_examples} {'held-out' if report.held_out else 'fitted'} "
        f"examples, with 95% intervals. Random units have an error of {circuit.curve['random_error'].iloc[-1]:.0%}. "
        "Over 100% means overshooting: the metric moved further than between the whole model and none of it."
        + unmeasured
    )


def _line_data(curve: pd.DataFrame, line: CurveLine) -> dict[str, object]:
    """Return the JSON by which the page draws one line of results by circuit size, with any intervals."""
    data: dict[str, object] = {"name": line.name, "colour": line.colour, "dash": line.dash}
    data["values"] = rounded(curve[line.column])
    for end in ("low", "high"):
        if f"{line.column}_{end}" in curve:
            data[end] = rounded(curve[f"{line.column}_{end}"])
    return data


def _map_rows(explanation: Explanation, wording: Wording) -> list[dict[str, object]]:
    """Return the JSON of the map of effects: values by position for each layer and kind, the last layer first."""
    effects = explanation.effect_map if explanation._example_map is None else explanation._example_map
    table = effects.reindex(columns=["kind", "layer", "site", "effect"])  # Only SAEs have a site.
    effects_by_row = dict(list(table.groupby(["kind", "layer", "site"], dropna=False)["effect"]))
    rows: list[dict[str, object]] = []
    for key in sorted(effects_by_row, key=lambda key: -row_order(*key)):
        kind, layer, site = key
        suffix = " error" if kind == "error" else ""
        values = rounded(wording.without_noise(effects_by_row[key]))
        rows.append({"name": row_name(kind, layer, site) + suffix, "values": values})
    return rows


def _map_markup(explanation: Explanation, wording: Wording) -> Html:
    """Return the place of the map, after a sentence on what its shades are, and which prompts they come from."""
    if explanation._example_map is None:
        examples = f"It is the mean over {explanation.n_examples} examples, over the positions of the prompt above."
    else:
        examples = "The prompts differ in length, so this is of the prompt above alone."
    note = (
        f"When all units are removed together, {wording.metric} falls. A cell is the share of that fall which "
        f"integrated gradients give to one layer's units at one position. {examples}"
    )
    return Html(f'<p class="note">{html.escape(note)}</p><div id="map"></div>')


def _method_and_tables(circuit: Circuit, explanation: Explanation) -> list[Section]:
    """Return the page's last sections: how the graph was made, and the circuit's tables, folded away."""
    method = (
        f"The panels draw on {explanation.n_examples} examples, and the edges on "
        f"{explanation.n_edge_examples}. An edge is cut by showing its target alone the source's removed value. "
        f"A ± is a standard error over the examples. In the table of units, “effect” is {effect_source(circuit)}."
    )
    units = circuit.to_frame().drop(columns=ORIGIN_COLUMN).dropna(axis="columns", how="all")
    sections: list[Section] = [("Method", method), ("", folded("Every unit", as_markup(units)))]
    if circuit.curve is not None:
        sections.append(("", folded("The curve", as_markup(circuit.curve))))
    return sections
