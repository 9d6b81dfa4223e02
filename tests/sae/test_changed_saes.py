"""What was saved of an SAE's latents is used only with that SAE, and a damaged SAE isn't opened."""

import copy
import shutil
from pathlib import Path

import pytest
import torch
from sae_lens import SAE

import lch_lens as lch
from lch_lens import Span, circuits
from tests import zoo
from tests.circuits.helpers import QUIET, model_of
from tests.sae.dictionaries import named, random_sae

pytestmark = [QUIET, pytest.mark.filterwarnings("ignore:With 3 steps"), pytest.mark.usefixtures("few_steps")]
FIXTURES = Path(__file__).parent.parent / "fixtures"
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
