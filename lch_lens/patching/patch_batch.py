"""What a patcher runs: rows of tokens or pixels, where their logits are read, and the metric."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from jaxtyping import Float, Int
from torch import Tensor

from lch_lens.engine.batch import Batch
from lch_lens.engine.positions import Pos

Metric = Callable[[Float[Tensor, "row step vocab"], Callable[[], Tensor]], Float[Tensor, " example"]]
"""Scores each example of a batch. It is given the batch's logits, and a function that returns the unedited model's.

The second is a function so that only a metric that needs those logits, such as the KL divergence, pays for their pass.
"""


@dataclass(frozen=True, kw_only=True)
class PatchBatch:
    """Some examples, as the rows of one pass. An example has several rows if its answers have several tokens."""

    prompts: Batch
    """The inputs that are run under masks."""
    metric: Metric
    """Turns the prompts' logits into one number for each example."""
    counterfactuals: Batch | None = None
    """For each row, the input from which a counterfactual baseline takes its values."""
    alignment: Int[Tensor, "row pos"] | None = None
    """For each position of a prompt, the position of its counterfactual that stands for it. Defaults to the same."""
    columns: Int[Tensor, "row step"] | None = None
    """The columns at which each row's logits are read. Defaults to its last token."""
    tokens: Int[Tensor, " token"] | None = None
    """If the metric depends only on differences among these tokens' logits, no others are computed."""
    rows_per_example: int = 1
    """How many consecutive rows belong to each example."""
    pos: Pos = None
    """The only positions that are edited. Defaults to all."""
    prefix_lengths: Int[Tensor, " row"] | None = None
    """The length of each row's shared prefix, if it has been cut off. Its keys and values are in `prompts.kwargs`."""

    def __len__(self) -> int:
        """Return the number of examples."""
        return len(self.prompts) // self.rows_per_example
