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
from benchmarks.common.networks import hidden_layers, train_classifier
from benchmarks.common.pictures import add_pictures_argument, save_picture, side_by_side
from lch_lens import Span, geometry

CHECKED_STEPS = (0, 100, 500, 3000)
"""The steps of training at which centroids are taken. The last one ends the training."""
AWAY_FROM_CORNERS = slice(10, 90)
"""Of an edge's 100 points, those near which centroids are taken."""


def add_arguments(parser):
    parser.add_argument("--seeds", type=int, default=3)
    add_pictures_argument(parser)


def edges_of(shape):
    """Return 100 points along each edge of a shape, anticlockwise, as complex numbers: `[edge, point]`."""
    along = np.linspace(0, 1, 100, endpoint=False)
    if shape == "Reuleaux":
        corners = 0.85 * np.exp(2j * np.pi * (np.arange(3) / 3 + 0.25))
        along = np.exp(1j * np.pi / 3 * along)  # Each edge is an arc of 60 degrees about the opposite corner.
    elif shape == "bowtie":
        corners = np.array([0.8 - 0.6j, 0.8 + 0.6j, 0.12j, -0.8 + 0.6j, -0.8 - 0.6j, -0.12j])
    else:
        corners = np.exp(2j * np.pi * (np.arange(10) / 10 + 0.25)) * np.tile([0.9, 0.36], 5)
    to_next_corner = np.roll(corners, -1) - corners
    return corners[:, None] + to_next_corner[:, None] * along


def as_coordinates(points):
    """Return an array of complex numbers as a `[point, 2]` tensor."""
    return torch.view_as_real(torch.from_numpy(points.flatten())).float()


def flatness_and_cosine(centroids, edges):
    """Return the mean flatness of an edge's centroids, and their mean cosine with its inward normal."""
    centroids_by_edge = centroids.unflatten(0, (len(edges), -1))
    flatness = np.mean([geometry.flatness(edge_centroids) for edge_centroids in centroids_by_edge])
    normals = as_coordinates(1j * np.gradient(edges, axis=1)[:, AWAY_FROM_CORNERS])
    return flatness, torch.cosine_similarity(centroids, normals).mean().item()


def train_on_shape(activation, seed, points, is_inside, near_edges):
    """Return a network trained to tell inside from outside, and its centroids at `near_edges` by checked step."""
    torch.manual_seed(seed)
    net = nn.Sequential(*hidden_layers((2, 64, 64), activation), nn.Linear(64, 1))
    history = {}

    def record(step):
        if step in CHECKED_STEPS:
            history[step] = lch.compute_centroids(net, near_edges, Span())

    # One logit, against zero. Two trained logits would mirror each other, and their sum would learn nothing.
    padded = nn.Sequential(net, nn.ZeroPad1d((1, 0)))
    steps = CHECKED_STEPS[-1]
    train_classifier(padded, points, is_inside, steps=steps, batch_size=256, seed=seed, lr=3e-3, on_step=record)
    return net, history


def top_neuron_scores(net, points, outline):
    """Return the median of a point's highest score in the second layer, near the outline and elsewhere."""
    result = lch.neuron_attribution(net, points, [2], Span(), radius=0, keep="example", method="exact", progress=False)
    highest = result.kept(2).max(axis=1)
    distances = torch.cdist(points, outline).amin(dim=1).numpy()
    is_at_edge = distances[highest.index] < 0.05
    return {"score at the edge": highest[is_at_edge].median(), "score elsewhere": highest[~is_at_edge].median()}


def save_panels(path, net, history, view, edge_numbers):
    """Draw a network's region boundaries, its centroids before and after training, and their t-SNE `view`."""
    regions = lch.plots.regions(geometry.relu_regions(net, grid=200))
    regions.data = regions.data[-1:]
    panels = {
        "third layer's boundaries": regions,
        "centroids before training": lch.plots.cloud(history[0], edge_numbers),
        "centroids after": lch.plots.cloud(history[CHECKED_STEPS[-1]], edge_numbers),
        "t-SNE of the second layer's": lch.plots.cloud(view, edge_numbers),
    }
    save_picture(side_by_side(panels), path, width=1200, height=330)


def run(args):
    """Train a network for each shape, activation and seed, and print how its centroids follow the shape's edges."""
    from skimage.measure import points_in_poly

    points = torch.from_numpy(np.random.default_rng(0).uniform(-1, 1, (20_000, 2))).float()
    rows = []
    for shape, activation, seed in product(("star", "bowtie", "Reuleaux"), (nn.ReLU, nn.GELU), range(args.seeds)):
        edges = edges_of(shape)
        outline = as_coordinates(edges)
        is_inside = torch.from_numpy(points_in_poly(points.numpy(), outline.numpy())).long()
        on_edges = as_coordinates(edges[:, AWAY_FROM_CORNERS])
        near_edges = on_edges + 0.02 * torch.randn(on_edges.shape, generator=torch.Generator().manual_seed(0))
        edge_numbers = np.arange(len(edges)).repeat(len(on_edges) // len(edges))
        net, history = train_on_shape(activation, seed, points, is_inside, near_edges)
        row = {"shape": shape, "activation": activation.__name__}
        row["accuracy"] = ((net(points)[:, 0] > 0) == is_inside).float().mean().item()
        for step, centroids in history.items():
            row[f"flatness {step}"], row[f"normal {step}"] = flatness_and_cosine(centroids, edges)

        centroids_of = geometry.soft_centroids if activation is nn.ReLU else lch.compute_centroids
        view = geometry.embed(centroids_of(net, near_edges, Span("2", "3")), "tsne", seed=seed)
        row["t-SNE edge accuracy"] = cross_val_score(KNeighborsClassifier(), view, edge_numbers).mean()
        rows.append(row | top_neuron_scores(net, points[:4000], outline))
        if args.pictures and (shape, activation, seed) == ("star", nn.ReLU, 0):
            save_panels(args.pictures / "star.png", net, history, view, edge_numbers)
    show(f"Over {args.seeds} seeds", pd.DataFrame(rows).groupby(["shape", "activation"], sort=False).mean().T)
