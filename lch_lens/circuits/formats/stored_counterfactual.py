"""A graph's counterfactual, kept so that `Graph.knockout` can make the very edit that the graph measured."""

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
from lch_lens.models.parts.unhooked_calls import untapped
from lch_lens.patching.baselines import Constant
from lch_lens.patching.units.unit_set import UnitSet
from lch_lens.tasks.pair_batch import PairBatch

# The names of the tensors in a graph's file.
_INPUT = "counterfactual/input"
_ALIGNMENT = "counterfactual/alignment"
_COLUMN_PREFIX = "counterfactual/column/"


@dataclass(frozen=True)
class StoredCounterfactual:
    """A counterfactual as the model takes it. The units' values on it are large, so they are computed when needed."""

    input: Tensor
    """Tokens or pixels, without a batch axis."""
    columns: Mapping[str, Tensor]
    """The model's other arguments that came with the input, such as `token_type_ids`."""
    alignment: Int[Tensor, " pos"] | None
    """The counterfactual's position for each of the prompt's positions. None if their lengths are equal."""

    @classmethod
    def of(cls, batch: PairBatch, preprocessor: Preprocessor) -> StoredCounterfactual | None:
        """Return a CPU copy of a traced pair's counterfactual, for `Graph.knockout` to rerun. None if it has none."""
        example = batch.pairs[0].counterfactual
        if example is None or batch.counterfactuals is None:
            return None
        columns = {name: batch.counterfactuals.kwargs[name].cpu() for name in preprocessor.columns_for_model(example)}
        alignment = None if batch.alignment is None else batch.alignment[0].cpu()
        return cls(batch.counterfactuals.input[0].cpu(), columns, alignment)

    def baseline(self, units: UnitSet, kwargs: Mapping[str, Any]) -> Constant:
        """Run the counterfactual, and return the units' values at each prompt position as `Graph.knockout`'s baseline.

        `kwargs` are the arguments of the model's forward pass. The edits of any enclosing `with` block don't apply.
        """
        batch = Preprocessor(units.anatomy, kwargs=kwargs).batch([Example(self.input, "the counterfactual")])
        columns = {name: column.to(batch.input.device) for name, column in self.columns.items()}
        batch = replace(batch, kwargs={**columns, **batch.kwargs})
        values = [activation.tensor for activation in untapped(partial(units.read, batch))]
        if self.alignment is not None:
            values = [tensor[:, self.alignment.to(tensor.device)] for tensor in values]
        return Constant("counterfactual", [ByPosition(tensor) for tensor in values])

    def to_tensors(self) -> dict[str, Tensor]:
        """Return the tensors that a graph's file stores for the counterfactual, by name."""
        tensors = {_INPUT: self.input}
        for name, column in self.columns.items():
            tensors[_COLUMN_PREFIX + name] = column
        if self.alignment is not None:
            tensors[_ALIGNMENT] = self.alignment
        return tensors

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> StoredCounterfactual | None:
        """Return the counterfactual among the tensors of a graph's file, or None if the file has none."""
        if _INPUT not in tensors:
            return None
        columns = {
            name.removeprefix(_COLUMN_PREFIX): tensor
            for name, tensor in tensors.items()
            if name.startswith(_COLUMN_PREFIX)
        }
        return cls(tensors[_INPUT], columns, tensors.get(_ALIGNMENT))
