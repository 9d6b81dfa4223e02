"""Scores within a mixture of experts, in closed form.

With routing weights ``w`` and ``r = W_out v``, neuron `j` of expert `e` adds ``r_j ∇(w_e post_j)`` to the centroid: its
two input weights scaled by its gains, as in any gated MLP, and ``r_j post_j ∇w_e`` through the router.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from lch_lens.attribution.running_stats import ScoreChunk, ScoredRows
from lch_lens.attribution.sampling import Ball
from lch_lens.engine.centroids.centroid import Request, SpanResult
from lch_lens.engine.modes import differentiating
from lch_lens.engine.reads import SiteTensor
from lch_lens.models.parts.experts import Mixture, edited_mixture
from lch_lens.models.rounding import tolerance

_CHUNK = 2**22


@dataclass(frozen=True)
class MixtureState:
    """A mixture's inputs at the chosen positions of one forward pass."""

    mixture: Mixture
    x: Float[Tensor, "batch pos d_model"]
    v: Float[Tensor, "batch pos d_model"]
    centroid: Float[Tensor, "batch pos d_model"]
    """By autograd, through the real layer."""
    positions: Int[Tensor, "batch pos"]

    @property
    def layer(self) -> int:
        """The mixture's."""
        return self.mixture.layer

    @classmethod
    def of(cls, mixture: Mixture, start: SiteTensor, result: SpanResult, request: Request) -> MixtureState:
        """Return the state that a pass's reads amount to."""
        x, layout = start
        keep = layout.mask(x, request.end_pos)
        places = layout.places(x) * (1 if keep is None else keep)
        x, v, centroid, places = (
            layout.select(tensor, request.pos).reshape(len(x), -1, tensor.shape[-1])
            for tensor in (x, result.end.v, result.centroid, places)
        )
        return cls(mixture, x, v, centroid, places[..., 0] - 1)


def mixture_scores(state: MixtureState, ball: Ball, groups: Sequence[Sequence[int]] | None) -> Iterator[ScoreChunk]:
    """Yield the score of every neuron, or of each group, for each chosen position and each sample around it."""
    mixture, rows = state.mixture, ScoredRows.where_scored(state.positions)
    x, v, truth = (tensor.flatten(end_dim=1) for tensor in (state.x, state.v, state.centroid))
    total, members = mixture.count * mixture.width, None
    if groups is not None:
        members = torch.zeros(len(groups), total, device=x.device)
        for row, group in zip(members, groups, strict=True):
            row[list(group)] = 1
    at_once = max(1, _CHUNK // (total + len(groups or ()) * x.shape[1]))
    for chunk in rows.split(at_once):
        found, expected = _shifts(mixture, x[chunk.index], v[chunk.index], x.new_zeros(0, total))[1], truth[chunk.index]
        if ((found - expected).norm(dim=-1) > 16 * tolerance(x.dtype) * found.norm(dim=-1)).any():
            raise edited_mixture(mixture.layer)
    offsets = ball.offsets(x.shape[1], x.device)
    for first in range(0, len(ball), at_once):
        own = offsets[first : first + at_once]
        for chunk in rows.split(max(1, at_once // len(own))):
            points = (x[chunk.index, None] + own).flatten(end_dim=1).to(x.dtype)
            shifts, centroids = _shifts(mixture, points, v[chunk.index].repeat_interleave(len(own), dim=0), members)
            lengths = centroids.norm(dim=-1).view(-1, len(own))
            yield ScoreChunk(chunk, first, shifts.view(*lengths.shape, -1), lengths)


def _shifts(
    mixture: Mixture,
    x: Float[Tensor, "row d_model"],
    v: Float[Tensor, "row d_model"],
    members: Float[Tensor, "group neuron"] | None,
) -> tuple[Float[Tensor, "row removal"], Float[Tensor, "row d_model"]]:
    """Return how far the centroid moves without each neuron or group, and the centroid."""
    dtype = torch.promote_types(x.dtype, torch.float32)
    with differentiating():
        leaf = x.detach().clone().requires_grad_()
        index, weights = mixture.route(leaf)
        slopes = [torch.autograd.grad(each.sum(), leaf, retain_graph=True)[0] for each in weights.unbind(1)]
    router, weights, x, v = torch.stack(slopes, dim=1).to(dtype), weights.detach().to(dtype), x.to(dtype), v.to(dtype)
    centroid = torch.zeros_like(x)
    shifts = x.new_zeros(
        (len(x), mixture.count, mixture.width) if members is None else (len(x), len(members), x.shape[1])
    )
    for number, expert, tokens, slots in mixture.chosen(index):
        w_pre, w_up, w_out = (each[0].detach().to(dtype) for each in (expert.pre, expert.up, expert.out))
        r, slope = v[tokens] @ w_out.T, router[tokens, slots]
        with differentiating():
            inputs = [each.clone().requires_grad_() for each in expert.inputs(x[tokens])]
            post = expert.activation(*inputs)
            a, b = torch.autograd.grad(post, inputs, r * weights[tokens, slots, None])
        c = r * post.detach()
        bias: Any = 0 if expert.out[1] is None else v[tokens] @ expert.out[1].detach().to(dtype)
        centroid.index_add_(0, tokens, a @ w_pre.T + b @ w_up.T + (c.sum(dim=1) + bias)[:, None] * slope)
        if members is None:
            squares = a.square() * w_pre.square().sum(dim=0) + b.square() * w_up.square().sum(dim=0)
            squares += c.square() * slope.square().sum(dim=1, keepdim=True)
            squares += 2 * (a * b * (w_pre * w_up).sum(dim=0) + c * (a * (slope @ w_pre) + b * (slope @ w_up)))
            shifts[tokens, number] = squares.clamp_(min=0).sqrt_()
        else:
            own = members.unflatten(1, (mixture.count, -1))[:, number]
            a, b, c = (each[:, None] * own for each in (a, b, c))
            shifts.index_add_(0, tokens, a @ w_pre.T + b @ w_up.T + c.sum(dim=2, keepdim=True) * slope[:, None])
    return shifts.flatten(1) if members is None else shifts.norm(dim=-1), centroid
