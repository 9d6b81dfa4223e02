"""A layer's weights as it computes with them, however they are held: offloaded, adapted or quantised.

These readers only suggest. `mlp_trial.py` and `experts.py` accept them once they reproduce the layer's own outputs.

An *offloaded* weight is one that accelerate keeps on the CPU or on disk, and brings in for each call of its module. In
between, the module holds a placeholder on the meta device.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from jaxtyping import Float
from torch import Tensor, nn

from lch_lens.errors import CentroidError
from lch_lens.models.bridge_components import unbridged

Weights = tuple[Float[Tensor, "d_in d_out"], Float[Tensor, " d_out"] | None]
"""The weight and the bias of ``x @ weight + bias``."""

# Classes are matched by name, so that no library is imported to recognise its layers.
_LORA_LAYER = "peft.tuners.lora.layer.LoraLayer"
_BITSANDBYTES_LAYERS = {"bitsandbytes.nn.modules.Linear4bit", "bitsandbytes.nn.modules.Linear8bitLt"}
_CONV1D = "transformers.pytorch_utils.Conv1D"
"""GPT-2's linear layer, which stores its weight as `[d_in, d_out]`."""


# ---- Offloaded weights


class LoadedWeight(NamedTuple):
    """One parameter of a model."""

    values: Tensor
    """Its real values, never a placeholder."""
    is_offloaded: bool
    """Whether they had to be brought in."""


def _offloading_hook(module: nn.Module) -> Any:
    """Return the hook by which accelerate brings in a module's weights for each call, or None if it has none."""
    attached = vars(module).get("_hf_hook")
    hooks = getattr(attached, "hooks", [attached])  # Several are held in one sequential hook.
    return next((hook for hook in hooks if getattr(hook, "offload", False)), None)


def read_parameter(module: nn.Module, name: str) -> Any:
    """Return a module's parameter by name, fetched if accelerate has offloaded it; or None if it has no such name."""
    tensor = getattr(module, name, None)
    if tensor is None or not tensor.is_meta:
        return tensor
    hook = _offloading_hook(module)
    if hook is None:
        return tensor
    return hook.weights_map[name].to(hook.execution_device, tensor.dtype)


def every_weight(root: nn.Module) -> Iterator[LoadedWeight]:
    """Yield the real values of `root.parameters()`, one at a time. Refuse a model whose weights were never loaded."""
    for path, weight in root.named_parameters():
        module_path, _, name = path.rpartition(".")
        values = read_parameter(_registered_submodule(root, module_path), name) if weight.is_meta else weight
        if values.is_meta:
            raise CentroidError(f"The weight {path!r} is on the meta device, so it has no values. Load the model.")
        yield LoadedWeight(values, is_offloaded=weight.is_meta)


def _registered_submodule(root: nn.Module, path: str) -> nn.Module:
    """Return the module at a path of `named_modules`. `get_submodule` reads attributes, which wrappers redirect."""
    module = root
    for name in filter(None, path.split(".")):
        module = cast(nn.Module, module._modules[name])
    return module


def offload_again(modules: Iterable[nn.Module]) -> None:
    """Offload the weights that accelerate fetched for a pass. It doesn't do so itself if the pass stops early."""
    for module in modules:
        if "_hf_hook" not in vars(module):
            continue
        is_brought_in = not all(weight.is_meta for weight in module.parameters(recurse=False))
        hook = _offloading_hook(module)
        if is_brought_in and hook is not None:
            hook.post_forward(module, None)


def weight_template(root: nn.Module) -> Tensor:
    """Return an empty tensor in the dtype of a module's first real-valued weight, on the device where that is used.

    It stands for the module's activations in calls such as `x.to(...)`. Without such a weight, it is on the CPU.
    """
    for module in root.modules():
        for weight in module.parameters(recurse=False):
            if weight.is_floating_point():
                hook = _offloading_hook(module)
                device = weight.device if hook is None else hook.execution_device
                # `float32_arithmetic` would widen a new half-precision tensor, but leaves a view alone.
                return torch.empty(0, dtype=torch.uint8, device=device).view(weight.dtype)
    return torch.empty(0, device="cpu")


# ---- Linear layers


