"""A store's files: one manifest, and shards that each hold the rows of a run of examples."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
import xxhash

from lch_lens.data.example import Example, add_to_digest
from lch_lens.data.rows import Rows
from lch_lens.errors import DataError
from lch_lens.files import UNREADABLE, checksum, json_checksum, read_tensors, write_atomically

FORMAT, VERSION = "lch_lens.store", 4
"""Versions 1 and 2 have no checksums; only 2 may be packed. Before 4, the model has no identity."""
MANIFEST = "manifest.json"
SHARDS = "shard-*.safetensors"
SET_ASIDE = ".replaced"
"""Ends the hidden name of a damaged shard, until the store is whole again."""


class DamagedManifest(DataError):
    """A manifest can't be trusted."""


@dataclass(frozen=True)
class Shard:
    """What a shard's header says."""

    first: int
    examples: int
    rows: int
    digest: str
    """Of its examples' contents and labels."""
    store: str | None = None
    """The `id` of the manifest that it was written under."""
    checksum: str | None = None
    """Of its tensors, its labels and its files."""

    @property
    def file(self) -> str:
        return f"shard-{self.first:012d}.safetensors"

    @property
    def end(self) -> int:
        return self.first + self.examples


@dataclass
class Manifest:
    """What a store holds. `shards` is None until the extraction has finished."""

    model: dict[str, Any]
    settings: dict[str, Any]
    data: dict[str, Any] | None
    """Its length and digest where known; None once the extraction has stopped at an example that needs correcting."""
    classes: list[str] | None
    shard_size: int
    sample: list[list[float]]
    """Some of the first example's values, by which a change to a hook, a readout function or a processor is seen."""
    shards: list[Shard] | None = field(default=None)
    id: str | None = None
    """What its shards know it by. One that was begun in version 1 or 2 has none."""

    def write(self, folder: Path) -> None:
        """Replace the folder's manifest."""
        content = {"format": FORMAT, "version": VERSION, **asdict(self)}
        write_atomically(folder / MANIFEST, json.dumps(content | {"sha256": json_checksum(content)}, indent=1).encode())

    @classmethod
    def read(cls, folder: Path) -> Manifest:
        """Return the folder's manifest."""
        path = folder / MANIFEST
        if not path.is_file():
            raise DataError(f"{folder} isn't a centroid store: it has no {MANIFEST}. Make one with `lch-lens extract`.")
        try:
            content = json.loads(path.read_bytes())
            is_whole = content.pop("sha256", None) == json_checksum(content)
            if content.pop("format") != FORMAT:
                raise ValueError("it is of another format")
            if (version := content.pop("version")) <= VERSION:
                if not is_whole and (version > 2 or "id" in content):
                    raise ValueError("its checksum differs")
                shards = content.pop("shards")
                return cls(**content, shards=None if shards is None else [Shard(**shard) for shard in shards])
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise DamagedManifest(
                f"{path} is damaged, or isn't a centroid store's manifest ({error}). Copy it again, or start "
                "again with overwrite=True (--overwrite)."
            ) from error
        raise DataError(f"{folder} was written by a newer lch_lens, in format {version}. Upgrade to read it.")


