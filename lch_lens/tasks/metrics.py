"""A task's metric, computed from one batch's logits.

A pair takes one row of the batch for each of its `tails`, and the logits are read at several *steps* of a row: at the
prompt's last token, and at each token of the tail. An answer's score adds up its tokens' scores along the steps, and
takes the log-sum-exp over its alternatives. A token's score is its log-probability, or, for "logit_diff" on answers of
one token, its logit less the mean logit. The metric is the score of `toward` less the score of `versus`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Literal, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lch_lens.errors import CentroidError
from lch_lens.models import Anatomy
from lch_lens.targets.located_targets import LocatedTarget
from lch_lens.tasks.answers import TokenAnswer
from lch_lens.tasks.pairs import Pair
from lch_lens.tasks.users_metric import UsersMetric

PairMetric = Literal["logit_diff", "prob_diff", "kl"] | UsersMetric | LocatedTarget
"""The name of a built-in metric, the user's function, or a target, whose values a pass reads in place of logits."""
_NO_TOKEN = -1
"""What pads a tensor of tokens."""


class _AnswerTensors(NamedTuple):
    """One answer of every pair in a batch, either `toward` or `versus`, as padded tensors that index the logits."""

    rows: Int[Tensor, "pair branch 1"]
    """The row of the batch in which each branch is read."""
    tails: Int[Tensor, "pair branch step"]
    """Each branch's tokens before its last."""
    last_tokens: Int[Tensor, "pair branch token"]
    """The tokens of which any one may end each branch."""


class TaskMetric:
    """Computes the metric of each pair in one batch, in which every pair has `rows_each` consecutive rows."""

    def __init__(self, pairs: Sequence[Pair], metric: PairMetric, anatomy: Anatomy, rows_each: int) -> None:
        self._pairs = pairs
        self._metric = metric
        self._device = anatomy.activation_template.device
        self._rows_each = rows_each

    def __call__(self, logits: Float[Tensor, "row step vocab"], clean: Callable[[], Tensor]) -> Float[Tensor, " pair"]:
        """Return each pair's metric, in at least float32. `clean` gives the unedited model's logits, for "kl"."""
        if logits.ndim != 3:
            raise CentroidError(f"This model's output, of shape {tuple(logits[:, 0].shape)}, isn't logits.")
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        if isinstance(self._metric, LocatedTarget):
            return logits[:, 0, 0]
        if isinstance(self._metric, UsersMetric):
            return self._metric(logits[:, 0], [pair.case.index for pair in self._pairs])
        if self._metric == "kl":
            return _negative_kl(logits[:, 0], clean()[:, 0].to(logits))

        highest_token = max(self._answer_tokens)
        if highest_token >= logits.shape[-1]:
            raise CentroidError(f"This model has {logits.shape[-1]} logits, so there is none numbered {highest_token}.")
        offsets = logits.mean(-1) if self._scores_logits else logits.logsumexp(-1)
        scores = [_answer_scores(answer, logits, offsets) for answer in self._answer_tensors]
        if self._metric == "prob_diff":
            scores = [score.exp() for score in scores]
        return scores[0] if len(scores) == 1 else scores[0] - scores[1]

    @property
    def needed_tokens(self) -> Int[Tensor, " token"] | None:
        """The only tokens whose logits matter, besides perhaps the mean logit; or None if all do."""
        return torch.tensor(self._answer_tokens, device=self._device) if self._scores_logits else None

    @property
    def needs_mean_logit(self) -> bool:
        """Whether an answer's logit is set against the mean logit. Between two answers that cancels."""
        return len(self._pairs[0].answers) < 2

    @cached_property
    def _scores_logits(self) -> bool:
        """Whether answers count as logits, and not log-probabilities. An answer of several tokens has no logit."""
        needs_probabilities = any(pair.as_log_probability or pair.has_long_answer for pair in self._pairs)
        return self._metric == "logit_diff" and not needs_probabilities

    @cached_property
    def _answer_tokens(self) -> list[int]:
        """The ids of the tokens in this batch's answers, whose logits the metric reads, in ascending order."""
        tokens: set[int] = set()
        for pair in self._pairs:
            for answer in pair.answers:
                for branch in answer:
                    tokens.update(branch.tail, branch.last_tokens)
        return sorted(tokens)

    @cached_property
    def _answer_tensors(self) -> list[_AnswerTensors]:
        """The indices into the batch's logits of the pairs' `toward`, and then of their `versus` if they have one."""
        answers_by_role = zip(*(pair.answers for pair in self._pairs), strict=True)
        return [self._as_tensors(answers) for answers in answers_by_role]

    def _as_tensors(self, answers: Sequence[TokenAnswer]) -> _AnswerTensors:
        """Return each pair's `toward`, or each one's `versus`, as padded indices that pick its logits all at once."""
        rows = []
        tails = []
        last_tokens = []
        for pair_index, answer in enumerate(answers):
            rows.append([[self._row_of(pair_index, branch.tail)] for branch in answer])
            tails.append([branch.tail for branch in answer])
            last_tokens.append([branch.last_tokens for branch in answer])
        return _AnswerTensors(
            rows=_padded(rows, 0).to(self._device),
            tails=_padded(tails, _NO_TOKEN).to(self._device),
            last_tokens=_padded(last_tokens, _NO_TOKEN).to(self._device),
        )

    def _row_of(self, pair_index: int, tail: tuple[int, ...]) -> int:
        """Return the batch's row in which an answer is scored: the first whose appended tokens start with `tail`."""
        beginnings = [row_tail[: len(tail)] for row_tail in self._pairs[pair_index].tails]
        return pair_index * self._rows_each + beginnings.index(tail)


