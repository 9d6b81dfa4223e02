"""Experts whose weights lie in a few tensors of one module, as in transformers 5."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor, nn

from lch_lens.models.bridge_components import unbridged
from lch_lens.models.parts.experts.banks import Bank, ExpertForm, Routing, affine
from lch_lens.models.parts.experts.routing_probe import in_slots
from lch_lens.models.parts.unhooked_calls import unhooked_copy
from lch_lens.models.parts.weights import Weights, read_parameter

_FUSED = "gate_up_proj"
_PARAMETER_NAMES = (
    (_FUSED, "down_proj"),
    ("gate_proj", "up_proj", "down_proj"),
    ("up_proj", "down_proj"),
    ("w1", "v1", "w2"),
)
"""The names of a stack's input maps and then of its output map, in the order in which they are tried."""


class _StackedMap(NamedTuple):
    """One linear map of every expert, in one parameter."""

    holder: nn.Module
    name: str
    n_experts: int
    is_transposed: bool
    """Whether each matrix is stored as `[d_in, d_out]`, and not as `nn.Linear` stores it."""

    def matrices(self, parameter: Tensor) -> Float[Tensor, "expert d_in d_out"]:
        """Return the parameter as a matrix for each expert. DBRX stores them one below another."""
        stacked = parameter.view(self.n_experts, -1, parameter.shape[-1]) if parameter.ndim == 2 else parameter
        return stacked if self.is_transposed else stacked.mT

    @property
    def shape(self) -> torch.Size:
        """`(d_in, d_out)` of one expert."""
        return self.matrices(getattr(self.holder, self.name)).shape[1:]

    @property
    def has_bias(self) -> bool:
        """Whether the map adds a bias."""
        return getattr(self.holder, f"{self.name}_bias", None) is not None

    def read(self) -> list[Weights]:
        """Return each expert's map as it is now, as views."""
        matrices = self.matrices(read_parameter(self.holder, self.name)).unbind()
        if not self.has_bias:
            return [(matrix, None) for matrix in matrices]
        biases = read_parameter(self.holder, f"{self.name}_bias").unbind()
        return list(zip(matrices, biases, strict=True))


@dataclass(frozen=True, eq=False)
class StackedExperts(Bank):
    """A bank that one module computes. The layer calls it with the tokens, and usually with their routing."""

    input_maps: Sequence[_StackedMap]
    output_map: _StackedMap
    activation: Callable[..., Tensor]
    """Gives the neurons' activations from the result of each input map."""

    def activations(self, inputs: dict[int, Float[Tensor, "_ d_in"]]) -> Float[Tensor, "pair neuron"]:
        """Return the activations of some experts, each on its own inputs, one after another."""
        results = []
        for input_map in self.input_maps:
            weights = input_map.read()
            results.append(torch.cat([affine(rows, weights[number]) for number, rows in inputs.items()]))
        return self.activation(*results)

    def output_maps(self, numbers: Sequence[int]) -> Iterator[Weights]:
        """Yield the map from the neurons to the output for each of some experts."""
        weights = self.output_map.read()
        return (weights[number] for number in numbers)

    def forms(self, numbers: Sequence[int]) -> Iterator[ExpertForm]:
        """Yield each of some experts as a plain or gated MLP."""
        every_map = [input_map.read() for input_map in self.input_maps]
        return (self._form([weights[number] for weights in every_map]) for number in numbers)

    def _form(self, maps: Sequence[Weights]) -> ExpertForm:
        """Return the expert that has these input maps. A fused map holds two halves, or alternating columns."""
        if self.input_maps[0].name != _FUSED:
            return ExpertForm(maps, self.activation)
        weight, bias = maps[0]
        are_halves = getattr(self.output_map.holder, "is_concatenated", True)
        parts = (slice(self.width), slice(self.width, None)) if are_halves else (slice(0, None, 2), slice(1, None, 2))

        def activation(pre: Tensor, up: Tensor) -> Tensor:
            return self.activation(torch.stack([pre, up], dim=-2 if are_halves else -1).flatten(-2))

        return ExpertForm([(weight[:, part], None if bias is None else bias[part]) for part in parts], activation)

    def routing(
        self, x: Float[Tensor, "token d_model"], arguments: Sequence[Tensor], gates: Float[Tensor, "token 1"]
    ) -> Routing:
        """Read the routing off the module's arguments. Their order varies, so their dtypes tell them apart."""
        inputs, *others = arguments
        if not others:
            return self._routing_by_inputs(x, inputs.reshape(self.count, *x.shape))
        *experts, weights = (table.reshape(len(x), -1) for table in sorted(others, key=torch.is_floating_point))
        rows = inputs.reshape(len(x), -1)
        if not experts:  # Then there is a weight for every expert.
            return Routing(rows, *in_slots(weights * gates))
        return Routing(rows, experts[0].long(), weights * gates)

    def _routing_by_inputs(
        self, x: Float[Tensor, "token d_model"], inputs: Float[Tensor, "expert token d_model"]
    ) -> Routing:
        """Return the routing of a layer that gives every expert every token, multiplied by its routing weight."""
        dtype = torch.promote_types(x.dtype, torch.float32)
        rows = x.to(dtype)
        squared_lengths = rows.square().sum(dim=-1, keepdim=True)
        products = torch.stack([(scaled * rows).sum(dim=-1) for scaled in inputs], dim=-1)
        weights = products / squared_lengths.where(squared_lengths > 0, 1)
        return Routing(x, *in_slots(weights), weighs_inputs=True)


