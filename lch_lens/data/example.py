"""Examples, the sources that yield them, and the hashes by which a resumed job recognises its data."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Int
from PIL import Image
from torch import Tensor

from lch_lens.files import Hasher

Value = str | Path | bytes | Image.Image | Tensor
"""An input: a text; an image as a file, a file's bytes or an object; or a tensor that the model takes as it is."""

_N_FINGERPRINTED = 2**14
_N_FINGERPRINTED_OF_STREAM = 2**12
_N_PRINTED = 5
_HASHED_COLUMNS = ("token_type_ids", "position_ids", "decoder_input_ids", "pixel_values")
"""The other columns that change what a model computes from an example's tokens."""


def is_token_sequence(tensor: Tensor) -> bool:
    """Return whether one example's tensor is token ids: a vector of integers, and not pixels or features."""
    return tensor.ndim == 1 and not tensor.is_floating_point()


@dataclass(frozen=True)
class Example:
    """One input, with its label."""

    value: Value
    """The input. An image isn't decoded until it is used."""
    name: str
    """How a message refers to the example, such as "line 12 of reviews.csv"."""
    label: Any = None
    """A class name, a number or whatever else the data has. None if the data has no labels."""
    origin: Int[Tensor, "pos 2"] | None = None
    """For packed documents, the index of each token's document and its position there. Both are -1 for BOS."""
    columns: Mapping[str, Any] = field(default_factory=dict)
    """If the input is tokens, the row's other lists of numbers, such as `token_type_ids`. A model gets the ones that
    its forward pass names."""

    @property
    def tokens(self) -> Int[Tensor, " pos"] | None:
        """The value if it is already token ids, and None if it is a text, an image or another tensor."""
        if isinstance(self.value, Tensor) and is_token_sequence(self.value):
            return self.value
        return None


class Unpadded(Example):
    """An example whose tokens are all known to be real, as from its attention mask. No padding is taken off."""


@dataclass(frozen=True)
class Source:
    """Examples in a fixed order, which needn't fit in memory. `open_data` makes one from any kind of data."""

    read: Callable[[], Iterator[Example]]
    """Returns an iterator over the examples, from the first on."""
    length: int | None = None
    """The number of examples. None for a stream."""
    quick_digest: Callable[[], str | None] = lambda: None
    """Returns a hash that changes with the data, or None where that would be too slow to compute."""
    classes: list[str] | None = None
    """The names of integer labels, if the dataset has them."""
    columns: tuple[str, ...] = ()
    """The names of all columns, if the data is a `datasets` dataset."""
    is_single_use: bool = False
    """Whether the data is an iterator, which reading uses up."""
    example_at: Callable[[int], Example] | None = None
    """Returns the example at an index. None if the data can only be read from its start."""

    def __repr__(self) -> str:
        """Show the first examples with their labels, so that a user can check how the data was read."""
        lines = ["Examples" if self.length is None else f"{self.length:,} examples"]
        if not self.is_single_use:  # Printing an iterator's examples would use them up.
            for example in islice(self.read(), _N_PRINTED):
                lines.append(f"  {example.name}: {example.value!r:.80}, label {example.label!r}")
        return "\n".join(lines)

    def fingerprint(self) -> str:
        """Return a hash of a sample of the examples, by which a resumed job quickly recognises even huge data.

        The sample is up to 16,384 examples: evenly spread if the data can be indexed, and otherwise the first. Of a
        stream of unknown length it is the first 4,096.
        """
        if self.example_at is not None and self.length is not None:
            stride = math.ceil(self.length / _N_FINGERPRINTED)
            return digest(self.example_at(index) for index in range(0, self.length, stride))
        n_examples = _N_FINGERPRINTED if self.length else _N_FINGERPRINTED_OF_STREAM
        return digest(islice(self.read(), n_examples))

    def pick(self, indices: Iterable[int]) -> list[Example]:
        """Return the examples at `indices`, in that order. Data that can't be indexed is read once, up to the last."""
        indices = list(indices)
        if self.example_at is not None:
            return [self.example_at(index) for index in indices]
        wanted = set(indices)
        examples = islice(self.read(), max(wanted, default=-1) + 1)
        by_index = {index: example for index, example in enumerate(examples) if index in wanted}
        return [by_index[index] for index in indices]


def digest(examples: Iterable[Example]) -> str:
    """Return a hash of the examples' contents and labels, in order. Their names don't count, so a file may be moved."""
    hasher = hashlib.sha256()
    for example in examples:
        add_to_digest(hasher, example)
    return hasher.hexdigest()


def add_to_digest(hasher: Hasher, example: Example) -> None:
    """Add an example's input, label and `_HASHED_COLUMNS` to a running hash, by which data is recognised later."""
    content = _bytes_of(example.value)
    # The length marks where one example ends and the next begins.
    hasher.update(f"{len(content)} {example.label!r}".encode())
    hasher.update(content)
    for name in _HASHED_COLUMNS:
        if name not in example.columns:
            continue
        column = torch.as_tensor(example.columns[name], device="cpu")
        if column.any():  # A column of zeros, as most tokenizers' `token_type_ids` are, hashes like no column.
            hasher.update(name.encode() + _bytes_of(column))


def _bytes_of(value: Value) -> bytes:
    """Return the bytes that stand for an input in a hash. For an image file they are its content, not its path."""
    if isinstance(value, Tensor):
        # `contiguous` would leave a single entry its stride, and `view` refuses any stride but 1.
        entries = value.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
        return entries.view(torch.uint8).numpy().tobytes()
    if isinstance(value, str):
        return value.encode(errors="surrogatepass")
    if isinstance(value, Path):
        return value.read_bytes()
    if isinstance(value, bytes):
        return value
    return value.tobytes()
