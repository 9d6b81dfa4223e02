"""`extract`: writing a dataset's centroids to a store.

The first process describes the extraction in a manifest, and compares that with whatever the folder holds
(`resuming.py`). Every process then writes its part of the missing shards (`extractor.py`). Lastly the first process
lists the shards in the manifest, which marks the store as finished. What is done is read off the shards on disk, so any
number of processes can resume any job.
"""

from __future__ import annotations

import math
import os
import uuid
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lch_lens.calls import public
from lch_lens.data.batching import Preprocessor
from lch_lens.data.distributed import Processes, join_processes
from lch_lens.data.example import Source
from lch_lens.data.locking import lock_folder, read_only_error
from lch_lens.data.packing import pack_documents
from lch_lens.data.rows import RowMaker, Tokens
from lch_lens.data.sources import Data, open_data
from lch_lens.engine.batch import describe_arguments
from lch_lens.engine.centroids.readout import Readout, describe_readout
from lch_lens.engine.positions import EndPos, to_json_value
from lch_lens.errors import DataError, check_choice, check_count
from lch_lens.identity.behaviour import find_input_changed_by_hooks
from lch_lens.identity.model_entries import model_entry
from lch_lens.models import anatomy_of
from lch_lens.models.pretrained.tokens import bos_of
from lch_lens.spans import Span, span_to_fields
from lch_lens.store.extractor import Extractor
from lch_lens.store.reader import CentroidStore
from lch_lens.store.resuming import StartingPoint, find_starting_point, prepare_folder, resumed_template_day
from lch_lens.store.store_format import SET_ASIDE, Manifest, finished_shards

_STORE_DTYPES = ("float64", "float32", "bfloat16", "float16")

