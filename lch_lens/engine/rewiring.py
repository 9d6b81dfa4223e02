"""A pass under a mask on its edges.

A source is the embedding, a head or an MLP. A target is a head's query, key or value, an MLP or the logits, before its
norm. Target `t` reads ``r − Σ (1 − k[t, s]) (o_s − b_s)``, for the live stream `r`, and each source's live output `o`
and baseline `b`. The stream itself is left to the model, so it stays the sum of the live outputs.

The changes ``o − b`` lie in one buffer, and a layer's targets are one product with it. Their gradients go to a second
buffer, so nothing is held for each edge at each token. Where most of a layer's targets read the same, the model's own
attention is given that, and only the other targets' queries, keys and values are computed here.

Heads that share keys and values can't differ in those within one call, so the attention is then called once for each
place in a group.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from lch_lens.engine.edits import ByPosition, Edit
from lch_lens.engine.forward import ForwardPass, raising
from lch_lens.engine.wiring import adds_up, no_edges
from lch_lens.errors import CentroidError
from lch_lens.models.kv_cache import mapped
from lch_lens.models.sites import Site
from lch_lens.models.stream import Block


@dataclass(frozen=True)
class Targets:
    """Some targets that read the same sources: a layer's heads, its MLP, or the logits."""

    weights: Float[Tensor, "#row #position reader source"]
    """``k − 1``. Unless all targets are `own`, a last reader stands for the others."""
    own: Int[Tensor, " reader"]
    """The targets that have a reader of their own, on the CPU. Of heads: all queries, then all keys, then values."""


@dataclass(frozen=True)
class Rewiring:
    """An edit of a whole pass."""

    blocks: Sequence[Block]
    sources: Sequence[Edit]
    """For the embedding and then each layer's heads and MLP, the edit that would put it at its baseline."""
    targets: Sequence[Targets | None]
    """For each layer's heads and MLP and then the logits. None where all their edges are kept."""

    def install(self, forward: ForwardPass) -> None:
        """Tap the model."""
        _RewiredPass(self, forward)


class _Changes:
    """Each source's change at each token, and the gradient in that."""

    def __init__(self, like: Float[Tensor, "token d_model"], n_sources: int) -> None:
        dtype = torch.promote_types(like.dtype, torch.float32)
        self.values = like.new_empty(len(like), n_sources, like.shape[1], dtype=dtype)
        self.gradients: Any = None


class _Write(torch.autograd.Function):
    """Returns a new `link`. Every later read depends on that, so in the backward pass they all come first."""

    @staticmethod
    def forward(ctx: Any, link: Tensor, live: Tensor, baseline: Tensor, changes: _Changes, first: int) -> Tensor:
        ctx.changes, ctx.part, ctx.like = changes, slice(first, first + live.shape[1]), live.new_empty(0)
        own = changes.values[:, ctx.part]
        torch.sub(live.to(own), baseline.to(own), out=own)
        return link.clone()

    @staticmethod
    def backward(ctx: Any, link: Tensor) -> Any:
        every = ctx.changes.gradients
        return link, None if every is None else every[:, ctx.part].to(ctx.like), None, None, None


class _Read(torch.autograd.Function):
    """Returns what each reader gets, given the stream and its weights on the sources."""

    @staticmethod
    def forward(ctx: Any, link: Tensor, stream: Tensor, weights: Tensor, changes: _Changes) -> Tensor:
        ctx.changes, ctx.link = changes, torch.zeros_like(link)
        ctx.save_for_backward(weights)
        return torch.baddbmm(stream[:, None], weights, changes.values[:, : weights.shape[-1]])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        (weights,), changes, gradient = ctx.saved_tensors, ctx.changes, gradient.contiguous()
        changes.gradients = torch.zeros_like(changes.values) if changes.gradients is None else changes.gradients
        part = slice(weights.shape[-1])
        changes.gradients[:, part].baddbmm_(weights.mT, gradient)
        return ctx.link, gradient.sum(dim=1), gradient @ changes.values[:, part].mT, None


class _HeadsAreRead(Exception):
    """Ends a further call of an attention layer."""


