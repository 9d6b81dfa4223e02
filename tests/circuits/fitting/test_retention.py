import copy
from dataclasses import astuple
from unittest import mock

import pandas as pd
import pytest
import torch
import transformers
from torch import nn

import lch_lens as lch
from lch_lens import circuits
from lch_lens.circuits.fitting import knockout_damage
from lch_lens.cli import main
from lch_lens.patching import patcher
from tests import zoo
from tests.circuits.helpers import QUIET, logits_of, model_of, planted, task_and_judge
from tests.sae.dictionaries import random_sae
from tests.settings import FIXTURES, torchrun

pytestmark = QUIET
TEXTS = list(zoo.tokens(8, 9, seed=7))


def kl_by_hand(model, knockout, texts):
    tokens = zoo.placed(torch.stack(list(texts)))
    before = logits_of(model(tokens))[:, :-1].double().log_softmax(-1)
    with knockout:
        after = logits_of(model(tokens))[:, :-1].double().log_softmax(-1)
    return float((before.exp() * (before - after)).sum(-1).mean())


def shared_and_special():
    """Neuron 0 has the larger effect, but all data needs it. Neuron 1 fires only on the task, and always alike."""
    net = zoo.randomised(nn.Sequential(nn.Linear(4, 12), nn.ReLU(), nn.Linear(12, 2)))
    with torch.no_grad():
        net[2].weight.mul_(0.001)
        net[0].weight[:2], net[0].bias[:2] = torch.eye(4)[:2], 0
        net[2].weight[0, :2], net[2].bias[:] = torch.tensor([4.0, 3.0]), torch.tensor([-8.0, 0.0])
    ordinary, prompts = zoo.noise(32, 4), zoo.noise(32, 4, seed=2)
    ordinary[:, 0], ordinary[:, 1] = torch.linspace(0, 4, 32), 0
    prompts[:, 0], prompts[:, 1] = 4, 2
    return zoo.placed(net, torch.float32), circuits.Task(prompts, -prompts, 0, 1), ordinary


def test_removal_takes_the_unit_that_other_data_can_do_without():
    net, task, ordinary = shared_and_special()
    assert circuits.find(net, task, 1, goal="remove").to_frame()["index"].tolist() == [0]
    circuit = circuits.find(net, task, 1, goal="remove", retain=ordinary)
    assert (circuit.to_frame()["index"].tolist(), circuit.baseline) == ([1], "mean")
    assert circuit.to_frame()["effect"][0] == pytest.approx(6, rel=0.01)  # Its mean is that of the retained data.
    assert circuit.report.side_effects.kl < 1e-4 < 0.3 < circuit.curve["top_kl"].iloc[-1]
    assert circuits.find(net, task, 1, goal="remove", reference=ordinary).to_frame()["index"].tolist() == [1]
    assert circuit.stability(net, task, n_resamples=2, retain=ordinary)["share"].tolist() == [1]
    with pytest.raises(lch.CentroidError, match="Pass that as retain="):
        circuit.stability(net, task)


def test_real_passes_find_the_damage_that_the_estimate_misses(monkeypatch):
    monkeypatch.setattr(knockout_damage, "_ESTIMATE_FACTOR", 0)
    net, task, ordinary = shared_and_special()
    assert circuits.find(net, task, 1, goal="remove", retain=ordinary).to_frame()["index"].tolist() == [1]


