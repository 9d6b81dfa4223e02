"""A neuron, a latent or a direction as a task's metric, against the hand-written pass."""

from pathlib import Path

import pytest
import torch
from torch import nn

import lch_lens as lch
from lch_lens import circuits
from lch_lens.cli import main
from tests import zoo
from tests.circuits.helpers import figures, model_of, widths_seen
from tests.judge.patching import BOTH, examples, units_in
from tests.judge.transformer import transformer
from tests.sae.dictionaries import dictionary_for, named, on_the_judge, random_sae
from tests.settings import assert_close
from tests.targets.by_hand import TargetPatching

pytestmark = pytest.mark.filterwarnings("ignore:The prompts don't align|.* held out|The target fires|With 10 steps")
FIXTURES = Path(__file__).parents[1] / "fixtures"
VECTOR = zoo.noise(zoo.D_MODEL) - zoo.noise(zoo.D_MODEL).mean()
NEURON = ("neurons", 1, 7)


def neuron(name, *position, count=3, last=("heads", 1), shared=(), **options):
    """Return a task on neuron 1.7, and the same by hand."""
    prompts, others, *_ = examples(name, count, shared=shared)
    judge = TargetPatching(name, prompts, others, ("neurons", 1), lambda x: x[:, 7], last, *position, **options)
    return circuits.Task(prompts, others, target=(*NEURON, *position)), judge


def assert_gradients_match(model, task, judge, units=BOTH, **options):
    found = circuits.effects(model, task, units, method="gradient", by_position=True, **options)
    assert found.metric == pytest.approx(float(judge.values({}).mean()), abs=1e-5)
    effects = torch.tensor(found.to_frame()["effect"].to_numpy())
    assert_close(effects, judge.gradients(1).mean(dim=0).flatten(), torch.float32)


@pytest.mark.parametrize(
    ("host", "name", "position", "last"),
    [
        ("lens", "gpt2", (), ("heads", 1)),
        ("module", "llama", (-2,), ("heads", 1)),
        ("module", "neox", (2,), ("neurons", 0)),  # A parallel block's heads don't reach its own MLP.
        ("module", "vit", (0,), ("heads", 1)),
    ],
)
def test_a_neurons_effects_are_of_the_units_before_it(host, name, position, last):
    task, judge = neuron(name, *position, last=last)
    assert_gradients_match(model_of(host, name), task, judge)


@pytest.mark.parametrize("host", ["module", "processed hooked" if zoo.LENS == 2 else "processed bridge"])
def test_a_direction_reads_the_stream_that_enters_its_block(host):
    prompts, *_ = examples("gpt2")
    by_hand = (("resid_pre", 2), lambda x: x @ VECTOR.double(), ("neurons", 1))
    judge = TargetPatching("gpt2", prompts, None, *by_hand, baseline="mean")
    assert_gradients_match(model_of(host), circuits.Task(prompts, target=circuits.Direction(VECTOR, -1)), judge)
    if host != "module":
        with pytest.raises(lch.ProcessedWeightsError, match="vector.mean"):
            circuits.effects(model_of(host), circuits.Task(prompts, target=circuits.Direction(VECTOR + 1, 2)))


def test_a_shared_prefix_ends_before_the_target_and_the_pass_stops_there():
    task, judge = neuron("gpt2", 2, shared=(4, 1, 2))
    model = model_of("module")
    with widths_seen() as widths:
        top = circuits.effects(model, task, BOTH, method="exact", n_exact=3).top(3)
    assert top["effect"].tolist() == pytest.approx(judge.removals(units_in(top)), abs=1e-5)
    if not zoo.IS_TRANSFORMERS_4:  # There, this model has no cache to share.
        assert max(widths) == 3
    later_calls = []
    with model.transformer.h[2].register_forward_pre_hook(lambda *_: later_calls.append(1)):
        circuits.effects(model, task, method="gradient")
        before = len(later_calls)  # The laws, and the search for heads, run the whole model.
        circuits.effects(model, task[[0, 1, 2] * 4], n_steps=8, batch_size=1)
    assert len(later_calls) <= 2 * before


def test_a_half_precision_model_gives_the_figures_of_float32():
    task, judge = neuron("gpt2")
    assert_gradients_match(zoo.shared("module", "gpt2", torch.bfloat16), task, judge)


