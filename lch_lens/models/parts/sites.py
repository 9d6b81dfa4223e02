"""Places in a forward pass where a tensor can be read or replaced."""

from __future__ import annotations

import inspect
import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, TypeVar

from torch import Tensor, nn

from lch_lens.models.parts.weights import stored

Result = TypeVar("Result")
_UNTAPPED = "lch_lens untapped"
_MAIN_INPUTS = ("hidden_states", "input_ids", "inputs_embeds", "pixel_values", "query_input", "input", "x")
_MAIN_OUTPUTS = ("logits", "last_hidden_state")
_HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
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


def _unchanged(tensor: Tensor) -> Tensor:
    return tensor


@dataclass(frozen=True)
class Derived:
    """A tensor that a module never holds whole, as a mixture of experts doesn't its neurons."""

    values: Callable[[Tensor, Tensor], Tensor]
    """Computes `[*rows, group, entry]` from the module's input, and checks it against its output."""
    output: Callable[[Tensor], Tensor]
    """Computes the module's output from such values."""
    entries: int
    """How many of each group's first entries this site shows, in a row."""


@dataclass(frozen=True, eq=False)
class Site:
    """The input or the output of one module."""

    name: str
    module: nn.Module
    side: Literal["input", "output"] = "output"
    pos_dim: int = 1
    """The position axis of the tensor, if it has one."""
    view: Callable[[Tensor], Tensor] = _unchanged
    """Turns the raw tensor into the one that users see under this name."""
    tokenwise: bool = False
    """Whether the tensor is known to have one vector for each token, as an MLP's have."""
    copies: int = 1
    """How many of the module's inputs carry the tensor: attention may take it three times."""
    active: Callable[[], bool] = lambda: True
    """Whether the module's current call counts."""
    for_floats: Site | None = None
    """For the token embeddings: the site that stands for them when the model's input isn't tokens."""
    settled_by: nn.Module | None = None
    """The module that must return before it is certain that this one runs only once."""
    branch_of: tuple[Site, Site] | None = None
    """For a hook on one branch of the tensor that it is named after: its block's start, and the whole tensor's site."""
    field: Callable[[], str] | None = None
    """Names the part of the module's output, where that isn't its main one."""
    derived: Derived | None = None
    """If set, the tensor is this one, and not the module's output."""


def main_input(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[int | str]:
    """Return the keys of a call's tensor arguments, the main one first."""
    keys: list[int | str] = [i for i, value in enumerate(args) if isinstance(value, Tensor)]
    named = [key for key, value in kwargs.items() if isinstance(value, Tensor)]
    return keys + sorted(named, key=lambda key: (*_MAIN_INPUTS, key).index(key))


def main_output(output: Any) -> Tensor | None:
    """Return the tensor that a module's result stands for: its logits, hidden states or first tensor."""
    if isinstance(output, Mapping):
        output = [*(output.get(key) for key in _MAIN_OUTPUTS), *output.values()]
    if isinstance(output, tuple | list):
        return next((value for value in output if isinstance(value, Tensor)), None)
    return output if isinstance(output, Tensor) else None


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
