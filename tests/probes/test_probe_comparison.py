import re

import pandas as pd
import pytest
import torch
from sklearn.metrics import roc_auc_score

import lch_lens as lch
from lch_lens import Span
from lch_lens.cli import main
from tests import oracle, zoo
from tests.sae import corpus

TRAIN, TEST = corpus.texts(40), corpus.texts(30, seed=1)


def model(name="gpt2"):
    return zoo.shared("lens", name, torch.float32)


def labels(texts, spelling=(0, 1)):
    return [spelling[len(text.split()[-1]) == 3] for text in texts]


def true_rows(texts, layer):
    pairs = [
        oracle.trace(oracle.model("gpt2"), model().to_tokens(text), *oracle.paths("gpt2", "mlp", layer))
        for text in texts
    ]
    centroids = [torch.autograd.grad(end.sum(), start)[0][0, -1] for start, end in pairs]
    return {"centroids": torch.stack(centroids), "activations": torch.stack([end[0, -1].detach() for _, end in pairs])}


@pytest.mark.parametrize("centre_each", [False, True])
def test_against_autograd_and_the_closed_form(centre_each):
    table = lch.probes.compare(
        model(), (TRAIN, labels(TRAIN)), {"other": (TEST, labels(TEST))}, [0, -1], centre_each=centre_each
    )
    assert len(table) == 4
    y, truth = torch.tensor(labels(TRAIN)).bool(), torch.tensor(labels(TEST)).bool()
    for row in table.itertuples():
        x, test = (true_rows(texts, row.layer)[row.kind] for texts in (TRAIN, TEST))
        if centre_each:
            x, test = x - x.mean(0), test - test.mean(0)
        scores = (test - (x[y].mean(0) + x[~y].mean(0)) / 2) @ (x[y].mean(0) - x[~y].mean(0))
        assert (row.test, row.n) == ("other", 30)
        assert row.auc == pytest.approx(roc_auc_score(truth, scores))
        assert row.accuracy == pytest.approx(float(((scores > 0) == truth).double().mean()))
        assert row.margin_gap == pytest.approx(float(scores[truth].mean() - scores[~truth].mean()), rel=1e-3)


def test_any_spelling_and_any_source_give_one_table(tmp_path):
    expected = lch.probes.compare(model(), (TRAIN, labels(TRAIN)), (TEST, labels(TEST)), 1).drop(columns="test")
    for first, second in [((False, True), ("FALSE", "TRUE")), (("no", "yes"), ("No", "Yes"))]:
        pd.DataFrame({"text": TEST, "label": labels(TEST, second)}).to_csv(tmp_path / "b.csv", index=False)
        train = list(zip(TRAIN, labels(TRAIN, first), strict=True))
        store = lch.extract(
            model(), train, Span.mlp(1), tmp_path / "s", tokens="last", activations=True, overwrite=True
        )
        for table in (lch.probes.compare(model(), data, [tmp_path / "b.csv"], 1) for data in (train, store)):
            assert set(table.pop("test")) == {"b"}
            pd.testing.assert_frame_equal(table, expected, atol=1e-4)
    with pytest.raises(lch.CentroidError, match="end_pos"):
        lch.probes.compare(model(), store, tmp_path / "b.csv", end_pos=-1)


@pytest.mark.parametrize("probe", ["covariance", "logistic", "quadratic"])
def test_images_in_class_folders(probe, tmp_path):
    train, test = (corpus.image_folder(tmp_path / name, seed=seed) for seed, name in enumerate("ab"))
    table = lch.probes.compare(model("vit"), train, test, spans=Span.blocks(0, 1), probe=probe, tokens="patches")
    assert (table["auc"] > 0.9).all()


@pytest.mark.parametrize(
    ("train", "test", "message"),
    [
        ((TRAIN, [1] * 40), (TEST, labels(TEST)), "training set have only one class"),
        ((TRAIN, labels(TRAIN)), (TEST, [0] * 30), "'test' have only one class"),
        ((TRAIN, labels(TRAIN)[1:]), (TEST, labels(TEST)), "40 inputs and 39 labels"),
        ((TRAIN, [*labels(TRAIN)[1:], None]), (TEST, labels(TEST)), "example 39 .* missing"),
        (TRAIN, (TEST, labels(TEST)), "label_column"),
        ((TRAIN, labels(TRAIN, "ab")), (TEST, labels(TEST, "bc")), "Label them alike"),
    ],
)
def test_bad_labels_are_met_before_the_model_runs(train, test, message):
    watched = zoo.load("module")
    watched.register_forward_pre_hook(lambda *_: pytest.fail("the model ran"))
    with pytest.raises(lch.DataError, match=message):
        lch.probes.compare(watched, train, test)


def test_the_command(tmp_path, capsys):
    zoo.require_lens(3, 4)
    files = [tmp_path / "a.csv", tmp_path / "=<b>.csv"]
    for file, texts in zip(files, (TRAIN, TEST), strict=True):
        pd.DataFrame({"text": texts, "label": labels(texts)}).to_csv(file, index=False)
    outputs = ["--csv", tmp_path / "out.csv", "--html", tmp_path / "out.html"]
    assert main(["probe", *map(str, [zoo.checkpoint("gpt2"), *files, "--layers", 1, "--centre-each", *outputs])]) == 0
    expected, written = lch.probes.compare(model(), *files, 1, centre_each=True), pd.read_csv(tmp_path / "out.csv")
    assert f"{expected['auc'][0]:.3f}" in capsys.readouterr().out
    assert written["auc"].tolist() == pytest.approx(expected["auc"].tolist())
    assert set(written["test"]) == {"'=<b>"}
    page = (tmp_path / "out.html").read_text("utf-8")
    assert "=&lt;b&gt;" in page
    assert "<b>" not in page
    bars = re.findall(r'([\d.]+)<span class="meter"><span style="left: 0.0%; width: ([\d.]+)%', page)
    by_kind = expected.set_index("kind").loc[["centroids", "activations"]]
    scores = [*by_kind["accuracy"], *by_kind["auc"]]
    assert bars == [(f"{score:.3f}", f"{100 * score:.1f}") for score in scores]
