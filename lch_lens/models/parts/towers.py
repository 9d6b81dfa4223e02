"""Models of several parts: an encoder and a decoder, or a language model with other towers beside it."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lch_lens.errors import CentroidError
from lch_lens.models.parts.sites import Site


def modules_elsewhere(root: Any) -> frozenset[nn.Module]:
    """Return the modules whose positions aren't the input's tokens: a decoder's, or a vision tower's."""
    config = getattr(root, "config", None)
    if getattr(config, "is_encoder_decoder", False):
        return frozenset(root.modules()) - frozenset(root.get_encoder().modules())
    parts = root.named_modules() if getattr(config, "sub_configs", None) else ()
    if (language_model := next((m for path, m in parts if path.rpartition(".")[2] == "language_model"), None)) is None:
        return frozenset()
    own = filter(None, [language_model, getattr(root, "get_output_embeddings", lambda: None)()])
    return frozenset(root.modules()) - {root, *(module for part in own for module in part.modules())}


def encoder_embeddings(root: Any, for_floats: Site) -> Site | None:
    """Return the site of an encoder's token embeddings, if the model has an encoder and that takes tokens. One module
    may embed the decoder's tokens too, so a call counts only if the encoder makes it."""
    if not getattr(getattr(root, "config", None), "is_encoder_decoder", False):
        return None
    encoder = root.get_encoder()

    def is_encoding() -> bool:
        return any(frame.f_locals.get("self") is encoder for frame, _ in traceback.walk_stack(sys._getframe()))

    embed = getattr(encoder, "embed_tokens", None)
    return None if embed is None else Site("the embeddings", embed, active=is_encoding, for_floats=for_floats)


def decoder_echoes(config: Any, input: Tensor | None, arguments: Mapping[str, Any]) -> bool:
    """Return whether a decoder is fed the encoder's own right-padded tokens, as a bridge's is by default. Refuse any
    other padding in it."""
    ids, mask, own_mask = map(arguments.get, ("decoder_input_ids", "attention_mask", "decoder_attention_mask"))
    is_padded = isinstance(own_mask, Tensor) and not own_mask.all()
    if isinstance(ids, Tensor) and ids.shape[-1] > 1 and not is_padded:
        if input is not None and torch.equal(ids[:, 1:], input[:, :-1]):
            if mask is None or mask[:, 0].all():
                return True
            is_padded = True
        elif own_mask is None and config.pad_token_id not in (None, config.eos_token_id):
            is_padded = bool((ids[:, -1] == config.pad_token_id).any())
    if is_padded:
        raise CentroidError(
            "The decoder's input holds padding. Pass decoder_input_ids with as many tokens for every example."
        )
    return False


def with_start_token(config: Any, input: Tensor, kwargs: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return an encoder-decoder's arguments. If the decoder was given nothing, it gets its start token."""
    if kwargs.keys() & {"decoder_input_ids", "decoder_inputs_embeds", "labels"}:
        return kwargs
    if (start := getattr(config, "decoder_start_token_id", None)) is None:
        raise CentroidError("This model's config has no decoder_start_token_id. Pass decoder_input_ids=.")
    return {**kwargs, "decoder_input_ids": torch.full((len(input), 1), start, device=input.device)}
