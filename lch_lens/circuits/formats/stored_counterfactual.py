"""A graph's counterfactual, kept so that its knockout is the edit that it measured."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from jaxtyping import Int
from torch import Tensor

from lch_lens.data.batching import Preprocessor
from lch_lens.data.example import Example
from lch_lens.engine.edits import ByPosition
from lch_lens.models.unhooked_calls import untapped
from lch_lens.patching.baselines import Constant
from lch_lens.patching.units.unit_set import UnitSet
from lch_lens.tasks.pair_batch import PairBatch

_INPUT = "counterfactual/input"
_ALIGNMENT = "counterfactual/alignment"
_COLUMN = "counterfactual/column/"


@dataclass(frozen=True)
class StoredCounterfactual:
    """An input as the model takes it. Its units' values are computed when they are needed."""

    input: Tensor
    """Tokens or pixels, without a batch axis."""
    columns: Mapping[str, Tensor]
    """The model's other arguments that came with it, such as `token_type_ids`."""
    alignment: Int[Tensor, " pos"] | None
    """Its position for each of the prompt's, if their lengths differ."""

    @classmethod
    def of(cls, batch: PairBatch, preprocessor: Preprocessor) -> StoredCounterfactual | None:
        """Return that of a batch of one pair, if it has one."""
        example = batch.pairs[0].counterfactual
        if example is None or batch.counterfactuals is None:
            return None
        columns = {name: batch.counterfactuals.kwargs[name].cpu() for name in preprocessor.taken_columns(example)}
        alignment = None if batch.alignment is None else batch.alignment[0].cpu()
        return cls(batch.counterfactuals.input[0].cpu(), columns, alignment)

    def baseline(self, units: UnitSet, kwargs: Mapping[str, Any]) -> Constant:
        """Return the units' values on it, at each of the prompt's positions."""
        batch = Preprocessor(units.anatomy, kwargs=kwargs).batch([Example(self.input, "the counterfactual")])
        columns = {name: column.to(batch.input.device) for name, column in self.columns.items()}
        batch = replace(batch, kwargs={**columns, **batch.kwargs})
        values = [found.tensor for found in untapped(partial(units.read, batch))]
        if self.alignment is not None:
            values = [tensor[:, self.alignment.to(tensor.device)] for tensor in values]
        return Constant("counterfactual", [ByPosition(tensor) for tensor in values])

    def saved(self) -> dict[str, Tensor]:
        """Return its tensors."""
        tensors = {_INPUT: self.input} | {_COLUMN + name: column for name, column in self.columns.items()}
        return tensors if self.alignment is None else tensors | {_ALIGNMENT: self.alignment}

    @classmethod
    def loaded(cls, tensors: Mapping[str, Tensor]) -> StoredCounterfactual | None:
        """Undo `saved`. Other tensors may lie beside its own."""
        if _INPUT not in tensors:
            return None
        columns = {name.removeprefix(_COLUMN): tensor for name, tensor in tensors.items() if name.startswith(_COLUMN)}
        return cls(tensors[_INPUT], columns, tensors.get(_ALIGNMENT))
