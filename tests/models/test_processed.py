"""Weight processing erases centroids. They are the checkpoint's, or refused with the line that reloads it."""

import pytest
import torch

import lch_lens as lch
from lch_lens import Span
from tests import oracle, zoo
from tests.settings import assert_close, assert_differs

RELOAD = r"model = (TransformerBridge.boot_transformers|HookedTransformer.from_pretrained_no_processing)\("
TOKENS = zoo.placed(zoo.tokens())
pytestmark = pytest.mark.parametrize("host", ["processed bridge", "processed hooked"])


@pytest.mark.parametrize("name", ["gpt2", "neox", "gptj", "llama", "gemma2", "opt", "bloom", "mixtral"])
def test_every_kind_of_span_is_the_checkpoints_or_refused(host, name):
    model, answered = zoo.shared(host, name), set()
    for span, points in {
        Span.mlp(1): ("mlp", 1),
        Span.attn(1): ("attn", 1),
        Span.blocks(0, 1): ("blocks", 0, 1),
        Span(): ("whole",),
    }.items():
        try:
            centroid = lch.compute_centroids(model, TOKENS, span)
        except lch.ProcessedWeightsError:
            continue
        assert_close(centroid, oracle.row_sum(name, *points))
        answered.add(span)
    assert Span.mlp(1) in answered or name == "mixtral"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_mlps_and_their_scores_are_recovered_and_the_rest_refused(host, dtype):
    model = zoo.shared(host, "gpt2", dtype)
    assert model.W_out.float().sum(dim=-1).abs().max() < 0.02, "these weights should be centred"
    for layer, centroid in enumerate(lch.run_with_centroid_cache(model, TOKENS)[2].values()):
        assert_close(centroid, oracle.row_sum("gpt2", "mlp", layer), dtype)
    scores = [lch.neuron_attribution(m, TOKENS, [1])[1] for m in (model, zoo.shared("module", "gpt2", torch.float32))]
    assert_close(*scores, dtype)
    for span in (
        Span.blocks(0, 1),
        Span.attn(1),
        Span(),
        Span("blocks.1.ln2.hook_normalized", "blocks.1.hook_mlp_out"),
    ):
        with pytest.raises(lch.ProcessedWeightsError, match=RELOAD):
            lch.compute_centroids(model, TOKENS, span)


def test_a_readout_that_ignores_the_mean_needs_no_recovery(host):
    v = torch.zeros(zoo.D_MODEL)
    v[:2] = torch.tensor([1, -1])
    points = oracle.paths("gpt2", "blocks", 0, 1)
    expected = oracle.gradient(oracle.model("gpt2"), zoo.tokens(), *points, lambda end: (end * v).sum())
    assert_close(lch.compute_centroids(zoo.shared(host), TOKENS, Span.blocks(0, 1), readout=v), expected)


def test_a_readout_function_sees_the_checkpoints_output(host):
    def energy(end):
        return end.square().sum(dim=(1, 2))

    points = oracle.paths("gpt2", "mlp", 1)
    expected = oracle.gradient(oracle.model("gpt2"), zoo.tokens(), *points, lambda end: energy(end).sum())
    assert_close(lch.compute_centroids(zoo.shared(host), TOKENS, Span.mlp(1), readout=energy), expected)


def test_an_ablated_neuron_shows_in_a_recovered_centroid(host):
    keep = torch.arange(zoo.D_MLP) % 2
    plain = oracle.in_float64(zoo.plain("gpt2"))
    plain.transformer.h[1].mlp.act.register_forward_hook(lambda _, __, post: post * keep)
    expected = oracle.gradient(plain, zoo.tokens(), *oracle.paths("gpt2", "mlp", 1))
    assert_differs(expected, oracle.row_sum("gpt2", "mlp", 1))
    model = zoo.shared(host)
    with model.hooks([("blocks.1.mlp.hook_post", lambda post, hook: post * keep.to(post))]):
        assert_close(lch.compute_centroids(model, TOKENS, Span.mlp(1)), expected)
    with (
        model.hooks([("blocks.1.hook_mlp_out", lambda out, hook: 2 * out)]),
        pytest.raises(lch.ProcessedWeightsError),
    ):
        lch.compute_centroids(model, TOKENS, Span.mlp(1))


def test_weights_edited_after_a_recovery_are_noticed(host):
    model = zoo.load(host)
    lch.compute_centroids(model, TOKENS, Span.mlp(1))
    model.blocks[1].mlp.W_out.data[3] = 0
    with pytest.raises(lch.ProcessedWeightsError, match="edited"):
        lch.compute_centroids(model, TOKENS, Span.mlp(1))
    assert_close(lch.compute_centroids(model, TOKENS, Span.mlp(0)), oracle.row_sum("gpt2", "mlp", 0))


def test_a_checkpoint_that_is_gone_is_named(host, tmp_path):
    model = zoo.load(host)
    if host == "processed bridge":
        model.original_model.config._name_or_path = str(tmp_path)
    else:
        model.cfg.tokenizer_name, model.cfg.model_name = str(tmp_path), tmp_path.name
    with pytest.raises(lch.ProcessedWeightsError, match="can't be read"):
        lch.compute_centroids(model, TOKENS, Span.mlp(1))
