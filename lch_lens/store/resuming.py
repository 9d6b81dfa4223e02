"""Whether a folder may be written to, and whether an extraction is the one that began it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from lch_lens.data.example import Source, digest
from lch_lens.errors import DataError
from lch_lens.files import PARTIAL
from lch_lens.store.layout import MANIFEST, SHARDS, Manifest, Shard, whole_shards

_REMEDY = "Write to another folder, or start again with overwrite=True (--overwrite)."


def claim(folder: Path, wanted: Manifest, *, overwrite: bool, context: int | None) -> Manifest:
    """Return the manifest to go on with: the folder's own if it is of this extraction, or else a new one."""
    if folder.exists() and not folder.is_dir():
        raise DataError(f"{folder} is a file. Name a new folder for the store.")
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / MANIFEST).exists():
        if others := [path.name for path in folder.iterdir() if not path.name.startswith(".")]:
            raise DataError(f"{folder} holds {others[0]!r}, and isn't a centroid store. Name a new or empty folder.")
    else:
        found = Manifest.read(folder)
        if not overwrite and (found.data is not None or whole_shards(folder)):
            _require_same(folder, found, wanted, context)
            return found
        reopen(folder, replace(found, shards=None), [])
    wanted.write(folder)
    return wanted


def reopen(folder: Path, manifest: Manifest, kept: Sequence[Shard]) -> None:
    """Mark the store unfinished. Remove what a killed writer left, and damaged shards, which will be redone."""
    manifest.write(folder)
    whole = {shard.file for shard in kept}
    for path in [*folder.glob(f".*{PARTIAL}"), *folder.glob(SHARDS)]:
        if path.name not in whole:
            path.unlink()


def _require_same(folder: Path, found: Manifest, wanted: Manifest, context: int | None) -> None:
    def refuse(what: str) -> DataError:
        return DataError(f"The store {folder} was made with {what}. {_REMEDY}")

    if found.model["weights"] != wanted.model["weights"]:
        described = "{name} in {dtype}".format
        raise refuse(f"other weights: {described(**found.model)} then, and {described(**wanted.model)} now")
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
    for old, new in zip(map(torch.tensor, found.sample), map(torch.tensor, wanted.sample), strict=True):
        if old.shape != new.shape or (old - new).norm() > allowed * old.norm():
            raise refuse("other data, hooks, readout function or processor: the first example's rows differ")


def require_same_examples(folder: Path, source: Source, shards: Sequence[Shard], total: int | None) -> None:
    """Refuse data that doesn't hold the shards' examples in the same places; and `total` examples, if given."""
    if not shards and total is None:
        return
    examples, place = source.read(), 0
    for shard in shards:
        if digest(islice(examples, shard.first - place, shard.end - place)) != shard.digest:
            raise DataError(
                f"The store {folder} was made with other data: examples {shard.first} to {shard.end - 1} differ. "
                f"{_REMEDY}"
            )
        place = shard.end
    if total is not None and place + sum(1 for _ in islice(examples, total - place + 1)) != total:
        raise DataError(f"The store {folder} was made with other data, of {total:,} examples. {_REMEDY}")
