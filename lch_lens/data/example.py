"""Examples, and the sources that yield them."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Int
from PIL import Image
from torch import Tensor

Value = str | Path | bytes | Image.Image | Tensor
"""A text; an image as a file, a file's bytes or an object; or a tensor that the model takes as it is."""


@dataclass(frozen=True)
class Example:
    """One input. An image isn't decoded until it is used."""

    value: Value
    name: str
    """How a message refers to it, such as "line 12 of reviews.csv"."""
    label: Any = None
    origin: Int[Tensor, "pos 2"] | None = None
    """If it was packed, each token's document and its place there; -1 for BOS."""


@dataclass(frozen=True)
class Source:
    """Examples in a fixed order."""

    read: Callable[[], Iterator[Example]]
    length: int | None = None
    identity: Callable[[], str | None] = lambda: None
    """Returns a digest that changes with the data, where that is cheap to have."""
    classes: list[str] | None = None
    """The names of integer labels."""
    columns: tuple[str, ...] = ()
    """All those of a `datasets` dataset."""
    once: bool = False
    """Whether reading uses it up."""
    at: Callable[[int], Example] | None = None
    """Returns any one example, where that needs no reading from the start."""

    def pick(self, indices: Iterable[int]) -> list[Example]:
        """Return the examples at some indices."""
        wanted = list(indices)
        if self.at is not None:
            return list(map(self.at, wanted))
        each = enumerate(islice(self.read(), max(wanted, default=-1) + 1))
        found = {index: example for index, example in each if index in wanted}
        return [found[index] for index in wanted]


def digest(examples: Iterable[Example]) -> str:
    """Return a hash of the examples' contents and labels."""
    total = hashlib.sha256()
    for example in examples:
        content = _content(example.value)
        total.update(f"{len(content)} {example.label!r}".encode())
        total.update(content)
    return total.hexdigest()


def _content(value: Value) -> bytes:
    if isinstance(value, Tensor):
        return value.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes()
    if isinstance(value, str):
        return value.encode(errors="surrogatepass")
    if isinstance(value, Path):
        return value.read_bytes()
    return value if isinstance(value, bytes) else value.tobytes()
