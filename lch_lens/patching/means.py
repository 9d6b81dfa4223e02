"""Units' means over some data, for mean ablation.

A causal model's first token can have activations a hundred times the others'. With it in a mean, "removing" a silent
neuron would switch it on. So the mean over all positions leaves that token out, and that token is never edited.

Each process adds up its own batches. The sums are then gathered, so that every process gets the same means.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce

import torch
from jaxtyping import Float
from torch import Tensor, nn

from lch_lens.data.batching import Splitter
from lch_lens.data.distributed import Processes
from lch_lens.engine.batch import Batch
from lch_lens.engine.edits import ByPosition
from lch_lens.engine.modes import to_float64
from lch_lens.engine.reads import SiteTensor
from lch_lens.errors import CentroidError
from lch_lens.identity.behaviour import find_input_changed_by_hooks
from lch_lens.models import Anatomy
from lch_lens.models.pretrained.tokens import bos_of
from lch_lens.patching.baselines import Constant
from lch_lens.patching.totals import add_padded
from lch_lens.patching.units.unit_set import UnitSet

SumTable = Float[Tensor, "row entry_and_count"]
"""Sums of one group's values. Row 0 is over all positions that count, and row ``p + 1``, if there is one, is over
position `p` alone. The last column has the number of tokens in each sum."""


class TooFewTokens(CentroidError):
    """The data has no tokens to take a mean over."""


@dataclass(frozen=True)
class Means:
    """The means of some units. Each group's are under its key, such as "heads.3"."""

    overall: Mapping[str, Float[Tensor, " entry"]]
    """The means over all positions from `first_position` on."""
    by_position: Mapping[str, Float[Tensor, "position entry"]]
    """The means at each position. Empty unless they were asked for."""
    first_position: int
    """The first position that counts in `overall`: 1 in a causal model, and else 0."""
    has_bos: bool | None = None
    """For means by position, whether the texts began with BOS. None if only some did, or if that isn't known."""
    example: Tensor | None = None
    """One of the inputs, by which the model is recognised later. None for means that were read from a file."""
    changed_example: Tensor | None = None
    """An input on which hooks or open edits changed what the model computes, if there was one."""

    def baseline(self, name: str, units: UnitSet) -> Constant:
        """Return the "mean" or the "position_mean" baseline of some units.

        At positions past the end of the data, "position_mean" falls back on the overall mean.
        """
        model_tensor = units.anatomy.activation_template
        if name == "mean":
            return Constant(name, [self.overall[key].to(model_tensor) for key in units.keys], self.first_position)
        if not self.by_position:
            raise CentroidError('These means aren\'t by position. Pass reference=, or baseline="mean".')
        values = []
        for key in units.keys:
            # `ByPosition` uses its last row for every later position.
            rows = torch.cat([self.by_position[key], self.overall[key][None]])
            values.append(ByPosition(rows[None].to(model_tensor)))
        return Constant(name, values)


@dataclass
class _ProcessSums:
    """What one process has learnt from its batches."""

    sums: dict[str, SumTable] = field(default_factory=dict)
    """By the group's key. Empty if the process got no batch."""
    first_position: int = 0
    """As in `Means`."""
    example: Tensor | None = None
    """As in `Means`."""
    changed_example: Tensor | None = None
    """As in `Means`."""
    first_tokens: set[int] = field(default_factory=set)
    """The tokens that texts began with. They are noted only for means by position."""

    def note_inputs(self, anatomy: Anatomy, batch: Batch, by_position: bool) -> None:
        """Keep what later checks need, to tell whether saved means suit another model or prompt.

        That is one input to recognise the model by, one that the user's hooks changed, and for means by position, the
        texts' first tokens, which show whether they began with BOS.
        """
        if self.example is None:
            self.example = batch.input[0].cpu()
        if self.changed_example is None:
            self.changed_example = find_input_changed_by_hooks(anatomy, batch)
        if by_position and batch.is_text:
            first_columns = batch.token_mask.int().argmax(dim=1, keepdim=True)
            self.first_tokens.update(batch.input.gather(1, first_columns).flatten().tolist())


