import itertools

import numpy as np
import pytest
import torch
from torch import nn

import lch_lens as lch
from lch_lens import circuits
from lch_lens.circuits.fitting import fitter
from lch_lens.circuits.fitting.goals import GOALS
from lch_lens.circuits.measuring.experiment import Experiment
from lch_lens.engine.edits import Edit
from lch_lens.patching.baselines import Constant
from lch_lens.patching.patcher import Patcher
from lch_lens.tasks.task_data import Scope, task_data
from tests import zoo
from tests.circuits.helpers import QUIET, model_of, network, planted, task_and_judge
from tests.judge.patching import BOTH

pytestmark = QUIET


class Gated(nn.Module):
    """Its logit is neuron 0 times neuron 1, times the larger of neurons 2 and 3, which are copies."""

    def __init__(self):
        super().__init__()
        self.layers = zoo.randomised(nn.Sequential(nn.Linear(3, 12), nn.ReLU(), nn.Linear(12, 12)))
        with torch.no_grad():
            self.layers[0].weight[:4], self.layers[0].bias[:4] = torch.eye(3)[[0, 1, 2, 2]], 0
            self.layers[2].weight[:], self.layers[2].bias[:] = torch.eye(12), 0

    def forward(self, x):
        own = self.layers(x)
        return torch.stack([own[:, 0] * own[:, 1] * own[:, 2:4].amax(dim=1), 0.01 * own[:, 4:].sum(dim=1)], dim=1)


def test_each_goal_gets_its_own_circuit():
    net, x = zoo.placed(Gated().eval(), torch.float32), zoo.noise(48, 3).abs() + 1
    task = circuits.Task(x, -x, 0, 1)
    removing = circuits.find(net, task, goal="remove", error=0.05)
    assert set(removing.to_frame()["index"]) in ({0}, {1})
    assert (removing.goal, removing.report.remainder < 0.05, removing.report.error > 0.9) == ("remove", True, True)
    for goal in ("keep", "both"):
        circuit = circuits.find(net, task, goal=goal, error=0.05)
        assert set(circuit.to_frame()["index"]) in ({0, 1, 2}, {0, 1, 3})
    with pytest.raises(lch.CentroidError, match="'both', 'keep', 'remove'"):
        circuits.find(net, task, goal="delete")


@pytest.mark.parametrize("goal", GOALS)
def test_three_heads_are_among_the_best_four_of_all_twenty_threes(goal, monkeypatch):
    monkeypatch.setattr(fitter, "_DAMAGE_WEIGHT", 0)
    task, judge = task_and_judge("llama", 6, kinds=["heads"], shared=(1, 2, 1, 1, 2, 1))
    heads = [("heads", layer, index) for layer in range(zoo.N_LAYERS) for index in range(2)]

    def loss(error, remainder):
        return error * (goal != "remove") + remainder * (goal != "keep")

    losses = [loss(*judge.report(circuits.Circuit(some).to_frame())[1::2]) for some in itertools.combinations(heads, 3)]
    report = circuits.find(
        model_of("module", "llama"), task, 3, "heads", "counterfactual", goal=goal, held_out=0
    ).report
    assert loss(report.error, report.remainder) <= sorted(losses)[3] + 1e-3 < np.median(losses)


def test_the_controls_are_other_units_and_the_largest_effects():
    net, task = planted()
    with pytest.warns(UserWarning, match=r"omits 2 units of large effect.*neuron 0\.[34] \([+-]1"):
        circuit = circuits.find(net, task, 3)
    by_effect = circuits.Circuit(
        circuits.effects(net, task[[i for i in range(80) if i not in circuit.held_out]]).top(3)
    )
    expected, last = by_effect.evaluate(net, task[circuit.held_out]), circuit.curve.iloc[-1]
    assert [last["top_error"], last["top_remainder"]] == pytest.approx([expected.error, expected.remainder], abs=1e-4)
    assert last["error"] < 0.02 < 0.5 < last["top_error"]


def test_what_makes_a_circuit_doubtful_is_said(recwarn):
    net, task = network([0, 1, 2], [1, 1, 1])
    circuits.find(net, task, 3)
    assert not recwarn
    with pytest.warns(UserWarning, match="Only 4 pairs are held out"):
        circuits.find(net, task[:16], 3)
    with pytest.warns(UserWarning, match="No pair is held out"):
        circuits.find(net, task[0], 3)
    with pytest.warns(UserWarning, match="no better than random"):
        circuits.find(*network([0] * 40, [1] * 40), 5)


def test_what_is_kept_between_steps_changes_nothing(monkeypatch):
    model, task = model_of(), task_and_judge("gpt2", 20, shared=[1] * 20)[0]
    first = circuits.find(model, task, 70, BOTH, by_position=True).to_frame()
    monkeypatch.setattr(fitter, "_BYTES_KEPT", 0)
    assert first.equals(circuits.find(model, task, 70, BOTH, by_position=True).to_frame())


def test_every_unit_and_a_numpy_size():
    net, task = planted()
    with pytest.warns(UserWarning, match="has all 40 units"):
        circuit = circuits.find(net, task, np.int64(40))
    assert (len(circuit), circuit.report.error, circuit.report.remainder) == (40, 0, 0)


def test_a_patcher_takes_units_and_a_baseline_of_a_new_kind():
    """The units are the two halves of a layer, and a removed one is all ones."""
    net, task = planted()
    x = zoo.placed(torch.stack(list(task.to_frame()["prompt"][:3])), torch.float32)

    class Halves:
        def __init__(self, neurons):
            self.anatomy = neurons.anatomy
            self.site = neurons.groups[0].site

        def edits(self, masks, baselines, **options):
            return [Edit(self.site, masks[:, 0].repeat_interleave(20, dim=-1), baselines[0], **options)]

    ones = Constant("ones", [x.new_ones(40)])
    with task_data(net, task[:3], Scope("neurons", None, False, "zero"), "") as data:
        patcher = Patcher(Halves(data.units), ones, Experiment(data, ones).patcher(data.pairs).batch, 1, print)
        metric, gradient = patcher.gradients(x.new_tensor([1, 0]).view(1, 1, 1, 2))
    hidden, weights = net[:2](x).detach(), (net[2].weight[0] - net[2].weight[1]).detach()
    expected = net[2](torch.cat([hidden[:, :20], torch.ones_like(hidden[:, 20:])], dim=1)).detach().cpu()
    assert metric[0] == pytest.approx(expected[:, 0] - expected[:, 1], abs=1e-4)
    assert gradient[0, :, 0].cpu() == pytest.approx(((hidden - 1) * weights).view(3, 2, 20).sum(-1).cpu(), abs=1e-4)


def test_the_effect_column_takes_more_steps_where_the_path_is_steep():
    """One neuron carries the answer, through a tanh that is saturated for most of the path."""
    net, task = network([0], [20])
    net.append(nn.Tanh())
    circuit = circuits.find(net, task[:8], 1, held_out=0)
    x = zoo.placed(torch.stack(list(task.to_frame()["prompt"][:8])), torch.float32)
    with torch.no_grad():
        changes = net(x) - net(-x)
    gap = float((changes[:, 0] - changes[:, 1]).mean())
    assert circuit.to_frame()["effect"][0] == pytest.approx(gap, rel=0.1)
