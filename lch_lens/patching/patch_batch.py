"""What a patcher runs: rows of tokens or pixels, what is read from their pass, and the metric."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from einops import repeat
from jaxtyping import Float, Int
from torch import Tensor

from lch_lens.engine.batch import Batch
from lch_lens.engine.interfaces import Read
from lch_lens.engine.logits import FewLogits, Logits
from lch_lens.engine.positions import Pos

Metric = Callable[[Float[Tensor, "row step vocab"], Callable[[], Tensor]], Float[Tensor, " example"]]
"""Scores each example of a batch. It is given the batch's logits, and a function that returns the unedited model's.

The second is a function so that only a metric that needs those logits, such as the KL divergence, pays for their pass.
In a batch with a target, the target's values stand in for the logits, as a vocabulary of one.
"""


class Readable(Protocol):
    """A value inside the model that a pass can read in place of the logits."""

    def read(self, columns: Int[Tensor, "row step"] | None) -> Read:
        """Return the read that gives the value at some columns of each row, as `[row, step, 1]`."""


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
    """The columns at which each row's logits, or its target, are read. Defaults to its last token."""
    target: Readable | None = None
    """What the metric reads in place of the logits. The pass stops there, so nothing later may be edited."""
    few_logits: FewLogits | None = None
    """If the metric depends only on these logits, no others are computed."""
    rows_per_example: int = 1
    """How many consecutive rows belong to each example."""
    pos: Pos = None
    """The only positions that are edited. Defaults to all."""
    prefix_lengths: Int[Tensor, " row"] | None = None
    """The length of each row's shared prefix, if it has been cut off. Its keys and values are in `prompts.kwargs`."""

    def __len__(self) -> int:
        """Return the number of examples."""
        return len(self.prompts) // self.rows_per_example

    def metric_read(self, copies: int = 1) -> Read:
        """Return the read whose result `metric` takes, in a pass on some copies of the batch."""
        columns = self.columns
        if columns is not None:
            columns = repeat(columns, "row step -> (copy row) step", copy=copies)
        return Logits(columns, self.few_logits) if self.target is None else self.target.read(columns)
