"""Scores within one MLP, in closed form.

Removing a neuron takes one scaled column of each input weight out of the centroid, so the scores of
all neurons follow from their gains, with no second pass.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from lch_lens.attribution.expert_scores import MixtureState, mixture_scores
from lch_lens.attribution.running_stats import ScoreChunk, ScoredRows
from lch_lens.attribution.sampling import Ball
from lch_lens.engine.centroids.closed_form import Gains, NeuronState, differs, mlp_centroid, neuron_gains
from lch_lens.errors import CentroidError
from lch_lens.models.parts.mlp import MlpWeights

_CHUNK = 2**22
"""Scores held at once: 16 MB."""
_WEIGHT_CHUNK = 2**18


def mlp_scores(state: NeuronState | MixtureState, ball: Ball) -> Iterator[ScoreChunk]:
    """Yield the score of every neuron, for each chosen position and each sample around it."""
    if isinstance(state, MixtureState):
        yield from mixture_scores(state, ball, None)
        return
    weights, dtype = state.weights, torch.promote_types(state.pre.dtype, torch.float32)
    squares = [_column_dots(weights.w_pre, weights.w_pre, dtype)]
    if weights.w_up is not None:
        squares += [_column_dots(w, weights.w_up, dtype) for w in (weights.w_up, weights.w_pre)]
    for rows, first, gains in _sampled_gains(state, ball):
        lengths = _length(gains, weights)
        yield ScoreChunk(rows, first, _shifts(gains, squares), lengths)


def group_scores(
    state: NeuronState | MixtureState, ball: Ball, groups: Sequence[Sequence[int]]
) -> Iterator[ScoreChunk]:
    """Yield the score of each group: removing it takes out the centroid that its neurons alone would give."""
    if isinstance(state, MixtureState):
        yield from mixture_scores(state, ball, groups)
        return
    whole = state.weights

    def part(tensor: Tensor | None, group: Sequence[int]) -> Any:
        return None if tensor is None else tensor[..., list(group)]

    parts = [replace(whole, w_pre=part(whole.w_pre, group), w_up=part(whole.w_up, group)) for group in groups]
    for rows, first, gains in _sampled_gains(state, ball):
        shifts = [
            _length(Gains(part(gains.pre, group), part(gains.up, group)), weights)
            for group, weights in zip(groups, parts, strict=True)
        ]
        yield ScoreChunk(rows, first, torch.stack(shifts, dim=-1), _length(gains, whole))


def _length(gains: Gains, weights: MlpWeights) -> Float[Tensor, "row sample"]:
    return torch.linalg.vector_norm(mlp_centroid(gains, weights), dim=-1, dtype=gains.pre.dtype)


def _sampled_gains(state: NeuronState, ball: Ball) -> Iterator[tuple[ScoredRows, int, Gains]]:
    """Yield some rows, the number of a first sample, and their gains from that sample on, in full precision."""
    if ball.radius and _is_edited(state):
        raise CentroidError(
            f"A hook or a patch edits the neurons of layer {state.layer}, and what it would do to the samples around "
            "the point is unknown. Pass radius=0, or remove the hook."
        )
    weights, n = state.weights, state.pre.shape[-1]
    dtype = torch.promote_types(state.pre.dtype, torch.float32)
    assert state.positions is not None
    rows = ScoredRows.where_scored(state.positions.reshape(len(state.pre), -1))

    def at(tensor: Tensor, chunk: ScoredRows) -> Float[Tensor, "row 1 neuron"]:
        # In half precision, a small shift added to a large input would be rounded away.
        picked = tensor[None] if tensor.ndim == 1 else tensor.expand_as(state.pre).reshape(-1, n)[chunk.index]
        return picked[:, None].to(dtype)

    samples = min(len(ball), max(1, _CHUNK // n))
    for first in range(0, len(ball), samples):
        shift_pre: Tensor | int = 0
        shift_up: Tensor | int = 0
        if ball.radius:
            offsets = ball.offsets(len(weights.w_pre), state.pre.device)[first : first + samples].to(weights.w_pre)
            shift_pre = offsets @ weights.w_pre
            shift_up = 0 if weights.w_up is None else offsets @ weights.w_up
        for chunk in rows.split(max(1, _CHUNK // (samples * n))):
            if (edited := state.observed) is not None and not ball.radius:
                yield chunk, first, Gains(at(edited.pre, chunk), None if edited.up is None else at(edited.up, chunk))
                continue
            up = None if state.up is None else at(state.up, chunk) + shift_up
            yield chunk, first, neuron_gains(state.hidden, at(state.pre, chunk) + shift_pre, up, at(state.r, chunk))


def _is_edited(state: NeuronState) -> bool:
    """Return whether autograd found other gains at the point than the MLP as written has."""
    if state.observed is None:
        return False
    written = neuron_gains(replace(state.hidden, gelu=None), state.pre, state.up, state.r)
    pairs = zip(vars(state.observed).values(), vars(written).values(), strict=True)
    return any(differs(actual, expected, state.pre.dtype) for actual, expected in pairs if actual is not None)


def _shifts(gains: Gains, squares: list[Float[Tensor, " neuron"]]) -> Float[Tensor, "row sample neuron"]:
    """Return how far the centroid moves without each neuron."""
    if gains.up is None:
        return gains.pre.abs_().mul_(squares[0].sqrt())
    a, b = gains.pre, gains.up
    return (a.square() * squares[0] + b.square() * squares[1] + 2 * a * b * squares[2]).clamp_(min=0).sqrt_()


def _column_dots(
    a: Float[Tensor, "d neuron"], b: Float[Tensor, "d neuron"], dtype: torch.dtype
) -> Float[Tensor, " neuron"]:
    """Return each neuron's dot product. On a CPU, strips that fit its cache are several times faster."""
    by_rows = a.is_contiguous()
    dim = 0 if by_rows else 1
    step = max(1, _WEIGHT_CHUNK // a.shape[1 - dim]) if a.is_cpu else a.shape[dim]
    strips = [(x.to(dtype) * y).sum(dim=0) for x, y in zip(a.split(step, dim), b.split(step, dim), strict=True)]
    return torch.stack(strips).sum(dim=0) if by_rows else torch.cat(strips)
