"""Against a loop that adds each sample's noise by hand, and differentiates the plain model."""

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import lch_lens as lch
from lch_lens import Span
from tests import oracle, zoo
from tests.settings import assert_close, assert_differs

EMBEDDING = {"start": "transformer.wte", "start_side": "output"}


def looped(model, example, start="", end="", scalar=torch.sum, *, n=5, noise=0.15, seed=0, noisy=None, **options):
    """`example` is a batch of one. Only its first `noisy` positions get noise."""
    clean, total = oracle.trace(model, example, start, end, **options)[0].detach()[0], 0
    own = clean[:noisy]
    for sample in range(n):
        generator = torch.Generator().manual_seed(int(np.random.SeedSequence([seed, sample]).generate_state(1)[0]))
        shift = torch.zeros_like(clean)
        shift[:noisy] = noise * (own.max() - own.min()) * torch.randn(own.shape, generator=generator)
        total += oracle.gradient(model, example, start, end, scalar, shift=shift, **options)[0]
    return (total / n)[:noisy]


@pytest.mark.parametrize(
    ("host", "name", "hidden"),
    [
        ("module", "vit", "vit.layers.1"),
        ("bridge", "vit", "blocks.1.hook_out"),
        ("module", "dinov2", "encoder.layer.1"),
    ],
)
def test_images_at_several_depths_from_shared_passes(host, name, hidden):
    zoo.require_lens(3, 4)
    model, passes = zoo.load(host, name), []
    getattr(model, "original_model", model).register_forward_pre_hook(lambda *_: passes.append(1))
    pixels = zoo.example(name) * torch.tensor([1, 4]).view(2, 1, 1, 1)  # Each has its own range.
    found = lch.local_centroid(model, zoo.placed(pixels), [Span(end=hidden), Span()], n_samples=5)
    assert len(passes) == 1
    for centroid, end in zip(found.values(), (oracle.paths(name, "blocks", 1)[1], ""), strict=True):
        assert_close(centroid, torch.stack([looped(oracle.model(name), row[None], end=end) for row in pixels]))


def test_hooked_vit():
    model, pixels = zoo.shared("prisma"), zoo.noise(1, 3, 8, 8)
    expected = looped(zoo.hooked_vit(torch.float64).cpu(), pixels, end="head")
    assert_close(lch.local_centroid(model, zoo.placed(pixels), n_samples=5)[0], expected)


def conv_net():
    layers = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(144, 5)]
    return zoo.randomised(nn.Sequential(*layers))


def test_a_convolutional_network_with_a_readout_for_each_example():
    pixels, classes = zoo.noise(3, 3, 8, 8), [4, 0, 2]
    rows = [
        looped(oracle.in_float64(conv_net()), pixels[i : i + 1], scalar=lambda y, c=c: y[0, c])
        for i, c in enumerate(classes)
    ]
    for readout in (lambda logits: logits[range(3), classes], torch.eye(5)[classes]):
        found = lch.local_centroid(
            zoo.placed(conv_net()), zoo.placed(pixels), n_samples=5, readout=readout, batch_size=7
        )
        assert_close(found, torch.stack(rows))


@pytest.mark.parametrize("host", ["bridge", "hooked", "processed bridge"])
@pytest.mark.parametrize("answer", [" mat", " on a mat"])
def test_text_aimed_at_an_answer(host, answer):
    model, ids = zoo.shared(host), zoo.tokenizer().encode(answer)
    # Centring shifts the embeddings, and with them the range that noise is scaled by.
    noise = 0 if "processed" in host else 0.15
    found = lch.local_centroid(model, zoo.PROMPTS, n_samples=5, noise=noise, answer=answer, batch_size=2)
    for centroid, prompt in zip(found, zoo.PROMPTS, strict=True):
        tokens = model.to_tokens(prompt).cpu()
        n, whole = tokens.shape[1], torch.cat([tokens, torch.tensor([ids])], dim=1)

        def log_probability(logits, n=n):
            return sum(logits[0, n - 1 + i].log_softmax(-1)[token] for i, token in enumerate(ids))

        assert_close(
            centroid[:n], looped(oracle.model("gpt2"), whole, scalar=log_probability, noisy=n, noise=noise, **EMBEDDING)
        )
        assert not centroid[n:].any()


