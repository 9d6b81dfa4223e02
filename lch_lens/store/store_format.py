"""A store's files: one manifest, and shards that each hold the rows of some consecutive examples.

A row is one token's centroid. The manifest says how the rows were made and, once the extraction has finished, lists
the shards. Each shard also describes itself in its header, so an unfinished store can be resumed from its shards alone.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import safetensors.torch
import torch
import xxhash
from jaxtyping import Int
from torch import Tensor

from lch_lens.data.example import Example, add_to_digest
from lch_lens.data.rows import Rows
from lch_lens.errors import DataError
from lch_lens.files import UNREADABLE, checksum, json_checksum, read_tensors, write_atomically

FORMAT = "lch_lens.store"
VERSION = 4
"""Versions 1 and 2 have no checksums. Version 1 can't be packed. Before version 4, the model has no identity."""
_FIRST_VERSION_WITH_CHECKSUMS = 3

MANIFEST = "manifest.json"
SHARD_PATTERN = "shard-*.safetensors"
SET_ASIDE = ".replaced"
"""The suffix of a damaged shard, which is kept under a hidden name until the store is complete again."""


class DamagedManifest(DataError):
    """A manifest is unreadable, fails its checksum, or is another program's file."""


@dataclass(frozen=True)
class Shard:
    """A shard's description, which is stored both in its own header and in the finished manifest."""

    first: int
    """The index in the data of the shard's first example."""
    examples: int
    """How many examples it holds."""
    rows: int
    """How many rows those examples have in all."""
    digest: str
    """A hash of the examples' contents and labels, by which a resumed extraction recognises its data."""
    store: str | None = None
    """The `id` of the manifest that it was written under. None in versions 1 and 2."""
    checksum: str | None = None
    """A hash of its tensors and its header. None in versions 1 and 2."""

    @property
    def file_name(self) -> str:
        """The name of the shard's file. It is padded with zeros, so that the names sort in the examples' order."""
        return f"shard-{self.first:012d}.safetensors"

    @property
    def end(self) -> int:
        """The index in the data of the first example after this shard."""
        return self.first + self.examples


@dataclass
class Manifest:
    """What a store holds, and how it was made. The fields are the keys of `manifest.json`."""

    model: dict[str, Any]
    """The model's name and identity, as `model_entry` gives them, and its "bos_token_id"."""
    settings: dict[str, Any]
    """The arguments of `extract` that decide what the rows are."""
    data: dict[str, Any] | None
    """The data's "length" and "digest", each None if unknown. It is None itself once the extraction has stopped at a
    bad example, so that the corrected data is accepted."""
    classes: list[str] | None
    """The names of integer labels, if the data has names for them."""
    shard_size: int
    """The most examples in a shard."""
    sample: list[list[float]]
    """For each span, some entries of the first example's mean centroid. They reveal a changed hook, readout function or
    processor, which the settings can't record."""
    shards: list[Shard] | None = None
    """None until the extraction has finished."""
    id: str | None = None
    """A random name that the store's shards record, so that another store's shards are never taken for its own. A store
    that was begun in version 1 or 2 has none."""

    def write(self, folder: Path) -> None:
        """Write the manifest, with its checksum, in place of any that the folder has."""
        content = {"format": FORMAT, "version": VERSION, **asdict(self)}
        content["sha256"] = json_checksum(content)
        write_atomically(folder / MANIFEST, json.dumps(content, indent=1).encode())

    @classmethod
    def read(cls, folder: Path) -> Manifest:
        """Return the folder's manifest. Refuse one that is missing, damaged, or of a later version than this code."""
        path = folder / MANIFEST
        if not path.is_file():
            raise DataError(f"{folder} isn't a centroid store: it has no {MANIFEST}. Make one with `lch-lens extract`.")
        try:
            content = json.loads(path.read_bytes())
            if content["format"] != FORMAT:
                raise ValueError("it is of another format")
            version = content["version"]
            if version <= VERSION:
                return cls._from_json(content)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise DamagedManifest(
                f"{path} is damaged, or isn't a centroid store's manifest ({error}). Copy it again, or start "
                "again with overwrite=True (--overwrite)."
            ) from error
        raise DataError(f"{folder} was written by a newer lch_lens, in format {version}. Upgrade to read it.")

    @classmethod
    def _from_json(cls, content: Mapping[str, Any]) -> Manifest:
        """Return the manifest that a parsed `manifest.json` describes. Raise `ValueError` if it fails its checksum."""
        fields = dict(content)
        recorded_checksum = fields.pop("sha256", None)
        # The id came with the checksums, so it gives away a file whose version number is what was damaged.
        needs_checksum = fields["version"] >= _FIRST_VERSION_WITH_CHECKSUMS or "id" in fields
        if needs_checksum and recorded_checksum != json_checksum(fields):
            raise ValueError("its checksum differs")
        del fields["format"], fields["version"]
        if fields["shards"] is not None:
            fields["shards"] = [Shard(**shard) for shard in fields["shards"]]
        return cls(**fields)


