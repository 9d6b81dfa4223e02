"""A task in one model's tokens."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache, cached_property

import torch
from jaxtyping import Int
from torch import Tensor

from lch_lens.calls import warn
from lch_lens.circuits.task import Answer, Case, Task
from lch_lens.data.batches import Preprocessor
from lch_lens.data.example import Example, digest
from lch_lens.errors import CentroidError, DataError
from lch_lens.logit_readout import logit_number
from lch_lens.models.anatomy import ModelInput

Steps = tuple[tuple[int, ...], ...]
"""An answer: for each of its positions, the logits that count."""


@dataclass(frozen=True)
class Pair:
    """One example, with texts as tokens."""

    place: int
    """Its place in the task."""
    case: Case
    prompt: Example
    counterfactual: Example | None
    answers: tuple[Steps, ...]
    """None, `toward`, or `toward` and `versus`."""

    @property
    def tokens(self) -> Int[Tensor, " pos"] | None:
        """The prompt, if it is tokens."""
        return _tokens(self.prompt)

    @property
    def counterfactual_tokens(self) -> Int[Tensor, " pos"] | None:
        """Likewise."""
        return None if self.counterfactual is None else _tokens(self.counterfactual)

    @property
    def length(self) -> int:
        """The number of tokens; 0 for any other input."""
        return 0 if self.tokens is None else len(self.tokens)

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


def _tokens(example: Example) -> Tensor | None:
    value = example.value
    return value if isinstance(value, Tensor) and value.ndim == 1 and not value.is_floating_point() else None


def prepare(task: Task, preprocessor: Preprocessor, *, paired: bool) -> tuple[list[Pair], int]:
    """Return the task's pairs, and how many were skipped. Unless `paired`, the counterfactuals are left out."""
    anatomy, pairs, unequal = preprocessor.anatomy, list[Pair](), list[Pair]()

    def tokenised(example: Example) -> Example:
        if isinstance(example.value, str):
            return replace(example, value=preprocessor.tensor(example))
        if (tokens := _tokens(example)) is None:
            return example
        # Rows of a tensor may hold padding. With a longer row beside it, every trailing pad token counts as that.
        padded = torch.cat([tokens, tokens[-1:]])[None]
        real = anatomy.token_mask(ModelInput(padded), None)
        assert real is not None
        return replace(example, value=tokens.cpu().long()[real[0, :-1]])

    @cache
    def steps(option: str, answer: Answer) -> Steps:
        if isinstance(answer, frozenset):
            return (tuple(sorted({steps_of_one(option, part) for part in answer})),)
        if isinstance(answer, tuple):
            return tuple(step for part in answer for step in steps(option, part))
        if isinstance(answer, str) and anatomy.is_causal and not anatomy.classes:
            return tuple((token,) for token in preprocessor.answer_ids(answer, option))
        return ((steps_of_one(option, answer),),)

    steps_of_one = cache(lambda option, target: logit_number(preprocessor, option, target))
    for place, case in enumerate(task._cases):
        given = {"toward": case.toward, "versus": case.versus} if task.metric in ("logit_diff", "prob_diff") else {}
        answers = tuple(steps(option, answer) for option, answer in given.items() if answer is not None)
        if len(answers) == 2 and answers[0] == answers[1]:
            raise DataError(f"The right and the wrong answer of {case.prompt.name} are the same. Correct one.")
        other = tokenised(case.counterfactual) if paired and case.counterfactual else None
        pair = Pair(place, case, tokenised(case.prompt), other, answers)
        if any(len(answer) > 1 for answer in answers) and not (pair.length and anatomy.is_causal):
            raise CentroidError("An answer of several tokens needs a decoder-only model. Give its first token.")
        is_equal = other is None or pair.length == (0 if (tokens := _tokens(other)) is None else len(tokens))
        if not (is_equal or task.skip_unequal):
            raise _unequal(pair, preprocessor)
        (pairs if is_equal else unequal).append(pair)
    if not pairs:
        raise _unequal(unequal[0], preprocessor)
    if unequal:
        warn(f"{len(unequal)} of {len(task)} pairs are skipped, as their halves differ in length.")
    _warn_of_spaces(task._cases[0], preprocessor)
    return pairs, len(unequal)


def _unequal(pair: Pair, preprocessor: Preprocessor) -> DataError:
    halves = [preprocessor.token_texts(_tokens(half)) for half in (pair.prompt, pair.counterfactual) if half]
    return DataError(
        f"The halves of {pair.prompt.name} differ in length, so their positions don't correspond:\n"
        + "".join(f"    {len(half)} tokens: {half}\n" for half in halves)
        + "Reword one, or leave such pairs out with skip_unequal=True (--skip-unequal)."
    )


def _warn_of_spaces(case: Case, preprocessor: Preprocessor) -> None:
    prompt, answer, anatomy = case.prompt.value, case.toward, preprocessor.anatomy
    if isinstance(prompt, str) and isinstance(answer, str) and not (anatomy.classes or anatomy.is_encoder_decoder):
        joint = prompt[-1] + answer[0]
        if joint == "  ":
            warn(f"{prompt!r} ends with a space, and its answer starts with one. Take the first out.")
        if answer.startswith("  ") and answer.strip():
            warn(
                f"The answer {answer!r} starts with several spaces, as after a space that follows a CSV's commas. "
                "Unless they are meant, leave one."
            )
        if joint.isascii() and joint.isalpha():
            warn(
                f"The answer {answer!r} joins the prompt's last word, as in {prompt.split()[-1] + answer!r}. "
                "If it is a word of its own, start it with a space."
            )
