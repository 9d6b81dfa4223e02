"""Scores within a mixture of experts, in closed form.

With routing weights ``w`` and ``r = W_out v``, neuron `j` of expert `e` adds the term ``r_j ∇(w_e post_j)`` to the
centroid, and removing the neuron takes that term out. By the product rule, the term has three parts: the neuron's two
input weights, each scaled by a gain as in any gated MLP, and ``r_j post_j ∇w_e``, which flows through the router. Each
sample of the ball is routed afresh, since an offset can send a token to other experts. Before anything is scored, the
sum of all the terms is checked against the centroid that autograd found in the real layer.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from lch_lens.attribution.running_stats import ScoreChunk, ScoredRows
from lch_lens.attribution.sampling import Ball
from lch_lens.engine.centroids.centroid import Request, SpanResult
from lch_lens.engine.modes import gradients_enabled
from lch_lens.engine.reads import SiteTensor
from lch_lens.models.parts.experts import Expert, Mixture, edited_mixture_error
from lch_lens.models.rounding import tolerance

_VALUES_AT_ONCE = 2**22
"""How many numbers the shifts of one chunk may take while they are computed: 16 MB."""
_ROUNDING_MARGIN = 16
"""How many times the dtype's tolerance the closed form's centroid may be from autograd's."""


@dataclass(frozen=True)
class MixtureState:
    """What one forward pass read of a mixture of experts. A row is one chosen position of one example."""

    mixture: Mixture
    x: Float[Tensor, "row d_model"]
    """The layer's input."""
    v: Float[Tensor, "row d_model"]
    """The readout."""
    centroid: Float[Tensor, "row d_model"]
    """The centroid by autograd, through the real layer."""
    positions: Int[Tensor, "batch pos"]
    """Each row's position among its example's real tokens. It is -1 for padding, and outside `end_pos`."""

    @property
    def layer(self) -> int:
        """The number of the mixture's layer."""
        return self.mixture.layer

    @classmethod
    def of(cls, mixture: Mixture, start: SiteTensor, result: SpanResult, request: Request) -> MixtureState:
        """Gather what scoring a mixture's neurons needs: its input, readout and centroid, at the positions scored."""
        x, layout = start

        def at_chosen_positions(tensor: Tensor) -> Float[Tensor, "row d"]:
            return layout.select(tensor, request.pos).reshape(-1, tensor.shape[-1])

        # Places count from 1, so a 0 marks a token that isn't scored, and becomes the position -1.
        places = layout.token_numbers(x)
        is_summed = layout.mask(x, request.end_pos)
        if is_summed is not None:
            places = places * is_summed
        return cls(
            mixture,
            x=at_chosen_positions(x),
            v=at_chosen_positions(result.end.v),
            centroid=at_chosen_positions(result.centroid),
            positions=at_chosen_positions(places).reshape(len(x), -1) - 1,
        )


