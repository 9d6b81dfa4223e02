import numpy as np
import pytest
import torch
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.neighbors import NearestCentroid
from sklearn.utils.estimator_checks import parametrize_with_checks

import lch_lens as lch
from lch_lens.probes import MassMeanProbe, logistic_probe, metrics, quadratic_probe
from tests import zoo

RANDOM = np.random.default_rng(0)
Y = np.arange(400) % 2
X = RANDOM.normal(size=(400, 5)) @ RANDOM.normal(size=(5, 5)) + np.outer(Y, [1, 0, 0, 0, 0]) + 7


@parametrize_with_checks([MassMeanProbe(), MassMeanProbe(covariance=True)])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_the_plain_probe_is_the_nearest_mean():
    probe = MassMeanProbe().fit(X[:301], Y[:301])
    assert probe.coef_[0] == pytest.approx(X[1:301:2].mean(0) - X[:301:2].mean(0))
    assert (probe.predict(X) == NearestCentroid().fit(X[:301], Y[:301]).predict(X)).all()


def test_the_corrected_probe_is_fishers_discriminant():
    expected = LinearDiscriminantAnalysis(solver="lsqr").fit(X, Y).decision_function(X)
    assert MassMeanProbe(covariance=True).fit(X, Y).decision_function(X) == pytest.approx(expected)
    # A column that is the sum of others but for float32's rounding adds nothing.
    singular = np.c_[X, X.sum(axis=1)].astype("float32")
    assert MassMeanProbe(covariance=True).fit(singular, Y).decision_function(singular) == pytest.approx(
        expected, abs=1e-3
    )


@pytest.mark.parametrize("make", [MassMeanProbe, logistic_probe, quadratic_probe])
def test_tensors_of_any_kind(make):
    x = zoo.placed(torch.tensor(X), torch.bfloat16).requires_grad_()
    same = x.detach().double().cpu().numpy()
    assert make().fit(x, torch.tensor(Y)).decision_function(x) == pytest.approx(
        make().fit(same, Y).decision_function(same)
    )


def test_only_the_quadratic_probe_finds_a_disc():
    x = RANDOM.normal(size=(600, 2))
    y = np.hypot(*x.T) < 1.18
    assert quadratic_probe().fit(x[:400], y[:400]).score(x[400:], y[400:]) > 0.95
    assert logistic_probe().fit(x[:400], y[:400]).score(x[400:], y[400:]) < 0.65
    with pytest.raises(lch.CentroidError, match="at most 128"):
        quadratic_probe().fit(np.zeros((4, 129)), Y[:4])


@pytest.mark.parametrize(
    "labels", [[0, 0, 1, 1], [False, False, True, True], ["FALSE", "false", "True", 1], list("nnyY")]
)
def test_metrics_by_hand(labels):
    expected = {"auc": 0.75, "accuracy": 0.75, "margin_gap": 3.0, "overlap": 0.25}
    assert metrics([-3, 2, 1, 4], labels) == expected


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([1, 1, 1], "only one class"),
        ([0, 1, 2], "3 classes"),
        ([0, np.nan, 1], "example 1 .* missing"),
        ([0, 1], "2 labels"),
    ],
)
def test_bad_labels(labels, message):
    with pytest.raises(lch.DataError, match=message):
        metrics([1, 2, 3], labels)
