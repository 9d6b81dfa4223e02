"""Mixtures of experts, and their units.

A mixture never holds all its neurons in one tensor, so they are computed again from its input. A neuron's value is its
activation times the weight that the layer gives its expert, and zero where the expert isn't chosen. The layer's output
is then a function of those values alone. Each use checks that they reproduce the output that the layer gave.

A *bank* is a set of experts of one width that are routed together. Most layers have a bank of routed experts, and many
have a second of one shared expert, which every token uses. A token's first choice in a bank is in its first *slot*.

`bank_search.py` finds the banks, and `routing_probe.py` learns how the layer weighs them by running its own code.
`mixture_trial.py` accepts the result once it reproduces the layer on test inputs.
"""

from lch_lens.models.parts.experts.mixture import Mixture
from lch_lens.models.parts.experts.mixture_trial import is_mixture, mixture_of

__all__ = ["Mixture", "is_mixture", "mixture_of"]
