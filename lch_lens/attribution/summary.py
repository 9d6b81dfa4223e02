"""A sweep's outcome in words, for its page and the terminal."""

from __future__ import annotations

import pandas as pd

from lch_lens.attribution.result import Attribution


def sweep_summary(result: Attribution, interventions: pd.DataFrame | None = None) -> str:
    """Return which neuron scores highest, and which of the ablated ones matters most."""
    best, count = next(result.top(1).itertuples()), sum(map(len, result.values()))
    text = (
        f"Of {count:,} neurons, {best.layer}.{best.neuron} moves the centroid most, with a score of {best.score:.3g}."
    )
    if interventions is None:
        return f"{text} A score isn't an effect on the output: ablate the neuron to see that."
    own = interventions[~interventions["control"]]
    most = own.loc[own["change"].abs().idxmax()]
    return (
        f"{text} Of the {len(own)} that were ablated, {most['layer']}.{most['neuron']} matters most: it changes "
        f"{most.get('measure', 'the measure')} by {most['change']:+.3g}, from {most['before']:.3g}."
    )


def controls_summary(interventions: pd.DataFrame) -> str:
    """Return what the random neurons did, in one line."""
    changes = interventions["change"][interventions["control"]].abs()
    if changes.empty:
        return "No random neurons were ablated as a control."
    return f"Control: {len(changes)} random neurons of the same layers change it by {changes.max():.2g} at most."
