"""Labels in files: giving a CSV's labels their types, and catching a stray word among labels that are numbers."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass

from lch_lens.calls import warn
from lch_lens.data.example import Example
from lch_lens.errors import DataError

_NUMBER = re.compile(r"0|-?[1-9]\d*|-?(0|[1-9]\d*)\.\d+([eE][-+]?\d+)?|-?\d[eE][-+]\d\d")
"""A whole number without leading zeros, a decimal, or a spreadsheet's "1E+00"."""
_MISSING_VALUE = re.compile(r"#?n/?a|<na>|-?nan|null|none|-+|\?|#[a-z/0]+[!?]|", re.IGNORECASE)
"""What people, R, pandas and spreadsheets write where there is no value."""
_DECIMAL_COMMA = re.compile(r"-?\d+,\d+")


def typed_label(cell: str) -> str | float | bool:
    """Return a CSV's label as a number or a boolean if it spells one, as JSON would give it. "007" stays a text."""
    text = cell.strip()
    if _NUMBER.fullmatch(text) or text.lower() in ("true", "false"):
        return json.loads(text.lower())
    return text


@dataclass
class LabelTally:
    """Counts a file's examples and the kinds of their labels.

    A single label that is a text makes class names of all the labels. That would silently turn a regression into a
    classification, so `check` speaks up when the labels seem meant as numbers.
    """

    n_examples: int = 0
    n_numbers: int = 0
    """How many labels aren't texts."""
    has_fractions: bool = False
    """Whether a label is a number that isn't whole, which shows that the labels are measurements."""
    first_missing: Example | None = None
    """The first example whose label is a text such as "NA"."""
    first_decimal_comma: Example | None = None
    """The first example whose label is a text such as "0,5"."""
    first_word: Example | None = None
    """The first example whose label is any other text."""

    def add(self, example: Example) -> None:
        """Count an example and note its label's kind, so that `check` can find a stray text among numeric labels."""
        self.n_examples += 1
        label = example.label
        if label is None:
            return
        if not isinstance(label, str):
            self.n_numbers += 1
            self.has_fractions |= isinstance(label, float) and not label.is_integer()
        elif _MISSING_VALUE.fullmatch(label):
            self.first_missing = self.first_missing or example
        elif _DECIMAL_COMMA.fullmatch(label):
            self.first_decimal_comma = self.first_decimal_comma or example
        else:
            self.first_word = self.first_word or example

    def check(self) -> None:
        """Catch a text among numeric labels, which would silently make class names of them all.

        If at least half are numbers, a word is refused among fractions, and warned of among whole numbers. "NA" among
        numbers, and "1,5", are refused only if no label is a word.
        """
        if self.first_word is None:
            self._check_labels_without_words()
            return
        if 2 * self.n_numbers < self.n_examples:
            return
        if self.has_fractions:
            raise _not_a_measurement(self.first_word)
        warn(
            f"The label of {self.first_word.name} is {self.first_word.label!r}, which isn't a number, so all labels "
            "are taken as the names of classes. If it is a slip, correct it."
        )

    def _check_labels_without_words(self) -> None:
        """Refuse "NA" among numbers, and any decimal comma. With no word among the labels, neither is a class name."""
        if self.n_numbers and self.first_missing is not None:
            raise DataError(
                f"The label of {self.first_missing.name} is missing: it is {self.first_missing.label!r}, among "
                "numbers. Fill it in, or remove the row."
            )
        if self.first_decimal_comma is not None:
            raise _not_a_measurement(self.first_decimal_comma)


def _not_a_measurement(example: Example) -> DataError:
    """Return the error for an example whose label is a text, in data whose labels look like measurements."""
    return DataError(
        f"The label of {example.name} is {example.label!r}, which isn't a number, though the labels look like "
        "measurements. Correct it; a decimal takes a point. If they are classes, give each a name with a letter."
    )
