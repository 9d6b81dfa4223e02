"""Keeping the user's backward hooks out of a centroid's backward pass.

A hook that edits gradients would make the centroid something other than the Jacobian's, and one that records them would
record ours. A centroid is taken during the forward pass, so the hooks are muted while a span is open, and the user's
own `backward` finds them as they were.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, MutableMapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.nn.modules import module as torch_modules


@dataclass
class _StandIn:
    """Takes a backward hook's place, and skips the hook while a span is open.

    torch binds hooks to the graph as it is built, so they can't simply be taken off for one backward pass.
    """

    hook: Callable[..., Any]
    muting: BackwardHookMuting

    def __call__(self, *args: Any) -> Any:
        return None if self.muting.open_spans else self.hook(*args)


class BackwardHookMuting:
    """Mutes the global backward hooks, and those of some modules, whenever a span is open, until `stack` closes."""

    def __init__(self, modules: Iterable[nn.Module], stack: ExitStack) -> None:
        self.open_spans: set[Hashable] = set()
        """The keys of the spans that the pass is now inside. Their readers keep this up to date."""
        self._hook_tables: list[MutableMapping[int, Any]] = [
            torch_modules._global_backward_hooks,
            torch_modules._global_backward_pre_hooks,
        ]
        for module in modules:
            self._hook_tables += [module._backward_hooks, module._backward_pre_hooks]
        self._table_by_wrapped_id: dict[int, MutableMapping[int, Any]] = {}
        self._is_over = False
        stack.callback(self._restore)

    def wrap_new_hooks(self) -> None:
        """Wrap each backward hook registered since the last call, so that a centroid's backward pass skips it."""
        if self._is_over:
            return
        for table in filter(None, self._hook_tables):
            for hook_id in table.keys() - self._table_by_wrapped_id.keys():
                table[hook_id] = _StandIn(table[hook_id], self)
                self._table_by_wrapped_id[hook_id] = table

    def _restore(self) -> None:
        """Stop muting, and put the user's hooks back in their tables."""
        self._is_over = True
        self.open_spans.clear()
        for hook_id, table in self._table_by_wrapped_id.items():
            # `with` blocks in two threads wrap each other's stand-ins, and may end in either order.
            entry = table.get(hook_id)
            while isinstance(entry, _StandIn) and entry.muting._is_over:
                entry = entry.hook
                table[hook_id] = entry
