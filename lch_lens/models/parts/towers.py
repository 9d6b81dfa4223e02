"""Models of several parts: an encoder and a decoder, or a language model with other towers beside it.

Only one part of such a model has the input's tokens as its positions. The input's padding means nothing in the others.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lch_lens.errors import CentroidError
from lch_lens.models.parts.sites import EMBEDDINGS, CallWindow, Site


def modules_with_other_positions(root: Any) -> frozenset[nn.Module]:
    """Return the modules whose positions aren't the input's tokens: a decoder's, or a vision tower's."""
    if _is_encoder_decoder(root):
        return frozenset(root.modules()) - frozenset(root.get_encoder().modules())
    language_model = _language_model_among_towers(root)
    if language_model is None:
        return frozenset(module for tower in _towers_with_other_configs(root) for module in tower.modules())
    modules_on_tokens = {root, *language_model.modules()}
    unembedding = root.get_output_embeddings() if hasattr(root, "get_output_embeddings") else None
    if unembedding is not None:
        modules_on_tokens.update(unembedding.modules())
    return frozenset(root.modules()) - modules_on_tokens


def _is_encoder_decoder(root: nn.Module) -> bool:
    """Return whether a model has a transformers config which says that it is an encoder with a decoder."""
    return bool(getattr(getattr(root, "config", None), "is_encoder_decoder", False))


def _language_model_among_towers(root: nn.Module) -> nn.Module | None:
    """Return the module named `language_model`, if the model's config is made of several towers' configs."""
    if not getattr(getattr(root, "config", None), "sub_configs", None):
        return None
    for path, module in root.named_modules():
        if path.rpartition(".")[2] == "language_model":
            return module
    return None


def _towers_with_other_configs(root: Any) -> list[nn.Module]:
    """Return the parts of a language model that were built from a config for images or sound, and not for its text."""
    names = getattr(getattr(root, "config", None), "sub_configs", None)
    if not names or getattr(root, "main_input_name", None) != "input_ids" or not root.can_generate():
        return []
    config = root.config
    other_configs = {type(getattr(config, name, None)) for name in names} - {type(config.get_text_config())}
    # The parts of a block may have configs of their own too, but they aren't towers.
    outside_blocks = (module for path, module in root.named_modules() if not _is_in_list(path))
    return [module for module in outside_blocks if "config" in vars(module) and type(module.config) in other_configs]


def _is_in_list(path: str) -> bool:
    """Return whether the module at a dotted path is an item of a list of modules, or lies inside one."""
    return any(name.isdecimal() for name in path.split("."))


def block_runners(root: nn.Module) -> list[tuple[nn.Module, nn.Module]]:
    """Return each transformers module that calls a list of blocks, with the first of those blocks."""
    runners = []
    waiting = [root]
    while waiting:
        module = waiting.pop()
        for child in module.children():
            if not isinstance(child, nn.ModuleList):
                waiting.append(child)
            elif len(child) and child[0]._modules and type(module).__module__.startswith("transformers."):
                runners.append((module, child[0]))
    return runners


def encoder_embeddings(root: Any, for_floats: Site) -> Site | None:
    """Return the site of an encoder's token embeddings; None unless the model has an encoder that takes tokens.

    The same module may embed the decoder's tokens too, so its call counts only while the encoder is running.

    Args:
        for_floats: The site to use instead in a pass whose input isn't tokens.
    """
    if not _is_encoder_decoder(root):
        return None
    encoder = root.get_encoder()
    embed = getattr(encoder, "embed_tokens", None)
    if embed is None:
        return None
    return Site(EMBEDDINGS, embed, window=CallWindow(within=encoder), for_floats=for_floats)


def decoder_echoes(config: Any, input: Tensor | None, arguments: Mapping[str, Any]) -> bool:
    """Return whether a decoder is fed the encoder's own tokens, one place later, as a bridge's is by default.

    If those are padded on the right, the encoder's mask serves the decoder too. Any other padding in the decoder's
    input is refused, because it would be read as text.

    Args:
        input: The encoder's input.
        arguments: All the arguments of the forward pass, by name.
    """
    decoder_tokens = arguments.get("decoder_input_ids")
    decoder_mask = arguments.get("decoder_attention_mask")
    if isinstance(decoder_mask, Tensor) and not decoder_mask.all():
        raise _padded_decoder_error()
    if not isinstance(decoder_tokens, Tensor) or decoder_tokens.shape[-1] <= 1:
        return False

    if input is not None and torch.equal(decoder_tokens[:, 1:], input[:, :-1]):
        encoder_mask = arguments.get("attention_mask")
        is_left_padded = encoder_mask is not None and not encoder_mask[:, 0].all()
        if is_left_padded:
            raise _padded_decoder_error()
        return True

    pad_token_is_only_padding = config.pad_token_id not in (None, config.eos_token_id)
    if decoder_mask is None and pad_token_is_only_padding and (decoder_tokens[:, -1] == config.pad_token_id).any():
        raise _padded_decoder_error()
    return False


def _padded_decoder_error() -> CentroidError:
    """Return the error for padding in a decoder's input, for which the engine keeps no mask."""
    return CentroidError(
        "The decoder's input holds padding. Pass decoder_input_ids with as many tokens for every example."
    )


def with_start_token(config: Any, input: Tensor, kwargs: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return an encoder-decoder's arguments, with the start token as the decoder's input if it was given none."""
    if kwargs.keys() & {"decoder_input_ids", "decoder_inputs_embeds", "labels"}:
        return kwargs
    start_token = getattr(config, "decoder_start_token_id", None)
    if start_token is None:
        raise CentroidError("This model's config has no decoder_start_token_id. Pass decoder_input_ids=.")
    return {**kwargs, "decoder_input_ids": torch.full((len(input), 1), start_token, device=input.device)}
