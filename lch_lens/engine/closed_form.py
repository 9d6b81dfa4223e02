"""An MLP's centroid without a backward pass.

With ``r = W_out v``, a plain MLP's centroid is ``g W_preᵀ`` for the gains ``g = act'(pre) * r``. A gated
one has two gains, ``act'(pre) * up * r`` and ``act(pre) * r``, and the sum of their two products.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from lch_lens.hosts.mlp import MlpWeights, Neurons


@dataclass(frozen=True)
class Gains:
    """The gradient of ``v·f`` at each neuron's input or inputs."""

    pre: Float[Tensor, "*rows neuron"]
    up: Float[Tensor, "*rows neuron"] | None


def neuron_gains(
    neurons: Neurons,
    pre: Float[Tensor, "*rows neuron"],
    up: Float[Tensor, "*rows neuron"] | None,
    r: Float[Tensor, "*#rows neuron"],
) -> Gains:
    """Return the gains, with the slope taken by autograd from the model's own activation."""
    r = r.to(pre.dtype)
    if up is None and neurons.gelu is not None:
        return Gains(torch.ops.aten.gelu_backward(r.expand_as(pre), pre, approximate=neurons.gelu), None)
    with torch.inference_mode(False), torch.enable_grad():
        leaf = (pre.clone() if pre.is_inference() else pre.detach()).requires_grad_()
        post = neurons.activation(leaf)
        (gain,) = torch.autograd.grad(post, leaf, r.expand_as(pre) if up is None else up * r)
    # ReLU's slope at NaN is 1, which would pass for a result. Adding zero times the value keeps the NaN.
    return Gains(gain + 0 * post.detach(), None if up is None else post.detach() * r)


def mlp_centroid(gains: Gains, weights: MlpWeights) -> Float[Tensor, "*rows d_in"]:
    """Return the centroid that the gains give."""
    centroid = gains.pre.to(weights.w_pre.dtype) @ weights.w_pre.T
    if gains.up is not None and weights.w_up is not None:
        centroid += gains.up.to(weights.w_up.dtype) @ weights.w_up.T
    return centroid
