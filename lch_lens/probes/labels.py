"""Two classes, however they are spelled."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool

from lch_lens.errors import DataError

_SPELLINGS = {"false": 0.0, "true": 1.0, "0": 0.0, "1": 1.0}


@dataclass(frozen=True)
class Classes:
    """The negative class and the positive: 0 and 1, false and true, or two words in alphabetical order."""

    values: tuple[Any, Any]

    @classmethod
    def of(cls, labels: Sequence[Any], where: str) -> Classes:
        """Return the two classes among the labels."""
        found = sorted(set(_normal(labels, where)), key=lambda value: (isinstance(value, str), value))
        if len(found) != 2:
            shown = ", ".join(_shown(value) for value in found[:5]) + ", ..." * (len(found) > 5)
            count = "only one class" if len(found) == 1 else f"{len(found)} classes"
            raise DataError(f"The labels of {where} have {count} ({shown}). Give examples of exactly two.")
        return cls((found[0], found[1]))

    def codes(self, labels: Sequence[Any], where: str) -> Bool[np.ndarray, " example"]:
        """Return which labels are positive. Both classes must be among them, and no other."""
        own = Classes.of(labels, where)
        if own != self:
            found, known = (" and ".join(map(_shown, classes.values)) for classes in (own, self))
            raise DataError(f"The labels of {where} are {found}, but those trained on are {known}. Label them alike.")
        return np.array([value == self.values[1] for value in _normal(labels, where)])


def _normal(labels: Sequence[Any], where: str) -> list[float | str]:
    values: list[float | str] = []
    for index, label in enumerate(labels):
        if not pd.api.types.is_scalar(label):
            raise DataError(f"The label of example {index} of {where} is {label!r:.40}. Give one word or number.")
        if pd.isna(label) or not str(label).strip():
            raise DataError(
                f"The label of example {index} of {where} is missing. Fill it in, or name the column of the labels "
                "with label_column= (--label-column)."
            )
        word = str(label).strip().casefold()
        values.append(_SPELLINGS.get(word, word) if isinstance(label, str) else float(label))
    return values


def _shown(value: float | str) -> str:
    return repr(value) if isinstance(value, str) else f"{value:g}"
