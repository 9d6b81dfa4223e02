"""The sentences of `Circuit.summary`: what a circuit is, and how well it does."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pandas as pd

from lch_lens.circuits.fitting.report import Report
from lch_lens.circuits.interventions.damage import SideEffects
from lch_lens.circuits.unit_tables import kinds_in
from lch_lens.patching.kinds import KINDS


def _noun(kind: str) -> str:
    """Return what a sentence calls one unit of a kind, or one edge."""
    return "edge" if kind == "edges" else KINDS[kind].noun


def kinds_in_words(kinds: Sequence[str]) -> str:
    """Return kinds of unit as a phrase, such as "heads, latents and SAE errors"."""
    *others, last = ["SAE errors" if kind == "error" else f"{_noun(kind)}s" for kind in kinds]
    return f"{', '.join(others)} and {last}" if others else last


def circuit_summary(
    table: pd.DataFrame,
    kinds: Sequence[str],
    layers: Sequence[int] | None,
    report: Report | None,
    curve: pd.DataFrame | None,
    target: str | None,
) -> str:
    """Return what a circuit consists of and, if `find` tested it, how well it does beside random units.

    Args:
        kinds: The kinds of unit that it was chosen from.
        layers: The layers that it was chosen from, or None for all.
        curve: Its curve, whose last row says how as many random units do.
        target: The name of the target that it was found for, if any.
    """
    counts = kinds_in(table).value_counts()
    contents = " and ".join(_with_count(count, _noun(kind)) for kind, count in counts.items())
    if report is None or curve is None:
        return f"Circuit of {contents}"

    at_full_size = curve.iloc[-1]
    examples = _with_count(report.n_examples, "held-out example" if report.held_out else "fitted example")
    where = _scope_in_words(layers, target)
    sentences = [
        f"With only {contents} kept, of all the {kinds_in_words(kinds)}{where}, {_percentage(report, 'error')} of the "
        f"behaviour is unexplained on {examples}; with as many random units, {at_full_size['random_error']:.0%}."
    ]
    if not pd.isna(report.remainder):
        sentences.append(
            f"Knocking the circuit out leaves {_percentage(report, 'remainder')} of it; knocking out random units "
            f"leaves {at_full_size['random_remainder']:.0%}."
        )
    elif not pd.isna(report.knockout):  # A file of version 1 has no remainder.
        sentences.append(f"Knocking the circuit out removes {report.knockout:.0%} of the behaviour.")
    sentences += _further_findings(report)
    shows_an_interval = any("% to " in sentence for sentence in sentences)
    if shows_an_interval:
        sentences.append("Brackets hold 95% intervals.")
    if not report.held_out:
        sentences.append("Nothing was held out, so these figures flatter the circuit.")
    return " ".join(sentences)


def _further_findings(report: Report) -> list[str]:
    """Return a sentence on each of the figures that only some reports have."""
    sentences = []
    if report.probability is not None:
        before, after = report.probability
        sentences.append(f"The knockout takes the answer's probability from {before:.1%} to {after:.1%}.")
    if report.error_share is not None:
        sentences.append(f"The SAEs' errors carry {_percentage(report, 'error_share')} of the behaviour.")
    if report.under_means is not None:
        sentences.append(_knockout_under_means(report, report.under_means))
    if report.side_effects is not None:
        side_effects = report.side_effects
        sentences.append(
            f"On {side_effects.data}, knockout(model) has a KL divergence of {side_effects.kl:.2g} nats"
            f"{kl_interval(side_effects)}, and changes {side_effects.top_changed:.0%} of {side_effects.n_tokens:,} top "
            "predictions."
        )
    elif report.why_no_side_effects is not None:
        sentences.append(f"Side effects weren't measured, because {report.why_no_side_effects}.")
    return sentences


def kl_interval(side_effects: SideEffects) -> str:
    """Return the KL divergence's interval in brackets after a space, or nothing if it has none."""
    low, high = side_effects.intervals["kl"]
    return f" ({low:.2g} to {high:.2g})" if np.isfinite([low, high]).all() else ""


def _scope_in_words(layers: Sequence[int] | None, target: str | None) -> str:
    """Return what follows "all the neurons" in a summary, such as " in layers 2, 3 before neuron 5.17"."""
    in_layers = "" if layers is None else f" in layers {', '.join(map(str, layers))}"
    return in_layers if target is None else f"{in_layers} before {target}"


def _with_count(count: int, noun: str) -> str:
    """Return a phrase such as "1 head" or "1,200 neurons", given the noun in the singular."""
    return f"{count:,} {noun}s" if count > 1 else f"{count:,} {noun}"


def _percentage(report: Report, figure: str) -> str:
    """Return a field of a report, such as "error", as a percentage for the summary, with its interval if finite."""
    value = f"{getattr(report, figure):.0%}"
    interval = np.array(report.intervals.get(figure, (np.nan, np.nan)), float)
    if not np.isfinite(interval).all():
        return value
    low, high = interval
    return f"{value} ({low:.0%} to {high:.0%})"


def _knockout_under_means(report: Report, under_means: Report) -> str:
    """Return the sentences that say what `knockout` does when it has no counterfactuals, and so uses the means.

    The two baselines have different gaps, so shares of them can't be compared. The metric's own units are used instead.
    """
    start = "That is against counterfactuals. Without them, knockout(model) puts the units at their means, which"
    change_under_means = -under_means.knockout * under_means.gap
    change_under_counterfactuals = -report.knockout * report.gap
    if np.isfinite([change_under_means, change_under_counterfactuals]).all():
        return (
            f"{start} changes the metric by {change_under_means:+.3g} in place of {change_under_counterfactuals:+.3g}."
        )
    return f"{start} leaves {under_means.remainder:.0%} of the behaviour against those."
