from functools import partial

import pytest
import torch
from torch import nn

import lch_lens as lch
from lch_lens import Span
from tests import zoo

TOKENS = zoo.placed(zoo.tokens())


@pytest.mark.parametrize("host", ["bridge", "hooked"])
@pytest.mark.parametrize(
    ("input", "span", "options", "message"),
    [
        (TOKENS, Span("blocks.1.hook_resid_pr"), {}, "nearest names are 'blocks.1.hook_resid_pre'"),
        (TOKENS, Span("blocks.2.hook_resid_pre", "blocks.0.hook_resid_post"), {}, "reversed"),
        (TOKENS, Span.blocks(-1, 0), {}, "reversed"),
        (TOKENS, Span.mlp(3), {}, "3 layers"),
        (TOKENS, Span.blocks(-4, 1), {}, "3 layers"),
        (TOKENS, "blocks.0.mlp", {}, "Span"),
        ("", Span.mlp(0), {}, "empty"),
        ([], Span.mlp(0), {}, "empty"),
        (["a cat", ""], Span.mlp(0), {}, "Input 1 is empty"),
        (TOKENS[:, :0], Span.mlp(0), {}, "empty"),
        (TOKENS, Span.mlp(0), {"attention_mask": 0 * TOKENS}, "empty"),
        ("a" + " cat" * 20, Span.mlp(0), {}, "context of 16"),
        (TOKENS, Span.mlp(0), {"pos": 5}, "has 5 positions"),
        (TOKENS, Span.blocks(0), {"end_pos": 1.5}, "Give an integer"),
        (TOKENS, Span.mlp(0), {"readout": torch.ones(7)}, "length 16"),
        (TOKENS, Span.mlp(0), {"readout": torch.zeros(16)}, "all zero"),
        (TOKENS, Span.blocks(0), {"readout": lambda end: end}, "one scalar for each"),
        (TOKENS, Span.blocks(0), {"readout": lambda end: end.flatten(1).argmax(1)}, "isn't differentiable"),
        (TOKENS, Span(end="blocks.1.attn.hook_pattern"), {}, "identically zero"),
        (TOKENS, Span.blocks(0), {"pos": 3, "end_pos": 1}, "identically zero"),
    ],
)
def test_a_bad_request_names_its_cause(host, input, span, options, message):
    for call in (lch.compute_centroids, lch.run_with_centroid_cache):
        with pytest.raises(lch.CentroidError, match=message):
            call(zoo.shared(host), input, span, **options)


def test_parallel_branches_are_disconnected():
    zoo.require_lens(3, 4)
    span = Span("blocks.1.attn.hook_out", "blocks.1.mlp.hook_out")
    with pytest.raises(lch.SpanError, match="disconnected"):
        lch.compute_centroids(zoo.shared("lens", "neox"), TOKENS, span)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("last", [nn.LayerNorm(4), nn.Softmax(dim=-1)], ids=["norm", "softmax"])
def test_a_constant_sum_is_refused(last, dtype):
    model, x = zoo.placed(zoo.relu_net().append(last), dtype), zoo.placed(zoo.noise(3, 6), dtype)
    with pytest.raises(lch.SpanError, match="identically zero"):
        lch.compute_centroids(model, x, Span())
    assert lch.compute_centroids(model, x, Span(), readout=[1, 0, 0, 0]).any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_centred_weights_in_a_plain_module_are_refused(dtype):
    model = zoo.relu_net()
    model[4].weight.data -= model[4].weight.data.mean(dim=0)
    with pytest.raises(lch.SpanError, match="centred weights"):
        lch.compute_centroids(zoo.placed(model, dtype), zoo.placed(zoo.noise(3, 6), dtype), Span.mlp(1))


@pytest.mark.parametrize("host", ["module", "bridge"])
def test_active_dropout(host):
    with pytest.raises(lch.CentroidError, match=r"Dropout.*model.eval\(\)"):
        lch.compute_centroids(zoo.load(host).train(), TOKENS, Span.mlp(0))


def test_training_mode_is_fine_unless_it_changes_the_function():
    model = zoo.relu_net().train()
    assert lch.compute_centroids(model, zoo.noise(3, 6), Span()).any()
    with pytest.raises(lch.CentroidError, match="Batch normalisation"):
        lch.compute_centroids(model.append(nn.BatchNorm1d(4)), zoo.noise(3, 6), Span())


@pytest.mark.parametrize("span", [Span.mlp(1), Span.blocks(1)])
def test_a_result_that_is_not_finite(span):
    model = zoo.load("module")
    model.transformer.wte.weight.data[TOKENS[0, 0]] = torch.nan
    with pytest.raises(lch.CentroidError, match="not finite"):
        lch.compute_centroids(model, TOKENS, span)


@pytest.mark.parametrize("span", [Span.mlp(0), Span()])
def test_relu_does_not_hide_a_nan(span):
    x = zoo.noise(3, 6)
    x[1, 0] = torch.nan
    with pytest.raises(lch.CentroidError, match="not finite"):
        lch.compute_centroids(zoo.placed(zoo.relu_net()), zoo.placed(x), span)


def test_a_model_given_by_name():
    with pytest.raises(lch.CentroidError, match="boot_transformers|from_pretrained_no_processing"):
        lch.run_with_centroid_cache("gpt2", "a cat")


@pytest.mark.parametrize("host", ["module", "bridge", "hooked"])
@pytest.mark.parametrize(
    "call",
    [
        partial(lch.run_with_centroid_cache, span=Span.mlp(1)),
        partial(lch.compute_centroids, span=Span.mlp(1), position=-1),
        partial(lch.neuron_attribution, layer=1),
        partial(lch.local_centroid, samples=3),
        partial(lch.train_sae, span=Span.mlp(1), d_sea=8),
    ],
)
def test_a_mistyped_option_does_not_pass_for_an_argument_of_the_model(host, call):
    with pytest.raises(lch.CentroidError, match=f"{list(call.keywords)[-1]}= is neither"):
        call(zoo.shared(host), zoo.placed(zoo.tokens()))


@pytest.mark.parametrize("host", ["module", "bridge"])
@pytest.mark.parametrize(
    ("input", "message"),
    [
        (zoo.tokens().numpy(), "not a ndarray"),
        (zoo.tokens().float(), "integer tokens"),
        (zoo.noise(1, 3, 8, 8), "integer tokens"),
        (zoo.tokens() + 99, "own tokenizer"),
    ],
)
def test_an_input_of_the_wrong_kind(host, input, message):
    with pytest.raises(lch.CentroidError, match=message):
        lch.compute_centroids(zoo.shared(host), input, Span.mlp(1))


def test_running_out_of_memory_is_not_blamed_on_an_argument():
    def run_out(*_):
        raise torch.OutOfMemoryError("mine")

    class Unlistable(int):
        tolist = run_out

    model = zoo.shared("module")
    tokens = zoo.placed(zoo.tokens())
    for options in ({"readout": run_out}, {"pos": Unlistable()}):
        with pytest.raises(torch.OutOfMemoryError, match="mine"):
            lch.compute_centroids(model, tokens, Span.mlp(1), **options)
