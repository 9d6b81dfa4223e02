"""Law 5, which shows that the edges carry everything from the input to the logits."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from lch_lens.engine.centroids.backward_hooks import BackwardHookMuting
from lch_lens.engine.centroids.readout import fixed_noise
from lch_lens.engine.logits import Logits
from lch_lens.engine.reads import Activation
from lch_lens.laws.held_units import masking
from lch_lens.laws.law_trial import OTHER_ARITHMETIC, Breaches, LawTrial, percent
from lch_lens.patching.baselines import Counterfactual
from lch_lens.patching.patch_batch import PatchBatch
from lch_lens.patching.patcher import Patcher
from lch_lens.patching.units.edge_units import EdgeTable
from lch_lens.patching.units.unit_set import UnitSet, UnitTable

_GRADIENT_SLACK = 10
"""How many times less exact than the logits a gradient may be. It has been through every layer twice."""


def edges_carry_everything(trial: LawTrial) -> Breaches:
    """Test the first half of law 5: with every edge removed, the logits are the counterfactual's."""
    edges = _edges_of(trial)
    reads = {group.site: Activation(group.site) for group in edges.groups}
    other = trial.run(trial.inputs.unrelated, {**reads, "logits": Logits()})
    removal = masking(edges, torch.zeros(1, 1, device="cpu"), {site: other[site].tensor for site in reads})
    error = trial.logit_mismatch(trial.logits(trial.inputs.prompt, removal), other["logits"], OTHER_ARITHMETIC)
    if not error:
        return {}
    return {
        None: f"With every edge removed, the logits must be the counterfactual's. They differ by {percent(error)}, so "
        "something reaches them by no edge."
    }


def edge_effects_add_up(trial: LawTrial) -> Breaches:
    """Test the second half of law 5: the gradient effects of a source's edges add up to the source's own."""
    edges = _edges_of(trial)
    is_compared = _writes_straight_to_stream(edges)
    summed = edges.by_source(_gradient_effects(trial, edges)).cpu()[is_compared]
    # After the sources, the groups have any per-layer embeddings, which belong to the first source, the input.
    all_groups = UnitTable(trial.anatomy, edges.groups, edges.sources.kinds, layers=None, by_position=False)
    of_sources, of_embeddings = _gradient_effects(trial, all_groups).cpu().tensor_split([edges.sources.count])
    of_sources[0] += of_embeddings.sum()
    of_sources = of_sources[is_compared]
    error = trial.mismatch(summed, of_sources, _GRADIENT_SLACK * max(OTHER_ARITHMETIC, trial.rounding / 4))
    if not error or error <= _GRADIENT_SLACK * trial.noise:
        return {}
    return {
        None: f"The effects of a source's edges must add up to its own. They differ by {percent(error)}, so something "
        "reads the residual stream and is no edge's target."
    }


def _writes_straight_to_stream(edges: EdgeTable) -> Bool[Tensor, " source"]:
    """Return whether each source has no norm between it and the stream.

    An edge carries the whole change that such a norm passes on, and a source's own gradient sees only the norm's slope.
    """
    is_straight = []
    for group in edges.sources.groups:
        block = edges.blocks[group.layer]
        norm = {"heads": block.after_attention, "mlps": block.after_mlp}.get(group.kind)
        is_straight += [norm is None or not norm.modules] * group.count
    return torch.tensor(is_straight, device="cpu")


def _edges_of(trial: LawTrial) -> EdgeTable:
    """Return the edges of the trial's model. Finding them takes a backward pass, which the user's hooks don't see."""
    with _muted_backward_hooks(trial):
        return EdgeTable(trial.anatomy, by_position=False, example=trial.inputs.prompt)


def _gradient_effects(trial: LawTrial, units: UnitSet) -> Float[Tensor, " unit"]:
    """Return each unit's effect on an arbitrary sum of the logits, by attribution patching."""
    batch = PatchBatch(prompts=trial.inputs.prompt, metric=_arbitrary_sum, counterfactuals=trial.inputs.unrelated)
    patcher = Patcher(units, Counterfactual(), batch, copies=1, on_pass=lambda _: None)
    every_unit_kept = torch.ones(1, 1, 1, units.count, device=trial.anatomy.activation_template.device)
    with _muted_backward_hooks(trial):
        return patcher.gradients(every_unit_kept).gradients.flatten()


def _arbitrary_sum(logits: Float[Tensor, "row step vocab"], _: Callable[[], Tensor]) -> Float[Tensor, " row"]:
    """Return a metric that depends on every logit of the last step."""
    return logits[:, -1] @ fixed_noise(logits.shape[-1:], logits)


def _muted_backward_hooks(trial: LawTrial) -> ExitStack:
    """Mute the user's backward hooks on the trial's model, until the context that is returned ends."""
    stack = ExitStack()
    muting = BackwardHookMuting(trial.anatomy.modules, stack)
    muting.open_spans.add(trial)
    muting.wrap_new_hooks()
    return stack
