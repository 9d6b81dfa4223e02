"""`centroid_hooks(keep="all")` around `generate`."""

import copy

import pytest
import torch

import lch_lens as lch
from lch_lens import Span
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


@pytest.mark.parametrize("cached", [True, False])
@pytest.mark.parametrize("n", [2, 6])
def test_beam_search_is_refused(cached, n):
    model = zoo.shared("module")
    with pytest.raises(lch.CentroidError, match="Beam search"), lch.centroid_hooks(model, Span.mlp(1), keep="all"):
        model.generate(zoo.placed(zoo.tokens(1)), max_new_tokens=n, min_new_tokens=n, num_beams=3, use_cache=cached)


@pytest.mark.parametrize(
    ("span", "options", "message"),
    [(Span.blocks(0), {}, "own"), (Span.mlp(0), {"pos": -1}, "Leave out pos"), (Span.mlp(0), {}, "new block")],
)
def test_mistakes(span, options, message):
    model = zoo.shared("lens")
    with pytest.raises(lch.CentroidError, match=message), lch.centroid_hooks(model, span, keep="all", **options):
        list(map(model, zoo.PROMPTS))


def test_a_cache_may_be_copied_between_passes():
    """The bridge of transformer-lens 3.9 does that for some models."""
    model, tokens = zoo.shared("module", "llama", torch.float32), zoo.placed(zoo.tokens())
    with lch.centroid_hooks(model, Span.mlp(1), keep="all") as centroids, torch.no_grad():
        model(tokens[:, 4:], past_key_values=copy.deepcopy(model(tokens[:, :4]).past_key_values))
    expected = oracle.gradient(oracle.model("llama"), tokens.cpu(), *oracle.paths("llama", "mlp", 1))
    assert_close(centroids["mlp", 1], expected, torch.float32)
