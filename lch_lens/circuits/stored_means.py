"""A circuit's means, and the check that they are being put into the model that they came from.

The same weights pass. So do others that give the units the same values on one made-up input, as the same checkpoint's
do in another library or dtype.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from lch_lens.calls import warn
from lch_lens.data.batches import Preprocessor
from lch_lens.data.example import Example
from lch_lens.errors import CentroidError
from lch_lens.models import anatomy_of
from lch_lens.models.identity import weights_checksum
from lch_lens.models.origin import name_of
from lch_lens.models.sites import untapped
from lch_lens.patching.means import Means
from lch_lens.patching.units import UnitSet

_REMEDY = "Use that model as it was loaded then, or take this one's means with reference= or with_means."


@dataclass(frozen=True)
class Probe:
    """A made-up input, and what is known of the model that it was run on."""

    shape: list[int]
    n_tokens: int | None
    """Its tokens are below this. None if it isn't tokens."""
    weights: str
    eps: float

    def input(self) -> Tensor:
        """Return the made-up input."""
        steps = torch.arange(math.prod(self.shape), device="cpu").view(self.shape)
        return steps.cos() if self.n_tokens is None else steps * 7919 % self.n_tokens

    def values(self, units: UnitSet, kwargs: Mapping[str, Any]) -> dict[str, Float[Tensor, " entry"]]:
        """Return the units' values at its last position."""
        batch = Preprocessor(anatomy_of(units.anatomy.model), kwargs=kwargs).batch(
            [Example(self.input(), "a test input")]
        )
        found = untapped(partial(units.read, batch))
        return {
            key: own.tensor.flatten(end_dim=-2)[-1].float().cpu() for key, own in zip(units.keys, found, strict=True)
        }


@dataclass(frozen=True)
class StoredMeans:
    """Means, with what identifies their model. Files of version 1 have only its name."""

    means: Means
    model: str | None
    probe: Probe | None
    probed: Mapping[str, Tensor]

    @classmethod
    def of(cls, means: Means, units: UnitSet, kwargs: Mapping[str, Any]) -> StoredMeans:
        """Return means that were just taken."""
        anatomy, example = units.anatomy, means.example
        assert example is not None
        n_tokens = None if example.is_floating_point() else int(example.max()) + 1
        probe = Probe(list(example.shape), n_tokens, weights_checksum(anatomy), torch.finfo(anatomy.like.dtype).eps)
        return cls(means, model_name(units), probe, probe.values(units, kwargs))

    def only(self, keys: Sequence[str]) -> StoredMeans:
        """Return those of some layers' units."""
        overall, probed = ({key: own[key] for key in keys if key in own} for own in (self.means.overall, self.probed))
        return replace(self, means=replace(self.means, overall=overall), probed=probed)

    def saved(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Return its tensors, and the rest as JSON holds it."""
        parts = {"": self.means.overall, "by_position/": self.means.by_position, "probed/": self.probed}
        about = {
            "first_position": self.means.first_position,
            "model": self.model,
            "probe": self.probe and asdict(self.probe),
        }
        return {prefix + key: tensor for prefix, part in parts.items() for key, tensor in part.items()}, about

    @classmethod
    def loaded(cls, tensors: Mapping[str, Tensor], about: Mapping[str, Any]) -> StoredMeans:
        """Undo `saved`. Other tensors may lie beside its own."""

        def part(name: str) -> dict[str, Tensor]:
            return {key.rpartition("/")[2]: own for key, own in tensors.items() if key.rpartition("/")[0] == name}

        means = Means(part(""), part("by_position"), about["first_position"])
        return cls(means, about["model"], about["probe"] and Probe(**about["probe"]), part("probed"))

    def for_model(self, units: UnitSet, kwargs: Mapping[str, Any]) -> Means:
        """Return the means, unless the units' model is another."""
        anatomy, whose = units.anatomy, f"These means are those of {self.model}"
        sizes = {key: size for key, (_, size) in zip(units.keys, units.sites, strict=True)}
        if sizes != {key: len(mean) for key, mean in self.means.overall.items()}:
            raise CentroidError(f"{whose}, which has other layers. {_REMEDY}")
        if self.probe is None:
            if model_name(units) != self.model or (anatomy.processing and "heads" in units.kinds):
                warn(f"{whose}, and its file is too old to show whether they fit this model. If unsure: {_REMEDY}")
        elif weights_checksum(anatomy) != self.probe.weights:
            allowed = max(2e-3, 16 * self.probe.eps, 16 * torch.finfo(anatomy.like.dtype).eps)
            for key, own in self.probe.values(units, kwargs).items():
                if not (own - self.probed[key]).norm() <= allowed * self.probed[key].norm():
                    raise CentroidError(
                        f"{whose}, and this model's {key.replace('.', ' of layer ')} take other values. It has other "
                        f"weights, or only one of the two was processed by TransformerLens. {_REMEDY}"
                    )
        return self.means


def model_name(units: UnitSet) -> str:
    """Return what a circuit calls its model."""
    return name_of(units.anatomy.model) or type(units.anatomy.model).__name__
