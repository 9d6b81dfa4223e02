"""A task's pairs, dealt out as patchers to the processes of a job."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import groupby
from typing import Any

import numpy as np
import torch

from lch_lens.data.batching import chunked
from lch_lens.engine.forward import run
from lch_lens.engine.logits import Logits
from lch_lens.engine.taps import has_users_code
from lch_lens.errors import CentroidError
from lch_lens.patching.baselines import MEANS, Baseline, Counterfactual, zero_baseline
from lch_lens.patching.means import Means, fit_means
from lch_lens.patching.patcher import Patcher
from lch_lens.patching.precision import Figures
from lch_lens.patching.prefix import after_prefix, can_share
from lch_lens.reference.reference import means_in
from lch_lens.reference.reference_data import reference_batches
from lch_lens.tasks.pair_batch import PairBatch
from lch_lens.tasks.pairs import Pair
from lch_lens.tasks.task_data import TaskData

PairPatcher = Patcher[PairBatch]
_TOKENS_AT_ONCE, _ENTRIES_AT_ONCE = 384, 2**25
"""A batch's size on a CPU: enough tokens to keep it busy, unless their graph would take more than about 2 GB."""
_PREFIX_COST = 0.25
"""The memory that a token of a shared prefix takes, as a share of another token's."""
_TRIAL_PAIRS = 4
"""How many pairs are run in both precisions."""


def spread(pairs: Sequence[Pair], count: int) -> list[Pair]:
    """Return up to so many of some pairs, evenly spread."""
    places = np.linspace(0, len(pairs) - 1, min(count, len(pairs))).round().astype(int)
    return [pairs[place] for place in np.unique(places)]


def means_over(data: TaskData, pairs: Sequence[Pair], reference: Any = None) -> Means:
    """Return the units' means over the `reference`, or else over some pairs' prompts."""
    processes, preprocessor = data.processes, data.preprocessor
    if (known := means_in(reference, data.units, preprocessor.kwargs)) is not None:
        return known
    if reference is None:
        own = processes.share(_batched(data, pairs, [0] * len(pairs)))
        batches: Any = (preprocessor.batch([pair.prompt for pair in some]) for some in own)
    else:
        batches = reference_batches(preprocessor, reference, data.batch_size, processes)
    return fit_means(data.units, batches, processes, by_position=data.baseline_name == "position_mean")


def baseline_for(data: TaskData, means: Means | None = None, reference: Any = None) -> Baseline:
    """Return the baseline that was asked for. Unless its means are given, they are over the reference or the task."""
    if data.baseline_name in MEANS:
        return (means or means_over(data, data.pairs, reference)).baseline(data.baseline_name, data.units)
    if reference is not None:
        raise CentroidError(
            f'reference= is the data for means, and the baseline is "{data.baseline_name}". Pass baseline="mean" or '
            '"position_mean", or leave it out.'
        )
    return Counterfactual() if data.baseline_name == "counterfactual" else zero_baseline(data.units)


