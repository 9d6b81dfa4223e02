"""Which tokens an SAE covers, as its metadata says. Training, scoring, encoding and editing all ask `Coverage`.

A *sink* is a token on which a model parks its attention, and whose activations are many times the usual size. A few
sinks hold most of the variance, so they would take over an SAE's loss and its scores. The first position and BOS are
known in advance, and SAELens's own `seqpos_slice` and `exclude_special_tokens` state them. Some models also make a sink
of a later token, as Pythia does of the first full stop. Those are known by their size, which our record states.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from sae_lens import SAE
from sae_lens.util import get_special_token_ids
from torch import Tensor, nn

from lch_lens.data.rows import Rows, Tokens
from lch_lens.engine.batch import Batch
from lch_lens.engine.forward import ForwardPass
from lch_lens.engine.positions import TokenLayout
from lch_lens.errors import CentroidError, DataError
from lch_lens.models.parts.sites import Site
from lch_lens.models.pretrained.origin import config_of
from lch_lens.models.pretrained.preprocessing import published_processor
from lch_lens.models.pretrained.tokens import bos_of


@dataclass(frozen=True)
class SinkLimit:
    """A token is a sink if its row is further than `radius` from `centre`.

    The mean of a row's entries doesn't count, since TransformerLens's processing of the weights may take it out.
    """

    centre: list[float]
    radius: float

    def admits(self, rows: Float[Tensor, "*rows d"]) -> Bool[Tensor, "*rows"]:
        """Return which rows aren't sinks. A row that isn't finite is admitted, so that its fault isn't hidden."""
        distances = deviations_from(self._centre, rows).norm(dim=-1)
        return ~(distances.isfinite() & (distances > self.radius))

    @cached_property
    def _centre(self) -> Float[Tensor, " d"]:
        return torch.tensor(self.centre, device="cpu")


def deviations_from(centre: Float[Tensor, " d"], rows: Float[Tensor, "*rows d"]) -> Float[Tensor, "*rows d"]:
    """Return the vectors whose lengths a `SinkLimit` bounds."""
    deviations = rows.detach().float() - centre.to(rows.device, torch.float32)
    return deviations - deviations.mean(dim=-1, keepdim=True)


