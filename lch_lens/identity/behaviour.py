"""What a model does: sketches of each block's output on one input, and how far hooks move them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn

from lch_lens.engine.batch import Batch
from lch_lens.engine.forward import run
from lch_lens.engine.modes import full_precision
from lch_lens.engine.reads import Activation
from lch_lens.engine.unhooked import has_hooks, unhooked
from lch_lens.identity.sketches import Sketch, Sketcher, on_host, root_mean_square
from lch_lens.models import Anatomy, anatomy_of
from lch_lens.models.pretrained.origin import config_of
from lch_lens.models.pretrained.preprocessing import context_of
from lch_lens.spans import Span

MISFITS = (RuntimeError, TypeError, ValueError, IndexError, AssertionError)
"""What a model, or a hook that was written for other inputs, may raise on an input that it can't take."""
ROUNDING = 1e-4
"""A change in an output below this share of it may be float32's rounding."""
_N_TOKENS = 8
_N_DIRECTIONS = 16


@dataclass(frozen=True)
class ProbeInput:
    """One example, in a form that JSON holds: its tokens, or else the shape of made-up numbers."""

    tokens: list[int] | None
    shape: list[int]

    @classmethod
    def like(cls, example: Tensor, anatomy: Anatomy) -> ProbeInput:
        """Return a made-up input of an example's kind. Where the vocabulary is known, its tokens follow from that."""
        if example.is_floating_point() or example.ndim != 1:
            return cls.of(example)
        config = config_of(anatomy.model)
        n_tokens = getattr(getattr(config, "text_config", config), "vocab_size", None)
        n_tokens = n_tokens or getattr(getattr(anatomy.model, "cfg", None), "d_vocab", None) or int(example.max()) + 1
        length = min(_N_TOKENS, context_of(anatomy.model) or _N_TOKENS) if anatomy.blocks else len(example)
        return cls([place * 7919 % n_tokens for place in range(1, length + 1)], [length])

    @classmethod
    def of(cls, example: Tensor) -> ProbeInput:
        """Return an example's own tokens. Any other input would take too much room, so only its shape is kept."""
        return cls(None if example.is_floating_point() else example.flatten().tolist(), list(example.shape))

    def batch(self, anatomy: Anatomy) -> Batch:
        """Return it as the model takes it."""
        kwargs = {}
        if self.tokens is None:
            numbers = torch.arange(math.prod(self.shape), dtype=torch.float64, device="cpu").square().sin()
            input = numbers.view(1, *self.shape).to(anatomy.like.dtype).to(anatomy.like.device)
        else:
            input = torch.tensor(self.tokens, device="cpu").view(1, *self.shape).to(anatomy.like.device)
            kwargs = {"attention_mask": torch.ones_like(input)} if anatomy.takes_mask else {}
        anatomy.check_input(input, kwargs)
        return Batch(input, anatomy.completed(input, kwargs))


@dataclass(frozen=True, eq=False)
class Outputs:
    """A sketch of each block's output; or for a model without blocks, of its own."""

    sketches: Sequence[Sketch]
    has_blocks: bool
    is_rounded: bool
    """Whether they were computed in half precision, or by quantised layers."""

    @classmethod
    def of(cls, model: nn.Module, probe: ProbeInput, *, widen: bool = True) -> Outputs:
        """Run a model in this thread. With `widen`, half precision is computed in float32 if the model allows that."""
        anatomy = anatomy_of(model)
        tensors, is_rounded = _output_tensors(anatomy, partial(probe.batch, anatomy), widen=widen)
        sketcher = Sketcher(_N_DIRECTIONS)
        matrices = [tensor.reshape(-1, tensor.shape[-1]) for tensor in tensors]
        with torch.autocast(anatomy.like.device.type, enabled=False), full_precision():
            numbers = [sketcher(matrix, min(len(matrix), _N_TOKENS)) for matrix in matrices]
        return cls(on_host(numbers), bool(anatomy.blocks), is_rounded)

    def to_dict(self) -> dict[str, Any]:
        """Return it as JSON holds it."""
        return vars(self) | {"sketches": [sketch.to_text() for sketch in self.sketches]}

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Outputs:
        """Undo `to_dict`."""
        return cls(list(map(Sketch.from_text, fields["sketches"])), fields["has_blocks"], fields["is_rounded"])

    @property
    def sums(self) -> Float[np.ndarray, "group direction"]:
        """Those of every sketch. Centring a transformer's weights takes the means out of its residual stream."""
        return np.concatenate([sketch.centred_sums if self.has_blocks else sketch.sums for sketch in self.sketches])

    def distance(self, other: Outputs, *, typical: bool = False) -> float:
        """Return the largest relative difference in any block.

        Args:
            typical: Take each block's median token. Rounding can send a token to another expert.
        """
        counts = [len(sketch.sizes) for sketch in self.sketches]
        if counts != [len(sketch.sizes) for sketch in other.sketches] or self.has_blocks != other.has_blocks:
            return math.inf
        errors = root_mean_square(self.sums - other.sums) / root_mean_square(self.sums).clip(min=1e-30)
        blocks = np.split(errors, np.cumsum(counts)[:-1])
        return float(max(np.median(block) if typical else block.max() for block in blocks))


def _output_tensors(anatomy: Anatomy, batch: Callable[[], Batch], *, widen: bool) -> tuple[list[Tensor], bool]:
    """Return the outputs, and whether they were computed coarsely."""
    sites = [anatomy.locate(Span.blocks(layer)).end for layer in range(len(anatomy.blocks))] or [anatomy.output_site()]

    def outputs() -> list[Tensor]:
        found = run(anatomy, batch(), {layer: Activation(site) for layer, site in enumerate(sites)})
        return [found[layer].tensor for layer in range(len(sites))]

    with torch.autocast(anatomy.like.device.type, enabled=False), full_precision():
        is_quantised = anatomy.is_quantised
        if widen and anatomy.rounds_coarsely and not is_quantised:
            with suppress(*MISFITS), anatomy.in_float32():  # Some kernels take only half precision.
                return outputs(), False
        return outputs(), anatomy.rounds_coarsely or is_quantised


def changed_by_hooks(anatomy: Anatomy, batch: Batch) -> Tensor | None:
    """Return an example of a batch on which hooks or open edits change what the model computes, if there is one."""
    if not has_hooks(anatomy):
        return None

    def outputs(*, widen: bool) -> tuple[list[Tensor], bool]:
        return _output_tensors(anatomy_of(anatomy.model), lambda: batch, widen=widen)

    with_hooks, is_rounded = outputs(widen=True)  # A hook may take only half precision.
    without_hooks, _ = unhooked(anatomy, partial(outputs, widen=not is_rounded))
    changes = []
    for hooked, plain in zip(with_hooks, without_hooks, strict=True):
        change = (hooked.float() - plain.float()).norm(dim=-1) > ROUNDING * plain.float().norm(dim=-1)
        changes.append(change.reshape(len(change), -1).any(dim=1).to(batch.input.device))
    rows = torch.stack(changes).any(dim=0).nonzero()[:, 0].tolist()
    if not rows:
        return None
    row = rows[0] if len(changes[0]) == len(batch) else 0
    return (batch.input[row][batch.token_mask[row]] if batch.is_text else batch.input[row]).cpu()
