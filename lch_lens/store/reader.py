"""Reading a store."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from lch_lens.calls import public
from lch_lens.errors import CentroidError, DataError, SpanError, check_count
from lch_lens.spans import Span, counted_from_start, from_fields
from lch_lens.store.store_format import Manifest, Shard, open_shard, whole_shards

Index = int | slice | Sequence[int] | Tensor | None
_MOST_OPEN = 16384
"""Shards kept mapped. Linux allows a process 65,530 maps."""


@dataclass(frozen=True)
class StoreBatch:
    """Rows of a store, with everything that belongs to them.

    Attributes:
        centroids: `[row, d]`.
        activations: The span's outputs, if they were stored.
        labels: Each row's example's, if the data has them.
        examples: Each row's example, counted from 0.
        positions: Each row's place in its example.
    """

    centroids: Float[Tensor, "row d"]
    activations: Float[Tensor, "row d_end"] | None
    labels: Tensor | None
    examples: Int[Tensor, " row"]
    positions: Int[Tensor, " row"]


@public
class CentroidStore:
    """The rows that an extraction wrote, in example then position order. Only the shards asked for are read, each
    checked against its checksum when it is first used.

    Args:
        path: The store's folder.
        span: Which span to read, if the store has several.

    Example:
        >>> lch.CentroidStore(store.path)[:10]
    """

    def __init__(self, path: str | os.PathLike[str], span: Span | None = None) -> None:
        self.path = Path(path).expanduser()
        self._manifest = manifest = Manifest.read(self.path)
        if manifest.shards is None:
            done = sum(shard.examples for shard in whole_shards(self.path, manifest))
            raise DataError(
                f"The store {self.path} is unfinished: {done:,} examples have been extracted. "
                "Run the same extraction again to finish it."
            )
        self._shards = manifest.shards
        for shard in self._shards:
            self._opened(shard, verify=False)
        self._starts = torch.tensor([0, *(shard.rows for shard in self._shards)], device="cpu").cumsum(dim=0)
        self._open: dict[int, Any] = {}
        self.spans: list[Span] = [from_fields(span) for span in manifest.settings["spans"]]
        self._default = None if span is None else self._number(span)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __repr__(self) -> str:
        return f"CentroidStore({str(self.path)!r}: {len(self):,} rows of {', '.join(map(repr, self.spans))})"

    def __getitem__(self, rows: Index) -> Tensor:
        return self.read(rows)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_open": {}}  # A DataLoader's workers map the files for themselves.

    @property
    def metadata(self) -> dict[str, Any]:
        """How the store was made: its "model" and its "settings"."""
        model = {name: value for name, value in self._manifest.model.items() if name != "identity"}
        return json.loads(json.dumps({"model": model, "settings": self._manifest.settings}))

    def read(self, rows: Index = None, *, span: Span | None = None, activations: bool = False) -> Tensor:
        """Return centroids as `[rows, d]`, or the matching activations. `rows` indexes; left out, it is all.

        Args:
            rows: An integer, a slice, a list or a mask. Left out: all.
            span: Which span, if the store has several.
            activations: Read the span's outputs instead.
        """
        if activations and not self._manifest.settings["activations"]:
            raise CentroidError("This store has no activations. Extract it with activations=True (--activations).")
        return self._gather(f"{'activations' if activations else 'centroids'}.{self._number(span)}", rows)

    def batches(
        self, batch_size: int, *, shuffle: bool = True, seed: int = 0, span: Span | None = None
    ) -> Iterator[StoreBatch]:
        """Yield every row once. The order depends on the seed alone; the last batch may be short.

        Args:
            batch_size: Rows in a batch.
            shuffle: Whether to take them in a random order.
            seed: Seeds all that is random. The global generator is left alone.
            span: Which span, if the store has several.
        """
        check_count("batch_size", batch_size)
        self._number(span)
        generator = torch.Generator().manual_seed(seed)
        order = (
            torch.randperm(len(self), generator=generator, device="cpu")
            if shuffle
            else torch.arange(len(self), device="cpu")
        )
        return (self._batch(order[low : low + batch_size], span) for low in range(0, len(self), batch_size))

    def _batch(self, rows: Tensor, span: Span | None) -> StoreBatch:
        examples, labels = self._gather("example", rows), self._labelled[0]
        has_activations = self._manifest.settings["activations"]
        return StoreBatch(
            self.read(rows, span=span),
            self.read(rows, span=span, activations=True) if has_activations else None,
            None if labels is None else labels[examples],
            examples,
            self._gather("position", rows),
        )

    @cached_property
    def examples(self) -> Int[Tensor, " row"]:
        """Each row's example, by its place in the data."""
        return self._gather("example", None)

    @cached_property
    def positions(self) -> Int[Tensor, " row"]:
        """Each row's position in its example."""
        return self._gather("position", None)

    @cached_property
    def token_ids(self) -> Int[Tensor, " row"]:
        """Each row's token; -1 where the input wasn't text."""
        return self._gather("token", None)

    @cached_property
    def documents(self) -> Int[Tensor, " row"]:
        """Each row's text, by its place in the data; -1 for the BOS that packing adds. Unless packed, it is
        `examples`."""
        return self._gather("origin", None)[:, 0] if self._manifest.settings.get("pack") else self.examples

    @cached_property
    def document_positions(self) -> Int[Tensor, " row"]:
        """Each row's place among that text's own tokens, likewise. Unless packed, it is `positions`."""
        return self._gather("origin", None)[:, 1] if self._manifest.settings.get("pack") else self.positions

    @property
    def labels(self) -> Tensor | None:
        """Each row's label. Numbers are kept as they are; names become indices into `classes`."""
        labels = self._labelled[0]
        return None if labels is None else labels[self.examples]

    @property
    def classes(self) -> list[str] | None:
        """The name of each label, if labels have names."""
        return self._labelled[1]

    @cached_property
    def files(self) -> list[str] | None:
        """Each example's file, if the examples were image files."""
        return self._listed("files") or None

    @cached_property
    def _labelled(self) -> tuple[Tensor | None, list[str] | None]:
        labels = self._listed("labels")
        if all(label is None for label in labels):
            return None, None
        try:
            numbers = torch.tensor(labels, device="cpu")
            return numbers.long() if numbers.dtype == torch.bool else numbers, self._manifest.classes
        except (TypeError, ValueError, RuntimeError):
            names = [label if isinstance(label, str) else json.dumps(label) for label in labels]
            codes = {name: code for code, name in enumerate(sorted(set(names)))}
            return torch.tensor([codes[name] for name in names], device="cpu"), list(codes)

    @property
    def _digest(self) -> str:
        return hashlib.sha256("".join(shard.digest for shard in self._shards).encode()).hexdigest()

    def _listed(self, key: str) -> list[Any]:
        lists = (self._file(index).metadata().get(key, "[]") for index in range(len(self._shards)))
        return [item for text in lists for item in json.loads(text)]

    def _number(self, span: Span | None) -> int:
        if span is None and (self._default is not None or len(self.spans) == 1):
            return self._default or 0
        if isinstance(span, Span):
            span = counted_from_start(span, self._manifest.model["n_layers"])
        if span not in self.spans:
            raise SpanError(f"This store holds {self.spans}. Pass one of those Span objects as span=.")
        return self.spans.index(span)

    def _file(self, index: int) -> Any:
        if index not in self._open:
            if len(self._open) >= _MOST_OPEN:
                self._open.popitem()
            self._open[index] = self._opened(self._shards[index], verify=True)
        return self._open[index]

    def _opened(self, shard: Shard, *, verify: bool) -> Any:
        found, file = open_shard(self.path / shard.file, verify=verify)
        if found != shard:
            raise DataError(
                f"{self.path / shard.file} belongs to another store. If this one was overwritten, open it again. "
                "Otherwise run its extraction again, which redoes only that shard."
            )
        return file

    def _gather(self, name: str, rows: Index) -> Tensor:
        if rows is None:
            return torch.cat([self._file(index).get_tensor(name) for index in range(len(self._shards))])
        index = self._checked(rows)
        flat = index.flatten()
        shards, order = (torch.searchsorted(self._starts, flat, right=True) - 1).sort()
        numbers, counts = shards.unique_consecutive(return_counts=True)
        like = self._file(0).get_tensor(name)
        gathered = like.new_empty(len(flat), *like.shape[1:])
        for number, places in zip(numbers.tolist(), order.split(counts.tolist()), strict=False):
            gathered[places] = self._file(number).get_tensor(name)[flat[places] - self._starts[number]]
        return gathered.view(*index.shape, *like.shape[1:])

    def _checked(self, rows: Index) -> Tensor:
        if isinstance(rows, slice):
            picked = range(len(self))[rows]
            return picked.start + picked.step * torch.arange(len(picked), device="cpu")
        index = torch.as_tensor(rows, device="cpu")
        if index.dtype == torch.bool and index.shape == (len(self),):
            return index.nonzero()[:, 0]
        is_whole = not (index.is_floating_point() or index.dtype == torch.bool)
        if index.numel() and not (is_whole and -len(self) <= index.min() and index.max() < len(self)):
            raise IndexError(
                f"This store has {len(self):,} rows. Index it with integers below that, a slice or a mask."
            )
        return index.long() % len(self)
