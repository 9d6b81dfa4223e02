"""A task's answers: the forms in which users give them, and their tokens in one model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from lch_lens.data.batching import Preprocessor
from lch_lens.errors import CentroidError
from lch_lens.logit_readout import logit_number

AnswerPart = str | int
"""A text, a class's name, or the number of a token or a class. A class's number may be a boolean."""
Answer = AnswerPart | frozenset[AnswerPart] | tuple[AnswerPart, ...]
"""One part, a set of alternatives of which any is right, or a tuple of parts that come in a row."""
PARTS = "parts"
"""`{"parts": [...]}` stands for a tuple of parts where there are no tuples, as in a file."""


class Branch(NamedTuple):
    """The alternatives of an answer that differ only in their last token.

    The set {" New York", " New Delhi", " Rome"} has two branches: one with the tail " New", and one with no tail.
    """

    tail: tuple[int, ...]
    """The tokens before the last. They are appended to the prompt, so that the model predicts each next one."""
    last_tokens: tuple[int, ...]
    """The tokens of which any one may end the answer."""


TokenAnswer = tuple[Branch, ...]
"""An answer in one model's tokens. It is right if any of its branches is."""


def parse_answers(option: str, answers: Any, n_prompts: int, separator: str) -> Sequence[Answer | None]:
    """Return an answer for each prompt, from what the user passed: a list of answers, one for all prompts, or None.

    Args:
        option: "toward" or "versus", for messages.
        answers: The value of that argument.
        n_prompts: How many prompts there are.
        separator: What to put before each text that doesn't start with it.
    """
    if isinstance(answers, Tensor | np.ndarray) and answers.ndim > 1:
        raise CentroidError(
            f"{option}= is a matrix, whose rows could be sets, continuations, or right and wrong answers. "
            "Pass a list of sets or of tuples, or one column each as toward= and versus=."
        )
    answers = _without_arrays(answers)
    if answers is None:
        return [None] * n_prompts
    is_one_for_all = not isinstance(answers, Sequence) or isinstance(answers, str | range)
    if is_one_for_all:
        return [parse_answer(option, answers, separator)] * n_prompts
    if len(answers) != n_prompts:
        raise CentroidError(
            f"{option}= lists {len(answers)} answers for {n_prompts} prompts. Give one for each, or a set for several "
            "tokens."
        )
    return [parse_answer(option, answer, separator) for answer in answers]


def parse_answer(option: str, answer: Any, separator: str) -> Answer:
    """Return one prompt's answer as an `Answer`: a list or a range becomes a set, and a text gets the separator.

    `option` is "toward" or "versus", for the message that refuses any other value. True and False stay booleans, since
    only the model decides whether they are classes 1 and 0, or are refused.
    """
    answer = _without_arrays(answer)
    if isinstance(answer, Mapping) and answer.keys() == {PARTS} and not isinstance(answer[PARTS], str):
        answer = tuple(answer[PARTS])
    if isinstance(answer, str) and answer:
        return separator + answer.removeprefix(separator)
    if isinstance(answer, Integral) and int(answer) >= 0:
        return answer if isinstance(answer, bool) else int(answer)
    if isinstance(answer, set | frozenset | list | tuple | range) and answer:
        is_in_a_row = isinstance(answer, tuple)
        first, *others = answer
        later_separator = "" if is_in_a_row else separator  # Of parts in a row, only the first follows the prompt.
        members = [parse_answer(option, first, separator)]
        members += [parse_answer(option, member, later_separator) for member in others]
        parts = [member for member in members if isinstance(member, str | int)]
        if len(parts) == len(members):  # Answers don't nest.
            return tuple(parts) if is_in_a_row else frozenset(parts)
    raise CentroidError(
        f"{option}= takes a token, its number, a class, a set of tokens or a text, not {answer!r:.200}."
    )


def _without_arrays(value: Any) -> Any:
    """Return a tensor, an array or a Series as Python lists and numbers, and any other value as it is."""
    return value.tolist() if hasattr(value, "tolist") else value


