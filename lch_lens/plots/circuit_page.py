"""The page of a circuit."""

from __future__ import annotations

import os
from collections.abc import Collection
from typing import Any

import pandas as pd

from lch_lens.calls import public
from lch_lens.circuits import Circuit, Explanation, Reference
from lch_lens.circuits.explaining.promoted_tokens import FAIR_SHARE
from lch_lens.circuits.fitting.report_summary import listed
from lch_lens.errors import CentroidError
from lch_lens.patching.baselines import BASELINES
from lch_lens.plots.circuit_figures import curve_lines
from lch_lens.plots.explorer import Panel, example_of, rounded, row_name, row_order, write_explorer
from lch_lens.plots.page import Html, as_markup, folded

_MEANINGS = {
    "error": ("Error", "is unexplained with only the circuit kept"),
    "remainder": ("Remainder", "is left with the circuit knocked out"),
    "faithfulness": ("Faithfulness", "of the mean behaviour is kept"),
    "knockout": ("Knockout", "of the mean behaviour is removed"),
    "error_share": ("SAEs' errors", "of the mean behaviour is carried by them"),
}
_VALUES = {name: f"its {name.replace('_', ' ')} value" for name in BASELINES} | {"zero": "zero"}
_MOST_IN_MAP = 256


@public
def write_circuit_page(
    path: str | os.PathLike[str], circuit: Circuit, explanation: Explanation, *, reference: Reference | None = None
) -> None:
    """Write one self-contained page: the behaviour, the circuit's figures, a graph to explore, and its curve.

    Args:
        path: The file to write.
        circuit: A circuit of units or of edges.
        explanation: What `circuit.explain(model, task)` returned.
        reference: The model's `circuits.Reference`, to show each neuron's and latent's usual range and top examples.

    Example:
        >>> lch.plots.write_circuit_page("circuit.html", circuit, explanation)
    """
    is_usable = isinstance(circuit, Circuit) and isinstance(explanation, Explanation) and explanation._shown
    if not is_usable or len(explanation.edges if "edges" in circuit.units else explanation.places) != len(circuit):
        raise CentroidError("The page needs a path, a circuit, and what that circuit's explain(model, task) returned.")
    if reference is not None and circuit.model not in (None, reference._means.model):
        raise CentroidError(f"This reference is of {reference._means.model}, not {circuit.model}. Pass that model's.")
    seen: Any = explanation._shown
    tokens = dict(zip(explanation.effect_map["position"], explanation.effect_map["token"], strict=True))
    # A node that has no effect in the example that is shown gets a column of its own.
    columns = explanation.places["position"].map({own: i for i, own in enumerate(tokens)}).fillna(len(tokens))
    nodes = explanation.nodes.assign(column=columns.astype(int), disagrees=False)
    nodes["unsure"] = nodes["effect"].abs() < 2 * nodes["stderr"]
    texts = {explanation._shown_index: seen.tokens}
    texts |= dict(zip(explanation.examples["example"], explanation.examples["tokens"], strict=True))
    more: dict[str, Any] = {}
    sections: list[tuple[str, Any]] = []
    if (curve := circuit.curve) is not None:
        more["curve"] = {"sizes": curve["size"].tolist(), "lines": [_line(curve, *own) for own in curve_lines(curve)]}
        sections.append(("Smaller circuits", Html('<div id="curve"></div>')))
    if seen.grid or len(tokens) <= _MOST_IN_MAP:
        layers = sorted(
            explanation.effect_map.reindex(columns=["kind", "layer", "site", "effect"]).groupby(
                ["kind", "layer", "site"], dropna=False
            ),
            key=lambda own: -row_order(*own[0]),
        )
        more["map"] = [
            {"name": row_name(*key) + " error" * (key[0] == "error"), "values": rounded(own["effect"])}
            for key, own in layers
        ]
        more["mapColumns"] = list(tokens.values())
        sections.append(
            ("The effects of all units, by layer and position", Html('<div id="map" class="scrolls"></div>'))
        )
    method = (
        "Each node lies over the token where it matters most in the prompt above. Prompts of several lengths are lined "
        f"up at their ends in the map. Examples and the map come from {explanation.n_examples} examples, and edges "
        f"from {explanation.n_edge_examples}. An edge marked ≈ is a first-order estimate."
    )
    tables = {"Every unit": circuit.to_frame().dropna(axis="columns", how="all"), "The curve": curve}
    sections += [
        ("Method", method),
        *(("", folded(name, as_markup(own))) for name, own in tables.items() if own is not None),
    ]
    baseline = circuit.baseline or explanation._baseline
    facts = {
        "Circuit": f"{len(circuit):,} of its {listed(circuit.units)}. One that is removed takes {_VALUES[baseline]}"
    }
    if explanation._baseline != baseline:
        facts["Graph"] = f"For the graph's effects and the map, it takes {_VALUES[explanation._baseline]} instead"
    write_explorer(
        path,
        f"How {circuit.model or 'the model'} "
        + (
            f"chooses {seen.toward}" + f" over {seen.versus}" * bool(seen.versus)
            if seen.toward
            else "makes its prediction"
        ),
        seen,
        facts=facts,
        figures=_figures(circuit),
        note=_note(circuit),
        nodes=nodes,
        edges=explanation.edges,
        panels=[
            *_panels(nodes, explanation, reference, circuit._provenance.counts),
            Panel(["Choose a node in the graph, or one of those below."]),
        ],
        columns=[*tokens.values(), *["(others)"] * bool((columns == len(tokens)).any())],
        examples={index: example_of(own, explanation._pictures.get(index)) for index, own in texts.items()},
        shown=explanation._shown_index,
        more=more,
        sections=sections,
    )


