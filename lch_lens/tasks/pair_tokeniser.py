"""Turning examples as the user gave them into pairs in one model's tokens."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from lch_lens.calls import warn
from lch_lens.data.batching import Preprocessor
from lch_lens.data.example import Example
from lch_lens.data.unmasked_padding import without_padding
from lch_lens.errors import CentroidError, DataError
from lch_lens.logit_readout import check_boolean_target
from lch_lens.tasks.answers import AnswerTokeniser, TokenAnswer
from lch_lens.tasks.case import Case
from lch_lens.tasks.pairs import Pair
from lch_lens.tasks.spacing import SpacedCase, Spacing
from lch_lens.tasks.task import Task, needs_answers


class PairTokeniser:
    """Turns examples into pairs for one model, with the space before each answer in its proper place."""

    def __init__(self, preprocessor: Preprocessor, *, reads_answers: bool, as_written: bool) -> None:
        """
        Args:
            preprocessor: Holds the model and its tokenizer.
            reads_answers: Whether the metric reads the answers. If not, they are dropped.
            as_written: Whether no space may be added or dropped, as with `separator=""`.
        """
        anatomy = preprocessor.anatomy
        self._anatomy = anatomy
        self._reads_answers = reads_answers
        self._answers_continue_text = anatomy.is_causal and not (anatomy.classes or anatomy.is_encoder_decoder)
        self._spacing = Spacing(preprocessor, as_written=as_written)
        self._answer_tokeniser = AnswerTokeniser(preprocessor)

    def tokenise(self, place: int, case: Case, *, paired: bool) -> Pair:
        """Return the pair of the example at index `place`. Unless `paired`, its counterfactual is left out."""
        if self._reads_answers:
            self._check_booleans(case)
        spaced = self._place_space(case)
        answers = self._tokenise_answers(spaced.case)
        if len(answers) == 2 and answers[0] == answers[1]:
            raise DataError(f"The right and the wrong answer of {case.prompt.name} are the same. Correct one.")
        prompt = self._tokenise_input(spaced.case.prompt, adds_space=spaced.adds_space)
        counterfactual = None
        if paired and spaced.case.counterfactual is not None:
            counterfactual = self._tokenise_input(spaced.case.counterfactual, adds_space=spaced.adds_space)
        pair = Pair(place, case, prompt, counterfactual, answers)
        if pair.has_long_answer and not (pair.length and self._anatomy.is_causal):
            raise CentroidError("An answer of several tokens needs a decoder-only model. Give its first token.")
        return pair

    def has_long_answer(self, case: Case) -> bool:
        """Return whether an example has an answer of several tokens, without tokenising its prompt.

        One long answer makes the whole task count in log-probabilities, so this is asked of examples outside the slice
        that is being run. An answer that can't be read therefore gives False, and no error.
        """
        try:
            answers = self._tokenise_answers(self._place_space(case).case)
        except CentroidError:
            return False
        return any(branch.tail for answer in answers for branch in answer)

    def _check_booleans(self, case: Case) -> None:
        """Refuse True or False as an answer that isn't a class, before spacing or a cache takes it for 1 or 0."""
        for option, answer in (("toward", case.toward), ("versus", case.versus)):
            parts = answer if isinstance(answer, frozenset | tuple) else [answer]
            for part in parts:
                check_boolean_target(self._anatomy, option, part)

    def _place_space(self, case: Case) -> SpacedCase:
        """Drop answers that the metric doesn't read, and for a causal model, place the space before the answer."""
        if not self._reads_answers:
            case = replace(case, toward=None, versus=None)
        return self._spacing.place_space(case) if self._answers_continue_text else SpacedCase(case)

    def _tokenise_answers(self, case: Case) -> tuple[TokenAnswer, ...]:
        """Return the tokens of `toward` and then of `versus`, leaving out whichever the example lacks."""
        answers = []
        if case.toward is not None:
            answers.append(self._answer_tokeniser.tokenise(case.toward, "toward"))
        if case.versus is not None:
            answers.append(self._answer_tokeniser.tokenise(case.versus, "versus"))
        return tuple(answers)

    def _tokenise_input(self, example: Example, *, adds_space: bool) -> Example:
        """Return a prompt or a counterfactual as int64 tokens on the CPU. An image or a vector is left as it is."""
        if isinstance(example.value, str):
            return self._spacing.tokenise(example, adds_space=adds_space)
        if example.tokens is None:
            return example
        return replace(example, value=example.tokens.cpu().long())


