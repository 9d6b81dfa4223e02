"""`CentroidStore`: reading the rows that `extract` wrote."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import safetensors
import torch
from jaxtyping import Float, Int, Shaped
from torch import Tensor

from lch_lens.calls import public
from lch_lens.errors import CentroidError, DataError, SpanError, check_count
from lch_lens.spans import Span, counted_from_start, span_from_fields
from lch_lens.store.label_tensors import EncodedLabels, encode_labels
from lch_lens.store.shuffling import Windows
from lch_lens.store.store_format import Manifest, Shard, finished_shards, open_shard

Index = int | slice | Sequence[int] | Tensor | None
"""A choice of rows: an integer, a slice, a list or tensor of integers, a boolean mask, or None for all."""

_MAX_MAPPED_SHARDS = 16384
"""How many shards stay mapped into memory at once. Linux allows a process 65,530 maps."""


@dataclass(frozen=True)
class StoreBatch:
    """Some rows of a store, with everything that belongs to them.

    Attributes:
        centroids: The rows, `[row, d]`.
        activations: The span's outputs at the same tokens, if they were stored.
        labels: The label of each row's example, if the data has labels.
        examples: The index of each row's example in the data.
        positions: Each row's position in its example.
    """

    centroids: Float[Tensor, "row d"]
    activations: Float[Tensor, "row d_end"] | None
    labels: Shaped[Tensor, "row ..."] | None
    examples: Int[Tensor, " row"]
    positions: Int[Tensor, " row"]


def _select(batch: StoreBatch, rows: Int[Tensor, " chosen"]) -> StoreBatch:
    """Return a copy of some of a batch's rows."""
    tensors = {name: tensor.index_select(0, rows) for name, tensor in vars(batch).items() if tensor is not None}
    return replace(batch, **tensors)


