"""Key-value caches that are filled by one example, then serve a whole batch of versions of its next token."""

from __future__ import annotations

from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Decoder:
    """A new cache."""

    kwargs: dict[str, Any]
    """What a forward pass is given to use it."""
    freeze: Callable[[], None]
    """Makes it keep what it holds, and lend that to a batch of any size."""


def without_cache(value: Any) -> Any:
    """Return None for a key-value cache of transformers', and any other argument as it is."""
    return None if type(value).__module__ == "transformers.cache_utils" else value


def _after(past: Tensor, new: Tensor, dim: int) -> Tensor:
    return torch.cat([past.expand(len(new), *past.shape[1:]), new], dim=dim)


def transformers_decoder(parameters: Container[str]) -> Decoder | None:
    """Return one for a transformers model, if its forward pass has a parameter for it under either name."""
    name = next((name for name in ("past_key_values", "cache") if name in parameters), None)
    if name is None or "use_cache" not in parameters:
        return None
    from transformers import DynamicCache

    class Lending(DynamicCache):
        frozen = False

        def update(self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
            if not self.frozen:
                return super().update(keys, values, layer_idx, *args, **kwargs)
            past = self.layers[layer_idx]
            return _after(past.keys, keys, -2), _after(past.values, values, -2)

    cache = Lending()
    return Decoder({name: cache, "use_cache": True}, lambda: setattr(cache, "frozen", True))


@dataclass(frozen=True)
class _LendingEntry:
    past_keys: Tensor
    past_values: Tensor

    def append(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        return _after(self.past_keys, keys, 1), _after(self.past_values, values, 1)


def hooked_decoder(cfg: Any) -> Decoder:
    """Return one for a `HookedTransformer`."""
    from transformer_lens.cache.key_value_cache import TransformerLensKeyValueCache

    cache = TransformerLensKeyValueCache.init_cache(cfg, cfg.device)

    def freeze() -> None:
        cache.freeze()
        cache.entries = [_LendingEntry(entry.past_keys, entry.past_values) for entry in cache.entries]

    return Decoder({"past_kv_cache": cache}, freeze)
