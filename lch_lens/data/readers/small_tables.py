"""Small tables, such as a task's, that are read whole from a file or from memory.

One space changes a prompt's or an answer's tokens, so a CSV is read more exactly here than a corpus is: line breaks
within cells are kept as they were saved, and a space beside a quoted cell is refused where a corpus would drop it.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd

from lch_lens.data.readers.delimited import DelimitedText, Padding, without_empty_tail
from lch_lens.data.readers.records import to_python
from lch_lens.data.readers.table_rows import Row, distinct_names
from lch_lens.data.readers.text_files import DELIMITED_SUFFIXES, TextFile, kind_of
from lch_lens.errors import DataError

_QUOTED_AFTER_SPACE = re.compile(r'\s+".*"\s*')


@dataclass(frozen=True)
class Table:
    """A table in memory, with plain Python values in its cells."""

    rows: list[Row]
    """A cell that is a dict also gives a column for each of its keys, named as "a.b"."""
    name: str = "the table"
    """How a message refers to the table."""
    path: Path | None = None
    """The file that it was read from, if any."""
    is_typed: bool = True
    """Whether numbers and lists have their own types. In a CSV or TSV they don't: every cell is a text."""

    @property
    def columns(self) -> list[str]:
        """The names of the columns that any row has, in the order of their first appearance."""
        return list(dict.fromkeys(column for row in self.rows for column in row.cells))

    def filled_cells(self, column: str) -> list[Any]:
        """Return the cells of a column that are neither missing nor an empty text."""
        cells = (row.cells.get(column) for row in self.rows)
        return [cell for cell in cells if not _is_empty(cell)]


def _is_empty(cell: object) -> bool:
    """Return whether a cell is None or an empty text. A zero and an empty list count as filled."""
    return cell is None or (isinstance(cell, str) and not cell)


def read_table(source: object, wanted: Sequence[str], encoding: str | None) -> Table:
    """Return the table in a file, a DataFrame, a dataset or a list of dicts.

    Args:
        source: The table, or its path.
        wanted: Names of columns that the table is expected to have, by which a file's header is found.
        encoding: A text file's encoding. Defaults to UTF-8.
    """
    if not isinstance(source, str | os.PathLike):
        return Table(_flatten_rows(_rows_in_memory(source)))
    path = Path(source).expanduser()
    file = TextFile(path, path.name, encoding)
    if kind_of(path) in DELIMITED_SUFFIXES and path.is_file():
        return Table(_exact_delimited_rows(file, wanted), path.name, path, is_typed=False)
    return Table(_flatten_rows(file.rows(wanted)), path.name, path)


def _rows_in_memory(table: object) -> list[Row]:
    """Return the rows of a DataFrame, a dataset or a list of dicts, and refuse anything else."""
    if isinstance(table, pd.DataFrame):
        table = _records_of(table)
    if isinstance(table, Mapping) or not isinstance(table, Iterable):
        raise DataError(
            f"Task.load takes a file, a DataFrame or a datasets.Dataset, not {type(table).__name__}. Of a dataset with "
            "splits, pass one."
        )
    records = list(table)
    if not all(isinstance(record, Mapping) for record in records):
        raise DataError("These rows have no named columns. For lists of prompts and answers, call Task itself.")
    return [Row(record, f"row {index} of the table") for index, record in enumerate(records)]


def _records_of(frame: pd.DataFrame) -> list[dict[str, Any]]:
    """Return a DataFrame's rows as dicts, with None for a missing value, and keeping columns that share a name."""
    with_nones = frame.astype(object).where(frame.notna(), None)
    columns = distinct_names(list(map(str, frame.columns)))
    return with_nones.set_axis(columns, axis="columns").to_dict("records")


def _flatten_rows(rows: Iterable[Row]) -> list[Row]:
    """Return rows with plain Python values, and each part of a nested cell as a column "a.b" that can be named."""
    return [Row(_flatten_cells(row.cells), row.name) for row in rows]


def _flatten_cells(cells: Mapping[str, Any]) -> dict[str, Any]:
    """Return a row's cells as plain Python values. A dict in the column "a" also puts its key "b" in a column "a.b"."""
    plain_cells = {}
    nested_cells: dict[str, Any] = {}
    for column, cell in cells.items():
        is_matrix = getattr(cell, "ndim", 0) > 1  # Such as an image's pixels, which stay an array.
        plain_cells[str(column)] = cell if is_matrix else to_python(cell)
        if isinstance(cell, Mapping):
            nested_cells |= {f"{column}.{key}": part for key, part in _flatten_cells(cell).items()}
    return nested_cells | plain_cells


def _exact_delimited_rows(file: TextFile, wanted: Sequence[str]) -> list[Row]:
    """Return a CSV's or TSV's rows with their texts' spaces kept, since one changes the tokens. Refuse if in doubt."""
    n_title_lines, delimiter = file.table_start(wanted)
    lines = list(islice(file.numbered_lines(keep_line_endings=True), n_title_lines, None))
    if not lines:
        return []
    _, header_line = lines[0]
    if header_line.endswith(("\r\n", "\r")):
        # The system that saved the file also rewrote the line breaks within its cells.
        lines = [(number, re.sub(r"\r\n?$", "\n", line)) for number, line in lines]
    # If the header has a space after every delimiter, that space is layout in the rows too.
    is_spaced = delimiter in header_line and header_line.count(delimiter) == header_line.count(f"{delimiter} ")
    padding = Padding.AFTER_DELIMITER | Padding.INDENT if is_spaced else Padding.NONE

    text = DelimitedText(lambda: iter(lines), delimiter, file.name, padding, fewest_tabs=0)
    parsed_rows = list(text.parsed_rows())
    if not parsed_rows:
        return []
    header, *body = parsed_rows
    rows = []
    for row in text.named_rows(without_empty_tail(header.cells), body):
        _refuse_doubtful_quotes(row, delimiter)
        rows.append(row)
    return rows


def _refuse_doubtful_quotes(row: Row, delimiter: str) -> None:
    """Refuse a row whose quotation marks may either enclose a cell or be part of its text."""
    for cell in row.cells.values():
        may_be_several_rows = delimiter == "\t" and "\t" in cell and "\n" in cell
        if may_be_several_rows or _QUOTED_AFTER_SPACE.fullmatch(cell):
            raise DataError(
                f"The quotation marks on {row.name} could enclose a cell, or be part of its text. Delete any space "
                "before a cell's opening mark, or save the table as .jsonl."
            )
