"""Whether a folder may be written to, and whether an extraction is the one that began it."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lch_lens.data.example import Example, Source, digest
from lch_lens.data.same_rows import gives_again
from lch_lens.errors import DataError
from lch_lens.files import PARTIAL
from lch_lens.identity.same_model import why_not_resumable
from lch_lens.models import Anatomy
from lch_lens.models.pretrained.preprocessing import context_of
from lch_lens.store.store_format import (
    FORMAT,
    MANIFEST,
    SET_ASIDE,
    SHARDS,
    DamagedManifest,
    Manifest,
    Shard,
    open_shard,
    whole_shards,
)

_REMEDY = "Write to another folder, or start again with overwrite=True (--overwrite)."


class OtherExtraction(DataError):
    """A folder holds another extraction than the one that was asked for."""


def begun(folder: Path, *, overwrite: bool) -> Manifest | None:
    """Return the manifest of the folder's store, or None if there is nothing to go on with. Refuse any other folder."""
    if not (folder / MANIFEST).exists():
        others = [
            path
            for path in folder.iterdir()
            if not path.name.startswith(".") and not (overwrite and path.match(SHARDS))
        ]
        if others:
            raise DataError(
                f"{folder} holds {others[0].name!r}, and isn't a centroid store. Name a new or empty folder."
            )
        return None
    try:
        found = Manifest.read(folder)
    except DamagedManifest:
        content = (folder / MANIFEST).read_bytes()
        if overwrite and (any(folder.glob(SHARDS)) or FORMAT.encode() in content or not content.strip(b"\0")):
            return None
        raise
    if overwrite and found.shards is not None:
        return None
    return found if found.data is not None or whole_shards(folder, found) else None


def reopen(folder: Path, manifest: Manifest, kept: Sequence[Shard], *, afresh: bool) -> None:
    """Mark the store unfinished, and remove what a killed writer left. Shards that will be redone are set aside, or
    if the store starts `afresh`, removed."""
    manifest.write(folder)
    for path in folder.glob(f".*{PARTIAL}"):
        path.unlink()
    for path in set(folder.glob(SHARDS)) - {folder / shard.file for shard in kept}:
        if afresh:
            path.unlink()
        else:
            path.replace(folder / f".{path.name}{SET_ASIDE}")


def require_same(folder: Path, found: Manifest, wanted: Manifest, anatomy: Anatomy) -> None:
    """Refuse to go on with a store of another model, other settings or other data."""

    def refuse(what: str) -> DataError:
        return OtherExtraction(f"The store {folder} was made with {what}. {_REMEDY}")

    if (difference := why_not_resumable(found.model, anatomy)) is not None:
        raise refuse(f"{found.model['name']}, and this model is another: {difference}")
    context = context_of(anatomy.model)
    settings: dict[str, Any] = dict(found.settings)
    if found.data is None and settings["max_tokens"] is None and wanted.settings["max_tokens"] == context:
        settings["max_tokens"] = context  # It stopped at a long text, and this cuts none of those before.
    for name, value in wanted.settings.items():
        if settings.get(name) != value:
            raise refuse(f"{name} = {settings.get(name)!r:.200}, not {value!r:.200}")
    if found.data is not None and wanted.data is not None:
        pairs = [(found.data[key], wanted.data[key]) for key in found.data]
        if any(None not in pair and pair[0] != pair[1] for pair in pairs):
            raise refuse("other data")
    # Another device, or another batch, rounds differently.
    allowed = 1e-2 if found.model["dtype"] in ("float32", "float64") else 0.15
    for old, new in zip(found.sample, wanted.sample, strict=True):
        if len(old) != len(new) or math.dist(old, new) > allowed * math.hypot(*old):
            raise refuse("other data, hooks, readout function or processor: the first example's rows differ")


def require_same_examples(folder: Path, source: Source, shards: Sequence[Shard], total: int | None) -> None:
    """Refuse data that doesn't hold the shards' examples in the same places; and `total` examples, if given."""
    if not shards and total is None:
        return
    examples, place = source.read(), 0
    for shard in shards:
        if digest(islice(examples, shard.first - place, shard.end - place)) != shard.digest:
            raise OtherExtraction(
                f"The store {folder} was made with other data: examples {shard.first} to {shard.end - 1} differ. "
                f"{_REMEDY}"
            )
        place = shard.end
    if total is not None and place + sum(1 for _ in islice(examples, total - place + 1)) != total:
        raise OtherExtraction(f"The store {folder} was made with other data, of {total:,} examples. {_REMEDY}")


def require_same_rows(
    folder: Path,
    source: Source,
    shards: Sequence[Shard],
    centroids_of: Callable[[Sequence[Example], int], list[Tensor]],
    machine: str,
    dtype: torch.dtype,
    batch_size: int,
) -> None:
    """Refuse a model that doesn't give the rows with which the first and the last shard begin."""
    for shard in dict.fromkeys([*shards[:1], *shards[-1:]]):
        file = open_shard(folder / shard.file, verify=False)[1]
        batch = json.loads(file.metadata().get("batch", "{}"))
        size = min(batch.get("size", batch_size), batch_size, shard.examples)
        examples = source.pick(range(shard.first, shard.first + size))
        count = int((file.get_tensor("example") < shard.first + size).sum())
        old = [
            file.get_tensor(name)[:count]
            for name in sorted(file.keys(), key=lambda name: (len(name), name))
            if name.startswith("centroids")
        ]
        alike = (batch.get("machine"), batch.get("size")) == (machine, size)
        if not gives_again(old, partial(centroids_of, examples, shard.first), dtype, alike=alike):
            raise OtherExtraction(
                f"The store {folder} was made with other hooks, or another readout function or processor: the rows of "
                f"{examples[0].name} and those after it differ. {_REMEDY}"
            )
