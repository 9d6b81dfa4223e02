"""How a call runs the model, as opposed to what it measures."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from lch_lens.patching.precision import PrecisionName


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    """The arguments that `effects`, `find`, `trace` and the methods of `Circuit` have in common."""

    batch_size: int | None = None
    """How many examples go in one pass. None chooses a size from the model and the examples' lengths."""
    processor: Any = None
    """The tokenizer or image processor. None takes the model's."""
    progress: bool = True
    """Whether to show a progress bar."""
    distributed: bool = False
    """Whether the processes of a `torchrun` job share the batches."""
    precision: PrecisionName = "auto"
    """Whether a half-precision model is run in float32: always, never ("model"), or as a trial shows ("auto")."""
    model_kwargs: Mapping[str, Any] = field(default_factory=dict)
    """The arguments of the model's forward pass, including TransformerLens's `prepend_bos` and `padding_side`."""
