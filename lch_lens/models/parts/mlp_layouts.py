"""Layouts: the ways in which a module's linear layers could play the parts of a plain or gated MLP.

A plain MLP computes ``out(activation(pre(x)))``, and a gated one ``out(activation(pre(x)) * up(x))``. Libraries name
and order these layers differently, so the possibilities are listed here, and `mlp_trial.py` finds the right one.
"""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import permutations
from typing import NamedTuple

from torch import Tensor, nn

from lch_lens.models.bridge_components import unbridged
from lch_lens.models.parts.sites import Side, Site
from lch_lens.models.parts.weights import LinearMap, linear_map, unknown_quantised


class Submodule(NamedTuple):
    """A module, and where it is."""

    module: nn.Module
    path: str
    """Its dotted path, as `named_modules` gives it."""


@dataclass(frozen=True)
class Linear:
    """One linear map of an MLP or of an attention layer, and the site at which a pass shows its work."""

    site: Site
    """The map's output. For an MLP's last map it is the input, so that in an MLP each site faces the neurons."""
    map: LinearMap
    part: slice | None = None
    """Its entries on the last axis of the site's tensor, where one module holds two maps. None means all."""

    def entries_of(self, tensor: Tensor) -> Tensor:
        """Return the entries of the site's tensor that belong to this map, and not to one that is fused with it."""
        return tensor if self.part is None else tensor[..., self.part]


@dataclass(frozen=True)
class Layout:
    """One assignment of linear maps to the parts of an MLP."""

    pre: Linear
    """Gives the input of the activation function. In a gated MLP, this is the gate."""
    up: Linear | None
    """Gives the factor that the activation is multiplied by. None in a plain MLP."""
    out: Linear
    """Reads the neurons, and gives the MLP's output."""

    @classmethod
    def in_order(cls, linears: Sequence[Linear]) -> Layout:
        """Give an MLP's linear maps their roles by their order: two are (pre, out), and three are (gate, up, out)."""
        up = linears[1] if len(linears) == 3 else None
        return cls(linears[0], up, linears[-1])

    @property
    def linears(self) -> list[Linear]:
        """The MLP's linear maps: two if it is plain, and three if it is gated."""
        return [linear for linear in (self.pre, self.up, self.out) if linear is not None]

    @property
    def d_in(self) -> int:
        """The width of the MLP's input, if its linear maps have these roles."""
        return self.pre.map.shape[0]

    @property
    def shapes_fit(self) -> bool:
        """Whether the maps' shapes allow these roles: `pre` and `up` are alike, and `out` reads as many neurons."""
        if self.up is not None and self.up.map.shape != self.pre.map.shape:
            return False
        return self.pre.map.shape[1] == self.out.map.shape[0]


def weighted_parts(module: nn.Module, path: str) -> list[Submodule]:
    """Return the layers with weights inside a module, at any depth. `path` is the module's, and starts theirs.

    A layer with an adapter or with quantised weights counts as one, though it has children.
    """
    layers = []
    for name, child in module.named_children():
        child_path = f"{path}.{name}".lstrip(".")
        if child._parameters or linear_map(child) or unknown_quantised([child]):
            layers.append(Submodule(child, child_path))
        else:
            layers += weighted_parts(child, child_path)
    return layers


def candidate_layouts(layers: Sequence[Submodule]) -> list[Layout]:
    """Return every way to give two or three linear layers an MLP's roles (pre, up, out), for test inputs to decide.

    The first has the layers in the order given. The list is empty for any other number, or for unreadable weights.
    Layers without a matrix, such as a norm or an activation with learned parameters, get no role.
    """
    layers = [layer for layer in layers if _has_matrix(layer.module)]
    if len(layers) not in (2, 3):
        return []
    readable = [(layer, linear) for layer in layers if (linear := linear_map(layer.module)) is not None]
    if len(readable) != len(layers):
        return []
    layouts = []
    for *feeding, last in permutations(readable):
        linears = [_linear_at(layer, linear, "output") for layer, linear in feeding]
        layouts.append(Layout.in_order([*linears, _linear_at(*last, "input")]))
    if len(layers) == 2:
        layouts += _fused_layouts(layouts[0].pre, layouts[0].out)
    return layouts


def _has_matrix(layer: nn.Module) -> bool:
    """Return whether a layer holds a matrix, in any format."""
    is_linear = linear_map(layer) is not None or bool(unknown_quantised([layer]))
    return is_linear or any(weight.ndim > 1 for weight in layer.parameters())


def _linear_at(layer: Submodule, linear: LinearMap, side: Side) -> Linear:
    """Return a layer as one map of an MLP. `side` is the side of the layer that faces the neurons."""
    return Linear(Site(layer.path, layer.module, side, tokenwise=True), linear)


def _fused_layouts(fused: Linear, out: Linear) -> list[Layout]:
    """Return the ways to split one layer into a gated MLP's gate and up maps; [] unless it has two columns a neuron.

    Its columns may be two halves or may alternate, and either map may come first.
    """
    n_neurons = out.map.shape[0]
    if fused.map.shape[1] != 2 * n_neurons:
        return []
    halves = (slice(n_neurons), slice(n_neurons, None))
    alternating = (slice(0, None, 2), slice(1, None, 2))
    layouts = []
    for split in (halves, alternating):
        first, second = (Linear(fused.site, fused.map.columns(part), part) for part in split)
        layouts += [Layout(first, second, out), Layout(second, first, out)]
    return layouts


def takes_residual(module: nn.Module) -> bool:
    """Return whether an MLP or an attention layer is passed the residual stream and adds it itself, as Bloom's are."""
    return "residual" in inspect.signature(type(unbridged(module)).forward).parameters
