"""Shared experts, and other ways to join experts. The oracle scales what a unit writes, in a float64 model."""

import copy
from functools import cache
from typing import NamedTuple

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import lch_lens as lch
from lch_lens import Span, circuits
from tests import zoo
from tests.architectures import tiny
from tests.settings import assert_close, assert_differs

pytestmark = pytest.mark.filterwarnings("ignore:The model doesn't do|With 1 step")
TOKENS = tiny.tokens(1, 5)
LAYER = 1


class Design(NamedTuple):
    options: dict
    banks: tuple
    """The paths in a block of what holds the experts, in the order in which their neurons are numbered."""


DESIGNS = {
    "qwen2_moe": Design({"shared_expert_intermediate_size": 20}, ("mlp.experts", "mlp.shared_expert")),
    "deepseek_v3": Design({"n_group": 2, "routed_scaling_factor": 2.5}, ("mlp.experts", "mlp.shared_experts")),
    "llama4_text": Design({"num_experts_per_tok": 1}, ("feed_forward.experts", "feed_forward.shared_expert")),
    "gemma4_text": Design({"enable_moe_block": True, "hidden_size_per_layer_input": 0}, ("mlp", "experts")),
    "granitemoeshared": Design({"shared_intermediate_size": 20}, ("block_sparse_moe.experts", "shared_mlp")),
}


def build(name, **options):
    if zoo.IS_TRANSFORMERS_4 and name == "granitemoeshared":
        pytest.skip("its experts can't be followed in transformers 4")
    return tiny.build(name, **DESIGNS[name].options | options)


@cache
def plain(name, dtype=torch.float32, **options):
    return zoo.placed(build(name, **options), dtype)


@cache
def oracle(name):
    runs_in_float64 = not (zoo.IS_TRANSFORMERS_4 and name == "deepseek_v3")
    return build(name, experts_implementation="eager").to(torch.float64 if runs_in_float64 else torch.float32)


def writers(model, name):
    """Return each expert's output weights as `[neuron, d_model]`, in the order in which neurons are numbered."""
    views = []
    for path in DESIGNS[name].banks:
        bank = model.model.layers[LAYER].get_submodule(path)
        for expert in bank if isinstance(bank, torch.nn.ModuleList) else [bank]:
            down = getattr(expert, "output_linear", None) or expert.down_proj
            if isinstance(down, torch.nn.Linear):
                views.append(down.weight.data.T)
            else:
                views += list(down.data if name == "llama4_text" else down.data.mT)
    return views


def scaled(name, neurons, factor=0.0):
    model = copy.deepcopy(oracle(name))
    rows = [row for matrix in writers(model, name) for row in matrix]
    for neuron in neurons:
        rows[neuron] *= factor
    return model


def n_neurons(name):
    return sum(map(len, writers(oracle(name), name)))


def metric(model):
    return model(TOKENS).logits[0, -1, [4, 3]].diff().item()


def task():
    return circuits.Task(list(TOKENS), toward=3, versus=4)


def logits_of(model):
    output = model(zoo.placed(TOKENS))
    return getattr(output, "logits", output)


def centroid(model, name):
    """Return the gradient of the sum of all the MLP's branches, by hooks on the plain model."""
    block = model.model.layers[LAYER]
    if name == "gemma4_text":
        first, lasts = (
            block.pre_feedforward_layernorm,
            [block.post_feedforward_layernorm_1, block.post_feedforward_layernorm_2],
        )
    elif name == "granitemoeshared":
        first, lasts = block.block_sparse_moe, [block.block_sparse_moe, block.shared_mlp]
    else:
        first = block.get_submodule(DESIGNS[name].banks[0].partition(".")[0])
        lasts = [first]
    inputs, outputs = [], []
    with first.register_forward_pre_hook(lambda _, args: inputs.append(args[0])):
        hooks = [last.register_forward_hook(lambda _, __, out: outputs.append(out)) for last in lasts]
        model(TOKENS)
    for hook in hooks:
        hook.remove()
    total = sum((output[0] if isinstance(output, tuple) else output).sum() for output in outputs)
    return torch.autograd.grad(total, inputs[0])[0]


def check_units(model, name):
    options = {"baseline": "zero", "layers": LAYER}
    whole = metric(oracle(name))
    effects = circuits.effects(model, task(), method="gradient", **options).to_frame().sort_values("index")
    assert len(effects) == n_neurons(name)
    some = range(0, n_neurons(name), 11)
    slopes = [(metric(scaled(name, [n], 1.05)) - metric(scaled(name, [n], 0.95))) / 0.1 for n in some]
    assert effects["effect"].tolist()[::11] == pytest.approx(slopes, abs=1e-4, rel=1e-2)

    by_expert = torch.arange(n_neurons(name)).split([len(matrix) for matrix in writers(oracle(name), name)])
    if name == "gemma4_text":  # Its dense MLP has the first neurons, and is the last expert.
        by_expert = [*by_expert[1:], by_expert[0]]
    experts = circuits.effects(model, task(), "experts", method="exact", **options).to_frame().sort_values("index")
    expected = [whole - metric(scaled(name, neurons)) for neurons in by_expert]
    assert experts["effect"].tolist() == pytest.approx(expected, abs=1e-4)

    mlp = circuits.effects(model, task(), "mlps", method="exact", **options).to_frame()
    assert mlp["effect"].item() == pytest.approx(whole - metric(scaled(name, range(n_neurons(name)))), abs=1e-4)
    centroids = lch.compute_centroids(model, zoo.placed(TOKENS), Span.mlp(LAYER))
    assert_close(centroids, centroid(oracle(name), name), torch.float32)


