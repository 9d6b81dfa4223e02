"""A pass under a mask on its edges.

A source is the embedding, a head or an MLP. A target is a head's query, key or value, an MLP or the logits, before its
norm. Target `t` reads ``r − Σ (1 − k[t, s]) (o_s − b_s)``, for the live stream `r`, and each source's live output `o`
and baseline `b`. The stream itself is left to the model, and the pass checks that it is the sum of the live outputs.

A source is read after every hook and edit on it. A hook between a source and the stream, or between the stream and a
target, acts on each edge that passes there. Where blocks are nested, the innermost one with edges acts for them all.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from lch_lens.engine.edges.edge_weights import EdgeMask, Targets, as_a_fresh_sum, targets_under
from lch_lens.engine.edges.rewired_heads import RewiredHeads
from lch_lens.engine.edges.source_changes import BufferedChanges, ListedChanges, SourceChanges
from lch_lens.engine.edges.source_outputs import head_outputs, linear_head_outputs, mlp_output
from lch_lens.engine.edges.wiring import adds_up, no_edges
from lch_lens.engine.edits import ByPosition, Edit
from lch_lens.engine.forward import ForwardPass, Visit, raising
from lch_lens.engine.taps import Stage
from lch_lens.engine.users_hooks import HookWatch, sites_within, through
from lch_lens.errors import CentroidError
from lch_lens.models.parts.sites import Site
from lch_lens.models.parts.stream import Block, Norm

_NOTHING = torch.empty(0, device="cpu")
_ROUNDING = 2e-6
"""The share of the stream that can be left of it in float32, when all that was written to it is taken out again."""
_NOT_A_SUM = (
    "its embedding, heads and MLPs don't add up to what its layers read. A scale or another kind of layer does that. "
    "So does a hook or an SAE that changes the residual stream itself by more than a fixed vector, since that change "
    "can't be shared out among the sources"
)


@dataclass(frozen=True)
class Rewiring:
    """An edit of a whole pass."""

    blocks: Sequence[Block]
    sources: Sequence[Edit]
    """For the embedding and then each layer's heads and MLP, the edit that would put it at its baseline."""
    mask: EdgeMask

    @property
    def removes_to_zero(self) -> bool:
        """Whether the baseline is zero."""
        embedding = self.sources[0].baseline
        return isinstance(embedding, Tensor) and embedding.ndim == 1 and not embedding.any()

    def install(self, forward: ForwardPass) -> None:
        """Tap the model."""
        RewiredPass(self.blocks, forward)


@dataclass(frozen=True)
class _Written:
    """What has been written to the stream, up to some source."""

    total: Float[Tensor, "token d_model"]
    """Without a graph."""
    unchanged: Float[Tensor, "token d_model"]
    """The part that isn't among the changes: the baselines' outputs, and biases."""


def _rewirings_in(forward: ForwardPass) -> list[Rewiring]:
    return [edit for edit in forward.edits if isinstance(edit, Rewiring)]


