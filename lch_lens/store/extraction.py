"""`extract`.

The examples are cut into runs of `shard_size`, which the processes take in turn. A shard ends with its run, or
when it is full. What is done is read off the shards on disk, so any number of processes can resume any job.
"""

from __future__ import annotations

import math
import os
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lch_lens.data.batches import BATCH_SIZE, Preprocessor, chunked
from lch_lens.data.distributed import Processes, joined
from lch_lens.data.example import Example, Source
from lch_lens.data.packing import packed
from lch_lens.data.rows import RowMaker, Rows, Tokens
from lch_lens.data.sources import Data, open_data
from lch_lens.engine.layout import EndPos, plain
from lch_lens.engine.readout import Readout, described
from lch_lens.errors import CentroidError, DataError, check_choice, check_count
from lch_lens.models import anatomy_of
from lch_lens.models.identity import identity_of
from lch_lens.models.preprocessing import bos_of, context_of
from lch_lens.spans import Span, to_fields
from lch_lens.store.layout import MANIFEST, Manifest, Shard, shard_tensors, whole_shards, write_shard
from lch_lens.store.reader import CentroidStore
from lch_lens.store.resuming import claim, reopen, require_same_examples

SHARD_BYTES = 2**24
"""Writing a shard holds several copies of it, so a larger one shows in the peak memory."""
_DTYPES = ("float64", "float32", "bfloat16", "float16")


def extract(
    model: nn.Module,
    data: Data,
    spans: Span | Sequence[Span],
    out: str | os.PathLike[str],
    *,
    tokens: Tokens = "all",
    activations: bool = False,
    readout: Readout = None,
    end_pos: EndPos = None,
    store_dtype: torch.dtype | str | None = None,
    batch_size: int | None = None,
    shard_size: int | None = None,
    processor: Any = None,
    max_tokens: int | None = None,
    pack: int | None = None,
    overwrite: bool = False,
    progress: bool = True,
    distributed: bool = True,
    **model_kwargs: Any,
) -> CentroidStore:
    """Write the centroids of a dataset to a store, or finish a store that the same call began.

    Args:
        data: A file, a folder, a dataset or its name, a list, or what `open_data` returns.
        tokens: Which tokens get a row: "all", "last", "cls" or "patches". Padding never does.
        activations: Also store each span's end tensor at those tokens, from the same pass.
        readout: A vector or a function, as in `run_with_centroid_cache`; so is `end_pos`.
        store_dtype: Left out: the model's.
        batch_size: Examples in a forward pass. Left out: 16.
        shard_size: The most examples in a shard, and the share that a process takes at a time.
        processor: The tokenizer or image processor, if not the model's own.
        max_tokens: Cut texts to this length. Left out: a text beyond the model's context is refused.
        pack: Put the texts end to end, in contexts of this many tokens. Those are then the store's examples, and its
            `documents` and `document_positions` say where each token came from.
        overwrite: Empty a store that is already there.
        distributed: Under `torchrun`, share the work. Every process must then make this call.
    """
    for name, value in {"batch_size": batch_size, "shard_size": shard_size}.items():
        check_count(name, 1 if value is None else value)
    anatomy, source, folder = anatomy_of(model), open_data(data, allow_empty=pack is not None), Path(out).expanduser()
    if source.once:
        raise DataError("Resuming reads the data again, and an iterator can be read once. Pass a list or a dataset.")
    identity = identity_of(anatomy)
    dtype = str(store_dtype or identity["dtype"]).removeprefix("torch.")
    check_choice("store_dtype", dtype, _DTYPES)
    maker = RowMaker(anatomy, spans, tokens, readout, end_pos, activations)
    work = _Work(Preprocessor(anatomy, processor, max_tokens, model_kwargs), maker, getattr(torch, dtype), folder)
    if pack is not None:
        check_choice("With pack, tokens", tokens, ("all",))
        source = packed(source, work.preprocessor, pack)
    settings = {
        "spans": [to_fields(span) for span in maker.spans],
        "tokens": tokens,
        "activations": bool(activations),
        "readout": described(maker.readout),
        "end_pos": plain(end_pos),
        "dtype": dtype,
        "max_tokens": max_tokens,
        "pack": pack,
        "model_kwargs": {name: repr(value) for name, value in model_kwargs.items()},
    }
    with joined(distributed) as processes:

        def begin() -> tuple[Manifest, list[Shard], int | None]:
            known = {"length": source.length, "digest": source.identity()}
            size = shard_size or _shard_size(source.length, batch_size or BATCH_SIZE)
            sample = work.sample(source)
            made_by = identity | {"bos_token_id": bos_of(anatomy.model, work.preprocessor.known_tokenizer)}
            wanted = Manifest(made_by, settings, known, source.classes, size, sample)
            found = claim(folder, wanted, overwrite=overwrite, context=context_of(model))
            total = None if found.shards is None else found.shards[-1].end
            return replace(wanted, shard_size=found.shard_size, shards=found.shards), whole_shards(folder), total

        manifest, done, total = processes.first(begin)
        if not (folder / MANIFEST).exists():
            raise DataError(
                f"Process {processes.rank} doesn't see {folder}. Every machine needs that one shared folder."
            )
        share = done[processes.rank :: processes.world]
        processes.together(lambda: require_same_examples(folder, source, share, None if processes.rank else total))
        if manifest.shards != done:
            manifest.shards = None
            processes.first(lambda: reopen(folder, manifest, done))
            try:
                count = work.run(source, manifest.shard_size, batch_size or BATCH_SIZE, done, processes, progress)
            except DataError:
                # The data is about to be corrected, so from here on only the finished shards must match it.
                replace(manifest, data=None).write(folder)
                raise
            counts = processes.gather(count)
            processes.first(lambda: _finish(folder, manifest, counts))
    return CentroidStore(folder)


