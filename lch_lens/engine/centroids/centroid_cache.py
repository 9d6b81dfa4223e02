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
from lch_lens.spans import Span, counted_from_start, from_fields, to_fields

_FORMAT = Format("centroids", 1, "CentroidCache.save")
Key = Span | str | tuple[str, int] | tuple[str, int, int]


@public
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
        for known in self._centroids:
            if span in (known, known.name):
                return self._centroids[known]
        held = ", ".join(map(repr, self)) or "nothing, as no forward pass has run in this thread"
        raise KeyError(f"No centroid for {key!r}; pass it in spans=. This cache holds {held}.")

    def to(self, *args: Any, **kwargs: Any) -> CentroidCache:
        """Return a cache with each centroid on another device or in another dtype. It takes what `Tensor.to` takes.

        Args:
            *args: A device, a dtype, or both.
            **kwargs: The same, by name.
        """
        return CentroidCache({span: own.to(*args, **kwargs) for span, own in self._centroids.items()}, self._n_layers)

    def stack(self, kind: Literal["mlp", "attn", "blocks"] = "mlp") -> Float[Tensor, "layer ..."]:
        """Return the centroids of every span of one kind, in the order of their layers, along a new first axis.

        Args:
            kind: "mlp", "attn" or "blocks".
        """
        spans = sorted((span for span in self if span._kind == kind), key=lambda span: span._layers)
        if len({self._centroids[span].shape for span in spans}) != 1:
            raise CentroidError(f"Stacking needs {kind!r} spans, all of one shape. This cache is {self}.")
        return torch.stack([self._centroids[span] for span in spans])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the centroids as a safetensors file, each under its span's name.

        Args:
            path: The file to write.
        """
        fields = {"n_layers": self._n_layers, "spans": list(map(to_fields, self))}
        _FORMAT.save(path, {span.name: own for span, own in self._centroids.items()}, fields)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> CentroidCache:
        """Read what `save` wrote, onto the CPU.

        Args:
            path: The file to read.
        """
        tensors, fields = _FORMAT.load(path)
        return cls({span: tensors[span.name] for span in map(from_fields, fields["spans"])}, fields["n_layers"])

    def __iter__(self) -> Iterator[Span]:
        return iter(self._centroids)

    def __len__(self) -> int:
        return len(self._centroids)

    def __repr__(self) -> str:
        shapes = ", ".join(f"{span}: {list(centroid.shape)}" for span, centroid in self._centroids.items())
        return f"CentroidCache({{{shapes}}})"
