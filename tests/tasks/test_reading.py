"""Where a task's answer is read, and on what scale."""

import numpy as np
import pandas as pd
import pytest
import tokenizers
import torch

import lch_lens as lch
from lch_lens import circuits
from lch_lens.circuits import Task
from tests import oracle, zoo
from tests.circuits.helpers import QUIET, model_of
from tests.circuits.test_unit_effects import column
from tests.judge.patching import BOTH, Patching, examples
from tests.settings import assert_close

pytestmark = QUIET
ROWS = [torch.tensor(row) for row in ([3, 12, 14, 16], [8, 13], [2, 13, 15])]


def logits(*tokens):
    return oracle.model("gpt2")(torch.tensor([tokens])).logits[0].detach()


def gradients(task, host="lens", **options):
    return circuits.effects(model_of(host), task, BOTH, method="gradient", **options)


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor, pd.Series])
def test_a_mask_picks_examples(kind):
    task = Task(["a", "b", "c"], toward=1)
    assert task[kind([False, True, True])].to_frame()["prompt"].tolist() == ["b", "c"]
    with pytest.raises(lch.DataError, match="mask of 3"):
        task[kind([True, False])]


@pytest.mark.parametrize(("part", "batch_size"), [([0, 1, 2], None), ([2, 0, 2], None), ([1, 2], 1)])
def test_a_metric_may_close_over_the_answers(part, batch_size):
    prompts, others, toward, _ = examples("gpt2")
    task = Task(prompts, others, metric=lambda z: z.log_softmax(-1)[torch.arange(3), toward])
    expected = Patching("gpt2", prompts, others, lambda z, i: z[-1].log_softmax(0)[toward[i]]).gradients(1).sum(dim=1)
    assert_close(column(gradients(task[part], batch_size=batch_size)), expected[part].mean(dim=0), torch.float32)


@pytest.mark.parametrize("batch_size", [1, 2])
def test_one_long_answer_makes_log_probabilities_of_all(batch_size):
    task = Task(ROWS[:2], toward=[5, (6, 7, 8)])
    short = logits(3, 12, 14, 16)[-1]
    long = logits(8, 13, 6, 7)[1:]
    each = [float(short.log_softmax(-1)[5]), float(long.log_softmax(-1)[[0, 1, 2], [6, 7, 8]].sum())]
    assert gradients(task, batch_size=batch_size).metric == pytest.approx(np.mean(each), rel=1e-4)
    assert [gradients(task[i]).metric for i in (0, 1)] == pytest.approx(each, rel=1e-4)
    assert gradients(Task(ROWS[0], toward=5)).metric == pytest.approx(float(short[5] - short.mean()), rel=1e-4)


def test_greater_than_on_a_tokenizer_that_splits_digits():

    splitting = zoo.tokenizer([*zoo.VOCAB[:2], *"0123456789", "Ġ", "Ġto"])
    steps = tokenizers.pre_tokenizers
    splitting.backend_tokenizer.pre_tokenizer = steps.Sequence([steps.Digits(True), steps.ByteLevel(False)])
    table = pd.DataFrame({"clean": ["1352 to 13", "1787 to 17"], "answer": [52, 87]})
    expected = []
    for prompt, start in table.itertuples(index=False):
        tokens = splitting.encode(prompt)
        steps = [logits(*tokens, 2 + tens)[-2:].softmax(-1) for tens in range(10)]
        years = torch.cat([own[0, 2 + tens] * own[1, 2:12] for tens, own in enumerate(steps)])
        expected.append(float(years[start + 1 :].sum() - years[: start + 1].sum()))
    found = gradients(Task.load(table, metric="prob_diff"), "module", processor=splitting)
    assert found.metric == pytest.approx(np.mean(expected), rel=1e-4)


@pytest.mark.parametrize("bos", [[], [0]])
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("host", ["module", "lens"])
def test_padded_tokens_are_read_at_their_last_real_one(host, side, bos):
    rows = [torch.tensor([*bos, *row]) for row in ROWS]
    padded = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side=side)
    each = [float((own := logits(*row)[-1])[5] - own[6]) for row in rows]
    for part in ([0, 1, 2], [1]):
        with pytest.warns(UserWarning, match="taken as padding.*attention_mask"):
            found = gradients(Task(padded, toward=5, versus=6)[part], host)
        assert found.metric == pytest.approx(np.mean([each[i] for i in part]), rel=1e-4)


