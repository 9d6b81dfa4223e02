"""Prompts: inputs that an answer is to follow, each with an optional counterfactual."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import pandas as pd
import torch
from jaxtyping import Int
from PIL import Image
from torch import Tensor

from lch_lens.data.example import Example, Unpadded
from lch_lens.data.readers.records import as_value
from lch_lens.errors import DataError
from lch_lens.models.pretrained.tokens import Chat


@dataclass(frozen=True, kw_only=True)
class PromptPair:
    """A prompt, and the input to compare it with."""

    prompt: Example
    counterfactual: Example | None
    """An input in which the behaviour is absent or reversed, if one was given."""


AnyPromptPair = TypeVar("AnyPromptPair", bound=PromptPair)


class PromptSet(Generic[AnyPromptPair]):
    """Some prompts with their counterfactuals. `Task` adds answers and a metric to this.

    Prompts are read differently from other data: a chat may end within the assistant's turn, and rows of tokens are
    searched for padding. This class lets code that needs only the inputs, such as a `Reference`, read them that way.
    """

    def __init__(self, cases: Sequence[AnyPromptPair]) -> None:
        self._cases = cases
        # A slice of the set keeps this, so that it reads its examples just as the whole set does.
        self._all_cases = cases


def parse_prompt_pairs(prompts: Any, counterfactuals: Any) -> list[PromptPair]:
    """Pair up prompts and counterfactuals, in any of the forms that `Task` takes. `counterfactuals` may be None."""
    examples = _parse_examples(prompts, "example")
    if counterfactuals is None:
        return [PromptPair(prompt=example, counterfactual=None) for example in examples]
    others = _parse_examples(counterfactuals, "counterfactual")
    if len(others) != len(examples):
        raise DataError(f"There are {len(others)} counterfactuals for {len(examples)} prompts. Give one for each.")
    return [PromptPair(prompt=example, counterfactual=other) for example, other in zip(examples, others, strict=True)]


def _parse_examples(inputs: Any, noun: str) -> list[Example]:
    """Return an example for each input in a list, a tensor or a tokenizer's output, or for a single input.

    Messages will call each by `noun` and its index, as in "counterfactual 3".
    """
    if isinstance(inputs, pd.DataFrame) or hasattr(inputs, "column_names"):
        raise DataError("That is a whole table. Pass it to Task.load, or pass one of its columns here.")
    example_type = Example
    if isinstance(inputs, Mapping) and "input_ids" in inputs:
        example_type = Unpadded if "attention_mask" in inputs else Example
        inputs = _rows_of_real_tokens(inputs)
    elif isinstance(inputs, Mapping) and "pixel_values" in inputs:
        inputs = inputs["pixel_values"]
    if _is_one_input(inputs):
        inputs = [inputs]
    if isinstance(inputs, Mapping | set) or not isinstance(inputs, Iterable):
        raise DataError(f"Prompts are texts, token tensors or images, or a list of them, not {type(inputs).__name__}.")

    examples = []
    for index, item in enumerate(inputs):
        name = f"{noun} {index}"
        examples.append(item if isinstance(item, Example) else example_type(as_value(item, name), name))
    if not examples:
        raise DataError("The task is empty. Pass at least one prompt.")
    return examples


def _is_one_input(value: object) -> bool:
    """Return whether a value is a single text, image, chat or row of tokens, and not a collection of inputs."""
    if isinstance(value, str | Path | Image.Image) or Chat.of(value):
        return True
    return isinstance(value, Tensor) and value.ndim == 1


def _rows_of_real_tokens(encoding: Mapping[str, Any]) -> list[Int[Tensor, " pos"]]:
    """Return the rows of a tokenizer's output, without the tokens that its attention mask marks as padding."""
    if any(torch.as_tensor(row, device="cpu").any() for row in encoding.get("token_type_ids", ())):
        raise DataError("A task's prompts are single sequences, and these have token_type_ids for a second one.")
    masks = encoding.get("attention_mask", [[1] * len(row) for row in encoding["input_ids"]])
    rows = []
    for row, mask in zip(encoding["input_ids"], masks, strict=True):
        is_real = torch.as_tensor(mask, device="cpu") != 0
        rows.append(torch.as_tensor(row, device="cpu")[is_real])
    return rows
