"""What the TransformerLens family shares: numbered blocks, text input and processed weights."""

from __future__ import annotations

import re
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Literal, cast

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor, nn

from lch_lens.calls import warn
from lch_lens.errors import CentroidError, ProcessedWeightsError, SpanError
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
from lch_lens.models.model_input import TokenMask
from lch_lens.models.parts.mlp import Mlp, MlpWeights
from lch_lens.models.parts.sites import Site, main_output
from lch_lens.models.pretrained.origin import Origin, load_plain, origin_of
from lch_lens.models.pretrained.tokens import Chat, to_tokens
from lch_lens.models.unhooked_calls import untapped

OWN_MODEL = "the transformers model with your weights"
# Processing keeps these tensors, but for the mean that centring takes from each residual vector.
_RESIDUAL = re.compile(
    r"the embeddings|the model's input|hook_(pos_)?embed|(pos_)?embed\.hook_out"
    r"|blocks\.\d+(\.hook_(in|out|resid_pre|resid_mid|resid_post|attn_out|mlp_out))?"
)
_NEURONS = re.compile(r"blocks\.\d+\.mlp\.(hook_(pre|pre_linear|post)|(in|gate)\.hook_out|out\.hook_in)")
# So it does these, up to a constant. The gradient at the pattern isn't kept.
_INSIDE_HEADS = re.compile(r"blocks\.\d+\.attn\.(hook_([qkvz]|rot_[qk]|attn_scores)|[qkv]\.hook_out|o\.hook_in)")


