"""Hooks, patches and attached SAEs count by what they do, whatever they are called and however they change."""

import pytest
import torch

import lch_lens as lch
from lch_lens import Span
from tests import oracle, zoo
from tests.attribution import brute
from tests.settings import DEVICE, assert_close, assert_differs

TOKENS = zoo.placed(zoo.tokens())
SPAN, POINTS = Span.mlp(1), oracle.paths("gpt2", "mlp", 1)
KEEP = torch.arange(zoo.D_MLP) % 2
SOME = [(1, neuron) for neuron in range(0, zoo.D_MLP, 5)]


def expected_with(path, edit, points=POINTS):
    plain = oracle.in_float64(zoo.plain("gpt2"))
    plain.get_submodule(f"transformer.h.1.{path}").register_forward_hook(lambda _, __, output: edit(output))
    return oracle.gradient(plain, zoo.tokens(), *points)


def mlp_of(model):
    return (model.blocks if hasattr(model, "blocks") else model.transformer.h)[1].mlp


def both_ways(model, span=SPAN):
    return lch.compute_centroids(model, TOKENS, span), lch.run_with_centroid_cache(model, TOKENS, span)[2][span]


@pytest.mark.parametrize("host", ["bridge", "hooked", "processed bridge", "processed hooked"])
@pytest.mark.parametrize("is_the_method", [False, True])
def test_a_hook_named_like_a_caching_hook(host, is_the_method):
    model = zoo.load(host)
    own = model.run_with_cache

    def ablated_run_with_cache(*args, **kwargs):
        def save_hook(post, hook):
            return post * KEEP.to(post)

        with model.hooks([("blocks.1.mlp.hook_post", save_hook)]):
            return own(*args, **kwargs) if is_the_method else both_ways(model)

    if is_the_method:
        vars(model)["run_with_cache"] = ablated_run_with_cache
    found = [lch.run_with_centroid_cache(model, TOKENS, SPAN)[2][SPAN]] if is_the_method else ablated_run_with_cache()
    for centroid in found:
        assert_close(centroid, expected_with("mlp.act", lambda post: post * KEEP))


@pytest.mark.parametrize("host", ["module", "bridge", "hooked"])
@pytest.mark.parametrize("on_the_class", [False, True])
def test_a_patched_forward_is_followed_as_its_state_changes(host, on_the_class):
    model, factors = zoo.load(host), torch.ones(5, zoo.D_MODEL)
    mlp = mlp_of(model)
    mlp = getattr(mlp, "original_component", mlp)
    both_ways(model)
    original = mlp.forward
    if on_the_class:
        mlp.__class__ = type("MLP", (type(mlp),), {"forward": lambda _, h: original(h) * factors.to(h)})
    else:
        mlp.forward = lambda h: original(h) * factors.to(h)
    for change in (
        lambda: None,
        lambda: factors[4].fill_(-3),
        lambda: factors[:, ::2].zero_(),
        lambda: factors.mul_(2),
    ):
        change()
        for centroid in both_ways(model):
            assert_close(centroid, expected_with("mlp", lambda out: out * factors))
    with pytest.raises((lch.SpanError, RuntimeError) if on_the_class else lch.SpanError):
        lch.neuron_attribution(model, TOKENS, [1], radius=0)


def test_a_patch_made_between_the_passes_of_one_block():
    model = zoo.load("module")
    with lch.centroid_hooks(model, SPAN) as centroids:
        model(TOKENS)
        original = mlp_of(model).forward
        mlp_of(model).forward = lambda h: -2 * original(h)
        model(TOKENS)
    assert_close(centroids[SPAN], -2 * oracle.row_sum("gpt2", "mlp", 1))


def test_scores_follow_a_patch_on_the_neurons_and_ignore_one_that_changes_nothing():
    model, plain, mask = zoo.load("module"), oracle.in_float64(zoo.plain("gpt2")), torch.ones(zoo.D_MLP)
    for act in (mlp_of(model).act, mlp_of(plain).act):
        act.forward = lambda pre, original=act.forward: original(pre) * mask.to(pre)
    sets = [[(brute.path_of("gpt2", layer), neuron)] for layer, neuron in SOME]
    for options in ({"radius": 1, "n_samples": 2}, {"radius": 0}):
        expected = brute.scores(plain, zoo.tokens()[:1], POINTS, sets, **options).mean(dim=0)
        assert_close(brute.picked(lch.neuron_attribution(model, TOKENS[:1], [1], **options), SOME), expected)
        mask.copy_(KEEP)
    with pytest.raises(lch.CentroidError, match="radius=0"):
        lch.neuron_attribution(model, TOKENS, [1])


