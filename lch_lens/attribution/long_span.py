"""Scores inside a longer span, where removing a neuron moves later activations and no closed form exists.

A neuron is removed at the scored position only, and the centroid is the one at that position.

- Exact: each removal is one copy in a batch.
- Screen: with every neuron multiplied by a factor ``m = 1`` and a Gaussian vector ``u``, one double backward
  pass gives ``∂(u·mu)/∂m`` for all neurons. Its mean size over draws of ``u`` is ``sqrt(2/π) ‖∂mu/∂m‖``, and
  that length is the exact score to first order.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from lch_lens.attribution.sampling import Ball
from lch_lens.attribution.tally import Block, Rows
from lch_lens.data.batches import Batch
from lch_lens.engine.autograd_run import Request
from lch_lens.engine.positions import Frame, framed
from lch_lens.engine.recording import record
from lch_lens.engine.replay import Point, Replay, replay_of
from lch_lens.errors import SpanError
from lch_lens.hosts import Host, Located
from lch_lens.hosts.sites import Site, tap

_NEURONS_AT_ONCE = {"cpu": 2**23, "cuda": 2**25}
"""Neuron activations in one batch of copies. Its graph holds about fifteen times as many numbers."""


@dataclass(frozen=True)
class Removals:
    """Sets of neurons, each removed on its own. Neurons are numbered through the span's layers in a row."""

    count: int
    sets: Int[Tensor, " member"]
    neurons: Int[Tensor, " member"]

    @classmethod
    def singly(cls, neurons: Tensor) -> Removals:
        """Return a set for each neuron."""
        return cls(len(neurons), torch.arange(len(neurons)), neurons)


class Inside:
    """A batch's pass through a span: the MLPs that it met, and a replay of each scored position."""

    def __init__(
        self, host: Host, located: Located, request: Request, batch: Batch, layers: Sequence[int] | None
    ) -> None:
        self.host, self.located, self.batch = host, located, batch
        self.widths: dict[int, int] = {}
        self._sites: dict[int, Site] = {}
        self._lengths: set[int | None] = set()
        with record(host, located.span, replace(request, pos=None, details=True)) as recording, ExitStack() as stack:
            (run,) = recording.runs
            for layer in host.mlp_layers() if layers is None else layers:
                mlp = host.mlp(layer)
                site = mlp.start if mlp.neurons is None else mlp.neurons.out.site
                tap(stack, site, partial(self._meet, run, layer, site))
            recording.run(batch.input, batch.kwargs)
            self._real = host.real
        if outside := sorted(set(layers or []) - set(self.widths)):
            raise SpanError(f"The neurons of layer {outside[0]} lie outside {located.span}. Widen the span.")
        if not self.widths:
            raise SpanError(f"{located.span} has no MLP neurons inside it. Choose a span that does.")
        self._centroids, self._details = recording.centroids[located.span], recording.details[located.span]
        if self._details.start.axis is not None:
            self._lengths.add(self._centroids.shape[self._details.start.axis])
        if len(self._lengths) > 1:
            raise SpanError(f"The layers of {located.span} don't share their positions. Choose a shorter span.")
        (length,) = self._lengths
        places = torch.empty(len(batch), length or 1, 1)
        frame = Frame("the neurons", length and 1, self._real if length else None)
        chosen = frame.mask(places, frame.default(request.pos), "pos")
        self._chosen = torch.ones(places.shape[:2], dtype=torch.bool) if chosen is None else chosen[..., 0].cpu()
        self._replays: dict[tuple[int, int], Replay] = {}

    def _meet(self, run: Any, layer: int, site: Site, tensor: Tensor) -> None:
        is_start = any((start.module, start.side) == (site.module, site.side) for start in self.located.starts)
        if not run.started or run.ended or is_start:
            return
        if self.host.mlp(layer).neurons is None:
            raise SpanError(
                f"The neurons of layer {layer} can't be scored: it isn't a plain or gated MLP. Name others in layers=."
            )
        post, frame = framed(site, tensor, self.host.real, tokenwise=True)
        self.widths[layer], self._sites[layer] = post.shape[-1], site
        self._lengths.add(None if frame.axis is None else post.shape[frame.axis])

    def replays(self) -> Iterator[tuple[Rows, Replay]]:
        """Yield each scored position with its replay. The first few replays are kept for a second round."""
        neurons = [(self._sites[layer], width) for layer, width in self.widths.items()]
        for example, column in self._chosen.nonzero().tolist():
            if (replay := self._replays.get((example, column))) is None:
                point = self._point(example, column)
                replay = replay_of(self.host, self.located, neurons, point)
                if len(self._replays) < 16:
                    self._replays[example, column] = replay
            place = torch.tensor([0, example, replay.point.position], device=self._centroids.device)
            yield Rows(*place[:, None]), replay

    def _point(self, example: int, column: int) -> Point:
        details, one = self._details, self.batch.part(slice(example, example + 1))
        centroid = self._centroids[example]
        if details.start.axis is not None:
            centroid = centroid.select(details.start.axis - 1 if details.start.axis > 0 else details.start.axis, column)
        v = details.v[example : example + 1]
        if self._real is None or self._real.all():
            return Point(one.input.clone(), one.kwargs, column, self._chosen.shape[1], v.clone(), centroid.flatten())
        real = self._real[example]

        def unpadded(value: Any) -> Any:
            return value[:, real] if isinstance(value, Tensor) and value.shape[:2] == (1, len(real)) else value

        kwargs = {name: unpadded(value) for name, value in one.kwargs.items()}
        position, length = int(real[:column].sum()), int(real.sum())
        return Point(unpadded(one.input), kwargs, position, length, unpadded(v), centroid.flatten())


