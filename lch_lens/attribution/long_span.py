"""Scores inside a longer span, where removing a neuron moves later activations and no closed form exists.

A neuron is removed at the scored position only, and the centroid is the one at that position.

- Exact: each removal is one copy in a batch.
- Screen: with every neuron multiplied by a factor ``m = 1`` and a Gaussian vector ``u``, one double backward
  pass gives ``∂(u·mu)/∂m`` for all neurons. Its mean size over draws of ``u`` is ``sqrt(2/π) ‖∂mu/∂m‖``, and
  that length is the exact score to first order.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from einops import rearrange, reduce, repeat
from jaxtyping import Int
from torch import Tensor

from lch_lens.attribution.running_stats import ScoreChunk, ScoredRows, Scores
from lch_lens.attribution.sampling import Ball
from lch_lens.calls import warn
from lch_lens.engine.batch import Batch, each_argument
from lch_lens.engine.centroids.centroid import Request, SpanResult
from lch_lens.engine.centroids.closed_form import Centroid
from lch_lens.engine.centroids.replay import Replay, cheapest
from lch_lens.engine.forward import Read, run
from lch_lens.engine.positions import TokenLayout, is_own
from lch_lens.engine.reads import Activation
from lch_lens.errors import SpanError
from lch_lens.models import Anatomy, Located

_NEURONS_AT_ONCE = {"cpu": 2**23, "cuda": 2**25}
"""Neuron activations in one batch of copies. Its graph holds about fifteen times as many numbers."""
_N_TOP, _MARGIN = 20, 1.5


@dataclass(frozen=True)
class Removals:
    """Sets of neurons, each removed on its own. Neurons are numbered through the span's layers in a row."""

    count: int
    sets: Int[Tensor, " member"]
    neurons: Int[Tensor, " member"]

    @classmethod
    def singly(cls, neurons: Tensor) -> Removals:
        """Return a set for each neuron."""
        return cls(len(neurons), torch.arange(len(neurons), device="cpu"), neurons)


class SpanPass:
    """A batch's pass through a span: the MLPs that it met, and a replay of each scored position."""

    def __init__(
        self, anatomy: Anatomy, located: Located, request: Request, batch: Batch, layers: Sequence[int] | None
    ) -> None:
        self.anatomy, self.located, self.batch = anatomy, located, batch
        if anatomy.check_recoverable(located, request.readout) == "mean" and not callable(request.readout):
            anatomy.require_unprocessed(f"Without toward=, the scores inside {located.span}")
        self._is_own = is_own(request.end_pos)
        mlps = {layer: anatomy.mlp(layer) for layer in (anatomy.mlp_layers() if layers is None else layers)}
        reads: dict[Any, Read] = {"end": Centroid(located, replace(request, pos=None, with_end=True))}
        for layer, mlp in mlps.items():
            site = mlp.start if mlp.hidden is None else mlp.hidden.out.site
            reads[layer] = Activation(site, shape_only=True, optional=True)
        found = run(anatomy, batch, reads | {"start": Activation(located.start, shape_only=True)})
        reached: list[Any] = list(found)
        inside = reached[reached.index("start") + 1 : reached.index("end")]
        if outside := sorted(set(layers or []) - set(inside)):
            raise SpanError(f"The neurons of layer {outside[0]} lie outside {located.span}. Widen the span.")
        if not inside:
            raise SpanError(f"{located.span} has no MLP neurons inside it. Choose a span that does.")
        self.units = [anatomy.units("neurons", layer) for layer in inside]
        self._result: SpanResult = found["end"]
        lengths = {found[layer].layout.axis and found[layer].tensor.shape[1] for layer in inside}
        if len(lengths | ({self._result.length} if self._result.layout.axis else set())) > 1:
            raise SpanError(f"The layers of {located.span} don't share their positions. Choose a shorter span.")
        self._layout: TokenLayout = found[inside[0]].layout
        places = torch.ones(len(batch), lengths.pop() or 1, 1, dtype=torch.bool, device="cpu")
        chosen = self._layout.mask(places, self._layout.default(request.pos), "pos")
        self._chosen = (places if chosen is None else chosen)[..., 0]
        self._replays: dict[tuple[int, int], Replay] = {}

    @property
    def widths(self) -> dict[int, int]:
        """How many neurons each layer has."""
        return {units.layer: units.count for units in self.units}

    def replays(self) -> Iterator[tuple[ScoredRows, Replay]]:
        """Yield each scored position with its replay. The first few replays are kept for later rounds."""
        mask = self._layout.token_mask
        for example, column in self._chosen.nonzero().tolist():
            position = column if mask is None else int(mask[example, :column].sum())
            if (replay := self._replays.get((example, column))) is None:
                replay = cheapest(self._whole_model(example, column, position))
                if len(self._replays) < 16:
                    self._replays[example, column] = replay
            yield ScoredRows(*torch.tensor([[0], [example], [position]], device=replay.v.device)), replay

    def _whole_model(self, example: int, column: int, position: int) -> Replay:
        result, mask, one = self._result, self._layout.token_mask, self.batch.part(slice(example, example + 1))
        centroid, axis = result.centroid[example : example + 1], result.layout.axis

        def unpadded(tensor: Tensor) -> Tensor:
            has_padding = mask is not None and tensor.shape[:2] == (1, mask.shape[1])
            return tensor[:, mask[example]] if mask is not None and has_padding else tensor.clone()

        v = result.end.v[example : example + 1]
        if self._is_own and (end_axis := result.end.layout.axis) is not None:
            v = torch.zeros_like(v).select_scatter(v.select(end_axis, column), end_axis, column)
        return Replay(
            self.anatomy,
            self.located,
            self.units,
            Batch(unpadded(one.input), each_argument(one.kwargs, unpadded)),
            unpadded(v),
            (centroid if axis is None else centroid.select(axis, column))[0],
            pos=None if self._layout.axis is None else position,
            start_pos=None if axis is None else position,
            cost=self._chosen.shape[1] if mask is None else int(mask[example].sum()),
        )


