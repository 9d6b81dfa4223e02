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
from functools import cache, cached_property, partial
from itertools import product
from typing import Any
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn import functional

from lch_lens.models.call_checks import check_deterministic
from lch_lens.models.hook_inspection import is_hook_point, is_library_code, own_forward
from lch_lens.models.parts.mlp_layouts import Layout, Linear, candidate_layouts, takes_residual, weighted_parts
from lch_lens.models.parts.sites import Site, main_output
from lch_lens.models.parts.weights import LinearMap, like_weights, linear_map
from lch_lens.models.rounding import tolerance
from lch_lens.models.unhooked_calls import unhooked_copy

ActivationFunction = Callable[[Tensor], Tensor]

# For MLPs whose activation is a call inside `forward`.
_FUNCTIONS: tuple[ActivationFunction, ...] = (
    functional.relu,
    functional.gelu,
    partial(functional.gelu, approximate="tanh"),
    functional.silu,
    torch.tanh,
)
_TEST_SIZES = (1.0, 4.0, 32.0)


@dataclass(frozen=True)
class MlpWeights:
    """``(activation(x w_pre + ...) * (x w_up + ...)) w_out + b_out``; a plain MLP has no `w_up`."""

    w_pre: Float[Tensor, "d_in neuron"]
    w_up: Float[Tensor, "d_in neuron"] | None
    w_out: Float[Tensor, "neuron d_out"]
    b_out: Float[Tensor, " d_out"] | None


@dataclass(frozen=True)
class HiddenLayer:
    """The neurons of an MLP that passed the test."""

    pre: Linear
    up: Linear | None
    out: Linear
    activation: ActivationFunction
    gelu: str | None
    """The `approximate` of torch's GELU whose slope is the activation's, if there is one."""

    dtype: torch.dtype

    @property
    def width(self) -> int:
        """The number of neurons."""
        return self.out.map.shape[0]

    @property
    def is_quantised(self) -> bool:
        """Whether the MLP's own products are coarser than its dtype."""
        return any(linear.map.is_quantised for linear in (self.pre, self.up, self.out) if linear is not None)

    def weights(self) -> MlpWeights:
        """Return the weights as the model holds them now."""
        w_up = None if self.up is None else self.up.map.read()[0]
        parts: list[Any] = [self.pre.map.read()[0], w_up, *self.out.map.read()]
        parts = [part if part is None else part.detach() for part in parts]
        return MlpWeights(*(part.to(self.dtype) if part is not None and self.is_quantised else part for part in parts))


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
        return all(own_forward(module) is None for module in self.body) and all(map(is_library_code, functions))

    @cached_property
    def hidden(self) -> HiddenLayer | None:
        """The neurons; None unless the MLP is plain or gated."""
        # The first layout is the order in which the maps were made, so its first one reads the MLP's input.
        widths = [layout[0].map.shape[0] for layout in self.candidate_layouts]
        fitting = (layout for layout, width in zip(self.candidate_layouts, widths, strict=True) if width == widths[0])
        layouts = list(filter(_shapes_fit, fitting))
        guesses = list(product(layouts, map(_without_side_effects, self._activations()))) if layouts else []
        if not guesses:
            return None
        check_deterministic(self.body)
        like = like_weights(self.parts[0])
        if layouts[0][0].map.is_quantised:
            like = like.new_empty(0, device=next(self.parts[0].parameters()).device)
        settings = self._settings(layouts[0], like)
        known, outcome = _OUTCOMES.get(self.parts[0], (None, None))
        if settings is None or settings != known:
            # A mode, such as the one that softens ReLU, is no part of the model.
            with torch.inference_mode(False), torch.no_grad(), torch._C.DisableTorchFunction():
                outcome = _first_that_reproduces(self.parts, guesses, like)
            _OUTCOMES[self.parts[0]] = (settings, outcome)
        if outcome is None:
            return None
        (pre, *up, out), activation = guesses[outcome[0]]
        return HiddenLayer(pre, up[0] if up else None, out, activation, outcome[1], like.dtype)

    def _activations(self) -> list[ActivationFunction]:
        modules = self.parts[1:-1] if self.holder is None else self.holder.children()
        modules = [m for m in modules if next(m.parameters(), None) is None and not is_hook_point(m)]
        held: list[ActivationFunction] = [partial(type(module).forward, module) for module in modules]
        if self.holder is None:
            return held
        named = (value for name, value in vars(self.holder).items() if "act" in name and callable(value))
        return [*held, *named, *_FUNCTIONS]

    def _settings(self, layout: Layout, like: Tensor) -> Any:
        """Return all that the test's outcome depends on, or None if that can't be listed."""
        held = {t for m in self.body for t in (*m._parameters.values(), *m._buffers.values()) if t is not None}
        maps = sum((linear.map.shape[0] + 1) * linear.map.shape[1] for linear in layout)
        n_matrices = len({(linear.site.module, linear.site.side) for linear in layout})
        if not self.is_library_code or sum(t.numel() for t in held) > maps or len(held) > 2 * n_matrices:
            return None
        if any(t.ndim < 2 and not name.startswith(("bias", "b_")) for m in self.body for name, t in _tensors(m)):
            return None
        settings: list[Any] = [like.dtype, like.is_meta, *(type(module).forward for module in self.body)]
        for name, value in (item for module in self.body for item in vars(module).items()):
            if isinstance(value, int | float | str) and not name.startswith(("_fired", "_suppress")):
                settings.append((name, value))
            elif callable(value):
                settings.append((name, id(value)))
        return settings


