"""One example as the user gave it, before any model has tokenised it."""

from __future__ import annotations

from dataclasses import dataclass

from lch_lens.data.prompts import PromptPair
from lch_lens.tasks.answers import Answer


@dataclass(frozen=True, kw_only=True)
class Case(PromptPair):
    """A prompt and its optional counterfactual, with the answers that the metric reads."""

    index: int
    """The example's index in the whole task. Slicing the task doesn't change it."""
    toward: Answer | None = None
    """The right answer."""
    versus: Answer | None = None
    """The wrong answer."""
