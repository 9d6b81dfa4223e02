"""The plain reads of a pass: a site's tensor, and a module's arguments."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lch_lens.engine.batch import Batch
from lch_lens.engine.edits import Edit
from lch_lens.engine.forward import ForwardPass, run
from lch_lens.engine.interfaces import Reader
from lch_lens.engine.positions import TokenLayout
from lch_lens.engine.taps import Hook, Stage
from lch_lens.models import Anatomy
from lch_lens.models.parts.sites import Site


class SiteTensor(NamedTuple):
    """The result of an `Activation`."""

    tensor: Tensor
    """The site's tensor as users see it, examples first."""
    layout: TokenLayout
    """The tensor's position axis and padding."""


@dataclass(frozen=True)
class Activation:
    """Reads a site's tensor as a `SiteTensor`, the first time that the pass reaches the site.

    The tensor has an autograd graph if an earlier edit has a value that needs a gradient.
    """

    site: Site
    shape_only: bool = False
    """Whether to give an empty tensor of the same shape, on the meta device, and so keep no memory."""
    optional: bool = False
    """Whether the pass may end without reaching the site."""
    before_edits: bool = False
    """Whether to read before this `with` block's edits at the site. An outer one's count as part of the model."""
    before_hooks: bool = False
    """Whether to read before the user's hooks at the site, and so before every edit too."""
    is_raw: bool = False
    """Whether to give the pass's very tensor, not reshaped or copied, so that gradients can be taken at it."""

    def reader(self, forward: ForwardPass, key: Hashable) -> Reader:
        """Tap the site, so that the pass delivers its tensor under `key`."""
        forward.tap(self.site, partial(self._deliver, forward, key), stage=self._stage)
        return Reader(forward, key, [self.site], optional=self.optional)

    @property
    def _stage(self) -> Stage:
        """When the read comes among the hooks at its site."""
        if self.before_hooks:
            return Stage.BEFORE_HOOKS
        # An early read is added before its own pass's edits, so it follows only those of outer `with` blocks.
        return Stage.EDITS if self.before_edits else Stage.READS

    def _deliver(self, forward: ForwardPass, key: Hashable, site: Site, raw: Tensor) -> None:
        """Deliver the site's tensor, unless an earlier call of the same module has done so in this pass."""
        if key in forward.results:
            return
        tensor, layout = forward.tensor_and_layout(site, raw)
        if self.is_raw:
            tensor = raw
        elif self.shape_only:
            tensor = torch.empty(tensor.shape, device="meta")
        elif not forward.next_result_ends_pass:
            tensor = tensor.clone()  # The pass goes on, and may overwrite the tensor in place.
        forward.deliver(key, SiteTensor(tensor, layout))


def read_at(
    anatomy: Anatomy, batch: Batch, site: Site, *edits: Edit, call: Callable[[Batch], object] | None = None
) -> SiteTensor:
    """Run a batch with some edits as far as one site, and return the tensor there. `call` is passed on to `run`."""
    return run(anatomy, batch, {site: Activation(site)}, edits, call=call)[site]


@dataclass(frozen=True)
class Arguments:
    """Reads what a module is called with, as the pair `(args, kwargs)`."""

    module: nn.Module
    optional: bool = False
    """Whether the pass may end without calling the module."""

    def reader(self, forward: ForwardPass, key: Hashable) -> Reader:
        """Hook the module, so that the pass delivers its arguments under `key`."""

        def deliver(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            """As a pre-hook, deliver the call's arguments, with a copy of `kwargs` that later hooks can't change."""
            forward.deliver(key, (args, dict(kwargs)))

        forward.stack.enter_context(self.module.register_forward_pre_hook(Hook(deliver), with_kwargs=True))
        input_site = Site(type(self.module).__name__, self.module, "input")
        return Reader(forward, key, [input_site], optional=self.optional)
