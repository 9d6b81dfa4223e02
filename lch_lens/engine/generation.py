"""Centroids kept over the passes of one generation: one for each token that the model read."""

from __future__ import annotations

import traceback
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from lch_lens.engine.forward import ForwardPass
from lch_lens.errors import CentroidError
from lch_lens.models.anatomy import ModelInput
from lch_lens.models.kv_cache import first_keys
from lch_lens.spans import Span


class LatestPass(Mapping[Span, Tensor]):
    """The centroids of the latest pass, in the order in which they were asked for."""

    def __init__(self, spans: list[Span]) -> None:
        self._parts: dict[Span, list[Tensor]] = {span: [] for span in spans}

    def begin(self, forward: ForwardPass) -> None:
        """Prepare for a pass."""
        for parts in self._parts.values():
            parts.clear()

    def add(self, forward: ForwardPass, span: Span) -> None:
        """Take in a span's result."""
        self._parts[span].append(forward.results[span].centroid)

    def end(self, forward: ForwardPass) -> None:
        """See a pass that has returned."""

    def __getitem__(self, span: Span) -> Tensor:
        if not (parts := self._parts[span]):
            raise KeyError(span)
        parts[:] = [torch.cat(parts, dim=1)] if len(parts) > 1 else parts
        return parts[0]

    def __iter__(self) -> Iterator[Span]:
        return (span for span, parts in self._parts.items() if parts)

    def __len__(self) -> int:
        return sum(map(bool, self._parts.values()))


class WholeSequence(LatestPass):
    """With a key-value cache each pass adds its tokens, and without one it reads them all again."""

    _last: ModelInput | None = None
    _keys: Tensor | None = None

    def begin(self, forward: ForwardPass) -> None:
        now, last = forward.input, self._last
        # Its passes may each go on from the last, and it may still end by choosing among them.
        if any("beam_search" in frame.f_code.co_name for frame, _ in traceback.walk_stack(None) if last is None):
            raise _not_one_sequence()
        if last is not None and last.main is not None and now.main is not None:
            if now.n_past:
                keys = first_keys(now.cache)
                is_reordered = keys is not None and self._keys is not None and not torch.equal(keys, self._keys)
                goes_on = now.n_past == last.n_past + last.main.shape[1] and not is_reordered
            else:
                goes_on = not last.n_past and torch.equal(now.main[:, : last.main.shape[1]], last.main)
                super().begin(forward)
            if not goes_on:
                raise _not_one_sequence()
        self._last, self._keys = now, None

    def add(self, forward: ForwardPass, span: Span) -> None:
        result, main = forward.results[span], forward.input.main
        if result.layout.axis != 1 or main is None or result.length != main.shape[1]:
            raise CentroidError(
                f'keep="all" needs a centroid for each token, and {span} has none. Choose another span.'
            )
        super().add(forward, span)

    def end(self, forward: ForwardPass) -> None:
        self._keys = first_keys(forward.caches[-1] if forward.caches else None)


def _not_one_sequence() -> CentroidError:
    return CentroidError(
        'keep="all" follows one sequence in each row, and this pass doesn\'t go on from the last. Beam search and '
        "assisted decoding reorder or take back tokens: pass their finished text to compute_centroids. For a second "
        "generation, open a new block."
    )
