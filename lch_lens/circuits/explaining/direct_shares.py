"""How much of a unit's effect goes straight along the residual stream to the logits.

The metric's gradient in the mask is taken twice: as usual, and with the input of every MLP and attention layer
detached, so that only the direct path carries a gradient. The ratio says whether the tokens that a neuron's output
weights promote describe what the neuron does.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from lch_lens.circuits.measuring.experiment import Experiment, PairPatcher
from lch_lens.engine.edits import Edit
from lch_lens.engine.flow.model_heads import ends_of, mixer_heads
from lch_lens.models import Anatomy
from lch_lens.patching.totals import EffectTotals
from lch_lens.patching.units.sparse_masks import SparseMask
from lch_lens.spans import Span
from lch_lens.tasks.pairs import Pair


def direct_shares(experiment: Experiment, table: pd.DataFrame, pairs: Sequence[Pair]) -> Float[np.ndarray, " chosen"]:
    """Return the share of each unit's first-order effect that reaches the logits through no later MLP or attention.

    It says how far to trust the tokens that a neuron's weights promote. It is 0 for a unit with no effect.
    """
    units = experiment.units
    ids = units.ids(table)
    detaching_edits = _detach_sublayer_inputs(units.anatomy)
    # The KL divergence has no gradient at the whole model, so its gradient is taken halfway to the baseline.
    mask_value = 0.5 if experiment.data.metric == "kl" else 1.0
    mask = SparseMask(ids, torch.full((len(ids) + 1,), mask_value, device="cpu", requires_grad=True))

    def direct_and_whole(patcher: PairPatcher) -> Float[Tensor, "2 chosen"]:
        return torch.stack([_mask_gradient(patcher, mask, detaching_edits), _mask_gradient(patcher, mask, [])])

    totals = EffectTotals()
    for gradients in experiment.map(direct_and_whole, pairs):
        totals.add(gradients[None])
    direct, whole = totals.gather(experiment.processes).mean.reshape(2, -1)
    return np.divide(direct, whole, out=np.zeros_like(whole), where=whole != 0)


def _detach_sublayer_inputs(anatomy: Anatomy) -> list[Edit]:
    """Return edits that stop gradients at the input of every MLP, attention and mixer, leaving the direct path."""
    if not anatomy.blocks:  # Without blocks there is no residual stream to go around a layer.
        return []
    mlps = [Span.mlp(layer) for layer in anatomy.mlp_layers()]
    attentions = [Span.attn(layer) for layer in range(anatomy.n_layers) if anatomy.has_attention(layer)]
    inputs = [anatomy.locate(span).start for span in mlps + attentions]
    inputs += [ends_of(anatomy, heads).start for heads in mixer_heads(anatomy)]
    return [Edit(site, baseline=lambda live, _: live.detach()) for site in inputs]


def _mask_gradient(patcher: PairPatcher, mask: SparseMask, other_edits: Sequence[Edit]) -> Float[Tensor, " chosen"]:
    """Return the listed units' first-order effects on a batch: the gradient in the mask, also under `other_edits`."""
    metrics = patcher.run_with_edits([*other_edits, *patcher.edits(mask[None, None])]).metrics
    (gradient,) = torch.autograd.grad(metrics.sum(), mask.values)
    return gradient[:-1]
