"""`local_centroid`: the mean centroid over noisy copies of a span's start, as SmoothGrad averages gradients.

Each forward pass holds several copies of a batch, one for each sample. Gaussian noise is added at the span's start,
scaled by the range of each example's values there. The copies' centroids are summed, and at the end divided by the
number of samples. The noise of sample `s` comes from a generator seeded by the seed and `s`, in the shape of the
example's real positions. So neither the batch size nor padding can change it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from lch_lens.attribution.sweep_runner import needs_whole_batch
from lch_lens.calls import public
from lch_lens.data.batching import BATCH_SIZE, Batches, Preprocessor
from lch_lens.data.distributed import Processes
from lch_lens.data.pass_limit import PassLimit
from lch_lens.engine.batch import Batch
from lch_lens.engine.centroids.centroid import Request
from lch_lens.engine.centroids.centroid_cache import CentroidCache
from lch_lens.engine.centroids.centroid_reads import Centroid
from lch_lens.engine.centroids.readout import Readout, check_readout, readout_vector
from lch_lens.engine.edits import Edit
from lch_lens.engine.forward import run
from lch_lens.engine.positions import EndPos, TokenLayout
from lch_lens.errors import CentroidError, SpanError, check_count
from lch_lens.models import Anatomy, Located, anatomy_of
from lch_lens.models.hosts.lens_recovery import ignores_mean
from lch_lens.saliency.logprob_readout import Answer, LogProbability, ends_at_output
from lch_lens.spans import Span


@public
def local_centroid(
    model: nn.Module,
    input: Any,
    span: Span | Sequence[Span] = Span(),
    n_samples: int = 30,
    noise: float = 0.15,
    readout: Readout = None,
    seed: int = 0,
    *,
    answer: str | int | None = None,
    end_pos: EndPos = None,
    batch_size: int | None = None,
    processor: Any = None,
    max_tokens: int | None = None,
    progress: bool = True,
    **model_kwargs: Any,
) -> Tensor | CentroidCache:
    """Return the mean centroid over noisy copies of the span's start: by default the pixels, or a text's embeddings.

    Args:
        model: A bridge, a `HookedTransformer`, a `HookedViT`, or any torch module.
        input: What the model takes, a list of prompts or images, a dataset, or the `Path` of a file or folder. Texts
            are padded on the right.
        span: One span, or a list of spans with the same start. Those of a list share their passes and their noise.
        n_samples: How many noisy copies to average over.
        noise: The noise's standard deviation, as a share of each example's range. 0 gives the plain centroid.
        readout: The `v` of `Jᵀv`: a tensor that broadcasts to the span's end, or a function from that end to one number
            for each example. Defaults to all ones.
        seed: Seeds all that is random. The global generator is left alone.
        answer: Read out the log-probability of this continuation, class name or logit number. It applies to spans that
            end at the model's output.
        end_pos: The end positions that are summed, or "own" for each position's own. Defaults to all but padding.
        batch_size: How many noisy copies a forward pass takes. Defaults to 16, or fewer if memory runs out.
        processor: The tokenizer or image processor. Defaults to the model's.
        max_tokens: Cut texts to this length. By default, a text beyond the model's context is refused.
        progress: Whether to show a progress bar.
        **model_kwargs: `prepend_bos`, `template_options`, and other arguments of the model's forward pass.

    Returns:
        A tensor in the shape of the span's start. For a list of spans, a `CentroidCache` with such a tensor for each.

    Example:
        >>> lch.local_centroid(model, "The tower is in", answer=" Paris", noise=0.02)
    """
    check_count("n_samples", n_samples)
    check_count("seed", seed, least=0)
    if not 0 <= noise < math.inf:
        raise CentroidError(f"noise is a share of each example's range, from 0 up, not {noise!r}.")
    anatomy = anatomy_of(model)
    request = Request(check_readout(readout), end_pos, allows_zero=True)
    # A text is no span, but as one item it gets an error that says so.
    spans = _locate_with_one_start(anatomy, [span] if isinstance(span, Span | str) else list(span))
    if noise and spans[0].mlp is not None:
        # Folding a norm into the weights rescales an MLP's input, so noise there would differ from the checkpoint's.
        anatomy.require_unprocessed(f"The local centroid of {spans[0].span}")
    preprocessor = Preprocessor(anatomy, processor, max_tokens, model_kwargs, continues=True)
    if answer is not None and (readout is not None or end_pos is not None):
        raise CentroidError("answer= makes a readout, so it can't be given with readout= or end_pos=. Choose one.")
    sampling = _Sampling(
        anatomy,
        spans,
        request,
        answer=None if answer is None else Answer(preprocessor, answer, spans),
        noise=noise,
        n_samples=n_samples if noise else 1,
        seed=seed,
        rows_per_pass=BATCH_SIZE if batch_size is None else batch_size,
        limit=PassLimit(is_fixed=batch_size is not None),
    )
    check_count("batch_size", sampling.rows_per_pass)
    together = needs_whole_batch(request.readout, model_kwargs)
    if together:
        batches = Batches(preprocessor, input, None, together=True)
    else:
        batches = Batches(preprocessor, input, batch_size, default_size=BATCH_SIZE)
    means = _mean_centroids(sampling, batches, progress)
    if isinstance(span, Span):
        return means[spans[0].span]
    return CentroidCache(means, anatomy.n_layers)


def _locate_with_one_start(anatomy: Anatomy, spans: Sequence[Span]) -> list[Located]:
    """Find each distinct span on the model. Refuse spans with different starts, since they can't share their noise."""
    located_by_span = {located.span: located for located in map(anatomy.locate, spans)}
    starts = {(located.start.module, located.start.side) for located in located_by_span.values()}
    if len(starts) != 1:
        raise SpanError(f"Noise is added at the start, so the spans must share one, and {list(spans)} don't.")
    return list(located_by_span.values())


