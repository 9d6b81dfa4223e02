from functools import cache

import numpy as np
import pytest
import torch
from scipy.spatial.distance import mahalanobis, pdist

import lch_lens as lch
from lch_lens import geometry
from tests import oracle, zoo
from tests.browser import assert_fits_the_screen, opened
from tests.geometry import planted
from tests.sae import corpus
from tests.settings import assert_close

VERDICTS = {"linear": "linear", "radial": "nonlinear", "xor": "nonlinear", "absent": "absent"}
TRAIN, TEST = planted.data(1200, 1), planted.data(600, 2)


def net():
    return zoo.placed(planted.network(), torch.float32)


@cache
def report():
    return geometry.find_nonlinear_features(net(), "1", *TRAIN, TEST)


def test_the_planted_features():
    table = report().table
    assert table["verdict"].to_dict() == VERDICTS
    assert table["consistency"][["linear", "radial", "xor"]].tolist() == pytest.approx([1, 0, 0], abs=0.02)
    assert table["radius_auc"]["radial"] > 0.99 > 0.6 > table["radius_auc"]["xor"]
    assert table["quadratic_auc"][["radial", "xor"]].min() > 0.99
    assert table["zero_gradients"].tolist() == [0, 0, 0, 600]
    notes = "\n".join(report().notes)
    for part in (
        "1 of the layer's 8 units are dead",
        "absent: Its gradients are zero",
        "linear: Its gradients vary along 0",
    ):
        assert part in notes


@pytest.mark.parametrize("seed", range(3))
def test_a_random_split_of_arrays_at_any_scale(seed):
    model, (x, labels) = net(), TRAIN
    model[0].weight.data *= 1e-3**seed
    model[1].weight.data /= 1e-3**seed
    found = geometry.find_nonlinear_features(
        model, "1", x.numpy(), labels.to_numpy(), logits=planted.NAMES, seed=seed, steps=2
    )
    assert found.table["verdict"].to_dict() == VERDICTS


def test_steering_against_the_model_itself():
    model, h, test = planted.network(), *(planted.network()[0](x).detach() for x, _ in (TRAIN, TEST))
    for index, name in enumerate(planted.NAMES):
        y = torch.tensor(TRAIN[1][name].to_numpy())
        direction = torch.nn.functional.normalize(h[y].mean(0) - h[~y].mean(0), dim=0)
        curve = torch.stack(
            [model[1:](test + alpha * direction).mean(0) for alpha in torch.linspace(-5, 5, 50)]
        ).detach()
        assert report().steering.curves[name].to_numpy() == pytest.approx(curve.numpy(), abs=1e-4)
        change, row = curve[-1] - curve[0], report().table.loc[name]
        assert row["target_delta"] == pytest.approx(float(change[index]), abs=1e-4)
        assert row["off_target_delta"] == pytest.approx(np.delete(change.abs().numpy(), index).max(), abs=1e-4)
    assert report().table["monotonicity"]["linear"] == 1


def test_the_landscape_of_a_line_a_ring_and_a_cross():
    """Each time, the activations vary most in the two units that the feature reads."""
    for name, units, components, regions in (("linear", [0, 5], 1, 2), ("radial", [1, 2], 1, 2), ("xor", [3, 4], 2, 2)):
        x = 0.01 * TEST[0]
        x[:, units] = TEST[0][:, units] * torch.tensor([1.3, 1])
        found = geometry.score_landscape(geometry.Tail(net(), "1", x, planted.NAMES), grid=60)
        assert found.table["components"][name] == components
        assert found.table["regions"][name] in ((regions,) if name != "xor" else (2, 3, 4))
        signs = found.scores[name] > 0
        crossings = (signs[1:] != signs[:-1]).sum() + (signs[:, 1:] != signs[:, :-1]).sum()
        assert found.table["segments"][name] == crossings - components * (name != "radial")
        if name == "radial":
            assert np.hypot(*found.contours[name][0].T) == pytest.approx(1.18, abs=0.12)


def test_consistency_against_all_pairs():
    rows = zoo.noise(50, 7) + 0.5
    expected = 1 - pdist(rows.double(), "cosine").mean()
    assert geometry.gradient_consistency(zoo.placed(rows, torch.float32)) == pytest.approx(expected)
    with pytest.warns(UserWarning, match="2 of 52 rows are zero"):
        assert geometry.gradient_consistency(torch.cat([rows, torch.zeros(2, 7)])) == pytest.approx(expected)
    assert geometry.gradient_consistency(torch.ones(10**6, 2)) == pytest.approx(1)
    for bad in (torch.zeros(3, 2), rows[:1], rows[0], rows / 0):
        with pytest.raises(lch.CentroidError):
            geometry.gradient_consistency(bad)


def test_gradient_radii_of_a_point_and_a_circle():
    angles = torch.arange(100) * torch.pi / 50
    circle = torch.stack([angles.cos(), angles.sin(), 0 * angles], dim=1)
    table = geometry.gradient_pca({"point": circle[:1].expand(5, 3), "circle": 3 * circle}).table
    assert table[["mean_radius", "radius_95"]].to_numpy() == pytest.approx(np.array([[0, 0], [1, 1]]), abs=1e-6)


