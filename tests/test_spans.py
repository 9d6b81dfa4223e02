import pytest

from lch_lens import Span, SpanError


def test_spans_are_values():
    assert len({Span.mlp(1), Span.mlp(1), Span.attn(1), Span.blocks(1), Span.blocks(1, 1), Span()}) == 4


@pytest.mark.parametrize(
    "text", ["Span.mlp(6)", "Span.blocks(4, -1)", "Span()", "Span(end='b')", "Span('a')", "Span('a', 'b')"]
)
def test_a_span_prints_as_it_is_written(text):
    assert repr(eval(text)) == text


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Span.blocks(8, 4), r"reversed.*Span.blocks\(4, 8\)"),
        (lambda: Span(4, 8), "Span.blocks"),
        (lambda: Span.mlp(1.5), "whole layer numbers"),
    ],
)
def test_mistakes(make, message):
    with pytest.raises(SpanError, match=message):
        make()
