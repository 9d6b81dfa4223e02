"""How far removing each MLP neuron moves a centroid: Equation 2 of the Linear Centroids paper."""

from lch_lens.attribution.result import Attribution
from lch_lens.attribution.sweep import neuron_attribution

__all__ = ["Attribution", "neuron_attribution"]
