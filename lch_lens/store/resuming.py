"""Deciding whether an extraction starts afresh, resumes the store in its folder, or is refused.

A store is resumed only if the call would have written the same rows, since mixed rows would go unnoticed. The checks go
from cheap to costly: the manifest's model, settings and data; the hash of each finished shard's examples; and lastly
the first rows of the first and last shards, which are computed again.
"""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from jaxtyping import Float
from torch import Tensor

from lch_lens.data.distributed import Processes
from lch_lens.data.example import Source, digest
from lch_lens.data.same_rows import reproduces_rows
from lch_lens.errors import DataError
from lch_lens.files import PARTIAL_SUFFIX
from lch_lens.identity.model_entries import why_not_resumable
from lch_lens.models import Anatomy
from lch_lens.models.pretrained.preprocessing import context_of
from lch_lens.store.extractor import Extractor
from lch_lens.store.store_format import (
    FORMAT,
    MANIFEST,
    SET_ASIDE,
    SHARD_PATTERN,
    DamagedManifest,
    Manifest,
    Shard,
    finished_shards,
    open_shard,
)

_REMEDY = "Write to another folder, or start again with overwrite=True (--overwrite)."

# How far the manifest's sample may move, as a share of its length. Another device or batch rounds differently.
_SAMPLE_TOLERANCE = 1e-2
_HALF_PRECISION_SAMPLE_TOLERANCE = 0.15


class OtherExtraction(DataError):
    """A folder holds another extraction than the one that was asked for."""

    @classmethod
    def made_with(cls, folder: Path, difference: str) -> OtherExtraction:
        """Return the error for a store that was made with `difference`, a phrase such as "other data"."""
        return cls(f"The store {folder} was made with {difference}. {_REMEDY}")


@dataclass(frozen=True)
class StartingPoint:
    """What an extraction finds already done in its folder."""

    manifest: Manifest
    """The manifest to go on with."""
    finished: list[Shard]
    """The shards that needn't be computed again."""
    is_fresh: bool
    """Whether a new store is begun, so that any shards in the folder are to be deleted."""

    @property
    def is_complete(self) -> bool:
        """Whether the store was finished earlier, and all its shards are still sound."""
        return self.manifest.shards == self.finished


def find_starting_point(
    folder: Path, requested: Manifest, source: Source, extractor: Extractor, processes: Processes, *, overwrite: bool
) -> StartingPoint:
    """Return how much of the `requested` extraction the folder already holds. Nothing is written.

    A store of another extraction is refused, or with `overwrite` is begun afresh. An unfinished store of this very
    extraction is resumed even with `overwrite`, so that a command that was killed can be given again unchanged.
    """
    fresh_start = StartingPoint(requested, [], is_fresh=True)
    existing = processes.run_in_first(partial(_resumable_manifest, folder, overwrite=overwrite))
    if existing is None:
        return fresh_start
    try:
        processes.run_in_first(partial(_require_same_manifest, folder, existing, requested, extractor.anatomy))
        finished = processes.run_in_first(partial(finished_shards, folder, existing, verify=True))
        # The processes share the hashing of the examples, and the first also checks a finished store's length.
        n_examples = None
        if existing.shards is not None and processes.rank == 0:
            n_examples = existing.shards[-1].end
        processes.run_in_all(partial(_require_same_examples, folder, source, processes.share(finished), n_examples))
        processes.run_in_first(partial(_require_same_rows, folder, source, finished, extractor))
    except OtherExtraction:
        if overwrite:
            return fresh_start
        raise
    manifest = replace(requested, shard_size=existing.shard_size, shards=existing.shards, id=existing.id)
    return StartingPoint(manifest, finished, is_fresh=False)


def resumed_template_day(folder: Path, *, overwrite: bool) -> str | None:
    """Return the day that the chat template read in the store that a call would resume, if there is one."""
    manifest = _resumable_manifest(folder, overwrite=overwrite) if (folder / MANIFEST).exists() else None
    return None if manifest is None else manifest.settings.get("template_day")


