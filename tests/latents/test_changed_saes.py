"""What was saved of an SAE's latents is used only with that SAE, and a damaged SAE isn't opened."""

import copy
import shutil

import pytest
import torch
from sae_lens import SAE

import lch_lens as lch
from lch_lens import Span, circuits
from tests import zoo
from tests.circuits.helpers import QUIET, model_of
from tests.sae.dictionaries import named, random_sae
from tests.settings import FIXTURES

pytestmark = [QUIET, pytest.mark.filterwarnings("ignore:With 3 steps"), pytest.mark.usefixtures("few_steps")]
TEXTS = zoo.tokens(6, 8)
TASK = circuits.Task(zoo.tokens(2, 4), zoo.tokens(2, 4, seed=2), 3, 4)


def uses_of(sae, folder):
    """Return functions that each use, with some SAE, a result that was made with this one."""
    model = model_of("module")
    reference = circuits.Reference.of(model, TEXTS, saes=sae)
    circuit = circuits.find(model, TASK, 2, sae, held_out=0)
    circuit.save(folder / "circuit")
    return [
        lambda other: circuits.effects(model, TASK, other, method="gradient", reference=reference),
        lambda other: circuits.Circuit.load(folder / "circuit", saes=other).knockout(model),
        lambda other: circuits.Circuit(circuit.to_frame(), units=other),
    ]


def test_a_change_to_any_part_of_an_sae_is_refused_and_one_of_dtype_is_not(tmp_path):
    sae = named(random_sae("jumprelu", "hook_mlp_out"), model_of("module"))
    for weight in sae.parameters():
        weight.data *= 1.0123  # Now half precision rounds it.
    uses = uses_of(sae, tmp_path)
    for dtype in (torch.bfloat16, torch.float16):
        for use in uses:
            use(copy.deepcopy(sae).to(dtype))
    changed = [copy.deepcopy(sae) for _ in range(5)]
    for other, name in zip(changed, ("threshold", "W_enc", "b_enc", "b_dec"), strict=False):
        getattr(other, name).data.view(-1)[-1] += 0.1
    changed[-1].cfg.apply_b_dec_to_input = True
    for other in changed:
        for use in uses:
            with pytest.raises(lch.CentroidError, match="SAEs"):
                use(other)


def sae_and_another(layer=0):
    return [named(random_sae("topk", "hook_mlp_out", layer, seed=seed), model_of("module")) for seed in (layer, 5)]


def runs_of(circuit):
    """Return a function for each way of running a circuit."""
    model = model_of("module")
    return [
        lambda: circuit.scaled(model, 0),
        lambda: circuit.knockout(model, counterfactuals=zoo.placed(TEXTS[:1])),
        lambda: circuit.only(model, reference=TEXTS),
        lambda: circuit.with_means(model, TEXTS),
        lambda: circuit.evaluate(model, TASK),
        lambda: circuit.evaluate(model, TASK, baseline="zero"),
    ]


def assert_refused(circuit):
    for run in runs_of(circuit):
        with pytest.raises(lch.CentroidError, match="aren't the SAEs"):
            run()


@pytest.mark.parametrize("source", ["tuples", "effects"])
def test_a_circuit_made_by_hand_remembers_its_sae(source, tmp_path):
    model = model_of("module")
    sae, other = sae_and_another()
    rows = [("latents", 0, 1), ("latents", 0, 2)]
    if source == "effects":
        rows = circuits.effects(model, TASK, sae, method="gradient").top(5).query("kind == 'latents'")
    circuit = circuits.Circuit(rows, units=sae)
    derived = [circuit, circuit.top(1), circuit.with_means(model, TEXTS), circuits.Circuit(circuit.to_frame(), sae)]
    without_its_sae = circuits.Circuit(circuit.to_frame() if source == "tuples" else rows)
    for each in [*derived, without_its_sae]:
        each.save(tmp_path / "circuit")
        circuits.Circuit.load(tmp_path / "circuit", saes=copy.deepcopy(sae).to(torch.bfloat16)).scaled(model, 0)
        assert_refused(circuits.Circuit.load(tmp_path / "circuit", saes=other))
        with pytest.raises(lch.CentroidError, match="aren't the SAEs"):
            circuits.Circuit(each.to_frame(), units=other)
    for run in runs_of(circuit):
        run()
    sae.W_dec.data.neg_()
    for each in derived:
        assert_refused(each)


def test_a_circuit_made_by_hand_needs_all_of_its_saes_but_its_rows_need_only_theirs(tmp_path):
    first, other = sae_and_another(0)
    second, _ = sae_and_another(1)
    circuit = circuits.Circuit([("latents", 0, 1), ("latents", 1, 2)], units=[first, second])
    circuit.save(tmp_path / "circuit")
    circuits.Circuit.load(tmp_path / "circuit", saes=[second, first]).scaled(model_of("module"), 0)
    for saes in ([first], [other, second], [first, second, sae_and_another(2)[0]]):
        assert_refused(circuits.Circuit.load(tmp_path / "circuit", saes=saes))
    circuits.Circuit(circuit.to_frame()[:1], units=first).scaled(model_of("module"), 0)
    with pytest.raises(lch.CentroidError, match="aren't the SAEs"):
        circuits.Circuit(circuit.to_frame(), units=[other, second])


