import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import spearmanr

import lch_lens as lch
from lch_lens import Span
from lch_lens.cli import main
from lch_lens.saliency.random_weights import with_random_weights
from tests import zoo
from tests.browser import opened
from tests.saliency.test_local import conv_net
from tests.settings import assert_close, assert_differs

PHOTO = Image.fromarray(np.random.default_rng(0).integers(0, 256, (8, 8, 3), dtype="uint8"))


@pytest.mark.parametrize("host", ["module", "bridge", "hooked", "prisma", "convolutional"])
def test_the_random_copy_keeps_nothing_learned_and_leaves_the_model_alone(host):
    def fresh():
        return zoo.placed(conv_net()) if host == "convolutional" else zoo.load(host)

    input = zoo.placed(zoo.noise(1, 3, 8, 8) if host in ("prisma", "convolutional") else zoo.tokens(1))
    model, other = fresh(), zoo.randomised(fresh(), seed=7)
    if host == "convolutional":
        other[1].running_var += 3
    before, state = lch.local_centroid(model, input), torch.get_rng_state()
    maps = lch.saliency_maps(model, input)
    assert torch.equal(torch.get_rng_state(), state)
    assert_close(maps.centroids[Span()], before[0])
    assert_close(lch.local_centroid(model, input), before)
    assert_differs(maps.random[Span()], before[0])
    assert_close(lch.local_centroid(with_random_weights(other, 0), input)[0], maps.random[Span()])


def test_a_random_model_that_ends_at_a_layer_norm_has_a_map():
    maps = lch.saliency_maps(
        zoo.shared("module", "dinov2", torch.float32), zoo.placed(zoo.noise(1, 3, 8, 8), torch.float32)
    )
    own, random = maps.centroids[Span()], maps.random[Span()]
    (row,) = maps.similarity().itertuples()
    assert row.cosine == pytest.approx(float(torch.cosine_similarity(own.flatten(), random.flatten(), dim=0)), abs=1e-5)
    assert row.rank_correlation == pytest.approx(spearmanr(own.norm(dim=0).flatten(), random.norm(dim=0).flatten())[0])


def test_the_command_on_a_photo(tmp_path, capsys):
    zoo.require_lens(3, 4)
    PHOTO.save(tmp_path / "a.PNG")
    spans = ["--span", "..blocks.0.hook_out", "--span", "..", "--answer", "LABEL_3"]
    assert (
        main(["saliency", zoo.checkpoint("vit"), str(tmp_path / "a.PNG"), "--out", str(tmp_path / "map.png"), *spans])
        == 0
    )
    assert "rank_correlation" in capsys.readouterr().out
    with Image.open(tmp_path / "map.png") as sheet:
        assert sheet.size == (5 * 230 - 6, 2 * 250 - 6)
        photo, strength = (sheet.crop((x, 20, x + 224, 244)).resize((8, 8), Image.Resampling.NEAREST) for x in (0, 920))
    assert photo.tobytes() == PHOTO.tobytes()
    expected = lch.local_centroid(zoo.shared("lens", "vit", torch.float32), PHOTO, answer=3)[0].norm(dim=0)
    assert spearmanr(np.asarray(strength.convert("L")).flatten(), expected.flatten().cpu())[0] > 0.99


def test_the_command_on_a_text(tmp_path, capsys):
    zoo.require_lens(3, 4)
    assert (
        main(
            [
                "saliency",
                zoo.checkpoint("gpt2"),
                "the<b></script>",
                "--answer",
                " cat",
                "--out",
                str(tmp_path / "a.html"),
            ]
        )
        == 0
    )
    assert "'</script>'" in capsys.readouterr().out
    expected = lch.local_centroid(zoo.shared("lens", "gpt2", torch.float32), "the<b></script>", answer=" cat")[0].norm(
        dim=1
    )
    with opened(tmp_path / "a.html") as page:
        tokens = page.locator("p").first.locator("span")
        assert tokens.all_inner_texts() == ["<|endoftext|>", "the", "<b>", "</script>"]
        assert [float(token.get_attribute("title")) for token in tokens.all()] == pytest.approx(
            expected.tolist(), rel=2e-3
        )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["missing.jpg", "--out", "m.png"], "no image"),
        (["a.png"], "--out"),
        (["a.png", "--out", "a.png"], "overwrite"),
        (["a cat", "--out", "m.png"], ".html"),
        (["a.png", "--out", "m.png", "--span", "mlp:1"], "starts at the model's input"),
        (["a cat"], "can't take text"),
    ],
)
def test_a_mistake_is_one_message(words, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    PHOTO.save("a.png")
    assert main(["saliency", zoo.checkpoint("vit"), *words]) == 1
    assert message in capsys.readouterr().err
