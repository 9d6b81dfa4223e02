"""Loading a model by name."""

import shutil
import subprocess
import sys

import pytest
import torch
import transformers

import lch_lens as lch
from lch_lens.models.pretrained.loading import load_model
from tests import zoo


@pytest.mark.parametrize("failure", [TypeError("no chat template\nand more"), KeyError()])
def test_any_failure_of_a_processor_is_reported_and_installs_nothing(monkeypatch, failure):
    """TransformerLens answers an error of any type by installing torchvision, so the guard must catch every type."""
    zoo.require_lens(3, 4)
    folder = zoo.checkpoint("gemma3")
    installs = []

    def fail(*args, **kwargs):
        raise failure

    monkeypatch.setitem(sys.modules, "torchvision", None)
    monkeypatch.setattr(subprocess, "check_call", installs.append)
    monkeypatch.setattr(transformers.AutoProcessor, "from_pretrained", fail)
    with pytest.raises(lch.CentroidError, match="its processor can't be loaded") as refusal:
        load_model(folder, device="cpu")
    assert refusal.value.__cause__ is failure
    assert not installs


def test_whisper_without_its_processor_installs_nothing(monkeypatch, tmp_path):
    zoo.require_lens(4)
    sizes = {"encoder_layers": 1, "decoder_layers": 1, "encoder_attention_heads": 2, "decoder_attention_heads": 2}
    tokens = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 0)
    config = transformers.WhisperConfig(d_model=8, vocab_size=len(zoo.VOCAB), **sizes, **tokens)
    transformers.WhisperForConditionalGeneration(config).save_pretrained(tmp_path)
    zoo.tokenizer().save_pretrained(tmp_path)
    installs = []
    monkeypatch.setitem(sys.modules, "torchvision", None)
    monkeypatch.setattr(subprocess, "check_call", installs.append)
    with pytest.raises(lch.CentroidError, match="its processor can't be loaded"):
        load_model(str(tmp_path), device="cpu")
    assert not installs


def test_a_folder_that_is_named_like_an_alias_is_the_model_that_is_loaded(monkeypatch, tmp_path):
    zoo.require_lens(3, 4)
    shutil.copytree(zoo.checkpoint("gpt2"), tmp_path / "gpt2-small")
    monkeypatch.chdir(tmp_path)
    model = load_model("gpt2-small", device="cpu", dtype="float32")
    assert torch.equal(model.W_E, zoo.plain("gpt2").transformer.wte.weight)
