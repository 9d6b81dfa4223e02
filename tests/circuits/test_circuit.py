import random
from dataclasses import replace

import pandas as pd
import pytest
import torch
import transformers

import lch_lens as lch
from lch_lens import circuits
from tests import oracle, zoo
from tests.circuits.helpers import QUIET, figures, model_of, planted, task_and_judge
from tests.judge.patching import BOTH, examples, units_in
from tests.settings import FIXTURES, torchrun

pytestmark = QUIET
UNITS = [("heads", 0, 1, 1), ("neurons", 0, 5, 2), ("heads", 1, 0, 2), ("neurons", 1, 7, 2), ("neurons", 2, 9, 2)]


@pytest.mark.parametrize("by_position", [False, True])
@pytest.mark.parametrize("baseline", ["counterfactual", "mean", "position_mean", "zero"])
@pytest.mark.parametrize(("host", "name"), [("module", "llama"), ("bridge", "gpt2"), ("processed hooked", "gpt2")])
@pytest.mark.usefixtures("few_steps")
def test_the_report_and_the_curve_are_brute_forces_on_the_held_out_pairs(host, name, baseline, by_position):
    task, whole = task_and_judge(name, 12)
    circuit = circuits.find(model_of(host, name), task, 12, BOTH, baseline, by_position)
    held, rows = circuit.held_out, task.to_frame()
    assert (len(circuit), len(held), circuit.report.held_out, circuit.report.n_examples) == (12, 3, True, 3)
    judge = type(whole)(
        name,
        list(rows["prompt"][held]),
        list(rows["counterfactual"][held]),
        lambda z, i: whole.metric(z, held[i]),
        baseline,
        reference=list(rows["prompt"].drop(held)),
    )
    assert figures(circuit.report) == pytest.approx(judge.report(circuit.to_frame()), abs=1e-3)
    for row in circuit.curve.itertuples():
        assert figures(row) == pytest.approx(judge.report(circuit.to_frame()[: row.size]), abs=1e-3)
    again = circuit.evaluate(model_of(host, name), task[held])
    assert (figures(again), again.held_out) == (pytest.approx(figures(circuit.report), abs=1e-4), True)
    assert circuit.evaluate(model_of(host, name), task).n_fitted == 9


def test_a_planted_circuit_is_found_by_size_and_by_error():
    net, task = planted()
    assert set(circuits.effects(net, task).top(2)["index"]) == {3, 4}
    for options in ({"size": 3}, {"error": 0.02}):
        circuit = circuits.find(net, task, **options)
        assert set(circuit.to_frame()["index"]) == {0, 1, 2}
        assert circuit.report.error < 0.02 < 0.9 < circuit.curve["random_error"].iloc[-1]
    with pytest.raises(lch.CentroidError, match="misses the target"):
        circuits.find(net, task, size=2, error=0.02)


def test_a_fitted_figure_is_never_called_held_out():
    net, task = planted()
    for circuit in (circuits.find(net, task, 3, held_out=0), circuits.find(net, task[[0, 0, 0, 0]], 3)):
        assert (circuit.report.held_out, circuit.curve["held_out"].any(), circuit.held_out) == (False, False, [])
        assert "Nothing was held out" in circuit.summary()
    x = torch.stack(list(task.to_frame()["prompt"][:8]))
    mirrored = circuits.Task(torch.cat([x, -x]), torch.cat([-x, x]), [0] * 8 + [1] * 8, [1] * 8 + [0] * 8)
    held = circuits.find(net, mirrored, 3).held_out
    assert held[2:] == [index + 8 for index in held[:2]]
    assert circuits.find(net, circuits.Task(x, 0 * x, 0, 1), 3).report.held_out  # One counterfactual serves them all.


def test_the_seed_alone_decides():
    (net, task), state = planted(), torch.get_rng_state()
    first, same, other = (circuits.find(net, task, 8, seed=seed) for seed in (0, 0, 1))
    assert first.curve.equals(same.curve)
    assert first.held_out != other.held_out
    assert torch.equal(state, torch.get_rng_state())


def test_a_gap_near_zero_is_not_divided_by():
    net, task = planted()
    x = torch.stack(list(task.to_frame()["prompt"][:4]))
    with pytest.raises(lch.CentroidError, match="gap is near zero"):
        circuits.find(net, circuits.Task(x, x, 0, 1))
    with pytest.warns(UserWarning, match="mean gap is near zero"):
        report = circuits.Circuit([("neurons", 0, 0)]).evaluate(
            net, circuits.Task(torch.cat([x, -x]), torch.cat([-x, x]), 0, 1)
        )
    assert pd.isna(figures(report)).tolist() == [True, False, True, False]


