"""One example's saliency maps, beside those of the same architecture with random weights."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor, nn

from lch_lens.calls import public
from lch_lens.data.batching import Batches, Preprocessor
from lch_lens.engine.modes import widened
from lch_lens.errors import CentroidError
from lch_lens.models import anatomy_of
from lch_lens.saliency.local import local_centroid
from lch_lens.spans import Span


@public
@dataclass(frozen=True)
class Saliency:
    """Local centroids of one image or text, on the CPU.

    Attributes:
        centroids: For each span, `[channel, height, width]` or `[pos, d_model]`.
        random: The same from random weights; empty if there was no check.
        pixels: The image as the model saw it, from 0 to 1.
    """

    centroids: Mapping[Span, Tensor]
    random: Mapping[Span, Tensor]
    pixels: Float[Tensor, "channel height width"] | None
    tokens: list[str] | None

    def strengths(self, span: Span, *, random: bool = False) -> Tensor:
        """Return the length of the centroid at each pixel or token.

        Args:
            span: Which map.
            random: Take that of the random weights.
        """
        return (self.random if random else self.centroids)[span].norm(dim=-1 if self.pixels is None else 0)

    def similarity(self) -> pd.DataFrame:
        """Return how like the random model's each map is: the cosine of the centroids, and the rank correlation of
        their strengths. A map that is much like it shows the input or the architecture, not what was learned."""
        rows = []
        for span, other in self.random.items():
            own, random = (pd.Series(self.strengths(span, random=side).flatten()) for side in (False, True))
            units = (tensor.flatten() / tensor.norm() for tensor in map(widened, (self.centroids[span], other)))
            rows.append([repr(span), float(torch.dot(*units)), own.corr(random, method="spearman")])
        return pd.DataFrame(rows, columns=["span", "cosine", "rank_correlation"])


@public
def saliency_maps(
    model: nn.Module,
    input: Any,
    spans: Span | Sequence[Span] = Span(),
    *,
    check: bool = True,
    seed: int = 0,
    processor: Any = None,
    max_tokens: int | None = None,
    **options: Any,
) -> Saliency:
    """Return the local centroids of one image or text, from the model's input to each span's end.

    Args:
        model: A bridge, a `HookedTransformer`, a `HookedViT`, or any torch module.
        input: One image, the `Path` of one, or one text.
        spans: Spans from the model's input: `Span()`, or `Span(end=...)` for a hidden layer.
        check: Also compute them, with the same noise, on a copy of the model whose weights are random.
        seed: Seeds all that is random. The global generator is left alone.
        processor: The tokenizer or image processor, if not the model's own.
        max_tokens: Cut texts to this length. Left out: a text beyond the model's context is refused.
        **options: Passed to `local_centroid`.

    Returns:
        The maps, with `strengths(span)` and `similarity()`.

    Example:
        >>> saliency = lch.saliency_maps(model, "The tower is in", answer=" Paris", noise=0.02)
    """
    listed = [spans] if isinstance(spans, Span) else list(spans)
    if any(not isinstance(span, Span) or span._kind or span.start for span in listed):
        raise CentroidError("A map's span starts at the model's input. Write Span(), or Span(end=...) for a layer.")
    text_options = {name: options.pop(name) for name in ["prepend_bos"] if name in options}
    preprocessor = Preprocessor(anatomy_of(model), processor, max_tokens, text_options, continues=True)
    batch = next(iter(batches := Batches(preprocessor, input, 2)))
    if len(batch) != 1 or batches.length not in (1, None) or not (batch.is_text or batch.input.ndim == 4):
        raise CentroidError("saliency_maps takes one image or one text. For other inputs, use local_centroid.")
    processor = preprocessor.known_tokenizer if batch.is_text else None

    def centroids(model: nn.Module) -> dict[Span, Tensor]:
        found = local_centroid(model, batch.input, listed, seed=seed, processor=processor, **batch.kwargs, **options)
        return {span: centroid[0].float().cpu() for span, centroid in found.items()}

    own, random = centroids(model), centroids(reinitialised(model, seed)) if check else {}
    if not batch.is_text:
        return Saliency(own, random, preprocessor.as_seen(batch.input[0]), None)
    return Saliency(own, random, None, preprocessor.token_texts(batch.input[0]))


@torch.no_grad()
def reinitialised(model: nn.Module, seed: int) -> nn.Module:
    """Return a copy with nothing learned left in it, by one rule for every library.

    Linear and convolutional weights have a variance of one over their fan-in, and other matrices a deviation of 0.02.
    Biases are zero. Gains scatter around one: if all were one, a span that ends at a LayerNorm would have no centroid.
    """
    with torch.inference_mode(False):
        # The bridge of transformer-lens 3 keeps tensors of its last pass, and one with a graph can't be copied.
        kept = (value for module in anatomy_of(model).modules for value in vars(module).values())
        detached = {id(value): value.detach() for value in kept if getattr(value, "grad_fn", None) is not None}
        twin, generator = copy.deepcopy(model, detached), torch.Generator().manual_seed(seed)
        root = anatomy_of(twin).root
        weights = {
            id(w): (module, name, w) for module in root.modules() for name, w in module.named_parameters(recurse=False)
        }
        for module, name, weight in weights.values():
            if not weight.is_floating_point():
                raise CentroidError("A quantised model can't be given random weights. Pass check=False (--no-check).")
            normal = torch.randn(weight.shape, generator=generator, dtype=torch.float32, device="cpu")
            if "bias" in name or name == "b" or name.startswith("b_"):
                weight.data.zero_()
            elif weight.ndim <= 1:
                weight.data.copy_(1 + 0.1 * normal)
            else:
                is_map = isinstance(module, nn.Linear | nn.modules.conv._ConvNd)
                weight.data.copy_(normal * (weight[0].numel() ** -0.5 if is_map else 0.02))
        for module in root.modules():
            if hasattr(module, "reset_running_stats"):
                module.reset_running_stats()  # type: ignore[operator]
    return twin
