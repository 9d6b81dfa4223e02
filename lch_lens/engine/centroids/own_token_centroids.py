"""Each token's own centroid, ``∂(v·f_i)/∂x_i``, for every position `i` of a span from `x` to `f`.

In a causal model, every path from `x_i` to `f_i` stays at position `i`. So one backward pass gives all the centroids,
if attention passes gradient to a position's own key and value and to no other's. `OwnAttention` arranges that.

Anything else that mixes positions, such as a convolution or a user's hook, would *leak* gradient from one position to
another. So the pass's own graph is tested: a readout at some positions must give no gradient at the others. If there is
a leak, or if attention looks ahead, the same graph is differentiated once for each position instead.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Bool
from torch import Tensor, nn
from tqdm.auto import tqdm

from lch_lens.engine.centroids.own_attention import OwnAttention
from lch_lens.engine.centroids.readout import fixed_noise
from lch_lens.engine.positions import Pos, TokenLayout
from lch_lens.engine.state.span_graph import graph_signature
from lch_lens.engine.user_code import runs_only_library_code
from lch_lens.models.rounding import tolerance

PullBack = Callable[[Tensor], Tensor]
"""Takes a readout in the shape of a span's end, and returns a gradient in the shape of its start."""

_IRREGULAR_PATTERN = (False, True, False, False, True, True, True, False)
"""Which of every eight columns are read in the quick test for leaks."""
_SMALLEST_ALLOWED_ERROR = 0.01
_ERROR_TOLERANCES = 8
"""A one-pass centroid may be off by this many rounding tolerances, or by `_SMALLEST_ALLOWED_ERROR` if that is more."""
_SECONDS_BEFORE_PROGRESS_BAR = 2

_LEAK_FREE_GRAPHS: WeakKeyDictionary[nn.Module, set[int]] = WeakKeyDictionary()
"""By model, the signatures of graphs that passed the test. In library code, a graph's operations decide if it leaks."""


