"""Running a half-precision model in float32, without changing it and without a second copy of its weights.

To *widen* a tensor is to convert it from half precision to float32. A dispatch mode sees every operation of its thread,
forward and backward. It widens each half-precision operand for that one operation, and turns each request for a
half-precision result into one for float32. The mode lies below autograd, which therefore saves the weights themselves
and not their widened copies. Where the model's code widens a weight by itself, autograd would save the copy, so it is
given a *recipe* in its place: a function that makes the copy again.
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
from torch._ops import OpOverload
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from lch_lens.errors import CentroidError

aten = torch.ops.aten
Recipe = Callable[[], Tensor]
"""A function that gives a tensor back, perhaps by computing it again."""

_HALF = (torch.bfloat16, torch.float16)
_REARRANGEMENTS = (aten.clone.default, aten._unsafe_view.default)
"""Like views, these round nothing, so their results can stay in half precision until they are used."""
_LOOKUPS = (aten.embedding.default, aten.index.Tensor, aten.index_select.default)
"""These read a few rows of a table, so only those rows are widened."""
_PRODUCTS = (aten.mm.default, aten.addmm.default)
"""The matrix products of linear layers. Their last argument is the weight, and `addmm`'s first is the bias."""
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
    """Within the `with` block, this thread computes in float32 what it would have computed in half precision."""
    widening = _Widening()
    with (
        torch.autocast(device.type, enabled=False, cache_enabled=False),
        torch.autograd.graph.saved_tensors_hooks(widening.pack, lambda recipe: recipe()),
        widening,
        EarlyWidening(),
    ):
        yield


class EarlyWidening(TorchFunctionMode):
    """Widens the operands of the functions that would refuse a mixture of dtypes before `_Widening` could act."""

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        """Run a torch function, with float32 arguments if it would refuse mixed dtypes before `_Widening` sees it."""
        kwargs = kwargs or {}
        if func not in _CHECKED_EARLY:
            return func(*args, **kwargs)
        widened_args = [_widen(value) for value in args]
        widened_kwargs = {name: _widen(value) for name, value in kwargs.items()}
        return func(*widened_args, **widened_kwargs)


