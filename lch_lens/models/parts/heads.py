"""Attention heads, as units.

A head's value is its slice of the tensor that the output projection reads, which TransformerLens calls `z`. So each
query head is a unit, also where several share their keys and values.
"""

from __future__ import annotations

from collections.abc import Sequence

from torch import nn

from lch_lens.errors import SpanError
from lch_lens.models.parts.layer_units import Units
from lch_lens.models.parts.sites import Site
from lch_lens.models.parts.weights import LinearMap, linear_map

_OUTPUT_PROJECTIONS = (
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
"""The paths at which transformers and timm keep an attention layer's output projection."""
_HEAD_COUNTS = ("num_attention_heads", "num_heads", "n_heads", "n_head")
"""The attributes in which a layer or a config gives its number of heads, in order of preference."""
_MIXER_HEAD_COUNTS = ("num_v_heads", "n_mamba_heads")
"""The attributes in which only other mixers give theirs. Linear attention writes through its value heads."""
_HEAD_WIDTHS = ("v_head_dim", "head_dim", "head_size")
"""The attributes in which a layer gives the width of each head's value, in order of preference."""


def heads_in(layer: int, path: str, attention: nn.Module, config: object) -> Units:
    """Return the heads of a transformers or timm attention module, whose path in the model is `path`."""
    submodules = dict(attention.named_modules())
    name = next((name for name in _OUTPUT_PROJECTIONS if name in submodules), None)
    if name is None:
        raise no_heads_error(layer)
    projection = submodules[name]
    linear = linear_map(projection)
    # Heads can be read and edited even if the projection's weights are in an unknown format.
    n_entries = getattr(projection, "in_features", None) if linear is None else linear.shape[0]
    if n_entries is None:
        raise no_heads_error(layer)
    n_heads = count_heads(layer, attention, n_entries, config)
    site = Site(f"{path}.{name}", projection, "input", tokenwise=True)
    return heads_at(layer, site, n_heads, n_entries, linear)


def heads_at(layer: int, site: Site, n_heads: int, n_entries: int, projection: LinearMap | None) -> Units:
    """Return the heads that share the `n_entries` at a site. `projection` is None if its weights can't be read."""
    d_head = n_entries // n_heads
    if projection is None:
        return Units("heads", layer, site, n_heads, d_head)
    return Units("heads", layer, site, n_heads, d_head, writer=projection.weight, bias=projection.bias)


def count_heads(layer: int, attention: nn.Module, n_entries: int, config: object) -> int:
    """Return how many heads make up the `n_entries` that an output projection reads.

    Layers may differ, as after pruning, so the attention module's attributes come before the model's config.
    """
    # A bridge's components are left out: the modules that they wrap are asked themselves.
    modules = [module for module in attention.modules() if not hasattr(module, "original_component")]
    counts = _positive_attributes(modules, _HEAD_COUNTS)
    counts += [n_entries // width for width in _positive_attributes(modules, _HEAD_WIDTHS)]
    counts += _positive_attributes([config], _HEAD_COUNTS)
    n_heads = counts[0] if counts else 0
    if n_heads == 0 or n_entries % n_heads != 0:
        raise no_heads_error(layer)
    return n_heads


def count_mixer_heads(mixer: nn.Module, n_entries: int) -> int:
    """Return how many heads make up what a mixer's output projection reads; or 1 if the mixer names no such number.

    The model's config isn't asked, since its count is that of the attention layers.
    """
    modules = [module for module in mixer.modules() if not hasattr(module, "original_component")]
    counts = _positive_attributes(modules, (*_MIXER_HEAD_COUNTS, *_HEAD_COUNTS))
    counts += [n_entries // width for width in _positive_attributes(modules, _HEAD_WIDTHS) if n_entries % width == 0]
    return next((count for count in counts if n_entries % count == 0), 1)


def _positive_attributes(holders: Sequence[object], names: Sequence[str]) -> list[int]:
    """Return the positive integers that modules or configs hold under names for a head count or width, in order."""
    values = (getattr(holder, name, None) for name in names for holder in holders)
    return [value for value in values if isinstance(value, int) and value > 0]


def no_heads_error(layer: int) -> SpanError:
    """Return the error for a layer whose heads can't be found."""
    return SpanError(f'lch_lens finds no attention heads in layer {layer}. Name other layers, or pass units="neurons".')