@pytest.mark.parametrize(
    ("name", "hook"),
    [
        ("mlp.hook_post", lambda post, hook: post / post.norm(dim=-1, keepdim=True)),
        ("mlp.in.hook_in", lambda x, hook: x.flip(-1)),
        ("mlp.hook_out", lambda out, hook: out.tanh()),
    ],
    ids=["mixes the neurons", "before them", "after them"],
)
def test_scores_are_refused_where_an_edit_breaks_the_closed_form(name, hook):
    zoo.require_lens(3, 4)
    model = zoo.shared("lens")
    with model.hooks([(f"blocks.1.{name}", hook)]), pytest.raises(lch.SpanError, match="one by one"):
        lch.neuron_attribution(model, TOKENS, [1], radius=0)


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, RuntimeError])
def test_a_passing_failure_is_raised_and_not_remembered(error, monkeypatch):
    def fail(*_):
        raise error("out of memory")

    model = zoo.load("module", "llama")
    with monkeypatch.context() as patch:
        patch.setattr(torch.nn.functional, "linear", fail)
        with pytest.raises(error, match="out of memory"):
            lch.neuron_attribution(model, TOKENS, [1])
    expected = brute.of("llama", zoo.tokens()[:1], ("mlp", 1), SOME)[0]
    assert_close(brute.picked(lch.neuron_attribution(model, TOKENS[:1], [1], radius=0), SOME), expected)


def with_saes(host):
    if host == "bridge":
        from sae_lens.analysis.sae_transformer_bridge import SAETransformerBridge

        return SAETransformerBridge.boot_transformers(zoo.checkpoint("gpt2"), device=DEVICE).eval()
    source = zoo.load("hooked", dtype=torch.float32)
    from sae_lens import HookedSAETransformer

    model = HookedSAETransformer(source.cfg, source.tokenizer)
    model.load_state_dict(source.state_dict())
    return model.eval()


@pytest.mark.parametrize("host", ["bridge", "hooked"])
@pytest.mark.parametrize("error_term", [False, True])
@pytest.mark.parametrize(("name", "path"), [("hook_mlp_out", "mlp"), ("mlp.hook_post", "mlp.act")])
def test_an_attached_sae_is_part_of_the_span_and_its_error_term_a_constant(host, error_term, name, path):
    zoo.require_lens(3, 4)
    from sae_lens import StandardSAE, StandardSAEConfig

    config = StandardSAEConfig(zoo.D_MODEL if path == "mlp" else zoo.D_MLP, 24, device=str(DEVICE))
    config.metadata.hook_name = f"blocks.1.{name}"
    model, sae = with_saes(host), zoo.randomised(StandardSAE(config))
    w_enc, b_enc, w_dec, b_dec = (w.detach().cpu().double() for w in (sae.W_enc, sae.b_enc, sae.W_dec, sae.b_dec))

    def spliced(x):
        out = ((x - b_dec) @ w_enc + b_enc).relu() @ w_dec + b_dec
        return out + (x - out).detach() if error_term else out

    for kind, span in (("mlp", SPAN), ("blocks", Span.blocks(1))):
        expected = expected_with(path, spliced, oracle.paths("gpt2", kind, 1))
        assert_differs(expected, oracle.row_sum("gpt2", kind, 1))
        with model.saes([sae], use_error_term=error_term):
            found = [*both_ways(model, span)]
            with model.hooks([("blocks.1.mlp.hook_pre", lambda pre, hook: None)]):
                found += both_ways(model, span)
        with lch.centroid_hooks(model, span) as centroids:
            model.run_with_saes(TOKENS, saes=[sae], use_error_term=error_term)
        for centroid in (*found, centroids[span]):
            assert_close(centroid, expected, torch.float32)


@pytest.mark.parametrize("kind", ["mlp", "blocks"])
def test_a_span_starts_after_a_pre_hook_that_is_added_within_the_block(kind):
    model, plain, points = zoo.load("module"), oracle.in_float64(zoo.plain("gpt2")), oracle.paths("gpt2", kind, 1)
    with lch.centroid_hooks(model, getattr(Span, kind)(1)) as centroids:
        for each in (model, plain):
            each.get_submodule(points[0]).register_forward_pre_hook(lambda _, args: (2 * args[0], *args[1:]))
        model(TOKENS)
    assert_close(centroids[kind, 1], oracle.gradient(plain, zoo.tokens(), *points))
