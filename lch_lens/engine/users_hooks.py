"""Applying a user's hooks to other tensors than the one that the model gave them.

Under a mask on edges, one norm serves several readers that each have their own input, and one output is the sum of
several heads. A hook there is part of the model, so it has to act on each of them. Only a hook that changed its tensor
in the real call is called again: one that records would record the wrong thing.
"""

from __future__ import annotations

import copy
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from lch_lens.engine.taps import Call, Stage, inputs_at, output_at, swapped, tap, tap_call, users_hooks
from lch_lens.models.hook_inspection import is_caching_hook
from lch_lens.models.parts.sites import Site
from lch_lens.models.unhooked_calls import unhooked_copy

TensorMap = Callable[[Tensor], Tensor]
_TABLES: dict[Literal["input", "output"], str] = {"input": "_forward_pre_hooks", "output": "_forward_hooks"}


def hooks_at(site: Site) -> dict[int, Any]:
    """Return the user's hooks at a site, by their ids. A cache's are left out."""
    table = getattr(site.module, _TABLES[site.side])
    hooks = users_hooks(site.module, table) if table else {}
    return {number: hook for number, hook in hooks.items() if not is_caching_hook(hook)}


def sites_within(module: nn.Module) -> list[Site]:
    """Return the input and the output of a module, and of each module in it."""
    return [Site("a norm", part, side) for part in module.modules() for side in ("input", "output")]


@dataclass(frozen=True)
class HookedCall:
    """A call in which the user's hooks changed a site's tensor."""

    site: Site
    call: Call
    given: Tensor
    """The tensor in `call`, which a hook may since have overwritten."""
    before: Tensor
    after: Tensor

    def again(self, tensor: Tensor) -> Tensor:
        """Return what the hooks make of another tensor with as many entries, in that tensor's shape."""
        other = tensor.to(self.given).reshape(self.given.shape).clone()
        hooked = self._on_input(other) if self.site.side == "input" else self._on_output(other)
        return hooked.reshape(tensor.shape).to(tensor)

    def _on_input(self, tensor: Tensor) -> Tensor:
        module, args, kwargs = self.site.module, self.call.args, dict(self.call.kwargs)
        for old in inputs_at(self.site, args, kwargs):
            new = tensor.clone()
            args, kwargs = swapped(args, old, new), swapped(kwargs, old, new)
        for number, hook in hooks_at(self.site).items():
            if number in module._forward_pre_hooks_with_kwargs:
                args, kwargs = hook(module, args, kwargs) or (args, kwargs)
            elif (result := hook(module, args)) is not None:
                args = result if isinstance(result, tuple) else (result,)
        return inputs_at(self.site, args, kwargs)[0]

    def _on_output(self, tensor: Tensor) -> Tensor:
        module, output = self.site.module, self.call.output
        output = swapped(output if isinstance(output, Tensor) else copy.copy(output), self.given, tensor)
        for number, hook in hooks_at(self.site).items():
            kwargs = [self.call.kwargs] if number in module._forward_hooks_with_kwargs else []
            if (result := hook(module, self.call.args, *kwargs, output)) is not None:
                output = result
        return output_at(self.site, output)


class HookWatch:
    """Notes at which of some sites the user's hooks change the tensor, in one pass at a time."""

    def __init__(self, sites: Iterable[Site]) -> None:
        self._sites = {(site.module, site.side): site for site in sites}
        self._taps = ExitStack()
        self._latest: tuple[Call, Tensor, Tensor] | None = None
        self._changed: dict[tuple[nn.Module, str], HookedCall] = {}

    def begin(self) -> None:
        """Watch the pass that this thread is about to make."""
        self.end()
        for site in self._sites.values():
            if hooks_at(site):
                tap_call(self._taps, site, self._before_hooks, Stage.BEFORE_HOOKS)
                tap(self._taps, site, partial(self._after_hooks, site), stage=Stage.AFTER_HOOKS)

    def end(self) -> None:
        """Stop watching, and let go of the pass's tensors."""
        self._taps.close()
        self._latest = None
        self._changed.clear()

    def _before_hooks(self, tensor: Tensor, call: Call) -> None:
        self._latest = (call, tensor, tensor.clone())

    def _after_hooks(self, site: Site, tensor: Tensor) -> None:
        assert self._latest is not None
        call, given, before = self._latest
        # A new tensor counts even with the old values: a hook that holds a norm's scale fixed gives one.
        is_untouched = tensor.data_ptr() == given.data_ptr() and torch.equal(tensor.flatten(), before.flatten())
        if not is_untouched:
            self._changed[site.module, site.side] = HookedCall(site, call, given, before, tensor.clone())

    def changes(self, sites: Iterable[Site]) -> list[HookedCall]:
        """Return the calls that hooks have changed so far at some of the sites, in the order of those."""
        calls = (self._changed.get((site.module, site.side)) for site in sites) if self._changed else ()
        return [call for call in calls if call is not None]

    def hooked(self, modules: Sequence[nn.Module]) -> TensorMap | None:
        """Return some modules as one function with their hooks, if those have changed anything in this pass."""
        if not (self._changed and self.changes(site for module in modules for site in sites_within(module))):
            return None
        return nn.Sequential(*map(_with_users_hooks, modules))


def through(calls: Iterable[HookedCall], tensor: Tensor) -> Tensor:
    """Return what the hooks of several calls make of a tensor, one after another."""
    for call in calls:
        tensor = call.again(tensor)
    return tensor


def _with_users_hooks(module: nn.Module) -> nn.Module:
    """Return a copy that shares a module's weights, and whose calls no cache or tap hears of."""
    twin = unhooked_copy(module)
    parts = dict(module.named_modules(remove_duplicate=False))
    for name, twin_part in twin.named_modules(remove_duplicate=False):
        for side, table in _TABLES.items():
            hooks = hooks_at(Site(name, parts[name], side))
            vars(twin_part)[table] = OrderedDict(
                (number, partial(_call_as, parts[name], hook)) for number, hook in hooks.items()
            )
    return twin


def _call_as(module: nn.Module, hook: Callable[..., Any], _: nn.Module, *arguments: Any) -> Any:
    return hook(module, *arguments)
