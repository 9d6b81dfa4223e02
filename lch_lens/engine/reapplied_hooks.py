"""Applying a user's hooks to other tensors than the one that the model gave them.

Under a mask on edges, one norm serves several readers that each have their own input, and one output is the sum of
several heads. A hook there is part of the model, so it has to act on each of those tensors. `HookWatch` compares a
site's tensor before and after the user's hooks in the real call. Only hooks that changed it are called again, since a
hook that merely records would record the wrong thing.
"""

from __future__ import annotations

import copy
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from lch_lens.engine.taps import Call, Stage, inputs_at, output_at, replace_tensor, tap, tap_call
from lch_lens.engine.user_code import users_hooks
from lch_lens.models.hook_inspection import is_caching_hook
from lch_lens.models.parts.sites import Site
from lch_lens.models.parts.unhooked_calls import unhooked_copy

TensorMap = Callable[[Tensor], Tensor]
_HOOK_TABLE_NAMES: dict[Literal["input", "output"], str] = {"input": "_forward_pre_hooks", "output": "_forward_hooks"}


def hooks_at(site: Site) -> dict[int, Callable[..., Any]]:
    """Return the user's hooks at a site, by id, without those that only fill an activation cache."""
    table = getattr(site.module, _HOOK_TABLE_NAMES[site.side])
    if not table:
        return {}
    return {hook_id: hook for hook_id, hook in users_hooks(site.module, table).items() if not is_caching_hook(hook)}


def sites_within(module: nn.Module) -> list[Site]:
    """Return every place in a norm where a user may have put a hook: its input and output, and those of its parts."""
    return [Site("a norm", part, side) for part in module.modules() for side in ("input", "output")]


@dataclass(frozen=True)
class HookedCall:
    """A call of a module in which the user's hooks changed a site's tensor."""

    site: Site
    call: Call
    """The module's arguments and output, as the first of the hooks got them."""
    original: Tensor
    """The very tensor object that `call` holds. A hook may since have overwritten its values."""
    before: Tensor
    """A copy of the values before the hooks."""
    after: Tensor
    """A copy of the values after the hooks."""

    def reapply(self, tensor: Tensor) -> Tensor:
        """Run the user's hooks at this site on a copy of another tensor, such as one head's own input under edges.

        The tensor must have as many entries as the real one, and the result has its shape.
        """
        substitute = tensor.to(self.original).reshape(self.original.shape).clone()
        run_hooks = self._run_pre_hooks if self.site.side == "input" else self._run_forward_hooks
        return run_hooks(substitute).reshape(tensor.shape).to(tensor)

    def _run_pre_hooks(self, tensor: Tensor) -> Tensor:
        """Call the user's pre-hooks as torch would, with `tensor` as the module's input, and return the new input."""
        module = self.site.module
        args = self.call.args
        kwargs = dict(self.call.kwargs)
        for real_input in inputs_at(self.site, args, kwargs):
            substitute = tensor.clone()
            args = replace_tensor(args, real_input, substitute)
            kwargs = replace_tensor(kwargs, real_input, substitute)
        for hook_id, hook in hooks_at(self.site).items():
            takes_kwargs = hook_id in module._forward_pre_hooks_with_kwargs
            result = hook(module, args, kwargs) if takes_kwargs else hook(module, args)
            if result is None:
                continue
            if takes_kwargs:
                args, kwargs = result
            else:
                args = result if isinstance(result, tuple) else (result,)
        return inputs_at(self.site, args, kwargs)[0]

    def _run_forward_hooks(self, tensor: Tensor) -> Tensor:
        """Call the user's forward hooks as torch would, with `tensor` as the output, and return the new output."""
        module = self.site.module
        output = self.call.output
        if not isinstance(output, Tensor):
            output = copy.copy(output)  # The real pass's container must stay as it is.
        output = replace_tensor(output, self.original, tensor)
        for hook_id, hook in hooks_at(self.site).items():
            if hook_id in module._forward_hooks_with_kwargs:
                result = hook(module, self.call.args, self.call.kwargs, output)
            else:
                result = hook(module, self.call.args, output)
            if result is not None:
                output = result
        return output_at(self.site, output)


