"""The sources' changes from their baselines in one pass, and what targets read of them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

import torch
from jaxtyping import Float
from torch import Tensor

from lch_lens.engine.edges.edge_weights import Weights

AtTokens = Callable[[Float[Tensor, "#row #position reader source"]], Float[Tensor, "token reader source"]]
"""Gives each token of the pass the weights of its row and its position."""


class SourceChanges(Protocol):
    """Those of the sources that have run so far."""

    def write(self, changes: Float[Tensor, "token source d_model"]) -> None:
        """Take in the next sources'."""

    def read(
        self, stream: Float[Tensor, "token #reader d_model"], weights: Weights, at_tokens: AtTokens
    ) -> Float[Tensor, "token reader d_model"]:
        """Return the stream plus each reader's weighted sum of the changes."""


class ListedChanges:
    """For a user's passes. It is plain autograd, so any derivative can be taken through it, any number of times.

    Such a mask has one value at nearly all edges, so a reader takes a running sum and corrects it for a few sources.
    """

    def __init__(self, like: Tensor) -> None:
        self._like = like
        self._changes: list[Float[Tensor, "token d_model"]] = []
        self._sums: dict[int, Tensor] = {0: like.new_zeros(())}
        """By how many sources they are over."""

    def write(self, changes: Float[Tensor, "token source d_model"]) -> None:
        changes = changes.to(self._like)
        total = self._sums[len(self._changes)] + changes.sum(dim=1, keepdim=True)
        self._changes += changes.unbind(1)
        self._sums[len(self._changes)] = total

    def read(self, stream: Tensor, weights: Weights, at_tokens: AtTokens) -> Float[Tensor, "token reader d_model"]:
        _, _, n_readers, n_sources = weights.values.shape
        stream = stream + at_tokens(weights.usual) * self._sums[n_sources]
        if not (sources := weights.unusual_sources):
            return stream.expand(-1, n_readers, -1)
        corrections = at_tokens(weights.values[..., sources] - weights.usual)
        return torch.baddbmm(stream, corrections, torch.stack([self._changes[source] for source in sources], dim=1))


class BufferedChanges:
    """For a patcher's passes, which are differentiated once, in a dense mask.

    The changes lie in one buffer, and a stage's readers are one product with it. Their gradients go to a second buffer,
    so nothing is held for each edge at each token.
    """

    def __init__(self, like: Float[Tensor, "token d_model"], n_sources: int) -> None:
        self._buffers = _Buffers(like.new_empty(len(like), n_sources, like.shape[1]))
        self._link = like.new_zeros(())
        self._n_written = 0

    def write(self, changes: Float[Tensor, "token source d_model"]) -> None:
        sources = slice(self._n_written, self._n_written + changes.shape[1])
        self._link = _Write.apply(self._link, changes, self._buffers, sources)
        self._n_written = sources.stop

    def read(self, stream: Tensor, weights: Weights, at_tokens: AtTokens) -> Float[Tensor, "token reader d_model"]:
        return _Read.apply(self._link, stream, at_tokens(weights.values), self._buffers)


class _Buffers:
    """What the graph keeps. It holds no tensor of that graph, so there is no cycle to collect."""

    def __init__(self, values: Float[Tensor, "token source d_model"]) -> None:
        self.values = values
        self.gradients: Tensor | None = None


class _Write(torch.autograd.Function):
    """Returns a new `link`. Every later read depends on that, so in the backward pass they all come first."""

    @staticmethod
    def forward(ctx: Any, link: Tensor, changes: Tensor, buffers: _Buffers, sources: slice) -> Tensor:
        ctx.buffers, ctx.sources, ctx.like = buffers, sources, changes.new_empty(0)
        buffers.values[:, sources] = changes
        return link.clone()

    @staticmethod
    def backward(ctx: Any, link: Tensor) -> Any:
        gradients = ctx.buffers.gradients
        return link, None if gradients is None else gradients[:, ctx.sources].to(ctx.like), None, None


class _Read(torch.autograd.Function):
    """Returns what each reader gets, given the stream and its weights on the sources."""

    @staticmethod
    def forward(ctx: Any, link: Tensor, stream: Tensor, weights: Tensor, buffers: _Buffers) -> Tensor:
        ctx.buffers, ctx.link, ctx.stream_shape = buffers, torch.zeros_like(link), stream.shape
        ctx.save_for_backward(weights)
        return torch.baddbmm(stream, weights, buffers.values[:, : weights.shape[-1]])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        (weights,) = ctx.saved_tensors
        buffers, gradient, sources = ctx.buffers, gradient.contiguous(), slice(weights.shape[-1])
        if buffers.gradients is None:
            buffers.gradients = torch.zeros_like(buffers.values)
        buffers.gradients[:, sources].baddbmm_(weights.mT, gradient)
        return ctx.link, gradient.sum_to_size(ctx.stream_shape), gradient @ buffers.values[:, sources].mT, None
