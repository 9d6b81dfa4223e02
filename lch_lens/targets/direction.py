"""`Direction`: a vector in the residual stream at one layer."""

from __future__ import annotations

import os
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from lch_lens.calls import public
from lch_lens.errors import CentroidError
from lch_lens.files import Format

_FORMAT = Format("direction", 1, "Direction.save", noun="direction")


@public
@dataclass(frozen=True, eq=False, repr=False, init=False)
class Direction:
    """A vector in the residual stream that enters one block. As a `target=`, its value is its product with that stream.

    Args:
        vector: A tensor, an array or a list, with as many entries as the stream. It isn't normalised.
        layer: The number of the block. A negative one counts from the last.

    Attributes:
        vector: A copy of the vector, on the CPU, in float32 unless it was in float64.
        layer: The number of the block.

    Example:
        >>> direction = lch.circuits.Direction(torch.linspace(-1, 1, 768), layer=6)
        >>> task = lch.circuits.Task(["The keys", "The dogs"], ["The key", "The dog"], target=direction)
    """

    vector: Float[Tensor, " d_model"]
    layer: int

    def __init__(self, vector: Any, layer: int) -> None:
        if isinstance(layer, bool) or not isinstance(layer, Integral):
            raise CentroidError(f"A direction's layer is the number of a block, not {layer!r:.60}.")
        # The class is frozen, so its attributes can't be set in the usual way.
        object.__setattr__(self, "vector", _checked_vector(vector))
        object.__setattr__(self, "layer", int(layer))

    def __repr__(self) -> str:
        return f"Direction of {len(self.vector)} entries and norm {self.vector.norm():.3g}, at layer {self.layer}"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the direction as a safetensors file.

        Args:
            path: The file to write.
        """
        # "model" is for the identity of the model that a direction was made on. A bare vector has none.
        _FORMAT.save(path, {"vector": self.vector}, {"layer": self.layer, "model": None})

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Direction:
        """Read the direction that `save` wrote.

        Args:
            path: The file to read.
        """
        tensors, fields = _FORMAT.load(path)
        return cls(tensors["vector"], fields["layer"])


def _checked_vector(vector: Any) -> Float[Tensor, " d_model"]:
    """Return a copy of a user's vector that autograd can use, and refuse one that points nowhere."""
    try:
        entries = torch.as_tensor(vector, device="cpu").detach()
    except (TypeError, ValueError, RuntimeError):
        raise CentroidError(f"A direction's vector is a tensor, an array or a list, not {vector!r:.60}.") from None
    if entries.ndim != 1 or entries.is_complex():
        raise CentroidError(
            f"A direction is one vector of real numbers, and this is {entries.dtype} of shape {tuple(entries.shape)}. "
            "Pass a tensor of shape (d_model,)."
        )
    if not entries.isfinite().all():
        raise CentroidError("This vector has entries that aren't finite. Check how it was computed.")
    if not entries.any():
        raise CentroidError("This vector is all zeros, so it has no direction. Check how it was computed.")
    with torch.inference_mode(False):
        return entries.to(torch.promote_types(entries.dtype, torch.float32), copy=True)
