"""A span, run again on many versions of one example: its start moved, or its neurons scaled, at one position.

There are three ways to run it, and the cheapest that reproduces the real pass's centroid is used.

- One token through the span's blocks, with the keys and values of the earlier tokens cached. That is
  enough in a causal model when no later position is read.
- The whole sequence through the span's blocks.
- The whole model, from its input. This serves any span, and runs the user's hooks where they expect.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from lch_lens.engine.recording import Stop
from lch_lens.errors import SpanError
from lch_lens.hosts import Host, Located
from lch_lens.hosts.decoding import without_cache
from lch_lens.hosts.mlp import tolerance
from lch_lens.hosts.sites import Site, is_hooked, main_input, main_output, passive, tap

Call = tuple[nn.Module, tuple[Any, ...], dict[str, Any]]
Forward = Callable[[ExitStack, int, Callable[[Tensor], Tensor]], Tensor]
"""Given a number of copies, and what to add to the start tensor, returns the end tensor."""

# What a route that doesn't suit a model raises.
_MISFITS = (RuntimeError, TypeError, ValueError, AttributeError, IndexError, KeyError, AssertionError)


@dataclass(frozen=True)
class Point:
    """One position of one unpadded example, and what the real pass found there."""

    input: Tensor
    kwargs: Mapping[str, Any]
    position: int
    length: int
    v: Float[Tensor, "1 ..."]
    centroid: Float[Tensor, " size"]


@dataclass(frozen=True)
class Replay:
    """The centroid at a point, as a function of an offset to the start and of a factor on each neuron."""

    point: Point
    neurons: Sequence[tuple[Site, int]]
    """Where each layer's neurons are, and how many."""
    forward: Forward
    v: Tensor
    cost: float
    """One copy's memory, in tokens."""

    def centroids(
        self,
        offsets: Float[Tensor, "copy size"],
        factors: Float[Tensor, "copy neuron"] | None = None,
        *,
        differentiable: bool = False,
    ) -> Float[Tensor, "copy size"]:
        """Return each copy's centroid; if `differentiable`, with a graph back to the factors."""
        leaf = offsets.to(self.point.centroid).clone().requires_grad_()
        with ExitStack() as stack:
            if differentiable:  # Fused attention has no second derivative.
                stack.enter_context(sdpa_kernel(SDPBackend.MATH))
            if factors is not None:
                for (site, _), part in zip(self.neurons, factors.split([n for _, n in self.neurons], 1), strict=True):
                    tap(stack, site, partial(self._scaled, part), edits=True)
            end = self.forward(stack, len(leaf), partial(self._spread, leaf, 0))
        v = self.v.expand(len(leaf), *self.v.shape[1:]).reshape(end.shape)
        return torch.autograd.grad(end, leaf, v, create_graph=differentiable)[0]

    def _scaled(self, factors: Tensor, post: Tensor) -> Tensor:
        return post * self._spread(factors, 1, post)

    def _spread(self, values: Float[Tensor, "copy size"], fill: int, like: Tensor) -> Tensor:
        """Return a tensor shaped `like`, with `values` at the position and `fill` at the others."""
        if (length := like.numel() // values.numel()) > 1:
            here = torch.arange(length, device=values.device) == self.point.position
            values = values[:, None].where(here[:, None], fill)
        return values.reshape(like.shape).to(like)

    def reproduces(self) -> bool:
        """Return whether an unchanged copy gives the real centroid, in a batch with a changed one."""
        truth = self.point.centroid
        offsets = torch.stack([torch.arange(len(truth)).cos(), torch.zeros(len(truth))])
        error = (self.centroids(offsets)[1] - truth).float().norm()
        return bool(error <= max(1e-3, 8 * tolerance(truth.dtype)) * truth.float().norm())


@contextmanager
def differentiating() -> Iterator[None]:
    """Allow gradients, whatever the caller's mode. Replays are made and used inside this."""
    with torch.inference_mode(False), torch.enable_grad():
        yield


def replay_of(host: Host, located: Located, neurons: Sequence[tuple[Site, int]], point: Point) -> Replay:
    """Return the cheapest replay that reproduces the point's centroid."""
    cause = None
    for route in (_one_token, _blocks_alone, _whole_model):
        try:
            if (found := route(host, located, point)) and (replay := Replay(point, neurons, *found)).reproduces():
                return replay
        except _MISFITS as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            cause = error
    raise SpanError(
        f"The neurons inside {located.span} can't be scored: run again as a batch of copies, an example doesn't give "
        "its own centroid. A hook may depend on the batch or the padding, or the start may not be laid out as "
        "[batch, pos, ...]. Pass one example at a time, or start at a block."
    ) from cause


def _blocks_of(host: Host, located: Located) -> list[nn.Module]:
    """Return the span's blocks, if it is nothing but blocks and no hook of the user's is on them."""
    if located.span._kind != "blocks":
        return []
    first, last = located.span._layers
    blocks = host.block_modules[first : last + 1]
    return [] if any(is_hooked(module) for block in blocks for module in block.modules()) else blocks


def _one_token(host: Host, located: Located, point: Point) -> tuple[Forward, Tensor, float] | None:
    blocks, at = _blocks_of(host, located), point.position
    is_text = point.input.ndim == 2 and not point.input.is_floating_point()
    if not (blocks and is_text and at) or point.v[:, at + 1 :].any() or (decoder := host.decoder()) is None:
        return None
    if any(is_hooked(module) for module in host.modules):
        return None  # A hook that names a position would see the wrong one.
    _calls(blocks, lambda: host.root(point.input[:, :at], **decoder.kwargs))
    decoder.freeze()
    calls = _calls(blocks, lambda: host.root(point.input[:, at : at + 1], **decoder.kwargs))
    return partial(_through, calls), point.v[:, at : at + 1], 1 + at / 16


def _blocks_alone(host: Host, located: Located, point: Point) -> tuple[Forward, Tensor, float] | None:
    if not (blocks := _blocks_of(host, located)):
        return None
    calls = _calls(blocks, lambda: host.call(point.input, point.kwargs))
    # A cache that the first pass filled would be read as the past.
    calls = [
        (block, tuple(map(without_cache, args)), {name: without_cache(value) for name, value in kwargs.items()})
        for block, args, kwargs in calls
    ]
    return partial(_through, calls), point.v, point.length


def _whole_model(host: Host, located: Located, point: Point) -> tuple[Forward, Tensor, float]:
    def forward(stack: ExitStack, copies: int, offset: Callable[[Tensor], Tensor]) -> Tensor:
        ends = []

        def at_start(tensor: Tensor, in_place: bool = False) -> Tensor:
            torch.set_grad_enabled(True)
            return tensor.add_(offset(tensor)) if in_place else tensor + offset(tensor)

        def at_end(tensor: Tensor) -> None:
            ends.append(located.end.view(tensor))
            raise Stop

        def copied(value: Any) -> Any:
            is_row = isinstance(value, Tensor) and value.shape[:1] == (1,)
            return value.repeat_interleave(copies, dim=0) if is_row else value

        host.watch(stack, lambda: None)
        stack.callback(host.end_passes)
        for site in located.starts:
            if site.stream is None:
                tap(stack, site, at_start, edits=True)
            else:  # Only an edit in place reaches the skip connection too.
                tap(stack, site.stream[1], partial(at_start, in_place=True), edits=True)
        tap(stack, located.end, at_end)
        with torch.no_grad(), suppress(Stop):
            host.call(copied(point.input), {name: copied(value) for name, value in point.kwargs.items()})
        return ends[0]

    return forward, point.v, point.length


def _calls(blocks: Sequence[nn.Module], run: Callable[[], Any]) -> list[Call]:
    """Return the arguments that each block gets in a pass, which is stopped after the last of them."""
    calls: list[Call] = []

    def stop(*_: Any) -> None:
        raise Stop

    with ExitStack() as stack, torch.no_grad(), suppress(Stop):
        for block in blocks:
            note = passive(lambda block, args, kwargs: calls.append((block, args, dict(kwargs))))
            stack.enter_context(block.register_forward_pre_hook(note, with_kwargs=True))
        stack.enter_context(blocks[-1].register_forward_hook(passive(stop)))
        run()
    return calls


def _through(calls: Sequence[Call], _: ExitStack, copies: int, offset: Callable[[Tensor], Tensor]) -> Tensor:
    stream: Any = None
    for block, args, kwargs in calls:
        positional, named, key = list(args), dict(kwargs), main_input(args, kwargs)[0]
        holder: Any = positional if isinstance(key, int) else named
        if stream is None:
            stream = holder[key].expand(copies, *holder[key].shape[1:])
            stream = stream + offset(stream)
        holder[key] = stream
        stream = main_output(block(*positional, **named))
    return stream
