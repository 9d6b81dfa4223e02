import warnings
from functools import partial

import pytest
import torch
from torch import nn

import lch_lens as lch
from lch_lens import circuits
from lch_lens.engine.batch import Batch
from lch_lens.engine.edits import Edit
from lch_lens.engine.forward import run
from lch_lens.engine.logits import Logits
from lch_lens.engine.reads import Activation
from lch_lens.models import anatomy_of
from tests import oracle, zoo
from tests.circuits.brute import task_and_brute, units_in
from tests.circuits.helpers import QUIET

pytestmark = QUIET


@pytest.mark.parametrize("tokens", [None, [1, 3]])
@pytest.mark.parametrize(
    ("host", "name"),
    [
        *((host, name) for host in ("module", "bridge") for name in ("gpt2", "gemma2")),
        *(("hooked", name) for name in ("gpt2", "llama")),
        ("module", "vit"),
        ("bridge", "vit"),
    ],
)
def test_the_logits_are_rounded_no_more_than_the_residual_stream(host, name, tokens):
    anatomy, plain = anatomy_of(zoo.shared(host, name, torch.bfloat16)), oracle.model(name)
    reads = {0: Activation(anatomy.locate(lch.Span.blocks(-1)).end), 1: Logits(None, tokens and torch.tensor(tokens))}
    found = run(anatomy, Batch(zoo.placed(zoo.example(name), torch.bfloat16)), reads)
    norm = plain.get_submodule({"gpt2": "transformer.ln_f", "vit": "vit.layernorm"}.get(name, "model.norm"))
    with norm.register_forward_pre_hook(lambda *_: found[0].tensor.cpu().double()):
        expected = plain(zoo.example(name).double() if name == "vit" else zoo.example(name)).logits.detach()
    expected, read = expected if name == "vit" else expected[:, -1], tokens or slice(None)
    assert found[1][:, 0, read].cpu() == pytest.approx(expected[:, read], abs=1e-5)


@pytest.mark.parametrize("host", ["module", "lens"])
def test_the_noise_is_measured_and_effects_are_right_or_warned_of(host):
    model, (task, brute) = zoo.shared(host, "gpt2", torch.bfloat16), task_and_brute("gpt2", 4, kinds=["neurons"])
    with pytest.warns(UserWarning, match="In bfloat16, rounding moves each of these effects"):
        found = circuits.effects(model, task, method="exact", n_exact=30)
    table, clean = found.top(20), brute.values({})
    expected = torch.stack([(clean - brute.values(brute.mask(1, [unit]))).mean() for unit in units_in(table)])
    misses = torch.tensor(table["effect"]) - expected
    assert found.noise / 4 < misses.square().mean().sqrt() < 2 * found.noise
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*rounding")
        assert circuits.effects(zoo.shared(host, "gpt2", torch.float32), task, method="exact", n_exact=1).noise == 0


@pytest.mark.parametrize("method", ["exact", "gradient", "path"])
def test_large_logits_do_not_hide_an_effect(method):
    net = nn.Sequential(nn.Linear(6, 2, bias=False), nn.ReLU(), nn.Linear(2, 2, bias=False), nn.Linear(2, 2)).eval()
    net.get_output_embeddings = lambda: net[3]
    with torch.no_grad():  # In bfloat16, the number after 512 is 516.
        net[0].weight[:], net[2].weight[:], net[3].weight[:] = torch.eye(6)[:2], torch.eye(2), torch.eye(2) / 8
        net[3].bias[:] = 512
    x = zoo.noise(8, 6).abs()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*rounding")
        found = circuits.effects(zoo.placed(net, torch.bfloat16), circuits.Task(x, -x, 0, 1), method=method)
    assert found.to_frame()["effect"].tolist() == pytest.approx(
        (x[:, :2].mean(dim=0) / torch.tensor([8, -8])).tolist(), rel=1e-2
    )


def test_edges_ablations_and_reports_are_warned_of_too():
    model, task = zoo.shared("module", "gpt2", torch.bfloat16), task_and_brute("gpt2")[0]
    circuit = circuits.Circuit([("neurons", layer, 3) for layer in range(3)])
    with pytest.warns(UserWarning, match="each of these edges"):
        circuit.edges(model, task)
    with pytest.warns(UserWarning, match="each of these changes"):
        lch.intervene(model, zoo.placed(zoo.tokens()), None, [(0, 1), (1, 2)])
    pixels, change = zoo.noise(2, 4, 3, 8, 8)
    with pytest.warns(UserWarning, match="of the behaviour. An error or a remainder"):
        circuit.evaluate(
            zoo.shared("module", "vit", torch.bfloat16), circuits.Task(pixels, pixels + 0.1 * change, 0, 1)
        )


@pytest.mark.hub
@pytest.mark.slow
def test_pythias_gradients_are_noise_and_warned_of():
    from transformers import AutoModelForCausalLM

    load = partial(AutoModelForCausalLM.from_pretrained, "EleutherAI/pythia-70m")
    precise, rounded = load(dtype=torch.float32), load(dtype=torch.bfloat16)
    for method in ("gradient", "path"):
        effects = partial(circuits.effects, task=circuits.Task.example(2), method=method, n_steps=2)
        expected = effects(precise).to_frame()["effect"]
        with pytest.warns(UserWarning, match="rounding moves the largest"):
            misses = (effects(rounded).to_frame()["effect"] - expected)[best := expected.abs().nlargest(20).index]
        assert (misses**2).sum() > 0.1**2 * (expected[best] ** 2).sum()


def test_removing_a_token_keeps_the_logits_in_float32():
    for host in ("module", "lens"):
        anatomy, batch = anatomy_of(zoo.shared(host, "gpt2", torch.bfloat16)), Batch(zoo.placed(zoo.tokens()))
        kept = [Edit(anatomy.locate(lch.Span()).start, shift=anatomy.like.new_zeros(()))]
        assert torch.equal(*(run(anatomy, batch, {0: Logits()}, edits)[0] for edits in ([], kept)))
