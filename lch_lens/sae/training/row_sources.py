"""Where training rows come from: a model that is run as they are needed, or a store.

Either source sets some whole examples aside for the closing report, leaves out the tokens that the SAE isn't to cover,
and gives its training rows in one fixed order. A *cursor* is a number that marks a point in that order, so that a
resumed run can go on from there.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice
from typing import NamedTuple, Protocol

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from lch_lens.data.batching import Preprocessor, Splitter, chunked
from lch_lens.data.distributed import Processes
from lch_lens.data.example import Example, Source
from lch_lens.data.packing import is_empty, split_document
from lch_lens.data.rows import RowMaker, Rows
from lch_lens.errors import DataError
from lch_lens.latents.coverage import Coverage
from lch_lens.sae.bos_rows import non_bos_mask
from lch_lens.spans import Span
from lch_lens.store import CentroidStore
from lch_lens.store.matching import stored_rows, stored_rows_in_runs

_MAX_HELD_OUT_EXAMPLES = 4096


class RowChunk(NamedTuple):
    """Some consecutive training rows."""

    rows: Rows
    next_cursor: int
    """The cursor from which the source goes on after these rows."""


class RowSource(Protocol):
    """Rows, split by example into a training part and a held-out part."""

    coverage: Coverage
    """Which tokens give rows. It is all of them until the run has chosen."""

    def training(self, cursor: int, *, in_runs: bool = False) -> Iterator[RowChunk]:
        """Yield the training rows a few at a time, from `cursor` on: 0, or to resume, a chunk's `next_cursor`.

        With `in_runs`, a large store's rows come in another random order, which is quicker to read.
        """

    def held_out(self) -> Iterator[Rows]:
        """Yield the rows that are kept out of training for the closing report, a few at a time."""


def _count_held_out(n_examples: int, share: float) -> int:
    """Return how many examples to hold out: a share of them, but at most 4,096, and leaving one to train on."""
    if share and n_examples < 2:
        raise DataError("One example can't be both trained on and held out. Pass more, or held_out=0.")
    return min(math.ceil(share * n_examples), n_examples - 1, _MAX_HELD_OUT_EXAMPLES)


def _held_out_of_stream(share: float) -> set[int]:
    """Return the indices to hold out of data whose length is unknown: an even share of its first 4,096 examples."""
    if not share:
        return set()
    stride = max(2, round(1 / share))
    return set(range(1, _MAX_HELD_OUT_EXAMPLES, stride))


class _OrderedExample(NamedTuple):
    """An example, with its place in the order in which `ModelRows` reads the data."""

    cursor: int
    example: Example


class ModelRows:
    """A `RowSource` that runs the model. Its cursor counts examples, which are shuffled if the data can be indexed.

    In a job of several processes, they take batches in turn and exchange the rows. So each process gets the very rows
    that one process alone would make.

    Args:
        preprocessor: Turns examples into batches.
        maker: Turns a batch into rows.
        source: The examples.
        batch_size: Examples in a forward pass, if the user chose that.
        held_out: The share of examples to hold out.
        seed: Decides the examples' order, and which are held out.
    """

    def __init__(
        self,
        preprocessor: Preprocessor,
        maker: RowMaker,
        source: Source,
        batch_size: int | None,
        held_out: float,
        seed: int,
    ) -> None:
        self.preprocessor = preprocessor
        self.maker = maker
        self.source = source
        self.users_batch_size = batch_size
        self._splitter = Splitter(preprocessor, batch_size)
        self.batch_size = self._splitter.size
        """The examples in a chunk of rows. A chunk may take several passes, so cursors never depend on the memory."""
        self.processes = Processes()
        """The processes that share the forward passes."""
        self.coverage = Coverage()
        self.empty_examples: set[int] = set()
        """The cursors of the empty examples that were skipped. It is a set, so each counts once over all epochs."""
        self._shuffled_indices: Int[np.ndarray, " example"] | None = None
        if source.length is None:
            self._held_out_indices = _held_out_of_stream(held_out)
        else:
            self._shuffled_indices = np.random.default_rng([seed]).permutation(source.length)
            n_held_out = _count_held_out(source.length, held_out)
            self._held_out_indices = set(self._shuffled_indices[:n_held_out].tolist())

    def training(self, cursor: int, *, in_runs: bool = False) -> Iterator[RowChunk]:
        """Yield the training examples' rows batch by batch, skipping the first `cursor` examples to resume a run."""
        return self._row_chunks(self._examples(cursor, held_out=False))

    def held_out(self) -> Iterator[Rows]:
        """Yield the rows of the held-out examples, one batch of examples at a time."""
        return (chunk.rows for chunk in self._row_chunks(self._examples(0, held_out=True)))

    def held_out_examples(self) -> Iterator[Example]:
        """Yield the held-out examples that aren't empty, for the report to run the whole model on."""
        return (item.example for item in self._skip_empty(self._examples(0, held_out=True)))

    def with_activations(self) -> ModelRows:
        """Return a copy of this source whose rows also have the span's outputs, for fitting a decoder to those."""
        source = copy.copy(self)
        source.maker = self._maker_with_activations
        return source

    @cached_property
    def _maker_with_activations(self) -> RowMaker:
        """A maker whose rows also have the span's outputs. It leaves any warning to `maker`, which gives it once."""
        maker = self.maker
        return RowMaker(maker.anatomy, maker.spans, maker.tokens, maker.readout, maker.end_pos, True, warns=False)

    def _examples(self, cursor: int, *, held_out: bool) -> Iterator[_OrderedExample]:
        """Yield the held-out examples; or else the training ones, from place `cursor` in the order of reading."""
        example_at = self.source.example_at
        order = self._shuffled_indices
        if example_at is None or order is None:
            return self._examples_as_read(cursor, held_out=held_out)
        # The held-out examples come first in the shuffled order.
        n_held_out = len(self._held_out_indices)
        cursors = range(n_held_out) if held_out else range(max(cursor, n_held_out), len(order))
        return (_OrderedExample(place, example_at(int(order[place]))) for place in cursors)

    def _examples_as_read(self, cursor: int, *, held_out: bool) -> Iterator[_OrderedExample]:
        """Yield the held-out or the training examples of data that can't be indexed, skipping the first `cursor`."""
        stop = max(self._held_out_indices, default=-1) + 1 if held_out else None
        for index, example in islice(enumerate(self.source.read()), cursor, stop):
            is_held_out = index in self._held_out_indices
            if is_held_out == held_out:
                yield _OrderedExample(index, example)

    def _skip_empty(self, examples: Iterable[_OrderedExample]) -> Iterator[_OrderedExample]:
        """Yield the examples that aren't empty, and note the others in `empty_examples` for the closing warning."""
        for item in examples:
            if is_empty(item.example):
                self.empty_examples.add(item.cursor)
            else:
                yield item

    def _row_chunks(self, examples: Iterable[_OrderedExample]) -> Iterator[RowChunk]:
        """Yield some examples' rows batch by batch. The processes take turns at the batches, and each gets all rows."""
        device = self.preprocessor.anatomy.activation_template.device
        rank = self.processes.rank
        batches = chunked(self._skip_empty(examples), self.batch_size)
        for round_of_batches in chunked(batches, self.processes.world):
            # The last round may have fewer batches than there are processes.
            our_batch = round_of_batches[rank] if rank < len(round_of_batches) else []
            our_examples = [item.example for item in our_batch]
            rows_by_process = self.processes.run_in_all(partial(self._compute_rows, our_examples))
            for rows, batch in zip(rows_by_process, round_of_batches, strict=False):
                if rows is not None:
                    yield RowChunk(rows.to(device), next_cursor=batch[-1].cursor + 1)

    def _compute_rows(self, examples: list[Example]) -> Rows | None:
        """Run the model on some examples, and return their rows, or None if there are no examples.

        Where every token gets a row, a text beyond the model's context is split into pieces.
        """
        if self.maker.tokens == "all":
            examples = [piece for example in examples for piece in split_document(example, self.preprocessor)]
        batches = [self.preprocessor.batch(chunk) for chunk in chunked(examples, self.batch_size)]
        if batches:
            self.maker.warn_of_leak(batches[0])
        maker = self._maker_with_activations if "activations" in self.coverage.sink_limits else self.maker
        parts = [self.coverage.select(rows) for rows in self._splitter.map(maker, batches)]
        if not parts:
            return None
        rows = parts[0] if len(parts) == 1 else Rows.concatenate(parts)
        if not self.maker.activations:
            rows = replace(rows, activations=[])
        # Rows that are sent to other processes must not be tied to this process's GPU.
        return rows if self.processes.world == 1 else rows.to("cpu")


