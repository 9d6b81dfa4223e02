"""Shared layers: running each row of a pass only through the blocks in which it differs from the first row.

The rows are copies of one input, and the first is left unedited. A row that is first edited in block 8 has the first
row's values in blocks 0 to 7. So each block is given only the rows that *need* it, and every other row gets a copy of
the first row's output. Edits and reads inside a block are shown all the rows, filled in the same way.

Not every model's blocks can be called so. The caller compares the result with a plain pass.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from jaxtyping import Int
from torch import Tensor, nn

from lch_lens.engine.forward import ForwardPass
from lch_lens.engine.taps import Visit
from lch_lens.models.parts.sites import Site


class _BlockRows(NamedTuple):
    """The rows that one block computes."""

    needed: Int[Tensor, " needed"]
    """Their numbers among all rows."""
    stand_ins: Int[Tensor, " row"]
    """For each of all rows, which of the needed ones has its values."""


class SharedLayers:
    """The edit that gives each block only the rows that need it."""

    def __init__(self, layers_by_row: Sequence[range]) -> None:
        """Take the layers that each row needs. The first row is run through all, whatever is said for it."""
        self._layers_by_row = layers_by_row
        self._running: _BlockRows | None = None
        """The rows of the block that is running, unless it has all of them."""

    def install(self, forward: ForwardPass) -> None:
        """Hook each block that some row doesn't need, and have the pass's taps shown all rows."""
        forward.around_visits = self._visit_all_rows
        for layer, block in enumerate(forward.anatomy.blocks):
            is_needed = torch.tensor([layer in layers for layers in self._layers_by_row], device="cpu")
            is_needed[0] = True
            if is_needed.all():
                continue
            stand_ins = (is_needed.cumsum(dim=0) - 1) * is_needed
            device = forward.anatomy.activation_template.device
            rows = _BlockRows(is_needed.nonzero()[:, 0].to(device), stand_ins.to(device))
            forward.before_call(block, partial(self._enter, rows))
            forward.add_forward_hook(block, partial(self._leave, rows), prepend=True)

    def _enter(self, rows: _BlockRows, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        """As a block's pre-hook, cut its arguments down to the rows that need it."""
        self._running = rows
        keep_needed = partial(_select_rows, rows.needed, len(rows.stand_ins))
        return keep_needed(args), {name: keep_needed(value) for name, value in kwargs.items()}

    def _leave(self, rows: _BlockRows, _: nn.Module, _args: object, output: object) -> object:
        """As a block's forward hook, fill in the rows that it wasn't given."""
        self._running = None
        return _select_rows(rows.stand_ins, len(rows.needed), output)

    def _visit_all_rows(self, visit: Visit, site: Site, tensor: Tensor) -> Tensor | None:
        """Show a tap its tensor with all rows, and go on with the needed rows of what it returns."""
        rows = self._running
        if rows is None:
            return visit(site, tensor)
        replacement = visit(site, _rows_of(tensor, rows.stand_ins, len(rows.needed)))
        return None if replacement is None else _rows_of(replacement, rows.needed, len(rows.stand_ins))


def _select_rows(chosen: Int[Tensor, " chosen"], n_rows: int, value: Any) -> Any:
    """Return a block's argument or output with some rows of each tensor that has `n_rows`. A cache is left alone."""
    if isinstance(value, tuple | list) and not isinstance(value, torch.Size):
        rebuild = getattr(value, "_make", type(value))  # A named tuple is made from a list by `_make`.
        return rebuild([_select_rows(chosen, n_rows, item) for item in value])
    has_rows = isinstance(value, Tensor) and value.ndim > 1 and len(value) == n_rows
    return _rows_of(value, chosen, n_rows) if has_rows else value


def _rows_of(tensor: Tensor, chosen: Int[Tensor, " chosen"], n_rows: int) -> Tensor:
    """Return some of a tensor's `n_rows` rows. Its first axis may merge them with the tokens, as in many MLPs."""
    return tensor.unflatten(0, (n_rows, -1))[chosen.to(tensor.device)].flatten(0, 1)
