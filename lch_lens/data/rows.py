"""A batch's centroids as rows, which stores, SAEs and probes are made from.

A row is one span's centroid at one token of one example. Padding gets no row, and each row records the example, the
position and the token that it came from.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from lch_lens.calls import warn
from lch_lens.engine.batch import Batch
from lch_lens.engine.centroids.centroid import NotFinite, Request, SpanResult
from lch_lens.engine.centroids.centroid_reads import centroid_reads
from lch_lens.engine.centroids.readout import Readout, check_readout
from lch_lens.engine.flow.model_heads import known_heads
from lch_lens.engine.forward import run
from lch_lens.engine.interfaces import Read
from lch_lens.engine.positions import EndPos, Pos, is_own
from lch_lens.engine.reads import Activation
from lch_lens.errors import CentroidError, DataError, SpanError, check_choice
from lch_lens.models import Anatomy
from lch_lens.models.pretrained.preprocessing import has_class_token, patch_size_of
from lch_lens.spans import Span

Tokens = Literal["all", "last", "cls", "patches"]
"""Which tokens of each example get a row: all, the last, the class token, or an image's patches."""


@dataclass(frozen=True)
class Rows:
    """Rows of centroids, and where each row came from."""

    centroids: list[Float[Tensor, "row d"]]
    """One tensor for each span."""
    activations: list[Float[Tensor, "row d_end"]]
    """For each span, its end tensor at the same tokens. The list is empty unless activations were asked for."""
    example: Int[Tensor, " row"]
    """The index in the data of each row's example."""
    position: Int[Tensor, " row"]
    """Each row's position in its example, not counting padding."""
    token: Int[Tensor, " row"]
    """Each row's token id, or -1 where the rows don't belong to tokens of the input."""

    def to(self, device: torch.device | str) -> Rows:
        """Return these centroids, with any activations and the record of where each came from, on a device."""
        return self._map(lambda tensor: tensor.to(device))

    def where(self, keep: Bool[Tensor, " row"]) -> Rows:
        """Return the rows at which `keep` is true. If that is all of them, nothing is copied."""
        if keep.all():
            return self
        return self._map(lambda tensor: tensor[keep])

    def _map(self, function: Callable[[Tensor], Tensor]) -> Rows:
        """Return a copy with `function` applied to every tensor, so that moving or filtering keeps them all in step."""
        return Rows(
            centroids=[function(tensor) for tensor in self.centroids],
            activations=[function(tensor) for tensor in self.activations],
            example=function(self.example),
            position=function(self.position),
            token=function(self.token),
        )

    @classmethod
    def concatenate(cls, parts: Sequence[Rows]) -> Rows:
        """Return the rows of several batches, one batch after another."""
        centroids_by_span = zip(*(part.centroids for part in parts), strict=True)
        activations_by_span = zip(*(part.activations for part in parts), strict=True)
        return cls(
            centroids=[torch.cat(tensors) for tensors in centroids_by_span],
            activations=[torch.cat(tensors) for tensors in activations_by_span],
            example=torch.cat([part.example for part in parts]),
            position=torch.cat([part.position for part in parts]),
            token=torch.cat([part.token for part in parts]),
        )


class _RowGrid:
    """Which cells of a `[batch, chosen position]` grid are real tokens, and so become rows."""

    def __init__(self, positions: Int[Tensor, "batch chosen"]) -> None:
        """`positions` has each cell's position in its example, or -1 for padding."""
        self._positions = positions
        self.example, self._column = (positions >= 0).nonzero(as_tuple=True)
        self.position = positions[self.example, self._column]

    def rows_of(self, tensor: Float[Tensor, "batch *chosen d"]) -> Float[Tensor, "row d"]:
        """Return one row for each of a padded tensor's real tokens. Without any padding, that needs no copy."""
        vectors = tensor.to(self._positions.device).reshape(*self._positions.shape, -1)
        has_padding = len(self.example) < self._positions.numel()
        return vectors[self.example, self._column] if has_padding else vectors.flatten(end_dim=1)


