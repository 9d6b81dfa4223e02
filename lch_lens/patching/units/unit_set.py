"""`UnitSet`: the units that one call can mask. It numbers them, reads them, and turns a mask on them into edits.

A *mask* has one number for each unit, and for each position if units are taken by position. A unit's *id* is its place
in the flattened mask: ``position * count + unit``. A *group* is a `Units`: a layer's units of one kind at one site.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from lch_lens.engine.batch import Batch
from lch_lens.engine.edits import ByPosition, Edit, FirstPosition, Scattered, Value
from lch_lens.engine.flow.model_heads import mixer_heads
from lch_lens.engine.forward import run
from lch_lens.engine.interfaces import PassEdit
from lch_lens.engine.positions import Pos
from lch_lens.engine.reads import Activation, SiteTensor
from lch_lens.errors import CentroidError
from lch_lens.models import Anatomy
from lch_lens.models.parts.layer_units import SAE_KINDS, Units
from lch_lens.patching.kinds import KINDS
from lch_lens.patching.units.sparse_masks import Masks, SparseMask
from lch_lens.patching.units.unit_names import LayerUnitNames, UnitNames

UNIT_COLUMNS = ["kind", "layer", "index", "position"]
"""The columns of a table that name a unit."""
Mask = Float[Tensor, "#position unit"]
"""One where a unit is kept, and zero where it is at its baseline."""


def label(kind: str, layer: int, index: int, position: object = None) -> str:
    """Return a unit's short name, such as "head 9.6" or "neuron 31.892 at 4"."""
    name = KINDS[kind].label.format(noun=KINDS[kind].noun, layer=layer, index=index)
    return name if pd.isna(position) else f"{name} at {position}"


def labels(table: pd.DataFrame) -> list[str]:
    """Return the short name of each row's unit or edge. That of an SAE's unit ends with the SAE's site."""
    if "source" in table:
        return list(table["source"] + "->" + table["target"])
    names = []
    for kind, layer, index, position, site in table.reindex(columns=[*UNIT_COLUMNS, "site"]).itertuples(index=False):
        name = label(kind, layer, index, position)
        names.append(f"{name} of {site}" if isinstance(site, str) else name)
    return names


def draw_substitutes(
    ids: Int[Tensor, " chosen"], pools: Iterable[Int[np.ndarray, " candidate"]], random: np.random.Generator
) -> Int[Tensor, " chosen"]:
    """Draw a circuit's random control: an id in place of each of `ids`, from that id's own pool of candidates.

    No id is drawn twice, and none of `ids` is drawn. The result has -1 where a pool is used up.
    """
    taken = set(ids.tolist())
    substitutes = []
    for pool in pools:
        shuffled = pool[random.permutation(len(pool))]
        substitute = next((int(candidate) for candidate in shuffled if candidate not in taken), -1)
        substitutes.append(substitute)
        taken.add(substitute)
    return torch.tensor(substitutes, dtype=torch.long, device="cpu")


def _keep_of(group: Units, masks: Float[Tensor, "#row #position unit"] | Scattered) -> Value:
    """Return a group's masks as the `keep` of an edit, which has a number for each of a unit's entries."""
    if isinstance(masks, Scattered):
        return replace(masks, width=group.width)
    entry_masks = group.repeat_over_entries(masks)
    return ByPosition(entry_masks) if entry_masks.shape[1] > 1 else entry_masks[:, 0]