@pytest.mark.parametrize(
    ("host", "span", "points"),
    [
        *((host, Span.mlp(1), ("mlp", 1)) for host in ("module", "bridge", "hooked")),
        *((host, Span.attn(1), ("attn", 1)) for host in ("bridge", "hooked")),
        ("bridge", Span.blocks(1, 2), ("blocks", 1, 2)),
    ],
)
def test_noise_is_added_at_the_spans_start(host, span, points):
    tokens = zoo.tokens(1)
    expected = looped(oracle.model("gpt2"), tokens, *oracle.paths("gpt2", *points))
    assert_close(lch.local_centroid(zoo.shared(host), zoo.placed(tokens), span, n_samples=5)[0], expected)


def test_the_seed_alone_decides_and_the_chunks_bound_the_batch():
    model, pixels, sizes = zoo.placed(conv_net()), zoo.placed(zoo.noise(5, 3, 8, 8)), []
    model.register_forward_pre_hook(lambda _, args: sizes.append(len(args[0])))
    state, kept, first = torch.get_rng_state(), pixels.clone(), lch.local_centroid(model, pixels, batch_size=150)
    for size in (1, 4, 16):
        sizes.clear()
        with torch.inference_mode():
            assert_close(lch.local_centroid(model, pixels, batch_size=size), first)
        assert (max(sizes) <= size, sum(sizes)) == (True, 150)
    assert_close(lch.local_centroid(model, pixels[3:4]), first[3:4])
    assert_differs(lch.local_centroid(model, pixels, seed=1, n_samples=2), first)
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(pixels, kept)


def test_samples_with_every_relu_off_count_as_zero():
    net = nn.Sequential(nn.Linear(2, 1), nn.ReLU())
    net[0].weight.data, net[0].bias.data = torch.tensor([[1.0, 0]]), torch.zeros(1)
    share = lch.local_centroid(net, torch.tensor([[0.0, 1]]), n_samples=200, batch_size=1)[0, 0]
    assert float(share) == pytest.approx(0.5, abs=0.1)
    with pytest.raises(lch.SpanError, match="zero at every sample"):
        lch.local_centroid(net, torch.tensor([[-9.0, -8]]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"noise": -1}, "noise"),
        ({"n_samples": 0}, "n_samples"),
        ({"span": [Span(), Span.mlp(1)]}, "share one"),
        ({"span": Span.mlp(1), "answer": " a"}, "ends at the model's output"),
        ({"answer": " a", "end_pos": -1}, "Choose one"),
        ({"answer": " zebra"}, "vocabulary"),
        ({"answer": " a" * 20}, "context"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(lch.CentroidError, match=message):
        lch.local_centroid(zoo.shared("lens"), "a cat", **options)


@pytest.mark.parametrize(("n_labels", "problem_type"), [(3, "multi_label_classification"), (1, None)])
def test_an_answer_of_a_classifier_with_sigmoids(n_labels, problem_type):
    options = zoo.ARCHITECTURES["vit"].options | {"num_labels": n_labels, "problem_type": problem_type}
    plain, pixels = (
        zoo.randomised(transformers.ViTForImageClassification(transformers.ViTConfig(**options))),
        zoo.example("vit"),
    )
    expected = oracle.gradient(oracle.in_float64(plain), pixels, "", "", lambda z: z[:, 0].sigmoid().log().sum())
    assert_close(lch.local_centroid(zoo.placed(plain), zoo.placed(pixels), noise=0, answer=0), expected)
