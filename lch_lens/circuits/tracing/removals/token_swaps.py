"""Measuring a prompt's tokens, by swapping each for real tokens.

A mean embedding is no token, and a model may break on it. So each token is swapped for several different ones that
would fit there: an even draw from the model's likeliest others at that place, without special tokens. A draw by their
probabilities would often repeat one token, and its error would then say nothing. Where the model predicts nothing, as
at the first token or in an encoder, the draw is from all ordinary tokens. With a counterfactual, a token is swapped for
that one's instead.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from lch_lens.circuits.tracing.images.image_regions import Region
from lch_lens.circuits.tracing.node_gradients import Node
from lch_lens.circuits.tracing.removals.variants import Outcome, Variant, VariantRunner
from lch_lens.data.batching import chunked
from lch_lens.engine.forward import run
from lch_lens.engine.logits import Logits
from lch_lens.laws.trial_inputs import count_token_ids
from lch_lens.models.pretrained.tokens import Chat, message_positions, special_tokens
from lch_lens.tasks.displayed_example import patch_grid
from lch_lens.tasks.pair_batch import PairBatch
from lch_lens.tasks.task_data import TaskData

N_SWAPS = 6
"""How many real tokens are tried in each token's place."""
_N_CANDIDATES = 30
"""They are drawn from this many of the model's likeliest tokens."""
_SMALLEST_SHARE = 0.1
"""A token has an edge to a node if its swaps change the node's departure from its baseline by this share."""


class TokenSwaps(NamedTuple):
    """What swapping one token did."""

    tokens: Sequence[int]
    """The ids of the tokens that were put in its place, or for an image's region the numbers of the other images."""
    outcomes: Sequence[Outcome]

    @property
    def mean_fall(self) -> float:
        """How far the metric fell, on average."""
        return float(np.mean([outcome.fall for outcome in self.outcomes]))

    @property
    def stderr(self) -> float:
        """The standard error of `mean_fall`."""
        return _standard_error([outcome.fall for outcome in self.outcomes])

    def moved_nodes(self) -> dict[Node, float]:
        """Return the mean share that the swaps take from each watched node, if it is large and beyond its error."""
        moved = {}
        for node in self.outcomes[0].changes:
            shares = [node.share_lost(outcome.changes[node]) for outcome in self.outcomes]
            mean_share = float(np.mean(shares))
            if abs(mean_share) >= max(_SMALLEST_SHARE, 2 * _standard_error(shares)):
                moved[node] = mean_share
        return moved


def _standard_error(values: Sequence[float]) -> float:
    """Return the standard error of the mean of some draws. A counterfactual's one swap has none, and gets 0."""
    return float(np.std(values, ddof=1) / np.sqrt(len(values))) if len(values) > 1 else 0.0


def token_positions(data: TaskData, n_given: int, *, with_template: bool) -> list[int]:
    """Return the positions of the tokens that may be nodes. Special tokens and a chat template's are usually left out.

    `n_given` is the length of the user's prompt. Later tokens are the reply's, up to the `step` that is explained.
    """
    (pair,) = data.pairs
    if patch_grid(data, pair) is not None:  # An image has regions instead.
        return []
    if pair.tokens is None or with_template:
        return list(range(pair.length or data.n_positions))
    tokens = pair.tokens.tolist()
    preprocessor = data.preprocessor
    special = special_tokens(data.units.anatomy.model, preprocessor.known_tokenizer)
    positions = [position for position, token in enumerate(tokens) if token not in special]
    chat = pair.case.prompt.value
    if not isinstance(chat, Chat):
        return positions
    in_messages = message_positions(chat, preprocessor.tokenizer, preprocessor.template_options)
    return [position for position in positions if position in in_messages or position >= n_given]


def swappable(batch: PairBatch, positions: Sequence[int]) -> list[int]:
    """Return those of some positions whose tokens can be swapped: not those that a counterfactual shares."""
    if not batch.prompts.is_text:
        return []
    if batch.counterfactuals is None:
        return list(positions)
    differs = (_counterfactual_tokens(batch) != batch.prompts.input[0].cpu()).tolist()
    return [position for position in positions if differs[position]]


