import math

import pytest
import torch

import lch_lens as lch
from lch_lens import Span
from lch_lens.attribution import single_mlp
from lch_lens.attribution.sampling import Ball
from tests import oracle, zoo
from tests.attribution import brute
from tests.settings import assert_close, assert_differs

SOME = [(1, neuron) for neuron in range(0, zoo.D_MLP, 5)]
TOKENS = zoo.tokens(1)


@pytest.mark.parametrize(
    ("host", "name"),
    [
        *(("module", name) for name in brute.NEURONS),
        *((host, name) for host in ("bridge", "hooked", "processed bridge") for name in ("gpt2", "llama", "opt")),
        ("bridge", "vit"),
    ],
)
def test_scores_are_brute_forces(host, name):
    input = zoo.example(name)[:1]
    result = lch.neuron_attribution(zoo.shared(host, name), zoo.placed(input), radius=1, n_samples=3)
    expected = brute.of(name, input, ("mlp", 1), SOME, radius=1, n_samples=3)
    assert list(result) == [0, 1, 2]
    assert_close(brute.picked(result, SOME), expected.mean(dim=0))


def test_a_relu_network():
    x, model = zoo.noise(4, 6), zoo.relu_net(inplace=True)
    sets = [[("4", neuron)] for neuron in range(10)]
    expected = torch.cat([brute.scores(oracle.in_float64(model), row[None], ("2", "4"), sets) for row in x])
    assert_close(lch.neuron_attribution(zoo.placed(model), zoo.placed(x), radius=0)[1], expected.mean(dim=0))


def test_prismas_vit():
    pixels, points = zoo.example("vit")[:1], ("blocks.1.mlp", "blocks.1.mlp")
    result = lch.neuron_attribution(zoo.load("prisma"), zoo.placed(pixels), pos=0, radius=0)
    sets = [[("blocks.1.mlp.hook_post", neuron)] for _, neuron in SOME]
    expected = brute.scores(zoo.hooked_vit(torch.float64).cpu(), pixels, points, sets, pos=0)
    assert_close(brute.picked(result, SOME), expected[0])


def test_the_ball_is_uniform():
    offsets = Ball(2, 20_000, 0).offsets(3, torch.device("cpu"))
    lengths = offsets.norm(dim=1)
    assert lengths.max() <= 2
    assert (lengths < 1).float().mean() == pytest.approx(1 / 8, abs=0.01)
    assert offsets.mean(dim=0).abs().max() < 0.03


def test_the_seed_alone_decides_the_samples(monkeypatch):
    model = zoo.shared("lens")

    def sweep(**options):
        return lch.neuron_attribution(model, zoo.PROMPTS, radius=8, n_samples=5, pos=None, **options)[1]

    state, first = torch.get_rng_state(), sweep()
    assert torch.equal(state, torch.get_rng_state())
    assert not torch.equal(sweep(seed=1), first)
    monkeypatch.setattr(single_mlp, "_SCORES_AT_ONCE", 2 * zoo.D_MLP)
    assert_close(sweep(layers=[-2], batch_size=2), first)


def test_standard_errors():
    model, tokens = zoo.shared("lens"), zoo.tokens(4)
    around = brute.of("gpt2", TOKENS, ("mlp", 1), SOME, radius=4, n_samples=6)
    across = torch.cat([brute.of("gpt2", row[None], ("mlp", 1), SOME) for row in tokens])
    for samples, result in (
        (around, lch.neuron_attribution(model, zoo.placed(TOKENS), radius=4, n_samples=6)),
        (across, lch.neuron_attribution(model, zoo.placed(tokens), radius=0, batch_size=3)),
    ):
        stderr = torch.tensor(result.to_frame(1)["stderr"].to_numpy())[::5]
        assert_close(stderr, samples.std(dim=0) / math.sqrt(len(samples)))
    assert lch.neuron_attribution(model, zoo.placed(TOKENS), radius=0).to_frame()["stderr"].isna().all()


