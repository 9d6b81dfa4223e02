"""The sources' changes from their baselines in one pass, and the weighted sums of them that readers take.

There are three ways to keep them. A user's pass has a sparse mask and may be differentiated in any way, so it gets a
plain list, as does any mask with one value for all edges. A patcher's other passes have a dense mask and one backward
pass, so they get one buffer and a custom gradient. MIB's curve has a rule of its own for a norm after the attention.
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


def _as_one_source(values: Float[Tensor, "token d_model"]) -> Float[Tensor, "token 1 d_model"]:
    """Return the change of a single source that is already as wide as the stream."""
    return values[:, None]


@dataclass(frozen=True)
class Change:
    """The outputs of the embedding, of a layer's heads or of an MLP, less their outputs at a baseline.

    Heads' changes are kept as changes in their values, which take the memory of one head's output, and widened on use.
    """

    values: Float[Tensor, "token ..."]
    n_sources: int = 1
    widen: Callable[[Tensor], Float[Tensor, "token source d_model"]] = _as_one_source
    """Turns any tokens' `values` into what each source adds to the stream there."""
    factor: float = 1.0
    """What that is then multiplied by."""
    renormalised: Callable[[Float[Tensor, "token reader source"]], Float[Tensor, "token reader d_model"]] | None = None
    """For `RenormalisedChanges`: what readers with some weights add to the stream, in place of a weighted sum."""

    def by_source(self, tokens: slice | None = None) -> Float[Tensor, "token source d_model"]:
        """Return each source's change at some tokens, or at all."""
        changes = self.widen(self.values if tokens is None else self.values[tokens])
        if self.factor == 1:
            return changes
        return changes.to(torch.promote_types(changes.dtype, torch.float32)) * self.factor


class SourceChanges(Protocol):
    """The changes of the sources that have run so far, under one mask's baseline."""

    def write(self, change: Change) -> Float[Tensor, "token d_model"]:
        """Record the next sources' change, and return its sum over those sources."""

    def read(
        self, stream: Float[Tensor, "token #reader d_model"], weights: Weights, at_tokens: AtTokens
    ) -> Float[Tensor, "token reader d_model"]:
        """Return each target's input: the stream plus its weighted sum of the sources' changes from their baselines."""


class ListedChanges:
    """The changes under a mask that has its usual value at nearly all edges, as a circuit's has.

    A reader takes a running sum of all the changes with the usual weight, and corrects that for the few sources that
    have another. This is plain autograd, so any derivative can be taken, any number of times.
    """

    def __init__(self, embedding: Float[Tensor, "token d_model"]) -> None:
        self._embedding = embedding
        """All changes are summed in its dtype and on its device."""
        self._change_of_source: list[tuple[Change, int]] = []
        """For each source, the change that it is a part of, and the number of that change's first source."""
        self._widened: dict[int, Float[Tensor, "token d_model"]] = {}
        """The changes of the sources that have needed a correction, and of those written with them."""
        self._sum_of_first: dict[int, Tensor] = {0: embedding.new_zeros(())}
        """Maps a number of sources to the sum of the changes of that many first ones. Only the last two are kept."""

    def write(self, change: Change) -> Float[Tensor, "token d_model"]:
        """Record the next sources' change, and the running sum that `read` starts from. Return the change's sum."""
        n_before = len(self._change_of_source)
        self._change_of_source += [(change, n_before)] * change.n_sources
        total = change.by_source().to(self._embedding).sum(dim=1)
        before = self._sum_of_first[n_before]
        self._sum_of_first = {n_before: before, n_before + change.n_sources: before + total[:, None]}
        return total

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
        changes = torch.stack([self._change_of(source) for source in sources], dim=1)
        return torch.baddbmm(stream, corrections, changes)

    def _change_of(self, source: int) -> Float[Tensor, "token d_model"]:
        """Return one source's change, which is widened the first time that it is needed."""
        if source not in self._widened:
            change, first_source = self._change_of_source[source]
            self._widened.update(enumerate(change.by_source().to(self._embedding).unbind(1), first_source))
        return self._widened[source]


class RenormalisedChanges:
    """The changes under MIB's rule: a norm after the attention acts on each target's own mixture of the heads."""

    def __init__(self, embedding: Float[Tensor, "token d_model"]) -> None:
        self._embedding = embedding
        self._changes: list[Change] = []

    def write(self, change: Change) -> Float[Tensor, "token d_model"]:
        """Record the next sources' change, and return its sum over those sources."""
        self._changes.append(change)
        return change.by_source().to(self._embedding).sum(dim=1)

    def read(
        self, stream: Float[Tensor, "token #reader d_model"], weights: Weights, at_tokens: AtTokens
    ) -> Float[Tensor, "token reader d_model"]:
        """Return each target's input: the stream plus what its weights make of each earlier layer's heads and MLP."""
        remaining = at_tokens(weights.values)
        for change in self._changes:
            if remaining.shape[-1] == 0:  # A parallel block's MLP doesn't read that block's heads.
                break
            change_weights, remaining = remaining.tensor_split([change.n_sources], dim=-1)
            if change.renormalised is None:
                stream = torch.baddbmm(stream, change_weights, change.by_source().to(stream))
            else:
                stream = stream + change.renormalised(change_weights).to(stream)
        return stream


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

    def write(self, change: Change) -> Float[Tensor, "token d_model"]:
        """Copy the next sources' change into the buffer, for later targets to `read`, and return its sum."""
        changes = change.by_source()
        sources = slice(self._n_written, self._n_written + changes.shape[1])
        self._link = _Write.apply(self._link, changes, self._buffers, sources)
        self._n_written = sources.stop
        return self._buffers.changes[:, sources].sum(dim=1)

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
