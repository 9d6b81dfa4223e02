"""A mixture of experts as a function of its neurons' values, and its units."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, cast

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn import functional

from lch_lens.errors import SpanError
from lch_lens.models.hook_inspection import may_be_changed
from lch_lens.models.parts.experts.banks import Bank, Routing
from lch_lens.models.parts.experts.routing_probe import LayerCall, RoutingProbe
from lch_lens.models.parts.layer_units import Units
from lch_lens.models.parts.sites import Derived, DerivedValues, Grouped, Site
from lch_lens.models.parts.unembed import through_norm
from lch_lens.models.parts.unhooked_calls import unhooked_copy
from lch_lens.models.parts.weights import linear_map, weight_template
from lch_lens.models.rounding import product_tolerance

_ROUNDING_SLACK = 8
"""How many times the usual rounding a mixture's output may differ by. The layer weighs and sums in another order."""


class _Neuron(NamedTuple):
    """Where one of a mixture's neurons is."""

    bank: Bank
    expert: int
    row: int
    """Its row of the expert's output matrix."""

    @property
    def output_weights(self) -> Float[Tensor, " d_out"]:
        """The direction that the neuron adds to its bank's output."""
        weight, _ = next(self.bank.output_maps([self.expert]))
        return weight[self.row].detach()


