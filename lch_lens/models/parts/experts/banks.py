"""A bank of experts: from its routing to its neurons' values, and from those to its output.

Both steps multiply a token only by the weights of the experts that it uses. So does the backward pass, unless the
gradient in the other experts' values is wanted too.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from torch.nn import functional

from lch_lens.models.parts.sites import Grouped
from lch_lens.models.parts.weights import Weights


class Routing(NamedTuple):
    """What a layer does with one bank for each token."""

    inputs: Float[Tensor, "token d_in"]
    """What the bank reads."""
    experts: Int[Tensor, "token slot"]
    """The numbers of the token's experts, within the bank."""
    weights: Float[Tensor, "token slot"]
    """What each of those experts' outputs is multiplied by, with any gate or scale on the whole bank."""
    weighs_inputs: bool = False
    """Whether the weights multiply the experts' inputs instead, as in Llama 4."""


class Assignments(NamedTuple):
    """The places of a `[token, slot]` table that are in use, sorted by their experts."""

    tokens: Int[Tensor, " pair"]
    slots: Int[Tensor, " pair"]
    sizes: dict[int, int]
    """By expert, how many of the pairs are its own. An unused expert is left out."""

    @classmethod
    def of(cls, experts: Int[Tensor, "token slot"], is_used: Bool[Tensor, "token slot"], count: int) -> Assignments:
        """Sort the pairs of a bank of `count` experts. A higher number is a router's way to choose no expert."""
        numbers = experts.masked_fill(~is_used, count).flatten()
        n_pairs = torch.bincount(numbers, minlength=count)[:count].tolist()
        pairs = numbers.argsort(stable=True)[: sum(n_pairs)]
        n_slots = experts.shape[1]
        sizes = {number: size for number, size in enumerate(n_pairs) if size}
        return cls(pairs // n_slots, pairs % n_slots, sizes)

    @classmethod
    def of_table(cls, is_used: Bool[Tensor, "token expert"]) -> Assignments:
        """Sort the pairs of a table that has a slot for every expert."""
        count = is_used.shape[1]
        return cls.of(torch.arange(count, device=is_used.device).expand_as(is_used), is_used, count)

    def by_expert(self, rows: Tensor) -> dict[int, Tensor]:
        """Split a tensor with a row for each pair among the experts."""
        return dict(zip(self.sizes, rows.split(list(self.sizes.values())), strict=False))


class ExpertForm(NamedTuple):
    """An expert whose neuron `j` depends only on column `j` of each input map, as a closed form needs."""

    input_maps: Sequence[Weights]
    """One in a plain MLP. A gated one has the map to the gate, and then that to the factor which is gated."""
    activation: Callable[..., Tensor]
    """Gives the neurons' activations from the result of each map."""


def affine(x: Float[Tensor, "*rows d_in"], weights: Weights) -> Float[Tensor, "*rows d_out"]:
    """Return ``x @ weight + bias``, in the dtype of `x`."""
    weight, bias = weights
    product = x @ weight.to(x.dtype)
    return product if bias is None else product + bias.to(x.dtype)


@dataclass(frozen=True, eq=False)
class Bank(ABC):
    """Experts of one width that are routed together. Subclasses know how a library stores them."""

    modules: Sequence[nn.Module]
    """The modules by which the layer calls the experts: one for all, or one for each."""
    count: int
    """The number of experts."""
    width: int
    """The number of neurons in each expert."""
    d_in: int
    """The width of the experts' input, and of their output."""
    has_bias: bool
    """Whether each expert adds a bias to its output. The bias then counts as one more neuron, after the expert's real
    ones, whose activation is always 1."""

    @abstractmethod
    def activations(self, inputs: dict[int, Float[Tensor, "_ d_in"]]) -> Float[Tensor, "pair neuron"]:
        """Return the activations of some experts, each on its own inputs, one after another."""

    @abstractmethod
    def output_maps(self, numbers: Sequence[int]) -> Iterator[Weights]:
        """Yield the map from the neurons to the output for each of some experts, as it is now."""

    @abstractmethod
    def forms(self, numbers: Sequence[int]) -> Iterator[ExpertForm | None]:
        """Yield each of some experts as a plain or gated MLP; or None for one that does more than those."""

    @abstractmethod
    def routing(
        self, x: Float[Tensor, "token d_model"], arguments: Sequence[Tensor], gates: Float[Tensor, "token module"]
    ) -> Routing:
        """Return the bank's routing, from what a layer did with its `modules`.

        Args:
            x: The layer's input.
            arguments: The tensors that the first of the modules was called with.
            gates: What each module's output was multiplied by, on its way to the layer's.
        """

    @property
    def n_entries(self) -> int:
        """How many values each expert has: its neurons, and its bias if it has one."""
        return self.width + self.has_bias

    def assignments(self, routing: Routing) -> Assignments:
        """Return which tokens each expert is given."""
        return Assignments.of(routing.experts, routing.weights != 0, self.count)

    def values(self, routing: Routing, rows: Sequence[int]) -> Grouped:
        """Return each neuron's activation times its expert's weight, which is zero for an expert that isn't chosen.

        `rows` is the shape in which the layer was given its tokens.
        """
        values = routing.inputs.new_zeros(len(routing.inputs) * self.count, self.n_entries)
        pairs = self.assignments(routing)
        places = pairs.tokens * self.count + routing.experts[pairs.tokens, pairs.slots]
        if pairs.sizes:
            inputs = routing.inputs[pairs.tokens]
            weights = routing.weights[pairs.tokens, pairs.slots, None].to(inputs.dtype)
            post = self.activations(pairs.by_expert(inputs * weights if routing.weighs_inputs else inputs))
            post = functional.pad(post, (0, int(self.has_bias)), value=1)
            weighted = post if routing.weighs_inputs else post * weights
            # Values are added, since a router that looks its experts up in a table may choose one twice.
            values.scatter_add_(0, places[:, None].expand_as(weighted), weighted.to(values.dtype))
        is_chosen = values.new_zeros(len(values), dtype=torch.bool).index_fill_(0, places, 1)
        return Grouped(values.view(*rows, self.count, self.n_entries), is_chosen.view(*rows, self.count))

    def output(self, neurons: Grouped) -> Float[Tensor, "*rows d_out"]:
        """Return the sum of the experts' outputs if their neurons had these values, in float32 at least."""
        values = neurons.values
        by_token = values.detach().flatten(end_dim=-3)
        pairs = Assignments.of_table((by_token != 0).any(dim=-1))
        tokens_of = pairs.by_expert(pairs.tokens)
        dtype = torch.promote_types(values.dtype, torch.float32)
        total = by_token.new_zeros(len(by_token), self.d_in, dtype=dtype)
        for (number, tokens), weight in zip(tokens_of.items(), self.writers(list(tokens_of)), strict=True):
            written = by_token[tokens, number] @ weight.to(values.dtype)
            total.scatter_add_(0, tokens[:, None].expand_as(written), written.to(dtype))
        total = total.view(*values.shape[:-2], self.d_in)
        return _GradientInValues.apply(total, *neurons, self) if values.requires_grad else total

    def pull_back(
        self, gradient: Float[Tensor, "token d_out"], is_wanted: Bool[Tensor, "*rows expert"] | None
    ) -> Float[Tensor, "token expert entry"]:
        """Turn a gradient in the bank's output into one in the values that are wanted, or with None in all of them."""
        if is_wanted is None:
            return torch.stack([gradient @ weight.to(gradient).T for weight in self.writers(range(self.count))], dim=1)
        pairs = Assignments.of_table(is_wanted.flatten(end_dim=-2))
        tokens_of = pairs.by_expert(pairs.tokens)
        in_values = gradient.new_zeros(len(gradient), self.count, self.n_entries)
        if tokens_of:
            writers = zip(tokens_of.values(), self.writers(list(tokens_of)), strict=True)
            by_pair = torch.cat([gradient[tokens] @ weight.to(gradient).T for tokens, weight in writers])
            in_values[pairs.tokens, pairs.slots] = by_pair
        return in_values

    def writers(self, numbers: Sequence[int]) -> Iterator[Float[Tensor, "entry d_out"]]:
        """Yield, for each of some experts, the direction that each of its entries writes."""
        for weight, bias in self.output_maps(numbers):
            yield weight if bias is None else torch.cat([weight, bias[None]])


class _GradientInValues(torch.autograd.Function):
    """Gives a bank's output its gradient in the values, though only the nonzero ones were multiplied.

    An expert that a token didn't choose has a gradient too, and patching needs it wherever the baseline chose it.
    """

    @staticmethod
    def forward(ctx: Any, output: Tensor, values: Tensor, needs_gradient: Tensor | None, bank: Bank) -> Tensor:
        """Return the output, which was computed from detached values."""
        ctx.bank = bank
        ctx.dtype = values.dtype
        ctx.needs_gradient = needs_gradient
        return output.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        """Pass the gradient on to the output's graph, which leads to the weights, and pull it back to the values."""
        in_values = ctx.bank.pull_back(gradient.flatten(end_dim=-2).to(ctx.dtype), ctx.needs_gradient)
        return gradient, in_values.unflatten(0, gradient.shape[:-1]), None, None
