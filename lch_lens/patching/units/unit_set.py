"""The units of a patcher: their names, how they are read, and how a mask on them becomes edits."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from lch_lens.engine.batch import Batch
from lch_lens.engine.edits import ByPosition, Edit, Value
from lch_lens.engine.forward import PassEdit, run
from lch_lens.engine.reads import Activation, SiteTensor
from lch_lens.errors import CentroidError
from lch_lens.models import Anatomy
from lch_lens.models.parts.layer_units import CODED, Units

NAME = ["kind", "layer", "index", "position"]
"""The columns that name a unit."""
Mask = Float[Tensor, "#position unit"]
"""One where a unit is kept. A unit's id is its place in a mask, flattened."""


def label(kind: str, layer: int, index: int, position: object = None) -> str:
    """Return a unit's short name, such as "head 9.6" or "neuron 31.892 at 4"."""
    whole = {"input": "the input", "tokens": "the token", "mlps": f"MLP {layer}", "error": f"error {layer}"}
    return whole.get(kind, f"{kind.removesuffix('s')} {layer}.{index}") + (
        "" if pd.isna(position) else f" at {position}"
    )


def labels(table: pd.DataFrame) -> list[str]:
    """Return the short name of each row's unit or edge."""
    if "source" in table:
        return list(table["source"] + "->" + table["target"])
    sites = table.get("site", [None] * len(table))
    names = zip(table[NAME].itertuples(index=False), sites, strict=True)
    return [label(*unit) + f" of {site}" * isinstance(site, str) for unit, site in names]


def drawn_alike(
    ids: Int[Tensor, " chosen"], firsts: Iterable[int], counts: Iterable[int], random: np.random.Generator
) -> Int[Tensor, " chosen"]:
    """Return another id for each, from a run that has its first and its count; -1 once that has no more."""
    taken, drawn = set(ids.tolist()), []
    for first, count in zip(firsts, counts, strict=True):
        drawn.append(next((int(other) for other in first + random.permutation(count) if other not in taken), -1))
        taken.add(drawn[-1])
    return torch.tensor(drawn, dtype=torch.long, device="cpu")


class UnitSet(ABC):
    """All that a patcher and a fitter know of their units."""

    fewest = 5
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
        """`groups` are the tensors that are read, and that have baselines."""
        self.anatomy, self.groups, self.kinds, self.layers = anatomy, groups, kinds, layers
        self.by_position, self.count = by_position, count
        self.keys = [units.key for units in groups]
        self.counts = {key: units.count for key, units in zip(self.keys, groups, strict=True)}
        self.sites = [(units.site, units.count * units.width) for units in groups]

    @cached_property
    def model_entries(self) -> int:
        """How many numbers all of the model's heads and neurons hold for one token, with the part of any SAEs."""
        latents = sum(units.count for units in self.groups if units.kind == "latents")
        return latents // 2 + sum(units.count * units.width for units in self.anatomy.every_unit())

    def read(self, batch: Batch) -> list[SiteTensor]:
        """Return the tensor at each site, in an unedited pass."""
        found = run(self.anatomy, batch, {site: Activation(site) for units in self.groups for site in units.read_at})
        seen = {site: own.tensor for site, own in found.items()}
        with torch.no_grad():
            coded = {own: own.values(seen) for own in {units.coding for units in self.groups} - {None}}
        return [
            found[units.site]._replace(tensor=coded[units.coding][units.kind]) if units.coding else found[units.site]
            for units in self.groups
        ]

    def mask(self, ids: Int[Tensor, " chosen"], n_positions: int, *, inside: float = 1) -> Mask:
        """Return a mask with `inside` at some units, and one less that at the others."""
        rows, device = n_positions if self.by_position else 1, self.anatomy.like.device
        mask = torch.full((rows * self.count,), 1.0 - inside, device=device)
        return mask.index_fill_(0, ids[ids < len(mask)].to(device), inside).view(rows, self.count)

    @abstractmethod
    def edits(
        self, masks: Float[Tensor, "#row #position unit"], baselines: Sequence[Value], **options: Any
    ) -> Sequence[Edit | PassEdit]:
        """Return the edits that put each row under its mask, given each site's baseline and the options of `Edit`."""

    @abstractmethod
    def to_frame(self, ids: Int[Tensor, " chosen"]) -> pd.DataFrame:
        """Return the columns that name each id."""

    @abstractmethod
    def ids(self, table: pd.DataFrame) -> Int[Tensor, " chosen"]:
        """Undo `to_frame`."""

    @abstractmethod
    def alike(self, ids: Int[Tensor, " chosen"], random: np.random.Generator) -> Int[Tensor, " chosen"]:
        """Return other units, each like one of these; -1 once there are no more."""

    @property
    def errors(self) -> Int[Tensor, " chosen"]:
        """The ids of any SAEs' errors, at the first position."""
        is_error = [units.kind == "error" for units in self.groups]
        return torch.from_numpy((np.cumsum(list(self.counts.values())) - 1)[is_error])

    def first(self, ranking: Int[Tensor, " ranked"], size: int) -> Int[Tensor, " chosen"]:
        """Return the circuit of some size in a ranking."""
        return ranking[:size]


