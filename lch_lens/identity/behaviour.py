"""What a model does: sketches of each block's output on one small input, the probe, and whether hooks change them."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn

from lch_lens.engine.batch import Batch
from lch_lens.engine.forward import run
from lch_lens.engine.modes import full_precision
from lch_lens.engine.reads import Activation
from lch_lens.engine.unhooked import call_without_hooks, has_hooks
from lch_lens.errors import is_out_of_memory
from lch_lens.identity.sketches import Sketch, Sketcher, fetch_sketches, root_mean_square
from lch_lens.models import Anatomy, anatomy_of
from lch_lens.models.pretrained.origin import config_of
from lch_lens.models.pretrained.preprocessing import context_of
from lch_lens.spans import Span

Result = TypeVar("Result")

FLOAT32_ROUNDING = 1e-4
"""A change in an output that is below this share of the output may be only float32's rounding."""
_N_PROBE_TOKENS = 8
_TOKEN_STRIDE = 7919
"""A prime, whose multiples spread the probe's tokens over the vocabulary."""
_N_DIRECTIONS = 16


def try_to_run(compute: Callable[[], Result]) -> Result | None:
    """Return what `compute` gives, or None if it raises an error by which a model or a hook may reject an input.

    A user's code may fail in many ways on a made-up input, or in another dtype. Running out of memory is raised,
    because it says nothing about the model, and carrying on would silently weaken the model's identity.
    """
    try:
        return compute()
    except (RuntimeError, TypeError, ValueError, IndexError, AssertionError) as error:
        if is_out_of_memory(error):
            raise
        return None


@dataclass(frozen=True)
class ProbeInput:
    """The one input that a model is run on to identify it, in a form that is small enough to be saved as JSON."""

    tokens: list[int] | None
    """Its token ids. None for an input of floats, such as an image, whose values are made up from its shape."""
    shape: list[int]
    """Without a batch axis."""

    @classmethod
    def made_up_for(cls, example: Tensor, anatomy: Anatomy) -> ProbeInput:
        """Return a made-up input on which to identify a model, of the same kind as an `example` of its real input.

        For a sequence of tokens it is a few tokens that depend only on the vocabulary's size, so that results made
        from different data get the same probe and can be compared.
        """
        if example.is_floating_point() or example.ndim != 1:
            return cls.of(example)
        vocabulary_size = vocabulary_of(anatomy.model) or int(example.max()) + 1
        length = len(example)  # A model that isn't a transformer may take only this length.
        if anatomy.blocks:
            context = context_of(anatomy.model) or _N_PROBE_TOKENS
            length = min(_N_PROBE_TOKENS, context)
        tokens = [position * _TOKEN_STRIDE % vocabulary_size for position in range(1, length + 1)]
        return cls(tokens, [length])

    @classmethod
    def of(cls, example: Tensor) -> ProbeInput:
        """Return a probe input that keeps an example's tokens; or for floats, which would bloat a file, its shape."""
        tokens = None if example.is_floating_point() else example.flatten().tolist()
        return cls(tokens, list(example.shape))

    def batch(self, anatomy: Anatomy) -> Batch:
        """Return the probe input as a batch of one example, on the model's device. Any floats are made up."""
        kwargs = {}
        if self.tokens is None:
            # The sines of the squares look random, and need no random generator, which a release could change.
            numbers = torch.arange(math.prod(self.shape), dtype=torch.float64, device="cpu").square().sin()
            input = (
                numbers.view(1, *self.shape)
                .to(anatomy.activation_template.dtype)
                .to(anatomy.activation_template.device)
            )
        else:
            input = torch.tensor(self.tokens, device="cpu").view(1, *self.shape).to(anatomy.activation_template.device)
            if anatomy.takes_mask:
                kwargs["attention_mask"] = torch.ones_like(input)
        anatomy.check_input(input, kwargs)
        return Batch(input, anatomy.complete_arguments(input, kwargs))


def vocabulary_of(model: nn.Module) -> int | None:
    """Return the size of a model's vocabulary, from its transformers or TransformerLens config, or else None."""
    config = config_of(model)
    text_config = getattr(config, "text_config", config)  # A multimodal model has one for each tower.
    lens_config = getattr(model, "cfg", None)
    return getattr(text_config, "vocab_size", None) or getattr(lens_config, "d_vocab", None)


