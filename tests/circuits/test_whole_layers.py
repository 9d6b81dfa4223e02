"""The kinds with one unit in each layer, "mlps" and "residual", against activation patching by hand."""

import json

import pytest
import torch
from torch import nn

import lch_lens as lch
from lch_lens import circuits, plots
from lch_lens.cli import main
from tests import zoo
from tests.circuits.helpers import QUIET, figures, logits_of, model_of, planted, task_and_judge
from tests.circuits.tracing.test_trace import OTHER, PROMPT, TEXTS, edge_by_autograd, metric
from tests.judge.patching import Patching, units_in
from tests.sae.dictionaries import dictionary_for
from tests.settings import assert_close

pytestmark = QUIET
KINDS = ["mlps", "residual"]
LAYERS = range(zoo.N_LAYERS)
DESIGNS = ("gpt2", "neox", "gptj", "llama", "gemma2", "opt", "bloom", "mixtral", "bert", "vit")
MODELS = [
    *((host, name) for host in ("module", "bridge") for name in DESIGNS),
    *(("module", name) for name in ("falcon", "olmo2", "glm4", "gemma4")),
    *(("hooked", name) for name in ("gpt2", "neox", "gemma2", "bloom", "mixtral")),
    *((host, "gpt2") for host in ("processed bridge", "processed hooked")),
]


def column(effects):
    return torch.tensor(effects.to_frame()["effect"].to_numpy())


def patched_one_by_one(judge, table):
    """Return the mean effect of putting each of a table's units at its baseline, alone."""
    whole = judge.values(judge.mask(1))
    return torch.stack([(whole - judge.values(judge.mask(1, [unit]))).mean() for unit in units_in(table)])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("host", "name"), MODELS)
def test_exact_effects_by_position_are_activation_patching(host, name, kind):
    shared = () if name == "vit" else (2, 1)
    task, judge = task_and_judge(name, 2, shared=shared, kinds=[kind])
    # However few are asked for, every layer and position is really patched.
    effects = circuits.effects(model_of(host, name), task, kind, method="exact", by_position=True, n_exact=1)
    table = effects.to_frame()
    assert table["exact"].all()
    assert units_in(table) == [(kind, layer, 0, position) for position in range(5) for layer in LAYERS]
    assert_close(column(effects), patched_one_by_one(judge, table), torch.float32)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("baseline", ["counterfactual", "mean", "position_mean", "zero"])
@pytest.mark.parametrize(("host", "name"), [("module", "gemma2"), ("lens", "gpt2"), ("processed bridge", "gpt2")])
def test_every_baseline_matches_the_judge(host, name, baseline, kind):
    model = model_of(host, name)
    task, judge = task_and_judge(name, 2, baseline=baseline, kinds=[kind])
    exact = circuits.effects(model, task, kind, baseline, "exact")
    assert_close(column(exact), patched_one_by_one(judge, exact.to_frame()), torch.float32)
    by_gradient = circuits.effects(model, task, kind, baseline, "gradient", by_position=True)
    assert column(by_gradient) == pytest.approx(judge.gradients(1).flatten(1).mean(dim=0), rel=1e-3, abs=1e-5)


def test_patching_any_layers_whole_stream_gives_the_counterfactuals_metric():
    task, judge = task_and_judge("llama", kinds=["residual"])
    gap = float((judge.values(judge.mask(1)) - judge.values(judge.mask(0))).mean())
    effects = circuits.effects(model_of("module", "llama"), task, "residual", method="exact")
    assert column(effects).tolist() == pytest.approx([gap] * zoo.N_LAYERS, rel=1e-4)


def judge_of_layer(kind, layer):
    task, judge = task_and_judge("gpt2", 4, ragged=False, kinds=[kind])
    judge.keys = [(kind, layer)]
    return task, judge


def test_integrated_gradients_share_out_the_gap_among_mlps_and_heads_or_one_streams_positions():
    task, judge = task_and_judge("gpt2", kinds=["heads", "mlps"])
    effects = circuits.effects(model_of(), task, ["mlps", "heads"], n_steps=10)
    assert column(effects) == pytest.approx(judge.path().sum(dim=1).mean(dim=0), abs=2e-3)
    task, judge = judge_of_layer("residual", 1)
    effects = circuits.effects(model_of(), task, "residual", by_position=True, layers=1, n_steps=10)
    assert column(effects) == pytest.approx(judge.path().flatten(1).mean(dim=0), abs=2e-3)
    assert effects.completeness == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("kind", KINDS)
