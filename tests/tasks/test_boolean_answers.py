"""True and False as answers. They may stand for a classifier's classes 1 and 0, but never for tokens."""

import pandas as pd
import pytest
import torch

import lch_lens as lch
from lch_lens import circuits
from lch_lens.circuits import Task
from lch_lens.data.batching import Preprocessor
from lch_lens.models import anatomy_of
from lch_lens.tasks.pair_tokeniser import tokenise_task
from tests import zoo

REMEDY = "is a boolean.*text"


def answers_on(model, task):
    return [pair.answers for pair in tokenise_task(task, Preprocessor(anatomy_of(model)), paired=False).pairs]


@pytest.mark.parametrize(
    "answers",
    [
        {"toward": True},
        {"toward": 5, "versus": False},
        {"toward": [1, True]},  # They are equal, so the second must not be looked up as the first.
        {"toward": torch.tensor([True, False])},
        {"toward": pd.Series([True, False])},
        {"toward": {5, True}},
        {"toward": {"parts": [5, True]}},
    ],
)
def test_a_task_on_a_language_model_refuses_them(answers):
    with pytest.raises(lch.CentroidError, match=REMEDY):
        answers_on(zoo.shared("lens"), Task(["the cat", "a dog "], **answers))


@pytest.mark.parametrize("name", ["gpt2", "bert", "t5"])
def test_every_kind_of_language_model_refuses_them(name):
    with pytest.raises(lch.CentroidError, match=REMEDY):
        answers_on(zoo.shared("module", name), Task(zoo.tokens(), toward=True))


@pytest.mark.parametrize("suffix", ["json", "parquet"])
@pytest.mark.parametrize(("column", "numbers"), [("answer", "tokens"), ("correct_idx", None)])
def test_they_are_refused_from_a_table_of_token_numbers(tmp_path, suffix, column, numbers):
    path = tmp_path / f"task.{suffix}"
    getattr(pd.DataFrame({"prompt": ["the cat", "a dog"], column: [True, False]}), f"to_{suffix}")(path)
    task = Task.load(path, numbers=numbers)
    for same_task in (task, Task.load(task.to_frame(), numbers="tokens")):
        with pytest.raises(lch.CentroidError, match=REMEDY):
            answers_on(zoo.shared("lens"), same_task)


@pytest.mark.parametrize("analysis", [lch.neuron_attribution, circuits.trace])
def test_analyses_without_a_task_refuse_them(analysis):
    with pytest.raises(lch.CentroidError, match=REMEDY):
        analysis(zoo.shared("lens"), "the cat", toward=True)


def test_a_classifier_takes_them_as_classes_1_and_0():
    for model, inputs in [(zoo.shared("module", "vit"), zoo.example("vit")), (zoo.relu_net(), zoo.noise(2, 6))]:
        expected = answers_on(model, Task(inputs, toward=[1, 0]))
        assert answers_on(model, Task(inputs, toward=[True, False])) == expected


def test_a_classifier_that_numbers_true_and_false_otherwise_refuses_them():
    model = zoo.load("module", "vit")
    task = Task(zoo.example("vit"), toward=[True, False])
    model.config.id2label = dict(enumerate(["False", "True", "c", "d", "e"]))
    assert answers_on(model, task) == answers_on(model, Task(zoo.example("vit"), toward=["True", "False"]))
    model.config.id2label = dict(enumerate(["TRUE", "FALSE", "c", "d", "e"]))
    with pytest.raises(lch.CentroidError, match="class 1.*'TRUE' is 0"):
        answers_on(model, task)
