"""Tables of prompts with their answers, as the field publishes them."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from lch_lens.calls import warn
from lch_lens.data.answers import answers_in
from lch_lens.data.example import Example
from lch_lens.data.images import SUFFIXES
from lch_lens.data.records import as_label, as_value, only_column
from lch_lens.data.text_files import Row, TextFile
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


class _Published(NamedTuple):
    """The columns of a published set. They count only if a table has them all, and usual names aren't enough."""

    prompts: str
    counterfactuals: str | None
    toward: str
    versus: str | None
    separator: str = ""


_PUBLISHED = {
    "auto-circuit": _Published("clean", "corrupt", "answers", "wrong_answers"),
    "hypernymy": _Published("clean", "corrupted", "answers_idx", "corrupted_answers_idx"),
    "CausalGym": _Published("base", "src", "base_label", "src_label"),
    "CounterFact": _Published(
        "requested_rewrite.prompt", None, "requested_rewrite.target_true.str", "requested_rewrite.target_new.str", " "
    ),
    "BLiMP": _Published("one_prefix_prefix", None, "one_prefix_word_good", "one_prefix_word_bad", " "),
    "activation addition": _Published("question", None, "answer_matching_behavior", "answer_not_matching_behavior"),
    "function vectors": _Published("input", None, "output", None),
}


def read_task(
    table: Any, named: Mapping[str, str | None], numbers: str | None, encoding: str | None, *, needs_answers: bool
) -> dict[str, Any]:
    """Return a table's prompts, counterfactuals, answers and separator, as arguments of `Task`."""
    check_choice("numbers", numbers, (None, "tokens", "text", "years"))
    where, folder = "the table", Path()
    if isinstance(table, str | os.PathLike):
        path, usual = Path(table).expanduser(), [*_USUAL["prompts"].split(), *(own[0] for own in _PUBLISHED.values())]
        where, folder, file = path.name, path.parent, TextFile(path, path.name, encoding)
        rows: Iterable[Row] = file.rows((named["prompts"] or "").casefold().splitlines() or usual)
    else:
        rows = _rows_in_memory(table)
    if not (rows := [(_flattened(row), name) for row, name in rows]):
        raise DataError(f"{where} has no rows. Give it a header and a row for each prompt.")
    found, separator = _columns(rows, named, where, needs_answers=needs_answers)
    task: dict[str, Any] = {
        role: [_prompt(row, found[role], name, folder) for row, name in rows]
        for role in found.keys() & {"prompts", "counterfactuals"}
    }
    has_one_answer = "toward" in found and "versus" not in found
    if has_one_answer and numbers in (None, "years") and (years := _later_years(rows, found, must=bool(numbers))):
        return task | years
    if numbers == "years":
        raise DataError(f"{where} isn't greater-than, whose rows have one answer: 52, for 'from 1352 to 13'.")
    answers = {role: answers_in(rows, found[role], numbers) for role in found.keys() & {"toward", "versus"}}
    return task | answers | {"separator": separator}


def _rows_in_memory(table: Any) -> list[Row]:
    if isinstance(table, pd.DataFrame):
        table = table.astype(object).where(table.notna(), None).to_dict("records")
    if isinstance(table, Mapping) or not isinstance(table, Iterable):
        raise DataError(
            f"Task.load takes a file, a DataFrame or a datasets.Dataset, not {type(table).__name__}. Of a dataset with "
            "splits, pass one."
        )
    rows = list(table)
    if not all(isinstance(row, Mapping) for row in rows):
        raise DataError("These rows have no named columns. For lists of prompts and answers, call Task itself.")
    return [(row, f"row {index} of the table") for index, row in enumerate(rows)]


def _flattened(row: Mapping[str, Any]) -> dict[str, Any]:
    """Return a row with a column for each part of a nested one too, as "a.b"."""
    found = {str(name): cell if getattr(cell, "ndim", 0) > 1 else as_label(cell) for name, cell in row.items()}
    nested = ((name, cell) for name, cell in found.items() if isinstance(cell, Mapping))
    return {f"{name}.{key}": part for name, cell in nested for key, part in _flattened(cell).items()} | found


