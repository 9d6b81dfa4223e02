"""Small data for the tiny models."""

import numpy as np
from PIL import Image

from tests import zoo


def texts(count=200, seed=0):
    random = np.random.default_rng(seed)
    return [" ".join(random.choice(zoo.WORDS, random.integers(3, 12))) for _ in range(count)]


def image_folder(root, count=40, seed=0):
    """Noisy images in two class folders, one reddish and one bluish."""
    random = np.random.default_rng(seed)
    for name, colour in (("red", (120, 0, 0)), ("blue", (0, 0, 120))):
        (root / name).mkdir(parents=True)
        for index in range(count // 2):
            Image.fromarray((random.integers(0, 130, (8, 8, 3)) + colour).astype("uint8")).save(
                root / name / f"{index}.png"
            )
    return root
