"""Which centroids survive TransformerLens's weight processing, which are recovered, and which are refused.

- An MLP's centroid is recovered from the checkpoint's weights, which `original_weights.py` reads.
- An attention layer's is refused.
- Any other span must start and end at tensors that processing keeps. Centring removes the mean of the residual stream
  and of the logits, so a readout at those must ignore the mean. For a span of whole blocks, the mean is put back from
  the row sums of the checkpoint's weights.

Each refusal ends with the line of code that loads the model without processing.
"""

from __future__ import annotations

import re
from abc import abstractmethod
from functools import cached_property, partial
from typing import Literal, cast

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from lch_lens.errors import ProcessedWeightsError
from lch_lens.models.anatomy import Anatomy
from lch_lens.models.anatomy.processed_weights import Later, LostRowSums
from lch_lens.models.anatomy.span_lookup import Located
from lch_lens.models.hook_inspection import wiring_hooks
from lch_lens.models.hosts.original_weights import (
    Unrecoverable,
    is_centred,
    last_recovered,
    load_checkpoint,
    original_row_sums,
    original_weights,
)
from lch_lens.models.parts.mlp import Mlp, MlpWeights
from lch_lens.models.parts.sites import EMBEDDINGS, MODEL_INPUT, main_output
from lch_lens.models.parts.unhooked_calls import untapped
from lch_lens.models.pretrained.origin import Origin, load_plain, origin_of

_RESIDUAL = re.compile(
    rf"{EMBEDDINGS}|{MODEL_INPUT}|hook_(pos_)?embed|(pos_)?embed\.hook_out"
    r"|blocks\.\d+(\.hook_(in|out|resid_pre|resid_mid|resid_post|attn_out|mlp_out))?"
)
"""The sites of the residual stream and of what is added to it. Processing keeps these, but for each vector's mean."""
_NEURONS = re.compile(r"blocks\.\d+\.mlp\.(hook_(pre|pre_linear|post)|(in|gate)\.hook_out|out\.hook_in)")
"""The sites of an MLP's neurons, which processing keeps exactly."""
_INSIDE_HEADS = re.compile(r"blocks\.\d+\.attn\.(hook_([qkvz]|rot_[qk]|attn_scores)|[qkv]\.hook_out|o\.hook_in)")
"""The sites in attention that processing keeps up to a constant. The pattern isn't one: its gradient changes."""
_AFTER_VALUE_BIASES = ("hook_v", "hook_z", "v.hook_out", "o.hook_in")
"""The endings of the sites that shift by a constant when processing moves the value biases to the output."""
_ORTHONORMAL_TOLERANCE = 0.05
"""How far the dot products of rows may be from 0 and 1, for the rows to count as orthonormal."""


