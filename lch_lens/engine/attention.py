"""Attention, as torch computes it: whatever library calls it, and whether it is fused or spelt out."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from einops import repeat
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from lch_lens.engine.forward import ForwardPass, Reader
from lch_lens.models import Located

SOFTMAXES = (functional.softmax, torch.softmax, Tensor.softmax)


@dataclass(frozen=True)
class Pattern:
    """Reads a layer's attention weights, `[batch, head, query, key]`; None if torch didn't compute them."""

    attention: Located
    rows: Sequence[Sequence[int]] | None = None
    """Some heads, and a query for each. Then only those are read, as `[batch, row, key]`."""

    def reader(self, forward: ForwardPass, key: Any) -> Reader:
        watcher = forward.stack.enter_context(_PatternWatcher())

        def at_start(*_: Any) -> None:
            watcher.is_on = True

        def at_end(_: Any, raw: Tensor) -> None:
            watcher.is_on, found = False, watcher.pattern
            batch, length = forward.laid_out(self.attention.end, raw)[0].shape[:2]
            # An attention sink is one more key, after the real ones.
            found = found if found is None else found.reshape(batch, -1, *found.shape[-2:])[..., :length]
            watcher.pattern = None
            forward.deliver(key, found if found is None or self.rows is None else found[:, self.rows[0], self.rows[1]])

        forward.tap(self.attention.start, at_start)
        forward.tap(self.attention.end, at_end)
        return Reader(forward, key, [self.attention.end])


class _PatternWatcher(TorchFunctionMode):
    is_on = False
    pattern: Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if self.is_on and func in SOFTMAXES and result.ndim >= 3:
            self.pattern = result
        elif self.is_on and func is functional.scaled_dot_product_attention and len(args) >= 3:
            batch, heads, length, _ = args[2].shape
            identity = repeat(
                torch.eye(length, device="cpu").to(args[2]), "key d -> batch head key d", batch=batch, head=heads
            )
            self.pattern = func(args[0], args[1], identity, *args[3:], **kwargs or {})
        return result
