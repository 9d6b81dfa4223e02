"""Attention heads, as units. A head's value is its own slice of what the output projection reads, so each query head
is a unit also where several share their keys and values."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import product

from torch import nn

from lch_lens.errors import SpanError
from lch_lens.models.parts.layer_units import Units
from lch_lens.models.parts.sites import Site
from lch_lens.models.parts.weights import LinearMap, linear_map

_PROJECTIONS = (
    "o_proj",
    "c_proj",
    "out_proj",
    "attention.out_proj",
    "dense",
    "output.dense",
    "proj",
    "projection",
    "Wo",
    "wo",
    "out_lin",
    "o",
)
_COUNTS = ("num_attention_heads", "num_heads", "n_heads", "n_head")
_WIDTHS = ("v_head_dim", "head_dim", "head_size")


def heads_in(layer: int, path: str, attention: nn.Module, config: object) -> Units:
    """Return the heads of a transformers or timm attention layer."""
    parts = dict(attention.named_modules())
    name = next((name for name in _PROJECTIONS if name in parts), None)
    own = None if name is None else linear_map(parts[name])
    size = None if name is None else own.shape[0] if own else getattr(parts[name], "in_features", None)
    if name is None or size is None:
        raise no_heads(layer)
    count = count_heads(layer, attention, size, config)
    site = Site(f"{path}.{name}", parts[name], "input", tokenwise=True)
    return heads_at(layer, site, count, size, own)


def heads_at(layer: int, site: Site, count: int, size: int, projection: LinearMap | None) -> Units:
    """Return the heads whose values an output projection reads at a site."""
    if projection is None:
        return Units("heads", layer, site, count, size // count)
    return Units("heads", layer, site, count, size // count, lambda: projection.read()[0], lambda: projection.read()[1])


def count_heads(layer: int, attention: nn.Module, size: int, config: object) -> int:
    """Return how many heads make up the `size` entries that an output projection reads. Layers may differ, so the
    layer's own word comes before the model's."""

    def said(holders: Iterable[object], names: Iterable[str]) -> list[int]:
        values = (getattr(holder, name, None) for name, holder in product(names, holders))
        return [value for value in values if isinstance(value, int) and value > 0]

    own = [module for module in attention.modules() if not hasattr(module, "original_component")]
    counts = [*said(own, _COUNTS), *(size // width for width in said(own, _WIDTHS)), *said([config], _COUNTS)]
    if not counts or not counts[0] or size % counts[0]:
        raise no_heads(layer)
    return counts[0]


def no_heads(layer: int) -> SpanError:
    """Return the error for a layer whose heads can't be found."""
    return SpanError(f'lch_lens finds no attention heads in layer {layer}. Name other layers, or pass units="neurons".')