@pytest.mark.parametrize("name", [name for name in DESIGNS if name != "deepseek_v3"])  # The bridge's test has that.
def test_neurons_experts_and_mlps_cover_the_whole_layer(name):
    check_units(plain(name), name)


def test_a_bridge_has_the_same_units_and_a_dense_first_layer(tmp_path):
    zoo.require_lens(3, 4)
    from transformer_lens.model_bridge import TransformerBridge

    name = "deepseek_v3"
    plain(name).save_pretrained(tmp_path)
    zoo.tokenizer().save_pretrained(tmp_path)
    bridge = TransformerBridge.boot_transformers(str(tmp_path), device=plain(name).device).eval()
    check_units(bridge, name)
    without_dense = copy.deepcopy(oracle(name))
    without_dense.model.layers[0].mlp.down_proj.weight.data.zero_()
    expected = metric(oracle(name)) - metric(without_dense)
    experts = circuits.effects(bridge, task(), "experts", baseline="zero", method="exact").to_frame()
    assert experts.query("layer == 0")["effect"].tolist() == pytest.approx([expected], abs=1e-4)
    width = without_dense.config.intermediate_size
    with circuits.Circuit([("neurons", 0, n) for n in range(width)]).knockout(bridge, baseline="zero"):
        assert_close(logits_of(bridge), without_dense(TOKENS).logits, torch.float32)


@pytest.mark.parametrize("name", ["qwen2_moe", "gemma4_text"])
def test_a_block_of_edits_generates_and_trains_as_the_edited_weights_do(name):
    model, neurons = plain(name), list(range(0, n_neurons(name), 2))
    edited = scaled(name, neurons, -2.0)
    assert_differs(edited(TOKENS).logits, oracle(name)(TOKENS).logits)
    greedy = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    with circuits.Circuit([("neurons", LAYER, n) for n in neurons]).scaled(model, -2.0, baseline="zero"):
        generated = model.generate(zoo.placed(TOKENS), **greedy)
        gradients = torch.autograd.grad(logits_of(model)[0, -1, 3], list(model.parameters()), materialize_grads=True)
        centroids = lch.compute_centroids(model, zoo.placed(TOKENS), Span.mlp(LAYER))
    assert_close(torch.cat(generated.logits), torch.cat(edited.generate(TOKENS, **greedy).logits), torch.float32)
    assert_close(centroids, centroid(edited, name), torch.float32)

    edited(TOKENS).logits[0, -1, 3].backward()
    for weight in edited.parameters():  # The oracle's own weights hold the factor, so the chain rule applies it again.
        weight.data = torch.zeros_like(weight) if weight.grad is None else weight.grad
    rows = [row for matrix in writers(edited, name) for row in matrix]
    for neuron in neurons:
        rows[neuron] *= -2.0
    for actual, expected in zip(gradients, edited.parameters(), strict=True):
        torch.testing.assert_close(actual.cpu().double(), expected.data, atol=1e-4, rtol=1e-3)
    assert not any(module._forward_pre_hooks for module in model.modules())


@pytest.mark.parametrize("name", ["qwen2_moe", "llama4_text"])
def test_sweeps_follow_a_shared_experts_gate_and_weights_on_the_input(name):
    some = list(range(3, n_neurons(name), 7))
    whole, *rest = (centroid(scaled(name, each), name)[0, -1] for each in ([], some, *([n] for n in some)))
    expected = torch.stack([(each - whole).norm() / whole.norm() for each in rest])
    tokens = zoo.placed(TOKENS)
    assert_close(lch.neuron_attribution(plain(name), tokens, LAYER, radius=0)[LAYER][some], expected[1:], torch.float32)
    group = lch.group_attribution(plain(name), tokens, {"some": [(LAYER, n) for n in some]}, radius=0)
    assert_close(torch.tensor(group["score"]), expected[:1], torch.float32)


def test_a_graph_follows_neurons_through_their_own_norms():
    name = "gemma4_text"
    other = TOKENS.clone()
    other[0, -1] = 2
    graph = circuits.trace(plain(name), TOKENS[0], 3, 4, 40, counterfactual=other[0], units="neurons", check=False)
    last = graph.nodes[(graph.nodes["kind"] == "neurons") & (graph.nodes["layer"] == LAYER)]
    assert last["index"].min() < len(writers(oracle(name), name)[0]) <= last["index"].max()  # Dense, and routed.
    # The last layer reaches the logits only directly, so its edges there are its effects by autograd.
    edges = graph.edges.query("target == -1").set_index("source")["effect"]
    assert edges[last.index].tolist() == pytest.approx(last["effect"].tolist(), rel=1e-3)
    with pytest.raises(lch.SpanError, match=r"a norm or a linear map follows.*Span.blocks\(1\)"):
        lch.neuron_attribution(plain(name), zoo.placed(TOKENS), LAYER)


