"""One process's part of an extraction: running the model on its examples, and writing their shards.

The examples are cut into slots of `shard_size`, which the processes take in turn. A shard ends with its slot, or
earlier if it is full or meets a shard that is already finished. One shard is written while the next is computed.
"""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from lch_lens.data.batching import Preprocessor, Splitter, chunked
from lch_lens.data.distributed import Processes
from lch_lens.data.example import Example, Source
from lch_lens.data.rows import RowMaker, Rows
from lch_lens.data.same_rows import machine_of
from lch_lens.engine.batch import Batch
from lch_lens.errors import CentroidError, DataError
from lch_lens.store.store_format import Manifest, Shard, ShardWriter

SHARD_BYTES = 2**24
"""The size at which a shard is full. Writing one holds several copies of it, so more would show in the peak memory."""

_SAMPLE_SIZE = 64
"""The most entries of a centroid that the manifest keeps as its sample."""


class _IndexedExample(NamedTuple):
    """An example that is still to be extracted."""

    data_index: int
    """The example's index in the whole data."""
    example: Example


class ExtractedPart(NamedTuple):
    """What one forward pass gave."""

    batch: Batch
    rows: Rows
    """On the CPU, in the store's dtype."""


class _RemainingWork:
    """The examples that fall to this process, and that no finished shard holds."""

    def __init__(self, source: Source, finished: Sequence[Shard], shard_size: int, processes: Processes) -> None:
        self._source = source
        self._finished = finished
        self._finished_starts = [shard.first for shard in finished]
        self._shard_size = shard_size
        self._processes = processes
        self.n_examples_read = 0
        """How many examples have been read, other processes' included. At the end it is the length of the data."""

    def stretches(self) -> Iterator[Iterator[_IndexedExample]]:
        """Yield this process's remaining examples in consecutive runs of at most `shard_size`, to make shards of."""
        for _, stretch in groupby(self._examples(), key=self._stretch_key):
            yield stretch

    def _examples(self) -> Iterator[_IndexedExample]:
        """Yield this process's unfinished examples. The processes take `shard_size` at a time, in turn."""
        for index, example in enumerate(self._source.read()):
            self.n_examples_read = index + 1
            slot = index // self._shard_size
            is_ours = slot % self._processes.world == self._processes.rank
            if is_ours and not self._is_finished(index):
                yield _IndexedExample(index, example)

    def _is_finished(self, index: int) -> bool:
        """Return whether a finished shard already holds the example at an index."""
        n_started = bisect_right(self._finished_starts, index)
        return n_started > 0 and index < self._finished[n_started - 1].end

    def _stretch_key(self, item: _IndexedExample) -> tuple[int, int]:
        """Return a key that is equal for examples that may go in one shard: one slot, with no finished shard between.

        A slot is the `shard_size` consecutive examples that one process takes at a time.
        """
        slot = item.data_index // self._shard_size
        n_finished_before = bisect_right(self._finished_starts, item.data_index)
        return slot, n_finished_before


