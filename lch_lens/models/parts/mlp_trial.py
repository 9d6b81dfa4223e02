"""The trial that shows an MLP to be the function that the closed form of its centroid assumes.

Names and classes only suggest which weight plays which part. So each guess, a layout with an activation function, is
computed by hand on a small, a middling and a large input, and compared with what the MLP's own modules give. The first
guess that agrees is accepted. An MLP that also scales, clamps, normalises or routes agrees with none.

Test inputs can't vouch for code that depends on a position or on outside state, so the trial is trusted only for the
model libraries' own code. The engine checks anything else against autograd, in every pass.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import NamedTuple, cast
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn import functional

from lch_lens.models.bridge_components import unbridged
from lch_lens.models.parts.mlp_layouts import Layout, Linear, takes_residual
from lch_lens.models.parts.sites import Site, main_output
from lch_lens.models.parts.unhooked_calls import unhooked_copy
from lch_lens.models.parts.weights import LinearMap, Weights
from lch_lens.models.rounding import tolerance

ActivationFunction = Callable[[Tensor], Tensor]

_TEST_SIZES = (1.0, 4.0, 32.0)
"""The root mean square of the pre-activations on each test input. A clamp shows only on the large one."""
_QUANTISED_TOLERANCE = 0.1
"""The relative error allowed in a quantised MLP. An 8-bit layer rounds its input as well as its weights."""
_ADAPTER_SLACK = 4
"""How many times the usual rounding is allowed under LoRA, which adds two products that were rounded separately."""
PER_CALL_FLAGS = ("_fired", "_suppress")
"""Prefixes of the attributes in which a bridge tracks its hooks during a call. They don't change the function."""


class Guess(NamedTuple):
    """One function that an MLP might compute."""

    layout: Layout
    activation: ActivationFunction


class Match(NamedTuple):
    """The outcome of a trial that succeeded. It holds no module, so remembering it keeps no model alive."""

    guess_index: int
    gelu: str | None
    """If the guess's activation is a GELU: torch's name for its form, "none" or "tanh"."""
    is_conclusive: bool
    """False if the neurons added nothing to the output, as under a zeroed weight. Then a wrong guess agrees too."""


class _PastTrial(NamedTuple):
    """The last trial of one MLP."""

    settings: list[object] | None
    """What the outcome depended on, from `trial_settings`."""
    match: Match | None


_PAST_TRIALS: WeakKeyDictionary[nn.Module, _PastTrial] = WeakKeyDictionary()
"""By each MLP's first module. A trial runs the MLP, which is too slow to repeat in every public call."""


def matching_guess(
    parts: Sequence[nn.Module], guesses: Sequence[Guess], template: Tensor, settings: list[object] | None
) -> Match | None:
    """Return which guess at an MLP's form reproduces it on test inputs, or None. The closed form relies on this.

    Args:
        parts: The modules that make the MLP, when they are called one after another.
        template: An empty tensor in the dtype that the MLP computes in.
        settings: From `trial_settings`. If they are those of this MLP's last trial, that trial's outcome is reused.
    """
    past = _PAST_TRIALS.get(parts[0])
    if settings is not None and past is not None and past.settings == settings:
        return past.match
    # A function mode, such as the one that softens ReLU, is no part of the model.
    with torch.inference_mode(False), torch.no_grad(), torch._C.DisableTorchFunction():
        match = _run_trial(parts, guesses, template.dtype)
    if match is None or match.is_conclusive:  # Any guess fits a zeroed weight, which the user may restore later.
        _PAST_TRIALS[parts[0]] = _PastTrial(settings, match)
    return match


def trial_settings(body: Sequence[nn.Module], layout: Layout, template: Tensor) -> list[object] | None:
    """Return a cache key for testing an MLP's form: its dtype, and its modules' code, numbers, strings and functions.

    Its linear maps' values are left out, and so is whatever a config or another object holds. Returns None, for "test
    every time", if the MLP holds any other tensor, as a new value in that could change its form unnoticed.
    """
    if _holds_other_tensors(body, layout):
        return None
    settings: list[object] = [template.dtype, template.is_meta]
    settings += [type(module).forward for module in body]
    for module in body:
        for name, value in vars(module).items():
            if isinstance(value, int | float | str) and not name.startswith(PER_CALL_FLAGS):
                settings.append((name, value))
            elif callable(value):
                settings.append((name, id(value)))
    return settings


