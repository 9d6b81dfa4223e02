"""A batch's centroids as rows: one for each chosen token, with no padding."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from lch_lens.calls import warn
from lch_lens.engine.batch import Batch
from lch_lens.engine.centroids.centroid import NotFinite, Request
from lch_lens.engine.centroids.entry_points import centroid_reads
from lch_lens.engine.centroids.readout import Readout, checked
from lch_lens.engine.forward import Read, run
from lch_lens.engine.positions import EndPos, Pos, is_own
from lch_lens.engine.reads import Activation
from lch_lens.errors import CentroidError, DataError, SpanError, check_choice
from lch_lens.models import Anatomy
from lch_lens.models.kv_cache import mapped
from lch_lens.models.pretrained.preprocessing import has_class_token, patch_size_of
from lch_lens.spans import Span

Tokens = Literal["all", "last", "cls", "patches"]


@dataclass(frozen=True)
class Rows:
    """Rows of centroids, and where each came from."""

    centroids: list[Float[Tensor, "row d"]]
    """For each span."""
    activations: list[Float[Tensor, "row d_end"]]
    """For each span, its end tensor at the same tokens; empty unless they were asked for."""
    example: Int[Tensor, " row"]
    position: Int[Tensor, " row"]
    token: Int[Tensor, " row"]
    """-1 where the input isn't tokens."""

    def to(self, device: torch.device | str) -> Rows:
        """Return the rows on a device."""
        return Rows(*mapped(list(vars(self).values()), lambda tensor: tensor.to(device)))

    @classmethod
    def joined(cls, parts: Sequence[Rows]) -> Rows:
        """Return the rows of several batches, one after another."""
        kinds: list[Any] = [
            list(map(torch.cat, zip(*(getattr(part, kind) for part in parts), strict=True)))
            for kind in ("centroids", "activations")
        ]
        places = [torch.cat([getattr(part, name) for part in parts]) for name in ("example", "position", "token")]
        return cls(kinds[0], kinds[1], *places)

    def where(self, keep: Bool[Tensor, " row"]) -> Rows:
        """Return some of the rows."""
        if keep.all():
            return self
        centroids, activations = ([rows[keep] for rows in kind] for kind in (self.centroids, self.activations))
        return Rows(centroids, activations, self.example[keep], self.position[keep], self.token[keep])


