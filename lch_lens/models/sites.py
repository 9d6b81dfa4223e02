"""Places in a forward pass where a tensor can be read or replaced."""

from __future__ import annotations

import inspect
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from torch import Tensor, nn

_MAIN_INPUTS = ("hidden_states", "input_ids", "inputs_embeds", "pixel_values", "query_input", "input", "x")
_MAIN_OUTPUTS = ("logits", "last_hidden_state")
_HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def _unchanged(tensor: Tensor) -> Tensor:
    return tensor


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


def main_input(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[int | str]:
    """Return the keys of a call's tensor arguments, the main one first."""
    keys: list[int | str] = [i for i, value in enumerate(args) if isinstance(value, Tensor)]
    named = [key for key, value in kwargs.items() if isinstance(value, Tensor)]
    return keys + sorted(named, key=lambda key: key not in _MAIN_INPUTS)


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


def home_of(function: Any) -> str:
    """Return the module in which a function was compiled. No name or decorator can change that."""
    while isinstance(function, partial) or inspect.ismethod(function):
        function = function.func if isinstance(function, partial) else function.__func__
    return "builtins" if inspect.isbuiltin(function) else getattr(function, "__globals__", {}).get("__name__", "")


def unhooked_copy(module: nn.Module) -> nn.Module:
    """Return a copy that shares the module's weights and has none of its hooks, to call outside a pass."""
    twin = object.__new__(type(module))
    children = {name: child if child is None else unhooked_copy(child) for name, child in module._modules.items()}
    vars(twin).update(vars(module), _modules=children, **{table: OrderedDict() for table in _HOOK_TABLES})
    vars(twin).pop("_compiled_call_impl", None)
    return twin
