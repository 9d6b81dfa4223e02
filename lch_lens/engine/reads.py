"""The plain reads of a pass: a site's tensor, and a module's arguments."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lch_lens.engine.batch import Batch
from lch_lens.engine.edits import Edit
from lch_lens.engine.forward import ForwardPass, Reader, run
from lch_lens.engine.positions import TokenLayout
from lch_lens.engine.taps import Hook, Stage
from lch_lens.models import Anatomy
from lch_lens.models.parts.sites import Site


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
    before_edits: bool = False
    """Whether it comes before this pass's own edits. Those of an enclosing block are part of the model."""
    before_hooks: bool = False
    is_raw: bool = False
    """Whether it is to be the pass's own tensor, in its own shape, which later ones can be differentiated by."""

    def reader(self, forward: ForwardPass, key: Any) -> Reader:
        stage = Stage.BEFORE_HOOKS if self.before_hooks else Stage.EDITS if self.before_edits else Stage.READS
        forward.tap(self.site, partial(self._visit, forward, key), stage=stage)
        return Reader(forward, key, [self.site], optional=self.optional)

    def _visit(self, forward: ForwardPass, key: Any, site: Site, raw: Tensor) -> None:
        if key not in forward.results:
            tensor, layout = forward.laid_out(site, raw)
            if self.is_raw:
                tensor = raw
            elif self.shape_only:
                tensor = torch.empty(tensor.shape, device="meta")
            elif len(forward.results) + 1 < len(forward.readers) or site.settled_by:
                tensor = tensor.clone()  # The pass goes on, and may overwrite it.
            forward.deliver(key, SiteTensor(tensor, layout))


def read_at(anatomy: Anatomy, batch: Batch, site: Site, *edits: Edit, call: Any = None) -> SiteTensor:
    """Return the tensor at one site, running the model no further."""
    return run(anatomy, batch, {site: Activation(site)}, edits, call=call)[site]


@dataclass(frozen=True)
class Arguments:
    """Reads the positional and the named arguments that a module is called with."""

    module: nn.Module
    optional: bool = False

    def reader(self, forward: ForwardPass, key: Any) -> Reader:
        hook = Hook(lambda _, args, kwargs: forward.deliver(key, (args, dict(kwargs))))
        forward.stack.enter_context(self.module.register_forward_pre_hook(hook, with_kwargs=True))
        return Reader(forward, key, [Site(type(self.module).__name__, self.module, "input")], optional=self.optional)
