"""Where a `HookedTransformer`'s passes begin, however it is entered."""

import pytest

import lch_lens as lch
from lch_lens import Span
from tests import oracle, zoo
from tests.settings import assert_close

TOKENS = zoo.placed(zoo.tokens())
MLP = Span.mlp(1)
LAST = {"spans": MLP, "pos": -1}


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_run_with_hooks_is_followed_from_the_embeddings(name):
    model = zoo.shared("hooked", name)

    def embed_something_else(activation, hook):
        model.embed(TOKENS[:1, :2])

    hooks = [(hook_name, embed_something_else) for hook_name in ("hook_embed", "blocks.1.hook_resid_pre")]
    with lch.centroid_hooks(model, Span()) as centroids:
        model.run_with_hooks(TOKENS, fwd_hooks=hooks)
    assert_close(centroids[Span()], oracle.row_sum(name, "whole"))


def test_a_span_that_starts_inside_blooms_embedding_needs_a_call_of_the_model():
    model = zoo.shared("hooked", "bloom")

    def embed_something_else(activation, hook):
        model.embed(TOKENS[:1, :2])

    with lch.centroid_hooks(model, Span()) as centroids, model.hooks([("hook_embed", embed_something_else)]):
        model(TOKENS)
    assert_close(centroids[Span()], oracle.row_sum("bloom", "whole"))
    with pytest.raises(lch.CentroidError, match=r"Call model\(...\) itself"), lch.centroid_hooks(model, Span()):
        model.run_with_hooks(TOKENS)
    with lch.centroid_hooks(model, MLP) as centroids:
        model.run_with_hooks(TOKENS)
    assert_close(centroids[MLP], oracle.row_sum("bloom", "mlp", 1))


@pytest.mark.filterwarnings("ignore:Trailing")
@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_run_with_hooks_keeps_its_padding_under_a_hook_on_the_embeddings(name):
    model = zoo.shared("hooked", name)
    padded = model.to_tokens(zoo.PROMPTS)
    hooks = [("hook_embed", lambda embeddings, hook: 2 * embeddings)]
    with lch.centroid_hooks(model, **LAST) as centroids:
        model.run_with_hooks(padded, fwd_hooks=hooks)
    with model.hooks(hooks):
        alone = lch.compute_centroids(model, zoo.PROMPTS[1], MLP, pos=-1)
    assert_close(centroids[MLP][1:2], alone)


@pytest.mark.parametrize("name", ["gpt2", "llama"])
@pytest.mark.parametrize("method", ["__call__", "forward"])
def test_a_pass_does_not_take_its_padding_from_other_tokens_that_were_embedded(name, method):
    model = zoo.shared("hooked", name)
    padded = TOKENS.clone()
    padded[1, 2:] = model.tokenizer.pad_token_id
    with lch.centroid_hooks(model, **LAST) as centroids:
        residual = model.input_to_embed(TOKENS)[0]
        model.input_to_embed(padded)
        getattr(model, method)(residual, start_at_layer=0)
    assert_close(centroids[MLP], oracle.row_sum(name, "mlp", 1)[:, -1])


@pytest.mark.parametrize("method", ["__call__", "forward"])
@pytest.mark.parametrize("layer", [1, 2])
def test_a_hook_that_calls_input_to_embed_begins_no_pass(method, layer):
    model = zoo.shared("hooked")

    def embed_another_input(activation, hook):
        model.input_to_embed(TOKENS[:1])

    with lch.centroid_hooks(model) as centroids, model.hooks([(f"blocks.{layer}.hook_resid_pre", embed_another_input)]):
        getattr(model, method)(TOKENS)
    for mlp in range(3):
        assert_close(centroids["mlp", mlp], oracle.row_sum("gpt2", "mlp", mlp))


def test_input_to_embed_between_the_blocks_of_a_direct_call_is_refused():
    model = zoo.shared("hooked")

    def embed_another_input(*_):
        model.input_to_embed(TOKENS[:1])

    with (
        pytest.raises(lch.CentroidError, match="middle of a forward pass"),
        lch.centroid_hooks(model),
        model.blocks[0].register_forward_hook(embed_another_input),
    ):
        model.forward(TOKENS)