def refuse_right_and_wrong(toward: Any) -> None:
    """Refuse a `toward` whose answers all have two items.

    TransformerLens's demos list a right and a wrong answer in that form. Here the two would be read as one answer, and
    the metric would silently be another.
    """
    answers = _without_arrays(toward)
    if not (isinstance(answers, list | tuple) and answers):
        return
    if not all(_has_two_items(answer) for answer in answers):
        return
    first, second = answers[0]
    are_texts = isinstance(first, str) and isinstance(second, str)
    in_a_row = first + second if are_texts else {PARTS: [first, second]}
    raise CentroidError(
        f"In toward=, {answers[0]!r} could be a right and a wrong answer, or one answer. For the first, write "
        f"`toward, versus = zip(*answers)` and pass both toward= and versus=. For one answer, write {in_a_row!r} if "
        f"its parts come in a row, or the set {{{first!r}, {second!r}}} if either is right."
    )


def _has_two_items(answer: object) -> bool:
    """Return whether an answer is two values in order, which could be a right and a wrong answer. A set isn't."""
    return isinstance(answer, list | tuple | np.ndarray | Tensor) and np.shape(answer) == (2,)


def first_parts(answer: Answer | None) -> list[AnswerPart]:
    """Return what may need a space, as it directly follows the prompt: a lone answer, a set, or a tuple's first."""
    if answer is None:
        return []
    if isinstance(answer, frozenset):
        return list(answer)
    return [answer[0] if isinstance(answer, tuple) else answer]


def with_first_parts(answer: Answer, replacements: Mapping[AnswerPart, str]) -> Answer:
    """Return an answer with `replacements` made in the parts that directly follow the prompt, to add their space."""
    if isinstance(answer, frozenset):
        return frozenset(replacements.get(member, member) for member in answer)
    if isinstance(answer, tuple):
        return (replacements.get(answer[0], answer[0]), *answer[1:])
    return replacements.get(answer, answer)


class AnswerTokeniser:
    """Turns answers into one model's tokens. It caches them, since a task's examples mostly share their answers."""

    def __init__(self, preprocessor: Preprocessor) -> None:
        self._preprocessor = preprocessor
        self._answer_cache: dict[Answer, TokenAnswer] = {}
        self._part_cache: dict[AnswerPart, tuple[int, ...]] = {}

    def tokenise(self, answer: Answer, option: str) -> TokenAnswer:
        """Return the tokens of an answer's alternatives, grouped by tail. Messages name it as the argument `option`."""
        if answer not in self._answer_cache:
            alternatives = list(answer) if isinstance(answer, frozenset) else [answer]
            sequences = {self._tokens_of(alternative, option) for alternative in alternatives}
            self._answer_cache[answer] = _as_branches(sequences)
        return self._answer_cache[answer]

    def _tokens_of(self, part: AnswerPart | tuple[AnswerPart, ...], option: str) -> tuple[int, ...]:
        """Return the logit indices of a text, class or number, or of a tuple of them one after another."""
        if isinstance(part, tuple):
            return tuple(token for member in part for token in self._tokens_of(member, option))
        if part not in self._part_cache:
            anatomy = self._preprocessor.anatomy
            if isinstance(part, str) and anatomy.is_causal and not anatomy.classes:
                self._part_cache[part] = tuple(self._preprocessor.answer_ids(part, option))
            else:
                self._part_cache[part] = (logit_number(self._preprocessor, option, part),)
        return self._part_cache[part]


def _as_branches(sequences: set[tuple[int, ...]]) -> TokenAnswer:
    """Group an answer's alternative token sequences by their tails, which are all their tokens but the last.

    A sequence that continues another is dropped: the probability of " New" already includes that of " New York".
    """
    last_tokens_by_tail: dict[tuple[int, ...], list[int]] = {}
    for sequence in sorted(sequences):
        continues_another = any(sequence[:length] in sequences for length in range(len(sequence)))
        if not continues_another:
            last_tokens_by_tail.setdefault(sequence[:-1], []).append(sequence[-1])
    return tuple(Branch(tail, tuple(last_tokens)) for tail, last_tokens in last_tokens_by_tail.items())
