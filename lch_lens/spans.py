"""What a span is. Nothing here knows about models."""

from __future__ import annotations

import operator
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

from lch_lens.calls import public
from lch_lens.errors import SpanError


@public
@dataclass(frozen=True, repr=False)
class Span:
    """A piece of a network, from a start tensor to an end tensor.

    Args:
        start: A hook name, or a module path for that module's input. Left out: the model's input (the embeddings, for
            tokens).
        end: A hook name, or a module path for that module's output. Left out: the model's output (the logits).

    Example:
        >>> lch.Span("blocks.2.hook_resid_pre", "blocks.5.hook_resid_post")
    """

    start: str | None = None
    end: str | None = None
    _kind: str | None = field(default=None, init=False)
    _layers: tuple[int, ...] = field(default=(), init=False)

    def __post_init__(self) -> None:
        for point in (self.start, self.end):
            if point is not None and not isinstance(point, str):
                raise SpanError(
                    f"A span starts and ends at a hook name or a module path, not at {point!r}. "
                    "For layer numbers, use Span.mlp(6), Span.attn(6) or Span.blocks(4, 8)."
                )

    @classmethod
    def mlp(cls, layer: int) -> Span:
        """Return the span from an MLP's own input (after the norm and its gain) to its own output.

        Args:
            layer: The layer's number.
        """
        return _of_layers("mlp", layer)

    @classmethod
    def attn(cls, layer: int) -> Span:
        """Return the span from an attention layer's own input to its own output.

        Args:
            layer: The layer's number.
        """
        return _of_layers("attn", layer)

    @classmethod
    def blocks(cls, first: int, last: int | None = None) -> Span:
        """Return the span from the residual stream entering block `first` to that leaving `last`.

        Args:
            first: The first block's number.
            last: The last one's. Left out: the same block.
        """
        return _of_layers("blocks", first, first if last is None else last)

    @property
    def name(self) -> str:
        """The centroid's name, which no model uses for a hook: ``blocks.6.mlp.hook_centroid``."""
        if self._kind == "blocks":
            return "blocks.{}-{}.hook_centroid".format(*self._layers)
        if self._kind is not None:
            return f"blocks.{self._layers[0]}.{self._kind}.hook_centroid"
        return f"{self.start or 'input'}->{self.end or 'output'}.hook_centroid"

    def __repr__(self) -> str:
        if self._kind is not None:
            return f"Span.{self._kind}({', '.join(map(str, self._layers))})"
        if self.start is None:
            return "Span()" if self.end is None else f"Span(end={self.end!r})"
        return f"Span({self.start!r})" if self.end is None else f"Span({self.start!r}, {self.end!r})"


def _of_layers(kind: str, *layers: int) -> Span:
    try:
        numbers = tuple(operator.index(layer) for layer in layers)
    except TypeError:
        raise SpanError(f"Span.{kind} takes whole layer numbers, not {layers!r}.") from None
    if numbers[0] > numbers[-1] and (numbers[0] < 0) == (numbers[-1] < 0):
        raise SpanError(f"Span.blocks{numbers} is reversed: it ends before it starts. Use Span.blocks{numbers[::-1]}.")
    span = Span()
    object.__setattr__(span, "_kind", kind)
    object.__setattr__(span, "_layers", numbers)
    return span


def counted_from_start(span: Span, n_layers: int) -> Span:
    """Return the span with negative layers counted from the end of a model of `n_layers`."""
    if span._kind is None:
        return span
    if not all(-n_layers <= layer < n_layers for layer in span._layers):
        raise SpanError(
            f"{span} is out of range: this model has {n_layers} layers. Use 0 to {n_layers - 1}, or -1 for the last."
        )
    return _of_layers(span._kind, *(layer % n_layers for layer in span._layers))


def checked_layers(layers: int | Iterable[int], n_layers: int) -> list[int]:
    """Return some layers in order, each once and counted from the start."""
    found = set[int]()
    for layer in layers if isinstance(layers, Iterable) else [layers]:
        if isinstance(layer, bool) or not (isinstance(layer, Integral) and -n_layers <= int(layer) < n_layers):
            raise SpanError(f"This model has {n_layers} layers, so layers= takes 0 to {n_layers - 1}, not {layer!r}.")
        found.add(int(layer) % n_layers)
    return sorted(found)


def from_name(name: str) -> Span | None:
    """Undo `Span.name`; None if that isn't one."""
    if match := re.fullmatch(r"blocks\.(\d+)(?:\.(mlp|attn)|-(\d+))\.hook_centroid", name):
        return _of_layers(match[2], int(match[1])) if match[2] else Span.blocks(int(match[1]), int(match[3]))
    if match := re.fullmatch(r"(?:input|(.+))->(?:output|(.+))\.hook_centroid", name):
        return Span(match[1], match[2])
    return None


def to_fields(span: Span) -> dict[str, Any]:
    """Return a span as JSON holds it."""
    return {"start": span.start, "end": span.end} if span._kind is None else {span._kind: list(span._layers)}


def from_fields(fields: Mapping[str, Any]) -> Span:
    """Undo `to_fields`."""
    kind = next(iter(fields))
    return Span(**fields) if kind in ("start", "end") else _of_layers(kind, *fields[kind])
