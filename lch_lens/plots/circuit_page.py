"""The page of a circuit."""

from __future__ import annotations

import os

import pandas as pd

from lch_lens.calls import public
from lch_lens.circuits import Circuit, Explanation, Reference
from lch_lens.circuits.explaining.promoted_tokens import SMALLEST_DIRECT_SHARE
from lch_lens.circuits.fitting.report_summary import kinds_in_words
from lch_lens.circuits.table_origin import ORIGIN_COLUMN
from lch_lens.errors import CentroidError
from lch_lens.patching.baselines import BASELINES
from lch_lens.plots.circuit_figures import CurveLine, curve_lines
from lch_lens.plots.explorer import Explorer, Headline, PageExample, row_name, row_order, write_explorer
from lch_lens.plots.page import Html, Section, as_markup, folded
from lch_lens.plots.panels import AttentionRow, EffectRow, Panel, rounded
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
    tokens = dict(zip(explanation.effect_map["position"], explanation.effect_map["token"], strict=True))
    nodes = _placed_nodes(explanation, positions=list(tokens))
    columns = list(tokens.values())
    if (nodes["column"] == len(tokens)).any():
        columns.append("(others)")

    charts: dict[str, object] = {}
    sections: list[Section] = []
    if circuit.curve is not None:
        lines = [_line_data(circuit.curve, line) for line in curve_lines(circuit.curve)]
        charts["curve"] = {"sizes": circuit.curve["size"].tolist(), "lines": lines}
        sections.append(("Smaller circuits", Html('<div id="curve"></div>')))
    if prompt.grid or len(tokens) <= _MOST_TOKENS_IN_MAP:
        charts["map"] = _map_data(explanation)
        charts["mapColumns"] = list(tokens.values())
        heading = "The effects of all units, by layer and position"
        sections.append((heading, Html('<div id="map" class="scrolls"></div>')))

    logits_panel = Panel(["Choose a node in the graph, or one of those below."])
    explorer = Explorer(
        title=_title(circuit, prompt),
        prompt=prompt,
        prompt_key=explanation._example_index,
        examples=_page_examples(explanation, prompt),
        facts=_baseline_facts(circuit, explanation),
        headlines=_headlines(circuit),
        note=_note_on_headlines(circuit),
        nodes=nodes,
        edges=explanation.edges,
        panels=[*_node_panels(nodes, circuit, explanation, reference), logits_panel],
        columns=columns,
        charts=charts,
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
    if not prompt.toward:
        return f"How {model} makes its prediction"
    if not prompt.versus:
        return f"How {model} chooses {prompt.toward}"
    return f"How {model} chooses {prompt.toward} over {prompt.versus}"


def _placed_nodes(explanation: Explanation, positions: list[int]) -> pd.DataFrame:
    """Return the graph's nodes, each with the `column` of the token where it matters most, for the page to draw.

    A node with no effect in the example shown goes in one more column, after those of `positions`. A node is `unsure`
    if its effect is within two standard errors of zero.
    """
    column_of_position = {position: column for column, position in enumerate(positions)}
    columns = explanation.places["position"].map(column_of_position).fillna(len(positions)).astype(int)
    is_within_error = explanation.nodes["effect"].abs() < 2 * explanation.nodes["stderr"]
    return explanation.nodes.assign(column=columns, disagrees=False, unsure=is_within_error)


def _page_examples(explanation: Explanation, prompt: DisplayedExample) -> dict[int, PageExample]:
    """Return the example that heads the page and each unit's top examples, by their numbers in the task."""
    tokens_by_example = {explanation._example_index: prompt.tokens}
    tokens_by_example.update(zip(explanation.examples["example"], explanation.examples["tokens"], strict=True))
    return {
        example: PageExample(tokens, explanation._pictures.get(example))
        for example, tokens in tokens_by_example.items()
    }


def _baseline_facts(circuit: Circuit, explanation: Explanation) -> dict[str, str]:
    """Return a line on the circuit's size and baseline, and another if the explanation used a different baseline."""
    baseline = circuit.baseline or explanation._baseline
    size = f"{len(circuit):,} of its {kinds_in_words(circuit.units)}"
    facts = {"Circuit": f"{size}. One that is removed takes {_BASELINE_PHRASES[baseline]}"}
    if explanation._baseline != baseline:
        graph_baseline = _BASELINE_PHRASES[explanation._baseline]
        facts["Graph"] = f"For the graph's effects and the map, it takes {graph_baseline} instead"
    return facts


def _headlines(circuit: Circuit) -> list[Headline]:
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
        headlines.append(Headline(name, f"{value:.0%}", meaning + interval))
    return headlines


def _note_on_headlines(circuit: Circuit) -> str:
    """Return the note under the page's percentages: what they were measured on, and how random units compare."""
    report = circuit.report
    if report is None or circuit.curve is None:
        return "Only a circuit from find has figures here. For this one's, print circuit.evaluate(model, task)."
    return (
        f"These are shares of the behaviour on {report.n_examples} {'held-out' if report.held_out else 'fitted'} "
        f"examples, with 95% intervals. Random units have an error of {circuit.curve['random_error'].iloc[-1]:.0%}. "
        "Over 100% means overshooting: the metric moved further than between the whole model and none of it."
    )


def _line_data(curve: pd.DataFrame, line: CurveLine) -> dict[str, object]:
    """Return the JSON by which the page draws one line of results by circuit size, with any intervals."""
    data: dict[str, object] = {"name": line.name, "colour": line.colour, "dash": line.dash}
    data["values"] = rounded(curve[line.column])
    for end in ("low", "high"):
        if f"{line.column}_{end}" in curve:
            data[end] = rounded(curve[f"{line.column}_{end}"])
    return data


def _map_data(explanation: Explanation) -> list[dict[str, object]]:
    """Return the JSON of the map of effects: values by position for each layer and kind, the last layer first."""
    table = explanation.effect_map.reindex(columns=["kind", "layer", "site", "effect"])  # Only SAEs have a site.
    effects_by_row = dict(list(table.groupby(["kind", "layer", "site"], dropna=False)["effect"]))
    rows: list[dict[str, object]] = []
    for key in sorted(effects_by_row, key=lambda key: -row_order(*key)):
        kind, layer, site = key
        suffix = " error" if kind == "error" else ""
        rows.append({"name": row_name(kind, layer, site) + suffix, "values": rounded(effects_by_row[key])})
    return rows


def _method_and_tables(circuit: Circuit, explanation: Explanation) -> list[Section]:
    """Return the page's last sections: how the graph was made, and the circuit's tables, folded away."""
    method = (
        "Each node lies over the token where it matters most in the prompt above. Prompts of several lengths are lined "
        f"up at their ends in the map. Examples and the map come from {explanation.n_examples} examples, and edges "
        f"from {explanation.n_edge_examples}. An edge marked ≈ is a first-order estimate."
    )
    units = circuit.to_frame().drop(columns=ORIGIN_COLUMN).dropna(axis="columns", how="all")
    sections: list[Section] = [("Method", method), ("", folded("Every unit", as_markup(units)))]
    if circuit.curve is not None:
        sections.append(("", folded("The curve", as_markup(circuit.curve))))
    return sections


def _node_panels(
    nodes: pd.DataFrame, circuit: Circuit, explanation: Explanation, reference: Reference | None
) -> list[Panel]:
    """Return each node's panel: its effect, what it fires on and promotes or where it attends, and where it matters."""
    panels = [Panel(_effect_facts(node.effect, node.stderr, is_unsure=node.unsure)) for node in nodes.itertuples()]
    if reference is not None:
        unit_keys = circuit._provenance.counts or reference._ranges  # A circuit made by hand has none of its own.
        for meaning in reference._ranges_and_examples(nodes, unit_keys).itertuples():
            panels[meaning.unit].add_meaning(meaning, reference.description)
    # Promoted tokens are noise for a neuron that acts mostly through later layers.
    acts_directly = explanation.tokens["direct"] >= SMALLEST_DIRECT_SHARE
    for unit, tokens in explanation.tokens[acts_directly].groupby("unit"):
        panels[unit].add_promoted(tokens)
    for unit, patterns in explanation.attention.groupby("unit"):
        panels[unit].add_attention(AttentionRow(row.example, row.query, row.weights) for row in patterns.itertuples())
    for unit, examples in explanation.examples.groupby("unit"):
        rows = [EffectRow(row.example, row.effects, f"{row.effect:+.2f}") for row in examples.itertuples()]
        panels[unit].add_effects("Where it matters most", rows)
    return panels


def _effect_facts(effect: float, stderr: float, *, is_unsure: bool) -> list[str]:
    """Return a sentence on a node's effect, if known. With a standard error, it says if the node helps or hinders."""
    if pd.isna(effect):
        return []
    if pd.isna(stderr):
        return [f"Its effect is {effect:+.3g}."]
    direction = "helps" if effect > 0 else "hinders"
    verdict = "that is within its error" if is_unsure else f"it {direction} the behaviour"
    return [f"Its effect is {effect:+.3g} ± {stderr:.2g}: {verdict}."]
