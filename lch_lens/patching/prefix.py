"""Running once the first tokens of each row, where no edit can change anything.

In a causal model, a unit has its counterfactual's value at every position before the pair's first differing token. So
that prefix is run once, padded on the left, and its keys and values serve every pass over the rest.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TypeVar

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from lch_lens.engine.batch import Batch
from lch_lens.engine.forward import run
from lch_lens.engine.logits import Logits
from lch_lens.engine.reads import Activation
from lch_lens.engine.taps import has_users_code
from lch_lens.models import Anatomy
from lch_lens.models.rounding import tolerance
from lch_lens.patching.patch_batch import PatchBatch
from lch_lens.spans import Span

AnyBatch = TypeVar("AnyBatch", bound=PatchBatch)


def can_share(anatomy: Anatomy, trial: PatchBatch, lengths: Int[Tensor, " row"]) -> bool:
    """Return whether a batch has the same logits after its prefixes as it has whole."""
    prompts = trial.prompts
    if not (anatomy.is_causal and anatomy.blocks and prompts.is_text) or prompts.kwargs.keys() != {"attention_mask"}:
        return False
    # A hook that names a position would see the wrong one.
    if anatomy.shared_kv_cache() is None or any(map(has_users_code, anatomy.modules)):
        return False
    whole = _logits(anatomy, trial)
    try:
        rest = _logits(anatomy, after_prefix(anatomy, trial, lengths))
    except (RuntimeError, TypeError, ValueError, IndexError, AssertionError):
        return False  # This model's cache doesn't work so, and whole passes don't need it.
    allowed = max(1e-4, 4 * tolerance(anatomy.compute_dtype))
    return bool(((rest - whole).norm(dim=-1) <= allowed * whole.norm(dim=-1)).all())


def _logits(anatomy: Anatomy, batch: PatchBatch) -> Tensor:
    logits = run(anatomy, batch.prompts, {0: Logits(batch.columns)})[0].float()
    return logits - logits.mean(dim=-1, keepdim=True)


def after_prefix(anatomy: Anatomy, batch: AnyBatch, lengths: Int[Tensor, " row"]) -> AnyBatch:
    """Run each row's first tokens, of which there must be some, and return the batch of those that follow."""
    ends, cache = batch.prompts.token_mask.sum(dim=1).cpu(), anatomy.shared_kv_cache(len(lengths))
    assert cache is not None
    assert batch.columns is not None
    device = batch.prompts.input.device
    before = (lengths[:, None] + torch.arange(-int(lengths.max()), 0, device="cpu")).to(device)
    after = (lengths[:, None] + torch.arange(int((ends - lengths).max()), device="cpu")).to(device)
    past, own = before >= 0, after < ends.to(device)[:, None]

    def part(rows: Batch, positions: Int[Tensor, "row pos"], mask: Bool[Tensor, "row seen"]) -> Batch:
        positions = positions.clamp(0, rows.input.shape[1] - 1)
        kwargs = cache.kwargs | ({"position_ids": positions} if "position_ids" in anatomy.arguments else {})
        return replace(rows, input=rows.input.gather(1, positions), kwargs=kwargs | {"attention_mask": mask.long()})

    last = Activation(anatomy.locate(Span.blocks(-1)).end, shape_only=True)
    run(anatomy, part(batch.prompts, before, past), {0: last}, fills_cache=True)
    mask = own if cache.holds_mask else torch.cat([past, own], dim=1)
    return replace(
        batch,
        prompts=part(batch.prompts, after, mask),
        counterfactuals=batch.counterfactuals and part(batch.counterfactuals, after, mask),
        columns=batch.columns - lengths[:, None].to(batch.columns.device),
        offsets=lengths,
    )
