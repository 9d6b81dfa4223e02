"""Telling a library's hooks and code from the user's."""

from __future__ import annotations

import inspect
from functools import partial
from typing import Any

from torch import nn

_HOOK_POINT_LIBRARIES = ("transformer_lens.", "vit_prisma.")
_CACHING_HOOKS = {
    ("transformer_lens", "save_hook"),
    ("transformer_lens", "cache_hook"),
    ("vit_prisma", "save_hook"),
    ("vit_prisma", "save_hook_back"),
    ("transformers", "output_capturing_hook"),
    ("lch_lens", "save"),
}
"""Each library's own, as its package and the function's name."""


_LIBRARIES: tuple[str, ...] = (
    "builtins",
    "transformers.",
    "transformer_lens.",
    "vit_prisma.",
    "timm.",
    "accelerate.hooks",
    "torch.nn.functional",
)
_LIBRARIES += tuple(f"torch.nn.modules.{name}" for name in ("linear", "activation", "dropout", "container"))


def is_hook_point(module: nn.Module) -> bool:
    """Return whether the module is TransformerLens's HookPoint or Prisma's copy of it."""
    return any(cls.__name__ == "HookPoint" for cls in type(module).__mro__)


def wiring_hooks(module: nn.Module) -> list[int]:
    """Return the ids of the hooks by which a bridge mirrors one hook point to another."""
    return [
        handle.hook.id
        for handle in vars(module).get("fwd_hooks", ())
        if home_of(getattr(handle, "user_hook", None)) == "transformer_lens.model_bridge.component_setup"
    ]


def is_caching_hook(hook: Any) -> bool:
    """Return whether a hook is one by which a library fills its activation cache, and so changes nothing."""
    code = getattr(hook, "__code__", None)
    if code is not None and "hook" in code.co_freevars and home_of(hook).startswith(_HOOK_POINT_LIBRARIES):
        hook = hook.__closure__[code.co_freevars.index("hook")].cell_contents  # A hook point wraps what it is given.
    while isinstance(hook, partial):
        hook = hook.func
    return (home_of(hook).partition(".")[0], getattr(hook, "__name__", None)) in _CACHING_HOOKS


def home_of(function: Any) -> str:
    """Return the module in which a function was compiled. No name or decorator can change that."""
    while isinstance(function, partial) or inspect.ismethod(function):
        function = function.func if isinstance(function, partial) else function.__func__
    return "builtins" if inspect.isbuiltin(function) else getattr(function, "__globals__", {}).get("__name__", "")


def own_forward(module: nn.Module) -> Any:
    """Return the function that was put in place of a module's `forward`, if any. The wrapper by which accelerate
    moves tensors between devices doesn't count."""
    forward = vars(module).get("forward")
    if forward is None or home_of(forward) != "accelerate.hooks":
        return forward
    hooks = getattr(module._hf_hook, "hooks", [module._hf_hook])
    if any(type(hook).__module__ != "accelerate.hooks" or hook.no_grad for hook in hooks):
        return module._hf_hook
    inner = module._old_forward
    return None if getattr(inner, "__func__", None) is type(module).forward else inner


def is_library_code(function: Any) -> bool:
    """Return whether a function is part of a model library."""
    return home_of(function).startswith(_LIBRARIES)
