"""Files of texts and tables, as rows. pyarrow decompresses them, Python decodes them, and `delimited` parses the
tables."""

from __future__ import annotations

import codecs
import io
import json
import lzma
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd

from lch_lens.data.readers.delimited import parsed_table
from lch_lens.errors import DataError
from lch_lens.models.pretrained.tokens import Chat

LONGEST_LINE, LONGEST_ARRAY, DEEPEST = 2**26, 2**30, 100
"""In characters, and in levels of JSON."""
TABLE_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet")
SUFFIXES = (".txt", *TABLE_SUFFIXES)
_COMPRESSED = (".gz", ".bz2", ".zst", ".lz4", ".xz")
_TITLE_LINES = 30
Row = tuple[dict[str, Any], str]
"""A row by its columns' names, and how a message refers to it."""


def kind_of(path: Path) -> str:
    """Return the suffix that says what a file holds: ".jsonl" for "a.jsonl.gz"."""
    return (path.with_suffix("") if path.suffix.lower() in _COMPRESSED else path).suffix.lower()


def plain_name(column: object) -> str:
    """Return what "Wrong Answer", "wrongAnswer" and "wrong_answer" have in common, as names of a column."""
    return re.sub(r"[\s_-]", "", str(column)).casefold()


@dataclass(frozen=True)
class TextFile:
    """One file, and how to read it."""

    path: Path
    name: str
    encoding: str | None = None

    def __post_init__(self) -> None:
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError:
            raise DataError(f'There is no encoding {self.encoding!r}. Give one such as "cp1252" or "utf-16".') from None

    def numbered_lines(self, longest: int = LONGEST_LINE, *, as_saved: bool = False) -> Iterator[tuple[int, str]]:
        """Yield every line, with "\\n" for any kind of line break unless they are wanted `as_saved`."""
        import pyarrow

        remedy = 'Name its encoding with encoding= (--encoding), such as "cp1252" or "utf-16", or save it as UTF-8.'
        raw = lzma.open(self.path) if self.path.suffix.lower() == ".xz" else pyarrow.input_stream(self.path)  # noqa: SIM115
        try:
            with io.TextIOWrapper(raw, self.encoding or "utf-8", newline="" if as_saved else None) as file:
                for number, line in enumerate(iter(lambda: file.readline(longest + 1), ""), start=1):
                    if len(line) > longest:
                        raise DataError(f"Line {number} of {self.name} has over {longest:,} characters. Split it.")
                    if "\0" in line:
                        raise DataError(f"Line {number} of {self.name} holds a NUL character. {remedy}")
                    yield number, line.removeprefix("\ufeff")
        except UnicodeError:
            raise DataError(f"{self.name} isn't {self.encoding or 'UTF-8'} text. {remedy}") from None
        except (OSError, EOFError, lzma.LZMAError) as error:
            raise DataError(f"{self.name} can't be read: {error}. Copy it again.") from error

    def lines(self) -> Iterator[tuple[str, str]]:
        """Yield the lines that aren't blank, and how a message refers to each."""
        return (
            (line.removesuffix("\n"), f"line {n} of {self.name}") for n, line in self.numbered_lines() if line.strip()
        )

    def rows(self, wanted: Sequence[str]) -> Iterator[Row]:
        """Yield a table's rows. Its header is the first line that names one of the `wanted` columns."""
        kind = kind_of(self.path)
        if not self.path.is_file():
            raise DataError(f"There is no table {str(self.path)!r}. Check the path.")
        if kind not in SUFFIXES:
            raise DataError(f"{self.name} isn't a table. Give a file that ends in one of {', '.join(TABLE_SUFFIXES)}.")
        if kind == ".parquet":
            return self._parquet_rows()
        return self._json_rows(wanted) if "json" in kind else self._cells(wanted)

    def parquet(self, read: Callable[[Any], Any]) -> Any:
        """Return what a function reads of a Parquet file."""
        from pyarrow import ArrowException, parquet

        try:
            return read(parquet.ParquetFile(self.path))
        except (ArrowException, OSError) as error:
            raise DataError(f"{self.name} can't be read: {error}. Copy it again.") from error

    def _parquet_rows(self) -> Iterator[Row]:
        batches = self.parquet(lambda file: file.iter_batches(256))
        rows = (
            row
            for batch in iter(lambda: self.parquet(lambda _: next(batches, None)), None)
            for row in batch.to_pylist()
        )
        return ((row, f"row {number} of {self.name}") for number, row in enumerate(rows, start=1))

    def json(self) -> Any:
        """Return the file's one value."""
        whole = io.StringIO()
        for _, line in self.numbered_lines(LONGEST_ARRAY):
            if whole.tell() + whole.write(line) > LONGEST_ARRAY:
                raise DataError(f"{self.name} is one array of over {LONGEST_ARRAY:,} characters. Save it as .jsonl.")
        return _parsed(whole.getvalue(), self.name)

    def _json_rows(self, wanted: Sequence[str]) -> Iterator[Row]:
        filled = (line.strip() for _, line in self.numbered_lines(LONGEST_ARRAY) if line.strip())
        first = next(filled, "")
        is_one_value = first.startswith("[") or not (next(filled, "") and first.endswith(("}", '"')))
        rows: Any = ((_parsed(line, name), name) for line, name in self.lines())
        if kind_of(self.path) == ".json" and first and is_one_value:
            items = enumerate(_listed(self.json(), wanted), start=1)
            rows = ((row, f"item {number} of {self.name}") for number, row in items)
        return ((row if isinstance(row, dict) else {"text": row}, name) for row, name in rows)

    def header(self, wanted: Sequence[str]) -> tuple[int, str, list[str]] | None:
        """Return the number of the first line that names a wanted column, the delimiter that makes it do so, and its
        cells. Above it may be a title: lines with fewer cells, or any that a blank line sets apart."""
        head = [line.rstrip("\n") for _, line in islice(self.numbered_lines(), _TITLE_LINES)]
        marks = ",;\t|" if kind_of(self.path) == ".csv" else "\t,;|"
        tables = {mark: [[cell.strip(' "') for cell in line.split(mark)] for line in head] for mark in marks}
        names = set(map(plain_name, wanted))

        def names_one(cells: list[str]) -> bool:
            return any(plain_name(cell) in names and "\t" not in cell for cell in cells)

        for place in range(len(head)):
            for mark, table in tables.items():
                cells, below = table[place], next(filter(any, table[place + 1 :]), [])
                *above, count = (sum(map(bool, each)) for each in table[: place + 1])
                is_below_title = not above or not above[-1] or max(above) < count
                # A spreadsheet pads its title with empty cells, and the title may be a column's name, as "Text" is.
                is_title = len(cells) > 1 and not any(cells[1:]) and sum(map(bool, below)) > 1 and names_one(below)
                if is_below_title and names_one(cells) and not is_title:
                    return place + 1, mark, cells
        return None

    def _cells(self, wanted: Sequence[str]) -> Iterator[Row]:
        usual = "," if kind_of(self.path) == ".csv" else "\t"
        start, mark, _ = self.header(wanted) or (1, usual, [])
        header: list[str] = []
        for cells, number in parsed_table(lambda: islice(self.numbered_lines(), start - 1, None), mark, self.name):
            name = f"line {number} of {self.name}"
            if not header:
                # A name that is repeated gets a space each time, so that it is found to be ambiguous if it is needed.
                header, first = [cell and cell + " " * cells[:i].count(cell) for i, cell in enumerate(cells)], cells
                named = list(filter(None, cells))
                is_spaced = len(named) > 1 and all(cell[0] == " " for cell in named[1:]) and named[0][0] != " "
            elif any(cells[len(header) :]) or any(header[len(cells) :]):
                raise DataError(
                    f"There are {len(cells)} cells on {name}, but {len(header)} in the header. Put quotes around any "
                    f"text that holds {mark!r} or a line break."
                )
            elif cells != first or len(named) == 1:  # Files that were joined each bring their header.
                cells = [cells[0], *(cell.removeprefix(" ") for cell in cells[1:])] if is_spaced else cells
                yield dict(zip(header, cells, strict=False)), name


