"""The mapping that centroids are returned in."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress

from torch import Tensor

from lch_lens.errors import SpanError
from lch_lens.spans import Span, counted_from_start

Key = Span | str | tuple[str, int] | tuple[str, int, int]


class CentroidCache(Mapping[Span, Tensor]):
    """Centroids by span. A key is `Span.mlp(6)`, `("mlp", 6)` or the span's `name`.

    It is no `ActivationCache`, whose methods, such as `decompose_resid`, mean nothing for centroids.
    """

    def __init__(self, centroids: Mapping[Span, Tensor], n_layers: int) -> None:
        self._centroids, self._n_layers = centroids, n_layers

    def __getitem__(self, key: Key) -> Tensor:
        span: object = key
        with suppress(SpanError, TypeError):
            if isinstance(key, tuple) and key[:1] in (("mlp",), ("attn",), ("blocks",)):
                span = getattr(Span, key[0])(*key[1:])
            if isinstance(span, Span):
                span = counted_from_start(span, self._n_layers)
        for known, centroid in self._centroids.items():
            if span in (known, known.name):
                return centroid
        held = ", ".join(map(repr, self)) or "nothing, as no forward pass has run in this thread"
        raise KeyError(f"No centroid for {key!r}; pass it in spans=. This cache holds {held}.")

    def __iter__(self) -> Iterator[Span]:
        return iter(self._centroids)

    def __len__(self) -> int:
        return len(self._centroids)

    def __repr__(self) -> str:
        shapes = ", ".join(f"{span}: {list(centroid.shape)}" for span, centroid in self._centroids.items())
        return f"CentroidCache({{{shapes}}})"
