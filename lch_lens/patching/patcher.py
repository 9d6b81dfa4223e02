"""A mask's metric, and its gradient."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, Generic

import torch
from einops import repeat
from jaxtyping import Float
from torch import Tensor

from lch_lens.data.batching import chunked
from lch_lens.engine.edits import Edit
from lch_lens.engine.forward import PassEdit, run
from lch_lens.engine.logits import Logits
from lch_lens.engine.taps import has_users_code
from lch_lens.errors import CentroidError
from lch_lens.models.kv_cache import mapped
from lch_lens.patching.baselines import Baseline
from lch_lens.patching.prefix import AnyBatch
from lch_lens.patching.units.unit_set import Mask, UnitSet


class Patcher(Generic[AnyBatch]):
    """One batch, run under masks. Masks and gradients are on the model's device, and metrics on the CPU."""

    def __init__(
        self, units: UnitSet, baseline: Baseline, batch: AnyBatch, copies: int, on_pass: Callable[[int], Any]
    ) -> None:
        """
        Args:
            copies: How many copies of the batch fit in one pass.
            on_pass: Is told how many were run.
        """
        self.units, self.batch, self._on_pass = units, batch, on_pass
        self._baselines = baseline.values(units, batch)
        self._first_position = baseline.first_position if batch.offsets is None else 0
        # A user's hook may be written for this very batch, so it gets no copies.
        self._copies = 1 if any(map(has_users_code, units.anatomy.modules)) else max(1, copies)

    @cached_property
    def nbytes(self) -> int:
        """About how much memory is held for this batch alone: its baselines, and its prefix's keys and values."""
        sizes: list[int] = []
        own = [value for value in self._baselines if isinstance(value, Tensor) and value.ndim > 1]

        def count(tensor: Tensor) -> Tensor:
            sizes.append(tensor.nbytes)
            return tensor

        mapped([own, dict(self.batch.prompts.kwargs)], count)
        return sum(sizes) + self.batch.prompts.input.nbytes

    def edits(self, masks: Float[Tensor, "copy #example #position unit"]) -> Sequence[Edit | PassEdit]:
        """Return the edits that put each copy of the batch under its masks."""
        copies, batch = len(masks), self.batch
        rows = masks[0]
        if masks.shape[:2] != (1, 1):  # Otherwise one mask serves every row.
            each = masks.expand(-1, len(batch), -1, -1)
            rows = repeat(each, "copy example pos unit -> (copy example row) pos unit", row=batch.rows_each)
        baselines = [
            repeat(value, "row ... -> (copy row) ...", copy=copies)
            if copies > 1 and isinstance(value, Tensor) and value.ndim > 1
            else value
            for value in self._baselines
        ]
        return self.units.edits(rows, baselines, pos=batch.pos, first_position=self._first_position)

    def _run(self, edits: Sequence[Edit | PassEdit], copies: int, reads: Mapping[Any, Any]) -> dict[Any, Any]:
        columns = self.batch.columns
        columns = None if columns is None else repeat(columns, "row step -> (copy row) step", copy=copies)
        logits = Logits(columns, self.batch.tokens)
        self._on_pass(copies)
        return run(self.units.anatomy, self.batch.prompts.repeated(copies), {"logits": logits, **reads}, edits)

    def under(
        self, edits: Sequence[Edit | PassEdit], copies: int = 1, reads: Mapping[Any, Any] | None = None
    ) -> tuple[Float[Tensor, "copy example"], dict[Any, Any]]:
        """Return the metric under any edits, on the device and with its graph; and what else was read."""
        found = self._run(edits, copies, reads or {})
        parts = found.pop("logits").split(len(self.batch.prompts))
        return torch.stack([self.batch.metric(part, lambda: self._clean_logits) for part in parts]), found

    @cached_property
    def _clean_logits(self) -> Tensor:
        return self._run([], 1, {})["logits"]

    @cached_property
    def clean_metric(self) -> Float[Tensor, " example"]:
        """That of the unedited model."""
        return finite(self.batch.metric(self._clean_logits, lambda: self._clean_logits))

    def metrics(self, masks: Iterable[Mask]) -> Float[Tensor, "mask example"]:
        """Return the metric under each of some masks."""
        found = [
            self.under(self.edits(torch.stack(some)[:, None]), len(some))[0] for some in chunked(masks, self._copies)
        ]
        return finite(torch.cat(found))

    def gradients(
        self, masks: Float[Tensor, "mask #example #position unit"]
    ) -> tuple[Float[Tensor, "mask example"], Float[Tensor, "mask example #position unit"]]:
        """Return the metric under each of some masks, and its gradient in each example's own copy of that mask."""
        values, slopes = [], []
        for some in masks.split(self._copies):
            leaf = some.detach().expand(-1, len(self.batch), -1, -1).requires_grad_()
            values.append(self.under(self.edits(leaf), len(some))[0])
            slopes += torch.autograd.grad(values[-1].sum(), leaf, materialize_grads=True)
        gradient = torch.cat(slopes) if len(slopes) > 1 else slopes[0]
        # Zero times the gradient's sum shows any NaN in it, without a second wait for the device.
        return finite(torch.cat(values).detach() + (0 * gradient.sum()).to(values[0].device)), gradient


def finite(values: Tensor) -> Tensor:
    """Return metrics on the CPU, in float64."""
    if not (values := values.detach().cpu().double()).isfinite().all():
        raise CentroidError(
            "The metric or its gradient isn't finite. Check the metric; and if float16 may overflow, pass "
            'precision="float32".'
        )
    return values
