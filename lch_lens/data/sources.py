"""`open_data`, which works out what kind of data a user passed, and hands it to the reader for that kind."""

from __future__ import annotations

import glob
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from lch_lens.calls import public
from lch_lens.data.example import Source
from lch_lens.data.iterable_sources import dataset_source, iterable_source
from lch_lens.data.readers.file_sources import file_source
from lch_lens.data.readers.folder_listing import Listing, choose_shards, list_files
from lch_lens.data.readers.images import IMAGE_SUFFIXES, image_source, is_image_file
from lch_lens.data.readers.records import RecordOptions
from lch_lens.data.readers.text_files import TABLE_SUFFIXES, TEXT_SUFFIXES, TextFile, kind_of
from lch_lens.errors import DataError, check_count
from lch_lens.models.pretrained.tokens import Chat

Data = str | os.PathLike[str] | Iterable[Any] | Source

_SAVED_DATASET_FILES = ("dataset_info.json", "dataset_dict.json")
"""A folder with one of these was written by the `datasets` library's `save_to_disk`."""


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
        column: The column that holds the text or the image. Defaults to the one with a usual name, such as "text".
        label_column: The column that holds the label. Defaults to the one with a usual name, such as "label", if any.
        split: The split of a dataset that has several, or of a folder whose shards are named for splits.
        subset: The configuration of a dataset given by name.
        streaming: Stream a dataset given by name, rather than download it.
        limit: Take only this many examples, from the start.
        allow_empty: Let empty texts through, for `train_sae` and packing, which skip them.
        encoding: The encoding of text files, such as "cp1252" or "utf-16". Defaults to UTF-8.

    Returns:
        The examples, which any function takes as its data. Print them to see how the first ones were read.

    Example:
        >>> data = lch.open_data("statements.csv", column="statement", limit=10)
    """
    options = _OpenOptions(RecordOptions(column, label_column, allow_empty), split, subset, streaming, encoding)
    source = _source_of(data, options)
    if source.length == 0:
        raise DataError("The data is empty. Pass at least one text, image or example.")
    if limit is None:
        return source
    check_count("limit", limit)
    length = None if source.length is None else min(limit, source.length)
    return replace(source, read=lambda: islice(source.read(), limit), length=length)


def has_column(
    data: str,
    name: str,
    *,
    column: str | None = None,
    split: str | None = None,
    subset: str | None = None,
    streaming: bool = False,
    encoding: str | None = None,
) -> bool:
    """Return whether a table's file or a `datasets` dataset has a column of exactly this `name`.

    The command line uses it to tell a column's name from a token. The other arguments are those of `open_data`.
    """
    path = Path(data).expanduser()
    if kind_of(path) in TABLE_SUFFIXES and path.is_file():
        first_row = next(TextFile(path, path.name, encoding).rows([name.casefold()]), None)
        return first_row is not None and name in first_row.cells
    source = open_data(data, column=column, split=split, subset=subset, streaming=streaming, encoding=encoding)
    return name in source.columns


@dataclass(frozen=True)
class _OpenOptions:
    """The options of `open_data` that the readers need, as it describes them."""

    records: RecordOptions
    split: str | None
    subset: str | None
    streaming: bool
    encoding: str | None


def _source_of(data: Data, options: _OpenOptions) -> Source:
    """Return the examples of any kind of data, choosing the reader by the data's type."""
    if isinstance(data, Source):
        return data
    if isinstance(data, str | os.PathLike):
        return _source_by_name(data, options)
    # The class is recognised by its module's name, because importing `datasets` is slow.
    if any(cls.__module__.startswith("datasets.") for cls in type(data).__mro__):
        return dataset_source(data, options.records, options.split, "the dataset")
    if isinstance(data, list | tuple) and data and all(map(_is_text_file, data)):
        return _source_of_file_list(data, options)
    if Chat.of(data):  # A list of messages is one example.
        return iterable_source([data], options.records)
    return iterable_source(data, options.records)


