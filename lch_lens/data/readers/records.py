"""Turning a record, which is one row of a table as a mapping, into an example: finding its input and its label."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sized
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from lch_lens.data.example import Example, Value
from lch_lens.data.readers.table_rows import plain_name
from lch_lens.errors import DataError, is_out_of_memory
from lch_lens.models.pretrained.tokens import Chat

# A fallback name counts only in a table that has none of the usual names.
_INPUT_NAMES = ("text", "statement", "sentence", "prompt", "content", "image", "img", "input_ids", "pixel_values")
_FALLBACK_INPUT_NAMES = ("tokens", "messages", "conversation", "conversations")
_LABEL_NAMES = ("label", "labels")
_FALLBACK_LABEL_NAMES = ("class", "target")

_SURROGATE = re.compile("[\ud800-\udfff]")
_NUMERIC_DTYPE_KINDS = "iufb"
"""NumPy's codes for signed and unsigned integers, floats and booleans."""


class Columns(NamedTuple):
    """The columns that a table's examples are read from, named as the table spells them."""

    input: str
    label: str | None
    """None if the table has no labels."""


@dataclass(frozen=True)
class RecordOptions:
    """The options of `open_data` that say how a record becomes an example."""

    column: str | None = None
    """The input's column, if the user named it."""
    label_column: str | None = None
    """The label's column, if the user named it."""
    allow_empty: bool = False
    """Whether an empty input becomes an empty text, where the default refuses it."""

    @property
    def names_a_column(self) -> bool:
        """Whether the user named either column, and so said that the data is a table."""
        return self.column is not None or self.label_column is not None

    @property
    def input_names(self) -> list[str]:
        """The names that the input's column may have, in lower case: the user's, or else all the usual ones."""
        if self.column is None:
            return [*_INPUT_NAMES, *_FALLBACK_INPUT_NAMES]
        return [self.column.strip().casefold()]

    def choose_columns(self, names: Iterable[str], table_name: str) -> Columns:
        """Return which of a table's columns hold the input and the label. Refuse a table without an input."""
        names = list(names)

        def find_input(usual_names: Iterable[str]) -> str | None:
            """Return the input's column: the one that the user named, or else one of `usual_names`, or None."""
            return only_column(names, self.column, usual_names, table_name, "input", "column= (--column)")

        input_column = find_input(_INPUT_NAMES) or find_input(_FALLBACK_INPUT_NAMES)
        if not input_column:
            raise DataError(
                f"Which column of {table_name} holds the input? It has {names}. Name one with column= (--column). "
                "A table needs a header."
            )
        other_names = [name for name in names if name != input_column]

        def find_label(usual_names: Iterable[str]) -> str | None:
            """Return the label's column: the one that the user named, or else one of `usual_names`, or None."""
            option = "label_column= (--label-column)"
            return only_column(other_names, self.label_column, usual_names, table_name, "label", option)

        label_column = find_label(_LABEL_NAMES) or find_label(_FALLBACK_LABEL_NAMES)
        return Columns(input_column, label_column or None)


def only_column(
    names: list[str], requested: str | None, usual_names: Iterable[str], table_name: str, role: str, option: str
) -> str | None:
    """Return the column that the user named, or else the one with a usual name, or None. Refuse if several fit.

    Args:
        names: The table's columns.
        requested: The name that the user gave, which must exist. An exact match beats one by `plain_name`.
        usual_names: The names to look for if the user gave none. If the table has none of them, the result is None.
        table_name: How a message refers to the table.
        role: What a message calls the column, such as "label".
        option: The option that a message tells the user to set.
    """
    wanted = set(map(plain_name, usual_names if requested is None else [requested]))
    # The repeats of a name have trailing spaces, from `distinct_names`.
    exact_matches = [name for name in names if requested in (name, str(name).rstrip(" "))]
    matches = exact_matches or [name for name in names if plain_name(name) in wanted]
    if len(matches) > 1:
        raise DataError(
            f"The {role} column of {table_name} is ambiguous: it may be {matches}. Choose one with {option}."
        )
    if requested is not None and not matches:
        raise DataError(f"There is no column {requested!r} in {table_name}, which has {names}. Correct {option}.")
    return matches[0] if matches else None


