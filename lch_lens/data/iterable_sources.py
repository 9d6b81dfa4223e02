"""The examples in Python objects: lists, tensors, DataFrames, iterators, torch datasets and `datasets` datasets."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from lch_lens.data.example import Example, Source, digest
from lch_lens.data.readers.records import Columns, RecordOptions, as_value, example_from_record, to_python
from lch_lens.errors import DataError
from lch_lens.models.pretrained.tokens import Chat


def dataset_source(dataset: Any, options: RecordOptions, split: str | None, data_name: str) -> Source:
    """Return the examples of a `datasets` dataset, or of one `split` of it, with the names of its classes.

    Messages refer to the dataset as `data_name`.
    """
    import datasets

    if isinstance(dataset, Mapping):
        dataset = _choose_split(dataset, split, data_name)
    if not isinstance(dataset, datasets.Dataset | datasets.IterableDataset) or dataset.features is None:
        return iterable_source(dataset, options, data_name)
    columns = options.choose_columns(dataset.features, data_name)
    classes = getattr(dataset.features.get(columns.label), "names", None)
    has_transform = isinstance(dataset, datasets.Dataset) and dataset.format["type"] == "custom"
    if isinstance(dataset.features[columns.input], datasets.Image) and not has_transform:
        # An image is then decoded only when it is used. A user's transform expects it decoded already.
        dataset = dataset.cast_column(columns.input, datasets.Image(decode=False))
    options = replace(options, column=columns.input, label_column=columns.label)
    source = iterable_source(dataset, options, data_name)
    return replace(source, classes=classes, columns=tuple(dataset.features))


def _choose_split(splits: Mapping[Any, Any], split: str | None, data_name: str) -> Any:
    """Return the dataset of the `split` that the user named, or of the only split. Among several, never guess."""
    if split not in splits and (split is not None or len(splits) > 1):
        raise DataError(f"{data_name} has the splits {list(splits)}. Choose one with split= (--split).")
    return splits[split or next(iter(splits))]


def iterable_source(data: Any, options: RecordOptions, data_name: str = "the data") -> Source:
    """Return the examples of anything that can be iterated or indexed. Messages refer to it as `data_name`."""
    items = _items_of(data)
    reader = _ItemReader(items, options, data_name)
    length = len(items) if isinstance(items, Sized) else None
    is_in_memory = isinstance(items, list | tuple | torch.Tensor)
    # torch's IterableDataset inherits a `__getitem__` that only raises.
    can_index = hasattr(items, "__getitem__") and not isinstance(items, torch.utils.data.IterableDataset)
    return Source(
        reader.read,
        length,
        quick_digest=lambda: digest(reader.read()) if is_in_memory else None,
        is_single_use=isinstance(items, Iterator),
        example_at=reader.example_at if can_index and length is not None else None,
    )


def _items_of(data: Any) -> Any:
    """Return a collection with one item for each example, and refuse data that has no examples in a fixed order.

    Of a DataLoader only the dataset is taken, since its batches and its shuffling aren't wanted.
    """
    if isinstance(data, torch.utils.data.DataLoader):
        data = data.dataset
    elif isinstance(data, pd.DataFrame):
        data = data.to_dict("records")
    elif isinstance(data, pd.Series):
        data = data.tolist()
    has_items = isinstance(data, Iterable) or hasattr(data, "__getitem__")
    if isinstance(data, Mapping | set) or not has_items:
        raise DataError(f"The data must be a list, a tensor, a dataset, a file or a folder, not {type(data).__name__}.")
    return data


class _ItemReader:
    """Turns the items of a user's collection into examples, as they are asked for."""

    def __init__(self, items: Any, options: RecordOptions, data_name: str) -> None:
        self._items = items
        self._options = options
        self._data_name = data_name
        self._columns: Columns | None = None
        """If the items are dicts, the keys of the input and the label. The first dict that is read decides them."""

    def read(self) -> Iterator[Example]:
        """Return an iterator over all the examples, in order."""
        if isinstance(self._items, Iterable):
            return (self._to_example(index, item) for index, item in enumerate(self._items))
        return map(self.example_at, range(len(self._items)))  # A torch dataset may only have indices.

    def example_at(self, index: int) -> Example:
        """Return the example at an index, without reading the ones before it."""
        return self._to_example(index, self._items[index])

    def _to_example(self, index: int, item: Any) -> Example:
        """Return the example in an item, which is a dict of columns, an `(input, label)` pair or a bare input."""
        name = str(item) if isinstance(item, Path) else f"example {index} of {self._data_name}"
        allow_empty = self._options.allow_empty
        # A dict of just these two keys is an image that `datasets` hasn't decoded.
        if isinstance(item, Mapping) and item.keys() != {"bytes", "path"}:
            self._columns = self._columns or self._options.choose_columns(item, self._data_name)
            return example_from_record(item, self._columns, name, allow_empty=allow_empty)
        if isinstance(item, tuple) and len(item) == 2 and not Chat.of(item):
            value, label = item
            return Example(as_value(value, name, allow_empty=allow_empty), name, to_python(label))
        return Example(as_value(item, name, allow_empty=allow_empty), name)
