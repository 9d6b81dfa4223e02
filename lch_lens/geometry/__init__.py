"""Finding and explaining nonlinear features, and studying centroids as point clouds."""

from lch_lens.geometry.basin import basin_scores, decoder_subspace
from lch_lens.geometry.class_mean_steering import steer
from lch_lens.geometry.clouds import alignment, effective_dimension, embed, flatness
from lch_lens.geometry.features import FeatureReport, find_nonlinear_features
from lch_lens.geometry.gradients import gradient_consistency, gradient_pca
from lch_lens.geometry.landscape import score_landscape
from lch_lens.geometry.path import dimension_along_path
from lch_lens.geometry.power import power_diagram
from lch_lens.geometry.relu import relu_regions, soft_centroids
from lch_lens.geometry.tail import Tail

__all__ = [
    "FeatureReport",
    "Tail",
    "alignment",
    "basin_scores",
    "decoder_subspace",
    "dimension_along_path",
    "effective_dimension",
    "embed",
    "find_nonlinear_features",
    "flatness",
    "gradient_consistency",
    "gradient_pca",
    "power_diagram",
    "relu_regions",
    "score_landscape",
    "soft_centroids",
    "steer",
]
