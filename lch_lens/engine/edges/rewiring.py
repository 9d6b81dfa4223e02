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

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor, nn

from lch_lens.engine.edges.attention_calls import AttentionCalls
from lch_lens.engine.edges.edge_gradients import EdgeGradients
from lch_lens.engine.edges.edge_weights import EdgeMask, Targets, targets_under
from lch_lens.engine.edges.own_projections import UseWeight
from lch_lens.engine.edges.probing import adds_up, no_edges_error
from lch_lens.engine.edges.rewired_heads import RewiredHeads
from lch_lens.engine.edges.source_changes import (
    BufferedChanges,
    Change,
    ListedChanges,
    RenormalisedChanges,
    SourceChanges,
)
from lch_lens.engine.edges.source_outputs import head_changes, hooked_head_outputs, mlp_output, renormalised_change
from lch_lens.engine.edges.stream_ledger import StreamLedger, Subtotal, TokenWeights
from lch_lens.engine.edits import Edit
from lch_lens.engine.forward import ForwardPass
from lch_lens.engine.reapplied_hooks import HookWatch, hooks_at, reapply_hooks, sites_within
from lch_lens.engine.state.pending_checks import failing_check
from lch_lens.engine.taps import Stage, Visit
from lch_lens.engine.user_code import has_users_code
from lch_lens.errors import CentroidError
from lch_lens.models.parts.sites import Site
from lch_lens.models.parts.stream import Block, Norm

MOST_INPUT_ENTRIES = 2**27
"""A pass keeps its targets' inputs for the backward pass only if they have at most this many entries together."""
LONG_PROMPT = 64
"""From this many tokens on, attending costs enough that `PlaceAttention` is worth its trial."""
_NO_TENSOR = torch.empty(0, device="cpu")
"""Stands in for a tensor of the pass while there is none."""


