"""Whatever was saved of one model is used only on that model, in any dtype or library, and under any hook."""

import copy
import threading
from contextlib import contextmanager
from functools import cache

import pytest
import torch
import transformers

import lch_lens as lch
from lch_lens import Span, circuits
from lch_lens.identity.same_model import Identity
from tests import zoo
from tests.settings import FIXTURES

TEXTS = zoo.tokens(4, 12) % 8 + 2
"""No token is above 9."""
UNITS = circuits.Circuit([("neurons", 1, 7), ("heads", 2, 0)])
SMALL = {"d_sae": 8, "k": 2, "training_tokens": 128, "held_out": 0, "progress": False}


def plain(name="gpt2", **changes):
    """Return a tiny model whose weights no half precision holds exactly."""
    kind = getattr(transformers, zoo.EVERY[name].model)
    model = zoo.randomised(kind(kind.config_class(**copy.deepcopy(zoo.EVERY[name].options) | changes)))
    with torch.no_grad():
        for weight in model.parameters():
            weight.mul_(1.0123)
    return zoo.placed(model, torch.float32)


def with_lora(model, **options):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, init_lora_weights=False, **{"target_modules": ["down_proj"]} | options)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return peft.get_peft_model(model, config).eval()


def use(reference, model):
    with UNITS.knockout(model, reference=reference):
        pass


@contextmanager
def hooked(model, change):
    with model.transformer.h[0].mlp.register_forward_hook(lambda _, __, output: change(output)):
        yield


def shuffled():
    model = plain()
    weight = model.transformer.h[1].mlp.c_fc.weight.data
    weight.copy_(weight[:, torch.randperm(zoo.D_MLP, generator=torch.Generator().manual_seed(0))])
    return model


def with_another_activation():
    return plain(activation_function="relu")


def with_an_unused_position_retrained():
    model = plain()
    model.transformer.wpe.weight.data[-1] += 0.01
    return model


