"""What heads and MLPs add to the residual stream, given their values."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor

from lch_lens.engine.users_hooks import HookedCall, TensorMap, through
from lch_lens.models.parts.stream import Block


def linear_head_outputs(
    block: Block, weight: Float[Tensor, "entry d_model"], z: Float[Tensor, "token entry"]
) -> Float[Tensor, "token head d_model"]:
    """Return each head's product with its part of the output projection."""
    weights = rearrange(weight, "(head d) model -> head d model", head=block.heads.count)
    return torch.bmm(rearrange(z, "token (head d) -> head token d", head=len(weights)), weights).transpose(0, 1)


def head_outputs(
    block: Block,
    weight: Float[Tensor, "entry d_model"],
    bias: Float[Tensor, " d_model"],
    hooks: Sequence[HookedCall],
    hooked_norm: TensorMap | None,
    z: Float[Tensor, "token entry"],
    shape: torch.Size,
) -> tuple[Float[Tensor, "token head d_model"], Float[Tensor, "token d_model"]]:
    """Return what each head adds to the stream, and the rest, which is no head's: the bias, and what hooks add.

    A norm after the heads divides each by the size of their sum. The parts add up to the real output only if the hooks
    are linear but for a constant, which the pass checks.

    Args:
        hooks: Those that changed the attention's output.
        hooked_norm: The norm after that, if hooks changed anything in it.
        shape: That of the tensors that they are written for.
    """
    heads = linear_head_outputs(block, weight, z)
    rest = bias.expand_as(heads[:, 0])
    if hooks:
        constant = through(hooks, torch.zeros_like(rest))
        heads = torch.stack([through(hooks, head) - constant for head in heads.unbind(1)], dim=1)
        rest = through(hooks, rest)
    if not block.after_attention.modules:
        return heads, rest

    norm = block.after_attention.plain
    gain = _gain(norm, rest)
    scale = _scale(norm, gain, heads.sum(dim=1) + rest)
    if hooked_norm is None:
        return heads * (gain * scale).to(heads)[:, None], rest * (gain * scale).to(rest)

    def normed(part: Tensor) -> Tensor:
        return hooked_norm(part.reshape(shape).clone()).reshape(part.shape)

    constant = normed(torch.zeros_like(rest))

    def at_the_scale_of_the_sum(part: Tensor) -> Tensor:
        alone = _scale(norm, gain, part)
        return (normed(part) - constant) * (scale / alone.where(alone != 0, 1)).to(part)

    heads = torch.stack([at_the_scale_of_the_sum(head) for head in heads.unbind(1)], dim=1)
    return heads, at_the_scale_of_the_sum(rest) + constant


def _gain(norm: TensorMap, like: Float[Tensor, "token d_model"]) -> Float[Tensor, " d_model"]:
    """Return a norm's gain, up to a factor. Libraries store it in several ways, so it is found by calling the norm."""
    gain = norm(torch.ones_like(like[None, :1]))[0, 0]
    return gain.to(torch.promote_types(gain.dtype, torch.float32))


def _scale(norm: TensorMap, gain: Tensor, x: Float[Tensor, "token d_model"]) -> Float[Tensor, "token 1"]:
    """Return what a norm multiplies each vector by, besides its gain."""
    scaled, normed = x.to(gain) * gain, norm(x[None])[0].to(gain)
    return (normed * scaled).sum(dim=-1, keepdim=True) / scaled.square().sum(dim=-1, keepdim=True).clamp(min=1e-30)


def mlp_output(
    block: Block, hooked_norm: TensorMap | None, shape: torch.Size, values: Float[Tensor, "token d_model"]
) -> Float[Tensor, "token d_model"]:
    """Return an MLP's output after any norm that follows it. The arguments are as for `head_outputs`."""
    if hooked_norm is None:
        return block.after_mlp.plain(values[None])[0]
    return hooked_norm(values.reshape(shape).clone()).reshape(values.shape)
