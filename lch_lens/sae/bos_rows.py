"""Leaving out the rows of BOS, the token that starts and separates texts.

BOS's rows are all much alike, and several times longer than other tokens' rows, so they would dominate an SAE's loss
and its statistics. No SAE is trained on them, and none encodes them.
"""

from __future__ import annotations

import torch
from jaxtyping import Bool
from torch import Tensor

from lch_lens.data.batching import Preprocessor
from lch_lens.data.rows import Rows
from lch_lens.models.pretrained.tokens import bos_of
from lch_lens.store import CentroidStore


def without_bos(rows: Rows, preprocessor: Preprocessor) -> Rows:
    """Drop the rows of BOS, if the model has that token. They are so long that they would dominate an SAE's loss."""
    bos = bos_of(preprocessor.anatomy.model, preprocessor.known_tokenizer)
    if bos is None:
        return rows
    return rows.where(rows.token != bos)


def non_bos_mask(store: CentroidStore) -> Bool[Tensor, " row"]:
    """Return which of a store's rows an SAE uses: all but BOS's outliers, or all if it holds only chosen tokens."""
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
