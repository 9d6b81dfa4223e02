"""Sparse autoencoders of centroids. SAELens trains them; this package feeds it, and evaluates the result."""

from lch_lens.sae.centroid_model import CentroidModel
from lch_lens.sae.codes import Codes
from lch_lens.sae.comparing import dictionary_similarity, probe_accuracy
from lch_lens.sae.encoding import encode
from lch_lens.sae.training import train_sae

__all__ = ["CentroidModel", "Codes", "dictionary_similarity", "encode", "probe_accuracy", "train_sae"]
