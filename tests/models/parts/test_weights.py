"""Weights that are offloaded, adapted or quantised give what the same weights give in a plain model."""

import pytest
import torch
import transformers

import lch_lens as lch
from lch_lens import Span, circuits
from tests import oracle, zoo
from tests.attribution import brute
from tests.settings import DEVICE, error_of

pytestmark = pytest.mark.filterwarnings("ignore:The model doesn't do")
TOKENS, SOME = zoo.tokens(1), [(1, neuron) for neuron in range(0, zoo.D_MLP, 13)]
TASK = circuits.Task(list(zoo.tokens(3)), list(zoo.tokens(3, seed=2)), 3, 4)


def results(model):
    tokens = zoo.placed(TOKENS)
    return [
        lch.compute_centroids(model, tokens, Span.mlp(1)),
        lch.compute_centroids(model, tokens, Span()),
        lch.neuron_attribution(model, tokens, n_samples=3)[1],
        lch.neuron_attribution(model, tokens, radius=0, toward=3)[1],
        lch.neuron_attribution(model, tokens, 1, Span.blocks(1, 2), radius=0, method="exact")[1],
        torch.tensor(circuits.effects(model, TASK, ["heads", "neurons"], method="gradient").to_frame()["effect"]),
    ]


def assert_like(model, plain, allowed=1e-4):
    """The plain model's own results are held to the oracle elsewhere."""
    expected = results(zoo.placed(plain, torch.float32))
    assert max(error_of(*pair) for pair in zip(results(model), expected, strict=True)) < allowed


def dispatched(name, folder, *, everything):
    plain, here = zoo.plain(name), 0 if DEVICE.type == "cuda" else "cpu"
    stack = zoo.EVERY[name].blocks
    paths = [path for path, _ in plain.named_modules() if path.count(".") == 1 or path == "lm_head"]
    places = dict.fromkeys(set(paths) - {stack}, "disk" if everything else here)
    places |= {f"{stack}.{layer}": "disk" if layer else here for layer in range(zoo.N_LAYERS)}
    options = {"device_map": places, "offload_folder": folder, "attn_implementation": "eager"}
    return transformers.AutoModelForCausalLM.from_pretrained(zoo.checkpoint(name), **options).eval()


@pytest.mark.parametrize(
    ("name", "everything"), [("gpt2", True), ("llama", False), ("llama", True), ("mixtral", False)]
)
def test_a_model_that_accelerate_has_offloaded(name, everything, tmp_path):
    if name == "gpt2" and zoo.IS_TRANSFORMERS_4:
        pytest.skip("transformers 4 loses a tied weight that is on disk")
    model = dispatched(name, tmp_path / "offloaded", everything=everything)
    offloaded = {path for path, weight in model.named_parameters() if weight.is_meta}
    assert offloaded
    assert_like(model, zoo.plain(name))
    own, plain = (
        lch.extract(each, list(zoo.tokens()), Span.mlp(1), tmp_path / str(i), progress=False)
        for i, each in enumerate((model, zoo.placed(zoo.plain(name), torch.float32)))
    )
    assert error_of(own.read(), plain.read()) < 1e-4
    assert own.metadata["model"]["weights"] == plain.metadata["model"]["weights"]
    assert offloaded <= {path for path, weight in model.named_parameters() if weight.is_meta}


def test_a_bridge_around_an_offloaded_model(tmp_path):
    zoo.require_lens(4)
    from transformer_lens.model_bridge import TransformerBridge

    model = dispatched("llama", tmp_path, everything=False)
    assert_like(TransformerBridge.boot_transformers(zoo.checkpoint("llama"), hf_model=model).eval(), zoo.plain("llama"))


def adapted(model, **options):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=6, target_modules="all-linear", **options))
    for seed, weight in enumerate(
        weight for name, weight in model.named_parameters() if "lora_B" in name or "lora_A" in name
    ):
        weight.data = 0.1 * zoo.noise(*weight.shape, seed=seed).to(weight)
    return model.eval()


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("name", ["gpt2", "llama", "phi3"])
def test_lora_is_its_merged_model(name):
    model = zoo.placed(adapted(zoo.plain(name)), torch.float32)
    merged = adapted(zoo.plain(name)).merge_and_unload()
    sets = [[(brute.path_of(name, layer), neuron)] for layer, neuron in SOME]
    expected = brute.scores(oracle.in_float64(merged), TOKENS, oracle.paths(name, "mlp", 1), sets)[0]
    assert error_of(brute.picked(lch.neuron_attribution(model, zoo.placed(TOKENS), radius=0), SOME), expected) < 1e-4
    assert_like(model, merged)
    with model.disable_adapter():
        assert_like(model, zoo.plain(name))


def test_an_adapter_that_is_not_lora_is_refused():
    with pytest.raises(lch.SpanError, match="DoRA"):
        lch.neuron_attribution(zoo.placed(adapted(zoo.plain("llama"), use_dora=True)), zoo.placed(TOKENS))


