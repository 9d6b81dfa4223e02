"""What the subcommands print, and which process of a distributed job prints it."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd

_SIGNIFICANT_DIGITS = 3
_MOST_DECIMALS = 6


def is_first_process() -> bool:
    """Return whether this process is alone, or is rank 0 of a `torchrun` job. Only that one prints and writes files."""
    from lch_lens.data.distributed import join_processes

    with join_processes(True) as processes:
        return processes.rank == 0


def print_table(table: pd.DataFrame) -> None:
    """Print a table with its numbers rounded, its tokens quoted so that their spaces show, and no empty column."""
    shown = table.dropna(axis="columns", how="all")
    formatters: dict[str, Callable[[Any], str]] = {"token": repr}
    for name, column in shown.select_dtypes("floating").items():
        formatters[name] = _number_format(column).format
    print(shown.to_string(index=False, formatters=formatters), flush=True)


def _number_format(column: pd.Series) -> str:
    """Return one format for a whole column, so that its decimal points line up.

    Its largest value keeps at least three significant digits. A column of tiny values gets exponents.
    """
    sizes = column.abs()
    largest = sizes[sizes.between(0, math.inf, inclusive="neither")].max()
    if not largest > 0:  # No value is both finite and nonzero.
        return "{:.0f}"
    decimals = _SIGNIFICANT_DIGITS - 1 - math.floor(math.log10(largest))
    if decimals > _MOST_DECIMALS:
        return f"{{:.{_SIGNIFICANT_DIGITS - 1}e}}"
    return f"{{:.{max(decimals, 0)}f}}"
