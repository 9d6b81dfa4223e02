"""Centroids, the row sums of a network's Jacobians, beside TransformerLens's activation cache.

The names in ``__all__`` are the public surface. Every submodule is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lch_lens.errors import CentroidError, ProcessedWeightsError, SpanError
from lch_lens.spans import Span

if TYPE_CHECKING:
    from lch_lens.attribution import Attribution, neuron_attribution
    from lch_lens.engine import (
        CentroidCache,
        attach,
        centroid_hooks,
        compute_centroids,
        run_with_centroid_cache,
    )

__all__ = [
    "Attribution",
    "CentroidCache",
    "CentroidError",
    "ProcessedWeightsError",
    "Span",
    "SpanError",
    "attach",
    "centroid_hooks",
    "compute_centroids",
    "neuron_attribution",
    "run_with_centroid_cache",
]

# Importing torch takes seconds, so whatever needs it is loaded on first use.
_HOMES = {
    "Attribution": "attribution",
    "CentroidCache": "engine",
    "attach": "engine",
    "centroid_hooks": "engine",
    "compute_centroids": "engine",
    "neuron_attribution": "attribution",
    "run_with_centroid_cache": "engine",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'lch_lens' has no attribute {name!r}")
    return getattr(import_module(f"lch_lens.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
