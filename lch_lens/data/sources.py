"""Whatever users pass as data, as one kind of source."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import replace
from itertools import islice, starmap
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from lch_lens.data.example import Example, Source, digest
from lch_lens.data.images import SUFFIXES, image_folder
from lch_lens.data.records import Fields, as_label, as_value, from_record
from lch_lens.data.text_files import READERS, TABLE_SUFFIXES, table_rows, text_file
from lch_lens.errors import DataError, check_count

Data = str | os.PathLike[str] | Iterable[Any] | Source


def open_data(
    data: Data,
    *,
    column: str | None = None,
    label_column: str | None = None,
    split: str | None = None,
    subset: str | None = None,
    streaming: bool = False,
    limit: int | None = None,
    allow_empty: bool = False,
) -> Source:
    """Return the examples of a file, a folder, a `datasets` dataset or its name, or any iterable.

    Args:
        column: The column that holds the text or the image. Left out: the one with a usual name.
        label_column: Likewise for the label, if there is one.
        split: The split of a dataset that has several.
        subset: The configuration of a dataset given by name.
        streaming: Stream a dataset given by name, rather than download it.
        limit: Take only this many examples, from the start.
        allow_empty: Let empty texts through, for `train_sae` and packing, which skip them.
    """
    fields = Fields(column, label_column, allow_empty)
    if isinstance(data, Source):
        source = data
    elif isinstance(data, str | os.PathLike):
        source = _named(data, fields, split, subset, streaming)
    elif any(cls.__module__.startswith("datasets.") for cls in type(data).__mro__):
        source = _dataset(data, fields, split, "the dataset")
    else:
        source = _iterable(data, fields)
    if source.length == 0:
        raise DataError("The data is empty. Pass at least one text, image or example.")
    if limit is None:
        return source
    check_count("limit", limit)
    length = None if source.length is None else min(limit, source.length)
    return replace(source, read=lambda: islice(source.read(), limit), length=length)


def has_column(data: str, name: str, **options: Any) -> bool:
    """Return whether some data has a column of just this name."""
    if (path := Path(data).expanduser()).suffix.lower() in TABLE_SUFFIXES:
        return name in next(table_rows(path), ({},))[0]
    return name in open_data(data, **options).columns


def _named(
    name: str | os.PathLike[str], fields: Fields, split: str | None, subset: str | None, streaming: bool
) -> Source:
    path = Path(name).expanduser()
    suffix, known = path.suffix.lower(), (*READERS, ".parquet")
    is_saved_dataset = any((path / marker).is_file() for marker in ("dataset_info.json", "dataset_dict.json"))
    if path.exists() and not is_saved_dataset and (split or subset):
        raise DataError(f"{path} is a file or a folder, which has no split or subset. Name the part's own path.")
    if path.is_dir() and not is_saved_dataset:
        return image_folder(path)
    if path.is_file() and suffix in READERS:
        return text_file(path, fields)
    if path.is_file() and suffix in SUFFIXES:
        return _iterable([path], fields)
    if path.is_file() and suffix != ".parquet":
        raise DataError(f"{path.name} isn't a kind of file that lch_lens reads. Save it as {', '.join(known)}.")
    is_hub_name = isinstance(name, str) and suffix not in (*known, *SUFFIXES) and name[:1].isalnum()
    if not path.exists() and not (is_hub_name and len(path.parts) <= 2):
        raise DataError(f"There is no file or folder {str(name)!r}. Check the path; pass texts themselves in a list.")

    import datasets
    from pyarrow import parquet

    try:
        if path.is_file():
            length = parquet.read_metadata(path).num_rows
            dataset = datasets.IterableDataset.from_parquet(str(path))
        elif is_saved_dataset:
            dataset = datasets.load_from_disk(str(path))
        else:
            dataset = datasets.load_dataset(str(name), subset, streaming=streaming)
    except (OSError, ValueError, RuntimeError) as error:
        what = "can't be read" if path.exists() else "is no file or folder, and no dataset that can be loaded"
        raise DataError(f"{str(name)!r} {what}: {str(error).splitlines()[0][:300]}") from error
    source = _dataset(dataset, fields, split, path.name)
    return replace(source, length=length, identity=lambda: digest(source.read())) if path.is_file() else source


def _dataset(dataset: Any, fields: Fields, split: str | None, where: str) -> Source:
    import datasets

    if isinstance(dataset, Mapping):
        if split not in dataset and (split is not None or len(dataset) > 1):
            raise DataError(f"{where} has the splits {list(dataset)}. Choose one with split= (--split).")
        dataset = dataset[split or next(iter(dataset))]
    if not isinstance(dataset, datasets.Dataset | datasets.IterableDataset) or dataset.features is None:
        return _iterable(dataset, fields, where)
    column, label_column = fields.among(dataset.features, where)
    classes = getattr(dataset.features.get(label_column), "names", None)
    is_transformed = isinstance(dataset, datasets.Dataset) and dataset.format["type"] == "custom"
    if isinstance(dataset.features[column], datasets.Image) and not is_transformed:
        dataset = dataset.cast_column(column, datasets.Image(decode=False))
    return replace(
        _iterable(dataset, replace(fields, column=column, label_column=label_column), where),
        classes=classes,
        columns=tuple(dataset.features),
    )


def _iterable(items: Any, fields: Fields, where: str = "the data") -> Source:
    if isinstance(items, torch.utils.data.DataLoader):
        items = items.dataset
    elif isinstance(items, pd.DataFrame):
        items = items.to_dict("records")
    elif isinstance(items, pd.Series):
        items = items.tolist()
    if isinstance(items, Mapping | set) or not (isinstance(items, Iterable) or hasattr(items, "__getitem__")):
        raise DataError(
            f"The data must be a list, a tensor, a dataset, a file or a folder, not {type(items).__name__}."
        )
    length = len(items) if isinstance(items, Sized) else None

    columns = None

    def example(index: int, item: Any) -> Example:
        nonlocal columns
        name = str(item) if isinstance(item, Path) else f"example {index} of {where}"
        if isinstance(item, Mapping) and item.keys() != {"bytes", "path"}:
            columns = columns or fields.among(item, where)
            return _unpadded(from_record(item, columns, name, fields), item)
        if isinstance(item, tuple) and len(item) == 2:
            return Example(as_value(item[0], name, allow_empty=fields.allow_empty), name, as_label(item[1]))
        return Example(as_value(item, name, allow_empty=fields.allow_empty), name)

    def read() -> Iterator[Example]:
        each = iter(items) if isinstance(items, Iterable) else map(items.__getitem__, range(len(items)))
        return starmap(example, enumerate(each))

    in_memory = isinstance(items, list | tuple | torch.Tensor)
    is_indexed = length is not None and hasattr(items, "__getitem__")
    is_indexed &= not isinstance(items, torch.utils.data.IterableDataset)
    return Source(
        read,
        length,
        lambda: digest(read()) if in_memory else None,
        once=isinstance(items, Iterator),
        at=(lambda index: example(index, items[index])) if is_indexed else None,
    )


def _unpadded(example: Example, record: Mapping[str, Any]) -> Example:
    """Take the padding out of a row that was tokenised beforehand."""
    if "attention_mask" not in record or not isinstance(example.value, torch.Tensor):
        return example
    return replace(example, value=example.value[torch.as_tensor(record["attention_mask"]).bool()])
