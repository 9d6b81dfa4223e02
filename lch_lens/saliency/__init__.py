"""Local centroids, and saliency maps made of them."""

from lch_lens.saliency.local import local_centroid
from lch_lens.saliency.maps import Saliency, saliency_maps

__all__ = ["Saliency", "local_centroid", "saliency_maps"]