def _holds_other_tensors(body: Sequence[nn.Module], layout: Layout) -> bool:
    """Return whether an MLP holds a tensor besides weights and biases, such as a scale, that may alter its form."""
    named_tensors = [
        (name, tensor)
        for module in body
        for name, tensor in (*module._parameters.items(), *module._buffers.items())
        if tensor is not None
    ]
    if any(tensor.ndim < 2 and not name.startswith(("bias", "b_")) for name, tensor in named_tensors):
        return True
    tensors = {tensor for _, tensor in named_tensors}
    shapes = [linear.map.shape for linear in layout.linears]
    most_entries = sum((d_in + 1) * d_out for d_in, d_out in shapes)  # A weight and a bias for each map.
    n_layers = len({(linear.site.module, linear.site.side) for linear in layout.linears})  # Fused maps share one.
    return sum(tensor.numel() for tensor in tensors) > most_entries or len(tensors) > 2 * n_layers


def _run_trial(parts: Sequence[nn.Module], guesses: Sequence[Guess], dtype: torch.dtype) -> Match | None:
    """Run an MLP's modules on the test inputs, without their hooks, and return the first guess that gives the same."""
    copies = [unhooked_copy(part) for part in parts]
    if any(_needs_other_arguments(part) for part in copies):
        return None

    @cache
    def weights_of(linear: LinearMap) -> Weights:
        """Read a map once for all guesses, since reading may dequantise it or fetch it from disk."""
        weight, bias = linear.read()
        return weight.to(dtype), None if bias is None else bias.to(dtype)

    w_pre, _ = weights_of(guesses[0].layout.pre.map)
    inputs = _test_inputs(w_pre)
    actual = _output_of(copies, inputs)
    for index, guess in enumerate(guesses):
        expected = _output_of_guess(guess, inputs, weights_of)
        allowed_error = _allowed_error(guess.layout, inputs.dtype)
        if expected is not None and _outputs_agree(actual, expected, allowed_error):
            _, b_out = weights_of(guess.layout.out.map)
            bias_alone = torch.zeros_like(expected) if b_out is None else b_out.float().expand_as(expected)
            is_conclusive = not _outputs_agree(actual, bias_alone, allowed_error)
            return Match(index, _matching_gelu(guess.activation), is_conclusive)
    return None


