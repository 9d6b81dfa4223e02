"""`Pair`: one example in one model's tokens."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Int
from torch import Tensor

from lch_lens.data.example import Example, digest
from lch_lens.tasks.answers import TokenAnswer
from lch_lens.tasks.case import Case

_KEY_DIGITS = 15
"""How many hexadecimal digits of a hash make a key. Sixty bits fit in an int64."""


@dataclass(frozen=True)
class Pair:
    """A prompt, its optional counterfactual and its answers, with every text turned into tokens."""

    place: int
    """The example's index in the task that is being run. If that is a slice of a task, `case.index` differs."""
    case: Case
    """The example before it was tokenised."""
    prompt: Example
    counterfactual: Example | None
    """None if the task has none, or if the baseline doesn't use it."""
    answers: tuple[TokenAnswer, ...]
    """Empty if the metric reads no answers. Otherwise `toward`, followed by `versus` if there is one."""
    as_log_probability: bool = False
    """Whether an answer of one token counts as its log-probability too, because others in the task have several."""

    @property
    def tokens(self) -> Int[Tensor, " pos"] | None:
        """The prompt's tokens, or None if it is another kind of input, such as an image."""
        return self.prompt.tokens

    @property
    def counterfactual_tokens(self) -> Int[Tensor, " pos"] | None:
        """The counterfactual's tokens, or None if there is no counterfactual or it isn't tokens."""
        return None if self.counterfactual is None else self.counterfactual.tokens

    @property
    def length(self) -> int:
        """The number of tokens in the prompt, or 0 if it isn't tokens."""
        return 0 if self.tokens is None else len(self.tokens)

    @property
    def length_difference(self) -> int:
        """How many more tokens the counterfactual has than the prompt. It is 0 without a counterfactual."""
        if self.counterfactual is None:
            return 0
        counterfactual_length = 0 if self.counterfactual_tokens is None else len(self.counterfactual_tokens)
        return counterfactual_length - self.length

    @cached_property
    def tails(self) -> list[tuple[int, ...]]:
        """The token sequences to append to the prompt, one for each row that this pair takes in a batch.

        To score an answer of several tokens, the model must see all of them but the last: the answer's tail. A tail
        that begins a longer one shares that one's row. If every answer is one token, there is just the empty tail.
        """
        tails = {(), *(branch.tail for answer in self.answers for branch in answer)}
        beginnings = {tail[:length] for tail in tails for length in range(len(tail))}
        return sorted(tails - beginnings)

    @property
    def has_long_answer(self) -> bool:
        """Whether any of the answers has several tokens."""
        return any(self.tails)

    def alignment(self, width: int) -> Int[Tensor, " pos"]:
        """Return the counterfactual's position that corresponds to each of the first `width` positions of the prompt.

        The beginning that the two share is aligned from the start, and all else is aligned from the end. If the prompt
        is longer, a position that is then left over takes the counterfactual's first differing token.
        """
        assert self.tokens is not None
        assert self.counterfactual_tokens is not None
        # The last tokens are always aligned with each other, so they never count as part of the beginning.
        n_compared = min(self.length, len(self.counterfactual_tokens)) - 1
        is_same = self.tokens[:n_compared] == self.counterfactual_tokens[:n_compared]
        n_shared = int(is_same.cumprod(dim=0).sum())
        positions = torch.arange(width, device="cpu")
        from_the_end = (positions + self.length_difference).clamp(min=n_shared)
        return torch.where(positions < n_shared, positions, from_the_end)

    @cached_property
    def keys(self) -> tuple[int, ...]:
        """Hashes of the prompt and any counterfactual. They keep a prompt from being both fitted on and held out."""
        return tuple(key_of(half) for half in (self.prompt, self.counterfactual) if half is not None)

    @property
    def text_keys(self) -> tuple[int, ...]:
        """Hashes of the halves given as text, by which a circuit knows its fitted prompts under any tokenisation."""
        halves = [self.case.prompt]
        if self.counterfactual is not None and self.case.counterfactual is not None:
            halves.append(self.case.counterfactual)
        return tuple(key_of(half) for half in halves if isinstance(half.value, str))


def key_of(example: Example) -> int:
    """Return a hash of an example's content alone. It is the same in every process, so circuits can store it."""
    without_label = Example(example.value, "")
    return int(digest([without_label])[:_KEY_DIGITS], 16)
