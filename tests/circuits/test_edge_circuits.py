"""Circuits of edges: their paths, their figures, and their files."""

import itertools
import json
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch

import lch_lens as lch
from lch_lens import circuits
from lch_lens.cli import main
from lch_lens.patching.patcher import Patcher
from lch_lens.patching.units.edge_graph import EdgeGraph, best_edges_on_paths
from tests import zoo
from tests.circuits.helpers import QUIET, model_of, task_and_judge
from tests.judge.forward import Pass, edges_of
from tests.judge.patching import examples, under_edges
from tests.judge.transformer import transformer
from tests.settings import FIXTURES

pytestmark = [QUIET, pytest.mark.usefixtures("few_steps")]
EDGES, PARTS = edges_of("gpt2"), examples("gpt2", 4)
TASK = circuits.Task(*PARTS)


def pairs_in(table):
    return list(zip(table["source"], table["target"], strict=True))


def dangling(edges):
    links = {(source, target.partition("<")[0]) for source, target in edges}
    reached, leading = {"input"}, {"logits"}
    for _, (source, target) in itertools.product(links, links):
        reached |= {target} if source in reached else set()
        leading |= {source} if target in leading else set()
    return [(source, target) for source, target in links if source not in reached or target not in leading]


@torch.no_grad()
def by_hand(kept, rows=range(4)):
    keep, metrics = {edge: float(edge in kept) for edge in EDGES}, []
    for prompt, other, toward, versus in ([part[row] for part in PARTS] for row in rows):
        logits = under_edges("gpt2", prompt, keep, Pass(transformer("gpt2"), other).seen)
        metrics.append(float(logits[toward] - logits[versus]))
    return np.array(metrics)


def test_gpt2_has_mibs_number_of_edges():
    assert EdgeGraph([12] * 12, [True] * 12, False, 768).count == 32491


def test_any_ranking_gives_a_circuit_of_its_size_in_which_nothing_dangles():
    random = np.random.default_rng(0)
    for size in [1, 2, *random.integers(5, len(EDGES), 40), len(EDGES)]:
        ranking = pd.DataFrame([EDGES[i] for i in random.permutation(len(EDGES))], columns=["source", "target"])
        chosen = pairs_in(ranking.iloc[best_edges_on_paths(ranking, size)])
        assert (len(set(chosen)), dangling(chosen)) == (size, [])
        if not dangling(top := pairs_in(ranking[:size])):
            assert set(chosen) == set(top)


def test_a_vision_transformers_circuit_is_whole_paths_of_its_edges():
    task = circuits.Task(*zoo.noise(2, 2, 3, 8, 8), 0, 1)
    found = pairs_in(circuits.find(model_of("lens", "vit"), task, 10, "edges", held_out=0).to_frame())
    assert (len(set(found) & set(edges_of("vit"))), dangling(found)) == (10, [])


@pytest.mark.parametrize(("goal", "baseline"), [("both", None), ("keep", "mean"), ("remove", "zero")])
def test_a_found_circuit(goal, baseline, tmp_path):
    circuit = circuits.find(model_of(), TASK, 12, "edges", baseline, goal=goal, held_out=0)
    edges = pairs_in(table := circuit.to_frame())
    assert list(table) == ["source", "target", "effect", "stderr", "circuit_origin"]
    assert (len(edges), dangling(edges)) == (12, [])
    assert dangling(pairs_in(circuit.top(10).to_frame())) == []
    circuit.save(tmp_path / "a")
    report = circuits.Circuit.load(tmp_path / "a").evaluate(model_of("module"), TASK)
    assert (report.error, report.remainder) == pytest.approx((circuit.report.error, circuit.report.remainder), rel=1e-3)
    if baseline is None:
        whole, empty, kept, removed = map(by_hand, (EDGES, [], edges, set(EDGES) - set(edges)))
        expected = np.abs([kept - whole, removed - empty]).mean(axis=1) / np.abs(whole - empty).mean()
        assert [report.error, report.remainder] == pytest.approx(expected, rel=1e-3)


