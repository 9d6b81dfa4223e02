"""Recognising a user's hooks by what they do, since nothing else about a function can be saved and compared."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import numpy as np

from lch_lens.engine.unhooked import call_without_hooks, has_hooks
from lch_lens.identity.behaviour import (
    FLOAT32_ROUNDING,
    Outputs,
    ProbeInput,
    outputs_from_dict,
    outputs_to_dict,
    try_to_run,
)
from lch_lens.models import Anatomy
from lch_lens.models.parts.unhooked_calls import untapped

_EFFECT_TOLERANCE_FACTOR = 5
"""An effect is a difference of two outputs, so it is allowed this many times an output's relative error."""
_ROUNDING_FLOOR = FLOAT32_ROUNDING / 10
"""However small an effect is, it is also allowed an error of this share of the output."""


@dataclass(frozen=True, eq=False)
class HookEffect:
    """What the hooks and open edits, under which a result was made, did to the model's outputs."""

    input: ProbeInput
    """An example of the result's data that they changed."""
    plain: Outputs | None
    """The outputs without them."""
    hooked: Outputs | None
    """The outputs with them. This and `plain` are None if the hooks fail on that example alone, as a hook that was
    written for a whole batch may."""

    @classmethod
    def of(cls, anatomy: Anatomy, input: ProbeInput) -> HookEffect:
        """Record what the present hooks and open edits do, by running the model on `input` without and with them.

        If either run fails, both outputs are recorded as None.
        """
        compute_outputs = partial(Outputs.of, anatomy.model, input)

        def measure() -> HookEffect:
            return cls(input, plain=call_without_hooks(anatomy, compute_outputs), hooked=compute_outputs())

        return try_to_run(measure) or cls(input, plain=None, hooked=None)

    def is_on(self, anatomy: Anatomy, tolerance: float) -> bool:
        """Return whether a model's present hooks change its outputs as the recorded ones did.

        The user's hooks may do so alone, or together with the edits that are open now: an edit may be one that the
        result was made under, or a later one. `tolerance` is the relative error that rounding may cause in an output.
        """
        if not has_hooks(anatomy):
            return False
        if self.plain is None or self.hooked is None:
            # All that is known of the recorded hooks is that they failed on this input.
            return HookEffect.of(anatomy, self.input).hooked is None
        compute_outputs = partial(Outputs.of, anatomy.model, self.input, by_block=self.plain.has_blocks)
        plain_sums = call_without_hooks(anatomy, compute_outputs).sums
        recorded_effect = self.hooked.sums - self.plain.sums
        allowed_error = _EFFECT_TOLERANCE_FACTOR * tolerance * np.linalg.norm(recorded_effect)
        allowed_error += _ROUNDING_FLOOR * np.linalg.norm(plain_sums)

        def has_recorded_effect(outputs: Outputs) -> bool:
            return bool(np.linalg.norm(outputs.sums - plain_sums - recorded_effect) <= allowed_error)

        is_on_without_edits = try_to_run(lambda: has_recorded_effect(untapped(compute_outputs)))
        return bool(is_on_without_edits or try_to_run(lambda: has_recorded_effect(compute_outputs())))

    def to_dict(self) -> dict[str, Any]:
        """Return the effect as values that JSON can hold."""
        return {
            "input": asdict(self.input),
            "plain": outputs_to_dict(self.plain),
            "hooked": outputs_to_dict(self.hooked),
        }

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> HookEffect:
        """Rebuild the record of what hooks did from the JSON values that `to_dict` gave."""
        input = ProbeInput(**fields["input"])
        return cls(input, outputs_from_dict(fields["plain"]), outputs_from_dict(fields["hooked"]))
