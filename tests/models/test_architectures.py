"""Every kind of span, on every architecture and host, against the plain model's float64 Jacobian."""

import pytest

import lch_lens as lch
from lch_lens import Span
from tests import oracle, zoo
from tests.settings import assert_close

BRIDGED = [name for name in zoo.ARCHITECTURES if name != "dinov2"]
MODELS = [
    *(("module", name) for name in zoo.ARCHITECTURES),
    *(("bridge", name) for name in BRIDGED),
    *(("compatible", name) for name in BRIDGED),
    *(("hooked", name) for name in BRIDGED if name not in ("bert", "vit")),
]
SPANS = {
    Span.mlp(1): ("mlp", 1),
    Span.mlp(-1): ("mlp", 2),
    Span.attn(1): ("attn", 1),
    Span.blocks(0, 1): ("blocks", 0, 1),
    Span.blocks(1, 2): ("blocks", 1, 2),
    Span(): ("whole",),
}


@pytest.mark.parametrize("span", SPANS, ids=repr)
@pytest.mark.parametrize(("host", "name"), MODELS)
def test_a_centroid_is_the_jacobians_row_sum(host, name, span):
    centroid = lch.compute_centroids(zoo.shared(host, name), zoo.placed(zoo.example(name)), span)
    assert_close(centroid, oracle.row_sum(name, *SPANS[span], host=host))


@pytest.mark.parametrize(("host", "name"), MODELS)
def test_overlapping_spans_share_one_pass(host, name):
    _, _, centroids = lch.run_with_centroid_cache(zoo.shared(host, name), zoo.placed(zoo.example(name)), list(SPANS))
    for span, points in SPANS.items():
        assert_close(centroids[span], oracle.row_sum(name, *points, host=host))
