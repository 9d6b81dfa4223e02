"""Experts that are modules of their own: a shared expert, or the routed ones of transformers 4."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import cast

import torch
from jaxtyping import Float
from torch import Tensor, nn

from lch_lens.models.bridge_components import unbridged
from lch_lens.models.parts.experts.banks import Bank, ExpertForm, Routing
from lch_lens.models.parts.experts.routing_probe import in_slots
from lch_lens.models.parts.mlp import hidden_layer_of
from lch_lens.models.parts.mlp_layouts import weighted_parts
from lch_lens.models.parts.unhooked_calls import unhooked_copy
from lch_lens.models.parts.weights import LinearMap, Weights, linear_map


@dataclass(frozen=True, eq=False)
class ModuleExperts(Bank):
    """A bank with a module for each expert. An expert's neurons are whatever its own code gives its last layer."""

    last_layers: Sequence[nn.Module]
    """Each expert's linear layer that reads its neurons."""

    def activations(self, inputs: dict[int, Float[Tensor, "_ d_in"]]) -> Float[Tensor, "pair neuron"]:
        """Return the activations of some experts, each on its own inputs, one after another."""
        results = []
        for number, rows in inputs.items():
            up_to_neurons = unhooked_copy(self.modules[number], forwards={self.last_layers[number]: lambda post: post})
            results.append(up_to_neurons(rows[None])[0])
        return torch.cat(results)

    def output_maps(self, numbers: Sequence[int]) -> Iterator[Weights]:
        """Yield the map from the neurons to the output for each of some experts."""
        return (cast(LinearMap, linear_map(self.last_layers[number])).read() for number in numbers)

    def forms(self, numbers: Sequence[int]) -> Iterator[ExpertForm | None]:
        """Yield each of some experts as a plain or gated MLP; or None if it does more on test inputs, such as clamp."""
        return (_form_of(self.modules[number]) for number in numbers)

    def routing(
        self, x: Float[Tensor, "token d_model"], arguments: Sequence[Tensor], gates: Float[Tensor, "token expert"]
    ) -> Routing:
        """Return the routing, whose weights are the experts' gates. Only a lone expert is given every token."""
        if self.count > 1:
            return Routing(x, *in_slots(gates))
        inputs = arguments[0].reshape(len(x), -1) if arguments else x
        return Routing(inputs, torch.zeros_like(gates, dtype=torch.long), gates)


def _form_of(expert: nn.Module) -> ExpertForm | None:
    """Return one expert as a plain or gated MLP, or None."""
    hidden = hidden_layer_of(unbridged(expert), "")
    if hidden is None:
        return None
    if hidden.up is None:
        return ExpertForm([hidden.pre.map.read()], hidden.activation)
    return ExpertForm([hidden.pre.map.read(), hidden.up.map.read()], lambda pre, up: hidden.activation(pre) * up)


def module_experts(experts: Sequence[nn.Module]) -> list[ModuleExperts]:
    """Return the banks that some modules could be: one for each of their linear layers that could be the last."""
    layers_of = [dict(weighted_parts(expert, "")) for expert in experts]
    linears = {layer: linear_map(layer) for layers in layers_of for layer in layers}
    shapes_of = [[linear and linear.shape for linear in map(linears.get, layers)] for layers in layers_of]
    if not experts or len(shapes_of[0]) < 2 or any(shapes != shapes_of[0] for shapes in shapes_of):
        return []
    input_widths = {shape[0] for shape in shapes_of[0] if shape}
    banks = []
    for last_layers in zip(*layers_of, strict=True):
        last = linears[last_layers[0]]
        if last is not None and last.shape[1] in input_widths:
            width, d_out = last.shape
            banks.append(ModuleExperts(experts, len(experts), width, d_out, last.bias() is not None, last_layers))
    return banks[::-1]  # Layers are usually made in the order in which they are called.
