"""Readouts that point toward a token or a class."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import Any, cast

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.nn import functional

from lch_lens.calls import warn
from lch_lens.data.batching import Preprocessor
from lch_lens.engine.batch import Batch
from lch_lens.engine.centroids.centroid import Request
from lch_lens.engine.centroids.closed_form import Centroid
from lch_lens.engine.forward import Read, run
from lch_lens.engine.positions import EndPos, Pos, TokenLayout, is_own
from lch_lens.engine.reads import Activation, Arguments
from lch_lens.errors import CentroidError
from lch_lens.models import Anatomy, Located
from lch_lens.models.parts.sites import Site
from lch_lens.models.parts.unembed import Unembed, through_norm
from lch_lens.models.pretrained.tokens import vocabulary_texts
from lch_lens.spans import Span

Target = str | int | Sequence[str | int] | None
EARLIER_POSITION = (
    "An aimed score at an earlier position is about that position's own next token, not about what follows the prompt. "
    "For a neuron's effect on the answer, use circuits.effects with by_position=True."
)


@dataclass(frozen=True)
class LogitDifference:
    """Each example's logit for one token, less that for another or else the mean logit."""

    toward: Int[Tensor, " batch"]
    versus: Int[Tensor, " batch"] | None
    ignores_mean = True

    def weights(self, vocab: int) -> Float[Tensor, "batch vocab"]:
        """Return the weight of each logit."""
        for ids in (self.toward, self.versus):
            if ids is not None and ids.max() >= vocab:
                raise CentroidError(f"This model has {vocab} logits, so there is none numbered {int(ids.max())}.")
        other = 1 / vocab if self.versus is None else functional.one_hot(self.versus, vocab)
        return functional.one_hot(self.toward, vocab).float() - other

    def __call__(self, logits: Float[Tensor, "batch *pos vocab"]) -> Float[Tensor, " batch"]:
        dtype = torch.promote_types(logits.dtype, torch.float32)
        summed = logits.reshape(len(logits), -1, logits.shape[-1]).sum(dim=1, dtype=dtype)
        return (summed * self.weights(logits.shape[-1]).to(summed)).sum(dim=-1)


def logit_number(preprocessor: Preprocessor, option: str, target: object) -> int:
    """Return the logit that a token, a class name or a number stands for."""
    if isinstance(target, Integral) and int(target) >= 0:
        return int(target)
    if not isinstance(target, str):
        raise CentroidError(f"{option}= takes a token, a class name or the number of a logit, not {target!r}.")
    if classes := preprocessor.anatomy.classes:
        return _class_number(classes, option, target)
    ids = preprocessor.answer_ids(target, option)
    pieces = vocabulary_texts(preprocessor.tokenizer, ids)
    if len(ids) != 1:
        raise CentroidError(
            f"{option}={target!r} is {len(ids)} tokens, {pieces}, and a logit belongs to one. "
            "Give one token, such as the first, or its number. A word within a sentence starts with a space."
        )
    return int(ids[0])


def _class_number(classes: Mapping[str, int], option: str, target: str) -> int:
    """A class may be given by its name, by one of the synonyms that ImageNet's names list, or by its number."""
    named = [name for name in classes if name == target] or [name for name in classes if target in name.split(", ")]
    if len(named) == 1:
        return classes[named[0]]
    if not named and target.isdecimal():
        return int(target)
    nearest = named or difflib.get_close_matches(target, classes, cutoff=0.3) or list(classes)[:3]
    raise CentroidError(f"{option}={target!r} doesn't name one of this model's classes. The nearest are {nearest}.")


def norms_after_mlps(anatomy: Anatomy, batch: Batch) -> dict[int, nn.Module | None]:
    """Return the norm or the scale between each MLP and the residual stream, as in Gemma 2, GLM-4 and DINOv2.

    Where a block has more of those than the two before its layers, a pass shows whether one is given the MLP's output.
    """
    found = {layer: anatomy.norm_after_mlp(layer) for layer in anatomy.mlp_layers() if anatomy.blocks}
    scales: dict[int, list[nn.Module]] = {}
    for layer in (layer for layer, known in found.items() if known is None):
        children = getattr(anatomy.blocks[layer], "original_component", anatomy.blocks[layer]).children()
        if len(own := [child for child in children if {weight.ndim for weight in child.parameters()} == {1}]) > 2:
            scales[layer] = own
    if scales:
        reads: dict[Any, Read] = {layer: Activation(anatomy.mlp(layer).end, optional=True) for layer in scales}
        reads |= {module: Arguments(module, optional=True) for own in scales.values() for module in own}
        seen = run(anatomy, batch, reads)
        for layer in scales.keys() & seen.keys():
            given = ((module, tensor) for module in scales[layer] if module in seen for tensor in seen[module][0][:1])
            found[layer] = next(
                (m for m, tensor in given if torch.equal(tensor.flatten(), seen[layer].tensor.flatten())), None
            )
    return found


