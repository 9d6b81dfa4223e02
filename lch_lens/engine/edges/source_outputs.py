"""What each head and each MLP adds to the residual stream, given its values.

A head's output is its slice of the values times its rows of the output projection. Two things can come between the sum
of those and the stream. A user's hook is applied to each head's output, less what it makes of zero. A norm, as in
Gemma 2, scales each head's output by the factor that it finds for the sum. Either way the parts add up to the whole.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor

from lch_lens.engine.edges.own_projections import UseWeight
from lch_lens.engine.edges.source_changes import Change
from lch_lens.engine.reapplied_hooks import HookedCall, TensorMap, reapply_hooks
from lch_lens.models.parts.stream import Block

_TINY = 1e-30
"""Keeps a vector of zeros from being divided by its own length."""


class AttentionParts(NamedTuple):
    """What an attention layer adds to the stream, in parts that sum to it."""

    heads: Float[Tensor, "token head d_model"]
    """Each head's part."""
    rest: Float[Tensor, "token d_model"]
    """The part that is no head's: the output bias, and any constant that the user's hooks add."""


class HeadChanges(NamedTuple):
    """What a layer's heads write to the stream, as the ledger records it."""

    changes: list[Change]
    """Their outputs less those at each mask's baseline."""
    unchanged: Float[Tensor, "token d_model"]
    """The rest of what the layer writes: the bias, and the heads' outputs at the baseline of one of the masks."""


def head_changes(
    block: Block, use: UseWeight, z: Float[Tensor, "token entry"], baselines: Sequence[Tensor], summed_mask: int
) -> HeadChanges:
    """Return the changes of a layer's heads from some baselines of their values `z`, where no hook is on the way.

    A norm after the attention multiplies a token's heads by one number, and each entry of the stream by a gain. The
    number is put into the values, so that a head's change is linear in those with or without a norm.
    """
    weight = _output_weight(block, use, z)
    bias = use(block.bias(z))
    if not block.after_attention.modules:
        widen = partial(_widened, block, use, None)
        changes = [Change(z - baseline, block.heads.count, widen) for baseline in baselines]
        return HeadChanges(changes, baselines[summed_mask] @ weight + bias)

    norm = block.after_attention.plain
    gain = use(_gain_of(norm, z.new_ones(1, weight.shape[1])))
    live_scale, *scales = (_scale_of(norm, gain, values @ weight + bias) for values in (z, *baselines))
    scaled_baselines = [(baseline * scale).to(z) for baseline, scale in zip(baselines, scales, strict=True)]
    widen = partial(_widened, block, use, gain)
    changes = [Change((z * live_scale).to(z) - baseline, block.heads.count, widen) for baseline in scaled_baselines]
    return HeadChanges(changes, (scaled_baselines[summed_mask] @ weight + bias * live_scale) * gain)


def renormalised_change(
    block: Block,
    z: Float[Tensor, "token entry"],
    baseline: Float[Tensor, "token entry"],
    weights: Float[Tensor, "token reader head"],
) -> Float[Tensor, "token reader d_model"]:
    """Return how readers' inputs change if the norm after a layer's attention acts on each one's mixture of the heads.

    `weights` are on the heads' values `z` less their `baseline`, and so are 0 for an edge that is kept.
    """
    heads = _widened(block, Tensor.detach, None, z).to(weights)
    changes = _widened(block, Tensor.detach, None, z - baseline).to(weights)
    live = heads.sum(dim=1, keepdim=True) + block.bias(heads)
    outputs = torch.cat([live, torch.baddbmm(live, weights, changes)], dim=1)
    normed = block.after_attention.plain(outputs.to(z)).to(weights)
    return normed[:, 1:] - normed[:, :1]


def _output_weight(block: Block, use: UseWeight, z: Tensor) -> Float[Tensor, "entry d_model"]:
    """Return the weight of a layer's output projection, in the dtype and on the device of its heads' values."""
    assert block.heads.writer is not None
    return use(block.heads.writer()).to(z)


def _widened(
    block: Block, use: UseWeight, gain: Float[Tensor, " d_model"] | None, z: Float[Tensor, "token entry"]
) -> Float[Tensor, "token head d_model"]:
    """Return the product of each head's values `z` with its rows of the output projection, times any norm's `gain`."""
    n_heads = block.heads.count
    weight_by_head = rearrange(_output_weight(block, use, z), "(head d) model -> head d model", head=n_heads)
    z_by_head = rearrange(z, "token (head d) -> head token d", head=n_heads)
    outputs = torch.bmm(z_by_head, weight_by_head).transpose(0, 1)
    return outputs if gain is None else outputs * gain