class _BeforeHooks(NamedTuple):
    """A site's state just before the user's hooks run. The fields are those of `HookedCall`."""

    call: Call
    original: Tensor
    before: Tensor


class HookWatch:
    """Notes at which of some sites the user's hooks change the tensor, in one pass at a time."""

    def __init__(self, sites: Iterable[Site]) -> None:
        self._sites = {(site.module, site.side): site for site in sites}
        self._taps = ExitStack()
        self._latest: _BeforeHooks | None = None
        self._changed_calls: dict[tuple[nn.Module, str], HookedCall] = {}

    def begin(self) -> None:
        """Watch this thread's next pass for users' hooks that change a tensor, as edges must reapply those."""
        self.end()
        for site in self._sites.values():
            if hooks_at(site):
                tap_call(self._taps, site, self._before_hooks, Stage.BEFORE_HOOKS)
                tap(self._taps, site, partial(self._after_hooks, site), stage=Stage.AFTER_HOOKS)

    def end(self) -> None:
        """Stop watching, and let go of the pass's tensors."""
        self._taps.close()
        self._latest = None
        self._changed_calls.clear()

    def _before_hooks(self, tensor: Tensor, call: Call) -> None:
        """Keep a site's tensor and a copy of its values, to compare with what the user's hooks leave."""
        self._latest = _BeforeHooks(call, tensor, tensor.clone())

    def _after_hooks(self, site: Site, tensor: Tensor) -> None:
        """Record the call if the user's hooks replaced or overwrote the tensor, so that they can be run on others."""
        assert self._latest is not None
        call, original, before = self._latest
        # A new tensor counts even if it has the old values: a hook that holds a norm's scale fixed returns one.
        is_untouched = tensor.data_ptr() == original.data_ptr() and torch.equal(tensor.flatten(), before.flatten())
        if not is_untouched:
            self._changed_calls[site.module, site.side] = HookedCall(site, call, original, before, tensor.clone())

    def changes(self, sites: Iterable[Site]) -> list[HookedCall]:
        """Return the calls that the user's hooks have changed so far in this pass, at `sites` and in their order."""
        if not self._changed_calls:
            return []
        calls = (self._changed_calls.get((site.module, site.side)) for site in sites)
        return [call for call in calls if call is not None]

    def modules_with_hooks(self, modules: Sequence[nn.Module]) -> TensorMap | None:
        """Return a function that runs a norm's modules on a target's own input, with the user's hooks and no taps.

        The result is None if no hook in those modules has changed a tensor in this pass, so that none need be run.
        """
        sites = (site for module in modules for site in sites_within(module))
        if not self.changes(sites):
            return None
        return nn.Sequential(*map(_copy_with_users_hooks, modules))


def reapply_hooks(calls: Iterable[HookedCall], tensor: Tensor) -> Tensor:
    """Run the user's hooks that changed the real tensor on another one, such as one head's own input under edges."""
    for call in calls:
        tensor = call.reapply(tensor)
    return tensor


def _copy_with_users_hooks(module: nn.Module) -> nn.Module:
    """Return a weight-sharing copy with the user's hooks but no caches or taps, so that extra calls go unrecorded."""
    module_copy = unhooked_copy(module)
    originals = dict(module.named_modules(remove_duplicate=False))
    for name, part in module_copy.named_modules(remove_duplicate=False):
        original = originals[name]
        for side, table_name in _HOOK_TABLE_NAMES.items():
            hooks = hooks_at(Site(name, original, side))
            vars(part)[table_name] = OrderedDict(
                (hook_id, partial(_call_with_original, original, hook)) for hook_id, hook in hooks.items()
            )
    return module_copy


def _call_with_original(original: nn.Module, hook: Callable[..., Any], _copy: nn.Module, *arguments: Any) -> Any:
    """Call a user's hook with the module that it was registered on, in place of the copy that is running."""
    return hook(original, *arguments)
