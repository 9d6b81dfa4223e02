"""The names of a classifier's classes, from a config's `id2label`, which may repeat a name or leave a class out."""

from __future__ import annotations

import difflib
import re
from collections import Counter
from collections.abc import Mapping
from functools import cached_property

from lch_lens.errors import CentroidError


class ClassNames:
    """Gives every logit of a classifier a name of its own, and finds the logit that a name stands for.

    Args:
        id2label: The config's names by index. An index may be written in digits, as it is in JSON.
    """

    def __init__(self, id2label: Mapping[object, object]) -> None:
        self._id2label = id2label

    @cached_property
    def labels(self) -> dict[int, str]:
        """The config's name for each class that has one, by the index of its logit."""
        return {int(str(index)): str(label) for index, label in self._id2label.items() if str(index).isdecimal()}

    @cached_property
    def _counts(self) -> Counter[str]:
        """How many classes have each label."""
        return Counter(self.labels.values())

    def name(self, index: int) -> str:
        """Return a class's label; "crane (134)" if other classes have that label too; or "class 7" if it has none."""
        if index not in self.labels:
            return f"class {index}"
        label = self.labels[index]
        return label if self._counts[label] == 1 else f"{label} ({index})"

    def index(self, text: str, option: str) -> int:
        """Return the class that a text names: by its label, a synonym, its number in digits, or what `name` returns.

        ImageNet's labels list synonyms, as in "tabby, tabby cat". A text that fits several classes is refused.
        `option` is the name of the argument in which the user gave it, for messages.
        """
        matches = [index for index, label in self.labels.items() if text == label]
        matches = matches or [index for index, label in self.labels.items() if text in label.split(", ")]
        if len(matches) == 1:
            return matches[0]
        if matches:
            raise CentroidError(
                f"{option}={text!r} fits several of this model's classes. Give one of {[*map(self.name, matches)]}, "
                f"or its number, of {matches}."
            )
        number = re.search(r"(\d+)\)?$", text)
        if number and text in (number[1], self.name(int(number[1]))):
            return int(number[1])
        names = [self.name(index) for index in self.labels]
        nearest = difflib.get_close_matches(text, names, cutoff=0.3) or names[:3]
        raise CentroidError(f"{option}={text!r} doesn't name one of this model's classes. The nearest are {nearest}.")
