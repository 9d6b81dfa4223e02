"""A record of every weight that a model computes with, and whether two such records are of the same weights."""

from __future__ import annotations

import hashlib
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lch_lens.errors import CentroidError
from lch_lens.identity.sketches import Sketch, Sketcher, on_host, root_mean_square
from lch_lens.models.anatomy import Anatomy
from lch_lens.models.parts.weights import every_weight, linear_map, stored

_N_DIRECTIONS = 4
_ROWS_IN_A_GROUP = 512
"""Replacing one row then moves a group's sums by 6%, and rounding to bfloat16 moves them by 0.2%."""
_FEWEST_ROWS = 16
"""A matrix with fewer is sketched entry by entry, as its size can't be told from so few projections."""
_SUMMING_ERROR = 2e-5
"""How far devices differ in a sum of the same numbers in float32."""
_WRAPPERS = re.compile(r"^base_model\.model\.|(?<![^.])(_original_component|base_layer|original_module)\.")
"""What a bridge and peft add to a weight's name."""
_TABLE_NAMES = ("W_E", "W_pos")
_STRIP = 2**22
"""Part of the checksum's definition."""
_PIECE = 2**19
"""A sum widens its input first, and a small copy reuses memory where a large one maps new pages."""


@dataclass(frozen=True, eq=False)
class Weight:
    """What is recorded of one tensor."""

    shape: list[int]
    dtype: str
    is_table: bool
    """Whether it holds embeddings, of which a pass reads only a few rows."""
    is_computed: bool
    """Whether it was worked out in its dtype, from an adapter or from quantised values."""
    sketch: Sketch

    @property
    def eps(self) -> float:
        """The relative spacing of its dtype's numbers; 0 for integers."""
        dtype = getattr(torch, self.dtype)
        return torch.finfo(dtype).eps if dtype.is_floating_point else 0.0

    def is_same(self, other: Weight, *, is_processed: bool = False) -> bool:
        """Return whether two differ only by rounding."""
        if self.shape != other.shape:
            return False
        differences = root_mean_square(self.sketch.sums - other.sketch.sums)
        return bool((differences <= self._rounding(other, is_processed)).all())

    def is_same_table(self, other: Weight) -> bool:
        """Return whether two of one shape differ only by rounding, centring and a scale, as between libraries."""
        ours = self.sketch.centred_sums
        theirs = other.sketch.centred_sums
        scale = (ours * theirs).sum() / max(np.square(theirs).sum(), np.finfo(float).tiny)
        return bool((root_mean_square(ours - scale * theirs) <= self._rounding(other, is_processed=True)).all())

    def _rounding(self, other: Weight, is_processed: bool) -> np.ndarray:
        """Return how far rounding may move each group's sums."""
        eps = max(self.eps, other.eps)
        if is_processed:  # Processing rounds several times.
            share = max(5 * _SUMMING_ERROR, 3 * eps)
        elif self.dtype != other.dtype:
            share = max(_SUMMING_ERROR, 1.5 * eps)
        elif self.is_computed or other.is_computed:
            share = max(_SUMMING_ERROR, eps / 4)
        else:
            return _SUMMING_ERROR * self.sketch.sizes
        # Near zero, float16's numbers are evenly spaced.
        spacing = 2.0**-24 if "float16" in (self.dtype, other.dtype) else 0.0
        return share * self.sketch.sizes + spacing * math.sqrt(math.prod(self.shape) / len(self.sketch.sizes))


@dataclass(frozen=True, eq=False)
class WeightRecord:
    """A model's weights by name, without the names of any wrappers."""

    weights: dict[str, Weight]
    processing: list[bool] | None
    """Whether TransformerLens folded them and centred them; None if it processed nothing."""

    @classmethod
    def of(cls, anatomy: Anatomy, *, widen: bool = True) -> WeightRecord:
        """Read each weight once. `widen` is as for a `Sketcher`."""
        sketcher = Sketcher(_N_DIRECTIONS, widen=widen)
        described: dict[str, tuple[list[int], str, bool, bool]] = {}
        numbers: list[Tensor] = []
        tied: dict[int, Tensor] = {}
        for name, tensor, is_table, is_computed, shared_as in _tensors(anatomy.root, ""):
            name = _WRAPPERS.sub("", name)
            if name in described or not tensor.numel():
                continue
            described[name] = (list(tensor.shape), str(tensor.dtype).removeprefix("torch."), is_table, is_computed)
            numbers.append(tied[shared_as] if shared_as in tied else _sketched(tensor, sketcher))
            if shared_as is not None:
                tied[shared_as] = numbers[-1]
        sketches = zip(described.items(), on_host(numbers), strict=True)
        return cls({name: Weight(*about, sketch) for (name, about), sketch in sketches}, processing_of(anatomy))

    def to_dict(self) -> dict[str, Any]:
        """Return it as JSON holds it."""
        weights = {
            name: [weight.shape, weight.dtype, weight.is_table, weight.is_computed, weight.sketch.to_text()]
            for name, weight in self.weights.items()
        }
        return {"weights": weights, "processing": self.processing}

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> WeightRecord:
        """Undo `to_dict`."""
        weights = {
            name: Weight(shape, dtype, is_table, is_computed, Sketch.from_text(text))
            for name, (shape, dtype, is_table, is_computed, text) in fields["weights"].items()
        }
        return cls(weights, fields["processing"])

    def is_held_like(self, other: WeightRecord) -> bool:
        """Return whether two have the same weights under the same names, so that one can stand for the other."""
        if self.processing != other.processing or self.weights.keys() != other.weights.keys():
            return False
        is_processed = self.processing is not None
        return all(
            weight.is_same(other.weights[name], is_processed=is_processed) for name, weight in self.weights.items()
        )

    def first_difference(self, other: WeightRecord) -> str | None:
        """Return the name of a weight that differs, among those that the two models hold in the same form."""
        is_processed = self.processing is not None
        for name, weight in self.weights.items():
            if name in other.weights and self._is_comparable(other, name):
                if not weight.is_same(other.weights[name], is_processed=is_processed):
                    return name
            elif weight.is_table:
                tables = [each for each in other.weights.values() if each.is_table and each.shape == weight.shape]
                if tables and not any(map(weight.is_same_table, tables)):
                    return name
        return None

    def _is_comparable(self, other: WeightRecord, name: str) -> bool:
        if self.processing != other.processing:
            return False
        # Other steps of processing leave no trace, and change attention, biases and the unembedding.
        return self.processing is None or ("mlp" in name.split(".") and len(self.weights[name].shape) > 1)


