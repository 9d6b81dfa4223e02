"""Real checkpoints, from the Hugging Face hub."""

from functools import cache

import pytest
import torch
import transformer_lens
import transformers

import lch_lens as lch
from lch_lens import Span
from tests import oracle, zoo
from tests.settings import DEVICE, assert_close

pytestmark = pytest.mark.hub
TOKENS = torch.tensor([[50256, 40, 19952, 510, 262, 17180, 5509, 290, 6497]])
LAYERS = (0, 6, 11)


@cache
def expected():
    plain = transformers.GPT2LMHeadModel.from_pretrained("gpt2").double()
    return [oracle.gradient(plain, TOKENS, *oracle.paths("gpt2", "mlp", layer)) for layer in LAYERS]


def gpt2(way, dtype=torch.float32):
    if way == "transformers":
        return transformers.GPT2LMHeadModel.from_pretrained("gpt2", dtype=dtype).to(DEVICE)
    if way.startswith("from_pretrained"):
        zoo.require_lens(2, 3)
        return getattr(transformer_lens.HookedTransformer, way)("gpt2", device=DEVICE, dtype=dtype)
    zoo.require_lens(3, 4)
    from transformer_lens.model_bridge import TransformerBridge

    model = TransformerBridge.boot_transformers("gpt2", device=DEVICE, dtype=dtype)
    if way != "bridge":
        model.enable_compatibility_mode(disable_warnings=True, no_processing=way == "unprocessed")
    return model


@pytest.mark.parametrize(
    "way",
    [
        "transformers",
        "bridge",
        "unprocessed",
        "compatible",
        "from_pretrained",
        "from_pretrained_no_processing",
    ],
)
@pytest.mark.slow
def test_gpt2_has_one_centroid_however_it_is_loaded(way):
    _, _, centroids = lch.run_with_centroid_cache(model := gpt2(way), TOKENS.to(DEVICE), map(Span.mlp, LAYERS))
    plain = transformers.GPT2LMHeadModel.from_pretrained("gpt2").double()
    truth = oracle.gradient(plain, TOKENS, *oracle.paths("gpt2", "blocks", 4, 8))
    assert_close(lch.compute_centroids(model, TOKENS.to(DEVICE), Span.blocks(4, 8)), truth, torch.float32)
    for centroid, truth in zip(centroids.values(), expected(), strict=True):
        assert_close(centroid, truth, torch.float32)


@pytest.mark.parametrize("way", ["compatible", "from_pretrained"])
@pytest.mark.slow
def test_processed_gpt2_in_bfloat16(way):
    model = gpt2(way, torch.bfloat16)
    assert_close(lch.compute_centroids(model, TOKENS.to(DEVICE), Span.mlp(6)), expected()[1], torch.bfloat16)
    with pytest.raises(lch.ProcessedWeightsError):
        lch.compute_centroids(model, TOKENS.to(DEVICE), Span.attn(4))


def test_the_last_mlp_of_dinov2():
    model, pixels = transformers.AutoModel.from_pretrained("facebook/dinov2-small"), zoo.noise(1, 3, 56, 56)
    truth = oracle.gradient(oracle.in_float64(model), pixels, *oracle.paths("dinov2", "mlp", 11))
    assert_close(lch.compute_centroids(model.to(DEVICE), pixels.to(DEVICE), Span.mlp(-1)), truth, torch.float32)
