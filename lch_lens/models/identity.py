"""What a result records of the model that made it."""

from __future__ import annotations

import hashlib
from typing import Any

import torch

from lch_lens.models.anatomy import Anatomy
from lch_lens.models.preprocessing import origin_of

_STRIP = 2**22
"""Part of the checksum's definition."""
_PIECE = 2**19
"""A sum widens its input first, and a small copy reuses memory where a large one maps new pages."""


def identity_of(anatomy: Anatomy) -> dict[str, Any]:
    """Return the model's name, revision, size and dtype, and a checksum of its weights, in values that JSON holds."""
    name, revision = origin_of(anatomy.model)
    weights = [
        *anatomy.root.parameters(),
        *(b for name, b in anatomy.root.named_buffers() if ".running_" in f".{name}"),
    ]
    # Sums of the weights' bits are exact in any order, so they are the same on every device.
    sums = [
        int(sum(piece.sum(dtype=torch.int64) for piece in strip.split(_PIECE)))
        for weight in weights
        for strip in weight.detach().reshape(-1).view(torch.int8 if weight.itemsize == 1 else torch.int16).split(_STRIP)
    ]
    return {
        "name": name or type(anatomy.model).__name__,
        "revision": revision,
        "class": type(anatomy.model).__name__,
        "n_layers": anatomy.n_layers,
        "dtype": str(weights[0].dtype if weights else torch.float32).removeprefix("torch."),
        "weights": hashlib.sha256(repr(sums).encode()).hexdigest(),
    }
