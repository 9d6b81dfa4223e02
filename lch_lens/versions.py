"""All that differs between the supported releases of torch, transformers and TransformerLens.

Each function imports its library when it is called, so that a plain module needs none of them.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib import import_module
from importlib.metadata import version
from operator import attrgetter
from typing import Any

import torch
from packaging.version import Version
from torch import Tensor


@cache
def _is_at_least(package: str, release: str) -> bool:
    return Version(version(package)).release >= Version(release).release


def _from_lens(name: str, module: str, module_in_2: str, name_in_2: str | None = None) -> Any:
    if not _is_at_least("transformer-lens", "3"):
        module, name = module_in_2, name_in_2 or name
    return getattr(import_module(f"transformer_lens.{module}"), name)


def bridge_class(architecture: str) -> Any:
    """Return `TransformerBridge`, if this TransformerLens has it and knows a transformers architecture."""
    if not _is_at_least("transformer-lens", "3"):
        return None
    from transformer_lens.factories.architecture_adapter_factory import SUPPORTED_ARCHITECTURES
    from transformer_lens.model_bridge import TransformerBridge

    return TransformerBridge if architecture in SUPPORTED_ARCHITECTURES else None


def hooked_class(name: str) -> Any:
    """Return `HookedTransformer`, if this TransformerLens has no bridge and knows a model by that name."""
    if _is_at_least("transformer-lens", "3"):
        return None
    aliases = import_module("transformer_lens.loading_from_pretrained").make_model_alias_map()
    return import_module("transformer_lens").HookedTransformer if name.lower() in aliases else None


def loading_line(name: str) -> str:
    """Return the expression that loads a model by name, with its weights as they were saved."""
    if _is_at_least("transformer-lens", "3"):
        return f'TransformerBridge.boot_transformers("{name}")'
    return f'HookedTransformer.from_pretrained_no_processing("{name}")'


def slice_class() -> Any:
    """Return TransformerLens's `Slice`."""
    return _from_lens("Slice", "utilities", "utils")


def kv_cache_class() -> Any:
    """Return `HookedTransformer`'s key-value cache."""
    return _from_lens(
        "TransformerLensKeyValueCache",
        "cache.key_value_cache",
        "past_key_value_caching",
        "HookedTransformerKeyValueCache",
    )


def post_norm_architectures() -> Any:
    """Return the architectures whose `HookedTransformer` has its norms after its layers."""
    if not _is_at_least("transformer-lens", "3"):
        return ()
    return getattr(import_module("transformer_lens.utilities.architectures"), "POST_NORM_ARCHITECTURES", ())


def official_names() -> list[str]:
    """Return the names that `HookedTransformer.from_pretrained` takes."""
    return list(import_module("transformer_lens.loading_from_pretrained").OFFICIAL_MODEL_NAMES)


def soft_capped(logits: Tensor, cap: float | None) -> Tensor:
    """Return the logits as `HookedTransformer` caps them. No cap is -1, or None."""
    return cap * torch.tanh(logits / cap) if cap is not None and cap > 0 else logits


def dtype_option(dtype: torch.dtype | str) -> dict[str, Any]:
    """Return the argument that gives `from_pretrained` a dtype."""
    return {"dtype" if _is_at_least("transformers", "4.56") else "torch_dtype": dtype}


def keys_and_values(cache: Any) -> list[tuple[Tensor, Tensor]]:
    """Return what a transformers cache holds for each layer; nothing, for any other object."""
    if is_legacy_cache(cache):
        return [layer[:2] for layer in cache]
    if hasattr(cache, "layers"):
        return [(getattr(layer, "keys", None), getattr(layer, "values", None)) for layer in cache.layers]  # type: ignore[misc]
    return list(zip(getattr(cache, "key_cache", ()), getattr(cache, "value_cache", ()), strict=True))


def is_legacy_cache(value: Any) -> bool:
    """Return whether a value is a key-value cache as tuples, which transformers 4 has for some models."""
    first = value[0] if isinstance(value, tuple) and value else None
    return isinstance(first, tuple) and len(first) in (2, 4) and all(getattr(each, "ndim", 0) == 4 for each in first)


def cached_length(cache: Any) -> int | None:
    """Return how many positions a transformers cache holds; None for any other object."""
    if is_legacy_cache(cache):
        return int(cache[0][0].shape[-2])
    return int(cache.get_seq_length()) if hasattr(cache, "get_seq_length") else None


def takes_cache_objects(model: Any) -> bool:
    """Return whether a transformers model's cache is an object that it appends to."""
    return _is_at_least("transformers", "4.54") or bool(getattr(model, "_supports_cache_class", False))


def switch_off_tf32(undo: Callable[..., Any]) -> None:
    """Keep float32 products in float32, and give `undo` each call that puts a setting back."""
    # A setting that isn't made is inherited, and reads as its parent's. So from the top down, only one that still
    # differs was made, and only that one is changed and put back.
    names = ("", ".cudnn", ".cuda.matmul", ".cudnn.conv", ".mkldnn.matmul", ".mkldnn.conv")
    settings: Any = []
    if _is_at_least("torch", "2.9"):
        settings = [(attrgetter(f"backends{name}")(torch), "fp32_precision", "ieee") for name in names]
    with suppress(RuntimeError):  # This older setting can't be read once the user has set the newer ones.
        if (precision := torch.get_float32_matmul_precision()) != "highest":
            undo(torch.set_float32_matmul_precision, precision)
            torch.set_float32_matmul_precision("highest")
    for holder, name, value in settings or [(torch.backends.cudnn, "allow_tf32", False)]:
        if (old := getattr(holder, name)) != value:
            undo(setattr, holder, name, old)
            setattr(holder, name, value)
