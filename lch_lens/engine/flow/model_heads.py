"""A model's "heads": the units of all that mixes positions, be it attention or any other mixer.

A mixer's head is its slice of what the mixer's output projection reads. A mixer without heads is one unit. Within a
layer, the known attention's heads have the first numbers, and those of its mixers follow in the order of a pass.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import torch
from jaxtyping import Int
from torch import Tensor, nn

from lch_lens.engine.attention import Pattern
from lch_lens.engine.flow.mixer_search import Mixer, Mixing, parts_of, search_mixing
from lch_lens.engine.flow.twin_rows import N_TOKENS, are_different, remembered, run_rows, takes_tokens
from lch_lens.engine.reads import Activation
from lch_lens.engine.state.pass_taps import bypassed_error
from lch_lens.errors import SpanError
from lch_lens.models import Anatomy
from lch_lens.models.parts.heads import count_mixer_heads, no_heads_error
from lch_lens.models.parts.layer_units import Units
from lch_lens.models.parts.sites import CallWindow, Site, SiteRange
from lch_lens.spans import Span


def heads_of(anatomy: Anatomy, layers: Sequence[int] | None = None) -> list[Units]:
    """Return the heads of some layers, or of all, in the order of a pass. Refuse if they leave out any mixing.

    A layer that mixes nothing, as one that is only an MLP, has none.
    """
    attention = _attention_heads(anatomy)
    mixing = _findings(anatomy, attention).mixing
    for layer, path in mixing.bypassed.items():
        if layers is None or layer in layers:
            raise bypassed_error(f"the {path} of layer {layer}")
    for gap, cause in mixing.gaps.items():
        if layers is None or gap in layers:
            raise SpanError(f'"heads" would leave out a part of this model: {cause}. Leave them out of units=.')
    groups = [group for group in known_heads(anatomy) if layers is None or group.layer in layers]
    layers_with_heads = {group.layer for group in groups}
    for layer in range(anatomy.n_layers) if layers is None else layers:
        must_have_heads = not anatomy.blocks or anatomy.has_attention(layer)
        if must_have_heads and layer not in layers_with_heads:
            raise no_heads_error(layer)
    return groups


def known_heads(anatomy: Anatomy) -> list[Units]:
    """Return all the heads that can be found, in the order of a pass, whether or not they cover the model."""
    attention = _attention_heads(anatomy)
    findings = _findings(anatomy, attention)
    groups = []
    for layer in range(anatomy.n_layers):
        in_layer = [_unshared(anatomy, attention, layer)] if layer in attention else []
        for mixer in findings.mixing.mixers:
            if mixer.layer == layer:
                first = sum(group.count for group in in_layer)
                heads = replace(_mixer_heads(anatomy, mixer), first=first, has_pattern=mixer in findings.with_pattern)
                precedes_attention = layer in attention and not mixer.is_after_attention
                in_layer.insert(len(in_layer) - precedes_attention, heads)
        groups += in_layer
    return groups


def mixer_heads(anatomy: Anatomy) -> list[Units]:
    """Return the heads that a layer's `Span.attn` doesn't stand for. An ordinary transformer has none."""
    return [group for group in known_heads(anatomy) if group.mixer]


def is_only_mixers(anatomy: Anatomy, layer: int) -> bool:
    """Return whether all of a block's matrices lie in parts that mix positions, so that it hides no neurons."""
    if not anatomy.blocks or layer in anatomy.mlp_layers():
        return False
    in_layer = [group for group in mixer_heads(anatomy) if group.layer == layer]
    # A mixer that is taken whole may be an unknown block, with an MLP inside.
    parts = [group.mixer.end.module for group in in_layer if group.mixer and group.site is not group.mixer.end]
    if anatomy.has_attention(layer):
        parts.append(anatomy.attention_module(layer))
    in_mixers = {weight for part in parts for weight in part.parameters()}
    return all(weight in in_mixers for weight in anatomy.blocks[layer].parameters() if weight.ndim > 1)


def ends_of(anatomy: Anatomy, heads: Units) -> SiteRange:
    """Return the input and the output of the attention or the mixer that some heads belong to."""
    if heads.mixer is not None:
        return heads.mixer
    attention = anatomy.locate(Span.attn(heads.layer))
    return SiteRange(attention.start, attention.end)


@dataclass(frozen=True)
class _Findings:
    """What is remembered of a model."""

    mixing: Mixing
    with_pattern: Sequence[Mixer] = field(default_factory=list)
    """The mixers that are softmax attention, though their blocks keep them under no usual name."""
    lasts: bool = False
    """Whether the model could be searched, and would show the same with other weights."""


def _attention_heads(anatomy: Anatomy) -> dict[int, Units]:
    """Return the heads of each layer whose attention the anatomy knows."""
    heads = {}
    for layer in range(anatomy.n_layers):
        with suppress(SpanError):
            heads[layer] = anatomy.units("heads", layer)
    return heads


