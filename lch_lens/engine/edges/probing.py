"""What the searches for a model's wiring share: an input to try, the modules that may be norms, and the refusal."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor, nn

from lch_lens.engine.batch import Batch
from lch_lens.errors import CentroidError
from lch_lens.models import Anatomy
from lch_lens.models.bridge_components import unbridged
from lch_lens.models.float32 import EarlyWidening
from lch_lens.models.hook_inspection import is_hook_point
from lch_lens.models.parts.unhooked_calls import unhooked_copy
from lch_lens.models.pretrained.preprocessing import made_up_input
from lch_lens.models.rounding import tolerance

_LEAST_TOLERANCE = 1e-3
"""In any dtype, vectors count as equal if they differ by no more than this share of their length."""


def no_edges_error(cause: str) -> CentroidError:
    """Return the error for a model that has no graph of edges. `cause` is a clause that says why."""
    return CentroidError(f'This model has no edges: {cause}. Use units="heads" or "neurons".')


def adds_up(actual: Tensor, expected: Tensor, dtype: torch.dtype) -> Tensor:
    """Return whether every vector is the expected one, but for rounding in a model of this dtype.

    The answer is a tensor on the device, so that the caller chooses when to wait for it.
    """
    actual = actual.detach().to(expected.device).float()
    expected = expected.detach().float()
    allowed = max(_LEAST_TOLERANCE, 4 * tolerance(dtype))
    return ((actual - expected).norm(dim=-1) <= allowed * expected.norm(dim=-1)).all()


def probe_input(anatomy: Anatomy, example: Batch | None) -> Batch:
    """Return one input to find the wiring on: the user's first if it isn't text, as size may matter; else made up."""
    if example is not None and not example.is_text:
        return example.part(slice(0, 1))
    return Batch(made_up_input(anatomy.model, anatomy.activation_template))


def possible_norms(module: nn.Module) -> list[nn.Module]:
    """Return the children of a block, or of an attention layer, that may be norms or learned scales."""
    return [child for child in unbridged(module).children() if _may_be_norm(child)]


def _may_be_norm(module: nn.Module) -> bool:
    """Return whether a module's weights are all vectors, as a norm's are; or it has none, but is called a norm."""
    if is_hook_point(module) or isinstance(module, nn.Identity | nn.Dropout):
        return False
    weights = list(module.parameters())
    if not weights:
        return any("norm" in type(part).__name__.lower() for part in (module, unbridged(module)))
    return all(weight.ndim == 1 for weight in weights)


def plain_norm(module: nn.Module, example: Tensor, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    """Return a copy of a norm that can be called without its hooks. `example` is an input that it was given.

    A bridge spells out in several steps a norm that torch has as one. If the module that it wraps gives the same
    output, the copy is of that faster one.
    """
    wrapper = unhooked_copy(module)
    wrapped = unhooked_copy(unbridged(module))
    with torch.no_grad():
        are_the_same = adds_up(wrapped(example.clone()), wrapper(example.clone()), dtype)
    norm = wrapped if are_the_same else wrapper
    has_half_weights = any(weight.dtype in (torch.bfloat16, torch.float16) for weight in norm.parameters())
    return partial(_in_dtype_of_input, norm) if has_half_weights else norm


def _in_dtype_of_input(norm: nn.Module, tensor: Tensor) -> Tensor:
    """Call a half-precision norm, also on float32 in a backward pass, where torch has left its function modes."""
    with EarlyWidening() if tensor.dtype == torch.float32 else nullcontext():
        return norm(tensor)
