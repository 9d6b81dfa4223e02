"""The small networks that benchmarks train for themselves."""

import torch
from torch import nn


def fit(net, x, y, *, steps, batch_size, seed, lr=1e-3, each=lambda step: None):
    """Train a classifier with Adam. `each` is called before every step, and at the end."""
    optimizer, generator = torch.optim.Adam(net.parameters(), lr), torch.Generator().manual_seed(seed)
    for step in range(steps):
        each(step)
        rows = torch.randint(len(x), (batch_size,), generator=generator)
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(x[rows]), y[rows]).backward()
        optimizer.step()
    each(steps)
    return net


def conv_net(channels, seed):
    """Return a classifier of 28 by 28 images: `0` is its convolutional part, and `1` its head."""
    torch.manual_seed(seed)
    stages = [[nn.Conv2d(a, b, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)] for a, b in ((channels, 16), (16, 32))]
    head = nn.Sequential(nn.Linear(32 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10))
    return nn.Sequential(nn.Sequential(*stages[0], *stages[1], nn.Flatten()), head)
