"""`end_pos="own"` is the loop over positions, in one backward pass where that is exact."""

import pytest
import torch
import transformers

import lch_lens as lch
from lch_lens import Span
from tests import oracle, zoo
from tests.attribution import brute
from tests.settings import assert_close, assert_differs

TOKENS = zoo.tokens(2, 9)
SPAN, POINTS = Span.blocks(0, 2), ("blocks", 0, 2)
CAUSAL = ["gpt2", "neox", "gptj", "llama", "gemma2", "opt", "bloom", "mixtral"]


def counted(monkeypatch, model, input, span=SPAN, **options):
    """Return own centroids, and how many backward passes they took once the model had been seen."""
    lch.compute_centroids(model, input, span, end_pos="own", **options)
    calls, grad = [], torch.autograd.grad
    with monkeypatch.context() as patch:
        patch.setattr(torch.autograd, "grad", lambda *args, **kwargs: calls.append(1) or grad(*args, **kwargs))
        return lch.compute_centroids(model, input, span, end_pos="own", **options), len(calls) // 2


@pytest.mark.parametrize("name", CAUSAL)
@pytest.mark.parametrize("host", ["module", "sdpa", "bridge", "compatible", "hooked"])
def test_one_pass_gives_the_loop(host, name, monkeypatch):
    model = zoo.shared(host, name)
    plain = oracle.in_float64(model) if host == "sdpa" else oracle.model(name)  # Fused, Gemma 2 has no soft cap.
    for span, points in ((SPAN, POINTS), (Span.attn(1), ("attn", 1))):
        centroids, passes = counted(monkeypatch, model, zoo.placed(TOKENS), span)
        assert_close(centroids, oracle.own(plain, TOKENS, *oracle.paths(name, *points)))
        assert passes == 1
    assert_differs(centroids, lch.compute_centroids(model, zoo.placed(TOKENS), span))
    assert_close(lch.compute_centroids(model, zoo.placed(TOKENS[:, :4]), span, end_pos="own"), centroids[:, :4])


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_a_sliding_window_and_many_queries(attention, monkeypatch):
    monkeypatch.setattr("lch_lens.engine.centroids.own_attention._QUERIES_AT_ONCE", 4)
    for window in (3, None):
        options = zoo.ARCHITECTURES["llama"].options | {
            "sliding_window": window,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
        }
        plain = zoo.randomised(
            transformers.MistralForCausalLM(transformers.MistralConfig(**options, attn_implementation=attention))
        )
        expected = oracle.own(oracle.in_float64(plain), TOKENS, *oracle.paths("llama", *POINTS))
        centroids, passes = counted(monkeypatch, zoo.placed(plain), zoo.placed(TOKENS))
        assert_close(centroids, expected)
        assert passes == 1


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("host", ["module", "sdpa", "bridge", "hooked"])
def test_padding(host, side, monkeypatch):
    model = zoo.load(host, "llama")
    real = torch.arange(9) < torch.tensor([[9], [5]])
    real = real.flip(1) if side == "left" else real
    centroids, passes = counted(monkeypatch, model, zoo.placed(TOKENS), attention_mask=zoo.placed(real.long()))
    for row, tokens, mask in zip(centroids.cpu(), TOKENS, real, strict=True):
        assert_close(
            row[mask], oracle.own(oracle.model("llama"), tokens[mask][None], *oracle.paths("llama", *POINTS))[0]
        )
        assert not row[~mask].any()
    assert passes == 1


@pytest.mark.parametrize(
    ("host", "name"), [("module", "bert"), ("bridge", "bert"), ("bridge", "vit"), ("module", "dinov2")]
)
def test_a_bidirectional_model_is_looped_over_the_positions_that_are_wanted(host, name, monkeypatch):
    model, input = zoo.shared(host, name), zoo.example(name)
    expected = oracle.own(oracle.model(name), input, *oracle.paths(name, *POINTS))
    for pos, count in ((None, 5), ([1, -1], 2)):
        centroids, passes = counted(monkeypatch, model, zoo.placed(input), pos=pos)
        assert_close(centroids, expected[:, pos or slice(None)])
        assert passes == count


def test_a_state_space_model_and_a_hook_that_moves_one_position_to_another():
    mamba = zoo.randomised(
        transformers.MambaForCausalLM(transformers.MambaConfig(vocab_size=30, hidden_size=16, num_hidden_layers=2))
    )
    points = ("backbone.layers.0", "backbone.layers.1")
    expected = oracle.own(oracle.in_float64(mamba), TOKENS, *points)
    assert_close(lch.compute_centroids(zoo.placed(mamba), zoo.placed(TOKENS), Span(*points), end_pos="own"), expected)

    def copy(_, __, output):
        return output + output[:, 3:4] * (torch.arange(9).to(output) == 7)[:, None]

    model, plain = zoo.load("module"), oracle.in_float64(zoo.plain("gpt2"))
    lch.compute_centroids(model, zoo.placed(TOKENS), SPAN, end_pos="own")
    for each in (model, plain):
        each.transformer.h[1].mlp.register_forward_hook(copy)
    for span, points in ((SPAN, POINTS), (Span.mlp(1), ("mlp", 1))):
        expected = oracle.own(plain, TOKENS, *oracle.paths("gpt2", *points))
        assert_close(lch.compute_centroids(model, zoo.placed(TOKENS), span, end_pos="own"), expected)


@pytest.mark.parametrize("host", ["bridge", "hooked", "processed bridge", "processed hooked"])
def test_overlapping_spans_a_readout_and_the_users_own_backward_pass(host):
    model, v, spans, gradients = (
        zoo.load(host),
        zoo.noise(zoo.D_MODEL),
        {SPAN: POINTS, Span.blocks(1): ("blocks", 1), Span.mlp(1): ("mlp", 1)},
        [],
    )
    model.requires_grad_(True)
    with lch.centroid_hooks(model, list(spans), end_pos="own", readout=v) as centroids:
        gradients.append(torch.autograd.grad(model(zoo.placed(TOKENS)).square().sum(), model.W_E)[0])
    assert_close(gradients[0], torch.autograd.grad(model(zoo.placed(TOKENS)).square().sum(), model.W_E)[0])
    for span, points in spans.items():
        assert_close(centroids[span], oracle.own(oracle.model("gpt2"), TOKENS, *oracle.paths("gpt2", *points), v))


def test_sweeps_and_local_centroids_take_it():
    model, tokens, some = zoo.shared("lens", "gpt2", torch.float32), TOKENS[:1], [(1, 3), (2, 8)]
    result = lch.neuron_attribution(
        model, zoo.placed(tokens), span=SPAN, pos=[2, 5], end_pos="own", radius=0, method="exact"
    )
    expected = [brute.of("gpt2", tokens, POINTS, some, pos=i, scalar=lambda end, i=i: end[:, i].sum()) for i in (2, 5)]
    assert_close(brute.picked(result, some), torch.cat(expected).mean(dim=0), torch.float32)
    local = lch.local_centroid(model, zoo.placed(tokens), SPAN, noise=0, end_pos="own")
    assert_close(local, oracle.own(oracle.model("gpt2"), tokens, *oracle.paths("gpt2", *POINTS)), torch.float32)


def test_mistakes():
    with pytest.raises(lch.CentroidError, match='or "own"'):
        lch.compute_centroids(zoo.shared("lens"), "a cat", Span.mlp(0), end_pos="self")
    with pytest.raises(lch.SpanError, match="same positions"):
        lch.compute_centroids(
            zoo.shared("bridge", "vit"), zoo.placed(zoo.example("vit")), Span("blocks.0.hook_in"), end_pos="own"
        )