def _listed(value: Any, wanted: Sequence[str]) -> list[Any]:
    """Return the rows in a file's one value. An object is itself a row, unless it holds a table."""
    if not isinstance(value, dict):
        return value if isinstance(value, list) else [value]
    names = set(map(plain_name, wanted))
    inputs = [cell for key, cell in value.items() if plain_name(key) in names]
    if (table := _table_in(value, inputs)) is not None:
        return table.astype(object).where(table.notna(), None).to_dict("records")
    lists = {key: cell for key, cell in value.items() if isinstance(cell, list) and cell and not Chat.of(cell)}
    tables = {key: rows for key, rows in lists.items() if all(isinstance(row, dict) for row in rows)}
    if any(plain_name(key) in names for key in value.keys() - tables.keys()):
        return [value]
    if "data" in tables:
        return tables["data"]
    return next(iter(tables.values())) if len(tables) == 1 else [value]


def _table_in(value: dict[str, Any], inputs: Sequence[Any]) -> pd.DataFrame | None:
    """Return the table of an object that has a list for each column, or that pandas' `to_json` wrote."""
    cells = list(value.values())
    if cells and all(isinstance(cell, dict) for cell in cells):
        if all(key.isdecimal() for cell in cells for key in cell):
            return pd.DataFrame(value, dtype=object)
        if all(map(str.isdecimal, value)):
            return pd.DataFrame(cells, dtype=object)
    if not all(isinstance(cell, list) and cell for cell in cells):
        return None
    if {"columns", "data"} <= value.keys() <= {"columns", "index", "data"}:
        fits = all(isinstance(row, list) and len(row) == len(value["columns"]) for row in value["data"])
        return pd.DataFrame(value["data"], columns=list(map(str, value["columns"])), dtype=object) if fits else None
    # A list of numbers is one input's tokens, and a list of objects is one chat or a table of its own.
    has_many_inputs = any(isinstance(cell[0], str | list) for cell in inputs)
    return pd.DataFrame(value, dtype=object) if has_many_inputs and len(set(map(len, cells))) == 1 else None


def _parsed(text: str, name: str) -> Any:
    too_deep = DataError(f"The JSON on {name} is nested more than {DEEPEST} deep. Flatten it.")
    try:
        value = json.loads(text)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        place = f", at line {error.lineno}" if getattr(error, "lineno", 1) > 1 else ""  # type: ignore[attr-defined]
        raise DataError(
            f"The JSON on {name} is invalid: {getattr(error, 'msg', error)}{place}. Put one whole object on a "
            "line, or in a .json file, all of them in one array."
        ) from None
    level = [value] if isinstance(value, dict | list) and text.count("[") + text.count("{") > DEEPEST else []
    for _ in range(DEEPEST):
        inner = (each.values() if isinstance(each, dict) else each for each in level)
        if not (level := [item for items in inner for item in items if isinstance(item, dict | list)]):
            return value
    raise too_deep