class UnitTable(UnitSet):
    """Units that are each a slice of a site's tensor, as neurons, heads and experts are, or an SAE's code of one."""

    def __init__(
        self,
        anatomy: Anatomy,
        groups: Sequence[Units],
        kinds: Sequence[str],
        layers: Sequence[int] | None,
        by_position: bool,
    ) -> None:
        self._starts = np.cumsum([0, *(units.count for units in groups)])
        super().__init__(anatomy, groups, kinds, layers, by_position, int(self._starts[-1]))

    def edits(
        self, masks: Float[Tensor, "#row #position unit"], baselines: Sequence[Value], **options: Any
    ) -> list[Edit | PassEdit]:
        is_edited = [True] * len(self.groups)
        if not masks.requires_grad:
            is_edited = torch.stack([part.any() for part in self.split(masks != 1)]).tolist()
        parts = self.split(masks.to(self.anatomy.like.dtype))
        # An SAE's error follows its latents.
        spliced = [
            units.coding.edit(parts[i : i + 2], baselines[i : i + 2], options)
            for i, units in enumerate(self.groups)
            if units.kind == "latents" and any(is_edited[i : i + 2])
        ]
        plain = [
            Edit(units.site, ByPosition(keep) if keep.shape[1] > 1 else keep[:, 0], baseline, **options)
            for units, part, baseline, wanted in zip(self.groups, parts, baselines, is_edited, strict=True)
            if wanted and not units.coding
            for keep in [units.spread(part)]
        ]
        return [*plain, *spliced]

    def split(self, values: Float[Tensor, "*rows unit"]) -> Sequence[Float[Tensor, "*rows own"]]:
        """Return the part that belongs to each of `groups`."""
        return values.split([units.count for units in self.groups], dim=-1)

    def group_of(self, ids: Int[Tensor, " chosen"]) -> Int[np.ndarray, " chosen"]:
        """Return which of `groups` each id belongs to."""
        return np.searchsorted(self._starts, ids.numpy() % self.count, side="right") - 1

    def to_frame(self, ids: Int[Tensor, " chosen"]) -> pd.DataFrame:
        group, (position, unit) = self.group_of(ids), np.divmod(ids.numpy(), self.count)
        kinds = np.array([units.kind for units in self.groups], dtype=object)
        layers = np.array([units.layer for units in self.groups])
        positions = pd.arrays.IntegerArray(position, np.full(len(position), not self.by_position))
        columns = dict(zip(NAME, (kinds[group], layers[group], unit - self._starts[group], positions), strict=True))
        places = np.array([units.place for units in self.groups], dtype=object)
        return pd.DataFrame(columns | ({"site": places[group]} if "latents" in self.kinds else {}))

    def alike(self, ids: Int[Tensor, " chosen"], random: np.random.Generator) -> Int[Tensor, " chosen"]:
        """Return other units, each of the same kind, layer and position as one of these."""
        counts = np.diff(self._starts)[self.group_of(ids)]
        return drawn_alike(ids, ids.numpy() - self.to_frame(ids)["index"], counts, random)

    def ids(self, table: pd.DataFrame) -> Int[Tensor, " chosen"]:
        groups, ids = dict[Any, list[int]](), []
        for i, units in enumerate(self.groups):
            groups.setdefault((units.kind, units.layer), []).append(i)
        for kind, layer, index, position, site in table.reindex(columns=[*NAME, "site"]).itertuples(index=False):
            own = [i for i in groups.get((kind, layer), []) if pd.isna(site) or site == self.groups[i].place]
            if len(own) > 1:
                raise CentroidError(f"Layer {layer} has several SAEs. Give the circuit's table a `site` column.")
            group = own[0] if own else None
            if group is None and (kind not in (*self.kinds, "cross_heads") or layer not in (self.layers or [layer])):
                raise CentroidError(
                    f"The circuit has {label(kind, layer, index)}, which its units= or layers= leave out. Widen those."
                )
            if group is None or not 0 <= index < self.groups[group].count:
                owner = "These SAEs have" if kind in CODED else "This model has"
                raise CentroidError(
                    f"{owner} no {label(kind, layer, index)}. Count from 0, and use the circuit's own model and units."
                )
            ids.append((position if self.by_position else 0) * self.count + self._starts[group] + index)
        return torch.tensor(ids, dtype=torch.long, device="cpu")