class ShardWriter:
    """Collects one shard's rows, batch by batch, and then writes its file.

    Call `add` for each batch, then `close`, then `write`. It keeps a hash of the examples and not the examples
    themselves, so that large images don't pile up in memory.

    Args:
        first: The index in the data of the shard's first example.
        first_batch_size: How many examples its first batch has.
        machine: What `machine_of` says of the device. Rounding depends on this and on the batch, so a resumed
            extraction needs both to know how closely it should reproduce the shard's first rows.
    """

    def __init__(self, first: int, first_batch_size: int, machine: str) -> None:
        self.first = first
        self.n_bytes = 0
        """The size of the centroids and activations that have been added."""
        self._first_batch = {"size": first_batch_size, "machine": machine}
        self._parts: list[Rows] = []
        self._labels: list[object] = []
        self._image_files: list[str] = []
        self._origins: list[Int[Tensor, "pos 2"]] = []
        self._digest = hashlib.sha256()
        self._tensors: dict[str, Tensor] = {}

    def add(self, examples: Sequence[Example], rows: Rows) -> None:
        """Append a batch's rows, and keep its examples' hash, labels, file names and places in packed documents."""
        self._parts.append(rows)
        self._merge_small_parts()
        self.n_bytes += sum(tensor.nbytes for tensor in (*rows.centroids, *rows.activations))
        for example in examples:
            add_to_digest(self._digest, example)
            self._labels.append(example.label)
            if isinstance(example.value, Path):
                self._image_files.append(example.name)
            if example.origin is not None:
                self._origins.append(example.origin)

    def _merge_small_parts(self) -> None:
        """Join the last two parts for as long as the earlier is no longer than the later, so that few parts remain.

        Many small tensors that outlive their passes would keep the allocator from reusing the memory between them.
        """
        while len(self._parts) > 1 and len(self._parts[-2].example) <= len(self._parts[-1].example):
            self._parts[-2:] = [Rows.concatenate(self._parts[-2:])]

    def close(self) -> None:
        """Join the rows into the tensors that the file will hold.

        This is separate from `write`, which runs in another thread. Tensor operations in that thread would start a
        second pool of torch's workers.
        """
        rows = Rows.concatenate(self._parts)
        self._parts = []
        self._tensors = {"example": rows.example, "position": rows.position, "token": rows.token}
        for span_index, centroids in enumerate(rows.centroids):
            self._tensors[f"centroids.{span_index}"] = centroids
        for span_index, activations in enumerate(rows.activations):
            self._tensors[f"activations.{span_index}"] = activations
        if self._origins:
            self._tensors["origin"] = torch.cat(self._origins)

    def write(self, folder: Path, store_id: str | None) -> None:
        """Write the closed shard into a folder, marked as part of the store whose manifest has the id `store_id`."""
        n_examples = len(self._labels)
        metadata = {"labels": json.dumps(self._labels, default=str), "batch": json.dumps(self._first_batch)}
        if len(self._image_files) == n_examples:
            metadata["files"] = json.dumps(self._image_files)
        shard = Shard(self.first, n_examples, len(self._tensors["example"]), self._digest.hexdigest(), store_id)
        shard = replace(shard, checksum=_shard_checksum(shard, self._tensors, metadata))
        metadata["shard"] = json.dumps(asdict(shard))
        write_atomically(folder / shard.file_name, safetensors.torch.save(self._tensors, metadata))