@pytest.mark.usefixtures("few_steps")
@pytest.mark.parametrize(
    ("host", "name", "options"),
    [
        ("lens", "gpt2", {"goal": "both"}),
        ("module", "llama", {"units": ["heads", "neurons"]}),
        ("module", "gpt2", {"by_position": True}),
        ("module", "gpt2", {"units": "edges", "baseline": "zero"}),
        ("module", "llama", {"baseline": "counterfactual"}),
        ("lens", "gpt2", {"units": "latents"}),
        ("module", "mixtral", {"units": "experts"}),
    ],
)
def test_the_report_and_the_curve_have_the_kl_of_the_knockout(host, name, options, tmp_path):
    model, task = model_of(host, name), task_and_judge("gpt2", 8, ragged=False)[0]
    saes = [random_sae("topk", "hook_mlp_out")] if options.get("units") == "latents" else []
    options = options | {"units": saes} if saes else options
    circuit = circuits.find(model, task, 6, retain=TEXTS, **{"goal": "remove"} | options)
    unseen = TEXTS[::4] if circuit.goal == "remove" else TEXTS
    for row in circuit.curve.query("kl > 0").itertuples():
        assert row.kl == pytest.approx(kl_by_hand(model, circuit.top(row.size).knockout(model), unseen), 1e-2, 1e-6)
    figures = pytest.approx(astuple(circuit.report.side_effects)[:5], abs=1e-5)
    assert circuit.report.side_effects.kl == circuit.curve["kl"].iloc[-1] > 0
    assert astuple(circuits.side_effects(model, circuit.knockout(model), unseen))[:5] == figures
    circuit.save(tmp_path / "a")
    loaded = circuits.Circuit.load(tmp_path / "a", saes=saes)
    assert (loaded.report, loaded.summary()) == (circuit.report, circuit.summary())
    assert astuple(loaded.evaluate(model, task, retain=TEXTS).side_effects)[:5] == figures


@pytest.mark.usefixtures("few_steps")
def test_a_lone_answer_is_removed_by_its_probability_on_the_models_own_text():
    model, prompts = model_of("module"), zoo.tokens(4)
    task = circuits.Task(prompts, toward=3)
    circuit = circuits.find(model, task, 8, goal="remove", held_out=0)
    before = logits_of(model(zoo.placed(prompts)))[:, -1].softmax(-1)[:, 3].mean()
    with circuit.knockout(model):
        after = logits_of(model(zoo.placed(prompts)))[:, -1].softmax(-1)[:, 3].mean()
    assert circuit.report.probability == pytest.approx((float(before), float(after)), rel=1e-3)
    side_effects = circuit.report.side_effects
    texts = [row.tokens for row in circuit.retained]
    assert side_effects.kl == pytest.approx(kl_by_hand(model, circuit.knockout(model), texts), rel=1e-2)
    assert circuits.side_effects(model, circuit.knockout(model), circuit.retained).kl == pytest.approx(side_effects.kl)
    assert circuit.evaluate(model, task, retain=circuit.retained).side_effects == side_effects
    assert f"On the model's own text, knockout(model) has a KL divergence of {side_effects.kl:.2g}" in repr(circuit)
    lines = {line.name: list(line.y) for line in lch.plots.circuit_curve(circuit).data}
    assert lines["KL divergence of the knockout, on retained text"] == circuit.curve["kl"].tolist()


@pytest.mark.usefixtures("few_steps")
def test_a_chats_circuit_spares_the_models_replies_through_its_template():
    config = copy.deepcopy(zoo.plain("llama").config)
    config.max_position_embeddings = 64
    model = zoo.placed(zoo.randomised(transformers.LlamaForCausalLM(config)), torch.float32)
    tokenizer = zoo.tokenizer()
    tokenizer.chat_template = "{% for m in messages %}<b>{{ m.content }}{% endfor %}</script>"
    task = circuits.Task([[{"role": "user", "content": text}] for text in zoo.PROMPTS], toward=3)
    circuit = circuits.find(model, task, 4, goal="remove", processor=tokenizer)
    assert (circuit.report.side_effects.data, len(circuit.retained)) == ("the model's own replies", 8)
    row = circuit.retained[0]
    assert tokenizer.convert_ids_to_tokens(row.tokens[[0, row.n_prompt - 1]]) == ["<b>", "</script>"]
    greedy = logits_of(model(zoo.placed(row.tokens[None])))[0, row.n_prompt - 1 : -1].argmax(-1)
    assert greedy.tolist() == row.tokens[row.n_prompt :].tolist()


