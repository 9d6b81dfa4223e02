"""Settling what a graph explains: one token that follows one prompt, perhaps set against another token.

The user may give no answer, an answer of several tokens, or a later `step` of the reply. In each case the reply's
earlier tokens are appended to the prompt, so that the graph is always of the very next token.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from lch_lens.calls import warn
from lch_lens.data.batching import Preprocessor
from lch_lens.data.example import Example
from lch_lens.data.prompts import PromptPair, PromptSet
from lch_lens.data.unmasked_padding import without_padding
from lch_lens.engine.forward import run
from lch_lens.engine.logits import Logits
from lch_lens.errors import CentroidError
from lch_lens.tasks.answers import Branch, TokenAnswer, parse_answer, refuse_right_and_wrong
from lch_lens.tasks.case import Case
from lch_lens.tasks.pair_tokeniser import PairTokeniser, can_align, unequal_lengths_error
from lch_lens.tasks.pairs import Pair
from lch_lens.tasks.task_data import TaskData


@dataclass(frozen=True)
class Question:
    """The arguments of `trace` that say which token to explain, with their texts in the model's tokens."""

    pair: Pair
    """The prompt and any counterfactual, without answers."""
    toward: TokenAnswer | None
    """The whole reply, or None for the model's own."""
    versus: TokenAnswer | None
    step: int
    """Which token of the reply to explain."""


class TracedToken(NamedTuple):
    """The token that a graph explains."""

    pair: Pair
    """The prompt followed by the reply's earlier tokens, with answers of one token."""
    probabilities: Float[Tensor, " vocab"]
    """The model's prediction after that prompt. It is empty if the graph is of a target, which has no answer."""

    @property
    def probability(self) -> float:
        """The answer's probability, or NaN for a target."""
        if not self.pair.answers:
            return math.nan
        return float(self.probabilities[list(self.pair.answers[0][0].last_tokens)].sum())


def tokenise_question(
    prompt: PromptPair, toward: Any, versus: Any, step: int, separator: str | None, preprocessor: Preprocessor
) -> Question:
    """Tokenise `trace`'s prompt and answers as a task's example is, and refuse a `toward` with no one token at `step`.

    A counterfactual of another length is accepted, with a warning.
    """
    if versus is None:
        refuse_right_and_wrong([toward])
        refuse_right_and_wrong(toward)
    (unpadded,) = without_padding(PromptSet([prompt]), preprocessor)
    case = Case(
        index=0,
        prompt=unpadded.prompt,
        counterfactual=unpadded.counterfactual,
        toward=None if toward is None else parse_answer("toward", toward, separator or ""),
        versus=None if versus is None else parse_answer("versus", versus, separator or ""),
    )
    tokeniser = PairTokeniser(preprocessor, reads_answers=True, as_written=separator == "")
    pair = tokeniser.tokenise(0, case, paired=True)
    _check_lengths(pair, preprocessor)
    right = None if toward is None else pair.answers[0]
    wrong = None if versus is None else pair.answers[-1]

    if step and not (pair.length and preprocessor.anatomy.is_causal):
        raise CentroidError("step= counts the tokens of a reply, and this model writes none. Leave it out.")
    # An answer with several branches has alternatives that differ before their last token.
    if right is not None and (len(right) > 1 or step > len(right[0].tail)):
        raise CentroidError(f"toward={toward!r} has no one token at step {step}. Give a longer text, or one token.")
    if wrong is not None and len(wrong) > 1:
        raise CentroidError(f"The members of versus={versus!r} must be one token each.")
    return Question(replace(pair, answers=()), right, wrong, step)


def _check_lengths(pair: Pair, preprocessor: Preprocessor) -> None:
    """Refuse a counterfactual that can't be lined up with the prompt, and warn of one that has another length."""
    if not can_align(pair, from_end=True):
        raise unequal_lengths_error(pair, preprocessor)
    if pair.length_difference:
        comparison = "longer" if pair.length_difference > 0 else "shorter"
        warn(
            f"The counterfactual is {abs(pair.length_difference)} {comparison} in tokens than the prompt. After their "
            "shared beginning, the two are lined up from their ends."
        )


def find_traced_token(data: TaskData, question: Question) -> TracedToken:
    """Append the reply's first `step` tokens to the prompt, and return it with the next token as the answer to trace.

    Without `toward`, the model's likeliest token is taken at each step. A `versus` that is too short to have a token at
    the step stands for its first token.
    """
    pair = question.pair
    if data.target is not None:
        return TracedToken(pair, torch.zeros(0, device="cpu"))
    step = question.step
    if question.toward is None:
        for _ in range(step):
            pair = _followed_by(pair, [int(_next_token_probabilities(data, pair).argmax())])
    elif step:
        pair = _followed_by(pair, question.toward[0].tail[:step])
    probabilities = _next_token_probabilities(data, pair)

    if question.toward is None:
        right = Branch(tail=(), last_tokens=(int(probabilities.argmax()),))
    else:
        right = _token_at(question.toward[0], step)
    if question.versus is None:
        return TracedToken(replace(pair, answers=((right,),)), probabilities)
    (versus,) = question.versus
    wrong = _token_at(versus, step if step <= len(versus.tail) else 0)
    if wrong == right:
        raise CentroidError("The answer and versus= are the same token there. Choose another, or another step=.")
    return TracedToken(replace(pair, answers=((right,), (wrong,))), probabilities)


def _next_token_probabilities(data: TaskData, pair: Pair) -> Float[Tensor, " vocab"]:
    """Run a pair's prompt, and return the model's probability for each token or class of the answer, on the CPU."""
    batch = data.batch([pair])
    logits = run(data.preprocessor.anatomy, batch.prompts, {"logits": Logits(batch.columns)})["logits"]
    return logits[0, 0].float().softmax(-1).cpu()


def _followed_by(pair: Pair, tokens: Sequence[int]) -> Pair:
    """Append tokens of the reply to a pair's prompt and any counterfactual, so that a later token can be traced."""
    reply = torch.tensor(tokens, dtype=torch.long, device="cpu")

    def extend(example: Example) -> Example:
        assert example.tokens is not None
        return replace(example, value=torch.cat([example.tokens, reply]))

    counterfactual = None if pair.counterfactual is None else extend(pair.counterfactual)
    return replace(pair, prompt=extend(pair.prompt), counterfactual=counterfactual)


def _token_at(branch: Branch, step: int) -> Branch:
    """Return the one-token answer at a step of a longer answer. At the last step it may have several alternatives."""
    tokens = (branch.tail[step],) if step < len(branch.tail) else branch.last_tokens
    return Branch(tail=(), last_tokens=tokens)
