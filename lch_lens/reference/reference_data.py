"""The data that means are taken over."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

from lch_lens.data.batching import Batches, Preprocessor, chunked
from lch_lens.data.distributed import Processes
from lch_lens.engine.batch import Batch
from lch_lens.errors import DataError
from lch_lens.models.pretrained.preprocessing import context_of
from lch_lens.patching.means import Means, fit_means
from lch_lens.patching.precision import float32_if_possible
from lch_lens.patching.units.unit_set import UnitSet
from lch_lens.tasks.task import Task
from lch_lens.tasks.task_data import require_one_sequence
from lch_lens.tasks.unmasked_padding import without_padding

_BATCH_SIZE = 4
"""Every unit's values on a batch are held at once, and its texts may be long."""


class Description(str):
    """Says in words what a reference's data was. It is easily mistaken for the reference, and isn't taken as a text."""


def reference_batches(
    preprocessor: Preprocessor, reference: Any, batch_size: int | None, processes: Processes
) -> Iterator[Batch]:
    """Yield this process's batches of any data, or of a task's prompts. Texts are cut to the model's context."""
    if isinstance(reference, Description):
        raise DataError(
            f"{str(reference)!r} only describes a reference, and isn't data to take means over. Pass the Reference "
            "itself, or its data. For a circuit with a graph's means, call graph.to_circuit()."
        )
    if isinstance(reference, str | os.PathLike) and os.fspath(reference).endswith(".safetensors"):
        raise DataError(f"{reference} isn't data to take means over. Open a saved one with circuits.Reference.load.")
    preprocessor = copy.copy(preprocessor)
    preprocessor.max_tokens, preprocessor.continues = (
        context_of(preprocessor.anatomy.model),
        isinstance(reference, Task),
    )
    if not isinstance(reference, Task):
        return Batches(preprocessor, reference, batch_size or _BATCH_SIZE).share(processes.rank, processes.world)
    parts = chunked((case.prompt for case in without_padding(reference, preprocessor)), batch_size or _BATCH_SIZE)
    return map(preprocessor.batch, processes.share(parts))


def means_of_reference(
    units: UnitSet,
    reference: Any,
    baseline: str,
    /,
    *,
    batch_size: int | None = None,
    processor: Any = None,
    **model_kwargs: Any,
) -> Means:
    """Return the means for a baseline where there is no task."""
    if baseline == "position_mean":
        require_one_sequence(units.anatomy, "A mean for each position")
    preprocessor, alone = Preprocessor(units.anatomy, processor, None, model_kwargs), Processes()
    batches = reference_batches(preprocessor, reference, batch_size, alone)
    first = next(batches)
    with float32_if_possible(units.anatomy, first):
        return fit_means(units, chain([first], batches), alone, by_position=baseline == "position_mean")


def model_arguments(units: UnitSet, options: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the model's own arguments among such options, and refuse any that it doesn't take."""
    rest = {name: value for name, value in options.items() if name not in ("batch_size", "processor")}
    return Preprocessor(units.anatomy, kwargs=rest).kwargs
