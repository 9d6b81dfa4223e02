"""What a removed unit becomes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol, get_args

import torch
from jaxtyping import Float, Int
from torch import Tensor

from lch_lens.engine.batch import Batch
from lch_lens.engine.edits import Value
from lch_lens.engine.forward import run
from lch_lens.engine.reads import Activation
from lch_lens.models import Anatomy, anatomy_of
from lch_lens.models.parts.layer_units import HEADS, Units
from lch_lens.models.pretrained.preprocessing import made_up_input
from lch_lens.patching.patch_batch import PatchBatch
from lch_lens.patching.units.unit_set import UnitSet

BaselineName = Literal["counterfactual", "mean", "position_mean", "zero"]
BASELINES: tuple[str, ...] = get_args(BaselineName)
MEANS = ("mean", "position_mean")


class Baseline(Protocol):
    """The values that units take where their mask is zero."""

    @property
    def name(self) -> str:
        """What users call it."""

    @property
    def first_position(self) -> int:
        """The first at which anything is edited."""

    def values(self, units: UnitSet, batch: PatchBatch) -> Sequence[Value]:
        """Return one for each of the units' sites, on one batch."""

    def unchanged(self, prompt: Int[Tensor, " pos"], counterfactual: Int[Tensor, " pos"] | None) -> int:
        """Return at how many of a prompt's first tokens no mask changes anything, if the model is causal."""


class Counterfactual:
    """A unit's value on another input."""

    name, first_position = "counterfactual", 0

    def values(self, units: UnitSet, batch: PatchBatch) -> list[Tensor]:
        assert batch.counterfactuals is not None
        found = [each.tensor for each in units.read(batch.counterfactuals)]
        if batch.alignment is None:
            return found
        return [own.take_along_dim(batch.alignment[..., None].to(own.device), dim=1) for own in found]

    def unchanged(self, prompt: Tensor, counterfactual: Tensor | None) -> int:
        assert counterfactual is not None
        return int((prompt == counterfactual).cumprod(dim=0).sum()) if len(prompt) == len(counterfactual) else 0


@dataclass(frozen=True)
class Constant:
    """The same values for every batch, such as zeros or means."""

    name: str
    constants: Sequence[Value]
    """On the model's device, and in its dtype."""
    first_position: int = 0

    def values(self, units: UnitSet, batch: PatchBatch) -> Sequence[Value]:
        return self.constants

    def unchanged(self, prompt: Tensor, counterfactual: Tensor | None) -> int:
        return self.first_position


def zero_baseline(units: UnitSet) -> Constant:
    """Return each unit's value where the checkpoint's is zero."""
    return Constant("zero", [each.to(units.anatomy.like) for each in _zeros(units.anatomy, units.groups)])


def _zeros(anatomy: Anatomy, units: Sequence[Units]) -> list[Float[Tensor, " entry"]]:
    """Processing moves the value biases out of the heads, and one made-up example through both models shows by how
    much."""
    zeros = [torch.zeros(each.count * each.width, device="cpu") for each in units]
    heads = [i for i, each in enumerate(units) if each.kind in HEADS]
    if not (heads and anatomy.processing):
        return zeros
    what = "A zero baseline for heads"
    original = anatomy_of(anatomy.unprocessed_model(what))
    input, placed = (made_up_input(each.model, each.like) for each in (original, anatomy))
    live = run(anatomy, Batch(placed), {i: Activation(units[i].site) for i in heads})
    sites = {i: original.units(units[i].kind, units[i].layer).site for i in heads}
    own = run(original, Batch(input), {i: Activation(site) for i, site in sites.items()})
    for i in heads:
        moved, theirs = live[i].tensor.float().cpu() - own[i].tensor, own[i].tensor.float()
        zeros[i] = moved.mean(dim=(0, 1))
        if (moved - zeros[i]).norm() > max(0.02, 16 * torch.finfo(live[i].tensor.dtype).eps) * theirs.norm():
            anatomy.require_unprocessed(what)
    return zeros
