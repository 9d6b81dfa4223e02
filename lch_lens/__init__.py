"""Centroids, the row sums of a network's Jacobians, beside TransformerLens's activation cache.

The names in ``__all__`` are the public surface. Every other submodule is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lch_lens.errors import CentroidError, DataError, ProcessedWeightsError, SpanError
from lch_lens.spans import Span

if TYPE_CHECKING:
    from lch_lens import circuits, geometry, plots, probes, sae
    from lch_lens.attribution import Attribution, group_attribution, intervene, neuron_attribution, rank_stability
    from lch_lens.data.sources import open_data
    from lch_lens.engine.centroids.centroid_cache import CentroidCache
    from lch_lens.engine.centroids.entry_points import (
        attach,
        centroid_hooks,
        compute_centroids,
        run_with_centroid_cache,
    )
    from lch_lens.laws.model_check import CheckReport, check
    from lch_lens.sae.training.centroid_model import CentroidModel
    from lch_lens.sae.training.training_run import train_sae
    from lch_lens.saliency import Saliency, local_centroid, saliency_maps
    from lch_lens.store import CentroidStore, StoreBatch, extract

__all__ = [
    "Attribution",
    "CentroidCache",
    "CentroidError",
    "CentroidModel",
    "CentroidStore",
    "CheckReport",
    "DataError",
    "ProcessedWeightsError",
    "Saliency",
    "Span",
    "SpanError",
    "StoreBatch",
    "attach",
    "centroid_hooks",
    "check",
    "circuits",
    "compute_centroids",
    "extract",
    "geometry",
    "group_attribution",
    "intervene",
    "local_centroid",
    "neuron_attribution",
    "open_data",
    "plots",
    "probes",
    "rank_stability",
    "run_with_centroid_cache",
    "sae",
    "saliency_maps",
    "train_sae",
]

# Importing torch takes seconds, so the names that need it are imported from these modules on first use.
_LAZY_NAMES_BY_MODULE = {
    "attribution": ["Attribution", "group_attribution", "intervene", "neuron_attribution", "rank_stability"],
    "data.sources": ["open_data"],
    "laws.model_check": ["CheckReport", "check"],
    "sae.training.centroid_model": ["CentroidModel"],
    "sae.training.training_run": ["train_sae"],
    "saliency": ["Saliency", "local_centroid", "saliency_maps"],
    "store": ["CentroidStore", "StoreBatch", "extract"],
    "engine.centroids.centroid_cache": ["CentroidCache"],
    "engine.centroids.entry_points": ["attach", "centroid_hooks", "compute_centroids", "run_with_centroid_cache"],
}


def __getattr__(name: str) -> Any:
    """Import a public function, class or subpackage when it is first asked for, as in `lch.extract`."""
    for module, names in _LAZY_NAMES_BY_MODULE.items():
        if name in names:
            return getattr(import_module(f"lch_lens.{module}"), name)
    if name in __all__:  # What is left are subpackages, such as `circuits`.
        return import_module(f"lch_lens.{name}")
    raise AttributeError(f"module 'lch_lens' has no attribute {name!r}")


def __dir__() -> list[str]:
    """List the public names for `dir` and tab completion, including the ones that haven't been imported yet."""
    return list(__all__)
