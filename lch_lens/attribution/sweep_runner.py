"""A sweep's walk over its data: the batches, each batch's readout, the progress bar and the job's other processes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from lch_lens.attribution.expert_scores import MixtureState, require_closed_form
from lch_lens.attribution.long_span import CopyCounter
from lch_lens.attribution.running_stats import Keep, RunningStats, ScoreChunk
from lch_lens.attribution.sampling import Ball
from lch_lens.attribution.single_mlp import MlpState
from lch_lens.attribution.span_pass import SpanPass
from lch_lens.calls import warn
from lch_lens.data.batching import Batches, Preprocessor
from lch_lens.data.distributed import Processes, join_processes
from lch_lens.data.example import Example, digest
from lch_lens.engine.batch import Batch
from lch_lens.engine.centroids.centroid import Request
from lch_lens.engine.centroids.centroid_reads import Centroid, Neurons
from lch_lens.engine.centroids.readout import Readout, check_readout
from lch_lens.engine.forward import run
from lch_lens.engine.interfaces import Read
from lch_lens.engine.modes import full_precision, gradients_enabled
from lch_lens.engine.positions import EndPos, Pos
from lch_lens.engine.reads import Activation
from lch_lens.engine.user_code import has_users_code
from lch_lens.errors import CentroidError, SpanError
from lch_lens.logit_readout import LogitReadout, Target
from lch_lens.models import Anatomy, Located, anatomy_of
from lch_lens.models.parts.experts import Mixture, mixture_of
from lch_lens.spans import Span

MlpScorer = Callable[[MlpState], Iterator[ScoreChunk]]
"""Scores one MLP on one batch, from what a forward pass read of that MLP."""
SpanScorer = Callable[[SpanPass, CopyCounter], Iterator[ScoreChunk]]
"""Scores the neurons inside a longer span on one batch, by replaying the span."""

_QUIET_SECONDS = 2
"""How long a sweep runs before its progress bar appears."""
_MOST_NEURON_INPUTS = 2**27
"""How many neuron inputs, of all tokens and layers, one pass may return before its batch is cut into parts."""
_FINGERPRINT_DIGITS = 32
"""How many hexadecimal digits of each example's hash go into a fingerprint."""


def needs_whole_batch(readout: object, model_kwargs: Mapping[str, Any]) -> bool:
    """Return whether the user's examples must stay in one batch, since another argument may have a row for each.

    That may be so for a readout or a metric that is a function or has several axes, and for any tensor among the
    model's arguments. On a part of the examples, its rows would be matched with the wrong ones.
    """
    has_rows = isinstance(readout, Tensor) and readout.ndim > 1
    return has_rows or callable(readout) or any(isinstance(value, Tensor) for value in model_kwargs.values())


def fingerprint(batch: Batch) -> int:
    """Return the sum of a hash of each example, which covers the example's unpadded values and its index in the data.

    Summed over all batches, it identifies the examples and their order, however they were batched, padded or shared
    among processes. `intervene` uses that to see whether a sweep's list of answers belongs to the prompts that it gets.
    """
    total = 0
    token_mask = batch.token_mask if batch.is_text else None
    for row, values in enumerate(batch.input):
        unpadded = values if token_mask is None else values[token_mask[row]]
        total += int(digest([Example(unpadded, "", batch.first + row)])[:_FINGERPRINT_DIGITS], base=16)
    return total


def check_layers_in_mlp(located: Located, layers: Sequence[int]) -> None:
    """Refuse to score any other layers than that of `located`, which is the span of a single MLP."""
    if tuple(layers) != located.span._layers:
        raise SpanError(f"The neurons of layers {layers} don't all lie inside {located.span}. Widen the span.")


class SpanStats(NamedTuple):
    """The outcome of one walk over the data, inside a longer span."""

    stats: RunningStats
    layer_slices: dict[int, slice]
    """Where each layer's neurons lie among those of the whole span."""


