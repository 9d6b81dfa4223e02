"""Making one unit of the whole tensor at a site, for the kinds that have one unit in each layer."""

from __future__ import annotations

from collections.abc import Mapping

from lch_lens.engine.batch import Batch
from lch_lens.engine.forward import run
from lch_lens.engine.reads import Activation
from lch_lens.engine.unhooked import unhooked
from lch_lens.errors import SpanError
from lch_lens.models import Anatomy, anatomy_of
from lch_lens.models.parts.layer_units import Units
from lch_lens.models.parts.sites import Site
from lch_lens.models.pretrained.preprocessing import made_up_input


def whole_tensor_units(kind: str, anatomy: Anatomy, site_of_layer: Mapping[int, Site]) -> list[Units]:
    """Return one unit for each layer's site. One pass over a made-up input shows how wide their tensors are."""
    if not site_of_layer:
        return []
    # That pass is in the model's own dtype, which `anatomy.like` isn't while a call computes in float32.
    example = Batch(made_up_input(anatomy.model, anatomy_of(anatomy.model).like))
    reads = {layer: Activation(site, shape_only=True) for layer, site in site_of_layer.items()}
    # The user's hooks may be written for another input.
    results = unhooked(anatomy, lambda: run(anatomy, example, reads))

    groups = []
    for layer, site in site_of_layer.items():
        shape = results[layer].tensor.shape
        if len(shape) != 3:
            raise SpanError(
                f'units="{kind}" needs one vector for each position, but in layer {layer} the tensor has the shape '
                f'{tuple(shape)}. Use "heads" or "neurons".'
            )
        groups.append(Units(kind, layer, site, count=1, width=shape[-1]))
    return groups
