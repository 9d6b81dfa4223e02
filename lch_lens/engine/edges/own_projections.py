"""Computing heads' queries, keys or values from an input of each head's own.

A head gets the entries that the layer would give it if the whole layer had that head's input. So a norm over all heads,
or over a latent, takes its scale from that input, and what one head reads never changes another.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor, nn

from lch_lens.models.parts.mlp_layouts import Linear
from lch_lens.models.parts.stream import InnerNorm, Projection

UseWeight = Callable[[Tensor], Tensor]
"""Returns one of the model's weights as a pass is to use it: detached, or with its gradient."""


def own_entries(
    projection: Projection, inputs: Float[Tensor, "token reader d_model"], heads: Int[Tensor, " reader"], use: UseWeight
) -> Float[Tensor, "token reader d_head"]:
    """Return some heads' queries, keys or values, given the normed input of each."""
    inputs = rearrange(inputs, "token reader d -> reader token d")
    columns = projection.columns[heads]
    norm = projection.norm
    if norm is not None and norm.width != columns.shape[1]:  # The norm needs the other heads' entries too.
        entries = all_entries(projection, inputs, use)
        entries = entries.take_along_dim(columns[:, None].to(entries.device), dim=2)
    else:
        entries = _only_columns(projection.linear, _through_latent(projection.latent, inputs, use), columns, use)
        entries = entries if norm is None else norm.plain(entries)
    return rearrange(entries, "reader token d -> token reader d")


def input_gradients(
    projection: Projection, inputs: Float[Tensor, "token head d_model"], gradients: Float[Tensor, "token head d_head"]
) -> Float[Tensor, "token head d_model"]:
    """Return the gradient in every head's normed input, given the `gradients` in its entries."""
    if projection.is_linear:  # Then the entries themselves needn't be computed.
        weights = _column_blocks(projection.linear.map.weight().detach(), projection.columns)
        return torch.bmm(gradients.transpose(0, 1), weights.to(gradients).mT).transpose(0, 1)
    heads = torch.arange(len(projection.columns), device="cpu")
    with torch.enable_grad():
        inputs = inputs.detach().requires_grad_()
        return torch.autograd.grad(own_entries(projection, inputs, heads, Tensor.detach), inputs, gradients)[0]


def all_entries(
    projection: Projection, inputs: Float[Tensor, "reader token d_model"], use: UseWeight
) -> Float[Tensor, "reader token entry"]:
    """Return the whole tensor that a projection's site would have, for each of some inputs of the layer."""
    entries = _apply(projection.linear, _through_latent(projection.latent, inputs, use), use)
    if projection.norm is None:
        return entries
    return projection.norm.plain(entries.reshape(len(entries), -1, projection.norm.width)).reshape(entries.shape)


def _through_latent(latent: InnerNorm | None, inputs: Tensor, use: UseWeight) -> Tensor:
    """Return the normed latent that a layer makes of some inputs; or those inputs, if it has none."""
    if latent is None:
        return inputs
    return latent.plain(_apply(latent.linear, inputs, use)[..., : latent.width])


def _apply(linear: Linear, inputs: Tensor, use: UseWeight) -> Tensor:
    """Return a linear map's whole output, from its weights and so without any hook."""
    weight, bias = linear.map.read()
    return nn.functional.linear(inputs, use(weight).T.to(inputs), None if bias is None else use(bias).to(inputs))


def _only_columns(
    linear: Linear, inputs: Float[Tensor, "reader token d_in"], columns: Int[Tensor, "reader d_head"], use: UseWeight
) -> Float[Tensor, "reader token d_head"]:
    """Return some entries of a linear map's output for each reader's input, without computing the others."""
    weight, bias = linear.map.read()
    entries = torch.bmm(inputs, _column_blocks(use(weight), columns).to(inputs))
    return entries if bias is None else entries + use(bias)[columns][:, None].to(entries)


def _column_blocks(
    weight: Float[Tensor, "d_model entry"], columns: Int[Tensor, "reader d_head"]
) -> Float[Tensor, "reader d_model d_head"]:
    """Return each head's adjacent columns of a weight, stacked for `bmm`. Evenly spaced ones are a view, not a copy."""
    starts = columns[:, 0].tolist()
    width = columns.shape[1]
    step = starts[1] - starts[0] if len(starts) > 1 else 1
    if step and starts == list(range(starts[0], starts[-1] + 1, step)):
        return weight[:, starts[0] : starts[-1] + width].unfold(1, width, step).transpose(0, 1)
    return torch.stack([weight[:, start : start + width] for start in starts])
