"""Weight processing erases centroids. They are the checkpoint's, or refused with the line that reloads it."""

from contextlib import suppress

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
    if name == "mixtral":
        zoo.require_lens(3, 4)  # In 2, processing a mixture of experts changes the model's own logits.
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
        assert_close(centroid, oracle.row_sum(name, *points, host=host))
        answered.add(span)
    if name == "mixtral":  # A mixture's weights aren't recovered. Its stream isn't centred, so blocks need no recovery.
        assert answered == {Span.blocks(0, 1)}
    else:
        assert {Span.mlp(1), Span.blocks(0, 1)} <= answered


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_mlps_blocks_and_scores_are_recovered_and_the_rest_refused(host, dtype):
    model = zoo.shared(host, "gpt2", dtype)
    assert model.W_out.float().sum(dim=-1).abs().max() < 0.02, "these weights should be centred"
    for layer, centroid in enumerate(lch.run_with_centroid_cache(model, TOKENS)[2].values()):
        assert_close(centroid, oracle.row_sum("gpt2", "mlp", layer), dtype)
    scores = [lch.neuron_attribution(m, TOKENS, [1])[1] for m in (model, zoo.shared("module", "gpt2", torch.float32))]
    assert_close(*scores, dtype)
    assert_close(lch.compute_centroids(model, TOKENS, Span.blocks(0, 1)), oracle.row_sum("gpt2", "blocks", 0, 1), dtype)
    for span in (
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
    with pytest.raises(lch.ProcessedWeightsError, match="edited"):
        lch.compute_centroids(model, TOKENS, Span.blocks(0, 1))
    assert_close(lch.compute_centroids(model, TOKENS, Span.mlp(0)), oracle.row_sum("gpt2", "mlp", 0))


def test_a_checkpoint_that_is_gone_is_named(host, tmp_path):
    model = zoo.load(host)
    if host == "processed bridge":
        model.original_model.config._name_or_path = str(tmp_path)
    else:
        model.cfg.tokenizer_name, model.cfg.model_name = str(tmp_path), tmp_path.name
    with pytest.raises(lch.ProcessedWeightsError, match="can't be read"):
        lch.compute_centroids(model, TOKENS, Span.mlp(1))


def test_blocks_are_recovered_with_any_tensor_readout_and_under_edits_of_units_only(host):
    model, v, keep = zoo.shared(host), zoo.noise(2, 5, zoo.D_MODEL) + 1, torch.arange(zoo.D_MLP) % 2
    plain = oracle.in_float64(zoo.plain("gpt2"))
    plain.transformer.h[1].mlp.act.register_forward_hook(lambda _, __, post: post * keep)
    expected = oracle.gradient(plain, zoo.tokens(), *oracle.paths("gpt2", "blocks", 0, 2), lambda end: (end * v).sum())
    with model.hooks([("blocks.1.mlp.hook_post", lambda post, hook: post * keep.to(post))]):
        assert_close(
            lch.run_with_centroid_cache(model, TOKENS, Span.blocks(0, 2), readout=v)[2]["blocks", 0, 2], expected
        )
    with model.hooks([("blocks.1.hook_attn_out", lambda out, hook: 0 * out)]), pytest.raises(lch.ProcessedWeightsError):
        lch.compute_centroids(model, TOKENS, Span.blocks(0, 2))


@pytest.mark.parametrize(("start", "module"), [("hook_resid_pre", ""), ("attn.hook_z", ".attn.c_proj")])
@pytest.mark.parametrize(
    ("readout", "ignores_the_mean"),
    [
        (lambda z: z[:, -1, 3] - z[:, -1, 4], True),
        (lambda z: z.log_softmax(-1)[:, -1, 3], True),
        (lambda z: z[:, -1, 3], False),
        (lambda z: z[:, -1].square().sum(-1), False),
    ],
)
def test_a_readout_function_is_accepted_if_centring_cannot_change_it(host, start, module, readout, ignores_the_mean):
    arguments = (zoo.shared(host), TOKENS, Span(f"blocks.1.{start}"))
    if ignores_the_mean:
        expected = oracle.gradient(
            oracle.model("gpt2"), zoo.tokens(), f"transformer.h.1{module}", "", lambda z: readout(z).sum()
        )
        assert_close(lch.compute_centroids(*arguments, readout=readout).flatten(2), expected)
    else:
        with pytest.raises(lch.ProcessedWeightsError, match="reads the end's mean"):
            lch.compute_centroids(*arguments, readout=readout)


def test_every_point_inside_attention_is_the_checkpoints_or_refused(host):
    model, own, answered = zoo.shared(host), zoo.shared(host.removeprefix("processed ")), set()
    for name in ("q", "k", "v", "z", "attn_scores", "pattern"):
        point = f"blocks.1.attn.hook_{name}"
        for span in (Span(point, "blocks.2.mlp.hook_post"), Span("blocks.0.hook_resid_pre", point)):
            readout = zoo.noise(5 if name in ("attn_scores", "pattern") and span.end == point else 1)
            with suppress(lch.ProcessedWeightsError):
                assert_close(*(lch.compute_centroids(each, TOKENS, span, readout=readout) for each in (model, own)))
                answered.add(name)
    assert answered >= {"q", "k", "v", "z"}


def test_refactored_heads_are_refused(host):
    model = zoo.load(host)
    for head in model.blocks[1].attn.W_O.data:
        head.copy_(torch.linalg.svd(head.float(), full_matrices=False).Vh)
    with pytest.raises(lch.ProcessedWeightsError, match="refactoring"):
        lch.compute_centroids(model, TOKENS, Span("blocks.1.attn.hook_z", "blocks.2.mlp.hook_post"))