@public
class CentroidStore:
    """The rows that `extract` wrote: one for each stored token, in order of example and then of position.

    A shard is read only when its rows are asked for, and is checked against its checksum at that first use.

    Args:
        path: The store's folder.
        span: The span to read by default, if the store has several.

    Example:
        >>> lch.CentroidStore(store.path)[:10]
    """

    def __init__(self, path: str | os.PathLike[str], span: Span | None = None) -> None:
        self.path = Path(path).expanduser()
        self._manifest = Manifest.read(self.path)
        if self._manifest.shards is None:
            n_extracted = sum(shard.examples for shard in finished_shards(self.path, self._manifest))
            raise DataError(
                f"The store {self.path} is unfinished: {n_extracted:,} examples have been extracted. "
                "Run the same extraction again to finish it."
            )
        self._shards = self._manifest.shards
        for shard in self._shards:  # A missing shard is refused now, and not in the middle of training.
            self._open_listed_shard(shard, verify=False)
        row_counts = [shard.rows for shard in self._shards]
        self._first_rows = torch.tensor([0, *row_counts], device="cpu").cumsum(dim=0)
        """The index of each shard's first row, and lastly the number of rows."""
        self._mapped_files: dict[int, safetensors.safe_open] = {}
        self._verified_shards: set[int] = set()
        self.spans: list[Span] = [span_from_fields(fields) for fields in self._manifest.settings["spans"]]
        self._default_span_index = None if span is None else self._span_index(span)

    def __len__(self) -> int:
        return int(self._first_rows[-1])

    def __repr__(self) -> str:
        spans = ", ".join(map(repr, self.spans))
        return f"CentroidStore({str(self.path)!r}: {len(self):,} rows of {spans})"

    def __getitem__(self, rows: Index) -> Float[Tensor, "*rows d"]:
        """Return some centroids of the default span, as `read` does."""
        return self.read(rows)

    def __getstate__(self) -> dict[str, object]:
        """Leave out the mapped files, which can't be pickled. A DataLoader's workers map them for themselves."""
        return vars(self) | {"_mapped_files": {}, "_verified_shards": set()}

    @property
    def metadata(self) -> dict[str, Any]:
        """How the store was made: its "model", without the bulky record of its identity, and its "settings"."""
        model = {name: value for name, value in self._manifest.model.items() if name != "identity"}
        # This makes a deep copy, so that a caller can't change the manifest.
        return json.loads(json.dumps({"model": model, "settings": self._manifest.settings}))

    def read(
        self, rows: Index = None, *, span: Span | None = None, activations: bool = False
    ) -> Float[Tensor, "*rows d"]:
        """Return some centroids as `[rows, d]`, or the activations at the same tokens.

        Args:
            rows: An integer, a slice, a list or a mask. Defaults to all rows.
            span: Which span to read, if the store has several.
            activations: Read the span's outputs in place of its centroids.
        """
        if activations and not self._manifest.settings["activations"]:
            raise CentroidError("This store has no activations. Extract it with activations=True (--activations).")
        kind = "activations" if activations else "centroids"
        return self._read_tensor(f"{kind}.{self._span_index(span)}", rows)

    def batches(
        self, batch_size: int, *, shuffle: bool = True, seed: int = 0, span: Span | None = None
    ) -> Iterator[StoreBatch]:
        """Yield every row once, in batches. The last batch may be short.

        Args:
            batch_size: Rows in a batch.
            shuffle: Whether to take the rows in a random order. A store of over 256 MB is read in short runs of rows
                from all over it, which are mixed 256 MB at a time.
            seed: Decides that order. The global generator is left alone.
            span: Which span to read, if the store has several.
        """
        check_count("batch_size", batch_size)
        self._span_index(span)  # A wrong span is refused now, and not at the first batch.
        if shuffle:
            return self._shuffled_batches(batch_size, torch.Generator().manual_seed(seed), span)
        return (self._read_batch(rows, span) for rows in torch.arange(len(self), device="cpu").split(batch_size))

    def _shuffled_batches(self, batch_size: int, generator: torch.Generator, span: Span | None) -> Iterator[StoreBatch]:
        """Yield every row once in a random order, reading a window of that order at a time."""
        windows = self._windows(len(self))
        order = windows.shuffled(partial(torch.randperm, generator=generator, device="cpu"))
        for stretch in windows.reads(batch_size):
            rows, places = order[stretch].sort()
            window = self._read_batch(rows, span)
            for places_of_batch in places.argsort().split(batch_size):
                yield _select(window, places_of_batch)
            del window  # It is freed before the next is read.

    def _windows(self, n_rows: int) -> Windows:
        """Return the windows in which to shuffle some rows. They go by the widest span, so all spans share an order."""
        file = self._shard_file(0)
        kinds = ("centroids", "activations") if self._manifest.settings["activations"] else ("centroids",)
        bytes_by_span = (
            sum(file.get_tensor(f"{kind}.{span_index}")[0].nbytes for kind in kinds)
            for span_index in range(len(self.spans))
        )
        return Windows(n_rows, row_bytes=max(bytes_by_span))

    def _read_batch(self, rows: Int[Tensor, " row"], span: Span | None) -> StoreBatch:
        """Return the centroids at some rows, with their activations, labels, examples and positions."""
        examples = self._read_tensor("example", rows)
        example_labels = self._example_labels.values
        has_activations = self._manifest.settings["activations"]
        return StoreBatch(
            centroids=self.read(rows, span=span),
            activations=self.read(rows, span=span, activations=True) if has_activations else None,
            labels=None if example_labels is None else example_labels[examples],
            examples=examples,
            positions=self._read_tensor("position", rows),
        )

    @cached_property
    def examples(self) -> Int[Tensor, " row"]:
        """The index of each row's example in the data."""
        return self._read_tensor("example")

    @cached_property
    def positions(self) -> Int[Tensor, " row"]:
        """Each row's position in its example."""
        return self._read_tensor("position")

    @cached_property
    def token_ids(self) -> Int[Tensor, " row"]:
        """Each row's token id, or -1 if the input wasn't text."""
        return self._read_tensor("token")

    @cached_property
    def documents(self) -> Int[Tensor, " row"]:
        """The index in the data of the text that each row came from, or -1 for a BOS that packing added.

        With `pack=`, an example is a context that may hold several texts. Without it, this is the same as `examples`.
        """
        if not self._manifest.settings.get("pack"):
            return self.examples
        return self._read_tensor("origin")[:, 0]

    @cached_property
    def document_positions(self) -> Int[Tensor, " row"]:
        """Each row's position in the text that it came from, or -1 for a BOS that packing added.

        Without `pack=`, this is the same as `positions`.
        """
        if not self._manifest.settings.get("pack"):
            return self.positions
        return self._read_tensor("origin")[:, 1]

    @property
    def labels(self) -> Shaped[Tensor, "row ..."] | None:
        """The label of each row's example, if any. Numbers are kept, and names become indices into `classes`."""
        example_labels = self._example_labels.values
        return None if example_labels is None else example_labels[self.examples]

    @property
    def classes(self) -> list[str] | None:
        """The name that each value of `labels` stands for, if the labels have names."""
        return self._example_labels.classes

    @cached_property
    def files(self) -> list[str] | None:
        """Each example's file, if the examples were image files."""
        return self._per_example("files") or None

    @cached_property
    def _example_labels(self) -> EncodedLabels:
        """The labels as a tensor with an entry for each example, and the names of their classes."""
        return encode_labels(self._per_example("labels"), self._manifest.classes)

    @property
    def _examples_digest(self) -> str:
        """A hash of the examples that were extracted, by which `train_sae` recognises its data."""
        shard_digests = "".join(shard.digest for shard in self._shards)
        return hashlib.sha256(shard_digests.encode()).hexdigest()

    def _per_example(self, key: str) -> list[Any]:
        """Return every example's entry in a list that the shards' headers hold: their "labels" or their "files"."""
        entries = []
        for shard_index in range(len(self._shards)):
            header = self._shard_file(shard_index).metadata()
            entries += json.loads(header.get(key, "[]"))
        return entries

    def _span_index(self, span: Span | None) -> int:
        """Return a span's index in `spans`, which numbers its tensors in the shards. None means the default span."""
        if span is None and self._default_span_index is not None:
            return self._default_span_index
        if span is None and len(self.spans) == 1:
            return 0
        if isinstance(span, Span):
            span = counted_from_start(span, self._manifest.model["n_layers"])
        if span not in self.spans:
            raise SpanError(f"This store holds {self.spans}. Pass one of those Span objects as span=.")
        return self.spans.index(span)

    def _shard_file(self, shard_index: int) -> safetensors.safe_open:
        """Return a shard's mapped file. It is verified when first opened, and then kept open for later reads."""
        if shard_index not in self._mapped_files:
            if len(self._mapped_files) >= _MAX_MAPPED_SHARDS:
                self._mapped_files.popitem()
            is_new = shard_index not in self._verified_shards
            self._mapped_files[shard_index] = self._open_listed_shard(self._shards[shard_index], verify=is_new)
            self._verified_shards.add(shard_index)
        return self._mapped_files[shard_index]

    def _open_listed_shard(self, shard: Shard, *, verify: bool) -> safetensors.safe_open:
        """Open the file of a shard that the manifest lists, and refuse it if its header is another shard's."""
        path = self.path / shard.file_name
        header, file = open_shard(path, verify=verify)
        if header != shard:
            raise DataError(
                f"{path} belongs to another store. If this one was overwritten, open it again. "
                "Otherwise run its extraction again, which redoes only that shard."
            )
        return file

    def _read_tensor(self, name: str, rows: Index = None) -> Shaped[Tensor, "..."]:
        """Return some rows of the tensor that each shard holds a part of under `name`, in the order asked for."""
        if rows is None:
            return torch.cat([self._shard_file(index).get_tensor(name) for index in range(len(self._shards))])
        index = self._row_indices(rows)
        flat_index = index.flatten()
        first_part = self._shard_file(0).get_tensor(name)
        row_shape = first_part.shape[1:]
        result = first_part.new_empty(len(flat_index), *row_shape)

        # The rows are read in the order in which they lie, so that each shard is visited once.
        sorted_rows, places = flat_index.sort()
        shard_of_row = torch.searchsorted(self._first_rows, sorted_rows, right=True) - 1
        shard_indices, counts = shard_of_row.unique_consecutive(return_counts=True)
        rows_by_shard = (sorted_rows - self._first_rows[shard_of_row]).split(counts.tolist())
        parts = zip(shard_indices.tolist(), rows_by_shard, result.split(counts.tolist()), strict=True)
        for shard_index, rows_in_shard, part in parts:
            torch.index_select(self._shard_file(shard_index).get_tensor(name), 0, rows_in_shard, out=part)
        if not torch.equal(sorted_rows, flat_index):
            result = result[places.argsort()]
        return result.view(*index.shape, *row_shape)

    def _row_indices(self, rows: Index) -> Int[Tensor, "*rows"]:
        """Return a choice of rows as indices from 0. Raise `IndexError` if it is out of range or isn't an index."""
        n_rows = len(self)
        if isinstance(rows, slice):
            sliced = range(n_rows)[rows]
            return sliced.start + sliced.step * torch.arange(len(sliced), device="cpu")
        index = torch.as_tensor(rows, device="cpu")
        if index.dtype == torch.bool and index.shape == (n_rows,):
            return index.nonzero()[:, 0]
        if index.numel() == 0:
            return index.long()
        is_integer = not (index.is_floating_point() or index.dtype == torch.bool)
        if not is_integer or index.min() < -n_rows or index.max() >= n_rows:
            raise IndexError(f"This store has {n_rows:,} rows. Index it with integers below that, a slice or a mask.")
        return index.long() % n_rows
