"""One prompt's graph, against float64 autograd and real removal on the plain model."""

import json
import warnings

import pandas as pd
import pytest
import torch

import lch_lens as lch
from lch_lens import circuits
from tests import oracle, zoo
from tests.circuits.helpers import QUIET, logits_of, model_of
from tests.judge.edits import Hook
from tests.judge.patching import BOTH, Patching, last, units_in
from tests.settings import FIXTURES

pytestmark = QUIET
PROMPT, OTHER, TEXTS = zoo.tokens(1, 4)[0], zoo.tokens(1, 4, seed=2)[0], list(zoo.tokens(6, seed=3))


def metric(logits, _=None):
    return last(logits)[3] - last(logits).mean()


def judge_of(name, prompt=PROMPT, baseline="mean", reference=TEXTS):
    return Patching(name, [prompt], [OTHER], metric, baseline, reference=reference)


def edge_by_autograd(judge, source, target, via):
    """Move the source toward its baseline with all other units held, and pass on only the target's change."""
    moved, clean = torch.zeros((), dtype=torch.float64, requires_grad=True), judge.clean[0]
    mask = {key: 1 - moved * (1 - own) for key, own in judge.mask(1, [source]).items()}
    seen = {}

    def held(key, live):
        seen[key] = live
        return judge.blended(0, mask)(key, clean[key])

    held_inputs = [Hook((letter, target[1]), torch.detach) for letter in "qkv" if letter != via[0]] if via else []
    logits = judge.run(judge.prompts[0], held, held_inputs)[0]
    if target is not None:
        here, key = judge.mask(0, [target])[target[:2]], target[:2]
        change = (seen[key] - seen[key].detach()) * here.repeat_interleave(seen[key].shape[1] // here.shape[1], dim=1)
        logits = judge.run(judge.prompts[0], lambda own, live: live + change if own == key else live)[0]
    return -float(torch.autograd.grad(metric(logits), moved, allow_unused=True, materialize_grads=True)[0])


@pytest.mark.parametrize(
    ("host", "name"),
    [
        *(("module", name) for name in ("gpt2", "neox", "llama", "gemma2", "bert")),
        *(("bridge", name) for name in ("llama", "gemma2")),
        *(("processed hooked", name) for name in ("gpt2", "llama")),
    ],
)
@pytest.mark.usefixtures("no_groups")
def test_nodes_edges_and_checks_are_those_of_the_plain_model(host, name):
    graph = circuits.trace(model_of(host, name), PROMPT[None], 3, size=8, reference=TEXTS)
    judge, nodes = judge_of(name), graph.nodes[graph.nodes["kind"] != "tokens"]
    units, gradients = units_in(nodes), judge.gradients(1)[0]
    first = {
        key: sum(2 if kind == "heads" else zoo.D_MLP for kind, _ in judge.keys[:i]) for i, key in enumerate(judge.keys)
    }
    expected = [float(gradients[position, first[kind, layer] + index]) for kind, layer, index, position in units]
    assert nodes["effect"].tolist() == pytest.approx(expected, rel=1e-3)
    whole = judge.values(judge.mask(1))
    removed = [float(whole - judge.values(judge.mask(1, own))) for own in (units, *([unit] for unit in units))]
    assert [graph.checks["measured"][0], *nodes["measured"]] == pytest.approx(removed, abs=1e-5)

    edges = graph.edges[graph.edges["source"].isin(nodes.index)][["source", "target", "via", "effect"]]
    units = dict(zip(nodes.index, units, strict=True))
    assert (edges["via"].notna() == edges["target"].map(nodes["kind"]).eq("heads")).all()
    for source, target, via, effect in edges.groupby("via", dropna=False).head(2).itertuples(index=False):
        ends = units[source], None if target < 0 else units[target]
        assert effect == pytest.approx(
            edge_by_autograd(judge, *ends, via if pd.notna(via) else None), rel=1e-2, abs=1e-7
        )
    leading = {-1}
    for _ in graph.nodes.index:
        leading |= set(graph.edges["source"][graph.edges["target"].isin(leading)])
    assert len(nodes) == 8
    assert set(nodes.index) <= leading


@pytest.mark.parametrize(("name", "kinds"), [("llama", "heads"), ("gemma2", "heads"), ("gpt2", BOTH)])
@pytest.mark.usefixtures("no_groups")
def test_with_every_unit_in_the_graph_nothing_goes_elsewhere(name, kinds):
    prompt, other = (own[: 4 if kinds == "heads" else 1] for own in (PROMPT, OTHER))
    options = {"counterfactual": other, "units": kinds, "check": False}
    nodes = circuits.trace(model_of("module", name), prompt, 3, None, 1000, TEXTS, **options).nodes
    assert "tokens" in set(nodes["kind"])
    assert nodes["rest"].abs().max() < 1e-4 * nodes["effect"].abs().max()


@pytest.mark.usefixtures("no_groups")
def test_units_that_hinder_get_a_tenth_of_the_places():
    effects = judge_of("gpt2").gradients(1)[0].flatten().sort().values
    nodes = circuits.trace(model_of("module"), PROMPT, 3, size=20, reference=TEXTS, check=False).nodes
    found = nodes["effect"][nodes["kind"] != "tokens"].sort_values().tolist()
    assert found == pytest.approx([*effects[:2].tolist(), *effects[-18:].tolist()], rel=1e-3)


def test_a_mixtures_neurons_are_nodes():
    nodes = circuits.trace(model_of("module", "mixtral"), PROMPT, size=16, reference=TEXTS).nodes.query(
        "kind == 'neurons'"
    )
    assert len(nodes) > 5
    assert not nodes["disagrees"].all()


@pytest.mark.usefixtures("no_groups")
def test_the_answer_is_the_models_own_or_any_token_of_a_reply():
    model, options = model_of(), {"size": 4, "reference": circuits.Reference.of(model_of(), TEXTS), "check": False}
    chances = oracle.model("gpt2")(PROMPT[None]).logits[0, -1].softmax(-1).detach()
    graph = circuits.trace(model, PROMPT, **options)
    assert [graph.probability, *graph.predictions["probability"][1:]] == pytest.approx(
        chances.topk(5).values.tolist(), rel=1e-4
    )
    longer = torch.cat([PROMPT, chances.argmax()[None]])
    for one, same in [
        ({"prompt": PROMPT, "step": 1}, {"prompt": longer}),
        (
            {"prompt": "the cat", "toward": " sat on a", "versus": " an", "step": 1},
            {"prompt": "the cat sat", "toward": " on", "versus": " an"},
        ),
    ]:
        pd.testing.assert_frame_equal(*(circuits.trace(model, **own, **options).nodes for own in (one, same)))


def test_a_graph_is_knocked_out_saved_and_made_a_circuit(tmp_path):
    circuits.trace(model := model_of("module"), PROMPT, 3, size=6, reference=TEXTS).save(tmp_path / "a")
    graph, old = circuits.Graph.load(tmp_path / "a"), circuits.Graph.load(FIXTURES / "graph-1.safetensors")
    name = ["kind", "layer", "index", "position"]
    ours, kept = graph.nodes.merge(old.nodes[name]), graph.nodes[name].merge(old.nodes)
    pd.testing.assert_frame_equal(
        *(own.query("kind != 'tokens'")[[*name, "effect", "measured"]] for own in (ours, kept)), rtol=1e-3, atol=1e-6
    )
    assert (kept["kind"] != "tokens").sum() >= 2
    for own in (graph, old):
        with own.knockout(model):
            logits = logits_of(model(zoo.placed(PROMPT[None])))[0, -1]
        assert float(logits.softmax(-1)[3]) == pytest.approx(own.checks["probability"][0], rel=1e-3)
    report = graph.to_circuit(by_position=True).evaluate(model, circuits.Task(PROMPT, toward=3))
    assert report.knockout * report.gap == pytest.approx(graph.checks["measured"][0], rel=1e-3)
    assert graph.to_circuit().to_frame()["position"].isna().all()


def test_neuronpedias_required_fields(tmp_path):
    (graph := circuits.Graph.load(FIXTURES / "graph-1.safetensors")).to_neuronpedia(tmp_path / "a.json")
    content = json.loads((tmp_path / "a.json").read_text())
    assert content.keys() == {"metadata", "qParams", "nodes", "links"}
    assert {name: type(own) for name, own in content["metadata"].items()} == {
        "slug": str,
        "scan": str,
        "prompt_tokens": list,
        "prompt": str,
        "info": dict,
    }
    kinds = {
        "node_id": str,
        "feature": int | None,
        "layer": str,
        "ctx_idx": int,
        "feature_type": str,
        "jsNodeId": str,
        "clerp": str,
    }
    assert all(isinstance(node[name], kind) for node in content["nodes"] for name, kind in kinds.items())
    assert len(ids := {node["node_id"] for node in content["nodes"]}) == len(graph.nodes) + 1
    assert {link[end] for link in content["links"] for end in ("source", "target")} == ids
    assert sum(link["weight"] for link in content["links"]) == pytest.approx(graph.edges["effect"].sum())


def test_a_reference_has_each_neurons_range_and_top_examples(tmp_path):
    texts = [text[: 5 - i % 3] for i, text in enumerate(TEXTS)]
    circuits.Reference.of(model_of(), texts, batch_size=2).save(tmp_path / "a")
    values = [own["neurons", 1][1:, 7] for own in Patching("gpt2", texts, texts, metric).clean]
    every, task = torch.cat(values), circuits.Task(PROMPT, toward=3)
    spread = 2 * every.std(correction=0)
    for reference in map(circuits.Reference.load, (tmp_path / "a", FIXTURES / "reference-1.safetensors")):
        expected = max(every.mean() - spread, every.min()), min(every.mean() + spread, every.max())
        assert reference.usual_range(1, 7) == pytest.approx(tuple(map(float, expected)), rel=1e-3)
        for sign in (1, -1):
            found = reference.examples(1, 7, lowest=sign < 0)
            order = sorted(range(6), key=lambda i, sign=sign: -(sign * values[i]).max())[:4]
            assert found[["example", "position"]].to_numpy().tolist() == [
                [i, 1 + (sign * values[i]).argmax()] for i in order
            ]
            assert found["token"][0] == zoo.VOCAB[texts[order[0]][found["position"][0]]].replace("Ġ", " ")
        both = (
            circuits.effects(model_of(), task, method="gradient", reference=own).to_frame()
            for own in (reference, texts)
        )
        pd.testing.assert_frame_equal(*both, rtol=1e-3, atol=1e-6)
    with pytest.raises(lch.CentroidError, match="other weights"):
        circuits.trace(zoo.randomised(zoo.load("lens", dtype=torch.float32), seed=1), PROMPT, reference=reference)


@pytest.mark.parametrize("host", ["module", "lens"])
def test_the_models_own_text_is_seeded_and_follows_its_probabilities(host):
    from lch_lens.data.batching import Preprocessor
    from lch_lens.models import anatomy_of
    from lch_lens.reference.sampled_texts import sample_texts

    preprocessor, state = Preprocessor(anatomy_of(model_of(host, "llama"))), torch.get_rng_state()
    texts = sample_texts(preprocessor, 0)
    assert torch.equal(texts, sample_texts(preprocessor, 0))
    assert torch.equal(state, torch.get_rng_state())
    logs = oracle.model("llama")(texts).logits[:, :-1, 1:].log_softmax(-1).detach()
    surprise, entropy = -logs.gather(2, texts[:, 1:, None] - 1).mean(), -(logs.exp() * logs).sum(-1).mean()
    assert float(surprise) == pytest.approx(float(entropy), abs=0.08)


def test_the_default_reference_is_the_models_own_text(monkeypatch):
    monkeypatch.setattr("lch_lens.reference.sampled_texts._N_TEXTS", 2)
    assert "model's own text" in circuits.trace(model_of(), PROMPT, size=2, check=False).summary()


def test_a_counterfactual_of_another_length_is_pointed_out_and_the_summary_names_both_answers():
    with pytest.warns(UserWarning, match="is 1 shorter in tokens"):
        graph = circuits.trace(model_of(), "the cat sat", " on", " a", 1, TEXTS, counterfactual="a dog", check=False)
    assert "against ' a'. It has 1 unit, " in graph.summary()


@pytest.mark.usefixtures("no_groups")
def test_the_counterfactuals_length_is_judged_once_the_answer_has_taken_its_space():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The counterfactual is")
        circuits.trace(model_of(), "the cat", " sat", size=1, reference=TEXTS, counterfactual="a dog ", check=False)


@pytest.mark.parametrize(
    ("model", "prompt", "options", "message"),
    [
        (("lens",), "", {}, "empty"),
        (("lens",), "the" + " cat" * 30, {}, "context"),
        (("lens",), ["a cat", "a dog"], {}, "one prompt"),
        (("lens",), "a cat", {"toward": " sat", "step": 1}, "at step 1"),
        (("lens",), "a cat", {"toward": " sat on", "versus": " sat a"}, "same token"),
        (("lens",), "a cat", {"reference": "saved.safetensors"}, r"Reference\.load"),
        (("lens",), "a cat", {"size": 10**6}, "up to 1,000"),
        (("module", "dinov2"), zoo.example("dinov2")[:1], {}, "has none"),
        (("module", "t5"), PROMPT, {}, "one sequence"),
    ],
)
def test_mistakes(model, prompt, options, message):
    with pytest.raises(lch.CentroidError, match=message):
        circuits.trace(model_of(*model), prompt, **options)
