"""The mean centroid over a noisy neighbourhood.

Each forward pass holds several copies of a batch. Sample `s` of an example is drawn from a generator seeded by the
seed and `s`, in the shape of the example's own real positions. So neither chunking nor padding can change it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from lch_lens.attribution.sweep_runner import needs_whole_batch
from lch_lens.calls import public
from lch_lens.data.batching import BATCH_SIZE, Batches, Preprocessor
from lch_lens.data.distributed import Processes
from lch_lens.engine.batch import Batch
from lch_lens.engine.centroids.centroid import Request
from lch_lens.engine.centroids.centroid_cache import CentroidCache
from lch_lens.engine.centroids.closed_form import Centroid
from lch_lens.engine.centroids.readout import Readout, checked, direction
from lch_lens.engine.edits import Edit
from lch_lens.engine.forward import run
from lch_lens.engine.positions import EndPos, TokenLayout
from lch_lens.errors import CentroidError, SpanError, check_count
from lch_lens.models import Anatomy, Located, anatomy_of
from lch_lens.models.hosts.lens_recovery import ignores_mean
from lch_lens.saliency.logprob_readout import LogProbability, LogprobReadout, ends_at_output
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
) -> Any:
    """Return the mean centroid over noisy copies of the span's start: the pixels, or a text's embeddings.

    Args:
        model: A bridge, a `HookedTransformer`, a `HookedViT`, or any torch module.
        input: As in `neuron_attribution`. Texts are padded on the right.
        span: One span, for a tensor; or a list with one start, which share their passes, for a mapping.
        n_samples: How many noisy copies to average over.
        noise: The standard deviation, as a share of each example's range. 0 gives the plain centroid.
        readout: The `v` of `Jᵀv`: a tensor that broadcasts to the span's end, or a function from that end to one number
            for each example. Left out: all ones.
        seed: Seeds all that is random. The global generator is left alone.
        answer: Read out the log-probability of this continuation, class name or logit number. It applies to spans that
            end at the model's output.
        end_pos: The end positions that are summed, or "own" for each position's own. Left out: all but padding.
        batch_size: Noisy copies in a forward pass, which is what memory follows. Left out: 16.
        processor: The tokenizer or image processor, if not the model's own.
        max_tokens: Cut texts to this length. Left out: a text beyond the model's context is refused.
        progress: Whether to show a progress bar.
        **model_kwargs: `prepend_bos`, and other arguments of the model's forward pass.

    Returns:
        A tensor in the shape of the span's start; for a list of spans, a `CentroidCache`.

    Example:
        >>> lch.local_centroid(model, "The tower is in", answer=" Paris", noise=0.02)
    """
    check_count("n_samples", n_samples)
    check_count("seed", seed, least=0)
    if not 0 <= noise < math.inf:
        raise CentroidError(f"noise is a share of each example's range, from 0 up, not {noise!r}.")
    anatomy, readout = anatomy_of(model), checked(readout)
    located = _sharing_a_start(anatomy, [span] if isinstance(span, Span | str) else list(span))
    if noise and located[0].mlp is not None:
        anatomy.require_unprocessed(f"The local centroid of {located[0].span}")
    preprocessor = Preprocessor(anatomy, processor, max_tokens, model_kwargs, continues=True)
    aim = None if answer is None else LogprobReadout(preprocessor, answer, located, readout is None and end_pos is None)
    size = BATCH_SIZE if batch_size is None else batch_size
    check_count("batch_size", size)
    together = needs_whole_batch(readout, model_kwargs)
    batches = Batches(preprocessor, input, None if together else size, together=together)
    count, parts = n_samples if noise else 1, []
    with Processes().bar(
        batches.length and batches.length * count, "Sample", shown=progress, delay=2, unit=" copies"
    ) as bar:
        for batch in batches:
            sampler = _Sampler(anatomy, located, batch, Request(readout, end_pos, allows_zero=True), aim, noise, seed)
            copies = max(1, size // len(batch))
            for first in range(0, count, copies):
                sampler.add(samples := range(first, min(first + copies, count)))
                bar.update(len(samples) * len(batch))
            parts.append(sampler.means(count))
    means = {place.span: _joined([part[place.span] for part in parts]) for place in located}
    if zero := [span for span, mean in means.items() if not mean.any()]:
        raise SpanError(f"The centroid of {zero[0]} is zero at every sample: the end doesn't vary with the start.")
    return next(iter(means.values())) if isinstance(span, Span) else CentroidCache(means, anatomy.n_layers)


def _sharing_a_start(anatomy: Anatomy, spans: Sequence[Span]) -> list[Located]:
    located = list({place.span: place for place in map(anatomy.locate, spans)}.values())
    if len({(place.start.module, place.start.side) for place in located}) != 1:
        raise SpanError(f"Noise is added at the start, so the spans must share one, and {list(spans)} don't.")
    return located


def _joined(parts: Sequence[Tensor]) -> Tensor:
    length = max(part.shape[1] for part in parts)
    return torch.cat([nn.functional.pad(p, [0, 0] * (p.ndim - 2) + [0, length - p.shape[1]]) for p in parts])


@dataclass(frozen=True)
class _EachCopy:
    """A readout that was written for one batch, applied to each copy of it."""

    readout: Any
    size: int

    @property
    def ignores_mean(self) -> bool:
        return ignores_mean(self.readout)

    def __call__(self, end: Float[Tensor, "row ..."]) -> Float[Tensor, " row"]:
        v = torch.cat([direction(self.readout, copy).expand_as(copy) for copy in end.split(self.size)])
        return (end * v).reshape(len(end), -1).sum(dim=1)


class _Sampler:
    """The running sums of one batch."""

    def __init__(
        self,
        anatomy: Anatomy,
        located: Sequence[Located],
        batch: Batch,
        request: Request,
        answer: LogprobReadout | None,
        noise: float,
        seed: int,
    ) -> None:
        self.anatomy, self.located, self.request, self.noise, self.seed = anatomy, located, request, noise, seed
        self.batch, self._sums, self._dtype = batch, dict[Span, Tensor](), batch.input.dtype
        self._aimed: LogProbability | None = None
        self._prompt: Bool[Tensor, "batch pos"] | None = None
        """If an answer's tokens were appended, the positions that were there before."""
        self._width = batch.input.shape[1]
        if answer is not None:
            self.batch, self._aimed, self._prompt = answer.appended_to(batch)

    def _request(self, located: Located) -> Request:
        readout = self._aimed if self._aimed is not None and ends_at_output(located) else self.request.readout
        is_shared = readout is None or (isinstance(readout, Tensor) and readout.ndim <= 1)
        return replace(self.request, readout=readout if is_shared else _EachCopy(readout, len(self.batch)))

    def _noisy(self, samples: range, start: Tensor, layout: TokenLayout) -> Tensor:

        @cache
        def normal(sample: int, shape: torch.Size) -> Tensor:
            seed = int(np.random.SeedSequence([self.seed, sample]).generate_state(1)[0])
            return torch.randn(
                shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32, device="cpu"
            ).to(start.device)

        size, real = len(self.batch), layout.token_mask if self._prompt is None else self._prompt
        noisy = start.detach().to(torch.promote_types(start.dtype, torch.float32), copy=True)
        for example in range(size):
            here: Any = slice(None) if real is None else real[example]
            low, high = (own := noisy[example][here]).aminmax()
            for copy, sample in enumerate(samples):
                noisy[copy * size + example][here] += self.noise * (high - low) * normal(sample, own.shape)
        return noisy

    def add(self, samples: range) -> None:
        """Run one copy of the batch for each sample."""
        reads = {place.span: Centroid(place, self._request(place)) for place in self.located}
        edits = [Edit(self.located[0].start, baseline=partial(self._noisy, samples))] if self.noise else []
        for span, result in run(self.anatomy, self.batch.repeated(len(samples)), reads, edits).items():
            centroids = result.centroid
            self._dtype, dtype = centroids.dtype, torch.promote_types(centroids.dtype, torch.float32)
            total = centroids.unflatten(0, (len(samples), -1)).sum(dim=0, dtype=dtype)
            self._sums[span] = total + self._sums.get(span, 0)

    def means(self, count: int) -> dict[Span, Tensor]:
        """Return each span's mean, without the answer's positions."""
        means = {span: (total / count).to(self._dtype) for span, total in self._sums.items()}
        if self._prompt is None:
            return means
        return {span: (mean * self._prompt[..., None])[:, : self._width] for span, mean in means.items()}
