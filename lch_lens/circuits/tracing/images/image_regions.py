"""Dividing an image into the regions that are its graph's token nodes.

A vision transformer hardly notices the loss of a patch, or of a square that holds part of an object. So a region is a
connected set of patches that the model itself sees as alike: Ward's clustering of the residual stream halfway through
the model. Such regions follow objects. They don't depend on the class that is explained.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from lch_lens.circuits.tracing.images.patch_swaps import PatchSwapper
from lch_lens.circuits.tracing.node_gradients import Node
from lch_lens.engine.forward import run
from lch_lens.engine.reads import Activation
from lch_lens.spans import Span
from lch_lens.tasks.pair_batch import PairBatch
from lch_lens.tasks.task_data import TaskData

_MOST_REGIONS = 5
_FEWEST_REGIONS = 2
_PLACES = ("top left", "top", "top right", "left", "centre", "right", "bottom left", "bottom", "bottom right")
"""The names of the ninths of an image, row by row."""


class Region(NamedTuple):
    """Some adjacent patches."""

    name: str
    """Such as "region at the top left". No other region of the image has it."""
    positions: Sequence[int]


def find_regions(data: TaskData, batch: PairBatch, size: int) -> list[Region]:
    """Return an image's regions for a graph of `size` units, without those that a counterfactual shares."""
    anatomy = data.units.anatomy
    swapper = PatchSwapper(data, batch)
    halfway = anatomy.locate(Span.blocks(len(anatomy.blocks) // 2)).start
    stream = run(anatomy, batch.prompts, {"stream": Activation(halfway)})["stream"].tensor[0, swapper.first_patch :]
    numbers = _cluster(stream, swapper.grid, count=min(max(size, _FEWEST_REGIONS), _MOST_REGIONS, len(stream)))
    regions = []
    for number, name in enumerate(_names(numbers)):
        positions = (swapper.first_patch + np.flatnonzero(numbers == number)).tolist()
        if swapper.would_change(positions):
            regions.append(Region(name, positions))
    return regions


def _cluster(stream: Float[Tensor, "patch d_model"], grid: Sequence[int], count: int) -> Int[np.ndarray, "row column"]:
    """Return the number of each patch's region, of `count` regions."""
    # These take a second to import, which a text's graph needn't wait for.
    from sklearn.cluster import AgglomerativeClustering
    from sklearn.feature_extraction.image import grid_to_graph

    if count == 1:
        return np.zeros(grid, dtype=int)
    # A few patches have vectors many times as long as the others, and would each become a region.
    directions = nn.functional.normalize(stream.float(), dim=-1).cpu().numpy()
    return AgglomerativeClustering(count, connectivity=grid_to_graph(*grid)).fit_predict(directions).reshape(grid)


def _names(numbers: Int[np.ndarray, "row column"]) -> list[str]:
    """Return a name for each region, after the ninth of the image that it covers most. Small regions choose first."""
    row_thirds, column_thirds = (3 * (2 * np.arange(length) + 1) // (2 * length) for length in numbers.shape)
    ninths = 3 * row_thirds[:, None] + column_thirds
    ninth_sizes = np.bincount(ninths.ravel(), minlength=len(_PLACES)).clip(min=1)
    names: dict[int, str] = {}
    for number in np.bincount(numbers.ravel()).argsort(kind="stable"):
        coverage = np.bincount(ninths[numbers == number], minlength=len(_PLACES)) / ninth_sizes
        best_first = (-coverage).argsort(kind="stable")
        options = [f"region at the {_PLACES[ninth]}" for ninth in best_first if coverage[ninth] > 0]
        unused = [name for name in options if name not in names.values()]
        names[number] = unused[0] if unused else f"{options[0]} ({len(names) + 1})"
    return [names[number] for number in sorted(names)]


def region_node(all_patches: Node, region: Region) -> Node:
    """Return a region's node, given that of the tokens at all positions. Only the region departs from its baseline."""
    is_inside = torch.zeros(len(all_patches.value), 1, dtype=torch.bool, device=all_patches.value.device)
    is_inside[list(region.positions)] = True
    return replace(
        all_patches,
        value=all_patches.value * is_inside,
        baseline=all_patches.baseline * is_inside,
        written=all_patches.written * is_inside,
    )