class StoreRows:
    """A `RowSource` that reads a store's rows in a random order. Its cursor counts rows.

    Args:
        store: The store.
        span: Which of its spans to read.
        held_out: The share of examples to hold out.
        seed: Decides the rows' order, and which examples are held out.
        activations: Whether to read the span's outputs too.
    """

    def __init__(self, store: CentroidStore, span: Span, held_out: float, seed: int, *, activations: bool) -> None:
        self._store = store
        self._seed = seed
        self._span = span
        self._activations = activations
        self.coverage = Coverage()
        generator = np.random.default_rng([seed])

        def shuffled_indices(mask: Bool[Tensor, " row"]) -> Int[Tensor, " chosen"]:
            """Return the indices of the rows that a mask chooses, in a random order."""
            return torch.from_numpy(generator.permutation(mask.nonzero()[:, 0].numpy()))

        n_examples = int(store.examples[-1]) + 1
        held_out_examples = generator.permutation(n_examples)[: _count_held_out(n_examples, held_out)]
        is_held_out = torch.isin(store.examples, torch.from_numpy(held_out_examples))
        is_used = non_bos_mask(store)
        self._training_indices = shuffled_indices(is_used & ~is_held_out)
        self._held_out_indices = shuffled_indices(is_used & is_held_out)

    @cached_property
    def _indices_in_runs(self) -> Int[Tensor, " row"]:
        """The training rows in a random order that is quick to read. If they fit in one window, any order is."""
        windows = self._store._windows(len(self._training_indices))
        if windows.count == 1:
            return self._training_indices
        generator = np.random.default_rng([self._seed, 0, 0, 2])  # No other draw of the run has this seed.
        order = windows.shuffled(lambda n: torch.from_numpy(generator.permutation(n)))
        return self._training_indices.sort().values[order]

    def training(self, cursor: int, *, in_runs: bool = False) -> Iterator[RowChunk]:
        """Yield the shuffled training rows a few thousand at a time, skipping the first `cursor`, as on resuming."""
        reads_activations = self._reads_activations
        if in_runs:
            chunks = stored_rows_in_runs(
                self._store, self._span, self._indices_in_runs, cursor, activations=reads_activations
            )
        else:
            chunks = stored_rows(
                self._store, [self._span], self._training_indices[cursor:], activations=reads_activations
            )
        for rows in chunks:
            cursor += len(rows.example)
            yield RowChunk(self._covered(rows), cursor)

    def held_out(self) -> Iterator[Rows]:
        """Yield the held-out rows, a few thousand at a time."""
        chunks = stored_rows(self._store, [self._span], self._held_out_indices, activations=self._reads_activations)
        return map(self._covered, chunks)

    def with_activations(self) -> StoreRows:
        """Return a copy of this source whose rows also have the span's outputs, which the store must hold."""
        source = copy.copy(self)
        source._activations = True
        return source

    @property
    def _reads_activations(self) -> bool:
        """Whether the span's outputs are read: to be trained on, or only to tell sinks by."""
        return self._activations or "activations" in self.coverage.sink_limits

    def _covered(self, rows: Rows) -> Rows:
        """Return the rows that the SAE covers, with activations only if they were asked for."""
        rows = self.coverage.select(rows)
        return rows if self._activations else replace(rows, activations=[])
