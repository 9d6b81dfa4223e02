"""The examples in one or more files of texts, or tables, of one kind."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from lch_lens.calls import warn
from lch_lens.data.example import Example, Source, digest
from lch_lens.data.readers.label_cells import LabelTally, typed_label
from lch_lens.data.readers.records import RecordOptions, example_from_record
from lch_lens.data.readers.text_files import DELIMITED_SUFFIXES, TextFile, kind_of
from lch_lens.errors import DataError


def file_source(files: Sequence[TextFile], options: RecordOptions) -> Source:
    """Return a source that streams the examples of files of one kind, in order.

    All kinds but Parquet are read through once now, to count the examples and to meet a bad line before any work.
    """
    is_plain_text = _is_plain_text(files, options)
    read_file = _examples_in_lines if is_plain_text else partial(_examples_in_rows, options=options)
    read = partial(_examples_in_files, files, read_file)
    if kind_of(files[0].path) == ".parquet":
        length = sum(map(_count_parquet_rows, files))
        return Source(read, length, lambda: digest(read()), _shared_class_names(files, options))
    if is_plain_text and _starts_like_table(files[0], options):
        warn(
            f"{files[0].name} is read as one text a line. It starts like a table, but its lines don't all fit the "
            "header. If it is one, name its column with column= (--column) to find the line that doesn't."
        )
    tally = LabelTally()
    for example in read():
        tally.add(example)
    tally.check()
    return Source(read, tally.n_examples, lambda: digest(read()))


def _is_plain_text(files: Sequence[TextFile], options: RecordOptions) -> bool:
    """Return whether files hold one text a line: they are .txt, no column was named, and not all are tables."""
    if kind_of(files[0].path) != ".txt" or options.names_a_column:
        return False
    return not all(_is_table(file, options) for file in files)


def _starts_like_table(file: TextFile, options: RecordOptions) -> bool:
    """Return whether a .txt file may be a table: it has a header of several columns, and its delimiter below that."""
    header = file.header(options.input_names)
    if header is None or header.n_cells < 2:
        return False
    lines_below = (line for number, line in file.numbered_lines() if number > header.line_number and line.strip())
    return header.delimiter in next(lines_below, "")


def _is_table(file: TextFile, options: RecordOptions) -> bool:
    """Return whether a .txt file has a header that every line fits, as a table that a spreadsheet saved as text has."""
    if not _starts_like_table(file, options):
        return False
    try:
        n_rows = sum(1 for _ in file.rows(options.input_names))
    except DataError:
        return False
    return n_rows > 0


def _examples_in_files(
    files: Sequence[TextFile], read_file: Callable[[TextFile], Iterator[Example]]
) -> Iterator[Example]:
    """Yield the examples that `read_file` finds in each file. Refuse data in which only some examples have a label."""
    first = None
    for file in files:
        for example in read_file(file):
            first = first or example
            if (first.label is None) != (example.label is None):
                raise DataError(f"Of {first.name} and {example.name}, only one has a label. Label all, or none.")
            yield example


def _examples_in_lines(file: TextFile) -> Iterator[Example]:
    """Yield each line that isn't blank as a text. If the file lies in a subfolder of the data, that is its label."""
    subfolder, _, _ = file.name.rpartition("/")
    for line, name in file.named_lines():
        yield Example(line, name, subfolder or None)


def _examples_in_rows(file: TextFile, options: RecordOptions) -> Iterator[Example]:
    """Yield the example in each row of a table. The first row decides which columns hold the input and the label."""
    is_delimited = kind_of(file.path) in DELIMITED_SUFFIXES
    columns = None
    for record, name in file.rows(options.input_names):
        columns = columns or options.choose_columns(record, file.name)
        if not is_delimited and columns.label is None:
            # Each row of JSON has its own keys, so a label may first appear further down.
            late_label = options.choose_columns(record, name).label
            if late_label:
                raise DataError(
                    f"There is a {late_label!r} on {name}, but not on the first line. Label every line, or none."
                )
        if is_delimited and columns.label is not None:
            record[columns.label] = typed_label(record[columns.label])
        yield example_from_record(record, columns, name, allow_empty=options.allow_empty)


def _count_parquet_rows(file: TextFile) -> int:
    """Return the number of rows in a Parquet file, from its metadata alone."""
    with file.open_parquet() as parquet:
        return parquet.metadata.num_rows


def _shared_class_names(files: Sequence[TextFile], options: RecordOptions) -> list[str] | None:
    """Return the names of Parquet files' integer labels. Refuse files in which one number means different classes."""
    first_names, *other_names = (_class_names(file, options) for file in files)
    if any(names != first_names for names in other_names):
        raise DataError(f"The files beside {files[0].name} number their classes differently. Read them apart.")
    return first_names


def _class_names(file: TextFile, options: RecordOptions) -> list[str] | None:
    """Return the names that the `datasets` library saved for a Parquet file's integer labels, or None."""
    import datasets

    with file.open_parquet() as parquet:
        schema = parquet.schema_arrow
    features = datasets.Features.from_arrow_schema(schema)
    label_column = options.choose_columns(features, file.name).label
    return getattr(features.get(label_column), "names", None)
