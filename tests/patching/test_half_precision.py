"""Results on a model in half precision, against those of the same weights in float32."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import lch_lens as lch
from lch_lens import circuits
from lch_lens.engine.batch import Batch
from lch_lens.engine.edits import Edit
from lch_lens.engine.forward import run
from lch_lens.engine.logits import FewLogits, Logits
from lch_lens.engine.reads import Activation
from lch_lens.models import anatomy_of
from tests import oracle, zoo
from tests.circuits.helpers import QUIET, figures
from tests.sae.dictionaries import named, random_sae
from tests.settings import DEVICE

pytestmark = [QUIET, pytest.mark.filterwarnings("error:.*rounding moves", "ignore:With .* steps")]
NEURONS = circuits.Circuit([("neurons", layer, index) for layer in range(3) for index in (3, 5)])


def random_task(count=10):
    """Return more pairs than are run in float32 without a trial. Each pair shares its first two tokens."""
    prompts = zoo.tokens(count, 5)
    counterfactuals = torch.cat([prompts[:, :2], zoo.tokens(count, 3, seed=2)], dim=1)
    return circuits.Task(prompts, counterfactuals, toward=3, versus=4)


def in_both(analysis, host="module", name="gpt2"):
    """Return a result on a model in bfloat16, and on the same weights in float32."""
    rounded = zoo.shared(host, name, torch.bfloat16)
    precise = zoo.load(host, name, torch.float32)
    # Buffers, such as the rotary frequencies, are rounded too.
    for buffer, as_rounded in zip(precise.buffers(), rounded.buffers(), strict=True):
        buffer.copy_(as_rounded)
    return analysis(rounded), analysis(precise)


def assert_same(found, expected):
    """Rounding in bfloat16 is a hundred times what this allows."""
    found, expected = np.asarray(found, float), np.asarray(expected, float)
    assert np.abs(found - expected).max() < 1e-4 * np.abs(expected).max()


@pytest.mark.parametrize(
    ("host", "name", "units", "method"),
    [
        *(("module", "gpt2", "neurons", method) for method in ("gradient", "path", "exact")),
        ("sdpa", "neox", "heads", "exact"),
        ("module", "gemma2", "edges", "gradient"),
        ("module", "mixtral", "experts", "exact"),
        ("bridge", "llama", "neurons", "gradient"),
        ("bridge", "gpt2", "edges", "path"),
        ("hooked", "llama", "neurons", "gradient"),
        ("hooked", "gpt2", "edges", "gradient"),
    ],
)
def test_swamped_effects_are_computed_in_float32(host, name, units, method):
    effects = partial(circuits.effects, task=random_task(), units=units, method=method, n_steps=2, n_exact=5)
    found, expected = in_both(effects, host, name)
    assert_same(found.to_frame()["effect"], expected.to_frame()["effect"])
    assert found.computed_in == "float32"
    assert "computed in float32" in repr(found)
    assert "float32" not in repr(expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_latents_are_too_whatever_their_saes_dtype(dtype):
    def both_analyses(model):
        sae = named(random_sae("topk", "hook_mlp_out"), model).to(dtype if model.dtype.itemsize == 2 else torch.float32)
        effects = circuits.effects(model, random_task(), sae, method="gradient")
        circuits.Circuit(effects.top(2), sae)  # The SAE is still recognised outside the call.
        return effects.to_frame(), lch.sae.latent_effects(sae, model, random_task(), 3, n_controls=1)

    found, expected = in_both(both_analyses)
    for table, expected_table in zip(found, expected, strict=True):
        assert_same(table["effect"], expected_table["effect"])
    assert set(found[1]["computed_in"]) == {"float32"}


def test_edges_and_ablations_are_too():
    found, expected = in_both(lambda model: NEURONS.edges(model, random_task()))
    assert_same(found["effect"], expected["effect"])
    assert set(found["computed_in"]) == {"float32"}
    neurons = [(0, 1), (1, 2), (2, 3)]
    options = {"ablation": "mean", "n_controls": 1, "batch_size": 2}
    found, expected = in_both(lambda model: lch.intervene(model, zoo.placed(zoo.tokens(6)), None, neurons, **options))
    assert_same(found["change"], expected["change"])
    assert set(found["computed_in"]) == {"float32"}


@pytest.mark.usefixtures("few_steps")
def test_so_are_a_circuit_and_its_tests_and_the_model_still_takes_its_means(tmp_path):
    def analyses(model):
        circuit = circuits.find(model, random_task(12), 3, baseline="mean")
        circuit.save(tmp_path / "circuit.safetensors")
        circuit = circuits.Circuit.load(tmp_path / "circuit.safetensors")
        with circuit.knockout(model):
            assert model(zoo.placed(zoo.tokens())).logits.dtype == model.dtype
        return circuit, circuit.evaluate(model, random_task()), circuit.stability(model, random_task(), n_resamples=1)

    (circuit, report, shares), expected = in_both(analyses)
    assert_same(circuit.to_frame()["effect"], expected[0].to_frame()["effect"])
    assert_same(figures(circuit.report), figures(expected[0].report))
    assert_same(figures(report), figures(expected[1]))
    assert {circuit.report.computed_in, report.computed_in, *shares["computed_in"]} == {"float32"}


def test_so_are_means_that_are_taken_beforehand():
    def analyses(model):
        texts = zoo.tokens(4, seed=3)
        reference = circuits.Reference.of(model, zoo.placed(texts))
        effects = circuits.effects(model, random_task(2), method="gradient", reference=reference)
        report = NEURONS.with_means(model, zoo.placed(texts)).evaluate(model, random_task(2))
        return effects.to_frame()["effect"], figures(report)

    for found, expected in zip(*in_both(analyses), strict=True):
        assert_same(found, expected)


def test_so_are_a_graph_and_an_explanation():
    found, expected = in_both(lambda model: circuits.trace(model, "the cat sat", size=4, reference=zoo.PROMPTS), "lens")
    assert_same(found.nodes[["effect", "measured"]], expected.nodes[["effect", "measured"]])
    assert found.computed_in == "float32"
    found, expected = in_both(lambda model: NEURONS.explain(model, random_task(2), n_exact=2))
    assert_same(found.effect_map["effect"], expected.effect_map["effect"])
    assert found.computed_in == "float32"


def test_so_are_effects_under_autocast_which_is_then_on_again():
    model = zoo.shared("module", "gpt2", torch.float32)
    effects = partial(circuits.effects, model, random_task(), method="gradient")
    with torch.autocast(DEVICE.type, torch.bfloat16):
        found = effects()
        assert model(zoo.placed(zoo.tokens())).logits.dtype == torch.bfloat16
    assert_same(found.to_frame()["effect"], effects().to_frame()["effect"])


def test_a_users_hook_and_an_enclosing_knockout_act_in_float32_too():
    def effects(model):
        steering = zoo.placed(zoo.noise(zoo.D_MODEL), model.dtype)
        hook = model.transformer.h[1].mlp.register_forward_hook(lambda _, __, out: out.to(model.dtype) + steering)
        with hook, circuits.Circuit([("heads", 0, 1)]).knockout(model, baseline="zero"):
            return circuits.effects(model, random_task(), method="gradient").to_frame()["effect"]

    assert_same(*in_both(effects))


def test_the_change_of_precision_is_said_beside_the_progress_bar(capsys):
    ablate = partial(lch.intervene, zoo.shared("module", "gpt2", torch.bfloat16), zoo.placed(zoo.tokens()), None)
    ablate([(0, 1)], n_controls=0, progress=False)
    assert "float32" not in capsys.readouterr().err
    ablate([(0, 1)], n_controls=0)
    assert capsys.readouterr().err.count("Computing in float32, as rounding in bfloat16") == 1


def two_neurons(gain):
    """Return a network in float16 whose neurons each add `gain` times an input to a logit; a task; and the effects."""
    net = nn.Sequential(nn.Linear(2, 2, bias=False), nn.ReLU(), nn.Linear(2, 2, bias=False)).eval()
    with torch.no_grad():
        net[0].weight[:] = gain * torch.eye(2)
        net[2].weight[:] = torch.eye(2)
    x = zoo.noise(12, 2).abs() + 2
    return zoo.placed(net, torch.float16), circuits.Task(x, -x, 0, 1), gain * x.mean(dim=0) * torch.tensor([1, -1])


@pytest.mark.parametrize("method", ["gradient", "exact"])
def test_half_precision_is_kept_where_it_is_harmless_and_not_where_it_overflows(method):
    for gain, precision, computed_in in [(3, "auto", "float16"), (3, "float32", "float32"), (2**15, "auto", "float32")]:
        net, task, expected = two_neurons(gain)
        found = circuits.effects(net, task, method=method, precision=precision)
        assert found.computed_in == computed_in
        assert found.to_frame()["effect"].tolist() == pytest.approx(expected.tolist(), rel=1e-2)


def test_in_the_models_own_precision_the_noise_is_measured_and_warned_of():
    effects = partial(circuits.effects, task=random_task(4), method="exact", n_exact=30, precision="model")
    with pytest.warns(UserWarning, match="In bfloat16, rounding moves .* may be off"):
        found, expected = in_both(effects)
    tables = found.to_frame(), expected.to_frame()
    misses = (tables[0]["effect"] - tables[1]["effect"])[tables[0]["exact"] & tables[1]["exact"]]
    assert found.noise / 4 < np.sqrt(np.square(misses).mean()) < 2 * found.noise
    assert (found.computed_in, expected.noise) == ("bfloat16", 0)


def with_a_kernel_for_half_precision():
    def kernel(_, args):
        if args[0].dtype != torch.bfloat16:
            raise RuntimeError("This kernel only supports bfloat16")

    model = zoo.load("module", "gpt2", torch.bfloat16)
    model.transformer.h[1].attn.register_forward_pre_hook(kernel)
    return model


def quantised():
    pytest.importorskip("bitsandbytes")
    config = transformers.BitsAndBytesConfig(load_in_8bit=True)
    options = {"quantization_config": config, "device_map": {"": DEVICE}, "dtype": torch.bfloat16}
    return transformers.AutoModelForCausalLM.from_pretrained(zoo.checkpoint("llama"), **options)


@pytest.mark.filterwarnings("ignore:MatMul8bitLt")
@pytest.mark.parametrize(("load", "cause"), [(with_a_kernel_for_half_precision, "only supports"), (quantised, "quant")])
def test_a_model_that_cannot_run_in_float32_gets_a_warning_with_the_cause(load, cause):
    ablate = partial(lch.intervene, load(), zoo.placed(zoo.tokens()), None, [(0, 1), (1, 2)], n_controls=0)
    with pytest.warns(UserWarning, match=f"may be off .* can't be run in float32, because .*{cause}"):
        assert set(ablate()["computed_in"]) == {"bfloat16"}
    with pytest.raises(lch.CentroidError, match=cause):
        ablate(precision="float32")


def test_running_out_of_memory_in_float32_is_not_taken_for_a_missing_kernel():
    def needs_memory(_, args):
        if args[0].dtype != torch.bfloat16:
            raise torch.OutOfMemoryError("CUDA out of memory")

    model = zoo.load("module", "gpt2", torch.bfloat16)
    model.transformer.h[1].attn.register_forward_pre_hook(needs_memory)
    with pytest.raises(torch.OutOfMemoryError):
        circuits.effects(model, random_task(), method="gradient")


def test_after_an_error_the_model_runs_as_it_was_loaded():
    model = zoo.shared("module", "gpt2", torch.bfloat16)
    with pytest.raises(lch.CentroidError, match="no experts"):
        circuits.effects(model, random_task(), "experts")
    assert model(zoo.placed(zoo.tokens())).logits.dtype == torch.bfloat16


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("name", "method"),
    [*(("EleutherAI/pythia-70m", method) for method in ("gradient", "path", "exact")), ("gpt2", "gradient")],
)
def test_the_20_largest_effects_on_real_models_are_within_10_percent(name, dtype, method):
    """GPT-2's other methods take minutes in float16 on some CPUs. `python -m benchmarks precision` covers them."""
    model = zoo.placed(transformers.AutoModelForCausalLM.from_pretrained(name), dtype)
    effects = partial(circuits.effects, task=circuits.Task.example(12), method=method, n_exact=20)
    expected = effects(copy.deepcopy(model).float()).to_frame()["effect"]
    largest = expected.abs().nlargest(20).index
    assert effects(model).to_frame()["effect"][largest].tolist() == pytest.approx(expected[largest].tolist(), rel=0.1)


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
    few = tokens and FewLogits(torch.tensor(tokens))
    reads = {0: Activation(anatomy.locate(lch.Span.blocks(-1)).end), 1: Logits(None, few)}
    found = run(anatomy, Batch(zoo.placed(zoo.example(name), torch.bfloat16)), reads)
    norm = plain.get_submodule({"gpt2": "transformer.ln_f", "vit": "vit.layernorm"}.get(name, "model.norm"))
    with norm.register_forward_pre_hook(lambda *_: found[0].tensor.cpu().double()):
        expected = plain(zoo.example(name).double() if name == "vit" else zoo.example(name)).logits.detach()
    expected, read = expected if name == "vit" else expected[:, -1], tokens or slice(None)
    assert found[1][:, 0, read].cpu() == pytest.approx(expected[:, read], abs=1e-5)


