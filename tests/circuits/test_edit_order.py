"""Single cases of edits that meet each other, hooks, caches and gradients. `test_any_edit.py` draws them at random."""

import pytest
import torch

import lch_lens as lch
from lch_lens import Span, circuits
from tests import zoo
from tests.circuits import hosts
from tests.circuits.helpers import QUIET, logits_of, model_of
from tests.judge import edits as by_hand
from tests.judge.forward import Pass, edges_of
from tests.judge.patching import examples
from tests.judge.transformer import transformer
from tests.sae.dictionaries import N_LATENTS, dictionary_for
from tests.settings import assert_close, assert_differs

pytestmark = QUIET
HOSTS = ["module", "bridge", "hooked"]
PROMPT = zoo.tokens(1)[0]
TOKENS = zoo.placed(PROMPT[None])


def assert_judged(logits, name, edits):
    assert_close(logits_of(logits)[0], Pass(transformer(name), PROMPT, edits).logits, torch.float32)


def mask(count, chosen, value):
    return torch.ones(1, count, dtype=torch.float64).index_fill(1, torch.tensor(chosen), value)


def without_edges(name, removed, baseline=None):
    baseline = baseline or {place: 0 * values for place, values in Pass(transformer(name), PROMPT).seen.items()}
    keep = {edge: float(edge not in removed) for edge in edges_of(name)}
    return by_hand.Edges(keep, {place: values.detach() for place, values in baseline.items()})


def edge_knockout(model, edges):
    return circuits.Circuit(edges).knockout(model, baseline="zero")


def latent_knockout(model, dictionary, latents):
    return circuits.Circuit([("latents", 1, each) for each in latents], dictionary.sae).knockout(model, baseline="zero")


@pytest.mark.parametrize("factor", [2, 0.5, -1])
@pytest.mark.parametrize("host", HOSTS)
def test_a_unit_is_scaled_once(host, factor):
    model = model_of(host)
    with circuits.Circuit([("neurons", 1, 7), ("heads", 0, 1)]).scaled(model, factor):
        logits = model(TOKENS)
    edits = [by_hand.Units(("neurons", 1), mask(64, [7], factor), 0), by_hand.Units(("z", 0), mask(2, [1], factor), 0)]
    assert_judged(logits, "gpt2", edits)


@pytest.mark.hub
def test_gpt2s_plural_neuron_is_scaled_as_its_output_weights_would_be():
    model = zoo.placed(zoo.transformers.GPT2LMHeadModel.from_pretrained("gpt2"), torch.float32)
    tokens, are, is_ = zoo.placed(torch.tensor([[50256, 464, 8251, 284, 262, 1468, 13447]])), 389, 318
    for factor, expected in ((2, 4.027), (0.5, 1.744), (-1, -1.847)):
        with circuits.Circuit([("neurons", 10, 1318)]).scaled(model, factor), torch.no_grad():
            logits = model(tokens).logits[0, -1]
        assert float(logits[are] - logits[is_]) == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize(
    ("name", "edges"),
    [("gpt2", [("m0", "m2"), ("m1", "m2")]), ("llama", [("input", "a1.h0<v>"), ("m0", "a1.h1<v>")])],
)
@pytest.mark.parametrize("host", HOSTS)
def test_nested_knockouts_of_edges_are_their_union(host, name, edges):
    model = model_of(host, name)
    with edge_knockout(model, edges[:1]):
        with edge_knockout(model, edges[1:]):
            both = model(TOKENS)
        outer = model(TOKENS)
    assert_judged(both, name, [without_edges(name, edges)])
    assert_judged(outer, name, [without_edges(name, edges[:1])])


@pytest.mark.parametrize("kind", ["resid_pre", "transcoder", "centroids"])
def test_nested_knockouts_of_one_saes_latents_are_their_union(kind):
    model = model_of()
    dictionary = dictionary_for(model, "gpt2", kind)
    with latent_knockout(model, dictionary, [0, 1, 2, 3]), latent_knockout(model, dictionary, [1, 2, 3, 4]):
        logits = model(TOKENS)
    assert_judged(logits, "gpt2", [by_hand.Latents(dictionary, mask(N_LATENTS + 1, [0, 1, 2, 3, 4], 0), 0)])


