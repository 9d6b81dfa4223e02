"""The product ``Jᵀv``: by autograd for any span, and in closed form for MLPs."""

from lch_lens.engine.api import attach, centroid_hooks, compute_centroids, run_with_centroid_cache
from lch_lens.engine.cache import CentroidCache

__all__ = ["CentroidCache", "attach", "centroid_hooks", "compute_centroids", "run_with_centroid_cache"]
