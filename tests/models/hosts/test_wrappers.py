"""A block, an MLP or an attention layer inside a module of the user's is the same layer as without it."""

import pytest
import torch
from torch import nn

import lch_lens as lch
from lch_lens import Span, circuits
from tests import oracle, zoo
from tests.settings import assert_close

TASK = circuits.Task(zoo.tokens(4, seed=2), zoo.tokens(4, seed=3), toward=5, versus=6)


def moved(output, vector):
    return (output[0] + vector, *output[1:]) if isinstance(output, tuple) else output + vector


class Steered(nn.Module):
    """Calls a module and adds a vector to its output. Like steering libraries' wrappers, it passes on attributes."""

    def __init__(self, inner, strength=0.0, name="inner"):
        super().__init__()
        self.name = name
        self._modules[name] = inner
        self._parameters["vector"] = nn.Parameter(strength * zoo.noise(1, 1, zoo.D_MODEL).to(next(inner.parameters())))

    def forward(self, *args, **kwargs):
        return moved(self._modules[self.name](*args, **kwargs), self.vector)

    def __getattr__(self, name):
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(self._modules[self.name], name)


def wrap(model, path, **options):
    holder, _, name = path.rpartition(".")
    wrapper = Steered(model.get_submodule(path), **options).eval()
    setattr(model.get_submodule(holder), name, wrapper)
    return wrapper


WRAPPED = {
    "one block": ["model.layers.1"],
    "every block": [f"model.layers.{layer}" for layer in range(zoo.N_LAYERS)],
    "twice": ["model.layers.0", "model.layers.0"],
    "both parts and their block": ["model.layers.1.mlp", "model.layers.1.self_attn", "model.layers.1"],
}


@pytest.mark.parametrize("paths", WRAPPED.values(), ids=WRAPPED)
def test_spans_are_those_of_the_unwrapped_model(paths):
    model = zoo.load("module", "llama")
    for path in paths:
        wrap(model, path)
    spans = {Span.mlp(layer): ("mlp", layer) for layer in range(zoo.N_LAYERS)}
    spans |= {Span.attn(1): ("attn", 1), Span.blocks(0, 1): ("blocks", 0, 1)}
    centroids = lch.run_with_centroid_cache(model, zoo.placed(zoo.tokens()), list(spans))[2]
    for span, points in spans.items():
        assert_close(
            centroids[span], oracle.gradient(oracle.model("llama"), zoo.tokens(), *oracle.paths("llama", *points))
        )


def test_wrappers_that_have_an_mlp_of_their_own_are_not_taken_for_blocks():
    model = zoo.load("module", "llama")
    wrap(model, "model.layers.1.mlp", name="mlp")
    wrap(model, "model.layers.1").mlp = nn.Linear(2, 2)
    expected = oracle.gradient(oracle.model("llama"), zoo.tokens(), *oracle.paths("llama", "mlp", 1))
    assert_close(lch.compute_centroids(model, zoo.placed(zoo.tokens()), Span.mlp(1)), expected)


def test_a_wrapped_part_that_adds_the_residual_stream_still_ends_before_that():
    model = zoo.load("module", "bloom")
    wrap(model, "transformer.h.1.mlp")
    wrap(model, "transformer.h.1.self_attention")
    for kind in ("mlp", "attn"):
        expected = oracle.gradient(oracle.model("bloom"), zoo.tokens(), *oracle.paths("bloom", kind, 1))
        assert_close(lch.compute_centroids(model, zoo.placed(zoo.tokens()), getattr(Span, kind)(1)), expected)


def results(model):
    tokens = zoo.placed(zoo.tokens(1))
    effects = circuits.effects(model, TASK, ["heads", "neurons"], method="gradient", progress=False).to_frame()
    options = {"radius": 0, "toward": 5, "progress": False}
    return {
        "effects": torch.tensor(effects.sort_values(["kind", "layer", "index"])["effect"].to_numpy()),
        "own centroids": lch.compute_centroids(model, tokens, Span.blocks(0, 2), end_pos="own"),
        "scores": lch.neuron_attribution(model, tokens, **options)[1],
        "scores in a span": lch.neuron_attribution(model, tokens, span=Span.blocks(0, 1), method="exact", **options)[0],
    }


@pytest.mark.parametrize(
    ("host", "name", "path"),
    [
        ("module", "gemma2", "model.layers.1"),
        ("module", "llama", "model.layers.1.mlp"),
        ("module", "llama", "model.layers.1.self_attn"),
        ("hooked", "llama", "blocks.0"),
        ("hooked", "llama", "blocks.1.mlp"),
        ("hooked", "llama", "blocks.1.attn"),
        ("bridge", "llama", "blocks.0"),
    ],
)
def test_a_wrapper_that_steers_gives_the_results_of_a_hook_that_does(host, name, path):
    wrapped = zoo.load(host, name, torch.float32)
    vector = wrap(wrapped, path, strength=0.5).vector.detach()
    hooked = zoo.load(host, name, torch.float32)
    hooked.get_submodule(path).register_forward_hook(lambda _, __, output: moved(output, vector))
    found = results(wrapped)
    for key, expected in results(hooked).items():
        assert_close(found[key], expected, torch.float32)


class Opaque(nn.Module):
    """Calls a block that isn't among its children."""

    def __init__(self, block):
        super().__init__()
        self.call = block.__call__

    def forward(self, *args, **kwargs):
        return self.call(*args, **kwargs)


@pytest.mark.parametrize("hidden", [0, 1])
def test_a_block_that_is_not_understood_keeps_its_number(hidden):
    model = zoo.load("module", "llama")
    model.model.layers[hidden] = Opaque(model.model.layers[hidden])
    model.model.layers[hidden].attention_type = "full_attention"
    tokens = zoo.placed(zoo.tokens())
    for span, points in {Span.mlp(2): ("mlp", 2), Span.blocks(hidden): ("blocks", hidden, hidden)}.items():
        expected = oracle.gradient(oracle.model("llama"), zoo.tokens(), *oracle.paths("llama", *points))
        assert_close(lch.compute_centroids(model, tokens, span), expected)
    with pytest.raises(lch.SpanError, match=f"Layer {hidden} of this model has no MLP"):
        lch.compute_centroids(model, tokens, Span.mlp(hidden))
