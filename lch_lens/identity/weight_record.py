"""A record of every weight that a model computes with, and whether two such records are of the same weights.

Each weight is recorded as its shape, its dtype and a sketch, under its name without what wrappers add to it. Two
records are compared weight by weight, allowing for as much rounding as their dtypes can cause. A weight that the two
models name differently, or that TransformerLens processed differently, is passed over, and is left to the comparison
of outputs. The exception is embedding tables, of which one pass reads only a few rows: those are matched by shape,
and compared up to centring and a scale.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn

from lch_lens.errors import CentroidError
from lch_lens.identity.sketches import Sketch, Sketcher, fetch_sketches, root_mean_square
from lch_lens.models import Anatomy
from lch_lens.models.parts.weights import LinearMap, linear_map, read_parameter

_N_DIRECTIONS = 4
_ROWS_IN_A_GROUP = 512
"""Replacing one row then moves a group's sums by 6%, and rounding to bfloat16 moves them by 0.2%."""
_FEWEST_ROWS = 16
"""A matrix with fewer rows is sketched entry by entry, as its size can't be told from so few projections."""
_SUMMING_ERROR = 2e-5
"""How far devices differ in a sum of the same numbers in float32, as a share."""
_FLOAT16_FINEST_SPACING = 2.0**-24
"""Near zero, float16's numbers are this far apart, however small they are."""
_WRAPPER_NAMES = re.compile(r"^base_model\.model\.|(?<![^.])(_original_component|base_layer|original_module)\.")
"""The parts that a TransformerLens bridge and peft add to a weight's name."""
_TABLE_NAMES = ("W_E", "W_pos")
"""What TransformerLens calls its embedding tables, which aren't in an `nn.Embedding`."""


@dataclass(frozen=True, eq=False)
class Weight:
    """What is recorded of one tensor."""

    shape: list[int]
    dtype: str
    """Without "torch.", such as "bfloat16"."""
    is_table: bool
    is_computed: bool
    """Whether it isn't stored as it is, but was computed by merging an adapter or from quantised values."""
    sketch: Sketch

    @property
    def eps(self) -> float:
        """The machine epsilon of the weight's dtype, which bounds its relative rounding. It is 0 for integers."""
        dtype = getattr(torch, self.dtype)
        return torch.finfo(dtype).eps if dtype.is_floating_point else 0.0

    def is_same(self, other: Weight, *, is_processed: bool) -> bool:
        """Return whether two weights differ only by rounding, which is greater if TransformerLens processed them."""
        if self.shape != other.shape:
            return False
        differences = root_mean_square(self.sketch.sums - other.sketch.sums)
        return bool((differences <= self._allowed_difference(other, is_processed=is_processed)).all())

    def is_same_table(self, other: Weight) -> bool:
        """Return whether two embedding tables of one shape differ only by rounding, centring and a constant factor.

        That is how two libraries may hold one table: TransformerLens centres it, and multiplies Gemma's by a scale.
        """
        ours = self.sketch.centred_sums
        theirs = other.sketch.centred_sums
        best_scale = (ours * theirs).sum() / max(np.square(theirs).sum(), np.finfo(float).tiny)  # By least squares.
        differences = root_mean_square(ours - best_scale * theirs)
        return bool((differences <= self._allowed_difference(other, is_processed=True)).all())

    def _allowed_difference(self, other: Weight, *, is_processed: bool) -> Float[np.ndarray, " group"]:
        """Return how far rounding alone may move the sketches of two copies of this weight, for each group of rows."""
        eps = max(self.eps, other.eps)
        if is_processed:  # Processing rounds several times.
            share = max(5 * _SUMMING_ERROR, 3 * eps)
        elif self.dtype != other.dtype:  # One copy was rounded once more.
            share = max(_SUMMING_ERROR, 1.5 * eps)
        elif self.is_computed or other.is_computed:  # Some of the computed entries may have been rounded otherwise.
            share = max(_SUMMING_ERROR, eps / 4)
        else:  # The entries are identical, and only the sketch's own sums are rounded.
            return _SUMMING_ERROR * self.sketch.sizes
        relative_error = share * self.sketch.sizes
        if "float16" not in (self.dtype, other.dtype):
            return relative_error
        entries_in_group = math.prod(self.shape) / len(self.sketch.sizes)
        return relative_error + _FLOAT16_FINEST_SPACING * math.sqrt(entries_in_group)


