"""Means that outlive a call, and the check that they are being put into the model that they came from.

Another model's means would give wrong results without any error, so they are refused. The model's `Identity` decides
that. But TransformerLens's processing moves some units' values in what is otherwise the same model, so the units'
values on one made-up input, the *probe*, are recorded too. Older files have only the probe, or nothing.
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
from lch_lens.engine.unhooked import call_without_hooks
from lch_lens.errors import CentroidError
from lch_lens.identity.same_model import Identity, passes_with_or_without_hooks
from lch_lens.latents.marks import matching_key
from lch_lens.models import anatomy_of
from lch_lens.models.pretrained.origin import name_of
from lch_lens.patching.means import Means
from lch_lens.patching.units.unit_set import UnitSet

_REMEDY = "Use that model as it was then, or take this one's means with reference= or with_means."
_TOKEN_STRIDE = 7919
"""A prime, by which the probe's tokens step through the vocabulary."""
_LEAST_TOLERANCE = 2e-3
"""The relative difference in a probe's values that is always put down to rounding."""
_TOLERANCE_IN_EPS = 16
"""In half precision the tolerance is larger: this many times the dtype's machine epsilon."""


class OtherModel(CentroidError):
    """Raised when means are to be put into another model than the one that they were taken from."""


@dataclass(frozen=True)
class Probe:
    """The recipe for a fixed, made-up input, on which two models' units can be compared. Files store these fields."""

    shape: list[int]
    """The input's shape, without a batch axis."""
    n_tokens: int | None
    """The input's tokens are below this number. None if the model doesn't take tokens."""
    eps: float
    """The machine epsilon of the model's dtype when the values were recorded."""

    def input(self) -> Tensor:
        """Return the fixed input on which two models' units are compared: varied tokens, or floats between -1 and 1."""
        counter = torch.arange(math.prod(self.shape), device="cpu").view(self.shape)
        if self.n_tokens is None:
            return counter.cos()
        return counter * _TOKEN_STRIDE % self.n_tokens

    def values(self, units: UnitSet, kwargs: Mapping[str, Any]) -> dict[str, Float[Tensor, " entry"]]:
        """Return each group's activations at the made-up input's last position, to recognise the model by later."""
        preprocessor = Preprocessor(anatomy_of(units.anatomy.model), kwargs=kwargs)
        activations = units.read(preprocessor.batch([Example(self.input(), "a test input")]))
        return {
            key: activation.tensor.flatten(end_dim=-2)[-1].float().cpu()
            for key, activation in zip(units.keys, activations, strict=True)
        }