def test_circuits_made_by_hand_of_different_saes_are_not_compared():
    sae, other = sae_and_another()
    ours, same, theirs = (circuits.Circuit([("latents", 0, 1)], units=each) for each in (sae, sae, other))
    assert circuits.compare(ours, same).overlap == 1
    with pytest.raises(lch.CentroidError, match="different SAEs"):
        circuits.compare(ours, theirs)


def test_a_file_that_names_no_saes_keeps_those_that_it_is_loaded_with(tmp_path):
    model = model_of("module")
    sae, other = sae_and_another()
    circuits.Circuit([("latents", 0, 1)]).save(tmp_path / "circuit")
    circuit = circuits.Circuit.load(tmp_path / "circuit", saes=sae)
    expected = circuits.Circuit([("latents", 0, 1)], units=sae).evaluate(model, TASK)
    assert circuit.evaluate(model, TASK).error == expected.error
    circuit.save(tmp_path / "again")
    assert_refused(circuits.Circuit.load(tmp_path / "again", saes=other))


def test_means_that_are_refused_for_their_sae_say_so(tmp_path):
    model = model_of("module")
    sae, _ = sae_and_another()
    sae.W_dec.data *= 1.0123  # Now half precision rounds it.
    circuit = circuits.Circuit([("latents", 0, 1)], units=sae)
    circuit.save(tmp_path / "plain")
    # Each copy passes for the original, but not for the other.
    in_bfloat16 = circuits.Circuit.load(tmp_path / "plain", saes=copy.deepcopy(sae).to(torch.bfloat16))
    in_bfloat16.with_means(model, TEXTS).save(tmp_path / "means")
    with pytest.raises(lch.CentroidError, match="means are of other SAEs"):
        circuits.Circuit.load(tmp_path / "means", saes=copy.deepcopy(sae).to(torch.float16)).knockout(model)
    circuit = circuit.with_means(model, TEXTS)
    sae.b_enc.data += 1
    with pytest.raises(lch.CentroidError, match=r"SAEs .* have changed"):
        circuit.knockout(model)


def test_a_call_that_computes_in_float32_knows_the_same_sae():
    model = zoo.shared("module", "gpt2", torch.bfloat16)
    sae = named(random_sae("topk", "hook_mlp_out"), model)
    reference = circuits.Reference.of(model, TEXTS, saes=sae)
    graph = circuits.trace(model, TEXTS[0], size=2, reference=reference, units=sae, precision="float32")
    with graph.knockout(model):
        probability = model(zoo.placed(TEXTS[:1])).logits[0, -1].detach().float().softmax(-1)
    answer = model(zoo.placed(TEXTS[:1])).logits[0, -1].argmax()
    assert float(probability[answer]) == pytest.approx(graph.checks["probability"][0], rel=0.1)


def test_a_refitted_decoder_is_refused(tmp_path):
    model = model_of("module")
    sae = lch.train_sae(model, TEXTS, Span.mlp(1), d_sae=8, k=2, training_tokens=128, held_out=0, progress=False)
    uses = uses_of(sae, tmp_path)
    lch.sae.fit_decoder(sae, model, zoo.placed(zoo.tokens(6, 8, seed=5)))
    for use in uses:
        with pytest.raises(lch.CentroidError, match="SAEs"):
            use(sae)


def test_a_circuit_of_version_3_still_knows_its_sae():
    model = model_of("module")
    own, other = (named(random_sae("topk", "hook_mlp_out", seed=seed), model) for seed in (0, 5))
    circuit = circuits.Circuit.load(FIXTURES / "circuit-3-latents.safetensors", saes=own)
    assert circuit.evaluate(model, TASK).error == pytest.approx(circuit.report.error, abs=1e-4)
    assert circuits.compare(circuit, circuits.find(model, TASK, 2, own, "mean", held_out=0)).overlap > 0
    with pytest.raises(lch.CentroidError, match="SAEs"):
        circuits.Circuit.load(FIXTURES / "circuit-3-latents.safetensors", saes=other).evaluate(model, TASK)


@pytest.mark.parametrize("fixture", ["output-decoder-1", "sae-2"])
def test_a_zeroed_tail_is_refused_and_a_users_own_change_is_not(fixture, tmp_path):
    folder = shutil.copytree(FIXTURES / fixture, tmp_path / "sae")
    changed = SAE.load_from_disk(folder)
    changed.b_enc.data += 1
    changed.save_model(tmp_path / "changed")
    assert torch.equal(lch.sae.load(tmp_path / "changed").b_enc, changed.b_enc)

    weights = folder / "sae_weights.safetensors"
    weights.write_bytes(weights.read_bytes()[:-64] + bytes(64))
    with pytest.raises(lch.DataError, match="damaged"):
        lch.sae.load(folder)
