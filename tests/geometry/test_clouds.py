import copy

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist, pdist
from sklearn.metrics import silhouette_score
from torch import nn

import lch_lens as lch
from lch_lens import Span, geometry
from lch_lens.attribution.sampling import Ball
from lch_lens.data.distributed import Processes
from tests import oracle, zoo
from tests.settings import assert_close, assert_differs


def placed(thing):
    return zoo.placed(thing, torch.float32)


def test_flatness_and_dimension_of_known_variances():
    """Two points on each of three axes, turned and moved: the variances are as 9, 4 and 1."""
    turn = torch.linalg.qr(zoo.noise(9, 3).double())[0]
    points = torch.cat([torch.diag(torch.tensor([3.0, 2, 1])) * sign for sign in (1, -1)]).double() @ turn.T + 5
    assert [geometry.flatness(points, dims) for dims in (1, 2, 3)] == pytest.approx([9 / 14, 13 / 14, 1])
    assert geometry.effective_dimension(points) == pytest.approx(14**2 / (81 + 16 + 1))
    assert pdist(geometry.embed(points, dims=3)) == pytest.approx(pdist(points))
    assert (geometry.flatness(torch.ones(4, 3)), geometry.effective_dimension(torch.ones(4, 3))) == (1, 0)


def test_tsne_keeps_clusters_apart():
    labels = torch.arange(60) % 3
    points = zoo.noise(60, 20) + 9 * torch.eye(20)[labels]
    view = geometry.embed(points, "tsne")
    assert silhouette_score(view, labels) > 0.7
    assert (geometry.embed(points, "tsne") == view).all()
    assert [len(trace.x) for trace in lch.plots.cloud(view, labels).data] == [20] * 3
    with pytest.raises(lch.CentroidError, match="20,000"):
        geometry.embed(torch.zeros(20_001, 2), "tsne")


def test_alignment_against_brute_force():
    a = zoo.noise(80, 6).double()
    b = a @ zoo.noise(6, 9, seed=2).double() + 3
    near = [cdist(x - x.mean(0), x - x.mean(0), "cosine").argsort(axis=1)[:, 1:6] for x in (a, b)]
    assert geometry.alignment(a, b, k=5) == pytest.approx(
        np.mean([len({*i} & {*j}) / 5 for i, j in zip(*near, strict=True)])
    )
    assert geometry.alignment(a, zoo.noise(80, 6, seed=3), k=5) == pytest.approx(5 / 79, abs=0.04)
    for other, message in ((b[1:], "80 and 79"), (torch.ones(80, 3), "ties")):
        with pytest.raises(lch.CentroidError, match=message):
            geometry.alignment(a, other)


def participation(rows):
    covariance = rows.flatten(1).T.cov()
    return float(covariance.trace() ** 2 / covariance.square().sum())


def test_dimension_along_a_path():
    a, b = zoo.noise(2, 6)
    table = geometry.dimension_along_path(placed(zoo.relu_net()), a, b, Span("2", "4"), steps=3, radius=3, n_samples=40)
    for t, centroids, activations in table.to_numpy():
        points = (1 - t) * a + t * b + Ball(3, 40, 0).offsets(6, torch.device("cpu"))
        start, end = oracle.trace(oracle.in_float64(zoo.relu_net()), points, "2", "4")
        assert centroids == pytest.approx(participation(torch.autograd.grad(end.sum(), start)[0]), rel=1e-3)
        assert activations == pytest.approx(participation(end.detach()), rel=1e-3)
    assert len(lch.plots.path_dimensions({"a to b": table}).data) == 2


def test_a_path_between_texts_ends_at_the_last():
    model, options = zoo.shared("lens", "gpt2", torch.float32), {"span": Span.mlp(1), "steps": 2, "n_samples": 20}
    there, back = (
        geometry.dimension_along_path(model, *pair, **options)
        for pair in (("a cat sat", "the dog on"), ("the dog on", "a cat sat"))
    )
    assert there["centroids"].tolist() == pytest.approx(back["centroids"].tolist()[::-1], rel=1e-3)
    assert there["centroids"][0] != pytest.approx(there["centroids"][1], rel=1e-2)
    with pytest.raises(lch.CentroidError, match="shapes"):
        geometry.dimension_along_path(model, "a cat", "a cat sat")


@pytest.mark.parametrize("seed", range(3))
def test_one_relu_layer_is_a_power_diagram(seed):
    """Each input is nearest, in the Laguerre distance, to the centroid of its own pattern of active neurons."""
    layer, x = zoo.randomised(nn.Sequential(nn.Linear(2, 7), nn.ReLU()), seed), 2 * zoo.noise(300, 2)
    found = geometry.power_diagram(placed(copy.deepcopy(layer)), placed(x), batch_size=64)
    centroids, radii, patterns = found.centroids.cpu(), found.radii.cpu(), layer[0](x) > 0
    nearest = (torch.cdist(x.double(), centroids.double()).square() - radii).argmin(dim=1)
    assert torch.equal(patterns[nearest], patterns)
    assert torch.equal(found.inside.cpu(), ((layer[0](centroids) > 0) == patterns).all(dim=1))
    assert 0 < found.inside.sum() < 300


def test_an_mlps_radii_are_for_each_real_token():
    model, rows = zoo.shared("lens", "gpt2", torch.float32), []
    for prompt in zoo.PROMPTS:
        x, end = oracle.trace(oracle.model("gpt2"), model.to_tokens(prompt), *oracle.paths("gpt2", "mlp", 1))
        (mu,) = torch.autograd.grad(end.sum(), x)
        rows.append((mu.square().sum(-1) + 2 * (end.sum(-1) - (mu * x).sum(-1)))[0])
    assert_close(geometry.power_diagram(model, zoo.PROMPTS, Span.mlp(1)).radii, torch.cat(rows), torch.float32)
    with pytest.raises(lch.ProcessedWeightsError):
        geometry.power_diagram(zoo.shared("processed bridge"), zoo.PROMPTS, Span.mlp(1))


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = zoo.relu_net()

    def forward(self, x):
        return self.net[4](torch.relu(self.net[2](self.net[0](x).relu_())))


