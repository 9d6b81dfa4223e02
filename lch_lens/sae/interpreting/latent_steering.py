"""`steer`: making a centroid latent take a value, by a small change to its MLP's input.

A centroid isn't part of the forward pass, so a latent of centroids can't be set directly. Instead, in each pass that
the user runs, a shift of the MLP's input is searched for with which the latent takes the value, and is added at the
chosen tokens. The pass's own centroid is then encoded, to check that the value was really reached.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float, Int
from sae_lens import SAE
from torch import Tensor, nn

from lch_lens.calls import public
from lch_lens.engine.centroids.centroid_reads import Centroid
from lch_lens.engine.edits import Edit
from lch_lens.engine.forward import ForwardPass, following
from lch_lens.engine.positions import Pos, TokenLayout, to_json_value
from lch_lens.engine.state.edit_context import EditContext
from lch_lens.errors import CentroidError
from lch_lens.latents.mlp_latents import TARGET_TOLERANCE, LatentTarget, MlpLatents, checked_latent

_COLUMNS = ["pass", "example", "position", "before", "after", "change", "reached"]

_ROUNDING_STEPS = 8
"""A value also counts as reached within this many of its dtype's epsilons. That is more than 2% only in bfloat16."""
_FAR_BELOW_ZERO = -1e4


class Steering:
    """The record of what `steer` has done. It grows with each pass in its `with` block."""

    def __init__(self, target: LatentTarget) -> None:
        self._target = target
        self._pass_tables: list[pd.DataFrame] = []

    def to_frame(self) -> pd.DataFrame:
        """Return a row for each steered token, by its `pass`, `example` and `position`.

        The row has the latent's value `before` and `after`, the `change` to the MLP's input as a share of its length,
        and whether the value was `reached`. `after` is from the pass's own centroid.
        """
        if not self._pass_tables:
            return pd.DataFrame(columns=_COLUMNS)
        return pd.concat(self._pass_tables, ignore_index=True)

    @property
    def failures(self) -> pd.DataFrame:
        """The rows of `to_frame` where the value wasn't reached."""
        table = self.to_frame()
        return table[~table["reached"].astype(bool)]

    def __repr__(self) -> str:
        table = self.to_frame()
        return (
            f"Latent {self._target.latent} reached {self._target.value:.4g} at {table['reached'].sum()} of "
            f"{len(table)} tokens, with the input moved by {table['change'].mean():.1%} of its length on average"
        )