@pytest.mark.parametrize("method", ["exact", "gradient", "path"])
def test_large_logits_do_not_hide_an_effect(method):
    net = nn.Sequential(nn.Linear(6, 2, bias=False), nn.ReLU(), nn.Linear(2, 2, bias=False), nn.Linear(2, 2)).eval()
    net.get_output_embeddings = lambda: net[3]
    with torch.no_grad():  # In bfloat16, the number after 512 is 516.
        net[0].weight[:], net[2].weight[:], net[3].weight[:] = torch.eye(6)[:2], torch.eye(2), torch.eye(2) / 8
        net[3].bias[:] = 512
    x = zoo.noise(8, 6).abs()
    task = circuits.Task(x, -x, 0, 1)
    found = circuits.effects(zoo.placed(net, torch.bfloat16), task, method=method, precision="model")
    assert found.to_frame()["effect"].tolist() == pytest.approx(
        (x[:, :2].mean(dim=0) / torch.tensor([8, -8])).tolist(), rel=1e-2
    )


def test_removing_a_token_keeps_the_logits_in_float32():
    for host in ("module", "lens"):
        anatomy, batch = anatomy_of(zoo.shared(host, "gpt2", torch.bfloat16)), Batch(zoo.placed(zoo.tokens()))
        kept = [Edit(anatomy.locate(lch.Span()).start, shift=anatomy.activation_template.new_zeros(()))]
        assert torch.equal(*(run(anatomy, batch, {0: Logits()}, edits)[0] for edits in ([], kept)))
