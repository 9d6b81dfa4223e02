"""A task's metric, on one batch's logits."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lch_lens.errors import CentroidError
from lch_lens.models import Anatomy
from lch_lens.tasks.pairs import Pair


class _Branches(NamedTuple):
    """Those of each pair's `toward`, or of its `versus`. Tokens are padded by -1."""

    rows: Int[Tensor, "pair branch 1"]
    tails: Int[Tensor, "pair branch step"]
    lasts: Int[Tensor, "pair branch token"]


class TaskMetric:
    """Gives each pair's metric, from the logits of its `rows_each` rows."""

    def __init__(self, pairs: Sequence[Pair], metric: str | UsersMetric, anatomy: Anatomy, rows_each: int) -> None:
        self.pairs, self.metric, self._device, self._rows_each = pairs, metric, anatomy.like.device, rows_each

    def __call__(self, logits: Float[Tensor, "row step vocab"], clean: Callable[[], Tensor]) -> Float[Tensor, " pair"]:
        if logits.ndim != 3:
            raise CentroidError(f"This model's output, of shape {tuple(logits[:, 0].shape)}, isn't logits.")
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        if self.metric == "kl":
            own, reference = logits[:, 0].log_softmax(-1), clean()[:, 0].to(logits).log_softmax(-1)
            return (reference.exp() * (own - reference)).nan_to_num(nan=0).sum(dim=-1)
        if isinstance(self.metric, UsersMetric):
            return self.metric(logits[:, 0], [pair.case.index for pair in self.pairs])
        if (most := max(self._tokens)) >= logits.shape[-1]:
            raise CentroidError(f"This model has {logits.shape[-1]} logits, so there is none numbered {most}.")
        centres = logits.mean(-1) if self._are_logits else logits.logsumexp(-1)

        def logs(rows: Tensor, steps: Tensor, tokens: Tensor, padding: float) -> Tensor:
            return (logits[rows, steps, tokens] - centres[rows, steps]).where(tokens >= 0, padding)

        totals = []
        for rows, tails, lasts in ([each.to(logits.device) for each in side] for side in self._sides):
            before = logs(rows, torch.arange(tails.shape[-1], device=logits.device), tails, 0).sum(-1, keepdim=True)
            last = logs(rows, (tails >= 0).sum(-1, keepdim=True), lasts, -torch.inf)
            totals.append((before + last).flatten(1).logsumexp(-1))
        totals = [total.exp() for total in totals] if self.metric == "prob_diff" else totals
        return totals[0] - sum(totals[1:])

    @cached_property
    def _are_logits(self) -> bool:
        needs_probabilities = any(pair.as_log_probability or any(pair.tails) for pair in self.pairs)
        return self.metric == "logit_diff" and not needs_probabilities

    @cached_property
    def _tokens(self) -> list[int]:
        branches = (branch for pair in self.pairs for answer in pair.answers for branch in answer)
        return sorted({token for branch in branches for token in (*branch.tail, *branch.lasts)})

    @property
    def tokens(self) -> Int[Tensor, " token"] | None:
        """The only logits that it reads, if it is a difference between some."""
        is_difference = self._are_logits and len(self.pairs[0].answers) == 2
        return torch.tensor(self._tokens, device=self._device) if is_difference else None

    @cached_property
    def _sides(self) -> list[_Branches]:
        def padded(lists: Sequence[Sequence[Sequence[int]]], value: int) -> Tensor:
            most = max(len(own) for each in lists for own in each)
            rows = [
                torch.tensor([[*own, *[value] * (most - len(own))] for own in each], device="cpu").long()
                for each in lists
            ]
            return pad_sequence(rows, batch_first=True, padding_value=value).to(self._device)

        def row_of(place: int, tail: tuple[int, ...]) -> int:
            return place * self._rows_each + [own[: len(tail)] for own in self.pairs[place].tails].index(tail)

        return [
            _Branches(
                padded([[[row_of(place, branch.tail)] for branch in own] for place, own in enumerate(answers)], 0),
                padded([[branch.tail for branch in own] for own in answers], -1),
                padded([[branch.lasts for branch in own] for own in answers], -1),
            )
            for answers in zip(*(pair.answers for pair in self.pairs), strict=True)
        ]


class UsersMetric:
    """A function of the user's. One that closes over the task's answers gets the whole task's rows, in their order."""

    def __init__(self, function: Any, n_examples: int, anatomy: Anatomy) -> None:
        self._function, self._n_examples, self._anatomy = function, n_examples, anatomy
        parameters = inspect.signature(function).parameters.values()
        self._takes_indices = sum(p.default is p.empty and p.kind < p.VAR_POSITIONAL for p in parameters) > 1
        self._is_rowwise: bool | None = None

    def __call__(self, logits: Float[Tensor, "pair vocab"], indices: Sequence[int]) -> Float[Tensor, " pair"]:
        if self._is_rowwise is None:
            self._is_rowwise = self._takes_indices or self._treats_rows_alike(logits[:1].detach())
        if self._is_rowwise:
            return self._checked(logits, indices)
        if len(set(indices)) < len(indices):
            return torch.cat([self(row[None], [index]) for row, index in zip(logits, indices, strict=True)])
        places = torch.tensor(indices, device=logits.device)
        whole = logits[:1].detach().expand(self._n_examples, -1).index_copy(0, places, logits)
        values = self._checked(whole, ())
        return values[places.to(values.device)]

    def _treats_rows_alike(self, row: Float[Tensor, "1 vocab"]) -> bool:
        try:
            one, every = (self._function(row.repeat(count, 1)).flatten() for count in (1, self._n_examples))
            return len(one) == 1 and torch.allclose(every, one, rtol=1e-5, atol=1e-12, equal_nan=True)
        except (RuntimeError, LookupError, ValueError, AssertionError, AttributeError):
            return False  # If the whole task's rows fail too, that error is the user's to see.

    def _checked(self, logits: Float[Tensor, "row vocab"], indices: Sequence[int]) -> Float[Tensor, " row"]:
        arguments = [torch.tensor(indices, device="cpu")] * self._takes_indices
        value = self._function(logits, *arguments)
        if not isinstance(value, Tensor) or value.numel() != len(logits) or value.requires_grad < logits.requires_grad:
            raise CentroidError(
                f"The metric must give one differentiable number for each example. It gets logits of shape "
                f"{tuple(logits.shape)}: don't take their mean over the batch, detach them or argmax them."
            )
        if self._anatomy.processing and not torch.allclose(self._function(logits + 1, *arguments), value, 1e-3, 1e-3):
            self._anatomy.require_unprocessed("A metric that changes when all logits move alike")
        return value.flatten()
