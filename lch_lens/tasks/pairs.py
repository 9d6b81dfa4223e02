"""A task in one model's tokens."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor

from lch_lens.calls import warn
from lch_lens.data.batching import Preprocessor
from lch_lens.data.example import Example, digest
from lch_lens.errors import CentroidError, DataError
from lch_lens.tasks.answers import Answer, Branch, answers_of, branches_of, refuse_right_and_wrong
from lch_lens.tasks.spacing import Spaced, Spacing
from lch_lens.tasks.task import Case, Task
from lch_lens.tasks.unmasked_padding import without_padding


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
    as_log_probability: bool = False
    """Whether an answer of one token counts as its log-probability too, because others in the task have several."""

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


class _Tokeniser:
    """Turns a task's examples into pairs."""

    def __init__(self, task: Task, preprocessor: Preprocessor) -> None:
        anatomy = preprocessor.anatomy
        self._preprocessor = preprocessor
        self._reads_answers = task.metric in ("logit_diff", "prob_diff")
        self._continues_text = anatomy.is_causal and not (anatomy.classes or anatomy.is_encoder_decoder)
        self._spacing = Spacing(preprocessor, as_written=task._separator == "")
        self._known_parts: dict[Any, Any] = {}
        self._known_answers: dict[Answer, tuple[Branch, ...]] = {}

    def pair(self, place: int, case: Case, *, paired: bool) -> Pair:
        """Return one example in tokens."""
        spaced = self._spaced(case)
        answers = self._answers(spaced.case)
        if len(answers) == 2 and answers[0] == answers[1]:
            raise DataError(f"The right and the wrong answer of {case.prompt.name} are the same. Correct one.")
        prompt = self._half(spaced.case.prompt, spaced)
        other = spaced.case.counterfactual
        return Pair(place, case, prompt, self._half(other, spaced) if paired and other else None, answers)

    def has_long_answer(self, case: Case) -> bool:
        """Return whether an answer has several tokens. One that can't be read is refused only where it is used."""
        with suppress(CentroidError):
            return any(branch.tail for answer in self._answers(self._spaced(case).case) for branch in answer)
        return False

    def _spaced(self, case: Case) -> Spaced:
        if not self._reads_answers:
            case = replace(case, toward=None, versus=None)
        return self._spacing.spaced(case) if self._continues_text else Spaced(case)

    def _answers(self, case: Case) -> tuple[tuple[Branch, ...], ...]:
        given = {"toward": case.toward, "versus": case.versus}
        for option, answer in given.items():
            if answer is not None and answer not in self._known_answers:
                self._known_answers[answer] = branches_of(answer, option, self._preprocessor, self._known_parts)
        return tuple(self._known_answers[answer] for answer in given.values() if answer is not None)

    def _half(self, half: Example, spaced: Spaced) -> Example:
        if isinstance(half.value, str):
            return self._spacing.tokenised(half, adds_space=spaced.adds_space)
        return half if half.tokens is None else replace(half, value=half.tokens.cpu().long())


def prepare(task: Task, preprocessor: Preprocessor, *, paired: bool) -> tuple[list[Pair], int]:
    """Return the task's pairs, and how many were skipped. Unless `paired`, the counterfactuals are left out."""
    tokeniser = _Tokeniser(task, preprocessor)
    pairs: list[Pair] = []
    unequal: list[Pair] = []
    for place, case in enumerate(without_padding(task, preprocessor)):
        pair = tokeniser.pair(place, case, paired=paired)
        if any(pair.tails) and not (pair.length and preprocessor.anatomy.is_causal):
            raise CentroidError("An answer of several tokens needs a decoder-only model. Give its first token.")
        is_aligned = not pair.surplus or (task.align and pair.length and pair.counterfactual_tokens is not None)
        if not (is_aligned or task.skip_unequal):
            raise _unequal(pair, preprocessor)
        (pairs if is_aligned else unequal).append(pair)
    if not pairs:
        raise _unequal(unequal[0], preprocessor)
    if unequal:
        warn(f"{len(unequal)} of {len(task)} pairs are skipped, as their halves differ in length.")
    # A difference of two logits is one of log-probabilities already. A lone answer takes the whole task's scale, so
    # that the figures of its parts can be compared.
    if task.metric == "logit_diff" and len(pairs[0].answers) == 1:
        used = {pair.case.index for pair in pairs}
        others = (case for case in task._whole if case.index not in used)
        if any(any(pair.tails) for pair in pairs) or any(map(tokeniser.has_long_answer, others)):
            pairs = [replace(pair, as_log_probability=True) for pair in pairs]
    return pairs, len(unequal)


def answered(
    task: Task, toward: Any, versus: Any, preprocessor: Preprocessor, *, paired: bool
) -> tuple[Pair, tuple[Branch, ...] | None, tuple[Branch, ...] | None]:
    """Return the one pair of a task without answers, spaced for these two; and each in tokens, if it is given."""
    if versus is None:
        refuse_right_and_wrong([toward])
        refuse_right_and_wrong(toward)
    given = {"toward": toward, "versus": versus}
    separator = task._separator or ""
    answers: dict[str, Any] = {
        name: answers_of(name, [answer], 1, separator)[0] for name, answer in given.items() if answer is not None
    }
    asked = task[:]
    asked.metric = "logit_diff"
    asked._cases = [replace(task._cases[0], **answers)]
    (pair,), _ = prepare(asked, preprocessor, paired=paired)
    tokens = dict(zip(answers, pair.answers, strict=True))
    return replace(pair, answers=(), as_log_probability=False), tokens.get("toward"), tokens.get("versus")


def _unequal(pair: Pair, preprocessor: Preprocessor) -> DataError:
    halves = [preprocessor.token_texts(half.tokens) for half in (pair.prompt, pair.counterfactual) if half]
    can_align = all(halves) and not preprocessor.anatomy.is_encoder_decoder
    return DataError(
        f"The halves of {pair.prompt.name} differ in length, so their positions don't correspond:\n"
        + "".join(f"    {len(half)} tokens: {half}\n" for half in halves)
        + "Reword one, or leave such pairs out with skip_unequal=True (--skip-unequal)."
        + (' To line their endings up, give the task align="end" (--align).' if can_align else "")
    )
