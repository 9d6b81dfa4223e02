"""Reading attention patterns, by watching the torch functions that an attention layer calls.

This works whichever library wrote the layer. If the layer calls a softmax, its result is the pattern. Fused attention
never forms the pattern, so it is called a second time with the identity matrix as its values, which returns it.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from einops import repeat
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from lch_lens.engine.forward import ForwardPass
from lch_lens.engine.interfaces import Reader
from lch_lens.models.parts.sites import Site, SiteRange

SOFTMAXES = (functional.softmax, torch.softmax, Tensor.softmax)


@dataclass(frozen=True)
class Pattern:
    """Reads a layer's attention weights, `[batch, head, query, key]`; None if the layer doesn't use torch for them."""

    attention: SiteRange
    """The attention's input and output."""
    rows: Sequence[Sequence[int]] | None = None
    """A list of heads, and a list with a query position for each. Only those rows are read, `[batch, row, key]`."""

    def reader(self, forward: ForwardPass, key: Hashable) -> Reader:
        """Watch torch's functions from the attention's start to its end, and deliver the last pattern computed."""
        watcher = forward.stack.enter_context(_PatternWatcher())

        def start_watching(_site: Site, _tensor: Tensor) -> None:
            watcher.is_watching = True

        def deliver_pattern(_site: Site, raw_output: Tensor) -> None:
            pattern = watcher.stop()
            output, _ = forward.tensor_and_layout(self.attention.end, raw_output)
            n_examples, n_tokens = output.shape[:2]
            forward.deliver(key, None if pattern is None else self._select(pattern, n_examples, n_tokens))

        forward.tap(self.attention.start, start_watching)
        forward.tap(self.attention.end, deliver_pattern)
        return Reader(forward, key, [self.attention.end])

    def _select(self, pattern: Float[Tensor, "... query key"], n_examples: int, n_tokens: int) -> Tensor:
        """Return a pattern as `[batch, head, query, key]`, or only its `rows`. Some models merge the first two axes."""
        by_head = pattern.reshape(n_examples, -1, *pattern.shape[-2:])
        by_head = by_head[..., :n_tokens]  # An attention sink is one more key, after the real ones.
        if self.rows is None:
            return by_head
        heads, queries = self.rows
        return by_head[:, heads, queries]


class _PatternWatcher(TorchFunctionMode):
    """Sees every torch function that is called, and while `is_watching` keeps the latest attention pattern."""

    is_watching = False
    _pattern: Tensor | None = None

    def stop(self) -> Tensor | None:
        """Stop watching, and hand over the pattern that was seen, if any."""
        pattern = self._pattern
        self._pattern = None
        self.is_watching = False
        return pattern

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        """Call a torch function unchanged. While watching, keep the pattern of a softmax or of fused attention."""
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if not self.is_watching:
            return result
        if func in SOFTMAXES and result.ndim >= 3:
            self._pattern = result
        elif func is functional.scaled_dot_product_attention and len(args) >= 3:
            queries, keys, values, *other_args = args
            self._pattern = func(queries, keys, _identity_values(values), *other_args, **kwargs)
        return result


def _identity_values(values: Float[Tensor, "batch head key d_head"]) -> Float[Tensor, "batch head key key"]:
    """Return an identity matrix for each head. Given those as its values, attention returns its own pattern."""
    n_examples, n_heads, n_keys, _ = values.shape
    identity = torch.eye(n_keys, device="cpu").to(values)
    return repeat(identity, "key d -> batch head key d", batch=n_examples, head=n_heads)
