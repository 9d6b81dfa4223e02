"""What a forward pass was called with, as far as the engine needs it to find the padding and the positions."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Bool, Int
from torch import Tensor, nn

from lch_lens.models.parts.sites import Site

TokenMask = Bool[np.ndarray, "batch pos"]
"""True at the positions that aren't padding. It stays on the CPU, so that reading it never waits for a GPU."""


@dataclass(frozen=True)
class ModelInput:
    """The arguments of one forward pass."""

    main: Tensor | None = None
    """The tokens, embeddings or pixels. None if they weren't seen."""
    mask: Any = None
    """The `attention_mask` as the caller passed it, which need not be a tensor."""
    has_position_ids: bool = False
    n_past: int = 0
    """How many earlier positions the key-value cache holds."""
    cache: Any = None
    """The model library's key-value cache, if the pass has one."""
    state: Any = None
    """A recurrent model's state, if the pass continues from one. It doesn't say how many tokens it has seen."""
    next_block: int | None = None
    """For a model that is followed block by block: the block that continues this pass. Any other begins a new pass."""
    is_echoed: bool = False
    """Whether a decoder is fed the encoder's tokens, one place later, so that it has the same padding."""
    embedded: Int[Tensor, "batch seen"] | None = None
    """The tokens that were last embedded outside a pass, as a `HookedTransformer`'s `generate` embeds them."""
    missed_modules: frozenset[nn.Module] = frozenset()
    """The modules that had already run when the pass was noticed. A pass is refused if any of them is tapped."""

    @property
    def tokens(self) -> Int[Tensor, "batch pos"] | None:
        """The main input if it is a batch of token ids, and None if it is embeddings or pixels."""
        if self.main is None or self.main.ndim != 2 or self.main.is_floating_point():
            return None
        return self.main

    @property
    def known_tokens(self) -> Int[Tensor, "batch pos"] | None:
        """The token ids of the input, also if `generate` embedded them first and passed only the embeddings."""
        if self.tokens is not None:
            return self.tokens
        if self.main is None or self.embedded is None:
            return None
        n_positions = self.main.shape[1]
        latest_tokens = self.embedded[:, -n_positions:]
        return latest_tokens if latest_tokens.shape == self.main.shape[:2] else None


InputUpdate = tuple[ModelInput, bool]
"""The model's input as it is now known, and whether a new pass begins."""
Entry = Callable[[ModelInput, tuple[Any, ...], Mapping[str, Any]], InputUpdate | None]
"""Reads the call of a module through which a pass enters the model. It takes the input as known so far, and the call's
args and kwargs. It returns None if the call tells nothing about a pass yet."""


@dataclass(frozen=True)
class PassMarkers:
    """What the engine must hook in order to see a model's passes begin. It serves one `with` block."""

    entries: Sequence[tuple[nn.Module, Entry]]
    """Modules, each with the function to call as it is entered."""
    exits: Sequence[tuple[nn.Module, Callable[[], None]]] = ()
    """Modules, each with the function to call as it is left, also by an error."""
    observers: Sequence[tuple[Site, Callable[[Tensor], None]]] = ()
    """Sites, each with a function that must be shown the tensor there, as all hooks and edits left it."""