def _shard_checksum(shard: Shard, tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> str:
    """Return a hash of a shard's tensors and header, which reveals a damaged file.

    Every shard is hashed when it is first read, so this uses XXH3, which takes a tenth of the time of SHA-256.
    """
    description = [shard.first, shard.examples, shard.rows, shard.digest]
    other_metadata = [metadata.get(key) for key in ("labels", "files", "batch")]
    return checksum(tensors, json.dumps(description + other_metadata), xxhash.xxh3_128)


class OpenShard(NamedTuple):
    """A shard's file, ready to be read."""

    header: Shard
    """What the file says of itself."""
    file: safetensors.safe_open
    """The file, mapped into memory."""


def open_shard(path: Path, *, verify: bool) -> OpenShard:
    """Map a shard into memory and read its header. With `verify`, also check all its tensors against its checksum.

    A missing or damaged shard raises `DataError`, and a resumed extraction then replaces it. A sound shard that only
    can't be mapped must not be replaced. So after any failure the file is read again without mapping, and if it is
    sound, the error is an `OSError`.
    """
    try:
        file = safetensors.safe_open(path, "pt")
        names = file.keys() if verify else []
        tensors = {name: file.get_tensor(name) for name in names}
        return OpenShard(_checked_header(path, tensors, file.metadata()), file)
    except (*UNREADABLE, OSError, TypeError) as failure:
        _require_undamaged(path)
        raise OSError(
            f"The shard {path} is whole, but can't be mapped into memory ({failure}). Raise the limit on open files "
            "(ulimit -n), or copy the store to a local disk."
        ) from failure


def _require_undamaged(path: Path) -> None:
    """Read a shard's bytes without mapping the file, and raise `DataError` if it is missing or its content is wrong."""
    try:
        tensors, metadata = read_tensors(path)
        _checked_header(path, tensors, metadata)
    except (*UNREADABLE, FileNotFoundError, TypeError) as error:
        raise DataError(
            f"The shard {path} is missing, truncated or damaged ({error}). Copy it again, or run the extraction "
            "again, which redoes only that shard."
        ) from error


def _checked_header(path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> Shard:
    """Return the header in a shard's metadata. Raise `ValueError` if the file was renamed, or fails its checksum.

    The checksum is skipped if `tensors` is empty, and for shards of versions 1 and 2, which have none.
    """
    shard = Shard(**json.loads(metadata["shard"]))
    if shard.file_name != path.name:
        raise ValueError(f"it was written as {shard.file_name}")
    needs_checksum = bool(shard.checksum or shard.store)
    if tensors and needs_checksum and shard.checksum != _shard_checksum(shard, tensors, metadata):
        raise ValueError("its checksum differs")
    return shard


def finished_shards(folder: Path, manifest: Manifest, *, verify: bool = False) -> list[Shard]:
    """Return the headers of the shards in a folder that are undamaged and belong to a manifest, in order.

    Without `verify` only the headers are read, so damage within a tensor goes unseen.
    """
    listed = None if manifest.shards is None else set(manifest.shards)
    shards = []
    for path in sorted(folder.glob(SHARD_PATTERN)):
        try:
            shard = open_shard(path, verify=verify).header
        except DataError:
            continue
        if shard.store == manifest.id and (listed is None or shard in listed):
            shards.append(shard)
    return shards
