"""What a forward pass was given."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Bool, Int
from torch import Tensor

TokenMask = Bool[np.ndarray, "batch pos"]
"""Which positions aren't padding. It stays on the host, so that asking it never waits for the device."""


@dataclass(frozen=True)
class ModelInput:
    """What a forward pass was given."""

    main: Tensor | None = None
    mask: Any = None
    has_position_ids: bool = False
    n_past: int = 0
    """How many earlier positions a key-value cache holds."""
    cache: Any = None
    next_block: int | None = None
    """Where passes are followed from block to block: the one that goes on with this pass."""
    is_echoed: bool = False
    """Whether a decoder is fed the encoder's tokens, one place later, so that it has the same padding."""
    embedded: Int[Tensor, "batch seen"] | None = None
    """The tokens that were last embedded outside a pass, as a `HookedTransformer`'s `generate` embeds them."""

    @property
    def tokens(self) -> Int[Tensor, "batch pos"] | None:
        """The input, if it is tokens."""
        main = self.main
        return main if main is not None and main.ndim == 2 and not main.is_floating_point() else None

    @property
    def known_tokens(self) -> Int[Tensor, "batch pos"] | None:
        """The input's tokens, also where the pass was given their embeddings."""
        if self.tokens is not None or self.main is None or self.embedded is None:
            return self.tokens
        tokens = self.embedded[:, -self.main.shape[1] :]
        return tokens if tokens.shape == self.main.shape[:2] else None


Entry = Callable[[ModelInput, tuple[Any, ...], Mapping[str, Any]], tuple[ModelInput, bool]]
"""Given the input so far and a module's arguments, returns the input from now on, and whether a new pass begins."""
