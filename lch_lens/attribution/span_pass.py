"""One batch's real pass through a longer span, from which each scored position can be replayed with neurons removed."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, cast

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from lch_lens.attribution.running_stats import ScoredRows
from lch_lens.engine.batch import Batch, map_tensor_arguments
from lch_lens.engine.centroids.centroid import Request, SpanResult
from lch_lens.engine.centroids.centroid_reads import Centroid
from lch_lens.engine.centroids.replay import Replay, cheapest_replay
from lch_lens.engine.forward import run
from lch_lens.engine.interfaces import Read
from lch_lens.engine.positions import Pos, is_own
from lch_lens.engine.reads import Activation, SiteTensor
from lch_lens.errors import SpanError
from lch_lens.models import Anatomy, Located

_MOST_CACHED_REPLAYS = 16
"""How many replays are kept for a sweep's later rounds. Each takes passes to make, and may hold keys and values."""


class SpanPass:
    """A batch's pass through a span: the MLPs that lie inside the span, and a `Replay` for each scored position.

    A token's *column* is its index in the padded batch, and its *position* is its index among the real tokens.
    """

    def __init__(
        self, anatomy: Anatomy, located: Located, request: Request, batch: Batch, layers: Sequence[int] | None
    ) -> None:
        """Run a batch through a longer span once, for the real centroids that its replays must reproduce.

        `layers` are the layers whose neurons are to be scored. With None, they are all the MLPs inside the span.
        """
        # On centred weights, the engine can make up for the mean that a plain readout reads, but a replay can't.
        if anatomy.check_recoverable(located, request.readout) == "mean" and not callable(request.readout):
            anatomy.require_unprocessed(f"Without toward=, the scores inside {located.span}")
        self.batch = batch
        self._anatomy = anatomy
        self._located = located
        self._reads_own_position = is_own(request.end_pos)
        self._result, neurons_by_layer = _read_span(anatomy, located, request, batch, layers)
        self._units = [anatomy.units("neurons", layer) for layer in neurons_by_layer]
        layer_neurons = list(neurons_by_layer.values())
        self._neuron_layout = layer_neurons[0].layout
        n_columns = _shared_column_count(located, self._result, layer_neurons)
        self._is_scored = self._scored_columns(n_columns, cast(Pos, request.pos))
        self._replays: dict[tuple[int, int], Replay] = {}

    @property
    def n_neurons(self) -> int:
        """How many neurons the scored layers have in all."""
        return sum(units.count for units in self._units)

    @property
    def layer_slices(self) -> dict[int, slice]:
        """Where each layer's neurons lie, when those of all the scored layers are numbered consecutively."""
        slices = {}
        first = 0
        for units in self._units:
            slices[units.layer] = slice(first, first + units.count)
            first += units.count
        return slices

    def replays(self) -> Iterator[tuple[ScoredRows, Replay]]:
        """Yield each scored token, with the cheapest replay that reproduces its centroid."""
        token_mask = self._neuron_layout.token_mask
        for example, column in self._is_scored.nonzero().tolist():
            position = column if token_mask is None else int(token_mask[example, :column].sum())
            replay = self._replays.get((example, column))
            if replay is None:
                replay = cheapest_replay(self._whole_model_replay(example, column, position))
                if len(self._replays) < _MOST_CACHED_REPLAYS:
                    self._replays[example, column] = replay
            yield ScoredRows.single(example, position, replay.v.device), replay

    def _scored_columns(self, n_columns: int, pos: Pos) -> Bool[Tensor, "batch column"]:
        """Return which tokens of the batch are scored: those that `pos` picks, and never padding."""
        every_token = torch.ones(len(self.batch), n_columns, 1, dtype=torch.bool, device="cpu")
        picked = self._neuron_layout.mask(every_token, self._neuron_layout.applicable_pos(pos), "pos")
        return (every_token if picked is None else picked)[..., 0]

    def _whole_model_replay(self, example: int, column: int, position: int) -> Replay:
        """Return the replay of one token that runs the whole model on its unpadded example. That serves any span."""
        alone = self.batch.part(slice(example, example + 1))

        def unpadded(tensor: Tensor) -> Tensor:
            return self._without_padding(tensor, example)

        centroid = self._result.centroid[example : example + 1]
        start_axis = self._result.layout.axis
        if start_axis is not None:
            centroid = centroid.select(start_axis, column)
        token_mask = self._neuron_layout.token_mask
        n_tokens = self._is_scored.shape[1] if token_mask is None else int(token_mask[example].sum())
        return Replay(
            self._anatomy,
            self._located,
            self._units,
            Batch(unpadded(alone.input), map_tensor_arguments(alone.kwargs, unpadded)),
            unpadded(self._readout_for(example, column)),
            centroid[0],
            pos=None if self._neuron_layout.axis is None else position,
            start_pos=None if start_axis is None else position,
            cost=n_tokens,
        )

    def _readout_for(self, example: int, column: int) -> Float[Tensor, "1 ..."]:
        """Return the readout `v` behind one token's centroid. With `end_pos="own"`, it is zero at every other token."""
        v = self._result.end.v[example : example + 1]
        end_axis = self._result.end.layout.axis
        if not self._reads_own_position or end_axis is None:
            return v
        return torch.zeros_like(v).select_scatter(v.select(end_axis, column), end_axis, column)

    def _without_padding(self, tensor: Tensor, example: int) -> Tensor:
        """Copy one example's input, argument or readout for a replay, less its padding if it has an axis of columns."""
        token_mask = self._neuron_layout.token_mask
        if token_mask is None or tensor.shape[:2] != (1, token_mask.shape[1]):
            return tensor.clone()
        return tensor[:, token_mask[example]]


