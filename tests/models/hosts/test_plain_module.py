"""Models that TransformerLens didn't make."""

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional
from transformer_lens.hook_points import HookPoint

import lch_lens as lch
from lch_lens import Span
from tests import oracle, zoo
from tests.settings import assert_close

X = zoo.noise(5, 6)


def assert_is_autograds(model, x, span, start, end):
    expected = oracle.gradient(oracle.in_float64(model), x, start, end)
    _, _, centroids = lch.run_with_centroid_cache(zoo.placed(model), zoo.placed(x), span)
    assert_close(centroids[span], expected)
    assert_close(lch.compute_centroids(model, zoo.placed(x), span), expected)


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize(
    ("span", "start", "end"),
    [
        (Span(), "", ""),
        (Span(end="2"), "0", "2"),
        (Span("2"), "2", "4"),
        (Span("1", "3"), "1", "3"),
        (Span.mlp(0), "0", "2"),
        (Span.mlp(-1), "2", "4"),
    ],
)
def test_sequential(span, start, end, inplace):
    assert_is_autograds(zoo.relu_net(inplace=inplace), X, span, start, end)


def test_the_cache_of_a_plain_module_survives_in_place_relu():
    model, x = zoo.placed(zoo.relu_net(inplace=True)), zoo.placed(X)
    out, cache, centroids = lch.run_with_centroid_cache(model, x, names_filter=["0"])
    assert list(cache) == ["0"]
    assert torch.equal(cache["0"], model[0](x))
    assert torch.equal(out, model(x))
    assert list(centroids) == [Span.mlp(0), Span.mlp(1)]


@pytest.mark.parametrize(
    ("span", "start", "end"),
    [
        (Span(), "", ""),
        (Span(end="resnet.encoder.stages.0"), "", "resnet.encoder.stages.0"),
        (Span("resnet.encoder.stages.1", "resnet.pooler"), "resnet.encoder.stages.1", "resnet.pooler"),
    ],
)
def test_resnet(span, start, end):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 16], depths=[1, 1], num_labels=3)
    model = zoo.randomised(transformers.ResNetForImageClassification(config))
    expected = oracle.gradient(oracle.in_float64(model), zoo.noise(2, 3, 16, 16), start, end)
    # In half precision, ReLUs and maxima switch, and the model is another function.
    model, pixels = zoo.placed(model, torch.float64), zoo.placed(zoo.noise(2, 3, 16, 16), torch.float64)
    assert_close(lch.compute_centroids(model, pixels, span), expected, torch.float64)


def test_torchvisions_resnet_with_its_shared_in_place_relu():
    models = pytest.importorskip("torchvision.models")
    model, pixels = zoo.randomised(models.resnet18(num_classes=3)).double(), zoo.noise(1, 3, 32, 32).double()
    expected = oracle.gradient(model, pixels, "layer1", "layer2.0.bn1")
    assert_close(lch.compute_centroids(model, pixels, Span("layer1", "layer2.0.bn1")), expected, torch.float64)
    with pytest.raises(lch.SpanError, match="more than once"):
        lch.compute_centroids(model, pixels, Span(end="layer1.0.relu"))


def test_hooked_root_module():
    import transformer_lens

    class Toy((transformer_lens.hook_points if zoo.LENS == 2 else transformer_lens).HookedRootModule):
        def __init__(self):
            super().__init__()
            self.first, self.hook_hidden, self.second = nn.Linear(6, 9), HookPoint(), nn.Linear(9, 3)
            self.setup()

        def forward(self, x):
            return self.second(self.hook_hidden(self.first(x)).tanh())

    model = zoo.randomised(Toy())
    assert_is_autograds(model, X, Span("hook_hidden"), "hook_hidden", "second")
    assert list(lch.run_with_centroid_cache(model, zoo.placed(X), Span())[1]) == ["hook_hidden"]


class Mlp(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.up, self.down, self.hidden = nn.Linear(6, 12), nn.Linear(12, 6), hidden

    def forward(self, x):
        return self.down(self.hidden(self.up(x)))


@pytest.mark.parametrize(
    "hidden",
    [
        functional.gelu,
        lambda pre: pre * pre.softmax(dim=-1),
        lambda pre: 2 * pre.relu(),
        lambda pre: pre.clamp(0, 1),
        nn.PReLU(12),
        nn.Sequential(nn.ReLU(), nn.LayerNorm(12)),
    ],
    ids=["gelu", "solu", "scaled", "clamped", "prelu", "normalised"],
)
def test_an_mlp_is_differentiated_as_it_ran_whatever_it_looks_like(hidden):
    model = zoo.randomised(nn.Sequential(nn.Sequential()))
    model[0].add_module("mlp", zoo.randomised(Mlp(hidden)))
    assert_is_autograds(model, 3 * X, Span.mlp(0), "0.mlp", "0.mlp")


def test_an_adapter_added_between_calls_is_seen():
    class Adapted(nn.Linear):
        def forward(self, x):
            return super().forward(x) + x.sum(dim=-1, keepdim=True)

    model = zoo.relu_net()
    assert_is_autograds(model, X, Span.mlp(1), "2", "4")
    model[4] = zoo.placed(zoo.randomised(Adapted(10, 4)))
    assert_is_autograds(model, X, Span.mlp(1), "2", "4")


def test_a_tokenizers_output_is_taken_whole():
    model, batch = zoo.shared("module"), zoo.tokenizer()(zoo.PROMPTS[0], return_tensors="pt")
    expected = oracle.gradient(oracle.model("gpt2"), batch["input_ids"], *oracle.paths("gpt2", "blocks", 1))
    assert_close(lch.compute_centroids(model, batch.to(model.device), Span.blocks(1)), expected)
    with pytest.raises(lch.CentroidError, match="no tokenizer"):
        lch.compute_centroids(model, "a cat", Span.mlp(0))