@dataclass(frozen=True)
class OwnCentroids:
    """Gets each token's own centroid from the graph of one span in one pass."""

    ordinary_pull_back: PullBack
    """The plain backward pass, in which each position's gradient includes its effect on later positions."""
    start_layout: TokenLayout
    end_layout: TokenLayout

    def fastest_pull_back(self, attention: OwnAttention, end: Tensor, v: Tensor, pos: Pos) -> PullBack:
        """Return a function from a readout to own centroids: one backward pass if that is right, else one per position.

        Args:
            attention: What hooked the attention products of this pass.
            end: The span's end tensor, with its graph.
            v: A readout in the end's shape.
            pos: The positions that are wanted. The slow way leaves the others zero.
        """
        if attention.looks_ahead(v.device) or not self._one_pass_is_right(attention, end, v):
            return partial(self._one_position_at_a_time, pos)
        return partial(self._in_one_pass, attention)

    def _in_one_pass(self, attention: OwnAttention, v: Tensor) -> Tensor:
        """Return all tokens' own centroids by one backward pass. That is right only if attention alone mixes tokens."""
        with attention.restricted():
            return self.ordinary_pull_back(v)

    def _one_position_at_a_time(self, pos: Pos, v: Tensor) -> Tensor:
        """Return own centroids by one ordinary backward pass for each column that `pos` picks in any example."""
        columns = torch.arange(self.end_layout.length(v), device="cpu")
        grid = torch.empty(len(v), len(columns), device="cpu")
        is_wanted = TokenLayout("", 1, self.end_layout.token_mask).mask(grid, pos, "pos")
        wanted_columns = columns if is_wanted is None else columns[is_wanted.any(dim=0)]
        centroids = v.new_zeros(())
        for column in tqdm(wanted_columns, "Own centroids", delay=_SECONDS_BEFORE_PROGRESS_BAR, leave=False):
            centroids = centroids + self._exact_at_column(v, columns == column)
        return centroids

    def _exact_at_column(self, v: Tensor, is_column: Bool[Tensor, " pos"]) -> Tensor:
        """Return the own centroid at one column, and zero elsewhere, by reading the end at that column alone."""
        gradient = self.ordinary_pull_back(_zero_outside(v, self.end_layout, is_column))
        return _zero_outside(gradient, self.start_layout, is_column)

    def _one_pass_is_right(self, attention: OwnAttention, end: Tensor, v: Tensor) -> bool:
        """Return whether one backward pass, with attention's gradient kept within each position, gives own centroids.

        It doesn't if anything else mixes positions, so that is tested. Library code treats all positions alike, so one
        quick test on a long enough input serves all later graphs of the same operations. Other passes get a full test.
        """
        forward = attention.forward
        n_columns = self.end_layout.length(v)
        if n_columns == 1:
            return True
        is_as_written = runs_only_library_code(forward.anatomy.modules, forward.caching_hook_ids)
        leak_free_signatures = _LEAK_FREE_GRAPHS.setdefault(forward.anatomy.root, set())
        signature = graph_signature(end)
        if is_as_written and signature in leak_free_signatures:
            return True
        is_quick = is_as_written and n_columns >= len(_IRREGULAR_PATTERN)
        column_sets = [_irregular_half(n_columns)] if is_quick else _halves_by_bit(n_columns)
        if not self._stays_within_positions(attention, v, column_sets):
            return False
        if is_quick:
            leak_free_signatures.add(signature)
        return True

    def _stays_within_positions(
        self, attention: OwnAttention, v: Tensor, column_sets: list[Bool[Tensor, " pos"]]
    ) -> bool:
        """Return whether a random readout on each set of columns gives gradient only there, and of the right value.

        The value is compared with an ordinary backward pass at one column, the last of the last set.
        """
        probe = fixed_noise(v.shape[-1:], v).expand_as(v)
        is_real = self.end_layout.mask(v)
        if is_real is not None:
            probe = probe * is_real
        for is_read in column_sets:
            gradient = self._in_one_pass(attention, _zero_outside(probe, self.end_layout, is_read))
            if _zero_outside(gradient, self.start_layout, ~is_read).any():
                return False

        columns = torch.arange(len(is_read), device="cpu")
        is_last_read = columns == columns[is_read].max()
        exact = self._exact_at_column(probe, is_last_read).float()
        error = _zero_outside(gradient, self.start_layout, is_last_read) - exact
        allowed_error = max(_SMALLEST_ALLOWED_ERROR, _ERROR_TOLERANCES * tolerance(v.dtype))
        is_wrong = error.norm() > allowed_error * exact.norm()
        return not is_wrong


def _halves_by_bit(n_columns: int) -> list[Bool[Tensor, " pos"]]:
    """Return the sets of columns that test for gradient leaking between positions: two for each bit of the index.

    Any two columns differ in some bit, so for any leak there is a set that holds its source and not its destination.
    """
    columns = torch.arange(n_columns, device="cpu")
    halves = []
    for bit in range((n_columns - 1).bit_length()):
        is_set = (columns >> bit) % 2 == 1
        halves += [~is_set, is_set]
    return halves


def _irregular_half(n_columns: int) -> Bool[Tensor, " pos"]:
    """Return about half the columns, to test for gradient leaking between positions. A period would hide some leaks."""
    pattern = torch.tensor(_IRREGULAR_PATTERN, device="cpu")
    columns = torch.arange(n_columns, device="cpu")
    rotations = columns // len(pattern)  # Each repeat of the pattern is rotated one step further.
    return pattern[(columns + rotations) % len(pattern)]


def _zero_outside(tensor: Tensor, layout: TokenLayout, is_kept: Bool[Tensor, " pos"]) -> Tensor:
    """Return a tensor with zeros at every column of its position axis but the kept ones."""
    assert layout.axis is not None
    return tensor.movedim(layout.axis, -1).where(is_kept.to(tensor.device), 0).movedim(-1, layout.axis)
