"""The shared prefix: running only once the first tokens of each row, where no mask can change anything.

In a causal model, a unit already has its counterfactual's value at every position before the pair's first differing
token. So that prefix is run once, padded on the left, and its keys and values serve every pass over the rest. Not every
model's cache can be used so, and `can_share_prefix` tries it first.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TypeVar

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from lch_lens.engine.batch import Batch, map_tensor_arguments
from lch_lens.engine.flow.model_heads import mixer_heads
from lch_lens.engine.forward import run
from lch_lens.engine.logits import Logits
from lch_lens.engine.reads import Activation
from lch_lens.engine.user_code import has_users_code
from lch_lens.errors import is_out_of_memory
from lch_lens.models import Anatomy
from lch_lens.models.rounding import tolerance
from lch_lens.patching.patch_batch import PatchBatch
from lch_lens.spans import Span

AnyBatch = TypeVar("AnyBatch", bound=PatchBatch)

CACHE_ERRORS = (RuntimeError, TypeError, ValueError, IndexError, AssertionError)
"""What a model's own code may raise when it can't take a cache, a mask or positions as they are given here."""
_LEAST_TOLERANCE = 1e-4
"""In any dtype, logits count as the same if they differ by no more than this share of their length."""


def can_share_prefix(anatomy: Anatomy, trial: PatchBatch, lengths: Int[Tensor, " row"]) -> bool:
    """Return whether this model's shared prefixes can be run once and cached, by trying that on a few examples.

    The logits must match those of the whole pass, up to the dtype's rounding. `lengths` has the number of tokens in the
    prefix of each row of `trial`. With a target they are compared at its token: its own value, which may be zero in
    both passes, would be a weaker test.
    """
    if not _is_worth_trying(anatomy, trial.prompts):
        return False
    whole = _centred_logits(anatomy, trial)
    try:
        with_cache = _centred_logits(anatomy, after_prefix(anatomy, trial, lengths))
    except CACHE_ERRORS as error:
        if is_out_of_memory(error):
            raise
        return False  # The same tokens have just run whole, so the cache is at fault, and whole passes don't need it.
    allowed = max(_LEAST_TOLERANCE, 4 * tolerance(anatomy.compute_dtype))
    return bool(((with_cache - whole).norm(dim=-1) <= allowed * whole.norm(dim=-1)).all())


def _is_worth_trying(anatomy: Anatomy, prompts: Batch) -> bool:
    """Return whether a shared prefix could work: a causal model with a key-value cache, plain text, no user's code."""
    if not (anatomy.is_causal and anatomy.blocks and prompts.is_text):
        return False
    if prompts.kwargs.keys() != {"attention_mask"}:  # Other arguments may follow the tokens, and can't be cut.
        return False
    if anatomy.shared_kv_cache() is None:
        return False
    if not all(heads.has_pattern for heads in mixer_heads(anatomy)):  # Such a mixer's state changes with each pass.
        return False
    return not any(map(has_users_code, anatomy.modules))  # A hook that names a position would see the wrong one.


def _centred_logits(anatomy: Anatomy, batch: PatchBatch) -> Float[Tensor, "row step vocab"]:
    """Return a batch's logits less their mean, to compare two passes. A large common mean could hide a difference."""
    logits = run(anatomy, batch.prompts, {"logits": Logits(batch.columns)})["logits"].float()
    return logits - logits.mean(dim=-1, keepdim=True)


