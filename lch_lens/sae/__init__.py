"""Sparse autoencoders of centroids. SAELens trains them; this package feeds it, and evaluates the result."""

from lch_lens.sae.codes import Codes
from lch_lens.sae.comparing import dictionary_similarity, probe_accuracy
from lch_lens.sae.encoding import encode

__all__ = ["Codes", "dictionary_similarity", "encode", "probe_accuracy"]
