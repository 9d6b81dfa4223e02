"""One prompt's graph of a neuron, a latent or a direction, against the hand-written pass."""

import math

import pytest
import torch

import lch_lens as lch
from lch_lens import circuits
from lch_lens.cli import main
from tests import zoo
from tests.circuits.helpers import logits_of, model_of
from tests.judge.patching import Patching, units_in
from tests.judge.transformer import transformer
from tests.sae.dictionaries import dictionary_for
from tests.settings import assert_close
from tests.targets.by_hand import TargetPatching

PROMPT, OTHER, TEXTS = zoo.tokens(1, 5)[0], zoo.tokens(1, 5, seed=2)[0], list(zoo.tokens(6, seed=3))
VECTOR = zoo.noise(zoo.D_MODEL)
NEURON = (("neurons", 1), lambda x: x[:, 7], ("heads", 1))
DIRECTION = (("resid_pre", 2), lambda x: x @ VECTOR.double(), ("neurons", 1))


def assert_measured_as_by_hand(graph, judge):
    units = graph.nodes[graph.nodes["kind"] != "tokens"]
    assert graph.metric == pytest.approx(judge.values({}).item(), abs=1e-5)
    assert units["measured"].tolist() == pytest.approx(judge.removals(units_in(units)), abs=1e-5)
    without_graph = judge.values(judge.mask(1, units_in(units))).item()
    assert graph.checks["measured"][0] == pytest.approx(graph.metric - without_graph, abs=1e-5)
    assert len(graph.swaps)
    for swap in graph.swaps.drop_duplicates("node").itertuples():
        swapped = PROMPT.clone()
        swapped[graph.nodes["position"][swap.node]] = swap.token_id
        assert swap.measured == pytest.approx(graph.metric - judge.metric(judge.run(swapped)[0], 0).item(), abs=1e-5)


@pytest.mark.parametrize(
    ("host", "name", "target", "by_hand", "position"),
    [
        ("lens", "gpt2", ("neurons", 1, 7, 3), NEURON, 3),
        ("module", "llama", circuits.Direction(VECTOR, 2), DIRECTION, 4),
        ("module", "bert", ("neurons", 1, 7, -4), NEURON, 1),
    ],
)
def test_a_graph_ends_at_its_target(host, name, target, by_hand, position, tmp_path):
    model = model_of(host, name)
    graph = circuits.trace(model, PROMPT[None], size=4, reference=TEXTS, target=target)
    judge = TargetPatching(name, [PROMPT], None, *by_hand, position, baseline="mean", reference=TEXTS)
    assert_measured_as_by_hand(graph, judge)
    assert name == "bert" or graph.nodes["position"].max() == position
    assert math.isnan(graph.probability)
    assert graph.predictions.empty
    summary = graph.summary()
    assert f"the value of {graph._example.target}".lower() in summary.lower()
    assert not any(word in summary for word in ("probability", "answer", "None", "nan"))

    graph.save(tmp_path / "graph")
    rows = graph.nodes.index[graph.nodes["kind"] != "tokens"][:2].tolist()
    regrouped = circuits.Graph.load(tmp_path / "graph").regroup(model, {"mine": rows})
    without_both = judge.values(judge.mask(1, units_in(graph.nodes.loc[rows]))).item()
    assert regrouped.groups["measured"]["mine"] == pytest.approx(graph.metric - without_both, abs=1e-5)
    if name == "bert":
        values = []
        reader = model.bert.encoder.layer[1].output.dense
        with (
            regrouped.knockout(model, nodes="mine"),
            reader.register_forward_hook(lambda _, inputs, __: values.append(inputs[0][0, position, 7].item())),
        ):
            model(zoo.placed(PROMPT[None]))
        assert values == pytest.approx([without_both], abs=1e-5)


def test_a_latents_graph_needs_its_sae_only_to_be_run_again(tmp_path):
    model = model_of("module")
    dictionary = dictionary_for(model, "gpt2", "transcoder")
    by_hand = (dictionary.reads, lambda x: dictionary.encode(x, transformer("gpt2")), ("heads", 1))
    index = int(TargetPatching("gpt2", [PROMPT], [OTHER], *by_hand).values({}).argmax())
    judge = TargetPatching("gpt2", [PROMPT], [OTHER], by_hand[0], lambda x: by_hand[1](x)[:, index], by_hand[2])
    options = {"size": 4, "reference": TEXTS, "counterfactual": OTHER[None]}
    graph = circuits.trace(model, PROMPT[None], target=(dictionary.sae, index), **options)
    assert_measured_as_by_hand(graph, judge)

    graph.save(tmp_path / "graph")
    name = graph.groups.index[0]
    again = circuits.Graph.load(tmp_path / "graph", saes=dictionary.sae).regroup(model, {"mine": name})
    assert again.groups["measured"]["mine"] == pytest.approx(graph.groups["measured"][name], abs=1e-5)
    without_sae = circuits.Graph.load(tmp_path / "graph")
    with pytest.raises(lch.CentroidError, match="Pass that SAE"):
        without_sae.regroup(model, {"mine": name})
    with without_sae.knockout(model, nodes=name):
        logits = logits_of(model(zoo.placed(PROMPT[None])))[0]
    plain = Patching("gpt2", [PROMPT], [OTHER], lambda logits, _: logits)
    expected = plain.values(plain.mask(1, units_in(graph.nodes[graph.nodes["group"] == name])))[0]
    assert_close(logits, expected, torch.float32)
    with pytest.raises(lch.CentroidError, match="end at a logit"):
        graph.to_neuronpedia(tmp_path / "graph.json")


def test_a_graph_of_an_image_reads_its_target_at_one_patch():
    images = zoo.noise(3, 3, 8, 8)
    graph = circuits.trace(model_of("module", "vit"), images[:1], size=4, reference=images, target=("neurons", 1, 7, 2))
    judge = TargetPatching("vit", images[:1], None, *NEURON, 2, baseline="mean", reference=images)
    units = graph.nodes[graph.nodes["kind"] != "tokens"]
    assert units["measured"].tolist() == pytest.approx(judge.removals(units_in(units)), abs=1e-5)


def test_the_trace_command_takes_a_neuron_and_prints_the_finding_and_the_groups(tmp_path, capsys):
    words = ["trace", zoo.checkpoint("gpt2"), "the cat sat on", "--target", "neuron:1.7", "--position", "-2"]
    (tmp_path / "texts.txt").write_text("\n".join(zoo.PROMPTS))
    words += [
        "--size",
        "4",
        "--template-tokens",
        "--prepend-bos",
        "--device",
        "cpu",
        "--reference",
        str(tmp_path / "texts.txt"),
    ]
    assert main([*words, "--html", str(tmp_path / "page.html"), "--save", str(tmp_path / "graph")]) == 0
    printed = capsys.readouterr().out
    graph = circuits.Graph.load(tmp_path / "graph")
    assert "neuron 1.7 at ' sat'" in graph.finding
    assert printed.startswith(graph.finding)
    assert 0 in set(graph.nodes.query("kind == 'tokens'")["position"])
    assert all(label in printed for label in graph.groups["label"])
    assert "neuron 1.7" in (tmp_path / "page.html").read_text()
    assert main([*words, "--step", "1"]) != 0
    assert "--step has no use" in capsys.readouterr().err