def _line(curve: pd.DataFrame, column: str, name: str, colour: str, dash: str) -> dict[str, Any]:
    ends = {end: rounded(curve[f"{column}_{end}"]) for end in ("low", "high") if f"{column}_{end}" in curve}
    return {"name": name, "colour": colour, "dash": dash, "values": rounded(curve[column]), **ends}


def _figures(circuit: Circuit) -> list[tuple[str, str, str]]:
    found = []
    for figure, (name, meaning) in _MEANINGS.items() if circuit.report else ():
        low, high = rounded(circuit.report.intervals.get(figure, (None, None)) if circuit.report else ())
        if pd.notna(value := getattr(circuit.report, figure)):
            found.append(
                (name, f"{value:.0%}", meaning + ("" if None in (low, high) else f" ({low:.0%} to {high:.0%})"))
            )
    return found


def _note(circuit: Circuit) -> str:
    if (report := circuit.report) is None or circuit.curve is None:
        return "This circuit has no report. Its evaluate method tests it."
    return (
        f"These are shares of the behaviour on {report.n_examples} {'held-out' if report.held_out else 'fitted'} "
        f"examples, with 95% intervals. Random units have an error of {circuit.curve['random_error'].iloc[-1]:.0%}. "
        "Over 100% means overshooting: the metric moved further than between the whole model and none of it."
    )


def _panels(
    nodes: pd.DataFrame, explanation: Explanation, reference: Reference | None, keys: Collection[str]
) -> list[Panel]:
    panels = [Panel() for _ in nodes.index]
    for panel, own in zip(panels, nodes.itertuples(), strict=True):
        verdict = (
            "that is within its error" if own.unsure else f"it {'helps' if own.effect > 0 else 'hinders'} the behaviour"
        )
        error = "" if pd.isna(own.stderr) else f" ± {own.stderr:.2g}: {verdict}"
        panel.facts += [] if pd.isna(own.effect) else [f"Its effect is {own.effect:+.3g}{error}."]
    for neuron in () if reference is None else reference._described(nodes, keys or reference._ranges).itertuples():
        panels[neuron.unit].add_meaning(neuron, reference.description if reference else "")
    for unit, own in explanation.tokens[explanation.tokens["direct"] >= FAIR_SHARE].groupby("unit"):
        panels[unit].add_promoted(own)
    for unit, own in explanation.attention.groupby("unit"):
        rows = [
            {"example": row.example, "values": [round(w, 3) for w in row.weights], "marked": row.query, "caption": ""}
            for row in own.itertuples()
        ]
        panels[unit].add("Where it attends, from the marked token", rows=rows, attention=True)
    for unit, own in explanation.examples.groupby("unit"):
        rows = [
            {"example": row.example, "values": rounded(row.effects), "caption": f"{row.effect:+.2f}"}
            for row in own.itertuples()
        ]
        panels[unit].add("Where it matters most", rows=rows)
    return panels
