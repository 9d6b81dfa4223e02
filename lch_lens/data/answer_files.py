"""Tables of prompts with their answers, as the field's task files have them."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lch_lens.calls import warn
from lch_lens.data.example import Example
from lch_lens.data.images import SUFFIXES
from lch_lens.data.records import as_value, only_column
from lch_lens.data.text_files import TextFile
from lch_lens.errors import DataError, check_choice

_USUAL = {
    "prompts": "clean clean_prefix clean_prompt prompt prompts text base image",
    "counterfactuals": "corrupted corrupt patch_prefix corrupted_prompt corrupt_prompt counterfactual counterfactuals",
    "toward": "toward answer correct correct_idx correct_answer clean_answer clean_answer_idx",
    "versus": "versus wrong incorrect incorrect_idx wrong_answer incorrect_answer patch_answer corrupted_answer "
    "corrupted_answer_idx",
}
_SUGGESTIVE = {
    "counterfactuals": "corrupt|counter|patch|source|contrast|alt|other",
    "versus": "wrong|incorrect|versus|foil|false|distract",
}
NamedRecords = Sequence[tuple[Mapping[str, Any], str]]


def read_pairs(
    path: Path, named: Mapping[str, str | None], numbers: str | None, encoding: str | None, *, needs_answers: bool
) -> Any:
    """Return the prompts, counterfactuals, and right and wrong answers of a file, by those of `Task`'s names."""
    check_choice("numbers", numbers, (None, "tokens", "text", "years"))
    rows = list(
        TextFile(path, path.name, encoding).rows(
            (named["prompts"] or "").casefold().splitlines() or _USUAL["prompts"].split()
        )
    )
    if not rows:
        raise DataError(f"{path.name} has no rows. Give it a header and a row for each prompt.")
    names, found = list(dict.fromkeys(name for row, _ in rows for name in row)), {}
    for role, usual in _USUAL.items():
        column = only_column(names, named[role], usual.split(), path.name, role, f"{role}= (--{role})")
        if column is not None:
            found[role] = column
        elif role == "prompts" or (role == "toward" and needs_answers):
            raise DataError(
                f"Which column of {path.name} holds the {'prompts' if role == 'prompts' else 'right answers'}? "
                f"It has {names}. Name one with {role}= (--{role})."
            )
    for role, pattern in _SUGGESTIVE.items():
        unused = [name for name in names if name not in found.values() and re.search(pattern, name.lower())]
        if unused and role not in found:
            warn(f"{path.name} is read without {role}. If {unused[0]!r} is that column, pass {role}= (--{role}).")
    task: dict[str, Any] = {
        role: [_prompt(row.get(found[role]), name, path.parent) for row, name in rows]
        for role in found.keys() & {"prompts", "counterfactuals"}
    }
    if "toward" in found and "versus" not in found and numbers in (None, "years"):
        starts = [_start_year(row[found["prompts"]], row.get(found["toward"])) for row, _ in rows]
        if None not in starts:
            return task | _later_years(rows, starts)
    if numbers == "years":
        raise DataError(
            f"{path.name} isn't greater-than, whose prompts run like 'from 1352 to 13', with 52 as their one answer."
        )
    return task | {role: answers_in(rows, found[role], numbers) for role in found.keys() & {"toward", "versus"}}


def answers_in(rows: NamedRecords, column: str, numbers: str | None = None) -> list[Any]:
    """Return a column's answers. A table's cells are all text, so digits are numbers only if something says so."""
    cells = [row.get(column) for row, _ in rows]
    for cell, (_, name) in zip(cells, rows, strict=True):
        if cell is None or cell == "" or cell != cell:
            raise DataError(f"The {column!r} of {name} is missing. Fill it in, or remove the row.")
        if numbers != "text" and re.fullmatch(r"(frozenset\()?[\[{(].*,.*[\]})]", str(cell)) and isinstance(cell, str):
            raise DataError(
                f"The {column!r} of {name} looks like a set written out as text. Save sets as lists in .json, "
                '.jsonl or .parquet; or if it is the answer itself, pass numbers="text" (--numbers).'
            )
    if numbers == "text":
        return [cell if isinstance(cell, list) else str(cell) for cell in cells]
    digits = [re.fullmatch(r"\s*(\d+)(\.0*)?\s*", str(cell)) for cell in cells]
    if numbers == "tokens" or re.search(r"(^|[_ ])(idx|ids?|index)$", column.strip().lower()):
        for match, cell, (_, name) in zip(digits, cells, rows, strict=True):
            if not (match or isinstance(cell, list)):
                raise DataError(f"The {column!r} of {name} is {cell!r}, not a token's number. Correct it.")
        return [int(match[1]) if match else cell for match, cell in zip(digits, cells, strict=True)]
    if all(digits) and not any(str(cell).startswith(" ") for cell in cells):
        raise DataError(
            f"The answers in {column!r}, such as {cells[0]!r}, could be the numbers of tokens or classes, or text. "
            'Say which with numbers="tokens" or numbers="text" (--numbers).'
        )
    return cells


def _prompt(cell: Any, name: str, folder: Path) -> Example:
    is_image = (
        isinstance(cell, str) and cell.lower().endswith(SUFFIXES) and len(cell) < 256 and (folder / cell).is_file()
    )
    return Example(folder / cell if is_image else as_value(cell, name), name)


def _start_year(prompt: Any, answer: Any) -> int | None:
    """Return 52 for "from the year 1352 to the year 13" whose answer is given as 52, and None for any other row."""
    match = re.search(r"\b(\d\d)(\d\d)\b\D+\1$", str(prompt))
    return int(match[2]) if match and str(answer).strip().zfill(2) == match[2] else None


def _later_years(rows: NamedRecords, starts: Sequence[Any]) -> dict[str, Any]:
    if 99 in starts:
        raise DataError(f"No year of its century follows that of {rows[starts.index(99)][1]}. Remove the row.")
    years = [f"{year:02}" for year in range(100)]
    return {"toward": [years[start + 1 :] for start in starts], "versus": [years[: start + 1] for start in starts]}
