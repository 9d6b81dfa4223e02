"""A span, run again on many versions of one example: its start moved, or its neurons scaled, at one position.

There are three routes. Each says when it applies, and the cheapest that reproduces the real pass's centroid is used.

- One token through the span's blocks, with the keys and values of the earlier tokens cached. That is
  enough in a causal model when no later position is read.
- The whole sequence through the span's blocks.
- The whole model, from its input. This serves any span, and runs the user's hooks where they expect.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from lch_lens.engine.batch import Batch
from lch_lens.engine.edits import Edit
from lch_lens.engine.forward import Read, run
from lch_lens.engine.modes import unfused_attention
from lch_lens.engine.reads import Activation, Arguments, read_at
from lch_lens.engine.span_graph import require_second_derivative
from lch_lens.engine.taps import has_users_code
from lch_lens.errors import SpanError
from lch_lens.models import Anatomy, Located
from lch_lens.models.kv_cache import is_kv_cache
from lch_lens.models.parts.layer_units import Units
from lch_lens.models.parts.sites import main_input, main_output
from lch_lens.models.rounding import tolerance

_BlockCall = tuple[nn.Module, tuple[Any, ...], dict[str, Any]]


@dataclass(frozen=True)
class Replay:
    """The centroid at one position of one unpadded example, as a function of an offset to the start and of a factor
    on each neuron. Replays are made and used while gradients are allowed."""

    anatomy: Anatomy
    located: Located
    units: Sequence[Units]
    batch: Batch
    v: Float[Tensor, "1 ..."]
    centroid: Tensor
    """What the real pass found, without the axes of examples and positions."""
    pos: int | None
    """Where the neurons are scaled; None if they have no position, or only one."""
    start_pos: int | None
    cost: float
    """One copy's memory, in tokens."""
    call: Callable[[Batch], Any] | None = None

    def centroids(
        self,
        offsets: Float[Tensor, "copy size"],
        factors: Float[Tensor, "copy neuron"] | None = None,
        *,
        differentiable: bool = False,
    ) -> Float[Tensor, "copy size"]:
        """Return each copy's centroid; if `differentiable`, with a graph back to the factors."""
        leaf = offsets.to(self.centroid).clone().requires_grad_()
        edits = [Edit(self.located.start, shift=leaf.view(-1, *self.centroid.shape), pos=self.start_pos)]
        if factors is not None:
            parts = factors.split([units.count for units in self.units], dim=1)
            edits += [Edit(units.site, keep, pos=self.pos) for units, keep in zip(self.units, parts, strict=True)]
        with unfused_attention() if differentiable else nullcontext():
            end = read_at(self.anatomy, self.batch.repeated(len(leaf)), self.located.end, *edits, call=self.call).tensor
        with require_second_derivative(end) if differentiable else nullcontext():
            return torch.autograd.grad(end, leaf, self.v.expand_as(end), create_graph=differentiable)[0]

    def _reproduces(self) -> bool:
        """Return whether an unchanged copy gives the real centroid, in a batch with a changed one."""
        truth = self.centroid.flatten()
        offsets = torch.stack([torch.arange(len(truth), device="cpu").cos(), torch.zeros(len(truth), device="cpu")])
        error = (self.centroids(offsets)[1] - truth).float().norm()
        return bool(error <= max(1e-3, 8 * tolerance(truth.dtype)) * truth.float().norm())


def cheapest(whole_model: Replay) -> Replay:
    """Return the cheapest replay that reproduces the real pass's centroid."""
    for route in (_one_token, _blocks_alone, lambda replay: replay):
        if (replay := route(whole_model)) is not None and replay._reproduces():
            return replay
    raise SpanError(
        f"The neurons inside {whole_model.located.span} can't be scored: run again as a batch of copies, an example "
        "doesn't give its own centroid. A hook may depend on the batch or the padding, or rounding may swamp the "
        "centroid. Pass one example at a time, or load the model in float64."
    )


