import json
import shutil
from unittest import mock

import pytest
from sae_lens import SAE

import lch_lens as lch
from tests.settings import FIXTURES


def test_a_wrong_device_is_not_called_damage():
    with pytest.raises(RuntimeError, match="abacus"):
        lch.sae.load(FIXTURES / "sae-2", device="abacus")


def test_running_out_of_memory_is_not_called_damage(monkeypatch):
    error = RuntimeError("DefaultCPUAllocator: can't allocate memory")
    monkeypatch.setattr(SAE, "load_from_disk", mock.Mock(side_effect=error))
    with pytest.raises(RuntimeError, match="allocate"):
        lch.sae.load(FIXTURES / "sae-2")


def test_a_config_that_does_not_fit_the_weights_is_damage(tmp_path):
    config_path = shutil.copytree(FIXTURES / "sae-2", tmp_path / "sae") / "cfg.json"
    config = json.loads(config_path.read_bytes())
    config["d_sae"] += 1
    config_path.write_text(json.dumps(config))
    with pytest.raises(lch.DataError, match="damaged"):
        lch.sae.load(tmp_path / "sae")
