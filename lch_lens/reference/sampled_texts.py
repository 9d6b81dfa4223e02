"""A sample of a language model's own text."""

from __future__ import annotations

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from lch_lens.data.batching import Preprocessor
from lch_lens.engine.batch import Batch
from lch_lens.engine.forward import run
from lch_lens.engine.logits import Logits
from lch_lens.errors import CentroidError
from lch_lens.models.pretrained.preprocessing import context_of
from lch_lens.models.pretrained.tokens import bos_of, eos_of

N_TEXTS, LENGTH = 64, 32


def own_text(preprocessor: Preprocessor, seed: int) -> Int[Tensor, "text pos"]:
    """Return texts that are sampled at a temperature of 1, from the token that starts or ends a text on."""
    anatomy, random = preprocessor.anatomy, np.random.default_rng(seed)
    marks = [
        own for own in (f(anatomy.model, preprocessor.known_tokenizer) for f in (bos_of, eos_of)) if own is not None
    ]
    if not (anatomy.is_causal and marks) or anatomy.classes:
        raise CentroidError("This model doesn't write text from nothing. Give some texts or images as the reference.")
    tokens, cache = torch.full((N_TEXTS, 1), marks[0], device=anatomy.like.device), anatomy.shared_kv_cache(N_TEXTS)
    for _ in range(min(LENGTH, context_of(anatomy.model) or LENGTH) - 1):
        new = tokens if cache is None else tokens[:, -1:]
        mask = torch.ones_like(new if cache is not None and cache.holds_mask else tokens)
        kwargs = {**preprocessor.kwargs, **({"attention_mask": mask} if anatomy.takes_mask else {})}
        batch = Batch(new, kwargs | (cache.kwargs if cache else {}))
        logits = run(anatomy, batch, {0: Logits()}, fills_cache=True)[0][:, 0].float()
        logits[:, marks] = -torch.inf
        totals, draws = logits.softmax(-1).cumsum(-1), torch.from_numpy(random.random((N_TEXTS, 1), np.float32))
        tokens = torch.cat([tokens, torch.searchsorted(totals, draws.to(totals.device) * totals[:, -1:]).to(tokens)], 1)
    return tokens.cpu()
