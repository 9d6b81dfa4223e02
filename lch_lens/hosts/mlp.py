"""The anatomy of an MLP, and the proof that it is the function the closed form assumes.

Names and classes only suggest which weight plays which part. A reading is accepted once the model's
own module gives the same outputs on small, middling and large inputs. An MLP that scales, clamps,
normalises or routes fails that test, and autograd serves it instead.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import permutations, product
from typing import Any
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn import functional

from lch_lens.hosts.sites import Site, main_output, unhooked

Activation = Callable[[Tensor], Tensor]

# For hand-written MLPs, whose activation is a call inside `forward`.
_FUNCTIONS: tuple[Activation, ...] = (
    functional.relu,
    functional.gelu,
    partial(functional.gelu, approximate="tanh"),
    functional.silu,
    torch.tanh,
)
_PROBE_SIZES = (1.0, 4.0, 32.0)


@dataclass(frozen=True)
class MlpWeights:
    """``(activation(x w_pre + ...) * (x w_up + ...)) w_out + b_out``; a plain MLP has no `w_up`."""

    w_pre: Float[Tensor, "d_in neuron"]
    w_up: Float[Tensor, "d_in neuron"] | None
    w_out: Float[Tensor, "neuron d_out"]
    b_out: Float[Tensor, " d_out"] | None


@dataclass(frozen=True)
class Linear:
    """One linear map of an MLP."""

    site: Site
    """Its side that faces the neurons: the output of a map that feeds them, the input of the last."""
    read: Callable[[], tuple[Tensor, Tensor | None]]
    """Returns today's ``[in, out]`` weight and the bias."""


@dataclass(frozen=True)
class Neurons:
    """The hidden layer of an MLP that passed the test."""

    pre: Linear
    up: Linear | None
    out: Linear
    activation: Activation
    gelu: str | None
    """The `approximate` of torch's GELU whose slope is the activation's, if there is one."""

    def weights(self) -> MlpWeights:
        """Return the weights as the model holds them now."""
        w_out, b_out = self.out.read()
        return MlpWeights(
            self.pre.read()[0].detach(),
            None if self.up is None else self.up.read()[0].detach(),
            w_out.detach(),
            None if b_out is None else b_out.detach(),
        )


@dataclass(frozen=True)
class Mlp:
    """One MLP of a model."""

    layer: int
    start: Site
    end: Site
    body: Sequence[nn.Module]
    """Every module that is called from the start to the end."""
    neurons: Neurons | None
    """None unless the MLP is plain or gated."""


def reader_of(module: nn.Module | None) -> Callable[[], tuple[Tensor, Tensor | None]] | None:
    """Return a reader of the module's weights, if it is a linear layer and nothing more."""
    name = type(module).__name__
    is_conv1d = name == "Conv1D" and type(module).__module__ == "transformers.pytorch_utils"
    if module is None or not (type(module) is nn.Linear or is_conv1d) or "forward" in vars(module):
        return None
    linear: Any = module
    if type(linear.weight) not in (nn.Parameter, Tensor) or not linear.weight.is_floating_point():
        return None
    return lambda: (linear.weight if is_conv1d else linear.weight.T, linear.bias)


def activations_in(module: nn.Module) -> list[Activation]:
    """Return whatever the module holds that could be its activation function."""
    held = [child.forward for child in module.children() if next(child.parameters(), None) is None]
    held += [value for name, value in vars(module).items() if "act" in name and callable(value)]
    return [*held, *_FUNCTIONS]


def without_side_effects(activation: Activation) -> Activation:
    """Return the activation in a form that leaves its input as it was."""
    if getattr(getattr(activation, "__self__", None), "inplace", False):
        return lambda pre: activation(pre.clone())
    return activation


def readings(linears: Sequence[tuple[nn.Module, str]]) -> list[tuple[Linear, ...]]:
    """Return every way to cast two or three linear modules as (pre, out) or (pre, up, out)."""
    readers = [reader_of(module) for module, _ in linears]
    if len(linears) not in (2, 3) or None in readers:
        return []
    parts: list[Any] = list(zip(linears, readers, strict=True))
    return [
        tuple(
            Linear(Site(name, module, "input" if part is order[-1] else "output"), read)
            for part in order
            for (module, name), read in [part]
        )
        for order in permutations(parts)
    ]


# What the test found for each module: (its state then, which reading and activation passed, which GELU).
_VERDICTS: WeakKeyDictionary[nn.Module, tuple[Any, tuple[int, str | None] | None]] = WeakKeyDictionary()


