"""`centroid_hooks(keep="all")` around `generate`."""

import copy

import pytest
import torch

import lch_lens as lch
from lch_lens import Span, versions
from tests import oracle, zoo
from tests.settings import assert_close

SPANS = {Span.mlp(1): ("mlp", 1), Span.blocks(0, 2): ("blocks", 0, 2)}


def generated(model, host, prompts, cached):
    """Return the finished tokens, and which of them are real."""
    if host == "module":
        batch = zoo.tokenizer()(prompts, padding=True, padding_side="left", return_tensors="pt").to(model.device)
        tokens = model.generate(**batch, max_new_tokens=4, min_new_tokens=4, do_sample=False, use_cache=cached)
        lengths = batch["attention_mask"].sum(dim=1).cpu()
    else:
        if len(prompts) > 1 or model.cfg.positional_embedding_type == "standard":
            zoo.require_lens(3, 4)  # In 2, generate passes no mask, and takes token 0 for padding in its positions.
        options = {"do_sample": False, "stop_at_eos": False, "verbose": False, "return_type": "tokens"}
        tokens = model.generate(prompts if len(prompts) > 1 else prompts[0], 4, use_past_kv_cache=cached, **options)
        lengths = torch.tensor([len(model.to_str_tokens(prompt)) for prompt in prompts])
    return tokens.cpu().clone(), torch.arange(tokens.shape[1]) >= (lengths.max() - lengths)[:, None]


@pytest.mark.parametrize("cached", [True, False])
@pytest.mark.parametrize("prompts", [zoo.PROMPTS[:1], zoo.PROMPTS], ids=["one", "padded"])
@pytest.mark.parametrize("name", ["gpt2", "llama"])
@pytest.mark.parametrize("host", ["module", "bridge", "hooked", "processed hooked"])
def test_each_token_that_was_read_gets_the_centroid_of_one_pass_over_the_text(host, name, prompts, cached):
    model = zoo.shared(host, name, torch.float32)
    with lch.centroid_hooks(model, list(SPANS), end_pos="own", keep="all") as centroids:
        tokens, real = generated(model, host, prompts, cached)
    assert torch.equal(tokens, generated(model, host, prompts, cached)[0])
    for span, points in SPANS.items():
        for row, own, mask in zip(centroids[span].cpu(), tokens[:, :-1], real[:, :-1], strict=True):
            expected = oracle.own(oracle.model(name), own[mask][None], *oracle.paths(name, *points))
            assert_close(row[mask], expected[0], torch.float32)
            assert not row[~mask].any()


@pytest.mark.parametrize("host", ["module", "bridge", "hooked"])
def test_by_default_the_last_step_is_kept(host):
    model = zoo.shared(host, "gpt2", torch.float32)
    with lch.centroid_hooks(model, Span.mlp(1)) as centroids:
        tokens, _ = generated(model, host, zoo.PROMPTS[:1], True)
    expected = oracle.gradient(oracle.model("gpt2"), tokens[:, :-1], *oracle.paths("gpt2", "mlp", 1))
    assert_close(centroids["mlp", 1], expected[:, -1:], torch.float32)


def assert_as_one_pass(centroids, name, tokens):
    expected = oracle.gradient(oracle.model(name), tokens.cpu(), *oracle.paths(name, "mlp", 1))
    assert_close(centroids["mlp", 1], expected, torch.float32)


@pytest.mark.parametrize(("cached", "n"), [(True, 1), (True, 2), (True, 6), (False, 2), (False, 6)])
@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_beam_search_is_refused(name, cached, n):
    model = zoo.shared("module", name)
    if name == "gpt2" and n == 1 and zoo.IS_TRANSFORMERS_4:
        pytest.skip("a cache of tuples isn't changed in place, and one pass alone is read rightly")
    with pytest.raises(lch.CentroidError, match="Beam search"), lch.centroid_hooks(model, Span.mlp(1), keep="all"):
        model.generate(zoo.placed(zoo.tokens(1)), max_new_tokens=n, min_new_tokens=n, num_beams=3, use_cache=cached)


