"""Scores within one MLP, in closed form.

A neuron's *gain* is the gradient of the readout at that neuron's input. An MLP's centroid is the sum of the neurons'
input weights, each scaled by its gain: ``Σ_i g_i W_pre[:, i]``. Removing neuron `i` takes its term out of that sum, and
so moves the centroid by ``|g_i| ‖W_pre[:, i]‖``. A gated neuron has two inputs, `pre` and `up`, so its term is
``a_i W_pre[:, i] + b_i W_up[:, i]``. Moving the MLP's input by an offset moves the neurons' inputs by ``offset W``. So
one forward pass gives the score of every neuron, at every sample of the ball.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from lch_lens.attribution.expert_scores import MixtureState, mixture_scores
from lch_lens.attribution.running_stats import ScoreChunk, ScoredRows
from lch_lens.attribution.sampling import Ball
from lch_lens.engine.centroids.closed_form import Gains, NeuronState, differs, mlp_centroid, neuron_gains
from lch_lens.errors import CentroidError
from lch_lens.models.parts.mlp import MlpWeights

MlpState = NeuronState | MixtureState
"""What a forward pass reads of one layer, so that the layer's neurons can be scored afterwards."""

_SCORES_AT_ONCE = 2**22
"""How many scores one chunk holds: 16 MB."""
_WEIGHTS_PER_STRIP = 2**18
"""How many weights are multiplied at once on a CPU: 1 MB, which fits in its cache."""


def mlp_scores(state: MlpState, ball: Ball) -> Iterator[ScoreChunk]:
    """Yield how far removing each neuron moves the MLP's centroid, at each scored position and each sample."""
    if isinstance(state, MixtureState):
        yield from mixture_scores(state, ball, groups=None)
        return
    products = _WeightProducts.of(state.weights, _working_dtype(state))
    for rows, first_sample, gains in _sampled_gains(state, ball):
        lengths = _centroid_lengths(gains, state.weights)  # This comes first, since the shifts overwrite the gains.
        yield ScoreChunk(rows, first_sample, products.shifts(gains), lengths)


def group_scores(state: MlpState, ball: Ball, groups: Sequence[Sequence[int]]) -> Iterator[ScoreChunk]:
    """Yield how far removing each group of neurons moves the MLP's centroid, at each scored position and each sample.

    The centroid is a sum over neurons, so that distance is the length of the centroid that the group alone would give.
    """
    if isinstance(state, MixtureState):
        yield from mixture_scores(state, ball, groups)
        return
    group_weights = [_input_weights_of(state.weights, list(group)) for group in groups]
    for rows, first_sample, gains in _sampled_gains(state, ball):
        shifts = [
            _centroid_lengths(_gains_of(gains, list(group)), weights)
            for group, weights in zip(groups, group_weights, strict=True)
        ]
        yield ScoreChunk(rows, first_sample, torch.stack(shifts, dim=-1), _centroid_lengths(gains, state.weights))


def _input_weights_of(weights: MlpWeights, neurons: list[int]) -> MlpWeights:
    """Return an MLP's weights with only some neurons' input columns, to compute that group's part of the centroid."""
    w_up = None if weights.w_up is None else weights.w_up[..., neurons]
    return replace(weights, w_pre=weights.w_pre[..., neurons], w_up=w_up)


def _gains_of(gains: Gains, neurons: list[int]) -> Gains:
    """Return the gains of only some neurons, to compute that group's part of the centroid."""
    return Gains(gains.pre[..., neurons], None if gains.up is None else gains.up[..., neurons])


def _centroid_lengths(gains: Gains, weights: MlpWeights) -> Float[Tensor, "row sample"]:
    """Return the length of the centroid that the gains give, in the gains' dtype."""
    return torch.linalg.vector_norm(mlp_centroid(gains, weights), dim=-1, dtype=gains.pre.dtype)


def _working_dtype(state: NeuronState) -> torch.dtype:
    """Return the dtype to score in: float32 or wider, since half precision would round a ball's small offsets away."""
    return torch.promote_types(state.pre.dtype, torch.float32)


class _GainChunk(NamedTuple):
    """The neurons' gains for some rows and some consecutive samples of the ball."""

    rows: ScoredRows
    first_sample: int
    """The number, in the ball, of this chunk's first sample."""
    gains: Gains
    """Each has the shape `[row, sample, neuron]`."""


