"""Mixtures of experts, and their units.

Such a layer never holds all its neurons in one tensor, so they are computed from its input. A neuron's value is its
activation times its expert's routing weight, and zero where the expert isn't chosen. The layer's output is then linear
in those values, as an ordinary MLP's is. Each use checks that this reproduces the output that the layer really gave.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.nn import functional

from lch_lens.errors import SpanError
from lch_lens.models.parts.layer_units import Units
from lch_lens.models.parts.mlp import HiddenLayer, Mlp, hidden_layer_of
from lch_lens.models.parts.sites import Derived, Site, main_output
from lch_lens.models.parts.weights import Weights, like_weights, linear_map, stored
from lch_lens.models.rounding import tolerance
from lch_lens.models.unhooked_calls import unhooked_copy

Routing = tuple[Int[Tensor, "token slot"], Float[Tensor, "token slot"]]
"""Each token's experts, and their weights."""


@dataclass(frozen=True)
class Expert:
    """``activation(pre(x), up(x))``, through `out`."""

    pre: Weights
    up: Weights
    out: Weights
    activation: Callable[[Tensor, Tensor], Tensor]

    def inputs(self, x: Float[Tensor, "row d_model"]) -> list[Float[Tensor, "row neuron"]]:
        """Return the neurons' two inputs."""
        return [affine(x, weights) for weights in (self.pre, self.up)]


def affine(x: Tensor, weights: Weights) -> Tensor:
    """Return ``x w + b``."""
    product = x @ weights[0].to(x.dtype)
    return product if weights[1] is None else product + weights[1].to(x.dtype)