def _columns(
    rows: Sequence[Row], named: Mapping[str, str | None], where: str, *, needs_answers: bool
) -> tuple[dict[str, str], str]:
    """Return the column of each role that has one, and what the set's authors put before an answer."""
    cells = {name: cell for row, _ in rows for name, cell in row.items()}
    names, separator = list(cells), ""

    def column(role: str, usual: Iterable[str]) -> str | None:
        return only_column(names, named[role], usual, where, role, f"{role}= (--{role})")

    found = {role: column(role, usual.split()) for role, usual in _USUAL.items()}
    needed, folded = ["prompts", "toward"][: 1 + needs_answers], {name.strip().casefold() for name in names}
    fitting = (own for own in _PUBLISHED.values() if folded >= set(filter(None, own[:4])))
    if not all(map(found.get, needed)) and (published := next(fitting, None)):
        found = {role: found[role] or column(role, [getattr(published, role)]) for role in _USUAL}
        separator = published.separator
    for role in needed:
        if found[role] is None:
            raise DataError(
                f"Which column of {where} holds the {'prompts' if role == 'prompts' else 'right answers'}? "
                f"It has {names}. Name one with {role}= (--{role})."
            )
    spare = [name for name in names if name not in found.values() and not isinstance(cells[name], Mapping)]
    spare.sort(key=lambda name: not isinstance(cells[name], str))
    for role, pattern in _SUGGESTIVE.items():
        if not found[role] and (unused := [name for name in spare if re.search(pattern, name.lower())]):
            warn(f"{where} is read without {role}. If {unused[0]!r} is that column, pass {role}= (--{role}).")
    texts = [name for name in spare if isinstance(cells[name], str) and " " in cells[name].strip()]
    others = [name for name in texts if re.search("corrupt|counterfactual|patch", name.lower())]
    if found["counterfactuals"] and not named["counterfactuals"] and others:
        warn(
            f"The counterfactuals of {where} are taken from {found['counterfactuals']!r}, and it also has {others}. "
            "Each asks another question, and gives another circuit. Choose with counterfactuals= (--counterfactuals)."
        )
    return {role: own for role, own in found.items() if own is not None}, separator


def _prompt(row: Mapping[str, Any], column: str, name: str, folder: Path) -> Example:
    cell = row.get(column)
    if isinstance(cell, Mapping) and "bytes" not in cell:
        raise DataError(f"The {column!r} of {name} has parts. Name one, as in '{column}.{next(iter(cell), '')}'.")
    if isinstance(cell, list) and cell and all(isinstance(span, str) for span in cell):
        if len(cell) > 1 and all(span == span.strip() and span.isascii() for span in cell):
            raise DataError(f"The {column!r} of {name} is a list of words without their spaces. Join them in one text.")
        cell = "".join(cell)
    if column.endswith(".prompt") and isinstance(subject := row.get(column[: -len("prompt")] + "subject"), str):
        cell = cell.replace("{}", subject) if isinstance(cell, str) else cell
    if isinstance(cell, str) and cell.lower().endswith(SUFFIXES) and len(cell) < 256 and (folder / cell).is_file():
        return Example(folder / cell, name)
    return Example(as_value(cell, name), name)


def _later_years(rows: Sequence[Row], found: Mapping[str, str], *, must: bool) -> dict[str, Any] | None:
    """Return the answers of greater-than, if "from 1352 to 13" has the answer 52, and so on in every row."""
    given = [re.fullmatch(r"\s*(\d\d?)(\.0*)?\s*", str(row.get(found["toward"]))) for row, _ in rows]
    starts = [
        int(year[1])
        if year and re.search(rf"\b(\d\d){int(year[1]):02}\b.*\D\1$", str(row[found["prompts"]]), re.S)
        else None
        for year, (row, _) in zip(given, rows, strict=True)
    ]
    matching = [start for start in starts if start is not None]
    if not (must or 2 * len(matching) > len(rows) or (matching and all(given))):
        return None
    if len(matching) < len(rows):
        raise DataError(
            f"This is read as greater-than, where 'from 1352 to 13' has the answer 52, but "
            f"{rows[starts.index(None)][1]} doesn't run so. Correct it, or pass "
            'numbers="tokens" or numbers="text" (--numbers).'
        )
    if 99 in starts:
        raise DataError(f"No year of its century follows that of {rows[starts.index(99)][1]}. Remove the row.")
    years = [f"{year:02}" for year in range(100)]
    return {
        "toward": [set(years[start + 1 :]) for start in matching],
        "versus": [set(years[: start + 1]) for start in matching],
    }
