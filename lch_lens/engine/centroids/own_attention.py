"""Making attention pass gradient from each position to its own key and value, and to no other position's.

This is what lets one backward pass give every token's own centroid; see `own_token_centroids.py`. `OwnAttention` sees
each torch function that the forward pass calls, and puts gradient hooks on the keys and values of every attention
product. The hooks act only within `restricted`, so any other backward pass through the same graph is the ordinary one.

With `p` the weight of position `i` on itself and `g` the gradient at its output, its own value gets ``p g``. Its own
key gets the gradient at the score ``q_i·k_i``, times `q_i`. A key-value cache puts `n_cached` earlier keys before the
pass's own, so query `i` has its own key at ``n_cached + i``.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from enum import Enum, auto
from functools import partial
from typing import Any

import torch
from einops import reduce, repeat
from jaxtyping import Bool, Float
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from lch_lens.engine.attention import SOFTMAXES
from lch_lens.engine.forward import ForwardPass

_LEFT_OPERAND_INDEX: dict[Callable[..., Tensor], int] = {
    torch.matmul: 0,
    Tensor.matmul: 0,
    Tensor.__matmul__: 0,
    torch.bmm: 0,
    Tensor.bmm: 0,
    torch.baddbmm: 1,
    Tensor.baddbmm: 1,
}
"""Maps each matrix-product function to the index of its left operand among the positional arguments."""
_OPERAND_KEYWORDS = ("batch1", "batch2")
"""The names by which `baddbmm` may be given its operands."""
_FUSED_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa")
"""The arguments of `scaled_dot_product_attention`, in order."""
_QUERIES_AT_ONCE = 128


class _Step(Enum):
    """The latest step of an unfused attention that was seen. It tells what the next matrix product is."""

    SCORES = auto()
    SOFTMAX = auto()
    VALUES = auto()


class OwnAttention(TorchFunctionMode):
    """Hooks every attention product of a pass, so that its gradients can be kept within each position."""

    def __init__(self, forward: ForwardPass) -> None:
        super().__init__()
        self.forward = forward
        self._is_restricting = False
        self.reset()

    @classmethod
    def shared_by(cls, forward: ForwardPass) -> OwnAttention:
        """Return the one instance that serves all spans of a `with` block, starting it if this is the first to ask."""
        if cls not in forward.shared_helpers:
            forward.shared_helpers[cls] = forward.stack.enter_context(cls(forward))
        return forward.shared_helpers[cls]

    def reset(self) -> None:
        """Forget the last pass, so that each pass is judged afresh on whether one backward pass can serve all tokens.

        That is ruled out once a token is seen attending to a later one, which `_look_ahead_flags` records. Attention's
        matrix products aren't hooked again until a span starts.
        """
        self.is_watching = False
        """Whether a span has started in this pass, so that products are to be hooked."""
        self._last_step = _Step.VALUES
        self._look_ahead_flags: list[Bool[Tensor, ""]] = []

    @contextmanager
    def restricted(self) -> Iterator[None]:
        """Within the `with` block, attention passes gradient only to each position's own key and value."""
        self._is_restricting = True
        try:
            yield
        finally:
            self._is_restricting = False

    def looks_ahead(self, device: torch.device) -> bool:
        """Return whether any real token attended to a later one, in which case the model isn't causal."""
        if not self._look_ahead_flags:
            return False
        return bool(torch.stack([flag.to(device) for flag in self._look_ahead_flags]).any())

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        """Call a torch function as usual. Hook attention's products, so that gradient can be kept within a position."""
        kwargs = kwargs or {}
        if func in SOFTMAXES and self._last_step is _Step.SCORES:
            self._last_step = _Step.SOFTMAX
        if func is functional.scaled_dot_product_attention and self.is_watching:
            return self._fused_attention({**dict(zip(_FUSED_ARGUMENTS, args, strict=False)), **kwargs})
        if func not in _LEFT_OPERAND_INDEX:
            return func(*args, **kwargs)

        left_index = _LEFT_OPERAND_INDEX[func]
        operands = [*args[left_index:], *(kwargs[name] for name in _OPERAND_KEYWORDS if name in kwargs)]
        if not _may_be_attention(operands):
            return func(*args, **kwargs)
        options = {name: value for name, value in kwargs.items() if name not in _OPERAND_KEYWORDS}
        multiply = partial(func, *args[:left_index], **options)
        left, right = operands
        return self._unfused_product(multiply, left, right, alpha=options.get("alpha", 1))

    def _unfused_product(self, multiply: Callable[..., Tensor], left: Tensor, right: Tensor, alpha: float) -> Tensor:
        """Compute queries × keys, or pattern × values, hooked so that gradient can be kept within each position.

        Args:
            alpha: The factor by which `multiply` scales the product.
        """
        is_value_product = self._last_step is _Step.SOFTMAX
        self._last_step = _Step.VALUES if is_value_product else _Step.SCORES
        n_keys = right.shape[-2] if is_value_product else right.shape[-1]
        n_cached = n_keys - left.shape[-2]
        has_attentions_shape = n_cached >= 0 and left.shape[:-2] == right.shape[:-2]
        if not (self.is_watching and right.requires_grad and has_attentions_shape):
            return multiply(left, right)

        right = right.view_as(right)  # A node of its own, so that the hook sees only this product's gradient.
        product = multiply(left, right)
        if is_value_product:
            pattern = left.detach()
            self._note_look_ahead(pattern, n_cached, first_query=0)
            self_weights = pattern.diagonal(n_cached, -2, -1)[..., None].clone()
            self._hook_product(product, [right], partial(_own_value_gradient, self_weights, alpha, n_cached))
        else:
            self._hook_product(product, [right], partial(_own_key_gradient, left.detach(), alpha, n_cached))
        return product

    def _fused_attention(self, arguments: dict[str, Any]) -> Tensor:
        """Call `scaled_dot_product_attention`, hooked so that gradient can be kept to each position's key and value."""
        hooked_names = [name for name in ("key", "value") if arguments[name].requires_grad]
        n_cached = arguments["key"].shape[-2] - arguments["query"].shape[-2]
        if not hooked_names or n_cached < 0 or arguments["query"].ndim != 4:
            return functional.scaled_dot_product_attention(**arguments)
        for name in hooked_names:  # A node of its own for each, so that its hook sees only this call's gradient.
            arguments[name] = arguments[name].view_as(arguments[name])
        output = functional.scaled_dot_product_attention(**arguments)

        queries = arguments["query"].detach()
        heads_per_key = queries.shape[1] // arguments["key"].shape[1]
        keys = _for_each_query_head(arguments["key"].detach(), heads_per_key)
        values = _for_each_query_head(arguments["value"].detach(), heads_per_key)
        outputs = output.detach()
        scale = arguments.get("scale") or queries.shape[-1] ** -0.5
        is_causal = bool(arguments.get("is_causal"))
        self_weights = self._self_weights(queries, keys, scale, arguments.get("attn_mask"), is_causal)[..., None]

        def own_gradients(at_output: Tensor) -> list[Tensor]:
            """Return the gradient of each hooked input, counting only each position's attention to itself."""
            # The softmax's derivative: raising a position's own score moves its output toward its own value.
            toward_own_value = values[..., n_cached:, :] - outputs
            at_own_score = self_weights * (at_output * toward_own_value).sum(dim=-1, keepdim=True)
            gradients = {"key": scale * at_own_score * queries, "value": self_weights * at_output}
            by_key_head = [_summed_over_query_heads(gradients[name], heads_per_key) for name in hooked_names]
            return [_with_zeros_for_cache(gradient, n_cached) for gradient in by_key_head]

        self._hook_product(output, [arguments[name] for name in hooked_names], own_gradients)
        return output

    @torch.no_grad()
    def _self_weights(
        self,
        queries: Float[Tensor, "batch head query d"],
        keys: Float[Tensor, "batch head key d"],
        scale: float,
        mask: Tensor | None,
        is_causal: bool,
    ) -> Float[Tensor, "batch head query"]:
        """Return how much each position attends to itself, which fused attention doesn't show.

        The pattern is computed for a few queries at a time, so that memory stays linear in the length.
        """
        n_queries = queries.shape[-2]
        n_cached = keys.shape[-2] - n_queries
        dtype = torch.promote_types(queries.dtype, torch.float32)
        key_indices = torch.arange(keys.shape[-2], device=keys.device)
        parts = []
        for first_query in range(0, n_queries, _QUERIES_AT_ONCE):
            rows = slice(first_query, min(first_query + _QUERIES_AT_ONCE, n_queries))
            scores = (queries[..., rows, :].to(dtype) @ keys.mT.to(dtype)).mul_(scale)
            if mask is not None:
                _apply_mask_in_place(scores, mask if mask.shape[-2] == 1 else mask[..., rows, :])
            if is_causal:
                scores.masked_fill_(key_indices > key_indices[rows, None], -math.inf)
            pattern = scores.softmax(dim=-1).nan_to_num_(nan=0)  # A row of padding may be masked everywhere.
            self._note_look_ahead(pattern, n_cached, first_query)
            parts.append(pattern.diagonal(n_cached + first_query, -2, -1).clone())
        return torch.cat(parts, dim=-1)

    def _note_look_ahead(self, pattern: Float[Tensor, "batch ... query key"], n_cached: int, first_query: int) -> None:
        """Note if a real token attends to a later one, as one backward pass then can't give tokens' own centroids."""
        attends_ahead = pattern.triu(n_cached + first_query + 1).sum(dim=-1) != 0  # Row 0 is query `first_query`.
        token_mask = self.forward.token_mask
        if token_mask is not None and not token_mask.all():  # Padding may attend to anything.
            n_queries = attends_ahead.shape[-1]
            is_real = torch.from_numpy(token_mask[:, first_query : first_query + n_queries])
            is_real = is_real.to(attends_ahead.device, non_blocking=True)
            attends_ahead = attends_ahead.reshape(len(is_real), -1, n_queries) & is_real[:, None]
        self._look_ahead_flags.append(attends_ahead.any())

    def _hook_product(
        self, output: Tensor, inputs: Sequence[Tensor], own_gradients: Callable[[Tensor], list[Tensor]]
    ) -> None:
        """Hook an attention product so that, under `restricted`, its inputs get only gradient from their own position.

        `own_gradients` computes that from the gradient at `output`.
        """
        replacements: dict[int, Tensor] = {}

        def at_output(gradient: Tensor) -> None:
            """Compute the inputs' same-position gradients. A backward pass gets here before it gets to the inputs."""
            if self._is_restricting:
                replacements.update(enumerate(own_gradients(gradient)))

        def at_input(index: int, full_gradient: Tensor) -> Tensor | None:
            """Return one input's replacement gradient, or None to keep the ordinary one."""
            if not self._is_restricting or index not in replacements:
                return None
            return replacements.pop(index).to(full_gradient.dtype)

        output.register_hook(at_output)
        for index, tensor in enumerate(inputs):
            tensor.register_hook(partial(at_input, index))


