"""Key-value caches: copies of the user's, and ones that lend one example's past to a whole batch."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, MutableMapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lch_lens import versions


@dataclass(frozen=True)
class SharedKvCache:
    """A new cache, to be filled once and then to serve many versions of the tokens that follow."""

    kwargs: dict[str, Any]
    """What a forward pass is given to use it."""
    freeze: Callable[[], None]
    """Makes it keep what it holds, and lend that to a batch of any size."""
    holds_mask: bool = False
    """Whether it keeps the earlier tokens' `attention_mask` too, so that a pass is given only that of its own."""


def is_kv_cache(value: Any) -> bool:
    """Return whether an argument is a cache that a forward pass appends to, or a part of one."""
    if versions.is_legacy_cache(value):
        return True
    return any(
        "cache" in cls.__module__ or cls.__name__.endswith(("Cache", "CacheEntry")) for cls in type(value).__mro__
    )


def first_keys(cache: Any) -> Tensor | None:
    """Return the first layer's keys, if this is a transformers cache that has any."""
    return next((keys for keys, _ in versions.keys_and_values(cache)), None)


def mapped(value: Any, function: Callable[[Tensor], Tensor], *, in_place: bool = False) -> Any:
    """Return a tensor, a container or a key-value cache with `function` applied to each of its tensors."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, tuple | list):
        return getattr(value, "_make", type(value))([mapped(item, function, in_place=in_place) for item in value])
    if isinstance(value, MutableMapping) or (is_kv_cache(value) and hasattr(value, "__dict__")):
        value = value if in_place else copy.copy(value)
        fields = value if isinstance(value, MutableMapping) else vars(value)
        for key in list(fields):
            fields[key] = mapped(fields[key], function, in_place=in_place)
    return value


def _after(past: Tensor, new: Tensor, dim: int) -> Tensor:
    return torch.cat([past.expand(len(new), *past.shape[1:]), new], dim=dim)


def transformers_kv_cache(model: nn.Module) -> SharedKvCache | None:
    """Return one for a transformers model that takes a cache, and keeps nothing in it but keys and values."""
    parameters, config = inspect.signature(model.forward).parameters, getattr(model, "config", None)
    name = next((name for name in ("past_key_values", "cache") if name in parameters), None)
    kinds = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    is_plain = not (kinds or getattr(model, "_is_stateful", False) or getattr(config, "is_encoder_decoder", False))
    if name is None or "use_cache" not in parameters or not (is_plain and versions.takes_cache_objects(model)):
        return None
    from transformers import DynamicCache

    class Lending(DynamicCache):
        frozen = False

        def update(self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
            if not self.frozen:
                return super().update(keys, values, layer_idx, *args, **kwargs)
            past = versions.keys_and_values(self)[layer_idx]
            return _after(past[0], keys, -2), _after(past[1], values, -2)

    cache = Lending()
    return SharedKvCache({name: cache, "use_cache": True}, lambda: setattr(cache, "frozen", True))


@dataclass(frozen=True)
class _LendingEntry:
    past_keys: Tensor
    past_values: Tensor

    def append(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        return _after(self.past_keys, keys, 1), _after(self.past_values, values, 1)


def hooked_kv_cache(cfg: Any, rows: int) -> SharedKvCache:
    """Return one for a `HookedTransformer`."""
    cache = versions.kv_cache_class().init_cache(cfg, cfg.device, rows)

    def freeze() -> None:
        cache.freeze()
        cache.entries = [_LendingEntry(entry.past_keys, entry.past_values) for entry in cache.entries]

    return SharedKvCache({"past_kv_cache": cache}, freeze, holds_mask=True)
