"""Edges on today's families of models, against patching by hand with the models' own modules."""

import tempfile
from functools import cache

import pandas as pd
import pytest
import torch

import lch_lens as lch
from lch_lens import circuits
from lch_lens.circuits.measuring.experiment import Experiment, baseline_for
from lch_lens.engine.edges import rewiring
from lch_lens.engine.edges.place_attention import can_attend_by_place
from lch_lens.engine.edges.wiring import blocks_of
from lch_lens.models import anatomy_of
from lch_lens.tasks.task_data import Scope, task_data
from tests import zoo
from tests.architectures import tiny
from tests.circuits.helpers import QUIET
from tests.judge.rewired_modules import RewiredModules
from tests.settings import assert_close

pytestmark = QUIET
_SHARED_KEYS = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "attention_k_eq_v": True,
}
FAMILIES = {
    "gemma3": ("gemma3_text", {}),
    "gemma4": ("gemma4_text", _SHARED_KEYS),
    "gemma4_moe": ("gemma4_text", {"enable_moe_block": True}),
    "olmo3": ("olmo3", {}),
    "gpt_oss": ("gpt_oss", {}),
    "deepseek_v3": ("deepseek_v3", {}),
}
PROMPT, OTHER = tiny.tokens(2)
OTHER[:2] = PROMPT[:2]
TASK = circuits.Task([PROMPT], [OTHER], 3, 4)


def build(name):
    model_type, options = FAMILIES[name]
    model = tiny.build(model_type, **options)
    for layer, block in enumerate(model.model.layers):
        getattr(block, "layer_scalar", torch.ones(1)).fill_(0.5 + layer / 8)
    return model


@cache
def placed(name):
    return zoo.placed(build(name), torch.float32)


def metric(logits):
    return logits[3] - logits[4]


@cache
def by_hand(name):
    """Return the edges; a soft, a sparse, an even and an empty mask; their metrics; and the soft and even gradients."""
    model = build(name).requires_grad_(False)
    other = RewiredModules(model, OTHER)
    soft = torch.rand(len(other.edges), generator=torch.Generator().manual_seed(0))
    masks = torch.stack([soft, (soft > 0.1).float(), torch.full_like(soft, 0.7)]).requires_grad_()
    keeps = [dict(zip(other.edges, mask, strict=True)) for mask in masks]
    runs = [RewiredModules(model, PROMPT, keep, other) for keep in keeps]
    metrics = torch.stack([metric(run.logits) for run in runs])
    (gradients,) = torch.autograd.grad(metrics[0] + metrics[2], masks)
    without_edges = metric(model(OTHER[None]).logits[0, -1])
    masks = torch.cat([masks.detach(), 0 * soft[None]])
    return other.edges, masks, torch.cat([metrics.detach(), without_edges[None]]), gradients


def check_against_hand(model, name):
    edges, masks, metrics, gradients = by_hand(name)
    with task_data(model, TASK, Scope("edges", None, False, None), "") as data:
        assert list(data.units.to_frame(torch.arange(data.units.count)).itertuples(index=False)) == edges
        patcher = Experiment(data, baseline_for(data)).patcher(data.pairs)
        masks = zoo.placed(masks, torch.float32)[:, None]
        assert_close(torch.cat([patcher.metrics([mask])[0] for mask in masks]), metrics, torch.float32)
        for index in (0, 2):
            assert_close(patcher.gradients(masks[index, None, None])[1][0, 0, 0], gradients[index], torch.float32)


@pytest.mark.parametrize("name", ["gemma4", "gemma4_moe", "deepseek_v3"])
def test_masks_give_the_metric_and_gradient_of_patching_by_hand(name):
    check_against_hand(placed(name), name)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_a_norm_over_all_heads_with_the_shortcuts_of_a_large_pass(attention, monkeypatch):
    monkeypatch.setattr(rewiring, "MOST_INPUT_ENTRIES", 0)
    monkeypatch.setattr(rewiring, "LONG_PROMPT", 0)
    model = build("olmo3")
    model.set_attn_implementation(attention)
    model = zoo.placed(model, torch.float32)
    assert can_attend_by_place(anatomy_of(model), blocks_of(anatomy_of(model)), None)
    check_against_hand(model, "olmo3")


def test_a_bridge_with_attention_sinks(monkeypatch):
    monkeypatch.setattr(rewiring, "LONG_PROMPT", 0)  # That shortcut doesn't suit sinks, and must be turned down.
    zoo.require_lens(4)
    from transformer_lens.model_bridge import TransformerBridge

    with tempfile.TemporaryDirectory() as folder:
        build("gpt_oss").save_pretrained(folder)
        bridge = TransformerBridge.boot_transformers(folder, tokenizer=zoo.tokenizer(), device=zoo.DEVICE)
        check_against_hand(bridge.eval(), "gpt_oss")


