"""A sweep's outcome in words, for its page and for the terminal. `interventions` is always a table from `intervene`."""

from __future__ import annotations

import pandas as pd

from lch_lens.attribution.sweep_result import Attribution, StoredTarget


def sweep_summary(result: Attribution, interventions: pd.DataFrame | None = None) -> str:
    """Say which neuron scores highest; and, given `intervene`'s table, which ablation changes the output most."""
    best = next(result.top(1).itertuples())
    n_neurons = sum(len(scores) for scores in result.values())
    about_scores = (
        f"Of {n_neurons:,} neurons, layer {best.layer}, neuron {best.neuron} moves the centroid most "
        f"{positions_phrase(result)}, with a score of {best.score:.3g}."
    )
    if interventions is None:
        return f"{about_scores} A score isn't an effect on the output: ablate the neuron to see that."
    chosen = interventions[~interventions["control"]]
    strongest = chosen.loc[chosen["change"].abs().idxmax()]
    measure = strongest.get("measure", "the measure")
    return (
        f"{about_scores} Of the {len(chosen)} that were {ablation_phrase(interventions)}, layer {strongest['layer']}, "
        f"neuron {strongest['neuron']} matters most: it changes {measure} by {strongest['change']:+.3g}, from "
        f"{strongest['before']:.3g}."
    )


def positions_phrase(result: Attribution) -> str:
    """Return words for the tokens that a sweep scored, such as "at the last token"."""
    pos = result.settings.pos
    if pos is None:
        return "on average over all tokens"
    if pos == -1:
        return "at the last token"
    if isinstance(pos, int):
        return f"at position {pos}"
    if isinstance(pos, list):
        return f"on average over positions {pos}"
    bounds = ":".join("" if bound is None else str(bound) for bound in pos["slice"])
    return f"on average over positions [{bounds.removesuffix(':')}]"


def aim_phrase(result: Attribution) -> str | None:
    """Return what a sweep was aimed at, such as "' an' against ' a'", or None if it had no `toward=`."""
    settings = result.settings
    if settings.toward is None:
        return None
    versus = "the mean logit" if settings.versus is None else _target_phrase(settings.versus)
    return f"{_target_phrase(settings.toward)} against {versus}"


def _target_phrase(target: StoredTarget) -> str:
    """Return words for `toward=` or `versus=`: a token or a class, a logit's number, or one for each example."""
    if not isinstance(target, list):
        return repr(target) if isinstance(target, str) else f"logit {target}"
    first = _target_phrase(target[0])
    return first if len(set(target)) == 1 else f"each example's own answer (the first is {first})"


def ablation_phrase(interventions: pd.DataFrame) -> str:
    """Return words for what `intervene` did to the neurons. Unknown or mixed kinds of ablation get "ablated"."""
    kinds = set(interventions.get("ablation", ()))
    if kinds == {"zero"}:
        return "set to zero"
    if kinds == {"mean"}:
        return "set to their means"
    return "ablated"


def rows_to_show(interventions: pd.DataFrame) -> pd.DataFrame:
    """Return `intervene`'s table for display: without the random controls, or the columns on how the call ran."""
    chosen = interventions[~interventions["control"]]
    return chosen.drop(columns=["control", "ablation", "computed_in"], errors="ignore")


def controls_summary(interventions: pd.DataFrame) -> str:
    """Return a sentence with the largest change that ablating a random control neuron made."""
    changes = interventions["change"][interventions["control"]].abs()
    if changes.empty:
        return "No random neurons were ablated as a control."
    return f"Control: {len(changes)} random neurons of the same layers change it by {changes.max():.2g} at most."
