"""`PatchSwapper`: replacing the pixels of some of an image's patches by another image's.

A mean embedding is no patch, so a region is measured on real inputs. The other image is the counterfactual if there is
one, and else a made-up image, which brings no object of its own. Its number takes the place of a token's id.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from lch_lens.models.pretrained.preprocessing import patch_size_of
from lch_lens.reference.made_up_images import image_numbers, made_up_image
from lch_lens.tasks.displayed_example import patch_grid
from lch_lens.tasks.pair_batch import PairBatch
from lch_lens.tasks.task_data import TaskData


class PatchSwapper:
    """Makes versions of a graph's image.

    Attributes:
        grid: How many patches the image has down and across.
        first_patch: The position of the first of them. Before it are any class token and registers.
    """

    def __init__(self, data: TaskData, batch: PairBatch) -> None:
        grid = patch_grid(data, batch.pairs[0])
        assert grid is not None
        self.grid = grid
        self.first_patch = data.n_positions - math.prod(grid)
        self._pixels = batch.prompts.input[0]
        self._patch_size = patch_size_of(data.units.anatomy.model) or self._pixels.shape[1] // grid[0]
        self._counterfactual = None if batch.counterfactuals is None else batch.counterfactuals.input[0]
        self._made_up: dict[int, Tensor] = {}

    def other_images(self, seed: int) -> Sequence[int]:
        """Return the numbers of the images that each region is swapped with."""
        return image_numbers(seed) if self._counterfactual is None else [0]

    def name(self, number: int) -> str:
        """Return what `Graph.swaps` calls the other image with some number."""
        return f"made-up image {number}" if self._counterfactual is None else "the counterfactual"

    def would_change(self, positions: Sequence[int]) -> bool:
        """Return whether swapping some patches changes any pixel. It doesn't where the counterfactual is the same."""
        return self._counterfactual is None or not torch.equal(self.swapped(dict.fromkeys(positions, 0)), self._pixels)

    def swapped(self, swaps: Mapping[int, int]) -> Float[Tensor, "channel height width"]:
        """Return the image with some patches replaced. `swaps` has, by position, the number of the other image."""
        pixels = self._pixels.clone()
        side = self._patch_size
        for position, number in swaps.items():
            row, column = divmod(position - self.first_patch, self.grid[1])
            patch = (..., slice(row * side, (row + 1) * side), slice(column * side, (column + 1) * side))
            pixels[patch] = self._other_image(number)[patch]
        return pixels

    def _other_image(self, number: int) -> Float[Tensor, "channel height width"]:
        """Return the counterfactual if there is one, and else the made-up image with some number."""
        if self._counterfactual is not None:
            return self._counterfactual
        if number not in self._made_up:
            self._made_up[number] = made_up_image(self._pixels, number)
        return self._made_up[number]
