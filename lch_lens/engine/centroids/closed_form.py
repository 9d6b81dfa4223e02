"""The closed form of an MLP's centroid, which needs no backward pass through the MLP.

A plain MLP computes ``act(pre) W_out``, where ``pre = x W_pre``. With ``r = W_out v``, the readout as the neurons see
it, the centroid is ``g W_preᵀ``. Here ``g = act'(pre) * r`` are the *gains*: the gradient at each neuron's input.

A gated MLP computes ``(act(pre) * up) W_out``, where ``up = x W_up``. It has two gains, ``act'(pre) * up * r`` at `pre`
and ``act(pre) * r`` at `up`, and its centroid is the sum of their products with `W_preᵀ` and `W_upᵀ`.

`mlp_reader.py` decides in which passes this form holds.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from lch_lens.engine.modes import gradients_enabled
from lch_lens.models.parts.mlp import HiddenLayer, MlpWeights
from lch_lens.models.rounding import tolerance

_TOLERANCES = 4
"""By how many rounding tolerances two ways of computing one tensor may differ."""


@dataclass(frozen=True)
class Gains:
    """The gradient of ``v·output`` at each neuron's input, or in a gated MLP at each of its two inputs."""

    pre: Float[Tensor, "*rows neuron"]
    """At the input of the activation function."""
    up: Float[Tensor, "*rows neuron"] | None = None
    """At the linear factor that multiplies the activation. None in a plain MLP."""


@dataclass(frozen=True)
class NeuronState:
    """An MLP's neurons at the chosen positions of one forward pass: all that the closed form needs."""

    layer: int
    hidden: HiddenLayer
    """The MLP's linear maps and its activation function."""
    recovered: MlpWeights | None
    """The checkpoint's weights, if the model's own were processed."""
    pre: Float[Tensor, "*rows neuron"]
    """The input of the activation function."""
    up: Float[Tensor, "*rows neuron"] | None
    """The linear factor of a gated MLP. None in a plain one."""
    r: Float[Tensor, "*#rows neuron"]
    """``W_out v``, the gradient at the neurons' outputs."""
    observed: Gains | None
    """The gains as autograd found them, if a hook or a patch may have edited the neurons."""
    positions: Int[Tensor, "*rows 1"] | None = None
    """Each row's position among its example's real tokens; -1 for padding, and outside `end_pos`."""

    @cached_property
    def weights(self) -> MlpWeights:
        """The MLP's unprocessed weights. Read lazily, as unpacking all offloaded or quantised layers fills memory."""
        return self.recovered or self.hidden.weights()


def neuron_gains(
    hidden: HiddenLayer,
    pre: Float[Tensor, "*rows neuron"],
    up: Float[Tensor, "*rows neuron"] | None,
    r: Float[Tensor, "*#rows neuron"],
) -> Gains:
    """Return the gains for these inputs of the neurons, taking the slope from the model's own activation function."""
    r = r.to(pre.dtype)
    if up is None and hidden.gelu is not None:  # torch's kernel gives the slope without computing the activation.
        return Gains(torch.ops.aten.gelu_backward(r.expand_as(pre), pre, approximate=hidden.gelu))

    with gradients_enabled():
        leaf = pre.clone() if pre.is_inference() else pre.detach()
        leaf.requires_grad_()
        activation = hidden.activation(leaf)
        gradient_at_activation = r.expand_as(pre) if up is None else up * r
        (pre_gain,) = torch.autograd.grad(activation, leaf, gradient_at_activation)
    activation = activation.detach()
    # ReLU's slope at NaN is 1, which would pass for a result. Adding zero times the value keeps the NaN.
    pre_gain = pre_gain + 0 * activation
    return Gains(pre_gain, None if up is None else activation * r)


def mlp_centroid(gains: Gains, weights: MlpWeights) -> Float[Tensor, "*rows d_in"]:
    """Return an MLP's centroid, by carrying the gains back through the weights that feed the neurons."""
    centroid = gains.pre.to(weights.w_pre.dtype) @ weights.w_pre.T
    if gains.up is not None and weights.w_up is not None:
        centroid += gains.up.to(weights.w_up.dtype) @ weights.w_up.T
    return centroid


def differs(actual: Tensor, expected: Tensor, dtype: torch.dtype) -> Bool[Tensor, ""]:
    """Return whether any entry is further from the expected one than rounding in `dtype` explains."""
    expected = expected.float()
    # An entry near zero may be a sum of large terms, so it is allowed the error of a typical entry of its vector too.
    root_mean_square = expected.square().mean(dim=-1, keepdim=True).sqrt()
    scale = expected.abs() + root_mean_square
    return ((actual - expected).abs() > _TOLERANCES * tolerance(dtype) * scale).any()