def test_a_circuit_is_found_saved_explained_and_compared(kind, tmp_path):
    model = model_of()
    if kind == "mlps":
        task, judge = task_and_judge("gpt2", 4, ragged=False, kinds=["heads", "mlps"])
        circuit = circuits.find(model, task, 12, ["heads", "mlps"], by_position=True, held_out=0)
    else:
        task, judge = judge_of_layer(kind, 1)
        circuit = circuits.find(model, task, 2, kind, by_position=True, held_out=0, layers=1)
    assert kind in set(circuit.to_frame()["kind"])
    assert figures(circuit.report) == pytest.approx(judge.report(circuit.to_frame()), abs=1e-3)
    assert {"mlps": "MLP", "residual": "residual vector"}[kind] in circuit.summary()

    circuit.save(tmp_path / "circuit.safetensors")
    loaded = circuits.Circuit.load(tmp_path / "circuit.safetensors")
    tokens = zoo.placed(zoo.tokens())
    with circuit.only(model):
        expected = logits_of(model(tokens))
    with loaded.only(model):
        assert torch.equal(logits_of(model(tokens)), expected)
    assert circuits.compare(circuit, loaded, model).overlap == 1

    explanation = loaded.explain(model, task, n_examples=16, n_exact=100, processor=zoo.tokenizer())
    units = units_in(circuit.to_frame())
    for edge in explanation.edges.head(12).itertuples():
        expected = judge.edge(units[edge.source], None if edge.target < 0 else units[edge.target])
        assert edge.effect == pytest.approx(float(expected.mean()), abs=1e-5)
    plots.write_circuit_page(tmp_path / "circuit.html", loaded, explanation)


@pytest.mark.parametrize(
    ("host", "name"), [("module", "gpt2"), ("module", "neox"), ("bridge", "gemma2"), ("hooked", "gpt2")]
)
def test_a_graph_of_heads_and_mlps_is_the_judges(host, name, tmp_path):
    model = model_of(host, name)
    graph = circuits.trace(model, PROMPT[None], 3, size=12, reference=TEXTS, units=["heads", "mlps"])
    judge = Patching(name, [PROMPT], [OTHER], metric, "mean", ["heads", "mlps"], reference=TEXTS)
    nodes = graph.nodes[graph.nodes["kind"] != "tokens"]
    assert nodes["measured"].to_numpy() == pytest.approx(patched_one_by_one(judge, nodes).numpy(), abs=1e-5)

    units = units_in(graph.nodes)
    edges = graph.edges[graph.edges["source"].isin(nodes.index)][["source", "target", "via", "effect"]]
    into_mlps = edges[edges["target"].map(nodes["kind"]) == "mlps"]
    from_mlps = edges[edges["source"].map(nodes["kind"]) == "mlps"]
    for chosen in (into_mlps, from_mlps):
        assert len(chosen)
        for source, target, via, effect in chosen.head(4).itertuples(index=False):
            target_unit = None if target < 0 else units[target]
            expected = edge_by_autograd(judge, units[source], target_unit, via if isinstance(via, str) else None)
            assert effect == pytest.approx(expected, rel=2e-3, abs=1e-6)

    graph.save(tmp_path / "graph.safetensors")
    with circuits.Graph.load(tmp_path / "graph.safetensors").knockout(model):
        left = float(metric(logits_of(model(zoo.placed(PROMPT[None])))[0]))
    assert graph.metric - left == pytest.approx(graph.checks["measured"][0], abs=1e-4)
    graph.to_neuronpedia(tmp_path / "graph.json")
    assert "mlp" in {node["feature_type"] for node in json.loads((tmp_path / "graph.json").read_text())["nodes"]}
    plots.write_graph_page(tmp_path / "graph.html", graph)


def test_in_a_graph_an_sae_of_an_mlps_output_takes_that_mlps_place():
    model = model_of("module")
    sae = dictionary_for(model, "gpt2", "mlp_out").sae
    nodes = circuits.trace(model, PROMPT[None], 3, size=30, reference=TEXTS, units=["mlps", sae]).nodes
    assert set(nodes["layer"][nodes["kind"] == "mlps"]) == {0, 2}


def test_a_random_mlp_to_compare_with_is_of_another_layer():
    checks = circuits.trace(model_of(), PROMPT[None], 3, size=1, reference=TEXTS, units="mlps").checks
    assert checks["size"][:2].tolist() == [1, 1]


def test_a_reference_has_their_means_if_it_was_asked_to():
    model = model_of()
    task, _ = task_and_judge("gpt2")
    with pytest.raises(lch.CentroidError, match="given as units="):
        circuits.effects(model, task, "mlps", reference=circuits.Reference.of(model, TEXTS))
    reference = circuits.Reference.of(model, TEXTS, units=KINDS)
    for kind in KINDS:
        stored, fresh = (
            circuits.effects(model, task, kind, method="exact", reference=data) for data in (reference, TEXTS)
        )
        assert_close(column(stored), column(fresh), torch.float32)