@pytest.mark.filterwarnings("error:Token 0")
@pytest.mark.parametrize("rows", [[[3, 12, 0]], [[0, 3, 0], [0, 8, 0]], [[3, 12, 14, 0], [8, 0]]])
def test_an_end_of_text_that_ends_every_row_is_real(rows):
    each = [float(logits(*row)[-1, 5] - logits(*row)[-1, 6]) for row in rows]
    found = gradients(Task(list(map(torch.tensor, rows)), toward=5, versus=6))
    assert found.metric == pytest.approx(np.mean(each), rel=1e-4)


@pytest.mark.parametrize(
    ("prompts", "counterfactuals"),
    [
        ([[3, 12, 0], [8, 0, 0]], None),
        ([[3, 0, 0], [8, 0, 0]], None),
        ([[0, 0, 3, 4], [0, 0, 0, 8]], None),
        ([[3, 12, 0], [8, 13]], None),
        ([[3, 12, 0]], [[3, 12, 4]]),
    ],
)
def test_an_end_of_text_that_may_be_padding_needs_a_mask(prompts, counterfactuals):
    with pytest.raises(lch.DataError, match="can't be told.*attention_mask"):
        gradients(Task(prompts, counterfactuals, toward=5, versus=6))


def test_a_mask_is_believed_about_a_final_end_of_text():
    given = {"input_ids": torch.tensor([[3, 12, 0, 0]]), "attention_mask": torch.tensor([[1, 1, 1, 0]])}
    expected = logits(3, 12, 0)[-1]
    assert gradients(Task(given, toward=5, versus=6)).metric == pytest.approx(
        float(expected[5] - expected[6]), rel=1e-4
    )


def test_padding_outside_a_task_is_pointed_out():
    with pytest.warns(UserWarning, match="may be padding"):
        lch.neuron_attribution(model_of("module"), zoo.placed(torch.tensor([[3, 4, 5], [3, 4, 0]])), radius=0)
    with pytest.raises(lch.CentroidError, match="attention_mask"):
        lch.neuron_attribution(model_of(), zoo.placed(torch.tensor([[0, 4, 5], [0, 0, 5]])), radius=0)


@pytest.mark.parametrize(("start", "tokens"), [(" cat", ["the", "</script>", " cat"]), ("", ["the", "</script>"])])
def test_a_reply_that_has_begun_is_scored_where_it_stops(start, tokens):
    own = zoo.tokenizer()
    own.chat_template = "{% for m in messages %}{{ m.content }}</script>{% endfor %}"
    chat = [{"role": "user", "content": "the"}, {"role": "assistant", "content": start}]
    assert gradients(Task(chat, toward=" sat"), "module", processor=own).tokens == tokens
    assert lch.neuron_attribution(model_of("module"), chat, radius=0, processor=own).settings.tokens == tokens


@pytest.mark.parametrize("kind", [tuple, list, np.array])
def test_answers_in_twos_are_refused_with_both_remedies(kind):
    with pytest.raises(lch.CentroidError, match=r"zip\(\*answers\).*' John Mary'"):
        Task(["a"], toward=[kind([" John", " Mary"])])


def test_two_tokens_in_a_row_are_given_as_parts():
    expected = logits(8, 13, 6)[1:].log_softmax(-1)[[0, 1], [6, 7]].sum()
    assert gradients(Task(ROWS[1], toward={"parts": [6, 7]})).metric == pytest.approx(float(expected), rel=1e-4)


@pytest.mark.parametrize("host", ["module", "lens"])
def test_unequal_halves_are_aligned_at_their_ends(host):
    prompts = [torch.tensor(row) for row in ([2, 3, 4, 5, 9], [2, 6, 9], [2, 3, 4])]
    others = [torch.tensor(row) for row in ([2, 7, 9], [2, 7, 8, 3, 9], [2, 5, 4])]
    judge = Patching("gpt2", prompts, others, lambda z, i: z[-1, 5] - z[-1, 6])
    for baselines, sources in zip(judge.baselines, ([0, 1, 1, 1, 2], [0, 3, 4], [0, 1, 2]), strict=True):
        baselines.update({key: values[sources] for key, values in baselines.items()})
    found = gradients(Task(prompts, others, 5, 6, align="end"), host)
    assert_close(column(found), judge.gradients(1).sum(dim=1).mean(dim=0), torch.float32)
    with pytest.raises(lch.DataError, match='align="end"'):
        gradients(Task(prompts, others, 5, 6), host)
