"""A task's file is read as it was meant, or refused."""

import json

import numpy as np
import pandas as pd
import pytest
import torch

import lch_lens as lch
from lch_lens.circuits import Task
from lch_lens.models.pretrained.tokens import Chat
from tests.tasks.test_task import loaded

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
BELLS = [["The bells", None, " ring", " rings"], ["The bell", None, " rings", " ring"]]
COLUMNS = {"prompt": ["The bells", "The bell"], "answer": [" ring", " rings"], "wrong": [" rings", " ring"]}
BODY = "The bells, ring, rings\nThe bell, rings, ring\n"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", json.dumps(COLUMNS)),
        ("a.json", json.dumps(COLUMNS, indent=2)),
        *(("a.json", pd.DataFrame(COLUMNS).to_json(orient=orient)) for orient in ("split", "index", "table")),
        ("a.csv", f"Prompt,Correct Answer,Incorrect Answer\n{BODY}"),
        ("a.csv", f"Clean Prompt,correctAnswer,wrong-answer\n{BODY}"),
        ("a.csv", f"My pairs,,\n,,\nprompt,answer,wrong\n\n{BODY},,\n"),
        ("a.csv", f"prompt,answer,wrong\n{BODY}".replace(",", ";").replace("\n", ";;\r\n")),
        ("a.csv", "prompt,answer,wrong\n" + BODY.replace("\n", "\nprompt,answer,wrong\n")),
        ("a.csv", 'prompt, answer, wrong\nThe bells, " ring", " rings"\nThe bell, " rings", " ring"\n'),
        ("a.csv", "prompt, answer, wrong\n" + BODY.replace(",", ", ")),
    ],
)
def test_files_as_people_save_them(tmp_path, name, text):
    assert loaded(tmp_path, name, text) == BELLS


def test_quotation_marks_that_dont_pair_up_in_a_tsv_are_text(tmp_path):
    assert loaded(tmp_path, "a.tsv", 'prompt\tanswer\n"Well," she\t said\n')[0][0] == '"Well," she'


def test_whole_numbers_that_pandas_made_floats_of(tmp_path):
    table = pd.DataFrame({"prompt": ["2+3=", "?", "9-11="], "answer": [5, None, -2]}).dropna()
    table.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    table.to_parquet(tmp_path / "a.parquet")
    for source in (table, tmp_path / "a.jsonl", tmp_path / "a.parquet"):
        assert Task.load(source, numbers="text").to_frame()["toward"].tolist() == ["5", "-2"]
    with pytest.raises(lch.DataError, match="line 2 of a.csv is '5.0'.*float"):
        loaded(tmp_path, "a.csv", table.to_csv(), numbers="text")
    with pytest.raises(lch.DataError, match="'5' or '5.0'"):
        Task.load(table.assign(answer=[5, 2.5]), numbers="text")


@pytest.mark.parametrize(
    ("column", "cell", "message"),
    [
        ("prompt", [31, 7], "written out"),
        ("prompt", np.array([31, 7]), "written out"),
        ("prompt", [np.int64(31)], "written out"),
        ("prompt", torch.arange(2000), "written out"),
        ("prompt", [{"role": "user", "content": "It's"}], "written out"),
        ("answer", [" hum"], "written out"),
        ("answer", np.array([" hum", " ring"]), "written out"),
        ("answer", (" hum",), "written out"),
        ("answer", {" hum"}, "written out"),
        ("answer", "\u00a0hum", "no-break space"),
        ("prompt", "The\u00a0bell", "no-break space"),
        ("prompt", "The bell\u200b", "zero width space"),
        ("prompt", "The cafe\u0301", "accents"),
        ("answer", " hum ", "ends in a space"),
        ("answer", "#NAME?", "missing value"),
        ("prompt", "gone.png", "names an image"),
    ],
    ids=lambda value: f"{value!a:.20}",
)
def test_a_cell_that_could_mean_two_things_is_refused_until_it_is_verbatim(tmp_path, column, cell, message):
    text = pd.DataFrame([{"prompt": "a", "answer": " b"}, {"prompt": "c", "answer": " d"} | {column: cell}]).to_csv()
    with pytest.raises(lch.DataError, match=f"(?s)'{column}' of line 3 of a.csv.*{message}.*verbatim=True"):
        loaded(tmp_path, "a.csv", text)
    assert str(cell) in loaded(tmp_path, "a.csv", text, verbatim=True)[1]


