"""The anatomy of an MLP, and the test that it is the function that the closed form assumes.

Names and classes only suggest which weight plays which part. A layout is accepted once the MLP's own modules give the
same outputs on small, middling and large inputs. One that scales, clamps, normalises or routes fails that test.

Test inputs can't vouch for code that depends on a position or on outside state, so they are trusted only for the model
libraries' own code. The engine checks anything else against autograd, in every pass.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import permutations, product
from typing import Any
from weakref import WeakKeyDictionary

import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn import functional

from lch_lens.models.sites import Site, home_of, is_hook_point, main_output, unhooked_copy

Activation = Callable[[Tensor], Tensor]

# For MLPs whose activation is a call inside `forward`.
_FUNCTIONS: tuple[Activation, ...] = (
    functional.relu,
    functional.gelu,
    partial(functional.gelu, approximate="tanh"),
    functional.silu,
    torch.tanh,
)
_TEST_SIZES = (1.0, 4.0, 32.0)
_LIBRARIES: tuple[str, ...] = (
    "builtins",
    "transformers.",
    "transformer_lens.",
    "vit_prisma.",
    "timm.",
    "torch.nn.functional",
)
_LIBRARIES += tuple(f"torch.nn.modules.{name}" for name in ("linear", "activation", "dropout", "container"))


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


Layout = tuple[Linear, ...]
"""The maps in the order (pre, out) or (pre, up, out)."""


@dataclass(frozen=True)
class HiddenLayer:
    """The neurons of an MLP that passed the test."""

    pre: Linear
    up: Linear | None
    out: Linear
    activation: Activation
    gelu: str | None
    """The `approximate` of torch's GELU whose slope is the activation's, if there is one."""

    def weights(self) -> MlpWeights:
        """Return the weights as the model holds them now."""
        w_up = None if self.up is None else self.up.read()[0]
        parts: list[Any] = [self.pre.read()[0], w_up, *self.out.read()]
        parts = [part if part is None else part.detach() for part in parts]
        return MlpWeights(*parts)


# For library code, the test's outcome is a function of `Mlp._settings`, so it is kept beside them.
_OUTCOMES: WeakKeyDictionary[nn.Module, tuple[Any, tuple[int, str | None] | None]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Mlp:
    """One MLP of a model, as it is now."""

    layer: int
    start: Site
    end: Site
    parts: Sequence[nn.Module]
    """The modules that make it, when they are called in a row."""
    candidate_layouts: Sequence[Layout] = ()
    holder: nn.Module | None = None
    """The module that holds the activation, unless that is one of the parts."""
    trailing: Sequence[nn.Module] = ()
    """Hook points after the parts that still lie inside the span."""

    @cached_property
    def body(self) -> list[nn.Module]:
        """Every module that is called from the start to the end."""
        return list(dict.fromkeys(module for part in (*self.parts, *self.trailing) for module in part.modules()))

    @cached_property
    def is_library_code(self) -> bool:
        """Whether all that runs inside is the model libraries' own code, hooks aside."""
        held = (value for module in self.body for value in (type(module).forward, *vars(module).values()))
        functions = (value for value in held if callable(value) and not isinstance(value, nn.Module))
        return not any("forward" in vars(module) for module in self.body) and all(map(is_library_code, functions))

    @cached_property
    def hidden(self) -> HiddenLayer | None:
        """The neurons; None unless the MLP is plain or gated."""
        # The first layout is the order in which the maps were made, so its first one reads the MLP's input.
        widths = [len(layout[0].read()[0]) for layout in self.candidate_layouts]
        fitting = (layout for layout, width in zip(self.candidate_layouts, widths, strict=True) if width == widths[0])
        layouts = list(filter(_shapes_fit, fitting))
        guesses = list(product(layouts, map(_without_side_effects, self._activations()))) if layouts else []
        if not guesses:
            return None
        settings = self._settings(layouts[0])
        known, outcome = _OUTCOMES.get(self.parts[0], (None, None))
        if settings is None or settings != known:
            # A mode, such as the one that softens ReLU, is no part of the model.
            with torch.inference_mode(False), torch.no_grad(), torch._C.DisableTorchFunction():
                outcome = _first_that_reproduces(self.parts, guesses)
            _OUTCOMES[self.parts[0]] = (settings, outcome)
        if outcome is None:
            return None
        (pre, *up, out), activation = guesses[outcome[0]]
        return HiddenLayer(pre, up[0] if up else None, out, activation, outcome[1])

    def _activations(self) -> list[Activation]:
        modules = self.parts[1:-1] if self.holder is None else self.holder.children()
        modules = [m for m in modules if next(m.parameters(), None) is None and not is_hook_point(m)]
        held: list[Activation] = [partial(type(module).forward, module) for module in modules]
        if self.holder is None:
            return held
        named = (value for name, value in vars(self.holder).items() if "act" in name and callable(value))
        return [*held, *named, *_FUNCTIONS]

    def _settings(self, layout: Layout) -> Any:
        """Return all that the test's outcome depends on, or None if that can't be listed."""
        held = {t for m in self.body for t in (*m._parameters.values(), *m._buffers.values()) if t is not None}
        own = [tensor for linear in layout for tensor in linear.read() if tensor is not None]
        if not self.is_library_code or sum(t.numel() for t in held) > sum(t.numel() for t in own):
            return None
        settings: list[Any] = [own[0].dtype, own[0].is_meta, *(type(module).forward for module in self.body)]
        for name, value in (item for module in self.body for item in vars(module).items()):
            if isinstance(value, int | float | str) and not name.startswith(("_fired", "_suppress")):
                settings.append((name, value))
            elif callable(value):
                settings.append((name, id(value)))
        return settings


