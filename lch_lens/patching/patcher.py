"""`Patcher`: the metric of one batch under a mask, and the metric's gradient in the mask.

A small batch leaves the device idle, so several masks are tried in one pass: the batch is repeated, and each *copy* of
it gets its own mask.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Generic, NamedTuple

import torch
from einops import repeat
from jaxtyping import Float
from torch import Tensor

from lch_lens.data.batching import chunked
from lch_lens.engine.batch import Batch
from lch_lens.engine.edits import Edit, Value
from lch_lens.engine.forward import run
from lch_lens.engine.interfaces import PassEdit, Read
from lch_lens.engine.user_code import has_users_code
from lch_lens.errors import CentroidError
from lch_lens.models.kv_cache import map_tensors
from lch_lens.patching.baselines import Baseline
from lch_lens.patching.patch_batch import Readable
from lch_lens.patching.prefix import AnyBatch
from lch_lens.patching.units.sparse_masks import Masks, stack_masks, values_of, with_values
from lch_lens.patching.units.unit_set import UnitSet


class PatchedPass(NamedTuple):
    """What one pass under some edits gave."""

    metrics: Float[Tensor, "copy example"]
    """On the model's device, with any autograd graph."""
    reads: dict[Any, Any]
    """The result of each further read that was asked for, by its key."""
    output: Float[Tensor, "copy_and_row step vocab"]
    """The logits, or the target's values, that the metrics are of."""


class MaskGradients(NamedTuple):
    """The metric under each of some masks, and its gradient."""

    metrics: Float[Tensor, "mask example"]
    """On the CPU, in float64."""
    gradients: Float[Tensor, "mask example ..."]
    """The gradient of each example's metric in the mask: `[#position, unit]`, or that in a sparse mask's `values`."""


