"""The second half of law 3: a block has no hidden layer beside the MLP whose units are listed.

A *writer* is a module with a weight matrix, outside the block's attention and MLP, that gives one vector of the
stream's width for each position. It ends a stray hidden layer if, with all heads and listed units held:

- its output follows the stream at its own position, and nothing else. What reads other positions is the subject of
  law 2, and what reads the token, as a gate on a second embedding does, is that of law 4;
- it isn't just a linear map, as an adapter of low rank is;
- and the block's output depends on it.

Most blocks have no such module, and then no pass is made.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lch_lens.engine.edits import Edit
from lch_lens.laws.held_units import findable_units, holding, holding_last_vector, last_vector
from lch_lens.laws.law_trial import SAME_ARITHMETIC, Breaches, LawTrial, percent
from lch_lens.models import Anatomy
from lch_lens.models.bridge_components import unbridged
from lch_lens.models.parts.layer_units import Units
from lch_lens.models.parts.sites import Site
from lch_lens.spans import Span


@dataclass(frozen=True)
class _Unlisted:
    """A module of a block that holds a weight matrix itself, and is part of neither its attention nor its MLP."""

    input: Site
    output: Site
    n_matrices: int
    """How many matrices it holds itself. A stack of experts has a whole hidden layer in one module."""


def stray_hidden_layers(trial: LawTrial, groups: Sequence[Units]) -> Breaches:
    """Return a breach for each layer of `groups` that has a hidden layer beside them."""
    anatomy = trial.anatomy
    layers = dict.fromkeys(group.layer for group in groups) if anatomy.blocks else {}
    unlisted = {layer: modules for layer in layers if (modules := _unlisted_in(anatomy, layer))}
    if not unlisted:
        return {}
    blocks = trial.blocks
    held_groups = [*findable_units(anatomy, "heads"), *groups]
    sites = [site for modules in unlisted.values() for module in modules for site in (module.input, module.output)]
    sites += [site for block in blocks for site in (block.start, block.end)]

    other = trial.tensors(trial.inputs.unrelated, [*sites, *(group.site for group in held_groups)])
    same_inputs = [holding_last_vector(block.start, other[block.start]) for block in blocks if block.start in other]
    held = [*same_inputs, *holding(anatomy, held_groups, other)]
    patched = trial.tensors(trial.inputs.prompt, sites, held)
    writers = {
        layer: _suspected_writers(trial, modules, blocks[layer].end, patched, other)
        for layer, modules in unlisted.items()
    }
    removals = [Edit(site, keep=torch.zeros((), device="cpu")) for sites in writers.values() for site in sites]
    if not removals:
        return {}
    without_writers = trial.tensors(trial.inputs.prompt, [block.end for block in blocks], [*held, *removals])

    breaches: Breaches = {}
    for layer in filter(writers.get, writers):
        end = blocks[layer].end
        change = trial.mismatch(last_vector(without_writers[end]), last_vector(patched[end]), SAME_ARITHMETIC)
        if change:
            breaches[layer] = (
                f"A layer must have no neurons outside its MLP. Layer {layer} has another hidden layer, which ends in "
                f"{writers[layer][-1].name!r} and moves that layer's output by {percent(change)}."
            )
    return breaches


def _suspected_writers(
    trial: LawTrial,
    unlisted: Sequence[_Unlisted],
    block_end: Site,
    patched: Mapping[Site, Tensor],
    other: Mapping[Site, Tensor],
) -> list[Site]:
    """Return the outputs of a block's writers that read a hidden layer, which follows only its own position's stream.

    Args:
        patched: The tensors of a pass in which the last position's stream, and every unit, are as in `other`.
    """
    called = [module for module in unlisted if module.output in other and module.output in patched]
    return [
        module.output
        for module in called
        if other[module.output].numel() == other[block_end].numel()
        and _ends_hidden_layer(module, called, other)
        and _reads_only_own_position(trial, patched[module.output], other[module.output])
    ]


def _unlisted_in(anatomy: Anatomy, layer: int) -> list[_Unlisted]:
    """Return the modules with matrices in a block, or in a wrapper around it, that aren't its attention's or MLP's."""
    block = anatomy.blocks[layer]
    wrapper = anatomy.locate(Span.blocks(layer)).start.module
    outermost = wrapper if block in wrapper.modules() else unbridged(block)
    listed = set(anatomy.mlp(layer).body)
    if anatomy.has_attention(layer):
        listed.update(anatomy.attention_module(layer).modules())
    unlisted = []
    for path, module in outermost.named_modules():
        n_matrices = 0 if module in listed else _count_own_matrices(module)
        if n_matrices and path and not isinstance(module, nn.Embedding):
            name = path.replace("._original_component", "")
            unlisted.append(_Unlisted(Site(name, module, "input"), Site(name, module), n_matrices))
    return unlisted


def _count_own_matrices(module: nn.Module) -> int:
    """Count a module's own weights that have several axes. A quantised linear layer has one, whatever its format."""
    n_weights = sum(weight is not None and weight.ndim > 1 for weight in module._parameters.values())
    return n_weights or int("in_features" in vars(module) and not module._modules)


def _ends_hidden_layer(writer: _Unlisted, unlisted: Sequence[_Unlisted], tensors: Mapping[Site, Tensor]) -> bool:
    """Return whether a writer reads neurons: what another unlisted matrix gave, after some function of it.

    `tensors` are those of one pass, in the order in which it reached them.
    """
    if writer.n_matrices > 1:
        return True
    hidden = tensors[writer.input]
    call_order = list(tensors)
    sources = [
        tensors[module.output]
        for module in unlisted
        if call_order.index(module.output) < call_order.index(writer.input)
        and not _are_equal(tensors[module.input], hidden)  # Then the two are side by side, as a key and a value are.
        and tensors[module.output].numel() in (hidden.numel(), 2 * hidden.numel())  # A gated layer has two factors.
    ]
    return bool(sources) and not any(_are_equal(source, hidden) for source in sources)


def _are_equal(tensor: Tensor, other: Tensor) -> bool:
    """Return whether two tensors hold the very same numbers, whatever their shapes and devices."""
    return tensor.flatten().to(other).equal(other.flatten())


def _reads_only_own_position(trial: LawTrial, patched: Tensor, other: Tensor) -> bool:
    """Return whether a module's outputs in two passes differ, but not at the last position, whose stream was held."""
    differs = trial.mismatch(patched, other, SAME_ARITHMETIC)
    differs_at_last = trial.mismatch(last_vector(patched), last_vector(other), SAME_ARITHMETIC)
    return bool(differs) and not differs_at_last