def hooked_head_outputs(
    block: Block,
    use: UseWeight,
    hooks: Sequence[HookedCall],
    hooked_norm: TensorMap | None,
    shape: torch.Size,
    z: Float[Tensor, "token entry"],
) -> AttentionParts:
    """Return what each head adds to the stream, after any hooks on the attention's output and any norm after it.

    The parts add up to the real output only if the hooks are linear but for a constant. The pass checks that.

    Args:
        hooks: The user's hooks that changed the attention's output in this pass.
        hooked_norm: The norm after the attention with the user's hooks, if those changed anything in it.
        shape: The shape of the stream, which such hooks are written for.
        z: The heads' values.
    """
    heads = _widened(block, use, None, z)
    rest = use(block.bias(z)).expand_as(heads[:, 0])
    if hooks:
        constant = reapply_hooks(hooks, torch.zeros_like(rest))
        heads = torch.stack([reapply_hooks(hooks, head) - constant for head in heads.unbind(1)], dim=1)
        rest = reapply_hooks(hooks, rest)
    if not block.after_attention.modules:
        return AttentionParts(heads, rest)
    return _through_norm(AttentionParts(heads, rest), block.after_attention.plain, hooked_norm, shape)


def _through_norm(
    parts: AttentionParts, norm: TensorMap, hooked_norm: TensorMap | None, shape: torch.Size
) -> AttentionParts:
    """Return each head's part after a norm on their sum. All get the sum's scale, so that they still add up."""
    heads, rest = parts
    gain = _gain_of(norm, rest)
    scale = _scale_of(norm, gain, heads.sum(dim=1) + rest)
    if hooked_norm is None:
        return AttentionParts(heads * (gain * scale).to(heads)[:, None], rest * (gain * scale).to(rest))

    def normed_with_hooks(part: Tensor) -> Tensor:
        return hooked_norm(part.reshape(shape).clone()).reshape(part.shape)

    constant = normed_with_hooks(torch.zeros_like(rest))

    def at_the_scale_of_the_sum(part: Tensor) -> Tensor:
        """The hooked norm can only be called whole, so call it on the part, and swap its scale for the sum's."""
        scale_alone = _scale_of(norm, gain, part)
        return (normed_with_hooks(part) - constant) * (scale / scale_alone.where(scale_alone != 0, 1)).to(part)

    heads = torch.stack([at_the_scale_of_the_sum(head) for head in heads.unbind(1)], dim=1)
    return AttentionParts(heads, at_the_scale_of_the_sum(rest) + constant)


def _gain_of(norm: TensorMap, example: Float[Tensor, "token d_model"]) -> Float[Tensor, " d_model"]:
    """Return a norm's learned weight for each entry, up to a constant factor, in at least float32.

    Libraries store it in several ways, so it is found by calling the norm on ones, in the dtype of `example`.
    """
    gain = norm(torch.ones_like(example[None, :1]))[0, 0]
    return gain.to(torch.promote_types(gain.dtype, torch.float32))


def _scale_of(norm: TensorMap, gain: Tensor, vectors: Float[Tensor, "token d_model"]) -> Float[Tensor, "token 1"]:
    """Return the factor by which a norm scales each vector, so that a sum's factor can be applied to its parts.

    It is the `s` for which the norm's output is ``s * gain * vector``, by least squares.
    """
    with_gain = vectors.to(gain) * gain
    normed = norm(vectors[None])[0].to(gain)
    overlap = (normed * with_gain).sum(dim=-1, keepdim=True)
    return overlap / with_gain.square().sum(dim=-1, keepdim=True).clamp(min=_TINY)


def mlp_output(
    block: Block, hooked_norm: TensorMap | None, shape: torch.Size, values: Float[Tensor, "token d_model"]
) -> Float[Tensor, "token d_model"]:
    """Return what an MLP adds to the stream if its output is `values`: those, after any norm that follows the MLP.

    `hooked_norm` is that norm with the user's hooks, if they changed anything in it. It takes a tensor of `shape`.
    """
    if hooked_norm is None:
        return block.after_mlp.plain(values[None])[0]
    return hooked_norm(values.reshape(shape).clone()).reshape(values.shape)
