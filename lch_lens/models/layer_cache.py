"""One layer's keys and values in a key-value cache, to read and to replace."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from lch_lens.models.kv_cache import is_kv_cache

_WITH_MORE_HEADS = WeakIdKeyDictionary()


@dataclass(frozen=True)
class CacheSlot:
    """Where a layer's keys, or its values, are held."""

    holder: Any
    key: Any
    head_axis: int

    def get(self) -> Tensor:
        """Return them."""
        return self.holder[self.key]

    def set(self, tensor: Tensor) -> None:
        """Replace them."""
        self.holder[self.key] = tensor


class _HookedSlot(CacheSlot):
    """A `HookedTransformer` insists on its own number of heads, so any more are kept beside its tensor. It never
    reorders its cache."""

    def get(self) -> Tensor:
        return _WITH_MORE_HEADS.get(held := super().get(), held)

    def set(self, tensor: Tensor) -> None:
        held = tensor.narrow(self.head_axis, 0, super().get().shape[self.head_axis]).clone()
        _WITH_MORE_HEADS[held] = tensor
        super().set(held)


def cache_slots(attention: nn.Module, arguments: Iterable[Any]) -> list[CacheSlot]:
    """Return the slots of an attention layer in the cache among its arguments; none while that is empty or unknown."""
    if (cache := next(filter(is_kv_cache, arguments), None)) is None:
        return []
    layer = getattr(getattr(attention, "original_component", attention), "layer_idx", None)
    slots: list[CacheSlot] = []
    if hasattr(cache, "past_keys"):  # A HookedTransformer gives each layer its own entry.
        slots = [_HookedSlot(vars(cache), name, 2) for name in ("past_keys", "past_values")]
    elif layer is not None and layer < len(getattr(cache, "layers", ())):
        slots = [CacheSlot(vars(cache.layers[layer]), name, 1) for name in ("keys", "values")]
    elif layer is not None and not hasattr(cache, "layers") and layer < len(getattr(cache, "key_cache", ())):
        slots = [CacheSlot(held, layer, 1) for held in (cache.key_cache, cache.value_cache)]
    return [slot for slot in slots if getattr(slot.get(), "ndim", 0) == 4]
