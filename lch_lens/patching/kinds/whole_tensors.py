"""Making one unit of the whole tensor at a site, for the kinds that have one unit in each layer."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from torch import Tensor

from lch_lens.engine.batch import Batch
from lch_lens.engine.forward import run
from lch_lens.engine.reads import Activation
from lch_lens.engine.unhooked import call_without_hooks
from lch_lens.errors import SpanError
from lch_lens.models import Anatomy, anatomy_of
from lch_lens.models.parts.layer_units import Units
from lch_lens.models.parts.sites import Site
from lch_lens.models.pretrained.preprocessing import made_up_input

_MOST_AXES = 3
"""Examples, positions and entries."""


def whole_tensor_units(kind: str, anatomy: Anatomy, site_of_layer: Mapping[int, Site]) -> list[Units]:
    """Return one unit for each layer's site. The tensor there must be as wide as the layer's residual stream."""
    widths = _widths(anatomy, site_of_layer)
    groups = []
    for layer, site in site_of_layer.items():
        checked_site = replace(site, view=partial(_checked_view, kind, site, widths[layer]))
        groups.append(Units(kind, layer, checked_site, count=1, width=widths[layer]))
    return groups


def _widths(anatomy: Anatomy, site_of_layer: Mapping[int, Site]) -> dict[int, int]:
    """Return the width of each layer's tensor: from the MLP's output matrix if there is one, or by a made-up input."""
    widths = {}
    for layer in site_of_layer.keys() & anatomy.mlp_layers():
        hidden = anatomy.mlp(layer).hidden
        if hidden is not None:
            widths[layer] = hidden.out.map.shape[1]

    reads = {layer: Activation(site, shape_only=True) for layer, site in site_of_layer.items() if layer not in widths}
    if not reads:
        return widths
    # The pass is without the user's hooks, which may be written for another input. It is also in the model's own
    # dtype, which `anatomy.activation_template` isn't while a call computes in float32.
    example = Batch(made_up_input(anatomy.model, anatomy_of(anatomy.model).activation_template))
    results = call_without_hooks(anatomy, partial(run, anatomy, example, reads))
    return widths | {layer: result.tensor.shape[-1] for layer, result in results.items()}


def _checked_view(kind: str, site: Site, width: int, raw: Tensor) -> Tensor:
    """Return a site's tensor as users see it, or refuse it if it isn't one vector for each position.

    Some models keep several residual streams on a further axis, which would be taken for examples or positions.
    """
    tensor = site.view(raw)
    if tensor.ndim > _MOST_AXES or tensor.shape[-1] != width:
        raise SpanError(
            f'units="{kind}" needs one vector of {width} entries for each position, but the tensor at {site.name!r} '
            f'has the shape {tuple(tensor.shape)}. Use "heads" or "neurons".'
        )
    return tensor
