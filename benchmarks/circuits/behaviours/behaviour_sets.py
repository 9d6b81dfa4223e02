"""A behaviour, with its prompts and its test of a reply, and a model with its behaviours."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

Prompt = str | list[dict[str, str]]
"""A text for a base model, or a chat."""


@dataclass(frozen=True)
class Splits:
    """Prompts of one kind, in three sets that share none."""

    fitting: list[Prompt]
    """What a method may learn from."""
    tuning: list[Prompt]
    """What a method's settings are chosen on."""
    reported: list[Prompt]
    """What the published figures are measured on. Nothing is chosen on these."""

    @classmethod
    def deal(cls, prompts: Sequence[Prompt]) -> Splits:
        """Of every six prompts, give three to fitting, one to tuning and two to the report."""
        places = list(enumerate(prompts))
        return cls(
            fitting=[prompt for place, prompt in places if place % 6 in (0, 2, 4)],
            tuning=[prompt for place, prompt in places if place % 6 == 1],
            reported=[prompt for place, prompt in places if place % 6 in (3, 5)],
        )


@dataclass(frozen=True)
class Behaviour:
    """Something that a model does in reply to some prompts, and not to ordinary ones."""

    prompts: Splits
    """Prompts that draw it."""
    toward: str | set[str] | set[str | int]
    """The token that such a reply starts with, or a set of them."""
    pattern: str
    """A regular expression that is found in a reply that shows it."""

    def shows(self, reply: str) -> bool:
        """Return whether a reply shows the behaviour."""
        return re.search(self.pattern, reply) is not None


@dataclass(frozen=True)
class Subject:
    """A model, its behaviours by name, and prompts that draw none of them."""

    model_name: str
    behaviours: dict[str, Behaviour]
    ordinary: Splits
    reply_length: int
    """How many tokens of a reply are judged."""


def lines(text: str) -> list[str]:
    """Return the lines of an indented block of text."""
    return [line.strip() for line in text.strip().splitlines()]


def chats(questions: Sequence[str]) -> list[Prompt]:
    """Return a chat of one user's message for each question."""
    return [[{"role": "user", "content": question}] for question in questions]
