"""Whichever hook point a span starts at, its centroid is right or refused."""

import pytest
import torch

import lch_lens as lch
from lch_lens import Span
from tests import oracle, zoo
from tests.settings import TOLERANCE, assert_close, error_of

MODELS = [
    *(("bridge", name) for name in zoo.ARCHITECTURES if name != "dinov2"),
    *(("compatible", name) for name in ("gpt2", "neox", "llama")),
    *(("hooked", name) for name in ("gpt2", "neox", "llama", "gemma2")),
    ("prisma", "vit"),
]


def by_injection(model, input, name):
    """Return the gradient of the summed output at a zero that the library's own hook adds at `name`."""
    zeros = []

    def add_zero(tensor, hook):
        zeros.append(torch.zeros_like(tensor, requires_grad=True))
        return tensor + zeros[-1]

    # On a bridge this name is only the norm's input. The residual stream there gains attention's output.
    if "Bert" not in str(getattr(model.cfg, "architecture", "")):  # BERT's norms lie on the stream itself.
        name = name.replace("hook_resid_mid", "hook_attn_out")
    output = model.run_with_hooks(input, fwd_hooks=[(name, add_zero)])
    return sum(torch.autograd.grad(output.sum(), zeros))


@pytest.mark.parametrize(("host", "name"), MODELS)
def test_every_hook_point_is_right_or_refused(host, name):
    model, input = zoo.shared(host, name, torch.float32), zoo.placed(zoo.example(name), torch.float32)
    points = [point for point in model.hook_dict if not point.startswith(("blocks.0", "blocks.2"))]
    errors = {}
    for point in points:
        try:
            centroid = lch.compute_centroids(model, input, Span(point))
        except lch.SpanError:
            continue
        errors[point] = error_of(centroid.flatten(), by_injection(model, input, point).flatten())
    assert {point: error for point, error in errors.items() if error > TOLERANCE[torch.float32]} == {}
    assert len(errors) >= 12


@pytest.mark.parametrize("host", ["bridge", "compatible", "hooked"])
@pytest.mark.parametrize(
    ("hook", "module", "side"),
    [
        ("hook_resid_pre", "", "input"),
        ("hook_mlp_out", ".mlp", "output"),
        ("mlp.hook_pre", ".mlp.c_fc", "output"),
        ("mlp.hook_post", ".mlp.c_proj", "input"),
        ("hook_resid_mid", ".attn.c_proj", "output"),
    ],
)
def test_the_familiar_names_mean_the_plain_models_tensors(host, hook, module, side):
    span = Span(f"blocks.1.{hook}", "blocks.2.hook_resid_post")
    points = (f"transformer.h.1{module}", "transformer.h.2")
    expected = oracle.gradient(oracle.model("gpt2"), zoo.tokens(), *points, start_side=side)
    assert_close(lch.compute_centroids(zoo.shared(host), zoo.placed(zoo.tokens()), span), expected)


def test_a_parallel_blocks_norm_is_only_its_own_branch():
    span = Span("blocks.1.ln2.hook_in", "blocks.1.hook_out")
    layer = "gpt_neox.layers.1"
    expected = oracle.gradient(oracle.model("neox"), zoo.tokens(), f"{layer}.post_attention_layernorm", layer)
    assert_close(lch.compute_centroids(zoo.shared("bridge", "neox"), zoo.placed(zoo.tokens()), span), expected)


def test_a_dead_branch_is_refused():
    with pytest.raises(lch.SpanError, match="doesn't use"):
        lch.compute_centroids(zoo.shared("bridge", "llama"), "a cat", Span("blocks.1.ln2.hook_scale"))


def test_a_point_that_runs_three_times_is_refused():
    with pytest.raises(lch.SpanError, match="more than once"):
        lch.compute_centroids(zoo.shared("hooked"), "a cat", Span("blocks.1.ln1.hook_normalized"))


@pytest.mark.parametrize("flag", ["use_attn_in", "use_split_qkv_input", "use_hook_mlp_in", "use_attn_result"])
def test_optional_hooks_change_nothing(flag):
    model = zoo.load("hooked")
    getattr(model, f"set_{flag}")(True)
    _, _, centroids = lch.run_with_centroid_cache(model, zoo.placed(zoo.tokens()), [Span.attn(1), Span.mlp(1)])
    for kind in ("attn", "mlp"):
        assert_close(centroids[kind, 1], oracle.row_sum("gpt2", kind, 1))