def mixture_scores(state: MixtureState, ball: Ball, groups: Sequence[Sequence[int]] | None) -> Iterator[ScoreChunk]:
    """Yield how far removing neurons moves a mixture of experts' centroid, at each scored position and sample.

    Each of `groups` is a set of neurons that are removed together. With None, every neuron is removed alone.
    """
    mixture = state.mixture
    d_model = state.x.shape[1]
    scored_rows = ScoredRows.from_positions(state.positions)
    membership = None if groups is None else _membership(mixture, groups, state.x.device)
    values_per_point = mixture.count * mixture.width + len(groups or ()) * d_model
    points_at_once = max(1, _VALUES_AT_ONCE // values_per_point)
    for rows in scored_rows.split(points_at_once):
        _check_closed_form(state, rows)

    all_offsets = ball.offsets(d_model, state.x.device)
    for first_sample in range(0, len(ball), points_at_once):
        offsets = all_offsets[first_sample : first_sample + points_at_once]
        for rows in scored_rows.split(max(1, points_at_once // len(offsets))):
            points = (state.x[rows.index, None] + offsets).flatten(end_dim=1).to(state.x.dtype)
            readouts = state.v[rows.index].repeat_interleave(len(offsets), dim=0)
            shifts, centroids = _closed_form(mixture, points, readouts, membership)
            lengths = centroids.norm(dim=-1).view(-1, len(offsets))
            yield ScoreChunk(rows, first_sample, shifts.view(*lengths.shape, -1), lengths)


def _membership(
    mixture: Mixture, groups: Sequence[Sequence[int]], device: torch.device
) -> Float[Tensor, "group expert neuron"]:
    """Return 1 where an expert's neuron is in a group, and 0 elsewhere. Groups number neurons through all experts."""
    membership = torch.zeros(len(groups), mixture.count * mixture.width, device=device)
    for row, group in zip(membership, groups, strict=True):
        row[list(group)] = 1
    return membership.unflatten(1, (mixture.count, mixture.width))


def _check_closed_form(state: MixtureState, rows: ScoredRows) -> None:
    """Refuse a mixture whose closed-form centroid is further from autograd's than the dtype's rounding allows.

    The neurons' scores rest on the closed form, which knows nothing of a hook that edits the experts.
    """
    no_groups = _membership(state.mixture, [], state.x.device)  # Only the centroids are needed.
    centroids = _closed_form(state.mixture, state.x[rows.index], state.v[rows.index], no_groups).centroids
    errors = (centroids - state.centroid[rows.index]).norm(dim=-1)
    if (errors > _ROUNDING_MARGIN * tolerance(state.x.dtype) * centroids.norm(dim=-1)).any():
        raise edited_mixture_error(state.layer)


class _ClosedForm(NamedTuple):
    """What the closed form gives at some inputs of a mixture."""

    shifts: Float[Tensor, "point removal"]
    """How far the centroid moves without each neuron, or without each group."""
    centroids: Float[Tensor, "point d_model"]
    """The centroid with nothing removed."""


def _closed_form(
    mixture: Mixture,
    x: Float[Tensor, "point d_model"],
    v: Float[Tensor, "point d_model"],
    membership: Float[Tensor, "group expert neuron"] | None,
) -> _ClosedForm:
    """Return the mixture's centroid at each input, and how far each removal moves it, in float32 or wider.

    An expert adds nothing at an input that isn't routed to it, so its neurons' shifts are zero there.

    Args:
        membership: Which neurons each group removes. With None, every neuron is removed alone.
    """
    dtype = torch.promote_types(x.dtype, torch.float32)
    routing = _route(mixture, x, dtype)
    x = x.to(dtype)
    v = v.to(dtype)
    centroids = torch.zeros_like(x)
    if membership is None:
        neuron_shifts = x.new_zeros(len(x), mixture.count, mixture.width)
    else:
        group_terms = x.new_zeros(len(x), len(membership), x.shape[1])
    for number, expert, points, slots in mixture.assignments(routing.experts):
        terms = _expert_terms(
            expert, x[points], v[points], routing.weights[points, slots], routing.gradients[points, slots]
        )
        centroids.index_add_(0, points, terms.total())
        if membership is None:
            neuron_shifts[points, number] = terms.lengths()
        else:
            group_terms.index_add_(0, points, terms.group_totals(membership[:, number]))
    shifts = neuron_shifts.flatten(1) if membership is None else group_terms.norm(dim=-1)
    return _ClosedForm(shifts, centroids)


class _Routing(NamedTuple):
    """Where the router sends some inputs. Each input has one slot for each expert that it goes to."""

    experts: Int[Tensor, "point slot"]
    weights: Float[Tensor, "point slot"]
    gradients: Float[Tensor, "point slot d_model"]
    """The gradient of each routing weight in the layer's input."""


def _route(mixture: Mixture, x: Float[Tensor, "point d_model"], dtype: torch.dtype) -> _Routing:
    """Run a mixture's router, and differentiate its weights, since part of the centroid flows through them."""
    with gradients_enabled():
        leaf = x.detach().clone().requires_grad_()
        experts, weights = mixture.route(leaf)
        # Inputs are routed independently, so one backward pass for each slot serves them all.
        gradients = [torch.autograd.grad(slot.sum(), leaf, retain_graph=True)[0] for slot in weights.unbind(1)]
    return _Routing(experts, weights.detach().to(dtype), torch.stack(gradients, dim=1).to(dtype))


@dataclass(frozen=True)
class _ExpertTerms:
    """What each neuron of one expert adds to the centroid, at the inputs that are routed to that expert.

    Neuron `j` adds the term ``pre_gain[j] w_pre[:, j] + up_gain[j] w_up[:, j] + router_gain[j] router_gradient``.
    """

    w_pre: Float[Tensor, "d_model neuron"]
    w_up: Float[Tensor, "d_model neuron"]
    router_gradient: Float[Tensor, "point d_model"]
    """The gradient of this expert's routing weight in the layer's input."""
    pre_gain: Float[Tensor, "point neuron"]
    up_gain: Float[Tensor, "point neuron"]
    router_gain: Float[Tensor, "point neuron"]
    """``r_j post_j``: what the neuron writes along the readout, before the routing weight scales it."""
    bias_gain: Float[Tensor, " point"] | int
    """The same for the expert's output bias, which belongs to no neuron. It is 0 if there is no bias."""

    def total(self) -> Float[Tensor, "point d_model"]:
        """Return the expert's whole part of the centroid: the terms of all its neurons, and that of its bias."""
        through_router = (self.router_gain.sum(dim=1) + self.bias_gain)[:, None] * self.router_gradient
        return self.pre_gain @ self.w_pre.T + self.up_gain @ self.w_up.T + through_router

    def lengths(self) -> Float[Tensor, "point neuron"]:
        """Return the length of each neuron's term, which is how far the centroid moves without that neuron.

        The squared length is multiplied out into dot products, to avoid a tensor of `[point, neuron, d_model]`.
        """
        a = self.pre_gain
        b = self.up_gain
        c = self.router_gain
        squares = a.square() * self.w_pre.square().sum(dim=0) + b.square() * self.w_up.square().sum(dim=0)
        squares += c.square() * self.router_gradient.square().sum(dim=1, keepdim=True)
        pre_with_up = a * b * (self.w_pre * self.w_up).sum(dim=0)
        router_with_both = c * (a * (self.router_gradient @ self.w_pre) + b * (self.router_gradient @ self.w_up))
        squares += 2 * (pre_with_up + router_with_both)
        return squares.clamp_(min=0).sqrt_()

    def group_totals(self, membership: Float[Tensor, "group neuron"]) -> Float[Tensor, "point group d_model"]:
        """Return, for each group, the sum of the terms of this expert's neurons that are in the group."""
        pre_gain = self.pre_gain[:, None] * membership
        up_gain = self.up_gain[:, None] * membership
        router_gain = (self.router_gain[:, None] * membership).sum(dim=2, keepdim=True)
        return pre_gain @ self.w_pre.T + up_gain @ self.w_up.T + router_gain * self.router_gradient[:, None]


def _expert_terms(
    expert: Expert,
    x: Float[Tensor, "point d_model"],
    v: Float[Tensor, "point d_model"],
    routing_weight: Float[Tensor, " point"],
    router_gradient: Float[Tensor, "point d_model"],
) -> _ExpertTerms:
    """Work out what an expert's neurons add to the centroid, with the gains by autograd on its activation function."""
    w_out, b_out = expert.out
    r = v @ w_out.detach().to(x.dtype).T
    with gradients_enabled():
        neuron_inputs = [neuron_input.clone().requires_grad_() for neuron_input in expert.inputs(x)]
        post = expert.activation(*neuron_inputs)
        pre_gain, up_gain = torch.autograd.grad(post, neuron_inputs, r * routing_weight[:, None])
    return _ExpertTerms(
        w_pre=expert.pre[0].detach().to(x.dtype),
        w_up=expert.up[0].detach().to(x.dtype),
        router_gradient=router_gradient,
        pre_gain=pre_gain,
        up_gain=up_gain,
        router_gain=r * post.detach(),
        bias_gain=0 if b_out is None else v @ b_out.detach().to(x.dtype),
    )
