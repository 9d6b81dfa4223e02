"""A circuit knows its tokenisation, its means, its model and what it was fitted on."""

import warnings

import pytest
import torch

import lch_lens as lch
from lch_lens import circuits
from lch_lens.cli import main
from tests import zoo
from tests.circuits.helpers import QUIET, figures, logits_of, model_of, task_and_judge
from tests.judge.patching import BOTH, units_in
from tests.settings import assert_close

pytestmark = [QUIET, pytest.mark.usefixtures("few_steps")]
TASK = circuits.Task(
    ["the cat sat", "a dog sat", "the mat ran"], ["the dog sat", "a cat ran", "an mat on"], " on", " a"
)
BY_HAND = [("heads", 0, 1), ("neurons", 1, 7), ("neurons", 2, 9)]


def test_a_circuit_is_tested_as_it_was_tokenised(tmp_path):
    model = model_of()
    circuit = circuits.find(model, TASK, 6, BOTH, held_out=0, prepend_bos=False)
    circuit.save(tmp_path / "a")
    for own in (circuit, circuits.Circuit.load(tmp_path / "a"), circuits.Circuit(circuit.to_frame())):
        assert figures(own.evaluate(model, TASK)) == pytest.approx(figures(circuit.report), abs=1e-4)
    otherwise = circuit.evaluate(model, TASK, prepend_bos=True)
    assert (otherwise.gap != pytest.approx(circuit.report.gap), otherwise.n_fitted) == (True, 3)
    with circuit.knockout(model, counterfactuals="the dog sat"):
        assert model("the cat sat", prepend_bos=False).shape[1] == 3


def test_another_library_is_given_the_same_bos():
    circuit = circuits.find(model_of(), TASK, 6, BOTH, held_out=0)
    report = circuit.evaluate(model_of("module"), TASK, processor=zoo.tokenizer())
    assert figures(report) == pytest.approx(figures(circuit.report), abs=1e-4)


def test_positions_counted_from_another_token_are_refused(recwarn):
    model, options = model_of(), {"by_position": True, "held_out": 0, "layers": 2}
    bare, usual = (circuits.find(model, TASK, 3, prepend_bos=given, **options) for given in (False, None))
    recwarn.clear()
    with bare.knockout(model, baseline="zero"):
        model("the cat sat", prepend_bos=False)
        assert not recwarn
        with pytest.raises(lch.CentroidError, match="one token off.*prepend_bos=False"):
            model("the cat sat")
    moved = bare.to_frame().assign(position=3, circuit_origin=usual.to_frame()["circuit_origin"])
    assert (bare.to_frame()["position"].tolist(), circuits.compare(bare, circuits.Circuit(moved)).overlap) == (
        [2] * 3,
        1,
    )


def test_units_outside_a_circuits_layers_are_refused():
    with pytest.raises(lch.CentroidError, match="layers= leave out"):
        circuits.Circuit(BY_HAND, layers=[0]).evaluate(model_of(), TASK)


def test_counterfactuals_are_tokenised_as_the_options_say():
    circuit, plain, tokenizer = (
        circuits.Circuit([("neurons", 0, i) for i in range(40)]),
        model_of("module"),
        zoo.tokenizer(),
    )
    prompt, other = (zoo.placed(torch.tensor([tokenizer.encode(text)])) for text in ("a cat sat", "a dog ran"))
    with circuit.knockout(plain, counterfactuals=other):
        expected = logits_of(plain(prompt))
    with circuit.knockout(plain, counterfactuals="a dog ran", processor=tokenizer):
        assert torch.equal(logits_of(plain(prompt)), expected)
    options = {"padding_side": "left", "prepend_bos": False}
    with circuit.knockout(model := model_of("bridge"), counterfactuals=["a dog ran", "the dog sat on"], **options):
        assert_close(model(["a cat sat", "the cat sat on"], **options)[0, -1], expected[0, -1], torch.float32)


def test_unknown_is_not_held_out():
    circuit = circuits.find(model_of(), TASK, 3, held_out=0)
    for own in (circuits.Circuit(circuit.to_frame()), circuits.Circuit(BY_HAND)):
        assert ((report := own.evaluate(model_of(), TASK)).held_out, report.n_fitted) == (False, None)
    assert circuit.top(2).evaluate(model_of(), TASK).n_fitted == 3


@pytest.mark.parametrize("baseline", ["mean", "position_mean"])
@pytest.mark.parametrize(("host", "name"), [("lens", "gpt2"), ("module", "bert"), ("module", "vit")])
def test_means_over_a_reference(host, name, baseline, tmp_path):
    reference = list(zoo.noise(4, 3, 8, 8, seed=7)) if name == "vit" else [*zoo.tokens(2, 4, seed=7), *zoo.tokens(2, 2)]
    model, (task, judge) = model_of(host, name), task_and_judge(name, baseline=baseline, reference=reference)
    options = {"baseline": baseline, "reference": reference, "batch_size": 3}
    found = circuits.effects(model, task, BOTH, method="gradient", **options).to_frame()
    assert_close(torch.tensor(found["effect"]), judge.gradients(1).sum(dim=1).mean(dim=0), torch.float32)
    circuit = circuits.find(model, task, 3, BOTH, held_out=0, **options)
    assert figures(circuit.report) == pytest.approx(judge.report(circuit.to_frame()), abs=1e-3)
    by_hand = circuits.Circuit(BY_HAND)
    by_hand.with_means(model, reference, baseline).save(tmp_path / "a")
    loaded, expected = circuits.Circuit.load(tmp_path / "a"), judge.values(judge.mask(1, units_in(by_hand.to_frame())))
    for report in (by_hand.evaluate(model, task, **options), loaded.evaluate(model, task)):
        assert figures(report) == pytest.approx(judge.report(by_hand.to_frame()), abs=1e-3)
    for context in (by_hand.knockout(model, **options), loaded.knockout(model)):
        with context:
            logits = logits_of(model(zoo.placed(judge.prompts[0][None], torch.float32)))
        assert float(judge.metric(logits[0], 0)) == pytest.approx(float(expected[0]), abs=1e-4)


