"""Texts in .txt, .jsonl, .csv and .tsv files, read a line at a time."""

from __future__ import annotations

import csv
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, TextIO

from lch_lens.data.example import Example, Source, digest
from lch_lens.data.records import Fields, from_record
from lch_lens.errors import DataError

_LONGEST_CELL = 2**26
_NUMBER = re.compile(r"0|-?[1-9]\d*|-?(0|[1-9]\d*)\.\d+([eE][-+]?\d+)?")


def text_file(path: Path, fields: Fields) -> Source:
    """Return the file's texts. It is read through once now, so that a bad line is met before any work is done."""

    def read() -> Iterator[Example]:
        with _opened(path) as file:
            yield from READERS[path.suffix.lower()](file, path.name, fields)

    return Source(read, sum(1 for _ in read()), lambda: digest(read()))


@contextmanager
def _opened(path: Path) -> Iterator[TextIO]:
    with path.open(encoding="utf-8-sig") as file:
        try:
            yield file
        except UnicodeDecodeError:
            raise DataError(f"{path.name} isn't UTF-8 text. Save it again as UTF-8.") from None


def _lines(file: TextIO, where: str) -> Iterator[tuple[str, str]]:
    for number, line in enumerate(file, start=1):
        if "\0" in line:
            raise DataError(f"Line {number} of {where} holds a NUL character. Save the file again as UTF-8 text.")
        if line.strip():
            yield line.removesuffix("\n"), f"line {number} of {where}"


def _txt(file: TextIO, where: str, fields: Fields) -> Iterator[Example]:
    if fields != Fields():
        raise DataError(f"{where} has one text a line, and no columns. Leave out column= and label_column=.")
    return (Example(line, name) for line, name in _lines(file, where))


def table_rows(path: Path) -> Iterator[tuple[dict[str, Any], str]]:
    """Yield each row of a table by its columns' names, and how a message refers to it."""
    suffix = path.suffix.lower()
    if not path.is_file():
        raise DataError(f"There is no table {str(path)!r}. Check the path.")
    if suffix not in TABLE_SUFFIXES:
        raise DataError(f"{path.name} isn't a table. Give a file that ends in one of {', '.join(TABLE_SUFFIXES)}.")
    if suffix == ".parquet":
        from pyarrow import ArrowException, parquet

        try:
            rows = parquet.ParquetFile(path).read().to_pylist()
        except ArrowException as error:
            raise DataError(f"{path.name} can't be read: {error}") from error
        yield from ((row, f"row {number} of {path.name}") for number, row in enumerate(rows, start=1))
        return
    with _opened(path) as file:
        yield from _TABLES[suffix](file, path.name)


def _json_rows(file: TextIO, where: str) -> Iterator[tuple[dict[str, Any], str]]:
    def parsed(text: str, name: str) -> Any:
        try:
            return json.loads(text)
        except json.JSONDecodeError as error:
            raise DataError(f"The JSON on {name} is invalid: {error.msg}. Put one whole object on a line.") from None

    is_array = where.lower().endswith(".json") and next(_lines(file, where), ("",))[0].lstrip().startswith("[")
    file.seek(0)
    rows: Any = ((parsed(line, name), name) for line, name in _lines(file, where))
    if is_array:
        rows = ((row, f"item {number} of {where}") for number, row in enumerate(parsed(file.read(), where), start=1))
    return ((row if isinstance(row, dict) else {"text": row}, name) for row, name in rows)


def _jsonl(file: TextIO, where: str, fields: Fields) -> Iterator[Example]:
    columns = None
    for record, name in _json_rows(file, where):
        columns = columns or fields.among(record, where)
        if columns[1] is None and (late := fields.among(record, name)[1]):
            raise DataError(f"There is a {late!r} on {name}, but not on the first line. Label every line, or none.")
        yield from_record(record, columns, name, fields)


def _delimited_rows(file: TextIO, where: str) -> Iterator[tuple[dict[str, Any], str]]:
    first = next((line for line, _ in _lines(file, where)), "")
    marks = "\t;," if where.lower().endswith(".tsv") else ",;\t"
    delimiter = max(marks, key=re.sub(r'"[^"]*"', "", first).count)
    file.seek(0)
    header: list[str] = []
    for cells, name in _cells(file, where, delimiter):
        if not header:
            # A name that is repeated gets a space each time, so that it is found to be ambiguous if it is needed.
            header = [cell and cell + " " * cells[:i].count(cell) for i, cell in enumerate(cells)]
            continue
        if any(cells[len(header) :]) or any(header[len(cells) :]):
            raise DataError(
                f"There are {len(cells)} cells on {name}, but {len(header)} in the header. A table's first line must "
                f"be its header. Put quotes around any text that holds {delimiter!r} or a line break."
            )
        yield dict(zip(header, cells, strict=False)), name


def _table(file: TextIO, where: str, fields: Fields) -> Iterator[Example]:
    columns = None
    for record, name in _delimited_rows(file, where):
        columns = columns or fields.among(record, where)
        example = from_record(record, columns, name, fields)
        yield replace(example, label=_typed(example.label))


def _cells(file: TextIO, where: str, delimiter: str) -> Iterator[tuple[list[str], str]]:
    reader = csv.reader(file, delimiter=delimiter, strict=True)
    while True:
        name = f"line {reader.line_num + 1} of {where}"
        try:
            with _long_cells():
                cells = next(reader, None)
        except csv.Error as error:
            raise DataError(
                f"The row on {name} can't be read: {error}. A cell that starts with \" must end with one, "
                'and have every " inside it doubled.'
            ) from None
        if cells is None:
            return
        if "".join(cells).strip():
            yield cells, name


@contextmanager
def _long_cells() -> Iterator[None]:
    usual = csv.field_size_limit(_LONGEST_CELL)
    try:
        yield
    finally:
        csv.field_size_limit(usual)


def _typed(label: str | None) -> Any:
    """Return a cell's label as JSON would give it. "007" stays a name."""
    if label is None:
        return None
    label = label.strip()
    return json.loads(label.lower()) if _NUMBER.fullmatch(label) or label.lower() in ("true", "false") else label


_TABLES = {".csv": _delimited_rows, ".tsv": _delimited_rows, ".json": _json_rows, ".jsonl": _json_rows}
TABLE_SUFFIXES = (*_TABLES, ".parquet")
READERS = {".txt": _txt, ".jsonl": _jsonl, ".csv": _table, ".tsv": _table}