class _RewiredPass:
    def __init__(self, rewiring: Rewiring, forward: ForwardPass) -> None:
        self._forward, blocks = forward, rewiring.blocks
        self._n_sources = 1 + sum(block.heads.count + (block.mlp is not None) for block in blocks)
        self._needs_graph = any(own is not None and own.weights.requires_grad for own in rewiring.targets)
        sources, targets, first = iter(rewiring.sources), iter(rewiring.targets), 1
        forward.tap(blocks[0].start, partial(self._at_embedding, next(sources)))
        for block in blocks:
            forward.tap(block.start, self._at_block)
            if (own := next(targets)) is not None:
                _RewiredHeads(self, forward, block, own)
            forward.tap(block.heads.site, partial(self._at_heads, block, next(sources), first))
            first += block.heads.count
            if block.mlp is not None:
                if (own := next(targets)) is not None:
                    forward.tap(block.mlp.start, partial(self._before_mlp, block, own), edits=True, first=True)
                forward.tap(block.mlp.end, partial(self._at_mlp, block, next(sources), first))
                first += 1
        forward.tap(blocks[-1].end, partial(self._at_end, next(targets)), edits=True)

    def _at_embedding(self, edit: Edit, site: Site, raw: Tensor) -> None:
        if self._needs_graph:
            self._forward.graph.open()
        live, baseline = self._with_baseline(edit, site, raw)
        self._shape, self._changes = raw.shape[:2], _Changes(live, self._n_sources)
        self._link, self._total = self._changes.values.new_zeros(()), live.detach().to(self._changes.values, copy=True)
        self._write(live[:, None], baseline[:, None], 0)

    def _with_baseline(self, edit: Edit, site: Site, raw: Tensor) -> list[Float[Tensor, "token entry"]]:
        tensors = (raw, self._forward.edited(edit, site, raw.detach()))
        return [self._forward.laid_out(site, each)[0].flatten(end_dim=1) for each in tensors]

    def _write(self, live: Tensor, baseline: Tensor, first: int) -> None:
        self._link = _Write.apply(self._link, live, baseline, self._changes, first)

    def _at_block(self, _: Site, stream: Tensor) -> None:
        self._start = self._stream = stream.flatten(end_dim=1).to(self._changes.values, copy=True)

    def _at_heads(self, block: Block, edit: Edit, first: int, site: Site, raw: Tensor) -> None:
        z, baseline = self._with_baseline(edit, site, raw)
        assert block.heads.writer is not None
        if block.after_attention is None:  # Then the change is linear.
            self._write(block.head_outputs(z - baseline), z.new_zeros(()), first)
        else:
            self._write(block.head_outputs(z), block.head_outputs(baseline), first)
        total = z @ block.heads.writer().detach().to(z) + block.bias
        total = (total * block.scale(total)).to(self._stream)
        self._stream = self._stream + total
        self._total += total.detach()

    def _at_mlp(self, block: Block, edit: Edit, first: int, site: Site, raw: Tensor) -> None:
        live, baseline = (block.after_mlp(each[:, None]) for each in self._with_baseline(edit, site, raw))
        self._write(live, baseline, first)
        self._total += live[:, 0].detach().to(self._total)

    def read(self, targets: Targets, stream: Tensor | None = None) -> Float[Tensor, "token reader d_model"]:
        """Return what some targets read of a stream, or else of that at the start of this block."""
        weights = targets.weights.to(self._changes.values)
        if weights.shape[1] > 1:
            positions = torch.from_numpy(self._forward.positions(self._shape[1]))
            weights = ByPosition(weights.flatten(2)).at(positions).unflatten(2, weights.shape[2:])
        weights = weights.expand(*self._shape, -1, -1).flatten(end_dim=1)
        with torch.autocast(weights.device.type, enabled=False):
            return _Read.apply(self._link, self._start if stream is None else stream, weights, self._changes)

    def _before_mlp(self, block: Block, targets: Targets, _: Site, raw: Tensor) -> Tensor:
        return block.mlp_norm(self.read(targets, None if block.is_parallel else self._stream).to(raw)).reshape(
            raw.shape
        )

    def _at_end(self, targets: Targets | None, _: Site, raw: Tensor) -> Tensor | None:
        stream, cause = raw.flatten(end_dim=1), "its embedding, heads and MLPs don't add up to its residual stream"
        error = partial(no_edges, f"{cause}. A hook, a scale or another kind of layer changes that too")
        self._forward.later(~adds_up(self._total, stream, self._forward.anatomy.compute_dtype), raising(error))
        new = None if targets is None else self.read(targets, stream.to(self._total)).to(raw).reshape(raw.shape)
        del self._changes, self._link, self._total, self._start, self._stream
        return new


