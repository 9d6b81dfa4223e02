"""A norm's output before its gain and bias, which a norm computes in one step and so never shows to a hook.

A norm gives ``gain · normalised(x) + bias``. Libraries store the gain as `w` or as `1 + w`, under several names. So
the gain and the bias are read off the norm's outputs for two inputs, and never off its weights.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from lch_lens.engine.flow.twin_rows import are_different
from lch_lens.models.bridge_components import unbridged
from lch_lens.models.parts.sites import Derived, DerivedValues, Grouped, Site, main_input
from lch_lens.models.parts.unhooked_calls import unhooked_copy

_USUAL_EPSILONS = (1e-5, 1e-6, torch.finfo(torch.float32).eps)
"""What is tried besides the numbers that a norm holds, since some have theirs in their code."""
_LARGEST_EPSILON = 0.1
_SMALL_SCALE = 2**-10
"""The scale of a test input whose mean square is near the usual epsilons, so that they can be told apart."""


@dataclass(frozen=True)
class Normalising:
    """What a norm does before its gain: it divides each vector by its root mean square."""

    width: int
    centres: bool
    """Whether the vector's mean is taken out first, as in LayerNorm."""
    epsilon: float
    """What is added to the mean square."""

    @classmethod
    @torch.no_grad()
    def of(cls, norm: nn.Module, example: Float[Tensor, "*rows d_model"]) -> Normalising | None:
        """Return how a module normalises, given an input like its own; or None if it is no LayerNorm or RMSNorm."""
        width = example.shape[-1]
        vector = 0.5 + torch.arange(width, device="cpu").square().cos()
        inputs = torch.stack([vector, _SMALL_SCALE * vector])[None].to(example)
        outputs = unhooked_copy(norm)(inputs.clone()).float()
        numbers = [value for module in (unbridged(norm), norm) for value in vars(module).values()]
        epsilons = [value for value in numbers if isinstance(value, float) and 0 < value < _LARGEST_EPSILON]
        options = [cls(width, centres, eps) for centres in (False, True) for eps in (*epsilons, *_USUAL_EPSILONS)]
        predictions = {option: option.with_gain_of(norm, option(inputs)).float() for option in options}
        best = min(predictions, key=lambda option: float((predictions[option] - outputs).norm()))
        return None if are_different(outputs, predictions[best], example.dtype) else best

    def __call__(self, x: Float[Tensor, "*rows d_model"]) -> Float[Tensor, "*rows d_model"]:
        """Return some vectors normalised, in their own dtype."""
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        if self.centres:
            wide = wide - wide.mean(dim=-1, keepdim=True)
        return (wide * (wide.square().mean(dim=-1, keepdim=True) + self.epsilon).rsqrt()).to(x.dtype)

    def with_gain_of(
        self, norm: nn.Module, normalised: Float[Tensor, "*rows d_model"]
    ) -> Float[Tensor, "*rows d_model"]:
        """Return normalised vectors with a norm's present gain and bias, differentiably in that norm's weights."""
        signs = 1 - 2 * (torch.arange(self.width, device=normalised.device) % 2)
        inputs = torch.stack([0 * signs, signs])[None].to(normalised.dtype)
        bias, at_signs = unhooked_copy(norm)(inputs)[0]
        gain = (at_signs - bias) / self(inputs[0, 1])
        return gain * normalised + bias


def site_before_gain(name: str, norm: nn.Module, normalising: Normalising) -> Site:
    """Return the site of a norm's output before its gain and bias, where it can be both read and edited."""
    derived = Derived(
        values=partial(_values, normalising),
        output=lambda values: normalising.with_gain_of(norm, values[0].values[..., 0, :]),
        entries={0: normalising.width},
    )
    return Site(name, norm, tokenwise=True, derived=derived)


def _values(
    normalising: Normalising, args: tuple[Any, ...], kwargs: Mapping[str, Any], output: Tensor
) -> DerivedValues:
    """Return the normalised input of one call of a norm, as one group of entries."""
    key = main_input(args, kwargs)[0]
    x = args[key] if isinstance(key, int) else kwargs[key]
    return [Grouped(normalising(x).to(output)[..., None, :])]
