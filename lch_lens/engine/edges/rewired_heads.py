"""One layer's heads, each with its own three inputs.

The model's own attention is given what most of the layer's targets read. Only the other targets' queries, keys and
values are computed here, and they are put into the projections' outputs.

Heads that share keys and values can't differ in those within one call. The attention is then called once for each place
in a group, and a key-value cache holds each place's keys and values side by side.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from lch_lens.engine.edges.edge_weights import Targets
from lch_lens.engine.taps import Stage
from lch_lens.engine.users_hooks import through
from lch_lens.errors import CentroidError, SpanError
from lch_lens.models.kv_cache import mapped
from lch_lens.models.layer_cache import CacheSlot, cache_slots
from lch_lens.models.parts.sites import Site
from lch_lens.models.parts.stream import Block

if TYPE_CHECKING:
    from lch_lens.engine.edges.rewiring import RewiredPass


class _HeadsAreRead(Exception):
    """Ends a further call of an attention layer."""


class RewiredHeads:
    """The state of one layer in one pass."""

    def __init__(self, rewired: RewiredPass, block: Block, targets: Targets) -> None:
        self._rewired, self._block, self._targets = rewired, block, targets
        self._vias = targets.distinct // block.heads.count
        self._heads = targets.distinct % block.heads.count
        # A call serves the heads at one place in their groups. Those without keys or values of their own share one.
        places = torch.arange(block.heads.count, device="cpu") % block.group_size
        self._call_of = places.where(torch.isin(places, places[self._heads[self._vias > 0]]), -1)
        self._calls: list[int] = self._call_of.unique().tolist()
        self.reset()

        rewired.tap(block.attention_input, self._at_input, Stage.REWIRING, edits=True)
        rewired.tap(block.attention_input, self._after_reads, Stage.LAST)
        for site in dict.fromkeys(projection.linear.site for projection in block.projections):
            rewired.tap(site, self._at_projection, Stage.BEFORE_HOOKS, edits=True)
        if len(self._calls) > 1:
            rewired.before_call(block.attention, self._make_further_calls)
            for site in block.pattern_sites:
                rewired.tap(site, partial(self._join_calls, self._by_pattern), Stage.BEFORE_HOOKS, edits=True)
        rewired.tap(block.heads.site, self._at_heads, Stage.BEFORE_HOOKS, edits=True)

    def reset(self) -> None:
        """Let go of a pass's tensors."""
        self._inputs: tuple[Tensor, ...] = ()
        """After the norm: those of the distinct queries, keys and values, and any that the other targets read."""
        self._given: list[Tensor] = []
        self._projected: dict[int, Tensor] = {}
        self._of_further_calls: dict[Site, dict[int, Tensor]] = {}
        self._widen_cache: Callable[[], None] | None = None
        self._call = self._calls[0]

    # ---- Queries, keys and values

    def _at_input(self, _: Site, raw: Tensor) -> Tensor:
        if not self._inputs:
            inputs = self._rewired.attention_inputs(self._block, self._targets, raw)
            counts = self._vias.bincount(minlength=3).tolist()
            self._inputs = inputs.split([*counts, inputs.shape[1] - sum(counts)], dim=1)
        self._given.append(self._inputs[-1].reshape(raw.shape) if self._inputs[-1].numel() else raw)
        return self._given[-1]

    def _after_reads(self, site: Site, raw: Tensor) -> None:
        """A span forks the tensor that it starts at."""
        is_forked = raw.grad_fn is not None and not any(raw.grad_fn is given.grad_fn for given in self._given)
        if len(self._heads) and is_forked:
            raise SpanError(
                f"Under these edges, each head has its own input, so a span can't start at {site.name!r}. Use "
                "Span.blocks."
            )

    def _projection(self, via: int) -> Float[Tensor, "token reader d_head"]:
        if via not in self._projected:
            projection, inputs = self._block.projections[via], self._inputs[via].transpose(0, 1)
            if hooks := self._rewired.watch.changes(self._block.projection_inputs(via)):
                inputs = torch.stack([through(hooks, each) for each in inputs])
            weight, bias = projection.linear.map.read()
            columns = projection.columns[self._heads[self._vias == via]]
            weights = _column_blocks(self._rewired.weight(weight), columns)
            found = torch.bmm(inputs, weights.to(inputs)).transpose(0, 1)
            self._projected[via] = found if bias is None else found + self._rewired.weight(bias)[columns].to(found)
        return self._projected[via]

    def _at_projection(self, site: Site, raw: Tensor) -> Tensor:
        new = site.view(raw).flatten(end_dim=-2)
        new = new if self._inputs[-1].numel() else new.detach()
        for via, projection in enumerate(self._block.projections):
            heads = self._heads[self._vias == via]
            is_served = (self._call_of[heads] == self._call) | (via == 0)
            if projection.linear.site is site and is_served.any():
                found = self._projection(via) if is_served.all() else self._projection(via)[:, is_served]
                columns = projection.columns[heads[is_served]].flatten().to(new.device)
                new = new.index_copy(1, columns, found.flatten(1).to(new))
        return new.reshape(raw.shape)

    # ---- Heads that share keys and values

    def _make_further_calls(self, attention: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if kwargs.get("output_attentions") and not self._block.pattern_sites:
            raise CentroidError(
                "This circuit gives different keys to heads that share them, so the model's own call doesn't have "
                "every head's pattern. Leave out output_attentions, or use a TransformerBridge's run_with_cache."
            )
        find_slots = partial(cache_slots, attention, [*args, *kwargs.values()])
        keeps_cache = self._rewired.is_in_users_block
        past = [slot.get() for slot in find_slots()] if keeps_cache else []
        if keeps_cache and self._rewired.forward.input.n_past and not past:
            raise CentroidError(
                "This circuit gives different keys or values to heads that share them, which this kind of key-value "
                "cache can't hold. Generate with use_cache=False; in TransformerLens, use_past_kv_cache=False."
            )
        filled = {}
        for call in self._calls[1:]:
            self._call = call
            call_args, call_kwargs = mapped((args, kwargs), lambda tensor: tensor)  # A cache grows with each call.
            find_copies = partial(cache_slots, attention, [*call_args, *call_kwargs.values()])
            self._give_past(find_copies(), past)
            with suppress(_HeadsAreRead):
                attention.forward(*call_args, **call_kwargs)
            filled[call] = [slot.get() for slot in find_copies()]
        self._call = self._calls[0]
        self._give_past(find_slots(), past)
        if keeps_cache:
            self._widen_cache = partial(self._store_side_by_side, find_slots, filled)

    def _give_past(self, slots: list[CacheSlot], past: list[Tensor]) -> None:
        """Put this call's earlier keys and values in a cache. One that was filled without the circuit serves all."""
        group_size = self._block.group_size
        place = self._call_of.tolist().index(self._call)
        for slot, tensor in zip(slots, past, strict=False):
            if tensor.shape[slot.head_axis] == self._block.heads.count:
                slot.set(tensor.chunk(group_size, dim=slot.head_axis)[place])

    def _store_side_by_side(self, find_slots: Callable[[], list[CacheSlot]], filled: dict[int, list[Tensor]]) -> None:
        calls = self._call_of[: self._block.group_size].tolist()
        for number, slot in enumerate(find_slots()):
            parts = [filled[call][number] if call in filled else slot.get() for call in calls]
            slot.set(torch.cat(parts, dim=slot.head_axis))

    def _join_calls(self, spread: Callable[[Tensor], Tensor], site: Site, raw: Tensor) -> Tensor:
        """Return a tensor of the last call, with each head's part from the call that served it."""
        tensor, further = site.view(raw), self._of_further_calls.setdefault(site, {})
        if self._call != self._calls[0]:
            further[self._call] = tensor
            return raw
        for call, other in further.items():
            tensor = other.where(spread(self._call_of == call).to(tensor.device), tensor)
        return tensor.reshape(raw.shape)

    @staticmethod
    def _by_pattern(is_served: Tensor) -> Tensor:
        return is_served[:, None, None]

    def _at_heads(self, site: Site, raw: Tensor) -> Tensor:
        joined = self._join_calls(self._block.heads.spread, site, raw)
        if self._call != self._calls[0]:
            raise _HeadsAreRead
        if self._widen_cache is not None:
            self._widen_cache()
        self.reset()
        return joined


def _column_blocks(weight: Float[Tensor, "d_model entry"], columns: Tensor) -> Float[Tensor, "reader d_model d_head"]:
    """Return each reader's run of a matrix's columns. If they are evenly spaced, nothing is copied."""
    starts, width = columns[:, 0].tolist(), columns.shape[1]
    step = starts[1] - starts[0] if len(starts) > 1 else 1
    if step and starts == list(range(starts[0], starts[-1] + 1, step)):
        return weight[:, starts[0] : starts[-1] + width].unfold(1, width, step).transpose(0, 1)
    return torch.stack([weight[:, start : start + width] for start in starts])
