"""The plain reads of a pass: a site's tensor, the logits, and a module's arguments."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from lch_lens.engine.batch import Batch
from lch_lens.engine.edits import Edit
from lch_lens.engine.forward import ForwardPass, Reader, run
from lch_lens.engine.layout import TokenLayout
from lch_lens.engine.taps import Hook, has_users_code
from lch_lens.errors import CentroidError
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
    before_edits: bool = False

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


def summed_activations(
    anatomy: Anatomy, batches: Iterable[Batch], units: Sequence[Units]
) -> tuple[list[Float[Tensor, " entry"]], list[int]]:
    """Return the sum of each layer's units over every real token, and each one's number of those."""
    sums, counts = [torch.zeros(1, dtype=torch.float64, device="cpu")] * len(units), [0] * len(units)
    for batch in batches:
        for i, (tensor, layout) in run(anatomy, batch, {i: Activation(u.site) for i, u in enumerate(units)}).items():
            rows = tensor.flatten(end_dim=-2) if layout.token_mask is None else tensor[layout.token_mask]
            sums[i] = sums[i] + rows.sum(dim=0, dtype=torch.promote_types(rows.dtype, torch.float32)).cpu()
            counts[i] += len(rows)
    return sums, counts


@dataclass(frozen=True)
class Logits:
    """Reads the logits at some positions of each row, `[row, step, vocab]`. Only those positions are unembedded."""

    columns: Int[Tensor, "row step"] | None
    """None for the last; or, on a classifier, for its one row of logits."""

    def reader(self, forward: ForwardPass, key: Any) -> Reader:
        site, unembed, is_cut = forward.anatomy.output_site(), forward.anatomy.unembed_module(), False

        def chosen(tensor: Tensor) -> Tensor:
            return tensor[:, -1:] if self.columns is None else tensor[torch.arange(len(tensor))[:, None], self.columns]

        def cut(_: Site, hidden: Tensor) -> Tensor | None:
            nonlocal is_cut
            is_cut = hidden.ndim == 3
            return chosen(hidden) if is_cut else None

        def at_output(_: Site, raw: Tensor) -> None:
            if (logits := site.view(raw)).ndim not in (2, 3):
                raise CentroidError(f"This model's output, of shape {tuple(logits.shape)}, isn't logits.")
            forward.deliver(key, logits[:, None] if logits.ndim == 2 else logits if is_cut else chosen(logits))

        if unembed is not None and not (
            forward.is_nested or any(map(has_users_code, [site.module, *unembed.modules()]))
        ):
            forward.tap(Site("the unembedding", unembed, "input"), cut)
        forward.tap(site, at_output)
        return Reader(forward, key, [site])


@dataclass(frozen=True)
class Arguments:
    """Reads the positional and the named arguments that a module is called with."""

    module: nn.Module
    optional: bool = False

    def reader(self, forward: ForwardPass, key: Any) -> Reader:
        hook = Hook(lambda _, args, kwargs: forward.deliver(key, (args, dict(kwargs))))
        forward.stack.enter_context(self.module.register_forward_pre_hook(hook, with_kwargs=True))
        return Reader(forward, key, [Site(type(self.module).__name__, self.module, "input")], optional=self.optional)
