"""Small tables that are read whole, from a file or from memory. Corpora are streamed by `text_files` instead."""

from __future__ import annotations

import csv
import io
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd

from lch_lens.data.readers.records import as_label
from lch_lens.data.readers.text_files import Row, TextFile, kind_of
from lch_lens.errors import DataError

_KEPT_SPACE = "\uffff"
"""Stands for a space while pandas parses. Unicode never assigns it."""


@dataclass(frozen=True)
class Table:
    """Rows of plain Python values. Each part of a nested column is a column too, as "a.b"."""

    rows: list[Row]
    name: str = "the table"
    """How a message refers to it."""
    path: Path | None = None
    is_typed: bool = True
    """Whether it tells a text from a number or a list, as a CSV doesn't."""

    @property
    def columns(self) -> list[str]:
        """The names of all its columns."""
        return list(dict.fromkeys(column for row, _ in self.rows for column in row))

    def filled_cells(self, column: str) -> list[Any]:
        """Return the cells of a column that aren't empty."""
        cells = (row.get(column) for row, _ in self.rows)
        return [cell for cell in cells if cell is not None and not (isinstance(cell, str) and not cell)]


def read_table(source: Any, wanted: Sequence[str], encoding: str | None) -> Table:
    """Return the table in a file, a DataFrame or a dataset. A file's header is its first line with a `wanted` name."""
    if not isinstance(source, str | os.PathLike):
        return Table(_flattened_rows(_rows_in_memory(source)))
    path = Path(source).expanduser()
    file = TextFile(path, path.name, encoding)
    is_delimited = kind_of(path) in (".csv", ".tsv", ".txt") and path.is_file()
    rows = _delimited_rows(file, wanted) if is_delimited else _flattened_rows(file.rows(wanted))
    return Table(rows, path.name, path, is_typed=not is_delimited)


def _rows_in_memory(table: Any) -> list[Row]:
    if isinstance(table, pd.DataFrame):
        table = table.astype(object).where(table.notna(), None)
        columns = _distinct(list(map(str, table.columns)))
        table = table.set_axis(columns, axis="columns").to_dict("records")
    if isinstance(table, Mapping) or not isinstance(table, Iterable):
        raise DataError(
            f"Task.load takes a file, a DataFrame or a datasets.Dataset, not {type(table).__name__}. Of a dataset with "
            "splits, pass one."
        )
    rows = list(table)
    if not all(isinstance(row, Mapping) for row in rows):
        raise DataError("These rows have no named columns. For lists of prompts and answers, call Task itself.")
    return [(row, f"row {index} of the table") for index, row in enumerate(rows)]


def _flattened_rows(rows: Iterable[Row]) -> list[Row]:
    return [(_flattened(row), name) for row, name in rows]


def _flattened(row: Mapping[str, Any]) -> dict[str, Any]:
    cells = {str(name): cell if getattr(cell, "ndim", 0) > 1 else as_label(cell) for name, cell in row.items()}
    nested = ((name, cell) for name, cell in cells.items() if isinstance(cell, Mapping))
    return {f"{name}.{key}": part for name, cell in nested for key, part in _flattened(cell).items()} | cells


def _distinct(names: Sequence[str]) -> list[str]:
    """Add a space to each repeat of a name, so that it is found to be ambiguous if it is needed."""
    return [name + " " * names[:place].count(name) for place, name in enumerate(names)]


def _delimited_rows(file: TextFile, wanted: Sequence[str]) -> list[Row]:
    start, mark, _ = file.header(wanted) or (1, "," if kind_of(file.path) == ".csv" else "\t", [])
    lines = [line for _, line in islice(file.numbered_lines(as_saved=True), start - 1, None)]
    if not "".join(lines).strip():
        return []
    if lines[0].endswith(("\r\n", "\r")):  # Then a line break within a cell is the system's too.
        lines = [re.sub(r"\r\n?$", "\n", line) for line in lines]
    # A space after each of the header's delimiters belongs to the delimiter, in the rows too.
    is_spaced = mark in lines[0] and lines[0].count(mark) == lines[0].count(f"{mark} ")
    (header, _), *body = _parsed(lines, mark, start, file.name, is_spaced=is_spaced)
    while header and not header[-1]:
        header = header[:-1]
    rows = []
    for cells, name in body:
        if not "".join(cells).strip() or (cells[: len(header)] == header and len(header) > 1):
            continue  # Files that were joined each bring their header.
        if len(cells) < len(header) or any(cells[len(header) :]):
            raise DataError(
                f"There are {len(cells)} cells on {name}, but {len(header)} in the header. Put quotes around any "
                f"text that holds {mark!r} or a line break."
            )
        if any(re.fullmatch(r'\s+".*"\s*', cell) or (mark == "\t" and {"\t", "\n"} <= set(cell)) for cell in cells):
            raise DataError(
                f"The quotation marks on {name} could enclose a cell, or be part of its text. Delete any space before "
                "a cell's opening mark, or save the table as .jsonl."
            )
        rows.append((dict(zip(_distinct(header), cells, strict=False)), name))
    return rows


def _parsed(lines: list[str], mark: str, start: int, name: str, *, is_spaced: bool) -> list[tuple[list[str], str]]:
    """Return each row's cells as texts, and how a message refers to it. The first is on line `start`."""
    text = "".join(lines)
    if is_spaced:  # pandas would skip a second space too, which is the answer's own.
        text = text.replace(f"{mark}  ", f"{mark} {_KEPT_SPACE}")
    stream = io.StringIO(text, newline="")
    counts = {line.count(mark) for line in lines if line.strip()}
    read = partial(
        pd.read_csv,
        sep=mark,
        engine="python",  # The other engines drop stray quotation marks without a word.
        names=range(1 + max(counts)),
        dtype=object,
        na_filter=False,
        skip_blank_lines=False,
        skipinitialspace=is_spaced,
    )
    try:
        table = read(stream)
    except pd.errors.ParserError as error:
        if mark != "\t" or len(counts) > 1:
            number = start + text[: stream.tell()].rstrip("\n").count("\n")
            raise DataError(
                f"{name} can't be read, on line {number} or before it: {error}. A cell that starts with \" must end "
                f'with one, and have every " inside it doubled. Any text that holds {mark!r} needs those quotes.'
            ) from None
        table = read(io.StringIO(text), quoting=csv.QUOTE_NONE)  # Each line is a whole row, and the marks are text.
    rows = []
    number = start
    for row in table.itertuples(index=False):
        cells = [cell.replace(_KEPT_SPACE, " ") for cell in row if isinstance(cell, str)]
        rows.append((cells, f"line {number} of {name}"))
        number += 1 + sum(cell.count("\n") for cell in cells)
    return rows
