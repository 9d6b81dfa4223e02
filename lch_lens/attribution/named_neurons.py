"""Checks of the neurons that a user names as (layer, neuron) pairs."""

from __future__ import annotations

import operator
from collections.abc import Iterable

import pandas as pd

from lch_lens.errors import CentroidError
from lch_lens.models import Anatomy
from lch_lens.spans import Span

Neuron = tuple[int, int]
"""A layer, and a neuron's number in that layer."""


def checked_mlp_layer(anatomy: Anatomy, layer: int) -> int:
    """Return a layer's number counted from the start, so that -1 becomes the last. Refuse a layer without an MLP."""
    return anatomy.locate(Span.mlp(layer)).span._layers[0]


def checked_neurons(anatomy: Anatomy, neurons: Iterable[Neuron] | pd.DataFrame) -> list[Neuron]:
    """Return the neurons in order, without repeats or negative layers. Refuse any that the model doesn't have.

    Args:
        neurons: (layer, neuron) pairs, or a table with those two columns, as `Attribution.top` returns.
    """
    pairs = _as_pairs(neurons)
    if not pairs:
        raise CentroidError("Neurons are given as a list of one or more (layer, neuron) pairs, such as [(31, 892)].")
    named_layers = {layer for layer, _ in pairs}
    from_start = {layer: checked_mlp_layer(anatomy, layer) for layer in named_layers}
    widths = {layer: anatomy.units("neurons", from_start[layer]).count for layer in named_layers}
    for layer, neuron in pairs:
        if not 0 <= neuron < widths[layer]:
            raise CentroidError(f"Layer {layer} has neurons 0 to {widths[layer] - 1}, not {neuron}.")
    return list(dict.fromkeys((from_start[layer], neuron) for layer, neuron in pairs))


def _as_pairs(neurons: Iterable[Neuron] | pd.DataFrame) -> list[Neuron]:
    """Return the neurons as pairs of Python integers, or an empty list if they were given in any other form."""
    try:
        if isinstance(neurons, pd.DataFrame):
            # A table from `sae.latent_neurons` has one row that stands for no neuron.
            neurons = neurons[["layer", "neuron"]].dropna().itertuples(index=False)
        return [(operator.index(layer), operator.index(neuron)) for layer, neuron in neurons]
    except (TypeError, ValueError, KeyError):
        return []
