"""`neuron_attribution`."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from typing import Any

from torch import nn

from lch_lens.attribution.result import Attribution
from lch_lens.attribution.sampling import Ball
from lch_lens.attribution.single_mlp import mlp_scores
from lch_lens.attribution.tally import Tally
from lch_lens.engine.api import Input
from lch_lens.engine.autograd_run import Request
from lch_lens.engine.mlp_run import NeuronState
from lch_lens.engine.positions import Pos
from lch_lens.engine.readout import Readout, checked
from lch_lens.engine.recording import record, run_until_done
from lch_lens.errors import SpanError
from lch_lens.hosts import host_for
from lch_lens.spans import Span


def neuron_attribution(
    model: nn.Module,
    input: Input,
    layers: int | Iterable[int] | None = None,
    span: Span | None = None,
    pos: Pos = -1,
    radius: float = 0.25,
    n_samples: int = 256,
    readout: Readout = None,
    seed: int = 0,
    *,
    end_pos: Pos = None,
    **model_kwargs: Any,
) -> Attribution:
    """Score MLP neurons by how far removing each one moves its MLP's centroid, relative to its length."""
    host, ball = host_for(model), Ball(radius, n_samples, seed)
    if span is not None and (span._kind != "mlp" or layers is not None):
        raise SpanError("Pass either layers= or span=Span.mlp(layer).")
    spans = None
    if span is not None or layers is not None:
        spans = [span] if span else list(map(Span.mlp, layers if isinstance(layers, Iterable) else [layers]))
    tallies: dict[int, Tally] = {}

    def score(state: NeuronState) -> None:
        tallies.setdefault(state.layer, Tally(state.layer)).add(mlp_scores(state, ball))

    host.expect(input, model_kwargs)
    with record(host, spans, Request(checked(readout), end_pos, pos), score) as recording:
        run_until_done(recording, input, model_kwargs)
    result = Attribution({layer: tally.mean() for layer, tally in tallies.items()}, host.n_layers)
    if skipped := sum(tally.skipped for tally in tallies.values()):
        warnings.warn(f"{skipped} samples with a zero centroid were left out of the scores.", stacklevel=2)
    return result