def _blocks_of(replay: Replay) -> Sequence[nn.Module]:
    """Return the span's blocks, if it is nothing but blocks that need no past and hold no code of the user's."""
    span = replay.located.span
    if span._kind != "blocks" or replay.pos is None or any(map(is_kv_cache, replay.batch.kwargs.values())):
        return []
    blocks = replay.anatomy.blocks[span._layers[0] : span._layers[1] + 1]
    if any(has_users_code(module) for block in blocks for module in block.modules()):
        return []
    # A block that the user has wrapped is called by its wrapper, and not by its stack.
    stacks = (module for module in replay.anatomy.modules if isinstance(module, nn.ModuleList | nn.Sequential))
    stacked = {item for stack in stacks for item in stack}
    holds_both_ends = (
        replay.located.start.module in blocks[0].modules() and replay.located.end.module in blocks[-1].modules()
    )
    return blocks if holds_both_ends and stacked.issuperset(blocks) else []


def _one_token(replay: Replay) -> Replay | None:
    anatomy, batch, at, blocks = replay.anatomy, replay.batch, replay.pos, _blocks_of(replay)
    if not (blocks and batch.is_text and at and anatomy.is_causal) or batch.kwargs.keys() - {"attention_mask"}:
        return None
    # A hook that names a position would see the wrong one.
    if replay.v[:, at + 1 :].any() or any(map(has_users_code, anatomy.modules)):
        return None
    if (cache := anatomy.shared_kv_cache()) is None:
        return None

    def call(part: Batch) -> Any:
        return anatomy.root(part.input, **cache.kwargs)

    _calls(replay, blocks, Batch(batch.input[:, :at]), call)
    cache.freeze()
    calls = _calls(replay, blocks, Batch(batch.input[:, at : at + 1]), call)
    return _on_blocks(replace(replay, v=replay.v[:, at : at + 1], pos=None, start_pos=None, cost=1 + at / 16), calls)


def _blocks_alone(replay: Replay) -> Replay | None:
    def without_cache(value: Any) -> Any:  # One that the first pass filled would be read as the past.
        return None if is_kv_cache(value) else value

    if not (blocks := _blocks_of(replay)):
        return None
    calls = [
        (block, tuple(map(without_cache, args)), {name: without_cache(value) for name, value in kwargs.items()})
        for block, args, kwargs in _calls(replay, blocks, replay.batch, None)
    ]
    return _on_blocks(replay, calls)


def _calls(replay: Replay, blocks: Sequence[nn.Module], batch: Batch, call: Any) -> list[_BlockCall]:
    """Return the arguments that each block gets, in a pass that is stopped after the last of them."""
    reads: dict[Any, Read] = {block: Arguments(block) for block in blocks}
    found = run(replay.anatomy, batch, reads | {"end": Activation(replay.located.end, shape_only=True)}, call=call)
    return [(block, found[block][0], found[block][1]) for block in blocks]


def _on_blocks(replay: Replay, calls: Sequence[_BlockCall]) -> Replay | None:
    """Return a replay of the blocks alone, if one example's other arguments broadcast to a batch. ALiBi's don't."""
    values = tree_leaves([arguments for _, *arguments in calls])
    if any(isinstance(value, Tensor) and value.ndim > 1 and len(value) > 1 for value in values):
        return None
    _, args, kwargs = calls[0]
    key = main_input(args, kwargs)[0]
    return replace(
        replay, batch=Batch(args[key] if isinstance(key, int) else kwargs[key]), call=partial(_through, calls)
    )


def _through(calls: Sequence[_BlockCall], batch: Batch) -> None:
    stream = batch.input
    for block, args, kwargs in calls:
        positional, named, key = list(args), dict(kwargs), main_input(args, kwargs)[0]
        holder: Any = positional if isinstance(key, int) else named
        holder[key] = stream
        stream = main_output(block(*positional, **named))
