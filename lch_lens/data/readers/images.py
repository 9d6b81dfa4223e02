"""Folders of image files as examples, and decoding an image as a viewer would show it."""

from __future__ import annotations

import io
from pathlib import Path

from PIL import Image, ImageOps

from lch_lens.data.example import Example, Source, digest
from lch_lens.data.readers.folder_listing import Listing, warn_of_strays
from lch_lens.errors import DataError

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".avif", ".tif", ".tiff", ".ppm", ".pgm")
_16_BIT_PER_8_BIT = 257
"""65,535 / 255: the ratio of white in 16 bits to white in 8 bits."""


def is_image_file(path: Path) -> bool:
    """Return whether a path has the suffix of an image. The file isn't opened."""
    return path.suffix.lower() in IMAGE_SUFFIXES


def image_source(listing: Listing) -> Source:
    """Return the images among the listed files, undecoded. An image in a subfolder has that as its label."""
    root = listing.root
    images = [file for file in listing.files if is_image_file(file)]
    warn_of_strays(root, [file for file in listing.files if not is_image_file(file)], "images")
    unlabelled = [file for file in images if len(file.parts) == 1]
    if 0 < len(unlabelled) < len(images):
        raise DataError(
            f"{root / unlabelled[0]} has no class, while other images lie in class folders. Move it into one, or out."
        )
    examples = []
    for file in images:
        label = None if unlabelled else file.parent.as_posix()
        examples.append(Example(root / file, file.as_posix(), label))

    def digest_names_and_sizes() -> str:
        """Return a hash of the files' paths and sizes, by which a resumed job knows its data without reading it."""
        return digest(Example(file.as_posix(), name="", label=(root / file).stat().st_size) for file in images)

    return Source(lambda: iter(examples), len(examples), digest_names_and_sizes, example_at=examples.__getitem__)


def decode_image(example: Example) -> Image.Image:
    """Return an example's image, from a file, bytes or an object, as a viewer shows it. Refuse a corrupt one."""
    value = example.value
    try:
        if isinstance(value, Image.Image):
            return _as_viewer_shows(value)
        assert isinstance(value, bytes | Path)
        file = io.BytesIO(value) if isinstance(value, bytes) else value
        with Image.open(file) as image:
            return _as_viewer_shows(image)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise DataError(f"The image {example.name} can't be read: {error}. Replace or remove it.") from error


def _as_viewer_shows(image: Image.Image) -> Image.Image:
    """Return an image upright by its EXIF tag, in 8-bit RGB, and on white where it is transparent."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):
        # Pillow's own conversion would clip 16-bit greys at 255. Adding a half rounds to the nearest level.
        image = image.convert("I").point(lambda value: value / _16_BIT_PER_8_BIT + 0.5).convert("L")
    if image.mode in ("I", "F"):
        raise ValueError("its 32-bit pixels have no standard range")
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")
