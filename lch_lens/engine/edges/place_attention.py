"""Making a call of an attention layer attend with only the heads at one place in each group.

Where heads that share keys need their own, the layer is called once for each place in a group, and only that place's
heads are used. Over long prompts, attending with the others would multiply the pass's time and memory by the size of a
group. So the torch functions that attention ends in are given only the heads that count. This is a shortcut, and
`can_attend_by_place` tries it first.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from lch_lens.engine.batch import Batch
from lch_lens.engine.edges.probing import adds_up, probe_input
from lch_lens.engine.edits import Edit
from lch_lens.engine.forward import ForwardPass, run
from lch_lens.engine.reads import Activation
from lch_lens.engine.taps import Stage
from lch_lens.errors import is_out_of_memory
from lch_lens.models import Anatomy
from lch_lens.models.parts.stream import Block

_MATRIX_PRODUCTS = (torch.matmul, Tensor.matmul, Tensor.__matmul__)
_SHAPE_ERRORS = (RuntimeError, ValueError, IndexError, AssertionError)
"""What a layer's own code may raise when its scores have fewer heads than it expects, as with attention sinks."""


class PlaceAttention(TorchFunctionMode):
    """While it is entered, attention computes one head of each group, and gives its output to the whole group."""

    def __init__(self, n_heads: int, group_size: int, place: int) -> None:
        super().__init__()
        self._n_heads = n_heads
        self._group_size = group_size
        self._place = place

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        """Call a torch function, on only this place's heads if it is fused attention or one of its two products."""
        kwargs = kwargs or {}
        if func is functional.scaled_dot_product_attention:
            output = func(*map(self._at_place, args), **{name: self._at_place(value) for name, value in kwargs.items()})
            return output.repeat_interleave(self._group_size, dim=1)
        if func not in _MATRIX_PRODUCTS or len(args) != 2 or not self._has_all_heads(args[1]):
            return func(*args, **kwargs)
        product = func(*map(self._at_place, args), **kwargs)
        is_scores = self._has_all_heads(args[0])  # Otherwise the pattern of the place's heads has met their values.
        return product if is_scores else product.repeat_interleave(self._group_size, dim=1)

    def _has_all_heads(self, value: object) -> bool:
        """Return whether a function's argument has the shape `[batch, head, pos, entry]`, with every head."""
        return isinstance(value, Tensor) and value.ndim == 4 and value.shape[1] == self._n_heads

    def _at_place(self, value: Any) -> Any:
        """Return a copy of this place's heads of an argument that has all heads, and any other argument as it is."""
        if not self._has_all_heads(value):
            return value
        return value[:, self._place :: self._group_size].contiguous()  # A view would keep all heads in memory.


def can_attend_by_place(anatomy: Anatomy, blocks: Sequence[Block], example: Batch | None) -> bool:
    """Return whether `PlaceAttention` leaves the outputs of a place's heads as they are, in every layer with groups."""
    grouped = [(block, blocks[block.keys_from] if block.keys_from is not None else block) for block in blocks]
    trials = [_LastPlace(block, owner.group_size) for block, owner in grouped if owner.group_size > 1]
    sites = [trial.block.heads.site for trial in trials]
    batch = probe_input(anatomy, example)
    expected = run(anatomy, batch, {site: Activation(site) for site in sites})
    # Each layer's other heads are put right again, so that the next layer has its usual input.
    repairs = [Edit(site, baseline=expected[site].tensor) for site in sites[:-1]]
    try:
        actual = run(anatomy, batch, {site: Activation(site, before_edits=True) for site in sites}, [*trials, *repairs])
    except _SHAPE_ERRORS as error:
        if is_out_of_memory(error):
            raise
        return False
    return all(
        adds_up(trial.heads_of(actual[site].tensor), trial.heads_of(expected[site].tensor), anatomy.compute_dtype)
        for trial, site in zip(trials, sites, strict=True)
    )


@dataclass(frozen=True)
class _LastPlace:
    """An edit by which a layer attends with only the last head of each group."""

    block: Block
    group_size: int

    def install(self, forward: ForwardPass) -> None:
        """Enter a `PlaceAttention` as the attention is called, and leave it at the heads' outputs."""
        entered = forward.stack.enter_context(ExitStack())
        mode = partial(PlaceAttention, self.block.heads.count, self.group_size, self.group_size - 1)

        def enter(*_: object) -> None:
            entered.enter_context(mode())

        forward.before_call(self.block.attention, enter)
        forward.tap(self.block.heads.site, lambda *_: entered.close(), stage=Stage.BEFORE_HOOKS)

    def heads_of(self, z: Tensor) -> Tensor:
        """Return the outputs of the heads that attended, from those of all heads."""
        return z.unflatten(-1, (-1, self.group_size, self.block.heads.width))[..., -1, :]
