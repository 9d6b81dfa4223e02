"""The way from the residual stream to the logits: the final norm and the unembedding."""

from __future__ import annotations

import copy
from collections.abc import Container, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor, nn

from lch_lens.models.parts.mlp_layouts import takes_residual
from lch_lens.models.parts.unhooked_calls import unhooked_copy
from lch_lens.models.parts.weights import LinearMap, linear_map, weight_template
from lch_lens.models.rounding import tolerance

_FINAL_NORMS = ("ln_f", "norm", "norm_f", "layernorm", "final_layer_norm", "final_layernorm")
"""The names that transformers and timm give the norm after the last block."""
_PROBE_SIZE = 16
"""The size of each entry of the inputs with which a norm is measured. It is large, so that epsilon doesn't matter."""


@dataclass(frozen=True)
class Unembed:
    """All that follows the last block, in a model where that is one norm and one linear map."""

    norm: nn.Module
    unembedding: Float[Tensor, "d_model vocab"]
    """The linear map's weight, without its gradient."""
    linear: nn.Module
    """The module that applies that weight."""


@dataclass(frozen=True)
class LastLayers:
    """The modules with which a pass ends, and the means to compute the logits without them."""

    linear: nn.Module
    """The module that gives the logits."""
    map: LinearMap
    norm: nn.Module | None
    """The final norm as a pass calls it, so that it can be hooked. None if it isn't known."""
    float32_norm: nn.Module | None
    """A copy of that norm that computes in float32."""


def matches_its_weights(module: nn.Module, linear: LinearMap, template: Tensor) -> bool:
    """Return whether a layer gives just ``x @ weight + bias`` on a test input, so that its weights can stand in for it.

    A quantised or adapted layer never counts. `template` has the dtype of the model's activations.
    """
    if linear.is_quantised or linear.is_adapted:
        return False
    with torch.no_grad():
        weight, bias = linear.read()
        # The cosines of whole numbers are irregular, and need no random generator.
        test_input = torch.arange(len(weight), device="cpu").cos().to(template.dtype).to(weight.device)[None, None]
        actual = unhooked_copy(module)(test_input).float()
        expected = test_input @ weight + (0 if bias is None else bias)
    if actual.shape != expected.shape:
        return False
    return bool((actual - expected).norm() <= 4 * tolerance(template.dtype) * actual.norm())


def in_float32(norm: nn.Module) -> nn.Module:
    """Return a hookless float32 copy of the final norm, for computing a half-precision model's logits in float32."""
    widened = unhooked_copy(norm)
    vars(widened)["_parameters"] = {
        name: None if weight is None else weight.detach().float() for name, weight in widened._parameters.items()
    }
    cfg = vars(widened).get("cfg")
    if hasattr(cfg, "dtype"):  # TransformerLens rounds a norm's output to the dtype in its config.
        vars(widened)["cfg"] = copy.copy(cfg)
        vars(widened)["cfg"].dtype = torch.float32
    return widened


def unembed_of(root: nn.Module, blocks: Sequence[nn.Module], off_the_path: Container[nn.Module]) -> Unembed | None:
    """Return the final norm and the unembedding of a transformers or timm model.

    Returns None unless the model has exactly one final norm and one linear layer outside its blocks.

    Args:
        off_the_path: Modules that don't lie between the last block and the logits, such as a vision tower's.
    """
    in_blocks = {module for block in blocks for module in block.modules()}
    linears: list[tuple[str, nn.Module]] = []
    norms: list[nn.Module] = []
    for path, module in root.named_modules():
        if module in in_blocks or module in off_the_path:
            continue
        name = path.removesuffix("._original_component").rpartition(".")[2]
        if isinstance(module, nn.Linear):
            linears.append((name, module))
        if name in _FINAL_NORMS and not module._modules:  # A bridge's wrapper has the name too, but has children.
            norms.append(module)
    if not blocks or len(linears) != 1 or len(norms) != 1:
        return None
    name, module = linears[0]
    linear = linear_map(module)
    is_pooler = name == "dense"  # A pooler isn't on the way to the output.
    if linear is None or is_pooler:
        return None
    # DINOv2's classifier reads two vectors side by side, so it is wider than the norm.
    if any(len(gain) != linear.shape[0] for gain in norms[0].parameters()):
        return None
    return Unembed(norms[0], linear.weight().detach(), module)


def through_norm(
    norm: nn.Module, direction: Float[Tensor, "*batch d_model"], template: Tensor, *, forward: bool = False
) -> Float[Tensor, "*batch d_model"]:
    """Carry a direction through a norm's centring and gain, leaving out its division by the input's size.

    Args:
        norm: A LayerNorm, an RMSNorm or the identity.
        direction: A readout of the norm's output, such as a column of the unembedding. The result is the readout of
            the norm's input that measures the same.
        template: An empty tensor with the dtype and the device of the model's activations.
        forward: Go the other way: take a change in the norm's input, and return the change in its output.
    """
    gain, centres = _measure_norm(norm, direction, template)

    def centred(vector: Tensor) -> Tensor:
        return vector - vector.mean(dim=-1, keepdim=True) if centres else vector

    return centred(direction) * gain if forward else centred(direction * gain)


def _measure_norm(norm: nn.Module, direction: Tensor, template: Tensor) -> tuple[Float[Tensor, " d_model"], bool]:
    """Return a norm's gain, in the dtype of `direction`, and whether the norm subtracts its input's mean.

    Both are found by calling the norm, since libraries store the gain in several ways or fold it away.
    """
    # Entries near 1 and -1, with a mean of zero: a norm gives each back times its gain, plus its bias.
    probe = torch.ones(direction.shape[-1], dtype=torch.float64, device="cpu")
    probe[1::2] = -1
    has_weights = next(norm.parameters(), None) is not None
    device = weight_template(norm).device if has_weights else template.device
    probe = (probe - probe.mean()).to(template.dtype).to(device)
    inputs = _PROBE_SIZE * torch.stack([probe, -probe, probe + 1])
    stream = [torch.zeros_like(inputs[None])] if takes_residual(norm) else []  # Some scales add the stream themselves.
    with torch.no_grad():
        of_probe, of_negated, of_shifted = unhooked_copy(norm)(inputs[None], *stream)[0].to(direction)
    gain = (of_probe - of_negated) / (2 * probe.to(direction))  # The bias cancels.
    ignores_shift = (of_shifted - of_probe).norm() < 0.1 * (of_probe - of_negated).norm()
    return gain, bool(ignores_shift)
