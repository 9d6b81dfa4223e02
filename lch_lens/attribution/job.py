"""One analysis's walk over its data: the batches, the readout of each, the progress bar and the other processes."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lch_lens.attribution.aim import Aim
from lch_lens.attribution.long_span import Inside
from lch_lens.attribution.sampling import Ball
from lch_lens.attribution.tally import Block, Keep, Tally
from lch_lens.data.batches import Batch, Batches
from lch_lens.data.team import Team
from lch_lens.engine.autograd_run import Request
from lch_lens.engine.mlp_run import NeuronState
from lch_lens.engine.recording import run_spans
from lch_lens.errors import CentroidError
from lch_lens.hosts import Host, Located
from lch_lens.spans import Span

_QUIET_SECONDS = 2


def is_per_example(readout: object, kwargs: Mapping[str, Any]) -> bool:
    """Return whether these arguments may be written for the user's whole batch, which must then stay whole."""
    has_rows = isinstance(readout, Tensor) and readout.ndim > 1
    return has_rows or callable(readout) or any(isinstance(value, Tensor) for value in kwargs.values())


@dataclass
class Job:
    """What every way of scoring shares."""

    host: Host
    batches: Batches
    request: Request
    aim: Aim | None
    ball: Ball
    team: Team
    progress: bool
    n_examples: int = 0
    first_batch: Batch | None = None
    _only_pass: list[Inside] = field(default_factory=list)

    def _request(self, batch: Batch, located: Located) -> Request:
        return self.request if self.aim is None else replace(self.request, readout=self.aim.readout(located, batch))

    @contextmanager
    def _walk(self, label: str) -> Iterator[tuple[Iterator[Batch], Callable[[int], None]]]:
        """Give this process's batches, and a function that counts the copies run for one of them."""
        copies = self.n_examples = 0

        def tick(count: int) -> None:
            nonlocal copies
            copies += count
            bar.set_postfix_str(f"{copies:,} copies run", refresh=False)
            bar.update(0)

        def each() -> Iterator[Batch]:
            for batch in self.batches.share(self.team.rank, self.team.world):
                self.first_batch = self.first_batch or batch
                yield batch
                self.n_examples += len(batch)
                self.team.advance(bar, len(batch))

        with self.team.bar(self.batches.length, label, shown=self.progress, delay=_QUIET_SECONDS, miniters=0) as bar:
            yield each(), tick
        self.n_examples = sum(self.team.gather(self.n_examples))

    def in_mlps(
        self,
        spans: Sequence[Span] | None,
        blocks: Callable[[NeuronState], Iterator[Block]],
        tally: Callable[[str], Tally],
    ) -> dict[int, Tally]:
        """Tally the blocks of each MLP, from one forward pass for each batch."""
        tallies: dict[int, Tally] = {}

        def score(batch: Batch, state: NeuronState) -> None:
            if state.layer not in tallies:
                tallies[state.layer] = tally(f"layer {state.layer}")
            tallies[state.layer].add(blocks(state), batch.first, len(batch))

        with self._walk("Sweep") as (batches, _):
            for batch in batches:
                run_spans(
                    self.host, spans, partial(self._request, batch), batch.input, batch.kwargs, partial(score, batch)
                )
        return self._merged(tallies)

    def in_span(
        self,
        label: str,
        located: Located,
        layers: Sequence[int] | None,
        blocks: Callable[..., Iterator[Block]],
        keep: Keep = None,
    ) -> tuple[Tally, dict[int, int]]:
        """Tally the blocks of a longer span. Also return how many neurons each of its layers has."""
        tally, widths = Tally(str(located.span), len(self.ball), keep), {}
        with self._walk(label) as (batches, tick):
            for batch in batches:
                if not self._only_pass or self._only_pass[0].batch.first != batch.first:
                    self._only_pass = [Inside(self.host, located, self._request(batch, located), batch, layers)]
                widths = self._only_pass[0].widths
                tally.add(blocks(self._only_pass[0], tick=tick), batch.first, len(batch))
        return self._merged({0: tally})[0], self.team.gather(widths)[0]

    def _merged(self, own: dict[int, Tally]) -> dict[int, Tally]:
        tallies, *others = self.team.gather({key: tally.cpu() for key, tally in own.items()})
        for other in others:
            for key, tally in other.items():
                tallies[key].merge(tally)
        if skipped := sum(tally.skipped for tally in tallies.values()):
            warnings.warn(f"{skipped} samples with a zero centroid were left out of the scores.", stacklevel=5)
        return tallies

    def require_full_precision(self, remedy: str = "") -> None:
        """Refuse exact removal where rounding would outweigh a neuron's effect."""
        weight = next(self.host.model.parameters())
        if torch.finfo(weight.dtype).bits < 32 or torch.is_autocast_enabled(weight.device.type):
            raise CentroidError(
                "An exact score inside a longer span is a small difference of two centroids, which half precision "
                f"rounds away. Load the model in float32, without autocast{remedy}."
            )
