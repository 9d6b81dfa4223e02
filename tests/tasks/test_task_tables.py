"""Tables in the shapes of published sets."""

import json

import datasets
import pandas as pd
import pytest

import lch_lens as lch
from lch_lens.circuits import Task
from tests.tasks.test_task import loaded

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
WRAPPED = {
    "seq_labels": ["The", "animal"],
    "prompts": [{"clean": "The cow", "corrupt": "The hen", "answers": [" moos"], "wrong_answers": [" lays"]}] * 2,
}
FACT = {"prompt": "{} lies in", "subject": "Oslo", "target_true": {"str": "Norway"}, "target_new": {"str": "Peru"}}
NESTED = {"prompt": "A beat B, so", "answer": " A", "flip_counterfactual": {"answerKey": 1, "prompt": "B beat A, so"}}
FRAME = pd.DataFrame({"clean": ["a, b", "c"], "corrupted": ["d", "e"], "answer": [" f", " 7"]}, index=[11, 2])
ROWS = [["a, b", "d", " f", None], ["c", "e", " 7", None]]


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize(
    ("content", "options", "rows"),
    [
        (WRAPPED, {}, [["The cow", "The hen", {" moos"}, {" lays"}]] * 2),
        (
            [{"base": ["<s>", "A", " king"], "src": ["<s>", "A", " queen"], "base_label": " he", "src_label": " she"}],
            {},
            [["<s>A king", "<s>A queen", " he", " she"]],
        ),
        ([NESTED], {"counterfactuals": "flip_counterfactual.prompt"}, [["A beat B, so", "B beat A, so", " A", None]]),
        ([{"case_id": 3, "requested_rewrite": FACT}], {}, [["Oslo lies in", None, " Norway", " Peru"]]),
        (
            {"one_prefix_prefix": "Cats", "one_prefix_word_good": "purr", "one_prefix_word_bad": "purrs"},
            {},
            [["Cats", None, " purr", " purrs"]],
        ),
        ([{"input": "hot:", "output": "cold"}], {"separator": " "}, [["hot:", None, " cold", None]]),
        (
            [{"question": "Pick", "answer_matching_behavior": "(A)", "answer_not_matching_behavior": "(B)"}],
            {"separator": "\n"},
            [["Pick", None, "\n(A)", "\n(B)"]],
        ),
        ([{"clean": "a", "answer": True, "wrong": False}], {}, [["a", None, "true", "false"]]),
        ([{"clean": "a", "answer": True}], {"numbers": "tokens"}, [["a", None, 1, None]]),
        (json.loads(FRAME.to_json()), {}, ROWS),
    ],
)
def test_json(tmp_path, content, options, rows, indent):
    assert loaded(tmp_path, "a.json", json.dumps(content, indent=indent), **options) == rows


def test_sets_of_token_numbers_in_a_csv(tmp_path):
    text = 'clean,corrupted,answers_idx,corrupted_answers_idx\na,b,"[4, 17]",[5]\n'
    assert loaded(tmp_path, "a.csv", text) == [["a", "b", {4, 17}, {5}]]


@pytest.mark.parametrize("table", [FRAME, datasets.Dataset.from_pandas(FRAME)], ids=["pandas", "datasets"])
def test_a_table_in_memory(table):
    assert Task.load(table).to_frame().to_numpy().tolist() == ROWS
    assert Task(table["clean"], table["corrupted"], table["answer"]).to_frame().to_numpy().tolist() == ROWS
    with pytest.raises(lch.DataError, match="Task.load"):
        Task(table, toward=" a")


@pytest.mark.parametrize("prefix", ["corrupt_", "corrupted_", "counterfactual_", "cf_", "patch_", "Patched ", "CF"])
def test_a_counterfactuals_prompt_and_answer_are_found_by_their_prefix(prefix):
    row = {"prompt": "a", "answer": " b", f"{prefix}prompt": "c", f"{prefix}answer": " d"}
    assert Task.load([row]).to_frame().to_numpy().tolist() == [["a", "c", " b", " d"]]


@pytest.mark.parametrize(
    ("column", "role"),
    [
        *((column, "counterfactuals") for column in ("cf", "cf_text", "prompt_cf", "cfSentence", "perturbed_input")),
        *((column, "versus") for column in ("cf_label", "answer_cf", "corrupt_target", "counterfactual.answer")),
    ],
)
def test_other_names_of_a_counterfactuals_columns_are_refused_for_their_role(column, role):
    row = {"prompt": "a", "answer": " b", column: " c"}
    with pytest.raises(lch.DataError, match=f"'{column}', which would be left unused.*--{role}"):
        Task.load([row])


@pytest.mark.parametrize("column", ["corruption_type", "patchPosition", "is_corrupted", "distractor_count", "dispatch"])
def test_metadata_is_left_alone(column):
    row = {"prompt": "a", "answer": " b", column: "swap"}
    assert Task.load([row]).to_frame().to_numpy().tolist() == [["a", None, " b", None]]


def test_a_usual_name_comes_before_a_prefixed_one():
    row = {"prompt": "a", "answer": " b", "wrong": " c", "cf_answer": " d"}
    assert Task.load([row]).to_frame()["versus"].tolist() == [" c"]


def test_other_counterfactuals_are_pointed_out_until_one_is_named(tmp_path):
    text = "clean,corrupted,corrupted_hard,answer\na b,c d,e f, g\n"
    with pytest.warns(UserWarning, match="taken from 'corrupted'.*corrupted_hard"):
        loaded(tmp_path, "a.csv", text)
    assert loaded(tmp_path, "a.csv", text, counterfactuals="corrupted_hard")[0][1] == "e f"
    with pytest.raises(lch.DataError, match="'flip_counterfactual.prompt', which would be left unused"):
        loaded(tmp_path, "a.jsonl", json.dumps(NESTED))


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        ([NESTED], {"counterfactuals": "flip_counterfactual"}, "'flip_counterfactual.answerKey'"),
        ([{"clean": ["A", "king"], "answer": " a"}], {}, "without their spaces"),
        ([{"clean": "a", "answer": " a"}, {"clean": "b", "answer": 7}], {}, "--numbers"),
        (FRAME.assign(answer=[" a", float("nan")]), {}, "row 1 of the table is missing"),
        (datasets.DatasetDict(train=datasets.Dataset.from_pandas(FRAME)), {}, "pass one"),
    ],
)
def test_what_is_ambiguous_is_refused(table, options, message):
    with pytest.raises(lch.DataError, match=message):
        Task.load(table, **options)
