"""Turning the labels that a store holds as JSON into a tensor."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from jaxtyping import Shaped
from torch import Tensor

_INT64 = torch.iinfo(torch.int64)


class EncodedLabels(NamedTuple):
    """The labels of a store's examples, as numbers."""

    values: Shaped[Tensor, "example ..."] | None
    """None if no example has a label."""
    classes: list[str] | None
    """The name that each value stands for, if the labels have names."""


def encode_labels(labels: Sequence[object], recorded_classes: list[str] | None) -> EncodedLabels:
    """Return labels as a tensor. Numbers are kept, and any other labels become indices into their sorted names.

    Args:
        labels: Each example's label, as JSON gives it.
        recorded_classes: The names that the data itself has for its integer labels, if any.
    """
    if all(label is None for label in labels):
        return EncodedLabels(None, None)
    numbers = _as_tensor(labels)
    if numbers is not None:
        return EncodedLabels(numbers, recorded_classes)
    names = [label if isinstance(label, str) else json.dumps(label) for label in labels]
    classes = sorted(set(names))
    index_of = {name: index for index, name in enumerate(classes)}
    return EncodedLabels(torch.tensor([index_of[name] for name in names], device="cpu"), classes)


def _as_tensor(labels: Sequence[object]) -> Shaped[Tensor, "example ..."] | None:
    """Return labels that are numbers, or equally long lists of numbers, as a tensor. Return None for any others."""
    # torch refuses other values with a RuntimeError, which can't be told from running out of memory. So look first.
    entries = list(_flatten(labels))
    numbers = [entry for entry in entries if isinstance(entry, int | float)]
    if len(numbers) < len(entries):
        return None
    are_integers = all(isinstance(number, int) for number in numbers)
    if are_integers and not all(_INT64.min <= number <= _INT64.max for number in numbers):
        return None
    try:
        tensor = torch.tensor(labels, device="cpu")
    except (TypeError, ValueError):  # The lists differ in length or in depth.
        return None
    return tensor.long() if tensor.dtype == torch.bool else tensor


def _flatten(values: Sequence[object]) -> Iterator[object]:
    """Yield the entries of nested lists of labels, at any depth, so that each can be checked to be a number."""
    for value in values:
        if isinstance(value, list):
            yield from _flatten(value)
        else:
            yield value
