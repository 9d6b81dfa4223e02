"""The arguments of one forward pass."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from jaxtyping import Bool
from torch import Tensor

from lch_lens.models.kv_cache import is_kv_cache, mapped


@dataclass(frozen=True)
class Batch:
    """An input as the model takes it, with the model's other arguments."""

    input: Any
    """A tensor, unless it is passed on just as the user gave it."""
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    first: int = 0
    """The index of its first example in the data."""
    examples: Sequence[Any] = ()
    """What it was made from, unless it was given as a tensor."""
    text_lengths: Sequence[int] | None = None
    """If the model is to tokenise the input, each text's number of tokens."""

    def __len__(self) -> int:
        return len(self.input)

    @property
    def is_text(self) -> bool:
        """Whether the input is tokens."""
        return self.input.ndim == 2 and not self.input.is_floating_point()

    @property
    def token_mask(self) -> Bool[Tensor, "batch pos"]:
        """Which tokens aren't padding, by the `attention_mask`."""
        return self.kwargs.get("attention_mask", torch.ones_like(self.input))[:, -self.input.shape[1] :] != 0

    def name(self, row: int) -> str:
        """Return how a message refers to one of the examples."""
        return self.examples[row].name if self.examples else f"example {self.first + row}"

    def part(self, rows: slice | Tensor) -> Batch:
        """Return some of the examples, in every argument that has a row for each."""

        def cut(tensor: Tensor) -> Tensor:
            return tensor[rows] if tensor.shape[:1] == (len(self),) else tensor

        first = self.first + (rows.start if isinstance(rows, slice) else 0)
        return Batch(cut(self.input), each_argument(self.kwargs, cut), first)

    def repeated(self, copies: int) -> Batch:
        """Return so many copies of the whole batch, one after another."""

        def again(tensor: Tensor) -> Tensor:
            return torch.cat([tensor] * copies) if tensor.shape[:1] == (len(self),) else tensor

        return self if copies == 1 else Batch(again(self.input), each_argument(self.kwargs, again), self.first)


def each_argument(kwargs: Mapping[str, Any], function: Callable[[Tensor], Tensor]) -> dict[str, Any]:
    """Return the arguments with `function` applied to each tensor, also to those in a copy of a key-value cache."""
    return {
        name: mapped(value, function) if isinstance(value, Tensor) or is_kv_cache(value) else value
        for name, value in kwargs.items()
    }


def described_arguments(kwargs: Mapping[str, Any]) -> dict[str, str]:
    """Return a model's other arguments as files record them."""
    return {name: repr(value) for name, value in kwargs.items()}
