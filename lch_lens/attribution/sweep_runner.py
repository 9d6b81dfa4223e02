"""One analysis's walk over its data: the batches, the readout of each, the progress bar and the other processes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from lch_lens.attribution.expert_scores import MixtureState
from lch_lens.attribution.long_span import SpanPass
from lch_lens.attribution.running_stats import Keep, RunningStats, ScoreChunk
from lch_lens.attribution.sampling import Ball
from lch_lens.calls import warn
from lch_lens.data.batching import Batches
from lch_lens.data.distributed import Processes
from lch_lens.data.example import Example, digest
from lch_lens.engine.batch import Batch
from lch_lens.engine.centroids.centroid import Request
from lch_lens.engine.centroids.closed_form import Centroid, Neurons, NeuronState
from lch_lens.engine.forward import Read, run
from lch_lens.engine.modes import differentiating, full_precision
from lch_lens.engine.reads import Activation
from lch_lens.engine.taps import has_users_code
from lch_lens.errors import CentroidError
from lch_lens.logit_readout import LogitReadout
from lch_lens.models import Anatomy, Located
from lch_lens.models.parts.experts import Mixture, mixture_of
from lch_lens.spans import Span

_QUIET_SECONDS = 2
_NEURONS_HELD = 2**27
"""Neuron inputs that one pass hands over, where every position is scored and the batch may be cut."""


def is_per_example(readout: object, kwargs: Mapping[str, Any]) -> bool:
    """Return whether these arguments may be written for the user's whole batch, which must then stay whole."""
    has_rows = isinstance(readout, Tensor) and readout.ndim > 1
    return has_rows or callable(readout) or any(isinstance(value, Tensor) for value in kwargs.values())


def fingerprint(batch: Batch) -> int:
    """Return a number that the batches of some examples add up to, however they are cut or padded."""
    rows = (
        [row[real] for row, real in zip(batch.input, batch.token_mask, strict=True)] if batch.is_text else batch.input
    )
    return sum(int(digest([Example(row, "", batch.first + index)])[:32], 16) for index, row in enumerate(rows))