def prepare_folder(folder: Path, start: StartingPoint) -> None:
    """Mark the store as unfinished, and clear away half-written files and the shards that won't be kept.

    A fresh start deletes those shards. A resumed store only hides them, until their replacements are written.
    """
    replace(start.manifest, shards=None).write(folder)
    for path in folder.glob(f".*{PARTIAL_SUFFIX}"):
        path.unlink()
    kept_paths = {folder / shard.file_name for shard in start.finished}
    for path in set(folder.glob(SHARD_PATTERN)) - kept_paths:
        if start.is_fresh:
            path.unlink()
        else:
            path.replace(folder / f".{path.name}{SET_ASIDE}")


def _resumable_manifest(folder: Path, *, overwrite: bool) -> Manifest | None:
    """Return the manifest of the folder's store, or None if a new store is to be begun there.

    A folder that holds something other than a store is refused, even with `overwrite`.
    """
    if not (folder / MANIFEST).exists():
        _require_empty(folder, allow_shards=overwrite)
        return None
    try:
        manifest = Manifest.read(folder)
    except DamagedManifest:
        if overwrite and _looks_like_damaged_store(folder):
            return None
        raise
    is_finished = manifest.shards is not None
    if overwrite and is_finished:
        return None
    stopped_at_bad_example = manifest.data is None
    if stopped_at_bad_example and not finished_shards(folder, manifest):
        return None  # There is nothing to keep, so the corrected call may have any settings.
    return manifest


def _require_empty(folder: Path, *, allow_shards: bool) -> None:
    """Refuse a folder without a manifest that holds a user's files. Hidden files, such as our locks, don't count."""
    for path in folder.iterdir():
        is_hidden = path.name.startswith(".")
        is_allowed_shard = allow_shards and path.match(SHARD_PATTERN)
        if not (is_hidden or is_allowed_shard):
            raise DataError(f"{folder} holds {path.name!r}, and isn't a centroid store. Name a new or empty folder.")


def _looks_like_damaged_store(folder: Path) -> bool:
    """Return whether an unreadable `manifest.json` was a store's, and isn't another program's file of that name."""
    content = (folder / MANIFEST).read_bytes()
    has_shards = any(folder.glob(SHARD_PATTERN))
    is_blank = not content.strip(b"\0")
    return has_shards or FORMAT.encode() in content or is_blank


def _require_same_manifest(folder: Path, existing: Manifest, requested: Manifest, anatomy: Anatomy) -> None:
    """Refuse to resume a store whose manifest records another model, other settings, other data or another sample."""
    difference = why_not_resumable(existing.model, anatomy)
    if difference is not None:
        raise OtherExtraction.made_with(folder, f"{existing.model['name']}, and this model is another: {difference}")
    settings = _accepted_settings(existing, requested, context_of(anatomy.model))
    for name, value in requested.settings.items():
        is_unrecorded_day = name == "template_day" and name not in settings  # In an older store, only the rows show it.
        if settings.get(name) != value and not is_unrecorded_day:
            raise OtherExtraction.made_with(folder, f"{name} = {settings.get(name)!r:.200}, not {value!r:.200}")
    if _data_differs(existing, requested):
        raise OtherExtraction.made_with(folder, "other data")
    if _sample_differs(existing, requested):
        raise OtherExtraction.made_with(
            folder, "other data, hooks, readout function or processor: the first example's rows differ"
        )


def _accepted_settings(existing: Manifest, requested: Manifest, context_length: int | None) -> dict[str, Any]:
    """Return the settings that a call must have to resume a store: the store's own, with one exception.

    A text that is too long stops an extraction, and the error advises `max_tokens` of the model's context. That cuts
    none of the texts that were already stored, so it is accepted.
    """
    stopped_at_bad_example = existing.data is None
    follows_advice = existing.settings["max_tokens"] is None and requested.settings["max_tokens"] == context_length
    if stopped_at_bad_example and follows_advice:
        return existing.settings | {"max_tokens": context_length}
    return existing.settings