def after_prefix(anatomy: Anatomy, batch: AnyBatch, lengths: Int[Tensor, " row"]) -> AnyBatch:
    """Run each row's shared prefix once, and return a batch of the remaining tokens, with the cached keys and values.

    Args:
        batch: Whole rows, padded on the right.
        lengths: The number of tokens in each row's prefix, which is at least one.
    """
    cache = anatomy.shared_kv_cache(len(lengths))
    assert cache is not None
    assert batch.columns is not None
    device = batch.prompts.input.device
    row_lengths = batch.prompts.token_mask.sum(dim=1).cpu()
    longest_prefix = int(lengths.max())
    longest_rest = int((row_lengths - lengths).max())
    # All prefixes end in the same column, and all that follows begins in the same column.
    prefix_positions = (lengths[:, None] + torch.arange(-longest_prefix, 0, device="cpu")).to(device)
    rest_positions = (lengths[:, None] + torch.arange(longest_rest, device="cpu")).to(device)
    prefix_mask = prefix_positions >= 0
    rest_mask = rest_positions < row_lengths.to(device)[:, None]

    def tokens_at(rows: Batch, positions: Int[Tensor, "row pos"], mask: Bool[Tensor, "row seen"]) -> Batch:
        """Return a batch of the tokens at some positions of each row, which is to be run with the cache."""
        positions = positions.clamp(0, rows.input.shape[1] - 1)  # Those out of range are masked as padding.
        kwargs = dict(cache.kwargs)
        if "position_ids" in anatomy.argument_names:
            kwargs["position_ids"] = positions
        kwargs["attention_mask"] = mask.long()
        return replace(rows, input=rows.input.gather(1, positions), kwargs=kwargs)

    _fill_cache(anatomy, tokens_at(batch.prompts, prefix_positions, prefix_mask))

    mask = rest_mask if cache.holds_mask else torch.cat([prefix_mask, rest_mask], dim=1)
    counterfactuals = batch.counterfactuals
    return replace(
        batch,
        prompts=tokens_at(batch.prompts, rest_positions, mask),
        counterfactuals=None if counterfactuals is None else tokens_at(counterfactuals, rest_positions, mask),
        columns=batch.columns - lengths[:, None].to(batch.columns.device),
        prefix_lengths=lengths,
    )


class CachedPrompt:
    """One prompt's keys and values, from which many passes can go on at any position, with any number of rows."""

    def __init__(self, anatomy: Anatomy, prompt: Batch) -> None:
        """Run the prompt, which is one row without padding, and keep its keys and values."""
        cache = anatomy.shared_kv_cache()
        assert cache is not None
        self._anatomy = anatomy
        self._prompt = prompt
        self._cache = cache
        _fill_cache(anatomy, replace(prompt, kwargs={**prompt.kwargs, **cache.kwargs}))
        cache.freeze()

    @staticmethod
    def may_work(anatomy: Anatomy, batch: PatchBatch) -> bool:
        """Return whether this is worth trying. The caller must still compare its results with a whole pass's."""
        return batch.columns is not None and _is_worth_trying(anatomy, batch.prompts)

    def rest_from(self, start: int) -> Batch:
        """Return a batch of the prompt's tokens from a position on, with the keys and values of those before it."""
        tokens = self._prompt.input
        mask = torch.ones_like(tokens)
        kwargs = self._cache.kwargs_for_first(start)
        kwargs["attention_mask"] = mask[:, start:] if self._cache.holds_mask else mask
        if "position_ids" in self._anatomy.argument_names:
            kwargs["position_ids"] = torch.arange(start, tokens.shape[1], device=tokens.device)[None]
        return Batch(tokens[:, start:], kwargs)

    @staticmethod
    def repeat(rest: Batch, copies: int) -> Batch:
        """Return several rows of what `rest_from` gave. The keys and values aren't copied, as one row serves all."""

        def repeat_row(tensor: Tensor) -> Tensor:
            if tensor.ndim > 2:
                return tensor.expand(copies, *tensor.shape[1:])
            return tensor.repeat(copies, 1) if tensor.ndim == 2 else tensor

        return Batch(repeat_row(rest.input), map_tensor_arguments(rest.kwargs, repeat_row))


def _fill_cache(anatomy: Anatomy, batch: Batch) -> None:
    """Run a batch as far as the last block, so that the key-value cache among its arguments is filled."""
    last_block = Activation(anatomy.locate(Span.blocks(-1)).end, shape_only=True)
    run(anatomy, batch, {"end": last_block}, fills_cache=True)
