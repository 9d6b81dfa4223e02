"""Units' means over some data, as a baseline that is fitted once.

A causal model's first token can have activations a hundred times the others'. With it in a mean, "removing" a silent
neuron would switch it on. So the mean over all positions leaves that token out, and that token is never edited.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from lch_lens.data.distributed import Processes
from lch_lens.engine.batch import Batch
from lch_lens.engine.edits import ByPosition
from lch_lens.engine.modes import widened
from lch_lens.engine.reads import SiteTensor
from lch_lens.errors import CentroidError
from lch_lens.identity.behaviour import changed_by_hooks
from lch_lens.models.pretrained.tokens import bos_of
from lch_lens.patching.baselines import Constant
from lch_lens.patching.totals import added
from lch_lens.patching.units.unit_set import UnitSet


class TooFewTokens(CentroidError):
    """There is nothing to take a mean of."""


@dataclass(frozen=True)
class Means:
    """By "kind.layer", each unit's means."""

    overall: Mapping[str, Float[Tensor, " entry"]]
    by_position: Mapping[str, Float[Tensor, "position entry"]]
    """Empty unless they were asked for."""
    first_position: int
    """The first that is part of `overall`."""
    has_bos: bool | None = None
    """For means by position, whether the texts began with BOS. None if only some did, or if that isn't known."""
    example: Tensor | None = None
    """One of the inputs, if they were just read."""
    changed_example: Tensor | None = None
    """And one on which hooks or open edits changed what the model computes, if there was any."""

    def baseline(self, name: str, units: UnitSet) -> Constant:
        """Return the "mean" or the "position_mean". Past the data's last position, the second is the first."""
        like = units.anatomy.like
        if name == "mean":
            return Constant(name, [self.overall[key].to(like) for key in units.keys], self.first_position)
        if not self.by_position:
            raise CentroidError('These means aren\'t by position. Pass reference=, or baseline="mean".')
        rows = (torch.cat([self.by_position[key], self.overall[key][None]]) for key in units.keys)
        return Constant(name, [ByPosition(each[None].to(like)) for each in rows])


def fit_means(
    units: UnitSet,
    batches: Iterable[Batch],
    processes: Processes,
    *,
    by_position: bool,
    also: Callable[[Batch, Mapping[str, SiteTensor]], None] | None = None,
) -> Means:
    """Return the means over every process's batches. `also` is given each batch, with the units' values by key."""
    # The first row of a sum is that of all positions, and each later one is a position's own.
    sums: list[Any] = [None] * len(units.groups)
    first = 0
    example = changed = None
    first_tokens: set[int] = set()
    is_causal = units.anatomy.is_causal
    for batch in batches:
        example = batch.input[0].cpu() if example is None else example
        changed = changed_by_hooks(units.anatomy, batch) if changed is None else changed
        if by_position and batch.is_text:
            starts = batch.token_mask.int().argmax(dim=1, keepdim=True)
            first_tokens.update(batch.input.gather(1, starts).flatten().tolist())
        found = units.read(batch)
        if also is not None:
            also(batch, dict(zip(units.keys, found, strict=True)))
        for i, (tensor, layout) in enumerate(found):
            first = int(is_causal and layout.axis is not None)
            places = layout.places(tensor).flatten()
            rows = nn.functional.pad(tensor.flatten(end_dim=-2).float(), (0, 1), value=1)  # The last column counts.
            own = rows.new_zeros(layout.length(tensor) + 1 if by_position else 1, rows.shape[1])
            if by_position:
                own.index_add_(0, places, rows)
            own[0] = rows.where(places[:, None] > first, 0).sum(dim=0)
            sums[i] = added(sums[i], widened(own))
    parts = processes.gather(
        (first, example, changed, first_tokens, [None if each is None else each.cpu() for each in sums])
    )
    overall, positions = dict[str, Tensor](), dict[str, Tensor]()
    for i, key in enumerate(units.keys):
        total: Any = None
        for *_, shares in parts:
            total = added(total, shares[i])
        if not total[0, -1]:
            raise TooFewTokens(
                "A mean leaves out the first token, and these texts have no others. Give longer ones as reference=, "
                "or use zero as the baseline."
            )
        total = total[total[:, -1] > 0]
        means = (total[:, :-1] / total[:, -1:]).float()
        overall[key] = means[0]
        positions |= {key: means[1:]} if by_position else {}
    first, example, *_ = parts[0]
    changed = next((each for _, _, each, *_ in parts if each is not None), None)
    bos = bos_of(units.anatomy.model)
    is_bos = {token == bos for *_, tokens, _ in parts for token in tokens}
    has_bos = is_bos.pop() if bos is not None and len(is_bos) == 1 else None
    return Means(overall, positions, first, has_bos, example, changed)
