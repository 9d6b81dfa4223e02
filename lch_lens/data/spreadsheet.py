"""Writing a table as a CSV that is safe to open in a spreadsheet."""

from __future__ import annotations

import os

import pandas as pd

from lch_lens.files import write_atomically

_BEFORE_FORMULA = r"^(?=\s*[=+\-@'\t\r])"
"""Matches the start of a text that a spreadsheet would run as a formula, or whose apostrophe it would hide."""


def write_csv(path: str | os.PathLike[str], table: pd.DataFrame) -> None:
    """Write a table without its index. A text such as the token "=" gets an apostrophe, lest a spreadsheet run it."""
    escaped_columns = {}
    for name, column in table.items():
        if pd.api.types.is_string_dtype(column):
            escaped_columns[name] = column.str.replace(_BEFORE_FORMULA, "'", regex=True)
    text = table.assign(**escaped_columns).to_csv(index=False, lineterminator="\r\n")
    write_atomically(path, text.encode())
