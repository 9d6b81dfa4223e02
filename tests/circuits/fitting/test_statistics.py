import itertools
import math

import numpy as np
import pytest
import torch
from scipy import stats

import lch_lens as lch
from lch_lens import circuits
from lch_lens.circuits.measuring.ratio_intervals import ratio_of_means
from tests import zoo
from tests.circuits.helpers import QUIET, model_of, network, planted, task_and_judge
from tests.judge.patching import units_in

pytestmark = QUIET


@pytest.mark.parametrize("is_size", [False, True])
@pytest.mark.parametrize("n", [8, 32])
def test_an_interval_holds_the_true_ratio_95_times_in_100(n, is_size):
    random, hits = np.random.default_rng(0), []
    for _ in range(1000):
        gaps = random.gamma(4, size=n)
        misses = np.abs(random.normal(size=n)) * gaps * 0.3 / math.sqrt(2 / math.pi)
        _, low, high = ratio_of_means(torch.tensor(misses), torch.tensor(gaps), np.arange(n), is_nonnegative=is_size)
        hits.append(low < 0.3 < high)
    assert 0.89 < np.mean(hits) < 0.975


def test_a_reports_intervals_are_near_a_bootstraps_and_repeats_do_not_narrow_them():
    (task, judge), circuit = (
        task_and_judge("gpt2", 60),
        circuits.Circuit([("heads", 0, 0), ("heads", 0, 1)], ["heads", "neurons"]),
    )
    report, units = circuit.evaluate(model_of(), task), units_in(circuit.to_frame())
    masks = judge.mask(1), judge.mask(0), judge.mask(0, units), judge.mask(1, units)
    rows = np.random.default_rng(0).integers(60, size=(4000, 60))
    clean, empty, kept, removed = (judge.values(mask).numpy()[rows] for mask in masks)
    gaps = clean - empty
    drawn = {
        "gap": gaps.mean(1),
        "error": abs(kept - clean).sum(1) / abs(gaps).sum(1),
        "remainder": abs(removed - empty).sum(1) / abs(gaps).sum(1),
        "faithfulness": (kept - empty).sum(1) / gaps.sum(1),
        "knockout": (clean - removed).sum(1) / gaps.sum(1),
    }
    repeated = circuit.evaluate(model_of(), task[[*range(60)] * 3]).intervals
    assert report.intervals.keys() == drawn.keys()
    for name, values in drawn.items():
        assert report.intervals[name] == pytest.approx(np.quantile(values, [0.025, 0.975]), abs=0.5 * values.std())
        assert repeated[name] == pytest.approx(report.intervals[name], abs=1e-4)
    assert np.isnan(circuit.evaluate(model_of(), task[0]).intervals["error"]).all()


def test_an_interval_from_two_pairs_is_wide_but_says_something():
    above, below, groups = torch.tensor([0.1, 9.0]), torch.tensor([3.0, 0.5]), np.arange(2)
    assert 10 < ratio_of_means(above, below, groups, is_nonnegative=True).high < 1000
    assert ratio_of_means(above, below, groups)[1:] == (-math.inf, math.inf)


def test_the_curve_and_the_summary_have_the_reports_intervals():
    circuit = circuits.find(*planted(), 2)
    last, (low, high) = circuit.curve.iloc[-1], circuit.report.intervals["error"]
    assert 0 < low < circuit.report.error < high
    assert (last["error_low"], last["error_high"]) == (low, high)
    assert f"({low:.0%} to {high:.0%})" in circuit.summary()


def test_stability_tells_a_needed_unit_from_one_of_many_alike():
    net, task = network([0, 1, 2, 3, 4, 5], [8, 1, 1, 1, 1, 1])
    circuit = circuits.find(net, task[:16], 2, held_out=0)
    table = circuit.stability(net, task[:16], n_resamples=8)
    assert table.drop(columns=["share", "computed_in"]).equals(circuit.to_frame())
    assert (table["index"][0], table["share"][0]) == (0, 1)
    assert table["share"][1] < 1
    assert circuits.Circuit([("neurons", 0, 30)]).stability(net, task, n_resamples=2)["share"].tolist() == [0]
    with pytest.raises(lch.CentroidError, match="several"):
        circuit.stability(net, task[0])


def test_overlap_is_held_against_every_draw_from_the_same_layers():
    first = [("heads", 0, 0), ("heads", 1, 1), ("neurons", 2, 3), ("neurons", 2, 4), ("neurons", 0, 0)]
    second = [("heads", 0, 0), ("heads", 1, 0), ("neurons", 2, 4), ("neurons", 2, 9)]
    a, b = circuits.Circuit(first), circuits.Circuit(second)
    found = circuits.compare(a, b, model_of())
    assert [[unit[:3] for unit in units_in(table)] for table in (found.shared, found.only_b)] == [
        second[::2],
        second[1::2],
    ]
    draws = itertools.product(range(2), range(2), itertools.combinations(range(zoo.D_MLP), 2))
    shared = np.array([(x == 0) + (y == 1) + len({3, 4} & set(z)) for x, y, z in draws])
    assert (found.overlap, found.expected, found.p_value) == pytest.approx((2 / 7, shared.mean(), (shared >= 2).mean()))
    assert math.isnan(circuits.compare(a, b).p_value)
    assert "pass the model" in repr(circuits.compare(a, b))
    assert len(circuits.compare(a, circuits.Circuit([("heads", 0, 0, 1), ("heads", 0, 0, 2)])).shared) == 1


def test_a_found_circuit_knows_how_many_units_there_were():
    circuit = circuits.find(*planted(), 3)
    found = circuits.compare(circuit, circuit.top(2))
    assert found.p_value == pytest.approx(stats.hypergeom.sf(1, 40, 3, 2))
    with pytest.raises(lch.CentroidError, match="don't correspond"):
        circuits.compare(circuit, circuits.find(model_of(), task_and_judge("gpt2")[0], 2))


def test_effects_rank_by_sign():
    found = circuits.effects(*network([0, 1, 2], [2, -9, 1]))
    assert [found.top(1, sign=sign)["index"][0] for sign in (None, "positive", "negative")] == [1, 0, 1]
    assert (found.top(40, sign="negative")["effect"] < 0).all()