def test_a_search_of_the_users_own_is_refused_though_each_beam_keeps_its_row():
    model = zoo.shared("module", "llama")
    beams = zoo.placed(zoo.tokens(1)).repeat(3, 1)

    def search():
        best = model(beams, use_cache=False).logits[0, -1].topk(3).indices
        model(torch.cat([beams, best[:, None]], dim=1), use_cache=False)

    with pytest.raises(lch.CentroidError, match="Beam search"), lch.centroid_hooks(model, Span.mlp(1), keep="all"):
        search()


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_several_samples_of_one_prompt_are_followed(name):
    model = zoo.shared("module", name, torch.float32)
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": True, "num_return_sequences": 3}
    with torch.random.fork_rng(), lch.centroid_hooks(model, Span.mlp(1), keep="all") as centroids:
        torch.manual_seed(0)
        tokens = model.generate(zoo.placed(zoo.tokens(1)), **options)
    assert len(tokens[:, :-1].unique(dim=0)) > 1
    assert_as_one_pass(centroids, name, tokens[:, :-1])


@pytest.mark.parametrize("host", ["module", "bridge", "hooked"])
def test_greedy_decoding_is_followed_from_a_caller_named_after_beam_search(host):
    model = zoo.shared(host, "gpt2", torch.float32)
    with lch.centroid_hooks(model, Span.mlp(1), keep="all") as centroids:
        tokens, _ = generated(model, host, zoo.PROMPTS[:1], True)
    assert_as_one_pass(centroids, "gpt2", tokens[:, :-1])


def test_a_bridge_may_read_the_finished_text_again_for_its_activation_cache():
    model = zoo.shared("bridge", "gpt2", torch.float32)
    options = {"do_sample": False, "stop_at_eos": False, "verbose": False, "return_type": "tokens"}
    with lch.centroid_hooks(model, Span.mlp(1), keep="all") as centroids:
        tokens, _ = model.generate(zoo.PROMPTS[0], 3, return_cache=True, **options)
    assert_as_one_pass(centroids, "gpt2", tokens)


def test_a_loop_over_a_hooked_transformers_cache_is_followed():
    model = zoo.shared("hooked", "gpt2", torch.float32)
    tokens = zoo.placed(zoo.tokens())
    cache = versions.kv_cache_class().init_cache(model.cfg, model.cfg.device, len(tokens))
    with lch.centroid_hooks(model, Span.mlp(1), keep="all") as centroids, torch.no_grad():
        for part in tokens.split([3, 1, 1], dim=1):
            model(part, past_kv_cache=cache)
    assert_as_one_pass(centroids, "gpt2", tokens)


@pytest.mark.parametrize(
    ("span", "options", "message"),
    [(Span.blocks(0), {}, "own"), (Span.mlp(0), {"pos": -1}, "Leave out pos"), (Span.mlp(0), {}, "new block")],
)
def test_mistakes(span, options, message):
    model = zoo.shared("lens")
    with pytest.raises(lch.CentroidError, match=message), lch.centroid_hooks(model, span, keep="all", **options):
        list(map(model, zoo.PROMPTS))


def test_a_cache_may_be_copied_between_passes():
    model, tokens = zoo.shared("module", "llama", torch.float32), zoo.placed(zoo.tokens())
    with lch.centroid_hooks(model, Span.mlp(1), keep="all") as centroids, torch.no_grad():
        model(tokens[:, 4:], past_key_values=copy.deepcopy(model(tokens[:, :4]).past_key_values))
    expected = oracle.gradient(oracle.model("llama"), tokens.cpu(), *oracle.paths("llama", "mlp", 1))
    assert_close(centroids["mlp", 1], expected, torch.float32)