@pytest.mark.parametrize(
    "text", ["[1] Ann, and [2]", "(A)", "(1)", "[ ( ) ]", "[MASK]", "Open a.png", "None", "猫　犬"]
)
def test_texts_that_only_resemble_those_are_read(tmp_path, text):
    table = pd.DataFrame({"prompt": [text], "answer": [text]})
    assert loaded(tmp_path, "a.csv", table.to_csv()) == [[text, None, text, None]]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", 'prompt,answer\n"a\n\nb", c\n\nd, e, f\n', "3 cells on line 6"),
        ("a.csv", "prompt,answer,note\na, b\n", "2 cells on line 2"),
        ("a.csv", 'prompt,answer\na, b\n"Well," she, said\nc, d\n', "line 3"),
        ("a.csv", 'prompt,answer\na, " b"\n', "quotation marks on line 2"),
        ("a.tsv", 'prompt\tanswer\n"It\t was\ngood"\t then\n', "quotation marks on line 2"),
        ("a.csv", "clean,corrupted,answer\nThe bell, The bells, rings\n", "starts with a space"),
        ("a.csv", "prompt,answer\na, b\nc,7\n", "line 3.*--numbers"),
        ("a.json", json.dumps({"prompt": ["Le café ", "Le thé"], "answer": " est"}), "list of texts"),
        ("a.json", json.dumps(COLUMNS | {"answer": [" ring"]}), "list of texts"),
        ("a.jsonl", json.dumps({"prompt": "a", "answer": [" John", " Mary"]}), 'right and a wrong.*versus=""'),
        ("a.jsonl", json.dumps({"prompt": "a", "answer": [53, 54, 55]}), "--numbers"),
    ],
)
def test_a_file_that_could_be_misread_is_refused(tmp_path, name, text, message):
    with pytest.raises(lch.DataError, match=message):
        loaded(tmp_path, name, text)


CHATS = [[{"role": "user", "content": "Hi"}], [{"role": "user", "content": "Ho", "name": "Bo"}]]
MASKED = {"input_ids": [[3, 0, 0], [4, 5, 0]], "attention_mask": [[1, 1, 0], [1, 1, 1]]}
TASKS = {
    "texts": (lambda: Task(['a, "b"\n', "c\r\nd "], ["é", "猫"], [" e", "\n"], " 7"), None),
    "no counterfactuals": (lambda: Task(["a", "b"], toward=" c"), None),
    "no answers": (lambda: Task(["a", "b"], ["c", "d"], metric="kl"), None),
    "as written": (lambda: Task(["key", "dog"], toward="s", separator=""), None),
    "parts": (lambda: Task(["in"], ["at"], toward=[(" New", " York")], versus=" Rome"), "written out"),
    "every shape": (lambda: Task(["a", "b", "c"], toward=[(" New", " York"), {" d", " e"}, " f"]), "written out"),
    "sets of two": (lambda: Task(["a", "b"], toward={" c", " d"}), "written out"),
    "a set and a word": (lambda: Task(["a", "b"], toward=[{" c", " d"}, " e"]), "written out"),
    "chats": (lambda: Task(CHATS, toward="I"), "written out"),
    "tokens": (lambda: Task(torch.tensor([[3, 4], [5, 6]]), toward=" a"), "written out"),
    "masked tokens": (lambda: Task(MASKED, [[3, 4], [5, 6, 7]], " a"), "written out"),
    "a list as text": (lambda: Task(["[3, 1, 2]"], toward=" a"), "written out"),
}
"""Each with the refusal that its CSV gets, if any."""
WRITERS = {
    "a.csv": lambda table, path: table.to_csv(path, lineterminator="\n"),
    "a.json": lambda table, path: table.to_json(path),
    "a.jsonl": lambda table, path: table.to_json(path, orient="records", lines=True),
    "a.parquet": lambda table, path: table.to_parquet(path),
}


def with_lists(task):
    return task.to_frame().map(lambda cell: cell.tolist() if isinstance(cell, torch.Tensor) else cell)


def meaning(task):
    """Return all that a model gets of a task. An answer alone is the same as a set of it, or as its only part."""

    def half(example):
        if example is None:
            return None
        value = example.value if example.tokens is None else example.tokens.tolist()
        if isinstance(value, Chat):  # Older releases of pyarrow sort a message's keys.
            value = json.loads(value)
        return type(example), type(example.value), value

    def answer(given):
        return next(iter(given)) if isinstance(given, tuple | frozenset) and len(given) == 1 else given

    return [(half(c.prompt), half(c.counterfactual), answer(c.toward), answer(c.versus)) for c in task._cases]


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("kind", TASKS)
def test_a_saved_frame_is_the_same_task(tmp_path, kind, name):
    make, refusal = TASKS[kind]
    task = make()
    WRITERS[name](with_lists(task), tmp_path / name)
    if refusal and name == "a.csv":
        with pytest.raises(lch.DataError, match=refusal):
            Task.load(tmp_path / name)
        return
    again = Task.load(tmp_path / name, metric=task.metric)
    assert meaning(again) == meaning(task)
    assert with_lists(again).equals(with_lists(task))


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize(("answer", "numbers"), [("52", "text"), (52, "tokens")])
def test_saved_digits_are_refused_until_they_are_explained(tmp_path, name, answer, numbers):
    task = Task("from 1352 to 13", toward=answer)
    WRITERS[name](task.to_frame(), tmp_path / name)
    with pytest.raises(lch.DataError, match="--numbers"):
        Task.load(tmp_path / name)
    assert meaning(Task.load(tmp_path / name, numbers=numbers)) == meaning(task)
