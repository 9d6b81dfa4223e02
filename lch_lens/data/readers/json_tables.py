"""Parsing JSON, and finding the rows of a table in the shapes that people and pandas save."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

import pandas as pd

from lch_lens.data.readers.table_rows import plain_name
from lch_lens.errors import DataError
from lch_lens.models.pretrained.tokens import Chat

DEEPEST = 100
"""The most levels of nesting that JSON may have. Recursive code would overflow the stack on far deeper values."""


def parse_json(text: str, name: str) -> Any:
    """Return the value of some JSON, or refuse it if it is invalid or too deep. Messages refer to it as `name`."""
    too_deep = f"The JSON on {name} is nested more than {DEEPEST} deep. Flatten it."
    try:
        value = json.loads(text)
    except RecursionError:
        raise DataError(too_deep) from None
    except ValueError as error:
        raise DataError(
            f"The JSON on {name} is invalid: {_describe_fault(error)}. Put one whole object on a "
            "line, or in a .json file, all of them in one array."
        ) from None
    # Counting brackets is far quicker than walking the value, and clears most texts.
    n_opening_brackets = text.count("[") + text.count("{")
    if n_opening_brackets > DEEPEST and _is_too_deep(value):
        raise DataError(too_deep)
    return value


def _describe_fault(error: ValueError) -> str:
    """Return why `json.loads` failed, and on which line if that is past the first, as in a whole .json file."""
    if not isinstance(error, json.JSONDecodeError):
        return str(error)  # Such as a number with too many digits.
    return f"{error.msg}, at line {error.lineno}" if error.lineno > 1 else error.msg


def _is_too_deep(value: object) -> bool:
    """Return whether parsed JSON is nested over `DEEPEST` levels, so that recursive code might overflow the stack."""
    containers = [value] if isinstance(value, dict | list) else []
    for _ in range(DEEPEST):
        inner_containers: list[dict[str, Any] | list[Any]] = []
        for container in containers:
            items = container.values() if isinstance(container, dict) else container
            inner_containers.extend(item for item in items if isinstance(item, dict | list))
        containers = inner_containers
    return bool(containers)


def as_cells(item: Any) -> dict[str, Any]:
    """Return an item of a JSON file as a row's cells. A bare value, such as a string, goes in the column "text"."""
    return item if isinstance(item, dict) else {"text": item}


def items_in(value: Any, wanted: Sequence[str]) -> list[Any]:
    """Return the items, one for each row, in the value of a whole .json file.

    An array holds the items itself. An object may be a table of columns, may hold the array under one key, or may be
    the only row. `wanted` has the names that the input's column may have.
    """
    if isinstance(value, list):
        return value
    if not isinstance(value, dict):
        return [value]
    wanted_names = set(map(plain_name, wanted))
    input_keys = [key for key in value if plain_name(key) in wanted_names]
    table = _table_from_pandas_shape(value)
    if table is None:
        table = _table_from_columns(value, input_keys)
    if table is not None:
        return table.astype(object).where(table.notna(), None).to_dict("records")
    return _wrapped_rows(value, input_keys) or [value]


def _table_from_pandas_shape(value: dict[str, Any]) -> pd.DataFrame | None:
    """Return the table that `DataFrame.to_json` wrote with the orient "columns" or "index", or None for other JSON.

    Both are objects of objects. The keys that are row numbers tell which level holds the rows.
    """
    parts = list(value.values())
    if not parts or not all(isinstance(part, dict) for part in parts):
        return None
    if all(key.isdecimal() for part in parts for key in part):
        return pd.DataFrame(value, dtype=object)
    if all(key.isdecimal() for key in value):
        return pd.DataFrame(parts, dtype=object)
    return None


def _table_from_columns(value: dict[str, Any], input_keys: Sequence[str]) -> pd.DataFrame | None:
    """Return the table in an object of lists: one list for each column, or pandas' orient "split". Otherwise None."""
    if not all(isinstance(part, list) and part for part in value.values()):
        return None
    if set(value) - {"index"} == {"columns", "data"}:
        columns = list(map(str, value["columns"]))
        rows_fit = all(isinstance(row, list) and len(row) == len(columns) for row in value["data"])
        return pd.DataFrame(value["data"], columns=columns, dtype=object) if rows_fit else None
    # A list of numbers is one input's tokens, and a list of objects is one chat or a table of its own.
    has_column_of_inputs = any(isinstance(value[key][0], str | list) for key in input_keys)
    lengths = {len(part) for part in value.values()}
    return pd.DataFrame(value, dtype=object) if has_column_of_inputs and len(lengths) == 1 else None


def _wrapped_rows(value: dict[str, Any], input_keys: Sequence[str]) -> list[dict[str, Any]] | None:
    """Return the rows that an object holds under "data", or under its only key that has rows. Otherwise None.

    `input_keys` are its keys that are named like an input's column. If one holds no rows, the object is itself a row.
    """
    tables = {key: part for key, part in value.items() if _is_list_of_rows(part)}
    if any(key not in tables for key in input_keys):
        return None
    if "data" in tables:
        return tables["data"]
    return next(iter(tables.values())) if len(tables) == 1 else None


def _is_list_of_rows(value: object) -> bool:
    """Return whether a value is a list of one or more objects that aren't the messages of a single chat."""
    if not isinstance(value, list) or not value or Chat.of(value):
        return False
    return all(isinstance(item, dict) for item in value)