def _may_be_attention(operands: Sequence[Tensor]) -> bool:
    """Return whether a product is of two batches of matrices, and not of activations with a layer's weights."""
    if len(operands) != 2:
        return False
    left, right = operands
    return left.ndim >= 3 and right.ndim >= 3 and not isinstance(right, nn.Parameter)


def _own_value_gradient(
    self_weights: Float[Tensor, "... query 1"], alpha: float, n_cached: int, at_output: Float[Tensor, "... query d"]
) -> list[Tensor]:
    """For pattern × values, return the values' gradient, counting only each position's attention to itself."""
    return [_with_zeros_for_cache(alpha * self_weights * at_output, n_cached)]


def _own_key_gradient(
    queries: Float[Tensor, "... query d"], alpha: float, n_cached: int, at_scores: Float[Tensor, "... query key"]
) -> list[Tensor]:
    """For queries × keys, return the transposed keys' gradient, counting only each position's score with itself."""
    at_own_score = at_scores.diagonal(n_cached, -2, -1)[..., None]
    return [_with_zeros_for_cache(alpha * at_own_score * queries, n_cached).mT]


def _with_zeros_for_cache(gradient: Float[Tensor, "... query d"], n_cached: int) -> Float[Tensor, "... key d"]:
    """Put zeros before the gradient of a pass's own keys or values, for the earlier ones that came from a cache."""
    return functional.pad(gradient, (0, 0, n_cached, 0)) if n_cached else gradient


def _for_each_query_head(
    tensor: Float[Tensor, "batch key_head pos d"], heads_per_key: int
) -> Float[Tensor, "batch head pos d"]:
    """Under grouped-query attention, repeat each head of the keys or values for the query heads that share it."""
    if heads_per_key == 1:
        return tensor
    return repeat(tensor, "batch head pos d -> batch (head group) pos d", group=heads_per_key)


def _summed_over_query_heads(
    gradient: Float[Tensor, "batch head pos d"], heads_per_key: int
) -> Float[Tensor, "batch key_head pos d"]:
    """Under grouped-query attention, add up the gradients of the query heads that share a head of keys or values."""
    return reduce(gradient, "batch (head group) pos d -> batch head pos d", "sum", group=heads_per_key)


def _apply_mask_in_place(scores: Float[Tensor, "... query key"], mask: Tensor) -> None:
    """Apply fused attention's `attn_mask` to scores. A boolean one says what may be attended to, any other is added."""
    if mask.dtype == torch.bool:
        scores.masked_fill_(~mask, -math.inf)
    else:
        scores.add_(mask)
