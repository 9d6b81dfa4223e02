"""Scores within a mixture of experts, in closed form.

With routing weights ``w`` and ``r = W_out v``, neuron `j` of expert `e` adds the term ``r_j ∇(w_e post_j)`` to the
centroid, and removing the neuron takes that term out. By the product rule, the term has three parts: the neuron's two
input weights, each scaled by a gain as in any gated MLP, and ``r_j post_j ∇w_e``, which flows through the router. A
shared expert's weight is its gate, or a constant. Where ``w`` scales an expert's input, the term has the same form.
Each sample of the ball is routed afresh, since an offset can send a token to other experts. Before anything is scored,
the sum of all the terms is checked against the centroid that autograd found in the real layer.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from lch_lens.attribution.running_stats import ScoreChunk, ScoredRows
from lch_lens.attribution.sampling import Ball
from lch_lens.engine.centroids.centroid import Request, SpanResult
from lch_lens.engine.modes import gradients_enabled
from lch_lens.engine.reads import SiteTensor
from lch_lens.errors import SpanError
from lch_lens.models.parts.experts.banks import Bank, ExpertForm, Routing, affine
from lch_lens.models.parts.experts.mixture import Mixture, edited_mixture_error
from lch_lens.models.parts.experts.routing_probe import LayerCall
from lch_lens.models.parts.weights import Weights
from lch_lens.models.rounding import product_tolerance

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
    is_chosen: Bool[Tensor, "row expert"]
    """Which experts the pass chose."""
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
        with torch.no_grad():
            is_chosen = _chosen_experts(mixture, mixture.probe(LayerCall((x,))).routings())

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
            is_chosen=at_chosen_positions(is_chosen.view(*x.shape[:-1], -1)),
            positions=at_chosen_positions(places).reshape(len(x), -1) - 1,
        )


def require_closed_form(mixture: Mixture) -> None:
    """Refuse a mixture that does more than weigh and add plain or gated experts, by a routing of its input alone."""
    if mixture.later_steps:
        cause = "a norm or a linear map follows its experts"
    elif len(mixture.argument_names) > 1:
        cause = f"its router may also read {mixture.argument_names[1]}"
    elif any(None in bank.forms([0]) for bank in mixture.banks):
        cause = "one of its experts isn't a plain or gated MLP"
    else:
        return
    raise SpanError(
        f"The neurons of Span.mlp({mixture.layer}) can't be scored in closed form, since {cause}. They can be scored "
        f"inside a longer span, such as Span.blocks({mixture.layer})."
    )


def mixture_scores(state: MixtureState, ball: Ball, groups: Sequence[Sequence[int]] | None) -> Iterator[ScoreChunk]:
    """Yield how far removing neurons moves a mixture of experts' centroid, at each scored position and sample.

    Each of `groups` is a set of neurons that are removed together. With None, every neuron is removed alone.
    """
    mixture = state.mixture
    d_model = state.x.shape[1]
    scored_rows = ScoredRows.from_positions(state.positions)
    membership = None if groups is None else _membership(mixture, groups, state.x.device)
    values_per_point = mixture.n_neurons + len(groups or ()) * d_model
    points_at_once = max(1, _VALUES_AT_ONCE // values_per_point)
    for rows in scored_rows.split(points_at_once):
        _check_closed_form(state, rows)

    all_offsets = ball.offsets(d_model, state.x.device)
    for first_sample in range(0, len(ball), points_at_once):
        offsets = all_offsets[first_sample : first_sample + points_at_once]
        for rows in scored_rows.split(max(1, points_at_once // len(offsets))):
            points = (state.x[rows.index, None] + offsets).flatten(end_dim=1).to(state.x.dtype)
            readouts = state.v[rows.index].repeat_interleave(len(offsets), dim=0)
            shifts, centroids, _ = _closed_form(mixture, points, readouts, membership)
            lengths = centroids.norm(dim=-1).view(-1, len(offsets))
            yield ScoreChunk(rows, first_sample, shifts.view(*lengths.shape, -1), lengths)


def _membership(
    mixture: Mixture, groups: Sequence[Sequence[int]], device: torch.device
) -> Float[Tensor, "group neuron"]:
    """Return 1 where one of the layer's neurons is in a group, and 0 elsewhere."""
    membership = torch.zeros(len(groups), mixture.n_neurons, device=device)
    for row, group in zip(membership, groups, strict=True):
        row[list(group)] = 1
    return membership