def processing_of(anatomy: Anatomy) -> list[bool] | None:
    """Return a model's, as a record has it."""
    done = anatomy.processing
    return None if done is None else [bool(done.folded), bool(done.centred)]


class _Tensor(NamedTuple):
    """One that a model computes with."""

    name: str
    values: Tensor
    is_table: bool = False
    is_computed: bool = False
    shared_as: int | None = None
    """The same number wherever layers share it."""


def _tensors(module: nn.Module, prefix: str) -> Iterator[_Tensor]:
    """Yield a module's weights and running statistics. LoRA counts as merged, as far as it is switched on."""
    is_wrapper = "_original_component" in module._modules
    linear = None if is_wrapper else linear_map(module)
    if linear is not None and (linear.is_adapted or linear.is_quantised):
        weight, bias = linear.read()
        base = getattr(module, "base_layer", module)
        # Quantised weights are too coarse to be compared with ordinary ones, so they go by other names.
        prefix += "quantised " if linear.is_quantised else ""
        yield _Tensor(f"{prefix}weight", weight.T if hasattr(base, "in_features") else weight, is_computed=True)
        if bias is not None:
            yield _Tensor(f"{prefix}bias", bias)
        return
    for name, parameter in module._parameters.items():
        if parameter is not None:
            values = stored(module, name) if parameter.is_meta else parameter
            if values.is_meta:
                raise CentroidError(
                    f"The weight {prefix + name!r} is on the meta device, so it has no values. Load the model."
                )
            is_table = values.ndim == 2 and (isinstance(module, nn.Embedding) or name in _TABLE_NAMES)
            yield _Tensor(prefix + name, values, is_table, shared_as=id(parameter))
    for name, buffer in module._buffers.items():
        if buffer is not None and name.startswith("running_"):
            yield _Tensor(prefix + name, buffer)
    is_switched_off = "_disable_adapters" in vars(module) and bool(module.disable_adapters)
    for name, child in module._modules.items():
        if child is not None:
            is_unused = is_switched_off and name not in ("base_layer", "original_module")
            for tensor in _tensors(child, f"{prefix}{name}."):
                yield _Tensor(tensor.name, torch.zeros_like(tensor.values)) if is_unused else tensor


def _sketched(tensor: Tensor, sketcher: Sketcher) -> Tensor:
    values = torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor.detach()
    has_rows = values.ndim > 1 and values.numel() >= _FEWEST_ROWS * values.shape[-1]
    matrix = values.reshape(-1, values.shape[-1] if has_rows else 1)
    return sketcher(matrix, math.ceil(len(matrix) / _ROWS_IN_A_GROUP) if has_rows else 1)


def weights_checksum(anatomy: Anatomy) -> str:
    """Return the checksum that stores and SAEs give as their model's "weights". It is the same on every device.

    It is blind to the weights' order, so it decides only where one of two files has nothing better.
    """
    statistics = [(buffer, False) for name, buffer in anatomy.root.named_buffers() if ".running_" in f".{name}"]
    sums: list[int] = []
    matrices: dict[tuple[int, ...], bool] = {}
    for weight, is_offloaded in chain(every_weight(anatomy.root), statistics):
        # Sums of the weights' bits are exact in any order.
        bits = weight.detach().reshape(-1).view(torch.int8 if weight.itemsize == 1 else torch.int16)
        piece_size = _PIECE if bits.is_cpu else _STRIP
        strips = (
            torch.stack([piece.sum(dtype=torch.int64) for piece in strip.split(piece_size)]).sum()
            for strip in bits.split(_STRIP)
        )
        strip_sums = tuple(torch.stack(list(strips)).tolist())
        # Offloading unties a matrix that two layers share.
        if not (weight.ndim == 2 and strip_sums in matrices and (is_offloaded or matrices[strip_sums])):
            sums += strip_sums
        if weight.ndim == 2:
            matrices[strip_sums] = is_offloaded
    return hashlib.sha256(repr(sums).encode()).hexdigest()
