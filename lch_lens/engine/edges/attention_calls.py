"""Calling an attention layer several times, so that heads which share keys and values can each have their own.

Such heads can't differ in those within one call. The attention is then called once for each *place* in a group of such
heads, and each head's result is taken from its own place's call. The model makes the main call, and the *extra* calls
are made here just before it. A key-value cache holds all places' keys and values side by side. A layer that uses an
earlier layer's keys and values is called as often as that one, each time with what that call left for it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, MutableMapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from jaxtyping import Bool, Int
from torch import Tensor, nn

from lch_lens.engine.edges.place_attention import PlaceAttention
from lch_lens.engine.edges.probing import no_edges_error
from lch_lens.engine.taps import Stage
from lch_lens.errors import CentroidError
from lch_lens.models.kv_cache import map_tensors
from lch_lens.models.layer_cache import CacheSlot, cache_slots
from lch_lens.models.parts.sites import Site
from lch_lens.models.parts.stream import Block

if TYPE_CHECKING:
    from lch_lens.engine.edges.rewiring import RewiredPass

_SHARED_CALL = -1
"""The call that serves all the places at which no head has a distinct key or value."""


class _HeadsAreRead(Exception):
    """Ends an extra call of an attention layer once its heads' values are known, before the output projection."""


class AttentionCalls:
    """Makes one layer's extra calls, and joins their results.

    Attributes:
        call_of_head: The call that serves each head. A call is known by its place, or is `_SHARED_CALL`.
        current: The call that is running.
    """

    def __init__(
        self, rewired: RewiredPass, block: Block, heads: Int[Tensor, " head"], lender: AttentionCalls | None = None
    ) -> None:
        """Tap a layer in which `heads` need keys or values of their own.

        Args:
            lender: The calls of the earlier layer whose keys and values this one uses, if it has none of its own.
        """
        self._rewired = rewired
        self._block = block
        self._lender = lender
        self._is_lender = False
        self._group_size = block.group_size
        places = torch.arange(block.heads.count, device="cpu") % block.group_size
        self.call_of_head = places.where(torch.isin(places, places[heads]), _SHARED_CALL)
        if lender is not None:
            lender._is_lender = True
            self._group_size = lender._group_size
            self.call_of_head = lender.call_of_head
        self._main_call, *self._extra_calls = self.call_of_head.unique().tolist()
        self._entered_modes = ExitStack()
        self.reset()
        if self._extra_calls:
            rewired.before_call(block.attention, self._make_extra_calls)
            for site in block.pattern_sites:
                rewired.tap(site, self._join_patterns, Stage.BEFORE_HOOKS, edits=True)
            rewired.tap(block.heads.site, self._finish_call, Stage.BEFORE_HOOKS, edits=True)

    def reset(self) -> None:
        """Let go of a pass's tensors."""
        self._entered_modes.close()
        self._extra_results: dict[Site, dict[int, Tensor]] = {}
        """The tensor that each extra call had at a site, by site and then by call."""
        self._lent: dict[int, dict[str, dict[Any, Any]]] = {}
        """What each extra call left for later layers in the mappings that it was given, by call and by keyword."""
        self._store_cache: Callable[[], None] | None = None
        """Puts all calls' keys and values in the user's key-value cache, once the main call has added its own."""
        self.current: int = self._main_call

    def _make_extra_calls(self, attention: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Before the model calls the attention, call it again for heads that share keys or values but need their own.

        One call holds one key and value for each group of heads. `_joined` takes each head's result from its call.
        """
        if kwargs.get("output_attentions") and not self._block.pattern_sites:
            raise CentroidError(
                "This circuit gives different keys to heads that share them, so the model's own call doesn't have "
                "every head's pattern. Leave out output_attentions, or use a TransformerBridge's run_with_cache."
            )
        find_slots = partial(_cache_slots, attention, args, kwargs)
        # A patcher's cache holds only a shared prefix, which is the same for all places and is never added to.
        keeps_cache = self._rewired.is_in_users_block and self._lender is None
        # A cached latent serves both keys and values, so it can't hold different ones.
        has_latent = any(projection.latent for projection in self._block.projections)
        past = [slot.get() for slot in find_slots()] if keeps_cache and not has_latent else []
        if keeps_cache and self._rewired.forward.input.n_past and not past:
            raise CentroidError(
                "This circuit gives different keys or values to heads that share them, which this kind of key-value "
                "cache can't hold. Generate with use_cache=False; in TransformerLens, use_past_kv_cache=False."
            )
        cached_by_call = {}
        for call in self._extra_calls:
            self._begin_call(call)
            cached_by_call[call] = self._call_with_copies(attention, args, kwargs, past)
        self._load_past(find_slots(), past, self._main_call)
        if keeps_cache and not has_latent:
            self._store_cache = partial(self._store_side_by_side, find_slots, cached_by_call)
        self._begin_call(self._main_call)

    def _begin_call(self, call: int) -> None:
        """Note which call is about to run, and spare it the other places' heads if that is safe."""
        self.current = call
        if self._rewired.attends_by_place:
            self._entered_modes.enter_context(PlaceAttention(self._block.heads.count, self._group_size, call))

    def _call_with_copies(
        self, attention: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], past: list[Tensor]
    ) -> list[Tensor]:
        """Make an extra call of the attention as far as its heads, and return the keys and values that it caches."""
        args, kwargs = map_tensors((args, kwargs), lambda tensor: tensor)  # A cache grows with each call, so copy it.
        find_slots = partial(_cache_slots, attention, args, kwargs)
        self._load_past(find_slots(), past, self.current)
        if self._lender is not None:
            for keyword, entries in self._lender._lent[self.current].items():
                kwargs[keyword].update(entries)
        mappings = {keyword: dict(value) for keyword, value in kwargs.items() if isinstance(value, MutableMapping)}
        with suppress(_HeadsAreRead):
            attention.forward(*args, **kwargs)
        if self._is_lender:
            self._lent[self.current] = _new_entries(mappings, kwargs)
        return [slot.get() for slot in find_slots()]

    def _load_past(self, slots: list[CacheSlot], past: list[Tensor], call: int) -> None:
        """Put in a key-value cache the earlier keys and values of the heads that an attention `call` is made for.

        Where heads that share keys need their own, `past` has a set for each member of a group, side by side. If it was
        filled without the circuit it has one set, which serves all and is left as it is.
        """
        place = self.call_of_head.tolist().index(call)
        for slot, tensor in zip(slots, past, strict=False):
            is_side_by_side = tensor.shape[slot.head_axis] == self._block.heads.count
            if is_side_by_side:
                slot.set(tensor.chunk(self._group_size, dim=slot.head_axis)[place])

    def _store_side_by_side(
        self, find_slots: Callable[[], list[CacheSlot]], cached_by_call: dict[int, list[Tensor]]
    ) -> None:
        """Put in the user's cache a set of keys and values for each member of a group of heads, for the next pass.

        The edge mask makes them differ, though the model shares them. The model's own call of the attention has left
        its set in the cache, and our extra calls' sets are in `cached_by_call`.
        """
        call_of_place = self.call_of_head[: self._group_size].tolist()
        for number, slot in enumerate(find_slots()):
            parts = [cached_by_call[call][number] if call in cached_by_call else slot.get() for call in call_of_place]
            slot.set(torch.cat(parts, dim=slot.head_axis))

    def _joined(self, spread: Callable[[Tensor], Tensor], site: Site, raw: Tensor) -> Tensor:
        """Merge a site's tensor over the attention calls that give different keys or values to heads that share them.

        Our extra calls come first, and only store theirs. The model's own call gets each head's part from the call made
        for that head. `spread` turns a flag for each head into a mask that broadcasts to the tensor.
        """
        tensor = site.view(raw)
        extra_results = self._extra_results.setdefault(site, {})
        if self.current != self._main_call:
            extra_results[self.current] = tensor
            return raw
        for call, result in extra_results.items():
            tensor = result.where(spread(self.call_of_head == call).to(tensor.device), tensor)
        return tensor.reshape(raw.shape)

    def _join_patterns(self, site: Site, raw: Tensor) -> Tensor | None:
        """Merge the calls' scores or patterns for the user's hooks, which a pass that attends by place never has."""
        return None if self._rewired.attends_by_place else self._joined(_over_pattern, site, raw)

    def _finish_call(self, site: Site, raw: Tensor) -> Tensor:
        """At the heads' outputs, cut short an extra attention call of ours; in the model's own, merge all calls'."""
        self._entered_modes.close()
        joined = self._joined(self._block.heads.repeat_over_entries, site, raw)
        if self.current != self._main_call:
            raise _HeadsAreRead
        if self._store_cache is not None:
            self._store_cache()
        self._store_cache = None
        self._extra_results = {}
        return joined


def _cache_slots(attention: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[CacheSlot]:
    """Return where a call's key-value cache holds the layer's keys and values. A mapping for later layers is none."""
    return cache_slots(attention, [value for value in (*args, *kwargs.values()) if not isinstance(value, Mapping)])


def _new_entries(before: Mapping[str, dict[Any, Any]], kwargs: Mapping[str, Any]) -> dict[str, dict[Any, Any]]:
    """Return the keys and values that a call left for later layers, in the mappings that held `before`, by keyword."""
    new = {}
    for keyword, old_entries in before.items():
        entries = {key: value for key, value in kwargs[keyword].items() if value is not old_entries.get(key)}
        if entries:
            new[keyword] = entries
    if not new:
        raise no_edges_error("its layers pass keys and values to each other by a way that can't be followed")
    return new


def _over_pattern(flags: Bool[Tensor, " head"]) -> Bool[Tensor, "head 1 1"]:
    """Return a flag for each head in a shape that broadcasts to an attention pattern's queries and keys."""
    return flags[:, None, None]
