"""The one parser of CSV and TSV, for corpora and for small tables.

Lines are streamed through Python's own CSV parser in its strict mode, after the spaces that only pad a cell have been
removed. The parsers of pyarrow and of pandas' C engine would silently drop a stray quotation mark, and they don't say
on which line a row started. A TSV may not use quoting at all, as GLUE's files don't. So if every line of a TSV has the
same number of tabs and strict parsing fails, each line is a row and its quotation marks are text.
"""

from __future__ import annotations

import importlib.util
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from enum import Flag, auto
from types import ModuleType
from typing import NamedTuple

from lch_lens.data.readers.table_rows import Row, distinct_names
from lch_lens.errors import DataError

NumberedLines = Iterator[tuple[int, str]]
"""Lines of a file, each after its number and with its line break."""

_LONGEST_CELL = 2**28
"""In characters. The parser's default, 131,072, is less than a book."""
_QUOTED_CELL = r'"[^"]*(?:""[^"]*)*(?:"|\Z)'
"""Matches from an opening quotation mark to the closing one, or to the end of the line if the cell goes on."""


def _load_private_csv_parser() -> ModuleType:
    """Return a new instance of `_csv`, the extension module behind `csv`, that takes very long cells.

    `csv.field_size_limit` would change the limit for all other code in the process. Since Python 3.10 the limit
    belongs to an instance of the module, and this instance isn't in `sys.modules`, so no other code sees it.
    """
    spec = importlib.util.find_spec("_csv")
    assert spec is not None
    assert spec.loader is not None
    parser = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(parser)
    parser.field_size_limit(_LONGEST_CELL)
    return parser


_private_csv = _load_private_csv_parser()


class Padding(Flag):
    """The spaces that are taken for a file's layout, and not for part of a cell's text."""

    NONE = 0
    AROUND_QUOTES = auto()
    """One space before a quoted cell, and any after it."""
    AFTER_DELIMITER = auto()
    """One space after each delimiter. A second space belongs to the text."""
    INDENT = auto()
    """All spaces at the start of a row."""


class ParsedRow(NamedTuple):
    """A row's cells in order, and where it is in the file. It takes several lines if a quoted cell has line breaks."""

    cells: list[str]
    first_line: int
    last_line: int


