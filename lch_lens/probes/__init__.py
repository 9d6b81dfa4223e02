"""Binary probes, as scikit-learn estimators, and a comparison of centroids with activations."""

from lch_lens.probes.comparison import compare
from lch_lens.probes.estimators import MassMeanProbe, logistic_probe, metrics, quadratic_probe

__all__ = ["MassMeanProbe", "compare", "logistic_probe", "metrics", "quadratic_probe"]
