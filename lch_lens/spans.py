"""A span: the piece of a network whose Jacobian a centroid is taken of.

A `Span` only describes that piece, and `Anatomy.locate` finds it in a model. It is given either by two named points,
or by a kind and layer numbers, which mean the same in every library.
"""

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
        start: A hook name, or a module path for that module's input. Defaults to the model's input, which for tokens
            is their embeddings.
        end: A hook name, or a module path for that module's output. Defaults to the model's output, the logits.

    Example:
        >>> lch.Span("blocks.2.hook_resid_pre", "blocks.5.hook_resid_post")
    """

    start: str | None = None
    end: str | None = None
    _kind: str | None = field(default=None, init=False)
    """For a span given by layers, "mlp", "attn" or "blocks". None for one between named points."""
    _layers: tuple[int, ...] = field(default=(), init=False)
    """The one layer of an MLP or of attention, or the first and last of some blocks. Empty if `_kind` is None."""

    def __post_init__(self) -> None:
        """Refuse a start or an end that isn't a name, such as the layer number in `Span(6)`."""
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
            layer: The layer's number. A negative one counts from the end.
        """
        return _span_of_layers("mlp", layer)

    @classmethod
    def attn(cls, layer: int) -> Span:
        """Return the span from an attention layer's own input to its own output.

        Args:
            layer: The layer's number. A negative one counts from the end.
        """
        return _span_of_layers("attn", layer)

    @classmethod
    def blocks(cls, first: int, last: int | None = None) -> Span:
        """Return the span from the residual stream entering block `first` to that leaving `last`.

        Args:
            first: The first block's number.
            last: The last block's number. Defaults to `first`.
        """
        return _span_of_layers("blocks", first, first if last is None else last)

    @property
    def name(self) -> str:
        """The name of the span's centroid in caches and SAEs, such as ``blocks.6.mlp.hook_centroid``.

        It is spelled like a TransformerLens hook, but no model has a hook of that name.
        """
        if self._kind == "blocks":
            first, last = self._layers
            return f"blocks.{first}-{last}.hook_centroid"
        if self._kind is not None:
            return f"blocks.{self._layers[0]}.{self._kind}.hook_centroid"
        return f"{self.start or 'input'}->{self.end or 'output'}.hook_centroid"

    def __repr__(self) -> str:
        """Return the code that makes this span, which is how messages refer to it."""
        if self._kind is not None:
            return f"Span.{self._kind}({', '.join(map(str, self._layers))})"
        if self.start is None:
            return "Span()" if self.end is None else f"Span(end={self.end!r})"
        return f"Span({self.start!r})" if self.end is None else f"Span({self.start!r}, {self.end!r})"


def _span_of_layers(kind: str, *layers: int) -> Span:
    """Return the span of `kind` "mlp", "attn" or "blocks" at some layers. Refuse fractions and a reversed range."""
    try:
        numbers = tuple(operator.index(layer) for layer in layers)
    except TypeError:
        raise SpanError(f"Span.{kind} takes whole layer numbers, not {layers!r}.") from None
    first = numbers[0]
    last = numbers[-1]
    # If only one of them counts from the end, their order isn't known until there is a model.
    have_same_sign = (first < 0) == (last < 0)
    if have_same_sign and first > last:
        raise SpanError(f"Span.blocks{numbers} is reversed: it ends before it starts. Use Span.blocks{numbers[::-1]}.")
    # The class is frozen, and its public constructor doesn't take these two fields.
    span = Span()
    object.__setattr__(span, "_kind", kind)
    object.__setattr__(span, "_layers", numbers)
    return span


def counted_from_start(span: Span, n_layers: int) -> Span:
    """Return a span with any negative layer made positive, so that equal spans compare equal. Refuse one out of range.

    In a model of 12 layers, `Span.mlp(-1)` becomes `Span.mlp(11)`. A span between named points is returned as it is.
    """
    if span._kind is None:
        return span
    if not all(-n_layers <= layer < n_layers for layer in span._layers):
        raise SpanError(
            f"{span} is out of range: this model has {n_layers} layers. Use 0 to {n_layers - 1}, or -1 for the last."
        )
    return _span_of_layers(span._kind, *(layer % n_layers for layer in span._layers))


def checked_layers(layers: int | Iterable[int], n_layers: int) -> list[int]:
    """Return a user's `layers=` as a sorted list without repeats or negative numbers. Refuse a layer out of range."""
    if not isinstance(layers, Iterable):
        layers = [layers]
    distinct = set()
    for layer in layers:
        is_whole_number = isinstance(layer, Integral) and not isinstance(layer, bool)
        if not (is_whole_number and -n_layers <= int(layer) < n_layers):
            raise SpanError(f"This model has {n_layers} layers, so layers= takes 0 to {n_layers - 1}, not {layer!r}.")
        distinct.add(int(layer) % n_layers)
    return sorted(distinct)


def span_from_name(name: str) -> Span | None:
    """Return the span whose `Span.name` this is, as an SAE's `hook_name` may be. None for any other name."""
    one_layer = re.fullmatch(r"blocks\.(?P<layer>\d+)\.(?P<kind>mlp|attn)\.hook_centroid", name)
    if one_layer:
        return _span_of_layers(one_layer["kind"], int(one_layer["layer"]))
    blocks = re.fullmatch(r"blocks\.(?P<first>\d+)-(?P<last>\d+)\.hook_centroid", name)
    if blocks:
        return Span.blocks(int(blocks["first"]), int(blocks["last"]))
    points = re.fullmatch(r"(?:input|(?P<start>.+))->(?:output|(?P<end>.+))\.hook_centroid", name)
    if points:
        return Span(points["start"], points["end"])
    return None


def span_to_fields(span: Span) -> dict[str, Any]:
    """Return a span as saved files hold it in JSON: `{"start": ..., "end": ...}`, or for example `{"mlp": [6]}`."""
    if span._kind is None:
        return {"start": span.start, "end": span.end}
    return {span._kind: list(span._layers)}


def span_from_fields(fields: Mapping[str, Any]) -> Span:
    """Return the span that a saved file holds as `{"start": ..., "end": ...}`, or for example `{"mlp": [6]}`."""
    first_key = next(iter(fields))
    if first_key in ("start", "end"):
        return Span(**fields)
    return _span_of_layers(first_key, *fields[first_key])
