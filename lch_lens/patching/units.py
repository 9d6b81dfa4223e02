"""The units of a patcher: their names, how they are read, and how a mask on them becomes edits."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from lch_lens.engine.batch import Batch
from lch_lens.engine.edits import ByPosition, Edit, Value
from lch_lens.engine.forward import run
from lch_lens.engine.reads import Activation, SiteTensor
from lch_lens.errors import CentroidError, SpanError, check_choice
from lch_lens.models import Anatomy
from lch_lens.models.experts import is_mixture
from lch_lens.models.sites import Site
from lch_lens.models.units import KINDS
from lch_lens.spans import checked_layers

NAME = ["kind", "layer", "index", "position"]
"""The columns that name a unit."""
Mask = Float[Tensor, "#position unit"]
"""One where a unit is kept. A unit's id is its place in a mask, flattened."""


def label(kind: str, layer: int, index: int, position: object = None) -> str:
    """Return a unit's short name, such as "head 9.6" or "neuron 31.892 at 4"."""
    return f"{kind.removesuffix('s')} {layer}.{index}" + ("" if pd.isna(position) else f" at {position}")


class UnitSet(Protocol):
    """All that a patcher knows of its units."""

    anatomy: Anatomy

    @property
    def sites(self) -> Sequence[tuple[Site, int]]:
        """Where they are read, and how many entries each token has there."""

    def read(self, batch: Batch) -> list[SiteTensor]:
        """Return the tensor at each site, in an unedited pass."""

    def edits(
        self, masks: Float[Tensor, "#row #position unit"], baselines: Sequence[Value], **options: Any
    ) -> list[Edit]:
        """Return the edits that put each row under its mask, given each site's baseline and the options of `Edit`."""


