"""The way from the residual stream to the logits, for aiming at a token."""

from __future__ import annotations

import copy
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from lch_lens.models.parts.weights import LinearMap, like_weights, linear_map
from lch_lens.models.rounding import tolerance
from lch_lens.models.unhooked_calls import unhooked_copy

_FINAL_NORMS = ("ln_f", "norm", "norm_f", "layernorm", "final_layer_norm", "final_layernorm")


@dataclass(frozen=True)
class Unembed:
    """One norm and one linear map."""

    norm: nn.Module
    unembedding: Float[Tensor, "d_model vocab"]
    linear: nn.Module


@dataclass(frozen=True)
class LastLayers:
    """The modules by which a pass ends, as it calls them, and what they compute."""

    linear: nn.Module
    map: LinearMap
    norm: nn.Module | None
    float32_norm: nn.Module | None


def computes(linear: nn.Module, own: LinearMap, like: Tensor) -> bool:
    """Return whether a module gives what its weights say, on one input."""
    if own.is_quantised or own.is_adapted:
        return False
    with torch.no_grad():
        weight, bias = own.read()
        x = torch.arange(len(weight), device="cpu").cos().to(like.dtype).to(weight.device)[None, None]
        actual, expected = unhooked_copy(linear)(x).float(), x @ weight + (0 if bias is None else bias)
    return actual.shape == expected.shape and bool(
        (actual - expected).norm() <= 4 * tolerance(like.dtype) * actual.norm()
    )


def in_float32(norm: nn.Module) -> nn.Module:
    """Return a copy of a norm that computes in float32."""
    twin = unhooked_copy(norm)
    weights = {name: None if weight is None else weight.detach().float() for name, weight in twin._parameters.items()}
    vars(twin)["_parameters"] = weights
    if hasattr(cfg := vars(twin).get("cfg"), "dtype"):  # TransformerLens rounds a norm's output to that.
        vars(twin)["cfg"] = copy.copy(cfg)
        vars(twin)["cfg"].dtype = torch.float32
    return twin


def unembed_of(root: nn.Module, blocks: Sequence[nn.Module], elsewhere: Container[nn.Module]) -> Unembed | None:
    """Return the final norm and unembedding of a transformers or timm model, if nothing else follows its blocks."""
    inside = {module for block in blocks for module in block.modules()}
    outside = [
        (path.removesuffix("._original_component").rpartition(".")[2], module)
        for path, module in root.named_modules()
        if module not in inside and module not in elsewhere
    ]
    linears = [(name, module) for name, module in outside if isinstance(module, nn.Linear)]
    norms = [module for name, module in outside if name in _FINAL_NORMS and not module._modules]
    if not (blocks and len(linears) == len(norms) == 1) or (own := linear_map(linears[0][1])) is None:
        return None
    # A pooler isn't on the way to the output, and DINOv2's classifier reads two vectors side by side.
    if linears[0][0] == "dense" or any(len(gain) != own.shape[0] for gain in norms[0].parameters()):
        return None
    return Unembed(norms[0], own.read()[0].detach(), linears[0][1])


def through_norm(
    norm: Any, direction: Float[Tensor, "*batch d_model"], like: Tensor, *, forward: bool = False
) -> Float[Tensor, "*batch d_model"]:
    """Return the direction before a norm that reads as `direction` after it, leaving out the norm's scale. Or
    going `forward`, return what the norm makes of a change in that direction.

    The gain is found by calling the norm, since libraries store it in several ways or fold it away.
    """
    # Entries of both signs, none near zero, with a mean of zero: each comes out as itself times its gain.
    x = torch.ones(direction.shape[-1], dtype=torch.float64, device="cpu")
    x[1::2] = -1
    x = (
        (x - x.mean())
        .to(like.dtype)
        .to(like_weights(norm).device if any(True for _ in norm.parameters()) else like.device)
    )
    with torch.no_grad():
        plus, minus, moved = unhooked_copy(norm)(16 * torch.stack([x, -x, x + 1])[None])[0].to(direction)
    gain, centres = (plus - minus) / (2 * x.to(direction)), (moved - plus).norm() < 0.1 * (plus - minus).norm()
    direction = direction if forward else direction * gain
    direction = direction - direction.mean(dim=-1, keepdim=True) if centres else direction
    return direction * gain if forward else direction
