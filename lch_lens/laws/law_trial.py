"""Testing one law on one model, so that nothing but the model's design can break it.

The passes are made without the user's hooks and open edits, and in float32 if the model can be run so. Where a law
still seems broken, it is tested on other inputs too: an omission shows on every input, and bad luck with rounding
doesn't.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from lch_lens.engine.batch import Batch
from lch_lens.engine.edits import Edit
from lch_lens.engine.forward import run
from lch_lens.engine.interfaces import PassEdit, Read
from lch_lens.engine.logits import Logits
from lch_lens.engine.modes import full_precision, restored_generators
from lch_lens.engine.reads import Activation
from lch_lens.engine.unhooked import call_without_hooks
from lch_lens.errors import CentroidError, is_out_of_memory
from lch_lens.laws.trial_inputs import InputForm, TrialInputs, input_forms
from lch_lens.models import Anatomy, anatomy_of
from lch_lens.models.parts.sites import Site, SiteRange
from lch_lens.models.rounding import tolerance
from lch_lens.spans import Span

Breaches = dict[int | None, str]
"""Where a law is broken, with sentences that say how. The key is a layer, or None for the model as a whole."""
Law = Callable[["LawTrial"], Breaches]
Edits = Sequence[Edit | PassEdit]

SAME_ARITHMETIC = 3e-5
"""How far two results may differ in float32, as a share of their size, if they come from the same operations."""
OTHER_ARITHMETIC = 1e-3
"""The same, if their sums are made in another order or by other kernels."""
_QUANTISED_TOLERANCE = 0.1
"""An 8-bit layer rounds each token's input by a rule that depends on the other tokens."""
_N_DRAWS = 3
"""On how many draws of inputs a law must fail, to count as broken."""
_N_NOISY_PASSES = 4
_NOISE_MARGIN = 4
_MODEL_ERRORS = (RuntimeError, TypeError, ValueError, LookupError, AssertionError, AttributeError)
"""What a model's own code may raise on a made-up input, or in another dtype. A refusal of ours is among them."""


class NoInputRuns(CentroidError):
    """The model fails on every made-up input, even unedited, so no law can be tested on it."""


class LawTrial:
    """A model and one draw of inputs, with the passes and comparisons that laws are written in."""

    def __init__(self, anatomy: Anatomy, inputs: TrialInputs) -> None:
        self.anatomy = anatomy
        self.inputs = inputs

    def run(self, batch: Batch, reads: Mapping[Any, Read], edits: Edits = ()) -> dict[Any, Any]:
        """Run one pass. A model that draws random numbers draws the same ones in each."""
        with restored_generators(self.anatomy.activation_template.device):
            return run(self.anatomy, batch, reads, edits)

    def tensors(self, batch: Batch, sites: Iterable[Site], edits: Edits = ()) -> dict[Site, Tensor]:
        """Run one pass, and return the tensor at each of the sites that it reaches."""
        results = self.run(batch, {site: Activation(site, optional=True) for site in sites}, edits)
        return {site: result.tensor for site, result in results.items()}

    def logits(self, batch: Batch, edits: Edits = ()) -> Float[Tensor, "row 1 vocab"]:
        """Run one pass, and return the last token's logits, or whatever else the model gives."""
        return self.run(batch, {"logits": Logits()}, edits)["logits"].detach()

    @cached_property
    def blocks(self) -> list[SiteRange]:
        """The sites of each block's input and output, in a form that serves models with several streams too."""

        def with_example_first(site: Site) -> Site:
            return replace(site, view=lambda raw: self._as_one_example(site.view(raw)))

        spans = (self.anatomy.locate(Span.blocks(layer)) for layer in range(len(self.anatomy.blocks)))
        return [SiteRange(with_example_first(span.start), with_example_first(span.end)) for span in spans]

    def _as_one_example(self, stream: Tensor) -> Tensor:
        """Reshape a stream whose first axis isn't the examples, so that the engine takes it. Its vectors keep order."""
        prompt = self.inputs.prompt
        if len(stream) == 1 or not prompt.is_text:
            return stream
        return stream.reshape(*prompt.input.shape, -1, stream.shape[-1])

    @cached_property
    def rounding(self) -> float:
        """The least relative difference that this model's dtype and quantisation can't explain."""
        return _QUANTISED_TOLERANCE if self.anatomy.is_quantised else 2 * tolerance(self.anatomy.compute_dtype)

    def mismatch(self, actual: Tensor, expected: Tensor, allowed: float) -> float:
        """Return two tensors' relative difference; or 0 if it is within `allowed`, or may be only rounding."""
        error = distance(actual, expected)
        return error if error > max(allowed, self.rounding) else 0.0

    def logit_mismatch(self, actual: Tensor, expected: Tensor, allowed: float) -> float:
        """Return the `mismatch` of two passes' logits; or 0 if the model amplifies rounding by about as much."""
        error = self.mismatch(_centred(actual), _centred(expected), allowed)
        return error if error and error > _NOISE_MARGIN * self.noise else 0.0

    @cached_property
    def noise(self) -> float:
        """How far the logits move, relative to their size, when the last bits of each block's input change.

        That is far more than the change itself if a router is nearly tied, so that rounding chooses its experts.
        """
        starts = [block.start for block in self.blocks]
        streams = self.tensors(self.inputs.prompt, starts) if starts else {}
        plain = _centred(self.logits(self.inputs.prompt))
        step = 2 * torch.finfo(self.anatomy.compute_dtype).eps
        generator = torch.Generator().manual_seed(0)

        def noisy_logits() -> Tensor:
            edits = []
            for site, stream in streams.items():
                factors = 1 + step * torch.randn(stream.shape, generator=generator, device="cpu")
                edits.append(Edit(site, keep=factors))
            return _centred(self.logits(self.inputs.prompt, edits))

        return max(distance(noisy_logits(), plain) for _ in range(_N_NOISY_PASSES))


