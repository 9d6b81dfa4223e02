"""A differentiable stand-in for "the `n` units with the highest scores".

A unit's *membership* says how far it is in the circuit. It is the sigmoid of the unit's score, divided by a
temperature, less a threshold. The threshold is set so that the memberships sum to `n`. The temperature falls during a
run, which sharpens the sigmoid. Late in the run, memberships are exactly 0 or 1, so that the fit sees the circuit as it
will be used. Gradients then still flow through the sigmoid's slope, as in a straight-through estimator.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

HARD_FROM = 0.6
"""The share of the run after which memberships are exactly 0 or 1."""
_FIRST_TEMPERATURE = 0.6
_LAST_TEMPERATURE = 0.2
_NEWTON_STEPS = 5
_LARGEST_NEWTON_STEP = 4
_SMALLEST_NEWTON_SLOPE = 1e-3


class Memberships(NamedTuple):
    """The circuits of one step of a fit: one for each demand and pair."""

    values: Float[Tensor, "demand pair candidate"]
    """How far each candidate is in the circuit, from 0 to 1."""
    slopes: Float[Tensor, "demand pair candidate"]
    """The sigmoid's slope at each candidate, which is largest for those at the threshold."""

    def of_pairs(self, pairs: slice | list[int]) -> Memberships:
        """Return the soft masks and slopes of some of a fitting step's pairs, to be run as one batch."""
        return Memberships(self.values[:, pairs], self.slopes[:, pairs])


def soft_top_k(
    scores: Float[Tensor, " candidate"], sizes: Int[Tensor, "demand pair"], largest_size: int, progress: float
) -> Memberships:
    """Return how far, from 0 to 1, each candidate is among the top scores at each size: a top-k that can be fitted.

    Args:
        sizes: The circuit's size for each demand and pair.
        largest_size: A bound on `sizes`, which is below the number of candidates.
        progress: The share of the run that is over. It sets the temperature, and whether memberships are hard.
    """
    temperature = _FIRST_TEMPERATURE * (_LAST_TEMPERATURE / _FIRST_TEMPERATURE) ** progress
    logits = scores / temperature
    top_logits, top_candidates = logits.topk(largest_size + 1)
    sizes = sizes[..., None]
    # The threshold starts halfway between the last candidate that is in and the first that is out.
    threshold = (top_logits[sizes - 1] + top_logits[sizes]) / 2
    if progress < HARD_FROM:
        soft = _sigmoid_with_sum(logits, threshold, sizes)
        return Memberships(soft, soft * (1 - soft))
    soft = (logits - threshold).sigmoid_()
    is_in_circuit = torch.arange(len(top_candidates), device=scores.device) < sizes
    hard = torch.zeros_like(soft).index_copy_(2, top_candidates, is_in_circuit.float())
    return Memberships(hard, soft * (1 - soft))


def _sigmoid_with_sum(
    logits: Float[Tensor, " candidate"], threshold: Float[Tensor, "demand pair 1"], sizes: Int[Tensor, "demand pair 1"]
) -> Float[Tensor, "demand pair candidate"]:
    """Return the soft mask ``sigmoid(logits − threshold)``, with the threshold moved until it sums to about `sizes`.

    The many candidates below the threshold would otherwise add up to a far larger circuit. Their sum falls about
    exponentially with the threshold, so Newton's method is applied to its logarithm.
    """
    soft = (logits - threshold).sigmoid_()
    for _ in range(_NEWTON_STEPS):
        total = soft.sum(dim=-1, keepdim=True)
        # The sum of soft * (1 - soft), which is how fast the total falls as the threshold rises.
        slope = (total - soft.norm(dim=-1, keepdim=True).square()).clamp(min=_SMALLEST_NEWTON_SLOPE)
        step = (total / sizes).log() * total / slope
        threshold = threshold + step.clamp(-_LARGEST_NEWTON_STEP, _LARGEST_NEWTON_STEP)
        soft = (logits - threshold).sigmoid_()
    return soft