@pytest.mark.parametrize("by_position", [False, True])
@pytest.mark.parametrize(
    ("host", "name"),
    [
        ("module", "neox"),
        ("module", "vit"),
        ("bridge", "gpt2"),
        ("bridge", "llama"),
        ("bridge", "opt"),
        ("hooked", "gemma2"),
        ("processed hooked", "gpt2"),
    ],
)
def test_edges_are_brute_force_path_patchings(host, name, by_position):
    task, judge = task_and_judge(name)
    units = [(*unit[:3], unit[3] if by_position else None) for unit in UNITS]
    circuit = circuits.Circuit(units)
    exact = circuit.edges(model_of(host, name), task, batch_size=2)
    found = exact.set_index(["source", "target"])["effect"]
    assert exact["exact"].all()
    assert found.abs().max() > 1e-4
    for source, target in ((s, t) for s in range(5) for t in (*range(s + 1, 5), -1)):
        expected = float(judge.edge(units[source], None if target < 0 else units[target]).mean())
        assert found.get((source, target), 0) == pytest.approx(expected, abs=2e-6)


@pytest.mark.parametrize("kind", BOTH)
def test_edges_pass_through_the_kinds_that_a_circuit_leaves_running(kind):
    task, judge = task_and_judge("gpt2", ragged=False, kinds=[kind])
    units = [(kind, 0, 1, 1), (kind, 1, 0, 3), (kind, 2, 1, 4)]
    found = circuits.Circuit(units).edges(model_of(), task).set_index(["source", "target"])["effect"]
    for source, target in ((0, 1), (0, 2), (1, 2), (0, -1), (2, -1)):
        expected = float(judge.edge(units[source], None if target < 0 else units[target]).mean())
        assert found[source, target] == pytest.approx(expected, abs=2e-6)
    assert (abs(found[0, -1]) > 1e-5) == (kind == "neurons")  # From an early token, only attention leads to the logits.


@pytest.mark.parametrize("host", ["module", "bridge"])
def test_a_hybrid_models_other_mixing_layers_are_held_with_its_heads(host, tmp_path):
    if not hasattr(transformers, "Lfm2ForCausalLM"):
        pytest.skip("this transformers has no LFM2")
    sizes = zoo.EVERY["llama"].options | {"layer_types": ["full_attention", "conv", "full_attention"]}
    plain = zoo.randomised(
        transformers.Lfm2ForCausalLM(transformers.Lfm2Config(**sizes, block_auto_adjust_ff_dim=False))
    )
    model, (tokens, others), layers = (
        zoo.placed(plain, torch.float32),
        zoo.placed(zoo.tokens()).split(1),
        plain.model.layers,
    )
    if host == "bridge":
        zoo.require_lens(4)
        from transformer_lens.model_bridge import TransformerBridge

        plain.save_pretrained(tmp_path)
        zoo.tokenizer().save_pretrained(tmp_path)
        model = TransformerBridge.boot_transformers(str(tmp_path), device=tokens.device)
    seen = []
    with layers[0].feed_forward.w2.register_forward_pre_hook(lambda _, args: seen.append(args[0][0, -1, 5])):
        residual = []
        with plain.model.embedding_norm.register_forward_pre_hook(lambda _, args: residual.append(args[0][0, -1])):
            plain(tokens), plain(others)
    moved = residual[0] + (seen[1] - seen[0]) * layers[0].feed_forward.w2.weight[:, 5]
    logits = plain.lm_head(plain.model.embedding_norm(torch.stack([residual[0], moved]))).detach()
    edges = circuits.Circuit([("neurons", 0, 5)], BOTH).edges(model, circuits.Task(tokens, others, 3, 4))
    assert edges["effect"][0] == pytest.approx(float(-(logits[:, 3] - logits[:, 4]).diff()), rel=1e-2)


def test_an_edges_estimate_is_right_for_a_small_change():
    model, (pixels, change) = zoo.shared("module", "vit", torch.float64), zoo.noise(2, 3, 3, 8, 8)
    task, circuit = circuits.Task(pixels, pixels + 0.001 * change, 0, 1), circuits.Circuit([unit[:3] for unit in UNITS])
    exact, estimated = (
        circuit.edges(model, task, n_exact=n).set_index(["source", "target"]).sort_index() for n in (99, 0)
    )
    assert estimated["effect"].to_numpy() == pytest.approx(exact["effect"].to_numpy(), rel=0.02)
    assert estimated["exact"].sum() == len(UNITS)


