"""A task in one model's tokens."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor

from lch_lens.calls import warn
from lch_lens.circuits.answers import Branch, branches_of, warn_of_spaces
from lch_lens.circuits.padding import without_padding
from lch_lens.circuits.task import Case, Task
from lch_lens.data.batches import Preprocessor
from lch_lens.data.example import Example, digest
from lch_lens.errors import CentroidError, DataError
from lch_lens.models.tokens import Chat


@dataclass(frozen=True)
class Pair:
    """One example, with texts as tokens."""

    place: int
    """Its place in the task."""
    case: Case
    prompt: Example
    counterfactual: Example | None
    answers: tuple[tuple[Branch, ...], ...]
    """None, `toward`, or `toward` and `versus`."""

    @property
    def tokens(self) -> Int[Tensor, " pos"] | None:
        """The prompt, if it is tokens."""
        return self.prompt.tokens

    @property
    def counterfactual_tokens(self) -> Int[Tensor, " pos"] | None:
        """Likewise."""
        return None if self.counterfactual is None else self.counterfactual.tokens

    @property
    def length(self) -> int:
        """The number of tokens; 0 for any other input."""
        return 0 if self.tokens is None else len(self.tokens)

    @property
    def surplus(self) -> int:
        """How many more tokens the counterfactual has."""
        other = self.counterfactual_tokens
        return 0 if self.counterfactual is None else (0 if other is None else len(other)) - self.length

    @cached_property
    def tails(self) -> list[tuple[int, ...]]:
        """What follows the prompt in each of its rows. Every answer, but for its last token, begins one of these."""
        every = {(), *(branch.tail for answer in self.answers for branch in answer)}
        return sorted(every - {tail[:length] for tail in every for length in range(len(tail))})

    def alignment(self, width: int) -> Int[Tensor, " pos"]:
        """Return the counterfactual's position for each of the prompt's, and for those after it up to a width.

        The halves' shared beginning is aligned, and all else is aligned from the end. A position that is then left over
        takes the counterfactual's first differing token.
        """
        assert self.tokens is not None
        assert self.counterfactual_tokens is not None
        positions, most = torch.arange(width, device="cpu"), self.length + min(self.surplus, 0) - 1
        shared = int((self.tokens[:most] == self.counterfactual_tokens[:most]).cumprod(dim=0).sum())
        return positions.where(positions < shared, (positions + self.surplus).clamp(min=shared))

    @cached_property
    def keys(self) -> tuple[int, ...]:
        """A number for each half, which any repeat of it shares."""
        return tuple(_key(half) for half in (self.prompt, self.counterfactual) if half)

    @property
    def text_keys(self) -> tuple[int, ...]:
        """Likewise for its halves that were given as texts, however they are tokenised."""
        halves = (self.case.prompt, self.counterfactual and self.case.counterfactual)
        return tuple(_key(half) for half in halves if half and isinstance(half.value, str))


def _key(example: Example) -> int:
    return int(digest([Example(example.value, "")])[:15], 16)


def prepare(task: Task, preprocessor: Preprocessor, *, paired: bool) -> tuple[list[Pair], int]:
    """Return the task's pairs, and how many were skipped. Unless `paired`, the counterfactuals are left out."""
    anatomy, pairs, unequal, known = preprocessor.anatomy, list[Pair](), list[Pair](), dict[Any, Any]()
    branches = cache(lambda option, answer: branches_of(answer, option, preprocessor, known))
    options = ("toward", "versus") if task.metric in ("logit_diff", "prob_diff") else ()

    def tokenised(example: Example) -> Example:
        if isinstance(example.value, str):
            return replace(example, value=preprocessor.tensor(example))
        return example if example.tokens is None else replace(example, value=example.tokens.cpu().long())

    for place, case in enumerate(without_padding(task, preprocessor)):
        answers = tuple(branches(name, own) for name in options if (own := getattr(case, name)) is not None)
        if len(answers) == 2 and answers[0] == answers[1]:
            raise DataError(f"The right and the wrong answer of {case.prompt.name} are the same. Correct one.")
        other = tokenised(case.counterfactual) if paired and case.counterfactual else None
        pair = Pair(place, case, tokenised(case.prompt), other, answers)
        if any(pair.tails) and not (pair.length and anatomy.is_causal):
            raise CentroidError("An answer of several tokens needs a decoder-only model. Give its first token.")
        is_aligned = not pair.surplus or (task.align and pair.length and pair.counterfactual_tokens is not None)
        if not (is_aligned or task.skip_unequal):
            raise _unequal(pair, preprocessor)
        (pairs if is_aligned else unequal).append(pair)
    if not pairs:
        raise _unequal(unequal[0], preprocessor)
    if unequal:
        warn(f"{len(unequal)} of {len(task)} pairs are skipped, as their halves differ in length.")
    if not (anatomy.classes or anatomy.is_encoder_decoder):
        warn_of_spaces(
            (half.name, half.value.prefill if isinstance(half.value, Chat) else half.value, getattr(pair.case, name))
            for pair in pairs
            for half in (pair.case.prompt, pair.counterfactual and pair.case.counterfactual)
            if half and isinstance(half.value, str)
            for name in options
        )
    longer = [pair for pair in pairs if any(pair.tails)]
    if task.metric == "logit_diff" and len(pairs[0].answers) == 1 and 0 < len(longer) < len(pairs):
        warn(
            f"The answer of {longer[0].prompt.name} has several tokens, so it counts as a log-probability, and those "
            'of one token count as logits. For one scale, give versus=, or metric="prob_diff".'
        )
    return pairs, len(unequal)


def _unequal(pair: Pair, preprocessor: Preprocessor) -> DataError:
    halves = [preprocessor.token_texts(half.tokens) for half in (pair.prompt, pair.counterfactual) if half]
    can_align = all(halves) and not preprocessor.anatomy.is_encoder_decoder
    return DataError(
        f"The halves of {pair.prompt.name} differ in length, so their positions don't correspond:\n"
        + "".join(f"    {len(half)} tokens: {half}\n" for half in halves)
        + "Reword one, or leave such pairs out with skip_unequal=True (--skip-unequal)."
        + ' To line their endings up, give the task align="end" (--align).' * can_align
    )
