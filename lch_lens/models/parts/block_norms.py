"""The modules of a block that look like norms: those whose parameters are all vectors. A pass shows what they do."""

from __future__ import annotations

from torch import nn

_N_USUAL_NORMS = 2
"""An ordinary block has one norm before its attention and one before its MLP."""


def possible_norms_after_mlp(block: nn.Module) -> list[nn.Module]:
    """Return a block's norms and learned scales if it has more than usual, so that one may follow its MLP; or []."""
    original_block = getattr(block, "original_component", block)
    norms = [child for child in original_block.children() if {weight.ndim for weight in child.parameters()} == {1}]
    return norms if len(norms) > _N_USUAL_NORMS else []


def stream_wide_norms(block: nn.Module) -> list[nn.Module]:
    """Return a block's widest norms, and so not those of one head, for the caller to see if the block ends in one."""
    widths = {}
    for module in block.modules():
        parameters = list(module.parameters(recurse=False))
        if parameters and all(parameter.ndim == 1 for parameter in parameters):
            widths[module] = len(parameters[0])
    widest = max(widths.values(), default=0)
    return [module for module, width in widths.items() if width == widest]