@pytest.mark.parametrize("host", ["module", "sdpa", "bridge", "processed hooked"])
def test_the_explanation(host):
    model = model_of(host, "llama")
    task, judge = task_and_judge("llama")
    found = circuits.Circuit([unit[:3] for unit in UNITS]).explain(model, task, processor=zoo.tokenizer())
    plain, path = oracle.model("llama"), judge.path()
    logits = plain.lm_head.weight @ (plain.model.norm.weight * plain.model.layers[1].mlp.down_proj.weight[:, 7])
    own = found.tokens[found.tokens["unit"] == 3]
    assert own["token"].iloc[[0, -1]].tolist() == [
        zoo.tokenizer().decode([i]) for i in (logits.argmax(), logits.argmin())
    ]
    assert own["logit"].iloc[0] == pytest.approx(float(logits.max() - logits.mean()), rel=1e-3)
    effects, own = path[..., 2 + zoo.D_MLP + 2 + 7], found.examples[found.examples["unit"] == 3]
    assert own["example"].tolist() == effects.sum(dim=1).abs().argsort(descending=True).tolist()
    assert found.effect_map["effect"].sum() == pytest.approx(float(path.sum()) / 3, rel=0.05)
    assert set(found.attention["unit"]) == {0, 2}
    for row in found.attention.itertuples():
        _, layer, head, _ = UNITS[row.unit]
        pattern = plain(judge.prompts[row.example][None], output_attentions=True).attentions[layer]
        assert row.weights == pytest.approx(pattern[0, head, row.query].tolist(), abs=1e-5)


@pytest.mark.parametrize("by_position", [False, True])
@pytest.mark.parametrize("baseline", ["counterfactual", "mean", "position_mean", "zero"])
@pytest.mark.parametrize("host", ["module", "bridge", "processed hooked"])
@pytest.mark.usefixtures("few_steps")
def test_knocking_out_and_keeping_only_in_ones_own_code(host, baseline, by_position):
    model, (task, judge) = model_of(host), task_and_judge("gpt2", 4, ragged=False, baseline=baseline)
    tokens, others = (zoo.placed(torch.stack(list(task.to_frame()[side]))) for side in ("prompt", "counterfactual"))
    circuit = circuits.find(model, task, 8, BOTH, baseline, by_position, held_out=0)
    options = {"counterfactuals": others} if baseline == "counterfactual" else {}

    def metrics():
        output = model(tokens)
        return [float(judge.metric(row, i)) for i, row in enumerate(getattr(output, "logits", output).detach())]

    for context, value in ((circuit.knockout, 1), (circuit.only, 0)):
        with context(model, **options):
            assert metrics() == pytest.approx(
                judge.values(judge.mask(value, units_in(circuit.to_frame()))).tolist(), abs=1e-4
            )
    assert metrics() == pytest.approx(judge.values({}).tolist(), abs=1e-4)


@pytest.mark.parametrize("host", ["module", "bridge", "hooked"])
def test_positions_follow_a_key_value_cache_in_generate(host):
    model, tokens = model_of(host), zoo.placed(zoo.tokens(1, 2))
    circuit = circuits.Circuit([("neurons", layer, index, 3) for layer in range(3) for index in range(zoo.D_MLP)])
    outputs, (block, *_) = [], reversed(model.transformer.h if host == "module" else model.blocks)
    watching = block.mlp.register_forward_hook(lambda _, __, output: outputs.append(output[0, -1]))
    with circuit.knockout(model, baseline="zero"), torch.no_grad(), watching:
        model.generate(
            tokens,
            max_new_tokens=4,
            do_sample=False,
            **{"min_new_tokens": 4} if host == "module" else {"stop_at_eos": False, "verbose": False},
        )
    bias = oracle.model("gpt2").transformer.h[2].mlp.c_proj.bias.float()
    assert [torch.allclose(output.cpu(), bias) for output in outputs] == [False, False, True, False]


def test_saving_and_damage(tmp_path):
    net, task = planted()
    circuit, file, rng = circuits.find(net, task, 6), tmp_path / "a.safetensors", random.Random(0)
    circuit.save(file)
    whole = file.read_bytes()
    for place in [None, *rng.sample(range(len(whole)), 200)]:
        file.write_bytes(
            whole
            if place is None
            else whole[:place] + bytes([whole[place] ^ 1 << rng.randrange(8)]) + whole[place + 1 :]
        )
        try:
            loaded = circuits.Circuit.load(file)
        except lch.DataError:
            assert place is not None
            continue
        assert loaded.to_frame().equals(circuit.to_frame())
        assert loaded.curve.equals(circuit.curve)
        assert (loaded.report, loaded.held_out, loaded.evaluate(net, task)) == (
            circuit.report,
            circuit.held_out,
            circuit.evaluate(net, task),
        )


