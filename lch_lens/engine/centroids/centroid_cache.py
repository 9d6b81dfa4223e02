"""The mapping that centroids are returned in."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, Literal

import torch
from jaxtyping import Float
from torch import Tensor

from lch_lens.calls import public
from lch_lens.errors import CentroidError, SpanError
from lch_lens.files import Format
from lch_lens.spans import Span, counted_from_start, span_from_fields, span_to_fields

_FORMAT = Format("centroids", 1, "CentroidCache.save")
_SPAN_KINDS = ("mlp", "attn", "blocks")
"""The constructors of `Span` that a tuple may name as a key."""
Key = Span | str | tuple[str, int] | tuple[str, int, int]


@public
class CentroidCache(Mapping[Span, Tensor]):
    """Centroids by span. A key is `Span.mlp(6)`, `("mlp", 6)` or the span's `name`.

    It isn't an `ActivationCache`, because that class's methods, such as `decompose_resid`, mean nothing for centroids.
    """

    def __init__(self, centroids: Mapping[Span, Tensor], n_layers: int) -> None:
        self._centroids = centroids
        self._n_layers = n_layers

    def __getitem__(self, key: Key) -> Tensor:
        wanted = self._as_span_or_name(key)
        for span in self._centroids:
            if wanted in (span, span.name):
                return self._centroids[span]
        contents = ", ".join(map(repr, self)) or "nothing, as no forward pass has run in this thread"
        raise KeyError(f"No centroid for {key!r}; pass it in spans=. This cache holds {contents}.")

    def _as_span_or_name(self, key: Key) -> object:
        """Return a tuple or a span as the cache's own spans are written, with layers counted from the start.

        Any other key is returned as it is: a name, or a mistake that is to end in a `KeyError`.
        """
        with suppress(SpanError, TypeError):
            if isinstance(key, tuple) and key and key[0] in _SPAN_KINDS:
                kind, *layers = key
                key = getattr(Span, str(kind))(*layers)
            if isinstance(key, Span):
                return counted_from_start(key, self._n_layers)
        return key

    def to(self, *args: Any, **kwargs: Any) -> CentroidCache:
        """Return a cache with each centroid on another device or in another dtype. It takes what `Tensor.to` takes.

        Args:
            *args: A device, a dtype, or both.
            **kwargs: The same, by name.
        """
        moved = {span: centroid.to(*args, **kwargs) for span, centroid in self._centroids.items()}
        return CentroidCache(moved, self._n_layers)

    def stack(self, kind: Literal["mlp", "attn", "blocks"] = "mlp") -> Float[Tensor, "layer ..."]:
        """Return the centroids of every span of one kind, in the order of their layers, along a new first axis.

        Args:
            kind: "mlp", "attn" or "blocks".
        """
        spans = [span for span in self if span._kind == kind]
        spans.sort(key=lambda span: span._layers)
        centroids = [self._centroids[span] for span in spans]
        shapes = {centroid.shape for centroid in centroids}
        if len(shapes) != 1:
            raise CentroidError(f"Stacking needs {kind!r} spans, all of one shape. This cache is {self}.")
        return torch.stack(centroids)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the centroids as a safetensors file, each under its span's name.

        Args:
            path: The file to write.
        """
        fields = {"n_layers": self._n_layers, "spans": list(map(span_to_fields, self))}
        tensors = {span.name: centroid for span, centroid in self._centroids.items()}
        _FORMAT.save(path, tensors, fields)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> CentroidCache:
        """Read a cache that `save` wrote. Its centroids are put on the CPU.

        Args:
            path: The file to read.
        """
        tensors, fields = _FORMAT.load(path)
        spans = map(span_from_fields, fields["spans"])
        return cls({span: tensors[span.name] for span in spans}, fields["n_layers"])

    def __iter__(self) -> Iterator[Span]:
        return iter(self._centroids)

    def __len__(self) -> int:
        return len(self._centroids)

    def __repr__(self) -> str:
        shapes = ", ".join(f"{span}: {list(centroid.shape)}" for span, centroid in self._centroids.items())
        return f"CentroidCache({{{shapes}}})"
