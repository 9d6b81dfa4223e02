"""Reading the data that means are taken over: what the user passes as `reference=`."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Any, NamedTuple

from tqdm.auto import tqdm

from lch_lens.data.batching import Batches, Preprocessor, Splitter, chunked
from lch_lens.data.distributed import SECONDS_BEFORE_BAR, Processes
from lch_lens.data.prompts import PromptSet
from lch_lens.data.unmasked_padding import without_padding
from lch_lens.engine.batch import Batch
from lch_lens.errors import DataError
from lch_lens.models.pretrained.preprocessing import context_of
from lch_lens.patching.means import Means, fit_means
from lch_lens.patching.one_sequence import require_one_sequence
from lch_lens.patching.precision import float32_if_possible
from lch_lens.patching.run_settings import RunSettings
from lch_lens.patching.units.unit_set import UnitSet

DEFAULT_BATCH_SIZE = 4
"""It is small, because every unit's values on a batch are held at once, and a reference's texts may be long."""


class Description(str):
    """Says in words what a reference's data was, as `Graph.reference` does.

    It has a type of its own so that `reference=graph.reference` is refused, and isn't read as a text to average over.
    """


class ReferenceBatches(NamedTuple):
    """One process's share of the data that means are taken over."""

    batches: Iterator[Batch]
    splitter: Splitter
    """Runs those batches, in parts if need be."""


def reference_batches(
    preprocessor: Preprocessor,
    reference: Any,
    batch_size: int | None,
    processes: Processes,
    default_size: int = DEFAULT_BATCH_SIZE,
) -> ReferenceBatches:
    """Return this process's batches of the user's `reference=`, to take means over. Texts are cut to the context."""
    if isinstance(reference, Description):
        raise DataError(
            f"{str(reference)!r} only describes a reference, and isn't data to take means over. Pass the Reference "
            "itself, or its data. For a circuit with a graph's means, call graph.to_circuit()."
        )
    if isinstance(reference, str | os.PathLike) and os.fspath(reference).endswith(".safetensors"):
        raise DataError(f"{reference} isn't data to take means over. Open a saved one with circuits.Reference.load.")
    preprocessor = copy.copy(preprocessor)  # The caller goes on using its own for the prompts.
    preprocessor.max_tokens = context_of(preprocessor.anatomy.model)
    preprocessor.expects_chat = False  # Template options may be meant for the prompts alone.
    preprocessor.continues = isinstance(reference, PromptSet)
    if not isinstance(reference, PromptSet):
        batches = Batches(preprocessor, reference, batch_size, default_size=default_size)
        return ReferenceBatches(batches.share(processes.rank, processes.world), batches.splitter)
    splitter = Splitter(preprocessor, batch_size, default_size)
    prompts = [case.prompt for case in without_padding(reference, preprocessor)]
    return ReferenceBatches(map(preprocessor.batch, processes.share(chunked(prompts, splitter.size))), splitter)


def means_of_reference(units: UnitSet, reference: Any, baseline: str, settings: RunSettings) -> Means:
    """Return the units' means over some data, for a call that has no task, such as `Circuit.knockout`.

    They are taken in this process alone, in float32 if possible, and also by position if `baseline` is "position_mean".
    """
    by_position = baseline == "position_mean"
    if by_position:
        require_one_sequence(units.anatomy, "A mean for each position")
    preprocessor = Preprocessor(units.anatomy, settings.processor, None, settings.model_kwargs)
    this_process = Processes()
    batches, splitter = reference_batches(preprocessor, reference, settings.batch_size, this_process)
    first_batch = next(batches)
    with (
        this_process.bar(None, "Means", shown=settings.progress, delay=SECONDS_BEFORE_BAR) as bar,
        float32_if_possible(units.anatomy, first_batch.part(slice(0, 1))),
    ):
        counted_batches = _counted(chain([first_batch], batches), bar)
        return fit_means(units, counted_batches, splitter, this_process, by_position=by_position)


def _counted(batches: Iterable[Batch], bar: tqdm) -> Iterator[Batch]:
    """Yield the batches, and advance a progress bar by each one's examples once it has been used."""
    for batch in batches:
        yield batch
        bar.update(len(batch))


def model_arguments(units: UnitSet, model_kwargs: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the keywords that are arguments of the model's forward pass, and refuse any that nothing takes.

    `prepend_bos`, `template_options` and `padding_side`, which only say how texts are tokenised, are left out.
    """
    return Preprocessor(units.anatomy, kwargs=model_kwargs).kwargs
