"""What a direction does to held-out prompts, by which `Direction.between` chooses its layer.

The user names no answers, so the model's own replies stand for the behaviour: the first few tokens that it writes after
each held-out prompt. A good direction does two things. Added to a negative prompt, it makes a positive prompt's reply
likely. Removed, it makes the positives' replies unlikely, and leaves the negatives' replies as they were.

An edit that merely breaks the model makes every reply unlikely. It induces nothing, and it disturbs the negatives as
much as it removes from the positives, so its score is zero or less.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import cycle
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from lch_lens.data.batching import Preprocessor, Splitter, chunked
from lch_lens.data.example import Example
from lch_lens.engine.batch import Batch
from lch_lens.engine.edits import Edit
from lch_lens.engine.forward import run
from lch_lens.engine.logits import Logits
from lch_lens.targets.direction_edits import addition, removal

Tokens = Int[Tensor, " pos"]

REPLY_LENGTH = 4
"""One token would reward a direction that only writes that token, and says nothing of how the reply goes on."""
_LEAST_GAP = 0.1
"""In nats. If the positives' replies are nearly as likely after the negatives, there is nothing to induce."""


class LayerScore(NamedTuple):
    """The figures of one layer's direction. `Direction` describes them."""

    induced: float
    removed: float
    disturbed: float
    score: float


class LayerTrials:
    """Held-out prompts with the model's replies, on which directions are tried."""

    def __init__(
        self, preprocessor: Preprocessor, batch_size: int | None, positive: Sequence[Tokens], negative: Sequence[Tokens]
    ) -> None:
        self._preprocessor = preprocessor
        self._splitter = Splitter(preprocessor, batch_size)
        self._positive = self._with_replies(positive)
        self._negative = self._with_replies(negative)
        replies = [row[-REPLY_LENGTH:] for row in self._positive]
        n_crossed = max(len(positive), len(negative))
        pairs = list(zip(range(n_crossed), cycle(negative), cycle(replies)))
        self._crossed = [torch.cat([prompt, reply]) for _, prompt, reply in pairs]
        """Negative prompts, each followed by a positive prompt's reply."""

        self._positive_before = self._log_probabilities(self._positive)
        self._negative_before = self._log_probabilities(self._negative)
        self._crossed_before = self._log_probabilities(self._crossed)
        after_own_prompts = self._positive_before[torch.arange(n_crossed, device="cpu") % len(positive)]
        self._gap = float((after_own_prompts - self._crossed_before).mean())

    def score(self, vector: Float[Tensor, " d_model"], layer: int) -> LayerScore:
        """Add a vector at a layer, and then remove it from there on, and return what each did to the replies."""
        anatomy = self._preprocessor.anatomy
        crossed = self._log_probabilities(self._crossed, addition(anatomy, vector, layer, strength=1))
        induced = float((crossed - self._crossed_before).mean()) / max(self._gap, _LEAST_GAP)
        without_direction = removal(anatomy, vector, layer, strength=1)
        removed = _share_lost(self._positive_before, self._log_probabilities(self._positive, without_direction))
        disturbed = _share_lost(self._negative_before, self._log_probabilities(self._negative, without_direction))
        return LayerScore(induced, removed, disturbed, score=(min(induced, 1) + removed - disturbed) / 2)

    def _with_replies(self, prompts: Sequence[Tokens]) -> list[Tokens]:
        """Return each prompt with the model's greedy reply after it."""
        rows = list(prompts)
        for _ in range(REPLY_LENGTH):
            next_tokens = torch.cat(list(self._splitter.map(self._likeliest_tokens, self._batches(rows))))
            rows = [torch.cat([row, token]) for row, token in zip(rows, next_tokens, strict=True)]
        return rows

    def _likeliest_tokens(self, batch: Batch) -> Int[Tensor, "row 1"]:
        """Return the token that the model would write next in each row."""
        return run(self._preprocessor.anatomy, batch, {"logits": Logits()})["logits"].argmax(dim=-1).cpu()

    def _log_probabilities(self, rows: Sequence[Tokens], edits: Sequence[Edit] = ()) -> Float[Tensor, " row"]:
        """Return the log-probability of the reply that ends each row, under some edits."""
        return torch.cat(list(self._splitter.map(partial(self._score_replies, edits), self._batches(rows))))

    def _score_replies(self, edits: Sequence[Edit], batch: Batch) -> Float[Tensor, " row"]:
        """Return the log-probability of the last `REPLY_LENGTH` tokens of each row. Padding is on the right."""
        lengths = batch.token_mask.sum(dim=1, keepdim=True)
        reply_columns = lengths + torch.arange(-REPLY_LENGTH, 0, device=lengths.device)
        logits = run(self._preprocessor.anatomy, batch, {"logits": Logits(reply_columns - 1)}, edits)["logits"]
        replies = batch.input.gather(1, reply_columns).to(logits.device)
        return logits.float().log_softmax(dim=-1).gather(2, replies[..., None]).sum(dim=(1, 2)).cpu()

    def _batches(self, rows: Sequence[Tokens]) -> list[Batch]:
        """Return rows of tokens as batches."""
        examples = [Example(row, "a held-out prompt with its reply") for row in rows]
        return [self._preprocessor.batch(chunk) for chunk in chunked(examples, self._splitter.size)]


def _share_lost(before: Float[Tensor, " row"], after: Float[Tensor, " row"]) -> float:
    """Return the mean share of its probability that a reply lost, given log-probabilities. A gain counts as none."""
    return float(1 - (after - before).clamp(max=0).exp().mean())