@dataclass(frozen=True)
class DelimitedText:
    """The text of a CSV or TSV table, and how to parse it."""

    read_lines: Callable[[], NumberedLines]
    """Returns the lines afresh, from the header on. A TSV is read more than once, so that it needn't be in memory."""
    delimiter: str
    file_name: str
    padding: Padding
    fewest_tabs: int = 1
    """Quotation marks are taken for text only if each line has at least this many tabs. Without any tabs, nothing
    shows that each line is a whole row."""

    def parsed_rows(self) -> Iterator[ParsedRow]:
        """Yield the rows that aren't blank, starting with the header."""
        rows = self._split_lines() if self._are_quotes_text() else self._parse_with_quoting()
        return (row for row in rows if "".join(row.cells).strip())

    def named_rows(self, header: list[str], body: Iterable[ParsedRow]) -> Iterator[Row]:
        """Yield the rows of `body` with their cells named by `header`. Refuse a row with too many or too few cells."""
        columns = distinct_names(header)
        named_part = without_empty_tail(header)
        for cells, line_number, _ in body:
            # Files that were joined each bring their header. With one column, the header may be a text too.
            if len(named_part) > 1 and cells[: len(named_part)] == named_part:
                continue
            name = f"line {line_number} of {self.file_name}"
            if len(cells) < len(named_part) or any(cells[len(header) :]):
                raise DataError(
                    f"There are {len(cells)} cells on {name}, but {len(header)} in the header. Put quotes around any "
                    f"text that holds {self.delimiter!r} or a line break."
                )
            yield Row(dict(zip(columns, cells, strict=False)), name)

    def _are_quotes_text(self) -> bool:
        """Return whether this is a TSV without quoting: all lines have equally many tabs, and strict parsing fails.

        If it parses, but a quoted cell spans lines that could each be a row, both readings fit and it is refused.
        """
        n_tabs = self._tabs_on_every_line()
        if n_tabs is None or n_tabs < self.fewest_tabs:
            return False
        first_multiline_row = None
        try:
            for row in self._parse_with_quoting():
                if first_multiline_row is None and row.last_line > row.first_line:
                    first_multiline_row = row
        except DataError:
            return True
        if first_multiline_row is not None and n_tabs > 0:
            _, first, last = first_multiline_row
            raise DataError(
                f"Lines {first} to {last} of {self.file_name} are ambiguous: the quotation marks on line {first} and "
                f"below may enclose one cell, or be part of the texts of {last - first + 1} rows. Save the table as "
                ".csv or .jsonl."
            )
        return False

    def _tabs_on_every_line(self) -> int | None:
        """Return the tab count that a TSV's filled lines share, a sign that each is a whole row. Otherwise None."""
        if self.delimiter != "\t":
            return None
        counts = {line.count("\t") for _, line in self.read_lines() if line.strip()}
        return counts.pop() if len(counts) == 1 else None

    def _split_lines(self) -> Iterator[ParsedRow]:
        """Yield each line as a row, split at every delimiter, for a TSV whose quotation marks are part of its texts."""
        for number, line in self.read_lines():
            text = line.rstrip("\r\n")
            if Padding.INDENT in self.padding:
                text = text.lstrip(" ")
            if Padding.AFTER_DELIMITER in self.padding:
                text = text.replace(f"{self.delimiter} ", self.delimiter)
            yield ParsedRow(text.split(self.delimiter), number, number)

    def _parse_with_quoting(self) -> Iterator[ParsedRow]:
        """Yield the rows by CSV's rules of quoting. Refuse a row that breaks them, with the line that it starts on."""
        lines_of_row: list[int] = []

        def feed_parser() -> Iterator[str]:
            """Yield the lines without their layout spaces, and note which lines the current row spans, for messages."""
            for number, line in self.read_lines():
                # The parser takes a second line for a row only while it is inside a quoted cell.
                is_inside_quotes = bool(lines_of_row)
                lines_of_row.append(number)
                if is_inside_quotes:
                    # With an opening mark before it, the rest of the cell is recognised as quoted.
                    yield _without_padding('"' + line, self.delimiter, self.padding).removeprefix('"')
                else:
                    yield _without_padding(line, self.delimiter, self.padding)

        try:
            for cells in _private_csv.reader(feed_parser(), delimiter=self.delimiter, strict=True):
                yield ParsedRow(cells, lines_of_row[0], lines_of_row[-1])
                lines_of_row.clear()
        except _private_csv.Error:
            raise DataError(
                f"The row on line {lines_of_row[0]} of {self.file_name} can't be read. A cell that starts with \" must "
                f'end with one, and have every " inside it doubled. Any text that holds {self.delimiter!r} needs '
                "those quotes."
            ) from None


def _without_padding(line: str, delimiter: str, padding: Padding) -> str:
    """Return a CSV line without the spaces that only lay it out, as `padding` lists. Quoted text keeps its own."""
    after_delimiter = f"(?<={re.escape(delimiter)})"
    if Padding.INDENT in padding:
        line = line.lstrip(" ")
    if Padding.AROUND_QUOTES in padding and '"' in line:
        line = re.sub(f"(?:^|{after_delimiter}) ?({_QUOTED_CELL}) *", r"\1", line)
    if Padding.AFTER_DELIMITER in padding:
        # A quoted cell is matched and put back, which skips the delimiters inside it.
        line = re.sub(f"(?:^|{after_delimiter} ?)({_QUOTED_CELL})?", r"\1", line)
    return line


def without_empty_tail(cells: list[str]) -> list[str]:
    """Return a row without the empty cells at its end, which spreadsheets add."""
    end = len(cells)
    while end and not cells[end - 1]:
        end -= 1
    return cells[:end]


def corpus_rows(read_lines: Callable[[], NumberedLines], delimiter: str, file_name: str) -> Iterator[Row]:
    """Yield a CSV's or TSV's rows in constant memory. `read_lines` returns its lines afresh, from the header on."""
    header_line = next((line for _, line in read_lines() if line.strip()), "")
    padding = Padding.AROUND_QUOTES
    if _has_space_before_later_names(header_line, delimiter):
        padding |= Padding.AFTER_DELIMITER
    text = DelimitedText(read_lines, delimiter, file_name, padding)
    rows = text.parsed_rows()
    header = next(rows, None)
    if header is not None:
        yield from text.named_rows(header.cells, rows)


def _has_space_before_later_names(header_line: str, delimiter: str) -> bool:
    """Return whether a header has a space after each delimiter, as "text, label" has. Rows then lose theirs too."""
    line = _without_padding(header_line, delimiter, Padding.AROUND_QUOTES)
    cells = next(_private_csv.reader([line], delimiter=delimiter))
    names = [cell for cell in cells if cell.strip()]
    if len(names) < 2 or names[0].startswith(" "):
        return False
    return all(name.startswith(" ") for name in names[1:])