def test_a_mixtures_neuron_is_not_caused_by_its_own_expert():
    prompts, others, *_ = examples("mixtral")
    by_hand = TargetPatching("mixtral", prompts, others, ("neurons", 1), lambda x: x, ("heads", 1), kinds=["heads"])
    index = int(by_hand.values({}).abs().amin(dim=0).argmax())
    by_hand.value_at_tokens = lambda x: x[:, index]
    task = circuits.Task(prompts, others, target=("neurons", 1, index))
    table = circuits.effects(model_of("module", "mixtral"), task, ["heads", "experts"], method="exact").to_frame()
    assert set(zip(table["kind"], table["layer"], strict=True)) == {("heads", 0), ("experts", 0), ("heads", 1)}
    heads = table[table["kind"] == "heads"]
    assert heads["effect"].tolist() == pytest.approx(by_hand.removals(units_in(heads)), abs=1e-5)


def latent(dictionary, last, count=3):
    """Return a task on the latent that counterfactuals most often switch off, and the same by hand."""
    prompts, others, *_ = examples("gpt2", count)

    def codes(x):
        return dictionary.encode(x, transformer("gpt2"))

    judge = TargetPatching("gpt2", prompts, others, dictionary.reads, codes, last)
    fires = judge.values({}) > 0
    switches_off = fires & (judge.values(judge.mask(0)) == 0)
    index = int((switches_off.sum(dim=0) + fires.any(dim=0)).argmax())
    judge.value_at_tokens = lambda x: codes(x)[:, index]
    return circuits.Task(prompts, others, target=(dictionary.sae, index)), judge


@pytest.mark.parametrize(
    ("kind", "last"), [("resid_post", ("neurons", 1)), ("transcoder", ("heads", 1)), ("centroids", ("heads", 1))]
)
def test_a_latents_effects_are_of_the_units_before_what_it_reads(kind, last):
    model = model_of("module")
    dictionary = dictionary_for(model, "gpt2", kind)
    task, judge = latent(dictionary, last)
    assert_gradients_match(model, task, judge, [*BOTH, dictionary.sae])


@pytest.mark.parametrize("kind", ["topk", "jumprelu"])
def test_path_effects_share_out_the_jump_of_a_latent_that_switches_off(kind):
    model = model_of("module")
    sae = named(random_sae(kind, "hook_resid_post"), model)
    if kind == "jumprelu":
        sae.threshold.data.fill_(0.5)
    task, judge = latent(on_the_judge("gpt2", sae, "hook_resid_post"), ("neurons", 1), count=6)
    whole, empty = judge.values({}), judge.values(judge.mask(0))
    switched_off = ((whole > 0) & (empty == 0)).nonzero().flatten().tolist()
    assert switched_off
    for example in switched_off[:2]:
        effects = circuits.effects(model, task[example], BOTH, n_steps=10).to_frame()["effect"]
        assert effects.sum() == pytest.approx(whole[example].item(), rel=0.1)


@pytest.mark.usefixtures("few_steps")
def test_a_circuit_leaves_its_target_and_all_later_units_running(tmp_path):
    model = model_of("module")
    task, judge = neuron("gpt2", count=4)
    found = circuits.find(model, task, 5, BOTH, held_out=0)
    assert "heads and neurons before neuron 1.7" in found.summary()
    assert figures(found.report) == pytest.approx(judge.report(found.to_frame()), abs=1e-4)
    found.save(tmp_path / "file")
    prompt, other = judge.prompts[0][None], examples("gpt2", 4)[1][0][None]
    loaded = map(circuits.Circuit.load, [tmp_path / "file", FIXTURES / "circuit-5.safetensors"])
    for circuit in (*loaded, circuits.Circuit(found.to_frame())):
        assert figures(circuit.evaluate(model, task)) == pytest.approx(judge.report(circuit.to_frame()), abs=1e-4)
        values = []
        reader = model.transformer.h[1].mlp.c_proj
        with (
            circuit.only(model, counterfactuals=zoo.placed(other)),
            reader.register_forward_hook(
                lambda _, inputs, __, values=values: values.append(inputs[0][0, -1, 7].item())
            ),
        ):
            model(zoo.placed(prompt))
        kept = judge.value(0, judge.mask(0, units_in(circuit.to_frame())))
        assert values == pytest.approx([kept.item()], abs=1e-5)


