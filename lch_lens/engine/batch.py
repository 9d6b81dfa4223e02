"""The arguments of one forward pass."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from jaxtyping import Bool
from torch import Tensor

from lch_lens.models.kv_cache import is_kv_cache, map_tensors


@dataclass(frozen=True)
class Batch:
    """An input as the model takes it, with the model's other arguments."""

    input: Any
    """A tensor with a row for each example; or the user's input, such as text, if that is passed on unchanged."""
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    """The other arguments of the model's forward pass, such as `attention_mask`."""
    first: int = 0
    """The index, in the whole data, of the batch's first example."""
    examples: Sequence[Any] = ()
    """The examples that the batch was made from, each with a `name`. Empty if the data was given as a tensor."""
    text_lengths: Sequence[int] | None = None
    """Each text's number of tokens, if the model is to tokenise the input itself."""

    def __len__(self) -> int:
        return len(self.input)

    @property
    def is_text(self) -> bool:
        """Whether the input is token ids, `[batch, pos]`, as opposed to pixels, embeddings or other floats."""
        return self.input.ndim == 2 and not self.input.is_floating_point()

    @property
    def token_mask(self) -> Bool[Tensor, "batch pos"]:
        """Which of the input's tokens aren't padding, by the `attention_mask`. Without a mask, none is padding."""
        attention_mask = self.kwargs.get("attention_mask", torch.ones_like(self.input))
        n_tokens = self.input.shape[1]
        return attention_mask[:, -n_tokens:] != 0  # With a key-value cache, the mask covers earlier tokens too.

    def name(self, row: int) -> str:
        """Return what an error message calls the example in one row: its own name, or else its index in the data."""
        return self.examples[row].name if self.examples else f"example {self.first + row}"

    def part(self, rows: slice | Tensor) -> Batch:
        """Return a batch of some rows, taken from the input and from every argument that has a row for each example."""
        first = self.first + rows.start if isinstance(rows, slice) else self.first
        return self._map_per_example_tensors(lambda tensor: tensor[rows], first)

    def repeat(self, copies: int) -> Batch:
        """Return a batch that holds this whole batch `copies` times, one copy after another."""
        if copies == 1:
            return self
        return self._map_per_example_tensors(lambda tensor: torch.cat([tensor] * copies), self.first)

    def _map_per_example_tensors(self, function: Callable[[Tensor], Tensor], first: int) -> Batch:
        """Return a batch with `function` applied to each tensor whose first axis is as long as the batch."""

        def apply_if_per_example(tensor: Tensor) -> Tensor:
            return function(tensor) if tensor.shape[:1] == (len(self),) else tensor

        return Batch(apply_if_per_example(self.input), map_tensor_arguments(self.kwargs, apply_if_per_example), first)


def map_tensor_arguments(kwargs: Mapping[str, Any], function: Callable[[Tensor], Tensor]) -> dict[str, Any]:
    """Return a model's arguments with `function` applied to each tensor, also within a copy of any key-value cache."""
    return {
        name: map_tensors(value, function) if isinstance(value, Tensor) or is_kv_cache(value) else value
        for name, value in kwargs.items()
    }


def with_copied_caches(arguments: Any) -> Any:
    """Return a model's named arguments with a copy of any key-value cache, since a pass appends to its cache.

    A frozen cache needs no copy. Anything but a mapping, such as an input tensor, is returned as it is.
    """
    if not isinstance(arguments, Mapping):
        return arguments
    copies = dict(arguments)
    for name, value in arguments.items():
        if is_kv_cache(value) and not getattr(value, "frozen", False):
            copies[name] = map_tensors(value, torch.clone)
    return copies


def describe_arguments(kwargs: Mapping[str, Any]) -> dict[str, str]:
    """Return the `repr` of each of a model's arguments, as a saved file records them. Template options go apart."""
    return {name: repr(value) for name, value in kwargs.items() if name != "template_options"}
