import json

import pandas as pd
import pytest
import torch
from PIL import Image

import lch_lens as lch
from lch_lens.circuits import Task

ROW = ["Ann, and Bo", "Ann, and Cy"]


def loaded(tmp_path, name, text, **options):
    (tmp_path / name).write_text(text, "utf-8")
    return Task.load(tmp_path / name, **options).to_frame().to_numpy().tolist()


@pytest.mark.parametrize(
    ("name", "text", "answers"),
    [
        ("a.csv", ',clean,corrupted,corrupted_hard,correct_idx,incorrect_idx\n7,"{}","{}",x,14,16\n', [14, 16]),
        ("a.csv", "\ufeffClean;Corrupted;clean_answer_idx;corrupted_answer_idx;label\r\n{};{};14.0;16;0\r\n", [14, 16]),
        ("a.tsv", "prompt\tcounterfactual\tanswer\n{}\t{}\t 12\n", [" 12", None]),
        (
            "a.json",
            '{{"clean_prefix": "{}", "patch_prefix": "{}", "clean_answer": " do", "patch_answer": " does"}}\n',
            [" do", " does"],
        ),
        ("a.json", '[\n{{"clean": "{}", "corrupted": "{}",\n"toward": [" a", " b"]}}]', [{" a", " b"}, None]),
    ],
)
def test_the_usual_columns_are_found(tmp_path, name, text, answers):
    assert loaded(tmp_path, name, text.format(*ROW)) == [ROW + answers]


@pytest.mark.parametrize(("column", "role"), [("corrupted_text", "counterfactuals"), ("incorrect_token", "versus")])
def test_a_likely_column_is_used_or_declined(tmp_path, column, role):
    text = f"clean,answer,{column}\n a, b, c\n"
    with pytest.raises(lch.DataError, match=f"'{column}'.*--{role}"):
        loaded(tmp_path, "a.csv", text)
    assert " c" in loaded(tmp_path, "a.csv", text, **{role: column})[0]
    assert loaded(tmp_path, "a.csv", text, **{role: ""}) == [[" a", None, " b", None]]


def test_a_column_that_may_be_counterfactuals_is_pointed_out(tmp_path):
    with pytest.warns(UserWarning, match="If 'source' is that column"):
        loaded(tmp_path, "a.csv", "clean,answer,source\na, b,c\n")


def test_parquet_named_columns_and_images(tmp_path):
    Image.new("RGB", (4, 4)).save(tmp_path / "a.png")
    pd.DataFrame({"x": ["a.png"], "y": [3]}).to_parquet(tmp_path / "a.parquet")
    task = Task.load(tmp_path / "a.parquet", prompts="x", toward="y", numbers="tokens")
    assert task.to_frame().to_numpy().tolist() == [[tmp_path / "a.png", None, 3, None]]


def test_greater_than_is_told_from_token_numbers(tmp_path):
    text = "clean,corrupted,correct_idx\nfrom 1397 to 13,from 1301 to 13,97\nfrom 1402 to 14,from 1401 to 14,{}\n"
    first, second = loaded(tmp_path, "a.csv", text.format(2))
    assert (first[2], second[3], len(first[3])) == ({"98", "99"}, {"00", "01", "02"}, 98)
    assert [row[2] for row in loaded(tmp_path, "a.csv", text.format(5), numbers="tokens")] == [97, 5]
    assert loaded(tmp_path, "a.csv", text.replace("1402 to", "1402 its 3 ships sailed to").format(2))[1][3] == second[3]
    with pytest.raises(lch.DataError, match="line 3 of a.csv doesn't run so.*--numbers"):
        loaded(tmp_path, "a.csv", text.format(5))


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("x,answer\na, b\n", {}, "--prompts"),
        ("clean,x\na, b\n", {}, "--toward"),
        ("clean,x\na, b\n", {"toward": "y"}, "no column 'y'"),
        ("clean,clean,answer\na,b, c\n", {}, "ambiguous"),
        ("clean,answer\na,52\n", {}, "--numbers"),
        ("clean,answer\na, b\nc,\n", {}, "line 3"),
        ("clean,correct_idx\na,b\n", {}, "not a token's number"),
        ('clean,answer\na,"frozenset({1, 2})"\n', {}, "set written out"),
        ("clean,answer\n", {}, "no rows"),
    ],
)
def test_a_doubtful_file_is_refused(tmp_path, text, options, message):
    with pytest.raises(lch.DataError, match=message):
        loaded(tmp_path, "a.csv", text, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs toward"),
        ({"toward": [1, 2, 3]}, "3 answers for 2"),
        ({"toward": torch.ones(2, 2).long()}, "matrix"),
        ({"toward": 1.5}, "not 1.5"),
        ({"toward": 1, "counterfactuals": ["a"]}, "1 counterfactuals for 2"),
        ({"metric": "loss"}, "'kl'"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(lch.CentroidError, match=message):
        Task(["a", "b"], **options)


def test_the_built_in_task_is_grammatical():
    rows = json.loads(Task.example().to_frame().to_json(orient="values"))
    assert len({prompt for prompt, *_ in rows}) == 48
    for prompt, other, toward, versus in rows:
        is_plural = prompt.split()[1].endswith("s")
        assert is_plural == (toward in (" are", " were", " have")) != (versus in (" are", " were", " have"))
        assert other.split()[1].endswith("s") != is_plural


def test_a_longer_built_in_task_begins_with_the_usual_one():
    whole = Task.example(288).to_frame()
    assert whole[:48].equals(Task.example().to_frame())
    assert whole["prompt"].nunique() == 288
    assert whole.iloc[47].tolist() == ["The teacher near the car", "The teachers near the car", " was", " were"]
    with pytest.raises(lch.CentroidError, match="288 pairs"):
        Task.example(289)