@dataclass(frozen=True, eq=False)
class WeightRecord:
    """What is recorded of all of a model's weights."""

    weights: dict[str, Weight]
    """By name, without the parts that wrappers add."""
    processing: list[bool] | None
    """Whether TransformerLens folded the norms, and whether it centred the weights. None if it processed nothing."""

    @classmethod
    def of(cls, anatomy: Anatomy, *, widen: bool = True) -> WeightRecord:
        """Sketch a model's weights, to recognise it later. With `widen`, half precision is sketched in float32."""
        sketcher = Sketcher(_N_DIRECTIONS, widen=widen)
        pending: dict[str, _PendingWeight] = {}
        numbers_by_parameter: dict[int, Tensor] = {}  # So that a weight which layers share is sketched once.
        for full_name, values, is_table, is_computed, parameter_id in _model_tensors(anatomy.root, prefix=""):
            name = _WRAPPER_NAMES.sub("", full_name)
            if name in pending or not values.numel():
                continue
            if parameter_id in numbers_by_parameter:
                numbers = numbers_by_parameter[parameter_id]
            else:
                numbers = _sketch_numbers(values, sketcher)
            if parameter_id is not None:
                numbers_by_parameter[parameter_id] = numbers
            pending[name] = _PendingWeight(list(values.shape), dtype_name(values.dtype), is_table, is_computed, numbers)
        sketches = fetch_sketches([weight.numbers for weight in pending.values()])
        weights = {
            name: Weight(weight.shape, weight.dtype, weight.is_table, weight.is_computed, sketch)
            for (name, weight), sketch in zip(pending.items(), sketches, strict=True)
        }
        return cls(weights, processing_of(anatomy))

    def to_dict(self) -> dict[str, Any]:
        """Return the record as values that JSON can hold. Each weight is a list, which keeps the file small."""
        weights = {
            name: [weight.shape, weight.dtype, weight.is_table, weight.is_computed, weight.sketch.to_text()]
            for name, weight in self.weights.items()
        }
        return {"weights": weights, "processing": self.processing}

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> WeightRecord:
        """Rebuild the record of a model's weights from the JSON values that `to_dict` gave."""
        weights = {
            name: Weight(shape, dtype, is_table, is_computed, Sketch.from_text(text))
            for name, (shape, dtype, is_table, is_computed, text) in fields["weights"].items()
        }
        return cls(weights, fields["processing"])

    def is_held_like(self, other: WeightRecord) -> bool:
        """Return whether two models have the same names, processing and values, up to rounding, for all their weights.

        That is stricter than finding no `first_difference`, since no weight is passed over.
        """
        if self.processing != other.processing or self.weights.keys() != other.weights.keys():
            return False
        is_processed = self.processing is not None
        return all(
            weight.is_same(other.weights[name], is_processed=is_processed) for name, weight in self.weights.items()
        )

    def first_difference(self, other: WeightRecord) -> str | None:
        """Return the name of a weight that shows the two models to differ, or None if no comparable weight does."""
        is_processed = self.processing is not None
        for name, weight in self.weights.items():
            if self._is_directly_comparable(other, name):
                if not weight.is_same(other.weights[name], is_processed=is_processed):
                    return name
            elif weight.is_table and other._contradicts_table(weight):
                return name
        return None

    def _is_directly_comparable(self, other: WeightRecord, name: str) -> bool:
        """Return whether the weight `name` has to have the same values in both records if they are of one model."""
        if name not in other.weights or self.processing != other.processing:
            return False
        if self.processing is None:
            return True
        # Further steps of processing leave no record, and change attention, biases and the unembedding. That leaves
        # only the MLPs' matrices.
        return "mlp" in name.split(".") and len(self.weights[name].shape) > 1

    def _contradicts_table(self, table: Weight) -> bool:
        """Return whether this model has embedding tables shaped like another model's `table`, and none matches it.

        That tells two models apart even if their libraries name the tables differently.
        """
        candidates = [weight for weight in self.weights.values() if weight.is_table and weight.shape == table.shape]
        return bool(candidates) and not any(table.is_same_table(candidate) for candidate in candidates)


def dtype_name(dtype: torch.dtype) -> str:
    """Return a dtype as files record it, such as "bfloat16"."""
    return str(dtype).removeprefix("torch.")


