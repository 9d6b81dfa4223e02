"""From masks on edges, to the weight that each target gives to each source's change from its baseline.

Under one mask, an edge carries ``b + k (o − b)``, which is the live output `o` plus ``k − 1`` times the change. A mask
that is nested inside acts on that in turn, with a baseline of its own. So the weight of each mask's changes is that
mask's ``k − 1``, times the `k` of every mask inside it.

A circuit's mask has one value at nearly every edge, called the *usual* value. Targets that have it on all their edges
read the same thing, so they share one reader.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor


@dataclass(frozen=True)
class EdgeMask:
    """How much of each edge is kept: 1 for all of it, and 0 for none."""

    keep: Float[Tensor, "#row #position edge"]
    """The number for each edge. The last position also serves every later one."""
    shapes: Sequence[tuple[int, int]]
    """The number of targets and the number of sources at each stage. Edges are in that order: stage, target, source."""
    first_position: int = 0
    """Before this position, every edge is kept."""

    def over(self, n_positions: int) -> Float[Tensor, "#row position edge"]:
        """Return `keep` spelt out for exactly `n_positions` positions, with ones before `first_position`."""
        if self.keep.shape[1] == n_positions and not self.first_position:
            return self.keep
        positions = torch.arange(n_positions, device=self.keep.device)
        keep = self.keep[:, positions.clamp(max=self.keep.shape[1] - 1)]
        return keep.where(positions[:, None] >= self.first_position, 1)


@dataclass(frozen=True)
class Weights:
    """The weights that one stage's readers give to the sources' changes under one mask."""

    values: Float[Tensor, "#row #position reader source"]
    """The weight of each edge. It is 0 for an edge that is kept."""
    usual: Float[Tensor, "#row #position 1 1"]
    """The weight that an edge has if the masks have their usual values there."""
    is_all_usual: bool = False
    """Whether it is known, without asking the device, that every edge has that weight."""

    @cached_property
    def unusual_sources(self) -> list[int]:
        """The sources that need a term of their own, as some target's weight for them isn't that of most edges."""
        if self.is_all_usual:
            return []
        is_unusual = (self.values != self.usual).flatten(end_dim=-2).any(dim=0)
        return is_unusual.nonzero()[:, 0].tolist()


@dataclass(frozen=True)
class Targets:
    """The targets of one stage, and the readers that serve them."""

    stage: int
    """The number of the stage."""
    weights: Sequence[Weights]
    """The readers' weights under each mask. If some targets aren't `distinct`, a last reader serves all of those."""
    distinct: Int[Tensor, " reader"]
    """The targets that have a reader each, on the CPU. A layer's queries are numbered first, then keys, then values."""
    differentiated: Float[Tensor, "#row #position target source"] | None = None
    """Every edge's weight, if that needs a gradient and yet all targets share one reader. See `edge_gradients`."""


def targets_under(masks: Sequence[EdgeMask], *, can_defer_gradients: bool) -> list[Targets | None]:
    """Return the weights that nested edge masks, outermost first, give to the sources' changes from their baselines.

    There is one entry for each stage. It is None if those targets keep every edge, and so can be left to the model.
    Targets whose edges all have the masks' commonest value share one input.

    Args:
        can_defer_gradients: Whether the pass can have its edges' gradients from `EdgeGradients`. Without that, targets
            can't share an input if the mask needs a gradient.
    """
    n_positions = max(max(mask.keep.shape[1], mask.first_position + 1) for mask in masks)
    keeps = [mask.over(n_positions) for mask in masks]
    usual_keeps = [(keep.detach().mean(dim=-1, keepdim=True) > 0.5).to(keep) for keep in keeps]
    usual_weights = _nested_weights(usual_keeps)
    stages_by_mask = [
        _split_by_stage(weights, usual, masks[0].shapes)
        for weights, usual in zip(_nested_weights(keeps), usual_weights, strict=True)
    ]
    stages = list(zip(*stages_by_mask, strict=True))
    if any(keep.requires_grad for keep in keeps):
        has_one_value = can_defer_gradients and len(keeps) == 1 and bool((keeps[0] == keeps[0][..., :1]).all())
        make_targets = _with_one_reader if has_one_value else _with_a_reader_each
        return [make_targets(number, stage) for number, stage in enumerate(stages)]

    flags = [_has_unusual_edges(stage) for stage in stages]
    flags.append(torch.stack([usual.any() for usual in usual_weights]).any()[None])
    # Joined, so as to wait for the device only once.
    *is_distinct_by_stage, usual_edge_is_removed = torch.cat(flags).cpu().split([len(part) for part in flags])
    return [
        _sharing_a_reader(number, stage, is_distinct) if is_distinct.any() or usual_edge_is_removed else None
        for number, (stage, is_distinct) in enumerate(zip(stages, is_distinct_by_stage, strict=True))
    ]


