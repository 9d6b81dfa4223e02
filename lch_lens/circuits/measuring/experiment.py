"""`Experiment`: dealing a task's pairs out into batches, each with its patcher, among the processes of a job.

Pairs of similar length go into one batch, so that little of it is padding. Two shortcuts are tried on a few pairs, and
are used only if they give the result of a whole pass. The *shared prefix* is a prompt's first tokens, which no mask can
change: they are run once, and later passes read their keys and values. And if the metric is a difference between a few
logits, or from the mean logit, the other logits aren't computed.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import groupby
from typing import Any, TypeVar

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from lch_lens.data.batching import Splitter, chunked
from lch_lens.data.pass_limit import Part, PassLimit
from lch_lens.engine.batch import Batch
from lch_lens.engine.forward import run
from lch_lens.engine.logits import FewLogits, Logits, mean_unembedding_column
from lch_lens.engine.user_code import has_users_code
from lch_lens.errors import CentroidError, is_out_of_memory
from lch_lens.patching.baselines import MEANS, Baseline, Counterfactual, zero_baseline
from lch_lens.patching.means import Means, fit_means
from lch_lens.patching.patcher import Patcher
from lch_lens.patching.precision import TrialResult
from lch_lens.patching.prefix import after_prefix, can_share_prefix
from lch_lens.reference.reference import precomputed_means
from lch_lens.reference.reference_data import reference_batches
from lch_lens.tasks.pair_batch import PairBatch
from lch_lens.tasks.pairs import Pair
from lch_lens.tasks.task_data import TaskData

Result = TypeVar("Result")
PairPatcher = Patcher[PairBatch]
_PrefixLengths = Mapping[int, int]
"""Maps a pair's `place` to the length of its shared prefix. A pair that is absent has none."""

_TOKENS_AT_ONCE = 384
"""Enough tokens in a batch to keep a CPU busy."""
_ENTRIES_AT_ONCE = 2**25
"""The most values of heads and neurons in a batch on a CPU. Their autograd graph takes about 2 GB."""
_GPU_TOKENS_AT_ONCE = 3072
_GPU_ENTRIES_AT_ONCE = 2**30
"""The same on a GPU. There a batch may be bold, since one that doesn't fit is halved, and doesn't end the process."""
_PREFIX_COST = 0.25
"""The memory that a token of a shared prefix takes, as a share of another token's."""
_SHORT_PROMPT = 32
"""Prompts of up to this many tokens may share a batch. Longer ones do only if they are within a factor of two."""
_SMALLEST_PREFIX_SHARE = 1 / 16
"""A shorter prefix saves less than it costs: after one, attention needs a mask with an entry for each two tokens."""
_LONG_PASS = 128
"""Beside a pass over more tokens than this, one token's logits cost too little to be worth a trial."""
_TRIAL_TOKENS = 4
"""At how many of a prompt's last tokens the metric from few logits is tried."""
_LOGIT_TOLERANCE = 1e-3
_MEAN_LOGIT_TOLERANCE = 2e-5
"""By what share a metric from few logits may differ. A soft cap moves the mean logit only a little, and must show."""
_TRIAL_PAIRS = 4
"""How many pairs are run in both precisions."""


def evenly_spaced(pairs: Sequence[Pair], count: int) -> list[Pair]:
    """Return at most `count` of the pairs, at even intervals from the first to the last, as a repeatable sample."""
    indices = np.linspace(0, len(pairs) - 1, min(count, len(pairs))).round().astype(int)
    return [pairs[index] for index in np.unique(indices)]


def means_over(data: TaskData, pairs: Sequence[Pair], reference: Any = None) -> Means:
    """Return the units' means over `reference`, which is a `Reference` or any data, or else over the pairs' prompts."""
    stored = precomputed_means(reference, data.units, data.preprocessor.kwargs)
    if stored is not None:
        return stored
    batches: Iterable[Batch]
    if reference is None:
        groups = data.processes.share(_group_into_batches(data, pairs, prefix_lengths={}))
        batches = (data.preprocessor.batch([pair.prompt for pair in group]) for group in groups)
        # The groups are already chosen by their tokens, so only lack of memory is to split them.
        splitter = Splitter(data.preprocessor, data.batch_size, default_size=len(pairs))
    else:
        batches, splitter = reference_batches(data.preprocessor, reference, data.batch_size, data.processes)
    return fit_means(data.units, batches, splitter, data.processes, by_position=data.baseline_name == "position_mean")