@dataclass(frozen=True)
class StoredMeans:
    """Units' means, with what is needed to recognise the model that they were taken from."""

    means: Means
    model: str | None
    """The model's name, for messages."""
    identity: Identity | None
    """None for a circuit's file before version 4, and a graph's or a reference's before version 2."""
    probe: Probe | None
    """None for a circuit's file of version 1."""
    probe_values: Mapping[str, Tensor]
    """The units' values on the probe, by the key of each group of units."""

    @classmethod
    def of(cls, means: Means, units: UnitSet, kwargs: Mapping[str, Any]) -> StoredMeans:
        """Return fresh means with what recognises their model: its identity, and its units' values on a probe input."""
        anatomy = anatomy_of(units.anatomy.model)  # `units.anatomy` may be computing in another dtype.
        example = means.example
        assert example is not None
        n_tokens = None if example.is_floating_point() else int(example.max()) + 1
        probe = Probe(list(example.shape), n_tokens, torch.finfo(anatomy.activation_template.dtype).eps)
        identity = Identity.of(anatomy.model, example, means.changed_example)
        probed = call_without_hooks(anatomy, partial(probe.values, units, kwargs))
        return cls(means, model_name(units), identity, probe, probed)

    def restricted_to(self, keys: Sequence[str]) -> StoredMeans:
        """Return a copy with the means of only the groups with these keys, such as "heads.3", where it has them."""
        means = replace(
            self.means,
            overall=_select(self.means.overall, keys),
            by_position=_select(self.means.by_position, keys),
        )
        return replace(self, means=means, probe_values=_select(self.probe_values, keys))

    def to_file_contents(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Return what a file stores: the tensors by name, and the other fields in a form that JSON can hold."""
        tensors = dict(self.means.overall)
        tensors |= {f"by_position/{key}": tensor for key, tensor in self.means.by_position.items()}
        tensors |= {f"probed/{key}": tensor for key, tensor in self.probe_values.items()}
        fields = {
            "first_position": self.means.first_position,
            "has_bos": self.means.has_bos,
            "model": self.model,
            "identity": None if self.identity is None else self.identity.to_dict(),
            "probe": None if self.probe is None else asdict(self.probe),
        }
        return tensors, fields

    @classmethod
    def from_file_contents(cls, tensors: Mapping[str, Tensor], fields: Mapping[str, Any]) -> StoredMeans:
        """Rebuild stored means from a file's tensors and fields. Tensors under other prefixes are ignored."""
        overall = _under_prefix(tensors, "")
        means = Means(overall, _under_prefix(tensors, "by_position"), fields["first_position"], fields.get("has_bos"))
        identity = Identity.from_dict(fields["identity"]) if fields.get("identity") else None
        probe = None
        if fields["probe"]:
            probe = Probe(fields["probe"]["shape"], fields["probe"]["n_tokens"], fields["probe"]["eps"])
        return cls(means, fields["model"], identity, probe, _under_prefix(tensors, "probed"))

    def for_units(self, units: UnitSet, kwargs: Mapping[str, Any]) -> StoredMeans:
        """Return the means of these units, or raise `OtherModel` if they were taken from another model or other SAEs.

        `kwargs` are the arguments of the model's forward pass.
        """
        selected = self.restricted_to(units.keys)
        if any(group.coding and group.key not in selected.means.overall for group in units.groups):
            raise OtherModel(
                "These means are of other SAEs' latents, or the SAEs have changed since they were taken. Pass those as "
                "they were, or take the means again with reference= or with_means."
            )
        unit_sizes = {group.key: group.count * group.width for group in units.groups}
        mean_sizes = {key: len(mean) for key, mean in selected.means.overall.items()}
        missing = [group for group in units.groups if group.key not in mean_sizes]
        if missing and all(group.mixer or group.kind == "tokens" for group in missing):
            raise OtherModel(
                f"These means of {self.model} leave out {missing[0].site.name}, as those from earlier releases do. "
                "Take them again, with Reference.of, reference= or with_means."
            )
        if unit_sizes != mean_sizes:
            raise OtherModel(f"These means are those of {self.model}, which has other layers. {_REMEDY}")
        difference = selected._how_model_differs(units, kwargs)
        if difference is not None:
            raise OtherModel(
                f"These means are those of {self.model}, and this model's units take other values: {difference}. "
                + _REMEDY
            )
        return selected

    def _how_model_differs(self, units: UnitSet, kwargs: Mapping[str, Any]) -> str | None:
        """Return a phrase for how the units' model differs from the one that the means are of, or None if it doesn't.

        The identity is asked first. TransformerLens's processing can move units' values in the same model, so then, and
        for a file with no identity, their values on the probe input must match too. A file with neither is accepted,
        with a warning if there is cause for doubt.
        """
        anatomy = anatomy_of(units.anatomy.model)
        if self.probe is None:
            heads_may_have_moved = anatomy.processing and "heads" in units.kinds
            if model_name(units) != self.model or heads_may_have_moved:
                warn(
                    f"These means are those of {self.model}, and its file is too old to show whether they fit this "
                    f"model. If unsure: {_REMEDY}"
                )
            return None
        if self.identity is not None:
            verdict = self.identity.compare_with(anatomy.model)
            is_processed = anatomy.processing is not None or self.identity.weights.processing is not None
            if verdict.difference is not None or verdict.is_held_alike or not is_processed:
                return verdict.difference
        if passes_with_or_without_hooks(anatomy, partial(self._matches_probe, self.probe, units, kwargs)):
            return None
        cause = "TransformerLens didn't process the two alike"
        return cause if self.identity is not None else f"it has other weights or adapters, or {cause}"

    def _matches_probe(self, probe: Probe, units: UnitSet, kwargs: Mapping[str, Any]) -> bool:
        """Return whether the means fit this model: its units have their recorded probe values, up to rounding."""
        eps_now = torch.finfo(anatomy_of(units.anatomy.model).activation_template.dtype).eps
        tolerance = max(_LEAST_TOLERANCE, _TOLERANCE_IN_EPS * max(probe.eps, eps_now))
        return all(
            (values - self.probe_values[key]).norm() <= tolerance * self.probe_values[key].norm()
            for key, values in probe.values(units, kwargs).items()
        )


def _select(tensors: Mapping[str, Tensor], keys: Sequence[str]) -> dict[str, Tensor]:
    """Return the stored tensors of the groups of units with these keys, leaving out the keys that have none.

    The key of an SAE's latents holds its fingerprint, so the same SAE in another dtype matches without being equal.
    """
    selected = {}
    for key in keys:
        stored_key = matching_key(key, tensors)
        if stored_key is not None:
            selected[key] = tensors[stored_key]
    return selected


def _under_prefix(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """Return a file's tensors that are named "prefix/key", by key. With "", return the ones that have no prefix."""
    selected = {}
    for name, tensor in tensors.items():
        tensor_prefix, _, key = name.rpartition("/")
        if tensor_prefix == prefix:
            selected[key] = tensor
    return selected


def model_name(units: UnitSet) -> str:
    """Return the name that messages and files give the units' model: its checkpoint's, or else its class's."""
    return name_of(units.anatomy.model) or type(units.anatomy.model).__name__
