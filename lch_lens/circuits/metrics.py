"""A task's metric, on one batch's logits."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from lch_lens.circuits.pairs import Pair
from lch_lens.errors import CentroidError
from lch_lens.models import Anatomy


class TaskMetric:
    """Gives each pair's metric. If answers `continue` past their first token, each has its own row."""

    def __init__(self, pairs: Sequence[Pair], metric: Any, anatomy: Anatomy, *, continues: bool) -> None:
        self.pairs, self.metric, self.continues, self._anatomy = pairs, metric, continues, anatomy

    def __call__(self, logits: Float[Tensor, "row step vocab"], clean: Callable[[], Tensor]) -> Float[Tensor, " pair"]:
        if logits.ndim != 3:
            raise CentroidError(f"This model's output, of shape {tuple(logits[:, 0].shape)}, isn't logits.")
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        if self.metric == "kl":
            own, reference = logits[:, 0].log_softmax(-1), clean()[:, 0].to(logits).log_softmax(-1)
            return (reference.exp() * (own - reference)).nan_to_num(nan=0).sum(dim=-1)
        if callable(self.metric):
            return self._users(logits[:, 0])
        most, sides = self._answers
        if most >= logits.shape[-1]:
            raise CentroidError(f"This model has {logits.shape[-1]} logits, so there is none numbered {most}.")
        is_relative = self.metric == "logit_diff" and not self.continues
        centre = logits.mean(-1, keepdim=True) if is_relative else logits.logsumexp(-1, keepdim=True)
        totals = []
        for side, (ids, used) in enumerate(sides):
            rows = slice(side, None, len(sides)) if self.continues else slice(None)
            ids, used = ids.to(logits.device), used.to(logits.device)
            logs = logits[rows, : ids.shape[1]].gather(-1, ids.clamp(min=0)) - centre[rows, : ids.shape[1]]
            totals.append(logs.where(ids >= 0, -torch.inf).logsumexp(-1).where(used, 0).sum(dim=1))
        totals = [total.exp() for total in totals] if self.metric == "prob_diff" else totals
        return totals[0] - sum(totals[1:])

    @property
    def tokens(self) -> Int[Tensor, " token"] | None:
        """The only logits that it reads, if it is a difference between some."""
        if self.metric != "logit_diff" or self.continues or len(self.pairs[0].answers) < 2:
            return None
        tokens = {token for pair in self.pairs for (step,) in pair.answers for token in step}
        return torch.tensor(sorted(tokens)).to(self._anatomy.like.device)

    @cached_property
    def _answers(self) -> tuple[int, list[tuple[Int[Tensor, "pair step token"], Bool[Tensor, "pair step"]]]]:
        """The highest token; and for `toward` and `versus`, each step's tokens, padded by -1, and the real steps."""
        sides, highest, device = [], 0, self._anatomy.like.device
        for answers in zip(*(pair.answers for pair in self.pairs), strict=True):
            steps, most = max(map(len, answers)), max(len(step) for answer in answers for step in answer)
            ids = torch.tensor([
                [[*step, *[-1] * (most - len(step))] for step in (*answer, *[(0,)] * (steps - len(answer)))]
                for answer in answers
            ])  # fmt: skip
            used = torch.arange(steps) < torch.tensor(list(map(len, answers)))[:, None]
            sides.append((ids.to(device), used.to(device)))
            highest = max(highest, int(ids.max()))
        return highest, sides

    def _users(self, logits: Float[Tensor, "pair vocab"]) -> Float[Tensor, " pair"]:
        parameters = inspect.signature(self.metric).parameters.values()
        takes_indices = sum(p.default is p.empty and p.kind < p.VAR_POSITIONAL for p in parameters) > 1
        indices = [torch.tensor([pair.case.index for pair in self.pairs])] * takes_indices
        value = self.metric(logits, *indices)
        if not isinstance(value, Tensor) or value.numel() != len(logits) or value.requires_grad < logits.requires_grad:
            raise CentroidError(
                f"The metric must give one differentiable number for each example. It gets logits of shape "
                f"{tuple(logits.shape)}: don't take their mean over the batch, detach them or argmax them."
            )
        if self._anatomy.processing and not torch.allclose(self.metric(logits + 1, *indices), value, 1e-3, 1e-3):
            self._anatomy.require_unprocessed("A metric that changes when all logits move alike")
        return value.flatten()
