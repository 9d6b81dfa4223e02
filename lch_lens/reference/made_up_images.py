"""Images that show nothing, for an image's graph: they are its default reference, and they replace its regions.

Each is a heap of discs of random colours and of all sizes. This is the *dead leaves* model of natural images, which has
edges, flat areas and detail as a photo has, but no object. An image's own patches won't do as its reference: their mean
keeps whatever a unit sees in much of the image, so removing the unit would leave the class as it was.
"""

from __future__ import annotations

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

N_IMAGES = 4
"""How many a graph uses. Each costs a pass for the reference, and one for each region."""
_N_DISCS = 400
_LARGEST_RADIUS = 0.35
"""As a share of the image's longer side. The radius of the nth disc is this divided by the root of n."""
_BRIGHTNESS_SPREAD = 0.45
_COLOUR_SPREAD = 0.15
"""Standard deviations among the discs, and of the whole image's tint, where a channel runs from -1 to 1."""


def image_numbers(seed: int) -> range:
    """Return the numbers of the made-up images that go with a seed. No two seeds share one."""
    return range(seed * N_IMAGES, (seed + 1) * N_IMAGES)


def made_up_image(like: Float[Tensor, "channel height width"], number: int) -> Float[Tensor, "channel height width"]:
    """Return the made-up image with some number, in the shape, range, dtype and device of a model's pixel input."""
    n_channels, height, width = like.shape
    random = np.random.default_rng(number)
    centres = random.random((_N_DISCS, 2)) * (height, width)
    radii = _LARGEST_RADIUS * max(height, width) / np.sqrt(np.arange(1, _N_DISCS + 1))
    tint = random.normal(0, _COLOUR_SPREAD, n_channels)
    brightnesses = random.normal(0, _BRIGHTNESS_SPREAD, (_N_DISCS, 1))
    colours = (tint + brightnesses + random.normal(0, _COLOUR_SPREAD, (_N_DISCS, n_channels))).clip(-1, 1)

    rows, columns = np.ogrid[:height, :width]
    image = np.zeros((height, width, n_channels))
    for (row, column), radius, colour in zip(centres, radii, colours, strict=True):
        image[(rows - row) ** 2 + (columns - column) ** 2 < radius**2] = colour

    # The processor's normalisation may be unknown, so the input's own darkest and brightest values give the range.
    lowest, highest = like.cpu().double().flatten(1).aminmax(dim=1)
    half_range = ((highest - lowest) / 2).where(highest > lowest, 1)
    return ((lowest + highest) / 2 + half_range * torch.from_numpy(image)).permute(2, 0, 1).contiguous().to(like)
