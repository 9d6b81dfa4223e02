"""Finding the files of a folder or a glob pattern, and choosing the ones that are the data."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from lch_lens.calls import warn
from lch_lens.data.readers.text_files import TEXT_SUFFIXES, TextFile, kind_of
from lch_lens.errors import DataError

_SYSTEM_FILES = ("__macosx", "thumbs.db", "desktop.ini")
_SPLIT_NAME = re.compile(r"(?<![a-z])(train|test|validation|valid|val|dev)(?![a-z])")
_N_STRAYS_SHOWN = 3


class Listing(NamedTuple):
    """The files of a folder or a pattern."""

    root: Path
    """The folder; or for a pattern, the last folder before its first wildcard."""
    files: list[Path]
    """Relative to `root`, and sorted by path."""


def list_files(path: Path) -> Listing | None:
    """Return the files below a folder, or the files that a pattern matches. None if it matches none, or is neither."""
    if path.is_dir():
        # The folders above count as visited, so that a link to one of them doesn't bring in the data's neighbours.
        files = _visible_files(path, visited=frozenset(path.resolve().parents))
        return Listing(path, [file.relative_to(path) for file in files])
    if not _has_wildcard(path):
        return None
    root = next(parent for parent in path.parents if not _has_wildcard(parent))
    files_matched = _matching_files(root, str(path.relative_to(root)))
    return Listing(root, files_matched) if files_matched else None


def _has_wildcard(path: Path) -> bool:
    """Return whether a path is a pattern. Brackets don't count, lest a mistyped "p[1].csv" be read as "p1.csv"."""
    return "*" in str(path) or "?" in str(path)


def _visible_files(folder: Path, visited: frozenset[Path]) -> Iterator[Path]:
    """Yield the files below a folder in order, without hidden files and the operating system's own.

    Links are followed, but not back to a folder in `visited`, which would go on for ever.
    """
    real_folder = folder.resolve()
    if real_folder in visited:
        return
    for name in sorted(os.listdir(folder)):
        if name.startswith(".") or name.lower() in _SYSTEM_FILES:
            continue
        entry = folder / name
        if os.path.isdir(entry):
            yield from _visible_files(entry, visited | {real_folder})
        else:
            yield entry


def _matching_files(root: Path, pattern: str) -> list[Path]:
    """Return the files that match a pattern, relative to `root` and sorted.

    A file that links lead to by several paths is listed once, under the path with the fewest folders.
    """
    matches = [Path(match) for match in glob.glob(pattern, root_dir=root, recursive=True)]
    deepest_first = sorted(matches, key=lambda match: -len(match.parts))
    by_real_path = {(root / match).resolve(): match for match in deepest_first}
    files = [match for real_path, match in by_real_path.items() if real_path.is_file()]
    return sorted(files, key=lambda file: file.parts)


def choose_shards(listing: Listing, split: str | None, encoding: str | None) -> list[TextFile]:
    """Return the listed files that are the data: all with one suffix and, if they have splits, of one split."""
    kind = _kind_of_shards(listing)
    strays = [file for file in listing.files if kind_of(file) != kind]
    warn_of_strays(listing.root, strays, f"{kind} files")
    shards = [file for file in listing.files if kind_of(file) == kind]
    shards = _shards_of_split(listing.root, shards, split)
    return [TextFile(listing.root / shard, shard.as_posix(), encoding) for shard in shards]


def _kind_of_shards(listing: Listing) -> str:
    """Return the suffix of the one kind of data among the files. Beside tables, a .txt file is taken for a note."""
    root = listing.root
    kinds = {kind_of(file) for file in listing.files} & set(TEXT_SUFFIXES)
    if not kinds:
        raise DataError(f"{root} holds no images, and no files of {', '.join(TEXT_SUFFIXES)}. Check the path.")
    if kinds != {".txt"}:
        kinds.discard(".txt")
    if len(kinds) > 1:
        raise DataError(
            f"{root} holds {' and '.join(sorted(kinds))} files. Choose one kind with a pattern, as in "
            f"'{root}/*{min(kinds)}'."
        )
    return kinds.pop()


def _shards_of_split(root: Path, shards: list[Path], split: str | None) -> list[Path]:
    """Return the data files whose paths name `split`, such as "train". With None return all, but refuse a mix."""
    named_splits = {}
    for shard in shards:
        match = _SPLIT_NAME.search(shard.as_posix().lower())
        if match:
            named_splits[shard] = match[0]
    splits = sorted(set(named_splits.values()))
    if split in splits:
        return [shard for shard, shard_split in named_splits.items() if shard_split == split]
    # Among many books, two titles may hold "train" and "test" by chance.
    are_most_named = 2 * len(named_splits) > len(shards)
    if split is not None or (len(splits) > 1 and are_most_named):
        raise DataError(
            f"The files of {root} have the splits {splits}. Choose one with split= (--split), or a pattern."
        )
    return shards


def warn_of_strays(root: Path, strays: Sequence[Path], data_kind: str) -> None:
    """Warn of any `strays`: a folder's files that are left out since they aren't of `data_kind`, such as "images"."""
    if strays:
        names = [path.as_posix() for path in strays[:_N_STRAYS_SHOWN]]
        warn(f"Files in {root} that aren't {data_kind} are left out: {len(strays)}, such as {names}.")