def test_nested_blocks_take_their_means_as_one_block_of_all_their_units_would():
    model, reference = model_of(), list(zoo.tokens(3, seed=3))
    early, late = [("neurons", 0, i) for i in range(32)], [("heads", 1, 0), ("heads", 2, 1)]
    with circuits.Circuit(early + late).knockout(model, reference=reference):
        expected = model(TOKENS)
    with (
        circuits.Circuit(early).knockout(model, reference=reference),
        circuits.Circuit(late).knockout(model, reference=reference),
    ):
        assert_close(model(TOKENS), expected, torch.float32)


def effects_by_hand(parts, edits_without):
    """Return the mean effect of one removal, given the edits for a counterfactual with and without it."""
    effects = []
    for prompt, counterfactual, toward, versus in zip(*parts, strict=True):
        whole, removed = (
            Pass(transformer("gpt2"), prompt, edits).logits[-1] for edits in edits_without(counterfactual)
        )
        effects.append(((whole - removed)[toward] - (whole - removed)[versus]).item())
    return sum(effects) / len(effects)


def test_effects_inside_a_knockout_of_the_same_saes_latents_go_on_from_its_codes():
    model, parts = model_of(), examples("gpt2", 2)
    dictionary = dictionary_for(model, "gpt2", "resid_pre")
    outer = by_hand.Latents(dictionary, mask(N_LATENTS + 1, [0, 1, 2], 0), 0)
    with latent_knockout(model, dictionary, [0, 1, 2]):
        found = circuits.effects(model, circuits.Task(*parts), dictionary.sae, method="exact").to_frame()

    def edits_without(unit, counterfactual):
        baseline = Pass(transformer("gpt2"), counterfactual, [outer]).latents(dictionary)
        return [outer], [outer, by_hand.Latents(dictionary, mask(N_LATENTS + 1, [unit], 0), baseline)]

    expected = [effects_by_hand(parts, lambda other, unit=unit: edits_without(unit, other)) for unit in range(7)]
    assert found["effect"].tolist() == pytest.approx(expected, abs=1e-4)
    assert found["effect"][:3].tolist() == [0, 0, 0]


def test_effects_of_edges_inside_a_knockout_of_edges_are_those_of_the_edited_model():
    model, parts = model_of(), examples("gpt2", 2, ragged=False)
    removed, others = [("m0", "m2"), ("input", "a1.h0<k>")], [("m1", "m2"), ("m0", "m2"), ("m0", "a1.h0<k>")]
    with edge_knockout(model, removed):
        found = circuits.effects(model, circuits.Task(*parts), "edges", method="exact").to_frame()

    def edits_without(edge, counterfactual):
        outer = without_edges("gpt2", removed)
        return [outer], [outer, without_edges("gpt2", [edge], Pass(transformer("gpt2"), counterfactual, [outer]).seen)]

    expected = [effects_by_hand(parts, lambda other, edge=edge: edits_without(edge, other)) for edge in others]
    assert found.set_index(["source", "target"])["effect"][others].tolist() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("name", "norm"), [("gpt2", "ln_1"), ("gpt2", "ln_2"), ("gemma2", "post_attention_layernorm")])
def test_a_hook_that_halves_a_norm_is_as_if_its_gain_were_halved(name, norm):
    hooked, halved = (zoo.load("module", name, torch.float32) for _ in range(2))
    path = f"{zoo.EVERY[name].blocks}.1.{norm}"
    hooked.get_submodule(path).register_forward_hook(lambda _, __, output: output / 2)
    offset = transformer(name).design.gain_offset
    for weight in halved.get_submodule(path).parameters():
        weight.data = (weight.data + offset) / 2 - offset
    task, edges = circuits.Task(*examples(name, 2)), [("input", "a1.h0<k>"), ("m0", "m1"), ("a1.h1", "logits")]
    effects, logits = [], []
    for model in (hooked, halved):
        effects.append(torch.tensor(circuits.effects(model, task, "edges", method="gradient").to_frame()["effect"]))
        with edge_knockout(model, edges):
            logits.append(logits_of(model(TOKENS)))
    assert_close(*effects, torch.float32)
    assert_close(*logits, torch.float32)