@dataclass(frozen=True, eq=False)
class Mixture:
    """A layer whose output is a weighted sum of gated experts. Neuron `j` of expert `e` is number ``e width + j``."""

    layer: int
    module: nn.Module
    count: int
    width: int
    has_bias: bool
    """Whether each expert adds a bias. Its routing weight is then one more value, after those of its neurons."""
    route: Callable[[Float[Tensor, "token d_model"]], Routing]
    experts: Callable[[], Sequence[Expert]]

    def chosen(self, index: Int[Tensor, "token slot"]) -> Iterator[tuple[int, Expert, Tensor, Tensor]]:
        """Yield each expert that some token goes to: its number, itself, and those tokens and their slots."""
        experts = self.experts()
        for number in index.unique().tolist():
            yield number, experts[number], *(index == number).nonzero(as_tuple=True)

    def values(self, x: Float[Tensor, "*rows d_model"]) -> Float[Tensor, "*rows expert entry"]:
        """Return the value of every neuron."""
        rows, parts, places = x.flatten(end_dim=-2), [], []
        index, weights = self.route(rows)
        for number, expert, tokens, slots in self.chosen(index):
            post = functional.pad(expert.activation(*expert.inputs(rows[tokens])), (0, self.has_bias), value=1)
            parts.append(post * weights[tokens, slots, None].to(post.dtype))
            places.append(tokens * self.count + number)
        dense = rows.new_zeros(len(rows) * self.count, self.width + self.has_bias)
        return dense.index_copy_(0, torch.cat(places), torch.cat(parts)).view(*x.shape[:-1], self.count, -1)

    def output(self, values: Float[Tensor, "*rows expert entry"]) -> Float[Tensor, "*rows d_model"]:
        """Return what the layer gives with these values."""
        total: Any = 0
        is_used = values.flatten(end_dim=-3).any(dim=2).any(dim=0).tolist()
        for number, (expert, own) in enumerate(zip(self.experts(), values.unbind(-2), strict=True)):
            if is_used[number] or values.requires_grad or not number:
                weight, bias = expert.out
                part = affine(own, (weight if bias is None else torch.cat([weight, bias[None]]), None))
                total = total + part.to(torch.promote_types(part.dtype, torch.float32))
        return total.to(values.dtype)

    def reproduces(self, values: Tensor, actual: Tensor) -> bool:
        """Return whether the values give the layer's real output."""
        with torch.no_grad():
            expected = self.output(values.detach()).float()
            error = (actual.reshape(expected.shape) - expected).norm(dim=-1)
            return not (error > 8 * tolerance(values.dtype) * expected.norm(dim=-1)).any()

    def derive(self, x: Tensor, output: Tensor) -> Tensor:
        """Return the values of one real call."""
        if not self.reproduces(values := self.values(x), output):
            raise edited_mixture(self.layer)
        return values

    def w_out(self, neurons: Sequence[int]) -> Float[Tensor, "neuron d_model"]:
        """Return what some neurons write."""
        experts = self.experts()
        return torch.stack([experts[each // self.width].out[0][each % self.width].detach() for each in neurons])

    def units(self, kind: str, start: Site) -> Units:
        """Return the layer's "neurons" or its "experts"."""
        entries = self.width + (self.has_bias and kind == "experts")
        derived = Derived(self.derive, self.output, entries)
        site = Site(
            f"the {kind} of layer {self.layer}", self.module, tokenwise=True, active=start.active, derived=derived
        )
        if kind == "experts":
            return Units(kind, self.layer, site, self.count, entries)
        return Units(kind, self.layer, site, self.count * self.width)


def edited_mixture(layer: int) -> SpanError:
    """Return the error for a mixture that isn't doing what its weights say."""
    return SpanError(
        f"A hook or a patch inside the mixture of experts of layer {layer} changes its routing or its experts, so its "
        "neurons can't be followed. Remove it. The layer's centroid is still available."
    )


def is_mixture(mlp: Mlp) -> bool:
    """Return whether an MLP has experts, whatever it does with them."""
    return "experts" in _own(mlp.parts[0])._modules


def _own(module: Any) -> Any:
    return getattr(module, "original_component", module)


def mixture_of(mlp: Mlp) -> Mixture | None:
    """Return an MLP as a mixture, if that reproduces it on test inputs."""
    if not is_mixture(mlp):
        return None
    module = _own(mlp.parts[0])
    experts = _own(module.experts)
    with torch.inference_mode(False), torch.no_grad(), torch._C.DisableTorchFunction():
        guesses = list(_listed(mlp, module, experts) if isinstance(experts, nn.ModuleList) else _stacked(mlp, module))
        if not guesses:
            return None
        w_pre = guesses[0].experts()[0].pre[0]
        x = torch.randn(1, 4, len(w_pre), generator=torch.Generator().manual_seed(0), device="cpu").to(
            like_weights(module)
        )
        actual: Any = main_output(unhooked_copy(module)(x.clone()))
        return next((guess for guess in guesses if guess.reproduces(guess.values(x), actual)), None)


class _Routed(Exception):
    """Carries a router's choice out of its layer, before any expert runs."""


class _NoExperts(nn.Module):
    def forward(self, _: Tensor, *args: Any, **kwargs: Any) -> None:
        raise _Routed(*sorted([*args, *kwargs.values()], key=torch.is_floating_point))


def _stacked(mlp: Mlp, module: Any) -> Iterator[Mixture]:
    """From transformers 5 on, one module holds all experts' weights, and is given each token's choice."""
    held = _own(module.experts)
    names = ("gate_up_proj", "gate_up_proj_bias", "down_proj", "down_proj_bias")
    if not hasattr(held, "_apply_gate") or not all(type(getattr(held, name, 0)) is nn.Parameter for name in names[::2]):
        return
    is_transposed, are_halves = getattr(held, "is_transposed", False), getattr(held, "is_concatenated", True)
    width = held.down_proj.shape[1 if is_transposed else 2]
    parts = (slice(width), slice(width, None)) if are_halves else (slice(0, None, 2), slice(1, None, 2))

    def activation(pre: Tensor, up: Tensor) -> Tensor:
        return held._apply_gate(torch.stack([pre, up], dim=-2 if are_halves else -1).flatten(-2))

    def experts() -> list[Expert]:
        w_in, b_in, w_out, b_out = (stored(held, name) for name in names)
        w_in, w_out = ((weight if is_transposed else weight.mT).unbind() for weight in (w_in, w_out))

        def of(e: int, part: slice) -> Weights:
            return w_in[e][:, part], None if b_in is None else b_in[e, part]

        outs = [(w_out[e], None if b_out is None else b_out[e]) for e in range(len(w_out))]
        return [Expert(of(e, parts[0]), of(e, parts[1]), out, activation) for e, out in enumerate(outs)]

    def route(rows: Tensor) -> Routing:
        twin = unhooked_copy(module, without="experts")
        twin._modules["experts"] = _NoExperts()
        try:
            twin(rows[None])
        except _Routed as routed:
            return routed.args[0], routed.args[1]
        raise edited_mixture(mlp.layer)

    if len(inspect.signature(held.forward).parameters) == 3:
        has_bias = getattr(held, names[3], None) is not None
        yield Mixture(mlp.layer, module, len(held.down_proj), width, has_bias, route, experts)


def _listed(mlp: Mlp, module: Any, modules: nn.ModuleList) -> Iterator[Mixture]:
    """In transformers 4 and `HookedTransformer`, each expert is a module, and the layer's own code weighs them."""
    maps = ((child, linear_map(child)) for child in module.children())
    router = next((child for child, own in maps if own is not None and own.shape[1] == len(modules)), None)
    k = getattr(module, "top_k", getattr(module, "experts_per_token", None))
    first: HiddenLayer | None = hidden_layer_of(modules[0], "")
    if router is None or k is None or first is None or first.up is None:
        return
    names, act = [linear.site.name for linear in (first.pre, first.up, first.out)], first.activation

    def experts() -> list[Expert]:
        own: Any = ([linear_map(expert.get_submodule(name)) for name in names] for expert in modules)
        return [Expert(a.read(), b.read(), c.read(), lambda pre, up: act(pre) * up) for a, b, c in own]

    def route(renormalises: bool, rows: Tensor) -> Routing:
        weights, index = unhooked_copy(router)(rows).softmax(dim=-1, dtype=torch.float32).topk(k)
        return index, weights / weights.sum(dim=-1, keepdim=True) if renormalises else weights

    has_bias = first.out.map.read()[1] is not None
    guess = Mixture(mlp.layer, module, len(modules), first.width, has_bias, partial(route, True), experts)
    yield from (guess, replace(guess, route=partial(route, False)))