def _chosen_experts(mixture: Mixture, routings: Sequence[Routing]) -> Bool[Tensor, "token expert"]:
    """Return which of a mixture's experts each token is routed to."""
    by_bank = []
    for bank, routing in zip(mixture.banks, routings, strict=True):
        numbers = torch.arange(bank.count, device=routing.experts.device)
        by_bank.append(((routing.experts[..., None] == numbers) & (routing.weights[..., None] != 0)).any(dim=1))
    return torch.cat(by_bank, dim=1)


def _check_closed_form(state: MixtureState, rows: ScoredRows) -> None:
    """Refuse a mixture whose closed-form centroid is further from autograd's than the dtype's rounding allows.

    The neurons' scores rest on the closed form, which knows nothing of a hook that edits the experts.
    """
    no_groups = _membership(state.mixture, [], state.x.device)  # Only the centroids are needed.
    _, centroids, is_chosen = _closed_form(state.mixture, state.x[rows.index], state.v[rows.index], no_groups)
    errors = (centroids - state.centroid[rows.index]).norm(dim=-1)
    is_off = errors > _ROUNDING_MARGIN * product_tolerance(state.x) * centroids.norm(dim=-1)
    # A batch of another shape is rounded differently, which can break a tie between two experts the other way.
    is_routed_alike = (is_chosen == state.is_chosen[rows.index]).all(dim=1)
    if (is_off & is_routed_alike).any():
        raise edited_mixture_error(state.layer)


class _ClosedForm(NamedTuple):
    """What the closed form gives at some inputs of a mixture."""

    shifts: Float[Tensor, "point removal"]
    """How far the centroid moves without each neuron, or without each group."""
    centroids: Float[Tensor, "point d_model"]
    """The centroid with nothing removed."""
    is_chosen: Bool[Tensor, "point expert"]


def _closed_form(
    mixture: Mixture,
    x: Float[Tensor, "point d_model"],
    v: Float[Tensor, "point d_model"],
    membership: Float[Tensor, "group neuron"] | None,
) -> _ClosedForm:
    """Return the mixture's centroid at each input, and how far each removal moves it, in float32 or wider.

    An expert adds nothing at an input that isn't routed to it, so its neurons' shifts are zero there.

    Args:
        membership: Which neurons each group removes. With None, every neuron is removed alone.
    """
    dtype = torch.promote_types(x.dtype, torch.float32)
    centroids = torch.zeros_like(x, dtype=dtype)
    if membership is None:
        neuron_shifts = centroids.new_zeros(len(x), mixture.n_neurons)
    else:
        group_terms = centroids.new_zeros(len(x), len(membership), x.shape[1])
    with gradients_enabled():
        leaf = x.detach().clone().requires_grad_()
        routings = mixture.route(leaf)
        router_gradients = [_gradients_of_weights(routing, leaf).to(dtype) for routing in routings]

    first_neuron = 0
    for bank, routing, gradients in zip(mixture.banks, routings, router_gradients, strict=True):
        for number, points, terms in _terms_by_expert(bank, routing, gradients, x.to(dtype), v.to(dtype)):
            neurons = slice(first_neuron + number * bank.width, first_neuron + (number + 1) * bank.width)
            centroids.index_add_(0, points, terms.total())
            if membership is None:
                neuron_shifts[points, neurons] = terms.lengths()
            else:
                group_terms.index_add_(0, points, terms.group_totals(membership[:, neurons].to(dtype)))
        first_neuron += bank.count * bank.width
    shifts = neuron_shifts if membership is None else group_terms.norm(dim=-1)
    return _ClosedForm(shifts, centroids, _chosen_experts(mixture, routings))


def _gradients_of_weights(routing: Routing, x: Float[Tensor, "point d_model"]) -> Float[Tensor, "point slot d_model"]:
    """Differentiate each routing weight in the layer's input, since part of the centroid flows through them."""
    if not routing.weights.requires_grad:
        return x.new_zeros(*routing.weights.shape, x.shape[1])
    # Inputs are routed independently, so one backward pass for each slot serves them all.
    totals = routing.weights.sum(dim=0)
    gradients = [torch.autograd.grad(total, x, retain_graph=True, materialize_grads=True)[0] for total in totals]
    return torch.stack(gradients, dim=1)