class _SpanReads(NamedTuple):
    """What the real pass found of a span."""

    result: SpanResult
    """The centroid and the readout, at every position."""
    neurons_by_layer: dict[int, SiteTensor]
    """For each MLP to score, in the order in which they ran, the shape and layout of its neurons, without values."""


def _read_span(
    anatomy: Anatomy, located: Located, request: Request, batch: Batch, layers: Sequence[int] | None
) -> _SpanReads:
    """Run one pass for the span's centroid, and see which MLPs run between the span's start and its end.

    Only a pass can show that, since a span may lie between any two hooks or modules. A layer that is named in `layers`
    but runs outside the span is refused.
    """
    reads: dict[str | int, Read] = {"end": Centroid(located, replace(request, pos=None, with_end=True))}
    for layer in anatomy.mlp_layers() if layers is None else layers:
        mlp = anatomy.mlp(layer)
        site = mlp.start if mlp.hidden is None else mlp.hidden.out.site
        reads[layer] = Activation(site, shape_only=True, optional=True)
    reads["start"] = Activation(located.start, shape_only=True)
    results = run(anatomy, batch, reads)

    order = list(results)  # Results are listed in the order in which the pass reached them.
    layers_inside = [int(layer) for layer in order[order.index("start") + 1 : order.index("end")]]
    layers_outside = set(layers or []) - set(layers_inside)
    if layers_outside:
        raise SpanError(f"The neurons of layer {min(layers_outside)} lie outside {located.span}. Widen the span.")
    if not layers_inside:
        raise SpanError(f"{located.span} has no MLP neurons inside it. Choose a span that does.")
    return _SpanReads(results["end"], {layer: results[layer] for layer in layers_inside})


def _shared_column_count(located: Located, result: SpanResult, layer_neurons: Sequence[SiteTensor]) -> int:
    """Return how many columns the span's MLPs have, or 1 if they have no position axis.

    A neuron is removed at the very token whose centroid is watched. So a span is refused if its MLPs differ in their
    number of tokens, from each other or from the span's start, as an encoder's and a decoder's do.
    """
    counts = {None if layout.axis is None else tensor.shape[1] for tensor, layout in layer_neurons}
    if result.layout.axis is not None:
        counts.add(result.length)
    if len(counts) > 1:
        raise SpanError(f"The layers of {located.span} don't share their positions. Choose a shorter span.")
    return counts.pop() or 1
