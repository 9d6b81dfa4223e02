from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from torch import nn

from lch_lens import circuits
from lch_lens.patching import patcher
from tests import zoo
from tests.judge.patching import Patching, examples, last

QUIET = pytest.mark.filterwarnings(
    "ignore:The model doesn't do|The prompts don't align|.* held out|The circuit (is|omits)"
)


def model_of(host="lens", name="gpt2"):
    return zoo.shared(host, name, torch.float32)


def task_and_judge(name, count=3, *, ragged=True, seed=1, shared=(), **options):
    """Return a task of random pairs, and the same one for patching by hand."""
    prompts, others, toward, versus = parts = examples(name, count, ragged=ragged, seed=seed, shared=shared)

    def metric(logits, example):
        return last(logits)[toward[example]] - last(logits)[versus[example]]

    return circuits.Task(*parts), Patching(name, prompts, others, metric, **options)


def figures(report):
    return [report.faithfulness, report.error, report.knockout, report.remainder]


def logits_of(output):
    return getattr(output, "logits", output).detach()


@contextmanager
def widths_seen():
    """List how many tokens each patched pass is given. A hook on the model would count as the user's."""
    widths, run = [], patcher.run
    with mock.patch.object(patcher, "run", lambda *args: widths.append(args[1].input.shape[1]) or run(*args)):
        yield widths


def network(reads, writes):
    """Return 40 neurons, of which the first read one input each and write to one logit, and a task on them."""
    net = zoo.randomised(nn.Sequential(nn.Linear(6, 40), nn.ReLU(), nn.Linear(40, 2)))
    with torch.no_grad():
        net[2].weight.mul_(0.001)
        net[0].weight[: len(reads)], net[0].bias[: len(reads)] = torch.eye(6)[reads], 0
        net[2].weight[0, : len(reads)] = torch.tensor(writes)
    x = zoo.noise(80, 6).abs() + 0.5
    return zoo.placed(net, torch.float32), circuits.Task(x, -x, toward=0, versus=1)


def planted():
    """Three neurons carry the answer, two large ones cancel each other, and the others hardly matter."""
    return network([0, 1, 2, 3, 3], [1, 1, 1, 9, -9])
