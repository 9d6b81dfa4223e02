"""A pass under a mask on its edges.

Target `t` reads ``r − Σ (1 − k[t, s]) (o_s − b_s)`` before its norm. Here `r` is the live residual stream, `k` is the
mask, and `o` and `b` are each source's live output and its output at the baseline. The stream itself is left to the
model. This module taps the model where each source writes and where each target reads, and a `StreamLedger` does the
sums.

A source is read after every hook and edit on it. A hook between a source and the stream, or between the stream and a
target, acts on each edge that passes there. Where `with` blocks are nested, the innermost one that masks edges acts for
them all.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor, nn

from lch_lens.engine.edges.edge_weights import EdgeMask, Targets, targets_under
from lch_lens.engine.edges.rewired_heads import RewiredHeads
from lch_lens.engine.edges.source_changes import BufferedChanges, ListedChanges, SourceChanges
from lch_lens.engine.edges.source_outputs import head_outputs, linear_head_outputs, mlp_output
from lch_lens.engine.edges.stream_ledger import StreamLedger
from lch_lens.engine.edges.wiring import adds_up, no_edges_error
from lch_lens.engine.edits import Edit
from lch_lens.engine.forward import ForwardPass
from lch_lens.engine.reapplied_hooks import HookWatch, reapply_hooks, sites_within
from lch_lens.engine.state.pending_checks import failing_check
from lch_lens.engine.taps import Stage, Visit
from lch_lens.errors import CentroidError
from lch_lens.models.parts.sites import Site
from lch_lens.models.parts.stream import VIAS, Block, Norm

_NO_TENSOR = torch.empty(0, device="cpu")
"""Stands in for a tensor of the pass while there is none."""


@dataclass(frozen=True)
class Rewiring:
    """An edit of a whole pass, which puts its edges under a mask."""

    blocks: Sequence[Block]
    """How each layer reads and writes the residual stream."""
    sources: Sequence[Edit]
    """For the embedding and then each layer's heads and MLP, the edit that would put it at its baseline."""
    mask: EdgeMask
    """How much of each edge is kept."""

    @property
    def removes_to_zero(self) -> bool:
        """Whether the baseline is zero. The embedding's shows it, as processed weights may shift the heads'."""
        baseline = self.sources[0].baseline
        return isinstance(baseline, Tensor) and baseline.ndim == 1 and not baseline.any()

    def install(self, forward: ForwardPass) -> None:
        """Tap the model for as long as `forward` follows it. The taps keep the `RewiredPass` alive."""
        RewiredPass(self.blocks, forward)


class _SourceValues(NamedTuple):
    """The values of the embedding, of a layer's heads or of an MLP, with one row for each token of the pass."""

    live: Float[Tensor, "token entry"]
    baselines: list[Float[Tensor, "token entry"]]
    """What they would be at each mask's baseline."""