class UnitSet(ABC):
    """All that a patcher and a fitter know of their units.

    Attributes:
        anatomy: The anatomy of the units' model.
        groups: The groups whose tensors are read, and have baselines. For edges, these are the edges' sources.
        kinds: The names of the kinds that the user chose.
        layers: The layers that the user chose, or None for all.
        by_position: Whether a mask has its own number for a unit at each position.
        count: The number of units at one position.
        keys: What files call each group, such as "heads.3".
        counts: The number of units in each group, by key.
    """

    smallest_circuit_size = 5
    """The size of the smallest circuit that is worth fitting."""

    def __init__(
        self,
        anatomy: Anatomy,
        groups: Sequence[Units],
        kinds: Sequence[str],
        layers: Sequence[int] | None,
        by_position: bool,
        count: int,
    ) -> None:
        self.anatomy = anatomy
        self.groups = groups
        self.kinds = kinds
        self.layers = layers
        self.by_position = by_position
        self.count = count
        self.keys = [group.key for group in groups]
        self.counts = {group.key: group.count for group in groups}

    @cached_property
    def activations_per_token(self) -> int:
        """About how many activations a pass holds for one token, from which the size of a batch is chosen.

        All the model's heads and neurons count, whichever are masked. An SAE's latent counts for half.
        """
        n_latents = sum(group.count for group in self.groups if group.kind == "latents")
        return n_latents // 2 + sum(
            group.count * group.width for group in [*self.anatomy.every_unit(), *mixer_heads(self.anatomy)]
        )

    def read(self, batch: Batch) -> list[SiteTensor]:
        """Run a batch without a mask, and return the values of each group's units."""
        reads = {site: Activation(site) for group in self.groups for site in group.read_at}
        results = run(self.anatomy, batch, reads)
        tensors = {site: result.tensor for site, result in results.items()}
        # An SAE's latents and its error are two groups, which share one encoding.
        splices = {group.coding for group in self.groups if group.coding}
        with torch.no_grad():
            sae_values = {splice: splice.values(tensors) for splice in splices}

        values = []
        for group in self.groups:
            at_site = results[group.site]
            values.append(at_site._replace(tensor=sae_values[group.coding][group.kind]) if group.coding else at_site)
        return values

    def uniform_mask(self, value: float, n_positions: int) -> Mask:
        """Return a mask with one value everywhere. It takes no memory, and its gradient has `n_positions` rows."""
        return torch.full((), value, device=self.anatomy.activation_template.device).expand(n_positions, self.count)

    def dense(self, masks: Masks) -> Float[Tensor, "*masks #position unit"]:
        """Return masks with a number for every unit, on the model's device."""
        if isinstance(masks, Tensor):
            return masks
        return masks.dense(self.count, by_position=self.by_position, device=self.anatomy.activation_template.device)

    @abstractmethod
    def edits(
        self,
        masks: Masks,
        baselines: Sequence[Value],
        *,
        pos: Pos = None,
        first_position: FirstPosition = 0,
    ) -> Sequence[Edit | PassEdit]:
        """Return the edits that put each row of a pass under its mask.

        Args:
            masks: One mask for each row, or one for all rows.
            baselines: The baseline of each group.
            pos: The only positions that are edited. Defaults to all.
            first_position: Positions before this one are not edited.
        """

    @property
    @abstractmethod
    def names(self) -> UnitNames:
        """What names the units. A result keeps this, and not the model."""

    def to_frame(self, ids: Int[Tensor, " chosen"]) -> pd.DataFrame:
        """Return a table that names the unit of each id."""
        return self.names.to_frame(ids.numpy())

    @abstractmethod
    def ids(self, table: pd.DataFrame) -> Int[Tensor, " chosen"]:
        """Return the id of each row's unit, and refuse a row that names none. It undoes `to_frame`."""

    @abstractmethod
    def draw_similar(self, ids: Int[Tensor, " chosen"], random: np.random.Generator) -> Int[Tensor, " chosen"]:
        """Return a random unit like each of `ids`, as a control for a circuit; or -1 where no other is left."""

    @property
    def error_ids(self) -> Int[Tensor, " chosen"]:
        """The ids of the SAEs' reconstruction errors at position 0. A report removes them to see what they carry."""
        last_id_of_group = np.cumsum([group.count for group in self.groups]) - 1
        is_error = [group.kind == "error" for group in self.groups]
        return torch.from_numpy(last_id_of_group[is_error])

    def best_of_ranking(self, ranking: Int[Tensor, " ranked"], size: int) -> Int[Tensor, " chosen"]:
        """Return the circuit of `size` units that a ranking gives. The ranking has the ids, best first."""
        return ranking[:size]

    def are_whole_layers(self, ids: Int[Tensor, " chosen"]) -> Bool[np.ndarray, " chosen"]:
        """Return whether each unit is a whole MLP or stream, too large for a gradient to rank. By default, none is."""
        return np.zeros(len(ids), dtype=bool)

    def require_no_bottlenecks(self, what: str) -> None:
        """Refuse to remove many units at once if they include the whole residual stream of more than one layer.

        Removing the last of those layers would hide all that was done before it. `what` is the subject of the error's
        sentence, such as "find".
        """
        bottlenecks = [group for group in self.groups if KINDS[group.kind].carries_everything]
        if len(bottlenecks) > 1:
            raise CentroidError(
                f'{what} removes the units of all layers together, which has no meaning for "{bottlenecks[0].kind}": '
                "each layer alone carries everything, so removing it hides whatever was kept before it. Pass one "
                'layer as layers=. To compare layers, use effects with method="exact" or "gradient".'
            )


