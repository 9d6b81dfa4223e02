"""Tables in the shape of the benchmark MIB's sets, whose answers are numbers among each row's choices.

A row has a `prompt`, its `choices`, and the index of the right one as `answerKey`. The choices are a list of texts, or
lists of each one's `label` and `text`, of which the label is the answer. Each counterfactual is a nested row of the
same shape, in a column such as `s2_io_flip_counterfactual`.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from lch_lens.calls import warn
from lch_lens.data.readers.small_tables import Table
from lch_lens.data.readers.table_rows import Row
from lch_lens.errors import DataError
from lch_lens.tasks.tables.task_columns import NamedColumns, Role, has_usual_column

_KEY = "answerKey"
_CHOICES = "choices"
_OTHER_CHOICES = "other choices"
"""The column that is added for the wrong answers."""
_USUAL_COUNTERFACTUAL = "s2_io_flip_counterfactual"
"""The one to take among the many of MIB's indirect objects. It swaps the two names' roles."""


class PlainTable(NamedTuple):
    """A table whose answers are written out as texts, and the columns to read in it."""

    table: Table
    named: NamedColumns


def is_multiple_choice(table: Table, named: NamedColumns) -> bool:
    """Return whether a table's right answers are to be looked up among its choices."""
    keys = table.filled_cells(_KEY)
    has_numbered_choices = _CHOICES in table.columns and any(type(key) in (int, float) for key in keys)
    if named["toward"] is None:
        return has_numbered_choices and not has_usual_column(table, "toward")
    return has_numbered_choices and named["toward"] == _KEY


def with_choices_as_answers(table: Table, named: NamedColumns) -> PlainTable:
    """Return a table with the chosen text in place of each `answerKey` that is read, and the columns to read.

    The wrong answer is any of the other choices, unless the user names a column for it.
    """
    columns: dict[Role, str | None] = {**named, "toward": _KEY}
    columns["counterfactuals"] = _counterfactual_column(table, named["counterfactuals"])
    versus = named["versus"]
    if versus is None:
        columns["versus"] = _OTHER_CHOICES
    rows = []
    for row in table.rows:
        right = _chosen(row, "")
        others = [choice for choice in _choices(row, "") if choice != right]
        answers = {_KEY: right, _OTHER_CHOICES: others[0] if len(others) == 1 else others}
        if versus and versus.endswith(f".{_KEY}"):
            answers[versus] = _chosen(row, versus.removesuffix(_KEY))
        rows.append(Row({**row.cells, **answers}, row.name))
    return PlainTable(replace(table, rows=rows), columns)


def _counterfactual_column(table: Table, named: str | None) -> str | None:
    """Return the column of prompts within the nested counterfactual that is named, or usual, or the only one.

    With None, the counterfactuals are searched for as in any table.
    """
    nested = [column.removesuffix(".prompt") for column in table.columns if column.endswith("counterfactual.prompt")]
    if named is not None:
        return f"{named}.prompt" if named in nested else named
    if len(nested) <= 1:
        return f"{nested[0]}.prompt" if nested else None
    choice = (
        f"{table.name} has several counterfactuals, each of which gives another circuit: {nested}. Name one with "
        'counterfactuals= (--counterfactuals), or pass counterfactuals="" to do without.'
    )
    if _USUAL_COUNTERFACTUAL not in nested:
        raise DataError(choice)
    warn(f"The counterfactuals are taken from {_USUAL_COUNTERFACTUAL!r}. {choice}")
    return f"{_USUAL_COUNTERFACTUAL}.prompt"


def _choices(row: Row, prefix: str) -> list[Any]:
    """Return the possible answers of a row, or of its nested row whose columns start with `prefix`."""
    cell = row.cells.get(prefix + _CHOICES)
    choices = row.cells.get(f"{prefix}{_CHOICES}.label") if isinstance(cell, Mapping) else cell
    if not isinstance(choices, list) or not choices:
        raise DataError(
            f"The {prefix + _CHOICES!r} of {row.name} isn't a list of answers, and has no such list as its 'label'. "
            "Correct it, or remove the row."
        )
    return choices


def _chosen(row: Row, prefix: str) -> Any:
    """Return the choice that the `answerKey` of a row points at, or that of its nested row under `prefix`."""
    choices = _choices(row, prefix)
    key = row.cells.get(prefix + _KEY)
    # pandas makes floats of a column's integers, and `range` takes 1.0 for 1.
    if not isinstance(key, int | float) or isinstance(key, bool) or key not in range(len(choices)):
        raise DataError(
            f"The {prefix + _KEY!r} of {row.name} is {key!r:.80}, and not the index of one of its {len(choices)} "
            "choices, from 0. Correct it, or remove the row."
        )
    return choices[int(key)]
