"""Laying pairs out as the rows of one forward pass."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from typing import NamedTuple

import torch
from jaxtyping import Int
from torch import Tensor

from lch_lens.data.batching import Preprocessor
from lch_lens.data.example import Example
from lch_lens.engine.batch import Batch
from lch_lens.errors import DataError
from lch_lens.patching.patch_batch import PatchBatch
from lch_lens.targets.located_targets import LocatedTarget
from lch_lens.tasks.metrics import PairMetric, TaskMetric
from lch_lens.tasks.pairs import Pair


@dataclass(frozen=True, kw_only=True)
class PairBatch(PatchBatch):
    """A batch of pairs for a patcher. Where answers have several tokens, a pair has a row for each of its `tails`."""

    metric: TaskMetric
    pairs: Sequence[Pair]
    whole_prompts: Batch
    """The prompts from their first token on. `prompts` lacks the first tokens once a shared prefix has been run."""


class _Row(NamedTuple):
    """One row of a batch."""

    pair: Pair
    tail: tuple[int, ...]
    """The tokens of an answer that follow the prompt in this row."""


def pair_batch(pairs: Sequence[Pair], preprocessor: Preprocessor, metric: PairMetric) -> PairBatch:
    """Return some pairs as one batch, with their counterfactuals, their metric and where that is read."""
    anatomy = preprocessor.anatomy
    rows_per_example = max(len(pair.tails) for pair in pairs)
    # Every pair needs the same number of rows, so a pair with fewer tails repeats them.
    rows = [_Row(pair, tail) for pair in pairs for tail in islice(cycle(pair.tails), rows_per_example)]
    prompts = preprocessor.batch([_followed_by(row.pair.prompt, row.tail) for row in rows])

    counterfactuals = None
    alignment = None
    if pairs[0].counterfactual is not None:
        counterfactuals = preprocessor.batch([_followed_by(row.pair.counterfactual, row.tail) for row in rows])
        alignment = _alignment(rows, prompts, counterfactuals)
    target = metric if isinstance(metric, LocatedTarget) else None
    columns = None
    if pairs[0].length and target is not None:
        positions = [[target.position_in(pair.length, pair.prompt.name)] for pair in pairs]
        columns = torch.tensor(positions, device=prompts.input.device)
    elif pairs[0].length and not anatomy.is_encoder_decoder:
        columns = _logit_positions(rows, preprocessor).to(prompts.input.device)
    return PairBatch(
        prompts=prompts,
        metric=TaskMetric(pairs, metric, anatomy, rows_per_example),
        counterfactuals=counterfactuals,
        alignment=alignment,
        columns=columns,
        target=target,
        rows_per_example=rows_per_example,
        pairs=pairs,
        whole_prompts=prompts,
    )


def _followed_by(example: Example | None, tail: tuple[int, ...]) -> Example:
    """Return a prompt or a counterfactual with an answer's tail appended, so that one pass scores the whole answer."""
    assert example is not None
    if not tail:
        return example
    assert example.tokens is not None
    return replace(example, value=torch.cat([example.tokens, torch.tensor(tail, device="cpu")]))


def _alignment(rows: Sequence[_Row], prompts: Batch, counterfactuals: Batch) -> Int[Tensor, "row pos"] | None:
    """Return the counterfactual's position that patches each prompt position, or None if all lengths are equal."""
    if any(row.pair.length_difference for row in rows):
        alignment = torch.stack([row.pair.alignment(prompts.input.shape[1]) for row in rows])
        return alignment.clamp(max=counterfactuals.input.shape[1] - 1)  # Only padding can point past the end.
    if counterfactuals.input.shape != prompts.input.shape:
        raise DataError(f"{rows[0].pair.prompt.name} and its counterfactual differ in shape. Give them the same.")
    return None


def _logit_positions(rows: Sequence[_Row], preprocessor: Preprocessor) -> Int[Tensor, "row step"]:
    """Return where each row's logits are read: where its answer starts, and then at each token of its tail.

    A row with a shorter tail than the others repeats its last position.
    """
    starts = torch.tensor([_answer_position(row.pair, preprocessor) for row in rows], device="cpu")
    tail_lengths = torch.tensor([len(row.tail) for row in rows], device="cpu")
    steps = torch.arange(1 + int(tail_lengths.max()), device="cpu")
    return starts[:, None] + torch.minimum(steps, tail_lengths[:, None])


def _answer_position(pair: Pair, preprocessor: Preprocessor) -> int:
    """Return the position that predicts the answer: the last, or a masked language model's one mask token."""
    mask_token = getattr(preprocessor.known_tokenizer, "mask_token_id", None)
    tokens = [] if pair.tokens is None else pair.tokens.tolist()
    if tokens.count(mask_token) == 1 and not preprocessor.anatomy.is_causal:
        return tokens.index(mask_token)
    return len(tokens) - 1