def test_edges_end_at_the_target(tmp_path):
    model = model_of("module")
    task, judge = neuron("gpt2")
    circuit = circuits.Circuit([("heads", 0, 1), ("neurons", 0, 3), ("heads", 1, 0)])
    explanation = circuit.explain(model, task, n_examples=12)
    units = units_in(circuit.to_frame())
    for edge in explanation.edges.itertuples():
        expected = judge.edge(units[edge.source], None if edge.target < 0 else units[edge.target])
        assert edge.effect == pytest.approx(float(expected.mean()), abs=1e-5)
        assert (edge.target_name == "neuron 1.7") == (edge.target < 0)
    assert explanation.tokens.empty
    with pytest.raises(lch.CentroidError, match="neuron 1.7, which doesn't come before neuron 1.7"):
        circuits.Circuit([("heads", 0, 1), NEURON]).evaluate(model, task)


def test_a_prompts_final_space_is_kept_for_the_target():
    model, tokenizer = model_of("module"), zoo.tokenizer()
    task = circuits.Task(["the cat "], target=NEURON)
    found = circuits.effects(model, task, baseline="zero", method="gradient", processor=tokenizer)
    assert len(found.tokens) == len(tokenizer("the cat ")["input_ids"]) == 3


def test_a_neuron_that_is_off_is_refused():
    net = zoo.placed(zoo.relu_net(), torch.float32)
    inputs = zoo.noise(1, 6)
    values = nn.Sequential(*net[:4])(zoo.placed(inputs, torch.float32))[0]
    on = circuits.effects(net, circuits.Task(inputs, target=("neurons", 1, values.argmax())), baseline="zero")
    assert on.metric == pytest.approx(values.max().item())
    with pytest.raises(lch.CentroidError, match="is zero on every prompt"):
        circuits.effects(net, circuits.Task(inputs, target=("neurons", 1, values.argmin())), baseline="zero")


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ({"toward": 3}, {}, "toward= has no use"),
        ({"metric": "kl"}, {}, "metric= has no use"),
        ({"target": ("heads", 1, 0)}, {}, "target= takes a neuron"),
        ({"target": ("neurons", 1)}, {}, "target= takes a neuron"),
        ({"target": ("neurons", 3, 0)}, {}, "has 3 layers"),
        ({"target": ("neurons", 1, -1)}, {}, "neurons 0 to 63"),
        ({"target": (*NEURON, 4)}, {}, "position 4, and .* has 3 positions"),
        ({"target": circuits.Direction([1, 2], 1)}, {}, "2 entries, and the model's stream has 16"),
        ({}, {"layers": [1, 2]}, "None of these units comes before neuron 1.7"),
        ({}, {"units": "edges"}, "every path ends at the logits"),
        ({"name": "vit"}, {}, "no last token"),
    ],
)
def test_what_has_no_meaning_is_refused(arguments, options, message):
    arguments = {"target": NEURON, "name": "gpt2"} | arguments
    name = arguments.pop("name")
    with pytest.raises(lch.CentroidError, match=message):
        circuits.effects(model_of("module", name), circuits.Task(*examples(name)[:2], **arguments), **options)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.usefixtures("few_steps")
def test_the_circuit_command_takes_a_directions_file(tmp_path, capsys):
    circuits.Direction(VECTOR, 2).save(tmp_path / "direction")
    (tmp_path / "pairs.csv").write_text("prompt,counterfactual,answer\nthe cat sat,a dog sat,on\na mat ran,an on ran,a")
    words = [zoo.checkpoint("gpt2"), tmp_path / "pairs.csv", "--target", tmp_path / "direction", "--position", "-2"]
    assert main(["circuit", *map(str, words), "--size", "2", "--save", str(tmp_path / "c"), "--device", "cpu"]) == 0
    assert "before the direction at layer 2" in capsys.readouterr().out
    circuit = circuits.Circuit.load(tmp_path / "c")
    task = circuits.Task.load(tmp_path / "pairs.csv", target=(circuits.Direction(VECTOR, 2), -2))
    assert circuit.evaluate(model_of(), task[circuit.held_out or slice(None)]).gap == pytest.approx(
        circuit.report.gap, rel=1e-4
    )