class LogitReadout:
    """`toward=` and `versus=`: each is one target, or a list with one for each example."""

    def __init__(self, preprocessor: Preprocessor, toward: Target, versus: Target, n_examples: int | None) -> None:
        if toward is None:
            raise CentroidError("versus= needs toward=: the readout is the first's logit less the second's.")
        self.preprocessor, self.anatomy = preprocessor, preprocessor.anatomy
        self._toward, self._versus = self._ids("toward", toward, n_examples), None
        if versus is not None:
            self._versus = self._ids("versus", versus, n_examples)
            if (self._toward == self._versus).any():
                raise CentroidError("toward= and versus= are the same token, so their difference is zero.")
        self._norms: dict[int, nn.Module | None] | None = None
        self._last: tuple[Batch, Tensor] | None = None

    def _ids(self, option: str, targets: Target, n_examples: int | None) -> Tensor:
        if isinstance(targets, Tensor):
            targets = targets.tolist()
        if not isinstance(targets, Sequence) or isinstance(targets, str):
            return torch.tensor(logit_number(self.preprocessor, option, targets), device="cpu")
        if len(targets) != n_examples:
            raise CentroidError(f"{option}= lists {len(targets)} targets for {n_examples} examples. Give one for each.")
        return torch.tensor([logit_number(self.preprocessor, option, target) for target in targets], device="cpu")

    def difference(self, batch: Batch) -> LogitDifference:
        """Return the logit difference of a batch's examples."""

        def of(ids: Tensor) -> Tensor:
            return ids[batch.first : batch.first + len(batch)] if ids.ndim else ids[None]

        return LogitDifference(of(self._toward), None if self._versus is None else of(self._versus))

    @cached_property
    def _unembed(self) -> Unembed | None:
        return self.anatomy.unembed()

    def readout(self, located: Located, batch: Batch) -> Tensor | Callable[[Tensor], Tensor]:
        """Return what raises the logit difference at a span's end, by the direct path to the logits."""
        span = located.span
        if span._kind is None and span.end is None:
            return self.difference(batch)
        if not (span._kind or self.anatomy.is_residual(located.end)):
            raise CentroidError(f"toward= needs a span that ends in the residual stream or at the output, not {span}.")
        if span._kind and self.anatomy.is_in_encoder(span._layers[-1]):
            raise CentroidError(
                f"{span} is in the encoder, which has no direct path to the logits. Aim a decoder's layer, or use "
                "circuits.effects."
            )
        norm = None if located.mlp is None else self._norm_after(located.mlp.layer, batch)
        if self._unembed is None:
            if self._last is None or self._last[0] is not batch:
                self._last = batch, self._through_head(batch)
            return self._last[1] if norm is None else through_norm(norm, self._last[1], self.anatomy.like)
        unembedding = self._unembed.unembedding
        if self._last is None or (self._last[0] is not batch and self.is_per_example):
            dtype = torch.promote_types(unembedding.dtype, torch.float32)
            weights = self.difference(batch).weights(unembedding.shape[1]).to(unembedding.device, dtype)
            self._last = batch, through_norm(self._unembed.norm, weights @ unembedding.T.to(dtype), unembedding)
        direction = self._last[1]
        if norm is not None:
            direction = through_norm(norm, direction, unembedding)
        return direction[:, None] if self.is_per_example else direction[0]

    def _through_head(self, batch: Batch) -> Float[Tensor, "batch pos d_model"]:
        """Return the gradient of the logit difference in the last block's output, whatever lies between them."""
        anatomy = self.anatomy
        refusal = CentroidError(
            "toward= follows the residual stream to the logits, and this model has no such direct path: it has no "
            "blocks, or each ends in a norm, as BERT's do. Pass a span that ends at the output, such as span=Span(), "
            "or a readout=."
        )
        if not anatomy.blocks:
            raise refusal
        if not anatomy.has_logits:
            raise CentroidError(
                "toward= names a logit, and this model has no head that gives any. Load one that has, or pass readout=."
            )
        last = anatomy.locate(Span.blocks(-1)).end
        norms = [m for m in anatomy.blocks[-1].modules() if {w.ndim for w in m.parameters(recurse=False)} == {1}]
        width = max((len(next(norm.parameters())) for norm in norms), default=0)
        norms = [norm for norm in norms if len(next(norm.parameters())) == width]  # Not those within a head.
        reads: dict[Any, Read] = {
            norm: Activation(Site("a norm", norm, tokenwise=True), optional=True) for norm in norms
        }
        reads |= {"last": Activation(last)}
        reads["head"] = Centroid(Located(Span(last.name), last, anatomy.output_site()), Request(self.difference(batch)))
        seen = run(anatomy, batch, reads)
        if any(norm in seen and torch.equal(seen[norm].tensor, seen["last"].tensor) for norm in norms):
            raise refusal
        return seen["head"].centroid.to(torch.promote_types(anatomy.like.dtype, torch.float32))

    def _norm_after(self, layer: int, batch: Batch) -> nn.Module | None:
        if self._norms is None:
            self._norms = norms_after_mlps(self.anatomy, batch)
        return self._norms.get(layer)

    def warn_if_earlier(self, batch: Batch, located: Located | None, pos: Pos, end_pos: EndPos) -> None:
        """Point out that a score before the last token isn't about the answer that follows the prompt."""
        if not (batch.is_text and self.anatomy.is_causal):
            return
        read = pos if end_pos is None or is_own(end_pos) or located is None or located.mlp is not None else end_pos
        layout = TokenLayout("the tokens", 1, batch.token_mask.cpu().numpy())
        if not torch.equal(*(cast(Tensor, layout.mask(batch.input, each, "pos")) for each in (read, -1))):
            warn(EARLIER_POSITION)

    @property
    def is_per_example(self) -> bool:
        """Whether each example has targets of its own."""
        return bool(self._toward.ndim or (self._versus is not None and self._versus.ndim))