def example_from_record(record: Mapping[str, Any], columns: Columns, name: str, *, allow_empty: bool) -> Example:
    """Return the example in a record, which messages refer to as `name`.

    An input of tokens loses its padding, and keeps the record's other lists, which the model may take as arguments.
    """
    value = as_value(record.get(columns.input), name, allow_empty=allow_empty)
    label = None if columns.label is None else _required_label(record, columns.label, name)
    if not isinstance(value, Tensor) or value.is_floating_point():
        return Example(value, name, label)
    lists = {key: cell for key, cell in record.items() if isinstance(cell, list | np.ndarray | Tensor)}
    not_for_model = (columns.input, columns.label, "attention_mask", "labels")
    other_lists = {key: cell for key, cell in lists.items() if key not in not_for_model}
    example = Example(value, name, label, columns=other_lists)
    if "attention_mask" in lists:
        return _without_padding(example, value, lists["attention_mask"])
    return example


def _required_label(record: Mapping[str, Any], column: str, name: str) -> Any:
    """Return a record's label as plain Python values. Refuse one that is absent, empty or NaN."""
    label = to_python(record.get(column))
    if label is None or label == "" or label != label:  # Only NaN differs from itself.
        raise DataError(f"The {column!r} of {name} is missing. Fill it in, or remove the row.")
    return label


def _without_padding(example: Example, tokens: Tensor, attention_mask: object) -> Example:
    """Return an example without the `tokens` that its mask marks as padding, or their values in per-token columns."""
    is_real = torch.as_tensor(as_value(attention_mask, example.name), device="cpu").bool()
    if is_real.shape != tokens.shape:
        raise DataError(f"The attention_mask of {example.name} isn't as long as its tokens. Tokenise it again.")
    columns = dict(example.columns)
    for key, column in example.columns.items():
        if has_value_per_token(key, column, len(tokens)):
            columns[key] = list(compress(column, is_real.tolist()))
    return replace(example, value=tokens[is_real], columns=columns)


def has_value_per_token(name: str, column: Sized, n_tokens: int) -> bool:
    """Return whether a table's cell has a value for each input token, and so has to be cut and padded with them.

    A decoder's or an image's column never counts, even if it happens to have as many values.
    """
    is_scalar = getattr(column, "ndim", 1) == 0
    if is_scalar or len(column) != n_tokens:
        return False
    return not name.startswith(("decoder_", "pixel_", "image_"))


def to_python(cell: Any) -> Any:
    """Return a tensor, an array or a NumPy number as Python's lists and numbers, and anything else as it is."""
    return cell.tolist() if isinstance(cell, Tensor | np.ndarray | np.generic) else cell


def as_value(item: Any, name: str, *, allow_empty: bool = False) -> Value:
    """Return a user's input as a text, a chat, an image or a tensor, and refuse anything else.

    Args:
        item: The input. A list of messages becomes a `Chat`, and a list or an array of numbers becomes a tensor.
        name: How a message refers to the input's example.
        allow_empty: Return an empty text for None or an empty text, where the default refuses them.
    """
    if item is None or (isinstance(item, str) and not item):
        if allow_empty:
            return ""
        raise DataError(
            f"The input of {name} is empty. Fill it in, or remove it. For training or packing, which skip such rows, "
            "open the data with allow_empty=True."
        )
    item = Chat.of(item) or item
    if isinstance(item, str):
        _refuse_half_characters(item, name)
    if isinstance(item, str | Path | Image.Image | Tensor):
        return item
    if isinstance(item, Mapping) and {"bytes", "path"} <= item.keys():  # An image in `datasets`, not yet decoded.
        return item["bytes"] or Path(item["path"])
    tensor = _numbers_as_tensor(item, name)
    if tensor is not None:
        return tensor
    hint = " If pandas wrote this JSON, write it with orient 'records'." if isinstance(item, Mapping) else ""
    raise DataError(
        f"The input of {name} is {type(item).__name__} ({item!r:.40}), not a text, messages, an image or a tensor. "
        f"Correct it, or choose another column with column= (--column).{hint}"
    )


def _refuse_half_characters(text: str, name: str) -> None:
    """Refuse a text with half of a UTF-16 surrogate pair. JSON can hold one, but tokenizers fail on it."""
    half = None if text.isascii() else _SURROGATE.search(text)
    if half:
        raise DataError(
            f"The input of {name} holds half a character, {half[0]!a}, as where an emoji was cut. Remove it."
        )


def _numbers_as_tensor(item: object, name: str) -> Tensor | None:
    """Return a list or an array of numbers as a tensor on the CPU, and None for anything else. Refuse a ragged one."""
    if not isinstance(item, list | np.ndarray):
        return None
    try:
        if np.asarray(item).dtype.kind not in _NUMERIC_DTYPE_KINDS:
            return None
        return torch.tensor(item, device="cpu")
    except (ValueError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise
        raise DataError(f"The input of {name} is ragged: its lists differ in length or in depth. Correct it.") from None
