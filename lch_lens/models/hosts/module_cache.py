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


def cached_columns(pos_slice: Any) -> Callable[..., Tensor]:
    """Return the function by which an activation cache picks positions."""
    return versions.slice_class().unwrap(pos_slice).apply


def cache_outputs(
    stack: ExitStack,
    model: nn.Module,
    *,
    names_filter: str | Collection[str] | Callable[[str], bool] | None = None,
    device: torch.device | str | None = None,
    remove_batch_dim: bool = False,
    columns: Callable[..., Tensor] | None = None,
) -> dict[str, Tensor]:
    """Return a dictionary that receives each chosen module's output, by path, until `stack` closes."""
    modules = {name: module for name, module in model.named_modules() if name}
    if names_filter is None or callable(names_filter):
        names = list(filter(names_filter, modules))
    else:
        names = [names_filter] if isinstance(names_filter, str) else list(names_filter)
    if unknown := [name for name in names if name not in modules]:
        raise CentroidError(f"names_filter names no module: {unknown}. See model.named_modules() for the paths.")
    cache: dict[str, Tensor] = {}
    thread = threading.get_ident()

    def save(name: str, _: nn.Module, __: Any, output: Any) -> None:
        if threading.get_ident() != thread or (tensor := main_output(output)) is None:
            return
        if columns is not None and tensor.ndim == 3:
            tensor = columns(tensor, dim=1)
        # A copy, since an in-place ReLU may overwrite the original.
        cache[name] = (tensor[0] if remove_batch_dim else tensor).detach().to(device, copy=True)

    for name in names:
        stack.enter_context(modules[name].register_forward_hook(partial(save, name)))
    return cache
