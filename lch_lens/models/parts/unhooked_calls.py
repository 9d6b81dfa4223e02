"""Calling a model or a part of it for lch_lens's own purposes, such as a check, without setting off hooks."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from torch import nn

from lch_lens.models.parts.weights import read_parameter

Result = TypeVar("Result")

_UNTAPPED_THREAD = "lch_lens untapped"
"""The start of the name of each thread that `untapped` makes."""
_UNHOOKED_THREAD = f"{_UNTAPPED_THREAD} and unhooked"
"""The same, for those of them in which the user's hooks are to be skipped too."""
_HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
"""The attributes in which torch keeps a module's hooks."""


def untapped(call: Callable[[], Result], *, unhooked: bool = False) -> Result:
    """Return `call()`, made so that none of lch_lens's taps reads or edits it. The user's hooks still run.

    The call is made in a new thread, in which no tap acts. So it works from inside a pass or a `with` block too.

    Args:
        unhooked: Mark the thread, and those that it starts in turn, as ones where `call_without_hooks` mutes hooks.
    """
    name = _UNHOOKED_THREAD if unhooked or is_unhooked() else _UNTAPPED_THREAD
    with ThreadPoolExecutor(max_workers=1, thread_name_prefix=name) as executor:
        return executor.submit(call).result()


def is_untapped() -> bool:
    """Return whether this thread was made by `untapped`, so that even the taps for every thread must not act in it."""
    return threading.current_thread().name.startswith(_UNTAPPED_THREAD)


def is_unhooked() -> bool:
    """Return whether this thread works for `call_without_hooks`, so that the user's hooks must not act in it."""
    return threading.current_thread().name.startswith(_UNHOOKED_THREAD)


def unhooked_copy(
    module: nn.Module, *, forwards: Mapping[nn.Module, Callable[..., Any]] | None = None, fetches_weights: bool = True
) -> nn.Module:
    """Return a copy that shares a module's weights but none of its hooks or patches, to call it without effects.

    Args:
        forwards: For some of the modules inside it, a function that the copy calls in their place.
        fetches_weights: Whether to bring in the module's own weights, if they are offloaded.
    """
    duplicate = object.__new__(type(module))
    attributes = vars(duplicate)
    attributes.update(vars(module))
    for table in _HOOK_TABLES:
        attributes[table] = OrderedDict()
    # A compiled or a patched `forward` is bound to the original module, and would set off the original's hooks.
    attributes.pop("_compiled_call_impl", None)
    attributes.pop("forward", None)
    accelerate_hook = attributes.pop("_hf_hook", None)
    if forwards and module in forwards:
        attributes["forward"] = forwards[module]
        return duplicate
    attributes["_modules"] = {
        name: None if child is None else unhooked_copy(child, forwards=forwards)
        for name, child in module._modules.items()
    }
    if accelerate_hook is not None and fetches_weights:  # Without that hook, nothing would bring them in.
        attributes["_parameters"] = {name: read_parameter(module, name) for name in module._parameters}
    return duplicate