class TokenisedTask(NamedTuple):
    """A task's examples in one model's tokens."""

    pairs: list[Pair]
    n_skipped: int
    """How many examples were left out because their prompt and counterfactual differ in length."""


def tokenise_task(task: Task, preprocessor: Preprocessor, *, paired: bool) -> TokenisedTask:
    """Return a task's pairs. Unless `paired`, the counterfactuals are left out.

    A pair whose halves can't be aligned is refused, or is skipped with a warning if the task has `skip_unequal`.
    """
    # A space that ends a prompt belongs to its answer. With a target there is none, and the space may be its token.
    as_written = task._separator == "" or task._target is not None
    tokeniser = PairTokeniser(preprocessor, reads_answers=needs_answers(task.metric), as_written=as_written)
    pairs: list[Pair] = []
    unequal: list[Pair] = []
    for place, case in enumerate(without_padding(task, preprocessor)):
        pair = tokeniser.tokenise(place, case, paired=paired)
        if can_align(pair, from_end=task.align == "end"):
            pairs.append(pair)
        elif task.skip_unequal:
            unequal.append(pair)
        else:
            raise unequal_lengths_error(pair, preprocessor)
    if not pairs:
        raise unequal_lengths_error(unequal[0], preprocessor)
    if unequal:
        warn(f"{len(unequal)} of {len(task)} pairs are skipped, as their halves differ in length.")
    if _needs_log_probabilities(task, pairs, tokeniser):
        pairs = [replace(pair, as_log_probability=True) for pair in pairs]
    return TokenisedTask(pairs, len(unequal))


def _needs_log_probabilities(task: Task, pairs: list[Pair], tokeniser: PairTokeniser) -> bool:
    """Return whether even one-token answers are to be scored as log-probabilities, and not as logits.

    An answer of several tokens has no logit, so if a task has one, all its examples take that scale. The examples
    outside this slice of the task count too, so that the metrics of different slices can be compared. With `versus`
    nothing needs doing, since a difference of two logits is a difference of log-probabilities already.
    """
    if task.metric != "logit_diff" or len(pairs[0].answers) != 1:
        return False
    if any(pair.has_long_answer for pair in pairs):
        return True
    used = {pair.case.index for pair in pairs}
    return any(tokeniser.has_long_answer(case) for case in task._all_cases if case.index not in used)


def can_align(pair: Pair, *, from_end: bool) -> bool:
    """Return whether each of a prompt's positions has a counterpart in its counterfactual.

    That needs equal lengths, unless both are tokens and may be lined up `from_end`.
    """
    are_both_tokens = pair.length > 0 and pair.counterfactual_tokens is not None
    return pair.length_difference == 0 or (from_end and are_both_tokens)


def unequal_lengths_error(pair: Pair, preprocessor: Preprocessor) -> DataError:
    """Return the error for a pair whose halves differ in length. It lists both halves' tokens, and the remedies."""
    halves = [preprocessor.token_texts(pair.tokens), preprocessor.token_texts(pair.counterfactual_tokens)]
    message = f"The halves of {pair.prompt.name} differ in length, so their positions don't correspond:\n"
    for tokens in halves:
        message += f"    {len(tokens)} tokens: {tokens}\n"
    message += "Reword one, or leave such pairs out with skip_unequal=True (--skip-unequal)."
    if all(halves) and not preprocessor.anatomy.is_encoder_decoder:
        message += ' To line their endings up, give the task align="end" (--align).'
    return DataError(message)