def _negative_kl(
    logits: Float[Tensor, "pair vocab"], clean_logits: Float[Tensor, "pair vocab"]
) -> Float[Tensor, " pair"]:
    """Return minus KL(clean ‖ edited), which is 0 for the unedited model and falls as the prediction changes."""
    log_probabilities = logits.log_softmax(-1)
    clean_log_probabilities = clean_logits.log_softmax(-1)
    terms = clean_log_probabilities.exp() * (log_probabilities - clean_log_probabilities)
    return terms.nan_to_num(nan=0).sum(dim=-1)  # A token whose clean logit is -inf gives NaN, and should add nothing.


def _answer_scores(
    answer: _AnswerTensors, logits: Float[Tensor, "row step vocab"], offsets: Float[Tensor, "row step"]
) -> Float[Tensor, " pair"]:
    """Return each pair's score for one answer: the log-sum-exp, over its alternatives, of their tokens' summed scores.

    A token's score is its logit less `offsets`: the mean logit, or the log-sum-exp to give a log-probability. A step
    is a position at which one of the answer's tokens is predicted.
    """
    rows, tails, last_tokens = (tensor.to(logits.device) for tensor in answer)

    def token_scores(steps: Tensor, tokens: Tensor, padding_score: float) -> Tensor:
        """Return each token's logit less its offset, at the position that predicts it. Padding gets `padding_score`."""
        scores = logits[rows, steps, tokens] - offsets[rows, steps]
        return scores.where(tokens != _NO_TOKEN, padding_score)

    tail_steps = torch.arange(tails.shape[-1], device=logits.device)
    tail_scores = token_scores(tail_steps, tails, padding_score=0).sum(-1, keepdim=True)
    last_steps = (tails != _NO_TOKEN).sum(-1, keepdim=True)
    last_scores = token_scores(last_steps, last_tokens, padding_score=-torch.inf)
    return (tail_scores + last_scores).flatten(1).logsumexp(-1)


def _padded(lists: Sequence[Sequence[Sequence[int]]], padding: int) -> Int[Tensor, "pair branch entry"]:
    """Return ragged indices, a list for each alternative tail of each pair's answer, as one tensor to index logits."""
    width = max(len(entries) for branches in lists for entries in branches)
    by_pair = []
    for branches in lists:
        rows = [list(entries) + [padding] * (width - len(entries)) for entries in branches]
        by_pair.append(torch.tensor(rows, dtype=torch.long, device="cpu"))
    return pad_sequence(by_pair, batch_first=True, padding_value=padding)
