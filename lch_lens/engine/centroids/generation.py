"""What `centroid_hooks` keeps: the centroids of the latest pass, or those of every token of one generation.

Generation runs the model once for each new token. With a key-value cache each pass reads only the new tokens, and its
centroids are appended. Without one each pass reads the whole sequence, and its centroids replace the earlier ones.

Both are right only if each row of the batch is one growing sequence. Beam search reorders the rows, and assisted
decoding takes tokens back. So each pass's tokens and cache are compared with what the last pass left, and anything but
a plain continuation is refused.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from jaxtyping import Bool
from torch import Tensor

from lch_lens.engine.forward import ForwardPass
from lch_lens.errors import CentroidError
from lch_lens.models.hosts.plain_module import ModuleAnatomy
from lch_lens.models.kv_cache import first_keys
from lch_lens.spans import Span


class LatestPass(Mapping[Span, Tensor]):
    """The centroids of the latest pass, in the order in which they were asked for. It listens to a `ForwardPass`."""

    def __init__(self, spans: list[Span]) -> None:
        self._parts: dict[Span, list[Tensor]] = {span: [] for span in spans}
        """Each span's centroids, in pieces along the position axis. Only `WholeSequence` ever has several."""

    def begin(self, forward: ForwardPass) -> None:
        """As a pass begins, drop the last one's centroids, and refuse padding that shifts the tokens' positions."""
        _refuse_shifted_positions(forward)
        self._clear()

    def add(self, forward: ForwardPass, span: Span) -> None:
        """Keep the centroid that the pass has just delivered for a span."""
        self._parts[span].append(forward.results[span].centroid)

    def end(self, forward: ForwardPass) -> None:
        """Do nothing when the model's call returns. The subclass `WholeSequence` notes the key-value cache here."""

    def finish(self) -> None:
        """Do nothing when the `with` block ends. The subclass `WholeSequence` checks for beam search here."""

    def _clear(self) -> None:
        """Drop every span's centroids, but keep the spans and their order."""
        for parts in self._parts.values():
            parts.clear()

    def __getitem__(self, span: Span) -> Tensor:
        parts = self._parts[span]
        if not parts:
            raise KeyError(span)
        if len(parts) > 1:  # They are joined only when asked for, as joining at every step would take quadratic time.
            parts[:] = [torch.cat(parts, dim=1)]
        return parts[0]

    def __iter__(self) -> Iterator[Span]:
        return (span for span, parts in self._parts.items() if parts)

    def __len__(self) -> int:
        return sum(1 for parts in self._parts.values() if parts)


@dataclass(frozen=True)
class _CacheAfterPass:
    """A key-value cache as a pass left it. Whoever rearranges the cache later replaces its keys."""

    cache: object = None
    keys: Tensor | None = None
    """The first layer's keys at that time; None if they can't be read from this kind of cache."""


