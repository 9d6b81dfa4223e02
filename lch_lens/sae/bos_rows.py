"""Finding the rows of BOS, the token that starts and separates texts, in a store, whose model may not be at hand."""

from __future__ import annotations

import torch
from jaxtyping import Bool
from torch import Tensor

from lch_lens.store import CentroidStore


def non_bos_mask(store: CentroidStore) -> Bool[Tensor, " row"]:
    """Return which of a store's rows aren't BOS's, or all if it holds only chosen tokens."""
    metadata = store.metadata
    is_first = store.positions == 0
    if metadata["settings"]["tokens"] != "all":
        return torch.ones_like(is_first)
    bos = metadata["model"].get("bos_token_id")
    if bos is not None:
        return store.token_ids != bos
    # The store doesn't say which token is BOS. If several texts all start with one token, that is taken for it.
    first_tokens = store.token_ids[is_first]
    has_several_texts = len(first_tokens) > 1 and first_tokens[0] >= 0
    has_later_tokens = not is_first.all()
    if has_several_texts and has_later_tokens and (first_tokens == first_tokens[0]).all():
        return ~is_first
    return torch.ones_like(is_first)
