"""The `circuit_origin` column, by which `Circuit(table)` runs a table's rows as their own circuit ran them.

A list of units doesn't say which other units are removed around them, what a removed unit becomes, or which model and
SAEs the numbers refer to. So `to_frame` writes that into every row, as one JSON text. As a column of plain text, it
survives filtering, `concat`, `merge` and CSV files. Rows of several origins can then meet in one table, and are
accepted if their origins agree.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import combinations
from typing import Any, TypeVar

import pandas as pd

from lch_lens.errors import CentroidError
from lch_lens.models.architecture import Architecture

ORIGIN_COLUMN = "circuit_origin"
_FLAG = "circuit"
"""A key in `DataFrame.attrs`, which outlasts a selection of columns. It only shows that a table has lost the column."""
_TO_FORGET = f"To use the rows without their origin, pass table.assign({ORIGIN_COLUMN}=None)."
_Value = TypeVar("_Value")


@dataclass(frozen=True)
class TableOrigin:
    """How the rows of a table are to be run. It says nothing of how they were chosen, since rows can be edited."""

    units: Sequence[str] | None = None
    """The circuit's kinds of unit. None for the rows of `Effects`, which bring only their SAEs."""
    baseline: str | None = None
    layers: Sequence[int] | None = None
    """The layers in which units are removed, or None for all."""
    left_out: Sequence[str] = ()
    """The keys of the groups that are never removed, because they come after the circuit's target."""
    architecture: Architecture | None = None
    """That of the model whose units the rows number."""
    prepend_bos: bool | None = None
    """The user's argument of that name, if one was passed."""
    had_bos: bool | None = None
    """Whether the prompts began with a BOS token, from which positions were then counted."""
    template_options: Mapping[str, Any] | None = None
    """What the chat template was given, if anything, with the day that it wrote."""
    sae_keys: Sequence[str] = ()
    """For rows that were measured, the key of each SAE's units, which has the SAE's layer, site and mark."""
    sae_marks: Sequence[str] = ()
    """For a circuit made by hand, which doesn't know where its SAEs stand, only their marks."""

    def to_text(self) -> str:
        """Return the JSON for the `circuit_origin` column, which tells `Circuit(table)` how to run the rows."""
        fields = {name: value for name, value in asdict(self).items() if value is not None and value != ()}
        return json.dumps(fields)

    @classmethod
    def from_text(cls, text: str) -> TableOrigin:
        """Read a cell of a table's `circuit_origin` column, and refuse one that isn't JSON of this class's fields."""
        try:
            fields = json.loads(text)
            if "architecture" in fields:
                fields["architecture"] = Architecture(**fields["architecture"])
            return cls(**fields)
        except (TypeError, ValueError) as error:
            raise CentroidError(
                f"The table's {ORIGIN_COLUMN} column has {text!r:.80}, which to_frame didn't write. Restore the "
                f"column. {_TO_FORGET}"
            ) from error


def with_origin(table: pd.DataFrame, origin: TableOrigin) -> pd.DataFrame:
    """Return a copy of a table with a `circuit_origin` column, which tells `Circuit(table)` how to run its rows.

    A flag in `attrs` outlasts a selection of columns, so that a table that has lost the column can be refused.
    """
    # With the dtype `object`, all rows share one text in memory. A table of effects can have millions of rows.
    column = pd.Series(origin.to_text(), index=table.index, dtype=object)
    table = table.assign(**{ORIGIN_COLUMN: column})
    table.attrs = {_FLAG: f"see the {ORIGIN_COLUMN} column"}
    return table


