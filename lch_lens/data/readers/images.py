"""Image files, and folders of them."""

from __future__ import annotations

import io
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from PIL import Image, ImageOps

from lch_lens.data.example import Example, Source, digest
from lch_lens.data.readers.file_sources import warn_of_strays
from lch_lens.errors import DataError

SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".avif", ".tif", ".tiff", ".ppm", ".pgm")
_SYSTEM_FILES = ("__macosx", "thumbs.db", "desktop.ini")


def files_below(root: Path) -> list[Path]:
    """Return the visible files below a folder, relative to it and in order. Links are followed, but not in a circle."""

    def walk(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
        if (real := folder.resolve()) in above:
            return
        for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
            if not entry.name.startswith(".") and entry.name.lower() not in _SYSTEM_FILES:
                yield from (
                    walk(Path(entry), above | {real}) if os.path.isdir(entry) else [Path(entry).relative_to(root)]
                )

    return list(walk(root, frozenset(root.resolve().parents)))


def image_files(root: Path, files: Sequence[Path]) -> Source:
    """Return the images among some files below a folder. A subfolder's path is its images' label."""
    images = [file for file in files if file.suffix.lower() in SUFFIXES]
    warn_of_strays(root, [file for file in files if file.suffix.lower() not in SUFFIXES], "images")
    loose = [file for file in images if len(file.parts) == 1]
    if 0 < len(loose) < len(images):
        raise DataError(
            f"{root / loose[0]} has no class, while other images lie in class folders. Move it into one, or out."
        )
    examples = [Example(root / file, file.as_posix(), None if loose else file.parent.as_posix()) for file in images]

    def identity() -> str:
        return digest(Example(file.as_posix(), "", (root / file).stat().st_size) for file in images)

    return Source(lambda: iter(examples), len(examples), identity, at=examples.__getitem__)


def decoded(example: Example) -> Image.Image:
    """Return the image as a viewer shows it: upright, in RGB, and on white where it is transparent."""
    value = example.value
    try:
        if isinstance(value, Image.Image):
            return _as_shown(value)
        assert isinstance(value, bytes | Path)
        with Image.open(io.BytesIO(value) if isinstance(value, bytes) else value) as image:
            return _as_shown(image)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise DataError(f"The image {example.name} can't be read: {error}. Replace or remove it.") from error


def _as_shown(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):
        image = image.convert("I").point(lambda value: value / 257 + 0.5).convert("L")
    if image.mode in ("I", "F"):
        raise ValueError("its 32-bit pixels have no standard range")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
