"""Making a centroid latent take a value, by a small change to its MLP's input."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool
from sae_lens import SAE
from torch import Tensor, nn

from lch_lens.calls import public
from lch_lens.engine.centroids.closed_form import Centroid
from lch_lens.engine.edits import Edit
from lch_lens.engine.forward import ForwardPass, following
from lch_lens.engine.positions import Pos, TokenLayout, plain
from lch_lens.errors import CentroidError
from lch_lens.latents.mlp_latents import WITHIN, LatentTarget, MlpLatents, checked_latent
from lch_lens.models.pretrained.tokens import bos_of

_COLUMNS = ["pass", "example", "position", "before", "after", "change", "reached"]


class Steering:
    """What `steer` did, as it goes on."""

    def __init__(self, latents: MlpLatents, target: LatentTarget, pos: Pos, max_change: float) -> None:
        self._latents, self._target, self._pos, self._max_change = latents, target, pos, max_change
        self._tables: list[pd.DataFrame] = []

    def to_frame(self) -> pd.DataFrame:
        """Return a row for each steered token of each pass: the latent's value `before` and `after`, the `change` to
        the MLP's input as a share of its length, and whether the value was `reached`. `after` is from the pass's own
        centroid."""
        return pd.concat(self._tables, ignore_index=True) if self._tables else pd.DataFrame(columns=_COLUMNS)

    @property
    def failures(self) -> pd.DataFrame:
        """The rows of `to_frame` where the value wasn't reached."""
        return (table := self.to_frame())[~table["reached"].astype(bool)]

    def __repr__(self) -> str:
        table = self.to_frame()
        return (
            f"Latent {self._target.latent} reached {self._target.value:.4g} at {table['reached'].sum()} of "
            f"{len(table)} tokens, with the input moved by {table['change'].mean():.1%} of its length on average"
        )


class _Steerer:
    """The edit of each pass, and the record of its outcome."""

    forward: ForwardPass

    def __init__(self, steering: Steering, best_effort: bool) -> None:
        self._best_effort = best_effort
        self.steering, self.latents, self._bos = steering, steering._latents, bos_of(steering._latents.anatomy.model)

    def _chosen(self, x: Tensor, layout: TokenLayout) -> tuple[Bool[np.ndarray, "batch pos"], np.ndarray]:
        """Return which tokens are steered, and every token's position."""
        pos, shape, tokens = self.steering._pos, (len(x), layout.length(x)), self.forward.input.known_tokens
        places = np.broadcast_to(self.forward.positions(shape[1]), shape)
        real = np.ones(shape, dtype=bool) if layout.token_mask is None else layout.token_mask
        if pos is None:
            return real if tokens is None else real & (tokens.cpu().numpy() != self._bos), places
        listed = None if isinstance(pos, slice) else np.atleast_1d(plain(pos))
        wanted = [
            np.arange(n)[pos] if listed is None else np.where(listed < 0, listed + n, listed)
            for n in places.max(axis=1) + 1
        ]
        return real & np.stack(list(map(np.isin, places, wanted))), places

    def shift(self, x: Tensor, layout: TokenLayout) -> Tensor:
        """Return the change to the MLP's input."""
        chosen, places = self._chosen(x, layout)
        self._where = torch.from_numpy(chosen.flatten()).to(x.device)
        rows, target = x.detach().reshape(chosen.size, -1)[self._where], self.steering._target
        shift = self.latents.shift_for(rows, target, self.steering._max_change)
        self._table = pd.DataFrame(
            {"pass": self.forward.passes - 1, "example": chosen.nonzero()[0], "position": places[chosen]}
        )
        self._table["before"] = self.latents.values_at(rows, target.latent).cpu().numpy()
        lengths = rows.to(shift).norm(dim=-1).clamp(min=torch.finfo(shift.dtype).tiny)  # An input of zero isn't moved.
        self._table["change"] = (shift.norm(dim=-1) / lengths).cpu().numpy()
        return shift.new_zeros(chosen.size, shift.shape[-1]).index_put((self._where,), shift).view(x.shape)

    def begin(self, forward: ForwardPass) -> None:
        """Nothing is kept from one pass to the next."""

    end = begin

    @torch.no_grad()
    def add(self, forward: ForwardPass, key: Any) -> None:
        """Judge the pass by its own centroid, which includes whatever else edits the MLP."""
        centroids, target = forward.results[key].centroid.flatten(end_dim=-2)[self._where], self.steering._target
        after = self.latents.encoded(centroids.to(self.latents.dtype))[1][:, target.latent].cpu()
        reached = target.is_met(after, max(WITHIN, 8 * torch.finfo(centroids.dtype).eps))
        self.steering._tables.append(self._table.assign(after=after.numpy(), reached=reached.numpy())[_COLUMNS])
        if not (self._best_effort or reached.all()):
            miss = self.steering.failures.iloc[0]
            raise CentroidError(
                f"Latent {target.latent} can't be brought to {target.value:.4g} at position {miss['position']} of "
                f"example {miss['example']}: it came to {miss['after']:.4g}. Try a larger value or max_change. To go "
                "on with the nearest that is found, pass best_effort=True, and read the failures."
            )


@public
@contextmanager
def steer(
    sae: SAE,
    model: nn.Module,
    latent: int,
    value: float,
    *,
    pos: Pos = None,
    max_change: float = 1.0,
    best_effort: bool = False,
) -> Iterator[Steering]:
    """Within the block, change the input of the SAE's MLP a little, so that a latent takes a value.

    Args:
        sae: An SAE of a plain or gated MLP's centroids.
        model: Its model. The skip connection around the MLP is left as it was.
        latent: The latent's number.
        value: What it should be, to within 2%. 0 switches it off. In a TopK SAE, a value below the others that fire
            can't be reached. Only an SAE whose latents can be negative, as AbsTopK's can, takes a negative one.
        pos: The positions, along each example's real tokens, those in a key-value cache included. In `generate`, -1 is
            the last token of each step. Left out: all but BOS.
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
    # Some kinds of SAE give a latent a negative value, where its input is far below zero.
    far = -1e4 * latents.sae.W_enc.detach().T[[checked_latent(latents.sae, latent)]]
    least = -sys.float_info.max if latents.encoded(far)[1].min() < 0 else 0
    if value is None or isinstance(value, str) or not (least <= value < math.inf and 0 < max_change < math.inf):
        raise CentroidError(f"value must be at least 0 and max_change above 0, not {value!r} and {max_change!r}.")
    if not (
        pos is None or isinstance(pos, slice) or (np.asarray(plain(pos)).dtype.kind == "i" and np.ndim(plain(pos)) < 2)
    ):
        raise CentroidError(f"pos is an integer, a slice or a list of integers, not {pos!r}.")
    steering = Steering(latents, LatentTarget(checked_latent(latents.sae, latent), float(value)), pos, max_change)
    steerer = _Steerer(steering, best_effort)
    reads = {latents.located.span: Centroid(latents.located, latents.request)}
    edits = [Edit(latents.located.start, shift=steerer.shift)]
    with following(latents.anatomy, reads, edits, every_thread=True) as forward:
        steerer.forward, forward.record = forward, steerer
        yield steering
    if forward.passes and steering.to_frame().empty:
        raise CentroidError(f"No token lay at pos={pos!r}, so nothing was steered. Count an example's tokens from 0.")
