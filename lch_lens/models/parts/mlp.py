"""One MLP of a model: where it starts and ends, and its neurons if it is a plain or gated MLP.

A host says which modules make the MLP. `mlp_layouts.py` lists the parts that their weights could play, and
`mlp_trial.py` finds the guess that reproduces the MLP's outputs.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn import functional

from lch_lens.models.bridge_components import unbridged
from lch_lens.models.call_checks import check_deterministic
from lch_lens.models.hook_inspection import is_hook_point, is_library_code, patched_forward
from lch_lens.models.parts.mlp_layouts import Layout, Linear, candidate_layouts, weighted_parts
from lch_lens.models.parts.mlp_trial import (
    ActivationFunction,
    Guess,
    has_one_hidden_layer,
    matching_guess,
    trial_settings,
)
from lch_lens.models.parts.sites import Site
from lch_lens.models.parts.weights import linear_map, weight_template

_COMMON_ACTIVATIONS: tuple[ActivationFunction, ...] = (
    functional.relu,
    functional.gelu,
    partial(functional.gelu, approximate="tanh"),
    functional.silu,
    torch.tanh,
)
"""The last guesses, for an MLP that calls its activation inside `forward` and doesn't hold it as an attribute."""


@dataclass(frozen=True)
class MlpWeights:
    """The weights that an MLP's centroid needs. The MLP is ``(activation(x w_pre + b) * (x w_up + b')) w_out + b_out``.

    The first two biases are left out, as a pass reads the pre-activations, which include them.
    """

    w_pre: Float[Tensor, "d_in neuron"]
    w_up: Float[Tensor, "d_in neuron"] | None
    """None in a plain MLP, which has no second factor."""
    w_out: Float[Tensor, "neuron d_out"]
    b_out: Float[Tensor, " d_out"] | None


@dataclass(frozen=True)
class HiddenLayer:
    """The neurons of an MLP that test inputs have shown to be ``out(activation(pre(x)) * up(x))``."""

    pre: Linear
    """Gives the input of the activation function. In a gated MLP, this is the gate."""
    up: Linear | None
    """Gives the factor that the activation is multiplied by. None in a plain MLP."""
    out: Linear
    """Reads the neurons, and gives the MLP's output."""
    activation: ActivationFunction
    """The activation function, which can be called without running any hook."""
    gelu: str | None
    """If the activation is a GELU: torch's name for its form, "none" or "tanh". Torch has a fast slope for those."""
    dtype: torch.dtype
    """The dtype that the MLP computes in."""

    @property
    def width(self) -> int:
        """The number of neurons."""
        return self.out.map.shape[0]

    @property
    def is_quantised(self) -> bool:
        """Whether any of the maps is quantised, so that the MLP's products are coarser than its dtype."""
        return any(linear.map.is_quantised for linear in (self.pre, self.up, self.out) if linear is not None)

    def weights(self) -> MlpWeights:
        """Return the weights that the closed form needs, as the model holds them now, detached and dequantised."""

        def detached(weight: Tensor) -> Tensor:
            # Dequantising may give another dtype than the MLP computes in.
            return weight.detach().to(self.dtype) if self.is_quantised else weight.detach()

        w_out, b_out = self.out.map.read()
        return MlpWeights(
            w_pre=detached(self.pre.map.weight()),
            w_up=None if self.up is None else detached(self.up.map.weight()),
            w_out=detached(w_out),
            b_out=None if b_out is None else detached(b_out),
        )


