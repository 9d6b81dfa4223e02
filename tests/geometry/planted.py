"""A hand-made tail that reads a linear, a radial and an XOR feature from its input, and has no idea of a fourth."""

from functools import cache

import pandas as pd
import torch
from torch import nn

from tests import zoo

NAMES = ["linear", "radial", "xor", "absent"]
WIDTH = 8


def network():
    """`0` is the identity but for a dead last unit. From `1` on is the tail."""
    angles = torch.arange(12) * torch.pi / 6
    rows = torch.zeros(19, WIDTH)
    rows[:2, 0] = torch.tensor([1.0, -1])
    rows[2:14, 1:3] = torch.stack([angles.cos(), angles.sin()], dim=1)
    rows[14:18, 3:5] = torch.tensor([[1.0, 1], [-1, -1], [1, -1], [-1, 1]])
    out = torch.zeros(4, 19)
    out[0, :2], out[1, 2:14], out[2, 14:18] = torch.tensor([1.0, -1]), -torch.pi / 12, torch.tensor([1.0, 1, -1, -1])
    net = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 19), nn.ReLU(), nn.Linear(19, 4))
    first = torch.eye(WIDTH) * (torch.arange(WIDTH) < WIDTH - 1)
    biases = (torch.zeros(WIDTH), torch.zeros(19), torch.tensor([0, 1.18, 0, 0.5]))
    for layer, weight, bias in zip((net[0], net[1], net[3]), (first, rows, out), biases, strict=True):
        layer.weight.data, layer.bias.data = weight, bias
    return net.eval()


@cache
def data(count, seed):
    x = zoo.noise(count, WIDTH, seed=seed)
    labels = [x[:, 0] > 0, x[:, 1:3].norm(dim=1) < 1.18, x[:, 3] * x[:, 4] > 0, x[:, -1] > 0]
    return x, pd.DataFrame({name: label.numpy() for name, label in zip(NAMES, labels, strict=True)})
