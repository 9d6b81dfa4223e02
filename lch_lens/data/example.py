"""Examples, and the sources that yield them."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Int
from PIL import Image
from torch import Tensor

Value = str | Path | bytes | Image.Image | Tensor
"""A text; an image as a file, a file's bytes or an object; or a tensor that the model takes as it is."""
_SAMPLED = 2**14


@dataclass(frozen=True)
class Example:
    """One input. An image isn't decoded until it is used."""

    value: Value
    name: str
    """How a message refers to it, such as "line 12 of reviews.csv"."""
    label: Any = None
    origin: Int[Tensor, "pos 2"] | None = None
    """If it was packed, each token's document and its place there; -1 for BOS."""
    columns: Mapping[str, Any] = field(default_factory=dict)
    """Beside tokens, the row's other lists of numbers, such as `token_type_ids`. A model gets those that it takes."""

    @property
    def tokens(self) -> Int[Tensor, " pos"] | None:
        """The value, if it is tokens."""
        value = self.value
        return value if isinstance(value, Tensor) and value.ndim == 1 and not value.is_floating_point() else None


class Unpadded(Example):
    """Tokens that a mask has said are all real."""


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

    def __repr__(self) -> str:
        first = () if self.once else islice(self.read(), 5)
        lines = (f"\n  {each.name}: {each.value!r:.80}, label {each.label!r}" for each in first)
        return ("Examples" if self.length is None else f"{self.length:,} examples") + "".join(lines)

    def fingerprint(self) -> str:
        """Return a digest of the examples. Of more than 16,384 it takes that many, evenly spread; of a stream, its
        first."""
        if self.at is None or self.length is None:
            return digest(islice(self.read(), _SAMPLED if self.length else _SAMPLED // 4))
        return digest(map(self.at, range(0, self.length, -(-self.length // _SAMPLED))))

    def pick(self, indices: Iterable[int]) -> list[Example]:
        """Return the examples at some indices."""
        wanted = list(indices)
        if self.at is not None:
            return list(map(self.at, wanted))
        each, chosen = enumerate(islice(self.read(), max(wanted, default=-1) + 1)), set(wanted)
        found = {index: example for index, example in each if index in chosen}
        return [found[index] for index in wanted]


def digest(examples: Iterable[Example]) -> str:
    """Return a hash of the examples' contents and labels."""
    total = hashlib.sha256()
    for example in examples:
        add_to_digest(total, example)
    return total.hexdigest()


def add_to_digest(total: Any, example: Example) -> None:
    """Take one more example into a SHA-256 hash."""
    content = _content(example.value)
    total.update(f"{len(content)} {example.label!r}".encode())
    total.update(content)
    for name in ("token_type_ids", "position_ids", "decoder_input_ids", "pixel_values"):
        if name in example.columns and (column := torch.as_tensor(example.columns[name], device="cpu")).any():
            total.update(name.encode() + _content(column))


def _content(value: Value) -> bytes:
    if isinstance(value, Tensor):
        return value.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes()
    if isinstance(value, str):
        return value.encode(errors="surrogatepass")
    if isinstance(value, Path):
        return value.read_bytes()
    return value if isinstance(value, bytes) else value.tobytes()
