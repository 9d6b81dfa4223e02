"""Writing answers to a table's column, and reading them back.

Files have lists, but neither sets nor tuples. So a list in a cell is a set of alternative answers, and an answer whose
parts come in a row is the object `{"parts": [...]}`. A cell that could mean two things is refused, such as "52", which
may be a text or a token's number.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from lch_lens.data.readers.cells import (
    doubtful_cell_error,
    refuse_invisible_characters,
    refuse_missing,
    refuse_written_out,
)
from lch_lens.data.readers.table_rows import Row
from lch_lens.errors import DataError
from lch_lens.tasks.answers import PARTS, Answer

_ANY_OF = "any_of"
"""The key of a set of answers, in a column whose other cells have to be objects."""
_COLUMN_OF_TOKEN_NUMBERS = re.compile(r"(^|[_ .-])(?i:idx|ids?|index)$|[a-z](Idx|Ids?|IDs?|Index)$")
"""Matches a column's name such as "correct_idx" or "answerId"."""
_WHOLE_NUMBER = re.compile(r"(\d+)(\.0*)?\s*")
_WRITTEN_LIST_OF_NUMBERS = re.compile(r"(frozenset\()?[\[{][\s,]*\d[\d\s,]*[\]}]\)?")
"""Matches a list or a set as a CSV holds it, such as "[14, 16]"."""


class _Cell(NamedTuple):
    """One row's answer, before it is known whether digits are text or token numbers."""

    answer: object
    """A single value, a list of alternatives, or a tuple of parts that come in a row."""
    name: str
    """How a message refers to the cell."""


def to_answer_column(answers: Sequence[Answer | None]) -> list[object]:
    """Return answers as a column that `read_answer_column` reads back.

    Parquet needs all cells of a column to have one type. So if any answer is a tuple, every cell becomes an object, and
    otherwise, if any is a set, every cell becomes a set.
    """
    if any(isinstance(answer, tuple) for answer in answers):
        return [_as_object(answer) for answer in answers]
    if any(isinstance(answer, frozenset) for answer in answers):
        return [set(answer) if isinstance(answer, frozenset) else {answer} for answer in answers]
    return list(answers)


def _as_object(answer: Answer | None) -> Mapping[str, Sequence[object]]:
    """Return a set as `{"any_of": [...]}` and any other answer as `{"parts": [...]}`, since files have no tuples."""
    if isinstance(answer, frozenset):
        return {_ANY_OF: sorted(answer, key=str)}
    return {PARTS: list(_parts_of(answer))}


def read_answer_column(
    rows: Sequence[Row], column: str, numbers: str | None = None, *, is_typed: bool = True, verbatim: bool = False
) -> list[Any]:
    """Return a column's answers: texts, token numbers, lists of alternatives, and tuples of parts in a row.

    Args:
        rows: The table's rows, each with the name that messages give it.
        column: The name of the column.
        numbers: Whether digits are "tokens" or "text". With None they are refused, unless the column has a name such as
            "correct_idx".
        is_typed: Whether the table's format tells a text from a number. A CSV doesn't.
        verbatim: Whether to accept texts that look like a mistake, such as one that ends in a space.
    """
    cells = [_read_cell(row.get(column), column, row_name) for row, row_name in rows]
    if numbers == "tokens" or (numbers is None and _COLUMN_OF_TOKEN_NUMBERS.search(column.strip())):
        return [_as_token_numbers(cell.answer, cell.name) for cell in cells]
    if numbers is None:
        _refuse_ambiguous_numbers(cells, is_typed=is_typed)
    return _as_texts(cells, is_typed=is_typed, verbatim=verbatim)


def _read_cell(value: Any, column: str, row_name: str) -> _Cell:
    """Return a cell's answer, with a set as a list and parts in a row as a tuple. An empty cell is refused."""
    name = f"The {column!r} of {row_name}"
    if isinstance(value, Mapping):
        # Parquet gives every object all the keys of its column, and fills the unused ones with None.
        filled = {key: parts for key, parts in value.items() if parts is not None}
        if filled.keys() not in ({PARTS}, {_ANY_OF}):
            raise DataError(f"{name} has parts. Name one, as in '{column}.{next(iter(value), '')}'.")
        value = tuple(filled[PARTS]) if PARTS in filled else list(filled[_ANY_OF])
    if isinstance(value, set | frozenset):
        value = list(value)
    parts = _parts_of(value)
    if not parts or any(_is_missing(part) for part in parts):
        raise DataError(f"{name} is missing. Fill it in, or remove the row.")
    return _Cell(value, name)