def test_exact_effects_and_an_explanation():
    chosen = [("input", "a1.h1<k>"), ("input", "m0"), ("m0", "a1.h1<v>"), ("a1.h1", "logits")]
    expected = {edge: (by_hand(EDGES, [0]) - by_hand(set(EDGES) - {edge}, [0]))[0] for edge in chosen}
    found = circuits.effects(model_of(), TASK[0], "edges", method="exact").to_frame().set_index(["source", "target"])
    assert found["effect"][chosen].tolist() == pytest.approx(list(expected.values()), abs=1e-5)
    explanation = circuits.Circuit(chosen).explain(model_of(), TASK[0])
    edges = explanation.edges.set_index(["source_name", "target_name"])
    assert edges.loc[("MLP 0", "head 1.1"), ["effect", "via"]].tolist() == [
        pytest.approx(expected[chosen[2]], abs=1e-5),
        "value",
    ]
    assert edges.loc[("the input", "head 1.1"), "via"] == "key"
    path = (
        circuits.effects(model_of(), TASK[0], "edges", n_steps=5).to_frame().set_index(["source", "target"])["effect"]
    )
    nodes = explanation.nodes.set_index("kind")["effect"]
    assert nodes["input"] == pytest.approx(path[chosen[:2]].sum(), abs=1e-5)


@pytest.mark.parametrize(("host", "name"), [("module", "llama"), ("lens", "gpt2"), ("module", "bert")])
def test_an_edge_between_units_says_which_of_a_heads_inputs_it_goes_through(host, name):
    """With two of the three inputs of layer 1 cut off from everything, all of an edge goes through the third."""
    task, circuit = task_and_judge(name)[0], circuits.Circuit([("heads", 0, 0), ("heads", 1, 1), ("neurons", 1, 3)])
    whole = circuit.edges(model_of(host, name), task, n_exact=0).set_index(["source", "target"])
    assert whole["via"].notna().tolist() == [edge == (0, 1) for edge in whole.index]
    parts = whole.loc[(0, 1), ["query", "key", "value"]].astype(float)
    if name != "llama":  # In that one the three interact.
        assert parts.sum() == pytest.approx(whole["effect"][0, 1], abs=0.1 * parts.abs().sum())
    for via in ("query", "key", "value") if name == "llama" else ():
        model = zoo.load(host, name, torch.float32)
        for other in set("qkv") - {via[0]}:
            linear = model.get_submodule(f"model.layers.1.self_attn.{other}_proj")
            linear.register_forward_hook(
                lambda _, __, y: 0 * y + torch.arange(y[0].numel()).view(y.shape[1:]).cos().to(y)
            )
        edge = circuit.edges(model, task, n_exact=0).set_index(["source", "target"]).loc[(0, 1)]
        assert (edge["via"], edge[via]) == (via, pytest.approx(edge["effect"], rel=1e-3))


@pytest.mark.filterwarnings("ignore:MIB will prune")
def test_mibs_file_and_curve(tmp_path):
    scores, circuit = circuits.effects(model_of(), TASK, "edges", method="gradient"), circuits.Circuit(EDGES[-2:])
    scores.to_mib(tmp_path / "scores.json")
    circuit.to_mib(tmp_path / "circuit.json", model_of())
    content = json.loads((tmp_path / "circuit.json").read_text())
    assert content["cfg"] == {"n_layers": 3, "n_heads": 2, "parallel_attn_mlp": False, "d_model": 16}
    assert list(content["edges"]) == ["->".join(edge) for edge in EDGES]
    assert [name for name, node in content["nodes"].items() if node["in_graph"]] == ["a2.h1", "m2", "logits"]
    assert pairs_in(circuits.Circuit.from_mib(tmp_path / "circuit.json").to_frame()) == EDGES[-2:]
    read = circuits.Effects.from_mib(tmp_path / "scores.json")
    assert read.to_frame()["effect"].equals(scores.to_frame()["effect"])
    assert len(circuits.Circuit.from_mib(tmp_path / "scores.json", size=9)) == 9

    curve, shares = (
        circuits.mib_curve(model_of(), TASK[0], read),
        [0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1],
    )
    whole, empty, order = by_hand(EDGES, [0]), by_hand([], [0]), pairs_in(scores.top(len(EDGES)))
    misses = [abs((whole - by_hand(order[: int(share * len(EDGES))], [0])) / (whole - empty))[0] for share in shares]
    assert curve.cmd == pytest.approx(np.diff(shares) @ np.convolve(misses, [0.5, 0.5], "valid"), rel=1e-3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda content: content.pop("cfg"), "isn't MIB's file"),
        (lambda content: content["edges"].update({"m2->m1": {"score": 1, "in_graph": True}}), "no edge 'm2->m1'"),
        (lambda content: content["edges"]["m2->logits"].update(in_graph=False), "Pass size="),
        (lambda content: content["cfg"].update(n_layers=10**9), "limit"),
    ],
)
@pytest.mark.filterwarnings("ignore:MIB will prune")
def test_a_wrong_file_is_refused(tmp_path, change, message):
    circuits.Circuit([("m2", "logits")]).to_mib(file := tmp_path / "a.json", model_of())
    change(content := json.loads(file.read_text()))
    file.write_text(json.dumps(content))
    with pytest.raises(lch.CentroidError, match=message):
        circuits.Circuit.from_mib(file)


