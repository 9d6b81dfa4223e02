"""How far removing each MLP neuron moves a centroid: Equation 2 of the Linear Centroids paper."""

from lch_lens.attribution.intervention import intervene
from lch_lens.attribution.neuron_groups import group_attribution
from lch_lens.attribution.stability import rank_stability
from lch_lens.attribution.sweep import neuron_attribution
from lch_lens.attribution.sweep_result import Attribution

__all__ = ["Attribution", "group_attribution", "intervene", "neuron_attribution", "rank_stability"]
