"""Taps: the hooks by which a pass reads and replaces the tensor at a site.

They are torch's own module hooks. TransformerLens doesn't list them, so `reset_hooks` leaves them alone, and removing
them leaves the user's hooks alone. Each acts only in the thread that made it, unless it is for every thread.
"""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable, Container, Mapping, MutableMapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_modules
from torch.utils.weak import WeakIdKeyDictionary

from lch_lens.engine.threads import acts_here
from lch_lens.errors import SpanError
from lch_lens.models.mlp import is_library_code
from lch_lens.models.sites import (
    Derived,
    Site,
    home_of,
    is_hook_point,
    main_input,
    main_output,
    own_forward,
    wiring_hooks,
)

Visitor = Callable[[Tensor], Tensor | None]
_DERIVED = WeakIdKeyDictionary()
"""By a module's output, the values that stand for it, so that the next tap on that call sees what the last one left."""


class Hook:
    """A hook of ours."""

    def __init__(self, function: Callable[..., Any], *, edits: bool = False, every_thread: bool = False) -> None:
        self.function, self.edits, self.thread = function, edits, None if every_thread else threading.get_ident()

    def __call__(self, *args: Any) -> Any:
        return self.function(*args) if acts_here(self.thread) else None


def tap(
    stack: ExitStack,
    site: Site,
    visit: Visitor,
    *,
    first: bool = False,
    edits: bool = False,
    every_thread: bool = False,
) -> int:
    """Call `visit` with the site's tensor until `stack` closes. A tensor that it returns takes its place.

    Args:
        first: Visit before the user's hooks on the module, not after them.
        edits: Say that `visit` changes values, as a user's hook might.

    Returns:
        The hook's id.
    """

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

    def on_output(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
        if not site.active():
            return None
        old = main_output(output if site.field is None else output[site.field()])
        if old is None:
            raise SpanError(f"{site.name!r} gives {type(output).__name__}, not a tensor. Choose another.")
        if site.derived is None:
            new = visit(old)
        else:
            key = main_input(args, kwargs)[0]
            new = _visit_derived(site.derived, visit, args[key] if isinstance(key, int) else kwargs[key], old)
        return None if new is None else _swapped(output, old, new)

    if site.side == "input":
        hook = Hook(on_input, edits=edits, every_thread=every_thread)
        return stack.enter_context(site.module.register_forward_pre_hook(hook, with_kwargs=True, prepend=first)).id
    hook = Hook(on_output, edits=edits, every_thread=every_thread)
    handle = stack.enter_context(site.module.register_forward_hook(hook, with_kwargs=True, prepend=first))

    def keep_place(module: Any, _: Any) -> None:
        # `run_with_hooks` adds the user's hooks after ours were registered.
        if handle.id in module._forward_hooks:
            module._forward_hooks.move_to_end(handle.id, last=not first)

    stack.enter_context(site.module.register_forward_pre_hook(Hook(keep_place, every_thread=every_thread)))
    return handle.id


def _visit_derived(derived: Derived, visit: Visitor, input: Tensor, output: Tensor) -> Tensor | None:
    if (values := _DERIVED.get(output)) is None:
        values = _DERIVED[output] = derived.values(input, output)
    shown, rest = values[..., : derived.entries], values[..., derived.entries :]
    if (new := visit(shown.flatten(-2))) is None:
        return None
    values = torch.cat([new.view(shown.shape), rest], dim=-1) if rest.numel() else new.view(shown.shape)
    _DERIVED[edited := derived.output(values).reshape(output.shape)] = values
    return edited


def _swapped(holder: Any, old: Tensor, new: Tensor) -> Any:
    """Return `holder` with `new` wherever it held `old`."""
    if isinstance(holder, MutableMapping):
        for key in [key for key, value in holder.items() if value is old]:
            holder[key] = new
    elif isinstance(holder, tuple | list):
        values = [new if value is old else value for value in holder]
        return getattr(holder, "_make", type(holder))(values)
    return new if holder is old else holder


def may_edit(module: nn.Module, hooks: Mapping[int, Any], caching: Container[int] = ()) -> bool:
    """Return whether any of a module's hooks may change a tensor: any but our own readers, and those known to cache."""
    return any(
        hook.edits and acts_here(hook.thread)
        if isinstance(hook, Hook)
        else number not in caching and number not in wiring_hooks(module)
        for number, hook in list(hooks.items())
    )


def any_global_hook() -> bool:
    """Return whether a hook is registered for every module."""
    return bool(torch_modules._global_forward_pre_hooks or torch_modules._global_forward_hooks)


def has_users_code(module: nn.Module, caching: Container[int] = (), *, on_input: bool = True) -> bool:
    """Return whether a hook or a patch of the user's is on the module. Libraries put their own on some layers."""
    tables = [table for table in (on_input and module._forward_pre_hooks, module._forward_hooks) if table]
    if tables and not is_hook_point(module):  # On a hook point, a function of the library's wraps each of the user's.
        tables = [{n: hook for n, hook in list(table.items()) if not is_library_code(hook)} for table in tables]
    is_patched = "forward" in vars(module) and not ((own := own_forward(module)) is None or is_library_code(own))
    return is_patched or any(may_edit(module, table, caching) for table in tables) or any_global_hook()


def runs_only_library_code(modules: Sequence[nn.Module], caching: Container[int]) -> bool:
    """Return whether every module is torch's or a model library's, with no hook or patch of the user's."""
    forwards = {type(module).forward for module in modules}
    forwards = {inspect.unwrap(each) if home_of(each) == "torch.utils._contextlib" else each for each in forwards}
    is_known = all(is_library_code(forward) or home_of(forward).startswith("torch.nn.") for forward in forwards)
    return is_known and not any(has_users_code(module, caching) for module in modules)
