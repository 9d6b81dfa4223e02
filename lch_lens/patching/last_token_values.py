"""Units' values at the last token of prompts, which is where a causal model decides how its reply begins."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from jaxtyping import Float
from torch import Tensor

from lch_lens.data.batching import Batches, Preprocessor, Splitter, chunked
from lch_lens.data.distributed import SECONDS_BEFORE_BAR, Processes
from lch_lens.data.prompts import PromptSet, parse_prompt_pairs
from lch_lens.data.unmasked_padding import without_padding
from lch_lens.engine.batch import Batch
from lch_lens.engine.modes import to_float64
from lch_lens.errors import CentroidError, DataError, check_count
from lch_lens.models import Anatomy
from lch_lens.patching.precision import float32_if_possible
from lch_lens.patching.run_settings import RunSettings
from lch_lens.patching.units.unit_set import UnitSet

_BATCH_SIZE = 8


class LastTokens(NamedTuple):
    """Some prompts, and the units' values at their last tokens."""

    batch: Batch
    values: Sequence[Float[Tensor, "prompt entry"]]
    """For each group of units, in float64 and on the CPU."""


def require_last_token(anatomy: Anatomy, feature: str, remedy: str) -> None:
    """Refuse a model that writes no reply after a prompt. `feature` is the subject of the message."""
    if not anatomy.is_causal:
        raise CentroidError(f"{feature} reads a prompt's last token, which takes a causal language model. {remedy}")


def read_last_tokens(units: UnitSet, prompts: Any, name: str, settings: RunSettings) -> Iterator[LastTokens]:
    """Yield the units' values at the prompts' last tokens, batch by batch, in float32 if the model can run in that.

    Args:
        prompts: Texts, chats, tokens, a task or any other data. It is read once.
        name: The argument that the user passed them as, for messages.
    """
    preprocessor = Preprocessor(units.anatomy, settings.processor, None, settings.model_kwargs, continues=True)
    try:
        batches, splitter = _batches_of(preprocessor, prompts, settings.batch_size)
        first_batch = next(batches)
    except DataError as error:
        raise DataError(f"In {name}=: {error}") from None
    if not first_batch.is_text:
        raise DataError(f"{name}= takes texts, chats or tokens, and these are images or other numbers.")
    with Processes().bar(None, name.capitalize(), shown=settings.progress, delay=SECONDS_BEFORE_BAR) as bar:
        for last_tokens in splitter.map(partial(_read_batch, units), chain([first_batch], batches)):
            yield last_tokens
            bar.update(len(last_tokens.batch))


def _batches_of(preprocessor: Preprocessor, prompts: Any, batch_size: int | None) -> tuple[Iterator[Batch], Splitter]:
    """Return the prompts' batches, and what runs those. Rows of tokens lose their padding, as a task's do."""
    if batch_size is not None:
        check_count("batch_size", batch_size)
    if isinstance(prompts, Tensor) or (isinstance(prompts, Mapping) and "input_ids" in prompts):
        prompts = PromptSet(parse_prompt_pairs(prompts, None))
    if not isinstance(prompts, PromptSet):
        batches = Batches(preprocessor, prompts, batch_size, default_size=_BATCH_SIZE)
        return iter(batches), batches.splitter
    splitter = Splitter(preprocessor, batch_size, _BATCH_SIZE)
    examples = [case.prompt for case in without_padding(prompts, preprocessor)]
    return map(preprocessor.batch, chunked(examples, splitter.size)), splitter


def _read_batch(units: UnitSet, batch: Batch) -> LastTokens:
    """Run one batch, and keep only each prompt's last token."""
    with float32_if_possible(units.anatomy, batch.part(slice(0, 1))):
        activations = units.read(batch)
    return LastTokens(batch, [to_float64(layout.select(tensor, -1)).cpu() for tensor, layout in activations])


def mean_at_last_token(units: UnitSet, prompts: Any, name: str, settings: RunSettings) -> list[Float[Tensor, " entry"]]:
    """Return each group's mean value at the prompts' last tokens. The arguments are those of `read_last_tokens`."""
    sums: list[Any] = [0] * len(units.groups)
    count = 0
    for batch, values in read_last_tokens(units, prompts, name, settings):
        sums = [total + group_values.sum(dim=0) for total, group_values in zip(sums, values, strict=True)]
        count += len(batch)
    return [total / count for total in sums]
