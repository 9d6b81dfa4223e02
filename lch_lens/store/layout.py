"""A store's files: one manifest, and shards that each hold the rows of a run of examples."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch

from lch_lens.data.example import Example, digest
from lch_lens.data.rows import Rows
from lch_lens.errors import DataError
from lch_lens.files import write_atomically

FORMAT, VERSION = "lch_lens.store", 2
"""Version 2 is a packed store. Any other is still written as version 1, which earlier releases read."""
MANIFEST = "manifest.json"
SHARDS = "shard-*.safetensors"


@dataclass(frozen=True)
class Shard:
    """What a shard's header says."""

    first: int
    examples: int
    rows: int
    digest: str
    """Of its examples' contents and labels."""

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

    def write(self, folder: Path) -> None:
        """Replace the folder's manifest."""
        content = {"format": FORMAT, "version": VERSION if self.settings.get("pack") else 1, **asdict(self)}
        write_atomically(folder / MANIFEST, json.dumps(content, indent=1).encode())

    @classmethod
    def read(cls, folder: Path) -> Manifest:
        """Return the folder's manifest."""
        path = folder / MANIFEST
        if not path.is_file():
            raise DataError(f"{folder} isn't a centroid store: it has no {MANIFEST}. Make one with `lch-lens extract`.")
        try:
            content = json.loads(path.read_bytes())
            if content.pop("format") != FORMAT:
                raise ValueError("it is of another format")
            if (version := content.pop("version")) <= VERSION:
                shards = content.pop("shards")
                return cls(**content, shards=None if shards is None else [Shard(**shard) for shard in shards])
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise DataError(f"{path} is damaged, or isn't a centroid store's manifest ({error}).") from error
        raise DataError(f"{folder} was written by a newer lch_lens, in format {version}. Upgrade to read it.")


def shard_tensors(parts: list[Rows], examples: Sequence[Example]) -> dict[str, torch.Tensor]:
    """Join the rows of some examples into a shard's tensors. `parts` is emptied, to free them early."""
    rows = Rows.joined(parts)
    tensors = {name: getattr(rows, name) for name in ("example", "position", "token")}
    for kind in ("centroids", "activations"):
        tensors |= {f"{kind}.{index}": tensor for index, tensor in enumerate(getattr(rows, kind))}
    if origins := [example.origin for example in examples if example.origin is not None]:
        tensors["origin"] = torch.cat(origins)
    parts.clear()
    return tensors


def write_shard(folder: Path, first: int, examples: Sequence[Example], tensors: dict[str, torch.Tensor]) -> None:
    """Write the rows of a run of examples.

    It does no arithmetic: on a second thread, torch would start a second pool of workers, which slows the model's.
    """
    shard = Shard(first, len(examples), len(tensors["example"]), digest(examples))
    metadata = {"shard": asdict(shard), "labels": [example.label for example in examples]}
    if all(isinstance(example.value, Path) for example in examples):
        metadata["files"] = [example.name for example in examples]
    content = safetensors.torch.save(tensors, {key: json.dumps(value, default=str) for key, value in metadata.items()})
    write_atomically(folder / shard.file, content)


def open_shard(path: Path) -> tuple[Shard, Any]:
    """Return a shard's header, and the file, mapped into memory."""
    try:
        file = safetensors.safe_open(path, "pt")
        shard = Shard(**json.loads(file.metadata()["shard"]))
        if shard.file != path.name:
            raise ValueError(f"it was written as {shard.file}")
    except (safetensors.SafetensorError, FileNotFoundError, ValueError, KeyError, TypeError) as error:
        raise DataError(
            f"The shard {path} is missing, truncated or damaged ({error}). Copy it again, or run the extraction "
            "again, which redoes only that shard."
        ) from error
    return shard, file


def whole_shards(folder: Path) -> list[Shard]:
    """Return the headers of the folder's undamaged shards, in order."""
    shards = []
    for path in sorted(folder.glob(SHARDS)):
        try:
            shards.append(open_shard(path)[0])
        except DataError:
            continue
    return shards