@dataclass(frozen=True, eq=False)
class Outputs:
    """Sketches of what a model gives for a probe."""

    sketches: Sequence[Sketch]
    """One for each block's output, with up to eight groups, so a probe of tokens has a group for each token. A model
    without blocks has one sketch, of its final output."""
    has_blocks: bool
    is_rounded: bool
    """Whether they were computed coarsely: in half precision, or by quantised layers."""

    @classmethod
    def of(cls, model: nn.Module, probe: ProbeInput, *, widen: bool = True, by_block: bool = True) -> Outputs:
        """Run a model on a probe input, under whatever hooks are active, and sketch each block's output.

        A model without blocks has its final output sketched.

        Args:
            widen: Run half precision in float32, if it can be.
            by_block: If False, sketch the final output in any case, as a record made without known blocks did.
        """
        anatomy = anatomy_of(model)
        outputs = _block_outputs(anatomy, partial(probe.batch, anatomy), widen=widen, by_block=by_block)
        sketcher = Sketcher(_N_DIRECTIONS)
        matrices = [tensor.reshape(-1, tensor.shape[-1]) for tensor in outputs.tensors]
        with torch.autocast(anatomy.activation_template.device.type, enabled=False), full_precision():
            numbers = [sketcher(matrix, n_groups=min(len(matrix), _N_PROBE_TOKENS)) for matrix in matrices]
        return cls(fetch_sketches(numbers), by_block and bool(anatomy.blocks), outputs.is_rounded)

    @property
    def sums(self) -> Float[np.ndarray, "group direction"]:
        """The projections by which outputs are compared: a row for each group of positions, one block after another.

        For a transformer they ignore each vector's mean, which centring its weights takes out of the residual stream.
        """
        return np.concatenate([sketch.centred_sums if self.has_blocks else sketch.sums for sketch in self.sketches])

    @property
    def _group_counts(self) -> list[int]:
        """How many groups of positions each block's sketch has. Two `Outputs` can be compared only if these agree."""
        return [len(sketch.sizes) for sketch in self.sketches]

    def distance(self, other: Outputs, *, typical: bool = False) -> float:
        """Return the relative difference from other outputs in the worst block, or infinity if their shapes differ.

        Args:
            other: Another model's outputs for the same probe.
            typical: Judge each block by its median token and not its worst. In a mixture of experts, coarse rounding
                can send a single token to another expert.
        """
        if self._group_counts != other._group_counts or self.has_blocks != other.has_blocks:
            return math.inf
        errors = root_mean_square(self.sums - other.sums) / root_mean_square(self.sums).clip(min=1e-30)
        errors_by_block = np.split(errors, np.cumsum(self._group_counts)[:-1])
        return float(max(np.median(block) if typical else block.max() for block in errors_by_block))


def outputs_to_dict(outputs: Outputs | None) -> dict[str, Any] | None:
    """Return sketched outputs as values that JSON can hold. None, for a model that couldn't be run, stays None."""
    if outputs is None:
        return None
    sketches = [sketch.to_text() for sketch in outputs.sketches]
    return {"sketches": sketches, "has_blocks": outputs.has_blocks, "is_rounded": outputs.is_rounded}


def outputs_from_dict(fields: Mapping[str, Any] | None) -> Outputs | None:
    """Rebuild saved sketches of a model's outputs. None, for a model that couldn't be run, stays None."""
    if fields is None:
        return None
    sketches = [Sketch.from_text(text) for text in fields["sketches"]]
    return Outputs(sketches, fields["has_blocks"], fields["is_rounded"])


class _BlockOutputs(NamedTuple):
    """The tensors that one pass gave."""

    tensors: list[Tensor]
    """Each block's output; or for a model without blocks, its final output alone."""
    is_rounded: bool
    """Whether they were computed in half precision, or by quantised layers."""


def _block_outputs(
    anatomy: Anatomy, make_batch: Callable[[], Batch], *, widen: bool, by_block: bool = True
) -> _BlockOutputs:
    """Run a model with autocast and TF32 off, and return each block's output, or without blocks the final output.

    With `widen`, a half-precision model is run in float32, unless that fails. `make_batch` is called for each attempt,
    so that an input of floats has the dtype that the model then computes in.
    """
    sites = [anatomy.locate(Span.blocks(layer)).end for layer in range(len(anatomy.blocks))]
    if not (sites and by_block):
        sites = [anatomy.output_site()]
    reads = {index: Activation(site) for index, site in enumerate(sites)}

    def run_model() -> list[Tensor]:
        results = run(anatomy, make_batch(), reads)
        return [results[index].tensor for index in reads]

    def run_in_float32() -> list[Tensor]:
        with anatomy.in_float32():
            return run_model()

    with torch.autocast(anatomy.activation_template.device.type, enabled=False), full_precision():
        is_quantised = anatomy.is_quantised
        if widen and anatomy.rounds_coarsely and not is_quantised:
            tensors = try_to_run(run_in_float32)  # Some kernels and hooks take only half precision.
            if tensors is not None:
                return _BlockOutputs(tensors, is_rounded=False)
        return _BlockOutputs(run_model(), is_rounded=anatomy.rounds_coarsely or is_quantised)


def find_input_changed_by_hooks(anatomy: Anatomy, batch: Batch) -> Tensor | None:
    """Return the input of an example on which the user's hooks or open edits change what the model computes.

    A saved result records their effect on it, so as not to pass for the plain model's. The input is on the CPU, without
    a batch axis or padding. None means that there are no hooks, or that they change no block's output on this batch.
    """
    if not has_hooks(anatomy):
        return None

    def run_batch(*, widen: bool) -> _BlockOutputs:
        # The plain run is in another thread, and the caller's anatomy may be set to its own thread's precision.
        return _block_outputs(anatomy_of(anatomy.model), lambda: batch, widen=widen)

    hooked = run_batch(widen=True)
    # If a hook took only half precision, the plain pass must be in half precision too, to be rounded alike.
    plain = call_without_hooks(anatomy, partial(run_batch, widen=not hooked.is_rounded))
    changed_in_blocks = []
    for hooked_output, plain_output in zip(hooked.tensors, plain.tensors, strict=True):
        change = (hooked_output.float() - plain_output.float()).norm(dim=-1)
        is_changed = change > FLOAT32_ROUNDING * plain_output.float().norm(dim=-1)
        changed_in_blocks.append(is_changed.reshape(len(is_changed), -1).any(dim=1).to(batch.input.device))
    is_example_changed = torch.stack(changed_in_blocks).any(dim=0)
    changed_rows = is_example_changed.nonzero()[:, 0].tolist()
    if not changed_rows:
        return None
    # Where the outputs' first axis isn't the examples, it can't be told which one changed.
    row = changed_rows[0] if len(is_example_changed) == len(batch) else 0
    input = batch.input[row]
    if batch.is_text:
        input = input[batch.token_mask[row]]
    return input.cpu()
