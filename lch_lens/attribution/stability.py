"""Whether a neuron's rank depends on the neighbourhood."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import pandas as pd
from torch import nn

from lch_lens.attribution.neurons import Neuron, checked_neurons
from lch_lens.attribution.sampling import Ball
from lch_lens.attribution.sweep import neuron_attribution
from lch_lens.errors import CentroidError
from lch_lens.models import anatomy_of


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
        neurons: Their (layer, neuron) pairs, or a table from `Attribution.top`.
        **options: Passed to `neuron_attribution`.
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
