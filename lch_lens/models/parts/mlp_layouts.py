"""The ways in which linear layers could make an MLP."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import permutations
from typing import Any

from torch import Tensor, nn

from lch_lens.models.parts.sites import Site
from lch_lens.models.parts.weights import LinearMap, linear_map, unknown_quantised


@dataclass(frozen=True)
class Linear:
    """One linear map of an MLP."""

    site: Site
    """Its side that faces the neurons: the output of a map that feeds them, the input of the last."""
    map: LinearMap
    part: Any = ...
    """Its own entries of that tensor, where one module holds two maps."""

    def of(self, tensor: Tensor) -> Tensor:
        """Return its part of the site's tensor."""
        return tensor if self.part is ... else tensor[..., self.part]


Layout = tuple[Linear, ...]
"""The maps in the order (pre, out) or (pre, up, out)."""


def weighted_parts(module: nn.Module, path: str) -> list[tuple[nn.Module, str]]:
    """Return the layers with weights inside a module, and their paths. An adapted layer is one, with all it holds."""
    found = []
    for name, child in module.named_children():
        own = f"{path}.{name}".lstrip(".")
        is_layer = child._parameters or linear_map(child) or unknown_quantised([child])
        found += [(child, own)] if is_layer else weighted_parts(child, own)
    return found


def candidate_layouts(linears: Sequence[tuple[nn.Module, str]]) -> list[Layout]:
    """Return every way to take two or three linear modules as an MLP's maps. The first of two may hold both of a gated
    MLP's, as halves or in turns."""
    parts: list[Any] = [(module, name, linear_map(module)) for module, name in linears]
    if len(parts) not in (2, 3) or not all(own for *_, own in parts):
        return []
    sides: list[Any] = ["output"] * (len(parts) - 1) + ["input"]
    layouts = [
        tuple(
            Linear(Site(name, module, side, tokenwise=True), own)
            for (module, name, own), side in zip(order, sides, strict=True)
        )
        for order in permutations(parts)
    ]
    fused, out = layouts[0][0], layouts[0][-1]
    if len(parts) == 2 and fused.map.shape[1] == 2 * (n := out.map.shape[0]):
        for pair in ((slice(n), slice(n, None)), (slice(0, None, 2), slice(1, None, 2))):
            halves = [Linear(fused.site, fused.map.columns(part), part) for part in pair]
            layouts += [(*halves, out), (*halves[::-1], out)]
    return layouts


def takes_residual(module: nn.Module) -> bool:
    """Return whether a layer goes on to add the residual stream, as Bloom's do."""
    return "residual" in inspect.signature(type(getattr(module, "original_component", module)).forward).parameters