class Extractor:
    """Computes rows in the form in which a store holds them, and writes them to shards.

    Args:
        preprocessor: Turns examples into batches.
        maker: Turns a batch into rows.
        dtype: The dtype that rows are stored in.
        batch_size: Examples in a forward pass, if the user chose that.
    """

    def __init__(self, preprocessor: Preprocessor, maker: RowMaker, dtype: torch.dtype, batch_size: int | None) -> None:
        self.preprocessor = preprocessor
        self.anatomy = preprocessor.anatomy
        self.dtype = dtype
        self._splitter = Splitter(preprocessor, batch_size)
        self.batch_size = self._splitter.size
        self.machine = machine_of(self.anatomy)
        self._maker = maker
        self._row_widths: list[int] | None = None

    def sample_first_example(self, source: Source) -> list[list[float]]:
        """Return a few entries of each span's mean centroid on the first example, by which resuming detects changes.

        Running one example also brings out most mistakes in a call before anything is written.
        """
        first_example = next(source.read(), None)
        if first_example is None:
            raise DataError("The data is empty. Pass at least one text, image or example.")
        samples = []
        for centroids in next(self.parts([first_example], 0)).rows.centroids:
            mean = centroids.cpu().double().mean(dim=0)
            stride = math.ceil(len(mean) / _SAMPLE_SIZE)
            samples.append([float(f"{value:.5g}") for value in mean[::stride]])
        return samples

    def parts(self, examples: Sequence[Example], first: int) -> Iterator[ExtractedPart]:
        """Yield a batch's rows, in as many passes as they need. `first` is the index of its first example."""
        whole = self.preprocessor.batch(examples, first)
        return self._splitter.map(lambda batch: ExtractedPart(batch, self.rows(batch)), [whole])

    def rows(self, batch: Batch) -> Rows:
        """Run one pass, and return its rows on the CPU, in the store's dtype."""
        rows = self._maker(batch)
        self._require_same_widths(rows, batch.examples[0])

        def to_stored(tensor: Float[Tensor, "row d"]) -> Float[Tensor, "row d"]:
            """Return rows on the CPU in the store's dtype, and name the example if one overflows that dtype."""
            tensor = tensor.to(self.dtype)
            # The extremes show any infinity or NaN, without a mask as large as the tensor.
            if not torch.stack(tensor.aminmax()).isfinite().all():
                is_finite = tensor.isfinite().all(dim=1)
                culprit = batch.examples[int(rows.example[~is_finite][0]) - batch.first]
                raise CentroidError(
                    f"The rows of {culprit.name} aren't finite in {self.dtype}. Use a wider store_dtype."
                )
            return tensor.cpu()

        return Rows(
            [to_stored(tensor) for tensor in rows.centroids],
            [to_stored(tensor) for tensor in rows.activations],
            rows.example.cpu(),
            rows.position.cpu(),
            rows.token.cpu(),
        )

    def _require_same_widths(self, rows: Rows, first_example: Example) -> None:
        """Refuse a batch whose rows differ in width from earlier batches', since a span is stored as one matrix."""
        widths = [tensor.shape[1] for tensor in (*rows.centroids, *rows.activations)]
        if self._row_widths is None:
            self._row_widths = widths
        if widths != self._row_widths:
            raise DataError(
                f"The rows of {first_example.name} have {widths} values, and earlier ones {self._row_widths}. "
                "Give every example one shape, or choose a span with a vector for each token."
            )

    def write_missing_shards(
        self,
        folder: Path,
        source: Source,
        manifest: Manifest,
        finished: Sequence[Shard],
        processes: Processes,
        *,
        progress: bool,
    ) -> int:
        """Extract this process's part of the examples that the `finished` shards lack. Return the data's length."""
        work = _RemainingWork(source, finished, manifest.shard_size, processes)
        n_finished = sum(shard.examples for shard in finished)
        bar = processes.bar(source.length, "Extract", shown=progress, initial=n_finished)
        last_write: Future[None] | None = None
        with ThreadPoolExecutor(1) as writing_thread, bar:
            for stretch in work.stretches():
                for shard in self._fill_shards(stretch, on_batch=partial(processes.advance, bar)):
                    if last_write is not None:
                        last_write.result()  # This raises its error, and keeps shards from queueing up in memory.
                    last_write = writing_thread.submit(shard.write, folder, manifest.id)
                    del shard  # Its memory is then freed as soon as it is written.
            if last_write is not None:
                last_write.result()
        return work.n_examples_read

    def _fill_shards(
        self, stretch: Iterable[_IndexedExample], on_batch: Callable[[int], None]
    ) -> Iterator[ShardWriter]:
        """Run the model on consecutive examples, and yield their shards, closed and ready to be written.

        `on_batch` is called with the number of examples after each batch.
        """
        shard = None
        for items in chunked(stretch, self.batch_size):
            for batch, rows in self.parts([item.example for item in items], items[0].data_index):
                if shard is None:
                    shard = ShardWriter(batch.first, len(batch), self.machine)
                shard.add(batch.examples, rows)
                del rows  # The shard has them now, and frees them once it is written.
                on_batch(len(batch))
                if shard.n_bytes >= SHARD_BYTES:
                    shard.close()
                    yield shard
                    shard = None
        if shard is not None:
            shard.close()
            yield shard
