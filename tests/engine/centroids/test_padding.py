"""Padding on either side changes nothing."""

import pytest
import torch
import transformers

import lch_lens as lch
from lch_lens import Span
from tests import zoo
from tests.settings import assert_close

SPANS = [Span.mlp(1), Span.attn(1), Span.blocks(0, 2), Span()]


def assert_as_alone(centroids, real, alone):
    for span in SPANS:
        for row, mask, own in zip(centroids[span], real, alone, strict=True):
            assert_close(row[mask], own[span][0])
            assert not row[~mask].any()


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("name", ["gpt2", "llama", "opt", "bloom"])
@pytest.mark.parametrize("host", ["bridge", "compatible", "hooked"])
def test_a_list_of_texts(host, name, side):
    if (host, side) == ("compatible", "left"):
        zoo.require_lens(4)  # In 3, that model's own attention gives NaN.
    model = zoo.load(host, name)
    model.tokenizer.padding_side = side
    alone = [lch.run_with_centroid_cache(model, prompt, SPANS)[2] for prompt in zoo.PROMPTS]
    lengths = torch.tensor([own[Span()].shape[1] for own in alone])
    real = torch.arange(lengths.max()) < lengths[:, None]
    _, _, centroids = lch.run_with_centroid_cache(model, zoo.PROMPTS, SPANS)
    assert_as_alone(centroids, real.flip(1) if side == "left" else real, alone)
    for span in SPANS:
        for pos in (1, -1):
            expected = torch.stack([own[span][0, pos] for own in alone])
            assert_close(lch.compute_centroids(model, zoo.PROMPTS, span, pos), expected)
        last = [lch.compute_centroids(model, prompt, span, -1, end_pos=-1) for prompt in zoo.PROMPTS]
        assert_close(lch.compute_centroids(model, zoo.PROMPTS, span, -1, end_pos=-1), torch.cat(last))


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(
    ("host", "name"),
    [
        ("bridge", "gpt2"),
        ("bridge", "mixtral"),
        ("hooked", "gpt2"),
        *(("module", name) for name in ("llama", "opt", "gpt2", "bert")),
    ],
)
def test_tokens_with_a_mask(host, name, side):
    model, tokens = zoo.shared(host, name), zoo.placed(zoo.tokens())
    real = zoo.placed(torch.tensor([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])).bool()
    real = real.flip(1) if side == "left" else real
    alone = [
        lch.run_with_centroid_cache(model, row[mask][None], SPANS)[2] for row, mask in zip(tokens, real, strict=True)
    ]
    assert_as_alone(lch.run_with_centroid_cache(model, tokens, SPANS, attention_mask=real.long())[2], real, alone)


def test_a_bidirectional_model():
    zoo.require_lens(3, 4)
    model, tokens = zoo.shared("lens", "bert"), zoo.placed(zoo.tokens())
    real = zoo.placed(torch.tensor([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])).bool()
    alone = [lch.run_with_centroid_cache(model, row, SPANS)[2] for row in (tokens[:1], tokens[1:, :3])]
    assert_as_alone(lch.run_with_centroid_cache(model, tokens, SPANS, attention_mask=real.long())[2], real, alone)
    with pytest.raises(lch.CentroidError, match="attention_mask"):
        lch.compute_centroids(model, tokens * real, Span.mlp(0))


@pytest.mark.parametrize("host", ["bridge", "hooked"])
def test_the_padding_of_to_tokens_is_recognised(host):
    model = zoo.shared(host)
    with pytest.warns(UserWarning, match="taken as padding"):
        centroids = lch.compute_centroids(model, model.to_tokens(zoo.PROMPTS), Span.blocks(0, 2))
    assert_close(centroids, lch.compute_centroids(model, zoo.PROMPTS, Span.blocks(0, 2)))


def test_an_end_of_text_that_the_user_wrote_is_real():
    assert lch.compute_centroids(zoo.shared("lens"), ["a cat<|endoftext|>"], Span.mlp(0))[0, -1].any()


def test_left_padding_that_shifts_the_users_own_pass_is_refused_with_its_remedy():
    model = zoo.shared("module")
    tokens = zoo.placed(zoo.tokens())
    mask = zoo.placed(torch.tensor([[1, 1, 1, 1, 1], [0, 0, 1, 1, 1]]))
    with pytest.raises(lch.CentroidError, match="position_ids"), lch.centroid_hooks(model, Span.mlp(0)):
        model(tokens, attention_mask=mask)
    with lch.centroid_hooks(model, Span.mlp(0)) as centroids:
        model(tokens, attention_mask=mask, position_ids=(mask.cumsum(-1) - 1).clamp(min=0))
    assert_close(centroids["mlp", 0][1:, 2:], lch.compute_centroids(model, tokens[1:, 2:], Span.mlp(0)))


@pytest.mark.filterwarnings("error")
def test_a_model_that_skips_padding_in_its_own_positions_keeps_them():
    options = zoo.ARCHITECTURES["bert"].options | {"pad_token_id": 1}
    model = zoo.placed(zoo.randomised(transformers.RobertaModel(transformers.RobertaConfig(**options))))
    tokens = zoo.placed(torch.tensor([[3, 4, 5, 6], [1, 1, 7, 8]]))
    padded = lch.compute_centroids(model, tokens, Span.mlp(1), attention_mask=(tokens != 1).long())
    assert_close(padded[1:, 2:], lch.compute_centroids(model, tokens[1:, 2:], Span.mlp(1)))


def test_a_plain_models_pad_token_is_refused_without_a_mask():
    model = zoo.load("module", "llama")
    model.config.pad_token_id = 1
    with pytest.raises(lch.CentroidError, match="attention_mask"):
        lch.compute_centroids(model, zoo.placed(torch.tensor([[3, 4, 5], [3, 4, 1]])), Span.mlp(0), pos=-1)


def test_a_readout_of_padding_is_refused():
    with pytest.raises(lch.CentroidError, match="end_pos=-1"):
        lch.compute_centroids(zoo.shared("lens"), zoo.PROMPTS, Span(), readout=lambda logits: logits[:, -1, 3])
