"""Is this the same model? Every saved result that belongs to one model asks here.

Two models are the same if both of these hold, up to rounding:

- Every weight that they hold in the same form is the same, row by row and in order, with LoRA as far as it is switched
  on. Embeddings are compared between any two libraries, since a pass reads only a few of their rows.
- Each block gives the same output on one made-up input. That shows a changed setting or adapter, and compares weights
  that two libraries hold in different forms.

Hooks and open edits are no part of a model, so both are judged without them. But what was made under hooks that changed
it isn't the plain model's. Its identity holds their effect too, and it fits only while they have that effect.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lch_lens.engine.modes import full_precision
from lch_lens.engine.unhooked import has_hooks, unhooked
from lch_lens.files import json_checksum
from lch_lens.identity.behaviour import MISFITS, ROUNDING, Outputs, ProbeInput
from lch_lens.identity.weight_record import WeightRecord, processing_of, weights_checksum
from lch_lens.models import Anatomy, anatomy_of
from lch_lens.models.call_checks import check_deterministic
from lch_lens.models.pretrained.origin import origin_of
from lch_lens.models.unhooked_calls import untapped

_BETWEEN_LIBRARIES = 2e-3
"""How far two implementations' outputs may differ in float32, as a share."""
_IF_ROUNDED = 0.2
"""And if either can't be computed in float32."""
_OTHER_OUTPUTS = "it has other weights, adapters or settings, which change its layers' outputs"
_OTHER_HOOKS = "hooks or edits were changing the model then, and the same ones aren't on now"


class Verdict(NamedTuple):
    """How a model compares with a recorded one."""

    difference: str | None
    """A clause that says why it is another model. None if it is the same."""
    is_held_alike: bool = False
    """Whether it also holds the same weights in the same form. If not, processing may have moved its inner values."""


@dataclass(frozen=True, eq=False)
class HookEffect:
    """What hooks and open edits did to a model's outputs, on an input that they changed."""

    input: ProbeInput
    plain: Outputs | None
    hooked: Outputs | None
    """Both are None if the hooks can't take that input alone."""

    @classmethod
    def of(cls, anatomy: Anatomy, input: ProbeInput) -> HookEffect:
        """Run the model with them and without them."""
        outputs = partial(Outputs.of, anatomy.model, input)
        try:
            return cls(input, unhooked(anatomy, outputs), outputs())
        except MISFITS:
            return cls(input, None, None)

    def is_on(self, anatomy: Anatomy, tolerance: float) -> bool:
        """Return whether hooks have this effect now: together with the edits that are open, or without those."""
        if not has_hooks(anatomy):
            return False
        if self.plain is None or self.hooked is None:
            return HookEffect.of(anatomy, self.input).hooked is None
        outputs = partial(Outputs.of, anatomy.model, self.input)
        plain = unhooked(anatomy, outputs)
        effect = self.hooked.sums - self.plain.sums
        allowed = 5 * tolerance * np.linalg.norm(effect) + ROUNDING / 10 * np.linalg.norm(plain.sums)
        for hooked in (partial(untapped, outputs), outputs):
            with suppress(*MISFITS):
                if np.linalg.norm(hooked().sums - plain.sums - effect) <= allowed:
                    return True
        return False

    def to_dict(self) -> dict[str, Any]:
        """Return it as JSON holds it."""
        return {"input": asdict(self.input), "plain": _saved(self.plain), "hooked": _saved(self.hooked)}

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> HookEffect:
        """Undo `to_dict`."""
        return cls(ProbeInput(**fields["input"]), _loaded(fields["plain"]), _loaded(fields["hooked"]))