class _RewiredHeads:
    """One layer's heads, each with its own inputs."""

    def __init__(self, rewired: _RewiredPass, forward: ForwardPass, block: Block, targets: Targets) -> None:
        self._rewired, self._forward, self._block, self._targets = rewired, forward, block, targets
        self._vias, self._heads = targets.own // block.heads.count, targets.own % block.heads.count
        # A call serves the heads at one place in their groups. Those without keys or values of their own share one.
        places = torch.arange(block.heads.count, device="cpu") % block.group_size
        self._call_of = places.where(torch.isin(places, places[self._heads[self._vias > 0]]), -1)
        self._calls: list[int] = self._call_of.unique().tolist()
        self._forget()
        forward.tap(block.attention_input, self._at_input, edits=True, first=True)
        forward.before_call(block.attention, self._call_again)
        for site in dict.fromkeys(each.linear.site for each in block.projections):
            forward.tap(site, self._at_projection, edits=True, first=True)
        forward.tap(block.heads.site, self._at_heads, edits=True, first=True)

    def _forget(self) -> None:
        self._normed: Any = None
        self._projected: dict[int, Tensor] = {}
        self._outputs: dict[int, Tensor] = {}
        self._call = self._calls[0]

    def _at_input(self, _: Site, raw: Tensor) -> Tensor | None:
        if self._normed is None:
            normed = self._block.attention_norm(self._rewired.read(self._targets).to(raw))
            counts = self._vias.bincount(minlength=3).tolist()
            self._normed = normed.split([*counts, normed.shape[1] - sum(counts)], dim=1)
        return self._normed[-1].reshape(raw.shape) if self._normed[-1].numel() else None

    def _call_again(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if len(self._calls) > 1 and self._forward.input.n_past and not self._forward.is_ours:
            raise CentroidError(
                "This circuit gives different keys or values to heads that share them, which a key-value cache can't "
                "hold. Generate with use_cache=False; in TransformerLens, use_past_kv_cache=False."
            )
        for call in self._calls[1:]:
            self._call = call
            own_args, own_kwargs = mapped((args, kwargs), lambda tensor: tensor)  # A cache grows with each call.
            with suppress(_HeadsAreRead):
                module.forward(*own_args, **own_kwargs)
        self._call = self._calls[0]

    def _projection(self, via: int) -> Float[Tensor, "token reader d_head"]:
        if via not in self._projected:
            own, inputs = self._block.projections[via], self._normed[via].transpose(0, 1)
            weight, bias = (None if each is None else each.detach() for each in own.linear.map.read())
            assert weight is not None
            columns = own.columns[self._heads[self._vias == via]]
            starts, width = columns[:, 0].tolist(), columns.shape[1]
            step = starts[1] - starts[0] if len(starts) > 1 else 1
            if step and starts == list(range(starts[0], starts[-1] + 1, step)):  # Then no weight is copied.
                weights = weight[:, starts[0] : starts[-1] + width].unfold(1, width, step).transpose(0, 1)
            else:
                weights = torch.stack([weight[:, start : start + width] for start in starts])
            found = torch.bmm(inputs, weights.to(inputs)).transpose(0, 1)
            self._projected[via] = found if bias is None else found + bias[columns].to(found)
        return self._projected[via]

    def _at_projection(self, site: Site, raw: Tensor) -> Tensor:
        new = site.view(raw).flatten(end_dim=-2)
        new = new if self._normed[-1].numel() else new.detach()
        for via, own in enumerate(self._block.projections):
            heads = self._heads[self._vias == via]
            is_served = (self._call_of[heads] == self._call) | (via == 0)
            if own.linear.site is site and is_served.any():
                found = self._projection(via) if is_served.all() else self._projection(via)[:, is_served]
                new = new.index_copy(
                    1, own.columns[heads[is_served]].flatten().to(new.device), found.flatten(1).to(new)
                )
        return new.reshape(raw.shape)

    def _at_heads(self, site: Site, raw: Tensor) -> Tensor:
        z = site.view(raw)
        if self._call != self._calls[0]:
            self._outputs[self._call] = z
            raise _HeadsAreRead
        for call, other in self._outputs.items():
            z = other.where(self._block.heads.spread(self._call_of == call).to(z.device), z)
        self._forget()
        return z.reshape(raw.shape)