def fit_means(
    units: UnitSet,
    batches: Iterable[Batch],
    splitter: Splitter,
    processes: Processes,
    *,
    by_position: bool,
    also: Callable[[Batch, Mapping[str, SiteTensor]], None] | None = None,
) -> Means:
    """Return some units' means over the batches of all processes.

    Args:
        batches: This process's share of the data.
        splitter: Runs those batches, in parts if need be.
        processes: The processes of the job, which must all make this call.
        by_position: Whether to take a mean at each position too.
        also: Is called with each batch and each group's values by key, so that other statistics need no second pass.
            If it runs out of memory, it must leave those statistics as they were.
    """
    share = _ProcessSums()
    is_causal = units.anatomy.is_causal
    splitter.make_room_for(sum(group.count for group in units.groups if group.kind == "latents"))

    def sum_batch(batch: Batch) -> dict[str, SumTable]:
        """Return one batch's sums by key, which count only once the whole batch has fitted in memory."""
        share.note_inputs(units.anatomy, batch, by_position)
        values_by_key = dict(zip(units.keys, units.read(batch), strict=True))
        sums_by_key = {}
        for key, values in values_by_key.items():
            has_positions = values.layout.axis is not None
            share.first_position = 1 if is_causal and has_positions else 0
            sums_by_key[key] = to_float64(_sum_table(values, share.first_position, by_position))
        if also is not None:
            also(batch, values_by_key)
        return sums_by_key

    for sums_by_key in splitter.map(sum_batch, batches):
        for key in list(sums_by_key):
            sums = sums_by_key.pop(key)  # By position they are large, so each is freed once it is added.
            share.sums[key] = add_padded(share.sums[key], sums) if key in share.sums else sums
    share.sums = {key: sums.cpu() for key, sums in share.sums.items()}
    return _combined_means(units, processes.gather(share), by_position)


def _sum_table(values: SiteTensor, first_position: int, by_position: bool) -> SumTable:
    """Return the sums of one group's values over a batch's real tokens, from which mean ablation's means are taken.

    Row 0 sums all positions from `first_position` on. With `by_position`, row ``p + 1`` sums position `p` alone. The
    last column counts the tokens in each sum.
    """
    tensor, layout = values
    table_rows = layout.token_numbers(tensor).flatten()  # A token's position plus one, and 0 for padding.
    tokens = nn.functional.pad(tensor.flatten(end_dim=-2).float(), (0, 1), value=1)  # A column of ones, to count.
    n_rows = layout.length(tensor) + 1 if by_position else 1
    sums = tokens.new_zeros(n_rows, tokens.shape[1])
    if by_position:
        sums.index_add_(0, table_rows, tokens)  # Padding goes to row 0, which is overwritten next.
    sums[0] = tokens.masked_fill_(table_rows[:, None] <= first_position, 0).sum(dim=0)
    return sums


def _combined_means(units: UnitSet, shares: Sequence[_ProcessSums], by_position: bool) -> Means:
    """Add up the sums from each process of a job, and return the units' means, with what was noted of the inputs."""
    means = {
        key: _means_in(reduce(add_padded, (share.sums[key] for share in shares if share.sums))) for key in units.keys
    }
    changed_examples = (share.changed_example for share in shares if share.changed_example is not None)
    first_tokens = {token for share in shares for token in share.first_tokens}
    return Means(
        overall={key: rows[0] for key, rows in means.items()},
        by_position={key: rows[1:] for key, rows in means.items()} if by_position else {},
        first_position=shares[0].first_position,
        has_bos=_are_all_bos(first_tokens, bos_of(units.anatomy.model)),
        example=shares[0].example,
        changed_example=next(changed_examples, None),
    )


def _means_in(sums: SumTable) -> Float[Tensor, "row entry"]:
    """Turn sums of activations into means. The last column counts each row's tokens, and empty rows are dropped."""
    counts = sums[:, -1]
    if not counts[0]:
        raise TooFewTokens(
            "A mean leaves out the first token, and these texts have no others. Give longer ones as reference=, "
            "or use zero as the baseline."
        )
    sums = sums[counts > 0]
    return (sums[:, :-1] / sums[:, -1:]).float()


def _are_all_bos(tokens: set[int], bos: int | None) -> bool | None:
    """Return whether texts' first tokens are all BOS (True) or none is (False). None means a mix, or unknown."""
    answers = {token == bos for token in tokens}
    return answers.pop() if bos is not None and len(answers) == 1 else None
