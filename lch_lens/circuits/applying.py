"""A circuit's mask, on the passes that its user makes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from jaxtyping import Int
from torch import Tensor

from lch_lens.circuits.task import Task
from lch_lens.engine.batch import Batch
from lch_lens.engine.edits import Value
from lch_lens.engine.forward import following
from lch_lens.engine.layout import TokenLayout
from lch_lens.engine.reads import SiteTensor
from lch_lens.errors import CentroidError
from lch_lens.patching.baselines import Constant
from lch_lens.patching.units import UnitTable


@contextmanager
def applied(units: UnitTable, ids: Int[Tensor, " chosen"], inside: int, baseline: Constant) -> Iterator[None]:
    """Within the block, every pass has the mask `inside` at some units, and one less that at the others."""
    # By position, the last row serves every position after those that the circuit names.
    mask = units.mask(ids, int(ids.max()) // units.count + 2, inside=inside)[None]
    # Before the user's hooks, so that a cache holds the edited values; and after them, in case they edit these units.
    edits = [
        edit
        for before_hooks in (True, False)
        for edit in units.edits(
            mask, baseline.constants, first_position=baseline.first_position, before_hooks=before_hooks
        )
    ]
    with following(units.anatomy, {}, edits, every_thread=True):
        yield


def on_counterfactuals(units: UnitTable, counterfactuals: Any, prepend_bos: bool | None) -> Constant:
    """Return the units' values on one input, as the baseline of any pass of the same shape."""
    if isinstance(counterfactuals, Task):
        raise CentroidError("counterfactuals= takes texts or tensors, as the model does. For a task, use evaluate.")
    is_text = isinstance(counterfactuals, str | list) and hasattr(units.anatomy.model, "to_tokens")
    kwargs = {"prepend_bos": prepend_bos} if is_text and prepend_bos is not None else {}
    found = units.read(Batch(counterfactuals, kwargs, text_lengths=units.anatomy.check_input(counterfactuals, kwargs)))
    values: Sequence[Value] = [partial(_of_the_same_shape, each) for each in found]
    return Constant("counterfactual", values)


def _of_the_same_shape(baseline: SiteTensor, tensor: Tensor, layout: TokenLayout) -> Tensor:
    if baseline.tensor.shape != tensor.shape:
        raise CentroidError(
            f"The baseline has the shape {tuple(baseline.tensor.shape)}, and this pass's units {tuple(tensor.shape)}. "
            "Counterfactuals need the shape of the input, and the same prepend_bos. Around generate, use "
            'baseline="mean".'
        )
    if not np.array_equal(np.asarray(baseline.layout.token_mask), np.asarray(layout.token_mask)):
        raise CentroidError("Each counterfactual needs as many tokens as its prompt, and these differ. Reword them.")
    return baseline.tensor
