"""Which units come before a target, and so can change it.

The order of a block's parts differs among models, and a parallel block's heads never reach its MLP. So this is found by
experiment: a zero is added at every unit's site, and autograd says which of them the target's value depends on.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lch_lens.engine.edits import Edit
from lch_lens.engine.forward import ForwardPass, run
from lch_lens.errors import CentroidError
from lch_lens.models import Anatomy
from lch_lens.models.parts.sites import Site
from lch_lens.patching.patch_batch import PatchBatch
from lch_lens.patching.units.unit_choice import without_groups
from lch_lens.patching.units.unit_set import UnitSet, UnitTable
from lch_lens.targets.located_targets import LocatedTarget


def units_before(target: LocatedTarget, units: UnitSet, examples: Iterable[PatchBatch]) -> UnitSet:
    """Return those of some units that a target depends on. Refuse a target that none of them can be seen to change.

    `examples` has a batch for each prompt. They are run only until the target fires on one.
    """
    if not isinstance(units, UnitTable):
        raise CentroidError(
            'With units="edges", every path ends at the logits, so there can be no target=. Use "heads", "neurons" or '
            '"mlps". The edges method of their circuit then gives the edges among them, and into the target.'
        )
    example = _first_that_fires(target, units.anatomy, examples)
    candidates = [group for group in units.groups if not target.lies_in(group)]
    gradients = _gradients_at(units.anatomy, example, [group.site for group in candidates])
    if not gradients:
        raise CentroidError(
            f"None of these units comes before {target.name}, so none can change it. Choose other units or earlier "
            "layers, or a later target."
        )
    if not any(gradient.any() for gradient in gradients.values()):
        raise CentroidError(
            f"The gradient of {target.name} is zero at every unit, as that of a ReLU MLP's centroid is, so nothing "
            "shows which units to try. Choose another target."
        )
    upstream = {group.key for group in candidates if group.site in gradients}
    return without_groups(units, [key for key in units.keys if key not in upstream])


def _first_that_fires(target: LocatedTarget, anatomy: Anatomy, examples: Iterable[PatchBatch]) -> PatchBatch:
    """Return the first example on which the target isn't zero. A target that is off has no gradient to follow."""
    for example in examples:
        if run(anatomy, example.prompts, {"target": example.metric_read()})["target"].any():
            return example
    token = "its last token" if target.position is None else f"position {target.position}"
    raise CentroidError(
        f"The target, {target.name}, is zero on every prompt at {token}, so nothing there makes it fire. Use prompts "
        "on which it does, or add the position at which it does."
    )


def _gradients_at(anatomy: Anatomy, example: PatchBatch, sites: Iterable[Site]) -> dict[Site, Tensor]:
    """Return the gradient of an example's target at each of those sites that it depends on."""
    probe = _AddedZeros(list(dict.fromkeys(sites)))
    value = run(anatomy, example.prompts, {"target": example.metric_read()}, [probe])["target"]
    if not value.requires_grad:
        return {}
    gradients = torch.autograd.grad(value.sum(), list(probe.zeros.values()), allow_unused=True)
    return {site: gradient for site, gradient in zip(probe.zeros, gradients, strict=True) if gradient is not None}


@dataclass(frozen=True)
class _AddedZeros:
    """Adds zeros that need a gradient at some sites. Unlike with plain edits, the pass may end before some of them."""

    sites: list[Site]
    zeros: dict[Site, Tensor] = field(default_factory=dict)
    """The zeros at each site that the pass has reached."""

    def install(self, forward: ForwardPass) -> None:
        """Tap each site."""

        def add_zeros(site: Site, raw: Tensor) -> Tensor:
            tensor, _ = forward.tensor_and_layout(site, raw)
            zeros = self.zeros.setdefault(site, tensor.new_zeros(()).expand_as(tensor).requires_grad_())
            return forward.apply_edit(Edit(site, shift=zeros), site, raw)

        for site in self.sites:
            forward.tap(site, add_zeros, edits=True)