_USUAL_SHARD_SIZE = 1024
_MIN_SHARDS = 16
_MAX_SHARDS = 4096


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
        activations: Also store each span's output at those tokens, from the same pass.
        readout: The `v` of `Jᵀv`: one vector for every token, or a function from the span's end to one number for each
            example. Defaults to all ones.
        end_pos: The end positions that are summed, or "own" for each token's own centroid. Defaults to all but padding.
        store_dtype: The dtype that rows are stored in. Defaults to the model's.
        batch_size: Examples in a forward pass. Defaults to 16, or fewer if they are long or don't fit.
        shard_size: The most examples in a shard, which is also how many a process takes at a time. Defaults to about
            1,024: fewer for small data, and more for very large data.
        processor: The tokenizer or image processor. Defaults to the model's.
        max_tokens: Cut texts to this length. By default, a text beyond the model's context is refused.
        pack: Put the texts end to end, in contexts of this many tokens. The contexts are then the store's examples, and
            its `documents` and `document_positions` say where each token came from.
        overwrite: Empty a store that is already in `out`. An unfinished store of this very call is still resumed.
        progress: Whether to show a progress bar.
        distributed: Under `torchrun`, share the work. Every process must then make this call.
        **model_kwargs: `prepend_bos`, `template_options`, and other arguments of the model's forward pass.

    Returns:
        The finished store.

    Example:
        >>> store = lch.extract(model, "texts.txt", lch.Span.mlp(6), "store")
        >>> store[:10]
    """
    if batch_size is not None:
        check_count("batch_size", batch_size)
    if shard_size is not None:
        check_count("shard_size", shard_size)
    anatomy = anatomy_of(model)
    source = open_data(data, allow_empty=pack is not None)
    folder = Path(out).expanduser()
    if source.is_single_use:
        raise DataError("Resuming reads the data again, and an iterator can be read once. Pass a list or a dataset.")
    dtype_name = str(store_dtype or anatomy.activation_template.dtype).removeprefix("torch.")
    check_choice("store_dtype", dtype_name, _STORE_DTYPES)
    maker = RowMaker(anatomy, spans, tokens, readout, end_pos, activations)
    preprocessor = Preprocessor(anatomy, processor, max_tokens, model_kwargs)
    extractor = Extractor(preprocessor, maker, getattr(torch, dtype_name), batch_size)
    earlier_day = partial(resumed_template_day, folder, overwrite=overwrite)
    template_settings = preprocessor.template_settings(source, earlier_day)
    if pack is not None:
        check_choice("With pack=, tokens=", tokens, ("all",))
        source = pack_documents(source, preprocessor, pack)
    settings = {
        "spans": [span_to_fields(span) for span in maker.spans],
        "tokens": tokens,
        "activations": bool(activations),
        "readout": describe_readout(maker.readout),
        "end_pos": to_json_value(end_pos),
        "dtype": dtype_name,
        "max_tokens": max_tokens,
        "pack": pack,
        "model_kwargs": describe_arguments(model_kwargs),
        **template_settings,
    }

    with join_processes(distributed) as processes:
        requested = processes.run_in_first(partial(_new_manifest, source, extractor, settings, shard_size))
        with lock_folder(folder, processes) as can_write:
            start = find_starting_point(folder, requested, source, extractor, processes, overwrite=overwrite)
            if not start.is_complete:
                if not can_write:
                    raise read_only_error(folder)
                _complete_store(folder, start, source, extractor, processes, progress=progress)
            return CentroidStore(folder)


def _new_manifest(source: Source, extractor: Extractor, settings: dict[str, Any], shard_size: int | None) -> Manifest:
    """Return the manifest of a new, unfinished store. The model is run on the first example, to record what it does."""
    data_entry = {"length": source.length, "digest": source.quick_digest()}
    sample = extractor.sample_first_example(source)
    anatomy = extractor.anatomy
    first_batch = extractor.preprocessor.batch([next(source.read())])
    entry = model_entry(anatomy, first_batch.input[0], find_input_changed_by_hooks(anatomy, first_batch))
    bos_token_id = bos_of(anatomy.model, extractor.preprocessor.known_tokenizer)
    return Manifest(
        model=entry | {"bos_token_id": bos_token_id},
        settings=settings,
        data=data_entry,
        classes=source.classes,
        shard_size=shard_size or _default_shard_size(source.length, extractor.batch_size),
        sample=sample,
        id=uuid.uuid4().hex,
    )


def _default_shard_size(n_examples: int | None, batch_size: int) -> int:
    """Return how many examples a shard should hold, as a whole number of batches.

    Small data gets smaller shards, so that several processes have work. Large data gets larger ones, for fewer files.
    """
    size: float = _USUAL_SHARD_SIZE
    if n_examples is not None:
        size = min(size, n_examples / _MIN_SHARDS)
        size = max(size, n_examples / _MAX_SHARDS)
    return batch_size * math.ceil(size / batch_size)


def _complete_store(
    folder: Path, start: StartingPoint, source: Source, extractor: Extractor, processes: Processes, *, progress: bool
) -> None:
    """Write the shards that the store lacks, together with the other processes, and then mark it as finished."""
    processes.run_in_first(partial(prepare_folder, folder, start))
    unfinished = replace(start.manifest, shards=None)
    try:
        n_examples = extractor.write_missing_shards(
            folder, source, unfinished, start.finished, processes, progress=progress
        )
    except DataError:
        # The user is about to correct the data, so from here on only the finished shards must match it.
        replace(unfinished, data=None).write(folder)
        raise
    data_lengths = processes.gather(n_examples)
    processes.run_in_first(partial(_mark_finished, folder, unfinished, data_lengths))


def _mark_finished(folder: Path, manifest: Manifest, data_lengths: list[int]) -> None:
    """List the shards in the manifest, if they hold every example exactly once, and delete the shards they replaced.

    `data_lengths` has the number of examples that each process read.
    """
    shards = finished_shards(folder, manifest)
    # Each shard must start where the one before it ends, and the last must end with the data.
    starts = [shard.first for shard in shards] + [data_lengths[0]]
    expected_starts = [0] + [shard.end for shard in shards]
    if len(set(data_lengths)) > 1 or starts != expected_starts:
        raise DataError(
            f"The shards in {folder} don't hold each example once. Every process needs the same data and that one "
            "shared folder. Start again with overwrite=True (--overwrite)."
        )
    replace(manifest, shards=shards).write(folder)
    for path in folder.glob(f".*{SET_ASIDE}"):
        path.unlink()