@pytest.mark.usefixtures("few_steps")
def test_a_reference_is_retained_even_if_it_can_be_read_only_once():
    model, task = model_of("module"), task_and_judge("gpt2", 4)[0]
    listed, streamed = (circuits.find(model, task, 4, goal="remove", reference=data) for data in (TEXTS, iter(TEXTS)))
    assert listed.summary() == streamed.summary()
    assert [row.tokens.tolist() for row in streamed.retained] == [text.tolist() for text in TEXTS[::4]]
    with pytest.warns(UserWarning, match="fitted to spare other text"):
        listed.stability(model, task, n_resamples=1)


@pytest.mark.usefixtures("few_steps")
def test_running_out_of_memory_and_half_precision_change_little():
    task, run = task_and_judge("gpt2", 4)[0], patcher.run
    expected = circuits.find(model_of("module"), task, 4, goal="remove", retain=TEXTS)

    def in_little_memory(anatomy, batch, *arguments):
        if batch.input.numel() > 20:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return run(anatomy, batch, *arguments)

    with mock.patch.object(patcher, "run", in_little_memory):
        halved = circuits.find(model_of("module"), task, 4, goal="remove", retain=TEXTS)
    pd.testing.assert_frame_equal(halved.curve, expected.curve, rtol=1e-2)
    half = zoo.shared("module", "gpt2", torch.bfloat16)
    circuit = circuits.find(half, task, 4, goal="remove", retain=TEXTS)
    again = circuits.side_effects(half, circuit.knockout(half), TEXTS[::4])
    assert circuit.report.side_effects.kl == pytest.approx(again.kl, rel=0.02)


@pytest.mark.usefixtures("few_steps")
def test_a_report_without_side_effects_says_why():
    model, task = model_of("module"), task_and_judge("gpt2", 4, ragged=False)[0]
    assert "weren't measured, because this model writes no text" in circuits.find(*planted(), 3).summary()
    assert "has no means" in circuits.Circuit([("heads", 0, 0)]).evaluate(model, task).why_no_side_effects
    short = [text[:3] for text in TEXTS]
    report = circuits.Circuit([("heads", 0, 0, 4)], baseline="zero").evaluate(model, task, retain=short)
    assert (report.side_effects, report.why_no_side_effects) == (None, "no retained text goes on past position 4")
    with pytest.raises(lch.CentroidError, match="past position 4"):
        circuits.find(model, task, 4, by_position=True, goal="remove", retain=short)
    with pytest.raises(lch.CentroidError, match="several different examples"):
        circuits.find(model, task, 4, goal="remove", retain=[TEXTS[0]] * 3)
    assert circuits.Circuit.load(FIXTURES / "circuit-5.safetensors").report.side_effects is None


@pytest.mark.slow
def test_two_processes_spare_the_text_that_one_does(tmp_path):
    (tmp_path / "texts.txt").write_text("\n".join(f"{text} {word}" for text in zoo.PROMPTS for word in zoo.WORDS[:3]))
    words = ["circuit", zoo.checkpoint("gpt2"), "the cat", "--toward", " sat", "--size", "5", "--goal", "remove"]
    words += ["--retain", str(tmp_path / "texts.txt"), "--batch-size", "2", "--device", "cpu"]
    assert main([*words, "--save", str(tmp_path / "one")]) == 0
    torchrun(*words, "--save", tmp_path / "two")
    one, two = (circuits.Circuit.load(tmp_path / name) for name in ("one", "two"))
    assert one.report.side_effects.n_examples == 3
    pd.testing.assert_frame_equal(one.to_frame(), two.to_frame(), rtol=1e-3)
    pd.testing.assert_frame_equal(one.curve, two.curve, rtol=1e-3)
