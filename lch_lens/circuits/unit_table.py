"""A model's units in a row, and the tables that name them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property
from numbers import Integral

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from lch_lens.errors import CentroidError, SpanError, check_choice
from lch_lens.models import Anatomy
from lch_lens.models.experts import is_mixture
from lch_lens.models.units import HEADS, KINDS, Units

NAME = ["kind", "layer", "index", "position"]
"""The columns that name a unit."""


def label(kind: str, layer: int, index: int, position: object = None) -> str:
    """Return a unit's short name, such as "head 9.6" or "neuron 31.892 at 4"."""
    return f"{kind.removesuffix('s')} {layer}.{index}" + ("" if pd.isna(position) else f" at {position}")


class UnitTable:
    """The units of some kinds and layers, in the order in which the model computes them."""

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
            given, n = list(layers) if isinstance(layers, Iterable) else [layers], anatomy.n_layers
            if wrong := [layer for layer in given if not (isinstance(layer, Integral) and -n <= int(layer) < n)]:
                raise SpanError(f"This model has {n} layers, so layers= takes 0 to {n - 1}, not {wrong[0]!r}.")
            self.layers = sorted({int(layer) % n for layer in given})
        chosen = range(anatomy.n_layers) if self.layers is None else self.layers
        # Some models with experts begin with a few ordinary MLPs.
        mixed = [layer for layer in anatomy.mlp_layers() if "experts" in listed and is_mixture(anatomy.mlp(layer))]
        skipped = {("experts", layer) for layer in chosen if mixed and self.layers is None and layer not in mixed}
        # A decoder's heads include those that read the encoder.
        kinds = [kind for kind in KINDS if kind in listed or (kind == "cross_heads" and "heads" in listed)]
        skipped |= {("cross_heads", layer) for layer in chosen if not anatomy.is_in_decoder(layer)}
        self.units = [anatomy.units(kind, layer) for layer in chosen for kind in kinds if (kind, layer) not in skipped]
        if not self.units:
            raise SpanError(
                f"There are no units here: layers is empty, or {type(anatomy.model).__name__} has no layers."
            )
        self._starts = np.cumsum([0, *(units.count for units in self.units)])
        self.count = int(self._starts[-1])

    @cached_property
    def every_kind(self) -> list[Units]:
        """All the units that the model has, whether or not they were asked for."""
        own = {(units.kind if units.kind in HEADS else "neurons", units.layer): units for units in self.units}
        return [own.get((units.kind, units.layer), units) for units in self.anatomy.every_unit()]

    @cached_property
    def model_entries(self) -> int:
        """How many numbers all those hold for one token."""
        return sum(units.count * units.width for units in self.every_kind)

    def split(self, values: Float[Tensor, "*rows unit"]) -> Sequence[Float[Tensor, "*rows own"]]:
        """Return the part that belongs to each of `units`."""
        return values.split([units.count for units in self.units], dim=-1)

    def group_of(self, ids: Int[Tensor, " chosen"]) -> Int[np.ndarray, " chosen"]:
        """Return which of `units` each id belongs to."""
        return np.searchsorted(self._starts, ids.numpy() % self.count, side="right") - 1

    def to_frame(self, ids: Int[Tensor, " chosen"]) -> pd.DataFrame:
        """Return the kind, layer, index and position of each id."""
        group, (position, unit) = self.group_of(ids), np.divmod(ids.numpy(), self.count)
        kinds = np.array([units.kind for units in self.units], dtype=object)
        layers = np.array([units.layer for units in self.units])
        positions = pd.arrays.IntegerArray(position, np.full(len(position), not self.by_position))
        return pd.DataFrame(
            dict(zip(NAME, (kinds[group], layers[group], unit - self._starts[group], positions), strict=True))
        )

    def ids(self, table: pd.DataFrame) -> Int[Tensor, " chosen"]:
        """Undo `to_frame`."""
        groups, ids = {(units.kind, units.layer): i for i, units in enumerate(self.units)}, []
        for kind, layer, index, position in table[NAME].itertuples(index=False):
            group = groups.get((kind, layer))
            if group is None or not 0 <= index < self.units[group].count:
                raise CentroidError(f"This model has no {label(kind, layer, index)}. Use the circuit's own model.")
            ids.append((position if self.by_position else 0) * self.count + self._starts[group] + index)
        return torch.tensor(ids, dtype=torch.long)
