"""What a patcher runs: rows of tokens or pixels, where their logits are read, and the metric."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from jaxtyping import Float, Int
from torch import Tensor

from lch_lens.engine.batch import Batch
from lch_lens.engine.positions import Pos

Metric = Callable[[Float[Tensor, "row step vocab"], Callable[[], Tensor]], Float[Tensor, " example"]]
"""Takes one copy's logits, and a function that gives the unedited model's."""


@dataclass(frozen=True, kw_only=True)
class PatchBatch:
    """Some examples, as the rows of one pass."""

    prompts: Batch
    metric: Metric
    counterfactuals: Batch | None = None
    alignment: Int[Tensor, "row pos"] | None = None
    """The counterfactual's position for each of the prompt's. Left out: the same."""
    columns: Int[Tensor, "row step"] | None = None
    """Where each row's logits are read. Left out: at its last token."""
    tokens: Int[Tensor, " token"] | None = None
    """If the metric is a function of differences among these logits, no others are computed."""
    rows_each: int = 1
    """How many consecutive rows belong to each example."""
    pos: Pos = None
    """The only positions that are edited."""
    offsets: Int[Tensor, " row"] | None = None
    """How many of each row's first tokens have been run already, and are in the key-value cache among its arguments."""

    def __len__(self) -> int:
        return len(self.prompts) // self.rows_each
