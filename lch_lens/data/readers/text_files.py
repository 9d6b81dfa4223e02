"""One file of texts, or one table, read as lines or as rows. The file may be compressed, and may be in any encoding."""

from __future__ import annotations

import codecs
import io
import lzma
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from lch_lens.data.readers.delimited import NumberedLines, corpus_rows
from lch_lens.data.readers.header_line import LINES_SEARCHED, Header, find_header
from lch_lens.data.readers.json_tables import as_cells, items_in, parse_json
from lch_lens.data.readers.table_rows import Row
from lch_lens.errors import DataError

if TYPE_CHECKING:
    from pyarrow.parquet import ParquetFile

LONGEST_LINE = 2**26
"""In characters. A file without line breaks is refused before it fills the memory."""
LONGEST_ARRAY = 2**30
"""The most characters in a .json file that is one value, and so has to be read whole."""
TABLE_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet")
TEXT_SUFFIXES = (".txt", *TABLE_SUFFIXES)
DELIMITED_SUFFIXES = (".csv", ".tsv", ".txt")
"""The kinds of table in which every cell is a text, even a number or a list."""
_COMPRESSED_SUFFIXES = (".gz", ".bz2", ".zst", ".lz4", ".xz")
_PARQUET_ROWS_AT_ONCE = 256
_BYTE_ORDER_MARK = "\ufeff"
_ENCODING_REMEDY = 'Name its encoding with encoding= (--encoding), such as "cp1252" or "utf-16", or save it as UTF-8.'


def kind_of(path: Path) -> str:
    """Return a file's suffix in lower case, ignoring any for compression: ".jsonl" for "a.jsonl.gz"."""
    if path.suffix.lower() in _COMPRESSED_SUFFIXES:
        path = path.with_suffix("")
    return path.suffix.lower()