def _data_differs(existing: Manifest, requested: Manifest) -> bool:
    """Return whether a store and a call to resume it differ in the data's length or digest, where both know it."""
    if existing.data is None or requested.data is None:
        return False
    for key, old in existing.data.items():
        new = requested.data[key]
        if old is not None and new is not None and old != new:
            return True
    return False


def _sample_differs(existing: Manifest, requested: Manifest) -> bool:
    """Return whether two manifests' samples of the first example's centroids differ by more than rounding explains.

    That reveals a changed hook, readout function or processor, with which a store must not be resumed.
    """
    is_full_precision = existing.model["dtype"] in ("float32", "float64")
    tolerance = _SAMPLE_TOLERANCE if is_full_precision else _HALF_PRECISION_SAMPLE_TOLERANCE
    return any(
        len(old) != len(new) or math.dist(old, new) > tolerance * math.hypot(*old)
        for old, new in zip(existing.sample, requested.sample, strict=True)
    )


def _require_same_examples(folder: Path, source: Source, shards: Sequence[Shard], n_examples: int | None) -> None:
    """Refuse to resume on data that lacks the shards' examples at their indices, or whose length isn't `n_examples`.

    The data is read once, so the shards must be in order. With `n_examples=None`, any length is accepted.
    """
    if not shards and n_examples is None:
        return
    examples = source.read()
    n_read = 0
    for shard in shards:
        shard_examples = islice(examples, shard.first - n_read, shard.end - n_read)
        if digest(shard_examples) != shard.digest:
            raise OtherExtraction.made_with(folder, f"other data: examples {shard.first} to {shard.end - 1} differ")
        n_read = shard.end
    if n_examples is None:
        return
    # One example too many is enough to show that the data has grown.
    n_read += sum(1 for _ in islice(examples, n_examples - n_read + 1))
    if n_read != n_examples:
        raise OtherExtraction.made_with(folder, f"other data, of {n_examples:,} examples")


def _require_same_rows(folder: Path, source: Source, shards: Sequence[Shard], extractor: Extractor) -> None:
    """Refuse a model that no longer gives the rows that the first shard and the last shard begin with.

    A hook, a readout function or a processor can't be recorded, so a change to one shows only in the rows.
    """
    if not shards:
        return
    _require_same_first_batch(folder, source, shards[0], extractor)
    if len(shards) > 1:
        _require_same_first_batch(folder, source, shards[-1], extractor)


def _require_same_first_batch(folder: Path, source: Source, shard: Shard, extractor: Extractor) -> None:
    """Compute the centroids of a shard's first batch again, and refuse to resume if they aren't the stored ones."""
    file = open_shard(folder / shard.file_name, verify=False).file
    recorded_batch = json.loads(file.metadata().get("batch", "{}"))
    batch_size = min(recorded_batch.get("size", extractor.batch_size), extractor.batch_size, shard.examples)
    examples = source.pick(range(shard.first, shard.first + batch_size))
    batch, rows = next(extractor.parts(examples, shard.first))  # It is smaller if the recorded batch doesn't fit now.

    n_rows = int((file.get_tensor("example") < shard.first + len(batch)).sum())
    tensor_names = file.keys()
    n_spans = sum(name.startswith("centroids") for name in tensor_names)
    stored = [file.get_tensor(f"centroids.{span_index}")[:n_rows] for span_index in range(n_spans)]
    computed = [rows.centroids]

    def compute() -> list[Float[Tensor, "row d"]]:
        """Return the batch's centroids as the model gives them now. Only a second call takes another pass."""
        return computed.pop() if computed else extractor.rows(batch).centroids

    coarser_dtype = min(extractor.dtype, extractor.anatomy.activation_template.dtype, key=lambda dtype: dtype.itemsize)
    rounds_alike = recorded_batch.get("machine") == extractor.machine and recorded_batch.get("size") == len(batch)
    if not reproduces_rows(stored, compute, coarser_dtype, alike=rounds_alike):
        raise OtherExtraction.made_with(
            folder,
            f"other hooks, or another readout function or processor: the rows of {examples[0].name} and those after "
            "it differ",
        )
