"""Corpora and small tables share one CSV parser, which takes very long cells and changes nothing in the process."""

import csv
import subprocess
import sys
import tracemalloc

import pytest

import lch_lens as lch
from lch_lens.data.readers.small_tables import read_table
from tests.data.test_sources import read, saved

BOOK = 'a "word", and\tmore\n' * 20_000
"""About three times the limit of Python's `csv`."""


@pytest.fixture
def low_field_limit():
    previous = csv.field_size_limit(10)
    yield 10
    csv.field_size_limit(previous)


def saved_book(folder, name="a.csv", delimiter=","):
    quoted = '"' + BOOK.replace('"', '""') + '"'
    return saved(folder, name, f"text{delimiter}label\n{quoted}{delimiter}1\nshort{delimiter}0\n")


def test_importing_and_using_lch_lens_leaves_the_csv_modules_limit_alone(tmp_path):
    program = (
        "import csv, sys\n"
        "limit = csv.field_size_limit()\n"
        "import lch_lens as lch\n"
        "from lch_lens.data.readers.small_tables import read_table\n"
        "assert lch.open_data(sys.argv[1]).length == len(read_table(sys.argv[1], ['text'], None).rows) == 2\n"
        "assert csv.field_size_limit() == limit\n"
    )
    subprocess.run([sys.executable, "-c", program, saved_book(tmp_path)], check=True)


def test_a_long_cell_loads_whatever_the_csv_modules_limit_is(tmp_path, low_field_limit):
    path = saved_book(tmp_path)
    examples = lch.open_data(path).read()
    assert next(examples).value == BOOK
    assert csv.field_size_limit() == low_field_limit  # Even while a file is half read.
    assert read_table(path, ["text"], None).filled_cells("text") == [BOOK, "short"]


def test_an_error_below_a_long_cell_names_its_line(tmp_path):
    path = saved_book(tmp_path)
    with path.open("a") as file:
        file.write('"Well," she said,1\n')
    message = f"line {BOOK.count(chr(10)) + 4} of a.csv can't be read"
    with pytest.raises(lch.DataError, match=message):
        lch.open_data(path)
    with pytest.raises(lch.DataError, match=message):
        read_table(path, ["text"], None)


@pytest.mark.parametrize(("name", "delimiter"), [("a.csv", ","), ("a.tsv", "\t")])
def test_a_corpus_is_streamed(tmp_path, name, delimiter):
    path = saved(tmp_path, name, f"text{delimiter}label\n" + f"{'a' * 4000}{delimiter}1\n" * 2000)
    lch.open_data(path)  # Whatever the first call imports isn't counted.
    tracemalloc.start()
    try:
        assert lch.open_data(path).length == 2000
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < path.stat().st_size / 8


@pytest.mark.parametrize(
    ("content", "rows"),
    [
        ('label, text\n1, " quoted"\n0,  bare\n', [(" quoted", 1), (" bare", 0)]),
        (",text\n0,a\n,text\n0,b\n", [("a", None), ("b", None)]),
        ("text,label,,\na,1,,\ntext,label\nb,0\n", [("a", 1), ("b", 0)]),
    ],
)
def test_corpora_and_small_tables_agree_on_spaced_and_repeated_headers(tmp_path, content, rows):
    path = saved(tmp_path, "a.csv", content)
    assert read(path) == rows
    assert read_table(path, ["text"], None).filled_cells("text") == [text for text, _ in rows]
