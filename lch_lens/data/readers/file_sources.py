"""The examples in one file of texts, or in a folder or a pattern of such files."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from lch_lens.calls import warn
from lch_lens.data.example import Example, Source, digest
from lch_lens.data.readers.records import Fields, from_record
from lch_lens.data.readers.text_files import SUFFIXES, TextFile, kind_of
from lch_lens.errors import DataError

_NUMBER = re.compile(r"0|-?[1-9]\d*|-?(0|[1-9]\d*)\.\d+([eE][-+]?\d+)?|-?\d[eE][-+]\d\d")
_MISSING = re.compile(r"#?n/?a|<na>|-?nan|null|none|-+|\?|#[a-z/0]+[!?]|", re.IGNORECASE)
_SPLIT = re.compile(r"(?<![a-z])(train|test|validation|valid|val|dev)(?![a-z])")


def files_among(root: Path, paths: Sequence[Path], split: str | None, encoding: str | None) -> list[TextFile]:
    """Return the shards among some files below `root`. Where there are tables, a .txt file is taken for a note."""
    kinds = {kind_of(path) for path in paths} & set(SUFFIXES)
    kinds = kinds - {".txt"} or kinds
    if len(kinds) != 1:
        raise DataError(
            f"{root} holds {' and '.join(sorted(kinds))} files. Choose one kind with a pattern, as in "
            f"'{root}/*{min(kinds)}'."
            if kinds
            else f"{root} holds no images, and no files of {', '.join(SUFFIXES)}. Check the path."
        )
    warn_of_strays(root, [path for path in paths if kind_of(path) not in kinds], min(kinds) + " files")
    splits = {path: _SPLIT.findall(path.as_posix().lower())[:1] for path in paths if kind_of(path) in kinds}
    found = sorted({name for names in splits.values() for name in names})
    is_mixed = len(found) > 1 and 2 * sum(map(len, splits.values())) > len(splits)  # Not two titles among many books.
    if split not in found and (split is not None or is_mixed):
        raise DataError(f"The files of {root} have the splits {found}. Choose one with split= (--split), or a pattern.")
    chosen = (path for path, names in splits.items() if split is None or names == [split])
    return [TextFile(root / path, path.as_posix(), encoding) for path in chosen]


def warn_of_strays(root: Path, strays: Sequence[Path], what: str) -> None:
    """Point out the files that are left out."""
    if strays:
        names = [path.as_posix() for path in strays[:3]]
        warn(f"Files in {root} that aren't {what} are left out: {len(strays)}, such as {names}.")


def file_source(files: Sequence[TextFile], fields: Fields) -> Source:
    """Return the files' examples, in order. Text is read through now, so that a bad line is met before any work."""
    kind = kind_of(files[0].path)
    is_lines = kind == ".txt" and fields == Fields() and not all(_is_table(file, fields) for file in files)

    def read() -> Iterator[Example]:
        first = None
        for example in (each for file in files for each in (_lines(file) if is_lines else _rows(file, fields))):
            first = first or example
            if (first.label is None) != (example.label is None):
                raise DataError(f"Of {first.name} and {example.name}, only one has a label. Label all, or none.")
            yield example

    if kind == ".parquet":
        length = sum(file.parquet(lambda opened: opened.metadata.num_rows) for file in files)
        classes, *others = (_classes(file, fields) for file in files)
        if any(other != classes for other in others):
            raise DataError(f"The files beside {files[0].name} number their classes differently. Read them apart.")
        return Source(read, length, lambda: digest(read()), classes)
    if is_lines and _starts_like_table(files[0], fields):
        warn(
            f"{files[0].name} is read as one text a line. It starts like a table, but its lines don't all fit the "
            "header. If it is one, name its column with column= (--column) to find the line that doesn't."
        )
    return Source(read, _count(read()), lambda: digest(read()))


def _starts_like_table(file: TextFile, fields: Fields) -> bool:
    """Return whether a file has a header of several columns, whose delimiter is in the next line too."""
    start, mark, cells = file.header(fields.wanted) or (0, "", [])
    below = (line for number, line in file.numbered_lines() if number > start and line.strip())
    return len(cells) > 1 and mark in next(below, "")


def _is_table(file: TextFile, fields: Fields) -> bool:
    """Return whether every line of a .txt file fits its header, as in what a spreadsheet saves as text."""
    if not _starts_like_table(file, fields):
        return False
    try:
        return sum(1 for _ in file.rows(fields.wanted)) > 0
    except DataError:
        return False


def _lines(file: TextFile) -> Iterator[Example]:
    """As for images, a file's subfolder is its label."""
    return (Example(line, name, file.name.rpartition("/")[0] or None) for line, name in file.lines())


def _rows(file: TextFile, fields: Fields) -> Iterator[Example]:
    columns, is_typed = None, kind_of(file.path) not in (".csv", ".tsv", ".txt")
    for record, name in file.rows(fields.wanted):
        columns = columns or fields.among(record, file.name)
        if is_typed and columns[1] is None and (late := fields.among(record, name)[1]):
            raise DataError(f"There is a {late!r} on {name}, but not on the first line. Label every line, or none.")
        example = from_record(record, columns, name, fields)
        yield example if is_typed else replace(example, label=_typed(example.label))


def _classes(file: TextFile, fields: Fields) -> list[str] | None:
    """Return the names that `datasets` saved for a Parquet file's labels."""
    import datasets

    features = datasets.Features.from_arrow_schema(file.parquet(lambda opened: opened.schema_arrow))
    return getattr(features.get(fields.among(features, file.name)[1]), "names", None)


def _typed(label: str | None) -> Any:
    """Return a cell's label as JSON would give it. "007" stays a name."""
    if label is None:
        return None
    label = label.strip()
    return json.loads(label.lower()) if _NUMBER.fullmatch(label) or label.lower() in ("true", "false") else label


def _count(examples: Iterable[Example]) -> int:
    """Count the examples. Speak up about labels that are meant as numbers, since one name makes names of them all."""
    count = 0
    n_numbers = 0
    has_fractions = False
    firsts: dict[str, Example] = {}
    for count, example in enumerate(examples, start=1):  # noqa: B007
        if isinstance(label := example.label, str):
            kind = "missing" if _MISSING.fullmatch(label) else "comma" if re.fullmatch(r"-?\d+,\d+", label) else "name"
            firsts.setdefault(kind, example)
        else:
            n_numbers += label is not None
            has_fractions |= isinstance(label, float) and not label.is_integer()
    if n_numbers and "missing" in firsts and "name" not in firsts:
        raise DataError(
            f"The label of {firsts['missing'].name} is missing: it is {firsts['missing'].label!r}, among numbers. "
            "Fill it in, or remove the row."
        )
    odd = firsts.get("name") or firsts.get("comma")
    if odd is None or ("name" in firsts and 2 * n_numbers < count):
        return count
    if has_fractions or "name" not in firsts:
        raise DataError(
            f"The label of {odd.name} is {odd.label!r}, which isn't a number, though the labels look like "
            "measurements. Correct it; a decimal takes a point. If they are classes, give each a name with a letter."
        )
    warn(
        f"The label of {odd.name} is {odd.label!r}, which isn't a number, so all labels are taken as the names of "
        "classes. If it is a slip, correct it."
    )
    return count
