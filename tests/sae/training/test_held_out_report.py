"""The figures that `train_sae` puts side by side are of one target, and are those of `evaluate`."""

import numpy as np
import pytest

import lch_lens as lch
from lch_lens import Span
from tests import zoo
from tests.circuits.helpers import model_of

TEXTS = zoo.tokens(16, 8)
HELD_OUT = TEXTS[np.random.default_rng([0]).permutation(16)[:4]]
SMALL = {"d_sae": 16, "k": 4, "training_tokens": 128, "held_out": 0.25, "activations": True}
SPLICED = ["kl", "loss_recovered", "loss_recovered_zero"]


def trained(folder, data, span):
    centroid_sae = lch.train_sae(model_of("module"), data, span, out=folder, **SMALL)
    return centroid_sae, lch.sae.load(folder / "activations", centroid_sae.device)


def report_of(sae):
    return sae.cfg.metadata.lch_lens["held_out"]


def printed_row(printed, name):
    (line,) = (line for line in printed.splitlines() if line.startswith(name))
    return line.removeprefix(name).split()


def test_both_saes_are_judged_by_the_mlps_output(tmp_path, capsys):
    saes = trained(tmp_path, TEXTS, Span.mlp(1))
    for sae in saes:
        report, expected = report_of(sae), lch.sae.evaluate(sae, model_of("module"), HELD_OUT)
        for figure in (*SPLICED, "explained_variance", "l0"):
            assert report[figure] == pytest.approx(getattr(expected, figure), rel=1e-3, abs=1e-4)
        assert report["intervals"]["kl"] == pytest.approx(expected.intervals["kl"], rel=1e-3)
    shown = printed_row(capsys.readouterr().err, "explained variance of the output")
    assert shown == [f"{report_of(sae)['explained_variance']:.3f}" for sae in saes]


def test_figures_of_different_targets_get_rows_of_their_own(tmp_path, capsys):
    with pytest.warns(UserWarning, match="crosses attention"):
        centroid_sae, activation_sae = trained(tmp_path, TEXTS, Span.blocks(1))
    printed = capsys.readouterr().err
    assert [len(printed_row(printed, f"explained variance of the {name}")) for name in ("centroids", "output")] == [
        1,
        1,
    ]
    assert report_of(centroid_sae)["kl"] is None
    assert report_of(activation_sae)["kl"] > 0
    assert "no decoder" in printed


def test_a_store_gives_the_outputs_variance_and_says_why_it_gives_no_kl(tmp_path):
    store = lch.extract(model_of("module"), TEXTS, Span.mlp(1), tmp_path / "store", activations=True, progress=False)
    sae = lch.train_sae(None, store, **SMALL | {"activations": False})
    report = report_of(sae)
    expected = lch.sae.evaluate(sae, model_of("module"), HELD_OUT).explained_variance
    assert report["explained_variance"] == pytest.approx(expected, abs=1e-2)
    assert [report[figure] for figure in SPLICED] == [None] * 3
    assert "lch.sae.evaluate" in report["reason"]
