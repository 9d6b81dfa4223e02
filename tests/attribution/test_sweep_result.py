import csv
import json

import pandas as pd
import pytest
import safetensors.torch
import torch

import lch_lens as lch
from lch_lens.files import checksum, read_tensors
from tests import zoo
from tests.settings import FIXTURES

PROMPT = "the<b>=1+1</script> cat"


@pytest.fixture
def result():
    return lch.neuron_attribution(zoo.shared("lens"), PROMPT, pos=slice(None), keep="position", toward=" an")


def test_top_and_rank_agree_with_the_scores(result):
    everything = torch.stack(list(result.values()))
    top = result.top(5)
    assert top["score"].tolist() == everything.flatten().topk(5).values.tolist()
    assert [float(result[layer][neuron]) for layer, neuron in zip(top.layer, top.neuron, strict=True)] == list(
        top.score
    )
    assert result.rank(-1, int(result[2].argmax())) == 1
    assert result.rank(2, int(result[2].argmin())) == zoo.D_MLP
    assert list(result.top(3, layer=0)["rank"]) == [1, 2, 3]
    with pytest.raises(KeyError, match="wasn't scored"):
        result[3]


def test_a_saved_result_comes_back_whole(result, tmp_path):
    result.save(tmp_path / "sweep.safetensors")
    loaded = lch.Attribution.load(tmp_path / "sweep.safetensors")
    assert loaded.settings == result.settings
    pd.testing.assert_frame_equal(loaded.to_frame(), result.to_frame())
    pd.testing.assert_frame_equal(loaded.kept(1), result.kept(1))


def test_a_file_of_version_1_opens():
    result = lch.Attribution.load(FIXTURES / "attribution-1.safetensors")
    model = zoo.shared("lens", "gpt2", torch.float32)
    fresh = lch.neuron_attribution(model, "a cat", [1], pos=None, keep="position", toward=" an", n_samples=4)
    assert result.settings.tokens == ["<|endoftext|>", "a", " cat"]
    pd.testing.assert_frame_equal(result.to_frame(), fresh.to_frame(), atol=1e-5)
    pd.testing.assert_frame_equal(result.kept(1), fresh.kept(1), atol=1e-5)


def test_other_files_are_refused(result, tmp_path):
    path = tmp_path / "sweep"
    result.save(path)
    whole = path.read_bytes()
    for content, message in (
        (whole[:-9], "damaged"),
        (whole.replace(b'"version":"1"', b'"version":"2"'), "newer"),
        (safetensors.torch.save({"w": torch.ones(1)}), "no sweep"),
        (b"layer,neuron\n", "wasn't written"),
    ):
        path.write_bytes(content)
        with pytest.raises(lch.DataError, match=message):
            lch.Attribution.load(path)


def test_tokens_stay_text_in_a_spreadsheet(result, tmp_path):
    result.to_csv(tmp_path / "sweep.csv")
    with (tmp_path / "sweep.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == zoo.N_LAYERS * zoo.D_MLP
    assert {row["token"] for row in rows} == {"<|endoftext|>", "the", "<b>", "'=1+1", "</script>", " cat"}
    assert float(rows[0]["score"]) == pytest.approx(result.top(1)["score"][0])


def test_the_fingerprint_of_the_prompts_is_stored_beside_the_settings_and_is_checksummed(result, tmp_path):
    path = tmp_path / "sweep"
    result.save(path)
    assert set(read_tensors(path)[1]) == {"format", "version", "settings", "sha256"}

    lch.neuron_attribution(zoo.shared("lens"), ["a cat", "a dog"], [0], toward=[" an", " a"], radius=0).save(path)
    tensors, metadata = read_tensors(path)
    assert "inputs" not in json.loads(metadata["settings"])
    assert metadata["sha256"] == checksum(tensors, metadata["settings"] + metadata["inputs"])
    safetensors.torch.save_file(tensors, path, metadata | {"inputs": "1"})
    with pytest.raises(lch.DataError, match="damaged"):
        lch.Attribution.load(path)


@pytest.mark.parametrize(
    ("extra_tensors", "changes"),
    [({"stray": torch.ones(1)}, {}), ({"1.x": torch.ones(1)}, {}), ({}, {"settings": "{}"}), ({}, {"settings": "[]"})],
)
def test_damage_is_noticed_in_a_file_without_a_checksum(extra_tensors, changes, tmp_path):
    tensors, metadata = read_tensors(FIXTURES / "attribution-1.safetensors")
    metadata.pop("sha256", None)
    safetensors.torch.save_file(tensors | extra_tensors, tmp_path / "sweep", metadata | changes)
    with pytest.raises(lch.DataError, match="damaged"):
        lch.Attribution.load(tmp_path / "sweep")