class _Widening(TorchDispatchMode):
    """Gives every operation float32 in place of half precision."""

    def __init__(self) -> None:
        super().__init__()
        self._recipes: WeakKeyDictionary[torch.UntypedStorage, Recipe] = WeakKeyDictionary()
        """For the memory of each widened copy that was handed out, how to make that copy again."""

    def __torch_dispatch__(
        self, func: OpOverload, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        """Run one low-level operation in float32, converting as little of its half-precision operands as it can."""
        kwargs = kwargs or {}
        if func.is_view or func in _REARRANGEMENTS:
            return func(*args, **kwargs)
        if func is aten._to_copy.default and _is_half(args[0]):
            return self._convert(args[0], kwargs)
        if func is aten._to_copy.default and _is_in_backward_pass():
            # Autograd insists that a weight's gradient has the weight's dtype, even where nobody asked for it.
            return func(*args, **kwargs)
        if func in _LOOKUPS and _is_half(args[0]):
            return self._convert(func(*args, **kwargs), {"dtype": torch.float32})
        if func in _PRODUCTS and _is_half(args[-1]) and not kwargs:
            bias = args[0] if func is aten.addmm.default else None
            return _product_in_pieces(args[-2], args[-1], bias)
        # An argument that is modified in place must stay itself, or the change would go to a copy.
        modified = _modified_arguments(func)
        widened_args = [value if index in modified else _widen(value) for index, value in enumerate(args)]
        widened_kwargs = {name: value if name in modified else _widen(value) for name, value in kwargs.items()}
        return func(*widened_args, **widened_kwargs)

    def _convert(self, tensor: Tensor, target: Mapping[str, Any]) -> Tensor:
        """Do `tensor.to(**target)` for a half-precision tensor. A request for the other half precision gets float32.

        If the dtype changes, how to repeat the conversion is remembered, so that autograd need not keep the large copy.
        """
        if target.get("dtype") in (None, tensor.dtype):
            return aten._to_copy.default(tensor, **target)
        widened_target = {**target, "dtype": _widen(target["dtype"])}
        recipe = partial(aten._to_copy.default, tensor.detach(), **widened_target)
        converted = recipe()
        self._recipes[converted.untyped_storage()] = recipe
        return converted

    def pack(self, tensor: Tensor) -> Recipe:
        """Return what autograd keeps for the backward pass in place of a tensor: a function that gives it back.

        A float32 copy of a half-precision tensor is made again when it is needed, so that no such copies pile up.
        """
        is_unmodified = tensor.layout == torch.strided and tensor._version == 0
        recipe = self._recipes.get(tensor.untyped_storage()) if is_unmodified else None
        if recipe is None:
            return partial(_require_unmodified, tensor.detach(), tensor._version)
        view = (tensor.shape, tensor.stride(), tensor.storage_offset())
        return lambda: recipe().as_strided(*view)


def _require_unmodified(tensor: Tensor, saved_version: int) -> Tensor:
    """Return a tensor that was saved for the backward pass. Refuse it if it has been modified in place since.

    Autograd usually checks this itself, but not for tensors that are saved through hooks.
    """
    if tensor._version != saved_version:
        raise CentroidError(
            "A tensor that the gradient needs was modified in place. If a hook does that, have it return a new tensor."
        )
    return tensor


def _is_in_backward_pass() -> bool:
    """Return whether autograd is computing gradients, whose dtypes must be left alone. A rerun forward pass isn't."""
    is_autograd_running = torch._C._current_graph_task_id() != -1
    return is_autograd_running and not torch.is_grad_enabled()


def _is_half(value: object) -> bool:
    """Return whether an operation's argument is a tensor in bfloat16 or float16."""
    return isinstance(value, Tensor) and value.dtype in _HALF


def _widen(value: Any) -> Any:
    """Return an operation's argument with float32 in place of half precision: in a tensor, a list or a dtype."""
    if _is_half(value):
        return _widen_tensor(value)
    if isinstance(value, list):
        return [_widen(item) for item in value]
    if isinstance(value, torch.dtype) and value in _HALF:
        return torch.float32
    return value


def _widen_tensor(tensor: Tensor) -> Tensor:
    """Return a tensor in float32. A weight that is broadcast over a batch is copied once, not once for each example."""
    is_broadcast = 0 in tensor.stride()
    if not is_broadcast:
        return tensor.float()
    without_repeats = tuple(slice(1) if stride == 0 else slice(None) for stride in tensor.stride())
    return tensor[without_repeats].float().expand(tensor.shape)


@cache
def _modified_arguments(operation: OpOverload) -> frozenset[int | str]:
    """Return the index and the name of each argument that an operation writes to, and so must not get a copy of."""
    modified: set[int | str] = set()
    for index, argument in enumerate(operation._schema.arguments):
        if argument.alias_info is not None and argument.alias_info.is_write:
            modified |= {index, argument.name}
    return frozenset(modified)


def _product_in_pieces(
    rows: Float[Tensor, "row d_in"], weight: Float[Tensor, "d_in d_out"], bias: Float[Tensor, "..."] | None
) -> Float[Tensor, "row d_out"]:
    """Return ``rows @ weight + bias`` in float32, converting only some of the weight's columns at a time.

    An unembedding can be a large part of a model, so a float32 copy of all of it might not fit in memory.
    """
    rows = _widen(rows)
    entries_at_once = _ENTRIES_AT_ONCE["cpu" if weight.is_cpu else "other"]
    columns_at_once = max(1, entries_at_once // max(1, len(weight)))
    products = [rows @ piece.float() for piece in weight.split(columns_at_once, dim=1)]
    product = products[0] if len(products) == 1 else torch.cat(products, dim=1)
    return product if bias is None else product.add_(bias)