def with_two_unused_positions_swapped():
    model = plain()
    model.transformer.wpe.weight.data[[-1, -2]] = model.transformer.wpe.weight.data[[-2, -1]]
    return model


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Return, for each kind of result, a function that uses on some model what `plain()` made."""
    folder = tmp_path_factory.mktemp("saved")
    model = plain()
    circuits.Reference.of(model, TEXTS).save(folder / "reference")
    UNITS.with_means(model, TEXTS).save(folder / "circuit")
    circuits.trace(model, TEXTS[0], size=2, reference=TEXTS, check=False).save(folder / "graph")
    store = lch.extract(model, list(TEXTS), Span.mlp(1), folder / "store", progress=False)
    sae = lch.train_sae(model, list(TEXTS), Span.mlp(1), out=folder / "sae", **SMALL)
    return {
        "reference": lambda other: use(circuits.Reference.load(folder / "reference"), other),
        "circuit": lambda other: circuits.Circuit.load(folder / "circuit").knockout(other),
        "graph": lambda other: circuits.Graph.load(folder / "graph").knockout(other),
        "sae": lambda other: lch.sae.encode(lch.sae.load(folder / "sae"), other, zoo.placed(TEXTS)),
        "store": lambda other: lch.sae.encode(sae, other, store),
        "extraction": lambda other: lch.extract(other, list(TEXTS), Span.mlp(1), store.path, progress=False),
        "run": lambda other: lch.train_sae(other, list(TEXTS), Span.mlp(1), out=folder / "sae", **SMALL),
    }


@pytest.mark.parametrize(
    "make", [shuffled, with_another_activation, with_an_unused_position_retrained, with_two_unused_positions_swapped]
)
def test_every_kind_of_result_refuses_another_model(saved, make):
    other = make()
    for used_on in saved.values():
        with pytest.raises(lch.CentroidError, match="other weights"):
            used_on(other)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
def test_every_kind_of_result_accepts_its_model_in_any_dtype(saved, dtype):
    model = plain().to(dtype)
    for kind, used_on in saved.items():
        if dtype == torch.float32 or kind not in ("extraction", "run"):
            used_on(model)
        else:
            with pytest.raises(lch.DataError, match="not in float32.*overwrite"):
                used_on(model)


@pytest.mark.parametrize("make", [shuffled, with_another_activation, with_an_unused_position_retrained])
def test_half_precision_hides_no_other_model(make):
    reference = circuits.Reference.of(plain().bfloat16(), TEXTS)
    use(reference, plain().bfloat16())
    with pytest.raises(lch.CentroidError, match="other weights"):
        use(reference, make().bfloat16())


def test_results_of_the_plain_model_are_used_under_a_hook_and_inside_an_edit(saved):
    model = plain()
    with hooked(model, lambda output: 3 * output), UNITS.knockout(model, baseline="zero"):
        for kind in ("reference", "circuit", "graph", "sae"):
            saved[kind](model)


@pytest.mark.filterwarnings("ignore:The model doesn't do|.* held out|The circuit (is|omits)|With 3 steps")
@pytest.mark.usefixtures("few_steps")
def test_a_call_that_computes_in_float32_records_the_model_as_it_is():
    model = plain().bfloat16()
    task = circuits.Task(TEXTS[:2], TEXTS[2:], 3, 4)
    with hooked(model, lambda output: None):
        circuit = circuits.find(model, task, 2, held_out=0, precision="float32")
    assert circuit.evaluate(model, task, precision="float32").under_means is not None
    for same in (model, plain()):
        circuit.knockout(same)
    with pytest.raises(lch.CentroidError, match="other weights"):
        circuit.knockout(with_another_activation().bfloat16())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_eight_retrained_embeddings_among_thousands_are_noticed(dtype):
    model = plain(vocab_size=4000)
    reference = circuits.Reference.of(model, TEXTS)
    use(reference, model.to(dtype))
    model.transformer.wte.weight.data[3000:3008] = zoo.placed(0.2 * zoo.noise(8, zoo.D_MODEL), dtype)
    with pytest.raises(lch.CentroidError, match="other weights.*wte"):
        use(reference, model)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_adapter_counts_as_far_as_it_is_switched_on(dtype):
    base = circuits.Reference.of(plain("llama").to(dtype), TEXTS)
    model = with_lora(plain("llama").to(dtype), lora_alpha=0.5)
    adapted = circuits.Reference.of(model, TEXTS)
    use(adapted, model)
    with pytest.raises(lch.CentroidError, match="adapters"):
        use(base, model)
    with model.disable_adapter():
        use(base, model)
        with pytest.raises(lch.CentroidError, match="adapters"):
            use(adapted, model)
    use(adapted, model.merge_and_unload())


def test_an_adapter_of_tokens_that_no_test_input_has_counts_too():
    model = with_lora(plain("llama", vocab_size=4000), trainable_token_indices=[3000])
    for name, weight in model.named_parameters():
        weight.data += "trainable_tokens_delta" in name
    for layer in model.get_base_model().model.layers:
        layer.mlp.down_proj.lora_B["default"].weight.data.zero_()
    reference = circuits.Reference.of(model, TEXTS)
    use(reference, model)
    with model.disable_adapter(), pytest.raises(lch.CentroidError, match="adapters"):
        use(reference, model)


@pytest.mark.parametrize("name", ["gpt2", "gemma2"])
@pytest.mark.parametrize("host", ["bridge", "hooked", "processed bridge", "processed hooked"])
def test_another_library_is_accepted_unless_an_embedding_differs(host, name):
    neurons = circuits.Circuit([("neurons", 1, 7)])
    other = zoo.shared(host, name, torch.float32)
    model = zoo.load("module", name, torch.float32)
    neurons.with_means(model, TEXTS).knockout(other)
    neurons.with_means(other, TEXTS).knockout(model)
    model.get_input_embeddings().weight.data[-1, 0] += 0.05
    with pytest.raises(lch.CentroidError, match="other weights"):
        neurons.with_means(model, TEXTS).knockout(other)


def late_knockout(model):
    return circuits.Circuit([("neurons", 0, 3, 10)]).knockout(model, baseline="zero")


def on_token_1(model):
    """Only the last of the texts below has that token."""

    def hook(_, args, output):
        return output + (args[0] == 1)[..., None] * torch.arange(zoo.D_MODEL).to(output)

    return model.transformer.wte.register_forward_hook(hook)


@pytest.mark.parametrize("edited", [late_knockout, on_token_1, lambda model: hooked(model, torch.Tensor.neg_)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_means_taken_under_an_edit_fit_only_under_that_edit(edited, dtype, tmp_path):
    model = plain().to(dtype)
    texts = TEXTS.clone()
    texts[-1, 5] = 1
    with edited(model):
        circuits.Reference.of(model, texts, batch_size=2).save(tmp_path / "a")
    reference = circuits.Reference.load(tmp_path / "a")
    with edited(model):
        use(reference, model)
    with pytest.raises(lch.CentroidError, match="hooks or edits"):
        use(reference, model)
    with hooked(model, lambda output: 2 * output), pytest.raises(lch.CentroidError, match="hooks or edits"):
        use(reference, model)


def test_means_taken_under_a_hook_fit_inside_an_edit_as_well():
    model = plain()
    with hooked(model, torch.neg):
        reference = circuits.Reference.of(model, TEXTS)
        with UNITS.knockout(model, baseline="zero"):
            use(reference, model)


def test_a_hook_point_counts_only_if_its_hook_changes_something():
    model = zoo.load("lens", "gpt2", torch.float32)
    with model.hooks(fwd_hooks=[("blocks.0.hook_mlp_out", lambda tensor, hook: None)]):
        watched = circuits.Reference.of(model, TEXTS)
    with model.hooks(fwd_hooks=[("blocks.0.hook_mlp_out", lambda tensor, hook: 0 * tensor)]):
        ablated = circuits.Reference.of(model, TEXTS)
        use(watched, model)
    use(watched, model)
    with pytest.raises(lch.CentroidError, match="hooks or edits"):
        use(ablated, model)


def test_a_store_or_an_sae_made_under_a_hook_is_not_the_plain_models(tmp_path):
    model = plain()
    with hooked(model, torch.neg):
        store = lch.extract(model, list(TEXTS), Span.mlp(1), tmp_path, progress=False)
        sae = lch.train_sae(model, store, **SMALL)
        lch.sae.encode(sae, model, zoo.placed(TEXTS))
    lch.sae.encode(sae, None, store)
    with pytest.raises(lch.DataError, match="hooks or edits"):
        lch.train_sae(model, store, **SMALL)
    with pytest.raises(lch.CentroidError, match="hooks or edits"):
        lch.sae.encode(sae, model, zoo.placed(TEXTS))


def test_a_hook_acts_in_other_threads_during_the_check_and_is_left_as_it_was():
    model = plain()
    tokens = zoo.placed(TEXTS)
    reference = circuits.Reference.of(model, TEXTS)
    block = model.transformer.h[1]
    meanwhile = []

    def forward(*args, **kwargs):
        del block.forward
        thread = threading.Thread(target=lambda: meanwhile.append(model(tokens).logits))
        thread.start()
        thread.join()
        return block.forward(*args, **kwargs)

    with hooked(model, torch.neg):
        expected = model(tokens).logits
        hooks = dict(model.transformer.h[0].mlp._forward_hooks)
        block.forward = forward
        use(reference, model)
        assert dict(model.transformer.h[0].mlp._forward_hooks) == hooks
    assert torch.equal(meanwhile[0], expected)


@cache
def fixtures_model():
    return zoo.load("module", "gpt2", torch.float32)


@pytest.mark.parametrize("version", [1, 2])
def test_each_version_of_a_reference_fits_its_own_model_and_not_a_shuffled_one(version):
    reference = circuits.Reference.load(FIXTURES / f"reference-{version}.safetensors")
    model = copy.deepcopy(fixtures_model())
    with hooked(model, torch.neg):
        use(reference, model)
    weight = model.transformer.h[1].mlp.c_fc.weight.data
    weight.copy_(weight.flip(1))
    with pytest.raises(lch.CentroidError, match="other weights"):
        use(reference, model)


def test_a_store_of_version_4_and_an_sae_of_version_2_open():
    store = lch.CentroidStore(FIXTURES / "store-4")
    sae = lch.sae.load(FIXTURES / "sae-2")
    expected = lch.sae.encode(sae, fixtures_model(), zoo.placed(TEXTS)).dense()
    for model in (None, fixtures_model()):
        torch.testing.assert_close(lch.sae.encode(sae, model, store).dense(), expected, atol=1e-4, rtol=1e-3)
    assert hasattr(sae, "W_out")


def test_a_checkpoint_of_version_2_resumes(tmp_path):
    (tmp_path / "checkpoint.safetensors").write_bytes((FIXTURES / "sae-2" / "halfway.safetensors").read_bytes())
    options = SMALL | {"training_tokens": 640}
    resumed = lch.train_sae(None, FIXTURES / "store-4", out=tmp_path, **options)
    torch.testing.assert_close(resumed.W_dec, lch.sae.load(FIXTURES / "sae-2").W_dec, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("failing_pass", ["plain", "float32", "hooked"])
def test_running_out_of_memory_does_not_weaken_an_identity(failing_pass):
    model = plain().to(torch.bfloat16 if failing_pass == "float32" else torch.float32)
    mlp = model.transformer.h[0].mlp
    forward = mlp.forward

    def run_out(x):
        if x.dtype == torch.float32:
            raise RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 8 bytes.")
        return forward(x)

    if failing_pass == "hooked":
        mlp.register_forward_hook(lambda _, __, output: run_out(output))
    else:
        mlp.forward = run_out
    with pytest.raises(RuntimeError, match="allocate memory"):
        Identity.of(model, TEXTS[0], changed=TEXTS[0] if failing_pass == "hooked" else None)
