"""A sweep's outcome in words, for its page and the terminal."""

from __future__ import annotations

import pandas as pd

from lch_lens.attribution.sweep_result import Attribution


def sweep_summary(result: Attribution, interventions: pd.DataFrame | None = None) -> str:
    """Return which neuron scores highest, and which of the ablated ones matters most."""
    best, count = next(result.top(1).itertuples()), sum(map(len, result.values()))
    text = (
        f"Of {count:,} neurons, layer {best.layer}, neuron {best.neuron} moves the centroid most {where(result)}, "
        f"with a score of {best.score:.3g}."
    )
    if interventions is None:
        return f"{text} A score isn't an effect on the output: ablate the neuron to see that."
    own = interventions[~interventions["control"]]
    most = own.loc[own["change"].abs().idxmax()]
    return (
        f"{text} Of the {len(own)} that were {ablated(interventions)}, layer {most['layer']}, neuron {most['neuron']} "
        f"matters most: it changes {most.get('measure', 'the measure')} by {most['change']:+.3g}, from "
        f"{most['before']:.3g}."
    )


def where(result: Attribution) -> str:
    """Return which tokens a sweep scored."""
    pos = result.settings.pos
    return "on average over all tokens" if pos is None else "at the last token" if pos == -1 else f"at position {pos}"


def ablated(interventions: pd.DataFrame) -> str:
    """Return what was done to the neurons in a table from `intervene`."""
    return {"zero": "set to zero", "mean": "set to their means"}.get(interventions.attrs.get("ablation", ""), "ablated")


def controls_summary(interventions: pd.DataFrame) -> str:
    """Return what the random neurons did, in one line."""
    changes = interventions["change"][interventions["control"]].abs()
    if changes.empty:
        return "No random neurons were ablated as a control."
    return f"Control: {len(changes)} random neurons of the same layers change it by {changes.max():.2g} at most."
