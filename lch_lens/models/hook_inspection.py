"""Telling the model libraries' hooks and code from the user's.

lch_lens takes its shortcuts only where nothing but the libraries' code runs, since a user's hook or patch could do
anything. Libraries install hooks of their own too, so these must be recognised.
"""

from __future__ import annotations

import inspect
from functools import partial
from typing import Any

from torch import nn

_MODEL_LIBRARIES = (
    "builtins",
    "transformers.",
    "transformer_lens.",
    "vit_prisma.",
    "timm.",
    "accelerate.hooks",
    "torch.nn.functional",
    "torch.nn.modules.linear",
    "torch.nn.modules.activation",
    "torch.nn.modules.dropout",
    "torch.nn.modules.container",
)
"""Prefixes of the Python modules whose code is trusted to do in a pass what it does on test inputs."""
_HOOK_POINT_LIBRARIES = ("transformer_lens.", "vit_prisma.")
_CACHING_HOOKS = {
    ("transformer_lens", "save_hook"),
    ("transformer_lens", "cache_hook"),
    ("vit_prisma", "save_hook"),
    ("vit_prisma", "save_hook_back"),
    ("transformers", "output_capturing_hook"),
    ("lch_lens", "save"),
}
"""The package and the function's name of each hook by which a library records activations."""
_BRIDGE_SETUP = "transformer_lens.model_bridge.component_setup"
_ACCELERATE_HOOKS = "accelerate.hooks"


def is_hook_point(module: nn.Module) -> bool:
    """Return whether a module is TransformerLens's `HookPoint` or Prisma's copy of it, without importing either."""
    return any(cls.__name__ == "HookPoint" for cls in type(module).__mro__)


def wiring_hooks(module: nn.Module) -> list[int]:
    """Return the ids of the hooks by which a bridge mirrors a hook point, so that they aren't taken for the user's."""
    handles = vars(module).get("fwd_hooks", ())
    return [
        handle.hook.id for handle in handles if defining_module(getattr(handle, "user_hook", None)) == _BRIDGE_SETUP
    ]


def is_caching_hook(hook: Any) -> bool:
    """Return whether a torch hook is one by which a library fills its activation cache, and so changes nothing."""
    function = _inside_hook_point_wrapper(hook)
    while isinstance(function, partial):
        function = function.func
    package = defining_module(function).partition(".")[0]
    return (package, getattr(function, "__name__", None)) in _CACHING_HOOKS


def _inside_hook_point_wrapper(hook: Any) -> Any:
    """Return the function that was given to a hook point's `add_hook`, to see whose it is; or any other hook itself.

    A hook point registers a closure of its own with torch, which holds that function in a variable named `hook`.
    """
    code = getattr(hook, "__code__", None)
    if code is None or "hook" not in code.co_freevars or not defining_module(hook).startswith(_HOOK_POINT_LIBRARIES):
        return hook
    return hook.__closure__[code.co_freevars.index("hook")].cell_contents


def defining_module(function: object) -> str:
    """Return the name of the Python module in which a function was compiled; or "" for another kind of object.

    Its `__module__` would not do: `functools.wraps` gives a user's wrapper that of the library's function.
    """
    while isinstance(function, partial) or inspect.ismethod(function):
        function = function.func if isinstance(function, partial) else function.__func__
    if inspect.isbuiltin(function):
        return "builtins"
    return getattr(function, "__globals__", {}).get("__name__", "")


def is_library_code(function: object) -> bool:
    """Return whether a function was written in a model library or in torch's basic layers, and not by the user."""
    return defining_module(function).startswith(_MODEL_LIBRARIES)


def may_be_changed(module: nn.Module) -> bool:
    """Return whether a module has a patch that is no library's, or a hook that isn't known to leave values alone."""
    patch = patched_forward(module)
    if patch is not None and not is_library_code(patch):
        return True
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    # The hooks that lch_lens adds say whether they edit.
    return any(getattr(hook, "edits", True) and not is_caching_hook(hook) for hook in hooks)


def patched_forward(module: nn.Module) -> object | None:
    """Return what replaced a module's `forward`, or None if nothing did. A patch may be the user's code.

    The wrapper by which accelerate moves tensors between devices doesn't count, and is looked through. But if that
    wrapper runs a hook of the user's, or switches gradients off, its hook is returned as the patch.
    """
    forward = vars(module).get("forward")
    if forward is None or defining_module(forward) != _ACCELERATE_HOOKS:
        return forward
    attached = module._hf_hook
    hooks: list[Any] = getattr(attached, "hooks", [attached])  # Several are held in one sequential hook.
    if any(type(hook).__module__ != _ACCELERATE_HOOKS or hook.no_grad for hook in hooks):
        return attached
    wrapped_forward = module._old_forward
    is_unpatched = getattr(wrapped_forward, "__func__", None) is type(module).forward
    return None if is_unpatched else wrapped_forward
