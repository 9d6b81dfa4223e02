"""Key-value caches: recognising and copying the user's, and making ones that many passes can share.

A model's usual cache grows with each pass. A shared cache is filled once, with a prefix, and is then *frozen*. After
that it gives each pass the prefix's keys and values, repeated for every row of the batch, and keeps nothing new.
"""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, MutableMapping
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from lch_lens import versions

_ATTENTION_LAYER_TYPES = {"full_attention", "sliding_attention"}
"""The entries of a config's `layer_types` whose layers keep only keys and values."""


@dataclass(frozen=True)
class SharedKvCache:
    """An empty cache, to be filled once with a prefix, and then to serve many versions of the tokens that follow."""

    kwargs: dict[str, Any]
    """The arguments that make a forward pass use the cache."""
    freeze: Callable[[], None]
    """Stops the cache from growing. If it holds one row, it then serves a batch of any size."""
    holds_mask: bool = False
    """Whether it keeps the prefix's `attention_mask` too, so that a pass is given a mask for its new tokens only."""
    pos_dim: int = -2
    """The position axis of its tensors."""

    def kwargs_for_first(self, n_tokens: int) -> dict[str, Any]:
        """Return `kwargs` with a copy of the frozen cache that has only its first tokens. It shares their memory."""

        def first_tokens(tensor: Tensor) -> Tensor:
            return tensor.narrow(self.pos_dim, 0, n_tokens) if tensor.ndim > 1 else tensor

        return map_tensors(self.kwargs, first_tokens)


def is_kv_cache(value: object) -> bool:
    """Return whether a model's argument is a key-value cache, or one layer of a cache.

    Libraries have many cache classes without a common base, so they are recognised by their names and modules.
    """
    if versions.is_legacy_cache(value):
        return True
    classes = type(value).__mro__
    return any("cache" in cls.__module__ or cls.__name__.endswith(("Cache", "CacheEntry")) for cls in classes)


def is_recurrent_state(name: str, value: object) -> bool:
    """Return whether a model's named argument or output holds a state that doesn't say how many tokens it has seen.

    Mamba's cache is one, and so is the list that RWKV calls `state`.
    """
    is_list_of_states = name == "state" and isinstance(value, list | tuple)
    return is_list_of_states or (is_kv_cache(value) and versions.cached_length(value) is None)


def has_seen_tokens(state: object) -> bool:
    """Return whether a recurrent state has been run on any token. Until then it has no tensors, or only zeros."""
    tensors: list[Tensor] = []

    def collect(tensor: Tensor) -> Tensor:
        tensors.append(tensor)
        return tensor

    map_tensors(state, collect)
    return any(tensor.any() for tensor in tensors if tensor.is_floating_point())


def first_keys(cache: object) -> Float[Tensor, "batch head pos d_head"] | None:
    """Return the first layer's keys in a transformers cache; or None for an empty cache or another object.

    The engine follows this tensor to tell whether a cache has been rearranged or freed between passes.
    """
    return next((keys for keys, _ in versions.keys_and_values(cache)), None)


def map_tensors(value: Any, function: Callable[[Tensor], Tensor], *, in_place: bool = False) -> Any:
    """Apply a function to each tensor in a value, through nested tuples, lists, mutable mappings and key-value caches.

    Args:
        value: A model's argument or output. Whatever else it holds is returned as it is.
        in_place: Whether to change mappings and caches themselves, and not copies. Tuples and lists are always rebuilt.
    """
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, tuple | list):
        rebuild = getattr(value, "_make", type(value))  # A named tuple is made from a list by `_make`.
        return rebuild([map_tensors(item, function, in_place=in_place) for item in value])
    is_mapping = isinstance(value, MutableMapping)
    if not (is_mapping or (is_kv_cache(value) and hasattr(value, "__dict__"))):
        return value
    result = value if in_place else copy.copy(value)
    fields = result if is_mapping else vars(result)
    for key in list(fields):
        fields[key] = map_tensors(fields[key], function, in_place=in_place)
    return result


def _with_past(past: Tensor, new: Tensor, pos_dim: int) -> Tensor:
    """Return the past keys or values followed by the new ones. The past's first row serves every new row."""
    past_for_batch = past[:1].expand(len(new), *past.shape[1:])
    return torch.cat([past_for_batch, new], dim=pos_dim)


def transformers_kv_cache(model: nn.Module) -> SharedKvCache | None:
    """Return an empty key-value cache that can be filled with a prefix, and then frozen to serve many passes.

    Returns None if the model takes no cache object, or keeps more of earlier tokens than their keys and values.
    """
    parameters = inspect.signature(model.forward).parameters
    argument_name = next((name for name in ("past_key_values", "cache") if name in parameters), None)
    if argument_name is None or "use_cache" not in parameters:
        return None
    if not (_caches_only_keys_and_values(model) and versions.takes_cache_objects(model)):
        return None
    from transformers import DynamicCache

    class FreezableCache(DynamicCache):
        """A transformers cache that can stop growing."""

        frozen = False

        def freeze(self) -> None:
            """Keep the prefix that the cache holds now, and store nothing from later passes, which all share it."""
            self.frozen = True

        def update(self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
            """Return a layer's past and new keys and values. Store the new ones only if the cache isn't frozen."""
            if not self.frozen:
                return super().update(keys, values, layer_idx, *args, **kwargs)
            past_keys, past_values = versions.keys_and_values(self)[layer_idx]
            return _with_past(past_keys, keys, pos_dim=-2), _with_past(past_values, values, pos_dim=-2)

    cache = FreezableCache()
    return SharedKvCache({argument_name: cache, "use_cache": True}, cache.freeze)


def _caches_only_keys_and_values(model: nn.Module) -> bool:
    """Return whether a model keeps only keys and values of earlier tokens, as sharing a prefix among passes requires.

    A state-space or a convolutional layer keeps a state, and a decoder keeps what it read from its encoder.
    """
    config = getattr(model, "config", None)
    has_other_layers = set(getattr(config, "layer_types", None) or ()) - _ATTENTION_LAYER_TYPES
    is_stateful = getattr(model, "_is_stateful", False)
    return not (has_other_layers or is_stateful or getattr(config, "is_encoder_decoder", False))


@dataclass(frozen=True)
class _FrozenEntry:
    """Stands in for one layer's entry in a `HookedTransformer`'s cache, whose own entries serve only one batch size."""

    past_keys: Float[Tensor, "#batch pos head d_head"]
    past_values: Float[Tensor, "#batch pos head d_head"]

    def append(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return the shared prefix's keys and values followed by the new ones. Store nothing, so it can be reused."""
        return _with_past(self.past_keys, keys, pos_dim=1), _with_past(self.past_values, values, pos_dim=1)


def hooked_kv_cache(cfg: Any, rows: int) -> SharedKvCache:
    """Return a `HookedTransformer`'s cache, to be filled with a prefix of `rows` rows, frozen and shared by passes."""
    cache = versions.kv_cache_class().init_cache(cfg, cfg.device, rows)

    def freeze() -> None:
        """Stop the cache's mask from growing, and let its entries serve a batch of any size."""
        cache.freeze()
        cache.entries = [_FrozenEntry(entry.past_keys, entry.past_values) for entry in cache.entries]

    return SharedKvCache({"past_kv_cache": cache}, freeze, holds_mask=True, pos_dim=1)
