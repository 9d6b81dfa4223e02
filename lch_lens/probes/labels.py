"""The two classes of a binary probe, however the labels spell them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import SupportsFloat, cast

import numpy as np
import pandas as pd
from jaxtyping import Bool

from lch_lens.errors import DataError

ClassValue = float | str
"""A label in its normal form: a number, or a word in lower case."""

_WORDS_FOR_NUMBERS = {"false": 0.0, "true": 1.0, "0": 0.0, "1": 1.0}
_MAX_CLASSES_SHOWN = 5


@dataclass(frozen=True)
class Classes:
    """The two classes among some labels: 0 and 1, false and true, or any two numbers or words.

    In its methods, `where` is a phrase such as "the training set" that names the labels in an error.
    """

    negative: ClassValue
    """The class that sorts first. Numbers sort before words."""
    positive: ClassValue
    """The class that sorts last, for which a probe's score is above zero."""

    @classmethod
    def of(cls, labels: Sequence[object], where: str) -> Classes:
        """Return the two classes among the labels, and refuse fewer or more. `where` names the labels in an error."""
        values = sorted(set(_normalise(labels, where)), key=lambda value: (isinstance(value, str), value))
        if len(values) == 2:
            return cls(negative=values[0], positive=values[1])
        listing = ", ".join(_format_class(value) for value in values[:_MAX_CLASSES_SHOWN])
        if len(values) > _MAX_CLASSES_SHOWN:
            listing += ", ..."
        count = "only one class" if len(values) == 1 else f"{len(values)} classes"
        raise DataError(f"The labels of {where} have {count} ({listing}). Give examples of exactly two.")

    def is_positive(self, labels: Sequence[object], where: str) -> Bool[np.ndarray, " example"]:
        """Return which labels are positive. Refuse labels, named as `where`, unless of exactly these two classes."""
        classes = Classes.of(labels, where)
        if classes != self:
            raise DataError(f"The labels of {where} are {classes}, but those trained on are {self}. Label them alike.")
        return np.array([value == self.positive for value in _normalise(labels, where)])

    def __str__(self) -> str:
        """Return the two classes as an error names them, such as "0 and 1"."""
        return f"{_format_class(self.negative)} and {_format_class(self.positive)}"


def _normalise(labels: Sequence[object], where: str) -> list[ClassValue]:
    """Return labels in one spelling, so that True, 1, "1" and " TRUE" are one class. Refuse a missing label."""
    values: list[ClassValue] = []
    for index, label in enumerate(labels):
        if not pd.api.types.is_scalar(label):
            raise DataError(f"The label of example {index} of {where} is {label!r:.40}. Give one word or number.")
        if pd.isna(label) or not str(label).strip():
            raise DataError(
                f"The label of example {index} of {where} is missing. Fill it in, or name the column of the labels "
                "with label_column= (--label-column)."
            )
        if isinstance(label, str):
            word = label.strip().casefold()
            values.append(_WORDS_FOR_NUMBERS.get(word, word))
        else:
            values.append(float(cast(SupportsFloat, label)))
    return values


def _format_class(value: ClassValue) -> str:
    """Return a class as an error shows it: a word in quotes, and a number without a needless ".0"."""
    return repr(value) if isinstance(value, str) else f"{value:g}"