def test_hooks_inside_a_norm_and_before_a_projection_act_on_each_edge():
    model, halved = model_of("lens", "llama"), zoo.load("module", "llama", torch.float32)
    halved.model.layers[1].input_layernorm.weight.data /= 2
    hooked = zoo.load("module", "llama", torch.float32)
    for projection in ("q_proj", "k_proj", "v_proj"):
        getattr(hooked.model.layers[1].self_attn, projection).register_forward_pre_hook(lambda _, args: args[0] / 2)
    edges = [("input", "a1.h0<k>"), ("m0", "a1.h1<q>")]
    with edge_knockout(halved, edges), edge_knockout(hooked, edges), edge_knockout(model, edges):
        expected = logits_of(halved(TOKENS))
        assert_close(logits_of(hooked(TOKENS)), expected, torch.float32)
        with model.hooks(fwd_hooks=[("blocks.1.ln1.hook_normalized", lambda x, hook: x / 2)]):
            assert_close(model(TOKENS), expected, torch.float32)


def test_a_hook_that_only_records_is_called_once_under_edges():
    model, calls = model_of("module"), []
    block = model.transformer.h[1]
    with (
        edge_knockout(model, [("input", "a1.h0<k>"), ("m0", "m1")]),
        block.ln_1.register_forward_hook(lambda *_: calls.append("norm")),
        block.register_forward_hook(lambda _, __, output: calls.append("block") or output),
    ):
        model(TOKENS)
    assert calls == ["norm", "block"]


@pytest.mark.parametrize("host", HOSTS)
def test_backward_under_edges_gives_the_edited_models_gradient_each_time(host):
    model, judge = zoo.load(host, "gpt2", torch.float32), transformer("gpt2")
    edges = [("a0.h0", "m1"), ("a0.h1", "a2.h0<v>"), ("a1.h0", "logits")]
    with edge_knockout(model, edges):
        output = model(TOKENS)
        for _ in range(2):
            getattr(output, "logits", output)[0, -1, 3].backward(retain_graph=True)
    found = hosts.weight_gradients(model, "gpt2")
    key, loss = "transformer.h.0.attn.c_proj.weight", Pass(judge, PROMPT, [without_edges("gpt2", edges)]).logits[-1, 3]
    assert_close(found[key], 2 * torch.autograd.grad(loss, judge.weights[key])[0], torch.float32)


def test_a_target_without_edges_sends_no_rounding_back():
    """Two norms at zero multiply its gradient by a million."""
    model, judge = zoo.load("module", "gemma2", torch.float32), transformer("gemma2")
    removed = [edge for edge in edges_of("gemma2") if edge[1].startswith("a2")]
    with edge_knockout(model, removed):
        model(TOKENS).logits[0, -1, 3].backward()
    key, loss = "model.embed_tokens.weight", Pass(judge, PROMPT, [without_edges("gemma2", removed)]).logits[-1, 3]
    assert_close(model.get_parameter(key).grad, torch.autograd.grad(loss, judge.weights[key])[0], torch.float32)


def test_backward_under_edges_reaches_an_adapter_on_the_keys():
    """The factor is too near to one to matter, but the keys are computed by the edit."""
    peft = pytest.importorskip("peft")
    adapters = peft.LoraConfig(r=2, target_modules=["k_proj"], init_lora_weights=False)
    model = zoo.placed(zoo.randomised(peft.get_peft_model(zoo.plain("llama"), adapters)), torch.float32)
    factors = [weight for weight in model.parameters() if weight.requires_grad]

    def gradients():
        return torch.cat([each.flatten() for each in torch.autograd.grad(model(TOKENS).logits[0, -1, 3], factors)])

    with circuits.Circuit([("input", "a1.h0<k>")]).scaled(model, 1 + 1e-6):
        edited = gradients()
    assert_close(edited, gradients(), torch.float32)