@pytest.mark.filterwarnings("ignore:This circuit's means")
@pytest.mark.parametrize(("version", "means"), [(1, "mean of all tokens"), (2, "position_mean")])
def test_each_version_opens_and_keeps_its_own_means(version, means, tmp_path):
    circuit = circuits.Circuit.load(FIXTURES / f"circuit-{version}.safetensors")
    assert (len(circuit), circuit.units, circuit.by_position) == (6, BOTH, True)
    assert (circuit.baseline, circuit.goal) == [("mean", "keep"), ("position_mean", "both")][version - 1]
    assert (circuit.curve["size"].tolist(), circuit.report.held_out, len(circuit.held_out)) == ([1, 5, 6], True, 3)
    fitted = [prompt for i, prompt in enumerate(examples("gpt2", 12)[0]) if i not in circuit.held_out]
    task, judge = task_and_judge("gpt2", 12, baseline=means, reference=fitted)
    circuit.save(tmp_path / "again")
    for own in (circuit, circuits.Circuit.load(tmp_path / "again")):
        report = own.evaluate(model_of(), task)
        assert (figures(report), report.n_fitted) == (pytest.approx(judge.report(own.to_frame()), abs=1e-3), 9)
        assert (own.report, own.report.intervals, own.summary()) == (
            circuit.report,
            circuit.report.intervals,
            repr(circuit),
        )
        with own.only(model_of()):
            kept = judge.metric(model_of()(zoo.placed(judge.prompts[0][None]))[0].detach(), 0)
        assert float(kept) == pytest.approx(float(judge.values(judge.mask(0, units_in(own.to_frame())))[0]), abs=1e-4)
    assert "unexplained" in circuit.summary()
    assert lch.plots.circuit_curve(circuit).data


@pytest.mark.parametrize(
    ("units", "message"),
    [
        ([], "one or more"),
        ([(1, 2)], "tuples"),
        ([("heads", 0, 0), ("heads", 0, 1, 2)], "or none"),
        ([("heads", 0, 2)], "no head 0.2"),
    ],
)
def test_mistaken_units(units, message):
    with pytest.raises(lch.CentroidError, match=message):
        circuits.Circuit(units).evaluate(model_of(), circuits.Task("a cat", toward=" sat"))


@pytest.mark.slow
def test_two_processes_find_what_one_does(tmp_path):
    from lch_lens.cli import main

    rows = [
        (f"{a} {b}", f"{a} {c}", " sat", " ran")
        for a in ("the", "a", "an", "on")
        for b, c in (("cat", "dog"), ("mat", "on"))
    ]
    pd.DataFrame(rows, columns=["clean", "corrupted", "correct", "incorrect"]).to_csv(tmp_path / "a.csv")
    words = [
        "circuit",
        zoo.checkpoint("gpt2"),
        str(tmp_path / "a.csv"),
        "--size",
        "7",
        "--batch-size",
        "2",
        "--device",
        "cpu",
    ]
    assert main([*words, "--save", str(tmp_path / "one")]) == 0
    torchrun(*words, "--save", tmp_path / "two", "--html", tmp_path / "two.html")
    one, two = (circuits.Circuit.load(tmp_path / name) for name in ("one", "two"))
    pd.testing.assert_frame_equal(one.to_frame(), two.to_frame(), rtol=1e-3)
    pd.testing.assert_frame_equal(one.curve, two.curve, rtol=1e-3)


def test_a_circuit_keeps_its_scope_and_refuses_counterfactuals_of_other_lengths():
    model, task = model_of(), circuits.Task(["the cat", "a dog sat"], ["the dog", "a cat sat"], " on", " ran")
    circuit = circuits.find(model, task, 4, layers=[2], by_position=True, held_out=0)
    assert "of all the neurons in layers 2" in circuit.summary()
    assert circuits.Circuit(circuit.to_frame()[:3]).evaluate(model, task) == replace(
        circuit.top(3).evaluate(model, task), n_fitted=None
    )
    with (
        pytest.raises(lch.CentroidError, match="as many tokens"),
        circuit.only(model, counterfactuals=["a cat sat", "the dog"]),
    ):
        model(["the cat", "a dog sat"])