@dataclass(frozen=True)
class _Sampling:
    """What one call of `local_centroid` does to each of its batches."""

    anatomy: Anatomy
    spans: Sequence[Located]
    """The spans, which all have the same start."""
    request: Request
    """The user's `readout` and `end_pos`."""
    answer: Answer | None
    """If given, it is the readout of those spans that end at the model's output."""
    noise: float
    """The noise's standard deviation, as a share of each example's range."""
    n_samples: int
    seed: int
    rows_per_pass: int
    """How many noisy examples one pass may hold. It always holds at least one copy of the batch."""
    limit: PassLimit
    """Lowers the number of copies in a pass if memory runs out. It counts each example as one token."""


def _mean_centroids(sampling: _Sampling, batches: Batches, progress: bool) -> dict[Span, Tensor]:
    """Return each span's mean centroid for all the examples. Refuse a span whose mean is zero throughout."""
    n_copies = None if batches.length is None else batches.length * sampling.n_samples
    with Processes().bar(n_copies, "Sample", shown=progress, delay=2, unit=" copies") as bar:
        batch_means = list(batches.map(lambda batch: _BatchSampler(sampling, batch).mean_centroids(bar.update)))
    means = {}
    for located in sampling.spans:
        span = located.span
        means[span] = _concatenate_padded([by_span[span] for by_span in batch_means])
        if not means[span].any():
            raise SpanError(f"The centroid of {span} is zero at every sample: the end doesn't vary with the start.")
    return means


def _concatenate_padded(parts: Sequence[Float[Tensor, "batch pos ..."]]) -> Float[Tensor, "example pos ..."]:
    """Join the batches' results. Batches of texts differ in length, so shorter ones get zeros on the right."""
    longest = max(part.shape[1] for part in parts)
    padded = []
    for part in parts:
        # `pad` takes two numbers for each axis, from the last axis backward.
        later_axes = [0, 0] * (part.ndim - 2)
        padded.append(nn.functional.pad(part, [*later_axes, 0, longest - part.shape[1]]))
    return torch.cat(padded)