def _sampled_gains(state: NeuronState, ball: Ball) -> Iterator[_GainChunk]:
    """Yield the gains at every scored position and every sample, in chunks that are small enough to hold."""
    if ball.radius and _is_edited(state):
        raise CentroidError(
            f"A hook or a patch edits the neurons of layer {state.layer}, and what it would do to the samples around "
            "the point is unknown. Pass radius=0, or remove the hook."
        )
    assert state.positions is not None
    scored_rows = ScoredRows.from_positions(state.positions.reshape(len(state.pre), -1))
    n_neurons = state.pre.shape[-1]
    samples_at_once = min(len(ball), max(1, _SCORES_AT_ONCE // n_neurons))
    rows_at_once = max(1, _SCORES_AT_ONCE // (samples_at_once * n_neurons))
    for first_sample in range(0, len(ball), samples_at_once):
        offsets = _neuron_offsets(state, ball, slice(first_sample, first_sample + samples_at_once))
        for rows in scored_rows.split(rows_at_once):
            if state.observed is not None and not ball.radius:
                yield _GainChunk(rows, first_sample, _observed_gains(state, state.observed, rows))
            else:
                yield _GainChunk(rows, first_sample, _gains_at_offsets(state, rows, offsets))


class _NeuronOffsets(NamedTuple):
    """How far each sample moves the neurons' inputs. A plain 0 stands for no move."""

    pre: Float[Tensor, "sample neuron"] | int = 0
    up: Float[Tensor, "sample neuron"] | int = 0


def _neuron_offsets(state: NeuronState, ball: Ball, samples: slice) -> _NeuronOffsets:
    """Carry some of the ball's offsets from the MLP's input, through the input weights, to the neurons' inputs."""
    if not ball.radius:
        return _NeuronOffsets()
    weights = state.weights
    offsets = ball.offsets(len(weights.w_pre), state.pre.device)[samples].to(weights.w_pre)
    return _NeuronOffsets(offsets @ weights.w_pre, 0 if weights.w_up is None else offsets @ weights.w_up)


def _gains_at_offsets(state: NeuronState, rows: ScoredRows, offsets: _NeuronOffsets) -> Gains:
    """Return the neurons' gains at each scored token, with their inputs moved by each of the ball's offsets."""
    pre = _select_rows(state, state.pre, rows) + offsets.pre
    up = None if state.up is None else _select_rows(state, state.up, rows) + offsets.up
    return neuron_gains(state.hidden, pre, up, _select_rows(state, state.r, rows))


def _observed_gains(state: NeuronState, observed: Gains, rows: ScoredRows) -> Gains:
    """Return the gains that autograd found at some scored tokens. Unlike the closed form's, they reflect hooks."""
    up = None if observed.up is None else _select_rows(state, observed.up, rows)
    return Gains(_select_rows(state, observed.pre, rows), up)


def _select_rows(
    state: NeuronState, values: Float[Tensor, "*#tokens neuron"], rows: ScoredRows
) -> Float[Tensor, "#row 1 neuron"]:
    """Pick some scored tokens from a tensor of values by neuron, in float32 or wider, with an axis for ball samples.

    A vector that all tokens share stays one row, which broadcasts.
    """
    if values.ndim == 1:
        selected = values[None]
    else:
        selected = values.expand_as(state.pre).reshape(-1, state.pre.shape[-1])[rows.index]
    return selected[:, None].to(_working_dtype(state))


def _is_edited(state: NeuronState) -> bool:
    """Return whether a hook or a patch changed the neurons: whether autograd's gains differ from the closed form's.

    Rounding in the model's dtype is allowed for. Autograd's gains are absent where only library code ran.
    """
    if state.observed is None:
        return False
    # Without `gelu`, the slope comes from autograd on the model's activation function, as the observed one did.
    expected = neuron_gains(replace(state.hidden, gelu=None), state.pre, state.up, state.r)
    if differs(state.observed.pre, expected.pre, state.pre.dtype):
        return True
    if state.observed.up is None or expected.up is None:
        return False
    return bool(differs(state.observed.up, expected.up, state.pre.dtype))


@dataclass(frozen=True)
class _WeightProducts:
    """The dot products among each neuron's input weights. They turn its gains into the length of its term."""

    pre_pre: Float[Tensor, " neuron"]
    """``‖W_pre[:, i]‖²``."""
    up_up: Float[Tensor, " neuron"] | None = None
    """``‖W_up[:, i]‖²``, if the MLP is gated."""
    pre_up: Float[Tensor, " neuron"] | None = None
    """``W_pre[:, i] · W_up[:, i]``, if the MLP is gated."""

    @classmethod
    def of(cls, weights: MlpWeights, dtype: torch.dtype) -> _WeightProducts:
        """Compute the dot products among each neuron's input weights, which turn its gains into its centroid shift."""
        pre_pre = _column_dots(weights.w_pre, weights.w_pre, dtype)
        if weights.w_up is None:
            return cls(pre_pre)
        up_up = _column_dots(weights.w_up, weights.w_up, dtype)
        pre_up = _column_dots(weights.w_pre, weights.w_up, dtype)
        return cls(pre_pre, up_up, pre_up)

    def shifts(self, gains: Gains) -> Float[Tensor, "row sample neuron"]:
        """Return how far the centroid moves without each neuron. A plain MLP's gains are overwritten to save a copy."""
        if gains.up is None:
            return gains.pre.abs_().mul_(self.pre_pre.sqrt())
        assert self.up_up is not None
        assert self.pre_up is not None
        # This is ‖a W_pre[:, i] + b W_up[:, i]‖², multiplied out. Rounding can take it just below zero.
        a = gains.pre
        b = gains.up
        squared_shifts = a.square() * self.pre_pre + b.square() * self.up_up + 2 * a * b * self.pre_up
        return squared_shifts.clamp_(min=0).sqrt_()


def _column_dots(
    left: Float[Tensor, "d_model neuron"], right: Float[Tensor, "d_model neuron"], dtype: torch.dtype
) -> Float[Tensor, " neuron"]:
    """Return the dot product of each column of `left` with the same column of `right`, in `dtype`.

    On a CPU, the matrices are cut into strips that are contiguous in memory and fit in the cache, which is several
    times faster. Strips of rows give partial sums, which are added. Strips of columns give whole sums, to be joined.
    """
    is_row_major = left.is_contiguous()
    cut_dim = 0 if is_row_major else 1
    strip_size = left.shape[cut_dim]
    if left.is_cpu:
        strip_size = max(1, _WEIGHTS_PER_STRIP // left.shape[1 - cut_dim])
    strips = zip(left.split(strip_size, cut_dim), right.split(strip_size, cut_dim), strict=True)
    dots = [(left_strip.to(dtype) * right_strip).sum(dim=0) for left_strip, right_strip in strips]
    return torch.stack(dots).sum(dim=0) if is_row_major else torch.cat(dots)
