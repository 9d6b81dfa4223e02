"""A table's rows and the names of its columns, whatever kind of file the table came from."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, NamedTuple


class Row(NamedTuple):
    """One row of a table."""

    cells: dict[str, Any]
    """The row's values, by the names of their columns."""
    name: str
    """How a message refers to the row, such as "line 12 of reviews.csv"."""


def plain_name(column: object) -> str:
    """Return a column's name without case, spaces, hyphens or underscores, so "Wrong Answer" matches "wrong_answer"."""
    return re.sub(r"[\s_-]", "", str(column)).casefold()


def distinct_names(names: Sequence[str]) -> list[str]:
    """Return the names of a table's columns, with one more trailing space on each repeat of a name.

    A row is a dict, in which a repeated name would silently hide the earlier column. With the spaces both columns
    survive and have the same `plain_name`, so a request for that name is refused as ambiguous. Columns without a name
    can't be requested, and stay as they are.
    """
    distinct = []
    for index, name in enumerate(names):
        n_earlier_uses = names[:index].count(name) if name else 0
        distinct.append(name.ljust(len(name) + n_earlier_uses))
    return distinct