def is_library_code(function: Any) -> bool:
    """Return whether a function is part of a model library."""
    return home_of(function).startswith(_LIBRARIES)


def reader_of(module: Any) -> Callable[[], tuple[Tensor, Tensor | None]] | None:
    """Return a reader of the module's weights, if it is a linear layer and nothing more."""
    is_conv1d = (type(module).__module__, type(module).__name__) == ("transformers.pytorch_utils", "Conv1D")
    if not (type(module) is nn.Linear or is_conv1d):
        return None
    if type(module.weight) not in (nn.Parameter, Tensor) or not module.weight.is_floating_point():
        return None
    return lambda: (module.weight if is_conv1d else module.weight.T, module.bias)


def candidate_layouts(linears: Sequence[tuple[nn.Module, str]]) -> list[Layout]:
    """Return every way to take two or three linear modules as an MLP's maps."""
    parts: list[Any] = [(module, name, reader_of(module)) for module, name in linears]
    if len(parts) not in (2, 3) or not all(read for *_, read in parts):
        return []
    sides: list[Any] = ["output"] * (len(parts) - 1) + ["input"]
    return [
        tuple(
            Linear(Site(name, module, side, tokenwise=True), read)
            for (module, name, read), side in zip(order, sides, strict=True)
        )
        for order in permutations(parts)
    ]


def takes_residual(module: nn.Module) -> bool:
    """Return whether a layer goes on to add the residual stream, as Bloom's do."""
    return "residual" in inspect.signature(type(getattr(module, "original_component", module)).forward).parameters


def _shapes_fit(layout: Layout) -> bool:
    *feeding, out = (linear.read()[0].shape for linear in layout)
    return len(set(feeding)) == 1 and feeding[0][1] == out[0]


def _without_side_effects(activation: Activation) -> Activation:
    if any(getattr(module, "inplace", False) for module in getattr(activation, "args", ())):
        return lambda pre: activation(pre.clone())
    return activation


def _first_that_reproduces(
    parts: Sequence[nn.Module], guesses: Sequence[tuple[Layout, Activation]]
) -> tuple[int, str | None] | None:
    twins = list(map(unhooked_copy, parts))
    for twin in twins:
        own = list(inspect.signature(type(getattr(twin, "original_component", twin)).forward).parameters.values())[2:]
        if any(p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD and p.name != "residual" for p in own):
            return None
        for module in twin.modules():
            vars(module).pop("forward", None)  # A patch calls the original, whose hooks would hear of the test.
    w_first = guesses[0][0][0].read()[0]
    x = torch.randn(1, len(_TEST_SIZES), len(w_first), generator=torch.Generator().manual_seed(0)).to(w_first)
    size = (x @ w_first).float().square().mean(-1, keepdim=True).sqrt()
    x = (x * torch.tensor(_TEST_SIZES).to(size)[:, None] / size.where(size > 0, 1)).to(w_first)
    actual: Any = x.clone()
    for twin in twins:
        actual = main_output(twin(actual, *[torch.zeros_like(x)] * takes_residual(twin)))
    for index, (layout, activation) in enumerate(guesses):
        if _gives(actual, x, layout, activation):
            return index, _matching_gelu(activation)
    return None


def _gives(actual: Tensor, x: Float[Tensor, "1 size d_in"], layout: Layout, activation: Activation) -> bool:
    def apply(linear: Linear, x: Tensor) -> Tensor:
        weight, bias = linear.read()
        return functional.linear(x, weight.T, bias)

    pre = apply(layout[0], x)
    # The neurons are shuffled among the rows, so that an activation which mixes them can't pass.
    post = activation(rearrange(pre, "1 size neuron -> neuron size").reshape(pre.shape))
    if post.shape != pre.shape:
        return False
    post = rearrange(post.flatten(), "(neuron size) -> 1 size neuron", size=len(_TEST_SIZES))
    expected = apply(layout[-1], post * apply(layout[1], x) if len(layout) == 3 else post).float()
    if actual.shape != expected.shape:
        return False
    agrees = (actual - expected).norm(dim=-1) <= tolerance(x.dtype) * expected.norm(dim=-1)
    overflows = ~(expected.isfinite().all(dim=-1) | actual.isfinite().all(dim=-1))  # As large inputs do in float16.
    return bool((agrees | overflows).all() and not overflows[0, 0])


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