@pytest.mark.parametrize("keep", ["position", "example", "sample"])
def test_kept_scores(keep):
    model, options = zoo.shared("lens"), {"radius": 2, "n_samples": 2}
    result = lch.neuron_attribution(model, zoo.PROMPTS[1:], pos=[1, -1], keep=keep, batch_size=1, **options)
    expected = {}
    for example, prompt in enumerate(zoo.PROMPTS[1:]):
        tokens = model.to_tokens(prompt).cpu()
        for position in (1, tokens.shape[1] - 1):
            for sample, row in enumerate(brute.of("gpt2", tokens, ("mlp", 1), SOME, pos=position, **options)):
                key = {"position": position, "example": example, "sample": (example, position, sample)}[keep]
                expected.setdefault(key, []).append(row)
    kept = result.kept(1)
    assert list(kept.index) == sorted(expected)
    means = torch.stack([torch.stack(expected[key]).mean(dim=0) for key in kept.index])
    assert_close(torch.tensor(kept.to_numpy())[:, ::5], means)


def test_a_hook_on_the_neurons_counts_at_the_point():
    model = zoo.shared("lens")
    whole = lch.neuron_attribution(model, "a cat", [1], radius=0)[1]
    with model.hooks([("blocks.1.mlp.hook_post", lambda post, hook: post * (torch.arange(64).to(post) >= 32))]):
        halved = lch.neuron_attribution(model, "a cat", [1], radius=0)[1]
        with pytest.raises(lch.CentroidError, match="radius=0"):
            lch.neuron_attribution(model, "a cat", [1])
    assert not halved[:32].any()
    assert_differs(halved[32:], whole[32:])
    assert_close(halved[32:] / halved[32:].sum(), whole[32:] / whole[32:].sum())


@pytest.mark.parametrize("name", ["gpt2", "llama"])
@pytest.mark.parametrize("span", [("mlp", 1), ("blocks", 0, 2)], ids=["mlp", "blocks"])
def test_groups(name, span):
    other = span[-1]
    groups = {"three": [(1, 0), (1, 5), (other, 9)], "one": [(1, 7), (-2, 7)]}
    model, input = zoo.shared("lens", name, torch.float32), zoo.placed(TOKENS)
    table = lch.group_attribution(model, input, groups, getattr(Span, span[0])(*span[1:]), radius=1, n_samples=2)
    sets = [[(brute.path_of(name, layer % 3), neuron) for layer, neuron in group] for group in groups.values()]
    expected = brute.scores(oracle.model(name), TOKENS, oracle.paths(name, *span), sets, radius=1, n_samples=2)
    assert table[["group", "size"]].to_numpy().tolist() == [["three", 3], ["one", 1]]
    assert_close(torch.tensor(table["score"].to_numpy()), expected.mean(dim=0), torch.float32)


def test_rank_stability():
    model = zoo.shared("lens")
    table = lch.rank_stability(model, "a cat", [(1, 5)], radii=[0, 6], sample_counts=[2, 3])
    assert table[["radius", "n_samples"]].to_numpy().tolist() == [[0, 1], [6, 2], [6, 3]]
    for row in table.itertuples():
        result = lch.neuron_attribution(model, "a cat", radius=row.radius, n_samples=row.n_samples)
        assert (row.rank, row.score) == (result.rank(1, 5), pytest.approx(float(result[1][5])))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": [3]}, "3 layers"),
        ({"layers": []}, "empty"),
        ({"radius": -1}, "radius"),
        ({"n_samples": 0}, "n_samples"),
        ({"keep": "token"}, "'position'"),
        ({"input": "a" + " cat" * 20}, "context of 16"),
        ({"input": ["a cat", ""]}, "example 1 .* is empty"),
        ({"input": iter([])}, "empty"),
        ({"span": Span.attn(1)}, "no MLP neurons inside"),
        ({"span": Span.blocks(0, 1), "layers": [2]}, "outside"),
        ({"span": Span.mlp(0), "layers": [2]}, "inside"),
        ({"pos": 0, "end_pos": 1}, "identically zero"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(lch.CentroidError, match=message):
        lch.neuron_attribution(zoo.shared("lens", "gpt2", torch.float32), **{"input": "a cat"} | options)


def test_models_without_neurons():
    with pytest.raises(lch.SpanError, match="no MLP neurons"):
        lch.neuron_attribution(torch.nn.Conv1d(2, 2, 1), torch.ones(1, 2, 3))
