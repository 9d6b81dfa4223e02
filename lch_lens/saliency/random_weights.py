"""A copy of a model with random weights. A saliency map that looks the same on it shows nothing that was learned."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lch_lens.errors import CentroidError
from lch_lens.models import anatomy_of

_GAIN_DEVIATION = 0.1
_MATRIX_DEVIATION = 0.02
"""The standard deviation of matrices that aren't a torch linear or convolutional layer's, such as embeddings."""


@torch.no_grad()
def with_random_weights(model: nn.Module, seed: int) -> nn.Module:
    """Return a copy of a model with random parameters and reset batch norms, as a control for a saliency map.

    Other buffers are copied as they are.
    """
    with torch.inference_mode(False):  # Weights made in inference mode couldn't be used by autograd.
        random_model = _deep_copy(model)
        root = anatomy_of(random_model).root
        generator = torch.Generator().manual_seed(seed)
        for parameter in _distinct_parameters(root):
            _randomise(parameter, generator)
        for module in root.modules():
            # A batch norm's running statistics were learned too, though they aren't parameters.
            reset_running_stats = getattr(module, "reset_running_stats", None)
            if reset_running_stats is not None:
                reset_running_stats()
    return random_model


def _deep_copy(model: nn.Module) -> nn.Module:
    """Return a deep copy of a model, in which any tensor that has an autograd graph is detached.

    The bridge of transformer-lens 3 keeps tensors of its last pass, and `deepcopy` refuses one that has a graph.
    """
    stand_ins: dict[int, Tensor] = {}
    for module in anatomy_of(model).modules:
        for value in vars(module).values():
            if getattr(value, "grad_fn", None) is not None:
                stand_ins[id(value)] = value.detach()
    return copy.deepcopy(model, memo=stand_ins)


class _NamedParameter(NamedTuple):
    """A parameter, with the module that holds it and its name there. Those two say what kind of weight it is."""

    module: nn.Module
    name: str
    weight: nn.Parameter


def _distinct_parameters(root: nn.Module) -> Iterable[_NamedParameter]:
    """Return each parameter once, to be randomised. A tied one counts as belonging to the last module that holds it."""
    by_identity = {}
    for module in root.modules():
        for name, weight in module.named_parameters(recurse=False):
            by_identity[id(weight)] = _NamedParameter(module, name, weight)
    return by_identity.values()


def _randomise(parameter: _NamedParameter, generator: torch.Generator) -> None:
    """Overwrite a parameter with values such as an untrained model has.

    Biases are zero. Norms' scales scatter around one: at exactly one, a span that ends at a LayerNorm has no centroid.
    Linear and convolutional weights have a variance of one over their fan-in, which keeps the activations' scale.
    """
    module, name, weight = parameter
    if not weight.is_floating_point():
        raise CentroidError("A quantised model can't be given random weights. Pass check=False (--no-check).")
    normal = torch.randn(weight.shape, generator=generator, dtype=torch.float32, device="cpu")
    is_bias = "bias" in name or name == "b" or name.startswith("b_")  # The last two are TransformerLens's names.
    if is_bias:
        weight.data.zero_()
    elif weight.ndim <= 1:
        weight.data.copy_(1 + _GAIN_DEVIATION * normal)
    elif isinstance(module, nn.Linear | nn.modules.conv._ConvNd):
        fan_in = weight[0].numel()
        weight.data.copy_(normal * fan_in**-0.5)
    else:
        weight.data.copy_(normal * _MATRIX_DEVIATION)
