"""A task's answers: as users give them, and in one model's tokens."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from lch_lens.calls import warn
from lch_lens.data.batches import Preprocessor
from lch_lens.errors import CentroidError
from lch_lens.logit_readout import logit_number

Answer = str | int | frozenset[str | int] | tuple[str | int, ...]
_LETTER = "A-Za-zÀ-ÖØ-öø-ӿ"
"""Of the scripts that put spaces between words."""
_JOINS = re.compile(rf"[{_LETTER}.,:;?!)][{_LETTER}(\[]|[{_LETTER}?!)]\d|\d[{_LETTER}(\[]")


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


def warn_if_right_and_wrong(toward: Any) -> None:
    """Point out answers without `versus` that come in twos, as TransformerLens's demos give right and wrong ones."""
    if isinstance(toward, list | tuple) and all(isinstance(each, list | tuple) and len(each) == 2 for each in toward):
        meaning = (
            "one answer of two parts in a row" if isinstance(toward[0], tuple) else "two answers that are both right"
        )
        warn(
            f"In toward=, {toward[0]!r} is taken as {meaning}. If they are a right and a wrong answer, write "
            "`toward, versus = zip(*answers)` and pass both. Otherwise, write it as one text or as a set."
        )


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

    members, lasts = set(map(tokens, answer if isinstance(answer, frozenset) else [answer])), dict[Any, list[int]]()
    for member in sorted(members):
        # " New York" adds no probability to a set that has " New".
        if members.isdisjoint(member[:length] for length in range(len(member))):
            lasts.setdefault(member[:-1], []).append(member[-1])
    return tuple(Branch(tail, tuple(own)) for tail, own in lasts.items())


def warn_of_spaces(seams: Iterable[tuple[str, str, Answer | None]]) -> None:
    """Point out, once for each kind, answers that don't follow their prompts as words do.

    Args:
        seams: Each prompt's name and text, with one of its answers.
    """
    found: dict[str, dict[str, tuple[str, str]]] = {}
    for name, prompt, answer in seams:
        texts = (
            sorted(answer, key=str)
            if isinstance(answer, frozenset)
            else [answer[0] if isinstance(answer, tuple) else answer]
        )
        for text in (text for text in texts if isinstance(text, str)):
            faults: Mapping[str, Any] = {
                "The prompt ends with a space, which tokenizers take as part of the next word. Move it to the start "
                "of the answer": prompt.endswith(" ") and re.match(rf" |[{_LETTER}]", text),
                "The answer starts with several spaces, as after a space that follows a CSV's commas. Unless they are "
                "meant, leave one": text.startswith("  ") and text.strip(),
                "The answer joins the prompt's last word. If it is a word of its own, start it with a space, or pass "
                'separator=" " (--separator)': _JOINS.fullmatch(prompt[-1:] + text[0]),
            }
            for fault in filter(faults.get, faults):
                found.setdefault(fault, {}).setdefault(name, (prompt, text))
    for fault, where in found.items():
        name, (prompt, text) = next(iter(where.items()))
        warn(
            f"{prompt[-30:] + text!r} is scored in {name}{f', and {len(where) - 1} more' * (len(where) > 1)}. {fault}."
        )
