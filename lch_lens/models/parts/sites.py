"""Places in a forward pass where a tensor can be read or replaced."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor, nn

_MAIN_INPUTS = ("hidden_states", "input_ids", "inputs_embeds", "pixel_values", "query_input", "input", "x")
_MAIN_OUTPUTS = ("logits", "last_hidden_state")


def _unchanged(tensor: Tensor) -> Tensor:
    return tensor


@dataclass(frozen=True)
class Derived:
    """A tensor that a module never holds whole, as a mixture of experts doesn't its neurons."""

    values: Callable[[Tensor, Tensor], Tensor]
    """Computes `[*rows, group, entry]` from the module's input, and checks it against its output."""
    output: Callable[[Tensor], Tensor]
    """Computes the module's output from such values."""
    entries: int
    """How many of each group's first entries this site shows, in a row."""


@dataclass(frozen=True, eq=False)
class Site:
    """The input or the output of one module."""

    name: str
    module: nn.Module
    side: Literal["input", "output"] = "output"
    pos_dim: int = 1
    """The position axis of the tensor, if it has one."""
    view: Callable[[Tensor], Tensor] = _unchanged
    """Turns the raw tensor into the one that users see under this name."""
    tokenwise: bool = False
    """Whether the tensor is known to have one vector for each token, as an MLP's have."""
    copies: int = 1
    """How many of the module's inputs carry the tensor: attention may take it three times."""
    active: Callable[[], bool] = lambda: True
    """Whether the module's current call counts."""
    for_floats: Site | None = None
    """For the token embeddings: the site that stands for them when the model's input isn't tokens."""
    settled_by: nn.Module | None = None
    """The module that must return before it is certain that this one runs only once."""
    branch_of: tuple[Site, Site] | None = None
    """For a hook on one branch of the tensor that it is named after: its block's start, and the whole tensor's site."""
    field: Callable[[], str] | None = None
    """Names the part of the module's output, where that isn't its main one."""
    derived: Derived | None = None
    """If set, the tensor is this one, and not the module's output."""


def main_input(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[int | str]:
    """Return the keys of a call's tensor arguments, the main one first."""
    keys: list[int | str] = [i for i, value in enumerate(args) if isinstance(value, Tensor)]
    named = [key for key, value in kwargs.items() if isinstance(value, Tensor)]
    return keys + sorted(named, key=lambda key: (*_MAIN_INPUTS, key).index(key))


def main_output(output: Any) -> Tensor | None:
    """Return the tensor that a module's result stands for: its logits, hidden states or first tensor."""
    if isinstance(output, Mapping):
        output = [*(output.get(key) for key in _MAIN_OUTPUTS), *output.values()]
    if isinstance(output, tuple | list):
        return next((value for value in output if isinstance(value, Tensor)), None)
    return output if isinstance(output, Tensor) else None
