"""Passes under a mask on their edges, against patching by hand."""

from functools import cache

import pandas as pd
import pytest
import torch
import transformers

import lch_lens as lch
from lch_lens import circuits
from lch_lens.circuits.measuring.experiment import Experiment, baseline_for
from lch_lens.tasks.task_data import Scope, task_data
from tests import zoo
from tests.circuits.helpers import QUIET, logits_of, model_of
from tests.judge.forward import SOURCES, Pass, constant_baseline, edges_of
from tests.judge.patching import examples, under_edges
from tests.judge.transformer import transformer
from tests.settings import assert_close

pytestmark = QUIET
HOOKED = ["gpt2", "neox", "llama", "gemma2", "bloom"]
BRIDGED = [*HOOKED, "gptj", "opt", "falcon", "phi3", "qwen3", "olmo2", "mixtral", "vit"]
MODELS = [
    *(("module", name, "counterfactual") for name in (*BRIDGED, "dinov2_classifier")),
    *(("bridge", name, "counterfactual") for name in BRIDGED),
    *(("hooked", name, "counterfactual") for name in HOOKED),
    ("sdpa", "llama", "counterfactual"),
    *((host, "gpt2", "zero") for host in ("module", "processed bridge", "processed hooked")),
    ("lens", "gemma2", "mean"),
    ("lens", "gpt2", "position_mean"),
]


@cache
def by_hand(name, baseline):
    """Return a task; a soft, a sparse and a nearly full mask; their metrics; and the first one's gradients."""
    prompts, others, toward, versus = parts = examples(name, 2, shared=() if name in zoo.VISION else (2, 1))
    edges = edges_of(name)
    soft = torch.rand(len(edges), generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    masks, metrics, slopes = [soft.requires_grad_(), (soft < 0.3).double(), (soft > 0.05).double()], [], []
    with torch.no_grad():
        seen = [Pass(transformer(name), each).seen for each in (others if baseline == "counterfactual" else prompts)]
    for i, prompt in enumerate(prompts):
        baselines = seen[i]
        if baseline != "counterfactual":
            baselines = {
                place: constant_baseline(baseline, seen[i][place], [each[place] for each in seen], skips_first=True)
                for place in SOURCES
            }
        logits = [under_edges(name, prompt, dict(zip(edges, mask, strict=True)), baselines) for mask in masks]
        metrics.append(torch.stack([each[toward[i]] - each[versus[i]] for each in logits]))
        slopes += torch.autograd.grad(metrics[-1][0], soft)
    return circuits.Task(*parts), torch.stack(masks).detach(), torch.stack(metrics).T.detach(), torch.stack(slopes)


@pytest.mark.parametrize(("host", "name", "baseline"), MODELS)
def test_random_masks_give_the_metric_and_gradient_of_patching_by_hand(host, name, baseline):
    model = model_of(host, name)
    task, masks, metrics, slopes = by_hand(name, baseline)
    with task_data(model, task, Scope("edges", None, False, baseline), "") as data:
        assert list(data.units.to_frame(torch.arange(data.units.count)).itertuples(index=False)) == edges_of(name)
        patcher = Experiment(data, baseline_for(data)).patcher(data.pairs)
        masks = zoo.placed(masks, torch.float32)[:, None]
        assert_close(patcher.metrics(masks), metrics, torch.float32)
        for mask, expected in zip(masks, metrics, strict=True):  # Alone, each skips what it leaves unchanged.
            assert_close(patcher.metrics([mask])[0], expected, torch.float32)
        assert_close(patcher.gradients(masks[:1, None])[1][0, :, 0], slopes, torch.float32)


@pytest.mark.parametrize("host", ["module", "lens"])
def test_a_circuit_around_the_users_own_pass(host):
    model, (task, masks, metrics, _) = model_of(host, "llama"), by_hand("llama", "counterfactual")
    prompt, other, toward, versus = task.to_frame().iloc[0]
    edges = pd.DataFrame(edges_of("llama"), columns=["source", "target"])
    for method, chosen, expected in (
        ("only", masks[1] == 1, metrics[1, 0]),
        ("knockout", masks[2] == 0, metrics[2, 0]),
    ):
        with getattr(circuits.Circuit(edges[chosen.numpy()]), method)(model, counterfactuals=zoo.placed(other[None])):
            logits = logits_of(model(zoo.placed(prompt[None])))[0, -1]
        assert float(logits[toward] - logits[versus]) == pytest.approx(float(expected), rel=1e-3)


@pytest.mark.parametrize("name", ["gpt2", "llama"])
@pytest.mark.parametrize("beams", [1, 3])
def test_generation_has_the_same_edges_with_a_cache_also_where_heads_share_their_keys(name, beams):
    circuit = circuits.Circuit([("input", "a1.h0<k>"), ("m0", "a1.h1<v>"), ("a1.h0", "logits"), ("m1", "m2")])
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    with circuit.knockout(model := model_of("module", name), baseline="zero"):
        cached, uncached = (
            torch.stack(model.generate(zoo.placed(zoo.tokens()), use_cache=cache, num_beams=beams, **options).logits)
            for cache in (True, False)
        )
    assert_close(cached, uncached, torch.float32)


def test_prismas_vit_with_no_edges_is_its_counterfactual():
    model, (pixels, others) = (
        zoo.load("prisma", dtype=torch.float32),
        zoo.placed(zoo.noise(2, 2, 3, 8, 8), torch.float32),
    )
    with circuits.Circuit([edge for edge in edges_of("vit") if edge[0] == "input"]).knockout(
        model, counterfactuals=others
    ):
        assert_close(model(pixels), zoo.load("prisma", dtype=torch.float32)(others), torch.float32)


def test_a_model_whose_sources_do_not_add_up_is_refused():
    task, steered = circuits.Task(zoo.tokens(), zoo.tokens(seed=2), 3, 4), zoo.load("module")
    steered.transformer.h[1].register_forward_pre_hook(lambda _, args: (args[0] * 2, *args[1:]))
    for model, message in (
        (steered, "don't add up"),
        (model_of("module", "bert"), "as in BERT"),
        (model_of("module", "t5"), "one stack"),
    ):
        with pytest.raises(lch.CentroidError, match=message):
            circuits.effects(model, task, "edges", method="gradient")


def test_too_many_edges_are_refused_before_any_pass():
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=80, num_attention_heads=64))
    with pytest.raises(lch.CentroidError, match="limit is 4,194,304"):
        circuits.Circuit([("input", "logits")]).knockout(model.eval(), baseline="zero")