class WeightRecovery(Anatomy):
    """Recovers or refuses results on a model whose weights TransformerLens may have processed."""

    # ---- Spans that are differentiated by autograd

    def check_recoverable(self, located: Located, readout: object) -> Literal["mean", None]:
        """Refuse a span whose centroid, taken by autograd on the processed weights, would not be the checkpoint's.

        Returns "mean" if centring removed the mean of the span's end, and the caller can deal with that: by testing
        whether a readout function reads the mean, or with `lost_row_sums`.
        """
        if self.processing is None:
            return None
        what = f"The centroid of {located.span}"
        if located.span._kind in ("mlp", "attn"):
            if self._changed_matrices:
                raise self._refusal(what, _why_layer_is_lost(located))
            return None
        self._require_unrefactored(located, what)
        start = located.start.name
        if not any(kept.fullmatch(start) for kept in (_RESIDUAL, _NEURONS, _INSIDE_HEADS)):
            raise self._refusal(what, f"that can change the tensor at {start!r}")
        if not self._end_lost_its_mean(located, readout, what) or ignores_mean(readout):
            return None
        if callable(readout) or located.span._kind == "blocks":
            return "mean"
        raise self._refusal(what, f"centring removed the very sum that is differentiated at {located.end.name}")

    @property
    def _changed_matrices(self) -> bool:
        """Whether processing folded or centred the blocks' matrices, which changes the centroid of every layer."""
        return self.processing is not None and (self.processing.folded or self.processing.centred)

    def _end_lost_its_mean(self, located: Located, readout: object, what: str) -> bool:
        """Return whether weight processing centred the tensor at a span's end, so that a readout can't see its mean.

        If processing changed that tensor in any other way, the result that `what` names is refused.
        """
        end = located.end.name
        # A constant shift leaves the gradient of a fixed direction alone, but not that of a readout function.
        shift_matters = end.endswith(_AFTER_VALUE_BIASES) and callable(readout)
        if _NEURONS.fullmatch(end) or (_INSIDE_HEADS.fullmatch(end) and not shift_matters):
            return False
        ends_at_logits = located.span.end is None and located.span._kind is None
        if ends_at_logits:
            return hasattr(self.model, "unembed") and bool(is_centred(self.model.W_U, dim=1))
        if _RESIDUAL.fullmatch(end):
            return self.processing is not None and self.processing.centred
        raise self._refusal(what, f"that can change the tensor at {end!r}")

    def _require_unrefactored(self, located: Located, what: str) -> None:
        """Refuse a span that starts or ends inside heads whose basis `refactor_factored_attn_matrices` has changed."""
        for name in (located.start.name, located.end.name):
            if _INSIDE_HEADS.fullmatch(name) and self._is_refactored(layer=int(name.split(".")[1])):
                raise self._refusal(what, f"refactoring attention's matrices changed the tensor at {name!r}")

    def _is_refactored(self, layer: int) -> bool:
        """Return whether `refactor_factored_attn_matrices` ran on a layer, which leaves a head's `W_O` orthonormal.

        Weights that can't be read count as refactored, so that the span is refused.
        """
        heads = self.units("heads", layer)
        if heads.writer is None:
            return True
        rows = heads.writer()[: heads.width].detach().float()
        identity = torch.eye(heads.width, device="cpu").to(rows)
        return bool((rows @ rows.T - identity).abs().max() < _ORTHONORMAL_TOLERANCE)

    def lost_row_sums(self, located: Located, later: Later) -> list[LostRowSums]:
        """Return the row sums that centring took from the heads' and the neurons' output weights in a `Span.blocks`.

        The sum of the checkpoint's residual stream is that of the processed one, plus each unit's value times its row
        sum. That holds only if nothing else writes to the stream, so other blocks are refused. `later` defers the check
        that the weights weren't edited.
        """
        what = f"The centroid of {located.span}"
        first_layer, last_layer = located.span._layers
        layers = range(first_layer, last_layer + 1)
        writers = self.every_unit(layers)
        has_heads_and_neurons = len(writers) == 2 * len(layers)
        if not has_heads_and_neurons or any(self.norm_after_mlp(layer) is not None for layer in layers):
            raise self._refusal(what, "only blocks that add attention and a plain or gated MLP are recovered")

        def refuse_edited() -> None:
            raise self._refusal(what, f"they don't match those of {self._origin.name!r}: they were edited")

        lost = []
        for units in writers:
            try:
                sums, is_edited = original_row_sums(self.model, self._origin, units)
            except Unrecoverable as cause:
                raise self._refusal(what, str(cause)) from cause
            later(is_edited, refuse_edited)
            lost.append(LostRowSums(units.site, sums))
        return lost

    # ---- The checkpoint's weights

    def require_unprocessed(self, what: str) -> None:
        """Refuse if the weights were processed. `what` names the result that is refused, and starts the message."""
        if self.processing is not None:
            raise self._refusal(what, "that changes the tensors that it depends on")

    def unprocessed_model(self, what: str) -> nn.Module:
        """Load the model's checkpoint again, as a transformers model on the CPU. If that fails, refuse `what`."""
        try:
            return load_checkpoint(self._origin)
        except Unrecoverable as cause:
            raise self._refusal(what, str(cause)) from cause

    def checkpoint_weights(self, mlp: Mlp, later: Later) -> MlpWeights | None:
        """Return the checkpoint's weights for a processed MLP; or None if it is unchanged or has no known neurons.

        Weights that were recovered before are returned at once, and `later` gets a pending check: if the model's
        weights have changed since, they are compared with the checkpoint's again, and refused if they no longer match.
        """
        if not self._changed_matrices or mlp.hidden is None:
            return None
        live_weights = mlp.hidden.weights()

        def recover() -> MlpWeights:
            try:
                return original_weights(self.model, self._origin, mlp.layer, live_weights)
            except Unrecoverable as cause:
                raise self._refusal(f"The centroid of Span.mlp({mlp.layer})", str(cause)) from cause

        earlier = last_recovered(self.model, self._origin, mlp.layer, live_weights)
        if earlier is None:
            return recover()
        later(earlier.is_stale, recover)
        return earlier.weights

    # ---- The refusal

    @cached_property
    def _origin(self) -> Origin:
        """Where the model's checkpoint is, for reading its unprocessed weights."""
        return origin_of(self.model)

    @abstractmethod
    def _reload_line(self, is_checkpoint: bool | None) -> str:
        """Return the code that an error suggests for loading this model unprocessed.

        `is_checkpoint` is False if its weights aren't those of the checkpoint that it names, and None if that is
        unknown.
        """

    def _refusal(self, what: str, why: str) -> ProcessedWeightsError:
        """Return the error for a result, `what`, that weight processing spoils. `why` gives the cause."""
        is_checkpoint = self._is_checkpoint()
        if is_checkpoint is None:
            advice = ", adding any hf_model or revision that you passed before"
        elif is_checkpoint:
            advice = ""
        else:
            advice = f". Its weights aren't those of {self._origin.name!r}, so pass your own"
        return ProcessedWeightsError(
            f"{what} would not be the checkpoint's: TransformerLens processed this model's weights, and {why}. "
            f"Reload it without processing{advice}:\n    model = {self._reload_line(is_checkpoint)}"
        )

    def _is_checkpoint(self) -> bool | None:
        """Return whether the model predicts as the checkpoint that it names does; or None if that can't be tested.

        Nothing records that a fine-tune was passed as `hf_model`. Its user must not be told to reload the base model.
        """
        checkpoint = self._comparable_checkpoint()
        if checkpoint is None:
            return None
        tokens = torch.arange(2, 10, device="cpu")[None]
        live_logits = untapped(partial(_logits_of, self.root, tokens.to(self.activation_template.device)))
        checkpoint_logits = _logits_of(checkpoint, tokens)
        if checkpoint_logits.shape != live_logits.shape:
            return False
        coarser_eps = max(
            torch.finfo(self.activation_template.dtype).eps, torch.finfo(cast(torch.dtype, checkpoint.dtype)).eps
        )
        allowed = max(1e-3, 8 * coarser_eps)
        # Processing centres the unembedding, so the logits are compared without their means.
        live_logits = live_logits - live_logits.mean(dim=-1, keepdim=True)
        checkpoint_logits = checkpoint_logits - checkpoint_logits.mean(dim=-1, keepdim=True)
        return bool((checkpoint_logits - live_logits).norm() <= allowed * checkpoint_logits.norm())

    def _comparable_checkpoint(self) -> nn.Module | None:
        """Load the checkpoint that the model names, to test on a few tokens whether the model is a fine-tune of it.

        Returns None if that needs a download, if the user has hooks on, or if the model needs other input than tokens.
        """
        for module in self.modules:
            if len(vars(module).get("fwd_hooks", ())) > len(wiring_hooks(module)):
                return None  # A hook of the user's would change the predictions.
        try:
            checkpoint = load_plain(self._origin, offline=True) if self._origin.name else None
        except (OSError, ValueError):
            return None
        if checkpoint is None or checkpoint.main_input_name != "input_ids" or self.is_encoder_decoder:
            return None
        return checkpoint