@dataclass(frozen=True)
class Mlp:
    """One MLP of a model, as it is now."""

    layer: int
    start: Site
    """Its input, after any norm."""
    end: Site
    """Its output, before any norm and before the residual stream is added."""
    parts: Sequence[nn.Module]
    """The modules that make it, when they are called one after another. Usually there is one."""
    candidate_layouts: Sequence[Layout] = ()
    """The parts that its linear maps could play. Empty if its weights can't be read."""
    holder: nn.Module | None = None
    """The module in which to look for the activation function. None if the activation is itself one of the parts."""
    trailing: Sequence[nn.Module] = ()
    """Other modules that lie inside the span: hook points after the parts, and wrappers around them."""

    @cached_property
    def body(self) -> list[nn.Module]:
        """Every module that runs between the start and the end, listed once. A hook on any could change the MLP."""
        outermost = (*self.parts, *self.trailing)
        return list(dict.fromkeys(module for part in outermost for module in part.modules()))

    @cached_property
    def is_library_code(self) -> bool:
        """Whether only library code runs inside, hooks aside. Only then can test inputs vouch for the closed form."""
        return all(_runs_library_code(module) for module in self.body)

    @cached_property
    def hidden(self) -> HiddenLayer | None:
        """The MLP's neurons; or None unless test inputs show that it is a plain or gated MLP."""
        guesses = self._guesses()
        if not guesses:
            return None
        check_deterministic(self.body)
        first_layout = guesses[0].layout
        template = weight_template(self.parts[0])
        if first_layout.pre.map.is_quantised:
            # A quantised MLP may hold no real-valued weight to take the device from.
            template = template.new_empty(0, device=next(self.parts[0].parameters()).device)
        settings = trial_settings(self.body, first_layout, template) if self.is_library_code else None
        match = matching_guess(self.parts, guesses, template, settings)
        if match is None:
            return None
        layout, activation = guesses[match.guess_index]
        return HiddenLayer(layout.pre, layout.up, layout.out, activation, match.gelu, template.dtype)

    @cached_property
    def output_projection(self) -> Linear | None:
        """The map that reads the neurons and gives the MLP's output; or None unless test inputs show one.

        Patching needs only this, so it also serves MLPs that have no closed form, such as those with a norm inside.
        """
        if self.hidden is not None:
            return self.hidden.out
        if len(self.parts) > 1 or not self.is_library_code:
            return None
        dtype = weight_template(self.parts[0]).dtype
        layouts = self._fitting_layouts()
        return next((layout.out for layout in layouts if has_one_hidden_layer(self.parts[0], layout, dtype)), None)

    def _fitting_layouts(self) -> list[Layout]:
        """Return the candidate layouts that the maps' shapes allow."""
        if not self.candidate_layouts:
            return []
        # The first layout has the maps in the order in which they were made, so its first map reads the MLP's input.
        d_in = self.candidate_layouts[0].d_in
        return [layout for layout in self.candidate_layouts if layout.d_in == d_in and layout.shapes_fit]

    def _guesses(self) -> list[Guess]:
        """Return the forms to try on test inputs: each possible role of the MLP's maps, with each activation."""
        layouts = self._fitting_layouts()
        if not layouts:
            return []
        activations = [_without_side_effects(activation) for activation in self._candidate_activations()]
        return [Guess(layout, activation) for layout, activation in product(layouts, activations)]

    def _candidate_activations(self) -> list[ActivationFunction]:
        """Return the functions that might be the activation: the MLP's weightless modules first, common ones last."""
        modules = self.parts[1:-1] if self.holder is None else self.holder.children()
        weightless = [module for module in modules if next(module.parameters(), None) is None]
        # Calling the class's `forward` leaves out any hooks and patches on the module.
        from_modules: list[ActivationFunction] = [
            partial(type(module).forward, module) for module in weightless if not is_hook_point(module)
        ]
        if self.holder is None:
            return from_modules
        from_attributes = [value for name, value in vars(self.holder).items() if "act" in name and callable(value)]
        return [*from_modules, *from_attributes, *_COMMON_ACTIVATIONS]


def _runs_library_code(module: nn.Module) -> bool:
    """Return whether a module is unpatched, and its `forward` and the functions that it holds are a library's."""
    if patched_forward(module) is not None:
        return False
    held = (type(module).forward, *vars(module).values())
    functions = (value for value in held if callable(value) and not isinstance(value, nn.Module))
    return all(is_library_code(function) for function in functions)


def _without_side_effects(activation: ActivationFunction) -> ActivationFunction:
    """Return an activation that leaves its input alone. `nn.ReLU(inplace=True)` would overwrite the pre-activations."""
    bound_modules = getattr(activation, "args", ())  # An activation that is a module is bound to it by `partial`.
    if any(getattr(module, "inplace", False) for module in bound_modules):
        return lambda pre: activation(pre.clone())
    return activation


def hidden_layer_of(module: nn.Module, path: str) -> HiddenLayer | None:
    """Return the neurons of a module that is no layer's whole MLP, such as one expert; None unless plain or gated."""
    mlp = Mlp(
        layer=0,  # Nothing reads it here.
        start=Site(path, module, "input"),
        end=Site(path, module),
        parts=[module],
        candidate_layouts=candidate_layouts(weighted_parts(module, path)),
        holder=module,
    )
    return mlp.hidden


def has_experts(module: nn.Module) -> bool:
    """Return whether a module holds routed experts at any depth, whether or not they can be followed."""
    return any(inner._modules.get("experts") is not None for inner in unbridged(module).modules())


def why_no_neurons(mlp: Mlp) -> str:
    """Return a clause for an error message, which says why an MLP's neurons couldn't be found."""
    layers = [unbridged(part) for part in mlp.parts]
    if has_experts(layers[0]):
        return (
            "its mixture of experts isn't a weighted sum of MLPs whose weights can be read; its experts may be "
            "quantised or adapted, or some may have no neurons"
        )
    if len(layers) == 1:
        layers = [layer.module for layer in weighted_parts(layers[0], "")]
    for layer in map(unbridged, layers):
        if hasattr(layer, "in_features") and linear_map(layer) is None:
            return f"lch_lens can't read the weights of its {type(layer).__module__}.{type(layer).__name__}"
    return (
        "it isn't a plain or gated MLP. On test inputs it does more than two or three linear maps and an "
        "activation, as a norm, a clamp, SoLU or DoRA does"
    )