def test_removing_a_neuron_that_fires_only_on_the_first_token_does_nothing():
    model, tokens = zoo.load("module", "gpt2", torch.float32), zoo.tokens(6)
    with torch.no_grad():
        model.transformer.wpe.weight[0, 0] = 1000
        model.transformer.h[0].ln_2.weight[0], model.transformer.h[0].ln_2.bias[0] = 1, 0
        reads = model.transformer.h[0].mlp.c_fc
        reads.weight[:, 5], reads.weight[0, 5], reads.bias[5] = 0, 200, -700  # Only position 0 passes 3.5 there.
    task = circuits.Task(tokens, toward=3, versus=4)
    mean, zero = (circuits.effects(model, task, baseline=name, method="exact", layers=0) for name in ("mean", "zero"))
    assert abs(mean.to_frame()["effect"][5]) < 1e-6 < 1e-3 < abs(zero.to_frame()["effect"][5])
    assert (
        lch.intervene(model, zoo.placed(tokens), None, [(0, 5)], ablation="mean", n_controls=0)["change"].abs()[0]
        < 1e-6
    )


@pytest.mark.parametrize("baseline", ["mean", "position_mean"])
@pytest.mark.parametrize("host", ["module", "bridge"])
def test_generating_under_means_is_a_whole_pass_at_each_step(host, baseline):
    model, tokens = model_of(host), zoo.placed(zoo.tokens(1, 2))
    circuit = circuits.Circuit([("neurons", 0, index) for index in range(40)]).with_means(
        model, zoo.tokens(5, 4), baseline
    )
    options = {"min_new_tokens": 5} if host == "module" else {"stop_at_eos": False, "verbose": False}
    (block, *_), outputs = reversed(model.transformer.h if host == "module" else model.blocks), []
    with circuit.knockout(model), block.mlp.register_forward_hook(lambda *call: outputs.append(call[2].detach())):
        model(model.generate(tokens, max_new_tokens=5, do_sample=False, **options)[:, :-1])
    assert_close(torch.cat(outputs[:-1], dim=1), outputs[-1], torch.float32)


def test_means_go_only_into_their_own_model():
    circuit, tuned = circuits.find(model_of("module"), task_and_judge("gpt2")[0], 4, BOTH, "mean"), zoo.load("module")
    for same in (model_of(), zoo.shared("module", "gpt2", torch.bfloat16)):
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            with circuit.knockout(same), circuit.top(1).knockout(same):
                pass
    others = [model_of("processed hooked" if zoo.LENS == 2 else "processed bridge"), zoo.randomised(tuned, seed=5)]
    for other in others:
        with pytest.raises(lch.CentroidError, match="take other values"), circuit.knockout(other):
            pass
        with pytest.raises(lch.CentroidError, match="take other values"):
            circuit.evaluate(other, TASK, processor=zoo.tokenizer())
        with circuit.knockout(other, reference=zoo.tokens()):
            assert logits_of(other(zoo.placed(zoo.tokens()))).isfinite().all()


def test_mistakes_with_means():
    model, circuit = model_of(), circuits.Circuit(BY_HAND)
    for call, message in [
        (lambda: circuit.knockout(model), "no means. Pass reference="),
        (lambda: circuit.knockout(model, baseline="zero", reference=["a cat"]), "With reference="),
        (lambda: circuit.knockout(model, baseline="zero", counterfactual="a"), "counterfactuals="),
        (lambda: circuit.with_means(model, ["a cat"]).evaluate(model, TASK, baseline="position_mean"), "aren't by pos"),
        (lambda: circuit.with_means(model, zoo.tokens(2, 1)), "have no others"),
        (lambda: circuit.with_means(model, []), "empty"),
        (lambda: circuits.find(model, TASK, baseline="zero", reference=["a cat"]), "data for means"),
    ]:
        with pytest.raises(lch.CentroidError, match=message):
            call()
    assert len(circuits.find(model, circuits.Task(torch.tensor([2]), torch.tensor([5]), 3, 4), 2)) == 2


def test_the_command_takes_a_goal_and_a_reference_and_prints_every_unit(tmp_path, capsys):
    (tmp_path / "texts.csv").write_text(
        "\n".join(["a,b", *(f"the,{text}" for text in [*zoo.PROMPTS, "a" + " cat" * 99])])
    )
    words = ["the cat", "--toward", " sat", "--size", "14", "--goal", "remove", "--baseline", "position_mean"]
    words += ["--reference", str(tmp_path / "texts.csv"), "--column", "b", "--save", str(tmp_path / "a")]
    assert main(["circuit", zoo.checkpoint("gpt2"), *words]) == 0
    circuit, lines = circuits.Circuit.load(tmp_path / "a"), capsys.readouterr().out.splitlines()
    assert (circuit.goal, circuit.baseline) == ("remove", "position_mean")
    assert sum(line.split()[:1] in (["heads"], ["neurons"]) for line in lines) == 14