def _tensors(module: nn.Module) -> list[tuple[str, Tensor]]:
    return [(name, t) for name, t in (*module._parameters.items(), *module._buffers.items()) if t is not None]


def hidden_layer_of(module: nn.Module, path: str) -> HiddenLayer | None:
    """Return the neurons of a module that is a plain or gated MLP."""
    ends = Site(path, module, "input"), Site(path, module)
    return Mlp(0, *ends, [module], candidate_layouts(weighted_parts(module, path)), module).hidden


def why_no_neurons(mlp: Mlp) -> str:
    """Return a clause that says why an MLP's neurons aren't known."""
    inner = [getattr(part, "original_component", part) for part in mlp.parts]
    if "experts" in inner[0]._modules:
        return (
            "its mixture of experts isn't a weighted sum of gated experts with ordinary weights; it may have a shared "
            "expert, or quantised ones"
        )
    layers = [(part, "") for part in inner] if len(inner) > 1 else weighted_parts(inner[0], "")
    for module in (getattr(module, "original_component", module) for module, _ in layers):
        if hasattr(module, "in_features") and linear_map(module) is None:
            return f"lch_lens can't read the weights of its {type(module).__module__}.{type(module).__name__}"
    return (
        "it isn't a plain or gated MLP. On test inputs it does more than two or three linear maps and an "
        "activation, as a norm, a clamp, SoLU or DoRA does"
    )


def _shapes_fit(layout: Layout) -> bool:
    *feeding, out = (linear.map.shape for linear in layout)
    return len(set(feeding)) == 1 and feeding[0][1] == out[0]


def _without_side_effects(activation: ActivationFunction) -> ActivationFunction:
    if any(getattr(module, "inplace", False) for module in getattr(activation, "args", ())):
        return lambda pre: activation(pre.clone())
    return activation


def _first_that_reproduces(
    parts: Sequence[nn.Module], guesses: Sequence[tuple[Layout, ActivationFunction]], like: Tensor
) -> tuple[int, str | None] | None:
    twins = list(map(unhooked_copy, parts))
    for twin in twins:
        own = list(inspect.signature(type(getattr(twin, "original_component", twin)).forward).parameters.values())[2:]
        if any(p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD and p.name != "residual" for p in own):
            return None

    @cache
    def read(own: LinearMap) -> list[Any]:
        return [part if part is None else part.to(like.dtype) for part in own.read()]

    w_first = read(guesses[0][0][0].map)[0]
    x = torch.randn(1, len(_TEST_SIZES), len(w_first), generator=torch.Generator().manual_seed(0), device="cpu").to(
        w_first
    )
    size = (x @ w_first).float().square().mean(-1, keepdim=True).sqrt()
    x = (x * torch.tensor(_TEST_SIZES, device="cpu").to(size)[:, None] / size.where(size > 0, 1)).to(w_first)
    actual: Any = x.clone()
    for twin in twins:
        actual = main_output(twin(actual, *[torch.zeros_like(x)] * takes_residual(twin)))
    for index, (layout, activation) in enumerate(guesses):
        if _gives(actual, x, layout, activation, read):
            return index, _matching_gelu(activation)
    return None


def _gives(
    actual: Tensor, x: Float[Tensor, "1 size d_in"], layout: Layout, activation: ActivationFunction, read: Any
) -> bool:
    def apply(linear: Linear, x: Tensor) -> Tensor:
        weight, bias = read(linear.map)
        return functional.linear(x, weight.T, bias)

    pre = apply(layout[0], x)
    # The neurons are shuffled among the rows, so that an activation which mixes them can't pass.
    # Not by einops: its first use imports a part of torch 2.6 that fails while function modes are off.
    post = activation(pre[0].T.reshape(pre.shape))
    if post.shape != pre.shape:
        return False
    post = post.reshape(-1, len(_TEST_SIZES)).T[None]
    expected = apply(layout[-1], post * apply(layout[1], x) if len(layout) == 3 else post).float()
    if actual.shape != expected.shape:
        return False
    # An 8-bit layer rounds its input too, and LoRA adds two products that are rounded apart.
    allowed = max(tolerance(x.dtype) * (4 if linear.map.is_adapted else 1) for linear in layout)
    allowed = 0.1 if any(linear.map.is_quantised for linear in layout) else allowed
    agrees = (actual - expected).norm(dim=-1) <= allowed * expected.norm(dim=-1)
    overflows = ~(expected.isfinite().all(dim=-1) & actual.isfinite().all(dim=-1))  # As large inputs do in float16.
    return bool((agrees | overflows).all() and not overflows[0, 0])


def _matching_gelu(activation: ActivationFunction) -> str | None:
    """GPT-2 spells GELU out in eight operations; torch has its slope in one, at a sixth of the cost."""

    def slope(function: ActivationFunction) -> Tensor:
        with torch.enable_grad():
            grid = torch.linspace(-40, 40, 1601, dtype=torch.float64, device="cpu", requires_grad=True)
            return torch.autograd.grad(function(grid).sum(), grid)[0]

    own = slope(activation)
    for form in ("none", "tanh"):
        if torch.allclose(own, slope(partial(functional.gelu, approximate=form)), rtol=0, atol=1e-7):
            return form
    return None
