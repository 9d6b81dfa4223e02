"""What the searches share: a pass over two made-up rows of tokens, and a memory of what it found for each model."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from lch_lens.engine.batch import Batch
from lch_lens.engine.edits import Edit
from lch_lens.engine.forward import run
from lch_lens.engine.interfaces import PassEdit, Read
from lch_lens.engine.modes import full_precision, restored_generators
from lch_lens.engine.unhooked import call_without_hooks
from lch_lens.errors import is_out_of_memory
from lch_lens.models import Anatomy
from lch_lens.models.parts.sites import EMBEDDINGS
from lch_lens.models.pretrained.preprocessing import made_up_input
from lch_lens.models.rounding import tolerance
from lch_lens.spans import Span

Finding = TypeVar("Finding")

N_TOKENS = 5
"""The length of each row."""
_LEAST_TOLERANCE = 1e-4
"""In any dtype, vectors count as the same if they differ by no more than this share of their length."""
_INPUT_ERRORS = (RuntimeError, TypeError, ValueError, IndexError, AssertionError, AttributeError)
"""What a model's own code may raise if it can't be run on two short rows of tokens alone."""

_FINDINGS: WeakKeyDictionary[nn.Module, dict[str, tuple[Hashable, Any]]] = WeakKeyDictionary()
"""For each model, by the name of a search: how the model was built at the time, and what was found."""


def takes_tokens(anatomy: Anatomy) -> bool:
    """Return whether a model is one stack of blocks that can be searched with made-up tokens."""
    if anatomy.is_encoder_decoder or not anatomy.blocks:
        return False
    has_embeddings = anatomy.locate(Span()).start.name == EMBEDDINGS
    return has_embeddings and not made_up_input(anatomy.model, anatomy.activation_template).is_floating_point()


def run_rows(
    anatomy: Anatomy,
    rows: Int[Tensor, "2 pos"] | Float[Tensor, "1 *image"],
    reads: Mapping[Any, Read],
    *edits: Edit | PassEdit,
) -> dict[Any, Any] | None:
    """Run a made-up input without the user's hooks, and return the reads; or None if the model can't take it."""
    tokens = rows.to(anatomy.activation_template.device)
    # Without a mask, a token that happens to be the model's pad token would be suspected of being padding.
    needs_mask = anatomy.takes_mask and not tokens.is_floating_point()
    batch = Batch(tokens, {"attention_mask": torch.ones_like(tokens)} if needs_mask else {})
    try:
        with full_precision(), restored_generators(batch.input.device):
            return call_without_hooks(anatomy, partial(run, anatomy, batch, reads, edits))
    except _INPUT_ERRORS as error:
        if is_out_of_memory(error):
            raise
        return None


def are_different(first: Float[Tensor, "..."], second: Float[Tensor, "..."], dtype: torch.dtype) -> bool:
    """Return whether two tensors differ by more than the rounding of a model in this dtype."""
    allowed = max(_LEAST_TOLERANCE, tolerance(dtype))
    return bool((first.float() - second.float()).norm() > allowed * first.float().norm())


def remembered(anatomy: Anatomy, name: str, search: Callable[[], Finding], lasts: Callable[[Finding], bool]) -> Finding:
    """Return what a search finds. It runs once for a model, and again whenever the model's modules have changed.

    Args:
        name: Tells this search from others.
        search: Its result must hold no module, which would keep the model in memory.
        lasts: Says whether a result would hold for other weights too, and so may be remembered.
    """
    build = (anatomy.root.training, *((id(module), type(module)) for module in anatomy.modules))
    findings = _FINDINGS.setdefault(anatomy.root, {})
    if name in findings and findings[name][0] == build:
        return findings[name][1]
    finding = search()
    if lasts(finding):
        findings[name] = (build, finding)
    return finding
