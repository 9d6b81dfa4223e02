"""Is this the same model? Every saved result that belongs to one model asks here.

Two models are the same if both of these hold, up to rounding:

- Every weight that they hold in the same form is the same, row by row and in order, with LoRA as far as it is switched
  on. Embeddings are compared between any two libraries, since a pass reads only a few of their rows.
- Each block gives the same output on one made-up input, the probe. That shows a changed setting or adapter, and
  compares weights that two libraries hold in different forms.

Hooks and open edits are no part of a model, so both tests are made without them. But a result that was made under
hooks that changed the model isn't the plain model's. Its identity holds their effect too, and it fits a model only
while hooks have that effect on it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lch_lens.engine.modes import full_precision
from lch_lens.engine.unhooked import call_without_hooks, has_hooks
from lch_lens.files import json_checksum
from lch_lens.identity.behaviour import (
    FLOAT32_ROUNDING,
    Outputs,
    ProbeInput,
    outputs_from_dict,
    outputs_to_dict,
    try_to_run,
)
from lch_lens.identity.hook_effect import HookEffect
from lch_lens.identity.weight_record import WeightRecord, dtype_name
from lch_lens.models import Anatomy, anatomy_of
from lch_lens.models.call_checks import check_deterministic
from lch_lens.models.parts.unhooked_calls import untapped

_TOLERANCE_IN_FLOAT32 = 2e-3
"""How far two libraries' outputs may differ in float32, as a share. No comparison of outputs is stricter."""
_TOLERANCE_IF_ROUNDED = 0.2
"""How far outputs may differ if either model can't be run in float32, as a quantised one can't."""

# How far the rounding of weights may move outputs, in machine epsilons of the coarser of the two models' dtypes.
_EPSILONS_IN_ONE_DTYPE = 2
_EPSILONS_BETWEEN_DTYPES = 6
_EPSILONS_BETWEEN_FORMS = 12


class Verdict(NamedTuple):
    """How a model compares with a recorded one."""

    difference: str | None
    """A clause for a message, which says why it is another model. None if it is the same model."""
    is_held_alike: bool = False
    """Whether it is also known to hold its weights in the same form: under the same names, and processed alike. If
    not, its inner activations may differ from the recorded model's, though its blocks' outputs don't."""


