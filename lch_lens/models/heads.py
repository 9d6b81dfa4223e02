"""Attention heads, as units. A head's value is its own slice of what the output projection reads, so each query head
is a unit also where several share their keys and values."""

from __future__ import annotations

from torch import nn

from lch_lens.errors import SpanError
from lch_lens.models.sites import Site
from lch_lens.models.units import Units
from lch_lens.models.weights import linear_map

_PROJECTIONS = (
    "o_proj",
    "c_proj",
    "out_proj",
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


def heads_in(layer: int, path: str, attention: nn.Module, config: object) -> Units:
    """Return the heads of a transformers or timm attention layer."""
    parts = dict(attention.named_modules())
    name = next((name for name in _PROJECTIONS if name in parts), None)
    counts = (getattr(holder, count, None) for holder in (*parts.values(), config) for count in _COUNTS)
    count = next((count for count in counts if isinstance(count, int)), None)
    own = None if name is None else linear_map(parts[name])
    size = None if name is None else own.shape[0] if own else getattr(parts[name], "in_features", None)
    if name is None or count is None or size is None or size % count:
        raise no_heads(layer)
    site = Site(f"{path}.{name}", parts[name], "input", tokenwise=True)
    return Units("heads", layer, site, count, size // count, None if own is None else lambda: own.read()[0])


def no_heads(layer: int) -> SpanError:
    """Return the error for a layer whose heads can't be found."""
    return SpanError(f'lch_lens finds no attention heads in layer {layer}. Name other layers, or pass units="neurons".')
