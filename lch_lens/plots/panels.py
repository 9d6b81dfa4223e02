"""What the explorer says of a node when it is chosen. These objects are written into the page as JSON."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import pandas as pd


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


class EffectRow(NamedTuple):
    """A unit's effect at each token or patch of one example."""

    example: int
    """The example's key in `Explorer.examples`."""
    effects: Iterable[float]
    caption: str = ""


@dataclass
class Panel:
    """The side panel of one node: some sentences, and then titled sections. A section with no content is left out."""

    facts: list[str] = field(default_factory=list)
    sections: list[dict[str, object]] = field(default_factory=list)

    def add_promoted(self, tokens: pd.DataFrame) -> None:
        """Add the tokens that a neuron's firing promotes and suppresses, from a table in falling order of `logit`."""
        promoted = tokens["token"][tokens["logit"] > 0].tolist()
        suppressed = tokens["token"][tokens["logit"] < 0].tolist()[::-1]
        if promoted:
            self.sections.append({"title": "When it fires, it promotes", "chips": promoted})
        if suppressed:
            self.sections.append({"title": "and suppresses", "chips": suppressed})

    def add_meaning(self, meaning: UnitMeaning, data_name: str) -> None:
        """Add a neuron's or a latent's usual range, and its top examples in the reference data of that name."""
        self.facts.append(f"Its usual range is {meaning.low:.2g} to {meaning.high:.2g}.")
        if meaning.examples:
            title = f"Where it is {'lowest' if meaning.lowest else 'highest'}, in {data_name}"
            self.sections.append({"title": title, "quotes": [_quote(example) for example in meaning.examples]})

    def add_attention(self, patterns: Iterable[AttentionRow]) -> None:
        """Add a head's attention patterns, which the page draws as highlighted text or as tinted patches."""
        rows = [
            {
                "example": pattern.example,
                "values": [round(weight, 3) for weight in pattern.weights],
                "marked": pattern.query,
                "caption": "",
            }
            for pattern in patterns
        ]
        if rows:
            self.sections.append({"title": "Where it attends, from the marked token", "rows": rows, "attention": True})

    def add_effects(self, title: str, examples: Iterable[EffectRow]) -> None:
        """Add examples, which the page colours by the sign and the size of the effect at each position."""
        rows = [{"example": row.example, "values": rounded(row.effects), "caption": row.caption} for row in examples]
        if rows:
            self.sections.append({"title": title, "rows": rows})


def _quote(example: Mapping[str, Any]) -> list[str]:
    """Return a top example as the page's script takes it: the value, the text before, the token and the text after."""
    token = example["token"] or f"example {example['example']}, position {example['position']}"  # An image has no text.
    return [f"{example['value']:.3g}", example["before"], token, example["after"]]
