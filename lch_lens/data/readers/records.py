"""Finding the input and the label in a row of a table."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from lch_lens.data.example import Example, Value
from lch_lens.data.readers.text_files import plain_name
from lch_lens.errors import DataError
from lch_lens.models.pretrained.tokens import Chat

_INPUT_NAMES = (
    ("text", "statement", "sentence", "prompt", "content", "image", "img", "input_ids", "pixel_values"),
    ("tokens", "messages", "conversation", "conversations"),
)
_LABEL_NAMES = (("label", "labels"), ("class", "target"))
"""Of both, the second kind counts only in a table without the first."""


@dataclass(frozen=True)
class Fields:
    """The columns that the user named, if any."""

    column: str | None = None
    label_column: str | None = None
    allow_empty: bool = field(default=False, compare=False)

    @property
    def wanted(self) -> list[str]:
        """The names that the input's column may have, in lower case."""
        return [*_INPUT_NAMES[0], *_INPUT_NAMES[1]] if self.column is None else [self.column.strip().casefold()]

    def among(self, names: Iterable[str], where: str) -> tuple[str, str | None]:
        """Return the names of the input's column and of the label's, as the table spells them."""
        names = list(names)
        inputs = (
            only_column(names, self.column, usual, where, "input", "column= (--column)") for usual in _INPUT_NAMES
        )
        if (column := next(filter(None, inputs), None)) is None:
            raise DataError(
                f"Which column of {where} holds the input? It has {names}. Name one with column= (--column). "
                "A table needs a header."
            )
        others = [name for name in names if name != column]
        option = "label_column= (--label-column)"
        found = (only_column(others, self.label_column, usual, where, "label", option) for usual in _LABEL_NAMES)
        return column, next(filter(None, found), None)


def only_column(
    names: list[str], given: str | None, usual: Iterable[str], where: str, role: str, option: str
) -> str | None:
    """Return the column that was named, or else the one with a usual name, as the table spells it."""
    wanted = set(map(plain_name, usual if given is None else [given]))
    exact = [name for name in names if given in (name, str(name).rstrip(" "))]
    found = exact or [name for name in names if plain_name(name) in wanted]
    if len(found) > 1:
        raise DataError(f"The {role} column of {where} is ambiguous: it may be {found}. Choose one with {option}.")
    if given is not None and not found:
        raise DataError(f"There is no column {given!r} in {where}, which has {names}. Correct {option}.")
    return found[0] if found else None


def from_record(record: Mapping[str, Any], columns: tuple[str, str | None], name: str, fields: Fields) -> Example:
    """Return the example in a row."""
    column, label_column = columns
    value, label = as_value(record.get(column), name, allow_empty=fields.allow_empty), None
    if label_column is not None:
        label = as_label(record.get(label_column))
        if label is None or label == "" or label != label:
            raise DataError(f"The {label_column!r} of {name} is missing. Fill it in, or remove the row.")
    if not isinstance(value, Tensor) or value.is_floating_point():
        return Example(value, name, label)
    lists = {key: each for key, each in record.items() if isinstance(each, list | np.ndarray | Tensor)}
    others = {key: each for key, each in lists.items() if key not in (*columns, "attention_mask", "labels")}
    if "attention_mask" in lists:  # The row was padded when it was tokenised.
        if (real := torch.as_tensor(as_value(lists["attention_mask"], name), device="cpu").bool()).shape != value.shape:
            raise DataError(f"The attention_mask of {name} isn't as long as its tokens. Tokenise it again.")
        follow = (key for key, each in others.items() if is_by_token(key, each, len(value)))
        value, others = value[real], others | {key: list(compress(others[key], real.tolist())) for key in follow}
    return Example(value, name, label, columns=others)


def is_by_token(name: str, column: Any, length: int) -> bool:
    """Return whether a column has a value for each of the input's tokens."""
    return (
        getattr(column, "ndim", 1) > 0
        and len(column) == length
        and not name.startswith(("decoder_", "pixel_", "image_"))
    )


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
    item = Chat.of(item) or item
    if isinstance(item, str) and not item.isascii() and (half := re.search("[\ud800-\udfff]", item)):
        raise DataError(
            f"The input of {name} holds half a character, {half[0]!a}, as where an emoji was cut. Remove it."
        )
    if isinstance(item, str | Path | Image.Image | Tensor):
        return item
    if isinstance(item, Mapping) and {"bytes", "path"} <= item.keys():  # An image in `datasets`, not yet decoded.
        return item["bytes"] or Path(item["path"])
    if isinstance(item, list | np.ndarray):
        try:
            if np.asarray(item).dtype.kind in "iufb":
                return torch.tensor(item, device="cpu")
        except (ValueError, RuntimeError):
            raise DataError(
                f"The input of {name} is ragged: its lists differ in length or in depth. Correct it."
            ) from None
    hint = " If pandas wrote this JSON, write it with orient 'records'." if isinstance(item, Mapping) else ""
    raise DataError(
        f"The input of {name} is {type(item).__name__} ({item!r:.40}), not a text, messages, an image or a tensor. "
        f"Correct it, or choose another column with column= (--column).{hint}"
    )
