"""Centroids kept over the passes of one generation: one for each token that the model read.

Passes are told apart by what they are given: their tokens, and the key-value cache.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Bool
from torch import Tensor

from lch_lens.engine.forward import ForwardPass
from lch_lens.errors import CentroidError
from lch_lens.models.hosts.plain_module import ModuleAnatomy
from lch_lens.models.kv_cache import first_keys
from lch_lens.models.model_input import ModelInput
from lch_lens.spans import Span


class LatestPass(Mapping[Span, Tensor]):
    """The centroids of the latest pass, in the order in which they were asked for."""

    def __init__(self, spans: list[Span]) -> None:
        self._parts: dict[Span, list[Tensor]] = {span: [] for span in spans}

    def begin(self, forward: ForwardPass) -> None:
        """Prepare for a pass."""
        _check_positions(forward)
        self._clear()

    def add(self, forward: ForwardPass, span: Span) -> None:
        """Take in a span's result."""
        self._parts[span].append(forward.results[span].centroid)

    def end(self, forward: ForwardPass) -> None:
        """See a pass that has returned."""

    def finish(self) -> None:
        """See the end of the `with` block."""

    def _clear(self) -> None:
        for parts in self._parts.values():
            parts.clear()

    def __getitem__(self, span: Span) -> Tensor:
        if not (parts := self._parts[span]):
            raise KeyError(span)
        parts[:] = [torch.cat(parts, dim=1)] if len(parts) > 1 else parts
        return parts[0]

    def __iter__(self) -> Iterator[Span]:
        return (span for span, parts in self._parts.items() if parts)

    def __len__(self) -> int:
        return sum(map(bool, self._parts.values()))


@dataclass(frozen=True)
class _CacheLeft:
    """A key-value cache as a pass left it."""

    cache: Any = None
    keys: Tensor | None = None
    """Those of its first layer."""


class WholeSequence(LatestPass):
    """With a key-value cache each pass adds its tokens, and without one it reads them all again."""

    def __init__(self, spans: list[Span]) -> None:
        super().__init__(spans)
        self._sequence: Tensor | None = None
        """The tokens, or their embeddings, that have centroids so far."""
        self._n_unseen = 0
        """How many tokens a cache already held when the block was opened."""
        self._left = _CacheLeft()
        self._keys_given: Tensor | None = None
        self._is_new_pass = False

    def begin(self, forward: ForwardPass) -> None:
        _check_positions(forward)
        self._keys_given = first_keys(forward.input.cache)
        # A HookedTransformer shows its cache only at its first block, so the pass is judged at its first result.
        self._is_new_pass = True

    def add(self, forward: ForwardPass, span: Span) -> None:
        result = forward.results[span]
        main = forward.input.main
        if result.layout.axis != 1 or main is None or result.length != main.shape[1]:
            raise CentroidError(
                f'keep="all" needs a centroid for each token, and {span} has none. Choose another span.'
            )
        if self._is_new_pass:
            self._is_new_pass = False
            self._follow(forward, main.detach().clone())
        super().add(forward, span)

    def end(self, forward: ForwardPass) -> None:
        cache = forward.caches[-1] if forward.caches else None
        self._left = _CacheLeft(cache, first_keys(cache))

    def finish(self) -> None:
        """Refuse a search that rearranged or cut its cache after the last pass, and let go of that cache."""
        keys_left = self._left.keys
        keys_now = first_keys(self._left.cache)
        sequence = self._sequence
        self._left = _CacheLeft()
        self._keys_given = None
        self._sequence = None
        if keys_now is keys_left or keys_now is None or keys_left is None or sequence is None:
            return
        if _copied_rows(sequence).any() or not _same_keys(keys_now, keys_left):
            raise _not_one_sequence("the key-value cache was rearranged after the last pass")

    def _follow(self, forward: ForwardPass, new: Tensor) -> None:
        """Add a pass's input to the sequence, if it goes on from the passes before it."""
        earlier = self._sequence
        if earlier is None:
            self._sequence = new
            self._n_unseen = forward.input.n_past
            return
        if forward.input.n_past:
            sequence = self._extended(earlier, new, forward.input)
        else:
            sequence = self._read_again(earlier, new)
        if _can_search_beams(forward) and not self._has_untouched_cache:
            _refuse_parting_copies(earlier, sequence)
        self._sequence = sequence

    def _extended(self, earlier: Tensor, new: Tensor, given: ModelInput) -> Tensor:
        """Return the sequence after a pass that reads the earlier tokens from a cache."""
        is_next = given.n_past == self._n_unseen + earlier.shape[1]
        if not (is_next and len(new) == len(earlier) and _same_keys(self._keys_given, self._left.keys)):
            raise _not_one_sequence()
        if new.ndim != earlier.ndim:  # A prompt that was given as embeddings goes on as tokens.
            self._n_unseen = given.n_past
            return new
        return torch.cat([earlier, new], dim=1)

    def _read_again(self, earlier: Tensor, new: Tensor) -> Tensor:
        """Return the sequence after a pass that has no past. Its centroids replace the earlier ones."""
        if self._n_unseen or not torch.equal(new[:, : earlier.shape[1]], earlier):
            raise _not_one_sequence()
        self._clear()
        return new

    @property
    def _has_untouched_cache(self) -> bool:
        """Whether this pass was given the very keys that the last one left. Beam search always gathers new ones."""
        return self._keys_given is not None and self._keys_given is self._left.keys


def _check_positions(forward: ForwardPass) -> None:
    if isinstance(forward.anatomy, ModuleAnatomy):  # TransformerLens counts positions from the mask.
        forward.anatomy.check_positions(forward.input)


def _can_search_beams(forward: ForwardPass) -> bool:
    return hasattr(getattr(forward.anatomy.root, "generation_config", None), "num_beams")


def _same_keys(one: Tensor | None, other: Tensor | None) -> bool:
    """Return whether two caches' keys are equal, as far as they are known."""
    if one is None or other is None or one is other:
        return True
    return torch.equal(one.nan_to_num(), other.to(one.device).nan_to_num())


def _copied_rows(sequence: Tensor) -> Bool[Tensor, " row"]:
    """Return, for each row but the first, whether it equals the one before it."""
    return (sequence[1:] == sequence[:-1]).flatten(start_dim=1).all(dim=1)


def _refuse_parting_copies(earlier: Tensor, sequence: Tensor) -> None:
    """Beams start as copies of a prompt, and then part. Each may go on from its own row to the very end, and the search
    still finishes by choosing among them."""
    were_copies = _copied_rows(earlier)
    if (were_copies & ~_copied_rows(sequence)).any():
        raise CentroidError(
            'keep="all" follows one sequence in each row, and here copies of one prompt go on with different tokens. '
            "Beam search does that, and ends by choosing among the rows: pass its finished text to compute_centroids. "
            "If you are sampling, leave the key-value cache on, which tells the two apart."
        )


def _not_one_sequence(cause: str = "this pass doesn't go on from the last") -> CentroidError:
    return CentroidError(
        f'keep="all" follows one sequence in each row, and {cause}. Beam search and assisted decoding reorder or take '
        "back tokens: pass their finished text to compute_centroids. For a second generation, open a new block."
    )
