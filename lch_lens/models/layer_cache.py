"""Reading and replacing one layer's keys and values in a key-value cache.

Under edges, query heads that normally share their keys and values each get their own. The cache must then hold more
heads than the model put there.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from lch_lens.models.bridge_components import unbridged
from lch_lens.models.kv_cache import is_kv_cache

_WITH_MORE_HEADS = WeakIdKeyDictionary()
"""For a tensor in a `HookedTransformer`'s cache, the tensor with more heads that it stands for."""


@dataclass(frozen=True)
class CacheSlot:
    """The place where a cache holds one layer's keys, or its values."""

    holder: Any
    """A list of tensors by layer, or the attributes of an object as a dictionary."""
    key: int | str
    """The tensor's index or name in the holder."""
    head_axis: int

    def get(self) -> Tensor:
        """Return the keys, or the values, that a key-value cache now holds for one layer."""
        return self.holder[self.key]

    def set(self, tensor: Tensor) -> None:
        """Replace one layer's keys or values in a key-value cache, as when edges give each query head its own."""
        self.holder[self.key] = tensor


class _HookedSlot(CacheSlot):
    """A slot of a `HookedTransformer`, which insists that its cache has the model's own number of heads.

    The cache gets only the first heads, and the whole tensor is kept beside it. That is safe because this model never
    reorders its cache.
    """

    def get(self) -> Tensor:
        """Return a layer's cached keys or values, with any extra heads that `set` had to keep outside the cache."""
        in_cache = super().get()
        return _WITH_MORE_HEADS.get(in_cache, in_cache)

    def set(self, tensor: Tensor) -> None:
        """Cache keys or values that may have extra heads, as under edges. A `HookedTransformer` refuses those.

        So its cache gets only the first heads, and the whole tensor is kept aside for `get`.
        """
        n_model_heads = super().get().shape[self.head_axis]
        first_heads = tensor.narrow(self.head_axis, 0, n_model_heads).clone()
        _WITH_MORE_HEADS[first_heads] = tensor
        super().set(first_heads)


def cache_slots(attention: nn.Module, arguments: Iterable[Any]) -> list[CacheSlot]:
    """Return where the cache among an attention call's arguments holds its keys and values, for edges to replace them.

    The list is empty if there is no cache, if the cache holds nothing for the layer yet, or if its form is unknown.
    """
    cache = next(filter(is_kv_cache, arguments), None)
    if cache is None:
        return []
    layer = getattr(unbridged(attention), "layer_idx", None)
    return [slot for slot in _slots_in(cache, layer) if getattr(slot.get(), "ndim", 0) == 4]


def _slots_in(cache: Any, layer: int | None) -> list[CacheSlot]:
    """Return where a cache keeps a layer's keys and values, whether or not they are filled. Each library differs."""
    if hasattr(cache, "past_keys"):  # A HookedTransformer passes each layer its own entry.
        return [_HookedSlot(vars(cache), name, head_axis=2) for name in ("past_keys", "past_values")]
    if layer is None:
        return []
    if hasattr(cache, "layers"):  # Newer transformers has an object for each layer.
        if layer >= len(cache.layers):
            return []
        return [CacheSlot(vars(cache.layers[layer]), name, head_axis=1) for name in ("keys", "values")]
    if layer >= len(getattr(cache, "key_cache", ())):  # Older transformers has two lists.
        return []
    return [CacheSlot(tensors, layer, head_axis=1) for tensors in (cache.key_cache, cache.value_cache)]