def has_one_hidden_layer(module: nn.Module, layout: Layout, dtype: torch.dtype) -> bool:
    """Return whether, on test inputs, a layout's first maps read an MLP's input and its last map gives the output.

    Whatever happens in between, such as a norm or a learned activation, the last map's inputs are then its neurons.
    """
    copy = unhooked_copy(module)
    originals = dict(module.named_modules(remove_duplicate=False))
    copy_of = {originals[path]: part for path, part in copy.named_modules(remove_duplicate=False)}
    if _needs_other_arguments(copy) or any(linear.site.module not in copy_of for linear in layout.linears):
        return False
    seen: dict[Site, Tensor] = {}

    def keep(site: Site, _: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> None:
        seen[site] = (args[0] if site.side == "input" else output).clone()

    def agrees(linear: Linear, inputs: Tensor, actual: Tensor) -> bool:
        weight, bias = linear.map.read()
        expected = functional.linear(inputs, weight.T.to(inputs), None if bias is None else bias.to(inputs))
        return _outputs_agree(actual, expected.float(), _allowed_error(layout, dtype))

    for linear in layout.linears:
        copy_of[linear.site.module].register_forward_hook(partial(keep, linear.site))
    with torch.inference_mode(False), torch.no_grad(), torch._C.DisableTorchFunction():
        inputs = _test_inputs(layout.pre.map.weight().to(dtype))
        output = _output_of([copy], inputs)
        if any(linear.site not in seen for linear in layout.linears):
            return False
        *feeding, out = layout.linears
        read_input = all(agrees(linear, inputs, linear.entries_of(seen[linear.site])) for linear in feeding)
        return read_input and agrees(out, seen[out.site], output)


def _output_of(parts: Sequence[nn.Module], inputs: Float[Tensor, "1 size d_in"]) -> Float[Tensor, "1 size d_out"]:
    """Return what an MLP's modules give when they are called one after another, with a residual stream of zero."""
    output = inputs.clone()
    for part in parts:
        residual = [torch.zeros_like(inputs)] if takes_residual(part) else []
        output = cast(Tensor, main_output(part(output, *residual)))
    return output


def _needs_other_arguments(module: nn.Module) -> bool:
    """Return whether a module requires more than its input and the residual stream, and so can't be tested alone."""
    parameters = list(inspect.signature(type(unbridged(module)).forward).parameters.values())
    for parameter in parameters[2:]:  # After `self` and the input.
        is_required = parameter.default is parameter.empty and parameter.kind is parameter.POSITIONAL_OR_KEYWORD
        if is_required and parameter.name != "residual":
            return True
    return False


def _test_inputs(w_pre: Float[Tensor, "d_in neuron"]) -> Float[Tensor, "1 size d_in"]:
    """Return fixed random test inputs for an MLP, with small, middling and large pre-activations, to show a clamp."""
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(1, len(_TEST_SIZES), len(w_pre), generator=generator, device="cpu").to(w_pre)
    sizes = (inputs @ w_pre).float().square().mean(-1, keepdim=True).sqrt()
    wanted_sizes = torch.tensor(_TEST_SIZES, device="cpu").to(sizes)[:, None]
    return (inputs * wanted_sizes / sizes.where(sizes > 0, 1)).to(w_pre)


def _output_of_guess(
    guess: Guess, inputs: Float[Tensor, "1 size d_in"], weights_of: Callable[[LinearMap], Weights]
) -> Float[Tensor, "1 size d_out"] | None:
    """Return an MLP's output under one guess at its maps' roles and its activation; None if that changes the shape."""

    def apply(linear: Linear, tensor: Tensor) -> Tensor:
        weight, bias = weights_of(linear.map)
        return functional.linear(tensor, weight.T, bias)

    layout = guess.layout
    pre = apply(layout.pre, inputs)
    # The neurons are shuffled among the rows and back, so that an activation which mixes them, as SoLU does, fails.
    # Not by einops: its first use imports a part of torch 2.6 that fails while function modes are off.
    shuffled_post = guess.activation(pre[0].T.reshape(pre.shape))
    if shuffled_post.shape != pre.shape:
        return None
    post = shuffled_post.reshape(-1, len(_TEST_SIZES)).T[None]
    if layout.up is not None:
        post = post * apply(layout.up, inputs)
    return apply(layout.out, post).float()


def _allowed_error(layout: Layout, dtype: torch.dtype) -> float:
    """Return how far, as a share, rounding may put an MLP's real output from one that is computed from its weights."""
    if any(linear.map.is_quantised for linear in layout.linears):
        return _QUANTISED_TOLERANCE
    if any(linear.map.is_adapted for linear in layout.linears):
        return _ADAPTER_SLACK * tolerance(dtype)
    return tolerance(dtype)


def _outputs_agree(
    actual: Float[Tensor, "1 size d_out"], expected: Float[Tensor, "1 size d_out"], allowed_error: float
) -> bool:
    """Return whether an MLP's real output and that of a guess at its form agree on each test input.

    The larger inputs may overflow in float16, and are then excused. The smallest must give a finite output.
    """
    if actual.shape != expected.shape:
        return False
    agrees = (actual - expected).norm(dim=-1) <= allowed_error * expected.norm(dim=-1)
    overflows = ~(expected.isfinite().all(dim=-1) & actual.isfinite().all(dim=-1))
    return bool((agrees | overflows).all() and not overflows[0, 0])


def _matching_gelu(activation: ActivationFunction) -> str | None:
    """Return the form of torch's GELU, "none" or "tanh", that has the same slope as an activation; or else None.

    GPT-2 spells GELU out in eight operations. Torch computes the slope in one, at a sixth of the cost.
    """

    def slope_on_grid(function: ActivationFunction) -> Float[Tensor, " point"]:
        with torch.enable_grad():
            grid = torch.linspace(-40, 40, 1601, dtype=torch.float64, device="cpu", requires_grad=True)
            return torch.autograd.grad(function(grid).sum(), grid)[0]

    slope = slope_on_grid(activation)
    for form in ("none", "tanh"):
        gelu_slope = slope_on_grid(partial(functional.gelu, approximate=form))
        if torch.allclose(slope, gelu_slope, rtol=0, atol=1e-7):
            return form
    return None
