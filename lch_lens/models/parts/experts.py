"""Mixtures of experts, and their units.

Such a layer never holds all its neurons in one tensor, so they are computed again from its input. A neuron's value is
its activation times its expert's routing weight, and zero where the expert isn't chosen. The layer's output is then
linear in those values, as an ordinary MLP's is. Each use checks that they reproduce the output that the layer gave.

The router chooses a few experts for each token. A token's first choice is in its first *slot*, and so on.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.nn import functional

from lch_lens.errors import SpanError
from lch_lens.models.bridge_components import unbridged
from lch_lens.models.parts.layer_units import Units
from lch_lens.models.parts.mlp import Mlp, hidden_layer_of
from lch_lens.models.parts.sites import Derived, Site, main_output
from lch_lens.models.parts.unhooked_calls import unhooked_copy
from lch_lens.models.parts.weights import LinearMap, Weights, linear_map, read_parameter, weight_template
from lch_lens.models.rounding import tolerance

_ROUNDING_SLACK = 8
"""How many times the usual rounding a mixture's output may differ by. The layer weighs and sums in another order."""
_N_TEST_TOKENS = 4


class Routing(NamedTuple):
    """What a router chose for each token."""

    experts: Int[Tensor, "token slot"]
    """The numbers of the token's experts."""
    weights: Float[Tensor, "token slot"]
    """What each of those experts' outputs is multiplied by."""


@dataclass(frozen=True)
class Expert:
    """One gated MLP of a mixture: ``out(activation(pre(x), up(x)))``."""

    pre: Weights
    """The map to the gate."""
    up: Weights
    """The map to the factor that is gated."""
    out: Weights
    """The map from the neurons to the output."""
    activation: Callable[[Tensor, Tensor], Tensor]
    """Gives the neurons' activations. It takes both inputs, since some models clamp or shift the second too."""

    def inputs(self, x: Float[Tensor, "row d_model"]) -> list[Float[Tensor, "row neuron"]]:
        """Return the expert's two pre-activations: of its gate, and of the factor that the gate multiplies."""
        return [affine(x, self.pre), affine(x, self.up)]


class Assignment(NamedTuple):
    """One expert, and the tokens that were routed to it."""

    number: int
    expert: Expert
    tokens: Int[Tensor, " routed"]
    """The rows of those tokens."""
    slots: Int[Tensor, " routed"]
    """For each of those tokens, the slot in which it chose this expert."""


def affine(x: Float[Tensor, "*rows d_in"], weights: Weights) -> Float[Tensor, "*rows d_out"]:
    """Return ``x @ weight + bias``, in the dtype of `x`."""
    weight, bias = weights
    product = x @ weight.to(x.dtype)
    return product if bias is None else product + bias.to(x.dtype)


