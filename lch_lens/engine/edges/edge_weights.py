"""From masks on edges, to the weight that each target gives each source's change from its baseline.

Under one mask, an edge carries ``b + k (o − b)``, which is the live output `o` plus ``k − 1`` times the change. A mask
that is nested inside acts on that in turn, with a baseline of its own. So each mask's changes get its own ``k − 1``,
times the `k` of every mask inside it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Float, Int
from torch import Tensor


@dataclass(frozen=True)
class EdgeMask:
    """One number for each edge."""

    keep: Float[Tensor, "#row #position edge"]
    """The last position also serves every later one."""
    shapes: Sequence[tuple[int, int]]
    """The numbers of targets and of sources at each stage: each layer's heads and its MLP, and then the logits."""
    first_position: int = 0
    """Before this one, every edge is kept."""

    def over(self, n_positions: int) -> Float[Tensor, "#row position edge"]:
        """Return the mask with so many positions."""
        if self.keep.shape[1] == n_positions and not self.first_position:
            return self.keep
        positions = torch.arange(n_positions, device=self.keep.device)
        keep = self.keep[:, positions.clamp(max=self.keep.shape[1] - 1)]
        return keep.where(positions[:, None] >= self.first_position, 1)


@dataclass(frozen=True)
class Weights:
    """Those that a stage's readers give to one mask's changes."""

    values: Float[Tensor, "#row #position reader source"]
    usual: Float[Tensor, "#row #position 1 1"]
    """What most edges have."""

    @cached_property
    def unusual_sources(self) -> list[int]:
        """The sources to which any reader gives another weight."""
        return (self.values != self.usual).flatten(end_dim=-2).any(dim=0).nonzero()[:, 0].tolist()


@dataclass(frozen=True)
class Targets:
    """The targets of one stage. They read the same sources: they are a layer's heads, its MLP, or the logits."""

    weights: Sequence[Weights]
    """For each mask. Unless all targets are `distinct`, a last reader stands for the others."""
    distinct: Int[Tensor, " reader"]
    """The targets that have a reader of their own, on the CPU. Of heads: all queries, then all keys, then values."""


def targets_under(masks: Sequence[EdgeMask]) -> list[Targets | None]:
    """Return each stage's targets under some masks, outermost first. None stands for a stage that keeps every edge."""
    n_positions = max(max(mask.keep.shape[1], mask.first_position + 1) for mask in masks)
    keeps = [mask.over(n_positions) for mask in masks]
    weights = _nested(keeps)
    usual = _nested([(keep.detach().mean(dim=-1, keepdim=True) > 0.5).to(keep) for keep in keeps])
    shapes = masks[0].shapes
    sizes = [n_targets * n_sources for n_targets, n_sources in shapes]
    by_mask = [
        [Weights(part.unflatten(-1, shape), common[..., None]) for part, shape in zip(parts, shapes, strict=True)]
        for parts, common in zip((each.split(sizes, dim=-1) for each in weights), usual, strict=True)
    ]
    stages = list(zip(*by_mask, strict=True))
    if any(keep.requires_grad for keep in keeps):
        return [Targets(stage, torch.arange(stage[0].values.shape[2], device="cpu")) for stage in stages]

    flags = [_differs_from_usual(stage) for stage in stages]
    is_usual_cut = torch.stack([each.any() for each in usual]).any()
    *differs, is_cut = torch.cat([*flags, is_usual_cut[None]]).cpu().split([*map(len, flags), 1])  # One wait.
    return [
        _with_a_usual_reader(stage, is_distinct) if is_distinct.any() or is_cut else None
        for stage, is_distinct in zip(stages, differs, strict=True)
    ]


def as_a_fresh_sum(weights: Sequence[Weights], with_zeros: Sequence[int]) -> dict[int, Weights]:
    """Return, by mask, the weights that give what is read without starting from the stream.

    The changes from a zero baseline are the sources' outputs themselves, so the last such mask carries the stream's
    own weight of one, and those of the others like it.
    """
    values = 1 + torch.stack([weights[place].values for place in with_zeros]).sum(dim=0)
    others = {place: each for place, each in enumerate(weights) if place not in with_zeros}
    return others | {with_zeros[-1]: Weights(values, torch.zeros_like(weights[0].usual))}


def _nested(keeps: Sequence[Tensor]) -> list[Tensor]:
    weights = []
    for place, keep in enumerate(keeps):
        weight = keep - 1
        for inner in keeps[place + 1 :]:
            weight = weight * inner
        weights.append(weight)
    return weights


def _differs_from_usual(stage: Sequence[Weights]) -> Tensor:
    by_mask = [(each.values != each.usual).any(dim=3).flatten(end_dim=1).any(dim=0) for each in stage]
    return torch.stack(by_mask).any(dim=0)


def _with_a_usual_reader(stage: Sequence[Weights], is_distinct: Tensor) -> Targets:
    distinct = is_distinct.nonzero()[:, 0]
    if is_distinct.all():
        return Targets(stage, distinct)
    fewer = [
        Weights(
            torch.cat([each.values[:, :, distinct], each.usual.expand_as(each.values[:, :, :1])], dim=2), each.usual
        )
        for each in stage
    ]
    return Targets(fewer, distinct)