@dataclass(frozen=True)
class _ExpertTerms:
    """What each neuron of one expert adds to the centroid, at the inputs that are routed to that expert.

    Neuron `j` adds ``router_gain[j] router_gradient``, and ``gain[j] w_in[:, j]`` for each of its input weights.
    """

    w_in: Float[Tensor, "map d_model neuron"]
    gains: Float[Tensor, "map point neuron"]
    router_gradient: Float[Tensor, "point d_model"]
    """The gradient of this expert's routing weight in the layer's input."""
    router_gain: Float[Tensor, "point neuron"]
    """The derivative, in the routing weight, of what the neuron writes along the readout. That is usually
    ``r_j post_j``."""
    bias_gain: Float[Tensor, " point"] | int
    """The same for the expert's output bias, which belongs to no neuron. It is 0 if there is no bias."""

    def total(self) -> Float[Tensor, "point d_model"]:
        """Return the expert's whole part of the centroid: the terms of all its neurons, and that of its bias."""
        through_router = (self.router_gain.sum(dim=1) + self.bias_gain)[:, None] * self.router_gradient
        return (self.gains @ self.w_in.mT).sum(dim=0) + through_router

    def lengths(self) -> Float[Tensor, "point neuron"]:
        """Return the length of each neuron's term, which is how far the centroid moves without that neuron.

        The squared length is multiplied out into dot products, to avoid a tensor of `[point, neuron, d_model]`.
        """
        squares = self.router_gain.square() * self.router_gradient.square().sum(dim=1, keepdim=True)
        squares += 2 * self.router_gain * (self.gains * (self.router_gradient @ self.w_in)).sum(dim=0)
        for gain, weight in zip(self.gains, self.w_in, strict=True):
            squares += gain * (self.gains * (self.w_in * weight).sum(dim=1, keepdim=True)).sum(dim=0)
        return squares.clamp_(min=0).sqrt_()

    def group_totals(self, membership: Float[Tensor, "group neuron"]) -> Float[Tensor, "point group d_model"]:
        """Return, for each group, the sum of the terms of this expert's neurons that are in the group."""
        totals = (self.router_gain @ membership.T)[..., None] * self.router_gradient[:, None]
        for gain, weight in zip(self.gains, self.w_in, strict=True):
            totals += (gain[:, None] * membership) @ weight.T
        return totals


def _terms_by_expert(
    bank: Bank,
    routing: Routing,
    router_gradients: Float[Tensor, "point slot d_model"],
    x: Float[Tensor, "point d_model"],
    v: Float[Tensor, "point d_model"],
) -> Iterator[tuple[int, Int[Tensor, " routed"], _ExpertTerms]]:
    """Yield each of a bank's experts that some input is routed to: its number, those inputs, and its terms there."""
    pairs = bank.assignments(routing)
    numbers = list(pairs.sizes)
    points_of = pairs.by_expert(pairs.tokens)
    weights_of = pairs.by_expert(routing.weights.detach()[pairs.tokens, pairs.slots].to(x.dtype))
    gradients_of = pairs.by_expert(router_gradients[pairs.tokens, pairs.slots])
    for number, form, out in zip(numbers, bank.forms(numbers), bank.output_maps(numbers), strict=True):
        assert form is not None
        points = points_of[number]
        routed = _RoutedInputs(x[points], v[points], weights_of[number], gradients_of[number], routing.weighs_inputs)
        yield number, points, _expert_terms(form, out, routed)


class _RoutedInputs(NamedTuple):
    """The inputs that are routed to one expert."""

    x: Float[Tensor, "point d_model"]
    v: Float[Tensor, "point d_model"]
    weight: Float[Tensor, " point"]
    router_gradient: Float[Tensor, "point d_model"]
    weighs_inputs: bool
    """Whether `weight` multiplies the expert's input, and not its output."""


def _expert_terms(form: ExpertForm, out: Weights, routed: _RoutedInputs) -> _ExpertTerms:
    """Work out what an expert's neurons add to the centroid, with the gains by autograd on its activation function."""
    x = routed.x
    weight = routed.weight[:, None]
    w_out, b_out = out
    w_in = torch.stack([matrix.detach().to(x.dtype) for matrix, _ in form.input_maps])
    r = routed.v @ w_out.detach().to(x.dtype).T
    expert_input = x * weight if routed.weighs_inputs else x
    with gradients_enabled():
        neuron_inputs = [affine(expert_input, linear).detach().clone().requires_grad_() for linear in form.input_maps]
        post = form.activation(*neuron_inputs)
        slopes = torch.stack(torch.autograd.grad(post, neuron_inputs, r))
    return _ExpertTerms(
        w_in=w_in,
        gains=slopes * weight,
        router_gradient=routed.router_gradient,
        router_gain=(slopes * (x @ w_in)).sum(dim=0) if routed.weighs_inputs else r * post.detach(),
        bias_gain=0 if b_out is None or routed.weighs_inputs else routed.v @ b_out.detach().to(x.dtype),
    )
