"""Positions, counted along each example's real tokens so that padding changes nothing.

A *real* token is one that isn't padding. A *position* counts an example's real tokens, so -1 is its last one. A
*column* is an index into the padded tensor. `TokenLayout` turns positions into columns.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, cast

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lch_lens.errors import CentroidError, SpanError
from lch_lens.models.model_input import TokenMask
from lch_lens.models.parts.sites import Site

Pos = int | slice | Sequence[int] | Tensor | None
"""One position or several. None means all."""
EndPos = Pos | Literal["own"]
"""The positions at which a span's end is read. With "own", each start position reads the end at that same position."""

_LONGER_THAN_ANY_INPUT = 2**24
_NO_COLUMN = -1
"""Fills the index of an example in which a slice picks fewer positions than in the others."""


def is_own(end_pos: EndPos) -> bool:
    """Return whether `end_pos` is "own", which asks for each token's own centroid. Any other string is refused."""
    if isinstance(end_pos, str) and end_pos != "own":
        raise CentroidError(f'end_pos is an integer, a slice, a list or "own", not {end_pos!r}.')
    return isinstance(end_pos, str)


def to_json_value(value: Any) -> Any:
    """Return positions, or any other index or tensor, as plain lists and numbers that JSON can hold.

    A slice becomes ``{"slice": [start, stop, step]}``.
    """
    if isinstance(value, slice):
        return {"slice": to_json_value([value.start, value.stop, value.step])}
    if isinstance(value, range) and value[_LONGER_THAN_ANY_INPUT:]:  # Listing it could use up the memory.
        raise CentroidError(f"{value} is longer than any input. For all positions from one on, pass a slice.")
    if isinstance(value, list | tuple | range):
        return [to_json_value(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def from_json_value(value: Any) -> Any:
    """Return positions that were read from JSON in a form that can index: a stored slice becomes a slice again."""
    return slice(*value["slice"]) if isinstance(value, dict) else value


@dataclass(frozen=True)
class Columns:
    """A choice of columns, padding included, as TransformerLens's `pos_slice` makes it for an activation cache."""

    pick: Callable[..., Tensor]
    """Is given the indices of all the columns, and returns the chosen ones."""


@dataclass(frozen=True)
class TokenLayout:
    """Where one tensor has its positions, and which of them are padding. Its examples are always on the first axis."""

    name: str
    """What an error message calls the tensor."""
    axis: int | None
    """The position axis, or None if the tensor has none."""
    token_mask: TokenMask | None
    """Which columns hold real tokens, or None if all do."""

    def length(self, tensor: Tensor) -> int:
        """Return the size of the tensor's position axis, padding included; or 1 if it has no such axis."""
        return 1 if self.axis is None else tensor.shape[self.axis]

    def applicable_pos(self, pos: Pos) -> Pos:
        """Return `pos`, but None in place of -1 if the tensor has no position axis.

        A sweep's `pos` defaults to -1, the last token, and that default mustn't be refused on a model without tokens.
        """
        is_last_token = isinstance(pos, int) and pos == -1
        return None if is_last_token and self.axis is None else pos

    def select(self, tensor: Tensor, pos: Pos | Columns) -> Tensor:
        """Return the tensor at `pos`, with zeros where an example has fewer such positions than the others.

        A single integer drops the position axis.
        """
        if pos is None:
            return tensor
        columns = self._columns_at(tensor, pos, "pos_slice" if isinstance(pos, Columns) else "pos")
        assert self.axis is not None
        keeps_position_axis = columns.ndim > 1
        examples = torch.arange(len(columns), device=columns.device)
        if keeps_position_axis:
            examples = examples[:, None]
        selected = tensor.movedim(self.axis, 1)[examples, columns]
        other_axes = (1,) * (tensor.ndim - 2)
        is_filler = (columns == _NO_COLUMN).view(*columns.shape, *other_axes)
        selected = selected.masked_fill(is_filler, 0)
        return selected.movedim(1, self.axis) if keeps_position_axis else selected

    def token_numbers(self, tensor: Float[Tensor, "batch *pos d"]) -> Int[Tensor, "batch *pos 1"]:
        """Number each of the tensor's vectors among its example's real ones, from 1. Padding gets 0."""
        shape = (*tensor.shape[:-1], 1)
        is_real = self._token_mask_on(tensor.device)
        if is_real is None:
            is_real = tensor.new_ones(shape, dtype=torch.bool)
        is_real = is_real.flatten(1)
        return (is_real.cumsum(dim=1) * is_real).view(shape)

    def mask(self, tensor: Tensor, pos: EndPos = None, argument: str = "end_pos") -> Bool[Tensor, "..."] | None:
        """Return a mask that broadcasts to the tensor and is True at the real tokens within `pos`.

        The result is None if nothing need be masked: `pos` is None or "own", and there is no padding.

        Args:
            argument: The name under which the user passed `pos`, for error messages. Only "end_pos" may be "own".
        """
        means_every_position = pos is None or (argument == "end_pos" and is_own(pos))
        if means_every_position:
            is_chosen = self._token_mask_on(tensor.device)
        else:
            columns = self._columns_at(tensor, cast(Pos, pos), argument).reshape(len(tensor), -1, 1)
            all_columns = torch.arange(self.length(tensor), device=tensor.device)
            is_chosen = (columns == all_columns).any(dim=1)
        if is_chosen is None or self.axis is None:
            return None
        shape = [1] * tensor.ndim
        shape[0] = len(is_chosen)
        shape[self.axis] = is_chosen.shape[1]
        return is_chosen.view(shape)

    def _token_mask_on(self, device: torch.device) -> Bool[Tensor, "batch pos"] | None:
        """Return which columns hold real tokens, on a device and without waiting for it; None if none is padding."""
        if self.token_mask is None:
            return None
        return torch.from_numpy(self.token_mask).to(device, non_blocking=True)

    def _columns_at(self, tensor: Tensor, pos: Pos | Columns, argument: str) -> Int[Tensor, "batch *picked"]:
        """Return the columns that `pos` picks in each example, on the tensor's device.

        An example with fewer picks than the others is filled up with `_NO_COLUMN`, on the side of the input's padding.
        `argument` is the name under which the user passed `pos`.
        """
        if self.axis is None:
            raise CentroidError(
                f"{argument}= needs a position axis, and {self.name} has shape {tuple(tensor.shape)}. Leave it out."
            )
        picks = self._pick_in_each_example(tensor.shape[self.axis], pos, argument)
        if picks[0].ndim > 1 or not any(pick.numel() for pick in picks):
            raise CentroidError(f"{argument}={pos!r} picks no list of positions. Give an integer, a slice or a list.")
        if picks[0].ndim == 0:
            columns = torch.stack(picks)
        else:
            is_left_padded = self.token_mask is not None and not self.token_mask[:, 0].all()
            side = "left" if is_left_padded else "right"
            columns = pad_sequence(picks, batch_first=True, padding_value=_NO_COLUMN, padding_side=side)
        columns = columns.expand(len(tensor), *columns.shape[1:]).contiguous()
        return columns.to(tensor.device, non_blocking=True)

    def _pick_in_each_example(self, n_columns: int, pos: Pos | Columns, argument: str) -> list[Tensor]:
        """Return, on the CPU, the columns that `pos` picks in each example; one for all if padding can't matter."""
        all_columns = np.arange(n_columns)
        if self.token_mask is None or isinstance(pos, Columns):
            candidates = [all_columns]
        else:
            candidates = [all_columns[is_real] for is_real in self.token_mask]
        try:
            if isinstance(pos, Columns):
                return [pos.pick(torch.from_numpy(all_columns))]
            index = pos if isinstance(pos, slice) else np.array(to_json_value(pos))
            return [torch.tensor(columns[index].copy(), device="cpu") for columns in candidates]
        except torch.OutOfMemoryError:  # It is a RuntimeError too, but no fault of the argument's.
            raise
        except (IndexError, TypeError, ValueError, RuntimeError) as error:
            raise CentroidError(
                f"{argument} doesn't fit: the shortest example has {min(map(len, candidates))} positions ({error}). "
                "Give an integer, a slice or a list of integers in that range."
            ) from None


def tensor_and_layout(site: Site, raw: Tensor, token_mask: TokenMask | None) -> tuple[Tensor, TokenLayout]:
    """Return the tensor that a site's hook received in the shape that users see, examples first, with its layout.

    Args:
        token_mask: Which of the input's tokens are real. Without one, the position axis is guessed from the tensor's
            number of axes.
    """
    tensor = site.view(raw)
    name = f"the tensor at {site.name!r}"
    if token_mask is None or tensor.ndim == 0:
        # Four axes are positions and heads at a hook point, but an image's channels and pixels elsewhere.
        has_positions = tensor.ndim == 3 or (tensor.ndim == 4 and "hook" in site.name)
        return tensor, TokenLayout(name, site.pos_dim if has_positions else None, None)

    n_examples, n_tokens = token_mask.shape
    # OPT's MLPs and the routers of experts merge the example and position axes.
    has_row_per_token = tensor.ndim == 2 and len(tensor) == n_examples * n_tokens
    if has_row_per_token and (n_tokens > 1 or site.tokenwise):
        tensor = rearrange(tensor, "(batch pos) d -> batch pos d", batch=n_examples)

    is_padded = not token_mask.all()
    has_positions = tensor.ndim >= 3 and tensor.shape[site.pos_dim] == n_tokens
    may_hide_padding = is_padded and tensor.ndim >= 3 and not has_positions
    if len(tensor) != n_examples or may_hide_padding:
        raise SpanError(
            f"A span can't start or end at {site.name!r}: its shape {tuple(tensor.shape)} doesn't follow "
            f"the {n_examples} examples of {n_tokens} tokens. Choose another point, or pass one unpadded example."
        )
    return tensor, TokenLayout(name, site.pos_dim if has_positions else None, token_mask if is_padded else None)
