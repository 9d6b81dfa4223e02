"""Files that are whole or absent, and safetensors files that carry their format, version and checksum."""

from __future__ import annotations

import hashlib
import json
import os
import tempfile
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from lch_lens.errors import DataError

PARTIAL = ".partial"
UNREADABLE = (safetensors.SafetensorError, RuntimeError, AttributeError, KeyError, ValueError)
"""What opening a damaged safetensors file may raise."""


def write_atomically(path: str | os.PathLike[str], content: bytes) -> None:
    """Write a file so that a kill or a full disk leaves whatever was there before."""
    path = Path(path).expanduser()
    if path.is_dir():
        raise DataError(f"{path} is a folder. Name a file.")
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}{PARTIAL}")
    try:
        with partial.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        partial.unlink(missing_ok=True)


def read_tensors(path: str | os.PathLike[str]) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return a safetensors file's tensors and metadata. It is read once, so it may be replaced meanwhile; and an
    `OSError` says nothing of what it holds."""
    content = Path(path).expanduser().read_bytes()
    tensors = safetensors.torch.load(content)
    return tensors, json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")]).get("__metadata__") or {}


def is_writable(folder: Path) -> bool:
    """Return whether a file can be written in a folder."""
    try:
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            return bool(file.write(b"."))
    except OSError:
        return False


@dataclass(frozen=True)
class Format:
    """A kind of file: tensors, and fields as JSON in the metadata under its name."""

    name: str
    version: int
    writer: str
    """The method that writes it, for messages."""

    def save(self, path: str | os.PathLike[str], tensors: Mapping[str, Tensor], fields: Any) -> None:
        """Write a file."""
        own = {
            name: tensor.detach().cpu().clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()
        }
        metadata = {"format": f"lch_lens.{self.name}", "version": str(self.version), self.name: json.dumps(fields)}
        write_atomically(path, safetensors.torch.save(own, metadata | {"sha256": checksum(own, metadata[self.name])}))

    def load(self, path: str | os.PathLike[str]) -> tuple[dict[str, Tensor], Any]:
        """Return a file's tensors and fields."""
        damaged = DataError(f"{path} is damaged, or wasn't written by {self.writer}. Write it again, or use a copy.")
        try:
            tensors, metadata = read_tensors(path)
        except UNREADABLE as error:
            raise damaged from error
        version = metadata.get("version", "")
        if (kind := metadata.get("format", "")).startswith("lch_lens.") and kind != f"lch_lens.{self.name}":
            raise DataError(f"{path} is of the format {kind!r}. Give a file written by {self.writer}.")
        if kind.startswith("lch_lens.") and version.isdecimal() and int(version) > self.version:
            raise DataError(f"{path} was written by a newer lch_lens. Upgrade to read it.")
        if metadata.get("sha256") != checksum(tensors, metadata.get(self.name, "")):
            raise damaged
        return tensors, json.loads(metadata[self.name])


def checksum(tensors: Mapping[str, Tensor], text: str, kind: Any = hashlib.sha256) -> str:
    """Return a hash of a text, and of some tensors on the CPU with their names, types and shapes."""
    total = kind(text.encode())
    for name, tensor in sorted(tensors.items()):
        total.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        total.update(tensor.flatten().view(torch.uint8).numpy().data if tensor.numel() else b"")
    return total.hexdigest()


def json_checksum(content: Any) -> str:
    """Return a hash of what JSON holds, however its file is laid out."""
    return hashlib.sha256(json.dumps(json.loads(json.dumps(content)), sort_keys=True).encode()).hexdigest()
