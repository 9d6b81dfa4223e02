"""Image files, and folders of them."""

from __future__ import annotations

import io
import os
import warnings
from pathlib import Path

from PIL import Image, ImageOps

from lch_lens.data.example import Example, Source, digest
from lch_lens.errors import DataError

SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".avif", ".tif", ".tiff", ".ppm", ".pgm")
_SYSTEM_FILES = ("__macosx", "thumbs.db", "desktop.ini")


def image_folder(root: Path) -> Source:
    """Return the images below a folder, in the order of their paths. A subfolder's path is its images' label."""

    def visible(names: list[str]) -> list[str]:
        return [name for name in names if not name.startswith(".") and name.lower() not in _SYSTEM_FILES]

    def fail(error: OSError) -> None:
        raise error

    files = []
    for folder, subfolders, names in os.walk(root, onerror=fail, followlinks=True):
        subfolders[:] = visible(subfolders)
        files += [Path(folder, name).relative_to(root) for name in visible(names)]
    files.sort(key=lambda file: file.parts)
    images = [file for file in files if file.suffix.lower() in SUFFIXES]
    if not images:
        raise DataError(f"The folder {root} holds no images ({', '.join(SUFFIXES)}). For texts, name the file itself.")
    if strays := [file.as_posix() for file in files if file.suffix.lower() not in SUFFIXES]:
        warnings.warn(
            f"Files in {root} that aren't images are left out: {len(strays)}, such as {strays[:3]}.", stacklevel=2
        )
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
