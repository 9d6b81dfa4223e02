"""The paper's section 3.3 and Appendix C: networks that learn a star, a bowtie and a Reuleaux triangle."""

from itertools import product

import numpy as np
import pandas as pd
import torch
from sklearn.model_selection import cross_val_score
from sklearn.neighbors import KNeighborsClassifier
from torch import nn

import lch_lens as lch
from benchmarks.common.measure import show
from benchmarks.common.networks import fit
from benchmarks.common.pictures import add_pictures, save_picture, side_by_side
from lch_lens import Span, geometry

CHECKED = (0, 100, 500, 3000)


def add_arguments(parser):
    parser.add_argument("--seeds", type=int, default=3)
    add_pictures(parser)


def edges_of(shape):
    """Return 100 points along each edge, as complex numbers, `[edge, point]`."""
    t, turns = np.linspace(0, 1, 100, endpoint=False), np.exp(2j * np.pi * (np.arange(10) / 10 + 0.25))
    if shape == "Reuleaux":  # Each edge is an arc about the opposite corner.
        corners = 0.85 * np.exp(2j * np.pi * (np.arange(3) / 3 + 0.25))
        return corners[:, None] + (np.roll(corners, -1) - corners)[:, None] * np.exp(1j * np.pi / 3 * t)
    corners = turns * np.tile([0.9, 0.36], 5)
    if shape == "bowtie":
        corners = np.array([0.8 - 0.6j, 0.8 + 0.6j, 0.12j, -0.8 + 0.6j, -0.8 - 0.6j, -0.12j])
    return corners[:, None] + (np.roll(corners, -1) - corners)[:, None] * t


def as_tensor(points):
    return torch.view_as_real(torch.from_numpy(points.flatten())).float()


def lined_up(centroids, edges):
    """Return the mean flatness of an edge's centroids, and their mean cosine with its inward normal."""
    flatness = np.mean([geometry.flatness(own) for own in centroids.unflatten(0, (len(edges), -1))])
    normals = as_tensor(1j * np.gradient(edges, axis=1)[:, 10:90])
    return flatness, torch.cosine_similarity(centroids, normals).mean().item()


def trained(activation, seed, x, y, near):
    torch.manual_seed(seed)
    hidden = [part for width in (2, 64, 64) for part in (nn.Linear(width, 64), activation())]
    net, history = nn.Sequential(*hidden, nn.Linear(64, 1)), {}

    def check(step):
        if step in CHECKED:
            history[step] = lch.compute_centroids(net, near, Span())

    # One logit, against zero. Two trained logits would mirror each other, and their sum would learn nothing.
    fit(
        nn.Sequential(net, nn.ZeroPad1d((1, 0))),
        x,
        y,
        steps=CHECKED[-1],
        batch_size=256,
        seed=seed,
        lr=3e-3,
        each=check,
    )
    return net, history


def run(args):
    from skimage.measure import points_in_poly

    random, rows = np.random.default_rng(0), []
    x = torch.from_numpy(random.uniform(-1, 1, (20_000, 2))).float()
    for shape, activation, seed in product(("star", "bowtie", "Reuleaux"), (nn.ReLU, nn.GELU), range(args.seeds)):
        edges = edges_of(shape)
        outline, y = as_tensor(edges), torch.from_numpy(points_in_poly(x.numpy(), as_tensor(edges).numpy())).long()
        near = as_tensor(edges[:, 10:90]) + 0.02 * torch.randn(
            80 * len(edges), 2, generator=torch.Generator().manual_seed(0)
        )
        owners = np.arange(len(edges)).repeat(80)
        net, history = trained(activation, seed, x, y, near)
        row = {"accuracy": ((net(x)[:, 0] > 0) == y).float().mean().item()}
        for step, centroids in history.items():
            row[f"flatness {step}"], row[f"normal {step}"] = lined_up(centroids, edges)

        centroids_of = geometry.soft_centroids if activation is nn.ReLU else lch.compute_centroids
        view = geometry.embed(centroids_of(net, near, Span("2", "3")), "tsne", seed=seed)
        row["t-SNE edge accuracy"] = cross_val_score(KNeighborsClassifier(), view, owners).mean()
        scores = lch.neuron_attribution(
            net, x[:4000], [2], Span(), radius=0, keep="example", method="exact", progress=False
        )
        highest, is_near = scores.kept(2).max(axis=1), torch.cdist(x[:4000], outline).amin(dim=1).numpy() < 0.05
        at_edge = is_near[highest.index]
        row["score at the edge"], row["score elsewhere"] = highest[at_edge].median(), highest[~at_edge].median()
        rows.append({"shape": shape, "activation": activation.__name__, **row})
        if args.pictures and (shape, activation, seed) == ("star", nn.ReLU, 0):
            draw(args.pictures / "star.png", net, history, view, owners)
    show(f"Over {args.seeds} seeds", pd.DataFrame(rows).groupby(["shape", "activation"], sort=False).mean().T)


def draw(path, net, history, view, owners):
    regions = lch.plots.regions(geometry.relu_regions(net, grid=200))
    regions.data = regions.data[-1:]
    panels = {
        "third layer's boundaries": regions,
        "centroids before training": lch.plots.cloud(history[0], owners),
        "centroids after": lch.plots.cloud(history[CHECKED[-1]], owners),
        "t-SNE of the second layer's": lch.plots.cloud(view, owners),
    }
    save_picture(side_by_side(panels), path, width=1200, height=330)