class _BatchSampler:
    """Runs noisy copies of one batch, and averages their centroids."""

    def __init__(self, sampling: _Sampling, batch: Batch) -> None:
        """Prepare a batch. If an answer has several tokens, all but its last are appended to each prompt."""
        self._sampling = sampling
        self._batch = batch
        self._prompt_length = batch.input.shape[1]
        self._log_probability: LogProbability | None = None
        self._prompt_mask: Bool[Tensor, "batch pos"] | None = None
        """If an answer's tokens were appended, which positions are the prompt's."""
        if sampling.answer is not None:
            self._batch, self._log_probability, self._prompt_mask = sampling.answer.prepare(batch)

    def mean_centroids(self, count_copies: Callable[[int], object]) -> dict[Span, Tensor]:
        """Return each span's mean centroid. The sums are kept in float32 or wider, and only the mean is rounded back.

        Args:
            count_copies: Is told how many noisy examples each pass has run, for the progress bar.
        """
        all_samples = range(self._sampling.n_samples)
        samples_per_pass = max(1, self._sampling.rows_per_pass // len(self._batch))
        sums: dict[Span, Tensor] = {}
        chunks = (all_samples[first : first + samples_per_pass] for first in all_samples[::samples_per_pass])
        for centroids_by_span in chain.from_iterable(map(self._run_in_parts, chunks)):
            for span, centroids in centroids_by_span.items():
                dtype = centroids.dtype
                sums[span] = centroids.sum(dim=0, dtype=torch.promote_types(dtype, torch.float32)) + sums.get(span, 0)
            count_copies(len(centroids) * len(self._batch))
        return {span: self._without_answer((total / len(all_samples)).to(dtype)) for span, total in sums.items()}

    def _run_in_parts(self, samples: range) -> Iterator[dict[Span, Float[Tensor, "sample batch ..."]]]:
        """Yield the centroids of some samples: from one pass, or from several if memory runs out."""
        rows_per_sample = [len(self._batch)] * len(samples)
        return self._sampling.limit.map(lambda part: self._run_samples(samples[part.rows]), rows_per_sample)

    def _run_samples(self, samples: range) -> dict[Span, Float[Tensor, "sample batch ..."]]:
        """Run one pass, with a noisy copy of the batch for each sample, and return each span's centroids."""
        spans = self._sampling.spans
        reads = {located.span: Centroid(located, self._request_for(located)) for located in spans}
        edits = [Edit(spans[0].start, baseline=partial(self._add_noise, samples))] if self._sampling.noise else []
        results = run(self._sampling.anatomy, self._batch.repeat(len(samples)), reads, edits)
        return {span: result.centroid.unflatten(0, (len(samples), -1)) for span, result in results.items()}

    def _request_for(self, located: Located) -> Request:
        """Return the readout and positions for a span's centroid, adapted to a pass of several copies of the batch."""
        readout = self._sampling.request.readout
        if self._log_probability is not None and ends_at_output(located):
            readout = self._log_probability
        if readout is None or (isinstance(readout, Tensor) and readout.ndim <= 1):
            return self._sampling.request  # One vector serves any number of rows.
        return replace(self._sampling.request, readout=_ReadoutPerCopy(readout, len(self._batch)))

    def _add_noise(self, samples: range, start: Float[Tensor, "row ..."], layout: TokenLayout) -> Tensor:
        """Return the span's start with each sample's noise added to its copy of the batch, in float32 or wider.

        Padding and an appended answer get no noise, and don't count toward an example's range.
        """

        @cache  # Examples of the same shape get the same draw.
        def unit_noise(sample: int, shape: torch.Size) -> Tensor:
            return _draw_normal(self._sampling.seed, sample, shape).to(start.device)

        n_examples = len(self._batch)
        noised_mask = layout.token_mask if self._prompt_mask is None else self._prompt_mask
        noisy = start.detach().to(torch.promote_types(start.dtype, torch.float32), copy=True)
        for example in range(n_examples):
            positions = slice(None) if noised_mask is None else noised_mask[example]
            clean = noisy[example][positions]
            lowest, highest = clean.aminmax()
            deviation = self._sampling.noise * (highest - lowest)
            for copy, sample in enumerate(samples):
                noisy[copy * n_examples + example][positions] += deviation * unit_noise(sample, clean.shape)
        return noisy

    def _without_answer(self, centroids: Float[Tensor, "batch pos d"]) -> Float[Tensor, "batch pos d"]:
        """Cut the centroids back to the prompts, if an answer's tokens were appended. Their positions become zeros."""
        if self._prompt_mask is None:
            return centroids
        return (centroids * self._prompt_mask[..., None])[:, : self._prompt_length]


def _draw_normal(seed: int, sample: int, shape: torch.Size) -> Tensor:
    """Return one sample's standard normal noise. It is drawn on the CPU, so that it is the same on every device."""
    sample_seed = int(np.random.SeedSequence([seed, sample]).generate_state(1)[0])
    generator = torch.Generator().manual_seed(sample_seed)
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")


@dataclass(frozen=True)
class _ReadoutPerCopy:
    """Applies a readout that was written for one batch to each copy of that batch in a pass."""

    readout: Tensor | Callable[[Tensor], Tensor]
    n_examples: int
    """How many rows one copy has."""

    @property
    def ignores_mean(self) -> bool:
        """Whether a constant added to the span's whole end leaves the readout as it is, as centred weights require."""
        return ignores_mean(self.readout)

    def __call__(self, end: Float[Tensor, "row ..."]) -> Float[Tensor, " row"]:
        """Return ``end · v`` for each row, where `v` is the readout on that row's copy. So its gradient is `v`."""
        v = torch.cat([readout_vector(self.readout, copy).expand_as(copy) for copy in end.split(self.n_examples)])
        return (end * v).reshape(len(end), -1).sum(dim=1)
