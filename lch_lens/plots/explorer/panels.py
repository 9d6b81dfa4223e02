"""What the explorer says of a node, a latent or a neuron when it is chosen. It is written into the page as JSON."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import pandas as pd

from lch_lens.circuits.explaining.promoted_tokens import SMALLEST_DIRECT_SHARE

_SMALLEST_SHARE_OF_RANGE = 1e-3
"""An end of a unit's usual range that is below this share of the other end is printed as 0."""


def rounded(values: Iterable[float | None]) -> list[float | None]:
    """Round to three significant digits, to keep the page small. NaN and infinity, which JSON lacks, become None."""
    return [None if value is None or pd.isna(value) or math.isinf(value) else float(f"{value:.3g}") for value in values]


class UnitMeaning(Protocol):
    """What a reference knows of one neuron or latent."""

    low: float
    high: float
    """The ends of its usual range."""
    lowest: bool
    """Whether the examples are those where it is lowest, and not highest."""
    examples: list[dict[str, Any]]
    """Rows of `Reference.examples`."""


class AttentionRow(NamedTuple):
    """Where one head attends, from one token of one example."""

    example: int
    """The example's key in `Explorer.examples`."""
    query: int
    """The position that it attends from."""
    weights: Iterable[float]


class ShadedRow(NamedTuple):
    """A value, such as a unit's effect, at each token or patch of one example."""

    example: int
    """The example's key in `Explorer.examples`."""
    values: Iterable[float]
    caption: str = ""


@dataclass
class Panel:
    """The side panel of one node: some sentences, and then titled sections. A section with no content is left out."""

    facts: list[str] = field(default_factory=list)
    sections: list[dict[str, object]] = field(default_factory=list)

    def add_chips(self, title: str, chips: Iterable[str], text: str | None = None) -> None:
        """Add short texts, such as tokens, side by side, after any sentence about them."""
        chips = list(chips)
        if chips:
            self.sections.append({"title": title, "text": text, "chips": chips})

    def add_promoted(self, tokens: pd.DataFrame, occasion: str = "When it fires") -> None:
        """Add the tokens that a unit's output promotes and suppresses, from a table in falling order of `logit`."""
        self.add_chips(f"{occasion}, it promotes", map(repr, tokens["token"][tokens["logit"] > 0]))
        self.add_chips("and suppresses", map(repr, tokens["token"][tokens["logit"] < 0][::-1]))

    def add_why_none_promoted(self, direct_share: float, *, has_target: bool) -> None:
        """Say why a neuron has no promoted tokens, given the share of its effect that goes straight to the logits."""
        if has_target:
            reason = "the pass stops at the target, before the logits"
        elif direct_share < SMALLEST_DIRECT_SHARE:
            reason = (
                f"by the gradient, under {SMALLEST_DIRECT_SHARE:.0%} of its effect goes straight to the logits. It "
                "acts through later layers, so the tokens that its own weights favour would say little"
            )
        else:
            reason = "the model has no unembedding that its weights can be read through"
        self.sections.append({"title": "What it promotes", "text": f"No tokens are listed: {reason}."})

    def add_meaning(self, meaning: UnitMeaning, data_name: str) -> None:
        """Add a neuron's or a latent's usual range, and its top examples in the reference data of that name."""
        noise = _SMALLEST_SHARE_OF_RANGE * max(abs(meaning.low), abs(meaning.high))
        low, high = (0 if abs(end) < noise else end for end in (meaning.low, meaning.high))
        self.facts.append(f"Its usual range is {low:.2g} to {high:.2g}.")
        if meaning.examples:
            title = f"Where it is {'lowest' if meaning.lowest else 'highest'}, in {data_name}"
            self.sections.append({"title": title, "quotes": [_quote(example) for example in meaning.examples]})

    def add_attention(self, patterns: Iterable[AttentionRow], origin: str = "the marked token") -> None:
        """Add a head's attention patterns, which the page draws as highlighted text or as tinted patches."""
        rows = [
            {
                "example": pattern.example,
                "values": [round(weight, 3) for weight in pattern.weights],
                "marked": pattern.query,
            }
            for pattern in patterns
        ]
        if rows:
            self.sections.append({"title": f"Where it attends, from {origin}", "rows": rows, "unsigned": True})

    def add_shaded(self, title: str, text: str, examples: Iterable[ShadedRow], *, unsigned: bool = False) -> None:
        """Add examples that the page shades by a value at each position, after a sentence on what those values are."""
        rows = [{"example": row.example, "values": rounded(row.values), "caption": row.caption} for row in examples]
        if rows:
            self.sections.append({"title": title, "text": text, "rows": rows, "unsigned": unsigned})


def _quote(example: Mapping[str, Any]) -> list[str]:
    """Return a top example as the page's script takes it: the value, the text before, the token and the text after."""
    token = example["token"] or f"example {example['example']}, position {example['position']}"  # An image has no text.
    return [f"{example['value']:.3g}", example["before"], token, example["after"]]