def test_a_centroid_under_edges_is_the_edited_models_or_is_refused():
    model, edges = model_of(), [("input", "a1.h0<k>"), ("input", "m1"), ("a0.h0", "m1")]
    start = torch.zeros(len(PROMPT), zoo.D_MODEL, dtype=torch.float64, requires_grad=True)
    edits = [by_hand.Hook(("resid_pre", 0), lambda stream: stream + start), without_edges("gpt2", edges)]
    end = Pass(transformer("gpt2"), PROMPT, edits).seen["resid_post", 1]
    with edge_knockout(model, edges):
        found = lch.compute_centroids(model, TOKENS, Span.blocks(0, 1))
        with pytest.raises(lch.SpanError, match="each head has its own input"):
            lch.compute_centroids(model, TOKENS, Span.attn(1))
    assert_close(found[0], torch.autograd.grad(end.sum(), start)[0], torch.float32)


def test_a_target_without_edges_reads_zero_and_not_rounding():
    """In half precision, a norm would turn what is left of the stream into a vector of full size."""
    edges = [edge for edge in edges_of("llama") if edge[1] == "m2"]
    model = zoo.shared("module", "llama", torch.bfloat16)
    with edge_knockout(model, edges), hosts.mlp_inputs(model, "llama", 2) as inputs:
        model(TOKENS)
    assert not inputs[0].any()


@pytest.mark.parametrize("host", HOSTS[1:])
def test_a_cache_under_latents_holds_what_the_next_layer_reads(host):
    model = model_of(host)
    dictionary, name = dictionary_for(model, "gpt2", "resid_post"), "blocks.1.hook_resid_post"
    with latent_knockout(model, dictionary, range(N_LATENTS)):
        _, cache = model.run_with_cache(TOKENS)
    assert torch.equal(cache[name], cache["blocks.2.hook_resid_pre"])
    assert_differs(cache[name], model.run_with_cache(TOKENS)[1][name])


def test_a_plain_models_cache_holds_what_the_next_layer_reads():
    model = model_of("module")
    dictionary = dictionary_for(model, "gpt2", "mlp_out")
    with latent_knockout(model, dictionary, range(N_LATENTS)):
        _, cache, _ = lch.run_with_centroid_cache(model, TOKENS, Span.mlp(0))
    edits = [by_hand.Latents(dictionary, mask(N_LATENTS + 1, list(range(N_LATENTS)), 0), 0)]
    expected = Pass(transformer("gpt2"), PROMPT, edits).seen["mlp_out", 1]
    assert_close(cache["transformer.h.1.mlp"][0], expected, torch.float32)


def test_patterns_that_the_models_own_call_does_not_have_are_refused():
    model = model_of("module", "llama")
    with edge_knockout(model, [("input", "a1.h0<k>")]), pytest.raises(lch.CentroidError, match="output_attentions"):
        model(TOKENS, output_attentions=True)


@pytest.mark.parametrize("call", ["forward", "generate"])
@pytest.mark.parametrize("host", HOSTS[1:])
@pytest.mark.usefixtures("few_steps")
def test_a_circuit_by_position_is_refused_on_an_input_with_another_first_token(host, call):
    model = model_of(host)
    task = circuits.Task(["the cat sat", "a dog ran"], toward=" on", versus=" mat")
    circuit = circuits.find(model, task, 3, by_position=True, baseline="zero", held_out=0, prepend_bos=False)
    options = {"max_new_tokens": 2, "verbose": False} if call == "generate" else {}
    with circuit.knockout(model):
        getattr(model, call)("the cat sat", prepend_bos=False, **options)
        with pytest.raises(lch.CentroidError, match="prepend_bos=False"):
            getattr(model, call)("the cat sat", prepend_bos=True, **options)
