"""A table's column of answers."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from typing import Any

from lch_lens.data.text_files import Row
from lch_lens.errors import DataError


def answers_in(rows: Sequence[Row], column: str, numbers: str | None = None) -> list[Any]:
    """Return a column's answers. A table's cells are all text, so digits are numbers only if something says so."""
    cells = [row.get(column) for row, _ in rows]
    is_numbered = numbers == "tokens" or (
        not numbers and re.search(r"(^|[_ .])(idx|ids?|index)$", column.strip().lower())
    )
    for cell, (_, name) in zip(cells, rows, strict=True):
        if cell is None or cell in ("", []) or cell != cell or isinstance(cell, dict):
            parts = f" Or name a part of it, as in '{column}.{next(iter(cell), '')}'." if isinstance(cell, dict) else ""
            raise DataError(f"The {column!r} of {name} is missing. Fill it in, or remove the row.{parts}")
        is_written_out = isinstance(cell, str) and re.fullmatch(r"(frozenset\()?[\[{(].*,.*[\]})]", cell)
        if is_written_out and not (numbers or is_numbered):
            raise DataError(
                f"The {column!r} of {name} looks like a set written out as text. Save sets as lists in .json, "
                '.jsonl or .parquet; or say what it holds with numbers="tokens" or numbers="text" (--numbers).'
            )
    if is_numbered:
        return [_numbered(cell, f"The {column!r} of {name}") for cell, (_, name) in zip(cells, rows, strict=True)]
    cells = [json.dumps(cell) if isinstance(cell, bool) else cell for cell in cells]
    if numbers == "text":
        return [list(map(str, cell)) if isinstance(cell, list) else str(cell) for cell in cells]
    is_mixed = {type(cell) for cell in cells} == {str, int}
    if is_mixed or all(re.fullmatch(r"\d+(\.0*)?\s*", str(cell)) for cell in cells):
        raise DataError(
            f"The answers in {column!r}, such as {cells[0]!r}, could be the numbers of tokens or classes, or text. "
            'Say which with numbers="tokens" or numbers="text" (--numbers).'
        )
    return cells


def _numbered(cell: Any, name: str) -> Any:
    """Return a token's number, or a list of them."""
    if isinstance(cell, list | bool):
        return cell
    if match := re.fullmatch(r"(\d+)(\.0*)?", str(cell).strip()):
        return int(match[1])
    if re.fullmatch(r"(frozenset\()?[\[{][\s,]*\d[\d\s,]*[\]}]\)?", str(cell).strip()):
        return list(map(int, re.findall(r"\d+", cell)))
    raise DataError(f"{name} is {cell!r}, not a token's number. Correct it.")
