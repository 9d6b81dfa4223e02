"""What a result records of the model that made it."""

from __future__ import annotations

import hashlib
from itertools import chain
from typing import Any

import torch

from lch_lens.models.anatomy import Anatomy
from lch_lens.models.origin import origin_of
from lch_lens.models.weights import every_weight

_STRIP = 2**22
"""Part of the checksum's definition."""
_PIECE = 2**19
"""A sum widens its input first, and a small copy reuses memory where a large one maps new pages."""


def identity_of(anatomy: Anatomy) -> dict[str, Any]:
    """Return the model's name, revision, size and dtype, and a checksum of its weights, in values that JSON holds."""
    origin = origin_of(anatomy.model)
    return {
        "name": origin.name or type(anatomy.model).__name__,
        "revision": origin.revision,
        "class": type(anatomy.model).__name__,
        "n_layers": anatomy.n_layers,
        "dtype": str(anatomy.like.dtype).removeprefix("torch."),
        "weights": weights_checksum(anatomy),
    }


def weights_checksum(anatomy: Anatomy) -> str:
    """Return one that is the same on every device."""
    statistics = [(b, False) for name, b in anatomy.root.named_buffers() if ".running_" in f".{name}"]
    sums: list[int] = []
    matrices: dict[tuple[int, ...], bool] = {}
    for weight, is_offloaded in chain(every_weight(anatomy.root), statistics):
        # Sums of the weights' bits are exact in any order, so they are the same on every device.
        bits = weight.detach().reshape(-1).view(torch.int8 if weight.itemsize == 1 else torch.int16)
        own = tuple(
            int(sum(piece.sum(dtype=torch.int64) for piece in strip.split(_PIECE))) for strip in bits.split(_STRIP)
        )
        # Offloading unties a matrix that two layers share.
        if not (weight.ndim == 2 and own in matrices and (is_offloaded or matrices[own])):
            sums += own
        if weight.ndim == 2:
            matrices[own] = is_offloaded
    return hashlib.sha256(repr(sums).encode()).hexdigest()