class RowMaker:
    """Called with a batch, computes the `Rows` of one or more spans from a single forward pass.

    Args:
        anatomy: The model's anatomy.
        spans: The spans. A repeated one counts once.
        tokens: Which tokens get a row.
        readout: The vector `v` of `Jᵀv`, or a function of the span's end. Defaults to ones.
        end_pos: The positions of the span's end that are summed, or "own" for each token's own. Defaults to all.
        activations: Whether each span's end tensor is wanted as rows too.
        warns: Whether to warn, at the first batch, if a token's row depends on the text after it.
    """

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
        self._has_fixed_end_pos = not is_own(end_pos) and end_pos is not None
        check_choice("tokens", tokens, get_args(Tokens))
        self.anatomy = anatomy
        self.spans = _distinct_spans(anatomy, spans)
        self._spans_follow_tokens = _all_follow_tokens(anatomy, self.spans)
        self.tokens = tokens
        self.end_pos = end_pos
        self.activations = activations
        self.readout = check_readout(readout)
        if isinstance(self.readout, Tensor) and self.readout.ndim != 1:
            raise CentroidError("Over a dataset, the readout is one vector for every token, or a function.")
        self._must_check_leak = warns and end_pos is None and tokens == "all"

    def __call__(self, batch: Batch) -> Rows:
        """Return a batch's centroids, a row a token. If one isn't finite, rerun the examples to name the faulty one."""
        self.warn_of_leak(batch)
        try:
            return self._compute_rows(batch)
        except NotFinite:
            for index in range(len(batch)):
                try:
                    self._compute_rows(batch.part(slice(index, index + 1)))
                except NotFinite as error:
                    raise DataError(f"In {batch.name(index)}: {error}") from error
            raise

    def warn_of_leak(self, batch: Batch) -> None:
        """Warn, for the first batch of text only, if a causal model's rows will hold information about later tokens.

        A centroid sums over all positions of its span's end. Through attention, later positions depend on earlier
        tokens, so an earlier token's centroid depends on the text after it.
        """
        if not (self._must_check_leak and batch.is_text):
            return
        self._must_check_leak = False
        if not self.anatomy.is_causal:
            return
        for span in self.spans:
            if self._crosses_attention(span, batch):
                warn(
                    f"{span} crosses attention, so each token's centroid depends on the text after it, and whatever "
                    'is trained on these rows can seem to predict the future. Pass end_pos="own" (--end-pos own) for '
                    "each token's own."
                )
                return

    def _crosses_attention(self, span: Span, batch: Batch) -> bool:
        """Return whether attention runs within a span, which lets a token's centroid depend on the text after it.

        For a span between hook names or modules, one example is run to see in which order the sites are reached.
        """
        if span._kind is not None:
            return span._kind != "mlp"
        located = self.anatomy.locate(span)
        reads: dict[object, Read] = {}
        for heads in known_heads(self.anatomy):
            reads[heads] = Activation(heads.site, shape_only=True, optional=True)
        reads["start"] = Activation(located.start, shape_only=True)
        reads["end"] = Activation(located.end, shape_only=True)
        order_reached = list(run(self.anatomy, batch.part(slice(0, 1)), reads))
        return order_reached.index("end") > order_reached.index("start") + 1

    def _compute_rows(self, batch: Batch) -> Rows:
        """Run one pass, and return the centroids, and any activations, at the batch's chosen tokens."""
        pos = self.positions(batch)
        request = Request(self.readout, self.end_pos, pos, self.activations)
        results = run(self.anatomy, batch, centroid_reads(self.anatomy, self.spans, request))
        self._check_layouts(results, len(batch))

        # All the spans start at tensors of one layout, so the first span's stands for all.
        first_result = results[self.spans[0]]
        layout = first_result.layout
        stand_in = batch.input.new_empty(len(batch), first_result.length, 1)
        places_from_one = layout.select(layout.token_numbers(stand_in), pos)
        grid = _RowGrid(places_from_one[..., 0] - 1)

        activations = []
        if self.activations:
            activations = [grid.rows_of(_end_activation(span, results[span], pos)) for span in self.spans]
        if batch.is_text and layout.axis is not None and self._spans_follow_tokens:
            token = batch.input[grid.example, grid.position]
        else:
            token = torch.full_like(grid.position, -1)
        centroids = [grid.rows_of(results[span].centroid) for span in self.spans]
        if self._has_fixed_end_pos:
            self._refuse_zero_rows(centroids)
        return Rows(centroids, activations, batch.first + grid.example, grid.position, token)

    def _check_layouts(self, results: Mapping[Span, SpanResult], n_examples: int) -> None:
        """Refuse spans whose centroids can't all have one row for each token, as their starts' axes don't line up."""
        for span, result in results.items():
            if len(result.centroid) != n_examples:
                raise SpanError(
                    f"{span} starts at a tensor whose first axis isn't the examples, as where it holds Swin's "
                    "windows, so it has no row for each token. Use Span.mlp or Span.blocks."
                )
        position_axes = {result.layout.axis for result in results.values()}
        lengths = {result.length for result in results.values()}
        if position_axes not in ({None}, {1}) or len(lengths) > 1:
            raise SpanError(
                f"Rows need spans that all start at [batch, pos, ...] tensors of one length, or all at tensors "
                f"without positions, and {self.spans} don't. Choose others, or take them separately."
            )

    def _refuse_zero_rows(self, centroids: Sequence[Float[Tensor, "row d"]]) -> None:
        """Refuse a centroid of zeros, which shows that its token can't affect the span's end at a fixed `end_pos`."""
        if not all(rows.any(dim=1).all() for rows in centroids):
            raise SpanError(
                f"With end_pos={self.end_pos!r}, some of these tokens have no bearing on the span's end, so their rows "
                "would be zero. Leave out end_pos (--end-pos), or choose only its token, as with tokens='last'."
            )

    def positions(self, batch: Batch) -> Pos:
        """Return the positions that `tokens` selects in a batch, or None for all. Refuse a choice that can't apply."""
        if self.tokens == "all":
            return None
        model = self.anatomy.model
        is_image = batch.input.ndim == 4
        if self.tokens == "last" and not is_image:
            return [-1]
        if self.tokens == "cls":
            starts_with_class_token = has_class_token(model) if is_image else not self.anatomy.is_causal
            if starts_with_class_token:
                return [0]
        if self.tokens == "patches" and is_image:
            patch_size = patch_size_of(model)
            if patch_size is not None:
                height, width = batch.input.shape[2:]
                n_patches = (height // patch_size) * (width // patch_size)
                return slice(-n_patches, None)  # They come last, after the class token and any registers.
        raise CentroidError(
            f"tokens={self.tokens!r} doesn't suit this model. Use 'all'; 'last' for text; 'cls' for a bidirectional "
            "model with a class token; or 'patches' for a vision transformer."
        )


def _distinct_spans(anatomy: Anatomy, spans: Span | Sequence[Span]) -> list[Span]:
    """Return one or more spans as a list without repeats, each checked against the model. Refuse an empty list."""
    if isinstance(spans, str) or not isinstance(spans, Sequence):
        spans = [spans]
    # Locating a span counts its layers from the start, so `Span.mlp(-1)` is seen to repeat the last MLP.
    distinct = list(dict.fromkeys(anatomy.locate(span).span for span in spans))
    if not distinct:
        raise SpanError("spans is empty. Pass at least one Span.")
    return distinct


def _all_follow_tokens(anatomy: Anatomy, spans: Sequence[Span]) -> bool:
    """Return whether the spans' positions are the input's tokens, as a decoder's aren't. Refuse a mix of both kinds."""
    follows = [anatomy.follows_tokens(anatomy.locate(span).start) for span in spans]
    if any(follows) and not all(follows):
        raise SpanError(
            f"Of {spans}, some follow the input's tokens and some have positions of their own, as a "
            "decoder's do. Take them separately, with spans= or layers=."
        )
    return all(follows)


def _end_activation(span: Span, result: SpanResult, pos: Pos) -> Tensor:
    """Return a span's end tensor at `pos`, to keep beside its centroids. Refuse if their positions don't match."""
    end = result.end
    assert end is not None
    start_has_positions = result.layout.axis is not None
    if start_has_positions and (end.layout.axis != 1 or end.activation.shape[1] != result.length):
        raise SpanError(f"{span} doesn't end with a vector for each token, so it has no matching activations.")
    return end.layout.select(end.activation, pos)
