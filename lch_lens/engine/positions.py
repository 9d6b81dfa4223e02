"""Positions, counted along each example's real tokens so that padding changes nothing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Bool, Float, Int
from torch import Tensor

from lch_lens.errors import CentroidError, SpanError
from lch_lens.models.model_input import TokenMask
from lch_lens.models.parts.sites import Site

Pos = int | slice | Sequence[int] | Tensor | None
EndPos = Pos | Literal["own"]


def is_own(end_pos: EndPos) -> bool:
    """Return whether each position is to read the span's end at that same position."""
    if isinstance(end_pos, str) and end_pos != "own":
        raise CentroidError(f'end_pos is an integer, a slice, a list or "own", not {end_pos!r}.')
    return isinstance(end_pos, str)


def plain(value: Any) -> Any:
    """Return positions, or any other index or tensor, as JSON holds them."""
    if isinstance(value, slice):
        return {"slice": plain([value.start, value.stop, value.step])}
    if isinstance(value, range) and value[2**24 :]:
        raise CentroidError(f"{value} is longer than any input. For all positions from one on, pass a slice.")
    if isinstance(value, list | tuple | range):
        return [plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def from_plain(value: Any) -> Any:
    """Undo `plain`."""
    return slice(*value["slice"]) if isinstance(value, dict) else value


@dataclass(frozen=True)
class Columns:
    """Positions picked as an activation cache picks them, padding included."""

    pick: Callable[..., Tensor]


@dataclass(frozen=True)
class TokenLayout:
    """How one tensor's axes map to examples and positions."""

    name: str
    axis: int | None
    """The position axis, if there is one."""
    token_mask: TokenMask | None
    """None if there is no padding."""

    def _index(self, tensor: Tensor, pos: Pos | Columns, argument: str) -> Int[Tensor, "batch *picked"]:
        """Return the columns that `pos` picks in each example; -1 where one has fewer than the rest."""
        if self.axis is None:
            raise CentroidError(
                f"{argument}= needs a position axis, and {self.name} has shape {tuple(tensor.shape)}. Leave it out."
            )
        columns, mask = np.arange(tensor.shape[self.axis]), self.token_mask
        rows = [columns] if mask is None or isinstance(pos, Columns) else [columns[real] for real in mask]
        try:
            if isinstance(pos, Columns):
                picks = [pos.pick(torch.from_numpy(columns))]
            else:
                index = pos if isinstance(pos, slice) else np.array(plain(pos))
                picks = [torch.tensor(row[index].copy(), device="cpu") for row in rows]
        except (IndexError, TypeError, ValueError, RuntimeError) as error:
            raise CentroidError(
                f"{argument} doesn't fit: the shortest example has {min(map(len, rows))} positions ({error}). "
                "Give an integer, a slice or a list of integers in that range."
            ) from None
        if picks[0].ndim > 1 or not any(pick.numel() for pick in picks):
            raise CentroidError(f"{argument}={pos!r} picks no list of positions. Give an integer, a slice or a list.")
        if picks[0].ndim == 0:
            picked = torch.stack(picks)
        else:
            side = "right" if mask is None or mask[:, 0].all() else "left"
            picked = torch.nn.utils.rnn.pad_sequence(picks, batch_first=True, padding_value=-1, padding_side=side)
        return picked.expand(len(tensor), *picked.shape[1:]).contiguous().to(tensor.device, non_blocking=True)

    def _real(self, like: Tensor) -> Bool[Tensor, "batch pos"] | None:
        return None if self.token_mask is None else torch.from_numpy(self.token_mask).to(like.device, non_blocking=True)

    def select(self, tensor: Tensor, pos: Pos | Columns) -> Tensor:
        """Return the tensor at `pos`, with zeros where an example has no such position."""
        if pos is None:
            return tensor
        index = self._index(tensor, pos, "pos_slice" if isinstance(pos, Columns) else "pos")
        assert self.axis is not None
        examples = torch.arange(len(index), device=index.device).view(-1, *[1] * (index.ndim - 1))
        picked = tensor.movedim(self.axis, 1)[examples, index]
        picked = picked.masked_fill((index < 0).view(*index.shape, *[1] * (tensor.ndim - 2)), 0)
        return picked if index.ndim == 1 else picked.movedim(1, self.axis)

    def length(self, tensor: Tensor) -> int:
        """Return how many positions the tensor has: one, if it has no such axis."""
        return 1 if self.axis is None else tensor.shape[self.axis]

    def default(self, pos: Pos) -> Pos:
        """Return `pos`, or None if it is a sweep's default, -1, on a tensor without positions."""
        return None if self.axis is None and isinstance(pos, int) and pos == -1 else pos

    def places(self, tensor: Float[Tensor, "batch *pos d"]) -> Int[Tensor, "batch *pos 1"]:
        """Return each vector's place among its example's real ones, counted from 1; 0 for padding."""
        shape = (*tensor.shape[:-1], 1)
        real = tensor.new_ones(shape, dtype=torch.bool) if (real := self._real(tensor)) is None else real
        return (real.flatten(1).cumsum(dim=1) * real.flatten(1)).view(shape)

    def mask(self, tensor: Tensor, pos: Any = None, argument: str = "end_pos") -> Bool[Tensor, "..."] | None:
        """Return a mask of the real positions within `pos` that broadcasts to the tensor, or None for all."""
        keep = self._real(tensor)
        if pos is not None and not (argument == "end_pos" and is_own(pos)):
            index = self._index(tensor, pos, argument).reshape(len(tensor), -1, 1)
            assert self.axis is not None
            keep = (index == torch.arange(tensor.shape[self.axis], device=tensor.device)).any(dim=1)
        if keep is None or self.axis is None:
            return None
        shape = [len(keep)] + [1] * (tensor.ndim - 1)
        shape[self.axis] = keep.shape[1]
        return keep.view(shape)


def laid_out(site: Site, raw: Tensor, real: TokenMask | None) -> tuple[Tensor, TokenLayout]:
    """Return a site's tensor as users see it, examples first, and its layout."""
    tensor, name = site.view(raw), f"the tensor at {site.name!r}"
    if real is None or tensor.ndim == 0:
        has_positions = tensor.ndim == 3 or (tensor.ndim == 4 and "hook" in site.name)
        return tensor, TokenLayout(name, site.pos_dim if has_positions else None, None)
    batch, length = real.shape
    if tensor.ndim == 2 and len(tensor) == batch * length and (length > 1 or site.tokenwise):
        tensor = rearrange(tensor, "(batch pos) d -> batch pos d", batch=batch)  # OPT and routers flatten the tokens.
    padded = not real.all()
    has_positions = tensor.ndim >= 3 and tensor.shape[site.pos_dim] == length
    if len(tensor) != batch or (padded and tensor.ndim >= 3 and not has_positions):
        raise SpanError(
            f"A span can't start or end at {site.name!r}: its shape {tuple(tensor.shape)} doesn't follow "
            f"the {batch} examples of {length} tokens. Choose another point, or pass one unpadded example."
        )
    return tensor, TokenLayout(name, site.pos_dim if has_positions else None, real if padded else None)
