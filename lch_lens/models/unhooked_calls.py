"""Calls that no hook sees."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from torch import nn

from lch_lens.models.parts.weights import stored

Result = TypeVar("Result")
_UNTAPPED = "lch_lens untapped"


_HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def untapped(call: Callable[[], Result]) -> Result:
    """Make a call that no open block of ours reads or edits, also from inside a pass."""
    with ThreadPoolExecutor(1, _UNTAPPED) as elsewhere:
        return elsewhere.submit(call).result()


def is_untapped() -> bool:
    """Return whether this thread is making such a call."""
    return threading.current_thread().name.startswith(_UNTAPPED)


def unhooked_copy(module: nn.Module, *, without: str | None = None) -> nn.Module:
    """Return a copy that shares the module's weights and has none of its hooks or patches, to call outside a pass.
    A patch would call the original, whose hooks would hear of it."""
    twin = object.__new__(type(module))
    children = {
        name: child if child is None else unhooked_copy(child)
        for name, child in module._modules.items()
        if name != without
    }
    vars(twin).update(vars(module), _modules=children, **{table: OrderedDict() for table in _HOOK_TABLES})
    if vars(twin).pop("_hf_hook", None) is not None:
        vars(twin)["_parameters"] = {name: stored(module, name) for name in module._parameters}
    for name in ("_compiled_call_impl", "forward"):
        vars(twin).pop(name, None)
    return twin
