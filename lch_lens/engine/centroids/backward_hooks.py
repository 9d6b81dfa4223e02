"""Keeps the user's backward hooks out of a centroid's backward pass.

One that edits gradients would make the centroid something other than the Jacobian's, and one that records them would
record ours. A centroid is taken during the forward pass, so they are muted while a span is open, and the user's own
`backward` finds them as they were.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, MutableMapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.nn.modules import module as torch_modules


@dataclass
class _Mutable:
    """Stands in for one hook. torch binds hooks to the graph as it is built, so they can't be taken off later."""

    hook: Callable[..., Any]
    muting: BackwardHookMuting

    def __call__(self, *args: Any) -> Any:
        return None if self.muting.open_spans else self.hook(*args)


class BackwardHookMuting:
    """Mutes the backward hooks of some modules whenever `open_spans` isn't empty, until `stack` closes."""

    def __init__(self, modules: Iterable[nn.Module], stack: ExitStack) -> None:
        self.open_spans: set[Hashable] = set()
        self._tables: list[MutableMapping[int, Any]] = [
            torch_modules._global_backward_hooks,
            torch_modules._global_backward_pre_hooks,
            *(table for module in modules for table in (module._backward_hooks, module._backward_pre_hooks)),
        ]
        self._covered: dict[int, MutableMapping[int, Any]] = {}
        """The table of each hook that has a stand-in, by the hook's id."""
        self._is_over = False
        stack.callback(self._restore)

    def cover_new_hooks(self) -> None:
        """Give a stand-in to each hook that has been registered since the last call."""
        for table in [] if self._is_over else filter(None, self._tables):
            for number in table.keys() - self._covered.keys():
                table[number] = _Mutable(table[number], self)
                self._covered[number] = table

    def _restore(self) -> None:
        self._is_over = True
        self.open_spans.clear()
        for number, table in self._covered.items():
            # Blocks in two threads may end in either order.
            while isinstance(stand_in := table.get(number), _Mutable) and stand_in.muting._is_over:
                table[number] = stand_in.hook
