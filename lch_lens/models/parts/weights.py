"""A layer's weights as it computes with them, however they are held: offloaded, adapted or quantised.

These readers only suggest. `mlp.py` and `experts.py` accept them once they reproduce the layer's own outputs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from lch_lens.errors import CentroidError

Weights = tuple[Float[Tensor, "d_in d_out"], Float[Tensor, " d_out"] | None]


def _offloader(module: nn.Module) -> Any:
    """Return the hook by which accelerate brings in a module's weights for each call, if there is one."""
    hook = vars(module).get("_hf_hook")
    return next((each for each in getattr(hook, "hooks", [hook]) if getattr(each, "offload", False)), None)


def stored(module: nn.Module, name: str) -> Any:
    """Return one of a module's own parameters, on the device where it is used."""
    tensor = getattr(module, name, None)
    if tensor is None or not tensor.is_meta or (hook := _offloader(module)) is None:
        return tensor
    return hook.weights_map[name].to(hook.execution_device, tensor.dtype)


def every_weight(root: nn.Module) -> Iterator[tuple[Tensor, bool]]:
    """Yield the values of `root.parameters()`, each with whether it was offloaded."""
    for path, weight in root.named_parameters():
        holder, _, name = path.rpartition(".")
        value = stored(_submodule(root, holder), name) if weight.is_meta else weight
        if value.is_meta:
            raise CentroidError(f"The weight {path!r} is on the meta device, so it has no values. Load the model.")
        yield value, weight.is_meta


def _submodule(root: nn.Module, path: str) -> nn.Module:
    for name in filter(None, path.split(".")):
        root = root._modules[name]  # type: ignore[assignment]
    return root


def offload_again(modules: Iterable[nn.Module]) -> None:
    """Put away the offloaded weights that a pass had brought in when it was stopped."""
    for module in modules:
        is_loaded = "_hf_hook" in vars(module) and not all(w.is_meta for w in module.parameters(recurse=False))
        if is_loaded and (hook := _offloader(module)) is not None:
            hook.post_forward(module, None)


def like_weights(root: nn.Module) -> Tensor:
    """Return an empty tensor in the dtype of a module's first real-valued weight, on the device where that is used."""
    for module in root.modules():
        for weight in module.parameters(recurse=False):
            if weight.is_floating_point():
                hook = _offloader(module)
                device = weight.device if hook is None else hook.execution_device
                # A view has the dtype that is asked for, also within `float32_arithmetic`.
                return torch.empty(0, dtype=torch.uint8, device=device).view(weight.dtype)
    return torch.empty(0, device="cpu")


@dataclass(frozen=True)
class LinearMap:
    """What a linear layer computes."""

    shape: tuple[int, int]
    read: Callable[[], Weights]
    """Returns today's weight and bias. That may take a copy of them, so it isn't for their shape."""
    is_quantised: bool = False
    """Whether the layer's own products are coarser than its dtype."""
    is_adapted: bool = False

    def columns(self, part: slice) -> LinearMap:
        """Return the map to some of the outputs."""

        def read() -> Weights:
            weight, bias = self.read()
            return weight[:, part], None if bias is None else bias[part]

        return replace(self, shape=(self.shape[0], len(range(self.shape[1])[part])), read=read)


def linear_map(module: Any) -> LinearMap | None:
    """Return a module's map if it is a linear layer, perhaps quantised by bitsandbytes or with peft's LoRA on it."""
    module = getattr(module, "original_component", module)
    homes = {f"{cls.__module__}.{cls.__name__}" for cls in type(module).__mro__}
    if "peft.tuners.lora.layer.LoraLayer" in homes:
        return _adapted(module)
    if homes & {"bitsandbytes.nn.modules.Linear4bit", "bitsandbytes.nn.modules.Linear8bitLt"}:
        return LinearMap((module.in_features, module.out_features), lambda: _dequantised(module), is_quantised=True)
    is_conv1d = "transformers.pytorch_utils.Conv1D" in homes
    if not (isinstance(module, nn.Linear) or is_conv1d) or module._modules:
        return None
    if type(module.weight) not in (nn.Parameter, Tensor) or not module.weight.is_floating_point():
        return None

    def read() -> Weights:
        weight = stored(module, "weight")
        return weight if is_conv1d else weight.T, stored(module, "bias")

    rows, columns = module.weight.shape
    return LinearMap((rows, columns) if is_conv1d else (columns, rows), read)


def unknown_quantised(modules: Iterable[nn.Module]) -> list[nn.Module]:
    """Return the linear layers that hold no ordinary matrix, and that `linear_map` can't read either."""

    def is_matrix(weight: Tensor) -> bool:
        return type(weight) in (nn.Parameter, Tensor) and weight.is_floating_point() and weight.ndim > 1

    linear = (module for module in modules if "in_features" in vars(module))
    return [each for each in linear if not any(map(is_matrix, each.parameters())) and linear_map(each) is None]


def _adapted(module: Any) -> LinearMap | None:
    if (base := linear_map(module.get_base_layer())) is None:
        return None

    def read() -> Weights:
        weight, bias = base.read()
        names = [] if module.disable_adapters or module.merged else module.active_adapters
        for name in filter(module.lora_A.__contains__, names):
            down, up = (stored(factors[name], "weight") for factors in (module.lora_A, module.lora_B))
            weight = torch.addmm(weight.to(down.dtype), down.T, up.T, alpha=module.scaling[name]).to(weight.dtype)
        return weight, bias

    return replace(base, read=read, is_adapted=True)


def _dequantised(module: Any) -> Weights:
    from bitsandbytes import functional

    weight = module.weight
    if hasattr(weight, "quant_state"):
        values = functional.dequantize_4bit(weight.data, weight.quant_state)
    else:  # The scales move to the layer's state in its first pass.
        values = functional.int8_vectorwise_dequant(weight.data, module.state.SCB if weight.SCB is None else weight.SCB)
    return values.T, None if module.bias is None else module.bias.to(values.dtype)
