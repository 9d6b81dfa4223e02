import subprocess
import sys

import pytest
import torch

import lch_lens as lch
from lch_lens import Span
from tests import oracle, zoo
from tests.settings import assert_close


@pytest.mark.parametrize(
    ("span", "start", "end"),
    [
        (Span.mlp(1), "blocks.1.mlp", "blocks.1.mlp"),
        (Span.blocks(0, 1), "blocks.0", "blocks.1"),
        (Span(), "", ""),
    ],
)
def test_centroids_are_autograds(span, start, end):
    model, pixels = lch.attach(zoo.load("prisma")), zoo.example("vit")
    expected = oracle.gradient(zoo.hooked_vit(torch.float64).cpu(), pixels, start, end)
    out, cache, centroids = model.run_with_centroid_cache(zoo.placed(pixels), [span])
    own_out, own_cache = model.run_with_cache(zoo.placed(pixels))
    assert_close(centroids[span], expected)
    assert torch.equal(out, own_out)
    assert (type(cache), list(cache.keys())) == (type(own_cache), list(own_cache.keys()))


def test_attention_sums_its_three_inputs():
    exact, pixels = zoo.load("prisma", dtype=torch.float64), zoo.example("vit")
    x = exact.run_with_cache(zoo.placed(pixels, torch.float64))[1]["blocks.1.ln1.hook_normalized"].requires_grad_()
    (expected,) = torch.autograd.grad(exact.blocks[1].attn(x, x, x).sum(), x)
    assert_close(lch.compute_centroids(zoo.load("prisma"), zoo.placed(pixels), Span.attn(1)), expected)


def test_a_plain_module_imports_no_model_library():
    script = (
        "import sys, torch, lch_lens as lch\n"
        "lch.run_with_centroid_cache(torch.nn.Linear(3, 2), torch.ones(1, 3), lch.Span())\n"
        "print([name for name in ('vit_prisma', 'transformer_lens', 'plotly') if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


def test_the_output_includes_what_follows_the_head():
    model, exact, pixels = zoo.load("prisma"), zoo.hooked_vit(torch.float64).cpu(), zoo.example("vit")

    class Normalised(type(model)):
        def forward(self, *args, **kwargs):
            return torch.nn.functional.normalize(super().forward(*args, **kwargs), dim=-1)

    model.__class__ = exact.__class__ = Normalised
    assert_close(lch.compute_centroids(model, zoo.placed(pixels), Span()), oracle.gradient(exact, pixels, "", ""))
