"""A table's column of answers."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from lch_lens.data.readers.cells import doubtful, refuse_missing, refuse_unseen, refuse_written_out
from lch_lens.data.readers.table_rows import Row
from lch_lens.errors import DataError

ANY_OF = "any_of"
PARTS = "parts"
"""Files have lists, but no tuples or sets. A list is a set, so an answer in parts is the object {"parts": [...]}."""
_NUMBERED_COLUMN = re.compile(r"(^|[_ .-])(?i:idx|ids?|index)$|[a-z](Idx|Ids?|IDs?|Index)$")
_WHOLE_NUMBER = re.compile(r"(\d+)(\.0*)?\s*")


def answer_cells(answers: Sequence[Any]) -> list[Any]:
    """Return answers as a column that `answers_in` reads back. Parquet needs its cells to be of one shape."""

    def as_object(answer: Any) -> dict[str, list[Any]]:
        if isinstance(answer, frozenset):
            return {ANY_OF: sorted(answer, key=str)}
        return {PARTS: list(answer) if isinstance(answer, tuple) else [answer]}

    if any(isinstance(answer, tuple) for answer in answers):
        return list(map(as_object, answers))
    if any(isinstance(answer, frozenset) for answer in answers):
        return [set(answer) if isinstance(answer, frozenset) else {answer} for answer in answers]
    return list(answers)


def answers_in(
    rows: Sequence[Row], column: str, numbers: str | None = None, *, is_typed: bool = True, verbatim: bool = False
) -> list[Any]:
    """Return a column's answers: texts, numbers of tokens, lists that are sets of those, and tuples of parts.

    Args:
        numbers: "tokens" or "text". Left out, only a column's name can say that digits are the numbers of tokens.
        is_typed: Whether the table tells a text from a number, as a CSV doesn't.
        verbatim: Whether to take texts that could mean something else.
    """
    names = [f"The {column!r} of {name}" for _, name in rows]
    answers = [_answer(row.get(column), column, name) for (row, _), name in zip(rows, names, strict=True)]
    named = list(zip(answers, names, strict=True))
    if numbers == "tokens" or (numbers is None and _NUMBERED_COLUMN.search(column.strip())):
        return [_as_tokens(answer, name) for answer, name in named]
    if numbers is None:
        _refuse_digits(named, is_typed=is_typed)
    has_fractions = any(isinstance(part, float) and not part.is_integer() for each in answers for part in _parts(each))

    def as_text(part: Any, name: str) -> Any:
        if isinstance(part, str):
            if not verbatim:
                _refuse_doubtful_text(name, part, is_typed=is_typed)
            return part
        if isinstance(part, float) and part.is_integer():
            if has_fractions:
                raise DataError(f"{name} could be the text '{part:.0f}' or '{part}'. Save the answers as texts.")
            part = int(part)  # pandas makes floats of a column's integers once one is missing.
        return json.dumps(part) if isinstance(part, int | float) else part

    return [_with_parts(answer, [as_text(part, name) for part in _parts(answer)]) for answer, name in named]


def _answer(cell: Any, column: str, name: str) -> Any:
    if isinstance(cell, Mapping):
        filled = {key: parts for key, parts in cell.items() if parts is not None}
        if filled.keys() not in ({PARTS}, {ANY_OF}):
            raise DataError(f"{name} has parts. Name one, as in '{column}.{next(iter(cell), '')}'.")
        cell = tuple(filled[PARTS]) if PARTS in filled else list(filled[ANY_OF])
    if isinstance(cell, set | frozenset):
        cell = list(cell)
    parts = _parts(cell)
    if not parts or any(part is None or part == "" or part != part for part in parts):
        raise DataError(f"{name} is missing. Fill it in, or remove the row.")
    return cell


def _parts(answer: Any) -> Sequence[Any]:
    return answer if isinstance(answer, list | tuple) else [answer]


def _with_parts(answer: Any, parts: Sequence[Any]) -> Any:
    return type(answer)(parts) if isinstance(answer, list | tuple) else parts[0]


def _as_tokens(answer: Any, name: str) -> Any:
    if isinstance(answer, list | tuple):
        return _with_parts(answer, [_as_tokens(part, name) for part in answer])
    if isinstance(answer, bool):
        return answer
    text = str(answer).strip()
    if number := _WHOLE_NUMBER.fullmatch(text):
        return int(number[1])
    if re.fullmatch(r"(frozenset\()?[\[{][\s,]*\d[\d\s,]*[\]}]\)?", text):
        return list(map(int, re.findall(r"\d+", text)))
    raise DataError(f"{name} is {answer!r}, not a token's number. Correct it.")


def _refuse_digits(named: Sequence[tuple[Any, str]], *, is_typed: bool) -> None:
    """Refuse numbers, and digits that may have been numbers before they were saved."""
    in_digits = [(answer, name) for answer, name in named if _WHOLE_NUMBER.fullmatch(str(answer))]
    if is_typed and len(in_digits) < len(named):
        in_digits = []
    numbers = [(answer, name) for answer, name in named if {int, float} & set(map(type, _parts(answer)))]
    for answer, name in numbers + in_digits:
        raise DataError(
            f"{name} is {answer!r:.80}, which could be the number of a token or a class, or text. "
            'Say which with numbers="tokens" or numbers="text" (--numbers).'
        )


def _refuse_doubtful_text(name: str, text: str, *, is_typed: bool) -> None:
    refuse_written_out(name, text)
    refuse_unseen(name, text)
    if text.strip() and text.endswith((" ", "\t")):
        raise doubtful(name, text, "ends in a space that would be scored too", "Delete the space")
    if not is_typed:
        refuse_missing(name, text)
        if re.fullmatch(r"-?\d+\.0", text):
            raise doubtful(name, text, "may be a whole number that pandas wrote as a float", "Delete the '.0'")
