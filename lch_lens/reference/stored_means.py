"""A circuit's means, and the check that they are being put into the model that they came from.

The model's identity decides that. But TransformerLens's processing moves some units' values in what is otherwise the
same model, so the units' values on one made-up input are recorded too. Older files have only those.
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
from lch_lens.data.batching import Preprocessor
from lch_lens.data.example import Example
from lch_lens.engine.unhooked import unhooked
from lch_lens.errors import CentroidError
from lch_lens.identity.same_model import Identity, gives_values
from lch_lens.latents.marks import matching_key
from lch_lens.models import anatomy_of
from lch_lens.models.pretrained.origin import name_of
from lch_lens.patching.means import Means
from lch_lens.patching.units.unit_set import UnitSet

_REMEDY = "Use that model as it was then, or take this one's means with reference= or with_means."


class OtherModel(CentroidError):
    """Some means aren't those of the model that they were to be put into."""


@dataclass(frozen=True)
class Probe:
    """A made-up input, and the precision of the model that it was run on."""

    shape: list[int]
    n_tokens: int | None
    """Its tokens are below this. None if it isn't tokens."""
    eps: float

    def input(self) -> Tensor:
        """Return the made-up input."""
        steps = torch.arange(math.prod(self.shape), device="cpu").view(self.shape)
        return steps.cos() if self.n_tokens is None else steps * 7919 % self.n_tokens

    def values(self, units: UnitSet, kwargs: Mapping[str, Any]) -> dict[str, Float[Tensor, " entry"]]:
        """Return the units' values at its last position."""
        preprocessor = Preprocessor(anatomy_of(units.anatomy.model), kwargs=kwargs)
        found = units.read(preprocessor.batch([Example(self.input(), "a test input")]))
        return {
            key: tensor.flatten(end_dim=-2)[-1].float().cpu()
            for key, (tensor, _) in zip(units.keys, found, strict=True)
        }


@dataclass(frozen=True)
class StoredMeans:
    """Means, with what identifies their model."""

    means: Means
    model: str | None
    identity: Identity | None
    """None for a circuit's file before version 4, and a graph's or a reference's before version 2."""
    probe: Probe | None
    """None for a circuit's file of version 1."""
    probed: Mapping[str, Tensor]

    @classmethod
    def of(cls, means: Means, units: UnitSet, kwargs: Mapping[str, Any]) -> StoredMeans:
        """Return means that were just taken."""
        anatomy = anatomy_of(units.anatomy.model)  # The units' own may be computing in another dtype.
        example = means.example
        assert example is not None
        n_tokens = None if example.is_floating_point() else int(example.max()) + 1
        probe = Probe(list(example.shape), n_tokens, torch.finfo(anatomy.like.dtype).eps)
        identity = Identity.of(anatomy.model, example, means.changed_example)
        probed = unhooked(anatomy, partial(probe.values, units, kwargs))
        return cls(means, model_name(units), identity, probe, probed)

    def only(self, keys: Sequence[str]) -> StoredMeans:
        """Return those of some units, under the keys that they have now. Any that it lacks are left out."""

        def chosen(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
            matches = {key: matching_key(key, tensors) for key in keys}
            return {key: tensors[match] for key, match in matches.items() if match is not None}

        means = replace(self.means, overall=chosen(self.means.overall), by_position=chosen(self.means.by_position))
        return replace(self, means=means, probed=chosen(self.probed))

    def saved(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Return its tensors, and the rest as JSON holds it."""
        parts = {"": self.means.overall, "by_position/": self.means.by_position, "probed/": self.probed}
        about = {
            "first_position": self.means.first_position,
            "has_bos": self.means.has_bos,
            "model": self.model,
            "identity": None if self.identity is None else self.identity.to_dict(),
            "probe": None if self.probe is None else asdict(self.probe),
        }
        return {prefix + key: tensor for prefix, part in parts.items() for key, tensor in part.items()}, about

    @classmethod
    def loaded(cls, tensors: Mapping[str, Tensor], about: Mapping[str, Any]) -> StoredMeans:
        """Undo `saved`. Other tensors may lie beside its own."""

        def part(name: str) -> dict[str, Tensor]:
            return {key.rpartition("/")[2]: tensor for key, tensor in tensors.items() if key.rpartition("/")[0] == name}

        means = Means(part(""), part("by_position"), about["first_position"], about.get("has_bos"))
        identity = about.get("identity") and Identity.from_dict(about["identity"])
        probe = about["probe"] and Probe(*(about["probe"][name] for name in ("shape", "n_tokens", "eps")))
        return cls(means, about["model"], identity, probe, part("probed"))

    def for_units(self, units: UnitSet, kwargs: Mapping[str, Any]) -> StoredMeans:
        """Return those of some units, and refuse if the units' model is another."""
        chosen = self.only(units.keys)
        if any(group.coding and group.key not in chosen.means.overall for group in units.groups):
            raise OtherModel(
                "These means are of other SAEs' latents, or the SAEs have changed since they were taken. Pass those as "
                "they were, or take the means again with reference= or with_means."
            )
        sizes = {key: size for key, (_, size) in zip(units.keys, units.sites, strict=True)}
        if sizes != {key: len(mean) for key, mean in chosen.means.overall.items()}:
            raise OtherModel(f"These means are those of {self.model}, which has other layers. {_REMEDY}")
        if (difference := chosen._difference(units, kwargs)) is not None:
            raise OtherModel(
                f"These means are those of {self.model}, and this model's units take other values: {difference}. "
                + _REMEDY
            )
        return chosen

    def _difference(self, units: UnitSet, kwargs: Mapping[str, Any]) -> str | None:
        anatomy = anatomy_of(units.anatomy.model)
        if self.probe is None:
            if model_name(units) != self.model or (anatomy.processing and "heads" in units.kinds):
                warn(
                    f"These means are those of {self.model}, and its file is too old to show whether they fit this "
                    f"model. If unsure: {_REMEDY}"
                )
            return None
        if self.identity is not None:
            verdict = self.identity.compared_with(anatomy.model)
            is_processed = anatomy.processing is not None or self.identity.weights.processing is not None
            if verdict.difference is not None or verdict.is_held_alike or not is_processed:
                return verdict.difference
        if gives_values(anatomy, partial(self._has_probed_values, self.probe, units, kwargs)):
            return None
        cause = "TransformerLens didn't process the two alike"
        return cause if self.identity is not None else f"it has other weights or adapters, or {cause}"

    def _has_probed_values(self, probe: Probe, units: UnitSet, kwargs: Mapping[str, Any]) -> bool:
        eps = max(probe.eps, torch.finfo(anatomy_of(units.anatomy.model).like.dtype).eps)
        allowed = max(2e-3, 16 * eps)
        return all(
            (values - self.probed[key]).norm() <= allowed * self.probed[key].norm()
            for key, values in probe.values(units, kwargs).items()
        )


def model_name(units: UnitSet) -> str:
    """Return what a circuit calls its model."""
    return name_of(units.anatomy.model) or type(units.anatomy.model).__name__