@dataclass(frozen=True, eq=False)
class Mixture:
    """A layer whose output is the sum of its banks' outputs. A norm or a map may follow a bank, or the sum."""

    layer: int
    """The number of its block."""
    module: nn.Module
    """The module that holds the router and the experts."""
    banks: Sequence[Bank]
    """In the order in which their neurons are numbered. Within a bank, neuron `j` of expert `e` is ``e width + j``."""
    after_bank: Mapping[Bank, nn.Module]
    """The norm or the linear map on a bank's output, for each bank that has one."""
    after_sum: nn.Module | None
    """The norm on the sum, if the module holds one."""

    @property
    def n_neurons(self) -> int:
        """The number of neurons in all the experts."""
        return sum(bank.count * bank.width for bank in self.banks)

    @property
    def later_steps(self) -> list[nn.Module]:
        """The norms and maps between the experts and the layer's output."""
        return [step for step in (*self.after_bank.values(), self.after_sum) if step is not None]

    @cached_property
    def argument_names(self) -> list[str]:
        """The names of the module's arguments, which start with that of its input."""
        _, *parameters = inspect.signature(type(self.module).forward).parameters.values()
        return [parameter.name for parameter in parameters if parameter.kind is not parameter.VAR_KEYWORD]

    # ---- From the input to the values, and on to the output

    def probe(self, call: LayerCall) -> RoutingProbe:
        """Return what repeats a call of the layer without its experts."""
        return RoutingProbe(self.module, self.banks, self.later_steps, call)

    def route(self, x: Float[Tensor, "token d_model"]) -> list[Routing]:
        """Return each bank's routing of some inputs, for a layer that takes no other argument."""
        return self.probe(LayerCall((x[None],))).routings()

    def values(self, call: LayerCall) -> DerivedValues:
        """Return the values of each bank's neurons in a call of the layer, by computing them again."""
        rows = call.input.shape[:-1]
        routings = self.probe(call).routings()
        return [bank.values(routing, rows) for bank, routing in zip(self.banks, routings, strict=True)]

    def output(self, values: DerivedValues) -> Float[Tensor, "*rows d_model"]:
        """Return the layer's output if its neurons had these values."""
        outputs = [bank.output(bank_values) for bank, bank_values in zip(self.banks, values, strict=True)]
        return self._combine(outputs, values[0].values.dtype)

    def _combine(self, outputs: Sequence[Tensor], dtype: torch.dtype) -> Float[Tensor, "*rows d_model"]:
        """Return the layer's output in its own dtype, given each bank's."""

        def through(step: nn.Module | None, tensor: Tensor) -> Tensor:
            return tensor if step is None else unhooked_copy(step)(tensor.to(dtype))

        terms = [through(self.after_bank.get(bank), output) for bank, output in zip(self.banks, outputs, strict=True)]
        return through(self.after_sum, sum(terms[1:], terms[0])).to(dtype)

    # ---- Checking them

    @torch.no_grad()
    def reproduces(self, values: DerivedValues, actual: Tensor) -> bool:
        """Return whether recomputed neuron values give the layer's `actual` output for every token, up to rounding."""
        expected = self.output(values).float()
        error = (actual.reshape(expected.shape) - expected).norm(dim=-1)
        relative = _ROUNDING_SLACK * product_tolerance(values[0].values)
        # Below its smallest normal number, which in float16 isn't very small, a dtype's rounding isn't relative.
        allowed = relative * expected.norm(dim=-1) + torch.finfo(actual.dtype).tiny
        return not (error > allowed).any()

    @torch.no_grad()
    def is_changed_by_hooks(self, call: LayerCall, actual: Tensor) -> bool:
        """Return whether a hook or a patch inside the layer changed a call's output, however slightly.

        In half precision, a hook on a few neurons changes less than `reproduces` must allow for rounding.
        """
        _, *inner_modules = self.module.modules()
        if not any(map(may_be_changed, inner_modules)):
            return False
        unhooked = call.on_copy_of(self.module).reshape(actual.shape)
        return bool(((unhooked - actual).abs() > 0).any())

    def _checked_values(self, args: tuple[Any, ...], kwargs: Mapping[str, Any], output: Tensor) -> DerivedValues:
        """Recompute the neurons from a call's input. Refuse if they don't give its output, as under a user's hook."""
        call = LayerCall(args, {name: value for name, value in kwargs.items() if name in self.argument_names})
        values = self.values(call)
        if self.is_changed_by_hooks(call, output) or not self.reproduces(values, output):
            raise edited_mixture_error(self.layer)
        return values

    # ---- What neurons write

    def _neuron(self, number: int) -> _Neuron:
        """Return where the neuron with a number is."""
        for bank in self.banks:
            if number < bank.count * bank.width:
                break
            number -= bank.count * bank.width
        return _Neuron(bank, *divmod(number, bank.width))

    def w_out(self, neurons: Sequence[int]) -> Float[Tensor, "neuron d_model"]:
        """Return the direction that each of some neurons writes, without any norm's division by its input's size."""
        template = weight_template(self.module)
        directions = []
        for neuron in map(self._neuron, neurons):
            direction = neuron.output_weights
            for step in (self.after_bank.get(neuron.bank), self.after_sum):
                if step is None:
                    continue
                linear = linear_map(step)
                if linear is None:
                    direction = through_norm(step, direction, template, forward=True)
                else:
                    direction = direction @ linear.weight().detach().to(direction)
            directions.append(direction)
        return torch.stack(directions)

    def _slope(self, neurons: Float[Tensor, " neuron"], number: int) -> Float[Tensor, " d_model"]:
        """Return the derivative of the layer's output in one neuron, at a token where the neurons have these values."""
        neuron = self._neuron(number)
        if not self.later_steps:
            return neuron.output_weights
        outputs = []
        changes = []
        for bank, values in zip(self.banks, neurons.split([b.count * b.width for b in self.banks]), strict=True):
            with_bias = functional.pad(values.view(1, 1, bank.count, bank.width), (0, int(bank.has_bias)))
            output = bank.output(Grouped(with_bias)).detach()
            outputs.append(output)
            changes.append(neuron.output_weights.to(output).view_as(output) if bank is neuron.bank else 0 * output)
        _, slope = torch.autograd.functional.jvp(
            lambda *moved: self._combine(moved, neurons.dtype), tuple(outputs), tuple(changes)
        )
        return cast(Tensor, slope).flatten()

    # ---- Units

    def neurons(self, end: Site) -> Units:
        """Return the neurons of all the experts. `end` is the site of the MLP's output."""
        entries = {index: bank.width for index, bank in enumerate(self.banks)}
        return Units("neurons", self.layer, self._site("neurons", end, entries), self.n_neurons, slope=self._slope)

    def experts(self, end: Site) -> list[Units]:
        """Return the experts, in a group for each bank. Routed ones come first, and so have the router's numbers."""
        groups = []
        first = 0
        for index, bank in sorted(enumerate(self.banks), key=lambda numbered: numbered[1].count == 1):
            # Removing an expert removes its bias too. Removing all its neurons doesn't.
            site = self._site("experts", end, {index: bank.n_entries})
            groups.append(Units("experts", self.layer, site, bank.count, width=bank.n_entries, first=first))
            first += bank.count
        return groups

    def _site(self, kind: str, end: Site, entries: Mapping[int, int]) -> Site:
        """Return the site that shows some entries of each bank's experts. Taps skip the same calls as at `end`."""
        return Site(
            f"the {kind} of layer {self.layer}",
            self.module if end.branches is None else end.module,
            tokenwise=True,
            active=end.active,
            derived=Derived(self._checked_values, self.output, entries),
            branches=end.branches,
        )


def edited_mixture_error(layer: int) -> SpanError:
    """Return the error for a mixture that isn't doing what its weights say."""
    return SpanError(
        f"A hook or a patch inside the mixture of experts of layer {layer} changes its routing or its experts, so its "
        "neurons can't be followed. Remove it. The layer's centroid is still available."
    )
