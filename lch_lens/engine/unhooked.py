"""Running a model as it is without the user's hooks, and without the edits of any `with` block.

This is how a model's identity is checked: a hook or a knockout doesn't make it another model. The call is made in a
thread of its own, where no tap acts, and the user's hooks are muted in that thread alone.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, MutableMapping
from dataclasses import dataclass
from typing import Any, TypeVar

from torch.nn.modules import module as torch_modules

from lch_lens.engine.user_code import has_users_code, users_hooks
from lch_lens.models import Anatomy
from lch_lens.models.parts.unhooked_calls import is_unhooked, untapped

Result = TypeVar("Result")
_ONE_AT_A_TIME = threading.Lock()
"""Two calls at once would wrap each other's stand-ins, and might leave one behind."""


@dataclass(frozen=True, eq=False)
class _MutedHook:
    """Stands in for a user's hook, and skips it in one thread. Other threads that run the model still get the hook."""

    table: MutableMapping[int, Any]
    """The torch dictionary that holds the hook."""
    hook_id: int
    hook: Callable[..., Any]

    def __call__(self, *args: Any) -> Any:
        return None if is_unhooked() else self.hook(*args)

    def install(self) -> None:
        """Take the user's hook's place in torch's table, to mute it, unless another thread has removed the hook."""
        if self.table.get(self.hook_id) is self.hook:
            self.table[self.hook_id] = self

    def uninstall(self) -> None:
        """Put the user's hook back in torch's table, unmuted, unless another thread has removed it meanwhile."""
        if self.table.get(self.hook_id) is self:
            self.table[self.hook_id] = self.hook


def has_hooks(anatomy: Anatomy) -> bool:
    """Return whether a user's hook or patch, or a `with` block's edit, may change this thread's passes of a model."""
    return any(map(has_users_code, anatomy.modules))


def call_without_hooks(anatomy: Anatomy, call: Callable[[], Result]) -> Result:
    """Return `call()`, run so that neither the user's hooks nor any `with` block acts on the model.

    It runs in another thread, so this thread's modes, such as autocast, don't apply to it either. Calls can be nested.
    """
    if is_unhooked():
        return untapped(call)

    def call_with_hooks_muted() -> Result:
        stand_ins = list(_stand_ins_for_users_hooks(anatomy))
        try:
            for stand_in in stand_ins:
                stand_in.install()
            return call()
        finally:
            for stand_in in stand_ins:
                stand_in.uninstall()

    with _ONE_AT_A_TIME:
        return untapped(call_with_hooks_muted, unhooked=True)


def _stand_ins_for_users_hooks(anatomy: Anatomy) -> Iterator[_MutedHook]:
    """Yield a wrapper that can mute the hook, for each global forward hook and each of the user's."""
    for table in (torch_modules._global_forward_pre_hooks, torch_modules._global_forward_hooks):
        for hook_id, hook in list(table.items()):
            yield _MutedHook(table, hook_id, hook)
    for module in anatomy.modules:
        for table in (module._forward_pre_hooks, module._forward_hooks):
            for hook_id, hook in users_hooks(module, table).items():
                # Pruning and weight normalisation compute a layer's weight in a hook, which is part of the model.
                computes_weight = type(hook).__module__.startswith("torch.nn.utils.")
                if not computes_weight:
                    yield _MutedHook(table, hook_id, hook)
