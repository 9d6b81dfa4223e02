"""A model's own checkpoint is found again, or its refusal says how to load that very model."""

import re
import shutil
from pathlib import Path

import pytest
import torch
import transformer_lens
import transformers
from huggingface_hub import constants

import lch_lens as lch
from lch_lens import Span
from lch_lens.models.pretrained.origin import Origin, load_plain
from tests import oracle, zoo
from tests.settings import DEVICE, assert_close

TOKENS, MAIN, EARLIER = zoo.placed(zoo.tokens()), "a" * 40, "b" * 40


def reload_line(model):
    with pytest.raises(lch.ProcessedWeightsError) as refusal:
        lch.compute_centroids(model, TOKENS, Span.attn(1))
    return str(refusal.value).rpartition("model = ")[2]


@pytest.fixture
def hub_cache(tmp_path):
    """A cache with two commits of one repository. The zoo's GPT-2 is the earlier one."""
    repository = tmp_path / "cache" / "models--lab--tiny"
    shutil.copytree(zoo.checkpoint("gpt2"), repository / "snapshots" / EARLIER)
    zoo.randomised(zoo.plain("gpt2"), seed=1).save_pretrained(repository / "snapshots" / MAIN)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(MAIN)
    return repository.parent


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(transformers.utils.hub, "_is_offline_mode", True, raising=False)


@pytest.mark.parametrize("host", ["processed bridge", "processed hooked"])
def test_a_fine_tune_is_not_reloaded_as_its_base(host):
    model = zoo.load(host, dtype=torch.float32)
    assert "hf_model" not in reload_line(model)
    model.blocks[0].attn.W_V.data.mul_(1.5)  # No MLP shows this.
    assert "hf_model=hf_model" in reload_line(model)


def test_the_line_names_what_transformer_lens_knows():
    model = zoo.load("processed hooked")
    model.cfg.model_name, model.cfg.tokenizer_name = "GELU_2L512W_C4_Code", "NeelNanda/gpt-neox-tokenizer-digits"
    name = re.search(r'"(.*)"', reload_line(model))[1]
    official = transformer_lens.loading_from_pretrained.get_official_model_name
    assert official(name) == official("gelu-2l")
    model.cfg.model_name, model.cfg.tokenizer_name, model.cfg.checkpoint_value = (
        "pythia-70m",
        "EleutherAI/pythia-70m",
        8,
    )
    assert reload_line(model).startswith(
        'HookedTransformer.from_pretrained_no_processing("EleutherAI/pythia-70m", checkpoint_value=8)'
    )


def test_the_revision_is_the_cached_one_that_holds_the_weights(hub_cache, tmp_path):
    model = zoo.placed(zoo.plain("gpt2"))
    model.config._name_or_path = "lab/tiny"
    store = lch.extract(lch.attach(model, cache_dir=hub_cache), list(TOKENS), Span.mlp(1), tmp_path / "store")
    assert store.metadata["model"]["revision"] == EARLIER


def test_a_bridge_is_recovered_from_its_own_revision_in_its_own_cache(hub_cache):
    model = zoo.load("processed bridge")
    model.original_model.config._name_or_path = "lab/tiny"
    with pytest.raises(lch.ProcessedWeightsError, match="cache_dir"):
        lch.compute_centroids(model, TOKENS, Span.mlp(1))
    lch.attach(model, cache_dir=hub_cache, token="secret")
    assert_close(lch.compute_centroids(model, TOKENS, Span.mlp(1)), oracle.row_sum("gpt2", "mlp", 1))
    assert f'boot_transformers("lab/tiny", revision="{EARLIER}")' in reload_line(model)


def test_a_named_checkpoint_is_read_with_the_token(hub_cache, monkeypatch):
    model, tokens, read = zoo.load("processed hooked"), [], transformers.AutoConfig.from_pretrained
    monkeypatch.setattr(
        transformers.AutoConfig, "from_pretrained", lambda *a, **k: tokens.append(k["token"]) or read(*a, **k)
    )
    lch.attach(model, checkpoint="lab/tiny", revision=EARLIER, cache_dir=hub_cache, token="secret")
    assert_close(lch.compute_centroids(model, TOKENS.to(DEVICE), Span.mlp(1)), oracle.row_sum("gpt2", "mlp", 1))
    assert tokens == ["secret"]


def test_a_checkpoint_without_safetensors_is_never_asked_for(hub_cache, monkeypatch):
    next(Path(hub_cache).glob(f"*/snapshots/{MAIN}/model.safetensors")).unlink()
    monkeypatch.setattr(transformers.GPT2LMHeadModel, "from_pretrained", pytest.fail)
    with pytest.raises(OSError, match="no weights in safetensors"):
        load_plain(Origin("lab/tiny", cache_dir=str(hub_cache)))
