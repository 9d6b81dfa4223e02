"""The way from the residual stream to the logits, for aiming at a token."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from lch_lens.models.sites import unhooked_copy

_FINAL_NORMS = ("ln_f", "norm", "norm_f", "layernorm", "final_layer_norm", "final_layernorm")


@dataclass(frozen=True)
class Unembed:
    """One norm and one linear map."""

    norm: nn.Module
    unembedding: Float[Tensor, "d_model vocab"]


def unembed_of(root: nn.Module, blocks: Sequence[nn.Module]) -> Unembed | None:
    """Return the final norm and unembedding of a transformers or timm model, if nothing else follows its blocks."""
    inside = {module for block in blocks for module in block.modules()}
    outside = [
        (path.removesuffix("._original_component").rpartition(".")[2], module)
        for path, module in root.named_modules()
        if module not in inside
    ]
    linears = [module for _, module in outside if isinstance(module, nn.Linear)]
    norms = [module for name, module in outside if name in _FINAL_NORMS and not module._modules]
    return Unembed(norms[0], linears[0].weight.detach().T) if blocks and len(linears) == len(norms) == 1 else None


def through_norm(
    norm: Any, direction: Float[Tensor, "*batch d_model"], like: Tensor
) -> Float[Tensor, "*batch d_model"]:
    """Return the direction before a norm that reads as `direction` after it, leaving out the norm's scale.

    The gain is found by calling the norm, since libraries store it in several ways or fold it away.
    """
    # Entries of both signs, none near zero, with a mean of zero: each comes out as itself times its gain.
    x = torch.ones(direction.shape[-1], dtype=torch.float64)
    x[1::2] = -1
    x = (x - x.mean()).to(like)
    with torch.no_grad():
        plus, minus, moved = unhooked_copy(norm)(16 * torch.stack([x, -x, x + 1])[None])[0].to(direction)
    direction = direction * (plus - minus) / (2 * x.to(direction))
    centres = (moved - plus).norm() < 0.1 * (plus - minus).norm()
    return direction - direction.mean(dim=-1, keepdim=True) if centres else direction
