"""Plotly figures of results, and self-contained pages. Nothing is computed here."""

from lch_lens.plots.circuit_figures import circuit_curve, effect_map
from lch_lens.plots.cloud_figures import cloud, path_dimensions, regions
from lch_lens.plots.edit_figures import edit_curves
from lch_lens.plots.explorer.circuit_page import write_circuit_page
from lch_lens.plots.explorer.graph_page import write_graph_page
from lch_lens.plots.explorer.latent_page import write_sae_page
from lch_lens.plots.explorer.sweep_page import write_sweep_page
from lch_lens.plots.feature_figures import basin, gradient_clouds, landscape, steering_curves
from lch_lens.plots.feature_page import write_feature_page
from lch_lens.plots.probe_figures import probe_comparison, write_probe_page
from lch_lens.plots.sae_figures import firing_frequencies, nearest_examples, similarity_histogram, top_examples
from lch_lens.plots.saliency_figures import saliency_picture, saliency_text, write_saliency
from lch_lens.plots.sweep_figures import layer_scatter, position_map

__all__ = [
    "basin",
    "circuit_curve",
    "cloud",
    "edit_curves",
    "effect_map",
    "firing_frequencies",
    "gradient_clouds",
    "landscape",
    "layer_scatter",
    "nearest_examples",
    "path_dimensions",
    "position_map",
    "probe_comparison",
    "regions",
    "saliency_picture",
    "saliency_text",
    "similarity_histogram",
    "steering_curves",
    "top_examples",
    "write_circuit_page",
    "write_feature_page",
    "write_graph_page",
    "write_probe_page",
    "write_sae_page",
    "write_saliency",
    "write_sweep_page",
]