class _Steerer:
    """Makes each pass's edit with `shift`. As the pass's `listener`, it is then told of the centroid, and checks it."""

    forward: ForwardPass
    """What follows the user's passes. It is set once the `with` block has begun."""
    _is_steered: Bool[Tensor, " batch*pos"]
    """Which tokens of the current pass are steered."""
    _pass_table: pd.DataFrame
    """The current pass's rows of the record, as far as they are known before its centroid."""

    def __init__(
        self, latents: MlpLatents, target: LatentTarget, pos: Pos, max_change: float, best_effort: bool
    ) -> None:
        self.steering = Steering(target)
        self._latents = latents
        self._target = target
        self._pos = pos
        self._max_change = max_change
        self._best_effort = best_effort

    def shift(self, mlp_input: Float[Tensor, "batch ... d"], layout: TokenLayout) -> Float[Tensor, "batch ... d"]:
        """Return the change to the MLP's input that brings the latent to its value, and note it for the report."""
        shape = (len(mlp_input), layout.length(mlp_input))
        positions = np.broadcast_to(self.forward.positions(shape[1]), shape)
        is_steered = self._choose_tokens(mlp_input, positions, layout)
        self._is_steered = torch.from_numpy(is_steered.flatten()).to(mlp_input.device)
        inputs = mlp_input.detach().reshape(is_steered.size, -1)[self._is_steered]
        moves = self._latents.shift_for(inputs, self._target, self._max_change)

        # An input of zero isn't moved, and its change is to be 0, and not 0/0.
        input_lengths = inputs.to(moves).norm(dim=-1).clamp(min=torch.finfo(moves.dtype).tiny)
        self._pass_table = pd.DataFrame(
            {
                "pass": self.forward.n_passes - 1,
                "example": is_steered.nonzero()[0],
                "position": positions[is_steered],
                "before": self._latents.values_at(inputs, self._target.latent).cpu().numpy(),
                "change": (moves.norm(dim=-1) / input_lengths).cpu().numpy(),
            }
        )
        no_shift = moves.new_zeros(is_steered.size, moves.shape[-1])
        return no_shift.index_put((self._is_steered,), moves).view(mlp_input.shape)

    def _choose_tokens(
        self, mlp_input: Tensor, positions: Int[np.ndarray, "batch pos"], layout: TokenLayout
    ) -> Bool[np.ndarray, "batch pos"]:
        """Return which tokens of this pass are steered: those that the SAE covers, at `pos` if that is given.

        `positions` has each token's place among its example's real tokens, those in a key-value cache included.
        """
        is_real = np.ones(positions.shape, dtype=bool) if layout.token_mask is None else layout.token_mask
        latents = self._latents
        is_covered = latents.coverage.pass_mask(
            self.forward, latents.located.start, mlp_input, layout, **latents.rows_for_sink_limits(mlp_input)
        )
        is_steered = is_real & is_covered.cpu().numpy().reshape(positions.shape)
        if self._pos is None:
            return is_steered
        return is_steered & np.stack([_is_at(self._pos, example_positions) for example_positions in positions])

    def begin(self, forward: ForwardPass) -> None:
        """Do nothing. A pass calls this on its listener as it begins, but steering has no state to reset."""

    def end(self, forward: ForwardPass) -> None:
        """Do nothing. A pass calls this on its listener as it ends, by when the steering is already recorded."""

    @torch.no_grad()
    def add(self, forward: ForwardPass, key: Hashable) -> None:
        """Record the steered latent's values in the centroid that the pass has just read under `key`.

        Unless `best_effort` is set, a value that is off its target is refused. The pass's own centroid is judged, and
        not the search's estimate, since something else may edit the MLP too.
        """
        target = self._target
        centroids = forward.results[key].centroid.flatten(end_dim=-2)[self._is_steered]
        _, values = self._latents.encode(centroids.to(self._latents.dtype))
        after = values[:, target.latent].cpu()
        tolerance = max(TARGET_TOLERANCE, _ROUNDING_STEPS * torch.finfo(centroids.dtype).eps)
        is_reached = target.is_met(after, tolerance)
        table = self._pass_table.assign(after=after.numpy(), reached=is_reached.numpy())
        self.steering._pass_tables.append(table[_COLUMNS])
        if self._best_effort or is_reached.all():
            return
        miss = self.steering.failures.iloc[0]
        raise CentroidError(
            f"Latent {target.latent} can't be brought to {target.value:.4g} at position {miss['position']} of "
            f"example {miss['example']}: it came to {miss['after']:.4g}. Try a larger value or max_change. To go "
            "on with the nearest that is found, pass best_effort=True, and read the failures."
        )


def _is_at(pos: Pos, positions: Int[np.ndarray, " pos"]) -> Bool[np.ndarray, " pos"]:
    """Return which of one example's `positions` are named by `pos`. A negative index counts from its last token."""
    length = positions.max() + 1
    if isinstance(pos, slice):
        return np.isin(positions, np.arange(length)[pos])
    listed = np.atleast_1d(to_json_value(pos))
    return np.isin(positions, np.where(listed < 0, listed + length, listed))


