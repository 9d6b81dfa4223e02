"""Shards, compression, titles and encodings; and tables that survive every format."""

import bz2
import csv
import gzip
import json
import lzma
import random

import pandas as pd
import pytest
from PIL import Image

import lch_lens as lch
from lch_lens.data.readers import text_files
from tests.data.test_sources import CLEAN, FRAME, JSONL, ROWS, read, saved

A = [("a", 1)]


@pytest.mark.parametrize(
    ("name", "content", "rows"),
    [
        ("glue.tsv", 'sentence\tlabel\n"Well," she said.\t1\n"open\t0\n', [('"Well," she said.', 1), ('"open', 0)]),
        ("joined.csv", "text,label\na,1\n\ufefftext,label\nb,0\n", [("a", 1), ("b", 0)]),
        ("one.csv", "text\na; b\ntext\nc|d\n", [("a; b", None), ("text", None), ("c|d", None)]),
        ("spaced.csv", 'label, text\n1, "hello, you"\n0, bye\n', [("hello, you", 1), ("bye", 0)]),
        ("title.csv", "My data,\n\ntext,label\na,1\n", A),
        ("long-title.csv", "Reviews, 2024\n\ntext;label\na;1\n", A),
        ("close-title.csv", "Reviews\ntext,label\na,1\n", A),
        ("named-title.csv", "Text,\ntext,label\na,1\n", A),
        ("far-title.tsv", "Prompt\t\n\t\nlabel\tsentence\n1\ta\n", A),
        ("index.csv", ",text\n0,text\n1,a\n", [("text", None), ("a", None)]),
        ("sep.csv", "sep=;\ntext;label\na;1\n", A),
        ("commas.tsv", "text\tlabel\tsource, year, page\na\t1\tb, c, d\n", A),
        ("pipes.csv", "text|label\na|1\n", A),
        ("mac.csv", "text,label\ra,1\r", A),
        ("padded.csv", "text,label\na,1,,,\n", A),
        ("quotes.csv", 'text,label\n"""",1\n",",0\n"\nb",1\n', [('"', 1), (",", 0), ("\nb", 1)]),
        ("names.csv", "text,label\na,NA\nb,EU\nc,1\n", [("a", "NA"), ("b", "EU"), ("c", 1)]),
        ("scientific.csv", "text,label\na,1E+00\n", A),
        ("array.json", FRAME.to_json(orient="records", indent=1), ROWS),
        ("lines.json", JSONL, ROWS),
        ("columns.json", json.dumps(FRAME.to_dict("list")), ROWS),
        ("split.json", FRAME.to_json(orient="split"), ROWS),
        ("index.json", FRAME.to_json(orient="index"), ROWS),
        ("wrapped.json", FRAME.to_json(orient="table"), ROWS),
        ("indented.json", FRAME.to_json(orient="table", indent=1), ROWS),
        ("object.json", json.dumps({"text": "a", "label": 1}, indent=1), A),
        ("beside.json", json.dumps({"Text": "a", "label": 1, "data": [{"text": "b"}]}), A),
        ("word.json", json.dumps("data"), [("data", None)]),
        ("a.jsonl.gz", gzip.compress(JSONL.encode()), ROWS),
        ("a.csv.bz2", bz2.compress(CLEAN.encode()), ROWS),
        ("a.txt.xz", lzma.compress(b"a\nb"), [("a", None), ("b", None)]),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_files_as_people_save_them(tmp_path, name, content, rows):
    assert read(saved(tmp_path, name, content)) == rows


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.tsv", 'sentence\tlabel\n"It was good\t1\nbad\t0\nvery good"\t1\n', "Lines 2 to 4 of a.tsv are ambiguous"),
        ("a.csv", "text,label\na,1\nb,NA\nc,0\nd,#N/A\n", "line 3 of a.csv is missing"),
        ("a.csv", 'Title\n\ntext,label\n"a\n\nb",1\n\n,\nc,nan\n', "line 9 of a.csv is missing"),
        ("a.csv", 'text,label\na,1\n"b\nc",0\n"Hello," he said.,1\n', "line 5 of a.csv can't be read"),
        ("a.csv", 'text\na\n"open\nb\n', "line 3 of a.csv can't be read"),
        ("a.csv", 'text,"a, b"\nno, quotes,1\n', "3 cells on line 2"),
        ("a.csv", "question,kind\nwhy,text\nhow,image\n", "Which column"),
        ("a.csv", "text\ncafé".encode("cp1252"), "encoding="),
        ("a.txt", "a cat".encode("utf-16"), "encoding="),
        ("a.jsonl", '{"text": "a"}\n{"text": "cut \\ud83d"}\n', "line 2 of a.jsonl holds half a character"),
        ("a.jsonl", '{"text": [[1, 2], [3]]}\n', "line 1 of a.jsonl is ragged"),
        ("a.jsonl", '{"text": "a", "b": ' + "[" * 200 + "]" * 200 + "}", "nested more than 100"),
        ("chat.json", json.dumps({"data": [{"role": "user", "content": "a"}]}), "Which column"),
        ("several.json", '{"data": [{"text": "a"}]}\n' * 2, "Which column"),
        ("a.json", "[" * 100_000, "nested more than 100"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-20], "can't be read"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 and "\n" not in value else "",
)
def test_what_would_be_misread_is_refused(tmp_path, name, content, message):
    with pytest.raises(lch.DataError, match=message):
        lch.open_data(saved(tmp_path, name, content))


def test_a_name_among_whole_numbers_is_pointed_out(tmp_path):
    with pytest.warns(UserWarning, match="line 3 of a.csv .* isn't a number"):
        lch.open_data(saved(tmp_path, "a.csv", "text,label\na,0\nb,about 1\nc,1\n"))


@pytest.mark.parametrize("content", ["text,label\na,0.5\nb,about 1\nc,1\n", "text;label\na;0\nb;0,5\nc;1,5\n"])
def test_measurements_are_never_taken_as_classes(tmp_path, content):
    with pytest.raises(lch.DataError, match="line 3 of a.csv .* isn't a number"):
        lch.open_data(saved(tmp_path, "a.csv", content))


def test_a_text_file_is_a_table_if_every_line_fits_its_header(tmp_path):
    assert read(saved(tmp_path, "a.txt", "text\tlabel\na\t1\n")) == A
    with pytest.warns(UserWarning, match="starts like a table.*column="):
        assert len(read(saved(tmp_path, "a.txt", "Text, he said\nYes, I said\nNo\n"))) == 3


def test_a_line_past_the_limit_is_refused(tmp_path):
    with pytest.raises(lch.DataError, match="Line 2 of a.txt.gz has over"):
        lch.open_data(saved(tmp_path, "a.txt.gz", gzip.compress(b"a\n" + b"b" * (text_files.LONGEST_LINE + 1), 1)))


def test_an_encoding_is_passed_straight_through(tmp_path):
    assert read(saved(tmp_path, "a.csv", "text,label\r\ncafé,1\r\n".encode("cp1252")), encoding="cp1252") == [
        ("café", 1)
    ]
    path = saved(tmp_path, "a.txt", "text\tlabel\r\ncafé\t1\r\n".encode("utf-16"))
    assert read(path, encoding="utf-16", column="text") == [("café", 1)]
    with pytest.raises(lch.DataError, match="no encoding 'klingon'"):
        read(path, encoding="klingon")


def test_folders_and_patterns_of_shards(tmp_path):
    for name, part in {"train-0": FRAME[:1], "train-1": FRAME[1:], "test-0": FRAME[:2]}.items():
        part.to_parquet(tmp_path / f"{name}.parquet")
    assert read(tmp_path / "train-*.parquet") == read(tmp_path, split="train") == ROWS
    assert lch.open_data(str(tmp_path / "*-0.parquet"), split="test").length == 2
    with pytest.raises(lch.DataError, match=r"splits \['test', 'train'\]"):
        read(tmp_path)
    saved(tmp_path, "b.csv", CLEAN)
    with pytest.raises(lch.DataError, match=".csv and .parquet"):
        read(tmp_path)


def test_a_folder_of_texts_is_labelled_by_its_subfolders(tmp_path):
    for name, text in {"pos/1.txt": "good\nfine", "neg/2.txt": "bad", "README.md": "notes"}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        saved(tmp_path, name, text)
    with pytest.warns(UserWarning, match="README.md"):
        assert read(tmp_path) == [("bad", "neg"), ("good", "pos"), ("fine", "pos")]


def test_a_list_of_files(tmp_path):
    paths = [saved(tmp_path, name, CLEAN) for name in ("a.csv", "b.csv")]
    assert read(paths) == ROWS * 2
    assert f"line 2 of a.csv: {ROWS[0][0]!r}, label {ROWS[0][1]!r}" in repr(lch.open_data(paths))
    with pytest.raises(lch.DataError, match="is a file. Pass Paths"):
        read(list(map(str, paths)))


def test_titles_are_not_splits(tmp_path):
    titles = ["a-test-of-time", "emma", "persuasion", "the-train-robbery"]
    for title in titles:
        saved(tmp_path, f"{title}.txt", title)
    assert read(tmp_path) == [(title, None) for title in titles]


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_brackets_in_a_name_are_no_pattern(tmp_path, suffix):
    getattr(FRAME[:1], f"to_{suffix}")(tmp_path / f"p1.{suffix}")
    with pytest.raises(lch.DataError, match="no file"):
        read(tmp_path / f"p[1].{suffix}")
    getattr(FRAME, f"to_{suffix}")(tmp_path / f"p[1].{suffix}")
    assert read(tmp_path / f"p[1].{suffix}") == ROWS


def test_a_loop_of_links_repeats_no_image(tmp_path):
    for label in ("cat", "dog"):
        (tmp_path / label).mkdir()
        Image.new("RGB", (2, 2)).save(tmp_path / label / "1.png")
    (tmp_path / "cat" / "loop").symlink_to(tmp_path)
    assert [label for _, label in read(tmp_path)] == ["cat", "dog"]


WRITERS = {
    "a.csv": lambda table, path: table.to_csv(path, index=False),
    "excel.csv": lambda table, path: table.to_csv(path, sep=";", encoding="utf-8-sig", lineterminator="\r\n"),
    "quoted.csv.gz": lambda table, path: table.to_csv(path, index=False, quoting=csv.QUOTE_ALL),
    "a.tsv": lambda table, path: table.to_csv(path, index=False, sep="\t"),
    "a.jsonl": lambda table, path: table.to_json(path, orient="records", lines=True, force_ascii=False),
    "a.json": lambda table, path: path.write_text(json.dumps(table.to_dict("records"))),
    "a.parquet": lambda table, path: table.to_parquet(path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_random_tables_come_back_as_they_were(tmp_path, name):
    rng, pieces = random.Random(0), ["a", "text", "NA", "007", "é", "猫", "🐈", "\u2028", *" ,;\t|\"'\\\n#{["]
    for _ in range(20):
        texts = ["".join(rng.choices(pieces, k=rng.randint(1, 6))) for _ in range(rng.randint(1, 8))]
        labels = rng.choices(rng.choice([[0, 1, -3], [0.5, 2.25], ["yes", "no, not"], [True, False]]), k=len(texts))
        table = pd.DataFrame({"text": texts, "label": labels, "note": rng.choices(pieces, k=len(texts))})
        WRITERS[name](table[rng.sample(list(table), 3)], tmp_path / name)
        assert read(tmp_path / name) == list(zip(texts, labels, strict=True))