@dataclass(frozen=True)
class TextFile:
    """A file of texts or a table. Each method opens it afresh, and refuses what can't be read with a `DataError`."""

    path: Path
    name: str
    """How a message refers to the file. For one of a folder's files, this is its path within the folder."""
    encoding: str | None = None
    """Defaults to UTF-8."""

    def __post_init__(self) -> None:
        """Refuse an encoding that Python doesn't know, before any reading starts."""
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError:
            raise DataError(f'There is no encoding {self.encoding!r}. Give one such as "cp1252" or "utf-16".') from None

    def numbered_lines(self, longest: int = LONGEST_LINE, *, keep_line_endings: bool = False) -> NumberedLines:
        """Yield `(number, line)` for every line, counting from 1. Refuse a file that is damaged or wrongly encoded.

        Args:
            longest: A line with more characters is refused.
            keep_line_endings: Leave Windows and old Mac line breaks as they are, where the default makes "\\n" of them.
        """
        newline = "" if keep_line_endings else None
        compressed_or_plain = self._open_bytes()
        try:
            with io.TextIOWrapper(compressed_or_plain, self.encoding or "utf-8", newline=newline) as file:
                lines = iter(lambda: file.readline(longest + 1), "")
                for number, line in enumerate(lines, start=1):
                    if len(line) > longest:
                        raise DataError(f"Line {number} of {self.name} has over {longest:,} characters. Split it.")
                    if "\0" in line:  # UTF-16 looks like this when it is read as UTF-8.
                        raise DataError(f"Line {number} of {self.name} holds a NUL character. {_ENCODING_REMEDY}")
                    # Files that were joined have a byte order mark on later lines too.
                    yield number, line.removeprefix(_BYTE_ORDER_MARK)
        except UnicodeError:
            raise DataError(f"{self.name} isn't {self.encoding or 'UTF-8'} text. {_ENCODING_REMEDY}") from None
        except (OSError, EOFError, lzma.LZMAError) as error:
            raise DataError(f"{self.name} can't be read: {error}. Copy it again.") from error

    def _open_bytes(self) -> IO[bytes]:
        """Open the file as a stream of decompressed bytes. pyarrow knows every supported compression but xz."""
        import pyarrow

        if self.path.suffix.lower() == ".xz":
            return lzma.open(self.path)
        return pyarrow.input_stream(self.path)

    def named_lines(self) -> Iterator[tuple[str, str]]:
        """Yield each line that isn't blank, without its line break, and how a message refers to it."""
        for number, line in self.numbered_lines():
            if line.strip():
                yield line.removesuffix("\n"), f"line {number} of {self.name}"

    def rows(self, wanted: Sequence[str]) -> Iterator[Row]:
        """Yield the rows of a table of any kind. Only a .json file that is one value is held in memory.

        Args:
            wanted: The names that the input's column may have. They show which line of a CSV is its header, and how
                a JSON object holds its rows.
        """
        kind = kind_of(self.path)
        if not self.path.is_file():
            raise DataError(f"There is no table {str(self.path)!r}. Check the path.")
        if kind not in TEXT_SUFFIXES:
            raise DataError(f"{self.name} isn't a table. Give a file that ends in one of {', '.join(TABLE_SUFFIXES)}.")
        if kind == ".parquet":
            return self._parquet_rows()
        if kind in DELIMITED_SUFFIXES:
            return self._delimited_rows(wanted)
        return self._json_rows(wanted)

    @contextmanager
    def open_parquet(self) -> Iterator[ParquetFile]:
        """Open the file as Parquet. In the `with` block, an error of reading becomes a `DataError` that names it."""
        from pyarrow import ArrowException, parquet

        try:
            with parquet.ParquetFile(self.path) as file:
                yield file
        except (ArrowException, OSError) as error:
            raise DataError(f"{self.name} can't be read: {error}. Copy it again.") from error

    def _parquet_rows(self) -> Iterator[Row]:
        """Yield the rows of a Parquet file, holding only a few at a time."""
        with self.open_parquet() as file:
            batches = file.iter_batches(_PARQUET_ROWS_AT_ONCE)
            records = (record for batch in batches for record in batch.to_pylist())
            for number, record in enumerate(records, start=1):
                yield Row(record, f"row {number} of {self.name}")

    def json(self) -> Any:
        """Return the whole file, parsed as one JSON value."""
        content = io.StringIO()
        for _, line in self.numbered_lines(LONGEST_ARRAY):
            content.write(line)
            if content.tell() > LONGEST_ARRAY:
                raise DataError(f"{self.name} is one array of over {LONGEST_ARRAY:,} characters. Save it as .jsonl.")
        return parse_json(content.getvalue(), self.name)

    def _json_rows(self, wanted: Sequence[str]) -> Iterator[Row]:
        """Yield the rows of a file that is one JSON value, or that has a JSON value on each line."""
        if kind_of(self.path) == ".json" and self._is_one_json_value():
            for number, item in enumerate(items_in(self.json(), wanted), start=1):
                yield Row(as_cells(item), f"item {number} of {self.name}")
        else:
            for line, name in self.named_lines():
                yield Row(as_cells(parse_json(line, name)), name)

    def _is_one_json_value(self) -> bool:
        """Judge from its first two lines whether a .json file is one value. Many such files are really JSON Lines."""
        filled_lines = (line.strip() for _, line in self.numbered_lines(LONGEST_ARRAY) if line.strip())
        first_line = next(filled_lines, None)
        if first_line is None:
            return False
        if first_line.startswith("["):
            return True
        is_only_line = next(filled_lines, None) is None
        ends_a_value = first_line.endswith(("}", '"'))
        return is_only_line or not ends_a_value

    @property
    def _usual_delimiter(self) -> str:
        """The delimiter that the file's suffix suggests. Spreadsheets save a .txt file with tabs."""
        return "," if kind_of(self.path) == ".csv" else "\t"

    def header(self, wanted: Sequence[str]) -> Header | None:
        """Return the header of a CSV or TSV: the first line below any title that names a `wanted` column, or None."""
        first_lines = [line for _, line in islice(self.numbered_lines(), LINES_SEARCHED)]
        return find_header(first_lines, wanted, self._usual_delimiter)

    def table_start(self, wanted: Sequence[str]) -> tuple[int, str]:
        """Return how many lines of title lie above a CSV's or TSV's header, and the table's delimiter.

        If no line names a `wanted` column, the table is taken to start at the top, so that the refusal which follows
        can list its columns.
        """
        header = self.header(wanted)
        if header is None:
            return 0, self._usual_delimiter
        return header.line_number - 1, header.delimiter

    def _delimited_rows(self, wanted: Sequence[str]) -> Iterator[Row]:
        """Yield the rows of a CSV or TSV, skipping any title above its header."""
        n_title_lines, delimiter = self.table_start(wanted)
        return corpus_rows(lambda: islice(self.numbered_lines(), n_title_lines, None), delimiter, self.name)
