"""The files of MIB and of Neuronpedia, against the rules by which those tools read them."""

import json
import re
from dataclasses import replace

import pandas as pd
import pytest

import lch_lens as lch
from lch_lens import circuits
from lch_lens.cli import main
from tests import zoo
from tests.circuits.helpers import QUIET, model_of
from tests.judge.forward import edges_of
from tests.settings import FIXTURES

pytestmark = QUIET
CFG = {"n_layers": 3, "n_heads": 2, "parallel_attn_mlp": False}
EDGE_NAMES = ["->".join(edge) for edge in edges_of("gpt2")]
PATHS = [("input", "a0.h1<v>"), ("a0.h1", "m1"), ("m1", "logits"), ("input", "logits")]
NODE_SCORES = {"input": 9, "a0.h0": 0.1, "a0.h1": -3, "m0": 0.5, "m2": 2}


def saved(tmp_path, nodes, edges):
    (tmp_path / "a.json").write_text(json.dumps({"cfg": CFG, "nodes": nodes, "edges": edges}))
    return tmp_path / "a.json"


def test_mibs_signed_ranking_recovers_a_circuit_with_edges_that_hinder(tmp_path):
    table = pd.DataFrame(PATHS, columns=["source", "target"]).assign(effect=[0.5, -2.0, 1.0, 0.0])
    circuits.Circuit(table).to_mib(tmp_path / "a.json", model_of())
    edges = json.loads((tmp_path / "a.json").read_text())["edges"]
    ranked = sorted(edges, key=lambda name: -edges[name]["score"])
    assert ranked[:4] == ["->".join(edge) for edge in PATHS]
    assert edges[ranked[3]]["score"] > edges[ranked[4]]["score"]
    assert circuits.Circuit.from_mib(tmp_path / "a.json").to_frame()[list(table)].equals(table)


def test_edges_that_mib_would_prune_are_named(tmp_path):
    with pytest.warns(UserWarning, match="prune 1 of this circuit's 5 edges, such as m0->m1"):
        circuits.Circuit([("m0", "m1"), *PATHS]).to_mib(tmp_path / "a.json", model_of())


@pytest.mark.parametrize("score", [2, 0, None])
def test_nodes_may_be_booleans(tmp_path, score):
    edges = {name: {"score": score, "in_graph": tuple(name.split("->")) in PATHS} for name in EDGE_NAMES}
    table = circuits.Circuit.from_mib(saved(tmp_path, {"input": True, "m0": False, "m1": True}, edges)).to_frame()
    assert set(zip(table["source"], table["target"], strict=True)) == set(PATHS)
    assert (table["effect"] == 2).all() if score else table["effect"].isna().all()


def test_a_file_that_scores_only_nodes_gives_heads_and_mlps(tmp_path):
    kept = ["input", "a0.h1", "m2", "logits"]
    joining = [edge for edge in edges_of("gpt2") if edge[0] in kept and edge[1].partition("<")[0] in kept]
    nodes = {name: {"score": score, "in_graph": name in kept} for name, score in NODE_SCORES.items()}
    edges = {name: {"score": 0.0, "in_graph": tuple(name.split("->")) in joining} for name in EDGE_NAMES}
    file = saved(tmp_path, nodes, edges)
    columns = ["kind", "layer", "index", "effect"]
    best = [["heads", 0, 1, -3], ["mlps", 2, 0, 2], ["mlps", 0, 0, 0.5]]
    assert circuits.Circuit.from_mib(file, size=3).to_frame()[columns].to_numpy().tolist() == best
    assert circuits.Effects.from_mib(file).top(3)[columns].to_numpy().tolist() == best

    # To MIB, a circuit of nodes is all the edges among them.
    task = circuits.Task("the cat sat", "a dog sat", " on", " mat")
    expected = circuits.Circuit(joining).evaluate(model_of(), task).faithfulness
    assert circuits.Circuit.from_mib(file).evaluate(model_of(), task).faithfulness == pytest.approx(expected, abs=1e-3)


def test_a_file_without_scores_has_no_best_units(tmp_path):
    file = saved(tmp_path, {"input": True, "m0": True, "m1": False}, {})
    assert circuits.Circuit.from_mib(file).to_frame()[["kind", "layer"]].to_numpy().tolist() == [["mlps", 0]]
    for read in (circuits.Effects.from_mib, lambda file: circuits.Circuit.from_mib(file, size=1)):
        with pytest.raises(lch.DataError, match="has no scores"):
            read(file)


def exported(tmp_path, *, model="gpt2", toward="' cat'", layer=None, **names):
    """Return Neuronpedia's JSON of a saved graph, given another model's name, answer or layer."""
    graph = circuits.Graph.load(FIXTURES / "graph-1.safetensors")
    graph = replace(
        graph,
        nodes=graph.nodes if layer is None else graph.nodes.assign(layer=layer),
        probability=0.25,
        _provenance=replace(graph._provenance, model=model),
        _example=replace(graph._example, toward=toward),
    )
    graph.to_neuronpedia(tmp_path / "a.json", **names)
    return json.loads((tmp_path / "a.json").read_text())


def test_neuronpedias_names(tmp_path):
    scans = {"openai-community/gpt2": "gpt2-small", "Qwen/Qwen3-4B": "qwen3-4b", "/my models/run #2.1/": "run-2.1"}
    metadata = [exported(tmp_path, model=model)["metadata"] for model in scans]
    assert [each["scan"] for each in metadata] == list(scans.values())
    slugs = {each["slug"] for each in [*metadata, exported(tmp_path, toward="'a'")["metadata"]]}
    assert len(slugs) == 4
    assert all(re.fullmatch(r"[a-z0-9-]+", slug) for slug in slugs)
    for names in ({"scan": "google/gemma-2-2b"}, {"slug": "my graph"}, {"slug": ""}):
        with pytest.raises(lch.CentroidError, match="only letters"):
            exported(tmp_path, **names)


@pytest.mark.parametrize(
    ("toward", "label"), [("' cat'", " cat"), ('"\'s"', "'s"), ("'\"'", "”"), ("'a' or 'b'", "'a' or 'b'")]
)
def test_neuronpedias_viewer_finds_the_logit_and_no_dashboard(tmp_path, toward, label):
    *nodes, logit = exported(tmp_path, toward=toward)["nodes"]
    assert (logit["clerp"].split('"')[1], logit["token_prob"]) == (label, 0.25)
    assert {node["feature"] for node in nodes} == {None}


def test_neuronpedias_highest_layer_is_never_0(tmp_path):
    *nodes, logit = exported(tmp_path, layer=0)["nodes"]
    assert ({node["layer"] for node in nodes} - {"E"}, logit["layer"]) == ({"1"}, "2")


def test_the_command_sets_neuronpedias_names(tmp_path):
    (tmp_path / "a.txt").write_text("a dog ran")
    question = [zoo.checkpoint("gpt2"), "the cat", "--size", "1", "--no-check", "--reference", str(tmp_path / "a.txt")]
    assert main(["trace", *question, "--neuronpedia", str(tmp_path / "a.json"), "--scan", "a.b", "--slug", "c"]) == 0
    metadata = json.loads((tmp_path / "a.json").read_text())["metadata"]
    assert (metadata["scan"], metadata["slug"]) == ("a.b", "c")
