"""Places in a forward pass where a tensor can be read or replaced, and taps on them.

Taps are torch's own module hooks. TransformerLens doesn't list them, so `reset_hooks` leaves them
alone, and removing them leaves the user's hooks alone.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor, nn
from torch.nn.modules import module as torch_modules

from lch_lens.errors import SpanError

Visitor = Callable[[Tensor], Tensor | None]

_MAIN_INPUTS = ("hidden_states", "input_ids", "inputs_embeds", "pixel_values", "query_input", "input", "x")
_MAIN_OUTPUTS = ("logits", "last_hidden_state")
# The libraries' own hooks that pass a tensor on as it is, or to a hook point. Each is known by its name.
_PASSIVE = re.compile(
    r"get_caching_hooks\.<locals>|run_with_cache\.<locals>|_wire_symbolic_hooks\.<locals>"
    r"|^(_capture_pre_ln1|_capture_mlp_in|output_capturing_hook|lch_lens_passive)$"
)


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
    copies: int = 1
    """How many of the module's inputs carry the tensor: attention may take it three times."""
    active: Callable[[], bool] = lambda: True
    """Whether the module's current call counts."""
    settled_by: nn.Module | None = None
    """The module that must return before it is certain that this one runs only once."""
    stream: tuple[Site, Site] | None = None
    """For a hook on one branch of the tensor it is named after: a site upstream, and the tensor's own."""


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


def _swapped(holder: Any, old: Tensor, new: Tensor) -> Any:
    """Return `holder` with `new` wherever it held `old`."""
    if isinstance(holder, MutableMapping):
        for key in [key for key, value in holder.items() if value is old]:
            holder[key] = new
    elif isinstance(holder, tuple | list):
        values = [new if value is old else value for value in holder]
        return getattr(holder, "_make", type(holder))(values)
    return new if holder is old else holder


def passive(hook: Callable[..., Any]) -> Callable[..., Any]:
    """Mark a hook of ours as one that changes no value."""
    hook.__name__ = "lch_lens_passive"
    return hook


def tap(stack: ExitStack, site: Site, visit: Visitor, *, first: bool = False, edits: bool = False) -> None:
    """Call `visit` with the site's tensor until `stack` closes. A tensor that it returns takes its place.

    Args:
        first: Visit before the user's hooks on the module, not after them.
        edits: Say that `visit` changes values, as a user's hook might.
    """
    mark: Callable[[Any], Any] = (lambda hook: hook) if edits else passive

    def on_input(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not site.active():
            return None
        keys = main_input(args, kwargs)[: site.copies]
        if not keys:
            raise SpanError(f"{site.name!r} takes no tensor. Choose a module that does.")
        for old in [args[key] if isinstance(key, int) else kwargs[key] for key in keys]:
            # A tensor passed several times, as in attention(x, x, x), is visited and replaced once.
            if any(value is old for value in (*args, *kwargs.values())) and (new := visit(old)) is not None:
                args, kwargs = _swapped(args, old, new), _swapped(dict(kwargs), old, new)
        return args, kwargs

    def on_output(_: nn.Module, __: Any, output: Any) -> Any:
        if not site.active():
            return None
        old = main_output(output)
        if old is None:
            raise SpanError(f"{site.name!r} gives {type(output).__name__}, not a tensor. Choose another.")
        new = visit(old)
        return None if new is None else _swapped(output, old, new)

    if site.side == "input":
        hook = site.module.register_forward_pre_hook(mark(on_input), with_kwargs=True, prepend=first)
        stack.enter_context(hook)
        return
    handle = stack.enter_context(site.module.register_forward_hook(mark(on_output), prepend=first))

    def keep_place(module: nn.Module, _: Any) -> None:
        # `run_with_hooks` adds the user's hooks after ours were registered.
        module._forward_hooks.move_to_end(handle.id, last=not first)  # type: ignore[attr-defined]

    stack.enter_context(site.module.register_forward_pre_hook(passive(keep_place)))


def _any_foreign(hooks: Mapping[int, Any]) -> bool:
    return any(not _PASSIVE.search(getattr(hook, "__name__", "")) for hook in hooks.values())


def hooked_before(module: nn.Module) -> bool:
    """Return whether a hook of the user's could change the module's input."""
    return _any_foreign(module._forward_pre_hooks) or bool(torch_modules._global_forward_pre_hooks)


def hooked_after(module: nn.Module) -> bool:
    """Return whether a hook of the user's could change the module's output."""
    return _any_foreign(module._forward_hooks) or bool(torch_modules._global_forward_hooks)


def is_hooked(module: nn.Module) -> bool:
    """Return whether a hook of the user's could change the module's input or output."""
    return hooked_before(module) or hooked_after(module)


def hooked_backward(module: nn.Module) -> bool:
    """Return whether a hook of the user's could change gradients that pass through the module."""
    return _any_foreign(module._backward_hooks) or _any_foreign(module._backward_pre_hooks)


@contextmanager
def unhooked(root: nn.Module) -> Iterator[None]:
    """Let `root` be called without any forward hook inside it hearing of it."""
    tables = [table for m in root.modules() for table in (m._forward_hooks, m._forward_pre_hooks) if table]
    saved = [table.copy() for table in tables]
    try:
        for table in tables:
            table.clear()
        yield
    finally:
        for table, hooks in zip(tables, saved, strict=True):
            table.update(hooks)