class RewiredPass:
    """The state of one pass, under a block's mask and those of the blocks around it."""

    def __init__(self, blocks: Sequence[Block], forward: ForwardPass) -> None:
        self.forward = forward
        self._rewirings = [(block, edit) for block in forward.open_blocks for edit in _rewirings_in(block)]
        self._n_sources = 1 + sum(block.heads.count + (block.mlp is not None) for block in blocks)
        self._heads: list[RewiredHeads] = []
        self._acts = True
        self._with_zeros = [place for place, (_, rewiring) in enumerate(self._rewirings) if rewiring.removes_to_zero]
        self._summed = self._with_zeros[-1] if self._with_zeros else -1
        """The mask from whose changes the stream's sum is made. If its baseline is zero, they then cancel in that."""
        self.watch = HookWatch(site for block in blocks for site in _watched_sites(block))
        self._forget()
        forward.on_begin.append(self._begin)
        forward.stack.callback(self._forget)

        stages = iter(targets_under([rewiring.mask for _, rewiring in self._rewirings]))
        self.tap(blocks[0].start, self._at_embedding, Stage.LAST)
        for block in blocks:
            self._tap_attention(block, next(stages))
            if block.mlp is not None:
                self._tap_mlp(block, next(stages))
        self._stream_sites = [site for block in blocks for site in block.stream_sites][1:]
        self.tap(blocks[-1].end, partial(self._at_end, next(stages)), Stage.REWIRING, edits=True)

    # ---- Taps

    def tap(self, site: Site, visit: Visit, stage: Stage, *, edits: bool = False) -> None:
        """Call `visit` at a site, in each pass for which this block acts."""
        self.forward.tap(site, self._if_acting(visit), stage=stage, edits=edits)

    def before_call(self, module: nn.Module, visit: Callable[..., Any]) -> None:
        """Likewise, before a module's call."""
        self.forward.before_call(module, self._if_acting(visit))

    def _if_acting(self, visit: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *arguments: visit(*arguments) if self._acts else None

    def _tap_attention(self, block: Block, targets: Targets | None) -> None:
        self.tap(block.attention_entry, self._at_attention, Stage.BEFORE_HOOKS)
        if targets is not None:
            self._heads.append(RewiredHeads(self, block, targets))
        self.tap(block.heads.site, self._keep_source, Stage.LAST)
        self.tap(block.attention_written, partial(self._write_heads, block), Stage.LAST)

    def _tap_mlp(self, block: Block, targets: Targets | None) -> None:
        assert block.mlp is not None
        if targets is not None and block.shares_its_norm:
            self.tap(block.mlp.start, partial(self._after_shared_norm, block, targets), Stage.BEFORE_HOOKS, edits=True)
        elif targets is not None:
            # On a bridge this is `hook_resid_mid`, where a cache or a span means the stream and not the MLP's view.
            stage = Stage.LAST if block.mlp_entry.side == "output" and block.mlp_norm.modules else Stage.BEFORE_HOOKS
            self.tap(block.mlp_entry, partial(self._before_mlp, block, targets), stage, edits=True)
        self.tap(block.mlp.end, self._keep_source, Stage.LAST)
        self.tap(block.mlp_written, partial(self._write_mlp, block), Stage.LAST)

    # ---- From pass to pass

    @property
    def is_in_users_block(self) -> bool:
        """Whether any of the masks is on passes that the user makes."""
        return not all(block.is_ours for block, _ in self._rewirings)

    def weight(self, weight: Tensor) -> Tensor:
        """Return one of the model's weights. Only the user's own pass can want a gradient in it."""
        return weight if self.is_in_users_block else weight.detach()

    def _begin(self) -> None:
        self._forget()
        self._acts = [block for block in self.forward.open_blocks if _rewirings_in(block)][-1] is self.forward
        if self._acts:
            self.watch.begin()

    def _forget(self) -> None:
        self.watch.end()
        for heads in self._heads:
            heads.reset()
        self._changes: list[SourceChanges] = []
        self._source = _NOTHING
        """The latest source's values."""
        self._stream = _NOTHING
        """As this block's attention reads it."""
        self._written: list[_Written] = []
        """Before and after the latest sources."""
        self._n_groups_written = 0
        self._added: dict[Site, Tensor] = {}
        """The fixed vectors that the user's hooks have added to the stream."""

    # ---- Sources

    def _at_embedding(self, site: Site, raw: Tensor) -> None:
        if any(rewiring.mask.keep.requires_grad for _, rewiring in self._rewirings):
            self.forward.graph.open()
        self._source = raw
        embedding, baselines = self._source_values(site)
        self._shape = raw.shape[:2]
        embedding = embedding.to(torch.promote_types(raw.dtype, torch.float32))
        self._changes = [
            BufferedChanges(embedding.detach(), self._n_sources) if block.is_ours else ListedChanges(embedding.detach())
            for block, _ in self._rewirings
        ]
        self._write([(embedding - baseline)[:, None] for baseline in baselines], baselines[self._summed].to(embedding))

    def _keep_source(self, _: Site, raw: Tensor) -> None:
        self._source = raw

    def _source_values(self, site: Site) -> tuple[Float[Tensor, "token entry"], list[Float[Tensor, "token entry"]]]:
        """Return the latest source's live values, and those at each mask's baseline."""
        raw = self._source
        edits = [rewiring.sources[self._n_groups_written] for _, rewiring in self._rewirings]
        tensors = [raw, *(self.forward.edited(edit, site, raw) for edit in edits)]
        live, *baselines = (self.forward.laid_out(site, tensor)[0].flatten(end_dim=1) for tensor in tensors)
        return live, baselines

    def _write(
        self, changes: Sequence[Float[Tensor, "token source d_model"]], unchanged: Float[Tensor, "token d_model"]
    ) -> None:
        """Take in some sources' changes under each mask, and all else that they write under the summed one."""
        for of_mask, change in zip(self._changes, changes, strict=True):
            of_mask.write(change)
        before = self._written[-1] if self._written else _Written(unchanged.new_zeros(()), unchanged.new_zeros(()))
        unchanged = unchanged.to(before.total)
        total = before.total + changes[self._summed].detach().to(unchanged).sum(dim=1) + unchanged.detach()
        self._written = [before, _Written(total, before.unchanged + unchanged)]
        self._n_groups_written += 1

    def _write_heads(self, block: Block, _: Site, written: Tensor) -> None:
        z, baselines = self._source_values(block.heads.site)
        assert block.heads.writer is not None
        weight, bias = self.weight(block.heads.writer()).to(z), self.weight(block.bias(z))
        hooks = self.watch.changes(block.attention_outputs)
        if not (hooks or block.after_attention.modules):  # Then the change is linear.
            changes = [linear_head_outputs(block, weight, z - baseline) for baseline in baselines]
            self._write(changes, baselines[self._summed] @ weight + bias)
            return
        outputs = partial(head_outputs, block, weight, bias, hooks, self.watch.hooked(block.after_attention.modules))
        live, rest = outputs(z, written.shape)
        removed = [outputs(baseline, written.shape)[0] for baseline in baselines]
        self._write([live - each for each in removed], removed[self._summed].sum(dim=1) + rest)

    def _write_mlp(self, block: Block, _: Site, written: Tensor) -> None:
        assert block.mlp is not None
        baselines = self._source_values(block.mlp.end)[1]
        output = partial(mlp_output, block, self.watch.hooked(block.after_mlp.modules), written.shape)
        like = self._written[-1].total
        live = written.reshape(like.shape).to(like)
        removed = [output(baseline).to(live) for baseline in baselines]
        self._write([(live - each)[:, None] for each in removed], removed[self._summed])

    def _with_added_vectors(self, total: Float[Tensor, "token d_model"]) -> Float[Tensor, "token d_model"]:
        for call in self.watch.changes(self._stream_sites):
            if call.site not in self._added:
                # What a hook adds to another stream is what it added to this one only if it is a fixed vector.
                other = -call.before.detach()
                self._added[call.site] = (call.again(other) - other).detach().reshape(total.shape).to(total)
            total = total + self._added[call.site]
        return total

    def _require_sum(self, stream: Tensor, total: Float[Tensor, "token d_model"]) -> None:
        """Check that the stream is what the sources wrote, and any fixed vectors that the user's hooks added."""
        is_sum = adds_up(
            self._with_added_vectors(total), stream.reshape(total.shape), self.forward.anatomy.compute_dtype
        )
        self.forward.later(~is_sum, raising(partial(no_edges, _NOT_A_SUM)))

    # ---- Targets

    def _read(self, targets: Targets, stream: Tensor, written: _Written) -> Float[Tensor, "token reader d_model"]:
        """Return what some targets read, given the stream and what their sources wrote to it."""
        total = written.total

        def at_tokens(weights: Tensor) -> Tensor:
            weights = weights.to(total)
            if weights.shape[1] > 1:
                positions = torch.from_numpy(self.forward.positions(self._shape[1]))
                weights = ByPosition(weights.flatten(2)).at(positions).unflatten(2, weights.shape[2:])
            return weights.expand(*self._shape, -1, -1).flatten(end_dim=1)

        if stream.numel() != total.numel():
            raise no_edges("each head has its own copy of the stream. Turn off use_split_qkv_input and use_attn_in")
        read, by_mask = stream.reshape(total.shape).to(total), dict(enumerate(targets.weights))
        # Under a zero baseline, a target without edges would be left with rounding, which its norm would blow up.
        # So would its gradient, which is then huge, if that were added to the stream's and taken from the sources'.
        if self._can_leave_out(stream):
            read, by_mask = written.unchanged, as_a_fresh_sum(targets.weights, self._with_zeros)
        elif self._with_zeros:
            read = self._with_added_vectors(total) + (read - read.detach())
        read = read[:, None]
        with torch.autocast(total.device.type, enabled=False):
            for place, weights in by_mask.items():
                read = self._changes[place].read(read, weights, at_tokens)
        if self._with_zeros:
            is_rounding = read.norm(dim=-1, keepdim=True) < _ROUNDING * total.norm(dim=-1)[:, None, None]
            read = read - read.detach() * is_rounding
        return read.to(stream)

    def _can_leave_out(self, stream: Tensor) -> bool:
        """Return whether a user's gradient may come this way, and the stream holds nothing that the sources don't."""
        is_users = not any(block.is_ours for block, _ in self._rewirings)
        has_other_parts = self.forward.graph.is_open or self.watch.changes(self._stream_sites)
        return bool(self._with_zeros) and is_users and stream.requires_grad and not has_other_parts

    def _normed(self, norm: Norm, readers: Float[Tensor, "token reader d_model"]) -> Tensor:
        """A hook is written for one tensor of the stream's shape, so it is given one reader at a time."""
        if (hooked := self.watch.hooked(norm.modules)) is None:
            return norm.plain(readers)
        each = [hooked(reader.reshape(*self._shape, -1).clone()).flatten(end_dim=1) for reader in readers.unbind(1)]
        return torch.stack(each, dim=1)

    def _at_attention(self, _: Site, raw: Tensor) -> None:
        if not self._written:
            raise CentroidError("A circuit of edges needs every source, so the pass must start at the first block.")
        self._stream = raw.clone()  # A hook on the norm may overwrite it.

    def attention_inputs(self, block: Block, targets: Targets, raw: Tensor) -> Float[Tensor, "token reader d_model"]:
        """Return what each of a layer's readers is given after the norm. `raw` is what the model made of the stream."""
        stream, hooks = self._stream, self.watch.changes(block.attention_inputs)

        def given(readers: Tensor) -> Tensor:
            normed = self._normed(block.attention_norm, readers)
            return torch.stack([through(hooks, each) for each in normed.unbind(1)], dim=1) if hooks else normed

        readers = self._read(targets, stream, self._written[-1])
        with torch.no_grad():
            expected = given(stream.reshape(len(readers), 1, -1)).reshape(raw.shape)
        error = partial(no_edges, f"something other than its norm changes the input of {block.attention_input.name!r}")
        self.forward.later(~adds_up(expected, raw, self.forward.anatomy.compute_dtype), raising(error))
        return given(readers)

    def _after_shared_norm(self, block: Block, targets: Targets, _: Site, raw: Tensor) -> Tensor:
        readers = self._read(targets, self._stream, self._written[-2])
        return self._normed(block.mlp_norm, readers).reshape(raw.shape)

    def _before_mlp(self, block: Block, targets: Targets, site: Site, raw: Tensor) -> Tensor:
        hooks = self.watch.changes([site])
        stream = hooks[0].before if hooks else raw
        written = self._written[-2 if block.is_parallel else -1]
        self._require_sum(stream, written.total)
        return through(hooks, self._read(targets, stream, written).reshape(raw.shape))

    def _at_end(self, targets: Targets | None, _: Site, raw: Tensor) -> Tensor | None:
        self._require_sum(raw, self._written[-1].total)
        new = None if targets is None else self._read(targets, raw, self._written[-1]).reshape(raw.shape)
        self._forget()
        if not self.forward.is_ours:
            self.forward.settle()
        return new


def _watched_sites(block: Block) -> list[Site]:
    """Return the sites of a block at which a user's hook would act on several edges at once."""
    norms = (block.attention_norm, block.after_attention, block.mlp_norm, block.after_mlp)
    within_norms = [site for norm in norms for module in norm.modules for site in sites_within(module)]
    projections = [site for via in range(3) for site in block.projection_inputs(via)]
    return [*within_norms, *projections, *block.attention_inputs, *block.attention_outputs, *block.stream_sites]
