"""The sources' changes from their baselines in one pass, and the weighted sums of them that readers take.

There are two ways to keep them. A user's pass has a sparse mask and may be differentiated in any way, so it gets a
plain list. A patcher's pass has a dense mask and one backward pass, so it gets one buffer and a custom gradient.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from jaxtyping import Float
from torch import Tensor

from lch_lens.engine.edges.edge_weights import Weights

AtTokens = Callable[[Float[Tensor, "#row #position reader source"]], Float[Tensor, "token reader source"]]
"""Gives each token of the pass the weights of its row and its position."""


class SourceChanges(Protocol):
    """The changes of the sources that have run so far, under one mask's baseline."""

    def write(self, changes: Float[Tensor, "token source d_model"]) -> None:
        """Record the next sources' outputs less their baselines: the embedding's, a layer's heads', or an MLP's."""

    def read(
        self, stream: Float[Tensor, "token #reader d_model"], weights: Weights, at_tokens: AtTokens
    ) -> Float[Tensor, "token reader d_model"]:
        """Return each target's input: the stream plus its weighted sum of the sources' changes from their baselines."""


class ListedChanges:
    """The changes in a user's pass. This is plain autograd, so any derivative can be taken, any number of times.

    A circuit's mask has its usual value at nearly all edges. So a reader takes a running sum of all the changes with
    the usual weight, and corrects that for the few sources that have another.
    """

    def __init__(self, embedding: Float[Tensor, "token d_model"]) -> None:
        self._embedding = embedding
        """All changes are kept in its dtype and on its device."""
        self._changes: list[Float[Tensor, "token d_model"]] = []
        self._sum_of_first: dict[int, Tensor] = {0: embedding.new_zeros(())}
        """Maps a number of sources to the sum of the changes of that many first ones."""

    def write(self, changes: Float[Tensor, "token source d_model"]) -> None:
        """Record the next sources' outputs less their baselines, and the running sum that `read` starts from."""
        changes = changes.to(self._embedding)
        total = self._sum_of_first[len(self._changes)] + changes.sum(dim=1, keepdim=True)
        self._changes += changes.unbind(1)
        self._sum_of_first[len(self._changes)] = total

    def read(
        self, stream: Float[Tensor, "token #reader d_model"], weights: Weights, at_tokens: AtTokens
    ) -> Float[Tensor, "token reader d_model"]:
        """Return each target's input: the stream plus its weighted sum of the sources' changes from their baselines."""
        _, _, n_readers, n_sources = weights.values.shape
        # Most edges have one weight, so take a running sum with that, and correct it for the few other sources.
        stream = stream + at_tokens(weights.usual) * self._sum_of_first[n_sources]
        sources = weights.unusual_sources
        if not sources:
            return stream.expand(-1, n_readers, -1)
        corrections = at_tokens(weights.values[..., sources] - weights.usual)
        changes = torch.stack([self._changes[source] for source in sources], dim=1)
        return torch.baddbmm(stream, corrections, changes)


class BufferedChanges:
    """The changes in a patcher's pass, which is differentiated once, in a dense mask.

    The changes lie in one buffer, and a stage's readers are one product with it. Their gradients go to a second buffer,
    so nothing is held for each edge at each token.

    Autograd can't see through the buffers, so a scalar called the *link* tells it the order. Each write makes a new
    link, and each read takes the latest. In the backward pass, all later reads therefore add to the gradients of a
    source's changes before that source's write hands them on.
    """

    def __init__(self, embedding: Float[Tensor, "token d_model"], n_sources: int) -> None:
        n_tokens, d_model = embedding.shape
        self._buffers = _Buffers(embedding.new_empty(n_tokens, n_sources, d_model))
        self._link = embedding.new_zeros(())
        self._n_written = 0

    def write(self, changes: Float[Tensor, "token source d_model"]) -> None:
        """Copy the next sources' outputs less their baselines into the buffer, for later targets to `read`."""
        sources = slice(self._n_written, self._n_written + changes.shape[1])
        self._link = _Write.apply(self._link, changes, self._buffers, sources)
        self._n_written = sources.stop

    def read(
        self, stream: Float[Tensor, "token #reader d_model"], weights: Weights, at_tokens: AtTokens
    ) -> Float[Tensor, "token reader d_model"]:
        """Return each target's input: the stream plus its weighted sum of the sources' changes from their baselines."""
        return _Read.apply(self._link, stream, at_tokens(weights.values), self._buffers)


@dataclass
class _Buffers:
    """What the autograd graph keeps of a `BufferedChanges`. It holds no tensor of that graph, so it makes no cycle."""

    changes: Float[Tensor, "token source d_model"]
    """Each source's change. Those of sources that haven't run yet are undefined."""
    gradients: Float[Tensor, "token source d_model"] | None = None
    """The gradient in each change, summed over the reads whose backward pass has run. None before the first."""


class _Write(torch.autograd.Function):
    """Copies some sources' changes into the buffer of a `BufferedChanges`."""

    @staticmethod
    def forward(ctx: Any, link: Tensor, changes: Tensor, buffers: _Buffers, sources: slice) -> Tensor:
        """Buffer sources' changes from their baselines. Later reads take the returned scalar, to order autograd."""
        ctx.buffers = buffers
        ctx.sources = sources
        ctx.empty_changes = changes.new_empty(0)  # For their dtype and device.
        buffers.changes[:, sources] = changes
        return link.clone()

    @staticmethod
    def backward(ctx: Any, link_gradient: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        """Return the gradient in these sources' changes, which later targets' `_Read.backward` summed in a buffer."""
        gradients = ctx.buffers.gradients
        changes_gradient = None if gradients is None else gradients[:, ctx.sources].to(ctx.empty_changes)
        return link_gradient, changes_gradient, None, None


class _Read(torch.autograd.Function):
    """Takes weighted sums of the changes in the buffer of a `BufferedChanges`."""

    @staticmethod
    def forward(ctx: Any, link: Tensor, stream: Tensor, weights: Tensor, buffers: _Buffers) -> Tensor:
        """Return each target's input: the stream plus its weighted sum of the sources' changes from their baselines."""
        ctx.buffers = buffers
        ctx.link_gradient = torch.zeros_like(link)  # `link` only makes this backward run before the writes' do.
        ctx.stream_shape = stream.shape
        ctx.save_for_backward(weights)
        n_sources = weights.shape[-1]
        return torch.baddbmm(stream, weights, buffers.changes[:, :n_sources])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        """Return the stream's and the weights' gradients. The sources' go to a buffer, for `_Write.backward`."""
        (weights,) = ctx.saved_tensors
        n_sources = weights.shape[-1]
        buffers = ctx.buffers
        gradient = gradient.contiguous()
        if buffers.gradients is None:
            buffers.gradients = torch.zeros_like(buffers.changes)
        buffers.gradients[:, :n_sources].baddbmm_(weights.mT, gradient)
        stream_gradient = gradient.sum_to_size(ctx.stream_shape)
        weights_gradient = gradient @ buffers.changes[:, :n_sources].mT
        return ctx.link_gradient, stream_gradient, weights_gradient, None
