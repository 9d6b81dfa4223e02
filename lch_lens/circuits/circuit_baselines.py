"""A circuit's baseline where there is no task: for `with_means`, and for `knockout`, `only` and `scaled`."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from lch_lens.circuits.circuit_definition import CircuitDefinition
from lch_lens.circuits.provenance import Provenance
from lch_lens.data.batching import Preprocessor
from lch_lens.data.example import Example
from lch_lens.engine.batch import Batch
from lch_lens.engine.positions import TokenLayout
from lch_lens.engine.reads import SiteTensor
from lch_lens.errors import CentroidError, check_choice
from lch_lens.models import Anatomy
from lch_lens.models.parts.unhooked_calls import untapped
from lch_lens.models.pretrained.tokens import with_chats_as_text
from lch_lens.patching.baselines import MEANS, Constant, zero_baseline
from lch_lens.patching.means import Means
from lch_lens.patching.run_settings import RunSettings
from lch_lens.patching.units.unit_set import UnitSet
from lch_lens.reference.reference import Reference, precomputed_means
from lch_lens.reference.reference_data import means_of_reference, model_arguments
from lch_lens.reference.stored_means import StoredMeans
from lch_lens.tasks.task import Task

_WITHOUT_COUNTERFACTUALS = (*MEANS, "zero")
"""The baselines that need no second input."""
_TOKENISER_ARGUMENTS = ("prepend_bos", "padding_side")


@dataclass(frozen=True)
class BaselineRequest:
    """The arguments of `knockout`, `only` or `scaled` that say what a removed unit becomes."""

    name: str | None
    """The user's `baseline=`."""
    counterfactuals: Any
    """An input as the model takes it, or None."""
    reference: Any
    """The data for means, or None."""
    settings: RunSettings
    """How the counterfactuals or the reference are run."""


class BlockBaseline(NamedTuple):
    """What a removed unit becomes in every pass within a `with` block."""

    values: Constant
    means: Means | None = None
    """If the values are means, the record that they came from, which knows whether its texts had a BOS token."""


def take_means(
    circuit: CircuitDefinition, model: nn.Module, reference: Any, baseline: str, settings: RunSettings
) -> StoredMeans:
    """Return the means that `Circuit.with_means` stores: of all units of the circuit's kinds and layers, over data."""
    check_choice("baseline", baseline, MEANS)
    units = circuit.units_in(model)
    settings = circuit.provenance.with_tokenisation(settings)
    model_kwargs = model_arguments(units, settings.model_kwargs)
    if isinstance(reference, Reference):
        return reference._means_for(units, model_kwargs)
    return StoredMeans.of(means_of_reference(units, reference, baseline, settings), units, model_kwargs)


def block_baseline(circuit: CircuitDefinition, units: UnitSet, request: BaselineRequest) -> BlockBaseline:
    """Return what removed units become within `knockout`, `only` or `scaled`, running any data that this needs."""
    name = _baseline_name(circuit, request)
    settings = circuit.provenance.with_tokenisation(request.settings)
    model_kwargs = model_arguments(units, settings.model_kwargs)
    if request.reference is not None:
        check_choice("With reference=, the baseline", name, MEANS)
        means = precomputed_means(request.reference, units, model_kwargs)
        if means is None:
            # Enclosing `with` blocks don't apply, so that nested ones give what one over all their units does.
            means = untapped(partial(means_of_reference, units, request.reference, name, settings))
        return BlockBaseline(means.baseline(name, units), means)
    if request.counterfactuals is not None:
        return BlockBaseline(_counterfactual_values(units, request.counterfactuals, settings))
    if name == "zero":
        return BlockBaseline(zero_baseline(units))
    stored = circuit.provenance.means
    if stored is None:
        raise CentroidError(
            'This circuit has no means. Pass reference=, the data to take them over; or baseline="zero", or '
            "counterfactuals=."
        )
    means = stored.for_units(units, model_kwargs).means
    return BlockBaseline(means.baseline(name, units), means)


