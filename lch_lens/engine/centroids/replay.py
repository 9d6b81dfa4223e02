"""The replay: a span, run again on many copies of one example, each with its start moved or its neurons scaled.

Scoring the neurons inside a long span needs one centroid for each ablation, so the pass should be as small as possible.
There are three routes, and the cheapest that applies and reproduces the real pass's centroid is used:

- One token through the span's blocks, with the keys and values of the earlier tokens cached. That is enough in a causal
  model when no later position is read.
- The whole sequence through the span's blocks.
- The whole model, from its input. This serves any span, and runs the user's hooks where they expect to be run.

The first two record the arguments that the model gives each block, and then call the blocks directly with those.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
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
from lch_lens.engine.forward import run
from lch_lens.engine.interfaces import Read
from lch_lens.engine.modes import unfused_attention
from lch_lens.engine.reads import Activation, Arguments, read_at
from lch_lens.engine.second_derivative import require_second_derivative
from lch_lens.engine.user_code import has_users_code
from lch_lens.errors import SpanError
from lch_lens.models import Anatomy, Located
from lch_lens.models.kv_cache import is_kv_cache
from lch_lens.models.parts.layer_units import Units
from lch_lens.models.parts.sites import main_input, main_output
from lch_lens.models.rounding import tolerance

_SMALLEST_ALLOWED_ERROR = 1e-3
_ERROR_TOLERANCES = 8
"""A replayed centroid may be off by this many rounding tolerances, or by `_SMALLEST_ALLOWED_ERROR` if that is more."""
_CACHED_TOKENS_PER_TOKEN = 16
"""About how many cached tokens' keys and values take as much memory as one token that is run."""


@dataclass(frozen=True)
class Replay:
    """The centroid at one position of one unpadded example, as a function of a start offset and of neuron factors.

    A replay must be made and used with gradients on.
    """

    anatomy: Anatomy
    located: Located
    """The span."""
    units: Sequence[Units]
    """The neurons that can be scaled, layer by layer."""
    batch: Batch
    """The one example: the model's input, or the first block's if only blocks are run."""
    v: Float[Tensor, "1 ..."]
    """The readout, in the shape of the span's end."""
    centroid: Tensor
    """What the real pass found, without the axes of examples and positions."""
    pos: int | None
    """The position at which the neurons are scaled; None if they have no position axis, or only one position."""
    start_pos: int | None
    """The position at which the start is moved and the centroid is taken; None likewise."""
    cost: float
    """The memory that one copy takes, in tokens."""
    call: Callable[[Batch], object] | None = None
    """What to run in place of the whole model, if anything."""

    def centroids(
        self,
        offsets: Float[Tensor, "copy size"],
        factors: Float[Tensor, "copy neuron"] | None = None,
        *,
        differentiable: bool = False,
    ) -> Float[Tensor, "copy size"]:
        """Run one copy of the example for each row of `offsets`, and return each copy's centroid, flattened.

        Args:
            offsets: What to add to the span's start in each copy. The centroid is the gradient with respect to these.
            factors: What to multiply each neuron of `units` by, in each copy.
            differentiable: Give the centroids a graph that leads back to the factors.
        """
        leaf = offsets.to(self.centroid).clone().requires_grad_()
        edits = [Edit(self.located.start, shift=leaf.view(-1, *self.centroid.shape), pos=self.start_pos)]
        if factors is not None:
            factors_by_layer = factors.split([units.count for units in self.units], dim=1)
            for units, layer_factors in zip(self.units, factors_by_layer, strict=True):
                edits.append(Edit(units.site, keep=layer_factors, pos=self.pos))
        copies = self.batch.repeat(len(leaf))
        with unfused_attention() if differentiable else nullcontext():
            end = read_at(self.anatomy, copies, self.located.end, *edits, call=self.call).tensor
        with require_second_derivative(end) if differentiable else nullcontext():
            return torch.autograd.grad(end, leaf, self.v.expand_as(end), create_graph=differentiable)[0]

    def reproduces_real_pass(self) -> bool:
        """Return whether an unchanged copy gives the real centroid.

        The copy shares its batch with a changed one, so that a hook which mixes the examples of a batch is caught.
        """
        real = self.centroid.flatten()
        arbitrary_offset = torch.arange(len(real), device="cpu").cos()
        no_offset = torch.zeros(len(real), device="cpu")
        _, replayed = self.centroids(torch.stack([arbitrary_offset, no_offset]))
        allowed_error = max(_SMALLEST_ALLOWED_ERROR, _ERROR_TOLERANCES * tolerance(real.dtype))
        return bool((replayed - real).float().norm() <= allowed_error * real.float().norm())


def cheapest_replay(whole_model: Replay) -> Replay:
    """Given the replay that runs the whole model, return the cheapest replay that reproduces the real centroid."""
    for replay in _routes(whole_model):
        if replay is not None and replay.reproduces_real_pass():
            return replay
    raise SpanError(
        f"The neurons inside {whole_model.located.span} can't be scored: run again as a batch of copies, an example "
        "doesn't give its own centroid. A hook may depend on the batch or the padding, or rounding may swamp the "
        "centroid. Pass one example at a time, or load the model in float64."
    )


def _routes(whole_model: Replay) -> Iterator[Replay | None]:
    """Yield the replays to try, cheapest first and built on demand: one token, all tokens, and the whole model.

    The first two run only the span's blocks. They are left out if those can't be called directly, and either is None if
    it proves not to apply.
    """
    blocks = _directly_callable_blocks(whole_model)
    if blocks:
        yield _one_token_replay(whole_model, blocks)
        yield _whole_sequence_replay(whole_model, blocks)
    yield whole_model


