"""Binary probes, as scikit-learn estimators, and a comparison of centroids with activations."""

from lch_lens.probes.estimators import MassMeanProbe, logistic_probe, metrics, quadratic_probe
from lch_lens.probes.probe_comparison import compare

__all__ = ["MassMeanProbe", "compare", "logistic_probe", "metrics", "quadratic_probe"]