@dataclass(frozen=True, eq=False)
class Identity:
    """All that tells one model from another."""

    weights: WeightRecord
    dtype: str
    input: ProbeInput
    outputs: Outputs | None
    """In float32 where that can be had. None if the model can't be run on a made-up input alone."""
    half_outputs: Outputs | None
    """For a model in half precision, those in that precision."""
    half_digest: str | None
    """And a digest of its weights' sketches in that precision. Both are quicker to have, and the very same model on the
    same machine gives them again."""
    hook_effect: HookEffect | None

    @classmethod
    def of(cls, model: nn.Module, example: Tensor, changed: Tensor | None = None) -> Identity:
        """Return a model's identity, whatever precision or mode the calling thread computes in.

        Args:
            model: The model.
            example: One of its inputs, without a batch axis.
            changed: What `changed_by_hooks` gave for the data of the result.
        """
        anatomy = anatomy_of(model)
        check_deterministic(anatomy.modules)
        input = ProbeInput.like(example, anatomy)
        is_half = anatomy.like.dtype.itemsize < 4
        return cls(
            weights=_weights(anatomy),
            dtype=_dtype_name(anatomy),
            input=input,
            outputs=_outputs(anatomy, input),
            half_outputs=_outputs(anatomy, input, widen=False) if is_half else None,
            half_digest=_half_digest(anatomy) if is_half else None,
            hook_effect=None if changed is None else HookEffect.of(anatomy, ProbeInput.of(changed)),
        )

    def compared_with(self, model: nn.Module) -> Verdict:
        """Return whether a model is this one. That reads its weights once, and takes one short pass."""
        anatomy = anatomy_of(model)
        check_deterministic(anatomy.modules)
        dtype = _dtype_name(anatomy)
        is_held_alike = (
            self.half_digest is not None and dtype == self.dtype and _half_digest(anatomy) == self.half_digest
        )
        if not is_held_alike:
            weights = _weights(anatomy)
            if (name := self.weights.first_difference(weights)) is not None:
                return Verdict(f"it has other weights or adapters, such as {name}")
            is_held_alike = self.weights.is_held_like(weights)
        tolerance = self._tolerance(dtype, is_held_alike)
        if self.outputs is None:
            if not is_held_alike:
                return Verdict("it has other weights, or holds them in another form")
        else:
            is_repeated = dtype == self.dtype and self._repeats_half_outputs(anatomy)
            if not (is_repeated or self._is_near(_outputs(anatomy, self.input), tolerance)):
                return Verdict(_OTHER_OUTPUTS)
        if self.hook_effect is not None and not self.hook_effect.is_on(anatomy, tolerance):
            return Verdict(_OTHER_HOOKS)
        return Verdict(None, is_held_alike and self.outputs is not None)

    def is_known_to_be(self, other: Identity) -> bool:
        """Return whether two records show, without either model, that their results are of the same one."""
        if not self.weights.is_held_like(other.weights):
            return False
        tolerance = self._tolerance(other.dtype, is_held_alike=True)
        if self.outputs is not None and not (self.input == other.input and self._is_near(other.outputs, tolerance)):
            return False
        if self.hook_effect is None or other.hook_effect is None:
            return self.hook_effect is None
        ours = self.hook_effect.hooked
        theirs = other.hook_effect.hooked
        return ours is not None and theirs is not None and ours.distance(theirs) <= tolerance

    def _tolerance(self, dtype: str, is_held_alike: bool) -> float:
        """Return how far the rounding of weights and buffers may move outputs that are computed in float32."""
        eps = max(torch.finfo(getattr(torch, name)).eps for name in (self.dtype, dtype))
        if not is_held_alike:
            return max(_BETWEEN_LIBRARIES, 12 * eps)
        return max(_BETWEEN_LIBRARIES, (2 if dtype == self.dtype else 6) * eps)

    def _is_near(self, outputs: Outputs | None, tolerance: float) -> bool:
        if self.outputs is None or outputs is None:
            return False
        if self.outputs.is_rounded or outputs.is_rounded:
            tolerance = _IF_ROUNDED
        return self.outputs.distance(outputs, typical=tolerance > _BETWEEN_LIBRARIES) <= tolerance

    def _repeats_half_outputs(self, anatomy: Anatomy) -> bool:
        if self.half_outputs is None:
            return False
        outputs = _outputs(anatomy, self.input, widen=False)
        return outputs is not None and self.half_outputs.distance(outputs) <= ROUNDING

    def to_dict(self) -> dict[str, Any]:
        """Return it as JSON holds it."""
        return {
            **self.weights.to_dict(),
            "dtype": self.dtype,
            "input": asdict(self.input),
            "outputs": _saved(self.outputs),
            "half_outputs": _saved(self.half_outputs),
            "half_digest": self.half_digest,
            "hook_effect": None if self.hook_effect is None else self.hook_effect.to_dict(),
        }

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Identity:
        """Undo `to_dict`."""
        return cls(
            WeightRecord.from_dict(fields),
            fields["dtype"],
            ProbeInput(**fields["input"]),
            _loaded(fields["outputs"]),
            _loaded(fields["half_outputs"]),
            fields.get("half_digest"),
            None if fields["hook_effect"] is None else HookEffect.from_dict(fields["hook_effect"]),
        )


