"""Padding on a plain model, which neither finds it nor counts its positions around it, as TransformerLens does."""

from __future__ import annotations

import inspect
import re
from collections.abc import Container

import torch
from jaxtyping import Int
from torch import Tensor, nn

from lch_lens.errors import CentroidError


def learns_positions(model: nn.Module, elsewhere: Container[nn.Module]) -> bool:
    """Return whether a model looks its positions up by column, so that left padding shifts them.

    RoBERTa's table has a row for padding, and OPT's is given the mask: those count only the real tokens.
    """
    return any(
        isinstance(table, nn.Embedding)
        and table not in elsewhere
        and re.search(r"(wpe|pos\w*)$", path) is not None
        and table.padding_idx is None
        and "attention_mask" not in inspect.signature(type(table).forward).parameters
        for path, table in model.named_modules()
    )


def unshifted_positions(mask: Int[Tensor, "batch pos"]) -> Int[Tensor, "batch pos"]:
    """Return the position that each token would have without the padding on its left."""
    has_begun = mask.ne(0).cumsum(dim=1) > 0
    return torch.clamp(has_begun.cumsum(dim=1) - 1, min=0)


def suspected_pad_token(config: object, tokens: Int[Tensor, "batch pos"] | None) -> int | None:
    """Return the token with which some rows seem to be padded. People use the end of text where there is no other."""
    ids = (getattr(config, name, None) for name in ("pad_token_id", "eos_token_id"))
    pad = next((number for number in ids if isinstance(number, int)), None)
    if pad is None or tokens is None or min(tokens.shape) < 2:
        return None
    at_ends = tokens.cpu().numpy()[:, [0, 1, -1]] == pad
    return pad if (at_ends.any(axis=0) & ~at_ends.all(axis=0)).any() else None


def refuse_unmasked_padding(config: object, input: Tensor) -> None:
    """Refuse rows that are padded with a token that is never text. Without a mask, the model would read it."""
    pad = getattr(config, "pad_token_id", None)
    text_marks = [getattr(config, name, None) for name in ("bos_token_id", "eos_token_id")]
    is_also_text = any(pad in mark if isinstance(mark, list) else pad == mark for mark in text_marks)
    if pad is None or is_also_text or input.ndim != 2 or input.is_floating_point():
        return
    if suspected_pad_token(config, input) is not None:
        raise CentroidError(
            f"These rows are padded with token {pad}, which the model would read as text. "
            "Pass attention_mask= with them."
        )