@dataclass(frozen=True, eq=False)
class Mixture:
    """A layer whose output is a weighted sum of gated experts. Neuron `j` of expert `e` is number ``e width + j``."""

    layer: int
    """The number of its block."""
    module: nn.Module
    """The module that holds the router and the experts."""
    count: int
    """The number of experts."""
    width: int
    """The number of neurons in each expert."""
    has_bias: bool
    """Whether each expert adds a bias to its output. The bias then counts as one more neuron, after the expert's real
    ones, whose activation is always 1."""
    route: Callable[[Float[Tensor, "token d_model"]], Routing]
    """Runs the router, without its hooks."""
    experts: Callable[[], Sequence[Expert]]
    """Returns the experts, with their weights as they are now."""

    def assignments(self, routed_to: Int[Tensor, "token slot"]) -> Iterator[Assignment]:
        """Yield each expert that some token is routed to, with those tokens and its rank in each one's choices."""
        experts = self.experts()
        for number in routed_to.unique().tolist():
            tokens, slots = (routed_to == number).nonzero(as_tuple=True)
            yield Assignment(number, experts[number], tokens, slots)

    def values(self, x: Float[Tensor, "*rows d_model"]) -> Float[Tensor, "*rows expert entry"]:
        """Return each neuron's activation times its expert's routing weight, which is zero for an expert not chosen.

        The layer never holds these in one tensor, so they are computed again from its input `x`.
        """
        rows = x.flatten(end_dim=-2)
        routing = self.route(rows)
        n_bias_entries = int(self.has_bias)
        routed_values = []
        destinations = []
        for number, expert, tokens, slots in self.assignments(routing.experts):
            post = expert.activation(*expert.inputs(rows[tokens]))
            post = functional.pad(post, (0, n_bias_entries), value=1)
            routed_values.append(post * routing.weights[tokens, slots, None].to(post.dtype))
            destinations.append(tokens * self.count + number)
        # One row for each pair of a token and an expert. It stays zero if the token didn't choose that expert.
        values = rows.new_zeros(len(rows) * self.count, self.width + n_bias_entries)
        values.index_copy_(0, torch.cat(destinations), torch.cat(routed_values))
        return values.view(*x.shape[:-1], self.count, -1)

    def output(self, values: Float[Tensor, "*rows expert entry"]) -> Float[Tensor, "*rows d_model"]:
        """Return the layer's output if its neurons had these values. The experts are summed in float32 at least."""
        is_used = values.flatten(end_dim=-3).any(dim=2).any(dim=0).tolist()

        def contributions() -> Iterator[Tensor]:
            """Yield what each expert writes, but skip those that would only add zeros."""
            for number, (expert, expert_values) in enumerate(zip(self.experts(), values.unbind(-2), strict=True)):
                # An unused expert's values still have a gradient. The first gives the sum a shape if none is used.
                if is_used[number] or values.requires_grad or number == 0:
                    weight, bias = expert.out
                    weight_and_bias = weight if bias is None else torch.cat([weight, bias[None]])
                    written = expert_values @ weight_and_bias.to(values.dtype)
                    yield written.to(torch.promote_types(written.dtype, torch.float32))

        return cast(Tensor, sum(contributions())).to(values.dtype)

    def reproduces(self, values: Float[Tensor, "*rows expert entry"], actual: Tensor) -> bool:
        """Return whether recomputed neuron values give the layer's `actual` output for every token, up to rounding."""
        with torch.no_grad():
            expected = self.output(values.detach()).float()
            error = (actual.reshape(expected.shape) - expected).norm(dim=-1)
            allowed = _ROUNDING_SLACK * tolerance(values.dtype) * expected.norm(dim=-1)
            return not (error > allowed).any()

    def derive(self, x: Float[Tensor, "*rows d_model"], output: Tensor) -> Float[Tensor, "*rows expert entry"]:
        """Recompute the neurons from a call's input. Refuse if they don't give its output, as under a user's hook."""
        values = self.values(x)
        if not self.reproduces(values, output):
            raise edited_mixture_error(self.layer)
        return values

    def w_out(self, neurons: Sequence[int]) -> Float[Tensor, "neuron d_model"]:
        """Return the direction that each of some neurons writes. They are numbered across all experts."""
        experts = self.experts()
        directions = []
        for neuron in neurons:
            number, row = divmod(neuron, self.width)
            weight, _ = experts[number].out
            directions.append(weight[row].detach())
        return torch.stack(directions)

    def units(self, kind: str, start: Site) -> Units:
        """Return the layer's "neurons" or its "experts". Taps skip the same calls as at `start`, the MLP's input."""
        # Removing an expert removes its bias too. Removing all its neurons doesn't.
        shows_bias = self.has_bias and kind == "experts"
        entries = self.width + 1 if shows_bias else self.width
        site = Site(
            f"the {kind} of layer {self.layer}",
            self.module,
            tokenwise=True,
            active=start.active,
            derived=Derived(self.derive, self.output, entries),
        )
        if kind == "experts":
            return Units(kind, self.layer, site, self.count, width=entries)
        return Units(kind, self.layer, site, self.count * self.width)