def _counterfactual_tokens(batch: PairBatch) -> Int[Tensor, " pos"]:
    """Return the counterfactual's token that stands for each of the prompt's."""
    assert batch.counterfactuals is not None
    tokens = batch.counterfactuals.input[0].cpu()
    return tokens if batch.alignment is None else tokens[batch.alignment[0].cpu()]


def draw_swaps(runner: VariantRunner, positions: Sequence[int], seed: int) -> dict[int, list[int]]:
    """Return the ids of the tokens to try at each position."""
    batch = runner.batch
    data = runner.experiment.data
    if batch.counterfactuals is not None or not positions:
        return {position: [int(_counterfactual_tokens(batch)[position])] for position in positions}
    tokens = batch.prompts.input[0].tolist()
    special = special_tokens(data.units.anatomy.model, data.preprocessor.known_tokenizer)
    swaps = {}
    for position, logits in zip(positions, _logits_for(data, batch, positions), strict=True):
        logits[[token for token in {*special, tokens[position]} if token < len(logits)]] = -torch.inf
        # Each position has its own generator, so that its swaps don't depend on which others are measured.
        random = np.random.default_rng([seed, position])
        candidates = _likeliest(logits)
        swaps[position] = random.choice(candidates, min(N_SWAPS, len(candidates)), replace=False).tolist()
    return swaps


def _likeliest(logits: Float[Tensor, " vocab"]) -> Int[np.ndarray, " candidate"]:
    """Return the ids of the likeliest tokens with all that tie with them, so all of them if the logits are flat."""
    least = logits.topk(min(_N_CANDIDATES, len(logits))).values[-1]
    return np.flatnonzero(((logits >= least) & logits.isfinite()).numpy())


def _logits_for(data: TaskData, batch: PairBatch, positions: Sequence[int]) -> Float[Tensor, "position vocab"]:
    """Return the model's prediction for the token at each position, on the CPU, or zeros where it makes none."""
    anatomy = data.units.anatomy
    tokenizer = data.preprocessor.known_tokenizer
    n_embedded = count_token_ids(anatomy, batch.prompts.input)
    # A model's table is often padded beyond its tokenizer's, with rows that are no tokens.
    n_tokens = n_embedded if tokenizer is None else min(n_embedded, len(tokenizer))
    logits = torch.zeros(len(positions), n_tokens, dtype=torch.float64, device="cpu")
    if anatomy.is_causal and not anatomy.classes:
        earlier = torch.tensor(positions, device="cpu") - 1
        predicted = run(anatomy, batch.prompts, {"logits": Logits(earlier.clamp(min=0)[None])})["logits"]
        logits = predicted[0, :, :n_tokens].cpu().double().where(earlier[:, None] >= 0, 0)
    return logits


def measure_swaps(
    runner: VariantRunner, swaps: Mapping[int, Sequence[int]], watched: Sequence[Node]
) -> dict[int, TokenSwaps]:
    """Return, by position, what its swaps do to the metric and to some nodes."""
    variants = [Variant(swaps={position: token}) for position, tokens in swaps.items() for token in tokens]
    outcomes = iter(runner.outcomes(variants, watched))
    return {position: TokenSwaps(tokens, [next(outcomes) for _ in tokens]) for position, tokens in swaps.items()}


def measure_region_swaps(
    runner: VariantRunner, regions: Sequence[Region], seed: int, watched: Sequence[Node]
) -> list[TokenSwaps]:
    """Return, for each of an image's regions, what other images in its place do to the metric and to some nodes."""
    numbers = runner.patch_swapper.other_images(seed)
    variants = [Variant(swaps=dict.fromkeys(region.positions, number)) for region in regions for number in numbers]
    return [TokenSwaps(numbers, outcomes) for outcomes in chunked(runner.outcomes(variants, watched), len(numbers))]