class Experiment:
    """One task, with its units and their baseline."""

    def __init__(self, data: TaskData, baseline: Baseline) -> None:
        self.data, self.baseline = data, baseline
        self.units, self.pairs, self.processes = data.units, data.pairs, data.processes

    @cached_property
    def _prefixes(self) -> dict[int, int]:
        """By a pair's place, how many of its first tokens are run only once."""
        lengths = {
            pair.place: min(pair.length - 1, self.baseline.unchanged(pair.tokens, pair.counterfactual_tokens))
            for pair in self.pairs
            if pair.tokens is not None
        }
        if not (some := [pair for pair in self.pairs if lengths.get(pair.place)]):
            return {}
        # The trial has the most padding that any batch can have, and the longest prompt.
        some.sort(key=lambda pair: lengths[pair.place])
        trial = list({pair.place: pair for pair in (some[0], some[-1], max(some, key=lambda p: p.length))}.values())
        batch = self.data.batch(trial)
        own = torch.tensor([lengths[pair.place] for pair in trial], device="cpu").repeat_interleave(batch.rows_each)
        return lengths if can_share(self.units.anatomy, batch, own) else {}

    @cached_property
    def _skips_other_logits(self) -> bool:
        """Whether the metric is the same without the logits that it doesn't read. A model may go on to mix them."""
        anatomy, batch = self.units.anatomy, self.data.batch([min(self.pairs, key=lambda pair: any(pair.tails))])
        if batch.metric.tokens is None or any(map(has_users_code, anatomy.modules)):
            return False
        found = run(anatomy, batch.prompts, {0: Logits(batch.columns)})[0]
        few = run(anatomy, batch.prompts, {0: Logits(batch.columns, batch.metric.tokens)})[0]
        return torch.allclose(batch.metric(few, lambda: few), batch.metric(found, lambda: found), rtol=1e-3, atol=1e-7)

    def choose_precision(self, trial: Callable[[Sequence[Pair]], Figures], pairs: Sequence[Pair]) -> None:
        """Settle in which precision a half-precision model is to be run on some pairs.

        Args:
            trial: Works out a miniature of the result, on the few pairs that it is given.
        """
        few = spread(pairs, _TRIAL_PAIRS)
        is_small = len(pairs) <= 2 * _TRIAL_PAIRS
        self.data.precision.choose(partial(trial, few), partial(self.patchers, few), is_small=is_small)

    def prefix_of(self, pair: Pair) -> int:
        """Return how many of a pair's first tokens are run only once."""
        return self._prefixes.get(pair.place, 0)

    def batched(self, pairs: Sequence[Pair]) -> Iterator[list[Pair]]:
        """Yield the pairs in batches that fit in a pass, and have little padding."""
        return _batched(self.data, pairs, list(map(self.prefix_of, pairs)))

    def batch_size(self, pairs: Sequence[Pair]) -> int:
        """Return how many pairs like these fit in a pass."""
        return _batch_size(self.data, pairs, list(map(self.prefix_of, pairs)))

    def patcher(self, pairs: Sequence[Pair]) -> PairPatcher:
        """Return the patcher of one batch."""
        batch, prefixes = self.data.batch(pairs), list(map(self.prefix_of, pairs))
        if self._skips_other_logits:
            batch = replace(batch, tokens=batch.metric.tokens)
        if min(prefixes):
            batch = after_prefix(
                self.units.anatomy, batch, torch.tensor(prefixes, device="cpu").repeat_interleave(batch.rows_each)
            )
        return Patcher(self.units, self.baseline, batch, self.batch_size(pairs) // len(pairs), self.data.bar.update)

    def patchers(self, pairs: Sequence[Pair]) -> Iterator[PairPatcher]:
        """Yield those of this process's share of some pairs."""
        return map(self.patcher, self.processes.share(self.batched(pairs)))

    def n_positions(self, batch: PairBatch) -> int:
        """Return how many positions a batch's units have."""
        return batch.whole_prompts.input.shape[1] if batch.whole_prompts.is_text else self.data.n_positions


def _batch_size(data: TaskData, pairs: Sequence[Pair], prefixes: Sequence[int]) -> int:
    """Return how many pairs like these go in one pass."""
    tokens = min(_TOKENS_AT_ONCE, _ENTRIES_AT_ONCE // max(data.units.model_entries, 1))
    tokens *= 8 if data.units.anatomy.like.is_cuda else 1
    if data.precision.is_widened:  # The activations are to fit where they would in half precision.
        tokens //= 2
    rest = max(pair.length - prefix for pair, prefix in zip(pairs, prefixes, strict=True)) + data.tail
    cost = (rest + _PREFIX_COST * max(prefixes) or data.n_positions) * max(len(pair.tails) for pair in pairs)
    return data.batch_size or max(1, int(tokens / cost))


def _batched(data: TaskData, pairs: Sequence[Pair], prefixes: Sequence[int]) -> Iterator[list[Pair]]:
    def group_of(each: tuple[Pair, int]) -> tuple[int, bool]:
        return each[0].length.bit_length() if each[0].length > 32 else 0, each[1] > 0

    ordered = sorted(zip(pairs, prefixes, strict=True), key=lambda each: (group_of(each), each[0].length - each[1]))
    for _, alike in groupby(ordered, key=group_of):
        group, own = zip(*alike, strict=True)
        count = -(-len(group) // _batch_size(data, group, own))
        yield from chunked(group, -(-len(group) // count))
