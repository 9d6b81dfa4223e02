"""Finding the input and the label in a row of a table."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from lch_lens.data.example import Example, Value
from lch_lens.errors import DataError

INPUT_NAMES = ("text", "statement", "sentence", "prompt", "content", "image", "img", "input_ids", "pixel_values")
_LABEL_NAMES = (("label", "labels"), ("class", "target"))
"""The second kind counts only in a table without the first."""


@dataclass(frozen=True)
class Fields:
    """The columns that the user named, if any."""

    column: str | None = None
    label_column: str | None = None
    allow_empty: bool = field(default=False, compare=False)

    def among(self, names: Iterable[str], where: str) -> tuple[str, str | None]:
        """Return the names of the input's column and of the label's, as the table spells them."""
        names = list(names)
        column = only_column(names, self.column, INPUT_NAMES, where, "input", "column= (--column)")
        if column is None:
            raise DataError(
                f"Which column of {where} holds the input? It has {names}. Name one with column= (--column). "
                "A table's first line must be its header."
            )
        others = [name for name in names if name != column]
        option = "label_column= (--label-column)"
        found = (only_column(others, self.label_column, usual, where, "label", option) for usual in _LABEL_NAMES)
        return column, next(filter(None, found), None)


def only_column(
    names: list[str], given: str | None, usual: Iterable[str], where: str, role: str, option: str
) -> str | None:
    """Return the column that was named, or else the one with a usual name, as the table spells it."""
    wanted = list(usual) if given is None else [given.strip().casefold()]
    found = [name for name in names if given in (name, str(name).rstrip(" "))] or [
        n for n in names if str(n).strip().casefold() in wanted
    ]
    if len(found) > 1:
        raise DataError(f"The {role} column of {where} is ambiguous: it may be {found}. Choose one with {option}.")
    if given is not None and not found:
        raise DataError(f"There is no column {given!r} in {where}, which has {names}. Correct {option}.")
    return found[0] if found else None


def from_record(record: Mapping[str, Any], columns: tuple[str, str | None], name: str, fields: Fields) -> Example:
    """Return the example in a row."""
    column, label_column = columns
    if label_column is None:
        return Example(as_value(record.get(column), name, allow_empty=fields.allow_empty), name)
    label = as_label(record.get(label_column))
    if label is None or label == "" or label != label:
        raise DataError(f"The {label_column!r} of {name} is missing. Fill it in, or remove the row.")
    return Example(as_value(record.get(column), name, allow_empty=fields.allow_empty), name, label)


def as_label(label: Any) -> Any:
    """Return a label as plain Python values."""
    return label.tolist() if isinstance(label, Tensor | np.ndarray | np.generic) else label


def as_value(item: Any, name: str, *, allow_empty: bool = False) -> Value:
    """Return an input in one of the forms that a model can be fed from."""
    if item is None or (isinstance(item, str) and not item):
        if allow_empty:
            return ""
        raise DataError(
            f"The input of {name} is empty. Fill it in, or remove it. For training or packing, which skip such rows, "
            "open the data with allow_empty=True."
        )
    if isinstance(item, str | Path | Image.Image | Tensor):
        return item
    if isinstance(item, Mapping) and {"bytes", "path"} <= item.keys():  # An image in `datasets`, not yet decoded.
        return item["bytes"] or Path(item["path"])
    if isinstance(item, list | np.ndarray) and np.asarray(item).dtype.kind in "iuf":
        return torch.tensor(item)
    raise DataError(
        f"The input of {name} is {type(item).__name__} ({item!r:.40}), not a text, an image or a tensor. "
        "Correct it, or choose another column with column= (--column)."
    )
