"""Readouts that aim a centroid at a token or a class, for `toward=` and `versus=`.

The readout is the `v` of `Jᵀv`. For a span that ends at the logits, it is the logit difference itself. For a span that
ends in the residual stream, it is the direction there that raises the logit difference by the direct path, skipping
all later blocks. Where the model ends in one norm and one linear map, that direction is the difference of the
unembedding's columns, taken back through the norm's gain. For any other head it is the gradient of the logit
difference in the last block's output. If a norm lies between an MLP and the stream, the direction goes back through
that norm too.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import ClassVar, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.nn import functional

from lch_lens.calls import warn
from lch_lens.data.batching import Preprocessor
from lch_lens.engine.batch import Batch
from lch_lens.engine.centroids.centroid import Request
from lch_lens.engine.centroids.centroid_reads import Centroid
from lch_lens.engine.flow.mlp_norms import norms_after_mlps
from lch_lens.engine.forward import run
from lch_lens.engine.interfaces import Read
from lch_lens.engine.positions import EndPos, Pos, TokenLayout, is_own
from lch_lens.engine.reads import Activation
from lch_lens.errors import CentroidError
from lch_lens.models import Anatomy, Located
from lch_lens.models.parts.block_norms import stream_wide_norms
from lch_lens.models.parts.mlp_layouts import takes_residual
from lch_lens.models.parts.sites import Site
from lch_lens.models.parts.unembed import Unembed, through_norm
from lch_lens.models.pretrained.tokens import vocabulary_texts
from lch_lens.spans import Span

Target = str | int | Sequence[str | int] | None
"""A token, a class name or a logit's index; or a list with one for each example."""

_NO_DIRECT_PATH = (
    "toward= follows the residual stream to the logits, and this model has no such direct path: it has no "
    "blocks, or each ends in a norm, as BERT's do. Pass a span that ends at the output, such as span=Span(), "
    "or a readout=."
)


@dataclass(frozen=True)
class LogitDifference:
    """A function of the logits: each example's logit for one token, less the logit for another or the mean logit."""

    toward: Int[Tensor, " batch"]
    """The index of the logit that is added. It has one entry if all examples share it."""
    versus: Int[Tensor, " batch"] | None
    """The index of the logit that is subtracted. None subtracts the mean of all logits."""
    ignores_mean: ClassVar[bool] = True
    """Adding a constant to all logits changes nothing, so this readout is valid on weights that were centred."""

    def weights(self, vocab: int) -> Float[Tensor, "batch vocab"]:
        """Return the coefficient of each of the `vocab` logits in the difference. Refuse an index past the last."""
        for ids in (self.toward, self.versus):
            if ids is not None and ids.max() >= vocab:
                raise CentroidError(f"This model has {vocab} logits, so there is none numbered {int(ids.max())}.")
        subtracted = 1 / vocab if self.versus is None else functional.one_hot(self.versus, vocab)
        return functional.one_hot(self.toward, vocab).float() - subtracted

    def __call__(self, logits: Float[Tensor, "batch *pos vocab"]) -> Float[Tensor, " batch"]:
        """Return each example's logit difference, summed over any positions, in float32 or finer."""
        vocab = logits.shape[-1]
        dtype = torch.promote_types(logits.dtype, torch.float32)
        summed = logits.reshape(len(logits), -1, vocab).sum(dim=1, dtype=dtype)
        return (summed * self.weights(vocab).to(summed)).sum(dim=-1)


def logit_number(preprocessor: Preprocessor, option: str, target: object) -> int:
    """Return the index of the logit that a token, a class name or a number stands for.

    `option` is the name of the argument in which the user gave the `target`, for messages.
    """
    check_boolean_target(preprocessor.anatomy, option, target)
    if isinstance(target, Integral) and int(target) >= 0:
        return int(target)
    if not isinstance(target, str):
        raise CentroidError(f"{option}= takes a token, a class name or the number of a logit, not {target!r}.")
    classes = preprocessor.anatomy.classes
    if classes:
        return classes.index(target, option)
    ids = preprocessor.answer_ids(target, option)
    if len(ids) != 1:
        pieces = vocabulary_texts(preprocessor.tokenizer, ids)
        raise CentroidError(
            f"{option}={target!r} is {len(ids)} tokens, {pieces}, and a logit belongs to one. "
            "Give one token, such as the first, or its number. A word within a sentence starts with a space."
        )
    return int(ids[0])