def test_the_command_and_the_file_of_version_3(tmp_path):
    words = ["the cat", "a dog", "--toward", " sat", "--versus", " ran", "--size", "8", "--units", "edges"]
    files = [word for flag in ("mib", "html", "save") for word in (f"--{flag}", str(tmp_path / flag))]
    assert main(["circuit", zoo.checkpoint("gpt2"), *words, *files]) == 0
    saved, shared = circuits.Circuit.load(tmp_path / "save"), circuits.Circuit.from_mib(tmp_path / "mib")
    assert (len(saved), circuits.compare(saved, shared).overlap) == (8, 1)
    assert circuits.compare(saved, shared).p_value < 0.01

    old = circuits.Circuit.load(FIXTURES / "circuit-3.safetensors")
    assert old.evaluate(model_of(), TASK).error == pytest.approx(old.report.error, rel=1e-3)
    old.to_mib(tmp_path / "old.json")
    with old.knockout(model_of(), baseline="mean"):
        assert model_of()("a cat").isfinite().all()


@pytest.mark.parametrize(
    "call",
    [
        lambda: circuits.find(model_of(), TASK, 5, ["edges", "heads"]),
        lambda: circuits.find(model_of(), TASK, 5, "edges", layers=[1]),
        lambda: circuits.find(model_of(), TASK, 5, "edges", by_position=True),
        lambda: circuits.Circuit([("a0.h0", "a1.h0")]),
        lambda: circuits.Circuit([("a1.h0", "a1.h1<q>")]).evaluate(model_of(), TASK),
        lambda: circuits.Circuit([("heads", 1, 0)]).to_mib("a.json", model_of()),
    ],
)
def test_mistakes(call):
    with pytest.raises(lch.CentroidError, match="edge"):
        call()


def test_a_mib_file_with_an_edge_that_has_no_target_is_refused(tmp_path):
    cfg = {"n_layers": 1, "n_heads": 1, "parallel_attn_mlp": False}
    (tmp_path / "a.json").write_text(json.dumps({"cfg": cfg, "edges": {"input": {"score": 1, "in_graph": True}}}))
    with pytest.raises(lch.CentroidError, match="isn't MIB's file"):
        circuits.Circuit.from_mib(tmp_path / "a.json")


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([], "isn't MIB's file"),
        (None, "isn't MIB's file"),
        ({"m0": "yes"}, "isn't MIB's file"),
        ({"m0": {"neurons": 3}}, "isn't MIB's file"),
        ({"m0": {"neurons": [1, 0]}}, "only some neurons"),
    ],
)
def test_a_mib_file_with_malformed_or_partial_nodes_is_refused(tmp_path, nodes, message):
    cfg = {"n_layers": 1, "n_heads": 1, "parallel_attn_mlp": False}
    edges = {"input->logits": {"score": 1, "in_graph": True}}
    (tmp_path / "a.json").write_text(json.dumps({"cfg": cfg, "nodes": nodes, "edges": edges}))
    with pytest.raises(lch.CentroidError, match=message):
        circuits.Circuit.from_mib(tmp_path / "a.json")


def test_the_edges_among_units_share_their_passes():
    circuit = circuits.Circuit([("heads", layer, head) for layer in range(3) for head in range(2)])
    model = model_of("module")
    tables, n_passes = [], []
    for batch_size in (1, None):
        with mock.patch.object(Patcher, "run_with_edits", autospec=True, side_effect=Patcher.run_with_edits) as run:
            tables.append(circuit.edges(model, TASK[0], batch_size=batch_size).sort_values(["source", "target"]))
        n_passes.append(run.call_count)
    assert n_passes[1] < n_passes[0] / 2
    columns = ["effect", "query", "key", "value"]
    np.testing.assert_allclose(tables[1][columns], tables[0][columns], atol=1e-4)
