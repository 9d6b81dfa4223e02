"""What each head and each MLP adds to the residual stream, given its values.

A head's output is its slice of the values times its rows of the output projection. Two things can come between the sum
of those and the stream. A user's hook is applied to each head's output, less what it makes of zero. A norm, as in
Gemma 2, scales each head's output by the factor that it finds for the sum. Either way the parts add up to the whole.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor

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


def linear_head_outputs(
    block: Block, weight: Float[Tensor, "entry d_model"], z: Float[Tensor, "token entry"]
) -> Float[Tensor, "token head d_model"]:
    """Return the product of each head's values `z` with that head's rows of the output projection's `weight`."""
    n_heads = block.heads.count
    weight_by_head = rearrange(weight, "(head d) model -> head d model", head=n_heads)
    z_by_head = rearrange(z, "token (head d) -> head token d", head=n_heads)
    return torch.bmm(z_by_head, weight_by_head).transpose(0, 1)


def head_outputs(
    block: Block,
    weight: Float[Tensor, "entry d_model"],
    bias: Float[Tensor, " d_model"],
    hooks: Sequence[HookedCall],
    hooked_norm: TensorMap | None,
    shape: torch.Size,
    z: Float[Tensor, "token entry"],
) -> AttentionParts:
    """Return what each head adds to the stream, after any hooks on the attention's output and any norm after it.

    The parts add up to the real output only if the hooks are linear but for a constant. The pass checks that.

    Args:
        weight: The weight of the output projection, whose bias is `bias`.
        hooks: The user's hooks that changed the attention's output in this pass.
        hooked_norm: The norm after the attention with the user's hooks, if those changed anything in it.
        shape: The shape of the stream, which such hooks are written for.
        z: The heads' values.
    """
    heads = linear_head_outputs(block, weight, z)
    rest = bias.expand_as(heads[:, 0])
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