@pytest.mark.parametrize("name", ["olmo3", "deepseek_v3"])
def test_no_edge_into_a_head_that_writes_nothing_has_an_effect(name):
    model = build(name)
    with torch.no_grad():
        model.model.layers[1].self_attn.o_proj.weight.unflatten(1, (4, -1))[:, 2] = 0
    model = zoo.placed(model, torch.float32)
    effects = circuits.effects(model, TASK, "edges", method="gradient").to_frame()
    size = effects["effect"].abs().groupby(effects["target"].str.partition("<")[0]).max()
    assert size["a1.h2"] == 0 < size["a1.h3"]

    circuit = circuits.Circuit([("heads", 0, 0), ("heads", 1, 2), ("heads", 1, 3)])
    edges = circuit.edges(model, TASK).set_index(["source", "target"])[["effect", "query", "key", "value"]]
    assert edges.loc[(0, 1)].abs().max() < 1e-6 < edges.loc[(0, 2)].abs().min()


def test_a_hook_before_a_norm_over_heads_is_refused():
    model = zoo.placed(build("olmo3"), torch.float32)
    model.model.layers[1].self_attn.q_proj.register_forward_hook(lambda _, __, output: output + 1)
    with pytest.raises(lch.CentroidError, match="each head has its own copy"):
        circuits.effects(model, TASK, "edges", method="gradient")


@pytest.mark.parametrize("name", ["gemma4", "deepseek_v3"])
def test_generation_under_a_circuit(name):
    edges, masks, metrics, _ = by_hand(name)
    circuit = circuits.Circuit(pd.DataFrame(edges, columns=["source", "target"])[masks[1].numpy() == 0])
    model, prompt = placed(name), zoo.placed(PROMPT[None])
    with circuit.knockout(model, counterfactuals=zoo.placed(OTHER[None])):
        assert_close(metric(model(prompt).logits[0, -1]), metrics[1], torch.float32)

    def generate(use_cache):
        options = {"max_new_tokens": 2, "min_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
        options["logits_to_keep"] = 0
        with circuit.knockout(model, baseline="zero"):
            return torch.stack(model.generate(prompt, use_cache=use_cache, **options).logits)

    if name == "gemma4":
        assert_close(generate(use_cache=True), generate(use_cache=False), torch.float32)
    else:
        with pytest.raises(lch.CentroidError, match="use_cache=False"):
            generate(use_cache=True)


def test_mibs_curve_applies_the_norm_after_attention_to_each_targets_heads():
    model = build("gemma3")
    other = RewiredModules(model, OTHER)
    scores = circuits.effects(placed("gemma3"), TASK, "edges", method="gradient")
    kept = set(scores.top(len(other.edges) // 2)[["source", "target"]].itertuples(index=False))
    keep = {edge: torch.tensor(float(edge in kept)) for edge in other.edges}
    with torch.no_grad():
        whole = metric(model(PROMPT[None]).logits[0, -1])
        mibs, ours = (metric(RewiredModules(model, PROMPT, keep, other, renormalises=rule).logits) for rule in (1, 0))
        expected, with_our_rule = (
            (value - metric(other.logits)) / (whole - metric(other.logits)) for value in (mibs, ours)
        )
    found = circuits.mib_curve(placed("gemma3"), TASK, scores).table.set_index("share")["absolute"][0.5]
    assert found == pytest.approx(float(expected), abs=1e-4)
    assert found != pytest.approx(float(with_our_rule), abs=1e-3)


def test_gemma_4s_edges_are_not_mibs(tmp_path):
    scores = circuits.effects(placed("gemma4"), TASK, "edges", method="gradient")
    for call in (lambda: scores.to_mib(tmp_path / "a"), lambda: circuits.mib_curve(placed("gemma4"), TASK, scores)):
        with pytest.raises(lch.CentroidError, match="MIB has no edges for per-layer"):
            call()


def test_the_gradients_of_all_edges_keep_nothing_as_large_as_the_heads_inputs():
    model = zoo.placed(tiny.build("llama", num_attention_heads=16, num_key_value_heads=16, head_dim=2), torch.float32)
    saved_shapes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved_shapes.append(x.shape) or x, lambda x: x):
        circuits.effects(model, TASK, "edges", method="gradient")
    all_targets = 3 * 16
    assert saved_shapes
    assert not [shape for shape in saved_shapes if all_targets in shape]


def test_heads_with_a_grouped_output_projection_have_no_edges():
    task = circuits.Task(tiny.tokens(), tiny.tokens(seed=2), 3, 4)
    with pytest.raises(lch.CentroidError, match="through one output matrix"):
        circuits.effects(tiny.shared("deepseek_v4"), task, "edges")