def test_an_explanation_reaches_shared_experts_and_reads_tokens_through_their_norms():
    name = "gemma4_text"
    model, inner = plain(name), oracle(name).model
    dense, routed, *_ = writers(oracle(name), name)
    tokens = circuits.Circuit([("neurons", LAYER, len(dense) + 1)], baseline="zero").explain(model, task()).tokens
    block = inner.layers[LAYER]
    gains = block.post_feedforward_layernorm_2.weight * block.post_feedforward_layernorm.weight * inner.norm.weight
    logits = oracle(name).lm_head.weight @ (gains * routed[1])
    assert tokens["logit"].tolist()[:8] == pytest.approx((logits - logits.mean()).topk(8).values.tolist(), rel=1e-3)

    edges = circuits.Circuit([("experts", LAYER, tiny.N_EXPERTS)], baseline="zero").edges(model, task())
    removal = metric(oracle(name)) - metric(scaled(name, range(len(dense))))
    assert edges["effect"].tolist() == pytest.approx([removal], abs=1e-4)


def test_edges_enter_and_leave_both_branches_of_an_mlp():
    model, other = tiny.build("gemma4_text", enable_moe_block=True), tiny.tokens(1, 5, seed=2)
    expected = metric(model) - model(other).logits[0, -1, [4, 3]].diff().item()
    pairs = circuits.Task(list(TOKENS), list(other), 3, 4)
    gap = circuits.effects(zoo.placed(model, torch.float32), pairs, "edges", n_steps=1).gap
    assert gap == pytest.approx(expected, abs=1e-4)


def test_a_hook_that_rounding_would_hide_is_refused_and_one_that_only_reads_is_not():
    model = plain("qwen2_moe", torch.bfloat16, experts_implementation="eager")
    circuit = circuits.Circuit([("neurons", LAYER, 0)])
    shared_expert = model.model.layers[LAYER].mlp.shared_expert
    with circuit.knockout(model, baseline="zero"):
        with shared_expert.register_forward_hook(lambda *_: None):
            logits_of(model)
        slight = shared_expert.register_forward_hook(lambda _, __, output: 1.03 * output)
        with slight, pytest.raises(lch.SpanError, match="changes its routing or its experts"):
            logits_of(model)


def test_products_in_tf32_are_no_reason_to_refuse():
    """A CPU has no TF32, so the experts' own products are rounded to its ten bits by hand."""
    name = "qwen2_moe"
    model = copy.deepcopy(plain(name))
    mixture = model.model.layers[LAYER].mlp

    class Rounded(type(mixture)):
        def forward(self, x):
            output = super().forward(x)
            return (output[0].half().float(), *output[1:]) if isinstance(output, tuple) else output.half().float()

    mixture.__class__ = Rounded
    circuit = circuits.Circuit([("experts", LAYER, 4)])
    with pytest.raises(lch.SpanError, match="can't be followed"), circuit.knockout(model, baseline="zero"):
        pass
    torch.set_float32_matmul_precision("high")
    try:
        with circuit.knockout(model, baseline="zero"):
            logits = logits_of(model)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert_close(logits, scaled(name, range(n_neurons(name) - 20, n_neurons(name)))(TOKENS).logits, torch.float16)


def test_a_token_is_multiplied_only_by_its_own_experts_and_its_counterfactuals():
    model = zoo.placed(tiny.build("qwen3_moe", num_experts=64, experts_implementation="eager"), torch.float32)
    prompts, others = tiny.tokens(1, 8), tiny.tokens(1, 8, seed=2)
    pairs = circuits.Task(list(prompts), list(others), 3, 4)

    def effects_and_cost(kind):
        circuits.effects(model, pairs, kind, method="gradient")  # The first call also tests the model.
        with FlopCounterMode(display=False) as counter:
            effects = circuits.effects(model, pairs, kind, method="gradient").to_frame()
        return effects.groupby("layer")["effect"].sum().tolist(), counter.get_total_flops()

    of_mlps, cost_of_mlps = effects_and_cost("mlps")
    of_neurons, cost_of_neurons = effects_and_cost("neurons")
    assert of_neurons == pytest.approx(of_mlps, rel=1e-3)
    assert cost_of_neurons < 2 * cost_of_mlps


def test_a_block_with_mlps_that_nothing_covers_is_refused():
    model = zoo.placed(tiny.build("longcat_flash"), torch.float32)
    with pytest.raises(lch.SpanError, match="'mlps' beside its MLP"):
        lch.compute_centroids(model, zoo.placed(TOKENS), Span.mlp(0))