def test_basin_scores():
    z, test, y = zoo.noise(80, 3).double().numpy(), zoo.noise(9, 3, seed=2).double().numpy(), np.arange(80) % 2
    inside = z[y == 1, :2]
    inverse = np.linalg.inv(np.cov(inside.T) + 1e-4 * np.eye(2))
    expected = [-mahalanobis(point[:2], inside.mean(0), inverse) for point in test]
    assert geometry.basin_scores(z, y, test)["mahalanobis"].tolist() == pytest.approx(expected)
    with pytest.warns(UserWarning, match="singular"):
        assert np.isfinite(geometry.basin_scores(z[:, [0, 0, 1]], y, test)).all(axis=None)


@pytest.mark.parametrize(
    ("host", "layer"),
    [
        ("bridge", "blocks.1.hook_resid_pre"),
        ("processed bridge", "blocks.1.hook_resid_pre"),
        ("hooked", "blocks.1.hook_resid_pre"),
    ],
)
def test_a_transformers_tail(host, layer):
    model, numbers = zoo.shared(host), [zoo.VOCAB.index(token) for token in ("Ġan", "Ġa")]
    tail, push = (
        geometry.Tail(model, layer, zoo.PROMPTS, {"an": (" an", " a")}, batch_size=2),
        zoo.noise(3, zoo.D_MODEL),
    )
    logits, gradients = [], []
    for prompt, row in zip(zoo.PROMPTS, push, strict=True):
        tokens = model.to_tokens(prompt)
        for shift, found in (
            (0, gradients),
            (row * (torch.arange(tokens.shape[1]) == tokens.shape[1] - 1)[:, None], logits),
        ):
            start, end = oracle.trace(oracle.model("gpt2"), tokens, "transformer.h.1", "", shift=shift)
            difference = end[0, -1, numbers[0]] - end[0, -1, numbers[1]]
            found.append(difference[None] if found is logits else torch.autograd.grad(difference, start)[0][0, -1])
    assert_close(tail.gradients()["an"], torch.stack(gradients))
    assert_close(tail.logits(tail.activations + push), torch.stack(logits))


def test_the_middle_of_a_bridges_block_moves_its_skip_connection_too():
    texts, logits = zoo.PROMPTS[:1], {"a": " a"}
    tail = geometry.Tail(zoo.shared("lens", "gpt2", torch.float32), "blocks.2.hook_resid_mid", texts, logits)
    plain, points = zoo.plain("gpt2"), zoo.noise(4, zoo.D_MODEL)
    last = plain.transformer.h[2]
    expected = plain.lm_head(plain.transformer.ln_f(points + last.mlp(last.ln_2(points))))[:, [zoo.VOCAB.index("Ġa")]]
    assert_close(tail.logits_at(points), expected, torch.float32)


def test_the_one_call_on_a_transformer():
    """Whether the last word is short is plain from its embedding. A coin's toss is nowhere."""
    texts = corpus.texts(400)
    labels = {
        "short": [len(text.split()[-1]) < 3 for text in texts],
        "coin": np.random.default_rng(1).random(400) < 0.5,
    }
    found = geometry.find_nonlinear_features(
        zoo.shared("lens"),
        "blocks.0.hook_resid_pre",
        texts,
        labels,
        logits={"coin": " cat", "short": (" a", " the")},
        batch_size=200,
    )
    assert found.table["verdict"].to_dict() == {"coin": "absent", "short": "linear"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"labels": TRAIN[1][:-1]}, "1200 inputs, and 1199 labels"),
        ({"labels": TRAIN[1].assign(xor=True)}, "'xor' have only one class"),
        ({"labels": TRAIN[1].assign(xor=np.arange(1200) < 30)}, "too few"),
        ({"labels": TRAIN[1][["xor"]]}, "4 outputs"),
        ({"logits": {"xor": 9}}, "this model's 4"),
        ({"layer": "7"}, "nearest names"),
    ],
)
def test_mistakes(change, message):
    with pytest.raises(lch.CentroidError, match=message):
        geometry.find_nonlinear_features(net(), **{"layer": "1", "input": TRAIN[0], "labels": TRAIN[1]} | change)


@pytest.mark.slow
def test_the_page_in_a_browser(tmp_path):
    renamed = TRAIN[1].rename(columns={"radial": "<b>$a$</script>"})
    lch.plots.write_feature_page(
        tmp_path / "a.html", geometry.find_nonlinear_features(net(), "1", TRAIN[0], renamed, steps=5)
    )
    with opened(tmp_path / "a.html", 390) as page:
        assert page.locator("table").first.locator("tbody tr").nth(1).inner_text().split()[:2] == [
            "<b>$a$</script>",
            "nonlinear",
        ]
        assert "<b>$a$</script>" in page.locator(".key").all_text_contents()
        assert page.locator("b").count() == 0
        basin = page.locator(".turns").first
        basin.locator("svg").hover(force=True)
        assert_fits_the_screen(page)
        views = [basin.inner_html()]
        page.mouse.down()
        page.mouse.move(300, 400, steps=2)
        views.append(basin.inner_html())
        page.get_by_label("Turn").first.press("ArrowLeft")
        assert len({*views, basin.inner_html()}) == 3


def test_labels_in_another_order_than_the_outputs():
    shuffled = TRAIN[1][["xor", "linear", "radial", "absent"]]
    with pytest.warns(UserWarning, match="'xor' fits the logit of 'radial'"):
        geometry.find_nonlinear_features(net(), "1", TRAIN[0], shuffled, steps=2)
    found = geometry.find_nonlinear_features(net(), "1", TRAIN[0], shuffled, logits=planted.NAMES, steps=2)
    assert found.table["verdict"].to_dict() == VERDICTS
