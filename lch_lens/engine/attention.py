"""Reading attention patterns, by watching the torch functions that an attention layer calls.

This works whichever library wrote the layer. If the layer calls a softmax, its result is the pattern. Fused attention
never forms the pattern, so it is called a second time with the identity matrix as its values, which returns it.
That call has only the queries that are wanted, as a whole pattern grows with the square of the tokens.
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
        watcher = forward.stack.enter_context(_PatternWatcher(None if self.rows is None else self.rows[1]))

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
        """Return a pattern as `[batch, head, query, key]`, or only its `rows`. Some models merge the first two axes.

        With `rows`, the pattern has one query for each of them.
        """
        by_head = pattern.reshape(n_examples, -1, *pattern.shape[-2:])
        by_head = by_head[..., :n_tokens]  # An attention sink is one more key, after the real ones.
        if self.rows is None:
            return by_head
        heads, _ = self.rows
        return by_head[:, heads, list(range(len(heads)))]


class _PatternWatcher(TorchFunctionMode):
    """Sees every torch function that is called, and while `is_watching` keeps the latest attention pattern."""

    def __init__(self, queries: Sequence[int] | None) -> None:
        """Prepare to keep the rows of some query positions, or with None, of all."""
        super().__init__()
        self.is_watching = False
        self._queries = queries
        self._pattern: Tensor | None = None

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
            if self._queries is None:
                self._pattern = result
            elif max(self._queries) < result.shape[-2]:  # One with fewer rows, such as a gate's, is no pattern.
                self._pattern = result[..., list(self._queries), :]
        elif func is functional.scaled_dot_product_attention and len(args) >= 3:
            self._pattern = _fused_pattern(self._queries, *args, **kwargs)
        return result


def _fused_pattern(
    positions: Sequence[int] | None,
    queries: Float[Tensor, "batch head query d_head"],
    keys: Float[Tensor, "batch head key d_head"],
    values: Float[Tensor, "batch head key d_head"],
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Float[Tensor, "batch head chosen key"]:
    """Return the pattern of a call to torch's fused attention, at some query `positions`, or with None, at all."""
    if positions is not None:
        rows = torch.tensor(positions, device="cpu").to(queries.device)
        if is_causal:
            attn_mask = torch.arange(keys.shape[-2], device=queries.device) <= rows[:, None]
            is_causal = False
        elif attn_mask is not None and attn_mask.shape[-2] > 1:
            attn_mask = attn_mask[..., rows, :]
        queries = queries[..., rows, :]
    identity = _identity_values(values)
    return functional.scaled_dot_product_attention(queries, keys, identity, attn_mask, dropout_p, is_causal, **options)


def _identity_values(values: Float[Tensor, "batch head key d_head"]) -> Float[Tensor, "batch head key key"]:
    """Return an identity matrix for each head. Given those as its values, attention returns its own pattern."""
    n_examples, n_heads, n_keys, _ = values.shape
    identity = torch.eye(n_keys, device="cpu").to(values)
    return repeat(identity, "key d -> batch head key d", batch=n_examples, head=n_heads)
