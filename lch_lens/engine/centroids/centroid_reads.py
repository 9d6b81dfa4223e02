"""The reads that ask a pass for a span's centroid, or for an MLP's neurons."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from lch_lens.engine.batch import Batch
from lch_lens.engine.centroids.autograd_reader import AutogradReader
from lch_lens.engine.centroids.centroid import Request, SpanResult
from lch_lens.engine.centroids.mlp_reader import MlpReader, NeuronReader
from lch_lens.engine.edits import Edit
from lch_lens.engine.forward import ForwardPass, run
from lch_lens.engine.interfaces import Reader
from lch_lens.errors import SpanError
from lch_lens.models import Anatomy, Located
from lch_lens.spans import Span


@dataclass(frozen=True)
class Centroid:
    """Reads a span's centroid, as a `SpanResult`."""

    located: Located
    """The span, with its sites on this model."""
    request: Request
    optional: bool = False
    """Whether the pass may end without entering the span."""

    def reader(self, forward: ForwardPass, key: Hashable) -> Reader:
        """Return the reader for this kind of span: one that can use the closed form for an MLP, and else autograd."""
        reader_class = AutogradReader if self.located.mlp is None else MlpReader
        return reader_class(forward, key, self.located, self.request, self.optional)


class Neurons(Centroid):
    """Reads an MLP's `NeuronState`, from which its centroid and each neuron's share of that can be computed."""

    def reader(self, forward: ForwardPass, key: Hashable) -> Reader:
        """Return a reader that delivers the MLP's neurons in place of its centroid."""
        return NeuronReader(forward, key, self.located, self.request, self.optional)


def centroid_reads(anatomy: Anatomy, spans: Span | Sequence[Span] | None, request: Request) -> dict[Span, Centroid]:
    """Return a read for each of a user's `spans`, by span. None means every MLP, but only those that a pass reaches."""
    if spans is None:
        span_list = anatomy.mlp_spans()
    elif isinstance(spans, Span | str):  # `locate` refuses a string, and should be shown all of it.
        span_list = [spans]
    else:
        span_list = list(spans)
    if not span_list:
        raise SpanError("spans is empty. Pass at least one Span, or None for every MLP.")
    located_spans = map(anatomy.locate, span_list)
    return {located.span: Centroid(located, request, optional=spans is None) for located in located_spans}


def run_span(anatomy: Anatomy, batch: Batch, located: Located, request: Request, *edits: Edit) -> SpanResult:
    """Run a batch with some edits as far as one span's end, and return that span's centroid."""
    return run(anatomy, batch, {located.span: Centroid(located, request)}, edits)[located.span]
