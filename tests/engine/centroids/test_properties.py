"""Laws that hold for any input, readout and edit, on seeded random cases."""

import random
from contextlib import ExitStack

import pytest
import torch

import lch_lens as lch
from lch_lens import Span
from lch_lens.attribution.span_pass import SpanPass
from lch_lens.engine.batch import Batch
from lch_lens.engine.centroids.centroid import Request
from lch_lens.engine.centroids.centroid_reads import Neurons, run_span
from lch_lens.engine.centroids.closed_form import mlp_centroid
from lch_lens.engine.edits import Edit
from lch_lens.engine.forward import run
from lch_lens.models import anatomy_of
from tests import oracle, zoo
from tests.attribution import brute
from tests.settings import assert_close

pytestmark = pytest.mark.parametrize("seed", range(8))


def case(seed, host):
    """Return a random source, an architecture's name, its model and some tokens."""
    rng = random.Random(seed)
    name = ["gpt2", "llama", "neox", "opt"][seed % 4]
    return rng, name, zoo.shared(host, name, torch.float32), zoo.tokens(2, rng.randint(3, 7), seed)


@pytest.mark.parametrize("host", ["module", "bridge", "hooked"])
class TestLaws:
    def test_a_centroid_is_linear_in_the_readout(self, host, seed):
        rng, _, model, tokens = case(seed, host)
        u, v = zoo.noise(2, zoo.D_MODEL, seed=seed)
        a, b = rng.uniform(-2, 2), rng.uniform(-2, 2)
        for span in (Span.mlp(rng.randrange(3)), Span.attn(rng.randrange(3)), Span.blocks(rng.randrange(2), 2)):
            one, other, both = (
                lch.compute_centroids(model, zoo.placed(tokens), span, readout=r) for r in (u, v, a * u + b * v)
            )
            assert_close(both, a * one + b * other, torch.float32)

    def test_the_chain_rule_across_spans(self, host, seed):
        rng, name, model, tokens = case(seed, host)
        cut, v = rng.randrange(2), zoo.noise(zoo.D_MODEL, seed=seed)
        later = lch.compute_centroids(model, zoo.placed(tokens), Span.blocks(cut + 1, 2), readout=v)
        chained = lch.compute_centroids(model, zoo.placed(tokens), Span.blocks(0, cut), readout=later)
        whole = oracle.gradient(
            oracle.model(name), tokens, *oracle.paths(name, "blocks", 0, 2), lambda z: (z * v).sum()
        )
        assert_close(chained, whole, torch.float32)

    def test_the_closed_form_autograd_and_the_replay_agree_under_random_edits(self, host, seed):
        rng, name, model, tokens = case(seed, host)
        tokens, anatomy, pos = tokens[:1], anatomy_of(model), rng.randrange(tokens.shape[1])
        batch, keep = Batch(zoo.placed(tokens)), zoo.noise(3, zoo.D_MLP, seed=seed).clamp(0, 1)
        baseline, shift = zoo.noise(3, zoo.D_MLP, seed=seed + 10), zoo.noise(zoo.D_MODEL, seed=seed + 20)

        def expected(kind, layers, baseline, edited):
            def blend(args, layer):
                post = args[0].clone()
                rows = post.view(-1, zoo.D_MLP)
                rows[pos] = baseline[layer] + keep[layer] * (rows[pos] - baseline[layer])
                return post

            plain, points = oracle.model(name), oracle.paths(name, kind, *layers)
            moved = shift * (torch.arange(tokens.shape[1]) == pos)[:, None]
            with ExitStack() as stack:
                for layer in edited:
                    module = plain.get_submodule(brute.path_of(name, layer))
                    stack.enter_context(module.register_forward_pre_hook(lambda _, args, i=layer: blend(args, i)))
                return oracle.gradient(plain, tokens, *points, shift=moved).view(1, -1, zoo.D_MODEL)

        def edits(located, baseline, edited):
            blends = [Edit(anatomy.units("neurons", i).site, keep[i], baseline[i], pos=pos) for i in edited]
            return [Edit(located.start, shift=shift, pos=pos), *blends]

        mlp, blocks = anatomy.locate(Span.mlp(1)), anatomy.locate(Span.blocks(1, 2))
        for edited in ([0], [0, 1]):
            truth = expected("mlp", [1], baseline, edited)
            assert_close(
                run_span(anatomy, batch, mlp, Request(), *edits(mlp, baseline, edited)).centroid, truth, torch.float32
            )
        state = run(anatomy, batch, {0: Neurons(mlp, Request())}, edits(mlp, baseline, edited))[0]
        assert_close(mlp_centroid(state.observed, state.weights), truth, torch.float32)

        truth = expected("blocks", [1, 2], 0 * baseline, [1, 2])
        found = run_span(anatomy, batch, blocks, Request(), *edits(blocks, 0 * baseline, [1, 2])).centroid
        assert_close(found, truth, torch.float32)
        ((_, replay),) = SpanPass(anatomy, blocks, Request(pos=pos), batch, None).replays()
        assert_close(replay.centroids(shift[None], keep[1:].view(1, -1)), truth[:, pos], torch.float32)