def _findings(anatomy: Anatomy, attention: dict[int, Units]) -> _Findings:
    """Return what mixes positions in a model, searching for it the first time."""

    def search() -> _Findings:
        mixing = search_mixing(anatomy, attention) if takes_tokens(anatomy) else None
        if mixing is None:
            return _Findings(_suspected_mixing(anatomy))
        if mixing.mixers and _mixes_examples(anatomy):
            for mixer in mixing.mixers:
                mixing.gaps[mixer.layer] = "the examples of a batch change each other's results"
        return _Findings(mixing, _with_pattern(anatomy, mixing.mixers), lasts=not mixing.has_idle_part)

    return remembered(anatomy, "mixers", search, lambda findings: findings.lasts)


def _suspected_mixing(anatomy: Anatomy) -> Mixing:
    """Return the gaps of a model that can't be searched, as its weights suggest them.

    A part may mix positions if it is a convolution, or if it stands beside the MLP of a block without attention.
    """
    mixing = Mixing()
    for layer in range(len(anatomy.blocks)):
        for part in anatomy.other_parts(layer):
            has_kernel = any(weight.ndim > 2 for weight in part.module.parameters())
            if has_kernel or not anatomy.has_attention(layer):
                mixing.gaps[layer] = f"{part.name} may mix positions, and the model can't be tried on made-up tokens"
    return mixing


def _equal_rows() -> Int[Tensor, "2 pos"]:
    """Return a batch that has one made-up row twice."""
    return torch.arange(2, 2 + N_TOKENS, device="cpu").expand(2, -1)


def _mixes_examples(anatomy: Anatomy) -> bool:
    """Return whether equal rows get different outputs. What seemed to be a mixer then reads other rows of its batch."""
    results = run_rows(anatomy, _equal_rows(), {"end": Activation(anatomy.output_site())})
    if results is None:
        return False
    first, second = results["end"].tensor
    return are_different(first, second, anatomy.compute_dtype)


def _with_pattern(anatomy: Anatomy, mixers: Sequence[Mixer]) -> list[Mixer]:
    """Return the mixers that take a softmax over earlier tokens, for each head and each token."""
    if not mixers:
        return []
    heads = {mixer: _mixer_heads(anatomy, mixer) for mixer in mixers}
    reads = {mixer: Pattern(ends_of(anatomy, heads[mixer])) for mixer in mixers}
    patterns = run_rows(anatomy, _equal_rows(), reads) or {}
    return [
        mixer
        for mixer, pattern in patterns.items()
        if pattern is not None
        and pattern.shape[1:] == (heads[mixer].count, N_TOKENS, N_TOKENS)
        and not pattern.triu(diagonal=1).any()
    ]


def _mixer_heads(anatomy: Anatomy, mixer: Mixer) -> Units:
    """Return a mixer's units, numbered from 0."""
    parts = dict(parts_of(anatomy.blocks[mixer.layer]))
    module = parts[mixer.path]
    name = f"the {mixer.path} of layer {mixer.layer}"
    ends = SiteRange(
        _in_layer(anatomy, mixer.layer, Site(name, module, "input", tokenwise=True)),
        _in_layer(anatomy, mixer.layer, Site(name, module, tokenwise=True)),
    )
    site = ends.end
    count = 1
    if mixer.projection is not None:
        site = _input_site(f"the {mixer.projection} of layer {mixer.layer}", parts[mixer.projection])
        site = _in_layer(anatomy, mixer.layer, replace(site, view=_with_heads_joined, required_by=module))
        count = count_mixer_heads(module, mixer.n_entries)
    width = mixer.n_entries // count
    return Units("heads", mixer.layer, site, count, width, mixer=ends, is_after_mlp=mixer.is_after_mlp)


def _input_site(name: str, linear: nn.Module) -> Site:
    """Return the site of a linear layer's input. On a bridge that is its `hook_in`, where users put their hooks."""
    hook_point = linear._modules.get("hook_in")
    if hook_point is None:
        return Site(name, linear, "input", tokenwise=True)
    return Site(name, hook_point, tokenwise=True)


def _with_heads_joined(tensor: Tensor) -> Tensor:
    """Return a projection's input with one vector for each token. A grouped projection has an axis for its groups."""
    return tensor.flatten(2) if tensor.ndim > 3 else tensor


def _in_layer(anatomy: Anatomy, layer: int, site: Site) -> Site:
    """Return a site that counts only the calls that one block makes, as other blocks may share its module."""
    block = anatomy.locate(Span.blocks(layer)).start
    return replace(site, active=block.active, window=CallWindow(within=anatomy.blocks[layer]))


def _unshared(anatomy: Anatomy, attention: dict[int, Units], layer: int) -> Units:
    """Return the heads of a layer's known attention. If layers share that module, each has its own call's heads."""
    heads = attention[layer]
    if sum(other.site.module is heads.site.module for other in attention.values()) == 1:
        return heads
    ends = SiteRange(*(_in_layer(anatomy, layer, end) for end in ends_of(anatomy, heads)))
    return replace(heads, site=_in_layer(anatomy, layer, heads.site), mixer=ends)