@dataclass
class SweepRunner:
    """Walks over a sweep's data, hands each batch to a scoring function, and accumulates what that yields."""

    anatomy: Anatomy
    batches: Batches
    request: Request
    """The user's `readout`, `end_pos` and `pos`."""
    aim: LogitReadout | None
    """What makes the readout, if the sweep is aimed at a logit with `toward=`."""
    ball: Ball
    processes: Processes
    progress: bool
    n_examples: int = 0
    """After a walk, how many examples all the processes saw."""
    examples_fingerprint: int = 0
    """After a walk, the `fingerprint` of all the examples, if `toward=` or `versus=` is a list. Otherwise it is 0."""
    first_batch: Batch | None = None
    """After a walk, the first batch that this process saw."""
    _last_pass: SpanPass | None = None
    """The latest pass through a longer span. If the data is one batch, every later walk reuses it and its replays."""

    def score_mlps(self, layers: Sequence[int] | None, scorer: MlpScorer, keep: Keep = None) -> dict[int, RunningStats]:
        """Score each layer's neurons on that MLP's centroid. One forward pass for each batch serves all the layers.

        Args:
            layers: The layers to score. With None, they are all the MLPs that the pass reaches.
        """
        mlps = self._locate_mlps(layers)
        mixtures = _mixtures_among(mlps)

        def score_batch(batch: Batch) -> dict[int, RunningStats]:
            """Return one batch's scores by layer, which count only once the whole batch has fitted in memory."""
            by_layer = {}
            for state in self._read_mlps(batch, mlps, mixtures, optional=layers is None):
                by_layer[state.layer] = RunningStats(f"layer {state.layer}", len(self.ball), keep, n_layers=len(mlps))
                by_layer[state.layer].add(scorer(state), batch.first, len(batch))
            return by_layer

        stats: dict[int, RunningStats] = {}
        with self._progress_bar("Sweep") as bar:
            batches = (part for batch in self._walk(bar) for part in self._cut_to_fit(batch, mlps))
            for batch_stats in self.batches.splitter.map(score_batch, batches):
                _move_scores(batch_stats, into=stats)
        return self._merge_processes(stats)

    def score_span(
        self, label: str, located: Located, layers: Sequence[int] | None, scorer: SpanScorer, keep: Keep = None
    ) -> SpanStats:
        """Score neurons on the centroid of a longer span: apply `scorer` to each batch, and total over all processes.

        Args:
            label: What the progress bar is called.
            layers: The layers to score. With None, they are all the MLPs inside the span.
        """
        stats = RunningStats(str(located.span), len(self.ball), keep)
        with self._progress_bar(label) as bar, gradients_enabled(), full_precision():
            count_copies = _copy_counter(bar)

            def score_batch(batch: Batch) -> RunningStats:
                """Return one batch's scores, which count only once the whole batch has fitted in memory."""
                batch_stats = RunningStats(str(located.span), len(self.ball), keep)
                batch_stats.add(scorer(self._span_pass(batch, located, layers), count_copies), batch.first, len(batch))
                return batch_stats

            for batch_stats in self.batches.splitter.map(score_batch, self._walk(bar)):
                stats.merge(batch_stats)
        (merged,) = self._merge_processes({0: stats}).values()
        layer_slices = {} if self._last_pass is None else self._last_pass.layer_slices
        # Only the first process is sure to have had a batch, and so to know the span's layers.
        return SpanStats(merged, self.processes.gather(layer_slices)[0])

    def _span_pass(self, batch: Batch, located: Located, layers: Sequence[int] | None) -> SpanPass:
        """Return a batch's pass through a longer span: the latest one again, if that was of the same examples."""
        if self._last_pass and (self._last_pass.batch.first, len(self._last_pass.batch)) == (batch.first, len(batch)):
            return self._last_pass
        self._last_pass = None  # Its memory is freed before the next pass.
        self._last_pass = SpanPass(self.anatomy, located, self._request_for(batch, located), batch, layers)
        return self._last_pass

    def require_full_precision(self, remedy: str = "") -> None:
        """Refuse exact removal inside a longer span in half precision, where rounding would outweigh a neuron's effect.

        Args:
            remedy: Another way out, which is added to the end of the message.
        """
        weight = self.anatomy.activation_template
        if torch.finfo(weight.dtype).bits < 32 or torch.is_autocast_enabled(weight.device.type):
            raise CentroidError(
                "An exact score inside a longer span is a small difference of two centroids, which half precision "
                f"rounds away. Load the model in float32, without autocast{remedy}."
            )

    def _progress_bar(self, label: str) -> tqdm:
        """Return a bar that counts examples. With `miniters=0`, it can be redrawn while an example is running."""
        return self.processes.bar(self.batches.length, label, shown=self.progress, delay=_QUIET_SECONDS, miniters=0)

    def _walk(self, bar: tqdm) -> Iterator[Batch]:
        """Yield this process's batches. At the end, record how many examples all the processes had.

        If each example has its own answer, record their fingerprint too, by which `intervene` recognises the prompts.
        """
        n_examples = 0
        examples_fingerprint = 0
        for batch in self.batches.share(self.processes.rank, self.processes.world):
            if self.first_batch is None:
                self.first_batch = batch
            yield batch
            n_examples += len(batch)
            if self.aim is not None and self.aim.is_per_example:
                examples_fingerprint += fingerprint(batch)
            self.processes.advance(bar, len(batch))
        self.n_examples = sum(self.processes.gather(n_examples))
        self.examples_fingerprint = sum(self.processes.gather(examples_fingerprint))

    def _request_for(self, batch: Batch, located: Located) -> Request:
        """Return the readout and positions for a span's centroid. With `toward=`, each span and batch has its own."""
        if self.aim is None:
            return self.request
        return replace(self.request, readout=self.aim.readout(located, batch))

    def _locate_mlps(self, layers: Sequence[int] | None) -> list[Located]:
        """Return the span of each layer's MLP, or with None, of every MLP that this sweep can score."""
        if layers is not None:
            return [self.anatomy.locate(Span.mlp(layer)) for layer in layers]
        mlps = [self.anatomy.locate(span) for span in self.anatomy.mlp_spans()]
        if self.aim is None:
            return mlps
        # An encoder's layers have no direct path to the logits, so they can't be aimed.
        return [located for located in mlps if not self.anatomy.is_in_encoder(located.span._layers[0])]

    def _cut_to_fit(self, batch: Batch, mlps: Sequence[Located]) -> list[Batch]:
        """Cut a batch of texts into parts, if the neuron inputs of all its tokens and layers are too many to hold.

        With one scored position, little is held. And a batch stays whole if the user's readout, arguments or hooks may
        have been written for its rows.
        """
        if isinstance(self.request.pos, int) or not batch.is_text:
            return [batch]
        if needs_whole_batch(self.request.readout, self.batches.preprocessor.kwargs):
            return [batch]
        n_neurons = sum(located.mlp.hidden.width for located in mlps if located.mlp and located.mlp.hidden)
        inputs_per_example = max(1, n_neurons * batch.input.shape[1])
        size = max(1, _MOST_NEURON_INPUTS // inputs_per_example)
        if size >= len(batch) or any(map(has_users_code, self.anatomy.modules)):
            return [batch]
        return [batch.part(slice(first, first + size)) for first in range(0, len(batch), size)]

    def _read_mlps(
        self, batch: Batch, mlps: Sequence[Located], mixtures: Mapping[Span, Mixture], *, optional: bool
    ) -> Iterator[MlpState]:
        """Run one forward pass, and yield what it read of each MLP. Each is then dropped, to free its memory.

        Args:
            mixtures: Those of the MLPs that are mixtures of experts. A mixture never holds all its neurons in one
                tensor, so its input and its centroid are read instead.
            optional: Whether to skip an MLP that the pass doesn't reach, and not to refuse it.
        """
        reads: dict[Span | tuple[Span, str], Read] = {}
        for located in mlps:
            request = self._request_for(batch, located)
            if located.span in mixtures:
                reads[located.span, "start"] = Activation(located.start, optional=optional)
                reads[located.span] = Centroid(located, replace(request, pos=None, with_end=True), optional)
            else:
                reads[located.span] = Neurons(located, request, optional)
        results = run(self.anatomy, batch, reads)
        reached_spans = [key for key in results if isinstance(key, Span)]
        for span in reached_spans:
            if span in mixtures:
                yield MixtureState.of(mixtures[span], results.pop((span, "start")), results.pop(span), self.request)
            else:
                yield results.pop(span)

    def _merge_processes(self, local_stats: dict[int, RunningStats]) -> dict[int, RunningStats]:
        """Add up all the processes' scores, layer by layer. Warn if samples were left out for a zero centroid."""
        for stats in local_stats.values():
            stats.move_to_cpu()
        merged, *others = self.processes.gather(local_stats)
        for other in others:
            _move_scores(other, into=merged)
        n_skipped = sum(stats.n_skipped for stats in merged.values())
        if n_skipped:
            warn(f"{n_skipped} samples with a zero centroid were left out of the scores.")
        return merged


@contextmanager
def open_runner(
    model: nn.Module,
    input: Any,
    ball: Ball,
    *,
    pos: Pos,
    readout: Readout,
    toward: Target,
    versus: Target,
    end_pos: EndPos,
    batch_size: int | None,
    processor: Any,
    max_tokens: int | None,
    progress: bool,
    distributed: bool,
    model_kwargs: Mapping[str, Any],
) -> Iterator[SweepRunner]:
    """Check the arguments that all sweeps share, which `neuron_attribution` describes, and give a runner for them.

    If the sweep is distributed, this process is joined with the job's others for as long as the `with` block lasts.
    """
    anatomy = anatomy_of(model)
    request = Request(check_readout(readout), end_pos, pos)
    preprocessor = Preprocessor(anatomy, processor, max_tokens, model_kwargs, continues=True)
    batches = Batches(preprocessor, input, batch_size, together=needs_whole_batch(request.readout, model_kwargs))
    aim = None
    if toward is not None or versus is not None:
        if readout is not None:
            raise CentroidError("toward= makes a readout, so it can't be given with readout=. Choose one.")
        aim = LogitReadout(preprocessor, toward, versus, batches.length)
    with join_processes(distributed) as processes:
        yield SweepRunner(anatomy, batches, request, aim, ball, processes, progress)


def _move_scores(stats: dict[int, RunningStats], into: dict[int, RunningStats]) -> None:
    """Add each layer's scores to those of the same layer in `into`. This empties `stats`, to free its memory."""
    for layer in list(stats):
        if layer in into:
            into[layer].merge(stats.pop(layer))
        else:
            into[layer] = stats.pop(layer)


def _mixtures_among(mlps: Sequence[Located]) -> dict[Span, Mixture]:
    """Return the MLPs that are mixtures of experts, by span. A sweep reads and scores them in another way."""
    mixtures = {}
    for located in mlps:
        mixture = None if located.mlp is None else mixture_of(located.mlp)
        if mixture is not None:
            require_closed_form(mixture)
            mixtures[located.span] = mixture
    return mixtures


def _copy_counter(bar: tqdm) -> CopyCounter:
    """Return a function that shows beside the bar how many replayed copies have run, as an example can take minutes."""
    total = 0

    def count_copies(n_copies: int) -> None:
        """Add a pass's copies to the total, and let the bar redraw itself without counting an example."""
        nonlocal total
        total += n_copies
        bar.set_postfix_str(f"{total:,} copies run", refresh=False)
        bar.update(0)

    return count_copies