def _baseline_name(circuit: CircuitDefinition, request: BaselineRequest) -> str:
    """Return which baseline a `knockout`, `only` or `scaled` call uses, and refuse arguments that contradict it."""
    if request.counterfactuals is not None:
        if request.name and request.name != "counterfactual":
            raise CentroidError(
                f"counterfactuals= and baseline={request.name!r} each say what a unit becomes. Choose one."
            )
        return "counterfactual"
    if request.name:
        check_choice("baseline", request.name, _WITHOUT_COUNTERFACTUALS)
        return request.name
    default = circuit.default_baseline(request.reference)
    # A circuit that was found against counterfactuals has none here, so it falls back on its means.
    return default if default in _WITHOUT_COUNTERFACTUALS else "mean"


def _counterfactual_values(units: UnitSet, counterfactuals: Any, settings: RunSettings) -> Constant:
    """Run the `counterfactuals=` of `knockout` or `only`, and return the units' values on them as the baseline."""
    if isinstance(counterfactuals, Task):
        raise CentroidError("counterfactuals= takes texts or tensors, as the model does. For a task, use evaluate.")
    batch = _counterfactual_batch(units.anatomy, counterfactuals, settings)
    # Enclosing `with` blocks don't apply, so that nested ones give what one over all their units does.
    activations = untapped(partial(units.read, batch))
    return Constant("counterfactual", [partial(_matching_counterfactual, activation) for activation in activations])


def _counterfactual_batch(anatomy: Anatomy, counterfactuals: Any, settings: RunSettings) -> Batch:
    """Return the counterfactuals as one batch. Texts are tokenised here only if the model can't do that itself."""
    counterfactuals, model_kwargs = with_chats_as_text(anatomy.model, counterfactuals, settings.model_kwargs)
    inputs = [counterfactuals] if isinstance(counterfactuals, str) else counterfactuals
    if not isinstance(inputs, list):
        # Tokens need no tokenising, though the circuit's own `prepend_bos` may be among the settings.
        model_kwargs = {name: value for name, value in model_kwargs.items() if name not in _TOKENISER_ARGUMENTS}
    elif all(isinstance(text, str) for text in inputs) and not hasattr(anatomy.model, "to_tokens"):
        preprocessor = Preprocessor(anatomy, settings.processor, None, model_kwargs)
        return preprocessor.batch([Example(text, "a counterfactual") for text in inputs])
    counterfactuals, model_kwargs = anatomy.on_own_device(counterfactuals, model_kwargs)
    return Batch(counterfactuals, model_kwargs, text_lengths=anatomy.check_input(counterfactuals, model_kwargs))


def _matching_counterfactual(counterfactual: SiteTensor, live: Tensor, live_layout: TokenLayout) -> Tensor:
    """Return a site's counterfactual values during a user's pass, and refuse a pass whose tokens don't line up."""
    if counterfactual.tensor.shape != live.shape:
        raise CentroidError(
            f"The baseline has the shape {tuple(counterfactual.tensor.shape)}, and this pass's units "
            f"{tuple(live.shape)}. Counterfactuals need the shape of the input, and the same prepend_bos. Around "
            'generate, use baseline="mean".'
        )
    if not np.array_equal(np.asarray(counterfactual.layout.token_mask), np.asarray(live_layout.token_mask)):
        raise CentroidError(
            "Each counterfactual needs as many tokens as its prompt, and its padding on the same side. Reword them, or "
            "pass the same padding_side= for both."
        )
    return counterfactual.tensor


def means_had_bos(means: Means, provenance: Provenance) -> bool | None:
    """Return whether the texts behind a circuit's means began with BOS, or None if that isn't known.

    Means by position fit only prompts that begin alike. Older files record BOS only for the circuit's prompts.
    """
    return provenance.had_bos if means.has_bos is None else means.has_bos


def require_same_first_token(means_have_bos: bool | None, prompts_have_bos: bool | None, prompts: str) -> None:
    """Refuse means by position if their texts began with BOS and the prompts don't, or the reverse. None passes.

    A first token's activations are like no other's, so moving the means along by one position wouldn't mend it.
    `prompts` is the error's phrase for the prompts.
    """
    if means_have_bos is None or prompts_have_bos is None or means_have_bos == prompts_have_bos:
        return
    raise CentroidError(
        f"These means by position are of texts {'with' if means_have_bos else 'without'} a BOS token, unlike "
        f"{prompts}. Give both the same prepend_bos, or take the means again with reference= or with_means."
    )