class RewiredPass:
    """Follows each pass under the edge mask of one `with` block, and the masks of those around it.

    Attributes:
        forward: The `ForwardPass` of that `with` block.
        watch: Tells where the user's hooks have changed a tensor that several edges pass through.
    """

    def __init__(self, blocks: Sequence[Block], forward: ForwardPass) -> None:
        self.forward = forward
        self.watch = HookWatch(site for block in blocks for site in _watched_sites(block))
        self._rewirings: list[Rewiring] = []
        """The masks of all open `with` blocks, outermost first."""
        self._owners: list[ForwardPass] = []
        """The `with` block that each mask belongs to."""
        for owner in forward.open_blocks:
            for rewiring in _rewirings_in(owner):
                self._rewirings.append(rewiring)
                self._owners.append(owner)
        self._zero_masks = [index for index, rewiring in enumerate(self._rewirings) if rewiring.removes_to_zero]
        self._n_sources = 1 + sum(block.heads.count + (block.mlp is not None) for block in blocks)
        self._stream_sites = [site for block in blocks for site in block.stream_sites][1:]  # The first is a source.
        self._rewired_heads: list[RewiredHeads] = []
        self._is_innermost = True
        """Whether no `with` block inside this one masks edges. Otherwise that one acts, and these taps do nothing."""
        self._reset()
        forward.on_begin.append(self._begin_pass)
        forward.stack.callback(self._reset)
        self._tap_model(blocks)

    # ---- Taps

    def tap(self, site: Site, visit: Visit, stage: Stage, *, edits: bool = False) -> None:
        """Call `visit` at a site in each pass, unless an inner `with` block masks edges too and so acts for both."""
        self.forward.tap(site, self._if_innermost(visit), stage=stage, edits=edits)

    def before_call(self, module: nn.Module, visit: Callable[..., Any]) -> None:
        """Call `visit` before a module runs, unless an inner `with` block masks edges too and so acts for both."""
        self.forward.before_call(module, self._if_innermost(visit))

    def _if_innermost(self, visit: Callable[..., Any]) -> Callable[..., Any]:
        """Return `visit`, made to do nothing while an inner `with` block masks edges too and so acts for both."""
        return lambda *arguments: visit(*arguments) if self._is_innermost else None

    def _tap_model(self, blocks: Sequence[Block]) -> None:
        """Tap every source, to record what it writes, and every target that may lose an edge, to replace its input."""
        stages = iter(targets_under([rewiring.mask for rewiring in self._rewirings]))
        self.tap(blocks[0].start, self._write_embedding, Stage.LAST)
        for block in blocks:
            self._tap_attention(block, next(stages))
            if block.mlp is not None:
                self._tap_mlp(block, next(stages))
        self.tap(blocks[-1].end, partial(self._rewire_logits, next(stages)), Stage.REWIRING, edits=True)

    def _tap_attention(self, block: Block, targets: Targets | None) -> None:
        """Tap a layer's heads as sources, and also as targets unless they keep all their edges."""
        self.tap(block.attention_entry, self._keep_attention_stream, Stage.BEFORE_HOOKS)
        if targets is not None:
            self._rewired_heads.append(RewiredHeads(self, block, targets))
        self.tap(block.heads.site, self._keep_source, Stage.LAST)
        self.tap(block.attention_written, partial(self._write_heads, block), Stage.LAST)

    def _tap_mlp(self, block: Block, targets: Targets | None) -> None:
        """Tap a layer's MLP as a source, and also as a target unless it keeps all its edges."""
        assert block.mlp is not None
        if targets is not None and block.shares_its_norm:
            rewire = partial(self._rewire_mlp_after_shared_norm, block, targets)
            self.tap(block.mlp.start, rewire, Stage.BEFORE_HOOKS, edits=True)
        elif targets is not None:
            # On a bridge the entry is `hook_resid_mid`, where a cache or a span means the stream, not the MLP's view.
            is_resid_mid = block.mlp_entry.side == "output" and bool(block.mlp_norm.modules)
            stage = Stage.LAST if is_resid_mid else Stage.BEFORE_HOOKS
            self.tap(block.mlp_entry, partial(self._rewire_mlp, block, targets), stage, edits=True)
        self.tap(block.mlp.end, self._keep_source, Stage.LAST)
        self.tap(block.mlp_written, partial(self._write_mlp, block), Stage.LAST)

    # ---- From pass to pass

    @property
    def is_in_users_block(self) -> bool:
        """Whether any of the masks is on passes that the user makes, as under `Circuit.knockout`."""
        return not all(owner.is_called_by_library for owner in self._owners)

    def weight(self, weight: Tensor) -> Tensor:
        """Return one of the model's weights, detached unless the user makes the pass and may want its gradient."""
        return weight if self.is_in_users_block else weight.detach()

    def _begin_pass(self) -> None:
        """Forget the last pass. Act in the new one only if no inner `with` block masks edges, as it acts for both."""
        self._reset()
        blocks_with_edges = [owner for owner in self.forward.open_blocks if _rewirings_in(owner)]
        self._is_innermost = blocks_with_edges[-1] is self.forward
        if self._is_innermost:
            self.watch.begin()

    def _reset(self) -> None:
        """Let go of all of a pass's tensors."""
        self.watch.end()
        for heads in self._rewired_heads:
            heads.reset()
        self._open_ledger: StreamLedger | None = None
        self._latest_source = _NO_TENSOR
        """The tensor at the latest source's site: the embedding, the heads' values, or an MLP's output."""
        self._attention_stream = _NO_TENSOR
        """The stream as it enters the current layer's attention."""
        self._n_groups_written = 0
        """How many of a `Rewiring`'s `sources` have been written."""

    @property
    def _ledger(self) -> StreamLedger:
        """The record of what this pass's sources wrote. A pass that skipped the embedding has none, and is refused."""
        if self._open_ledger is None:
            raise CentroidError("A circuit of edges needs every source, so the pass must start at the first block.")
        return self._open_ledger

    # ---- Sources

    def _keep_source(self, _: Site, raw: Tensor) -> None:
        """Keep a source's values until they reach the stream, by when any hooks on the way have been seen."""
        self._latest_source = raw

    def _take_source(self, site: Site) -> _SourceValues:
        """Return the latest source's live values and its baselines, and move on to the next source."""
        raw = self._latest_source
        removals = [rewiring.sources[self._n_groups_written] for rewiring in self._rewirings]
        self._n_groups_written += 1

        def by_token(tensor: Tensor) -> Float[Tensor, "token entry"]:
            laid_out, _ = self.forward.tensor_and_layout(site, tensor)
            return laid_out.flatten(end_dim=1)

        baselines = [self.forward.apply_edit(removal, site, raw) for removal in removals]
        return _SourceValues(by_token(raw), [by_token(baseline) for baseline in baselines])

    def _write_embedding(self, site: Site, raw: Tensor) -> None:
        """Start the pass's record of what sources write, with the first layer's input: the embedding."""
        if any(rewiring.mask.keep.requires_grad for rewiring in self._rewirings):
            self.forward.graph.open()  # Gradients go on, so that the metric can be differentiated in the mask.
        self._latest_source = raw
        embedding, baselines = self._take_source(site)
        embedding = embedding.to(torch.promote_types(raw.dtype, torch.float32))
        self._open_ledger = ledger = self._new_ledger(embedding.detach(), token_shape=raw.shape[:2])
        changes = [(embedding - baseline)[:, None] for baseline in baselines]
        ledger.write(changes, baselines[ledger.summed_mask].to(embedding))

    def _new_ledger(self, embedding: Float[Tensor, "token d_model"], token_shape: torch.Size) -> StreamLedger:
        """Return an empty record of what sources write: a buffer for a patcher's dense mask, a list for a user's."""
        changes: list[SourceChanges] = [
            BufferedChanges(embedding, self._n_sources) if owner.is_called_by_library else ListedChanges(embedding)
            for owner in self._owners
        ]
        return StreamLedger(
            self.forward,
            changes,
            zero_masks=self._zero_masks,
            is_users_pass=not any(owner.is_called_by_library for owner in self._owners),
            watch=self.watch,
            stream_sites=self._stream_sites,
            embedding=embedding,
            token_shape=token_shape,
        )

    def _write_heads(self, block: Block, _: Site, written: Tensor) -> None:
        """Record each head's output less its baseline, so that later targets can take out what their edges remove."""
        ledger = self._ledger
        z, baselines = self._take_source(block.heads.site)
        assert block.heads.writer is not None
        weight = self.weight(block.heads.writer()).to(z)
        bias = self.weight(block.bias(z))
        hooks = self.watch.changes(block.attention_outputs)
        if not (hooks or block.after_attention.modules):  # Then a head's output is linear in its values.
            changes = [linear_head_outputs(block, weight, z - baseline) for baseline in baselines]
            ledger.write(changes, baselines[ledger.summed_mask] @ weight + bias)
            return
        hooked_norm = self.watch.modules_with_hooks(block.after_attention.modules)
        outputs_at = partial(head_outputs, block, weight, bias, hooks, hooked_norm, written.shape)
        live = outputs_at(z)
        at_baselines = [outputs_at(baseline).heads for baseline in baselines]
        changes = [live.heads - at_baseline for at_baseline in at_baselines]
        ledger.write(changes, at_baselines[ledger.summed_mask].sum(dim=1) + live.rest)

    def _write_mlp(self, block: Block, _: Site, written: Tensor) -> None:
        """Record an MLP's output less its baseline, after any norm, so that later targets can take it out."""
        assert block.mlp is not None
        ledger = self._ledger
        baselines = self._take_source(block.mlp.end).baselines
        hooked_norm = self.watch.modules_with_hooks(block.after_mlp.modules)
        live = written.reshape(ledger.latest.total.shape).to(ledger.latest.total)
        at_baselines = [mlp_output(block, hooked_norm, written.shape, baseline).to(live) for baseline in baselines]
        changes = [(live - at_baseline)[:, None] for at_baseline in at_baselines]
        ledger.write(changes, at_baselines[ledger.summed_mask])

    # ---- Targets

    def _normed(self, norm: Norm, readers: Float[Tensor, "token reader d_model"]) -> Tensor:
        """Apply a norm to each of several targets' own inputs, with any hooks that the user has on that norm."""
        hooked_norm = self.watch.modules_with_hooks(norm.modules)
        if hooked_norm is None:
            return norm.plain(readers)
        # A hook is written for one tensor of the stream's shape, so it is given one reader at a time.
        streams = (reader.reshape(*self._ledger.token_shape, -1).clone() for reader in readers.unbind(1))
        return torch.stack([hooked_norm(stream).flatten(end_dim=1) for stream in streams], dim=1)

    def _keep_attention_stream(self, _: Site, raw: Tensor) -> None:
        """Keep the stream that enters a layer, to make its heads' inputs from. A copy, as a hook may overwrite it."""
        self._attention_stream = raw.clone()

    def attention_inputs(self, block: Block, targets: Targets, raw: Tensor) -> Float[Tensor, "token reader d_model"]:
        """Return each different input that the edge mask gives a layer's heads, after the norm and users' hooks.

        `raw` is what the model itself made of the stream. The pass is refused if the same steps don't reproduce it.
        """
        stream = self._attention_stream
        hooks = self.watch.changes(block.attention_inputs)

        def prepared(readers: Tensor) -> Tensor:
            normed = self._normed(block.attention_norm, readers)
            if not hooks:
                return normed
            return torch.stack([reapply_hooks(hooks, reader) for reader in normed.unbind(1)], dim=1)

        readers = self._ledger.read(targets, stream, self._ledger.latest)
        with torch.no_grad():
            expected = prepared(stream.reshape(len(readers), 1, -1)).reshape(raw.shape)
        error = partial(
            no_edges_error, f"something other than its norm changes the input of {block.attention_input.name!r}"
        )
        self.forward.check_later(~adds_up(expected, raw, self.forward.anatomy.compute_dtype), failing_check(error))
        return prepared(readers)

    def _rewire_mlp_after_shared_norm(self, block: Block, targets: Targets, _: Site, raw: Tensor) -> Tensor:
        """Return an MLP's input under the edge mask, normed anew, where it shares attention's norm, as in GPT-J."""
        readers = self._ledger.read(targets, self._attention_stream, self._ledger.before_latest)
        return self._normed(block.mlp_norm, readers).reshape(raw.shape)

    def _rewire_mlp(self, block: Block, targets: Targets, site: Site, raw: Tensor) -> Tensor:
        """Return the stream as the edge mask lets an MLP see it, with users' hooks that ran at this site reapplied."""
        hooks = self.watch.changes([site])
        stream = hooks[0].before if hooks else raw
        subtotal = self._ledger.before_latest if block.is_parallel else self._ledger.latest
        self._ledger.require_sum(stream, subtotal)
        return reapply_hooks(hooks, self._ledger.read(targets, stream, subtotal).reshape(raw.shape))

    def _rewire_logits(self, targets: Targets | None, _: Site, raw: Tensor) -> Tensor | None:
        """Return the final norm's input under the edge mask, or None if it keeps all edges. Check and end the pass."""
        ledger = self._ledger
        ledger.require_sum(raw, ledger.latest)
        rewired = None if targets is None else ledger.read(targets, raw, ledger.latest).reshape(raw.shape)
        self._reset()
        if not self.forward.is_called_by_library:
            self.forward.run_pending_checks()  # A refusal must come before the user gets any logits.
        return rewired


def _rewirings_in(forward: ForwardPass) -> list[Rewiring]:
    """Return the edge masks among one `with` block's edits."""
    return [edit for edit in forward.edits if isinstance(edit, Rewiring)]


def _watched_sites(block: Block) -> list[Site]:
    """Return a layer's sites where a user's hook acts on several edges at once, and must be reapplied to each."""
    norms = (block.attention_norm, block.after_attention, block.mlp_norm, block.after_mlp)
    within_norms = [site for norm in norms for module in norm.modules for site in sites_within(module)]
    projections = [site for via in range(len(VIAS)) for site in block.projection_inputs(via)]
    return [*within_norms, *projections, *block.attention_inputs, *block.attention_outputs, *block.stream_sites]
