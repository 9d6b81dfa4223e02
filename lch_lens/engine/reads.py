"""The plain reads of a pass: a site's tensor, its shape, and a module's arguments."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor, nn

from lch_lens.engine.batch import Batch
from lch_lens.engine.edits import Edit
from lch_lens.engine.forward import ForwardPass, Reader, run
from lch_lens.engine.layout import TokenLayout
from lch_lens.engine.taps import Hook
from lch_lens.models import Anatomy
from lch_lens.models.sites import Site
from lch_lens.models.units import Units


class SiteTensor(NamedTuple):
    """A site's tensor as users see it, examples first."""

    tensor: Tensor
    layout: TokenLayout


@dataclass(frozen=True)
class Activation:
    """Reads a `SiteTensor`, the first time that the site is reached. It has a graph if an edit before it has one."""

    site: Site
    shape_only: bool = False
    """Whether the tensor is to be one without values."""
    optional: bool = False

    def reader(self, forward: ForwardPass, key: Any) -> Reader:
        forward.tap(self.site, partial(self._visit, forward, key))
        return Reader(forward, key, [self.site], optional=self.optional)

    def _visit(self, forward: ForwardPass, key: Any, site: Site, raw: Tensor) -> None:
        if key not in forward.results:
            tensor, layout = forward.laid_out(site, raw)
            if self.shape_only:
                tensor = torch.empty(tensor.shape, device="meta")
            elif len(forward.results) + 1 < len(forward.readers) or site.settled_by:
                tensor = tensor.clone()  # The pass goes on, and may overwrite it.
            forward.deliver(key, SiteTensor(tensor, layout))


def read_at(anatomy: Anatomy, batch: Batch, site: Site, *edits: Edit, call: Any = None) -> SiteTensor:
    """Return the tensor at one site, running the model no further."""
    return run(anatomy, batch, {site: Activation(site)}, edits, call=call)[site]


def mean_activations(
    anatomy: Anatomy, batches: Iterable[Batch], units: Sequence[Units]
) -> list[Float[Tensor, " entry"]]:
    """Return the mean of each layer's units over every real token."""
    sums, counts = [torch.zeros(1, dtype=torch.float64, device="cpu")] * len(units), [0] * len(units)
    for batch in batches:
        for i, (tensor, layout) in run(anatomy, batch, {i: Activation(u.site) for i, u in enumerate(units)}).items():
            rows = tensor.flatten(end_dim=-2) if layout.token_mask is None else tensor[layout.token_mask]
            sums[i] = sums[i] + rows.sum(dim=0, dtype=torch.promote_types(rows.dtype, torch.float32)).cpu()
            counts[i] += len(rows)
    return [total / count for total, count in zip(sums, counts, strict=True)]


@dataclass(frozen=True)
class Arguments:
    """Reads the positional and the named arguments that a module is called with."""

    module: nn.Module

    def reader(self, forward: ForwardPass, key: Any) -> Reader:
        hook = Hook(lambda _, args, kwargs: forward.deliver(key, (args, dict(kwargs))))
        forward.stack.enter_context(self.module.register_forward_pre_hook(hook, with_kwargs=True))
        return Reader(forward, key, [Site(type(self.module).__name__, self.module, "input")])
