"""Whatever users pass as data, as one kind of source."""

from __future__ import annotations

import glob
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import replace
from itertools import islice, starmap
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from lch_lens.calls import public
from lch_lens.data.example import Example, Source, digest
from lch_lens.data.readers.file_sources import file_source, files_among
from lch_lens.data.readers.images import SUFFIXES, files_below, image_files
from lch_lens.data.readers.records import Fields, as_label, as_value, from_record
from lch_lens.data.readers.text_files import SUFFIXES as TEXT_SUFFIXES
from lch_lens.data.readers.text_files import TABLE_SUFFIXES, TextFile, kind_of
from lch_lens.errors import DataError, check_count
from lch_lens.models.pretrained.tokens import Chat

Data = str | os.PathLike[str] | Iterable[Any] | Source


@public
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
    encoding: str | None = None,
) -> Source:
    """Return the examples of a file, a folder, a `datasets` dataset or its name, or any iterable.

    Args:
        data: A file, a folder, a pattern or a list of `Path`s; a dataset or its name; a DataFrame; or any iterable.
        column: The column that holds the text or the image. Left out: the one with a usual name.
        label_column: Likewise for the label, if there is one.
        split: The split of a dataset that has several.
        subset: The configuration of a dataset given by name.
        streaming: Stream a dataset given by name, rather than download it.
        limit: Take only this many examples, from the start.
        allow_empty: Let empty texts through, for `train_sae` and packing, which skip them.
        encoding: That of text files, such as "cp1252" or "utf-16". Left out: UTF-8.

    Returns:
        The examples, which any function takes as its data. Print them to see how the first ones were read.

    Example:
        >>> data = lch.open_data("statements.csv", column="statement", limit=10)
    """
    fields = Fields(column, label_column, allow_empty)
    if isinstance(data, Source):
        source = data
    elif isinstance(data, str | os.PathLike):
        source = _named(data, fields, split, subset, streaming, encoding)
    elif any(cls.__module__.startswith("datasets.") for cls in type(data).__mro__):
        source = _dataset(data, fields, split, "the dataset")
    elif isinstance(data, list | tuple) and data and all(map(_is_text_file, data)):
        source = _listed(data, fields, encoding)
    else:
        source = _iterable([data] if Chat.of(data) else data, fields)
    if source.length == 0:
        raise DataError("The data is empty. Pass at least one text, image or example.")
    if limit is None:
        return source
    check_count("limit", limit)
    length = None if source.length is None else min(limit, source.length)
    return replace(source, read=lambda: islice(source.read(), limit), length=length)


def _is_text_file(item: Any) -> bool:
    return isinstance(item, str | Path) and os.path.isfile(item) and kind_of(Path(item)) in TEXT_SUFFIXES


def _listed(paths: Sequence[str | Path], fields: Fields, encoding: str | None) -> Source:
    if texts := [path for path in paths if isinstance(path, str)]:
        raise DataError(f"In a list a str is a text, but {texts[0]!r} is a file. Pass Paths, or one pattern.")
    files = [TextFile(Path(path), Path(path).name, encoding) for path in paths]
    if len({kind_of(file.path) for file in files}) > 1:
        raise DataError("These files are of several kinds. Pass files of one kind.")
    return file_source(files, fields)


def has_column(data: str, name: str, **options: Any) -> bool:
    """Return whether some data has a column of just this name."""
    if kind_of(path := Path(data).expanduser()) in TABLE_SUFFIXES and path.is_file():
        return name in next(TextFile(path, path.name, options.get("encoding")).rows([name.casefold()]), ({},))[0]
    return name in open_data(data, **options).columns


def _named(
    name: str | os.PathLike[str],
    fields: Fields,
    split: str | None,
    subset: str | None,
    streaming: bool,
    encoding: str | None,
) -> Source:
    path = Path(name).expanduser()
    is_saved_dataset = any((path / marker).is_file() for marker in ("dataset_info.json", "dataset_dict.json"))
    if (path.is_file() and split) or (path.exists() and subset and not is_saved_dataset):
        raise DataError(f"{path} is a file or a folder, which has no split or subset. Name the part's own path.")
    if path.is_file():
        if path.suffix.lower() in SUFFIXES:
            return _iterable([path], fields)
        if kind_of(path) not in TEXT_SUFFIXES:
            raise DataError(
                f"{path.name} isn't a kind of file that lch_lens reads. Save it as {', '.join(TEXT_SUFFIXES)}."
            )
        return file_source([TextFile(path, path.name, encoding)], fields)
    if not is_saved_dataset and (found := _files_of(path)) is not None:
        root, files = found
        if not any(file.suffix.lower() in SUFFIXES for file in files):
            return file_source(files_among(root, files, split, encoding), fields)
        if split:
            raise DataError(
                f"{path} holds images, whose folders are their labels, not splits. Name the part's own path."
            )
        return image_files(root, files)
    is_hub_name = isinstance(name, str) and kind_of(path) not in (*TEXT_SUFFIXES, *SUFFIXES) and name[:1].isalnum()
    if not path.exists() and not (is_hub_name and len(path.parts) <= 2 and not glob.has_magic(str(name))):
        raise DataError(f"There is no file or folder {str(name)!r}. Check the path; pass texts themselves in a list.")

    import datasets

    try:
        if is_saved_dataset:
            dataset = datasets.load_from_disk(str(path))
        else:
            dataset = datasets.load_dataset(str(name), subset, streaming=streaming)
    except (OSError, ValueError, RuntimeError) as error:
        what = "can't be read" if path.exists() else "is no file or folder, and no dataset that can be loaded"
        raise DataError(f"{str(name)!r} {what}: {str(error).splitlines()[0][:300]}") from error
    return _dataset(dataset, fields, split, path.name)


def _files_of(path: Path) -> tuple[Path, list[Path]] | None:
    """Return a folder and the files below it, or those that a pattern matches. Only * and ? make a pattern, so that a
    mistyped "p[1].csv" isn't read as its neighbour "p1.csv"."""
    if path.is_dir():
        return path, files_below(path)
    if not {"*", "?"} & set(str(path)):
        return None
    root = next(parent for parent in path.parents if not {"*", "?"} & set(str(parent)))
    matches = map(Path, glob.glob(str(path.relative_to(root)), root_dir=root, recursive=True))
    files = {(root / file).resolve(): file for file in sorted(matches, key=lambda file: -len(file.parts))}
    files = {real: file for real, file in files.items() if real.is_file()}
    return (root, sorted(files.values(), key=lambda file: file.parts)) if files else None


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
            return from_record(item, columns, name, fields)
        if isinstance(item, tuple) and len(item) == 2 and not Chat.of(item):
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
