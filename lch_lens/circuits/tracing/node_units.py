"""The units that can be a graph's nodes."""

from __future__ import annotations

from collections.abc import Sequence

from lch_lens.models.parts.layer_units import Units, whole_place
from lch_lens.patching.kinds import KINDS
from lch_lens.patching.units.unit_choice import with_tokens
from lch_lens.patching.units.unit_set import UnitTable
from lch_lens.targets.located_targets import LocatedLatent, LocatedTarget
from lch_lens.tasks.displayed_example import patch_grid
from lch_lens.tasks.pair_batch import PairBatch
from lch_lens.tasks.task_data import TaskData


def node_units_of(data: TaskData, batch: PairBatch) -> UnitTable:
    """Return the table of a prompt's tokens and of the call's units: by position, or pooled for an image."""
    anatomy = data.units.anatomy
    units = with_tokens(anatomy, batch.prompts, _without_units_replaced_by_saes(data.units.groups, data.target))
    if patch_grid(data, batch.pairs[0]) is None:
        return units
    return UnitTable(anatomy, units.groups, units.kinds, layers=None, by_position=False)


def _without_units_replaced_by_saes(groups: Sequence[Units], target: LocatedTarget | None) -> list[Units]:
    """Leave out the groups whose computation an SAE in the same layer describes, so that nothing counts twice."""
    sae_places = {(group.layer, whole_place(group.place)) for group in groups if group.coding}
    # A target's SAE may read heads or neurons themselves. The pass then ends before their edges could start.
    if isinstance(target, LocatedLatent) and whole_place(target.splice.written.name) in ("z", "neurons"):
        sae_places.add((target.splice.written.layer, whole_place(target.splice.written.name)))

    def is_replaced(group: Units) -> bool:
        if group.mixer:  # An SAE of a layer's attention doesn't describe a mixer beside it.
            return False
        return any((group.layer, place) in sae_places for place in KINDS[group.kind].sae_places)

    return [group for group in groups if not is_replaced(group)]