def stacked_experts(module: nn.Module) -> StackedExperts | None:
    """Return the bank that a module's parameters suggest; or None unless they are ordinary ones, of known names."""
    stack = unbridged(module)
    for holder in (stack, *stack.children()):
        for names in _PARAMETER_NAMES:
            parameters: list[Any] = [holder._parameters.get(name) for name in names]
            if not all(type(parameter) is nn.Parameter and parameter.is_floating_point() for parameter in parameters):
                continue
            maps = _stacked_maps(stack, holder, names)
            activation = _activation_of(holder, names)
            if not maps or activation is None:
                return None
            *input_maps, out = maps
            width, d_out = out.shape
            return StackedExperts([module], out.n_experts, width, d_out, out.has_bias, input_maps, out, activation)
    return None


def _stacked_maps(stack: nn.Module, holder: nn.Module, names: Sequence[str]) -> list[_StackedMap]:
    """Return a stack's input maps and then its output map, each the right way round; or [] if it can't be told."""
    first = getattr(holder, names[0])
    last = getattr(holder, names[-1])
    if last.ndim == 2:
        # Here every matrix has a row for each neuron.
        count = getattr(stack, "num_experts", None)
        return [] if count is None else [_StackedMap(holder, name, count, name == names[-1]) for name in names]
    fits_if_transposed = names[0] == _FUSED and first.shape[1:] == (last.shape[2], 2 * last.shape[1])
    is_transposed = getattr(stack, "is_transposed", fits_if_transposed)
    return [_StackedMap(holder, name, len(last), is_transposed) for name in names]


def _activation_of(holder: nn.Module, names: Sequence[str]) -> Callable[..., Tensor] | None:
    """Return the function from the results of a stack's input maps to its neurons; or None if it shows none."""
    plain = unhooked_copy(holder, fetches_weights=False)
    own_gate = getattr(plain, "_apply_gate", None)
    if names[0] == _FUSED and own_gate is not None:
        return own_gate
    function = getattr(plain, "act_fn", getattr(plain, "activation_fn", None))
    if function is None:
        return None

    def gated(*results: Tensor) -> Tensor:
        pre, up = results[0].chunk(2, dim=-1) if names[0] == _FUSED else results
        return function(pre) * up

    is_gated = names[0] == _FUSED or len(names) == 3
    return gated if is_gated else function