def _capacity(replay: Replay) -> int:
    budget = _NEURONS_AT_ONCE.get(replay.v.device.type, _NEURONS_AT_ONCE["cpu"])
    per_copy = replay.cost * sum(units.count for units in replay.units) + replay.centroid.numel()
    return min(4096, max(1, int(budget / per_copy)))


def exact_chunks(
    inside: SpanPass, tick: Callable[[int], None], *, ball: Ball, removals: Removals | None
) -> Iterator[ScoreChunk]:
    """Yield the effect of really removing each set; without any, each neuron."""
    total = sum(inside.widths.values())
    removals = removals or Removals.singly(torch.arange(total, device="cpu"))
    for rows, replay in inside.replays():
        centroid, capacity = replay.centroid.flatten(), _capacity(replay)
        sets_at_once = math.ceil(removals.count / math.ceil(removals.count / capacity))
        first = 0
        for offsets in ball.offsets(len(centroid), centroid.device).split(capacity // sets_at_once):
            shifts = []
            for low in range(0, removals.count, sets_at_once):
                count = min(sets_at_once, removals.count - low)
                members = (removals.sets >= low) & (removals.sets < low + count)
                factors = centroid.new_ones(count + 1, total)  # The last copy is left whole.
                factors[removals.sets[members] - low, removals.neurons[members]] = 0
                copies = repeat(offsets, "sample d -> (sample set) d", set=count + 1)
                found = replay.centroids(copies, repeat(factors, "set n -> (sample set) n", sample=len(offsets)))
                without, whole = rearrange(found, "(sample set) d -> sample set d", set=count + 1).split(count, dim=1)
                shifts.append((without - whole).norm(dim=-1))
                tick(len(found))
            yield ScoreChunk(rows, first, torch.cat(shifts, dim=1)[None], whole[:, 0].norm(dim=-1)[None])
            first += len(offsets)


def screened_chunks(
    inside: SpanPass, tick: Callable[[int], None], *, ball: Ball, n_draws: int, rounding: list[float]
) -> Iterator[ScoreChunk]:
    """Yield first-order estimates for every neuron. The draws are shared out among the samples.

    Args:
        rounding: Receives each pass's rounding error, as a multiple of what can be tolerated.
    """
    total, draws = sum(inside.widths.values()), math.ceil(n_draws / len(ball))
    for rows, replay in inside.replays():
        centroid, capacity = replay.centroid.flatten(), max(1, _capacity(replay) // 3)
        dtype = torch.promote_types(centroid.dtype, torch.float32)
        # The repeat below sees only the last pass's rounding. In float32, 0.17 went with estimates that were 100% off.
        allowed = 0.05 if dtype == centroid.dtype else 0.2
        random = np.random.default_rng([ball.seed, inside.batch.first + int(rows.example), int(rows.position)])
        first = 0
        for offsets in ball.offsets(len(centroid), centroid.device).split(max(1, capacity // draws)):
            sizes = centroid.new_zeros(len(offsets), total, dtype=dtype)
            for low in range(0, draws, capacity):
                count = min(capacity, draws - low)
                # One more copy repeats the first with its direction rescaled, which changes nothing but the rounding.
                copies = torch.cat([repeat(offsets, "sample d -> (sample draw) d", draw=count), offsets[:1]])
                factors = centroid.new_ones(len(copies), total, requires_grad=True)
                centroids = replay.centroids(copies, factors, differentiable=True)
                u = torch.from_numpy(random.standard_normal((len(copies) - 1, len(centroid)))).to(centroids)
                (slopes,) = torch.autograd.grad(centroids, factors, torch.cat([u, 0.7 * u[:1]]), materialize_grads=True)
                error = (slopes[-1] / 0.7 - slopes[0]).float().norm()
                if (size := slopes[0].float().norm()) > 0:
                    rounding.append(float(error / size) / allowed)
                sizes += reduce(slopes[:-1].abs().to(dtype), "(sample draw) n -> sample n", "sum", draw=count)
                tick(len(centroids))
            lengths = centroids.detach()[:-1:count].to(dtype).norm(dim=-1)
            yield ScoreChunk(rows, first, sizes[None] * (math.sqrt(math.pi / 2) / draws), lengths[None])
            first += len(offsets)


def verify(scores: Scores, n_exact: int, remove: Callable[[Int[Tensor, " neuron"]], Scores]) -> None:
    """Put exact scores in place of the best estimates, and go on until no estimate is near the exact top."""
    estimates, n_top = scores.mean.clone(), min(_N_TOP, math.ceil(n_exact / 3), len(scores.mean))
    best = estimates.argsort(descending=True)[:n_exact]
    while len(best):
        exact = remove(best)
        for name in ("mean", "stderr", "exact", "kept"):
            if (values := getattr(scores, name)) is not None:
                values[..., best] = getattr(exact, name)
        bar = scores.mean[scores.exact].topk(n_top).values[-1]
        best = (~scores.exact & (_MARGIN * estimates > bar)).nonzero()[:, 0]
    top = scores.mean.topk(n_top).indices
    if (ratio := (estimates[top] / scores.mean[top]).log().abs().nanmedian().exp()) > 2:
        warn(
            f"The exact top scores contradict the screen, typically by a factor of {ratio:.1f}, so a neuron that it "
            'ranked low may be missing from the top. Pass method="exact" to be sure.'
        )