def edited_mixture_error(layer: int) -> SpanError:
    """Return the error for a mixture that isn't doing what its weights say."""
    return SpanError(
        f"A hook or a patch inside the mixture of experts of layer {layer} changes its routing or its experts, so its "
        "neurons can't be followed. Remove it. The layer's centroid is still available."
    )


# ---- Recognising a mixture


def is_mixture(mlp: Mlp) -> bool:
    """Return whether an MLP has experts, even if it combines them in a way that `Mixture` can't describe."""
    return "experts" in unbridged(mlp.parts[0])._modules


def mixture_of(mlp: Mlp) -> Mixture | None:
    """Return an MLP's router and experts; or None if it has none, or no known form reproduces it on test inputs."""
    if not is_mixture(mlp):
        return None
    module = unbridged(mlp.parts[0])
    experts = unbridged(cast(nn.Module, module.experts))
    # A function mode, such as the one that softens ReLU, is no part of the model.
    with torch.inference_mode(False), torch.no_grad(), torch._C.DisableTorchFunction():
        if isinstance(experts, nn.ModuleList):
            guesses = _guesses_for_listed_experts(mlp.layer, module, experts)
        else:
            guesses = _guesses_for_stacked_experts(mlp.layer, module, experts)
        if not guesses:
            return None
        w_pre, _ = guesses[0].experts()[0].pre
        generator = torch.Generator().manual_seed(0)
        inputs = torch.randn(1, _N_TEST_TOKENS, len(w_pre), generator=generator, device="cpu").to(
            weight_template(module)
        )
        actual = cast(Tensor, main_output(unhooked_copy(module)(inputs.clone())))
        return next((guess for guess in guesses if guess.reproduces(guess.values(inputs), actual)), None)


def _guesses_for_stacked_experts(layer: int, module: nn.Module, stack: Any) -> list[Mixture]:
    """Return a transformers 5 layer as one candidate `Mixture`, for the caller to test; or [] for an unknown form.

    There one module, `stack`, holds all experts' weights, and is called with the tokens and their routing.
    """
    has_ordinary_weights = all(type(getattr(stack, name, 0)) is nn.Parameter for name in ("gate_up_proj", "down_proj"))
    if not (hasattr(stack, "_apply_gate") and has_ordinary_weights):
        return []
    if len(inspect.signature(stack.forward).parameters) != 3:  # The tokens, their experts and the routing weights.
        return []
    is_transposed = getattr(stack, "is_transposed", False)
    width = stack.down_proj.shape[1 if is_transposed else 2]
    mixture = Mixture(
        layer,
        module,
        count=len(stack.down_proj),
        width=width,
        has_bias=getattr(stack, "down_proj_bias", None) is not None,
        route=partial(_routing_by_layer, layer, module),
        experts=partial(_unstack_experts, stack, width, is_transposed=is_transposed),
    )
    return [mixture]


def _unstack_experts(stack: Any, width: int, *, is_transposed: bool) -> list[Expert]:
    """Return the experts of a transformers 5 stack, as views of its weights.

    One matrix holds each expert's gate and up maps, either as two halves or in alternating columns.

    Args:
        is_transposed: Whether each matrix is stored as `[d_in, d_out]`, and not as `nn.Linear` stores it.
    """
    are_halves = getattr(stack, "is_concatenated", True)
    gate_columns = slice(width) if are_halves else slice(0, None, 2)
    up_columns = slice(width, None) if are_halves else slice(1, None, 2)

    def activation(pre: Tensor, up: Tensor) -> Tensor:
        """Return the neurons' activations by the model's own gate function, which takes both inputs in one tensor."""
        return stack._apply_gate(torch.stack([pre, up], dim=-2 if are_halves else -1).flatten(-2))

    def matrices(name: str) -> tuple[Float[Tensor, "d_in d_out"], ...]:
        weight = read_parameter(stack, name)
        return (weight if is_transposed else weight.mT).unbind()

    b_in = read_parameter(stack, "gate_up_proj_bias")
    b_out = read_parameter(stack, "down_proj_bias")
    experts = []
    for number, (w_in, w_out) in enumerate(zip(matrices("gate_up_proj"), matrices("down_proj"), strict=True)):
        pre = (w_in[:, gate_columns], None if b_in is None else b_in[number, gate_columns])
        up = (w_in[:, up_columns], None if b_in is None else b_in[number, up_columns])
        out = (w_out, None if b_out is None else b_out[number])
        experts.append(Expert(pre, up, out, activation))
    return experts


