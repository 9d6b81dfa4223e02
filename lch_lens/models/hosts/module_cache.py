"""An activation cache for modules that have no `run_with_cache` of their own."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lch_lens import versions
from lch_lens.errors import CentroidError
from lch_lens.models.parts.sites import main_output

NamesFilter = str | Collection[str] | Callable[[str], bool] | None
"""Chooses modules by their paths, as TransformerLens's `names_filter` chooses hooks. None chooses all."""


def cached_columns(pos_slice: Any) -> Callable[..., Tensor]:
    """Return a function `(tensor, dim)` that keeps the positions in `pos_slice`, as TransformerLens's cache does."""
    return versions.slice_class().unwrap(pos_slice).apply


def cache_outputs(
    stack: ExitStack,
    model: nn.Module,
    *,
    names_filter: NamesFilter = None,
    device: torch.device | str | None = None,
    remove_batch_dim: bool = False,
    pos_slice: Any = None,
) -> dict[str, Tensor]:
    """Return a dictionary that receives modules' outputs by path, from this thread's passes, until `stack` closes.

    The keyword arguments are those of TransformerLens's `run_with_cache`.
    """
    keep_positions = None if pos_slice is None else cached_columns(pos_slice)
    modules = {path: module for path, module in model.named_modules() if path}
    cache: dict[str, Tensor] = {}
    thread = threading.get_ident()

    def save(path: str, _module: nn.Module, _args: object, output: object) -> None:
        """Put one module's output in the cache. `is_caching_hook` knows this function by its name."""
        tensor = main_output(output)
        if threading.get_ident() != thread or tensor is None:
            return
        if keep_positions is not None and tensor.ndim == 3:
            tensor = keep_positions(tensor, dim=1)
        if remove_batch_dim:
            tensor = tensor[0]
        cache[path] = tensor.detach().to(device, copy=True)  # An in-place ReLU may overwrite the original.

    for path in _paths_to_cache(names_filter, modules):
        stack.enter_context(modules[path].register_forward_hook(partial(save, path)))
    return cache


def _paths_to_cache(names_filter: NamesFilter, all_paths: Collection[str]) -> list[str]:
    """Return the module paths that a filter chooses. Refuse a listed path that the model lacks."""
    if names_filter is None:
        return list(all_paths)
    if callable(names_filter):
        return [path for path in all_paths if names_filter(path)]
    paths = [names_filter] if isinstance(names_filter, str) else list(names_filter)
    unknown = [path for path in paths if path not in all_paths]
    if unknown:
        raise CentroidError(f"names_filter names no module: {unknown}. See model.named_modules() for the paths.")
    return paths
