"""Whether a neuron's rank depends on the neighbourhood."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import pandas as pd
from torch import nn

from lch_lens.attribution.named_neurons import Neuron, checked_neurons
from lch_lens.attribution.sampling import Ball
from lch_lens.attribution.sweep import neuron_attribution
from lch_lens.calls import public
from lch_lens.errors import CentroidError
from lch_lens.models import anatomy_of


@public
def rank_stability(
    model: nn.Module,
    input: Any,
    neurons: Iterable[Neuron],
    *,
    radii: Sequence[float] = (0, 0.25, 1, 4),
    sample_counts: Sequence[int] = (16, 256),
    **options: Any,
) -> pd.DataFrame:
    """Sweep at each radius and sample count, and return the named neurons' scores, standard errors and ranks.

    Args:
        model: A bridge, a `HookedTransformer`, a `HookedViT`, or any torch module.
        input: What the model takes, a list of prompts or images, a dataset, or the `Path` of a file or folder.
        neurons: Their (layer, neuron) pairs, or a table from `Attribution.top`.
        radii: The radii to sweep at.
        sample_counts: The numbers of samples to take at each.
        **options: Passed to `neuron_attribution`.

    Returns:
        A row for each neuron, radius and sample count, with its score, standard error and rank.

    Example:
        >>> lch.rank_stability(model, "The cat sat", [(6, 12)], radii=[0, 1], sample_counts=[16])
    """
    wanted = pd.DataFrame(checked_neurons(anatomy_of(model), neurons), columns=["layer", "neuron"])
    balls = dict.fromkeys((radius, len(Ball(radius, count, 0))) for radius in radii for count in sample_counts)
    if not balls:
        raise CentroidError("radii and sample_counts each need at least one value.")
    tables = []
    for radius, count in balls:
        result = neuron_attribution(model, input, set(wanted["layer"]), radius=radius, n_samples=count, **options)
        tables.append(wanted.assign(radius=float(radius), n_samples=count).merge(result.to_frame()))
    return pd.concat(tables, ignore_index=True)
