"""`Target`: a user's `target=`, checked as far as it can be without a model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from torch import Tensor, nn

from lch_lens.errors import CentroidError
from lch_lens.latents.marks import is_same_sae
from lch_lens.patching.units.unit_choice import marks_of
from lch_lens.targets.direction import Direction

_FORMS = (
    'target= takes a neuron, as ("neurons", layer, index); an SAE\'s latent, as (sae, index); or a '
    "circuits.Direction. To read it at another token than the last, add a position: (direction, 3)."
)
_VECTOR_KEY = "target/vector"


@dataclass(frozen=True, kw_only=True)
class Target:
    """One value inside a model: a neuron's, a latent's or a direction's, at one token."""

    layer: int | None = None
    """A neuron's layer."""
    index: int | None = None
    """A neuron's or a latent's number."""
    sae: nn.Module | None = None
    absent_sae: str | None = None
    """In place of `sae`, the mark of one that a file names and that the user didn't pass."""
    direction: Direction | None = None
    position: int | None = None
    """The token, which counts from the end if it is negative. None if the user named none."""

    @classmethod
    def parse(cls, target: object) -> Target:
        """Return what a user's `target=` names, and refuse anything that isn't one of its forms."""
        parts = list(target) if isinstance(target, tuple | list) and target else [target]
        first, *numbers = parts
        if isinstance(first, Direction):
            return cls(direction=first, **_named_numbers(target, numbers, []))
        if isinstance(first, nn.Module):
            return cls(sae=first, **_named_numbers(target, numbers, ["index"]))
        if isinstance(first, str) and first == "neurons":
            return cls(**_named_numbers(target, numbers, ["layer", "index"]))
        raise _form_error(target)

    @property
    def saes(self) -> list[nn.Module]:
        """A latent's SAE, or an empty list."""
        return [] if self.sae is None else [self.sae]

    def to_file_contents(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Return what a file stores: tensors by name, and fields for JSON. Of an SAE, it has only the mark."""
        mark = next(iter(marks_of(self.saes)), self.absent_sae)
        fields = {"layer": self.layer, "index": self.index, "position": self.position, "sae": mark}
        if self.direction is None:
            return {}, fields
        return {_VECTOR_KEY: self.direction.vector}, fields | {"layer": self.direction.layer}

    @classmethod
    def from_file_contents(
        cls, tensors: Mapping[str, Tensor], fields: Mapping[str, Any], saes: Sequence[nn.Module]
    ) -> Target:
        """Return the target that `to_file_contents` stored. A latent can be run only if its SAE is among `saes`."""
        if _VECTOR_KEY in tensors:
            return cls(direction=Direction(tensors[_VECTOR_KEY], fields["layer"]), position=fields["position"])
        if fields["sae"] is None:
            return cls(layer=fields["layer"], index=fields["index"], position=fields["position"])
        for sae, mark in zip(saes, marks_of(saes), strict=True):
            if is_same_sae(mark, fields["sae"]):
                return cls(sae=sae, index=fields["index"], position=fields["position"])
        return cls(absent_sae=fields["sae"], index=fields["index"], position=fields["position"])


def refuse_beside_target(**arguments: object) -> None:
    """Refuse any of these arguments that isn't None. They say how logits are scored, and a target has none."""
    for name, value in arguments.items():
        if value is not None:
            raise CentroidError(
                f"With target=, the metric is the target's own value, so {name}= has no use. Leave out one of the two."
            )


def _named_numbers(target: object, numbers: Sequence[Any], names: Sequence[str]) -> dict[str, Any]:
    """Return the numbers that follow a target's first part by their `names`, and any further one as "position"."""
    numbers = [number.item() if getattr(number, "ndim", None) == 0 else number for number in numbers]
    are_whole = all(isinstance(number, Integral) and not isinstance(number, bool) for number in numbers)
    if not are_whole or len(numbers) - len(names) not in (0, 1):
        raise _form_error(target)
    return dict(zip([*names, "position"], numbers, strict=False))


def _form_error(target: object) -> CentroidError:
    """Return the error for a `target=` that has none of the forms."""
    return CentroidError(f"{_FORMS} It doesn't take {target!r:.80}.")