class WholeSequence(LatestPass):
    """A centroid for every token that the model has read during one generation, in order."""

    def __init__(self, spans: list[Span]) -> None:
        super().__init__(spans)
        self._sequence: Tensor | None = None
        """The tokens that have centroids so far, or their embeddings if the model was given those."""
        self._n_before_sequence = 0
        """How many tokens in the cache precede `_sequence`, such as those that were read before the `with` block."""
        self._after_last_pass = _CacheAfterPass()
        self._keys_before_this_pass: Tensor | None = None
        self._is_new_pass = False

    def begin(self, forward: ForwardPass) -> None:
        """Refuse padding that shifts positions, and note the pass's cached keys, to see if a search reordered them."""
        _refuse_shifted_positions(forward)
        self._keys_before_this_pass = first_keys(forward.input.cache)
        # A HookedTransformer shows its cache only at its first layer, so the pass is judged at its first result.
        self._is_new_pass = True

    def add(self, forward: ForwardPass, span: Span) -> None:
        """Append a span's new centroids. At a pass's first result, check that the pass continues the sequence."""
        result = forward.results[span]
        new_input = forward.input.main
        if result.layout.axis != 1 or new_input is None or result.length != new_input.shape[1]:
            raise CentroidError(
                f'keep="all" needs a centroid for each token, and {span} has none. Choose another span.'
            )
        if self._is_new_pass:
            self._is_new_pass = False
            self._continue_sequence(forward, new_input.detach().clone())
        super().add(forward, span)

    def end(self, forward: ForwardPass) -> None:
        """Note the key-value cache as this pass left it, to see later whether anything has rearranged it."""
        cache = forward.kv_caches[-1] if forward.kv_caches else None
        self._after_last_pass = _CacheAfterPass(cache, first_keys(cache))

    def finish(self) -> None:
        """As the `with` block ends, refuse a search that reordered or cut its key-value cache after the last pass."""
        keys_after_pass = self._after_last_pass.keys
        keys_now = first_keys(self._after_last_pass.cache)
        sequence = self._sequence
        self._after_last_pass = _CacheAfterPass()
        self._keys_before_this_pass = None
        self._sequence = None
        if keys_now is keys_after_pass or keys_now is None or keys_after_pass is None or sequence is None:
            return
        # Beams that are still copies of one prompt have equal keys however they are reordered.
        if _equals_previous_row(sequence).any() or not _same_keys(keys_now, keys_after_pass):
            raise _not_one_sequence_error("the key-value cache was rearranged after the last pass")

    def _continue_sequence(self, forward: ForwardPass, new_input: Tensor) -> None:
        """Add a pass's input to the tokens generated so far. Refuse it unless it continues them, row by row."""
        earlier = self._sequence
        if earlier is None:
            self._sequence = new_input
            self._n_before_sequence = forward.input.n_past
            return
        if forward.input.n_past:
            sequence = self._sequence_after_cached_pass(earlier, new_input, forward.input.n_past)
        else:
            sequence = self._sequence_after_full_pass(earlier, new_input)
        if _can_search_beams(forward) and not self._has_untouched_cache:
            _refuse_diverging_copies(earlier, sequence)
        self._sequence = sequence

    def _sequence_after_cached_pass(self, earlier: Tensor, new_input: Tensor, n_cached: int) -> Tensor:
        """Return the sequence with a pass's new tokens appended. The pass's cache must hold just the earlier tokens."""
        has_expected_size = n_cached == self._n_before_sequence + earlier.shape[1] and len(new_input) == len(earlier)
        if not (has_expected_size and _same_keys(self._keys_before_this_pass, self._after_last_pass.keys)):
            raise _not_one_sequence_error()
        if new_input.ndim != earlier.ndim:  # A prompt that was given as embeddings goes on as tokens.
            self._n_before_sequence = n_cached
            return new_input
        return torch.cat([earlier, new_input], dim=1)

    def _sequence_after_full_pass(self, earlier: Tensor, new_input: Tensor) -> Tensor:
        """Return the input of a pass without a cache, which must start with the sequence. Drop the old centroids."""
        if self._n_before_sequence or not torch.equal(new_input[:, : earlier.shape[1]], earlier):
            raise _not_one_sequence_error()
        self._clear()
        return new_input

    @property
    def _has_untouched_cache(self) -> bool:
        """Whether this pass got the very keys that the last one left, which rules out beam search: that copies them."""
        keys = self._keys_before_this_pass
        return keys is not None and keys is self._after_last_pass.keys


def _refuse_shifted_positions(forward: ForwardPass) -> None:
    """Refuse a user's call of a plain model in which left padding moves the real tokens to other positions."""
    if isinstance(forward.anatomy, ModuleAnatomy):  # TransformerLens counts positions from the mask.
        forward.anatomy.check_positions(forward.input)


def _can_search_beams(forward: ForwardPass) -> bool:
    """Return whether the model has transformers' `generate`, so that its passes may be those of a beam search."""
    generation_config = getattr(forward.anatomy.root, "generation_config", None)
    return hasattr(generation_config, "num_beams")


def _same_keys(one: Tensor | None, other: Tensor | None) -> bool:
    """Return whether two key-value caches' keys are equal, NaNs included. Unreadable keys, None, equal anything."""
    if one is None or other is None or one is other:
        return True
    return torch.equal(one.nan_to_num(), other.to(one.device).nan_to_num())


def _equals_previous_row(sequence: Tensor) -> Bool[Tensor, " row"]:
    """Return, for each row but the first, whether it equals the row before it, as a prompt's beams do at first."""
    return (sequence[1:] == sequence[:-1]).flatten(start_dim=1).all(dim=1)


def _refuse_diverging_copies(earlier: Tensor, sequence: Tensor) -> None:
    """Refuse rows that were copies of one prompt and now go on with different tokens, which is how beam search starts.

    No later check can be relied on to catch it. Each beam may continue its own row to the very end, and the search
    still finishes by choosing among the rows.
    """
    were_copies = _equals_previous_row(earlier)
    are_copies = _equals_previous_row(sequence)
    if (were_copies & ~are_copies).any():
        raise CentroidError(
            'keep="all" follows one sequence in each row, and here copies of one prompt go on with different tokens. '
            "Beam search does that, and ends by choosing among the rows: pass its finished text to compute_centroids. "
            "If you are sampling, leave the key-value cache on, which tells the two apart."
        )


def _not_one_sequence_error(cause: str = "this pass doesn't go on from the last") -> CentroidError:
    """Return the error for passes that aren't the steps of one plain generation."""
    return CentroidError(
        f'keep="all" follows one sequence in each row, and {cause}. Beam search and assisted decoding reorder or take '
        "back tokens: pass their finished text to compute_centroids. For a second generation, open a new block."
    )