def baseline_for(data: TaskData, means: Means | None = None, reference: Any = None) -> Baseline:
    """Return the baseline that `data.baseline_name` names.

    A baseline of means uses `means` if they are given. Otherwise it takes them over `reference`, or else over all the
    prompts. With any other baseline, a `reference` would be ignored, so it is refused.
    """
    if data.baseline_name in MEANS:
        if means is None:
            means = means_over(data, data.pairs, reference)
        return means.baseline(data.baseline_name, data.units)
    if reference is not None:
        raise CentroidError(
            f'reference= is the data for means, and the baseline is "{data.baseline_name}". Pass baseline="mean" or '
            '"position_mean", or leave it out.'
        )
    return Counterfactual() if data.baseline_name == "counterfactual" else zero_baseline(data.units)


class Experiment:
    """Pairs, their units and a baseline, from which it makes the patcher of each batch."""

    def __init__(self, data: TaskData, baseline: Baseline) -> None:
        self.data = data
        self.baseline = baseline
        self.units = data.units
        self.pairs = data.pairs
        self.processes = data.processes
        self.limit = PassLimit(is_fixed=data.batch_size is not None, remedy=data.precision.memory_remedy)

    def map(self, work: Callable[[PairPatcher], Result], pairs: Sequence[Pair]) -> Iterator[Result]:
        """Yield the result of `work` on the patcher of each batch of `pairs` that falls to this process.

        A batch that runs out of memory is run again in halves, so `work` must add to no totals: its caller does that.
        """

        def run_part(batch: Sequence[Pair], part: Part) -> Result:
            return work(self.patcher(batch[part.rows], part.copies))

        for batch in self.processes.share(self.split_into_batches(pairs)):
            yield from self.map_parts(partial(run_part, batch), batch)

    def map_parts(self, work: Callable[[Part], Result], batch: Sequence[Pair]) -> Iterator[Result]:
        """Yield the result of `work` on all of one batch, or on each of its parts if it doesn't fit in memory."""
        tokens_per_pair = math.ceil(_tokens_per_pair(self.data, batch, self._prefix_lengths))
        # A small batch leaves room to run several masks in one pass.
        return self.limit.map(work, [tokens_per_pair] * len(batch), room=self.batch_size(batch))

    def patcher(self, pairs: Sequence[Pair], copies: int = 1) -> PairPatcher:
        """Return the patcher that runs these pairs as one batch, with a shared prefix and fewer logits if safe.

        `copies` says how many copies of the batch may share a pass, each under a mask of its own.
        """
        batch = self.data.batch(pairs)
        all_have_prefixes = all(self.prefix_length(pair) > 0 for pair in pairs)
        if self._has_short_passes:
            batch = self.with_fewer_logits(batch)
        if all_have_prefixes:
            batch = after_prefix(self.units.anatomy, batch, _prefix_length_by_row(batch, self._prefix_lengths))
        return Patcher(self.units, self.baseline, batch, copies, self.data.bar.update)

    def with_fewer_logits(self, batch: PairBatch) -> PairBatch:
        """Return a batch whose passes compute only the logits that its metric needs, if that is safe."""
        return replace(batch, few_logits=self._few_logits(batch)) if self._can_skip_other_logits else batch

    def split_into_batches(self, pairs: Sequence[Pair]) -> Iterator[list[Pair]]:
        """Yield the pairs in batches that fit in a pass, and have little padding."""
        return _group_into_batches(self.data, pairs, self._prefix_lengths)

    def batch_size(self, pairs: Sequence[Pair]) -> int:
        """Return the user's batch size, or else how many pairs as long as the longest of these fit in a pass."""
        return _batch_size(self.data, pairs, self._prefix_lengths)

    @property
    def token_budget(self) -> int:
        """How many tokens a pass with an autograd graph should hold."""
        return max(1, _token_budget(self.data))

    def prefix_length(self, pair: Pair) -> int:
        """Return the length of a pair's shared prefix: how many of its first tokens are run only once."""
        return self._prefix_lengths.get(pair.place, 0)

    def n_positions(self, batch: PairBatch) -> int:
        """Return how many positions a batch's mask needs: its tokens with any shared prefix, or else the task's."""
        return batch.whole_prompts.input.shape[1] if batch.whole_prompts.is_text else self.data.n_positions

    def choose_precision(self, trial: Callable[[Sequence[Pair]], TrialResult], pairs: Sequence[Pair]) -> None:
        """Settle whether a half-precision model stays in float32. Under "auto", a large call tries a sample both ways.

        Args:
            trial: Computes a miniature of the call's result, on the few pairs that it is given.
            pairs: All the pairs that the call will run.
        """
        sample = evenly_spaced(pairs, _TRIAL_PAIRS)
        is_small = len(pairs) <= 2 * _TRIAL_PAIRS  # The two trials would then cost as much as the whole call.
        self.data.precision.choose(partial(trial, sample), partial(self.map, pairs=sample), is_small=is_small)

    @cached_property
    def _prefix_lengths(self) -> _PrefixLengths:
        """The length of each pair's shared prefix, by its index in the task. Empty if none has one or a trial fails."""
        lengths = {}
        for pair in self.pairs:
            if pair.tokens is not None:
                n_unchanged = self.baseline.n_unchanged_tokens(pair.tokens, pair.counterfactual_tokens)
                if n_unchanged >= _SMALLEST_PREFIX_SHARE * pair.length:
                    lengths[pair.place] = min(n_unchanged, self.data.read_position(pair))
        with_prefix = [pair for pair in self.pairs if lengths.get(pair.place)]
        if not with_prefix:
            return {}
        # The shortest and the longest prefix give the most padding that any batch can have.
        with_prefix.sort(key=lambda pair: lengths[pair.place])
        longest_prompt = max(with_prefix, key=lambda pair: pair.length)
        trial_pairs = {pair.place: pair for pair in (with_prefix[0], with_prefix[-1], longest_prompt)}
        batch = self.data.batch(list(trial_pairs.values()))
        try:
            works = can_share_prefix(self.units.anatomy, batch, _prefix_length_by_row(batch, lengths))
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            works = False  # Fewer pairs may still fit, without a shortcut that couldn't be tried.
        # The prefixes decide how pairs are dealt into batches, and all processes must deal them alike.
        return lengths if all(self.processes.gather(works)) else {}

    @cached_property
    def _has_short_passes(self) -> bool:
        """Whether some pair runs so few tokens that its logits are a large part of the work."""
        return min(pair.length - self.prefix_length(pair) for pair in self.pairs) <= _LONG_PASS

    @cached_property
    def _mean_column(self) -> Float[Tensor, " d"]:
        """The mean of the unembedding's columns."""
        last_layers = self.units.anatomy.last_layers
        assert last_layers is not None
        return mean_unembedding_column(last_layers)

    def _few_logits(self, batch: PairBatch) -> FewLogits | None:
        """Return the only logits that a batch's metric needs, or None if it needs all or none can be skipped."""
        tokens = batch.metric.needed_tokens
        if tokens is None or self.units.anatomy.last_layers is None:
            return None
        return FewLogits(tokens, self._mean_column if batch.metric.needs_mean_logit else None)

    @cached_property
    def _can_skip_other_logits(self) -> bool:
        """Whether passes may save time by computing only the answers' logits. Never under the user's code.

        It is tried on one pair, since a model may mix the logits after the unembedding, or cap them.
        """
        anatomy = self.units.anatomy
        # Only answers of one token can use the shortcut, so the trial takes a pair with such answers if there is one.
        batch = self.data.batch([min(self.pairs, key=lambda pair: pair.has_long_answer)])
        if batch.metric.needed_tokens is None or any(has_users_code(module) for module in anatomy.modules):
            return False

        columns = batch.columns
        if columns is not None:  # At one token, a capped model's mean logit could agree by chance.
            columns = (columns[:, :1] - torch.arange(_TRIAL_TOKENS, device=columns.device)).clamp(min=0)

        def metrics_from(few_logits: FewLogits | None) -> Float[Tensor, "step 1"]:
            logits = run(anatomy, batch.prompts, {"logits": Logits(columns, few_logits)})["logits"]
            return torch.stack([batch.metric(of_step, lambda: logits) for of_step in logits.split(1, dim=1)])

        from_all_logits = metrics_from(None)
        error = (metrics_from(self._few_logits(batch)) - from_all_logits).norm()
        tolerance = _MEAN_LOGIT_TOLERANCE if batch.metric.needs_mean_logit else _LOGIT_TOLERANCE
        return bool(error <= tolerance * from_all_logits.norm())


