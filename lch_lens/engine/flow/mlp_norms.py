"""Finding the norm or learned scale between each MLP and the residual stream, by what it is given in a pass."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import nn

from lch_lens.engine.batch import Batch
from lch_lens.engine.forward import run
from lch_lens.engine.interfaces import Read
from lch_lens.engine.reads import Activation, Arguments
from lch_lens.models import Anatomy
from lch_lens.models.parts.block_norms import possible_norms_after_mlp


def norms_after_mlps(anatomy: Anatomy, batch: Batch) -> dict[int, nn.Module | None]:
    """Return, for each layer with an MLP, the norm or learned scale between it and the residual stream, or None.

    Gemma 2, GLM-4 and DINOv2 have one, and it changes what the MLP's output does to the logits. Where the anatomy
    knows of none but a block has more norms than usual, `batch` is run to see whether one is given the MLP's output.
    """
    if not anatomy.blocks:
        return {}
    norms = {layer: anatomy.norm_after_mlp(layer) for layer in anatomy.mlp_layers()}
    unknown = [layer for layer, norm in norms.items() if norm is None]
    candidates = {layer: found for layer in unknown if (found := possible_norms_after_mlp(anatomy.blocks[layer]))}
    if candidates:
        norms |= _norms_given_mlp_outputs(anatomy, batch, candidates)
    return norms


def _norms_given_mlp_outputs(
    anatomy: Anatomy, batch: Batch, candidates: Mapping[int, Sequence[nn.Module]]
) -> dict[int, nn.Module]:
    """Return each layer's norm between its MLP and the residual stream, leaving out the layers that have none.

    It is found by running `batch`, as the first of the layer's `candidates` whose input is the MLP's output.
    """
    reads: dict[object, Read] = {layer: Activation(anatomy.mlp(layer).end, optional=True) for layer in candidates}
    for modules in candidates.values():
        reads |= {module: Arguments(module, optional=True) for module in modules}
    results = run(anatomy, batch, reads)
    norms = {}
    for layer in candidates.keys() & results.keys():
        mlp_output = results[layer].tensor.flatten()
        for module in candidates[layer]:
            args, _ = results.get(module, ((), {}))
            if args and torch.equal(args[0].flatten(), mlp_output):
                norms[layer] = module
                break
    return norms
