"""Tables in the shape of MIB's sets."""

import pandas as pd
import pytest

import lch_lens as lch
from lch_lens.circuits import Task
from lch_lens.cli import main
from tests import zoo


def question(prompt, choices, key):
    return {"prompt": prompt, "choices": choices, "answerKey": key}


def indirect_object(choices, key):
    """Return a row of two choices. The right answer of its first counterfactual is neither of them."""
    return {
        "template": "{name_A} sat",
        "metadata": {"indirect_object": choices[key], "subject": choices[1 - key]},
        **question("the cat sat", choices, key),
        "abc_counterfactual": question("the mat sat", choices, -1),
        "s2_io_flip_counterfactual": question("the dog sat", choices, 1 - key),
    }


OBJECTS = [indirect_object(["dog", "cat"], 0), indirect_object(["mat", "cat"], 1)]
COLOURS = ["red", "blue", "green"]
LETTERS = question("Answer:", {"label": ["A", "B", "C"], "text": COLOURS}, 1) | {
    "symbol_counterfactual": question("Answer :", {"label": ["1", "2", "3"], "text": COLOURS}, 1),
    "answerPosition_counterfactual": question("Answer;", {"label": ["A", "B", "C"], "text": COLOURS}, 2),
}


@pytest.fixture(params=["jsonl", "parquet"])
def saved(request, tmp_path):
    def saved(rows):
        path = tmp_path / f"a.{request.param}"
        frame = pd.DataFrame(rows)
        frame.to_parquet(path) if request.param == "parquet" else frame.to_json(path, orient="records", lines=True)
        return path

    return saved


def rows_of(task):
    return task.to_frame().to_numpy().tolist()


def test_the_key_picks_the_right_choice_and_the_other_is_wrong(saved):
    with pytest.warns(UserWarning, match="taken from 's2_io_flip_counterfactual'"):
        task = Task.load(saved(OBJECTS))
    assert rows_of(task) == [
        ["the cat sat", "the dog sat", " dog", " cat"],
        ["the cat sat", "the dog sat", " cat", " mat"],
    ]
    for name in ("abc_counterfactual", "abc_counterfactual.prompt"):
        assert rows_of(Task.load(saved(OBJECTS), counterfactuals=name))[0][1:] == ["the mat sat", " dog", " cat"]


def test_labelled_choices_are_answered_by_their_labels(saved):
    file = saved([LETTERS])
    with pytest.raises(lch.DataError, match="several counterfactuals"):
        Task.load(file)
    assert rows_of(Task.load(file, counterfactuals="")) == [["Answer:", None, " B", {" A", " C"}]]
    task = Task.load(file, counterfactuals="symbol_counterfactual", versus="symbol_counterfactual.answerKey")
    assert rows_of(task) == [["Answer:", "Answer :", " B", " 2"]]


@pytest.mark.parametrize("key", [-1, 2, 0.5, None, "A", True])
def test_a_key_that_points_at_no_choice_is_refused(key):
    with pytest.raises(lch.DataError, match="'answerKey' of row 1"):
        Task.load([OBJECTS[0], OBJECTS[1] | {"answerKey": key}], counterfactuals="")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.usefixtures("few_steps")
def test_the_command_reads_it(tmp_path, capsys):
    pd.DataFrame(OBJECTS).to_parquet(file := tmp_path / "a.parquet")
    assert main(["circuit", zoo.checkpoint("gpt2"), str(file), "--units", "heads", "--size", "1"]) == 0
    assert "'the cat sat' -> ' dog', not ' cat', against 'the dog sat'" in capsys.readouterr().out
