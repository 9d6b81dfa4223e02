"""Sites: the places in a forward pass where a tensor can be read or replaced."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

Side = Literal["input", "output"]

EMBEDDINGS = "the embeddings"
"""The name of the site at which a whole-model span starts, if the input is tokens."""
MODEL_INPUT = "the model's input"
"""The name of the site at which a whole-model span starts, if the input is floats."""
MODEL_OUTPUT = "the model's output"
"""The name of the site at which a whole-model span ends."""

_MAIN_INPUTS = ("hidden_states", "input_ids", "inputs_embeds", "pixel_values", "query_input", "input", "x")
"""The keywords under which model libraries pass a module its main tensor, in order of preference."""
_MAIN_OUTPUTS = ("logits", "last_hidden_state")
"""The fields in which a transformers model returns its main tensor, in order of preference."""


class Grouped(NamedTuple):
    """Values that come in groups, most of which are zero in any one row. In a mixture, a group is an expert."""

    values: Float[Tensor, "*rows group entry"]
    needs_gradient: Bool[Tensor, "*rows group"] | None = None
    """Which groups may depend on anything that is differentiated. The others are constant. Defaults to all."""


DerivedValues = Sequence[Grouped]
"""Tensors that a module never holds, but of which its output is a function."""


@dataclass(frozen=True)
class Derived:
    """How to compute a tensor that a module never holds whole, and how to put an edited one back.

    A mixture of experts needs this, because it only ever computes the neurons of the experts that it chose.
    """

    values: Callable[[tuple[Any, ...], Mapping[str, Any], Tensor], DerivedValues]
    """Takes a call's arguments and output. Computes the values from the first, and checks them against the second."""
    output: Callable[[DerivedValues], Tensor]
    """Computes the module's output from the values, which may have been edited."""
    entries: Mapping[int, int]
    """By the index of each tensor that the site shows, how many of the first entries of each group it shows."""

    def shown(self, values: DerivedValues) -> Float[Tensor, "*rows entry"]:
        """Return the site's tensor, in which the entries that it shows lie along one axis."""
        parts = [values[index].values[..., :n_entries].flatten(-2) for index, n_entries in self.entries.items()]
        return torch.cat(parts, dim=-1) if len(parts) > 1 else parts[0]

    def with_shown(
        self, values: DerivedValues, shown: Float[Tensor, "*rows entry"], varies: Bool[Tensor, "*rows entry"] | None
    ) -> DerivedValues:
        """Return the values with another tensor in the place of the one that the site shows.

        Args:
            varies: Which of its entries may need a gradient, though they are zero and needed none before. None is all.
        """
        new_values = list(values)
        first = 0
        for index, n_entries in self.entries.items():
            old, needs_gradient = values[index]
            part = slice(first, first + old.shape[-2] * n_entries)
            first = part.stop
            new = shown[..., part].unflatten(-1, (-1, n_entries))
            if varies is None or needs_gradient is None:
                needs_gradient = None
            else:
                is_in_use = (new != 0) | varies[..., part].unflatten(-1, (-1, n_entries))
                needs_gradient = needs_gradient | is_in_use.any(dim=-1)
            hidden = old[..., n_entries:]
            new_values[index] = Grouped(torch.cat([new, hidden], dim=-1) if hidden.numel() else new, needs_gradient)
        return new_values


class _Join(nn.Module):
    """Shows a sum to hooks as its output, and what the sum was computed from as its input."""

    def forward(self, _input: Tensor, *, total: Tensor) -> Tensor:
        """Return the sum."""
        return total


@dataclass(frozen=True, eq=False)
class Branches:
    """Modules to which a block gives one tensor, and whose results it adds, with no module around them all.

    Two modules of our own stand for the ends. While a site on either is tapped, the pass is led through both.
    """

    readers: Sequence[nn.Module]
    """The modules that are given the tensor, in the order in which they are called."""
    writers: Sequence[nn.Module]
    """The modules whose outputs are added, in the order in which they are called."""
    fork: nn.Module = field(default_factory=nn.Identity)
    """Its output is what every reader is given."""
    join: nn.Module = field(default_factory=_Join)
    """Its output is the sum."""