@public
def steer(
    sae: SAE,
    model: nn.Module,
    latent: int,
    value: float,
    *,
    pos: Pos = None,
    max_change: float = 1.0,
    best_effort: bool = False,
) -> AbstractContextManager[Steering]:
    """Within a `with` block, change the input of the SAE's MLP a little, so that a latent takes a value.

    Args:
        sae: An SAE of a plain or gated MLP's centroids.
        model: The SAE's model. The skip connection around the MLP is left as it was.
        latent: The latent's number.
        value: What the latent should be, to within 2%, or 6.25% in bfloat16. 0 switches it off, exactly. In a TopK SAE,
            a value below the others that fire can't be reached. Only an SAE whose latents can be negative, as AbsTopK's
            can, takes a negative value.
        pos: The positions, along each example's real tokens, those in a key-value cache included. In `generate`, -1 is
            the last token of each step. Defaults to all. Tokens that the SAE doesn't cover are never steered.
        max_change: The longest change, as a share of the input's length.
        best_effort: Where the value can't be reached, go on with the nearest that was found. By default, such a pass
            is refused.

    Returns:
        A context that gives a `Steering`: how far each input moved, and where the value wasn't reached.

    Example:
        >>> with lch.sae.steer(sae, model, latent, 0) as steering:
        ...     text = model.generate("The keys to the cabinet", max_new_tokens=8)
        >>> steering.to_frame()
    """
    latents = MlpLatents(sae, model)
    latent = checked_latent(latents.sae, latent)
    _check_value_and_change(value, max_change, may_be_negative=_can_be_negative(latents, latent))
    _check_pos(pos)
    target = LatentTarget(latent, float(value))
    new_block = partial(_steering_every_pass, latents, target, pos, max_change, best_effort)
    return EditContext(latents.anatomy, new_block, counts_from_end=_counts_from_end(pos))


def _counts_from_end(pos: Pos) -> bool:
    """Return whether `pos` has a negative index, so that the tokens which it names depend on a pass's length."""
    indices = [pos.start, pos.stop, pos.step] if isinstance(pos, slice) else np.atleast_1d(to_json_value(pos))
    return any(index is not None and index < 0 for index in indices)


@contextmanager
def _steering_every_pass(
    latents: MlpLatents, target: LatentTarget, pos: Pos, max_change: float, best_effort: bool
) -> Iterator[Steering]:
    """Within the `with` block, steer every pass of the model, in every thread, and keep a new record of that."""
    steerer = _Steerer(latents, target, pos, max_change, best_effort)
    reads = {latents.located.span: Centroid(latents.located, latents.request)}
    edits = [Edit(latents.located.start, shift=steerer.shift)]
    with following(latents.anatomy, reads, edits, every_thread=True) as forward:
        steerer.forward = forward
        forward.listener = steerer
        yield steerer.steering
    if forward.n_passes and steerer.steering.to_frame().empty:
        raise CentroidError(f"No token lay at pos={pos!r}, so nothing was steered. Count an example's tokens from 0.")


def _can_be_negative(latents: MlpLatents, latent: int) -> bool:
    """Return whether `steer` may aim below zero, as for AbsTopK, by encoding a long row opposite a latent's encoder."""
    encoder_direction = latents.sae.W_enc.detach().T[[latent]]
    _, values = latents.encode(_FAR_BELOW_ZERO * encoder_direction)
    return bool(values.min() < 0)


def _check_value_and_change(value: float, max_change: float, *, may_be_negative: bool) -> None:
    """Refuse a `value` that no latent of the SAE can take, and a `max_change` that isn't a positive, finite number."""
    lowest = -sys.float_info.max if may_be_negative else 0
    is_number = value is not None and not isinstance(value, str)
    if not (is_number and lowest <= value < math.inf and 0 < max_change < math.inf):
        allowed = "a finite number" if may_be_negative else "at least 0"
        raise CentroidError(f"value must be {allowed} and max_change above 0, not {value!r} and {max_change!r}.")


def _check_pos(pos: Pos) -> None:
    """Refuse a `pos` that isn't None, a slice, an integer or a flat list of integers, before any pass is run."""
    if pos is None or isinstance(pos, slice):
        return
    indices = np.asarray(to_json_value(pos))
    if indices.dtype.kind != "i" or indices.ndim > 1:
        raise CentroidError(f"pos is an integer, a slice or a list of integers, not {pos!r}.")
