"""Recognising the published greater-than task in a table.

Its prompts run like "The war lasted from 1352 to 13", and its one answer column holds 52. That is neither a token's
number nor the right answer: the right answers are "53" to "99", and the wrong ones are "00" to "52".
"""

from __future__ import annotations

import re
from typing import NamedTuple

from lch_lens.data.readers.small_tables import Table
from lch_lens.errors import DataError
from lch_lens.tasks.tables.task_columns import TaskColumns

_YEARS = [f"{year:02}" for year in range(100)]


class YearAnswers(NamedTuple):
    """Each row's right and wrong answers, as sets of two-digit years."""

    later: list[set[str]]
    """The years after the start year, which are right."""
    not_later: list[set[str]]
    """The years up to the start year, which are wrong."""


def greater_than_answers(table: Table, columns: TaskColumns, numbers: str | None) -> YearAnswers | None:
    """Return each row's right and wrong years if the table is the greater-than task, and otherwise None.

    Its rows have the answer 52 for "from 1352 to 13", meaning that 53 to 99 are right. One row of that form is enough
    if `numbers` is None, and "years" insists. Any row of another form is then refused.
    """
    is_asked = numbers == "years"
    if columns.toward is None or columns.versus is not None:
        if is_asked:
            raise DataError(f"{table.name} isn't greater-than, whose rows have one answer: 52, for 'from 1352 to 13'.")
        return None
    is_from_to_frame = columns.toward == "toward"  # `Task.to_frame` writes the answers themselves there.
    if not is_asked and (numbers or is_from_to_frame):
        return None
    starts = [_start_year(str(row[columns.prompts]), str(row.get(columns.toward))) for row, _ in table.rows]
    if not is_asked and all(start is None for start in starts):
        return None

    answers = YearAnswers([], [])
    for start, (_, row_name) in zip(starts, table.rows, strict=True):
        first_later = _first_later_year(start, row_name)
        answers.later.append(set(_YEARS[first_later:]))
        answers.not_later.append(set(_YEARS[:first_later]))
    return answers


def _first_later_year(start: int | None, row_name: str) -> int:
    """Return a greater-than row's first right answer: 53, for "from 1352 to 13". Refuse a row that has none."""
    if start is None:
        raise DataError(
            f"This is read as greater-than, where 'from 1352 to 13' has the answer 52, but {row_name} doesn't run so. "
            'Correct it, or pass numbers="tokens" or numbers="text" (--numbers).'
        )
    if start + 1 == len(_YEARS):
        raise DataError(f"No year of its century follows that of {row_name}. Remove the row.")
    return start + 1


def _start_year(prompt: str, answer: str) -> int | None:
    """Return 52 for the prompt "from 1352 to 13" with the answer "52", or None if the row isn't of that form.

    The answer must be the last two digits of a year in the prompt, and the prompt must end with that year's century.
    """
    digits = re.fullmatch(r"\s*(\d\d?)(\.0*)?\s*", answer)
    if not digits:
        return None
    year = int(digits[1])
    year_then_century = rf"\b(?P<century>\d\d){year:02}\b.*\D(?P=century)$"
    return year if re.search(year_then_century, prompt, re.DOTALL) else None