@dataclass(frozen=True)
class _BlockCall:
    """A transformer block, with the arguments that the model gave it."""

    block: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def residual(self) -> Tensor:
        """The residual stream that the block was given, whether by position or by name."""
        key = main_input(self.args, self.kwargs)[0]
        return self.args[key] if isinstance(key, int) else self.kwargs[key]

    def run_on(self, residual: Tensor) -> Tensor:
        """Call the block on another residual stream, with its other arguments as they were, and return its output."""
        args = list(self.args)
        kwargs = dict(self.kwargs)
        key = main_input(self.args, self.kwargs)[0]
        if isinstance(key, int):
            args[key] = residual
        else:
            kwargs[key] = residual
        output = main_output(self.block(*args, **kwargs))
        assert output is not None
        return output

    def without_kv_cache(self) -> _BlockCall:
        """Return this call with None for any key-value cache. One that the recorded pass filled would act as a past."""
        args = tuple(None if is_kv_cache(value) else value for value in self.args)
        kwargs = {name: None if is_kv_cache(value) else value for name, value in self.kwargs.items()}
        return _BlockCall(self.block, args, kwargs)

    def serves_any_batch_size(self) -> bool:
        """Return whether the arguments, recorded for one example, broadcast to a batch of copies. ALiBi's don't."""
        tensors = (value for value in tree_leaves([self.args, self.kwargs]) if isinstance(value, Tensor))
        return all(tensor.ndim <= 1 or len(tensor) <= 1 for tensor in tensors)


def _directly_callable_blocks(replay: Replay) -> Sequence[nn.Module]:
    """Return the span's blocks if calling them directly can stand in for the model, and otherwise none.

    The span must be nothing but blocks, without a user's code in them, and without a user's key-value cache.
    """
    anatomy = replay.anatomy
    located = replay.located
    if located.span._kind != "blocks" or replay.pos is None or any(map(is_kv_cache, replay.batch.kwargs.values())):
        return []
    first, last = located.span._layers
    blocks = anatomy.blocks[first : last + 1]
    if any(has_users_code(module) for block in blocks for module in block.modules()):
        return []
    # A block that the user has wrapped is called by its wrapper, which calling the block directly would skip.
    stacks = (module for module in anatomy.modules if isinstance(module, nn.ModuleList | nn.Sequential))
    unwrapped_modules = {item for stack in stacks for item in stack}
    holds_both_ends = located.start.module in blocks[0].modules() and located.end.module in blocks[-1].modules()
    return blocks if holds_both_ends and unwrapped_modules.issuperset(blocks) else []


def _one_token_replay(replay: Replay, blocks: Sequence[nn.Module]) -> Replay | None:
    """Return a replay that runs only the scored token through the blocks, or None if that wouldn't be enough."""
    anatomy = replay.anatomy
    batch = replay.batch
    position = replay.pos
    has_other_arguments = bool(batch.kwargs.keys() - {"attention_mask"})
    if not position or not batch.is_text or not anatomy.is_causal or has_other_arguments:
        return None
    if replay.v[:, position + 1 :].any():  # A later token is read.
        return None
    if any(map(has_users_code, anatomy.modules)):  # A hook that names a position would see the wrong one.
        return None
    cache = anatomy.shared_kv_cache()
    if cache is None:
        return None

    def call_with_cache(tokens: Batch) -> object:
        """Run the model on some tokens, which follow those whose keys and values are in the cache."""
        return anatomy.root(tokens.input, **cache.kwargs)

    _record_block_calls(replay, blocks, Batch(batch.input[:, :position]), call_with_cache)  # This fills the cache.
    cache.freeze()
    scored = slice(position, position + 1)
    calls = _record_block_calls(replay, blocks, Batch(batch.input[:, scored]), call_with_cache)
    cost = 1 + position / _CACHED_TOKENS_PER_TOKEN
    return _replay_of_calls(replace(replay, v=replay.v[:, scored], pos=None, start_pos=None, cost=cost), calls)


def _whole_sequence_replay(replay: Replay, blocks: Sequence[nn.Module]) -> Replay | None:
    """Return a replay that runs every token through the blocks alone, or None if their arguments don't allow that."""
    calls = _record_block_calls(replay, blocks, replay.batch, call=None)
    return _replay_of_calls(replay, [call.without_kv_cache() for call in calls])


def _record_block_calls(
    replay: Replay, blocks: Sequence[nn.Module], batch: Batch, call: Callable[[Batch], object] | None
) -> list[_BlockCall]:
    """Run the model, or `call`, to the span's end, and return each block's arguments, to call it directly later."""
    reads: dict[nn.Module | str, Read] = {block: Arguments(block) for block in blocks}
    reads["end"] = Activation(replay.located.end, shape_only=True)  # So that the last block runs, and fills any cache.
    results = run(replay.anatomy, batch, reads, call=call)
    return [_BlockCall(block, *results[block]) for block in blocks]


def _replay_of_calls(replay: Replay, calls: Sequence[_BlockCall]) -> Replay | None:
    """Return a replay that makes only these calls of blocks, or None if their arguments fit only one batch size."""
    if not all(call.serves_any_batch_size() for call in calls):
        return None
    return replace(replay, batch=Batch(calls[0].residual), call=partial(_run_blocks, calls))


def _run_blocks(calls: Sequence[_BlockCall], batch: Batch) -> None:
    """Pass a batch of residual streams through some blocks in turn. The pass's taps read the result."""
    residual = batch.input
    for call in calls:
        residual = call.run_on(residual)
