"""The four entry points, and the arguments that they share with `run_with_cache`."""

import copy
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import lch_lens as lch
from lch_lens import Span
from tests import oracle, zoo
from tests.settings import FIXTURES, assert_close, assert_differs

TOKENS = zoo.placed(zoo.tokens())
LENSES = ["bridge", "compatible", "hooked"]
SPANS = [Span.mlp(0), Span.attn(1), Span.blocks(0, 1)]


@pytest.mark.parametrize("host", LENSES)
@pytest.mark.parametrize(
    ("input", "options"),
    [
        (TOKENS, {}),
        (zoo.PROMPTS[0], {"remove_batch_dim": True}),
        (zoo.PROMPTS, {"names_filter": lambda name: "mlp" in name}),
        (TOKENS, {"pos_slice": -1, "device": "cpu"}),
        (TOKENS, {"stop_at_layer": 2}),
        (TOKENS, {"return_type": "loss"}),
        (TOKENS, {"attention_mask": zoo.placed(torch.tensor([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]]))}),
    ],
    ids=["tokens", "text", "texts", "pos_slice", "stop_at_layer", "loss", "attention_mask"],
)
def test_the_output_and_cache_are_run_with_caches_own(host, input, options):
    model = zoo.shared(host)
    own_out, own_cache = model.run_with_cache(input, **options)
    out, cache, centroids = lch.run_with_centroid_cache(model, input, SPANS, **options)
    assert torch.equal(out, own_out)
    assert (out.requires_grad, type(cache), list(cache)) == (
        own_out.requires_grad,
        type(own_cache),
        list(own_cache),
    )
    assert all(torch.equal(cache[name], own_cache[name]) for name in cache)
    activation = cache["blocks.0.mlp.hook_post"]
    for centroid in centroids.values():
        assert (centroid.shape[:-1], centroid.device) == (activation.shape[:-1], activation.device)


@pytest.mark.parametrize("host", LENSES)
def test_pos_slice_and_stop_at_layer_apply_to_centroids(host):
    _, _, centroids = lch.run_with_centroid_cache(zoo.shared(host), TOKENS, pos_slice=(1, 3), stop_at_layer=2)
    assert list(centroids) == [Span.mlp(0), Span.mlp(1)]
    assert_close(centroids["mlp", 1], oracle.row_sum("gpt2", "mlp", 1)[:, 1:3])
    with pytest.raises(lch.SpanError, match="stop_at_layer"):
        lch.run_with_centroid_cache(zoo.shared(host), TOKENS, Span.mlp(2), stop_at_layer=2)


@pytest.mark.parametrize("host", LENSES)
def test_start_at_layer(host):
    zoo.require_lens(3 if host == "hooked" else 4)
    model = zoo.shared(host)
    residual = model.run_with_cache(TOKENS)[1]["blocks.1.hook_resid_pre"]
    _, _, centroids = lch.run_with_centroid_cache(model, residual, start_at_layer=1)
    assert list(centroids) == [Span.mlp(1), Span.mlp(2)]
    assert_close(centroids["mlp", 2], oracle.row_sum("gpt2", "mlp", 2))


def test_a_centroid_has_several_keys():
    _, _, centroids = lch.run_with_centroid_cache(zoo.shared("lens"), TOKENS, [Span.mlp(-1), Span.blocks(0, 1)])
    for key in (Span.mlp(-1), ("mlp", 2), ("mlp", -1), "blocks.2.mlp.hook_centroid"):
        assert centroids[key] is centroids[Span.mlp(2)]
    assert centroids["blocks", 0, 1] is centroids[Span.blocks(0, 1)]
    with pytest.raises(KeyError, match=r"holds Span.mlp\(2\)"):
        centroids["mlp", 0]


@pytest.mark.parametrize("host", ["module", "hooked"])
def test_an_attached_model_can_be_saved(host):
    model, file = lch.attach(zoo.placed(zoo.relu_net()) if host == "module" else zoo.load(host)), io.BytesIO()
    input = zoo.placed(zoo.noise(2, 6) if host == "module" else zoo.tokens())
    expected = model.run_with_centroid_cache(input)[2]["mlp", 1]
    torch.save(model, file)
    zoo.randomised(model, seed=3)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert torch.equal(loaded.run_with_centroid_cache(input)[2]["mlp", 1], expected)


def test_two_models_at_once():
    """Nested in one thread, and then each in its own."""
    names, span = ("gpt2", "llama"), Span.blocks(0, 1)
    first, second = models = [zoo.shared("lens", name) for name in names]
    tokens = zoo.placed(zoo.tokens())
    with torch.no_grad(), lch.centroid_hooks(first, span) as one, lch.centroid_hooks(second, span) as other:
        second(tokens), first(tokens)
    with ThreadPoolExecutor(2) as pool:
        runs = list(pool.map(lambda model: [lch.compute_centroids(model, tokens, span) for _ in range(20)], models))
    for name, nested, run in zip(names, (one, other), runs, strict=True):
        for centroid in (nested[span], *run):
            assert_close(centroid, oracle.row_sum(name, "blocks", 0, 1))


def test_attach_changes_one_instance_and_follows_a_copy():
    model, x = zoo.relu_net(), zoo.noise(3, 6)
    assert lch.attach(model) is model
    assert not hasattr(zoo.relu_net(), "run_with_centroid_cache")
    twin = copy.deepcopy(model)
    twin[4].weight.data *= 2
    once, twice = (m.run_with_centroid_cache(x, Span())[2][Span()] for m in (model, twin))
    assert_close(twice, 2 * once)