def _logits_of(model: nn.Module, tokens: Int[Tensor, "batch pos"]) -> Float[Tensor, "batch pos vocab"]:
    """Return a model's logits in float32 on the CPU, where a processed model's and its checkpoint's are compared."""
    with torch.no_grad():
        return cast(Tensor, main_output(model(tokens))).cpu().float()


def _why_layer_is_lost(located: Located) -> str:
    """Return a clause that says why a processed MLP or attention layer has no recovered centroid.

    An MLP's is recovered through the closed form, so the question arises only where that form couldn't be used.
    """
    if located.mlp is None:
        return "attention's are not recovered"
    if located.mlp.hidden is None:
        cause = "this one isn't a plain or gated MLP"
    else:
        cause = "a hook or a patch inside this one, away from its neurons, edits a processed tensor"
    return f"though most MLPs can be recovered, {cause}"


def ignores_mean(readout: object) -> bool:
    """Return whether a readout is known to sum to zero, so that centring the end tensor can't change its value.

    A direction is summed. Any other readout counts only if it says so, in an `ignores_mean` attribute.
    """
    if not isinstance(readout, Tensor) or readout.ndim == 0:
        return getattr(readout, "ignores_mean", False)
    direction = readout.cpu().double()
    return bool((direction.sum(dim=-1).abs() <= 1e-6 * direction.abs().sum(dim=-1)).all())
