"""Reading the logits: only where they are wanted, and in float32 whatever the model's dtype.

In bfloat16 a logit of 100 is a multiple of 0.5, which is more than most units' effects. So the last norm and the
unembedding are computed here, in float32. The model's own code does whatever follows them, such as a soft cap.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from lch_lens.engine.forward import ForwardPass, Reader
from lch_lens.engine.taps import has_users_code
from lch_lens.models.parts.sites import Site
from lch_lens.models.parts.unembed import LastLayers
from lch_lens.models.rounding import tolerance

_WEIGHTS_AT_ONCE = 2**24


@dataclass(frozen=True)
class Logits:
    """Reads the logits at some positions of each row, `[row, step, vocab]`. Only those positions are unembedded."""

    columns: Int[Tensor, "row step"] | None = None
    """None for each row's last real token; or, on a classifier, for its one row of logits."""
    tokens: Int[Tensor, " token"] | None = None
    """If only differences among these logits are wanted, the others needn't be computed, and may be anything."""

    def reader(self, forward: ForwardPass, key: Any) -> Reader:
        return _LogitReader(forward, key, self)


class _LogitReader(Reader):
    def __init__(self, forward: ForwardPass, key: Any, read: Logits) -> None:
        anatomy = forward.anatomy
        super().__init__(forward, key, [anatomy.output_site()])
        self._columns, self._tokens = read.columns, read.tokens
        self.reset()
        last = anatomy.last_layers if anatomy.rounds_coarsely or read.tokens is not None else None
        unembed = anatomy.unembed_module()
        if (linear := unembed if last is None else last.linear) is not None and not (
            forward.is_nested
            or has_users_code(self.sites[0].module, on_input=False)
            or any(map(has_users_code, linear.modules()))
        ):
            self._can_cut, self._is_skipped = unembed is not None, last is not None and read.tokens is not None
            forward.tap(Site("the unembedding", linear, "input", tokenwise=True), self._before_unembedding)
            if last is not None:
                forward.tap(Site("the unembedding", linear), lambda _, logits: self._computed(last, logits))
                if (
                    anatomy.rounds_coarsely
                    and last.norm is not None
                    and not any(map(has_users_code, last.norm.modules()))
                ):
                    forward.tap(Site("the last norm", last.norm, "input", tokenwise=True), self._before_norm)
        forward.tap(self.sites[0], self._at_output)

    def reset(self) -> None:
        self._is_cut = False
        self._residual: Tensor | None = None
        self._normed: Tensor | None = None

    def _chosen(self, site: Site, tensor: Float[Tensor, "row pos d"]) -> Float[Tensor, "row step d"]:
        if self._columns is None:
            tensor, layout = self.forward.laid_out(site, tensor)
            return layout.select(tensor, -1)[:, None]
        columns = self._columns.to(tensor.device)
        return site.view(tensor)[torch.arange(len(tensor), device=tensor.device)[:, None], columns]

    def _before_norm(self, _: Site, residual: Tensor) -> None:
        self._residual = residual.detach()

    def _before_unembedding(self, site: Site, hidden: Tensor) -> Tensor | None:
        residual, self._is_cut = self._residual, self._can_cut and hidden.ndim == 3
        if residual is not None and residual.ndim == 3 and hidden.ndim == 2:
            residual = residual[:, 0]  # A class token.
        residual = residual if residual is not None and residual.shape == hidden.shape else None
        if self._is_cut:
            hidden, residual = self._chosen(site, hidden), None if residual is None else self._chosen(site, residual)
        self._normed, self._residual = hidden, residual
        return hidden[:0].detach() if self._is_skipped else hidden if self._is_cut else None

    def _computed(self, last: LastLayers, logits: Tensor) -> Tensor:
        """Return what takes the place of the unembedding's own output."""
        assert self._normed is not None
        weight, bias = last.map.read()
        normed = self._normed.to(torch.promote_types(self._normed.dtype, torch.float32))
        with torch.autocast(logits.device.type, enabled=False):
            if self._residual is not None and last.float32_norm is not None:
                precise, rounded = last.float32_norm(self._residual.float()).to(normed), normed.detach()
                # Something else may lie between the two, as T5's scale does.
                is_near = (precise - rounded).norm(dim=-1) <= 4 * tolerance(logits.dtype) * rounded.norm(dim=-1)
                normed = normed + (precise - rounded) * is_near[..., None]
            normed = normed.to(weight.device)
            if self._tokens is None:
                # The model's own product carries the gradient, so that no float32 copy of the weights is kept.
                parts = weight.detach().split(max(1, _WEIGHTS_AT_ONCE // len(weight)), dim=1)
                found = torch.cat([normed.detach() @ part.float() for part in parts], dim=-1)
                found = found + (logits - logits.detach()).to(found.device)
            else:
                tokens = self._tokens.to(weight.device).clamp(max=weight.shape[1] - 1)
                found = normed.new_zeros(*normed.shape[:-1], weight.shape[1])
                found = found.index_copy(-1, tokens, normed @ weight.detach()[:, tokens].to(normed.dtype))
            return (found if bias is None else found + bias.detach()).to(logits.device)

    def _at_output(self, site: Site, raw: Tensor) -> None:
        logits = site.view(raw)
        if logits.ndim != 3:
            logits = logits[:, None]
        elif not self._is_cut:
            logits = self._chosen(site, raw)
        self.forward.deliver(self.key, logits)
