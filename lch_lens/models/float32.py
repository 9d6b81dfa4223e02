"""Running a half-precision model in float32, without changing it and without a second copy of its weights.

A dispatch mode sees every operation of its thread, forward and backward. It widens each half-precision operand for that
one operation, and turns each request for a half-precision result into one for float32. The mode lies below autograd,
which therefore saves the weights themselves. Where code widens a weight on its own, autograd is given the means to
widen it again in place of the copy.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from lch_lens.errors import CentroidError

aten = torch.ops.aten
_HALF = (torch.bfloat16, torch.float16)
_REARRANGEMENTS = (aten.clone.default, aten._unsafe_view.default)
"""Like views, these round nothing, so their results can stay in half precision until they are used."""
_LOOKUPS = (aten.embedding.default, aten.index.Tensor, aten.index_select.default)
"""These read a few rows of a table, so only those are widened."""
_PRODUCTS = (aten.mm.default, aten.addmm.default)
_CHECKED_EARLY = {
    functional.conv1d,
    functional.conv2d,
    functional.conv3d,
    functional.prelu,
    functional.rms_norm,
    functional.scaled_dot_product_attention,
    torch.rms_norm,
}
"""These compare their operands' dtypes before a dispatch mode sees them."""
_ENTRIES_AT_ONCE = {"cpu": 2**22, "other": 2**26}
"""The most of one matrix that is widened at a time. On a CPU, a small copy reuses memory and a large one maps pages."""


@contextmanager
def float32_arithmetic(device: torch.device) -> Iterator[None]:
    """Within the block, this thread computes in float32 whatever it would have computed in half precision."""
    mode = _Widening()
    with (
        torch.autocast(device.type, enabled=False, cache_enabled=False),
        torch.autograd.graph.saved_tensors_hooks(mode.pack, lambda restore: restore()),
        mode,
        _EarlyWidening(),
    ):
        yield


class _EarlyWidening(TorchFunctionMode):
    """Widens the operands of the functions that would refuse a mixture of dtypes."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func not in _CHECKED_EARLY:
            return func(*args, **kwargs)
        return func(*map(_widened, args), **{name: _widened(value) for name, value in kwargs.items()})


class _Widening(TorchDispatchMode):
    """Gives every operation float32 in place of half precision."""

    def __init__(self) -> None:
        super().__init__()
        self._recipes: WeakKeyDictionary[torch.UntypedStorage, Callable[[], Tensor]] = WeakKeyDictionary()
        """For the memory of each widened copy that was handed out, how to make that copy again."""

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func.is_view or func in _REARRANGEMENTS:
            return func(*args, **kwargs)
        if func is aten._to_copy.default and _is_half(args[0]):
            return self._converted(args[0], kwargs)
        if func is aten._to_copy.default and _is_in_backward_pass():
            # Autograd insists that a weight's gradient has the weight's dtype, even where nobody asked for it.
            return func(*args, **kwargs)
        if func in _LOOKUPS and _is_half(args[0]):
            return self._converted(func(*args, **kwargs), {"dtype": torch.float32})
        if func in _PRODUCTS and _is_half(args[-1]) and not kwargs:
            return _product_in_pieces(args[-2], args[-1], bias=args[0] if len(args) == 3 else None)
        written = _written_arguments(func)
        return func(
            *(value if place in written else _widened(value) for place, value in enumerate(args)),
            **{name: value if name in written else _widened(value) for name, value in kwargs.items()},
        )

    def _converted(self, tensor: Tensor, options: Mapping[str, Any]) -> Tensor:
        """Return a half-precision tensor on another device or in another dtype."""
        if options.get("dtype") in (None, tensor.dtype):
            return aten._to_copy.default(tensor, **options)
        recipe = partial(aten._to_copy.default, tensor.detach(), **{**options, "dtype": _widened(options["dtype"])})
        copy = recipe()
        self._recipes[copy.untyped_storage()] = recipe
        return copy

    def pack(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Return what autograd keeps in place of a tensor: a function that gives it back."""
        is_as_made = tensor.layout == torch.strided and tensor._version == 0
        recipe = self._recipes.get(tensor.untyped_storage()) if is_as_made else None
        if recipe is None:
            return partial(_unless_modified, tensor.detach(), tensor._version)
        view = (tensor.shape, tensor.stride(), tensor.storage_offset())
        return lambda: recipe().as_strided(*view)


def _unless_modified(tensor: Tensor, version: int) -> Tensor:
    """Make the check that autograd leaves out for tensors that are saved through hooks."""
    if tensor._version != version:
        raise CentroidError(
            "A tensor that the gradient needs was modified in place. If a hook does that, have it return a new tensor."
        )
    return tensor


def _is_in_backward_pass() -> bool:
    """Return whether gradients are being computed. A forward pass that is repeated for them doesn't count."""
    return torch._C._current_graph_task_id() != -1 and not torch.is_grad_enabled()


def _is_half(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in _HALF


def _widened(value: Any) -> Any:
    """Return an operation's argument with float32 in place of half precision."""
    if _is_half(value):
        # A weight that is broadcast over a batch is widened once, not once for each example.
        distinct = tuple(slice(None) if stride else slice(1) for stride in value.stride())
        return value.float() if all(value.stride()) else value[distinct].float().expand(value.shape)
    if isinstance(value, list):
        return [_widened(item) for item in value]
    return torch.float32 if isinstance(value, torch.dtype) and value in _HALF else value


@cache
def _written_arguments(func: Any) -> frozenset[int | str]:
    """Return the places and the names of the arguments that an operation modifies in place."""
    written: set[int | str] = set()
    for place, argument in enumerate(func._schema.arguments):
        if argument.alias_info is not None and argument.alias_info.is_write:
            written |= {place, argument.name}
    return frozenset(written)


def _product_in_pieces(
    rows: Float[Tensor, "row d_in"], weight: Float[Tensor, "d_in d_out"], bias: Float[Tensor, "..."] | None
) -> Float[Tensor, "row d_out"]:
    """Return ``rows @ weight + bias``. An unembedding can be a large part of a model, so it isn't widened whole."""
    rows = _widened(rows)
    entries = _ENTRIES_AT_ONCE["cpu" if weight.is_cpu else "other"]
    pieces = weight.split(max(1, entries // max(1, len(weight))), dim=1)
    products = [rows @ piece.float() for piece in pieces]
    product = products[0] if len(products) == 1 else torch.cat(products, dim=1)
    return product if bias is None else product.add_(bias)