@dataclass(frozen=True)
class Coverage:
    """The rule by which an SAE covers a token: it must pass each of these tests."""

    positions: tuple[int | None, ...] = (None,)
    """The arguments of a `slice` of positions, which don't count padding."""
    context_size: int | None = None
    """The length from which a negative bound of `positions` counts back. Defaults to each example's own."""
    excluded_tokens: tuple[int, ...] = ()
    """The ids of tokens that are left out wherever they stand."""
    sink_limits: Mapping[str, SinkLimit] = field(default_factory=dict)
    """Limits on the "activations" at the span's end, and on its "centroids". Most SAEs have neither."""

    @property
    def limits_positions(self) -> bool:
        """Whether some positions may be left out."""
        return slice(*self.positions) not in (slice(None), slice(0, None))

    @property
    def is_everything(self) -> bool:
        """Whether every token is covered."""
        return not (self.limits_positions or self.excluded_tokens or self.sink_limits)

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> Coverage:
        """Return the coverage that `dataclasses.asdict` made into `fields`, which a checkpoint holds as JSON."""
        limits = {kind: SinkLimit(**limit) for kind, limit in fields["sink_limits"].items()}
        return cls(tuple(fields["positions"]), fields["context_size"], tuple(fields["excluded_tokens"]), limits)

    def write_to(self, sae: SAE) -> None:
        """State this coverage in the metadata of an SAE that has our record, as far as possible in SAELens's terms."""
        metadata = sae.cfg.metadata
        metadata.seqpos_slice = list(self.positions)
        metadata.exclude_special_tokens = list(self.excluded_tokens) or False
        metadata.lch_lens["sinks"] = asdict(self)["sink_limits"]

    def without_limits(self, *kinds: str) -> Coverage:
        """Return this coverage without its limits on some kinds of row, for a caller who doesn't have those."""
        return replace(self, sink_limits={kind: limit for kind, limit in self.sink_limits.items() if kind not in kinds})

    def mask(
        self,
        position: Int[Tensor, "*rows"],
        token: Int[Tensor, "*rows"],
        length: Int[Tensor, "*#rows"],
        *,
        activations: Float[Tensor, "*rows d_end"] | None = None,
        centroids: Float[Tensor, "*rows d"] | None = None,
    ) -> Bool[Tensor, "*rows"]:
        """Return which tokens are covered.

        Args:
            position: Each token's position among its example's real tokens.
            token: Each token's id, or -1 where it has none.
            length: How many real tokens its example has.
            activations: The unedited tensor that the SAE stands in for. It is needed only if it has a sink limit.
            centroids: The centroids, likewise.
        """
        is_covered = self._is_in_slice(position, length)
        for excluded in self.excluded_tokens:
            is_covered = is_covered & (token != excluded)
        return self._without_sinks(is_covered, {"activations": activations, "centroids": centroids})

    def _without_sinks(
        self, is_covered: Bool[Tensor, "*#rows"], rows_by_kind: Mapping[str, Tensor | None]
    ) -> Bool[Tensor, "*rows"]:
        """Return a mask of tokens without those whose rows are beyond a sink limit."""
        for kind, limit in self.sink_limits.items():
            rows = rows_by_kind.get(kind)
            if rows is None:
                raise DataError(
                    f"This SAE knows sinks by their {kind}, which these rows lack. Extract the store with "
                    "activations=True, or pass the model and the texts."
                )
            is_covered = is_covered & limit.admits(rows).to(is_covered.device)
        return is_covered

    def batch_mask(self, batch: Batch, n_positions: int, **rows_by_kind: Tensor) -> Bool[Tensor, "batch pos"]:
        """Return which tokens of a batch are covered, and aren't padding. The keywords are those of `mask`."""
        if batch.is_text:
            is_real = batch.token_mask
            token = batch.input
        else:
            is_real = torch.ones(len(batch), n_positions, dtype=torch.bool, device=batch.input.device)
            token = torch.tensor(-1, device=is_real.device)
        position = is_real.cumsum(dim=1) - 1
        return is_real & self.mask(position, token, position[:, -1:] + 1, **rows_by_kind)

    def pass_mask(
        self, forward: ForwardPass, site: Site, tensor: Tensor, layout: TokenLayout, **rows_by_kind: Tensor
    ) -> Bool[Tensor, "*rows"]:
        """Return which vectors of a site's `tensor` are covered in this pass, which may continue from a cache."""
        shape = tensor.shape[:-1]
        if layout.axis is None or len(shape) != 2:
            return self._without_sinks(tensor.new_ones(shape, dtype=torch.bool), rows_by_kind)
        stop = slice(*self.positions).stop
        if forward.input.n_past and not self.context_size and stop is not None and stop < 0:
            raise CentroidError(
                "This SAE's seqpos_slice counts from a text's end, which a pass that continues from a cache doesn't "
                "know. Set sae.cfg.metadata.context_size to the length of its training texts."
            )
        position = forward.positions_of(tensor, layout)
        token = forward.input.known_tokens
        if token is None or token.shape != shape or not forward.anatomy.follows_tokens(site):
            token = position.new_full((), -1)
        length = position[:, -1:] + 1
        return self.mask(position, token.to(position.device), length, **rows_by_kind).expand(shape)

    def row_mask(self, rows: Rows, lengths: Int[Tensor, " row"] | None = None) -> Bool[Tensor, " row"]:
        """Return which rows are covered. Their last activation, if they have any, must be what the SAE stands in for.

        Rows that aren't of whole examples need `lengths`, from `example_lengths`.
        """
        return self.mask(
            rows.position,
            rows.token,
            example_lengths(rows.example, rows.position) if lengths is None else lengths,
            activations=rows.activations[-1] if rows.activations else None,
            centroids=rows.centroids[0] if rows.centroids else None,
        )

    def select(self, rows: Rows) -> Rows:
        """Return only the rows that are covered."""
        return rows if self.is_everything else rows.where(self.row_mask(rows))

    def _is_in_slice(self, position: Int[Tensor, "*rows"], length: Int[Tensor, "*#rows"]) -> Bool[Tensor, "*rows"]:
        """Return which positions are within `positions`."""
        bounds = slice(*self.positions)
        end = self.context_size or length
        start = bounds.start or 0
        from_start = position - (start if start >= 0 else end + start)
        is_inside = (from_start >= 0) & (from_start % (bounds.step or 1) == 0)
        if bounds.stop is None:
            return is_inside
        return is_inside & (position < (bounds.stop if bounds.stop >= 0 else end + bounds.stop))


