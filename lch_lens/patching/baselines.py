"""Baselines: the values that units take when they are removed."""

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
"""The baselines that are fitted to data."""

_SHIFT_TOLERANCE = 0.02
"""How far the shift that processing gave a layer's heads may vary between tokens, as a share of the heads' size."""


class Baseline(Protocol):
    """Gives the values that units take where their mask is zero."""

    @property
    def name(self) -> str:
        """What users pass as `baseline=` for it."""

    @property
    def first_position(self) -> int:
        """The first position that is edited. Units at earlier ones keep their values, whatever their mask."""

    def values(self, units: UnitSet, batch: PatchBatch) -> Sequence[Value]:
        """Return the baseline of each of the units' groups, for one batch."""

    def n_unchanged_tokens(self, prompt: Int[Tensor, " pos"], counterfactual: Int[Tensor, " pos"] | None) -> int:
        """Return how many of a prompt's first tokens no mask can change, in a causal model. They need run only once."""


class Counterfactual:
    """The baseline of activation patching: a unit takes the value that it has on the prompt's counterfactual."""

    name = "counterfactual"
    first_position = 0

    def values(self, units: UnitSet, batch: PatchBatch) -> list[Tensor]:
        """Run the batch's counterfactuals, and return each group's values, lined up with the prompts' positions."""
        assert batch.counterfactuals is not None
        values = [result.tensor for result in units.read(batch.counterfactuals)]
        if batch.alignment is None:
            return values
        positions = batch.alignment[..., None]
        return [tensor.take_along_dim(positions.to(tensor.device), dim=1) for tensor in values]

    def n_unchanged_tokens(self, prompt: Int[Tensor, " pos"], counterfactual: Int[Tensor, " pos"] | None) -> int:
        """Return how many first tokens a prompt and its counterfactual share. Patching changes nothing there.

        A pair of different lengths counts as sharing none, because its halves can't be cut at the same columns.
        """
        assert counterfactual is not None
        if len(prompt) != len(counterfactual):
            return 0
        is_same_so_far = (prompt == counterfactual).cumprod(dim=0)
        return int(is_same_so_far.sum())


@dataclass(frozen=True)
class Constant:
    """A baseline that is the same for every batch, such as zeros or means."""

    name: str
    """What users pass as `baseline=` for it."""
    constants: Sequence[Value]
    """The baseline of each group, on the model's device and in its dtype."""
    first_position: int = 0
    """The first position that is edited."""

    def values(self, units: UnitSet, batch: PatchBatch) -> Sequence[Value]:
        """Return what each group's removed units become, such as zeros or means. It is the same for every batch."""
        return self.constants

    def n_unchanged_tokens(self, prompt: Int[Tensor, " pos"], counterfactual: Int[Tensor, " pos"] | None) -> int:
        """Return how many first tokens this baseline never edits. They can be run once, as a shared prefix."""
        return self.first_position


def zero_baseline(units: UnitSet) -> Constant:
    """Return the baseline at which each unit would be zero in the model's checkpoint.

    That is zero itself, except for the heads of a model whose weights TransformerLens has processed.
    """
    anatomy = units.anatomy
    heads = [group for group in units.groups if group.kind in HEADS and not group.mixer]
    shifts = _shifts_from_processing(anatomy, heads) if heads and anatomy.processing else {}
    zeros = [shifts.get(group.key, torch.zeros(group.count * group.width, device="cpu")) for group in units.groups]
    return Constant("zero", [zero.to(anatomy.activation_template) for zero in zeros])


def _shifts_from_processing(anatomy: Anatomy, heads: Sequence[Units]) -> dict[str, Float[Tensor, " entry"]]:
    """Return the constant that weight processing added to each group of heads, which a zero baseline must keep.

    Processing moves the value biases out of the heads. One made-up example, run through both this model and its
    checkpoint, shows by how much. If the difference varies by token beyond rounding, processing changed the heads in
    some other way too, and the model is refused.
    """
    what = "A zero baseline for heads"
    checkpoint = anatomy_of(anatomy.unprocessed_model(what))
    processed_values = _values_on_made_up_input(anatomy, heads)
    checkpoint_heads = [checkpoint.units(group.kind, group.layer) for group in heads]
    checkpoint_values = _values_on_made_up_input(checkpoint, checkpoint_heads)

    shifts = {}
    for group, processed, original in zip(heads, processed_values, checkpoint_values, strict=True):
        difference = processed.float().cpu() - original
        shift = difference.mean(dim=(0, 1))
        tolerance = max(_SHIFT_TOLERANCE, 16 * torch.finfo(processed.dtype).eps)
        if (difference - shift).norm() > tolerance * original.float().norm():
            anatomy.require_unprocessed(what)
        shifts[group.key] = shift
    return shifts


def _values_on_made_up_input(anatomy: Anatomy, groups: Sequence[Units]) -> list[Float[Tensor, "1 pos entry"]]:
    """Return each group's values on a fixed made-up input, so as to compare a processed model with its checkpoint."""
    batch = Batch(made_up_input(anatomy.model, anatomy.activation_template))
    results = run(anatomy, batch, {group.key: Activation(group.site) for group in groups})
    return [results[group.key].tensor for group in groups]
