"""CSV and TSV, parsed by Python's `csv`."""

from __future__ import annotations

import csv
import re
from collections.abc import Callable, Iterator

from lch_lens.errors import DataError

Lines = Iterator[tuple[int, str]]
csv.field_size_limit(max(csv.field_size_limit(), 2**28))  # Its own limit is less than a book.


def parsed_table(lines: Callable[[], Lines], mark: str, name: str) -> Iterator[tuple[list[str], int]]:
    """Yield the cells of each row that has any, and the number of its first line."""
    counts = {line.count(mark) for _, line in lines() if line.strip()} if mark == "\t" else {0}
    is_even, rows = len(counts) == 1 and 0 not in counts, _rows(lines(), mark, name)
    try:
        spanning = [(first, last) for _, first, last in _rows(lines(), mark, name) if last > first] if is_even else []
    except DataError:  # Each line is a whole row, and its quotation marks are text, as in GLUE's files.
        spanning, rows = [], ((line.removesuffix("\n").split(mark), n, n) for n, line in lines())
    for first, last in spanning:
        raise DataError(
            f"Lines {first} to {last} of {name} are ambiguous: they may be one quoted cell, or {last - first + 1} "
            "rows whose texts have quotation marks. Save the table as .csv or .jsonl."
        )
    return ((cells, first) for cells, first, _ in rows if "".join(cells).strip())


def _rows(lines: Lines, mark: str, name: str) -> Iterator[tuple[list[str], int, int]]:
    """Yield each row with the numbers of its first and last lines. Spaces may lie around a quoted cell."""
    numbers, spaced = list[int](), re.compile(rf'(?<![^{mark}]) ?("[^"]*(?:""[^"]*)*(?:"|\Z)) *')

    def tidied() -> Iterator[str]:
        for number, line in lines:
            is_in_quotes = bool(numbers)
            numbers.append(number)
            yield spaced.sub(r"\1", '"' * is_in_quotes + line)[is_in_quotes:]

    try:
        for cells in csv.reader(tidied(), delimiter=mark, strict=True):
            yield cells, numbers[0], numbers[-1]
            numbers.clear()
    except csv.Error:
        raise DataError(
            f"The row on line {numbers[0]} of {name} can't be read. A cell that starts with \" must end with one, and "
            f'have every " inside it doubled. Any text that holds {mark!r} needs those quotes.'
        ) from None