def example_lengths(example: Int[Tensor, " row"], position: Int[Tensor, " row"]) -> Int[Tensor, " row"]:
    """Return for each row the number of tokens in its example."""
    _, index = example.unique(return_inverse=True)
    return torch.zeros_like(position).scatter_reduce(0, index, position + 1, "amax")[index]


def coverage_of(sae: SAE, model: nn.Module | None, tokenizer: Any = None, *, tokens: Tokens | None = None) -> Coverage:
    """Return which tokens an SAE covers. BOS is left out even if the metadata keeps it, as it would swamp any score.

    Args:
        sae: Any SAE or transcoder.
        model: Its model, which names the special tokens. It may be None if `tokenizer` does.
        tokenizer: Defaults to the model's.
        tokens: The rows that are asked for, by default those that the SAE was trained on. With "cls", a class token
            doesn't count as BOS.
    """
    metadata = sae.cfg.metadata
    record = metadata.lch_lens or {}
    coverage = Coverage(
        positions=tuple(metadata.seqpos_slice or (None,)),
        context_size=metadata.context_size,
        excluded_tokens=_excluded_tokens(metadata.exclude_special_tokens, model, tokenizer),
        sink_limits={kind: SinkLimit(**limit) for kind, limit in (record.get("sinks") or {}).items()},
    )
    bos = None if (tokens or record.get("tokens")) == "cls" else _bos(model, tokenizer)
    if bos is None or bos in coverage.excluded_tokens:
        return coverage
    return replace(coverage, excluded_tokens=(*coverage.excluded_tokens, bos))


def _bos(model: nn.Module | None, tokenizer: Any) -> int | None:
    """Return a model's BOS, whether or not its tokenizer is at hand. BERT's config, for one, doesn't name it."""
    bos = bos_of(model, tokenizer)
    if bos is None and config_of(model) is not None:
        return bos_of(model, _find_tokenizer(model, tokenizer))
    return bos


def _find_tokenizer(model: nn.Module | None, tokenizer: Any) -> Any:
    """Return the given tokenizer, or else the model's, or else None."""
    if tokenizer is None and model is not None:
        with suppress(CentroidError):  # A plain module may have no tokenizer.
            return published_processor(model, images=False)
    return tokenizer


def _excluded_tokens(excluded: bool | list[int] | None, model: nn.Module | None, tokenizer: Any) -> tuple[int, ...]:
    """Return the ids that SAELens's `exclude_special_tokens` stands for: a list's own, or for True the tokenizer's."""
    if excluded is not True:
        return tuple(excluded or ())
    ids = get_special_token_ids(_find_tokenizer(model, tokenizer))
    if not ids:
        raise CentroidError(
            "This SAE leaves out special tokens, and there is no tokenizer to name them. Pass the model with its "
            "tokenizer, or set sae.cfg.metadata.exclude_special_tokens to their ids."
        )
    return tuple(ids)