class TransformerLensAnatomy(Anatomy):
    """A model with `cfg`, `blocks` and TransformerLens's hook names."""

    @cached_property
    def blocks(self) -> list[Any]:
        return [lens_block(block) for block in self.model._modules.get("blocks") or []]

    def mlp_layers(self) -> list[int]:
        return [layer for layer, block in enumerate(self.blocks) if "mlp" in block._modules]

    def _hook(self, layer: int, name: str) -> Site:
        """Return the site of a block's hook point, without listing every hook of the model."""
        return self._hook_site(f"blocks.{layer}.{name}", self.blocks[layer].get_submodule(name))

    def _mlp_hook(self, layer: int, name: str) -> Site:
        return replace(self._hook(layer, f"mlp.{name}"), tokenwise=True)

    # ---- Processed weights

    @cached_property
    def _origin(self) -> Origin:
        return origin_of(self.model)

    @abstractmethod
    def _reload_line(self, is_checkpoint: bool | None) -> str:
        """Return the expression that loads these weights without processing."""

    def _is_checkpoint(self) -> bool | None:
        """Return whether the model predicts what the checkpoint that it names does; None if that isn't at hand. Nothing
        records that a fine-tune was passed as `hf_model`."""
        if any(len(vars(module).get("fwd_hooks", ())) > len(wiring_hooks(module)) for module in self.modules):
            return None
        try:
            original = load_plain(self._origin, offline=True) if self._origin.name else None
        except (OSError, ValueError):
            return None
        if original is None or original.main_input_name != "input_ids" or self.is_encoder_decoder:
            return None
        tokens = torch.arange(2, 10, device="cpu")[None]
        live = untapped(partial(torch.no_grad()(self.root.__call__), tokens.to(self.like.device)))
        outputs = torch.no_grad()(original.__call__)(tokens), live
        theirs, own = (cast(Tensor, main_output(output)).cpu().float() for output in outputs)
        if theirs.shape != own.shape:
            return False
        allowed = max(1e-3, *(8 * torch.finfo(dtype).eps for dtype in (self.like.dtype, original.dtype)))  # type: ignore[arg-type]
        theirs, own = (logits - logits.mean(dim=-1, keepdim=True) for logits in (theirs, own))
        return bool((theirs - own).norm() <= allowed * theirs.norm())

    def _refusal(self, what: str, why: str) -> ProcessedWeightsError:
        is_checkpoint = self._is_checkpoint()
        how = {None: ", adding any hf_model or revision that you passed before", True: ""}.get(
            is_checkpoint, f". Its weights aren't those of {self._origin.name!r}, so pass your own"
        )
        return ProcessedWeightsError(
            f"{what} would not be the checkpoint's: TransformerLens processed this model's weights, and {why}. "
            f"Reload it without processing{how}:\n    model = {self._reload_line(is_checkpoint)}"
        )

    def check_recoverable(self, located: Located, readout: object) -> Literal["mean", None]:
        if (done := self.processing) is None:
            return None
        start, end = located.start.name, located.end.name
        what = f"The centroid of {located.span}"
        if located.span._kind in ("mlp", "attn"):
            if not (done.folded or done.centred):
                return None
            if located.mlp is None:
                raise self._refusal(what, "attention's are not recovered")
            cause = "this one isn't a plain or gated MLP"
            if located.mlp.hidden is not None:
                cause = "a hook or a patch inside this one, away from its neurons, edits a processed tensor"
            raise self._refusal(what, f"though most MLPs can be recovered, {cause}")
        for name in (start, end):
            if _INSIDE_HEADS.fullmatch(name) and self._is_refactored(int(name.split(".")[1])):
                raise self._refusal(what, f"refactoring attention's matrices changed the tensor at {name!r}")
        if not any(kind.fullmatch(start) for kind in (_RESIDUAL, _NEURONS, _INSIDE_HEADS)):
            raise self._refusal(what, f"that can change the tensor at {start!r}")
        is_shifted = end.endswith(("hook_v", "hook_z", "v.hook_out", "o.hook_in"))  # By the value biases.
        if _NEURONS.fullmatch(end) or (_INSIDE_HEADS.fullmatch(end) and not (is_shifted and callable(readout))):
            return None
        if located.span.end is None and located.span._kind is None:
            lost_mean = hasattr(self.model, "unembed") and bool(is_centred(self.model.W_U, dim=1))
        elif _RESIDUAL.fullmatch(end):
            lost_mean = done.centred
        else:
            raise self._refusal(what, f"that can change the tensor at {end!r}")
        if not lost_mean or ignores_mean(readout):
            return None
        if callable(readout) or located.span._kind == "blocks":
            return "mean"
        raise self._refusal(what, f"centring removed the very sum that is differentiated at {end}")

    def _is_refactored(self, layer: int) -> bool:
        """Return whether a head's output weights have orthonormal rows, as refactoring leaves them."""
        heads = self.units("heads", layer)
        if heads.writer is None:
            return True
        rows = heads.writer()[: heads.width].detach().float()
        return bool((rows @ rows.T - torch.eye(heads.width, device="cpu").to(rows)).abs().max() < 0.05)

    def lost_row_sums(self, located: Located, later: Later) -> list[LostRowSums]:
        what, layers = f"The centroid of {located.span}", range(located.span._layers[0], located.span._layers[1] + 1)
        every, found = self.every_unit(layers), []
        if len(every) != 2 * len(layers) or any(self.norm_after_mlp(layer) is not None for layer in layers):
            raise self._refusal(what, "only blocks that add attention and a plain or gated MLP are recovered")

        def refuse() -> None:
            raise self._refusal(what, f"they don't match those of {self._origin.name!r}: they were edited")

        for units in every:
            try:
                sums, is_edited = original_row_sums(self.model, self._origin, units)
            except Unrecoverable as cause:
                raise self._refusal(what, str(cause)) from cause
            later(is_edited, refuse)
            found.append(LostRowSums(units.site, sums))
        return found

    def require_unprocessed(self, what: str) -> None:
        if self.processing is not None:
            raise self._refusal(what, "that changes the tensors that it depends on")

    def unprocessed_model(self, what: str) -> nn.Module:
        try:
            return load_checkpoint(self._origin)
        except Unrecoverable as cause:
            raise self._refusal(what, str(cause)) from cause

    def checkpoint_weights(self, mlp: Mlp, later: Later) -> MlpWeights | None:
        done = self.processing
        if done is None or not (done.folded or done.centred) or (hidden := mlp.hidden) is None:
            return None
        arguments = (self.model, self._origin, mlp.layer, hidden.weights())

        def checked() -> MlpWeights:
            try:
                return original_weights(*arguments)
            except Unrecoverable as cause:
                raise self._refusal(f"The centroid of Span.mlp({mlp.layer})", str(cause)) from cause

        if (known := last_recovered(*arguments)) is None:
            return checked()
        later(known[1], checked)
        return known[0]

    # ---- Text

    def _as_called(self, input: Any, kwargs: Mapping[str, Any]) -> tuple[Any, Mapping[str, Any]]:
        """Return TransformerLens's arguments. It would put a second BOS before a text that has its own."""
        tokenizer = getattr(self.model, "tokenizer", None)
        if tokenizer is None or not isinstance(input, str | list):
            return self.unpacked(input, kwargs)
        if (chat := Chat.of(input)) is not None:
            input, kwargs = chat.rendered(tokenizer), {"prepend_bos": False, **kwargs}
        elif isinstance(input, list) and input and all(chats := list(map(Chat.of, input))):
            input, kwargs = [each.rendered(tokenizer) for each in chats if each], {"prepend_bos": False, **kwargs}
        if self.is_encoder_decoder and all(isinstance(text, str) for text in input):
            return self._tokenised_for_encoder([input] if isinstance(input, str) else input, kwargs)
        texts, bos = [input] if isinstance(input, str) else input, tokenizer.bos_token
        has_own = [bool(bos) and isinstance(text, str) and text.startswith(bos) for text in texts]
        prepends = self.model.cfg.default_prepend_bos if kwargs.get("prepend_bos") is None else kwargs["prepend_bos"]
        if prepends and any(has_own) and not all(has_own):
            return [text.removeprefix(bos) if own else text for text, own in zip(texts, has_own, strict=True)], kwargs
        return input, {**kwargs, "prepend_bos": False} if texts and all(has_own) else kwargs

    def _tokenised_for_encoder(
        self, texts: Sequence[str], kwargs: Mapping[str, Any]
    ) -> tuple[Int[Tensor, "batch pos"], Mapping[str, Any]]:
        """Return the tokens that the encoder was trained on. A bridge would move their end token to the front."""
        tokenizer = self.model.tokenizer
        arguments = dict(kwargs)
        prepend_bos = arguments.pop("prepend_bos", None)
        arguments.pop("padding_side", None)
        rows = [to_tokens(self.model, tokenizer, text, prepend_bos, None, None) for text in texts]
        if (longest := max(map(len, rows))) > self.model.cfg.n_ctx:
            raise CentroidError(
                f"A prompt has {longest} tokens, more than this model's context of {self.model.cfg.n_ctx}. "
                "Shorten or split it."
            )
        padded = tokenizer.pad(
            {"input_ids": rows}, padding_side="right", return_attention_mask=True, return_tensors="pt"
        )
        padded = padded.to(self.like.device)
        return padded["input_ids"], {"attention_mask": padded["attention_mask"], **arguments}

    def call(self, input: Any, kwargs: Mapping[str, Any]) -> Any:
        input, kwargs = self._as_called(input, kwargs)
        return self.model(input, **kwargs)

    def run_with_cache(self, input: Any, kwargs: Mapping[str, Any]) -> tuple[Any, Any]:
        return super().run_with_cache(*self._as_called(input, kwargs))

    def check_input(self, input: Any, kwargs: Mapping[str, Any]) -> list[int] | None:
        super().check_input(input, kwargs)
        input, kwargs = self._as_called(input, kwargs)
        cfg = self.model.cfg
        if isinstance(input, str | list):
            if getattr(self.model, "tokenizer", None) is None:
                raise CentroidError("This model has no tokenizer, so it takes tensors, not text or lists.")
            texts = [input] if isinstance(input, str) else input
            if not all(isinstance(text, str) for text in texts):
                raise CentroidError("A list must hold strings. Pass tokens as one [batch, pos] tensor.")
            prepend_bos = kwargs.get("prepend_bos")
            lengths = [
                len(to_tokens(self.model, self.model.tokenizer, text, prepend_bos, None, 4 * cfg.n_ctx))
                for text in texts
            ]
        elif isinstance(input, Tensor) and not input.is_floating_point():
            # Rotary and ALiBi models can run past their context; learned positions can't.
            lengths = [input.shape[-1]] if "pos_embed" in self.model._modules else []
        else:
            return None
        for index, length in enumerate(lengths):
            if length > cfg.n_ctx:
                raise CentroidError(
                    f"{f'Prompt {index}' if len(lengths) > 1 else 'The prompt'} has "
                    f"{'over ' * (length > 4 * cfg.n_ctx)}{length} tokens, more "
                    f"than this model's context of {cfg.n_ctx}. Shorten or split it."
                )
        return None if isinstance(input, Tensor) else lengths

    def _mask_from_tokens(self, tokens: Int[Tensor, "batch pos"], text_lengths: Sequence[int] | None) -> TokenMask:
        """Find the padding of a pass that has no mask: TransformerLens passes none for right padding."""
        tokenizer = getattr(self.model, "tokenizer", None)
        if tokenizer is None or tokenizer.pad_token_id is None:
            return super()._mask_from_tokens(tokens, text_lengths)
        columns, is_pad = np.arange(tokens.shape[1]), tokens.cpu().numpy() == tokenizer.pad_token_id
        if text_lengths is not None:
            real = columns < np.array(text_lengths)[:, None]
            if (real | is_pad).all() and (real.all() or not self.is_encoder_decoder):
                return real
        is_also_text = tokenizer.pad_token_id in (tokenizer.eos_token_id, tokenizer.bos_token_id)
        lengths = ((columns + 1) * ~is_pad).max(axis=1, keepdims=True).clip(min=1)
        leading = is_pad[:, : 1 + is_also_text].all(axis=1) & (tokens.shape[1] > is_also_text)
        if is_also_text:
            # A tokenizer pads to the longest text. If one token follows that, it is an end of text.
            lengths += lengths.max() == len(columns) - 1
            leading &= tokenizer.padding_side == "left" or not leading.all()
        real = columns < lengths
        if leading.any() or (not self.is_causal and not real.all()):
            raise CentroidError(
                "These tokens hold padding that the model would attend to. Pass attention_mask= with them."
            )
        if is_also_text and not real.all():
            warn(
                f"Trailing {tokenizer.pad_token!r} tokens may be padding or text. They are taken as padding, as those "
                "of to_tokens are. Pass attention_mask= to say which tokens are real."
            )
        return real

    def _attn_name(self, layer: int) -> str:
        if not (names := [name for name in ("attn", "self_attn") if name in self.blocks[layer]._modules]):
            raise SpanError(f"Layer {layer} of this model has no attention. Use Span.mlp or Span.blocks.")
        return names[0]

    def attention_module(self, layer: int) -> nn.Module:
        return self._require_attn(layer)

    def _require_attn(self, layer: int) -> Any:
        return self.blocks[layer]._modules[self._attn_name(layer)]


def lens_block(item: nn.Module) -> nn.Module:
    """Return TransformerLens's block within any module that the user has wrapped around it."""
    blocks = (module for module in item.modules() if module._modules.keys() & {"hook_resid_pre", "_original_component"})
    return next(blocks, item)


def ignores_mean(readout: object) -> bool:
    """Return whether a readout is known to sum to zero, so that centring the end tensor can't change it."""
    if not isinstance(readout, Tensor) or readout.ndim == 0:
        return getattr(readout, "ignores_mean", False)
    v = readout.cpu().double()
    return bool((v.sum(dim=-1).abs() <= 1e-6 * v.abs().sum(dim=-1)).all())
