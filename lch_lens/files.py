"""Writing and reading lch_lens's own files.

`write_atomically` writes a file completely or not at all. `Format` is the one way to save a result: a safetensors
file whose metadata has the format's name and version, the result's other fields as JSON, and a checksum.
"""

from __future__ import annotations

import hashlib
import json
import os
import tempfile
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from lch_lens.errors import DataError

PARTIAL_SUFFIX = ".partial"
"""The suffix of a file that is still being written. Only a killed process leaves one behind."""

UNREADABLE = (safetensors.SafetensorError, RuntimeError, AttributeError, KeyError, ValueError)
"""What opening a damaged safetensors file may raise. Running out of memory is a `RuntimeError` too, so catch these
only around code that allocates no tensor, such as `read_tensors`."""

_FORMAT_PREFIX = "lch_lens."
_HEADER_START = 8
"""A safetensors file starts with this many bytes, which give the length of the JSON header that follows."""


def write_atomically(path: str | os.PathLike[str], content: bytes) -> None:
    """Write a file so that a killed process or a full disk leaves the previous file, if any, intact.

    The content goes to a hidden file in the same folder, which is renamed once it is on the disk.
    """
    path = Path(path).expanduser()
    if path.is_dir():
        raise DataError(f"{path} is a folder. Name a file.")
    partial_path = path.with_name(f".{path.name}.{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        with partial_path.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial_path.replace(path)
    except OSError as error:
        # The message should name the file that the user asked for, not the hidden one.
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        partial_path.unlink(missing_ok=True)


def read_tensors(path: str | os.PathLike[str]) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return a safetensors file's tensors, on the CPU, and its metadata.

    Both come from a single read, so they match even if another process replaces the file meanwhile. An `OSError`
    means that the file couldn't be read, and one of `UNREADABLE` that its content is damaged.
    """
    content = Path(path).expanduser().read_bytes()
    tensors = safetensors.torch.load(content)
    header_length = int.from_bytes(content[:_HEADER_START], "little")
    header = json.loads(content[_HEADER_START : _HEADER_START + header_length])
    return tensors, header.get("__metadata__") or {}


def is_writable(folder: Path) -> bool:
    """Return whether a file can be written in a folder. It tries, since permissions don't show a full disk."""
    try:
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            return bool(file.write(b"."))
    except OSError:
        return False


@dataclass(frozen=True)
class Format:
    """A kind of saved result: a safetensors file with the result's tensors, and its other fields as JSON."""

    name: str
    """What the file holds, such as "circuit"."""
    version: int
    """The version that `save` writes. `load` opens this and every earlier version."""
    writer: str
    """The public method that writes the file, to be named in error messages."""
    fields_key: str | None = None
    """The metadata's key for the JSON fields. Defaults to `name`."""
    may_lack_checksum: bool = False
    """Whether a file without a checksum is opened, because this format's earliest files have none."""
    remedy: str = "Write it again, or use a copy."
    """What the error for a damaged file tells the user to do."""
    separate_fields: tuple[str, ...] = ()
    """Fields of text that are stored beside the JSON, each under its name in the metadata, unless it is empty."""
    noun: str | None = None
    """What users call the content. If given, a file of other tensors is said to hold none, and not to be damaged."""

    def save(self, path: str | os.PathLike[str], tensors: Mapping[str, Tensor], fields: object) -> None:
        """Write `tensors`, from any device, and `fields`, which is anything that JSON can hold, to one file."""
        # safetensors refuses tensors that share memory or aren't contiguous.
        copies = {
            name: tensor.detach().cpu().clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()
        }
        metadata = {"format": self._full_name, "version": str(self.version), **self._encode_fields(fields)}
        metadata["sha256"] = self._checksum(copies, metadata)
        write_atomically(path, safetensors.torch.save(copies, metadata))

    def load(self, path: str | os.PathLike[str]) -> tuple[dict[str, Tensor], Any]:
        """Return the tensors and fields that `save` wrote. Refuse a file that is damaged, newer or of another kind."""
        try:
            tensors, metadata = read_tensors(path)
        except UNREADABLE as error:
            raise self.damaged_error(path) from error
        self._check_kind_and_version(path, metadata)
        if not self._is_intact(tensors, metadata):
            raise self.damaged_error(path)
        try:
            fields = self._decode_fields(metadata)
        except (KeyError, TypeError, json.JSONDecodeError) as error:  # Only a file without a checksum gets this far.
            raise self.damaged_error(path) from error
        return tensors, fields

    def damaged_error(self, path: str | os.PathLike[str]) -> DataError:
        """Return the error to raise for a file whose content isn't what `save` writes."""
        return DataError(f"{path} is damaged, or wasn't written by {self.writer}. {self.remedy}")

    @property
    def _full_name(self) -> str:
        """The format's name as the file records it, such as "lch_lens.circuit"."""
        return _FORMAT_PREFIX + self.name

    @property
    def _key_of_fields(self) -> str:
        """The metadata's key under which the JSON fields are stored."""
        return self.fields_key or self.name

    def _encode_fields(self, fields: object) -> dict[str, str]:
        """Return the metadata's entries for a result's fields: their JSON, and any `separate_fields` with text."""
        if not self.separate_fields:
            return {self._key_of_fields: json.dumps(fields)}
        assert isinstance(fields, Mapping)
        in_json = {name: value for name, value in fields.items() if name not in self.separate_fields}
        separate = {name: fields[name] for name in self.separate_fields if fields[name]}
        return {self._key_of_fields: json.dumps(in_json), **separate}

    def _decode_fields(self, metadata: Mapping[str, str]) -> Any:
        """Return a saved result's fields, from the metadata's JSON and its `separate_fields`, which may be absent."""
        fields = json.loads(metadata[self._key_of_fields])
        for name in self.separate_fields:
            fields[name] = metadata.get(name, "")
        return fields

    def _checksum(self, tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> str:
        """Return the hash of a file's tensors and fields, which `save` stores and `load` checks to detect damage."""
        keys = (self._key_of_fields, *self.separate_fields)
        return checksum(tensors, "".join(metadata.get(key, "") for key in keys))

    def _check_kind_and_version(self, path: str | os.PathLike[str], metadata: Mapping[str, str]) -> None:
        """Refuse a file of another of our formats or of a later version, so that it isn't reported as damaged."""
        file_format = metadata.get("format", "")
        if self.noun is not None and file_format != self._full_name:
            raise DataError(f"{path} holds tensors, but no {self.noun}. Give a file written by {self.writer}.")
        if not file_format.startswith(_FORMAT_PREFIX):
            return  # Another program's version means nothing here. `_is_intact` refuses that file.
        if file_format != self._full_name:
            raise DataError(f"{path} is of the format {file_format!r}. Give a file written by {self.writer}.")
        version = metadata.get("version", "")
        if version.isdecimal() and int(version) > self.version:
            raise DataError(f"{path} was written by a newer lch_lens. Upgrade to read it.")

    def _is_intact(self, tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> bool:
        """Return whether a file's content matches its checksum. An early file that has none must name this format."""
        if "sha256" not in metadata:
            return self.may_lack_checksum and metadata.get("format") == self._full_name
        return metadata["sha256"] == self._checksum(tensors, metadata)


class Hasher(Protocol):
    """A running hash, from hashlib or xxhash."""

    def update(self, data: bytes | memoryview, /) -> None:
        """Add bytes to the hash."""

    def hexdigest(self) -> str:
        """Return the hash of all the bytes added so far."""


def checksum(tensors: Mapping[str, Tensor], text: str, algorithm: Callable[[bytes], Hasher] = hashlib.sha256) -> str:
    """Return a hash of `text` and of CPU tensors: their names, dtypes, shapes and bytes. It reveals a damaged file."""
    hasher = algorithm(text.encode())
    for name, tensor in sorted(tensors.items()):
        hasher.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        if tensor.numel():
            # As bytes, because NumPy has no bfloat16.
            hasher.update(tensor.flatten().view(torch.uint8).numpy().data)
    return hasher.hexdigest()


def json_checksum(content: object) -> str:
    """Return a hash by which a damaged JSON value is detected. Key order, saving and loading don't change it."""
    # Saving turns keys that are numbers into strings, which sort differently.
    as_loaded = json.loads(json.dumps(content))
    return hashlib.sha256(json.dumps(as_loaded, sort_keys=True).encode()).hexdigest()