def _is_text_file(item: object) -> bool:
    """Return whether an item of a list is the path of an existing file of texts, or of a table."""
    return isinstance(item, str | Path) and os.path.isfile(item) and kind_of(Path(item)) in TEXT_SUFFIXES


def _source_of_file_list(paths: Sequence[str | Path], options: _OpenOptions) -> Source:
    """Return the examples in a list of files of one kind. Refuse a `str` among them, which could also be a text."""
    for path in paths:
        if isinstance(path, str):
            raise DataError(f"In a list a str is a text, but {path!r} is a file. Pass Paths, or one pattern.")
    files = [TextFile(Path(path), Path(path).name, options.encoding) for path in paths]
    if len({kind_of(file.path) for file in files}) > 1:
        raise DataError("These files are of several kinds. Pass files of one kind.")
    return file_source(files, options.records)


def _source_by_name(name: str | os.PathLike[str], options: _OpenOptions) -> Source:
    """Return the examples of a saved dataset, a file, a folder or a glob pattern, or else of a hub dataset."""
    path = Path(name).expanduser()
    if any((path / file).is_file() for file in _SAVED_DATASET_FILES):
        return _load_dataset(name, options, is_saved=True)
    if (path.is_file() and options.split) or (path.exists() and options.subset):
        raise DataError(f"{path} is a file or a folder, which has no split or subset. Name the part's own path.")
    if path.is_file():
        return _source_of_file(path, options)
    listing = list_files(path)
    if listing is not None:
        return _source_of_listing(path, listing, options)
    if not path.exists() and not _may_be_hub_name(name):
        raise DataError(f"There is no file or folder {str(name)!r}. Check the path; pass texts themselves in a list.")
    return _load_dataset(name, options, is_saved=False)


def _source_of_file(path: Path, options: _OpenOptions) -> Source:
    """Return the examples in one file: an image, texts or a table. Refuse any other kind of file."""
    if is_image_file(path):
        return iterable_source([path], options.records)
    if kind_of(path) not in TEXT_SUFFIXES:
        raise DataError(f"{path.name} isn't a kind of file that lch_lens reads. Save it as {', '.join(TEXT_SUFFIXES)}.")
    return file_source([TextFile(path, path.name, options.encoding)], options.records)


def _source_of_listing(path: Path, listing: Listing, options: _OpenOptions) -> Source:
    """Return the examples of the folder or glob pattern `path`: its images if any, or else its texts or tables."""
    if not any(map(is_image_file, listing.files)):
        return file_source(choose_shards(listing, options.split, options.encoding), options.records)
    if options.split:
        raise DataError(f"{path} holds images, whose folders are their labels, not splits. Name the part's own path.")
    return image_source(listing)


def _may_be_hub_name(name: str | os.PathLike[str]) -> bool:
    """Return whether a name looks like "dataset" or "owner/dataset", so that a mistyped path isn't sent to the hub."""
    if not isinstance(name, str) or not name[:1].isalnum() or glob.has_magic(name):
        return False
    path = Path(name)
    return len(path.parts) <= 2 and kind_of(path) not in (*TEXT_SUFFIXES, *IMAGE_SUFFIXES)


def _load_dataset(name: str | os.PathLike[str], options: _OpenOptions, *, is_saved: bool) -> Source:
    """Return the examples of a dataset that the `datasets` library loads: from its folder if `is_saved`, or by name."""
    import datasets

    path = Path(name).expanduser()
    try:
        if is_saved:
            dataset = datasets.load_from_disk(str(path))
        else:
            dataset = datasets.load_dataset(str(name), options.subset, streaming=options.streaming)
    except (OSError, ValueError, RuntimeError) as error:
        problem = "can't be read" if path.exists() else "is no file or folder, and no dataset that can be loaded"
        first_line = str(error).splitlines()[0]
        raise DataError(f"{str(name)!r} {problem}: {first_line[:300]}") from error
    return dataset_source(dataset, options.records, options.split, path.name)