def test_many_spans_take_one_pass_and_compute_centroids_stops_early():
    model, calls = zoo.load("module"), []
    for layer, block in enumerate(model.transformer.h):
        block.register_forward_pre_hook(lambda *_, layer=layer: calls.append(layer))
    lch.run_with_centroid_cache(model, TOKENS, SPANS)
    lch.compute_centroids(model, TOKENS, Span.blocks(0, 1))
    assert calls == [0, 1, 2, 0, 1]


@pytest.mark.parametrize("name", ["gpt2", "llama"])
@pytest.mark.parametrize("host", ["module", *LENSES])
def test_mlps_take_the_closed_form(host, name):
    """Autograd would have to save a weight for its backward pass."""
    model, saved = zoo.shared(host, name), []
    with (
        torch.no_grad(),
        torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.ndim) or t, lambda t: t),
    ):
        lch.run_with_centroid_cache(model, TOKENS)
        assert 2 not in saved
        lch.run_with_centroid_cache(model, TOKENS, Span.blocks(0))
        assert 2 in saved


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("kind", ["mlp", "blocks"])
@pytest.mark.parametrize(
    ("name", "hook", "module"),
    [
        ("gpt2", "mlp.hook_pre", "transformer.h.1.mlp.c_fc"),
        ("gpt2", "mlp.hook_post", "transformer.h.1.mlp.act"),
        ("gpt2", "hook_mlp_out", "transformer.h.1.mlp"),
        ("llama", "mlp.hook_pre_linear", "model.layers.1.mlp.up_proj"),
    ],
)
@pytest.mark.parametrize("host", LENSES)
def test_an_ablation_inside_a_span_shows_in_its_centroid(host, name, hook, module, kind, in_place):
    def ablate(tensor, hook=None):
        tensor = tensor if in_place else tensor.clone()
        tensor[..., ::2] = 0
        return tensor

    plain = oracle.in_float64(zoo.plain(name))
    plain.get_submodule(module).register_forward_hook(lambda _, __, output: ablate(output.clone()))
    expected = oracle.gradient(plain, zoo.tokens(), *oracle.paths(name, kind, 1))
    assert_differs(expected, oracle.row_sum(name, kind, 1))
    model, span = zoo.shared(host, name), getattr(Span, kind)(1)
    with lch.centroid_hooks(model, [span]) as centroids:
        model.run_with_hooks(TOKENS, fwd_hooks=[(f"blocks.1.{hook}", ablate)])
    assert_close(centroids[span], expected)


def test_centroid_hooks_hold_the_latest_pass():
    model = zoo.shared("lens")
    with lch.centroid_hooks(model, Span.mlp(1)) as centroids:
        assert len(centroids) == 0
        model("a cat")
        model(TOKENS)
    assert_close(centroids["mlp", 1], oracle.row_sum("gpt2", "mlp", 1))


@pytest.mark.parametrize("kind", ["mlp", "blocks"])
@pytest.mark.parametrize("host", ["module", "bridge", "hooked"])
class TestProducts:
    def expected(self, kind, scalar):
        return oracle.gradient(oracle.model("gpt2"), zoo.tokens(), *oracle.paths("gpt2", kind, 1), scalar)

    def actual(self, host, kind, **options):
        return lch.compute_centroids(zoo.shared(host), TOKENS, getattr(Span, kind)(1), **options)

    @pytest.mark.parametrize("shape", [(16,), (5, 16), (2, 1, 16), (2, 5, 1)])
    def test_a_tensor_readout(self, host, kind, shape):
        v = zoo.noise(*shape)
        assert_close(self.actual(host, kind, readout=v), self.expected(kind, lambda end: (end * v).sum()))

    def test_a_function_readout(self, host, kind):
        def readout(end):
            return end[:, -1].logsumexp(dim=-1)

        assert_close(self.actual(host, kind, readout=readout), self.expected(kind, lambda end: readout(end).sum()))

    @pytest.mark.parametrize("pos", [-1, 2, slice(1, 4), [3, 0]], ids=str)
    def test_positions(self, host, kind, pos):
        assert_close(self.actual(host, kind, pos=pos), self.expected(kind, torch.sum)[:, pos])
        assert_close(self.actual(host, kind, end_pos=pos), self.expected(kind, lambda end: end[:, pos].sum()))


def test_a_cache_moves_stacks_and_is_saved(tmp_path):
    spans = [Span.mlp(2), Span.mlp(0), Span.blocks(0, 1), Span("blocks.1.hook_resid_pre")]
    centroids = lch.run_with_centroid_cache(zoo.shared("lens"), TOKENS, spans)[2].to("cpu", torch.float64)
    assert centroids.stack().dtype == torch.float64
    centroids.save(tmp_path / "a")
    for file in (tmp_path / "a", FIXTURES / "centroids-1.safetensors"):
        loaded = lch.CentroidCache.load(file)
        assert list(loaded) == spans
        assert_close(loaded.stack(), torch.stack([oracle.row_sum("gpt2", "mlp", layer) for layer in (0, 2)]))
        assert loaded["mlp", -1] is loaded["mlp", 2]
    with pytest.raises(lch.CentroidError, match="'attn' spans"):
        centroids.stack("attn")