@dataclass(frozen=True)
class Rewiring:
    """An edit of a whole pass, which puts its edges under a mask."""

    blocks: Sequence[Block]
    """How each layer reads and writes the residual stream."""
    sources: Sequence[Edit]
    """For the embedding, each layer's sources, and last any per-layer embeddings: the edit that removes it."""
    mask: EdgeMask
    """How much of each edge is kept."""
    can_attend_by_place: Callable[[], bool] = lambda: False
    """Says whether `PlaceAttention` is right for this model."""
    renormalises: bool = False
    """Whether a norm after the attention acts on each target's own mixture of the heads, as in MIB's code."""

    @property
    def starts_by_row(self) -> bool:
        """Whether each row has its own first position. Before it, the sources' baselines are their live values."""
        return callable(self.sources[0].first_position)

    @property
    def removes_to_zero(self) -> bool:
        """Whether the baseline is zero. The embedding's shows it, as processed weights may shift the heads'."""
        if self.starts_by_row:
            return False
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
        gradients: Gathers the current pass's gradients in the edges, if the mask has one value for them all.
        recomputes_inputs: Whether heads' inputs are too large to keep, so that the backward pass computes them again.
        attends_by_place: Whether each of an attention layer's calls computes only the heads that it serves.
    """

    def __init__(self, blocks: Sequence[Block], forward: ForwardPass) -> None:
        self.forward = forward
        watched_sites = [site for block in blocks for site in _watched_sites(block)]
        self.watch = HookWatch(watched_sites)
        self._rewirings: list[Rewiring] = []
        """The masks of all open `with` blocks, outermost first."""
        self._owners: list[ForwardPass] = []
        """The `with` block that each mask belongs to."""
        for owner in forward.open_blocks:
            for rewiring in _rewirings_in(owner):
                self._rewirings.append(rewiring)
                self._owners.append(owner)
        _refuse_late_start_inside(self._rewirings)
        self._zero_masks = [index for index, rewiring in enumerate(self._rewirings) if rewiring.removes_to_zero]
        self._needs_gradient = any(rewiring.mask.keep.requires_grad for rewiring in self._rewirings)
        # The shortcuts of a gradient in the mask work on parts of tensors, which a user's hook isn't written for.
        self._takes_shortcuts = self._needs_gradient and len(self._rewirings) == 1
        self._takes_shortcuts = self._takes_shortcuts and not any(map(hooks_at, watched_sites))
        self._may_attend_by_place = self._takes_shortcuts and _has_plain_grouped_attention(blocks, forward)
        masks = [rewiring.mask for rewiring in self._rewirings]
        self._stages = targets_under(masks, can_defer_gradients=self._takes_shortcuts)
        self._n_sources = 1 + sum(block.n_sources for block in blocks)
        self._stream_sites = [site for block in blocks for site in block.stream_sites][1:]  # The first is a source.
        self._rewired_heads: list[RewiredHeads] = []
        self._calls: dict[int, AttentionCalls] = {}
        """By layer, the calls of the attention layers that are rewired."""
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
        stages = iter(self._stages)
        self.tap(blocks[0].start, self._write_embedding, Stage.LAST)
        n_later_embeddings = sum(block.per_layer is not None for block in blocks)
        for layer, block in enumerate(blocks):
            self._tap_attention(layer, block, next(stages))
            if block.mlp is not None:
                self._tap_mlp(block, next(stages))
            if block.per_layer is not None:
                self._tap_per_layer_embedding(block, next(stages), -n_later_embeddings)
                n_later_embeddings -= 1
            if block.scale != 1:
                self.tap(block.end, partial(self._scale_stream, block.scale), Stage.BEFORE_HOOKS)
        self.tap(blocks[-1].end, partial(self._rewire_logits, next(stages)), Stage.REWIRING, edits=True)

    def _tap_attention(self, layer: int, block: Block, targets: Targets | None) -> None:
        """Tap a layer's heads as sources, and also as targets unless they keep all their edges."""
        self.tap(block.attention_entry, self._keep_attention_stream, Stage.BEFORE_HOOKS)
        lender = None if block.keys_from is None else self._calls.get(block.keys_from)
        if targets is not None:
            self._rewired_heads.append(RewiredHeads(self, block, targets, lender))
            self._calls[layer] = self._rewired_heads[-1].calls
        elif lender is not None:
            self._calls[layer] = AttentionCalls(self, block, torch.arange(0, device="cpu"), lender)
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

    def _tap_per_layer_embedding(self, block: Block, targets: Targets | None, index: int) -> None:
        """Tap the step that adds a per-layer embedding. `index` is that of the embedding in a `Rewiring`'s sources."""
        step = block.per_layer
        assert step is not None
        if targets is not None:
            self.tap(step.embedding, partial(self._rewire_layer_embedding, targets, index), Stage.LAST, edits=True)
            self.tap(step.entry, partial(self._rewire_gate, targets), Stage.BEFORE_HOOKS, edits=True)
        self.tap(step.written, self._write_per_layer_embedding, Stage.LAST)

    # ---- From pass to pass

    @property
    def is_in_users_block(self) -> bool:
        """Whether any of the masks is on passes that the user makes, as under `Circuit.knockout`."""
        return not all(owner.is_called_by_library for owner in self._owners)

    @property
    def weight(self) -> UseWeight:
        """Gives one of the model's weights, detached unless the user makes the pass and may want its gradient."""
        return (lambda weight: weight) if self.is_in_users_block else Tensor.detach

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
        for calls in self._calls.values():
            calls.reset()
        self.gradients: EdgeGradients | None = None
        self.recomputes_inputs = False
        self.attends_by_place = False
        self._open_ledger: StreamLedger | None = None
        self._latest_source = _NO_TENSOR
        """The tensor at the latest source's site: the embedding, the heads' values, or an MLP's output."""
        self._attention_stream = _NO_TENSOR
        """The stream as it enters the current layer's attention."""
        self._n_groups_written = 0
        """How many of a `Rewiring`'s `sources` have been written."""

    @property
    def ledger(self) -> StreamLedger:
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
        self._start_graph()
        self._latest_source = raw
        embedding, baselines = self._take_source(site)
        embedding = embedding.to(torch.promote_types(raw.dtype, torch.float32))
        at_tokens = self._token_weights(raw.shape[:2], embedding)
        self._open_ledger = self._new_ledger(embedding.detach(), at_tokens)
        if self._takes_shortcuts:
            self._choose_shortcuts(embedding.detach(), at_tokens)
        changes = [Change(embedding - baseline) for baseline in baselines]
        self._write(changes, baselines[self.ledger.summed_mask].to(embedding))

    def _start_graph(self) -> None:
        """Turn gradients on for the rest of the pass, if the metric is to be differentiated in the mask."""
        if self._needs_gradient:
            self.forward.graph.open()

    def _token_weights(self, token_shape: torch.Size, template: Tensor) -> TokenWeights:
        """Return what gives each token of this pass its weights, in the dtype and on the device of `template`."""
        positions = None
        if any(targets is not None and targets.weights[0].values.shape[1] > 1 for targets in self._stages):
            positions = torch.from_numpy(self.forward.positions(token_shape[1]))
        return TokenWeights(token_shape, positions, template.new_empty(0).detach())

    def _new_ledger(self, embedding: Float[Tensor, "token d_model"], at_tokens: TokenWeights) -> StreamLedger:
        """Return an empty record of what sources write: a buffer for a patcher's dense mask, and else a list."""
        has_distinct_targets = any(targets is not None and len(targets.distinct) for targets in self._stages)
        changes: list[SourceChanges] = []
        for owner, rewiring in zip(self._owners, self._rewirings, strict=True):
            if rewiring.renormalises:
                changes.append(RenormalisedChanges(embedding))
            elif owner.is_called_by_library and has_distinct_targets:
                changes.append(BufferedChanges(embedding, self._n_sources))
            else:
                changes.append(ListedChanges(embedding))
        return StreamLedger(
            self.forward,
            changes,
            zero_masks=self._zero_masks,
            is_users_pass=not any(owner.is_called_by_library for owner in self._owners),
            watch=self.watch,
            stream_sites=self._stream_sites,
            at_tokens=at_tokens,
        )

    def _choose_shortcuts(self, embedding: Float[Tensor, "token d_model"], at_tokens: TokenWeights) -> None:
        """Settle how a pass that is differentiated in its mask saves memory, now that its size is known."""
        stages = [targets for targets in self._stages if targets is not None]
        weights = [targets.differentiated for targets in stages if targets.differentiated is not None]
        if weights:
            self.gradients = EdgeGradients(weights, at_tokens.mask_rows(*weights[0].shape[:2]), embedding)
        n_readers = sum(len(targets.distinct) for targets in stages)
        self.recomputes_inputs = n_readers * embedding.numel() > MOST_INPUT_ENTRIES
        is_long = at_tokens.token_shape[1] >= LONG_PROMPT
        self.attends_by_place = self._may_attend_by_place and is_long and self._rewirings[0].can_attend_by_place()

    def _write(self, changes: Sequence[Change], unchanged: Float[Tensor, "token d_model"]) -> None:
        """Record the next sources' changes under each mask, and the rest of what they write to the stream."""
        changes = self.ledger.write(changes, unchanged)
        if self.gradients is not None:
            self.gradients.add_sources(changes[0])

    def _write_heads(self, block: Block, _: Site, written: Tensor) -> None:
        """Record each head's output less its baseline, so that later targets can take out what their edges remove."""
        summed_mask = self.ledger.summed_mask
        z, baselines = self._take_source(block.heads.site)
        hooks = self.watch.changes(block.attention_outputs)
        hooked_norm = self.watch.modules_with_hooks(block.after_attention.modules)
        renormalises = bool(block.after_attention.modules) and self._rewirings[-1].renormalises
        if renormalises and (hooks or hooked_norm or len(self._rewirings) > 1):
            raise CentroidError(
                "MIB applies the norm after the attention to each target's mixture of heads, which can't be done under "
                "a hook there, or inside another circuit of edges. Remove that, or use Circuit.evaluate."
            )
        if not (hooks or hooked_norm):
            changes, unchanged = head_changes(block, self.weight, z, baselines, summed_mask)
            if renormalises:
                changes = [replace(changes[0], renormalised=partial(renormalised_change, block, z, baselines[0]))]
            self._write(changes, unchanged)
            return
        outputs_at = partial(hooked_head_outputs, block, self.weight, hooks, hooked_norm, written.shape)
        live = outputs_at(z)
        at_baselines = [outputs_at(baseline).heads for baseline in baselines]
        changes = [Change(live.heads - heads, block.heads.count, widen=lambda wide: wide) for heads in at_baselines]
        self._write(changes, at_baselines[summed_mask].sum(dim=1) + live.rest)

    def _write_mlp(self, block: Block, _: Site, written: Tensor) -> None:
        """Record an MLP's output less its baseline, after any norm, so that later targets can take it out."""
        assert block.mlp is not None
        baselines = self._take_source(block.mlp.end).baselines
        hooked_norm = self.watch.modules_with_hooks(block.after_mlp.modules)
        self._write_whole(written, [mlp_output(block, hooked_norm, written.shape, baseline) for baseline in baselines])

    def _write_per_layer_embedding(self, site: Site, written: Tensor) -> None:
        """Record what the step that adds a per-layer embedding wrote, less its baseline."""
        self._latest_source = written
        self._write_whole(written, self._take_source(site).baselines)

    def _write_whole(self, written: Tensor, baselines: Sequence[Float[Tensor, "token d_model"]]) -> None:
        """Record a single source, given what it wrote to the stream and would have at each mask's baseline."""
        total = self.ledger.latest.total
        live = written.reshape(total.shape).to(total)
        self._write([Change(live - baseline.to(live)) for baseline in baselines], baselines[self.ledger.summed_mask])

    def _scale_stream(self, factor: float, _site: Site, _raw: Tensor) -> None:
        """Record that a block has multiplied the whole stream by a factor."""
        self.ledger.multiply(factor)

    # ---- Targets

    def _normed(self, norm: Norm, readers: Float[Tensor, "token reader d_model"]) -> Tensor:
        """Apply a norm to each of several targets' own inputs, with any hooks that the user has on that norm."""
        hooked_norm = self.watch.modules_with_hooks(norm.modules)
        if hooked_norm is None:
            return norm.plain(readers)
        # A hook is written for one tensor of the stream's shape, so it is given one reader at a time.
        streams = (reader.reshape(*self.ledger.token_shape, -1).clone() for reader in readers.unbind(1))
        return torch.stack([hooked_norm(stream).flatten(end_dim=1) for stream in streams], dim=1)

    def _keep_attention_stream(self, _: Site, raw: Tensor) -> None:
        """Keep the stream that enters a layer, to make its heads' inputs from. A copy, as a hook may overwrite it."""
        if self._open_ledger is not None and raw.shape[:2] != self.ledger.token_shape:
            raise CentroidError(
                "This model's last layers run on only the tokens whose logits are kept, and edges need them all. Pass "
                "logits_to_keep=0."
            )
        self._attention_stream = raw.clone()

    def attention_readers(
        self, block: Block, targets: Targets, raw: Tensor
    ) -> Callable[[], Float[Tensor, "token reader d_model"]]:
        """Return a function that gives each different input that the edge mask gives a layer's heads, before the norm.

        `raw` is what the model itself made of the stream. The pass is refused unless `attention_inputs` reproduces it.
        """
        stream = self._attention_stream
        read = self.ledger.reading(targets, stream, self.ledger.latest)
        with torch.no_grad():
            expected = self.attention_inputs(block, stream.reshape(math.prod(self.ledger.token_shape), 1, -1))
        error = partial(
            no_edges_error, f"something other than its norm changes the input of {block.attention_input.name!r}"
        )
        is_reproduced = adds_up(expected.reshape(raw.shape), raw, self.forward.anatomy.compute_dtype)
        self.forward.check_later(~is_reproduced, failing_check(error))
        return read

    def attention_inputs(self, block: Block, readers: Float[Tensor, "token reader d_model"]) -> Tensor:
        """Return what a layer's attention is given for each of several streams, after the norm and users' hooks."""
        normed = self._normed(block.attention_norm, readers)
        hooks = self.watch.changes(block.attention_inputs)
        if not hooks:
            return normed
        return torch.stack([reapply_hooks(hooks, reader) for reader in normed.unbind(1)], dim=1)

    def _read_one(self, targets: Targets, stream: Tensor, subtotal: Subtotal) -> Float[Tensor, "token 1 d_model"]:
        """Return the input of a stage that has a single target, such as an MLP."""
        reader = self.ledger.reading(targets, stream, subtotal)()
        if self.gradients is None:
            return reader
        received: list[Tensor] = []
        self.gradients.add_stage(targets.stage, lambda tokens: received[-1][tokens], self.ledger.scale)
        return self.gradients.watched(reader, received.append)

    def _rewire_mlp_after_shared_norm(self, block: Block, targets: Targets, _: Site, raw: Tensor) -> Tensor:
        """Return an MLP's input under the edge mask, normed anew, where it shares attention's norm, as in GPT-J."""
        readers = self._read_one(targets, self._attention_stream, self.ledger.before_latest)
        return self._normed(block.mlp_norm, readers).reshape(raw.shape)

    def _rewire_mlp(self, block: Block, targets: Targets, site: Site, raw: Tensor) -> Tensor:
        """Return the stream as the edge mask lets an MLP see it."""
        subtotal = self.ledger.before_latest if block.is_parallel else self.ledger.latest
        return self._rewired_stream(targets, subtotal, site, raw)

    def _rewire_gate(self, targets: Targets, site: Site, raw: Tensor) -> Tensor:
        """Return the stream as the edge mask lets the gate of a per-layer embedding see it."""
        return self._rewired_stream(targets, self.ledger.latest, site, raw)

    def _rewired_stream(self, targets: Targets, subtotal: Subtotal, site: Site, raw: Tensor) -> Tensor:
        """Return a single target's view of the stream at a site, with users' hooks that ran there reapplied."""
        hooks = self.watch.changes([site])
        stream = hooks[0].before if hooks else raw
        self.ledger.require_sum(stream, subtotal)
        return reapply_hooks(hooks, self._read_one(targets, stream, subtotal).reshape(raw.shape))

    def _rewire_layer_embedding(self, targets: Targets, index: int, site: Site, raw: Tensor) -> Tensor:
        """Return a per-layer embedding under the masks. It comes from the token, so the input's edge carries it."""
        self._start_graph()
        live = raw.flatten(end_dim=1)
        at_tokens = self._token_weights(raw.shape[:2], live)
        by_mask = [weights.values for weights in targets.weights]
        if targets.differentiated is not None:
            by_mask = [targets.differentiated]
        mixed = live
        for rewiring, weights in zip(self._rewirings, by_mask, strict=True):
            baseline = self.forward.apply_edit(rewiring.sources[index], site, raw).flatten(end_dim=1)
            mixed = mixed + at_tokens(weights[..., :1])[:, 0] * (live - baseline)
        return mixed.reshape(raw.shape)

    def _rewire_logits(self, targets: Targets | None, _: Site, raw: Tensor) -> Tensor | None:
        """Return the final norm's input under the edge mask, or None if it keeps all edges. Check and end the pass."""
        ledger = self.ledger
        ledger.require_sum(raw, ledger.latest)
        rewired = None if targets is None else self._read_one(targets, raw, ledger.latest).reshape(raw.shape)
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
    projections = [site for sites in block.projection_inputs.values() for site in sites]
    projections += [projection.first_linear.site for projection in block.projections if not projection.is_linear]
    return [*within_norms, *projections, *block.attention_inputs, *block.attention_outputs, *block.stream_sites]


def _has_plain_grouped_attention(blocks: Sequence[Block], forward: ForwardPass) -> bool:
    """Return whether some heads share keys, and nothing but the model's own code looks inside its attention."""
    if len(forward.open_blocks) > 1 or all(block.group_size == 1 for block in blocks):
        return False
    return not any(has_users_code(module) for block in blocks for module in block.attention.modules())


def _refuse_late_start_inside(rewirings: Sequence[Rewiring]) -> None:
    """Refuse a mask that starts by row inside one that doesn't. It would scale that one's changes before its start."""
    if any(inner.starts_by_row and not outer.starts_by_row for outer, inner in pairwise(rewirings)):
        raise CentroidError(
            "set_to on a circuit of edges can't lie inside another edit of edges. Enter set_to first, and the other "
            "inside it."
        )
