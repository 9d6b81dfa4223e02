"""Taps: the hooks by which a pass reads and replaces the tensor at a site.

They are torch's own module hooks. TransformerLens doesn't list them, so `reset_hooks` leaves them alone, and removing
them leaves the user's hooks alone. Each acts only in the thread that made it, unless it is for every thread.

All that is hooked at one site comes in one order, whenever it was added: the user's hooks, then each edit once, the
outermost block's first, then the caches and the reads. So a hook is part of the model that is edited, and a cache holds
what the next layer is given. `Stage` has the whole order.
"""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable, Container, Mapping, MutableMapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_modules
from torch.utils.weak import WeakIdKeyDictionary

from lch_lens.engine.threads import acts_here
from lch_lens.errors import SpanError
from lch_lens.models.hook_inspection import (
    home_of,
    is_caching_hook,
    is_hook_point,
    is_library_code,
    own_forward,
    wiring_hooks,
)
from lch_lens.models.parts.sites import Derived, Site, main_input, main_output

Visitor = Callable[[Tensor], Tensor | None]
_DERIVED = WeakIdKeyDictionary()
"""By a module's output, the values that stand for it, so that the next tap on that call sees what the last one left."""


class Stage(IntEnum):
    """When a tap comes, among all that is hooked at its site. Within a stage, the one that was made first does."""

    BEFORE_HOOKS = 0
    HOOKS = 1
    """The user's own, in their own order."""
    AFTER_HOOKS = 2
    EDITS = 3
    REWIRING = 4
    """A target of edges is given its own view of what the edits left."""
    CACHES = 5
    """A library's hooks that only record, unless one of the user's follows them."""
    READS = 6
    LAST = 7


class Hook:
    """A hook of ours. Without a stage, it stays among the user's."""

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        stage: Stage = Stage.HOOKS,
        edits: bool = False,
        every_thread: bool = False,
        is_inside: bool = False,
    ) -> None:
        """
        Args:
            is_inside: Whether its tensor lies inside the module, and so comes before the output and the hooks on that.
        """
        self.function = function
        self.edits = edits
        self.thread = None if every_thread else threading.get_ident()
        self.rank = stage - len(Stage) if is_inside else stage

    def __call__(self, *args: Any) -> Any:
        return self.function(*args) if acts_here(self.thread) else None


@dataclass(frozen=True)
class Call:
    """One call of a site's module, as its hooks are given it."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Any = None


def tap(
    stack: ExitStack,
    site: Site,
    visit: Visitor,
    *,
    stage: Stage | None = None,
    edits: bool = False,
    every_thread: bool = False,
) -> None:
    """Call `visit` with the site's tensor until `stack` closes. A tensor that it returns takes its place.

    Args:
        stage: Defaults to that of the edits or of the reads.
        edits: Say that `visit` changes values, as a user's hook might.
    """
    stage = (Stage.EDITS if edits else Stage.READS) if stage is None else stage
    tap_call(stack, site, lambda tensor, _: visit(tensor), stage, edits=edits, every_thread=every_thread)


def tap_call(
    stack: ExitStack,
    site: Site,
    visit: Callable[[Tensor, Call], Tensor | None],
    stage: Stage,
    *,
    edits: bool = False,
    every_thread: bool = False,
) -> None:
    """As `tap`, for a visitor that needs the rest of the module's call too."""

    def on_input(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not site.active():
            return None
        for old in inputs_at(site, args, kwargs):
            # A tensor passed several times, as in attention(x, x, x), is visited and replaced once.
            is_passed = any(value is old for value in (*args, *kwargs.values()))
            if is_passed and (new := visit(old, Call(args, kwargs))) is not None:
                args, kwargs = swapped(args, old, new), swapped(dict(kwargs), old, new)
        return args, kwargs

    def on_output(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
        if not site.active():
            return None
        old, call = output_at(site, output), Call(args, kwargs, output)
        if site.derived is None:
            new = visit(old, call)
        else:
            new = _visit_derived(
                site.derived, lambda values: visit(values, call), inputs_at(site, args, kwargs)[0], old
            )
        return None if new is None else swapped(output, old, new)

    module = site.module
    hook = partial(Hook, stage=stage, edits=edits, every_thread=every_thread, is_inside=site.derived is not None)
    if site.side == "input":
        stack.enter_context(module.register_forward_pre_hook(hook(on_input), with_kwargs=True))
        put_in_order(module._forward_pre_hooks)
    else:
        stack.enter_context(module.register_forward_hook(hook(on_output), with_kwargs=True))
        # `run_with_hooks` and `run_with_cache` add their hooks after ours were registered.
        keep_order = Hook(lambda called, _: put_in_order(called._forward_hooks), every_thread=every_thread)
        stack.enter_context(module.register_forward_pre_hook(keep_order))


def inputs_at(site: Site, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[Tensor]:
    """Return the arguments of a call that carry the site's tensor."""
    keys = main_input(args, kwargs)[: site.copies]
    if not keys:
        raise SpanError(f"{site.name!r} takes no tensor. Choose a module that does.")
    return [args[key] if isinstance(key, int) else kwargs[key] for key in keys]


def output_at(site: Site, output: Any) -> Tensor:
    """Return the part of a module's output that is the site's tensor."""
    tensor = main_output(output if site.field is None else output[site.field()])
    if tensor is None:
        raise SpanError(f"{site.name!r} gives {type(output).__name__}, not a tensor. Choose another.")
    return tensor


def put_in_order(hooks: Any) -> None:
    """Move our hooks to their stages in one of a module's tables. The others keep their order among themselves."""
    if len(hooks) < 2:
        return
    ranks: dict[int, tuple[int, int]] = {}
    only_caches_follow = True
    for place, (number, hook) in reversed(list(enumerate(list(hooks.items())))):
        if isinstance(hook, Hook):
            ranks[number] = (hook.rank, place if hook.rank == Stage.HOOKS else number)
        else:
            only_caches_follow = only_caches_follow and is_caching_hook(hook)
            ranks[number] = (Stage.CACHES if only_caches_follow else Stage.HOOKS, place)
    for number in sorted(ranks, key=ranks.__getitem__):
        with suppress(KeyError):  # Another thread has taken it off.
            hooks.move_to_end(number)


def _visit_derived(derived: Derived, visit: Visitor, input: Tensor, output: Tensor) -> Tensor | None:
    if (values := _DERIVED.get(output)) is None:
        values = _DERIVED[output] = derived.values(input, output)
    shown, rest = values[..., : derived.entries], values[..., derived.entries :]
    if (new := visit(shown.flatten(-2))) is None:
        return None
    values = torch.cat([new.view(shown.shape), rest], dim=-1) if rest.numel() else new.view(shown.shape)
    _DERIVED[edited := derived.output(values).reshape(output.shape)] = values
    return edited


def swapped(holder: Any, old: Tensor, new: Tensor) -> Any:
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


def users_hooks(module: nn.Module, hooks: Mapping[int, Any]) -> dict[int, Any]:
    """Return the hooks in one of a module's tables that are neither ours nor a library's own."""

    def is_users(number: int, hook: Any) -> bool:
        if isinstance(hook, Hook):
            return False
        # On a hook point, a function of the library's wraps each of the user's.
        return number not in wiring_hooks(module) if is_hook_point(module) else not is_library_code(hook)

    return {number: hook for number, hook in list(hooks.items()) if is_users(number, hook)}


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