def origin_of(table: object, baseline: str | None, layers: Sequence[int] | None) -> TableOrigin:
    """Return how a user's table is to be run, from its rows' `circuit_origin` column, and refuse rows that disagree.

    Args:
        table: What the user gave as a circuit. Tuples, and a table without the column, have an empty origin.
        baseline: The user's own choice, which replaces the rows' baselines.
        layers: The user's own choice, which replaces the rows' layers.
    """
    if not isinstance(table, pd.DataFrame):
        return TableOrigin(baseline=baseline, layers=layers)
    cells = _origin_cells(table)
    texts = pd.unique(cells.to_numpy().ravel())
    origins = [TableOrigin.from_text(text) for text in texts if not pd.isna(text)]
    circuits = [origin for origin in origins if origin.units is not None]

    if not baseline:
        baselines = [origin.baseline for origin in circuits if origin.baseline is not None]
        baseline = _common_value(baselines, "baselines", "Pass baseline=.")
    if layers is None:
        layers = _common_value([origin.layers for origin in circuits], "layers", "Pass layers=.")
    left_out = [list(origin.left_out) for origin in circuits]
    prepend_bos = [origin.prepend_bos for origin in circuits if origin.prepend_bos is not None]
    had_bos = [origin.had_bos for origin in circuits if origin.had_bos is not None]
    # A circuit that knows its model was found on prompts, so its having no options counts too.
    template_options = [origin.template_options for origin in circuits if origin.architecture is not None]
    rows_without_origin = table[cells.isna().all(axis="columns").to_numpy()]
    return TableOrigin(
        units=_kinds_of_all(circuits, rows_without_origin),
        baseline=baseline,
        layers=layers,
        left_out=_common_value(left_out, "units left out after their targets", _TO_FORGET) or (),
        architecture=_common_architecture(circuits),
        prepend_bos=_common_value(prepend_bos, "values of prepend_bos", _TO_FORGET),
        had_bos=_common_value(had_bos, "answers to whether prompts begin with a BOS token", _TO_FORGET),
        template_options=_common_value(template_options, "template options", _TO_FORGET),
        sae_keys=_union(origin.sae_keys for origin in origins),
        sae_marks=_union(origin.sae_marks for origin in origins),
    )


def _origin_cells(table: pd.DataFrame) -> pd.DataFrame:
    """Return a table's `circuit_origin` columns, with NaN for an empty cell. Refuse a table that has dropped them.

    Its rows would otherwise be run silently with another baseline, or among other units, than their circuit's.
    """
    cells = table.filter(like=ORIGIN_COLUMN).astype(object)  # A merge leaves two columns, each with a suffix.
    if len(cells.columns) == 0 and _FLAG in table.attrs:
        raise CentroidError(
            f"This table has lost its {ORIGIN_COLUMN} column, which holds the units=, baseline= and layers= that its "
            f"rows are run with, and their model and SAEs. Keep that column. {_TO_FORGET}"
        )
    return cells.where(cells != "")


def _common_value(values: Sequence[_Value], what: str, remedy: str) -> _Value | None:
    """Return the one value of a setting that the circuits in a table agree on, or None. Refuse if they differ."""
    for value in values[1:]:
        if value != values[0]:
            raise CentroidError(
                f"This table has rows of circuits with different {what}: {values[0]!r} and {value!r}. {remedy}"
            )
    return values[0] if values else None


def _common_architecture(origins: Sequence[TableOrigin]) -> Architecture | None:
    """Return the architecture that a table's rows were found in, or None. Refuse rows of unrelated models."""
    architectures = [origin.architecture for origin in origins if origin.architecture is not None]
    for first, second in combinations(architectures, 2):
        if not first.fits(second):
            raise CentroidError(
                f"This table has rows of circuits of different models, {first} and {second}, whose units don't "
                "correspond. Take the rows of one model."
            )
    return architectures[0] if architectures else None


def _kinds_of_all(circuits: Sequence[TableOrigin], rows_without_origin: pd.DataFrame) -> list[str] | None:
    """Return the default `units=` for a table that joins circuits: all their kinds, and those of rows added by hand.

    None if no row came from a circuit.
    """
    if not circuits:
        return None
    added_kinds = rows_without_origin.get("kind", ())
    return _union([*(origin.units or () for origin in circuits), added_kinds])


def _union(groups: Iterable[Iterable[str]]) -> list[str]:
    """Return the names in several lists once each, in order, to merge the kinds or SAEs of a table's circuits."""
    return list(dict.fromkeys(name for group in groups for name in group))