def quantised(bits, *, repacks=False):
    """Whether bitsandbytes repacks 4-bit weights depends on the CPU."""
    pytest.importorskip("bitsandbytes")
    config = transformers.BitsAndBytesConfig(**{f"load_in_{bits}bit": True}, bnb_4bit_quant_type="nf4")
    options = {"quantization_config": config, "device_map": {"": DEVICE}, "dtype": torch.float32}
    model = transformers.AutoModelForCausalLM.from_pretrained(zoo.checkpoint("llama"), **options)
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = repacks
    return model


@pytest.mark.parametrize("bits", [4, 8])
def test_quantised_weights_are_those_that_the_layers_compute_with(bits):
    model, plain = quantised(bits), zoo.plain("llama")
    for path, module in plain.named_modules():
        if isinstance(module, torch.nn.Linear):  # Each layer's weights, as it shows them on unit vectors.
            module.weight.data = model.get_submodule(path)(torch.eye(module.in_features).to(DEVICE)).detach().T.cpu()
    assert (
        error_of(plain.model.layers[1].mlp.up_proj.weight, zoo.plain("llama").model.layers[1].mlp.up_proj.weight) > 1e-3
    )
    assert_like(model.eval(), plain, 1e-3 if bits == 4 else 0.1)  # In 8 bits, the activations are rounded too.


@pytest.mark.skipif(DEVICE.type != "cpu", reason="only a CPU's weights are repacked")
def test_weights_that_bitsandbytes_repacks_are_refused_with_a_remedy_that_works():
    model = quantised(4, repacks=True)
    with pytest.raises(lch.CentroidError, match="repacks") as refusal:
        lch.compute_centroids(model, TOKENS, Span())
    exec(str(refusal.value).split("`")[1], {"model": model})
    assert torch.equal(*(lch.compute_centroids(each, TOKENS, Span()) for each in (model, quantised(4))))
    model.model.layers[1].mlp.up_proj.weight.quant_state.packing_format_for_cpu = True
    with pytest.raises(lch.CentroidError, match="repacks"):
        lch.neuron_attribution(model, TOKENS)


class Integers(torch.nn.Module):
    """A linear layer with integer weights, whose kernel may be one that autograd doesn't see."""

    def __init__(self, linear, *, has_gradient):
        super().__init__()
        self.in_features, self.has_gradient = linear.in_features, has_gradient
        self.register_buffer("counts", (linear.weight.data * 2**20).int())

    def forward(self, x):
        return (x if self.has_gradient else x.detach()) @ (self.counts.T.to(x.dtype) / 2**20)


def test_a_quantised_layer_without_a_gradient_is_refused_only_within_a_span():
    model, plain = (zoo.placed(zoo.plain("llama"), torch.float32) for _ in range(2))
    mlp, tokens = model.model.layers[1].mlp, zoo.placed(TOKENS)
    mlp.down_proj = Integers(mlp.down_proj, has_gradient=True)
    assert error_of(*(lch.compute_centroids(each, tokens, Span()) for each in (model, plain))) < 1e-4
    with pytest.raises(lch.SpanError, match=r"can't read the weights of its .*Integers"):
        lch.neuron_attribution(model, tokens, 1)
    mlp.down_proj.has_gradient = False
    assert error_of(*(lch.compute_centroids(each, tokens, Span.blocks(2, 2)) for each in (model, plain))) < 1e-4
    with pytest.raises(lch.CentroidError, match="Integers has no gradient"):
        lch.compute_centroids(model, tokens, Span.blocks(1, 2))
    with pytest.raises(lch.CentroidError, match="Integers has no gradient"):
        circuits.effects(model, TASK, "heads", method="gradient")


def test_large_test_inputs_may_overflow_in_float16():
    plain = zoo.plain("llama")
    plain.model.layers[1].mlp.down_proj.weight.data *= 64
    plain.model.layers[1].mlp.up_proj.weight.data *= 4
    sets = [[(brute.path_of("llama", layer), neuron)] for layer, neuron in SOME]
    expected = brute.scores(oracle.in_float64(plain), TOKENS, oracle.paths("llama", "mlp", 1), sets)[0]
    found = lch.neuron_attribution(zoo.placed(plain, torch.float16), zoo.placed(TOKENS), 1, radius=0)
    assert error_of(brute.picked(found, SOME), expected) < 1e-2


@pytest.mark.hub
def test_smollm2_in_float16():
    model = transformers.AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").to(DEVICE).float()
    tokens = zoo.placed(torch.tensor([[504, 2644, 2643, 335, 260]]))
    expected = lch.neuron_attribution(model, tokens, [2, 9], radius=0)
    found = lch.neuron_attribution(model.half(), tokens, radius=0)
    assert max(error_of(found[layer], expected[layer]) for layer in (2, 9)) < 0.05