def _is_missing(value: object) -> bool:
    """Return whether a value is None, an empty text, or NaN (which alone differs from itself)."""
    return value is None or value == "" or value != value


def _parts_of(answer: object) -> Sequence[Any]:
    """Return a list's or a tuple's members, or else `[answer]`, so that every form of answer can be looped over."""
    return answer if isinstance(answer, list | tuple) else [answer]


def _with_parts(answer: object, parts: Sequence[object]) -> object:
    """Return converted `parts` in the form of `answer`: a list of alternatives, a tuple in a row, or one value."""
    return type(answer)(parts) if isinstance(answer, list | tuple) else parts[0]


def _as_token_numbers(answer: object, name: str) -> object:
    """Return an answer with each of its parts as the number of a token or a class, from 14, "14" or "14.0".

    A CSV's "[14, 16]" becomes a list of alternatives. A boolean stays one, because no model is known yet: a classifier
    will take it as class 1 or 0, and a language model will refuse it. Anything else is refused, as the cell `name`.
    """
    if isinstance(answer, list | tuple):
        return _with_parts(answer, [_as_token_numbers(part, name) for part in answer])
    if isinstance(answer, bool):
        return answer
    text = str(answer).strip()
    if number := _WHOLE_NUMBER.fullmatch(text):
        return int(number[1])
    if _WRITTEN_LIST_OF_NUMBERS.fullmatch(text):
        return [int(digits) for digits in re.findall(r"\d+", text)]
    raise DataError(f"{name} is {answer!r}, not a token's number. Correct it.")


def _as_texts(cells: Sequence[_Cell], *, is_typed: bool, verbatim: bool) -> list[object]:
    """Return the cells' answers with numbers and booleans as texts. Unless `verbatim`, refuse likely slips."""
    every_part = [part for cell in cells for part in _parts_of(cell.answer)]
    has_fractions = any(isinstance(part, float) and not part.is_integer() for part in every_part)
    answers = []
    for cell in cells:
        texts = []
        for part in _parts_of(cell.answer):
            if isinstance(part, str) and not verbatim:
                _refuse_doubtful_text(cell.name, part, is_typed=is_typed)
            texts.append(_number_as_text(part, cell.name, column_has_fractions=has_fractions))
        answers.append(_with_parts(cell.answer, texts))
    return answers


def _number_as_text(part: object, name: str, *, column_has_fractions: bool) -> object:
    """Return an answer that is a number as a text, a boolean as "true" or "false", and any other value as it is.

    pandas turns a column's integers into floats once one is missing, so 3.0 is read as "3". In a column that also has
    real fractions, it could as well mean "3.0", and is refused.
    """
    if isinstance(part, float) and part.is_integer():
        if column_has_fractions:
            raise DataError(f"{name} could be the text '{part:.0f}' or '{part}'. Save the answers as texts.")
        part = int(part)
    return json.dumps(part) if isinstance(part, int | float) else part


def _refuse_ambiguous_numbers(cells: Sequence[_Cell], *, is_typed: bool) -> None:
    """Refuse numbers, and digits that may have been numbers before they were saved: either could mean a token."""
    numbers = [cell for cell in cells if any(type(part) in (int, float) for part in _parts_of(cell.answer))]
    in_digits = [cell for cell in cells if _WHOLE_NUMBER.fullmatch(str(cell.answer))]
    if is_typed and len(in_digits) < len(cells):
        in_digits = []  # The format says that these are texts, and the column's other answers bear that out.
    ambiguous = numbers + in_digits
    if ambiguous:
        cell = ambiguous[0]
        raise DataError(
            f"{cell.name} is {cell.answer!r:.80}, which could be the number of a token or a class, or text. "
            'Say which with numbers="tokens" or numbers="text" (--numbers).'
        )


def _refuse_doubtful_text(name: str, text: str, *, is_typed: bool) -> None:
    """Refuse an answer that was probably damaged on its way into the table, and would be scored as other tokens."""
    refuse_written_out(name, text)
    refuse_invisible_characters(name, text)
    if text.strip() and text.endswith((" ", "\t")):
        raise doubtful_cell_error(name, text, "ends in a space that would be scored too", "Delete the space")
    if not is_typed:
        refuse_missing(name, text)
        if re.fullmatch(r"-?\d+\.0", text):
            raise doubtful_cell_error(
                name, text, "may be a whole number that pandas wrote as a float", "Delete the '.0'"
            )
