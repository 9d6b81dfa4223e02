"""Files as people save them give the clean file's examples, or an error that names the place."""

import json

import datasets
import pandas as pd
import pytest
import torch

import lch_lens as lch
from lch_lens.data.batching import refuse_file_name
from tests import zoo

ROWS = [("the cat, sat", 1), ('a "dog"; ran\non', 0), ("NA", 1), (" é 007 ", 0)]
CLEAN = 'text,label\n"the cat, sat",1\n"a ""dog""; ran\non",0\nNA,1\n é 007 ,0\n'
JSONL = "".join(json.dumps({"text": text, "label": label}, ensure_ascii=False) + "\n" for text, label in ROWS)
FRAME = pd.DataFrame(ROWS, columns=["text", "label"])


def read(data, **options):
    return [(example.value, example.label) for example in lch.open_data(data, **options).read()]


def saved(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("clean.csv", CLEAN),
        ("bom.csv", "\ufeff" + CLEAN),
        ("crlf.CSV", CLEAN.replace("\n", "\r\n")),
        ("blank.csv", "\n" + CLEAN.replace("NA", "\n,\n  \nNA") + "\n\n"),
        ("case.csv", CLEAN.replace("text,label", " Text ,LABEL")),
        ("semicolons.csv", FRAME.to_csv(sep=";", index=False)),
        ("index.csv", FRAME.to_csv()),
        ("trailing.csv", FRAME.assign(**{"": ""}).to_csv(index=False)),
        ("tabs.tsv", FRAME.to_csv(sep="\t", index=False)),
        ("clean.jsonl", JSONL),
        ("windows.jsonl", "\ufeff" + JSONL.replace("\n", "\r\n\r\n").replace('"text"', '"Text"')),
        ("table.parquet", FRAME.to_parquet()),
    ],
    ids=lambda value: value if len(value) < 20 else "",
)
def test_tables(tmp_path, name, content):
    assert read(saved(tmp_path, name, content)) == ROWS
    assert lch.open_data(str(tmp_path / name)).length == len(ROWS)


def test_a_text_file_has_a_text_on_each_line(tmp_path):
    path = saved(tmp_path, "a.txt", '\ufeffa, "b\r\n\r\n  \r\n c\u2028d\r\nlast')
    assert read(path) == [('a, "b', None), (" c\u2028d", None), ("last", None)]


def test_columns_can_be_named(tmp_path):
    path = saved(tmp_path, "a.csv", "question;answer;kind\nwhy, then;because;007\n" + "x" * 200_000 + ";y;True\n")
    assert read(path, column="Answer", label_column="kind") == [("because", "007"), ("y", True)]
    assert read(path, column="question", limit=1) == [("why, then", None)]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text,prompt\na,b\n", "ambiguous.*'text', 'prompt'"),
        ("a.csv", "text,text\na,b\n", "ambiguous"),
        ("a.csv", "the cat\nthe dog\n", "Which column.*header"),
        ("a.csv", "text\nfine\nno, quotes\n", "2 cells on line 3"),
        ("a.csv", "text,label\na,1\nb\n", "1 cells on line 3"),
        ("a.csv", 'text,label\n"two\nlines",1\n,0\n', "line 4 of a.csv is empty"),
        ("a.csv", "text,label\na,1\nb,\n", "'label' of line 3 .* missing"),
        ("a.csv", "text,label\na,yes\nb, \n", "'label' of line 3 .* missing"),
        ("a.tsv", 'text\tlabel\n"open\t1\nb\n', "line 2 of a.tsv can't be read"),
        ("a.csv", "text\n", "empty"),
        ("a.txt", "", "empty"),
        ("a.txt", "café".encode("cp1252"), "UTF-8"),
        ("a.txt", "a cat".encode("utf-16-le"), "UTF-8"),
        ("a.jsonl", '{"text": "a"}\n{"text": \n', "line 2 of a.jsonl"),
        ("a.jsonl", '{"text": "a"}\n{"body": "b"}\n', "line 2 of a.jsonl"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b", "label": 1}\n', "all, or none|every line, or none"),
        ("a.jsonl", '{"text": 3}\n', "line 1 of a.jsonl is int"),
        ("a.parquet", "text\na\n", "can't be read"),
        ("a.pkl", "anything", "Save it as"),
    ],
)
def test_what_is_ambiguous_or_broken_is_named(tmp_path, name, content, message):
    with pytest.raises(lch.DataError, match=message):
        lch.open_data(saved(tmp_path, name, content))


def test_datasets(tmp_path):
    dataset = datasets.Dataset.from_pandas(FRAME).cast_column("label", datasets.ClassLabel(names=["no", "yes"]))
    both = datasets.DatasetDict(train=dataset.select([0]), test=dataset)
    both.save_to_disk(tmp_path / "saved")
    for data in (dataset, dataset.to_iterable_dataset(), dataset.with_format("torch")):
        assert read(data) == ROWS
        assert lch.open_data(data).classes == ["no", "yes"]
    assert read(both, split="test") == read(tmp_path / "saved", split="test") == ROWS
    with pytest.raises(lch.DataError, match="'train', 'test'"):
        read(both)


def test_a_dataset_by_name(monkeypatch):
    asked, dataset = [], datasets.Dataset.from_pandas(FRAME).to_iterable_dataset()
    monkeypatch.setattr(
        datasets, "load_dataset", lambda *args, **kwargs: asked.append((args, kwargs)) or {"train": dataset}
    )
    assert read("someone/texts", subset="en", streaming=True) == ROWS
    assert asked == [(("someone/texts", "en"), {"streaming": True})]
    with pytest.raises(lch.DataError, match="no file"):
        read("someone/texts.csv")


def test_things_in_memory():
    assert read(FRAME) == read(ROWS) == ROWS
    pairs = torch.utils.data.TensorDataset(torch.eye(2), torch.tensor([5, 6]))
    assert [(x.tolist(), y) for x, y in read(torch.utils.data.DataLoader(pairs, 2))] == [([1, 0], 5), ([0, 1], 6)]
    ((tokens, _),) = read([{"input_ids": [0, 0, 7, 8], "attention_mask": [0, 0, 1, 1]}])
    assert tokens.tolist() == [7, 8]


def test_a_column_named_label_outranks_one_named_target():
    for record in ({"text": "a", "target": "b", "label": 1}, {"text": "a", "target": 1}):
        assert next(lch.open_data([record]).read()).label == 1


def test_running_out_of_memory_is_not_called_a_ragged_input(monkeypatch):
    def fail(*args, **kwargs):
        raise RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 24 bytes.")

    monkeypatch.setattr(torch, "tensor", fail)
    with pytest.raises(RuntimeError, match="allocate memory"):
        read([[1, 2, 3]])


@pytest.mark.parametrize("name", ["tset.txt", "no/such/folder/data.CSV", "{folder}/my texts.jsonl"])
def test_a_mistyped_file_name_is_not_taken_for_a_text(name, tmp_path):
    model, name = zoo.load("module"), name.format(folder=tmp_path)
    edit = lch.circuits.Circuit([("heads", 0, 0)]).scaled(model, 0)
    with pytest.raises(lch.DataError, match="no such file"):
        lch.circuits.side_effects(model, edit, name, processor=zoo.tokenizer())
    with pytest.raises(lch.DataError, match="no such file"):
        lch.neuron_attribution(model, name, processor=zoo.tokenizer())
    refuse_file_name("Please open the file notes.txt")  # A sentence is still a text.