def _prefix_length_by_row(batch: PairBatch, prefix_lengths: _PrefixLengths) -> Int[Tensor, " row"]:
    """Return the length of the shared prefix in each row of a batch, where a pair may have several rows."""
    by_pair = torch.tensor([prefix_lengths[pair.place] for pair in batch.pairs], device="cpu")
    return by_pair.repeat_interleave(batch.rows_per_example)


def _token_budget(data: TaskData) -> int:
    """Return how many tokens a pass should hold, given the model's width, its device and the precision."""
    is_on_gpu = data.units.anatomy.activation_template.is_cuda
    most_tokens = _GPU_TOKENS_AT_ONCE if is_on_gpu else _TOKENS_AT_ONCE
    most_entries = _GPU_ENTRIES_AT_ONCE if is_on_gpu else _ENTRIES_AT_ONCE
    tokens = min(most_tokens, most_entries // max(data.units.activations_per_token, 1))
    if data.precision.is_widened:  # The activations are to fit where they would in half precision.
        tokens //= 2
    return tokens


def _batch_size(data: TaskData, pairs: Sequence[Pair], prefix_lengths: _PrefixLengths) -> int:
    """Return the user's batch size, or else how many pairs as long as the longest of these fit in the token budget."""
    if data.batch_size:
        return data.batch_size
    return max(1, int(_token_budget(data) / _tokens_per_pair(data, pairs, prefix_lengths)))


def _tokens_per_pair(data: TaskData, pairs: Sequence[Pair], prefix_lengths: _PrefixLengths) -> float:
    """Return how many tokens each pair takes in a batch of these, with padding. A shared prefix counts for less."""
    longest_prefix = max(prefix_lengths.get(pair.place, 0) for pair in pairs)
    longest_rest = max(pair.length - prefix_lengths.get(pair.place, 0) for pair in pairs) + data.longest_tail
    tokens_per_row = longest_rest + _PREFIX_COST * longest_prefix
    if tokens_per_row == 0:  # An image has patches in place of tokens.
        tokens_per_row = data.n_positions
    rows_per_pair = max(len(pair.tails) for pair in pairs)
    return tokens_per_row * rows_per_pair


def _group_into_batches(data: TaskData, pairs: Sequence[Pair], prefix_lengths: _PrefixLengths) -> Iterator[list[Pair]]:
    """Yield the pairs in batches of similar length and of about equal size.

    Pairs with and without a shared prefix are kept apart: a batch can use prefixes only if all its pairs have one.
    """

    def group_of(pair: Pair) -> tuple[int, bool]:
        length_class = pair.length.bit_length() if pair.length > _SHORT_PROMPT else 0
        has_prefix = prefix_lengths.get(pair.place, 0) > 0
        return length_class, has_prefix

    def length_after_prefix(pair: Pair) -> int:
        return pair.length - prefix_lengths.get(pair.place, 0)

    ordered = sorted(pairs, key=lambda pair: (group_of(pair), length_after_prefix(pair)))
    for _, members in groupby(ordered, key=group_of):
        group = list(members)
        n_batches = math.ceil(len(group) / _batch_size(data, group, prefix_lengths))
        yield from chunked(group, math.ceil(len(group) / n_batches))
