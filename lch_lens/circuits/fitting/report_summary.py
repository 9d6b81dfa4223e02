"""A circuit's result, in sentences."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pandas as pd

from lch_lens.circuits.fitting.report import Report
from lch_lens.circuits.unit_tables import kinds_in
from lch_lens.patching.kinds import KINDS


def _noun(kind: str) -> str:
    """Return what a sentence calls one unit of a kind, or one edge."""
    return "edge" if kind == "edges" else KINDS[kind].noun


def listed(kinds: Sequence[str]) -> str:
    """Return some kinds of unit, as a sentence has them."""
    *others, last = ["SAE errors" if kind == "error" else f"{_noun(kind)}s" for kind in kinds]
    return f"{', '.join(others)} and {last}" if others else last


def summary_of(
    table: pd.DataFrame,
    kinds: Sequence[str],
    layers: Sequence[int] | None,
    report: Report | None,
    curve: pd.DataFrame | None,
) -> str:
    """Return what a circuit is and, if it was tested, how well it does."""
    counts = kinds_in(table).value_counts()
    parts = " and ".join(f"{n:,} {_noun(kind)}{'s' * (n > 1)}" for kind, n in counts.items())
    if report is None or curve is None:
        return f"Circuit of {parts}"

    def share(figure: str) -> str:
        low, high = ends = np.array(report.intervals.get(figure, (None, None)), float)
        return f"{getattr(report, figure):.0%}" + f" ({low:.0%} to {high:.0%})" * bool(np.isfinite(ends).all())

    last, n = curve.iloc[-1], report.n_examples
    examples = f"{n:,} {'held-out' if report.held_out else 'fitted'} example" + "s" * (n > 1)
    where = "" if layers is None else f" in layers {', '.join(map(str, layers))}"
    text = f"With only {parts} kept, of all the {listed(kinds)}{where}, {share('error')} of the behaviour is "
    text += f"unexplained on {examples}; with as many random units, {last['random_error']:.0%}."
    if not pd.isna(report.remainder):
        text += f" Knocking the circuit out leaves {share('remainder')} of it; knocking out random units leaves "
        text += f"{last['random_remainder']:.0%}."
    elif not pd.isna(report.knockout):
        text += f" Knocking the circuit out removes {report.knockout:.0%} of the behaviour."
    if report.error_share is not None:
        text += f" The SAEs' errors carry {share('error_share')} of the behaviour."
    if report.under_means is not None:
        text += _under_means(report, report.under_means)
    text += " Brackets hold 95% intervals." * ("% to " in text)
    return text + ("" if report.held_out else " Nothing was held out, so these figures flatter the circuit.")


def _under_means(report: Report, under_means: Report) -> str:
    """Return what a knockout without counterfactuals does. The two gaps differ, so it is in the metric's own units."""
    text = " That is against counterfactuals. Without them, knockout(model) puts the units at their means, which"
    change, counterfactual_change = (-each.knockout * each.gap for each in (under_means, report))
    if np.isfinite([change, counterfactual_change]).all():
        return f"{text} changes the metric by {change:+.3g} in place of {counterfactual_change:+.3g}."
    return f"{text} leaves {under_means.remainder:.0%} of the behaviour against those."
