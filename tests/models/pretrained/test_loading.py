"""Loading a model by name."""

import subprocess
import sys

import pytest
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
