"""Sampling text from a language model, as the reference when the user gives none."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from lch_lens.data.batching import Preprocessor
from lch_lens.data.pass_limit import Part, PassLimit
from lch_lens.engine.batch import Batch
from lch_lens.engine.forward import run
from lch_lens.engine.logits import Logits
from lch_lens.errors import CentroidError, is_out_of_memory
from lch_lens.models import Anatomy
from lch_lens.models.kv_cache import SharedKvCache
from lch_lens.models.pretrained.preprocessing import context_of
from lch_lens.models.pretrained.tokens import bos_of, eos_of
from lch_lens.patching.prefix import CACHE_ERRORS

_N_TEXTS = 64
_TEXT_LENGTH = 32


def sample_texts(
    preprocessor: Preprocessor, seed: int, n_texts: int | None = None, length: int = _TEXT_LENGTH
) -> Int[Tensor, "text pos"]:
    """Sample the default reference data from the model: 64 texts of 32 tokens, or of its context if that is shorter.

    The temperature is 1. Each starts with BOS, or else the end-of-text token. Neither is drawn, so none ends early.
    With a lower `n_texts` or `length`, they are the beginnings of the first of those texts.
    """
    anatomy = preprocessor.anatomy
    bos = bos_of(anatomy.model, preprocessor.known_tokenizer)
    eos = eos_of(anatomy.model, preprocessor.known_tokenizer)
    boundary_tokens = [token for token in (bos, eos) if token is not None]
    if not (anatomy.is_causal and boundary_tokens) or anatomy.classes:
        raise CentroidError(
            "This model doesn't write text from nothing, which takes a causal language model with a BOS or end-of-text "
            "token. Give some texts or images as the reference."
        )

    n_texts = n_texts or _N_TEXTS
    length = min(length, context_of(anatomy.model) or length)
    # NumPy's numbers are the same on every device, and leave torch's global generator alone.
    draws = torch.from_numpy(np.random.default_rng(seed).random((length - 1, max(n_texts, _N_TEXTS), 1), np.float32))

    def sample(part: Part, *, with_cache: bool) -> Int[Tensor, "text pos"]:
        """Return some of the texts. Each has its own draws, so it doesn't depend on which others are run with it."""
        n_rows = part.rows.stop - part.rows.start
        tokens = torch.full((n_rows, 1), boundary_tokens[0], device=anatomy.activation_template.device)
        cache = anatomy.shared_kv_cache(n_rows) if with_cache else None
        for uniform in draws[:, part.rows]:
            logits = _next_token_logits(preprocessor, tokens, cache)
            logits[:, boundary_tokens] = -torch.inf
            tokens = torch.cat([tokens, draw_tokens(logits, uniform).to(tokens)], dim=1)
        return tokens.cpu()

    try:
        parts = list(PassLimit().map(partial(sample, with_cache=True), [length] * n_texts))
    except CACHE_ERRORS as error:
        if is_out_of_memory(error):
            raise
        # Gemma 3 in transformers 4 takes only its own cache past its sliding window. Any other error comes again.
        parts = list(PassLimit().map(partial(sample, with_cache=False), [length] * n_texts))
    return torch.cat(parts)


def _next_token_logits(
    preprocessor: Preprocessor, tokens: Int[Tensor, "text pos"], cache: SharedKvCache | None
) -> Float[Tensor, "text vocab"]:
    """Return the logits to sample each text's next token from. With a key-value cache, only the last token is run."""
    anatomy = preprocessor.anatomy
    new_tokens = tokens if cache is None else tokens[:, -1:]
    kwargs = preprocessor.kwargs | step_arguments(anatomy, torch.ones_like(tokens), new_tokens.shape[1], cache)
    logits = run(anatomy, Batch(new_tokens, kwargs), {"logits": Logits()}, fills_cache=True)["logits"]
    return logits[:, 0].float()


def step_arguments(
    anatomy: Anatomy, mask: Int[Tensor, "row pos"], n_new: int, cache: SharedKvCache | None
) -> dict[str, Any]:
    """Return the model's arguments for a pass on the last `n_new` of the tokens that `mask` covers."""
    arguments = {} if cache is None else dict(cache.kwargs)
    if anatomy.takes_mask:
        cache_has_earlier_mask = cache is not None and cache.holds_mask
        arguments["attention_mask"] = mask[:, -n_new:] if cache_has_earlier_mask else mask
    if "position_ids" in anatomy.argument_names and not mask.all():
        arguments["position_ids"] = (mask.cumsum(dim=1) - 1).clamp(min=0)[:, -n_new:]
    return arguments


def draw_tokens(logits: Float[Tensor, "text vocab"], uniform: Float[Tensor, "text 1"]) -> Int[Tensor, "text 1"]:
    """Draw a token for each text from the softmax of its logits, by inverting the cumulative distribution."""
    cumulative = logits.softmax(-1).cumsum(-1)
    total = cumulative[:, -1:]  # Rounding can leave it just below 1.
    return torch.searchsorted(cumulative, uniform.to(total.device) * total)
