"""CSV and TSV, parsed by DuckDB.

It is told the delimiter, since its own guess drops the first rows of some files without a word. It is given a copy,
since it reads only UTF-8 with one kind of line break, and takes a name with brackets for a pattern.
"""

from __future__ import annotations

import tempfile
from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

from lch_lens.errors import DataError

Lines = Iterator[tuple[int, str]]
_SPARE_CELLS = 16
"""Cells that are read beyond the header's, for spreadsheets' empty ones and for messages."""
_END = "the end of the table"
"""Put after the last row. A quote that is never closed swallows it, which DuckDB doesn't report."""
_ABSENT = "\x01absent\x01"
"""No cell holds this, so an empty cell is "", and only one that a short row lacks is None."""
_QUERY = (
    "FROM read_csv(?, delim = ?, quote = ?, escape = ?, columns = ?, max_line_size = ?, nullstr = ?, header = false, "
    "auto_detect = false, null_padding = true, parallel = false, store_rejects = true)"
)


def parsed_table(lines: Callable[[], Lines], mark: str, name: str) -> Iterator[tuple[list[str], int]]:
    """Yield the cells of each row that has any, and the number of its first line."""
    import duckdb

    with tempfile.TemporaryDirectory() as folder, duckdb.connect(config={"threads": 1}) as database:
        copy, counts, width, size, first, unclosed = Path(folder, "table.csv"), set[int](), 0, 0, 0, 0
        with copy.open("w", encoding="utf-8", newline="") as file:
            for number, line in lines():
                first, size = first or number, size + file.write(line)
                width = width or (line.count(mark) + 1) * bool(line.strip())
                unclosed = number if line.count('"') % 2 else unclosed
                counts |= {line.count(mark) + 1} if line.strip() else set()
            file.write(f"\n{_END}\n")
        if not counts:
            return
        columns = {f"cell{i}": "VARCHAR" for i in range(width + _SPARE_CELLS)}

        def rows(quote: str) -> Iterator[list[str]]:
            arguments: Any = [str(copy), mark, quote, quote, columns, min(4 * size, 2**28) + 64, _ABSENT]
            result = database.execute(_QUERY, arguments)
            return (
                [cell for cell in row if cell is not None]
                for some in iter(lambda: result.fetchmany(256), [])
                for row in some
            )

        quote, is_even = '"', mark == "\t" and len(counts) == 1 and 1 not in counts
        is_closed = list(deque(rows(quote), maxlen=1)) == [[_END]]
        ((place,),) = database.sql("SELECT min(line_byte_position) FROM reject_errors").fetchall()
        if (place is not None or not is_closed) and not is_even:
            number = unclosed if place is None else first + copy.read_bytes()[:place].count(b"\n")
            raise DataError(
                f"The row on line {number} of {name} can't be read. A cell that starts with \" must end with one, and "
                f'have every " inside it doubled. Any text that holds {mark!r} needs those quotes.'
            )
        if place is not None or not is_closed:
            quote = ""  # Each line is a whole row, and its quotation marks are text, as in GLUE's files.
        for cells, number, breaks in _numbered((row for row, _ in pairwise(rows(quote))), lines(), mark):
            if breaks and is_even:
                raise DataError(
                    f"Lines {number} to {number + breaks} of {name} are ambiguous: they may be one quoted cell, or "
                    f"{breaks + 1} rows whose texts have quotation marks. Save the table as .csv or .jsonl."
                )
            if "".join(cells).strip():
                yield cells, number


def _numbered(rows: Iterator[list[str]], lines: Lines, mark: str) -> Iterator[tuple[list[str], int, int]]:
    """Yield each row with its first line's number, and its line breaks. DuckDB doesn't say, so the lines are
    followed."""
    number, filler = 0, f'{mark} \t"'
    for cells in rows:
        text = "".join(cells).lstrip(filler)
        if text:
            starts = (n for n, line in lines if line.strip(filler + "\n") or (text[0] == "\n" and line.count('"') % 2))
            number = next(starts, number)
        breaks = text.count("\n")
        next(islice(lines, breaks, breaks), None)
        yield cells, number + (not text), breaks
