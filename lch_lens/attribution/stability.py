"""`rank_stability`: whether a neuron's rank depends on the ball of samples that its score is averaged over."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import product
from typing import Any

import pandas as pd
from torch import nn

from lch_lens.attribution.named_neurons import Neuron, checked_neurons
from lch_lens.attribution.running_stats import Keep
from lch_lens.attribution.sampling import Ball
from lch_lens.attribution.sweep import Method, neuron_attribution
from lch_lens.calls import public
from lch_lens.engine.centroids.readout import Readout
from lch_lens.engine.positions import EndPos, Pos
from lch_lens.errors import CentroidError
from lch_lens.logit_readout import Target
from lch_lens.models import anatomy_of
from lch_lens.spans import Span


@public
def rank_stability(
    model: nn.Module,
    input: Any,
    neurons: Iterable[Neuron],
    *,
    radii: Sequence[float] = (0, 0.25, 1, 4),
    sample_counts: Sequence[int] = (16, 256),
    span: Span | None = None,
    pos: Pos = -1,
    readout: Readout = None,
    seed: int = 0,
    toward: Target = None,
    versus: Target = None,
    end_pos: EndPos = None,
    keep: Keep = None,
    method: Method = "auto",
    n_exact: int = 200,
    n_draws: int = 32,
    batch_size: int | None = None,
    processor: Any = None,
    max_tokens: int | None = None,
    progress: bool = True,
    distributed: bool = False,
    **model_kwargs: Any,
) -> pd.DataFrame:
    """Run `neuron_attribution` at each radius and sample count, to see whether some neurons keep their ranks.

    Args:
        model: A bridge, a `HookedTransformer`, a `HookedViT`, or any torch module.
        input: What the model takes, a list of prompts or images, a dataset, or the `Path` of a file or folder.
        neurons: The (layer, neuron) pairs to report on, or a table from `Attribution.top`.
        radii: The radii to sweep at.
        sample_counts: The numbers of samples to take at each radius. Radius 0 is swept once, with its one sample.
        span: The span whose centroid is watched. Defaults to each neuron's own MLP.
        pos: The positions to score, counted among each example's real tokens. None scores them all.
        readout: The `v` of `Jᵀv`, as in `neuron_attribution`. Defaults to all ones.
        seed: Seeds all that is random. The global generator is left alone.
        toward: Aim the readout at this token, class name or logit number. A list has one for each example.
        versus: Aim at the difference from this logit. Defaults to the mean logit.
        end_pos: The end positions that are summed, or "own" for each position's own. Defaults to all but padding.
        keep: With "position", the table also says at which position each neuron scores highest.
        method: How to score inside a longer span: "exact", "screen" or "auto", as in `neuron_attribution`.
        n_exact: How many neurons "auto" removes at least.
        n_draws: How many random directions the screen draws for each position.
        batch_size: How many examples a forward pass takes. Defaults to up to 16, or a whole tensor, as fits.
        processor: The tokenizer or image processor. Defaults to the model's.
        max_tokens: Cut texts to this length. By default, a text beyond the model's context is refused.
        progress: Whether to show a progress bar for each sweep that takes over two seconds.
        distributed: Share the data among the processes of `torchrun`, each of which gets the whole result.
        **model_kwargs: `prepend_bos`, `template_options`, and other arguments of the model's forward pass.

    Returns:
        A row for each neuron, `radius` and `n_samples`, with the neuron's `score`, `stderr` and `rank` in its layer.

    Example:
        >>> lch.rank_stability(model, "The cat sat", [(6, 12)], radii=[0, 1], sample_counts=[16])
    """
    named = pd.DataFrame(checked_neurons(anatomy_of(model), neurons), columns=["layer", "neuron"])
    tables = []
    for radius, n_samples in _distinct_balls(radii, sample_counts):
        result = neuron_attribution(
            model,
            input,
            layers=set(named["layer"]),
            span=span,
            pos=pos,
            radius=radius,
            n_samples=n_samples,
            readout=readout,
            seed=seed,
            toward=toward,
            versus=versus,
            end_pos=end_pos,
            keep=keep,
            method=method,
            n_exact=n_exact,
            n_draws=n_draws,
            batch_size=batch_size,
            processor=processor,
            max_tokens=max_tokens,
            progress=progress,
            distributed=distributed,
            **model_kwargs,
        )
        tables.append(named.assign(radius=float(radius), n_samples=n_samples).merge(result.to_frame()))
    return pd.concat(tables, ignore_index=True)


def _distinct_balls(radii: Sequence[float], sample_counts: Sequence[int]) -> list[tuple[float, int]]:
    """Return each pair of a radius and a number of samples once. At radius 0, every count comes to one sample."""
    balls = [Ball(radius, n_samples, seed=0) for radius, n_samples in product(radii, sample_counts)]
    if not balls:
        raise CentroidError("radii and sample_counts each need at least one value.")
    return list(dict.fromkeys((ball.radius, len(ball)) for ball in balls))
