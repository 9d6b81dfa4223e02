"""A task's answers: as users give them, and in one model's tokens."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from lch_lens.data.batching import Preprocessor
from lch_lens.errors import CentroidError
from lch_lens.logit_readout import logit_number
from lch_lens.tasks.answer_cells import PARTS

Answer = str | int | frozenset[str | int] | tuple[str | int, ...]


class Branch(NamedTuple):
    """Some tokens in a row, and then any one of several. An answer is right if one of its branches is."""

    tail: tuple[int, ...]
    lasts: tuple[int, ...]


def answers_of(name: str, given: Any, count: int, separator: str) -> Sequence[Answer | None]:
    """Return one for each of some prompts."""
    if isinstance(given, Tensor | np.ndarray) and given.ndim > 1:
        raise CentroidError(
            f"{name}= is a matrix, whose rows could be sets, continuations, or right and wrong answers. "
            "Pass a list of sets or of tuples, or one column each as toward= and versus=."
        )
    given = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(given, Sequence) or isinstance(given, str | range):
        return [None if given is None else _answer(name, given, separator)] * count
    if len(given) != count:
        raise CentroidError(
            f"{name}= lists {len(given)} answers for {count} prompts. Give one for each, or a set for several tokens."
        )
    return [_answer(name, each, separator) for each in given]


def _answer(name: str, given: Any, separator: str) -> Answer:
    given = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(given, Mapping) and given.keys() == {PARTS} and not isinstance(given[PARTS], str):
        given = tuple(given[PARTS])
    if isinstance(given, set | frozenset | list | tuple | range) and given:
        is_continuation = isinstance(given, tuple)
        parts: Any = [_answer(name, part, "" if is_continuation and i else separator) for i, part in enumerate(given)]
        if all(isinstance(part, str | int) for part in parts):
            return tuple(parts) if is_continuation else frozenset(parts)
    elif isinstance(given, str) and given:
        return separator + given.removeprefix(separator)
    elif isinstance(given, Integral) and int(given) >= 0:
        return int(given)
    raise CentroidError(f"{name}= takes a token, its number, a class, a set of tokens or a text, not {given!r:.200}.")


def refuse_right_and_wrong(toward: Any) -> None:
    """Refuse answers that all come in twos, as TransformerLens's demos give a right and a wrong one."""
    answers = toward.tolist() if hasattr(toward, "tolist") else toward
    if not (isinstance(answers, list | tuple) and answers):
        return
    if not all(isinstance(each, list | tuple | np.ndarray | Tensor) and np.shape(each) == (2,) for each in answers):
        return
    first, second = answers[0]
    are_texts = isinstance(first, str) and isinstance(second, str)
    in_a_row = first + second if are_texts else {PARTS: [first, second]}
    raise CentroidError(
        f"In toward=, {answers[0]!r} could be a right and a wrong answer, or one answer. For the first, write "
        f"`toward, versus = zip(*answers)` and pass both toward= and versus=. For one answer, write {in_a_row!r} if "
        f"its parts come in a row, or the set {{{first!r}, {second!r}}} if either is right."
    )


def first_parts(answer: Answer | None) -> list[str | int]:
    """Return what comes straight after the prompt, in each way of giving an answer."""
    if answer is None:
        return []
    if isinstance(answer, frozenset):
        return list(answer)
    return [answer[0] if isinstance(answer, tuple) else answer]


def with_first_parts(answer: Answer, changes: Mapping[Any, str]) -> Answer:
    """Return an answer with some of its `first_parts` replaced."""
    if isinstance(answer, frozenset):
        return frozenset(changes.get(member, member) for member in answer)
    if isinstance(answer, tuple):
        return (changes.get(answer[0], answer[0]), *answer[1:])
    return changes.get(answer, answer)


def branches_of(answer: Answer, option: str, preprocessor: Preprocessor, known: dict[Any, Any]) -> tuple[Branch, ...]:
    """Return an answer in the model's tokens. `known` keeps those of its parts from call to call."""
    anatomy = preprocessor.anatomy

    def tokens(part: Any) -> tuple[int, ...]:
        if isinstance(part, tuple):
            return tuple(token for each in part for token in tokens(each))
        if part not in known:
            continues = isinstance(part, str) and anatomy.is_causal and not anatomy.classes
            ids = preprocessor.answer_ids(part, option) if continues else [logit_number(preprocessor, option, part)]
            known[part] = tuple(ids)
        return known[part]

    members = set(map(tokens, answer if isinstance(answer, frozenset) else [answer]))
    lasts_by_tail: dict[tuple[int, ...], list[int]] = {}
    for member in sorted(members):
        # " New York" adds no probability to a set that has " New".
        if members.isdisjoint(member[:length] for length in range(len(member))):
            lasts_by_tail.setdefault(member[:-1], []).append(member[-1])
    return tuple(Branch(tail, tuple(lasts)) for tail, lasts in lasts_by_tail.items())
