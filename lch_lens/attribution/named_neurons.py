"""Neurons that users name."""

from __future__ import annotations

import operator
from collections.abc import Iterable

import pandas as pd

from lch_lens.errors import CentroidError
from lch_lens.models import Anatomy
from lch_lens.spans import Span

Neuron = tuple[int, int]
"""A layer, and a neuron's number in it."""


def checked_neurons(anatomy: Anatomy, neurons: Iterable[Neuron] | pd.DataFrame) -> list[Neuron]:
    """Return each of the neurons once, with its layer counted from the start. A table from `top` will do."""
    try:
        if isinstance(neurons, pd.DataFrame):
            neurons = neurons[["layer", "neuron"]].dropna().itertuples(index=False)
        pairs = [(operator.index(layer), operator.index(neuron)) for layer, neuron in neurons]
    except (TypeError, ValueError, KeyError):
        pairs = []
    if not pairs:
        raise CentroidError("Neurons are given as a list of one or more (layer, neuron) pairs, such as [(31, 892)].")
    layers = {layer: anatomy.locate(Span.mlp(layer)).span._layers[0] for layer in {layer for layer, _ in pairs}}
    widths = {layer: anatomy.units("neurons", counted).count for layer, counted in layers.items()}
    for layer, neuron in pairs:
        if not 0 <= neuron < widths[layer]:
            raise CentroidError(f"Layer {layer} has neurons 0 to {widths[layer] - 1}, not {neuron}.")
    return list(dict.fromkeys((layers[layer], neuron) for layer, neuron in pairs))
