"""Each neuron's usual range, and the examples where it is highest and lowest.

Both are kept as running figures, so memory doesn't grow with the data. Each batch adds to the sums of values and of
squares, and its top examples are merged with the top examples so far. An example counts once, at its peak position.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn import functional

from lch_lens.engine.batch import Batch
from lch_lens.engine.modes import to_float64
from lch_lens.engine.reads import SiteTensor
from lch_lens.errors import SpanError

_N_EXAMPLES = 4
TOKENS_BEFORE = 9
"""How many tokens before a peak are kept, to show it in its context."""
_TOKENS_AFTER = 2
NO_TOKEN = -1
"""What stands in a context where there is no token."""
_USUAL_DEVIATIONS = 2
"""How many standard deviations the usual range reaches on each side of the mean."""


class Extremes(NamedTuple):
    """The top examples of each neuron in one layer. Side 0 has its highest values, and side 1 its lowest.

    Files store the tensors under these fields' names.
    """

    values: Float[Tensor, "side neuron rank"]
    """The peak values. The lowest are negated, so that both sides descend. Minus infinity marks an empty place."""
    places: Int[Tensor, "side neuron rank 2"]
    """The index of each peak's example, and its position there."""
    tokens: Int[Tensor, "side neuron rank window"]
    """The tokens around each peak, whose own token is at index `TOKENS_BEFORE`."""

    def merged_with(self, other: Extremes) -> Extremes:
        """Return each neuron's top few examples among these and another batch's, so that memory stays bounded."""
        values = torch.cat([self.values, other.values], dim=2)
        places = torch.cat([self.places, other.places], dim=2)
        tokens = torch.cat([self.tokens, other.tokens], dim=2)
        top_values, ranks = values.topk(min(_N_EXAMPLES, values.shape[2]))
        ranks = ranks[..., None]
        return Extremes(top_values, places.take_along_dim(ranks, dim=2), tokens.take_along_dim(ranks, dim=2))


class NeuronRecord:
    """Accumulates the usual ranges and top examples of one layer's neurons, or of one SAE's latents."""

    def __init__(self, first_position: int) -> None:
        """Positions before `first_position` are left out, as a causal model's outsized first token must be."""
        self._first_position = first_position
        self.n_values = 0
        self._moment_sums: Float[Tensor, "2 neuron"] | None = None
        """The sum of each neuron's values, and the sum of their squares."""
        self._extremes: Extremes | None = None

    def add(self, batch: Batch, activations: SiteTensor, first_example: int) -> None:
        """Update each neuron's sums and top examples from a batch that starts at the data's `first_example`."""
        values = activations.tensor.float()
        # Real tokens are numbered from 1, and padding gets 0.
        is_counted = activations.layout.token_numbers(activations.tensor) > self._first_position
        self.n_values += int(is_counted.sum())
        # An SAE's values are large, so each step makes one copy of them, and frees it before the next.
        sums = torch.stack([values.where(is_counted, 0).pow_(power).sum(dim=(0, 1)) for power in (1, 2)])
        sums = to_float64(sums).cpu()
        self._moment_sums = sums if self._moment_sums is None else self._moment_sums + sums

        highest = values.where(is_counted, -torch.inf).max(dim=1)
        lowest = values.where(is_counted, torch.inf).min(dim=1)
        peaks = torch.stack([highest.values, -lowest.values])
        peak_positions = torch.stack([highest.indices, lowest.indices])
        # The transposes put the examples on the last axis: [side, neuron, example].
        top_peaks, rows = peaks.mT.topk(min(_N_EXAMPLES, len(batch)))
        positions = peak_positions.mT.gather(2, rows)
        places = torch.stack([rows + first_example, positions], dim=-1).int()
        contexts = _token_contexts(batch, values)[rows, positions]
        extremes = Extremes(top_peaks, places, contexts)
        self._extremes = extremes if self._extremes is None else self._extremes.merged_with(extremes)

    @property
    def extremes(self) -> Extremes:
        """The top examples of all the batches so far, on the CPU."""
        assert self._extremes is not None
        return Extremes(*(tensor.cpu() for tensor in self._extremes))

    @property
    def usual_range(self) -> Float[Tensor, "2 neuron"]:
        """Two standard deviations below and above each neuron's mean, but no further than any of its values went."""
        assert self._extremes is not None
        assert self._moment_sums is not None
        mean, mean_square = self._moment_sums / self.n_values
        reach = _USUAL_DEVIATIONS * (mean_square - mean.square()).clamp(min=0).sqrt()
        highest, negated_lowest = self._extremes.values[..., 0].cpu()
        low = torch.maximum((mean - reach).float(), -negated_lowest)
        high = torch.minimum((mean + reach).float(), highest)
        return torch.stack([low, high])


def _token_contexts(batch: Batch, values: Float[Tensor, "example pos neuron"]) -> Int[Tensor, "example pos window"]:
    """Return the window of tokens around every position, to show a neuron's peak in context. Images have `NO_TOKEN`."""
    if batch.is_text:
        if values.shape[1] != batch.input.shape[1]:
            raise SpanError(
                f"This model's neurons have {values.shape[1]} positions for {batch.input.shape[1]} tokens, so their "
                "values can't be matched to tokens. Use effects, without by_position."
            )
        tokens = batch.input.where(batch.token_mask, NO_TOKEN).to(values.device)
    else:
        tokens = torch.full(values.shape[:2], NO_TOKEN, device=values.device)
    padded = functional.pad(tokens.int(), (TOKENS_BEFORE, _TOKENS_AFTER), value=NO_TOKEN)
    return padded.unfold(dimension=1, size=TOKENS_BEFORE + 1 + _TOKENS_AFTER, step=1)