class _RoutingDone(Exception):
    """Carries a router's choice out of its layer, before any expert runs."""

    def __init__(self, routing: Routing) -> None:
        self.routing = routing


class _RoutingCatcher(nn.Module):
    """Stands in for a stack of experts, to learn the routing that the layer passes to it."""

    def forward(self, _tokens: Tensor, *args: Tensor, **kwargs: Tensor) -> None:
        """Stand in for the experts, and raise the routing that they are passed. Its order varies, so dtypes sort it."""
        experts, weights = sorted([*args, *kwargs.values()], key=torch.is_floating_point)
        raise _RoutingDone(Routing(experts, weights))


def _routing_by_layer(layer: int, module: nn.Module, rows: Float[Tensor, "token d_model"]) -> Routing:
    """Return a transformers 5 layer's routing, by running a hookless copy of the layer until it calls its experts.

    Each family of models routes in its own way, so the layer's code is used and not rewritten here.
    """
    routing_only = unhooked_copy(module, without="experts")
    routing_only._modules["experts"] = _RoutingCatcher()
    try:
        routing_only(rows[None])
    except _RoutingDone as done:
        return done.routing
    raise edited_mixture_error(layer)


def _guesses_for_listed_experts(layer: int, module: nn.Module, expert_modules: nn.ModuleList) -> list[Mixture]:
    """Return candidate `Mixture`s to test, for a layer of transformers 4 or `HookedTransformer`; [] if it is unknown.

    There each expert is a module, and the layer's code takes the top k of a softmax. Some models then scale those
    weights to sum to 1 and some don't, so there is a guess for each.
    """
    router = _find_router(module, len(expert_modules))
    top_k = getattr(module, "top_k", getattr(module, "experts_per_token", None))
    first_expert = hidden_layer_of(expert_modules[0], "")
    if router is None or top_k is None or first_expert is None or first_expert.up is None:
        return []
    paths = [linear.site.name for linear in (first_expert.pre, first_expert.up, first_expert.out)]

    def activation(pre: Tensor, up: Tensor) -> Tensor:
        return first_expert.activation(pre) * up

    def read_expert(expert: nn.Module) -> Expert:
        """Read an expert's weights, taking it to be laid out as the first expert is."""
        pre, up, out = (cast(LinearMap, linear_map(expert.get_submodule(path))).read() for path in paths)
        return Expert(pre, up, out, activation)

    has_bias = first_expert.out.map.bias() is not None
    return [
        Mixture(
            layer,
            module,
            count=len(expert_modules),
            width=first_expert.width,
            has_bias=has_bias,
            route=partial(_top_k_routing, router, top_k, renormalise=renormalise),
            experts=lambda: [read_expert(expert) for expert in expert_modules],
        )
        for renormalise in (True, False)
    ]


def _find_router(module: nn.Module, n_experts: int) -> nn.Module | None:
    """Return the first child of a mixture that is a linear layer with one output for each expert."""
    for child in module.children():
        linear = linear_map(child)
        if linear is not None and linear.shape[1] == n_experts:
            return child
    return None


def _top_k_routing(
    router: nn.Module, top_k: int, rows: Float[Tensor, "token d_model"], *, renormalise: bool
) -> Routing:
    """Route each token to its `top_k` likeliest experts. With `renormalise`, their weights are scaled to sum to 1."""
    probabilities = unhooked_copy(router)(rows).softmax(dim=-1, dtype=torch.float32)
    weights, experts = probabilities.topk(top_k)
    if renormalise:
        weights = weights / weights.sum(dim=-1, keepdim=True)
    return Routing(experts, weights)