class UnitTable(UnitSet):
    """Units that are slices of tensors, as neurons and heads are, or of an SAE's code. Ids run group by group."""

    def __init__(
        self,
        anatomy: Anatomy,
        groups: Sequence[Units],
        kinds: Sequence[str],
        layers: Sequence[int] | None,
        by_position: bool,
    ) -> None:
        self._starts = np.cumsum([0, *(group.count for group in groups)])
        """The id of each group's first unit, and then the number of units."""
        super().__init__(anatomy, groups, kinds, layers, by_position, count=int(self._starts[-1]))

    def edits(
        self,
        masks: Masks,
        baselines: Sequence[Value],
        *,
        pos: Pos = None,
        first_position: FirstPosition = 0,
    ) -> list[Edit | PassEdit]:
        """Return an edit for each group that the masks change, and then one for each SAE that they change."""
        group_masks: Sequence[Tensor | Scattered]
        if isinstance(masks, SparseMask) and self.by_position:
            group_masks, needs_edit = self._split_sparse(masks)
        else:
            group_masks, needs_edit = self._split_dense(self.dense(masks))
        plain_edits: list[Edit | PassEdit] = []
        sae_edits: list[Edit | PassEdit] = []
        for number, group in enumerate(self.groups):
            if group.kind == "latents":
                with_error = slice(number, number + 2)  # An SAE's error is the group after its latents.
                if any(needs_edit[with_error]):
                    edit = group.coding.edit(
                        group_masks[with_error], baselines[with_error], pos=pos, first_position=first_position
                    )
                    sae_edits.append(edit)
                continue
            # A token is one unit however often it is looked up, so the first group's mask serves all its lookups.
            masked_as = 0 if group.kind == "tokens" else number
            if needs_edit[masked_as] and not group.coding:
                keep = _keep_of(group, group_masks[masked_as])
                plain_edits.append(Edit(group.site, keep, baselines[number], pos=pos, first_position=first_position))
        return plain_edits + sae_edits

    def _split_dense(self, masks: Float[Tensor, "#row #position unit"]) -> tuple[Sequence[Tensor], list[bool]]:
        """Return each group's masks, and whether it must be edited. Ones change nothing, but may need a gradient."""
        is_by_position = masks.shape[1] > 1  # Converting a uniform mask would then fill the memory that it saves.
        group_masks = self.split(masks if is_by_position else masks.to(self.anatomy.activation_template.dtype))
        if masks.requires_grad:
            return group_masks, [True] * len(self.groups)
        is_changed = [(part != 1).any() for part in self.split(masks)]
        return group_masks, torch.stack(is_changed).tolist()  # Stacked, so as to wait for the device only once.

    def _split_sparse(self, masks: SparseMask) -> tuple[list[Scattered], list[bool]]:
        """Return each group's share of some masks by position, and whether the group must be edited."""
        keeps_the_rest = bool((masks.rest == 1).all())
        device = self.anatomy.activation_template.device
        group_numbers = torch.from_numpy(self.group_of(masks.ids))
        order = group_numbers.argsort(stable=True)
        sizes = group_numbers.bincount(minlength=len(self.groups)).tolist()
        ids_by_group = masks.ids[order].split(sizes)
        values_by_group = masks.values.to(device)[:, order.to(device)].split(sizes, dim=1)
        rest = masks.rest.to(device)
        group_masks = [
            Scattered(values, ids // self.count, ids % self.count - start, rest, group.count)
            for group, start, ids, values in zip(self.groups, self._starts, ids_by_group, values_by_group, strict=False)
        ]
        return group_masks, [size > 0 or not keeps_the_rest or masks.values.requires_grad for size in sizes]

    def split(self, values: Float[Tensor, "*rows unit"]) -> Sequence[Float[Tensor, "*rows unit_in_group"]]:
        """Split a value for each unit into a tensor for each group."""
        return values.split([group.count for group in self.groups], dim=-1)

    def group_of(self, ids: Int[Tensor, " chosen"]) -> Int[np.ndarray, " chosen"]:
        """Return the index in `groups` of each unit's group."""
        return self.names.group_of(ids.numpy())

    def ids_in_group(self, group_number: int, places: Int[Tensor, " chosen"]) -> Int[Tensor, " chosen"]:
        """Return the ids of the units at some places in one group's flattened `[position, unit]` table."""
        count = self.groups[group_number].count
        return places // count * self.count + int(self._starts[group_number]) + places % count

    def index_in_group(self, ids: Int[Tensor, " chosen"]) -> Int[np.ndarray, " chosen"]:
        """Return each unit's place in its group. That is its `index` too, unless its layer has several such groups."""
        return ids.numpy() % self.count - self._starts[self.group_of(ids)]

    def are_whole_layers(self, ids: Int[Tensor, " chosen"]) -> Bool[np.ndarray, " chosen"]:
        """Return whether each unit is a whole MLP or residual stream, too large a unit for a gradient to rank."""
        is_whole_layer = np.array([KINDS[group.kind].is_whole_layer for group in self.groups])
        return is_whole_layer[self.group_of(ids)]

    @cached_property
    def names(self) -> LayerUnitNames:
        """What gives each unit's `kind`, `layer`, `index` and `position`, and with SAEs its `site`."""
        first_units = [(group.kind, group.layer, group.first) for group in self.groups]
        groups = pd.DataFrame(first_units, columns=["kind", "layer", "index"])
        if "latents" in self.kinds:
            groups["site"] = np.array([group.place for group in self.groups], dtype=object)
        return LayerUnitNames(groups, self._starts, self.by_position)

    def draw_similar(self, ids: Int[Tensor, " chosen"], random: np.random.Generator) -> Int[Tensor, " chosen"]:
        """Draw a circuit's control: for each of `ids`, another unit of its kind, layer and position, or else -1.

        A unit that is a whole layer, or a whole mixer, has no other in its group. Its substitute is of another layer.
        """
        position_offsets = ids.numpy() // self.count * self.count
        pools = (
            offset + self._peers_of(number) for offset, number in zip(position_offsets, self.group_of(ids), strict=True)
        )
        return draw_substitutes(ids, pools, random)

    def _peers_of(self, group_number: int) -> Int[np.ndarray, " candidate"]:
        """Return the ids, at position 0, from which a random control is drawn for a unit of this group."""
        units = self.groups[group_number]
        is_whole_mixer = units.mixer is not None and units.count == 1
        if KINDS[units.kind].is_whole_layer or is_whole_mixer:
            return self._starts[:-1][[group.kind == units.kind and group.count == 1 for group in self.groups]]
        return np.arange(self._starts[group_number], self._starts[group_number + 1])

    def ids(self, table: pd.DataFrame) -> Int[Tensor, " chosen"]:
        """Return the id of each row's unit, and refuse a row that names none. It undoes `to_frame`."""
        ids = []
        for kind, layer, index, position, site in table.reindex(columns=[*UNIT_COLUMNS, "site"]).itertuples(
            index=False
        ):
            numbers = self._groups_named(kind, layer, site)
            number = next((number for number in numbers if index in self.groups[number].indices), None)
            if number is None:
                raise self._no_such_unit(kind, layer, index, has_group=bool(numbers))
            position_offset = position * self.count if self.by_position else 0
            ids.append(position_offset + self._starts[number] + index - self.groups[number].first)
        return torch.tensor(ids, dtype=torch.long, device="cpu")

    @cached_property
    def _groups_by_kind_and_layer(self) -> dict[tuple[str, int], list[int]]:
        """The indices in `groups` by kind and layer, to look up a table's rows."""
        numbers: dict[tuple[str, int], list[int]] = {}
        for number, group in enumerate(self.groups):
            numbers.setdefault((group.kind, group.layer), []).append(number)
        return numbers

    def _groups_named(self, kind: str, layer: int, site: object) -> list[int]:
        """Return the indices in `groups` of the groups that a table's row may be in. The `site` may be missing."""
        numbers = self._groups_by_kind_and_layer.get((kind, layer), [])
        if not pd.isna(site):
            numbers = [number for number in numbers if self.groups[number].place == site]
        if kind in SAE_KINDS and len(numbers) > 1:
            raise CentroidError(f"Layer {layer} has several SAEs. Give the circuit's table a `site` column.")
        return numbers

    def _no_such_unit(self, kind: str, layer: int, index: int, *, has_group: bool) -> CentroidError:
        """Return the error for a circuit's unit that isn't here: either it wasn't chosen, or it doesn't exist."""
        name = label(kind, layer, index)
        is_kind_chosen = kind in self.kinds or KINDS[kind].comes_with in self.kinds
        is_layer_chosen = not self.layers or layer in self.layers
        if not has_group and not (is_kind_chosen and is_layer_chosen):
            return CentroidError(f"The circuit has {name}, which its units= or layers= leave out. Widen those.")
        if has_group and KINDS[kind].is_whole_layer:
            return CentroidError(f"A layer has one {KINDS[kind].noun}, so its index is 0, not {index}.")
        owner = "These SAEs have" if kind in SAE_KINDS else "This model has"
        return CentroidError(f"{owner} no {name}. Count from 0, and use the circuit's own model and units.")
