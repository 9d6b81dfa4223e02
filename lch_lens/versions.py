"""All that differs between the supported releases of torch, transformers and TransformerLens.

Each function imports its library when it is called, so that analysing a plain module needs neither transformers nor
TransformerLens to be loaded. Those two are untyped here, so their classes and objects are `Any`.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import cache
from importlib import import_module
from importlib.metadata import version
from typing import Any

import torch
from packaging.version import Version
from torch import Tensor


@cache
def _is_at_least(package: str, release: str) -> bool:
    """Return whether the installed `package` is this release or a later one. A release's previews count as it."""
    return Version(version(package)).release >= Version(release).release


def _has_bridge() -> bool:
    """Return whether TransformerLens is of version 3 or later, which added the bridge and moved several modules."""
    return _is_at_least("transformer-lens", "3")


def bridge_class(architecture: str) -> Any:
    """Return the class `TransformerBridge` if it can wrap a transformers `architecture`, and otherwise None.

    It is always None on TransformerLens 2, which has no bridge.
    """
    if not _has_bridge():
        return None
    from transformer_lens.factories.architecture_adapter_factory import SUPPORTED_ARCHITECTURES
    from transformer_lens.model_bridge import TransformerBridge

    return TransformerBridge if architecture in SUPPORTED_ARCHITECTURES else None


def hooked_class(name: str) -> Any:
    """Return the class `HookedTransformer` if it should load the model `name`, and otherwise None.

    That is only on TransformerLens 2, and only for the names that it knows. Later releases load a bridge.
    """
    if _has_bridge():
        return None
    aliases = import_module("transformer_lens.loading_from_pretrained").make_model_alias_map()
    return import_module("transformer_lens").HookedTransformer if name.lower() in aliases else None


def loading_line(name: str) -> str:
    """Return the code, to be shown in a message, by which this TransformerLens loads a model without processing it."""
    if _has_bridge():
        return f'TransformerBridge.boot_transformers("{name}")'
    return f'HookedTransformer.from_pretrained_no_processing("{name}")'


def slice_class() -> Any:
    """Return TransformerLens's class `Slice`, which interprets `pos_slice`. Version 3 moved it."""
    module = "transformer_lens.utilities" if _has_bridge() else "transformer_lens.utils"
    return import_module(module).Slice


def kv_cache_class() -> Any:
    """Return the class of a `HookedTransformer`'s key-value cache. Version 3 moved and renamed it."""
    if _has_bridge():
        return import_module("transformer_lens.cache.key_value_cache").TransformerLensKeyValueCache
    return import_module("transformer_lens.past_key_value_caching").HookedTransformerKeyValueCache


def post_norm_architectures() -> Collection[str]:
    """Return the architectures whose `HookedTransformer` applies its norms after attention and the MLP, not before.

    Older releases of TransformerLens have no such list, and give an empty one.
    """
    if not _has_bridge():
        return ()
    return getattr(import_module("transformer_lens.utilities.architectures"), "POST_NORM_ARCHITECTURES", ())


def official_names() -> list[str]:
    """Return the full hub names of the models that `HookedTransformer` loads. Its config keeps only a short name."""
    return list(import_module("transformer_lens.loading_from_pretrained").OFFICIAL_MODEL_NAMES)


def soft_cap(logits: Tensor, cap: float | None) -> Tensor:
    """Squash logits into (-cap, cap), as `HookedTransformer` does for Gemma 2. None or a cap <= 0 means no cap."""
    if cap is None or cap <= 0:
        return logits
    return cap * torch.tanh(logits / cap)


def dtype_option(dtype: torch.dtype | str) -> dict[str, Any]:
    """Return the keyword argument that gives transformers' `from_pretrained` a dtype. Release 4.56 renamed it."""
    name = "dtype" if _is_at_least("transformers", "4.56") else "torch_dtype"
    return {name: dtype}


