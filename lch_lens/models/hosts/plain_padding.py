"""Padding on a plain transformers model.

TransformerLens finds padding by itself, and numbers the positions from each row's first real token. A plain model does
neither, so padding can change its results without any error.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Container

import torch
from jaxtyping import Int
from torch import Tensor, nn

from lch_lens.errors import CentroidError

_POSITION_TABLE = re.compile(r"(wpe|pos\w*)$")
"""Matches the path of a table of position embeddings."""


def learns_positions(model: nn.Module, other_towers: Container[nn.Module]) -> bool:
    """Return whether a model looks up a learned embedding for each column, so that left padding shifts its positions.

    The tables of `other_towers`, such as a vision tower's, don't count.
    """
    for path, table in model.named_modules():
        if not isinstance(table, nn.Embedding) or table in other_towers or not _POSITION_TABLE.search(path):
            continue
        # RoBERTa's table has a row for padding, and OPT's is given the mask. Both count only the real tokens.
        takes_mask = "attention_mask" in inspect.signature(type(table).forward).parameters
        if table.padding_idx is None and not takes_mask:
            return True
    return False


def unshifted_positions(mask: Int[Tensor, "batch pos"]) -> Int[Tensor, "batch pos"]:
    """Return the `position_ids` that tokens would have without the padding on their left. That padding gets 0."""
    has_begun = mask.ne(0).cumsum(dim=1) > 0
    return torch.clamp(has_begun.cumsum(dim=1) - 1, min=0)


def suspected_pad_token(config: object, tokens: Int[Tensor, "batch pos"] | None) -> int | None:
    """Return the pad token if a batch seems to be padded with it, and else None.

    A batch seems padded if some rows, but not all, have that token in the first, the second or the last column. The
    second shows left padding where the pad token is also the BOS. If the config has no pad token, its end of text is
    looked for, since people pad with that.
    """
    candidates = (getattr(config, name, None) for name in ("pad_token_id", "eos_token_id"))
    pad_token = next((token for token in candidates if isinstance(token, int)), None)
    if pad_token is None or tokens is None or min(tokens.shape) < 2:
        return None
    is_pad = tokens.cpu().numpy()[:, [0, 1, -1]] == pad_token
    rows_differ = is_pad.any(axis=0) & ~is_pad.all(axis=0)
    return pad_token if rows_differ.any() else None


def refuse_unmasked_padding(config: object, input: Tensor) -> None:
    """Refuse rows that are padded with a token that is never text. Without a mask, the model would read the padding."""
    pad_token = getattr(config, "pad_token_id", None)
    is_tokens = input.ndim == 2 and not input.is_floating_point()
    if pad_token is None or pad_token in _text_boundary_tokens(config) or not is_tokens:
        return
    if suspected_pad_token(config, input) is not None:
        raise CentroidError(
            f"These rows are padded with token {pad_token}, which the model would read as text. "
            "Pass attention_mask= with them."
        )


def _text_boundary_tokens(config: object) -> list[int | None]:
    """Return the tokens that start or end a text. A pad token that is one of them may be real text, not padding."""
    tokens: list[int | None] = []
    for name in ("bos_token_id", "eos_token_id"):
        value = getattr(config, name, None)
        tokens += value if isinstance(value, list) else [value]
    return tokens
