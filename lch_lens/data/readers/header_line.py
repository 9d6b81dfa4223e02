"""Finding the header of a CSV or TSV file, and its delimiter.

People put titles above a table, and spreadsheets use semicolons in some languages. So each of the file's first lines
is split by each possible delimiter. The header is the first line in which a cell then is the name of a column that
the caller wants, provided that the lines above it look like a title and not like rows of data.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from lch_lens.data.readers.table_rows import plain_name

LINES_SEARCHED = 30
"""A header must be among this many lines at the start of its file."""
_DELIMITERS = ",;\t|"


class Header(NamedTuple):
    """The line that names a table's columns."""

    line_number: int
    """Counted from 1."""
    delimiter: str
    n_cells: int
    """How many cells the delimiter splits the line into, ignoring quotation marks."""


def find_header(lines: Sequence[str], wanted: Sequence[str], usual_delimiter: str) -> Header | None:
    """Return the header among a file's first `lines`, or None if none of them names a `wanted` column.

    The `usual_delimiter` of the file's kind is preferred to the others.
    """
    wanted_names = set(map(plain_name, wanted))
    delimiters = dict.fromkeys(usual_delimiter + _DELIMITERS)
    tables = {delimiter: [_rough_cells(line, delimiter) for line in lines] for delimiter in delimiters}
    for index in range(len(lines)):
        for delimiter, table in tables.items():
            cells = table[index]
            if (
                _names_wanted_column(cells, wanted_names)
                and _has_only_title_above(cells, table[:index])
                and not _is_padded_title(cells, table[index + 1 :], wanted_names)
            ):
                return Header(index + 1, delimiter, len(cells))
    return None


def _rough_cells(line: str, delimiter: str) -> list[str]:
    """Split a line at every delimiter, to look for a header. Quoting is ignored, as a title's may be unbalanced."""
    return [cell.strip(' "') for cell in line.rstrip("\n").split(delimiter)]


def _count_filled(cells: Sequence[str]) -> int:
    """Return how many of a line's cells aren't empty. A title above a table has fewer than the header."""
    return sum(1 for cell in cells if cell)


def _names_wanted_column(cells: Sequence[str], wanted_names: set[str]) -> bool:
    """Return whether one of a line's cells is the name of a wanted column, so that the line may be the header."""
    # `plain_name` drops tabs, but a tab within a cell shows that the line was split by the wrong delimiter.
    return any(plain_name(cell) in wanted_names and "\t" not in cell for cell in cells)


def _has_only_title_above(cells: Sequence[str], lines_above: Sequence[Sequence[str]]) -> bool:
    """Return whether the lines above a candidate header can be a title: they are narrower, or end in a blank line.

    Otherwise the candidate is a row of data that happens to hold a word such as "text".
    """
    if not lines_above or not any(lines_above[-1]):
        return True
    return max(map(_count_filled, lines_above)) < _count_filled(cells)


def _is_padded_title(cells: Sequence[str], lines_below: Sequence[Sequence[str]], wanted_names: set[str]) -> bool:
    """Return whether a candidate header is really a title, such as "Text", that a spreadsheet padded with empty cells.

    The sign is that only its first cell is filled, and the next line that isn't blank looks like a wider header.
    """
    is_padded = len(cells) > 1 and not any(cells[1:])
    next_line = next((line for line in lines_below if any(line)), ())
    return is_padded and _count_filled(next_line) > 1 and _names_wanted_column(next_line, wanted_names)
