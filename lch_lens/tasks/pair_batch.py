"""Pairs, as the rows of one pass."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from lch_lens.data.batching import Preprocessor
from lch_lens.engine.batch import Batch
from lch_lens.errors import DataError
from lch_lens.patching.patch_batch import PatchBatch
from lch_lens.tasks.metrics import TaskMetric
from lch_lens.tasks.pairs import Pair


@dataclass(frozen=True, kw_only=True)
class PairBatch(PatchBatch):
    """Where answers have several tokens, a pair has a row for each of its `tails`."""

    metric: TaskMetric
    pairs: Sequence[Pair]
    whole_prompts: Batch
    """The `prompts` from their first token on, also where a prefix is shared."""


def pair_batch(pairs: Sequence[Pair], preprocessor: Preprocessor, metric: Any) -> PairBatch:
    """Return the batch of some pairs."""
    rows_each, anatomy = max(len(pair.tails) for pair in pairs), preprocessor.anatomy
    tails = [tail for pair in pairs for tail in (pair.tails * rows_each)[:rows_each]]
    owners = [pair for pair in pairs for _ in range(rows_each)]

    def batch(halves: Sequence[Any]) -> Batch:
        return preprocessor.batch([
            replace(half, value=torch.cat([half.value, torch.tensor(tail, device="cpu")])) if tail else half
            for half, tail in zip(halves, tails, strict=True)
        ])  # fmt: skip

    prompts, columns = batch([pair.prompt for pair in owners]), None
    counterfactuals = batch([pair.counterfactual for pair in owners]) if pairs[0].counterfactual else None
    alignment = None
    if counterfactuals and any(pair.surplus for pair in pairs):
        alignment = torch.stack([pair.alignment(prompts.input.shape[1]) for pair in owners])
        alignment = alignment.clamp(max=counterfactuals.input.shape[1] - 1)
    elif counterfactuals and counterfactuals.input.shape != prompts.input.shape:
        raise DataError(f"{pairs[0].prompt.name} and its counterfactual differ in shape. Give them the same.")
    if pairs[0].length and not anatomy.is_encoder_decoder:
        firsts = torch.tensor([_answer_position(pair, preprocessor) for pair in owners], device="cpu")
        steps = torch.arange(1 + max(map(len, tails)), device="cpu").minimum(
            torch.tensor(list(map(len, tails)), device="cpu")[:, None]
        )
        columns = (firsts[:, None] + steps).to(prompts.input.device)
    return PairBatch(
        prompts=prompts,
        metric=TaskMetric(pairs, metric, anatomy, rows_each),
        counterfactuals=counterfactuals,
        alignment=alignment,
        columns=columns,
        rows_each=rows_each,
        pairs=pairs,
        whole_prompts=prompts,
    )


def _answer_position(pair: Pair, preprocessor: Preprocessor) -> int:
    """Return the last token's position; for a masked language model, that of the prompt's one mask token."""
    mask = getattr(preprocessor.known_tokenizer, "mask_token_id", None)
    tokens = [] if pair.tokens is None else pair.tokens.tolist()
    return tokens.index(mask) if tokens.count(mask) == 1 and not preprocessor.anatomy.is_causal else len(tokens) - 1