def find_neurons(
    parts: Sequence[nn.Module], casts: Sequence[tuple[Linear, ...]], activations: Iterable[Activation]
) -> Neurons | None:
    """Return the first of `casts` and `activations` that reproduces calling `parts` in a row."""
    guesses = list(product(casts, map(without_side_effects, activations)))
    if not guesses:
        return None
    state = _state(parts, casts[0])
    known_state, verdict = _VERDICTS.get(parts[0], (None, None))
    if state is None or state != known_state:
        with torch.inference_mode(False), torch.no_grad():
            verdict = _test(parts, guesses)
        _VERDICTS[parts[0]] = (state, verdict)
    if verdict is None:
        return None
    (pre, *up, out), activation = guesses[verdict[0]]
    return Neurons(pre, up[0] if up else None, out, activation, verdict[1])


def _state(parts: Sequence[nn.Module], linears: Sequence[Linear]) -> Any:
    """Return all that a verdict depends on, or None if that includes the values of tensors."""
    modules = [module for part in parts for module in part.modules()]
    held = [t for m in modules for t in (*m._parameters.values(), *m._buffers.values()) if t is not None]
    own = [tensor for linear in linears for tensor in linear.read() if tensor is not None]
    if sum(t.numel() for t in held) > sum(t.numel() for t in own):
        return None
    # While `soft_centroids` runs, ReLU is another function, and this is what shows it.
    state: list[Any] = [own[0].dtype, own[0].is_meta, torch.tensor([-1e-6, -1.0], device="cpu").relu().tolist()]
    for module in modules:
        state.append((type(module), type(module).forward))
        for name, value in vars(module).items():
            if isinstance(value, int | float | str) and not name.startswith(("_fired", "_suppress")):
                state.append((name, value))
            elif callable(value):
                state.append((name, id(value)))
    return state


def _test(
    parts: Sequence[nn.Module], guesses: Sequence[tuple[tuple[Linear, ...], Activation]]
) -> tuple[int, str | None] | None:
    for index, (linears, activation) in enumerate(guesses):
        try:
            if _reproduces(parts, linears, activation):
                return index, _matching_gelu(activation)
        except (RuntimeError, TypeError, ValueError, IndexError):
            continue  # A wrong guess: its shapes don't fit, or it isn't an activation.
    return None


def _reproduces(parts: Sequence[nn.Module], linears: Sequence[Linear], activation: Activation) -> bool:
    def apply(linear: Linear, x: Tensor) -> Tensor:
        weight, bias = linear.read()
        return functional.linear(x, weight.T, bias)

    w_pre = linears[0].read()[0]
    x = torch.randn(1, len(_PROBE_SIZES), len(w_pre), generator=torch.Generator().manual_seed(0)).to(w_pre)
    size = (x @ w_pre).float().square().mean(-1, keepdim=True).sqrt()
    x = (x * torch.tensor(_PROBE_SIZES).to(size)[:, None] / size.where(size > 0, 1)).to(w_pre)

    pre = apply(linears[0], x)
    # One neuron a row, so that an activation which mixes neurons can't pass.
    post = activation(pre.reshape(-1, 1)).view_as(pre)
    expected = apply(linears[-1], post * apply(linears[1], x) if len(linears) == 3 else post)

    actual: Any = x.clone()
    for part in parts:
        takes_residual = "residual" in inspect.signature(getattr(part, "original_component", part).forward).parameters
        with unhooked(part):
            actual = main_output(part.forward(actual, *[torch.zeros_like(expected)] * takes_residual))
    error = (actual - expected).float().norm(dim=-1)
    return bool((error <= tolerance(w_pre.dtype) * expected.float().norm(dim=-1)).all())


def _matching_gelu(activation: Activation) -> str | None:
    """GPT-2 spells GELU out in eight operations; torch has its slope in one, at a sixth of the cost."""

    def slope(function: Activation) -> Tensor:
        with torch.enable_grad():
            grid = torch.linspace(-40, 40, 1601, dtype=torch.float64, device="cpu", requires_grad=True)
            return torch.autograd.grad(function(grid).sum(), grid)[0]

    own = slope(activation)
    for form in ("none", "tanh"):
        if torch.allclose(own, slope(partial(functional.gelu, approximate=form)), rtol=0, atol=1e-7):
            return form
    return None


def tolerance(dtype: torch.dtype) -> float:
    """Return the relative size below which a difference is rounding."""
    return max(2 * torch.finfo(dtype).eps, 1e-5)