class Patcher(Generic[AnyBatch]):
    """Runs one batch under masks on some units. The baseline is computed once, when the patcher is made."""

    def __init__(
        self, units: UnitSet, baseline: Baseline, batch: AnyBatch, copies: int, on_pass: Callable[[int], object]
    ) -> None:
        """Compute the units' baselines on a batch, once for all the masks that will be run.

        Args:
            copies: How many copies of the batch fit in one pass.
            on_pass: Is called before each pass with the number of copies in it, to advance a progress bar.
        """
        self.units = units
        self.batch = batch
        self._on_pass = on_pass
        self._baselines = baseline.values(units, batch)
        # The positions that a baseline never edits are all within a shared prefix, if one has been cut off.
        self._first_position = baseline.first_position if batch.prefix_lengths is None else 0
        # A user's hook may be written for this very batch, so it gets no copies.
        has_users_hooks = any(map(has_users_code, units.anatomy.modules))
        self.most_copies = 1 if has_users_hooks else max(1, copies)
        """How many copies of the batch one pass may have."""

    @cached_property
    def nbytes(self) -> int:
        """About how much memory this patcher alone holds: its inputs, its baselines and any prefix's keys and values.

        The fitter caches as many patchers as fit. Baselines that all batches share, such as means, don't count.
        """
        sizes = [self.batch.prompts.input.nbytes]

        def note_size(tensor: Tensor) -> Tensor:
            sizes.append(tensor.nbytes)
            return tensor

        batch_baselines = [baseline for baseline in self._baselines if _has_a_row_for_each_input(baseline)]
        map_tensors([batch_baselines, dict(self.batch.prompts.kwargs)], note_size)
        return sum(sizes)

    def reading(self, target: Readable) -> Patcher[AnyBatch]:
        """Return a patcher of the same batch and baselines, whose metric is of another target."""
        other = copy.copy(self)
        other.batch = replace(self.batch, target=target)
        for cached in ("_clean_output", "clean_metric"):
            vars(other).pop(cached, None)
        return other

    def edits(self, masks: Masks) -> Sequence[Edit | PassEdit]:
        """Return the edits that put each copy of the batch under its masks, whose axes begin `[copy, #example]`."""
        values = values_of(masks)
        n_copies = len(values)
        if values.shape[:2] == (1, 1):
            row_values = values[0]  # One mask serves every row.
        else:
            pattern = "copy example ... -> (copy example row) ..."
            row_values = repeat(self._for_each_example(values), pattern, row=self.batch.rows_per_example)
        row_masks = with_values(masks, row_values)
        baselines = [_for_copies(baseline, n_copies) for baseline in self._baselines]
        return self.units.edits(row_masks, baselines, pos=self.batch.pos, first_position=self._first_position)

    def _for_each_example(self, values: Float[Tensor, "copy #example ..."]) -> Float[Tensor, "copy example ..."]:
        """Return a view of masks' numbers in which each example of the batch has its own."""
        return values.expand(-1, len(self.batch), *values.shape[2:])

    def run_with_edits(
        self,
        edits: Sequence[Edit | PassEdit],
        copies: int = 1,
        reads: Mapping[Any, Read] | None = None,
        inputs: Batch | None = None,
    ) -> PatchedPass:
        """Run `copies` of the batch in one pass under `edits`. Return each example's metric, and what `reads` read.

        `inputs` has the copies' rows, if they are to differ in some tokens.
        """
        results = self._run(edits, copies, reads or {}, inputs)
        whole_output = results.pop("output")
        outputs_of_copies = whole_output.split(len(self.batch.prompts))
        metrics = [self.batch.metric(output, lambda: self._clean_output) for output in outputs_of_copies]
        return PatchedPass(torch.stack(metrics), results, whole_output)

    def _run(
        self, edits: Sequence[Edit | PassEdit], copies: int, reads: Mapping[Any, Read], inputs: Batch | None = None
    ) -> dict[Any, Any]:
        """Run some copies of the batch in one pass. Return the results of `reads`, and the metric's as "output"."""
        all_reads = {"output": self.batch.metric_read(copies), **reads}
        self._on_pass(copies)
        if inputs is None:
            inputs = self.batch.prompts.repeat(copies)
        return run(self.units.anatomy, inputs, all_reads, edits)

    @cached_property
    def _clean_output(self) -> Float[Tensor, "row step vocab"]:
        """The unedited model's logits, or its target's values. They cost a pass, made only if they are needed."""
        return self._run(edits=[], copies=1, reads={})["output"]

    @cached_property
    def clean_metric(self) -> Float[Tensor, " example"]:
        """Each example's metric on the unedited model, on the CPU."""
        return require_finite(self.batch.metric(self._clean_output, lambda: self._clean_output))

    def metrics(self, masks: Iterable[Masks]) -> Float[Tensor, "mask example"]:
        """Return each example's metric under each mask, on the CPU. Masks share a pass, on copies of the batch."""
        metrics = []
        for masks_of_pass in chunked(masks, self.most_copies):
            edits = self.edits(stack_masks(masks_of_pass)[:, None])
            metrics.append(self.run_with_edits(edits, len(masks_of_pass)).metrics)
        return require_finite(torch.cat(metrics))

    def gradients(self, masks: Masks) -> MaskGradients:
        """Return each example's metric and its gradient in the mask, for masks whose axes begin `[mask, #example]`."""
        metrics = []
        gradients: list[Tensor] = []
        for values_of_pass in values_of(masks).split(self.most_copies):
            # With a mask of its own for each example, one backward pass keeps the examples' gradients apart.
            values = self._for_each_example(values_of_pass.detach()).requires_grad_()
            metrics.append(self.run_with_edits(self.edits(with_values(masks, values)), len(values)).metrics)
            gradients += torch.autograd.grad(metrics[-1].sum(), values, materialize_grads=True)
        gradient = torch.cat(gradients) if len(gradients) > 1 else gradients[0]
        # This is NaN if the gradient isn't finite. So one check covers both, with one wait for the device.
        zero_or_nan = (0 * gradient.sum()).to(metrics[0].device)
        return MaskGradients(require_finite(torch.cat(metrics).detach() + zero_or_nan), gradient)


def _has_a_row_for_each_input(baseline: Value) -> bool:
    """Return whether a group's baseline belongs to one batch, as counterfactual values do, and not to all batches."""
    return isinstance(baseline, Tensor) and baseline.ndim > 1


def _for_copies(baseline: Value, n_copies: int) -> Value:
    """Return a group's baseline for a pass of several copies of the batch. A shared one broadcasts as it is."""
    if n_copies > 1 and isinstance(baseline, Tensor) and _has_a_row_for_each_input(baseline):
        return repeat(baseline, "row ... -> (copy row) ...", copy=n_copies)
    return baseline


def require_finite(values: Tensor) -> Tensor:
    """Return metrics or effects on the CPU, in float64 and without a graph. Refuse them if any isn't finite."""
    values = values.detach().cpu().double()
    if not values.isfinite().all():
        raise CentroidError(
            "The metric or its gradient isn't finite. Check the metric; and if float16 may overflow, pass "
            'precision="float32".'
        )
    return values