class RowMaker:
    """Computes the rows of several spans, and their activations, from one forward pass."""

    def __init__(
        self,
        anatomy: Anatomy,
        spans: Span | Sequence[Span],
        tokens: Tokens = "all",
        readout: Readout = None,
        end_pos: EndPos = None,
        activations: bool = False,
        *,
        warns: bool = True,
    ) -> None:
        """Unless `warns` is off, the first batch brings a warning if its rows depend on later tokens."""
        self._warns = warns and not is_own(end_pos) and end_pos is None and tokens == "all"
        check_choice("tokens", tokens, ("all", "last", "cls", "patches"))
        listed = spans if isinstance(spans, Sequence) and not isinstance(spans, str) else [spans]
        self.spans = list(dict.fromkeys(anatomy.locate(span).span for span in listed))
        if not self.spans:
            raise SpanError("spans is empty. Pass at least one Span.")
        self._follow_tokens, *others = {anatomy.follows_tokens(anatomy.locate(span).start) for span in self.spans}
        if others:
            raise SpanError(
                f"Of {self.spans}, some follow the input's tokens and some have positions of their own, as a "
                "decoder's do. Take them separately, with spans= or layers=."
            )
        self.anatomy, self.tokens, self.end_pos, self.activations = anatomy, tokens, end_pos, activations
        self.readout = checked(readout)
        if isinstance(self.readout, Tensor) and self.readout.ndim != 1:
            raise CentroidError("Over a dataset, the readout is one vector for every token, or a function.")

    def __call__(self, batch: Batch) -> Rows:
        """Return the batch's rows. If they aren't finite, say which example is the cause."""
        self.warn_of_leak(batch)
        try:
            return self._rows(batch)
        except NotFinite:
            for row in range(len(batch)):
                try:
                    self._rows(batch.part(slice(row, row + 1)))
                except NotFinite as error:
                    raise DataError(f"In {batch.name(row)}: {error}") from error
            raise

    def warn_of_leak(self, batch: Batch) -> None:
        """Point out, once, a span whose centroid at a token depends on the text after it."""
        if not (self._warns and batch.is_text):
            return
        self._warns, anatomy = False, self.anatomy
        leaking = (
            span for span in self.spans if span._kind != "mlp" and (span._kind or self._has_attention(span, batch))
        )
        if anatomy.is_causal and (span := next(leaking, None)):
            warn(
                f"{span} crosses attention, so each token's centroid depends on the text after it, and whatever "
                'is trained on these rows can seem to predict the future. Pass end_pos="own" (--end-pos own) for each '
                "token's own."
            )

    def _has_attention(self, span: Span, batch: Batch) -> bool:
        located, heads = (
            self.anatomy.locate(span),
            [units for units in self.anatomy.every_unit() if units.kind == "heads"],
        )
        reads: dict[Any, Read] = {units: Activation(units.site, shape_only=True, optional=True) for units in heads}
        ends = {"start": Activation(located.start, shape_only=True), "end": Activation(located.end, shape_only=True)}
        reached = list(run(self.anatomy, batch.part(slice(0, 1)), reads | ends))
        return reached.index("end") > reached.index("start") + 1

    def _rows(self, batch: Batch) -> Rows:
        pos = self.positions(batch)
        request = Request(self.readout, self.end_pos, pos, self.activations)
        found = run(self.anatomy, batch, centroid_reads(self.anatomy, self.spans, request))
        if windowed := [span for span, result in found.items() if len(result.centroid) != len(batch)]:
            raise SpanError(
                f"{windowed[0]} starts at a tensor whose first axis isn't the examples, as where it holds Swin's "
                "windows, so it has no row for each token. Use Span.mlp or Span.blocks."
            )
        (axis, length), *others = {(result.layout.axis, result.length) for result in found.values()}
        layout = found[self.spans[0]].layout
        if others or axis not in (None, 1):
            raise SpanError(
                f"Rows need spans that all start at [batch, pos, ...] tensors of one length, or all at tensors "
                f"without positions, and {self.spans} don't. Choose others, or take them separately."
            )
        places = layout.select(layout.places(batch.input.new_empty(len(batch), length, 1)), pos)[..., 0] - 1
        example, column = (places >= 0).nonzero(as_tuple=True)
        is_dense = len(example) == places.numel()

        def as_rows(tensor: Tensor) -> Tensor:
            rows = tensor.to(places.device).reshape(*places.shape, -1)
            return rows.flatten(end_dim=1) if is_dense else rows[example, column]

        activations = []
        for span in self.spans if self.activations else []:
            end = found[span].end
            if axis is not None and (end.layout.axis != 1 or end.activation.shape[1] != length):
                raise SpanError(f"{span} doesn't end with a vector for each token, so it has no matching activations.")
            activations.append(as_rows(end.layout.select(end.activation, pos)))
        position = places[example, column]
        has_tokens = batch.is_text and axis and self._follow_tokens
        token = batch.input[example, position] if has_tokens else torch.full_like(position, -1)
        centroids = [as_rows(found[span].centroid) for span in self.spans]
        if not (self.end_pos is None or is_own(self.end_pos)) and not all(rows.any(dim=1).all() for rows in centroids):
            raise SpanError(
                f"With end_pos={self.end_pos!r}, some of these tokens have no bearing on the span's end, so their rows "
                "would be zero. Leave out end_pos (--end-pos), or choose only its token, as with tokens='last'."
            )
        return Rows(centroids, activations, batch.first + example, position, token)

    def positions(self, batch: Batch) -> Pos:
        """Return those that get a row."""
        if self.tokens == "all":
            return None
        model, is_image = self.anatomy.model, batch.input.ndim == 4
        patch = patch_size_of(model) if is_image else None
        if self.tokens == "last" and not is_image:
            return [-1]
        if self.tokens == "cls" and (has_class_token(model) if is_image else not self.anatomy.is_causal):
            return [0]
        if self.tokens == "patches" and patch is not None:
            # They come last, after the class token and any registers.
            return slice(-(batch.input.shape[2] // patch) * (batch.input.shape[3] // patch), None)
        raise CentroidError(
            f"tokens={self.tokens!r} doesn't suit this model. Use 'all'; 'last' for text; 'cls' for a bidirectional "
            "model with a class token; or 'patches' for a vision transformer."
        )
