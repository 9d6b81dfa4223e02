"""Telling whether anything but the model libraries' own code runs in a module.

Shortcuts such as an MLP's closed form hold only for a model as it was written. A hook, a patched `forward` or an edit
of a `with` block may change what a module computes, and then the general route is taken.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Container, Sequence
from typing import Any

from torch import nn
from torch.nn.modules import module as torch_modules

from lch_lens.engine.taps import Hook, HookTable, acts_here
from lch_lens.models.hook_inspection import (
    defining_module,
    is_hook_point,
    is_library_code,
    patched_forward,
    wiring_hooks,
)


def has_users_code(module: nn.Module, caching_hook_ids: Container[int] = (), *, on_input: bool = True) -> bool:
    """Return whether a user's hook or patch, or a `with` block's edit, may change what this module computes.

    The module's children aren't looked at. Hooks that a library puts on its own layers don't count.

    Args:
        caching_hook_ids: The ids of hooks that are known only to cache, and so don't count either.
        on_input: Whether hooks on the module's input count.
    """
    if any_global_hook() or _is_patched_by_user(module):
        return True
    tables = (module._forward_pre_hooks, module._forward_hooks) if on_input else (module._forward_hooks,)
    return any(may_edit(module, _without_library_hooks(module, table), caching_hook_ids) for table in tables if table)


def _is_patched_by_user(module: nn.Module) -> bool:
    """Return whether this module's `forward` has been replaced by a function that isn't a model library's."""
    if "forward" not in vars(module):
        return False
    patch = patched_forward(module)
    return patch is not None and not is_library_code(patch)


def _without_library_hooks(module: nn.Module, hooks: HookTable) -> HookTable:
    """Return a hook table without the hooks that a library put on its own layer.

    A hook point's table is returned whole, because there a function of the library's wraps each of the user's hooks.
    """
    if is_hook_point(module):
        return hooks
    return {hook_id: hook for hook_id, hook in list(hooks.items()) if not is_library_code(hook)}


def may_edit(module: nn.Module, hooks: HookTable, caching_hook_ids: Container[int] = ()) -> bool:
    """Return whether any hook in one of a module's tables may change a tensor in this thread.

    A hook of ours says so itself. Any other may, unless it is known only to cache, or to mirror a bridge's hook point.
    """
    for hook_id, hook in list(hooks.items()):
        if isinstance(hook, Hook):
            if hook.edits and acts_here(hook.thread_id):
                return True
        elif hook_id not in caching_hook_ids and hook_id not in wiring_hooks(module):
            return True
    return False


def users_hooks(module: nn.Module, hooks: HookTable) -> dict[int, Callable[..., Any]]:
    """Return the hooks in one of a module's tables that are neither ours nor a library's own, by id."""
    mirroring_ids = wiring_hooks(module) if is_hook_point(module) else ()
    return {
        hook_id: hook
        for hook_id, hook in list(_without_library_hooks(module, hooks).items())
        if not isinstance(hook, Hook) and hook_id not in mirroring_ids
    }


def any_global_hook() -> bool:
    """Return whether a forward hook or pre-hook has been registered with torch for all modules at once."""
    return bool(torch_modules._global_forward_pre_hooks or torch_modules._global_forward_hooks)


def runs_only_library_code(modules: Sequence[nn.Module], caching_hook_ids: Container[int]) -> bool:
    """Return whether every module's class is torch's or a model library's, and none has a user's hook or patch."""
    forward_methods = {type(module).forward for module in modules}
    if not all(map(_is_library_forward, forward_methods)):
        return False
    return not any(has_users_code(module, caching_hook_ids) for module in modules)


def _is_library_forward(method: Callable[..., Any]) -> bool:
    """Return whether a class's `forward` was written in torch or in a model library."""
    if defining_module(method) == "torch.utils._contextlib":  # A decorator such as `torch.no_grad()` hides the author.
        method = inspect.unwrap(method)
    return is_library_code(method) or defining_module(method).startswith("torch.nn.")
