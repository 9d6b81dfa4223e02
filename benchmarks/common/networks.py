"""The small networks that benchmarks train for themselves."""

import torch
from torch import nn


def train_classifier(net, inputs, labels, *, steps, batch_size, seed, lr=1e-3, on_step=lambda step: None):
    """Train a network with Adam. `on_step` gets the number of steps so far, before every step and at the end."""
    optimizer = torch.optim.Adam(net.parameters(), lr)
    generator = torch.Generator().manual_seed(seed)
    for step in range(steps):
        on_step(step)
        rows = torch.randint(len(inputs), (batch_size,), generator=generator)
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(inputs[rows]), labels[rows]).backward()
        optimizer.step()
    on_step(steps)


def conv_net(channels, seed):
    """Return an untrained classifier of 28 by 28 images. Module "0" is its convolutional part, and "1" its head."""
    torch.manual_seed(seed)
    first_stage = [nn.Conv2d(channels, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    second_stage = [nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    head = nn.Sequential(nn.Linear(32 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10))
    return nn.Sequential(nn.Sequential(*first_stage, *second_stage, nn.Flatten()), head)


def hidden_layers(input_widths, activation):
    """Return a flat list of modules: for each input width, a linear layer of 64 neurons and its activation."""
    modules = []
    for width in input_widths:
        modules += [nn.Linear(width, 64), activation()]
    return modules