def _saved(outputs: Outputs | None) -> dict[str, Any] | None:
    return None if outputs is None else outputs.to_dict()


def _loaded(fields: dict[str, Any] | None) -> Outputs | None:
    return None if fields is None else Outputs.from_dict(fields)


def _dtype_name(anatomy: Anatomy) -> str:
    return str(anatomy.like.dtype).removeprefix("torch.")


def _weights(anatomy: Anatomy, *, widen: bool = True) -> WeightRecord:
    """Another thread has none of this one's modes, under which an adapter would be merged in another precision."""
    with full_precision():
        return untapped(torch.no_grad()(partial(WeightRecord.of, anatomy, widen=widen)))


def _half_digest(anatomy: Anatomy) -> str:
    return json_checksum(_weights(anatomy, widen=False).to_dict())


def _outputs(anatomy: Anatomy, input: ProbeInput, *, widen: bool = True) -> Outputs | None:
    """Return the plain model's, or None if it can't take the input."""
    try:
        return unhooked(anatomy, partial(Outputs.of, anatomy.model, input, widen=widen))
    except torch.OutOfMemoryError:
        raise
    except MISFITS:
        return None


def gives_values(anatomy: Anatomy, agrees: Callable[[], bool]) -> bool:
    """Return whether a check of some recorded values passes on the plain model, or else under its user's hooks. Files
    without an identity recorded their values under those."""
    return unhooked(anatomy, agrees) or (has_hooks(anatomy) and untapped(agrees))


# ---- The "model" of a store or of an SAE


def model_entry(anatomy: Anatomy, example: Tensor, changed: Tensor | None = None) -> dict[str, Any]:
    """Return what their JSON says of their model. The arguments are those of `Identity.of`."""
    origin = origin_of(anatomy.model)
    return {
        "name": origin.name or type(anatomy.model).__name__,
        "revision": origin.revision,
        "class": type(anatomy.model).__name__,
        "n_layers": anatomy.n_layers,
        "dtype": _dtype_name(anatomy),
        "weights": weights_checksum(anatomy),
        "identity": Identity.of(anatomy.model, example, changed).to_dict(),
    }


def compared_with_entry(entry: Mapping[str, Any], anatomy: Anatomy) -> Verdict:
    """Return whether a model is an entry's. Older entries have only a checksum."""
    if "identity" in entry:
        return Identity.from_dict(entry["identity"]).compared_with(anatomy.model)
    if weights_checksum(anatomy) == entry["weights"]:
        return Verdict(None)
    return Verdict("it has other weights, or has them in another dtype or library")


def other_processing(entry: Mapping[str, Any], anatomy: Anatomy) -> str | None:
    """Return a clause that says so, if TransformerLens processed an entry's model otherwise. That moves activations."""
    if "identity" not in entry or entry["identity"]["processing"] == processing_of(anatomy):
        return None
    return "it has other weights, as TransformerLens didn't process the two alike"


def why_not_resumable(entry: Mapping[str, Any], anatomy: Anatomy) -> str | None:
    """Return a clause that says why a model can't go on with an entry's job, or None if it can. One job's rows are all
    computed in one dtype."""
    if entry["dtype"] != _dtype_name(anatomy):
        return f"it has other weights: in {_dtype_name(anatomy)}, and not in {entry['dtype']}"
    return other_processing(entry, anatomy) or compared_with_entry(entry, anatomy).difference


def are_of_one_model(entry: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    """Return whether two entries show that, where no model is at hand."""
    if "identity" in entry and "identity" in other:
        return Identity.from_dict(entry["identity"]).is_known_to_be(Identity.from_dict(other["identity"]))
    return entry.get("weights") == other["weights"]