@pytest.mark.parametrize(
    ("make", "span", "points"),
    [
        (zoo.relu_net, Span(), ("0", "4")),
        (zoo.relu_net, Span.mlp(1), ("2", "4")),
        (lambda: zoo.relu_net(inplace=True), Span(), ("0", "4")),
        (Functional, Span(), ("0", "4")),
    ],
)
def test_softening_is_gelu_and_leaves_no_trace(make, span, points):
    model, x, soft = zoo.placed(make()), zoo.noise(20, 6), oracle.in_float64(zoo.relu_net())
    hard = oracle.gradient(soft, x, *points)
    soft[1] = soft[3] = nn.GELU()
    for _ in range(2):
        assert_close(geometry.soft_centroids(model, zoo.placed(x), span), oracle.gradient(soft, x, *points))
        assert_close(geometry.soft_centroids(model, zoo.placed(x), span, sharpness=1e4), hard)
        assert_close(lch.compute_centroids(model, zoo.placed(x), span), hard)
    assert_differs(oracle.gradient(soft, x, *points), hard)


def test_nothing_to_soften():
    with pytest.raises(lch.CentroidError, match="No ReLU"):
        geometry.soft_centroids(zoo.shared("lens"), "a cat", Span.mlp(1))


def test_three_lines_cut_seven_regions():
    layer = nn.Sequential(nn.Linear(2, 4), nn.ReLU(inplace=True))
    layer[0].weight.data = torch.tensor([[1.0, 0], [0, 1], [1, 1], [0, 0]])
    layer[0].bias.data = torch.tensor([0.01, 0.02, -0.51, 1])
    found = geometry.relu_regions(placed(layer), grid=50)
    assert found.labels.max() + 1 == 7
    assert list(found.boundaries[0]) == [0, 1, 2]
    assert found.boundaries[0][2][0].sum(axis=1) == pytest.approx(0.51, abs=1e-5)
    assert len(lch.plots.regions(found).data) == 2


def test_regions_on_a_slice():
    net, (a, b, c) = zoo.relu_net(), 3 * zoo.noise(3, 6)
    found = geometry.relu_regions(placed(zoo.relu_net()), (0, 1), (-1, 2), plane=[a, b, c], grid=20, batch_size=77)
    points = torch.stack([a + x * (b - a) + y * (c - a) for y in found.y for x in found.x])
    patterns = torch.cat([net[:1](points), net[:3](points)], dim=1) > 0
    labels = found.labels.flatten()
    assert ((labels[:, None] == labels) == (patterns[:, None] == patterns).all(dim=-1).numpy()).all()
    with pytest.raises(lch.CentroidError, match="plane="):
        geometry.relu_regions(net)


ROWS = zoo.noise(200, 6)
LONG_CALLS = {
    "Tail": lambda net, tail, **progress: geometry.Tail(net, "2", ROWS, **progress),
    "Tail.logits": lambda net, tail, **progress: tail.logits(**progress),
    "Tail.logits_at": lambda net, tail, **progress: tail.logits_at(tail.activations, **progress),
    "Tail.gradients": lambda net, tail, **progress: tail.gradients(**progress),
    "score_landscape": lambda net, tail, **progress: geometry.score_landscape(tail, grid=4, **progress),
    "power_diagram": lambda net, tail, **progress: geometry.power_diagram(net, placed(ROWS), **progress),
    "relu_regions": lambda net, tail, **progress: geometry.relu_regions(net, plane=list(ROWS[:3]), grid=4, **progress),
    "find_nonlinear_features": lambda net, tail, **progress: geometry.find_nonlinear_features(
        net, "2", ROWS, ROWS[:, 0] > 0, (ROWS, ROWS[:, 0] > 0), logits={"a": 0}, steps=2, grid=4, **progress
    ),
}


@pytest.mark.parametrize("name", LONG_CALLS)
def test_a_long_call_shows_its_progress_unless_told_not_to(name, monkeypatch, capsys):
    net = placed(zoo.relu_net())
    tail = geometry.Tail(net, "2", ROWS)
    usual_bar = Processes.bar
    monkeypatch.setattr(Processes, "bar", lambda *args, **options: usual_bar(*args, **options | {"delay": 0}))
    LONG_CALLS[name](net, tail)
    assert "100%" in capsys.readouterr().err
    LONG_CALLS[name](net, tail, progress=False)
    assert "%|" not in capsys.readouterr().err


@pytest.mark.parametrize(
    "first_layer", [nn.Conv2d(3, 4, 1), nn.Conv1d(3, 4, 1), nn.BatchNorm1d(5), nn.LayerNorm(5), nn.Embedding(5, 3)]
)
def test_a_model_that_takes_other_inputs_is_asked_for_a_plane(first_layer):
    with pytest.raises(lch.CentroidError, match="plane="):
        geometry.relu_regions(nn.Sequential(first_layer, nn.ReLU()).eval())


@pytest.mark.parametrize("message", ["DefaultCPUAllocator: can't allocate memory", "a fault in the user's hook"])
def test_an_unrelated_error_is_not_blamed_on_the_shape(message):
    def fail(*_):
        raise RuntimeError(message)

    net = nn.Sequential(nn.Linear(2, 4), nn.ReLU()).eval()
    net[0].register_forward_hook(fail)
    with pytest.raises(RuntimeError, match=message):
        geometry.relu_regions(net)
