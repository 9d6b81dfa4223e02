"""Sparse autoencoders of centroids. SAELens trains them; this package feeds it, and studies the result."""

from lch_lens.sae.codes import Codes
from lch_lens.sae.decoder import fit_decoder
from lch_lens.sae.dictionary_comparison import dictionary_similarity, probe_accuracy
from lch_lens.sae.encoding import encode
from lch_lens.sae.evaluating.sae_evaluation import evaluate
from lch_lens.sae.evaluating.sae_report import Evaluation
from lch_lens.sae.interpreting.latent_effects import latent_effects
from lch_lens.sae.interpreting.latent_neurons import latent_neurons
from lch_lens.sae.interpreting.latent_steering import Steering, steer
from lch_lens.sae.sae_files import load

__all__ = [
    "Codes",
    "Evaluation",
    "Steering",
    "dictionary_similarity",
    "encode",
    "evaluate",
    "fit_decoder",
    "latent_effects",
    "latent_neurons",
    "load",
    "probe_accuracy",
    "steer",
]