def weights_without_the_stream(weights: Sequence[Weights], zero_masks: Sequence[int]) -> dict[int, Weights]:
    """Return weights that give targets' inputs as a fresh sum of the sources, not as the stream plus corrections.

    That keeps rounding out of the gradient. The weights multiply each source's output less its baseline, so under a
    zero baseline the stream itself is a weight of one on every source, and is merged with all such masks.

    Args:
        weights: The stage's weights under each mask.
        zero_masks: The indices of the masks whose baseline is zero. The last of them gets the merged weights.

    Returns:
        The weights, by the index of the mask whose changes they multiply.
    """
    merged = 1 + torch.stack([weights[index].values for index in zero_masks]).sum(dim=0)
    by_mask = {index: mask_weights for index, mask_weights in enumerate(weights) if index not in zero_masks}
    by_mask[zero_masks[-1]] = Weights(merged, usual=torch.zeros_like(weights[0].usual))
    return by_mask


def _nested_weights(keeps: Sequence[Tensor]) -> list[Tensor]:
    """Return, for each of some nested masks, the weight on a source's output less that mask's baseline.

    An edge carries the live output plus ``k − 1`` times that difference, and each inner mask scales it by its own `k`.
    """
    weights = []
    for index, keep in enumerate(keeps):
        weight = keep - 1
        for inner_keep in keeps[index + 1 :]:
            weight = weight * inner_keep
        weights.append(weight)
    return weights


def _split_by_stage(
    weights: Float[Tensor, "#row position edge"],
    usual: Float[Tensor, "#row position 1"],
    shapes: Sequence[tuple[int, int]],
) -> list[Weights]:
    """Cut one mask's flat weights into a target × source matrix for each stage."""
    parts = weights.split([n_targets * n_sources for n_targets, n_sources in shapes], dim=-1)
    return [Weights(part.unflatten(-1, shape), usual[..., None]) for part, shape in zip(parts, shapes, strict=True)]


def _has_unusual_edges(stage: Sequence[Weights]) -> Bool[Tensor, " target"]:
    """Return whether each target needs its own input, as some edge's weight differs from that of most edges."""
    by_mask = [(weights.values != weights.usual).any(dim=3).flatten(end_dim=1).any(dim=0) for weights in stage]
    return torch.stack(by_mask).any(dim=0)


def _with_a_reader_each(number: int, stage: Sequence[Weights]) -> Targets:
    """Return a stage's targets with none sharing an input."""
    return Targets(number, stage, torch.arange(stage[0].values.shape[2], device="cpu"))


def _with_one_reader(number: int, stage: Sequence[Weights]) -> Targets:
    """Return a stage's targets under one mask that needs a gradient, and gives all edges the same weight."""
    values = stage[0].values
    shared = Weights(values[:, :, :1].detach(), usual=values[:, :, :1, :1].detach(), is_all_usual=True)
    return Targets(number, [shared], distinct=torch.arange(0, device="cpu"), differentiated=values)


def _sharing_a_reader(number: int, stage: Sequence[Weights], is_distinct: Bool[Tensor, " target"]) -> Targets:
    """Return targets with a row of weights for each `is_distinct` one, and one for the rest, which share an input."""
    distinct = is_distinct.nonzero()[:, 0]
    if is_distinct.all():
        return _with_a_reader_each(number, stage)
    fewer_readers = []
    for weights in stage:
        shared_reader = weights.usual.expand_as(weights.values[:, :, :1])
        values = torch.cat([weights.values[:, :, distinct], shared_reader], dim=2)
        fewer_readers.append(Weights(values, weights.usual, is_all_usual=not len(distinct)))
    return Targets(number, fewer_readers, distinct)
