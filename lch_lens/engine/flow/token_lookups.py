"""Finding every way by which a token enters a model. Besides its embedding, Gemma 3n and 4 look up one for each layer.

Two rows that differ in some tokens are run together. A *lookup* is a module that is given integers in the tokens'
shape, and returns a vector for each. The second row is given the first one's vectors from every lookup. If the
logits then agree, those lookups are all the ways in.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lch_lens.engine.flow.twin_rows import N_TOKENS, are_different, remembered, run_rows, takes_tokens
from lch_lens.engine.forward import ForwardPass
from lch_lens.engine.reads import Activation
from lch_lens.models import Anatomy
from lch_lens.models.parts.sites import Site
from lch_lens.spans import Span

_ROWS = [[2, 3, 4, 5, 6], [2, 7, 9, 12, 6]]
_CHANGED_POSITIONS = slice(1, 4)
"""Several tokens are changed, since one pair of ids may share a hash by chance."""


@dataclass
class _Lookups:
    """All that the search found."""

    numbers: list[int] = field(default_factory=list)
    """The place among the anatomy's `modules` of each lookup but the embedding."""
    are_all_ways_in: bool = True
    was_searched: bool = False


def other_lookups(anatomy: Anatomy) -> list[Site]:
    """Return the outputs of the modules that look tokens up, other than the embedding. Most models have none."""
    return [
        Site("a further embedding of the tokens", anatomy.modules[number], tokenwise=True)
        for number in _lookups(anatomy).numbers
    ]


def has_other_ways_in(anatomy: Anatomy) -> bool:
    """Return whether a token's id matters beyond what is looked up for it, as when a hash of it picks the experts.

    That depends on the model's weights and tables, so it is tried anew each time.
    """
    return not _search_lookups(anatomy).are_all_ways_in


def _lookups(anatomy: Anatomy) -> _Lookups:
    """Return a model's lookups, searching for them the first time."""
    return remembered(anatomy, "lookups", partial(_search_lookups, anatomy), lambda lookups: lookups.was_searched)


def _search_lookups(anatomy: Anatomy) -> _Lookups:
    """Run the search, as the module's docstring describes it. A model that can't be run so shows no lookups."""
    if not takes_tokens(anatomy):
        return _Lookups()
    search = _Search(anatomy)
    results = run_rows(anatomy, torch.tensor(_ROWS, device="cpu"), {"end": Activation(anatomy.output_site())}, search)
    if results is None:
        return _Lookups()
    first, second = results["end"].tensor
    are_all_ways_in = not are_different(first, second, anatomy.compute_dtype)
    return _Lookups(search.numbers, are_all_ways_in, was_searched=True)


class _Search:
    """The edit that carries out the search."""

    def __init__(self, anatomy: Anatomy) -> None:
        self.numbers: list[int] = []
        self._embedding = anatomy.locate(Span()).start

    def install(self, forward: ForwardPass) -> None:
        """Level the embedding, and watch each other module that holds a table."""
        forward.tap(self._embedding, lambda _, vectors: self._level_embedding(vectors), edits=True)
        in_embedding = set(self._embedding.module.modules())
        for number, module in enumerate(forward.anatomy.modules):
            has_table = any(weight.ndim > 1 for weight in module.parameters(recurse=False))
            if has_table and module not in in_embedding:
                forward.add_forward_hook(module, partial(self._level_if_lookup, number))

    def _level_embedding(self, vectors: Tensor) -> Tensor:
        """Level the embedding. If it arrives level, the lookup just before it was the embedding's own, and is dropped.

        That happens where the embedding's site is a hook point after the module that looks it up.
        """
        levelled = _levelled(vectors)
        if self.numbers and torch.equal(vectors, levelled):
            self.numbers.pop()
        return levelled

    def _level_if_lookup(self, number: int, _: nn.Module, args: tuple[Any, ...], output: object) -> Tensor | None:
        """As a forward hook, record a module that has looked up the changed tokens, and level its output."""
        ids = args[0] if args else None
        shape = (len(_ROWS), N_TOKENS)
        if not (isinstance(ids, Tensor) and not ids.is_floating_point() and ids.shape == shape):
            return None
        if not (isinstance(output, Tensor) and output.shape[:-1] == shape):
            return None
        # The ids decide, and not the vectors, so that the finding holds whatever the weights are.
        if number in self.numbers or torch.equal(ids[0, _CHANGED_POSITIONS], ids[1, _CHANGED_POSITIONS]):
            return None
        if _depends_on_position_alone(output):
            return None
        self.numbers.append(number)
        return _levelled(output)


def _depends_on_position_alone(vectors: Tensor) -> bool:
    """Return whether two rows' vectors vary along the row and not between rows, so that they embed positions.

    A `HookedTransformer`'s position embedding is given the tokens, as a lookup is, but reads only their shape.
    """
    first_row, second_row = vectors
    return torch.equal(first_row, second_row) and not torch.equal(first_row[0], first_row[1])


def _levelled(vectors: Tensor) -> Tensor:
    """Return a copy of a lookup's output in which the second row has the first one's changed tokens."""
    copy = vectors.clone()
    copy[1, _CHANGED_POSITIONS] = copy[0, _CHANGED_POSITIONS]
    return copy