@dataclass(frozen=True)
class CallWindow:
    """The part of a pass in which a shared module's call is the one that a site means."""

    within: nn.Module
    """The call counts only while this module is running."""
    until: nn.Module | None = None
    """If set, calls stop counting as soon as this module has returned."""


@dataclass(frozen=True, eq=False)
class Site:
    """The input or the output of one module. Sites compare by identity, so two for one tensor are different keys."""

    name: str
    """What error messages call the site: a hook name, a module path or a short description."""
    module: nn.Module
    side: Side = "output"
    pos_dim: int = 1
    """The position axis of the tensor, if it has one."""
    view: Callable[[Tensor], Tensor] = lambda tensor: tensor
    """Turns the module's raw tensor into the one that users see under this name."""
    tokenwise: bool = False
    """Whether the tensor is known to have one vector for each token, as an MLP's tensors have."""
    copies: int = 1
    """How many of the module's inputs carry the tensor. Attention may take it as its query, key and value inputs."""
    first_input: int = 0
    """Which of the module's inputs is meant, or is the first of those. They are numbered as `main_input` lists them."""
    active: Callable[[], bool] = lambda: True
    """Says whether the module's current call counts. Hooks at the site ignore the other calls."""
    for_floats: Site | None = None
    """Set on the token embeddings: the site to use in their place when the model's input is floats, not tokens."""
    settled_by: nn.Module | None = None
    """Set if the module may run several times in a pass: an enclosing module that must return before the pass stops
    early, so that a second call is noticed."""
    branch_of: tuple[Site, Site] | None = None
    """Set if the hook sees only one branch of the tensor that it is named after, so that an edit there would miss the
    skip connection. Holds the site of the block's start, and the site at which the whole tensor can be changed."""
    field: Callable[[], str] | None = None
    """Returns the key of the tensor in the module's output, where the main output is not the one that is wanted."""
    derived: Derived | None = None
    """If set, the site's tensor is computed in this way, and is not the module's output."""
    window: CallWindow | None = None
    """Set if the module is also called for other purposes. Hooks at the site ignore the calls outside this window."""
    branches: Branches | None = None
    """Set if the module is the `fork` or the `join` of some branches, and so no part of the model."""
    required_by: nn.Module | None = None
    """Set if a fused kernel may bypass the site: an enclosing module, each call of which is refused if it does."""
    entries: slice | None = None
    """If set, the site is only these entries of each token's values, such as one head's. Taps see no others."""
    follows_edits: bool = False
    """Whether the site counts as lying just after any other site of the same tensor, and so after the edits there."""


class SiteRange(NamedTuple):
    """The two ends of a part of a model, such as a block."""

    start: Site
    end: Site


def main_input(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[int | str]:
    """Return the index or the keyword of each tensor among a call's arguments, with the module's main input first.

    Positional arguments come first. Among keywords, the usual names of a main input precede others, such as masks.
    """

    def preference(keyword: str) -> int:
        return _MAIN_INPUTS.index(keyword) if keyword in _MAIN_INPUTS else len(_MAIN_INPUTS)

    indices = [index for index, value in enumerate(args) if isinstance(value, Tensor)]
    keywords = [keyword for keyword, value in kwargs.items() if isinstance(value, Tensor)]
    return [*indices, *sorted(keywords, key=preference)]


def main_output(output: Any) -> Tensor | None:
    """Return the tensor that a module's result stands for: its logits, its hidden states, or else its first tensor."""
    if isinstance(output, Tensor):
        return output
    if isinstance(output, Mapping):
        preferred = [output.get(key) for key in _MAIN_OUTPUTS]
        candidates = [*preferred, *output.values()]
    elif isinstance(output, tuple | list):
        candidates = list(output)
    else:
        return None
    return next((value for value in candidates if isinstance(value, Tensor)), None)