def processing_of(anatomy: Anatomy) -> list[bool] | None:
    """Return TransformerLens's processing of the weights as files record it: `[folded, centred]`, or None for none."""
    processing = anatomy.processing
    return None if processing is None else [bool(processing.folded), bool(processing.centred)]


class _ModelTensor(NamedTuple):
    """A tensor that a model computes with. `is_table` and `is_computed` are as in `Weight`."""

    name: str
    values: Tensor
    is_table: bool = False
    is_computed: bool = False
    parameter_id: int | None = None
    """The `id` of its parameter, which is the same for all layers that share it. None if it is no parameter."""


class _PendingWeight(NamedTuple):
    """A `Weight` whose sketch is still on the model's device. It doesn't hold the tensor, which may be a large copy."""

    shape: list[int]
    dtype: str
    is_table: bool
    is_computed: bool
    numbers: Float[Tensor, "group number"]


def _model_tensors(module: nn.Module, prefix: str) -> Iterator[_ModelTensor]:
    """Yield the weights and running statistics of a module and all below it, each with `prefix` before its name.

    A linear layer with LoRA counts as merged, as far as its adapters are switched on.
    """
    is_bridge_wrapper = "_original_component" in module._modules
    linear = None if is_bridge_wrapper else linear_map(module)
    if linear is not None and (linear.is_adapted or linear.is_quantised):
        yield from _effective_linear_tensors(module, linear, prefix)
    else:
        yield from _direct_tensors(module, prefix)
        yield from _children_tensors(module, prefix)


def _effective_linear_tensors(module: nn.Module, linear: LinearMap, prefix: str) -> Iterator[_ModelTensor]:
    """Yield the weight and bias that an adapted or quantised layer computes with, laid out as in the plain layer."""
    weight, bias = linear.read()
    base_layer = getattr(module, "base_layer", module)
    if hasattr(base_layer, "in_features"):  # `nn.Linear` stores [out, in], and GPT-2's `Conv1D` stores [in, out].
        weight = weight.T
    if linear.is_quantised:  # These are too coarse to be compared with ordinary weights, so they get other names.
        prefix += "quantised "
    yield _ModelTensor(f"{prefix}weight", weight, is_computed=True)
    if bias is not None:
        yield _ModelTensor(f"{prefix}bias", bias)


def _direct_tensors(module: nn.Module, prefix: str) -> Iterator[_ModelTensor]:
    """Yield a module's own parameters, also if offloaded, and running statistics, which identify a model too."""
    for name, parameter in module._parameters.items():
        if parameter is None:
            continue
        values = read_parameter(module, name) if parameter.is_meta else parameter
        if values.is_meta:
            raise CentroidError(
                f"The weight {prefix + name!r} is on the meta device, so it has no values. Load the model."
            )
        is_table = values.ndim == 2 and (isinstance(module, nn.Embedding) or name in _TABLE_NAMES)
        yield _ModelTensor(prefix + name, values, is_table, parameter_id=id(parameter))
    for name, buffer in module._buffers.items():
        if buffer is not None and name.startswith("running_"):
            yield _ModelTensor(prefix + name, buffer)


def _children_tensors(module: nn.Module, prefix: str) -> Iterator[_ModelTensor]:
    """Yield the weights of a module's children. A peft adapter that is off gives zeros, so switching it shows."""
    is_switched_off = "_disable_adapters" in vars(module) and bool(module.disable_adapters)
    for name, child in module._modules.items():
        if child is None:
            continue
        is_unused_adapter = is_switched_off and name not in ("base_layer", "original_module")
        for tensor in _model_tensors(child, f"{prefix}{name}."):
            yield _ModelTensor(tensor.name, torch.zeros_like(tensor.values)) if is_unused_adapter else tensor


def _sketch_numbers(tensor: Tensor, sketcher: Sketcher) -> Float[Tensor, "group number"]:
    """Return the sketch of a weight of any shape, still on its device. Its last axis is taken for a matrix's columns.

    A vector, or a matrix of few rows, is sketched as one column in one group.
    """
    values = tensor.detach()
    if values.is_complex():
        values = torch.view_as_real(values)
    has_enough_rows = values.ndim > 1 and values.numel() >= _FEWEST_ROWS * values.shape[-1]
    if not has_enough_rows:
        return sketcher(values.reshape(-1, 1), n_groups=1)
    matrix = values.reshape(-1, values.shape[-1])
    return sketcher(matrix, n_groups=math.ceil(len(matrix) / _ROWS_IN_A_GROUP))
