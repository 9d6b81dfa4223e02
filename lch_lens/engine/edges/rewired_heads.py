"""One layer's heads under a mask on edges, where each head may have its own query, key and value input.

The model's own attention is given what most of the layer's targets read. Only the *distinct* targets, which read
something else, have their queries, keys and values computed here, and those are put into the projections' outputs.
A *via* is 0, 1 or 2, for a query, a key or a value.

Heads that share keys and values can't differ in those within one call. The attention is then called once for each
*place* in a group of such heads, and each head's result is taken from its own place's call. The model makes the main
call, and the *extra* calls are made here just before it. A key-value cache holds all places' keys and values side by
side.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from lch_lens.engine.edges.edge_weights import Targets
from lch_lens.engine.reapplied_hooks import reapply_hooks
from lch_lens.engine.taps import Stage
from lch_lens.errors import CentroidError, SpanError
from lch_lens.models.kv_cache import map_tensors
from lch_lens.models.layer_cache import CacheSlot, cache_slots
from lch_lens.models.parts.sites import Site
from lch_lens.models.parts.stream import VIAS, Block

if TYPE_CHECKING:
    from lch_lens.engine.edges.rewiring import RewiredPass

_QUERY = VIAS.index("query")
_SHARED_CALL = -1
"""The call that serves all the places at which no head has a distinct key or value."""


class _HeadsAreRead(Exception):
    """Ends an extra call of an attention layer once its heads' values are known, before the output projection."""