class UnitTable:
    """The neurons, heads or experts of some layers, in the order in which the model computes them."""

    def __init__(
        self, anatomy: Anatomy, kinds: str | Sequence[str], layers: int | Iterable[int] | None, by_position: bool
    ) -> None:
        listed = list(kinds) if isinstance(kinds, list | tuple | set) else [kinds]
        for kind in listed or [None]:
            check_choice("units", kind, KINDS)
        if {"experts", "neurons"} <= set(listed):
            raise CentroidError('An expert is made of neurons, so units= takes "experts" or "neurons", not both.')
        self.anatomy, self.by_position, self.kinds = anatomy, by_position, [kind for kind in KINDS if kind in listed]
        self.layers = None
        if layers is not None:
            self.layers = checked_layers(layers, anatomy.n_layers)
        chosen = range(anatomy.n_layers) if self.layers is None else self.layers
        # Some models with experts begin with a few ordinary MLPs.
        mixed = [layer for layer in anatomy.mlp_layers() if "experts" in listed and is_mixture(anatomy.mlp(layer))]
        skipped = {("experts", layer) for layer in chosen if mixed and self.layers is None and layer not in mixed}
        # A decoder's heads include those that read the encoder.
        kinds = [kind for kind in KINDS if kind in listed or (kind == "cross_heads" and "heads" in listed)]
        skipped |= {("cross_heads", layer) for layer in chosen if not anatomy.is_in_decoder(layer)}
        if "heads" in listed and self.layers is None:  # A hybrid model mixes positions otherwise in some layers.
            headless = {("heads", layer) for layer in chosen if not anatomy.has_attention(layer)}
            skipped |= headless if len(headless) < len(chosen) else set()
        self.groups = [anatomy.units(kind, layer) for layer in chosen for kind in kinds if (kind, layer) not in skipped]
        if not self.groups:
            raise SpanError(
                f"There are no units here: layers is empty, or {type(anatomy.model).__name__} has no layers."
            )
        self._starts = np.cumsum([0, *(units.count for units in self.groups)])
        self.count = int(self._starts[-1])
        self.keys = [f"{units.kind}.{units.layer}" for units in self.groups]
        self.counts = {key: units.count for key, units in zip(self.keys, self.groups, strict=True)}
        self.sites = [(units.site, units.count * units.width) for units in self.groups]

    @cached_property
    def model_entries(self) -> int:
        """How many numbers all of the model's heads and neurons hold for one token."""
        return sum(units.count * units.width for units in self.anatomy.every_unit())

    def read(self, batch: Batch) -> list[SiteTensor]:
        found = run(self.anatomy, batch, {units: Activation(units.site) for units in self.groups})
        return [found[units] for units in self.groups]

    def mask(self, ids: Int[Tensor, " chosen"], n_positions: int, *, inside: float = 1) -> Mask:
        """Return a mask with `inside` at some units, and one less that at the others."""
        rows, device = n_positions if self.by_position else 1, self.anatomy.like.device
        mask = torch.full((rows * self.count,), 1.0 - inside, device=device)
        return mask.index_fill_(0, ids[ids < len(mask)].to(device), inside).view(rows, self.count)

    def edits(
        self, masks: Float[Tensor, "#row #position unit"], baselines: Sequence[Value], **options: Any
    ) -> list[Edit]:
        is_edited = [True] * len(self.groups)
        if not masks.requires_grad:
            is_edited = torch.stack([part.any() for part in self.split(masks != 1)]).tolist()
        parts = self.split(masks.to(self.anatomy.like.dtype))
        return [
            Edit(units.site, ByPosition(keep) if keep.shape[1] > 1 else keep[:, 0], baseline, **options)
            for units, part, baseline, wanted in zip(self.groups, parts, baselines, is_edited, strict=True)
            if wanted
            for keep in [units.spread(part)]
        ]

    def split(self, values: Float[Tensor, "*rows unit"]) -> Sequence[Float[Tensor, "*rows own"]]:
        """Return the part that belongs to each of `groups`."""
        return values.split([units.count for units in self.groups], dim=-1)

    def group_of(self, ids: Int[Tensor, " chosen"]) -> Int[np.ndarray, " chosen"]:
        """Return which of `groups` each id belongs to."""
        return np.searchsorted(self._starts, ids.numpy() % self.count, side="right") - 1

    def to_frame(self, ids: Int[Tensor, " chosen"]) -> pd.DataFrame:
        """Return the kind, layer, index and position of each id."""
        group, (position, unit) = self.group_of(ids), np.divmod(ids.numpy(), self.count)
        kinds = np.array([units.kind for units in self.groups], dtype=object)
        layers = np.array([units.layer for units in self.groups])
        positions = pd.arrays.IntegerArray(position, np.full(len(position), not self.by_position))
        return pd.DataFrame(
            dict(zip(NAME, (kinds[group], layers[group], unit - self._starts[group], positions), strict=True))
        )

    def alike(self, ids: Int[Tensor, " chosen"], random: np.random.Generator) -> Int[Tensor, " chosen"]:
        """Return other units, each of the same kind, layer and position as one of these; -1 once there are no more."""
        taken, drawn = set(ids.tolist()), []
        for id, group, index in zip(ids.tolist(), self.group_of(ids), self.to_frame(ids)["index"], strict=True):
            others = id - index + random.permutation(self.groups[group].count)
            drawn.append(next((int(other) for other in others if other not in taken), -1))
            taken.add(drawn[-1])
        return torch.tensor(drawn, device="cpu")

    def ids(self, table: pd.DataFrame) -> Int[Tensor, " chosen"]:
        """Undo `to_frame`."""
        groups, ids = {(units.kind, units.layer): i for i, units in enumerate(self.groups)}, []
        for kind, layer, index, position in table[NAME].itertuples(index=False):
            group = groups.get((kind, layer))
            if group is None and (kind not in (*self.kinds, "cross_heads") or layer not in (self.layers or [layer])):
                raise CentroidError(
                    f"The circuit has {label(kind, layer, index)}, which its units= or layers= leave out. Widen those."
                )
            if group is None or not 0 <= index < self.groups[group].count:
                raise CentroidError(f"This model has no {label(kind, layer, index)}. Use the circuit's own model.")
            ids.append((position if self.by_position else 0) * self.count + self._starts[group] + index)
        return torch.tensor(ids, dtype=torch.long, device="cpu")