class ShardWriter:
    """A shard, as its rows come. It keeps no input, so that memory follows the batch."""

    def __init__(self, first: int, batch: Mapping[str, Any]) -> None:
        """`batch` says how its first rows are computed: their batch's "size", and the "machine"."""
        self.first, self.n_bytes = first, 0
        self._parts: list[Rows] = []
        self._origins: list[torch.Tensor] = []
        self._digest = hashlib.sha256()
        self._metadata: dict[str, Any] = {"labels": [], "files": [], "batch": batch}

    def add(self, examples: Sequence[Example], rows: Rows) -> None:
        """Take in a batch."""
        self._parts.append(rows)
        # Many small tensors that outlive their passes keep the allocator from reusing the memory between them.
        while len(self._parts) > 1 and len(self._parts[-2].example) <= len(self._parts[-1].example):
            self._parts[-2:] = [Rows.joined(self._parts[-2:])]
        self.n_bytes += sum(tensor.nbytes for tensor in (*rows.centroids, *rows.activations))
        for example in examples:
            add_to_digest(self._digest, example)
            self._metadata["labels"].append(example.label)
            self._metadata["files"] += [example.name] * isinstance(example.value, Path)
            self._origins += [] if example.origin is None else [example.origin]

    def close(self) -> None:
        """Join the rows. That is arithmetic, which on the writing thread would start a second pool of torch's
        workers."""
        rows, self._parts = Rows.joined(self._parts), []
        self._tensors = {name: getattr(rows, name) for name in ("example", "position", "token")}
        for kind in ("centroids", "activations"):
            self._tensors |= {f"{kind}.{index}": tensor for index, tensor in enumerate(getattr(rows, kind))}
        if self._origins:
            self._tensors["origin"] = torch.cat(self._origins)

    def write(self, folder: Path, store: str | None) -> None:
        """Write the file."""
        count = len(self._metadata["labels"])
        kept = {key: value for key, value in self._metadata.items() if key != "files" or len(value) == count}
        metadata = {key: json.dumps(value, default=str) for key, value in kept.items()}
        shard = Shard(self.first, count, len(self._tensors["example"]), self._digest.hexdigest(), store)
        metadata["shard"] = json.dumps(asdict(replace(shard, checksum=_checksum(shard, self._tensors, metadata))))
        write_atomically(folder / shard.file, safetensors.torch.save(self._tensors, metadata))


def _checksum(shard: Shard, tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str]) -> str:
    """XXH3 takes a tenth of SHA-256's time, which reading a store would show."""
    text = json.dumps(
        [shard.first, shard.examples, shard.rows, shard.digest, *map(metadata.get, ("labels", "files", "batch"))]
    )
    return checksum(tensors, text, xxhash.xxh3_128)


def open_shard(path: Path, *, verify: bool) -> tuple[Shard, Any]:
    """Return a shard's header, and the file, mapped into memory. To `verify` it reads all of it.

    It is called damaged only if its bytes were read, and are wrong. Any other failure is an `OSError`.
    """
    try:
        file = safetensors.safe_open(path, "pt")
        names = file.keys() if verify else []
        return _header(path, {name: file.get_tensor(name) for name in names}, file.metadata()), file
    except (*UNREADABLE, OSError, TypeError) as failure:
        try:
            _header(path, *read_tensors(path))
        except (*UNREADABLE, FileNotFoundError, TypeError) as error:
            raise DataError(
                f"The shard {path} is missing, truncated or damaged ({error}). Copy it again, or run the extraction "
                "again, which redoes only that shard."
            ) from error
        raise OSError(
            f"The shard {path} is whole, but can't be mapped into memory ({failure}). Raise the limit on open files "
            "(ulimit -n), or copy the store to a local disk."
        ) from failure


def _header(path: Path, tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str]) -> Shard:
    """Return a shard's header, checked against its name, and against its tensors if they are given."""
    shard = Shard(**json.loads(metadata["shard"]))
    if shard.file != path.name:
        raise ValueError(f"it was written as {shard.file}")
    if tensors and (shard.checksum or shard.store) and shard.checksum != _checksum(shard, tensors, metadata):
        raise ValueError("its checksum differs")
    return shard


def whole_shards(folder: Path, manifest: Manifest, *, verify: bool = False) -> list[Shard]:
    """Return the headers of the folder's undamaged shards that belong to a manifest, in order."""
    shards = []
    for path in sorted(folder.glob(SHARDS)):
        with suppress(DataError):
            shards.append(open_shard(path, verify=verify)[0])
    listed = None if manifest.shards is None else set(manifest.shards)
    return [shard for shard in shards if shard.store == manifest.id and (listed is None or shard in listed)]