def _capacity(replay: Replay) -> int:
    budget = _NEURONS_AT_ONCE.get(replay.v.device.type, _NEURONS_AT_ONCE["cpu"])
    per_copy = replay.cost * sum(width for _, width in replay.neurons) + len(replay.point.centroid)
    return min(4096, max(1, int(budget / per_copy)))


def exact_blocks(inside: Inside, ball: Ball, removals: Removals, tick: Any) -> Iterator[Block]:
    """Yield the effect of really removing each set."""
    total = sum(inside.widths.values())
    for rows, replay in inside.replays():
        centroid, capacity = replay.point.centroid, _capacity(replay)
        sets_at_once = math.ceil(removals.count / math.ceil(removals.count / capacity))
        first = 0
        for offsets in ball.offsets(len(centroid), centroid.device).split(capacity // sets_at_once):
            whole, shifts = replay.centroids(offsets), []
            for low in range(0, removals.count, sets_at_once):
                count = min(sets_at_once, removals.count - low)
                members = (removals.sets >= low) & (removals.sets < low + count)
                factors = centroid.new_ones(count, total)
                factors[removals.sets[members] - low, removals.neurons[members]] = 0
                without = replay.centroids(offsets.repeat_interleave(count, dim=0), factors.repeat(len(offsets), 1))
                shifts.append((without.unflatten(0, (-1, count)) - whole[:, None]).norm(dim=-1))
                tick(len(without))
            yield Block(rows, first, torch.cat(shifts, dim=1)[None], whole.norm(dim=-1)[None])
            first += len(offsets)


def screened_blocks(inside: Inside, ball: Ball, n_draws: int, tick: Any) -> Iterator[Block]:
    """Yield first-order estimates for every neuron. The draws are shared out among the samples."""
    total, draws = sum(inside.widths.values()), math.ceil(n_draws / len(ball))
    for rows, replay in inside.replays():
        centroid, capacity = replay.point.centroid, max(1, _capacity(replay) // 3)
        dtype = torch.promote_types(centroid.dtype, torch.float32)
        random = np.random.default_rng([ball.seed, inside.batch.first + int(rows.example), replay.point.position])
        first = 0
        for offsets in ball.offsets(len(centroid), centroid.device).split(max(1, capacity // draws)):
            sizes = centroid.new_zeros(len(offsets), total, dtype=dtype)
            for low in range(0, draws, capacity):
                count = min(capacity, draws - low)
                factors = centroid.new_ones(len(offsets) * count, total, requires_grad=True)
                centroids = replay.centroids(offsets.repeat_interleave(count, dim=0), factors, differentiable=True)
                u = torch.from_numpy(random.standard_normal(tuple(centroids.shape))).to(centroids)
                (slopes,) = torch.autograd.grad(centroids, factors, u, materialize_grads=True)
                sizes += slopes.abs().unflatten(0, (-1, count)).sum(dim=1, dtype=dtype)
                tick(len(centroids))
            lengths = centroids.detach()[::count].to(dtype).norm(dim=-1)
            yield Block(rows, first, sizes[None] * (math.sqrt(math.pi / 2) / draws), lengths[None])
            first += len(offsets)
