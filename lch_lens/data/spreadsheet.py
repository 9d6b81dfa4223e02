"""Tables for spreadsheets."""

from __future__ import annotations

import os

import pandas as pd

from lch_lens.files import write_atomically


def write_csv(path: str | os.PathLike[str], table: pd.DataFrame) -> None:
    """Write a table. A text that a spreadsheet would run gets an apostrophe before it."""
    texts = {name: column for name, column in table.items() if pd.api.types.is_string_dtype(column)}
    safe = {name: column.str.replace(r"^(?=\s*[=+\-@'\t\r])", "'", regex=True) for name, column in texts.items()}
    write_atomically(path, table.assign(**safe).to_csv(index=False, lineterminator="\r\n").encode())
