"""The gradient in every edge, under a mask that has one value for all edges, in the memory of an ordinary pass.

Attribution patching and integrated gradients use such masks. All targets of a stage then read the same thing, so the
forward pass needs no input for each. An edge's gradient is the dot product of its source's change with the gradient in
its target's input. For a head, both are `d_model` wide, but each follows from something only `d_head` wide: the change
in its values, and the gradient in its query, key or value. So only those are kept. When the backward pass is over, and
has freed its activations, they are widened and multiplied for a few tokens at a time.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from lch_lens.engine.edges.source_changes import Change

PullBack = Callable[[slice], Float[Tensor, "token target d_model"]]
"""Returns the gradient in each of a stage's targets' inputs, at some of the pass's tokens."""

_HEADS_PER_CHUNK = 4
"""The tokens are cut into a chunk for each so many heads of a layer. A chunk's changes then take as much memory as
that many copies of the residual stream do for all tokens."""


@dataclass
class _Record:
    """What the backward pass needs. It holds no tensor of the autograd graph, which holds it, so it makes no cycle."""

    shapes: list[torch.Size]
    """The shape of each stage's weights."""
    mask_rows: Int[Tensor, " token"]
    """For each token, the index of its weights along the mask's rows and positions together."""
    template: Float[Tensor, "0 d_model"]
    """Has the dtype and the device in which changes are summed."""
    changes: list[Change] = field(default_factory=list)
    stages: dict[int, tuple[PullBack, float]] = field(default_factory=dict)
    """By stage, the gradients in its targets' inputs, and the factor by which it sees every change."""


class EdgeGradients:
    """Gathers what one pass's edges need for their gradients, and gives those to autograd."""

    def __init__(
        self,
        weights: Sequence[Float[Tensor, "#row #position target source"]],
        mask_rows: Int[Tensor, " token"],
        embedding: Float[Tensor, "token d_model"],
    ) -> None:
        """Tie a pass to each stage's `weights`, which need a gradient. `mask_rows` says which each token has."""
        shapes = [stage.shape for stage in weights]
        self._record = _Record(shapes, mask_rows.to(embedding.device), embedding.new_empty(0, embedding.shape[1]))
        self._zero = _GradientsAtTheEnd.apply(self._record, *weights)

    def add_sources(self, change: Change) -> None:
        """Record the next sources' change."""
        self._record.changes.append(replace(change, values=change.values.detach()))

    def add_stage(self, stage: int, pull_back: PullBack, scale: float) -> None:
        """Record how to get the gradients in a stage's inputs, in which every change has been multiplied by `scale`."""
        self._record.stages[stage] = (pull_back, scale)

    def watched(self, tensor: Tensor, receive: Callable[[Tensor], None]) -> Tensor:
        """Return a copy of a tensor, whose gradient is given to `receive` before the edges' gradients are computed."""
        tensor = tensor + self._zero.to(tensor)
        tensor.register_hook(receive)
        return tensor


class _GradientsAtTheEnd(torch.autograd.Function):
    """Makes a zero that is added to every watched tensor, so that its backward step comes after all of theirs."""

    @staticmethod
    def forward(ctx: Any, record: _Record, *weights: Tensor) -> Tensor:
        """Return a zero that depends on each stage's weights."""
        ctx.record = record
        ctx.empty_weights = weights[0].new_empty(0)  # For their dtype and device.
        return weights[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradient in each stage's weights."""
        with torch.autocast(ctx.record.template.device.type, enabled=False):
            gradients = _weight_gradients(ctx.record)
        return None, *(gradient.to(ctx.empty_weights) for gradient in gradients)


def _weight_gradients(record: _Record) -> list[Float[Tensor, "#row #position target source"]]:
    """Return the gradient in each stage's weights, summed over the tokens that share them."""
    totals = [record.template.new_zeros(shape) for shape in record.shapes]
    n_tokens = len(record.mask_rows)
    n_chunks = math.ceil(max(change.n_sources for change in record.changes) / _HEADS_PER_CHUNK)
    chunk_size = math.ceil(n_tokens / n_chunks)
    n_sources = sum(change.n_sources for change in record.changes)
    buffer = record.template.new_empty(chunk_size, n_sources, record.template.shape[1])
    for start in range(0, n_tokens, chunk_size):
        tokens = slice(start, start + chunk_size)
        mask_rows = record.mask_rows[tokens]
        changes = buffer[: len(mask_rows)]
        parts = changes.split([change.n_sources for change in record.changes], dim=1)
        for part, change in zip(parts, record.changes, strict=True):
            part.copy_(change.by_source(tokens))
        for stage, (pull_back, scale) in record.stages.items():
            total = totals[stage].flatten(end_dim=1)
            by_token = pull_back(tokens).to(changes) @ changes[:, : total.shape[-1]].mT
            total.index_put_((mask_rows,), by_token.mul_(scale), accumulate=True)
    return totals