def keys_and_values(cache: Any) -> list[tuple[Tensor, Tensor]]:
    """Return each layer's keys and values from a transformers cache of any release. Any other object gives no layers.

    A layer that has cached nothing may give None for both.
    """
    if is_legacy_cache(cache):
        return [layer[:2] for layer in cache]
    if hasattr(cache, "layers"):
        layers: list[tuple[Any, Any]] = [
            (getattr(layer, "keys", None), getattr(layer, "values", None)) for layer in cache.layers
        ]
        return layers
    keys = getattr(cache, "key_cache", ())
    values = getattr(cache, "value_cache", ())
    return list(zip(keys, values, strict=True))


def is_legacy_cache(value: object) -> bool:
    """Return whether a value is a key-value cache made of plain tuples, as some models have in transformers 4.

    Each layer is then `(keys, values)`, or has two more for cross-attention, each `[batch, head, pos, d_head]`.
    """
    if not isinstance(value, tuple) or not value:
        return False
    first_layer = value[0]
    if not isinstance(first_layer, tuple) or len(first_layer) not in (2, 4):
        return False
    return all(getattr(tensor, "ndim", 0) == 4 for tensor in first_layer)


def cached_length(cache: Any) -> int | None:
    """Return how many positions a transformers cache of any release holds, or None if the object doesn't say."""
    if is_legacy_cache(cache):
        first_keys = cache[0][0]
        return int(first_keys.shape[-2])
    if not hasattr(cache, "get_seq_length"):
        return None
    try:
        length = cache.get_seq_length()
    except ValueError:  # In transformers 5, the cache of a model without attention has this method, and raises.
        return None
    return None if length is None else int(length)


def takes_cache_objects(model: object) -> bool:
    """Return whether a transformers model takes a `Cache` object, and not tuples. Before 4.54, only some models do."""
    return _is_at_least("transformers", "4.54") or bool(getattr(model, "_supports_cache_class", False))


def allows_coarse_products() -> bool:
    """Return whether the user lets torch compute float32 matrix products in TF32 or in bfloat16."""
    if not _is_at_least("torch", "2.9"):
        return torch.get_float32_matmul_precision() != "highest"
    backends: Any = torch.backends  # mypy doesn't see the attributes that torch 2.9 added.
    return any(matmul.fp32_precision in ("tf32", "bf16") for matmul in (backends.cuda.matmul, backends.mkldnn.matmul))


def switch_off_tf32(undo: Callable[..., object]) -> None:
    """Make torch compute float32 products and convolutions in full float32, and not in the coarser TF32.

    Args:
        undo: Is called as `undo(function, *args)` with each call that puts a setting back, as `ExitStack.callback` is.
    """
    _use_highest_matmul_precision(undo)
    backends: Any = torch.backends  # mypy doesn't see the attributes that torch 2.9 added.
    if not _is_at_least("torch", "2.9"):
        _change_setting(backends.cudnn, "allow_tf32", False, undo)
        return
    # A setting that the user hasn't made reads as its parent's. So with parents changed first, only a setting that
    # the user did make still differs, and only that one is changed and put back.
    parents_first = (
        backends,
        backends.cudnn,
        backends.cuda.matmul,
        backends.cudnn.conv,
        backends.mkldnn.matmul,
        backends.mkldnn.conv,
    )
    for backend in parents_first:
        _change_setting(backend, "fp32_precision", "ieee", undo)


def _use_highest_matmul_precision(undo: Callable[..., object]) -> None:
    """Switch TF32 off in torch's older setting for matrix products, and give `undo` the call that restores it."""
    try:
        precision = torch.get_float32_matmul_precision()
    except RuntimeError:  # torch refuses to read this setting once the user has used the newer ones.
        return
    if precision != "highest":
        undo(torch.set_float32_matmul_precision, precision)
        torch.set_float32_matmul_precision("highest")


def _change_setting(backend: object, name: str, value: object, undo: Callable[..., object]) -> None:
    """Set an attribute of a torch backend, unless it has that value already, and give `undo` the call to restore it."""
    previous = getattr(backend, name)
    if previous != value:
        undo(setattr, backend, name, previous)
        setattr(backend, name, value)
