"""`extract`.

The examples are cut into runs of `shard_size`, which the processes take in turn. A shard ends with its run, or
when it is full. What is done is read off the shards on disk, so any number of processes can resume any job.
"""

from __future__ import annotations

import math
import os
import uuid
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lch_lens.calls import public
from lch_lens.data.batching import BATCH_SIZE, Preprocessor, chunked
from lch_lens.data.distributed import Processes, joined
from lch_lens.data.example import Example, Source
from lch_lens.data.locking import locked, read_only
from lch_lens.data.packing import packed
from lch_lens.data.rows import RowMaker, Rows, Tokens
from lch_lens.data.same_rows import machine_of
from lch_lens.data.sources import Data, open_data
from lch_lens.engine.batch import described_arguments
from lch_lens.engine.centroids.readout import Readout, described
from lch_lens.engine.positions import EndPos, plain
from lch_lens.errors import CentroidError, DataError, check_choice, check_count
from lch_lens.identity.behaviour import changed_by_hooks
from lch_lens.identity.same_model import model_entry
from lch_lens.models import anatomy_of
from lch_lens.models.pretrained.tokens import bos_of
from lch_lens.spans import Span, to_fields
from lch_lens.store.reader import CentroidStore
from lch_lens.store.resuming import (
    OtherExtraction,
    begun,
    reopen,
    require_same,
    require_same_examples,
    require_same_rows,
)
from lch_lens.store.store_format import SET_ASIDE, Manifest, Shard, ShardWriter, whole_shards

SHARD_BYTES = 2**24
"""Writing a shard holds several copies of it, so a larger one shows in the peak memory."""
_DTYPES = ("float64", "float32", "bfloat16", "float16")