class RewiredHeads:
    """Taps one attention layer, and holds its state in the current pass."""

    def __init__(self, rewired: RewiredPass, block: Block, targets: Targets) -> None:
        self._rewired = rewired
        self._block = block
        self._targets = targets
        self._vias = targets.distinct // block.heads.count
        """The via of each distinct target."""
        self._heads = targets.distinct % block.heads.count
        """The head of each distinct target."""
        places = torch.arange(block.heads.count, device="cpu") % block.group_size
        places_with_distinct_keys = places[self._heads[self._vias != _QUERY]]
        self._call_of_head = places.where(torch.isin(places, places_with_distinct_keys), _SHARED_CALL)
        """The call that serves each head. A call is known by its place, or is `_SHARED_CALL`."""
        self._main_call, *self._extra_calls = self._call_of_head.unique().tolist()
        self.reset()
        self._tap_attention()

    def _tap_attention(self) -> None:
        """Add the taps that give heads their own inputs, and that repeat the attention if shared keys must differ."""
        rewired = self._rewired
        block = self._block
        rewired.tap(block.attention_input, self._rewire_input, Stage.REWIRING, edits=True)
        rewired.tap(block.attention_input, self._refuse_span_from_input, Stage.LAST)
        for site in dict.fromkeys(projection.linear.site for projection in block.projections):
            rewired.tap(site, self._rewire_projection, Stage.BEFORE_HOOKS, edits=True)
        if self._extra_calls:
            rewired.before_call(block.attention, self._make_extra_calls)
            for site in block.pattern_sites:
                rewired.tap(site, partial(self._join_calls, _over_pattern), Stage.BEFORE_HOOKS, edits=True)
        rewired.tap(block.heads.site, self._finish_call, Stage.BEFORE_HOOKS, edits=True)

    def reset(self) -> None:
        """Let go of a pass's tensors."""
        self._distinct_inputs: list[Float[Tensor, "token reader d_model"]] = []
        """For each via, the normed inputs of its distinct targets. Empty until the pass reaches this layer."""
        self._shared_input: Float[Tensor, "token 1 d_model"] | None = None
        """The normed input of all other targets. None if every target is distinct."""
        self._passed_inputs: list[Tensor] = []
        """The tensors that the attention was given as its input."""
        self._projected: dict[int, Tensor] = {}
        """The distinct targets' queries, keys or values, by via."""
        self._extra_results: dict[Site, dict[int, Tensor]] = {}
        """The tensor that each extra call had at a site, by site and then by call."""
        self._store_cache: Callable[[], None] | None = None
        """Puts all calls' keys and values in the user's key-value cache, once the main call has added its own."""
        self._current_call: int = self._main_call

    # ---- Queries, keys and values

    def _rewire_input(self, _: Site, raw: Tensor) -> Tensor:
        """Return the input that most heads read under the edge mask, for the model's attention to run on.

        The queries, keys and values that read something else have their inputs kept, for `_project`. All are computed
        only once, though a pass may come here again: attention may take three inputs, or be called repeatedly.
        """
        if not self._distinct_inputs:
            inputs = self._rewired.attention_inputs(self._block, self._targets, raw)
            counts = self._vias.bincount(minlength=len(VIAS)).tolist()
            *self._distinct_inputs, shared = inputs.split([*counts, inputs.shape[1] - sum(counts)], dim=1)
            self._shared_input = shared if shared.numel() else None
        passed = raw if self._shared_input is None else self._shared_input.reshape(raw.shape)
        self._passed_inputs.append(passed)  # So that `_refuse_span_from_input` can tell if a span replaces it.
        return passed

    def _refuse_span_from_input(self, site: Site, raw: Tensor) -> None:
        """Refuse a span that starts at the attention's input, as its gradient would miss heads with their own inputs.

        A span's start shows as a new node of the autograd graph, in place of what `_rewire_input` returned.
        """
        was_replaced = raw.grad_fn is not None and all(raw.grad_fn is not old.grad_fn for old in self._passed_inputs)
        if len(self._heads) and was_replaced:
            raise SpanError(
                f"Under these edges, each head has its own input, so a span can't start at {site.name!r}. Use "
                "Span.blocks."
            )

    def _distinct_projections(self, via: int) -> Float[Tensor, "token reader d_head"]:
        """Return the queries, keys or values (`via` 0, 1 or 2) of the heads with their own inputs, computed once."""
        if via not in self._projected:
            self._projected[via] = self._project(via)
        return self._projected[via]

    def _project(self, via: int) -> Float[Tensor, "token reader d_head"]:
        """Compute the queries, keys or values (`via` 0, 1 or 2) of heads with their own inputs, after users' hooks."""
        projection = self._block.projections[via]
        inputs = self._distinct_inputs[via].transpose(0, 1)
        hooks = self._rewired.watch.changes(self._block.projection_inputs(via))
        if hooks:
            inputs = torch.stack([reapply_hooks(hooks, reader) for reader in inputs])
        weight, bias = projection.linear.map.read()
        columns = projection.columns[self._heads[self._vias == via]]
        weights = _column_blocks(self._rewired.weight(weight), columns)
        projected = torch.bmm(inputs, weights.to(inputs)).transpose(0, 1)
        if bias is None:
            return projected
        return projected + self._rewired.weight(bias)[columns].to(projected)

    def _rewire_projection(self, site: Site, raw: Tensor) -> Tensor:
        """Return a projection's output, with new queries, keys or values for the heads that have their own inputs.

        Heads that share a key or value can't differ in it, so each gets its own only in the attention call made for it.
        """
        output = site.view(raw).flatten(end_dim=-2)
        if self._shared_input is None:
            output = output.detach()  # No column that is used stays, so a backward pass needn't go this way.
        for via, projection in enumerate(self._block.projections):
            heads = self._heads[self._vias == via]
            # Every head has its own query, so any call can take them all.
            is_served = (self._call_of_head[heads] == self._current_call) | (via == _QUERY)
            if projection.linear.site is not site or not is_served.any():
                continue
            replacements = self._distinct_projections(via)
            if not is_served.all():
                replacements = replacements[:, is_served]
            columns = projection.columns[heads[is_served]].flatten().to(output.device)
            output = output.index_copy(1, columns, replacements.flatten(1).to(output))
        return output.reshape(raw.shape)

    # ---- Heads that share keys and values

    def _make_extra_calls(self, attention: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Before the model calls the attention, call it again for heads that share keys or values but need their own.

        One call holds one key and value for each group of heads. `_join_calls` takes each head's result from its call.
        """
        if kwargs.get("output_attentions") and not self._block.pattern_sites:
            raise CentroidError(
                "This circuit gives different keys to heads that share them, so the model's own call doesn't have "
                "every head's pattern. Leave out output_attentions, or use a TransformerBridge's run_with_cache."
            )
        find_slots = partial(cache_slots, attention, [*args, *kwargs.values()])
        # A patcher's cache holds only a shared prefix, which is the same for all places and is never added to.
        keeps_cache = self._rewired.is_in_users_block
        past = [slot.get() for slot in find_slots()] if keeps_cache else []
        if keeps_cache and self._rewired.forward.input.n_past and not past:
            raise CentroidError(
                "This circuit gives different keys or values to heads that share them, which this kind of key-value "
                "cache can't hold. Generate with use_cache=False; in TransformerLens, use_past_kv_cache=False."
            )
        cached_by_call = {}
        for call in self._extra_calls:
            self._current_call = call
            cached_by_call[call] = self._call_with_cache_copy(attention, args, kwargs, past)
        self._current_call = self._main_call
        self._load_past(find_slots(), past)
        if keeps_cache:
            self._store_cache = partial(self._store_side_by_side, find_slots, cached_by_call)

    def _call_with_cache_copy(
        self, attention: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], past: list[Tensor]
    ) -> list[Tensor]:
        """Make an extra call of the attention as far as its heads, and return the keys and values that it caches."""
        args, kwargs = map_tensors((args, kwargs), lambda tensor: tensor)  # A cache grows with each call, so copy it.
        find_slots = partial(cache_slots, attention, [*args, *kwargs.values()])
        self._load_past(find_slots(), past)
        with suppress(_HeadsAreRead):
            attention.forward(*args, **kwargs)
        return [slot.get() for slot in find_slots()]

    def _load_past(self, slots: list[CacheSlot], past: list[Tensor]) -> None:
        """Put in a key-value cache the earlier keys and values of the heads that this attention call is made for.

        Where heads that share keys need their own, `past` has a set for each member of a group, side by side. If it was
        filled without the circuit it has one set, which serves all and is left as it is.
        """
        place = self._call_of_head.tolist().index(self._current_call)
        for slot, tensor in zip(slots, past, strict=False):
            is_side_by_side = tensor.shape[slot.head_axis] == self._block.heads.count
            if is_side_by_side:
                slot.set(tensor.chunk(self._block.group_size, dim=slot.head_axis)[place])

    def _store_side_by_side(
        self, find_slots: Callable[[], list[CacheSlot]], cached_by_call: dict[int, list[Tensor]]
    ) -> None:
        """Put in the user's cache a set of keys and values for each member of a group of heads, for the next pass.

        The edge mask makes them differ, though the model shares them. The model's own call of the attention has left
        its set in the cache, and our extra calls' sets are in `cached_by_call`.
        """
        call_of_place = self._call_of_head[: self._block.group_size].tolist()
        for number, slot in enumerate(find_slots()):
            parts = [cached_by_call[call][number] if call in cached_by_call else slot.get() for call in call_of_place]
            slot.set(torch.cat(parts, dim=slot.head_axis))

    def _join_calls(self, spread: Callable[[Tensor], Tensor], site: Site, raw: Tensor) -> Tensor:
        """Merge a site's tensor over the attention calls that give different keys or values to heads that share them.

        Our extra calls come first, and only store theirs. The model's own call gets each head's part from the call made
        for that head. `spread` turns a flag for each head into a mask that broadcasts to the tensor.
        """
        tensor = site.view(raw)
        extra_results = self._extra_results.setdefault(site, {})
        if self._current_call != self._main_call:
            extra_results[self._current_call] = tensor
            return raw
        for call, result in extra_results.items():
            tensor = result.where(spread(self._call_of_head == call).to(tensor.device), tensor)
        return tensor.reshape(raw.shape)

    def _finish_call(self, site: Site, raw: Tensor) -> Tensor:
        """At the heads' outputs, cut short an extra attention call of ours; in the model's own, merge all calls'."""
        joined = self._join_calls(self._block.heads.repeat_over_entries, site, raw)
        if self._current_call != self._main_call:
            raise _HeadsAreRead
        if self._store_cache is not None:
            self._store_cache()
        self.reset()
        return joined


def _over_pattern(flags: Bool[Tensor, " head"]) -> Bool[Tensor, "head 1 1"]:
    """Return a flag for each head in a shape that broadcasts to an attention pattern's queries and keys."""
    return flags[:, None, None]


def _column_blocks(
    weight: Float[Tensor, "d_model entry"], columns: Int[Tensor, "reader d_head"]
) -> Float[Tensor, "reader d_model d_head"]:
    """Return each head's adjacent columns of a weight, stacked for `bmm`. Evenly spaced ones are a view, not a copy."""
    starts = columns[:, 0].tolist()
    width = columns.shape[1]
    step = starts[1] - starts[0] if len(starts) > 1 else 1
    if step and starts == list(range(starts[0], starts[-1] + 1, step)):
        return weight[:, starts[0] : starts[-1] + width].unfold(1, width, step).transpose(0, 1)
    return torch.stack([weight[:, start : start + width] for start in starts])
