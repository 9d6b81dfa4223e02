"""How the explorer puts a figure into words: which way the metric moved, and whether that is more than noise."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from lch_lens.circuits.tracing.grouping.group_labels import word_at
from lch_lens.plots.page import with_line_breaks_shown
from lch_lens.tasks.displayed_example import DisplayedExample

Tone = Literal["helps", "hinders", "neutral", "unknown"]
"""The colour of a box or an edge. "neutral" is measured but has no sign, and "unknown" is unmeasured or uncertain."""

_NEGLIGIBLE_SHARE = 1e-3
"""A figure below this share of the page's largest is not printed."""
_ERRORS_FOR_CERTAINTY = 2
"""A figure within this many standard errors of zero may be zero."""
_METRICS = {
    "logit_diff": "the answer's logit, less the mean logit",
    "prob_diff": "the answer's probability",
    "kl": "minus the KL divergence from the whole model's prediction",
    "function": "your own function of the logits",
}
_METRICS_OF_TWO_ANSWERS = _METRICS | {
    "logit_diff": "the answer's margin, which is its logit less the other's",
    "prob_diff": "the first answer's probability, less the second's",
}


def number(value: float) -> str:
    """Return a figure to two significant digits, or to a whole number if it is larger, and with no exponent."""
    if abs(value) >= 10:
        return f"{value:,.0f}"
    return np.format_float_positional(value, precision=2, unique=False, fractional=False, trim="-")


def largest_size(values: Iterable[float]) -> float:
    """Return the largest absolute value, to divide by. It is 1 if all are zero or NaN."""
    return max((abs(value) for value in values if math.isfinite(value)), default=0) or 1


def metric_in_words(example: DisplayedExample) -> str:
    """Return the whole definition of an example's metric."""
    if example.target is None:
        return (_METRICS_OF_TWO_ANSWERS if example.versus else _METRICS)[example.metric]
    if example.target_position is None:
        return f"the value of {example.target}"
    return f"the value of {example.target} at {word_at(example.tokens, example.target_position)}"


def answer_in_words(example: DisplayedExample) -> str | None:
    """Return an example's answer with any that it is set against, as in "' are', not ' is'"."""
    if example.toward and example.versus:
        return with_line_breaks_shown(f"{example.toward}, not {example.versus}")
    return example.toward


@dataclass(frozen=True)
class Wording:
    """Words for a page's figures. Each figure is a `fall`: how far the metric falls when something is removed."""

    metric: str
    """What a sentence calls the metric, such as "the answer's logit"."""
    short_metric: str
    """What a box calls it, such as "logit"."""
    noise: float
    """A figure smaller than this may be only rounding."""

    @classmethod
    def of(cls, example: DisplayedExample, figures: Iterable[float], rounding: float = 0) -> Wording:
        """Return the wording for a page with these figures, whose metric was computed to within `rounding`."""
        noise = float(f"{max(_NEGLIGIBLE_SHARE * largest_size(figures), rounding):.1g}")
        if example.target is not None:
            return cls("the target's value", "value", noise)
        if example.metric != "logit_diff":
            return cls("the metric", "metric", noise)
        if example.versus:
            return cls("the answer's margin", "margin", noise)
        return cls("the answer's logit", "logit", noise)

    def tone(self, fall: float, stderr: float = math.nan) -> Tone:
        """Return the colour for a figure, which has none if it is missing, or within its error or the noise."""
        if math.isnan(fall) or abs(fall) < self.noise or abs(fall) < _ERRORS_FOR_CERTAINTY * stderr:
            return "unknown"
        return "helps" if fall > 0 else "hinders"

    def change(self, fall: float, stderr: float = math.nan) -> str:
        """Return the end of a sentence on what an edit does, as in "lowers the answer's logit by 4.4 ± 0.2"."""
        if abs(fall) < self.noise and not stderr >= self.noise:
            return f"moves {self.metric} by less than {number(self.noise)}"
        error = f" ± {number(stderr)}" if stderr >= self.noise else ""
        size = number(abs(fall)) if abs(fall) >= self.noise else "0"
        if self.tone(fall, stderr) == "unknown":
            return f"moves {self.metric} by {size}{error}, which is within its error"
        return f"{'lowers' if fall > 0 else 'raises'} {self.metric} by {size}{error}"

    def arrow(self, fall: float, stderr: float = math.nan) -> str:
        """Return a figure for a box, with an arrow for the way that the metric moved, as in "↓4.4"."""
        if self.tone(fall, stderr) == "unknown":
            return "≈0"
        return f"{'↓' if fall > 0 else '↑'}{number(abs(fall))}"

    def without_noise(self, falls: Iterable[float]) -> list[float]:
        """Return figures for the page to shade, with zero for those that may be only rounding."""
        return [0 if abs(fall) < self.noise else fall for fall in falls]
