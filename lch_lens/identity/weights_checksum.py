"""The plain checksum of a model's weights, which is all that older stores and SAEs know of their model.

Each weight's bits are read as integers and summed in strips, and the list of all those sums is hashed. Integer sums
are exact in any order, so the checksum is the same on every device. But it is blind to the order of the values within
a strip, and changes with the dtype, so it decides only where a file has no `Identity`.
"""

from __future__ import annotations

import hashlib
from itertools import chain

import torch
from torch import Tensor

from lch_lens.models import Anatomy
from lch_lens.models.parts.weights import every_weight

_STRIP_LENGTH = 2**22
"""How many integers go into one sum. Changing it would change the checksums in saved files."""
_PIECE_LENGTH_ON_CPU = 2**19
"""A sum first converts its input to int64. A small copy reuses memory, where a large one has to map new pages."""


def weights_checksum(anatomy: Anatomy) -> str:
    """Return the checksum of a model's weights and running statistics, which a store or an SAE saves as "weights"."""
    statistics = [(buffer, False) for name, buffer in anatomy.root.named_buffers() if ".running_" in f".{name}"]
    all_sums: list[int] = []
    was_offloaded: dict[tuple[int, ...], bool] = {}  # For each matrix so far, by its sums.
    for weight, is_offloaded in chain(every_weight(anatomy.root), statistics):
        sums = _strip_sums(weight)
        is_untied_copy = False
        if weight.ndim == 2:
            # Offloading unties a matrix that two layers share. It must still count once, as it does when tied.
            is_untied_copy = sums in was_offloaded and (is_offloaded or was_offloaded[sums])
            was_offloaded[sums] = is_offloaded
        if not is_untied_copy:
            all_sums += sums
    return hashlib.sha256(repr(all_sums).encode()).hexdigest()


def _strip_sums(weight: Tensor) -> tuple[int, ...]:
    """Return a weight's part of the checksum: its bits, read as integers, and summed in strips of a fixed length.

    Integer sums are exact in any order, so every device gives the same.
    """
    integers = weight.detach().reshape(-1).view(torch.int8 if weight.itemsize == 1 else torch.int16)
    piece_length = _PIECE_LENGTH_ON_CPU if integers.is_cpu else _STRIP_LENGTH
    sums = []
    for strip in integers.split(_STRIP_LENGTH):
        piece_sums = [piece.sum(dtype=torch.int64) for piece in strip.split(piece_length)]
        sums.append(torch.stack(piece_sums).sum())
    return tuple(torch.stack(sums).tolist())