@public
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
        model: A bridge, a `HookedTransformer`, a `HookedViT`, or any torch module.
        data: A file, a folder, a dataset or its name, a list, or what `open_data` returns.
        spans: One span or several.
        out: The store's folder.
        tokens: Which tokens get a row: "all", "last", "cls" or "patches". Padding never does.
        activations: Also store each span's end tensor at those tokens, from the same pass.
        readout: One vector for every token, or a function from the span's end to one number for each example.
        end_pos: The end positions that are summed, or "own" for each position's own. Left out: all but padding.
        store_dtype: Left out: the model's.
        batch_size: Examples in a forward pass. Left out: 16.
        shard_size: The most examples in a shard, and the share that a process takes at a time.
        processor: The tokenizer or image processor, if not the model's own.
        max_tokens: Cut texts to this length. Left out: a text beyond the model's context is refused.
        pack: Put the texts end to end, in contexts of this many tokens. Those are then the store's examples, and its
            `documents` and `document_positions` say where each token came from.
        overwrite: Empty a store that is already there, unless it is this very extraction's and unfinished.
        progress: Whether to show a progress bar.
        distributed: Under `torchrun`, share the work. Every process must then make this call.
        **model_kwargs: `prepend_bos`, and other arguments of the model's forward pass.

    Returns:
        The finished store.

    Example:
        >>> store = lch.extract(model, "texts.txt", lch.Span.mlp(6), "store")
        >>> store[:10]
    """
    for name, value in {"batch_size": batch_size, "shard_size": shard_size}.items():
        check_count(name, 1 if value is None else value)
    anatomy, source, folder = anatomy_of(model), open_data(data, allow_empty=pack is not None), Path(out).expanduser()
    if source.once:
        raise DataError("Resuming reads the data again, and an iterator can be read once. Pass a list or a dataset.")
    dtype = str(store_dtype or anatomy.like.dtype).removeprefix("torch.")
    check_choice("store_dtype", dtype, _DTYPES)
    maker = RowMaker(anatomy, spans, tokens, readout, end_pos, activations)
    work = _Work(
        Preprocessor(anatomy, processor, max_tokens, model_kwargs),
        maker,
        getattr(torch, dtype),
        folder,
        batch_size or BATCH_SIZE,
    )
    if pack is not None:
        check_choice("With pack=, tokens=", tokens, ("all",))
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
        "model_kwargs": described_arguments(model_kwargs),
    }

    def describe() -> Manifest:
        known = {"length": source.length, "digest": source.identity()}
        size, sample = shard_size or _shard_size(source.length, work.batch_size), work.sample(source)
        first = work.preprocessor.batch([next(source.read())])
        made_by = model_entry(anatomy, first.input[0], changed_by_hooks(anatomy, first))
        made_by |= {"bos_token_id": bos_of(anatomy.model, work.preprocessor.known_tokenizer)}
        return Manifest(made_by, settings, known, source.classes, size, sample, id=uuid.uuid4().hex)

    with joined(distributed) as processes, ExitStack() as stack:
        wanted = processes.first(describe)
        can_write = stack.enter_context(locked(folder, processes))
        manifest, done = _start(folder, wanted, source, work, processes, overwrite=overwrite)
        if manifest.shards != done:
            if not can_write:
                raise read_only(folder)
            manifest.shards = None
            processes.first(lambda: reopen(folder, manifest, done, afresh=manifest is wanted))
            try:
                count = work.run(source, manifest, done, processes, progress)
            except DataError:
                # The data is about to be corrected, so from here on only the finished shards must match it.
                replace(manifest, data=None).write(folder)
                raise
            counts = processes.gather(count)
            processes.first(lambda: _finish(folder, manifest, counts))
        return CentroidStore(folder)


def _start(
    folder: Path, wanted: Manifest, source: Source, work: _Work, processes: Processes, *, overwrite: bool
) -> tuple[Manifest, list[Shard]]:
    """Return the manifest to go on with, and the shards that are done. Even with `overwrite`, an unfinished store of
    this very extraction is resumed, so that a command which was killed can be given again as it was."""
    if (found := processes.first(partial(begun, folder, overwrite=overwrite))) is None:
        return wanted, []
    try:
        processes.first(partial(require_same, folder, found, wanted, work.preprocessor.anatomy))
        done = processes.first(partial(whole_shards, folder, found, verify=True))
        total = None if found.shards is None or processes.rank else found.shards[-1].end
        processes.together(
            partial(require_same_examples, folder, source, done[processes.rank :: processes.world], total)
        )
        dtype = min(work.dtype, work.preprocessor.anatomy.like.dtype, key=lambda each: each.itemsize)
        processes.first(
            partial(require_same_rows, folder, source, done, work.centroids, work.machine, dtype, work.batch_size)
        )
    except OtherExtraction:
        if overwrite:
            return wanted, []
        raise
    return replace(wanted, shard_size=found.shard_size, shards=found.shards, id=found.id), done


def _shard_size(length: int | None, batch_size: int) -> int:
    """Return a size that gives small data several runs to share out, and large data not too many files."""
    size = 1024 if length is None else max(min(1024, length / 16), length / 4096)
    return batch_size * math.ceil(size / batch_size)


def _finish(folder: Path, manifest: Manifest, counts: list[int]) -> None:
    shards = whole_shards(folder, manifest)
    edges = [0, *(edge for shard in shards for edge in (shard.first, shard.end)), counts[0]]
    if len(set(counts)) > 1 or any(a != b for a, b in list(pairwise(edges))[::2]):
        raise DataError(
            f"The shards in {folder} don't hold each example once. Every process needs the same data and that one "
            "shared folder. Start again with overwrite=True (--overwrite)."
        )
    replace(manifest, shards=shards).write(folder)
    for path in folder.glob(f".*{SET_ASIDE}"):
        path.unlink()


class _Work:
    """One process's forward passes, and the writing of their rows."""

    def __init__(
        self, preprocessor: Preprocessor, maker: RowMaker, dtype: torch.dtype, folder: Path, batch_size: int
    ) -> None:
        self.batch_size, self.machine = batch_size, machine_of(preprocessor.anatomy)
        self.preprocessor, self.maker, self.dtype, self.folder = preprocessor, maker, dtype, folder
        self._widths: list[int] | None = None

    def sample(self, source: Source) -> list[list[float]]:
        """Run the first example, which also meets most mistakes before anything is written."""
        if (first := next(source.read(), None)) is None:
            raise DataError("The data is empty. Pass at least one text, image or example.")
        rows = self._rows([first], 0)
        means = [tensor.cpu().double().mean(dim=0) for tensor in rows.centroids]
        return [[float(f"{value:.5g}") for value in mean[:: math.ceil(len(mean) / 64)]] for mean in means]

    def centroids(self, examples: Sequence[Example], first: int) -> list[Tensor]:
        """Return the centroids of some examples, as they are stored."""
        return self._rows(examples, first).centroids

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

    def run(self, source: Source, manifest: Manifest, done: list[Shard], processes: Processes, progress: bool) -> int:
        """Write this process's share of the examples that `done` lacks. Return how many examples there are."""
        count, starts, size = 0, [shard.first for shard in done], manifest.shard_size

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
                for shard in self._shards(stretch, lambda n: processes.advance(bar, n)):
                    if pending:  # One shard is written while the next is computed.
                        pending.pop().result()
                    pending.append(writer.submit(shard.write, self.folder, manifest.id))
                    del shard
            for future in pending:
                future.result()
        return count

    def _shards(self, stretch: Iterator[tuple[int, Example]], tick: Any) -> Iterator[ShardWriter]:
        shard = None
        for chunk in chunked(stretch, self.batch_size):
            first, examples = chunk[0][0], [example for _, example in chunk]
            shard = shard or ShardWriter(first, {"size": len(examples), "machine": self.machine})
            shard.add(examples, self._rows(examples, first))
            tick(len(examples))
            if shard.n_bytes >= SHARD_BYTES:
                shard.close()
                yield shard
                shard = None
        if shard is not None:
            shard.close()
            yield shard
