"""`saliency_maps`: one example's local centroids, beside those of the same architecture with random weights."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor, nn

from lch_lens.calls import public
from lch_lens.data.batching import Batches, Preprocessor
from lch_lens.engine.batch import Batch
from lch_lens.engine.centroids.centroid_cache import CentroidCache
from lch_lens.engine.centroids.readout import Readout
from lch_lens.engine.modes import to_float64
from lch_lens.engine.positions import EndPos
from lch_lens.errors import CentroidError
from lch_lens.models import anatomy_of
from lch_lens.saliency.local import local_centroid
from lch_lens.saliency.random_weights import with_random_weights
from lch_lens.spans import Span


@public
@dataclass(frozen=True)
class Saliency:
    """Local centroids of one image or text, on the CPU.

    Attributes:
        centroids: Each span's local centroid: `[channel, height, width]` for an image, and `[pos, d_model]` for a text.
        random: The same from a copy of the model with random weights. It is empty after `check=False`.
        pixels: The image as the model saw it, with values from 0 to 1. It is None for a text.
        tokens: The text's tokens. It is None for an image.
    """

    centroids: Mapping[Span, Tensor]
    random: Mapping[Span, Tensor]
    pixels: Float[Tensor, "channel height width"] | None
    tokens: list[str] | None

    def strengths(self, span: Span, *, random: bool = False) -> Tensor:
        """Return the length of the centroid at each pixel, `[height, width]`, or at each token, `[pos]`.

        Args:
            span: The span whose map is wanted.
            random: Take the map of the model with random weights.
        """
        centroid = self.random[span] if random else self.centroids[span]
        is_text = self.pixels is None
        return centroid.norm(dim=-1 if is_text else 0)

    def similarity(self) -> pd.DataFrame:
        """Return how similar each span's map is to the same map from random weights.

        The columns are the `cosine` of the two centroids, and the `rank_correlation` of their strengths. A map that is
        much like the random one shows the input or the architecture, and not what the model learned.
        """
        rows = []
        for span in self.random:
            cosine = torch.dot(_unit_vector(self.centroids[span]), _unit_vector(self.random[span]))
            trained_strengths = pd.Series(self.strengths(span).flatten())
            random_strengths = pd.Series(self.strengths(span, random=True).flatten())
            rows.append([repr(span), float(cosine), trained_strengths.corr(random_strengths, method="spearman")])
        return pd.DataFrame(rows, columns=["span", "cosine", "rank_correlation"])


def _unit_vector(centroid: Tensor) -> Float[Tensor, " value"]:
    """Flatten a saliency map to length one, for a cosine, in float64, where squares of tiny values don't vanish."""
    values = to_float64(centroid)
    return values.flatten() / values.norm()


@public
def saliency_maps(
    model: nn.Module,
    input: Any,
    spans: Span | Sequence[Span] = Span(),
    *,
    check: bool = True,
    n_samples: int = 30,
    noise: float = 0.15,
    readout: Readout = None,
    seed: int = 0,
    answer: str | int | None = None,
    end_pos: EndPos = None,
    batch_size: int | None = None,
    processor: Any = None,
    max_tokens: int | None = None,
    progress: bool = True,
    **model_kwargs: Any,
) -> Saliency:
    """Return the local centroids of one image or text, from the model's input to each span's end.

    Args:
        model: A bridge, a `HookedTransformer`, a `HookedViT`, or any torch module.
        input: One image, the `Path` of one, or one text.
        spans: Spans from the model's input: `Span()`, or `Span(end=...)` for a hidden layer.
        check: Also compute the maps, with the same noise, on a copy of the model whose weights are random.
        n_samples: How many noisy copies to average over.
        noise: The noise's standard deviation, as a share of the input's range. 0 gives the plain centroid.
        readout: The `v` of `Jᵀv`: a tensor that broadcasts to the span's end, or a function from that end to one number
            for each example. Defaults to all ones.
        seed: Seeds all that is random. The global generator is left alone.
        answer: Read out the log-probability of this continuation, class name or logit number. It applies to spans that
            end at the model's output.
        end_pos: The end positions that are summed, or "own" for each position's own. Defaults to all.
        batch_size: How many noisy copies a forward pass takes. Defaults to 16, or fewer if memory runs out.
        processor: The tokenizer or image processor. Defaults to the model's.
        max_tokens: Cut the text to this length. By default, a text beyond the model's context is refused.
        progress: Whether to show a progress bar.
        **model_kwargs: `prepend_bos`, `template_options`, and other arguments of the model's forward pass.

    Returns:
        The maps, with `strengths(span)` and `similarity()`.

    Example:
        >>> saliency = lch.saliency_maps(model, "The tower is in", answer=" Paris", noise=0.02)
    """
    span_list = [spans] if isinstance(spans, Span) else list(spans)
    if not all(map(_starts_at_input, span_list)):
        raise CentroidError("A map's span starts at the model's input. Write Span(), or Span(end=...) for a layer.")
    # The example is tokenised here, once, so that both models get the same tokens.
    tokenising = {name: model_kwargs.pop(name, None) for name in ("prepend_bos", "template_options")}
    preprocessor = Preprocessor(anatomy_of(model), processor, max_tokens, tokenising, continues=True)
    batch = _single_example(preprocessor, input)

    def maps_of(network: nn.Module) -> dict[Span, Tensor]:
        """Return each span's local centroid on the trained or the random model, in float32 on the CPU."""
        centroids = local_centroid(
            network,
            batch.input,
            span_list,
            n_samples=n_samples,
            noise=noise,
            readout=readout,
            seed=seed,
            answer=answer,
            end_pos=end_pos,
            batch_size=batch_size,
            processor=preprocessor.known_tokenizer if batch.is_text else None,
            progress=progress,
            **batch.kwargs,
            **model_kwargs,
        )
        return {span: centroid[0].float().cpu() for span, centroid in cast(CentroidCache, centroids).items()}

    trained_maps = maps_of(model)
    random_maps = maps_of(with_random_weights(model, seed)) if check else {}
    if batch.is_text:
        return Saliency(trained_maps, random_maps, pixels=None, tokens=preprocessor.token_texts(batch.input[0]))
    return Saliency(trained_maps, random_maps, pixels=preprocessor.displayable_pixels(batch.input[0]), tokens=None)


def _starts_at_input(span: object) -> bool:
    """Return whether this is a span from the model's input. Only then is there a centroid at each pixel or token."""
    return isinstance(span, Span) and not span._kind and not span.start


def _single_example(preprocessor: Preprocessor, input: Any) -> Batch:
    """Return the input as a batch of one image or one text, and refuse anything else."""
    batches = Batches(preprocessor, input, 2)  # Room for two shows whether an iterator has more than one example.
    batch = next(iter(batches))
    is_single = len(batch) == 1 and batches.length in (1, None)
    is_image = batch.input.ndim == 4
    if not is_single or not (batch.is_text or is_image):
        raise CentroidError("saliency_maps takes one image or one text. For other inputs, use local_centroid.")
    return batch
