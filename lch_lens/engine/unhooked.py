"""Running a model as it is without its user's hooks, and without any open edit of ours."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, MutableMapping
from dataclasses import dataclass
from typing import Any, TypeVar

from torch.nn.modules import module as torch_modules

from lch_lens.engine.taps import has_users_code, users_hooks
from lch_lens.models import Anatomy
from lch_lens.models.unhooked_calls import untapped

Result = TypeVar("Result")
_ONE_AT_A_TIME = threading.Lock()


@dataclass(frozen=True)
class _Muted:
    """Stands in for a hook. Other threads may be running the model, and it still acts in those."""

    hook: Callable[..., Any]
    thread: int

    def __call__(self, *args: Any) -> Any:
        return None if threading.get_ident() == self.thread else self.hook(*args)


def has_hooks(anatomy: Anatomy) -> bool:
    """Return whether a hook of the user's or an edit of ours may change this thread's passes."""
    return any(map(has_users_code, anatomy.modules))


def unhooked(anatomy: Anatomy, call: Callable[[], Result]) -> Result:
    """Make a call that neither sees. Nor does any mode of this thread, such as autocast, apply to it."""

    def muted_call() -> Result:
        thread = threading.get_ident()
        muted = [(table, number, _Muted(hook, thread)) for table, number, hook in _users_hooks(anatomy)]
        try:
            for table, number, stand_in in muted:
                _swap(table, number, stand_in.hook, stand_in)
            return call()
        finally:
            for table, number, stand_in in muted:
                _swap(table, number, stand_in, stand_in.hook)

    with _ONE_AT_A_TIME:
        return untapped(muted_call)


def _swap(table: MutableMapping[int, Any], number: int, old: Any, new: Any) -> None:
    if table.get(number) is old:  # Another thread may have removed it.
        table[number] = new


def _users_hooks(anatomy: Anatomy) -> Iterator[tuple[MutableMapping[int, Any], int, Any]]:
    """Yield each with its table and its id."""
    for table in (torch_modules._global_forward_pre_hooks, torch_modules._global_forward_hooks):
        yield from ((table, number, hook) for number, hook in list(table.items()))
    for module in anatomy.modules:
        for table in (module._forward_pre_hooks, module._forward_hooks):
            for number, hook in users_hooks(module, table).items():
                # Pruning and weight normalisation compute a layer's weight in a hook.
                if not type(hook).__module__.startswith("torch.nn.utils."):
                    yield table, number, hook