def distance(actual: Tensor, expected: Tensor) -> float:
    """Return the length of two tensors' difference, as a share of the longer one's length."""
    expected = expected.detach().float()
    actual = actual.detach().to(expected).reshape(expected.shape).nan_to_num(0, 0, 0)
    length = torch.maximum(expected.norm(), actual.norm()).clamp(min=torch.finfo(torch.float32).tiny)
    return float((actual - expected).norm() / length)


def percent(share: float) -> str:
    """Write a relative difference for a message, with two significant digits, as in "0.35%"."""
    return f"{float(f'{100 * share:.2g}'):g}%"


def _centred(logits: Tensor) -> Tensor:
    """Return logits less their mean, which could hide a difference. A single output is left as it is."""
    logits = logits.float()
    return logits - logits.mean(dim=-1, keepdim=True) if logits.shape[-1] > 1 else logits


def find_breaches(model: nn.Module, law: Law, example: Batch | None) -> Breaches:
    """Test a law on a model without its hooks and edits, and return where it is broken.

    Args:
        example: A real input, which shows what the model takes. Without one that is guessed.

    Raises:
        NoInputRuns: If the model can't be run on made-up inputs.
        CentroidError: If it can, but the law's own passes fail or are refused.
    """
    anatomy = anatomy_of(model)  # The caller's may be set to the precision of the caller's thread.
    return call_without_hooks(anatomy, partial(_on_first_form_that_runs, anatomy, law, example))


def _on_first_form_that_runs(anatomy: Anatomy, law: Law, example: Batch | None) -> Breaches:
    """Return a law's breaches on the first form of input that the model takes."""
    with restored_generators(anatomy.activation_template.device), full_precision():
        for form in input_forms(anatomy, example):
            try:
                return _in_best_precision(anatomy, partial(_lasting_breaches, law, form))
            except _MODEL_ERRORS as error:
                if is_out_of_memory(error):
                    raise
                failure = _failure_of_plain_pass(form)
                if failure is None and isinstance(error, CentroidError):
                    raise
                if failure is None:
                    raise CentroidError(f"A pass that tests this on a made-up input fails with {error!r}.") from error
    if isinstance(failure, CentroidError):
        raise NoInputRuns(str(failure)) from failure
    raise NoInputRuns(
        f"The model fails on a made-up input, with {failure!r}. Pass an input that it takes as example=."
    ) from failure


def _in_best_precision(anatomy: Anatomy, test: Callable[[], Breaches]) -> Breaches:
    """Return `test()`, computed in float32 if the model is in half precision and its kernels and memory allow it."""
    can_widen = anatomy.rounds_coarsely and not anatomy.is_quantised
    try:
        with anatomy.in_float32() if can_widen else nullcontext():
            return test()
    except _MODEL_ERRORS:
        if not can_widen:
            raise
    return test()


def _failure_of_plain_pass(form: InputForm) -> Exception | None:
    """Return the error that an unedited pass on a made-up input raises, or None if it works."""
    try:
        run(form.anatomy, form.draw(seed=0).prompt, {"output": Activation(form.anatomy.output_site())})
    except _MODEL_ERRORS as error:
        if is_out_of_memory(error):
            raise
        return error
    return None


def _lasting_breaches(law: Law, form: InputForm) -> Breaches:
    """Return the breaches that a law shows on each of several draws of inputs. A law that holds takes one draw."""
    breaches = law(LawTrial(form.anatomy, form.draw(seed=0)))
    for seed in range(1, _N_DRAWS):
        if breaches:
            again = law(LawTrial(form.anatomy, form.draw(seed)))
            breaches = {place: how for place, how in breaches.items() if place in again}
    return breaches