@dataclass(frozen=True)
class LinearMap:
    """What a linear layer computes: ``x @ weight + bias``."""

    shape: tuple[int, int]
    """`(d_in, d_out)`."""
    read: Callable[[], Weights]
    """Returns the weight and the bias as they are now. That may make a copy, so use `shape` to learn their size."""
    is_quantised: bool = False
    """Whether the layer's own products are coarser than its dtype. `read` then dequantises the weight."""
    is_adapted: bool = False
    """Whether the layer has LoRA adapters. `read` then adds the active ones to the weight."""

    def weight(self) -> Float[Tensor, "d_in d_out"]:
        """Return the weight that the layer computes with now: dequantised, and with any active adapters added."""
        weight, _ = self.read()
        return weight

    def bias(self) -> Float[Tensor, " d_out"] | None:
        """Return the bias as it is now, or None if the layer has none."""
        _, bias = self.read()
        return bias

    def columns(self, part: slice) -> LinearMap:
        """Return the map that gives only some of the outputs, such as the gate's half of a fused layer."""

        def read() -> Weights:
            weight, bias = self.read()
            return weight[:, part], None if bias is None else bias[part]

        d_in, d_out = self.shape
        n_columns = len(range(d_out)[part])
        return replace(self, shape=(d_in, n_columns), read=read)


def linear_map(module: nn.Module) -> LinearMap | None:
    """Return what a linear layer computes; or None for another module, or for weights in an unknown format.

    The layer may be wrapped by a bridge, quantised by bitsandbytes, or adapted by peft's LoRA.
    """
    layer = unbridged(module)
    class_names = {f"{cls.__module__}.{cls.__name__}" for cls in type(layer).__mro__}
    if _LORA_LAYER in class_names:
        return _lora_map(layer)
    if class_names & _BITSANDBYTES_LAYERS:
        return _bitsandbytes_map(layer)
    is_conv1d = _CONV1D in class_names
    # A linear layer with children does more than its weight says, as one with another library's adapter does.
    if not (isinstance(layer, nn.Linear) or is_conv1d) or layer._modules:
        return None
    return _plain_map(layer, is_conv1d=is_conv1d)


def _plain_map(layer: nn.Module, *, is_conv1d: bool) -> LinearMap | None:
    """Return the map of an `nn.Linear` or a GPT-2 `Conv1D`; or None if its weight is no ordinary real tensor."""
    held_weight = cast(Tensor, layer.weight)
    if not _is_ordinary(held_weight):
        return None

    def read() -> Weights:
        weight = read_parameter(layer, "weight")
        return weight if is_conv1d else weight.T, read_parameter(layer, "bias")

    n_rows, n_columns = held_weight.shape
    return LinearMap((n_rows, n_columns) if is_conv1d else (n_columns, n_rows), read)


def _is_ordinary(weight: Tensor) -> bool:
    """Return whether a weight holds its values as plain floats. Quantising libraries use integers or subclasses."""
    return type(weight) in (nn.Parameter, Tensor) and weight.is_floating_point()


def unknown_quantised(modules: Iterable[nn.Module]) -> list[nn.Module]:
    """Return the linear layers that hold no ordinary matrix, and whose format `linear_map` can't read either."""
    unknown = []
    for module in modules:
        if "in_features" not in vars(module):  # Quantised layers keep this attribute, whatever their class.
            continue
        has_matrix = any(_is_ordinary(weight) and weight.ndim > 1 for weight in module.parameters())
        if not has_matrix and linear_map(module) is None:
            unknown.append(module)
    return unknown


def _lora_map(layer: Any) -> LinearMap | None:
    """Return the map of a peft LoRA layer: its base layer's, with each active adapter added to the weight."""
    base = linear_map(layer.get_base_layer())
    if base is None:
        return None

    def read() -> Weights:
        """Add the adapters to a copy of the base weight, unless they are switched off or already merged into it."""
        weight, bias = base.read()
        if layer.disable_adapters or layer.merged:
            return weight, bias
        for name in layer.active_adapters:
            if name in layer.lora_A:
                down = read_parameter(layer.lora_A[name], "weight")
                up = read_parameter(layer.lora_B[name], "weight")
                weight = torch.addmm(weight.to(down.dtype), down.T, up.T, alpha=layer.scaling[name]).to(weight.dtype)
        return weight, bias

    return replace(base, read=read, is_adapted=True)


def _bitsandbytes_map(layer: Any) -> LinearMap:
    """Return the map of a 4-bit or an 8-bit layer of bitsandbytes, which dequantises the weight whenever it is read."""
    return LinearMap((layer.in_features, layer.out_features), partial(_dequantise, layer), is_quantised=True)


def _dequantise(layer: Any) -> Weights:
    """Return the weight and the bias of a bitsandbytes layer as floats."""
    from bitsandbytes import functional

    weight = layer.weight
    if hasattr(weight, "quant_state"):
        values = functional.dequantize_4bit(weight.data, weight.quant_state)
    else:
        # An 8-bit layer moves its scales from the weight to its state in its first pass.
        scales = layer.state.SCB if weight.SCB is None else weight.SCB
        values = functional.int8_vectorwise_dequant(weight.data, scales)
    bias = None if layer.bias is None else layer.bias.to(values.dtype)
    return values.T, bias