def _shard_size(length: int | None, batch_size: int) -> int:
    """Return a size that gives small data several runs to share out, and large data not too many files."""
    size = 1024 if length is None else max(min(1024, length / 16), length / 4096)
    return batch_size * math.ceil(size / batch_size)


def _finish(folder: Path, manifest: Manifest, counts: list[int]) -> None:
    shards = whole_shards(folder)
    edges = [0, *(edge for shard in shards for edge in (shard.first, shard.end)), counts[0]]
    if len(set(counts)) > 1 or any(a != b for a, b in list(pairwise(edges))[::2]):
        raise DataError(
            f"The shards in {folder} don't hold each example once. Every process needs the same data and that one "
            "shared folder, and no other job may write to it. Start again with overwrite=True (--overwrite)."
        )
    replace(manifest, shards=shards).write(folder)


class _Work:
    """One process's forward passes, and the writing of their rows."""

    def __init__(self, preprocessor: Preprocessor, maker: RowMaker, dtype: torch.dtype, folder: Path) -> None:
        self.preprocessor, self.maker, self.dtype, self.folder = preprocessor, maker, dtype, folder
        self._widths: list[int] | None = None

    def sample(self, source: Source) -> list[list[float]]:
        """Run the first example, which also meets most mistakes before anything is written."""
        if (first := next(source.read(), None)) is None:
            raise DataError("The data is empty. Pass at least one text, image or example.")
        rows = self._rows([first], 0)
        means = [tensor.cpu().double().mean(dim=0) for tensor in rows.centroids]
        return [[float(f"{value:.5g}") for value in mean[:: math.ceil(len(mean) / 64)]] for mean in means]

    def _rows(self, examples: Sequence[Example], first: int) -> Rows:
        rows = self.maker(self.preprocessor.batch(examples, first))
        widths = [tensor.shape[1] for tensor in (*rows.centroids, *rows.activations)]
        self._widths = self._widths or widths
        if widths != self._widths:
            raise DataError(
                f"The rows of {examples[0].name} have {widths} values, and earlier ones {self._widths}. "
                "Give every example one shape, or choose a span with a vector for each token."
            )

        def stored(tensor: Tensor) -> Tensor:
            tensor = tensor.to(self.dtype)
            if not torch.stack(tensor.aminmax()).isfinite().all():
                culprit = examples[int(rows.example[~tensor.isfinite().all(dim=1)][0]) - first]
                raise CentroidError(
                    f"The rows of {culprit.name} aren't finite in {self.dtype}. Use a wider store_dtype."
                )
            return tensor.cpu()

        places = (tensor.cpu() for tensor in (rows.example, rows.position, rows.token))
        return Rows(list(map(stored, rows.centroids)), list(map(stored, rows.activations)), *places)

    def run(
        self, source: Source, size: int, batch_size: int, done: list[Shard], processes: Processes, progress: bool
    ) -> int:
        """Write this process's share of the examples that `done` lacks. Return how many examples there are."""
        count, starts = 0, [shard.first for shard in done]

        def todo() -> Iterator[tuple[int, Example]]:
            nonlocal count
            for index, example in enumerate(source.read()):
                count, before = index + 1, bisect_right(starts, index)
                if index // size % processes.world == processes.rank and not (before and index < done[before - 1].end):
                    yield index, example

        # Examples are of one stretch if they share a run, and no finished shard lies between them.
        stretches = groupby(todo(), lambda item: (item[0] // size, bisect_right(starts, item[0])))
        pending: list[Future[None]] = []
        bar = processes.bar(source.length, "Extract", shown=progress, initial=sum(shard.examples for shard in done))
        with ThreadPoolExecutor(1) as writer, bar:
            for _, stretch in stretches:
                for shard in self._shards(stretch, batch_size, lambda n: processes.advance(bar, n)):
                    if pending:  # One shard is written while the next is computed.
                        pending.pop().result()
                    pending.append(writer.submit(write_shard, self.folder, *shard))
                    del shard
            for future in pending:
                future.result()
        return count

    def _shards(
        self, stretch: Iterator[tuple[int, Example]], batch_size: int, tick: Any
    ) -> Iterator[tuple[int, list[Example], dict[str, Tensor]]]:
        examples: list[Example] = []
        parts: list[Rows] = []
        for chunk in chunked(stretch, batch_size):
            batch, end = [example for _, example in chunk], chunk[-1][0] + 1
            parts.append(self._rows(batch, chunk[0][0]))
            examples += batch
            tick(len(batch))
            if sum(t.nbytes for part in parts for t in (*part.centroids, *part.activations)) >= SHARD_BYTES:
                yield end - len(examples), examples, shard_tensors(parts, examples)
                examples, parts = [], []
        if examples:
            yield end - len(examples), examples, shard_tensors(parts, examples)