def check_boolean_target(anatomy: Anatomy, option: str, target: object) -> None:
    """Refuse True or False in the user's argument `option`, unless they can mean a classifier's classes 1 and 0.

    Python counts them as those numbers, which on a language model would silently score two unrelated tokens.
    """
    if not isinstance(target, bool):
        return
    predicts_tokens = anatomy.is_causal or anatomy.is_encoder_decoder or anatomy.unembed_module() is not None
    if predicts_tokens and not anatomy.classes:
        raise CentroidError(
            f"In {option}=, {target} is a boolean, which a language model would score as token number {int(target)}. "
            f'Give the word as a text, such as " {target}", or give its token\'s number.'
        )
    labels = anatomy.classes.labels if anatomy.classes else {}
    for number, name in labels.items():
        named_value = {"true": True, "false": False}.get(name.lower())
        if named_value is not None and number != int(named_value):
            raise CentroidError(
                f"In {option}=, {target} would mean class {int(target)}, but this model's class {name!r} is {number}. "
                "Give the class's name as a text."
            )


class _CachedDirection(NamedTuple):
    """The readout's direction in the last block's output, kept so that it isn't computed again for each layer."""

    batch: Batch
    """The batch that it was computed for."""
    direction: Tensor


class LogitReadout:
    """The user's `toward=` and `versus=`, from which it makes the readout for any span and batch.

    Args:
        preprocessor: Tokenises targets that are texts.
        toward: The logit to raise: one for all examples, or a list with one for each.
        versus: The logit that it is compared with, in the same form. Defaults to the mean logit.
        n_examples: The number of examples in the data, which a list has to match.
    """

    def __init__(self, preprocessor: Preprocessor, toward: Target, versus: Target, n_examples: int | None) -> None:
        if toward is None:
            raise CentroidError("versus= needs toward=: the readout is the first's logit less the second's.")
        self.preprocessor = preprocessor
        self.anatomy = preprocessor.anatomy
        self._toward = self._logit_numbers("toward", toward, n_examples)
        self._versus = None if versus is None else self._logit_numbers("versus", versus, n_examples)
        if self._versus is not None and (self._toward == self._versus).any():
            raise CentroidError("toward= and versus= are the same token, so their difference is zero.")
        self._norms_after_mlps: dict[int, nn.Module | None] | None = None
        self._cached: _CachedDirection | None = None

    def _logit_numbers(self, option: str, targets: Target, n_examples: int | None) -> Int[Tensor, " *example"]:
        """Return the logit's index for one target as a scalar, or for a list as a vector with one for each example."""
        if isinstance(targets, Tensor):
            targets = targets.tolist()
        if not isinstance(targets, Sequence) or isinstance(targets, str):
            return torch.tensor(logit_number(self.preprocessor, option, targets), device="cpu")
        if len(targets) != n_examples:
            raise CentroidError(f"{option}= lists {len(targets)} targets for {n_examples} examples. Give one for each.")
        return torch.tensor([logit_number(self.preprocessor, option, target) for target in targets], device="cpu")

    @property
    def is_per_example(self) -> bool:
        """Whether `toward` or `versus` is a list, so that the readout may differ between examples."""
        return self._toward.ndim > 0 or (self._versus is not None and self._versus.ndim > 0)

    def difference(self, batch: Batch) -> LogitDifference:
        """Return the function that gives the logit difference of each of a batch's examples."""

        def for_batch(ids: Int[Tensor, " *example"]) -> Int[Tensor, " batch"]:
            """Return the batch's part of a list of targets, or a shared target as a vector that broadcasts."""
            return ids[batch.first : batch.first + len(batch)] if ids.ndim else ids[None]

        versus = None if self._versus is None else for_batch(self._versus)
        return LogitDifference(for_batch(self._toward), versus)

    @cached_property
    def _unembed(self) -> Unembed | None:
        """The model's final norm and unembedding matrix. None if its head is anything more than those two."""
        return self.anatomy.unembed()

    def readout(self, located: Located, batch: Batch) -> Tensor | Callable[[Tensor], Tensor]:
        """Return the readout at a span's end that raises a batch's logit difference, by the direct path.

        It is the logit difference itself if the span ends at the logits, and otherwise a direction at the span's end.
        """
        span = located.span
        if span._kind is None and span.end is None:
            return self.difference(batch)
        self._check_direct_path(located)
        norm = None if located.mlp is None else self._norm_after_mlp(located.mlp.layer, batch)
        if norm is not None and takes_residual(norm):
            raise CentroidError(
                "This model rescales its residual stream after each MLP, so the unembedding doesn't give an MLP's "
                "direct path to the logits. Pass span=Span(), or leave out toward=."
            )
        if self._unembed is None:
            gradient = self._direction_through_head(batch)
            return gradient if norm is None else through_norm(norm, gradient, self.anatomy.activation_template)
        direction = self._direction_from_unembedding(self._unembed, batch)
        if norm is not None:
            direction = through_norm(norm, direction, self._unembed.unembedding)
        # It has to broadcast to [batch, pos, d_model].
        return direction[:, None] if self.is_per_example else direction[0]

    def _check_direct_path(self, located: Located) -> None:
        """Refuse a span whose end isn't in, or added to, the residual stream that leads to the logits."""
        span = located.span
        if span._kind is None:
            if not self.anatomy.is_residual(located.end):
                raise CentroidError(
                    f"toward= needs a span that ends in the residual stream or at the output, not {span}."
                )
        elif self.anatomy.is_in_encoder(span._layers[-1]):
            raise CentroidError(
                f"{span} is in the encoder, which has no direct path to the logits. Aim a decoder's layer, or use "
                "circuits.effects."
            )

    def _norm_after_mlp(self, layer: int, batch: Batch) -> nn.Module | None:
        """Return the norm between a layer's MLP and the stream, or None. All layers' are found at the first call."""
        if self._norms_after_mlps is None:
            self._norms_after_mlps = norms_after_mlps(self.anatomy, batch)
        return self._norms_after_mlps.get(layer)

    def _direction_from_unembedding(self, unembed: Unembed, batch: Batch) -> Float[Tensor, "batch d_model"]:
        """Return the direction before the final norm that raises the logit difference, from the weights alone.

        It has one row if all examples share their targets, and is then computed only once.
        """
        if self._cached is None or (self.is_per_example and self._cached.batch is not batch):
            unembedding = unembed.unembedding
            dtype = torch.promote_types(unembedding.dtype, torch.float32)
            weights = self.difference(batch).weights(unembedding.shape[1]).to(unembedding.device, dtype)
            after_norm = weights @ unembedding.T.to(dtype)
            self._cached = _CachedDirection(batch, through_norm(unembed.norm, after_norm, unembedding))
        return self._cached.direction

    def _direction_through_head(self, batch: Batch) -> Float[Tensor, "batch pos d_model"]:
        """Return the logit difference's gradient in the last block's output, computed once a batch for all layers."""
        if self._cached is None or self._cached.batch is not batch:
            self._cached = _CachedDirection(batch, self._head_gradient(batch))
        return self._cached.direction

    def _head_gradient(self, batch: Batch) -> Float[Tensor, "batch pos d_model"]:
        """Return the logit difference's gradient in the last block's output, for a head that isn't a norm and matrix.

        Refuse a model whose last block ends in a norm, since what earlier blocks write doesn't reach its head directly.
        """
        anatomy = self.anatomy
        if not anatomy.blocks:
            raise CentroidError(_NO_DIRECT_PATH)
        if not anatomy.has_logits:
            raise CentroidError(
                "toward= names a logit, and this model has no head that gives any. Load one that has, or pass readout=."
            )
        stream_end = anatomy.locate(Span.blocks(-1)).end
        head = Located(Span(stream_end.name), stream_end, anatomy.output_site())
        norms = stream_wide_norms(anatomy.blocks[-1])
        reads: dict[object, Read] = {
            norm: Activation(Site("a norm", norm, tokenwise=True), optional=True) for norm in norms
        }
        reads["stream"] = Activation(stream_end)
        reads["head"] = Centroid(head, Request(self.difference(batch)))
        results = run(anatomy, batch, reads)
        norm_outputs = [results[norm].tensor for norm in norms if norm in results]
        if any(torch.equal(output, results["stream"].tensor) for output in norm_outputs):
            raise CentroidError(_NO_DIRECT_PATH)
        return results["head"].centroid.to(torch.promote_types(anatomy.activation_template.dtype, torch.float32))

    def warn_if_earlier(self, batch: Batch, located: Located | None, pos: Pos, end_pos: EndPos) -> None:
        """Warn if a causal model's logits are aimed at anywhere but the last token, where the prompt's answer is read.

        Args:
            batch: A batch of the data.
            located: The sweep's span, or None if each neuron's span is its own MLP.
            pos: The positions that are scored.
            end_pos: The positions at which the span's end is read.
        """
        if not (batch.is_text and self.anatomy.is_causal):
            return
        is_within_one_mlp = located is None or located.mlp is not None  # An MLP doesn't mix positions.
        is_read_at_pos = end_pos is None or is_own(end_pos) or is_within_one_mlp
        read_positions = pos if is_read_at_pos else end_pos
        layout = TokenLayout("the tokens", 1, batch.token_mask.cpu().numpy())
        read_mask = layout.mask(batch.input, read_positions, "pos")
        last_token_mask = layout.mask(batch.input, -1, "pos")
        assert read_mask is not None
        assert last_token_mask is not None
        if not torch.equal(read_mask, last_token_mask):
            warn(
                "An aimed score at an earlier position is about that position's own next token, not about what follows "
                "the prompt. For a neuron's effect on the answer, use circuits.effects with by_position=True."
            )