@dataclass
class SweepRunner:
    """What every way of scoring shares."""

    anatomy: Anatomy
    batches: Batches
    request: Request
    aim: LogitReadout | None
    ball: Ball
    processes: Processes
    progress: bool
    n_examples: int = 0
    first_batch: Batch | None = None
    inputs: int = 0
    """The examples' `fingerprint`, if each has its own targets."""
    _last_pass: SpanPass | None = None

    def _request(self, batch: Batch, located: Located) -> Request:
        return self.request if self.aim is None else replace(self.request, readout=self.aim.readout(located, batch))

    @contextmanager
    def _walk(self, label: str) -> Iterator[tuple[Iterator[Batch], Callable[[int], None]]]:
        """Give this process's batches, and a function that counts the copies run for one of them."""
        copies = self.n_examples = self.inputs = 0

        def tick(count: int) -> None:
            nonlocal copies
            copies += count
            bar.set_postfix_str(f"{copies:,} copies run", refresh=False)
            bar.update(0)

        def each() -> Iterator[Batch]:
            for batch in self.batches.share(self.processes.rank, self.processes.world):
                self.first_batch = self.first_batch or batch
                yield batch
                self.n_examples += len(batch)
                self.inputs += fingerprint(batch) if self.aim and self.aim.is_per_example else 0
                self.processes.advance(bar, len(batch))

        with self.processes.bar(
            self.batches.length, label, shown=self.progress, delay=_QUIET_SECONDS, miniters=0
        ) as bar:
            yield each(), tick
        self.n_examples, self.inputs = (sum(self.processes.gather(own)) for own in (self.n_examples, self.inputs))

    def in_mlps(
        self, layers: Sequence[int] | None, score: Callable[[Any], Iterator[ScoreChunk]], keep: Keep = None
    ) -> dict[int, RunningStats]:
        """Score the neurons of each MLP, or of each that runs, from one forward pass for each batch."""
        spans = self.anatomy.mlp_spans() if layers is None else map(Span.mlp, layers)
        mlps, by_layer = list(map(self.anatomy.locate, spans)), dict[int, RunningStats]()
        if layers is None and self.aim is not None:
            mlps = [place for place in mlps if not self.anatomy.is_in_encoder(place.span._layers[0])]
        mixtures = {place.span: own for place in mlps if place.mlp and (own := mixture_of(place.mlp))}
        with self._walk("Sweep") as (batches, _):
            for batch in (part for whole in batches for part in self._cut_to_fit(whole, mlps)):
                for state in self._states(batch, mlps, mixtures, optional=layers is None):
                    new = RunningStats(f"layer {state.layer}", len(self.ball), keep, sharing=len(mlps))
                    by_layer.setdefault(state.layer, new).add(score(state), batch.first, len(batch))
        return self._merged(by_layer)

    def _states(
        self, batch: Batch, mlps: Sequence[Located], mixtures: Mapping[Span, Mixture], *, optional: bool
    ) -> Iterator[NeuronState | MixtureState]:
        """Yield what one pass finds of each MLP, and let go of it."""
        reads: dict[Any, Read] = {}
        for place in mlps:
            request = self._request(batch, place)
            if place.span in mixtures:
                reads[place.span, "start"] = Activation(place.start, optional=optional)
                reads[place.span] = Centroid(place, replace(request, pos=None, with_end=True), optional)
            else:
                reads[place.span] = Neurons(place, request, optional)
        found = run(self.anatomy, batch, reads)
        for span in [key for key in found if isinstance(key, Span)]:
            if span in mixtures:
                yield MixtureState.of(mixtures[span], found.pop((span, "start")), found.pop(span), self.request)
            else:
                yield found.pop(span)

    def _cut_to_fit(self, batch: Batch, mlps: Sequence[Located]) -> list[Batch]:
        if (
            isinstance(self.request.pos, int)
            or not batch.is_text
            or is_per_example(self.request.readout, self.batches.preprocessor.kwargs)
        ):
            return [batch]
        width = sum(hidden.width for place in mlps if place.mlp and (hidden := place.mlp.hidden))
        size = max(1, _NEURONS_HELD // max(1, width * batch.input.shape[1]))
        if size >= len(batch) or any(map(has_users_code, self.anatomy.modules)):
            return [batch]
        return [batch.part(slice(first, first + size)) for first in range(0, len(batch), size)]

    def in_span(
        self,
        label: str,
        located: Located,
        layers: Sequence[int] | None,
        score: Callable[[SpanPass, Callable[[int], None]], Iterator[ScoreChunk]],
        keep: Keep = None,
    ) -> tuple[RunningStats, dict[int, int]]:
        """Score neurons inside a longer span. Also return how many each of its layers has."""
        stats, widths = RunningStats(str(located.span), len(self.ball), keep), {}
        with self._walk(label) as (batches, tick), differentiating(), full_precision():
            for batch in batches:
                if self._last_pass is None or self._last_pass.batch.first != batch.first:
                    self._last_pass = SpanPass(self.anatomy, located, self._request(batch, located), batch, layers)
                widths = self._last_pass.widths
                stats.add(score(self._last_pass, tick), batch.first, len(batch))
        return self._merged({0: stats})[0], self.processes.gather(widths)[0]

    def _merged(self, own: dict[int, RunningStats]) -> dict[int, RunningStats]:
        by_layer, *others = self.processes.gather({key: stats.cpu() for key, stats in own.items()})
        for other in others:
            for key, stats in other.items():
                by_layer[key].merge(stats)
        if skipped := sum(stats.skipped for stats in by_layer.values()):
            warn(f"{skipped} samples with a zero centroid were left out of the scores.")
        return by_layer

    def require_full_precision(self, remedy: str = "") -> None:
        """Refuse exact removal where rounding would outweigh a neuron's effect."""
        weight = self.anatomy.like
        if torch.finfo(weight.dtype).bits < 32 or torch.is_autocast_enabled(weight.device.type):
            raise CentroidError(
                "An exact score inside a longer span is a small difference of two centroids, which half precision "
                f"rounds away. Load the model in float32, without autocast{remedy}."
            )