@dataclass(frozen=True, eq=False)
class Identity:
    """The record by which a saved result tells its own model from any other."""

    weights: WeightRecord
    dtype: str
    """The dtype that the model was loaded in."""
    input: ProbeInput
    """The probe that `outputs` and `half_outputs` are for."""
    outputs: Outputs | None
    """Without hooks, and computed in float32 where that is possible. None if the model can't be run on the probe."""
    half_outputs: Outputs | None
    """For a half-precision model, its outputs in that precision. They are quicker to compute than `outputs`, and the
    very same model on the same machine gives them again, so they are tried first."""
    half_digest: str | None
    """For a half-precision model, a hash of its weights' sketches in that precision. It is tried before `weights`."""
    hook_effect: HookEffect | None
    """None unless the result was made under hooks or edits that changed the model."""

    @classmethod
    def of(cls, model: nn.Module, example: Tensor, changed: Tensor | None = None) -> Identity:
        """Return a model's identity, whatever precision or mode the calling thread computes in.

        Args:
            model: The model, which must be deterministic.
            example: One of its inputs, without a batch axis. The probe is made to be of the same kind.
            changed: An input that hooks changed, if `find_input_changed_by_hooks` found one in the result's data.
        """
        anatomy = anatomy_of(model)
        check_deterministic(anatomy.modules)
        input = ProbeInput.made_up_for(example, anatomy)
        is_half = anatomy.activation_template.dtype.itemsize < torch.float32.itemsize
        return cls(
            weights=_record_weights(anatomy),
            dtype=dtype_name(anatomy.activation_template.dtype),
            input=input,
            outputs=_unhooked_outputs(anatomy, input),
            half_outputs=_unhooked_outputs(anatomy, input, widen=False) if is_half else None,
            half_digest=_half_digest(anatomy) if is_half else None,
            hook_effect=None if changed is None else HookEffect.of(anatomy, ProbeInput.of(changed)),
        )

    def compare_with(self, model: nn.Module) -> Verdict:
        """Judge whether a model is the recorded one: by weights, then outputs, then any recorded hooks."""
        anatomy = anatomy_of(model)
        check_deterministic(anatomy.modules)
        verdict = self._compare_weights(anatomy)
        if verdict.difference is not None:
            return verdict
        tolerance = self._output_tolerance(
            dtype_name(anatomy.activation_template.dtype), is_held_alike=verdict.is_held_alike
        )
        if self.outputs is None and not verdict.is_held_alike:
            # Without outputs, nothing vouches for the weights that couldn't be compared.
            return Verdict("it has other weights, or holds them in another form")
        if self.outputs is not None and not self._gives_same_outputs(anatomy, tolerance):
            return Verdict("it has other weights, adapters or settings, which change its layers' outputs")
        if self.hook_effect is not None and not self.hook_effect.is_on(anatomy, tolerance):
            return Verdict("hooks or edits were changing the model then, and the same ones aren't on now")
        return Verdict(None, verdict.is_held_alike and self.outputs is not None)

    def _compare_weights(self, anatomy: Anatomy) -> Verdict:
        """Return the verdict on a model's weights alone. For half precision, a quicker hash is tried first."""
        is_same_dtype = dtype_name(anatomy.activation_template.dtype) == self.dtype
        if self.half_digest is not None and is_same_dtype and _half_digest(anatomy) == self.half_digest:
            return Verdict(None, is_held_alike=True)
        weights = _record_weights(anatomy)
        differing_name = self.weights.first_difference(weights)
        if differing_name is not None:
            return Verdict(f"it has other weights or adapters, such as {differing_name}")
        return Verdict(None, self.weights.is_held_like(weights))

    def _gives_same_outputs(self, anatomy: Anatomy, tolerance: float) -> bool:
        """Return whether a model gives the recorded outputs. For half precision, a quicker pass is tried first."""
        by_block = self.outputs is not None and self.outputs.has_blocks
        if self.half_outputs is not None and dtype_name(anatomy.activation_template.dtype) == self.dtype:
            half_outputs = _unhooked_outputs(anatomy, self.input, widen=False, by_block=by_block)
            if half_outputs is not None and self.half_outputs.distance(half_outputs) <= FLOAT32_ROUNDING:
                return True
        return self._are_outputs_near(_unhooked_outputs(anatomy, self.input, by_block=by_block), tolerance)

    def is_known_to_be(self, other: Identity) -> bool:
        """Return whether two identities alone, with no model loaded, show that this one's result fits `other`'s model.

        Their weights must have the same names, processing and values, and their outputs must agree. If this result was
        made under hooks, the other must have been made under hooks that gave the same outputs.
        """
        if not self.weights.is_held_like(other.weights):
            return False
        tolerance = self._output_tolerance(other.dtype, is_held_alike=True)
        has_same_outputs = self.input == other.input and self._are_outputs_near(other.outputs, tolerance)
        if self.outputs is not None and not has_same_outputs:
            return False
        if self.hook_effect is None:
            return True
        ours = self.hook_effect.hooked
        theirs = None if other.hook_effect is None else other.hook_effect.hooked
        return ours is not None and theirs is not None and ours.distance(theirs) <= tolerance

    def _output_tolerance(self, other_dtype: str, *, is_held_alike: bool) -> float:
        """Return the relative difference in float32 outputs that the rounding of weights and buffers may cause.

        More is allowed between dtypes, and most if the weights aren't held alike: under the same names and processing.
        """
        eps = max(torch.finfo(getattr(torch, name)).eps for name in (self.dtype, other_dtype))
        if not is_held_alike:
            n_epsilons = _EPSILONS_BETWEEN_FORMS
        elif other_dtype != self.dtype:
            n_epsilons = _EPSILONS_BETWEEN_DTYPES
        else:
            n_epsilons = _EPSILONS_IN_ONE_DTYPE
        return max(_TOLERANCE_IN_FLOAT32, n_epsilons * eps)

    def _are_outputs_near(self, outputs: Outputs | None, tolerance: float) -> bool:
        """Return whether other `outputs` are within `tolerance` of the recorded ones. False if either is missing.

        Outputs that couldn't be computed in float32 get a far wider tolerance. Under any tolerance above float32's, a
        block is judged by its median token, since rounding can send one token to another expert.
        """
        if self.outputs is None or outputs is None:
            return False
        if self.outputs.is_rounded or outputs.is_rounded:
            tolerance = _TOLERANCE_IF_ROUNDED
        is_coarse = tolerance > _TOLERANCE_IN_FLOAT32
        return self.outputs.distance(outputs, typical=is_coarse) <= tolerance

    def to_dict(self) -> dict[str, Any]:
        """Return the identity as values that JSON can hold."""
        return {
            **self.weights.to_dict(),
            "dtype": self.dtype,
            "input": asdict(self.input),
            "outputs": outputs_to_dict(self.outputs),
            "half_outputs": outputs_to_dict(self.half_outputs),
            "half_digest": self.half_digest,
            "hook_effect": None if self.hook_effect is None else self.hook_effect.to_dict(),
        }

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> Identity:
        """Rebuild a saved result's record of its model from the JSON values that `to_dict` gave."""
        return cls(
            weights=WeightRecord.from_dict(fields),
            dtype=fields["dtype"],
            input=ProbeInput(**fields["input"]),
            outputs=outputs_from_dict(fields["outputs"]),
            half_outputs=outputs_from_dict(fields["half_outputs"]),
            half_digest=fields.get("half_digest"),
            hook_effect=None if fields["hook_effect"] is None else HookEffect.from_dict(fields["hook_effect"]),
        )


def _record_weights(anatomy: Anatomy, *, widen: bool = True) -> WeightRecord:
    """Return the record of a model's weights, unaffected by TF32 or by the caller's autocast.

    It is made in a new thread, which has none of this thread's modes. Under autocast, an adapter would be merged in
    another precision.
    """

    def record() -> WeightRecord:
        with torch.no_grad():
            return WeightRecord.of(anatomy, widen=widen)

    with full_precision():
        return untapped(record)


def _half_digest(anatomy: Anatomy) -> str:
    """Return a hash of the weights' sketches in half precision: quick, but repeatable only on the same machine."""
    return json_checksum(_record_weights(anatomy, widen=False).to_dict())


def _unhooked_outputs(
    anatomy: Anatomy, input: ProbeInput, *, widen: bool = True, by_block: bool = True
) -> Outputs | None:
    """Return a model's outputs for a probe, without the user's hooks or open edits. None if it can't take the probe."""
    compute_outputs = partial(Outputs.of, anatomy.model, input, widen=widen, by_block=by_block)
    return try_to_run(lambda: call_without_hooks(anatomy, compute_outputs))


def passes_with_or_without_hooks(anatomy: Anatomy, agrees: Callable[[], bool]) -> bool:
    """Return whether the model reproduces a file's recorded activations, without the user's hooks or else with them.

    `agrees` runs the model and compares. Open edits are left out both times. The second try is for files without an
    identity, which recorded their activations under whatever hooks were on.
    """
    if call_without_hooks(anatomy, agrees):
        return True
    return has_hooks(anatomy) and untapped(agrees)