def test_what_has_no_meaning_is_refused_with_the_cause():
    model = model_of("module")
    task, _ = task_and_judge("gpt2")
    circuit = circuits.Circuit([("residual", 1, 0, 2)], baseline="zero")
    sae = dictionary_for(model, "gpt2", "mlp_out").sae
    for call in (
        lambda: circuits.effects(model, task, "residual"),
        lambda: circuits.find(model, task, 2, "residual", by_position=True),
        lambda: circuit.only(model),
        lambda: circuit.evaluate(model, task),
        lambda: circuit.edges(model, task),
        lambda: circuit.explain(model, task),
        lambda: circuit.stability(model, task),
    ):
        with pytest.raises(lch.CentroidError, match="each layer alone carries everything"):
            call()
    for units, cause in (
        (["mlps", "neurons"], "An MLP is made of neurons"),
        (["experts", "mlps"], "made of experts"),
        (["heads", "residual"], "no other kind"),
        (["residual", sae], "no SAE"),
    ):
        with pytest.raises(lch.CentroidError, match=cause):
            circuits.effects(model, task, units, method="exact")
    with pytest.raises(lch.CentroidError, match="edges run through"):
        circuits.trace(model, PROMPT[None], units="residual")
    with pytest.raises(lch.CentroidError, match="its index is 0, not 1"):
        circuits.Circuit([("mlps", 1, 1)]).knockout(model, baseline="zero")


def test_a_network_without_blocks_has_mlps_and_no_stream():
    network, task = planted()
    effects = circuits.effects(network, task, "mlps")
    assert column(effects).tolist() == pytest.approx([effects.gap])
    with pytest.raises(lch.SpanError, match="no transformer blocks"):
        circuits.effects(network, task, "residual", method="exact")


def test_several_streams_side_by_side_are_refused():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.mlp = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 4))

        def forward(self, streams):
            return streams + self.mlp(streams.mean(dim=2))[:, :, None]

    class TwoStreams(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList([Block(), Block()])

        def forward(self, x):
            streams = torch.stack([x, -x], dim=2)
            for block in self.blocks:
                streams = block(streams)
            return streams.mean(dim=(1, 2))

    model = zoo.placed(zoo.randomised(TwoStreams()), torch.float32)
    task = circuits.Task(zoo.noise(2, 3, 4), zoo.noise(2, 3, 4, seed=2), toward=0, versus=1)
    with pytest.raises(lch.SpanError, match="one vector of 4 entries"):
        circuits.effects(model, task, "residual", method="exact")


@pytest.mark.parametrize("kind", KINDS)
def test_an_encoder_decoder_is_patched_layer_by_layer(kind):
    task = circuits.Task(list(zoo.tokens()), list(zoo.tokens(seed=2)), toward=3, versus=4)
    effects = circuits.effects(model_of("module", "t5"), task, kind, method="exact")
    assert len(column(effects)) == 2 * zoo.N_LAYERS
    if kind == "residual":  # Each of the encoder's streams is all that the decoder sees of the prompt.
        gap = circuits.effects(model_of("module", "t5"), task, kind, layers=0).gap
        assert column(effects)[: zoo.N_LAYERS].tolist() == pytest.approx([gap] * zoo.N_LAYERS, rel=1e-3)


@pytest.mark.parametrize("name", ["gpt2", "mixtral"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_model_in_half_precision_gives_float32s_effects(name, kind):
    task, judge = task_and_judge(name, 2, kinds=[kind])
    effects = circuits.effects(zoo.shared("module", name, torch.bfloat16), task, kind, method="exact")
    # Casting a model also rounds its rotary frequencies, which the judge keeps whole.
    assert column(effects) == pytest.approx(patched_one_by_one(judge, effects.to_frame()), rel=1e-3)


def test_the_command_line_takes_them(tmp_path, capsys):
    model = zoo.checkpoint("gpt2")
    task = ["the cat sat on", "a dog ran on", "--toward", "mat", "--versus", "cat", "--size", "1"]
    assert main(["circuit", model, *task, "--units", "mlps"]) == 0
    assert main(["circuit", model, *task, "--units", "residual", "--by-position", "--layers", "1"]) == 0
    reference = str(tmp_path / "reference.safetensors")
    assert main(["trace", model, "the cat sat on", "--units", "mlps", "--save-reference", reference]) == 0
    assert "MLP" in capsys.readouterr().out


def test_mistakes_in_a_table_of_whole_layers_are_named():
    task, _ = task_and_judge("gpt2")
    with pytest.raises(lch.CentroidError, match="its index is 0, not 5"):
        circuits.Circuit([("mlps", 1, 5)]).evaluate(model_of(), task)
    with pytest.raises(lch.CentroidError, match="has no rows"):
        circuits.Circuit(circuits.Circuit([("mlps", 1, 0)]).to_frame().query("layer > 99"))
