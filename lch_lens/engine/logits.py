"""Reading the logits: only where they are wanted, and in float32 whatever the model's dtype.

The unembedding is a model's largest product, so its input is cut down to the wanted positions before it runs. If only
a few tokens' logits are wanted, the model's own product is skipped, and only those columns are multiplied.

In bfloat16 a logit of 100 is a multiple of 0.5, which is more than most units' effects. So in half precision the last
norm and the unembedding are computed again here, in float32, and take the place of the model's result. The model's own
code still does whatever follows them, such as a soft cap.

None of this is done if a user's hook or an outer `with` block would see the difference.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from lch_lens.engine.forward import ForwardPass
from lch_lens.engine.interfaces import Reader
from lch_lens.engine.user_code import has_users_code
from lch_lens.models.parts.sites import Site
from lch_lens.models.parts.unembed import LastLayers
from lch_lens.models.rounding import tolerance

_WEIGHTS_AT_ONCE = 2**24
"""How many of the unembedding's weights are held in float32 at a time."""
_NORM_TOLERANCES = 4
"""By how many rounding tolerances the float32 norm may differ from the model's, and still be the same function."""


class FewLogits(NamedTuple):
    """The only logits that a read needs. The others needn't be computed."""

    tokens: Int[Tensor, " token"]
    """The ids of their tokens, each once."""
    mean_column: Float[Tensor, " d"] | None = None
    """The mean of the unembedding's columns, if the mean logit must be right too. Else the others may be anything."""


@dataclass(frozen=True)
class Logits:
    """Reads the logits at some positions of each row, `[row, step, vocab]`. Only those positions are unembedded."""

    columns: Int[Tensor, "row step"] | None = None
    """Indices into the padded input. None means each row's last real token, or a classifier's one row of logits."""
    few: FewLogits | None = None
    """The only logits that are wanted. Defaults to all."""

    def reader(self, forward: ForwardPass, key: Hashable) -> Reader:
        """Tap the model's last layers and its output, so that the pass delivers the logits under `key`."""
        return _LogitReader(forward, key, self)


class _LogitReader(Reader):
    """Follows a pass through the last norm and the unembedding to the model's output."""

    def __init__(self, forward: ForwardPass, key: Hashable, read: Logits) -> None:
        output_site = forward.anatomy.output_site()
        super().__init__(forward, key, [output_site])
        self._columns = read.columns
        self._few = read.few
        self._may_cut_positions = False
        """Whether the unembedding treats each position alone, so that its input can be cut to the wanted ones."""
        self._skips_models_product = False
        """Whether the unembedding is given an empty input, as the few wanted logits are computed here."""
        self.reset()
        self._tap_last_layers(output_site)
        forward.tap(output_site, self._deliver_logits)

    def reset(self) -> None:
        """Let go of the last pass's tensors."""
        self._positions_were_cut = False
        self._norm_input: Tensor | None = None
        self._unembedding_input: Tensor | None = None

    def _tap_last_layers(self, output_site: Site) -> None:
        """Add taps that unembed only the wanted positions and tokens, in float32, unless other code would notice."""
        forward = self.forward
        anatomy = forward.anatomy
        wants_recomputing = anatomy.rounds_coarsely or self._few is not None
        last_layers = anatomy.last_layers if wants_recomputing else None
        unembed = anatomy.unembed_module()
        linear = unembed if last_layers is None else last_layers.linear
        if linear is None:
            return
        if forward.is_nested or has_users_code(output_site.module, on_input=False) or _contains_users_code(linear):
            return

        self._may_cut_positions = unembed is not None
        forward.tap(Site("the unembedding", linear, "input", tokenwise=True), self._before_unembedding)
        if last_layers is None:
            return
        self._skips_models_product = self._few is not None
        forward.tap(Site("the unembedding", linear), partial(self._recompute_logits, last_layers))
        norm = last_layers.norm
        if anatomy.rounds_coarsely and norm is not None and not _contains_users_code(norm):
            forward.tap(Site("the last norm", norm, "input", tokenwise=True), self._before_norm)

    def _at_wanted_positions(self, site: Site, raw: Float[Tensor, "row pos d"]) -> Float[Tensor, "row step d"]:
        """Return a site's tensor at the read's `columns`, or without those at each row's last real token."""
        if self._columns is None:
            tensor, layout = self.forward.tensor_and_layout(site, raw)
            return layout.select(tensor, -1)[:, None]
        columns = self._columns.to(raw.device)
        rows = torch.arange(len(raw), device=raw.device)[:, None]
        return site.view(raw)[rows, columns]

    def _before_norm(self, _: Site, residual: Tensor) -> None:
        """Keep the residual stream that enters the last norm, so that the norm can be computed again in float32."""
        self._norm_input = residual.detach()

    def _before_unembedding(self, site: Site, hidden: Tensor) -> Tensor | None:
        """Cut the unembedding's input to the wanted positions, or to nothing if `_recompute_logits` does it all."""
        norm_input = _matching_norm_input(self._norm_input, hidden)
        self._positions_were_cut = self._may_cut_positions and hidden.ndim == 3
        if self._positions_were_cut:
            hidden = self._at_wanted_positions(site, hidden)
            if norm_input is not None:
                norm_input = self._at_wanted_positions(site, norm_input)
        self._unembedding_input = hidden  # Both are for `_recompute_logits`.
        self._norm_input = norm_input
        if self._skips_models_product:
            return hidden[:0].detach()
        return hidden if self._positions_were_cut else None

    def _recompute_logits(self, last_layers: LastLayers, _: Site, models_logits: Tensor) -> Tensor:
        """Return the logits computed in at least float32, to take the place of the unembedding's own output."""
        assert self._unembedding_input is not None
        weight, bias = last_layers.map.read()
        normed = self._unembedding_input.to(torch.promote_types(self._unembedding_input.dtype, torch.float32))
        with torch.autocast(models_logits.device.type, enabled=False):
            if self._norm_input is not None and last_layers.float32_norm is not None:
                precise = last_layers.float32_norm(self._norm_input.float()).to(normed)
                normed = _without_rounding(normed, precise, models_logits.dtype)
            normed = normed.to(weight.device)
            if self._few is None:
                logits = _all_logits(normed, weight, models_logits)
            else:
                logits = _logits_of_tokens(normed, weight, self._few)
            if bias is not None:
                logits = logits + bias.detach()
            return logits.to(models_logits.device)

    def _deliver_logits(self, site: Site, raw: Tensor) -> None:
        """Deliver the model's output as `[row, step, vocab]`, picking the wanted positions if that is still to do."""
        logits = site.view(raw)
        if logits.ndim != 3:  # A classifier has no position axis.
            logits = logits[:, None]
        elif not self._positions_were_cut:
            logits = self._at_wanted_positions(site, raw)
        self.forward.deliver(self.key, logits)


def _contains_users_code(module: nn.Module) -> bool:
    """Return whether a user's hook or patch, or an edit, is on a module or on any module within it."""
    return any(map(has_users_code, module.modules()))


def _matching_norm_input(norm_input: Tensor | None, unembedding_input: Tensor) -> Tensor | None:
    """Return the last norm's input shaped as the unembedding's, to redo the norm in float32; None if they don't fit."""
    if norm_input is None:
        return None
    if norm_input.ndim == 3 and unembedding_input.ndim == 2:  # A classifier reads only its class token.
        norm_input = norm_input[:, 0]
    return norm_input if norm_input.shape == unembedding_input.shape else None


def _without_rounding(
    normed: Float[Tensor, "*rows d"], precise: Float[Tensor, "*rows d"], model_dtype: torch.dtype
) -> Float[Tensor, "*rows d"]:
    """Return the model's normed vectors with the values of their float32 versions, and with the model's gradient.

    A vector is left alone if the two differ by more than rounding. Then something else lies between the norm and the
    unembedding, as T5's scale does.
    """
    rounded = normed.detach()
    correction = precise - rounded
    is_rounding = correction.norm(dim=-1) <= _NORM_TOLERANCES * tolerance(model_dtype) * rounded.norm(dim=-1)
    return normed + correction * is_rounding[..., None]


def _all_logits(
    normed: Float[Tensor, "*rows d"], weight: Float[Tensor, "d vocab"], models_logits: Float[Tensor, "*rows vocab"]
) -> Float[Tensor, "*rows vocab"]:
    """Return ``normed @ weight`` in float32, widening a few columns of the weight at a time.

    The gradient is that of the model's own logits, so that autograd keeps no float32 copy of the weight.
    """
    columns_at_once = max(1, _WEIGHTS_AT_ONCE // len(weight))
    weight_parts = weight.detach().split(columns_at_once, dim=1)
    logits = torch.cat([normed.detach() @ part.float() for part in weight_parts], dim=-1)
    zero_with_gradient = models_logits - models_logits.detach()
    return logits + zero_with_gradient.to(logits.device)


def _logits_of_tokens(
    normed: Float[Tensor, "*rows d"], weight: Float[Tensor, "d vocab"], few: FewLogits
) -> Float[Tensor, "*rows vocab"]:
    """Return ``normed @ weight`` in the columns of some tokens, which saves the products of the others.

    Those all get one number: zero, or the one that makes the mean logit right.
    """
    vocab_size = weight.shape[1]
    tokens = few.tokens.to(weight.device).clamp(max=vocab_size - 1)
    wanted_logits = normed @ weight.detach()[:, tokens].to(normed.dtype)
    other_logit = normed.new_zeros(*normed.shape[:-1], 1)
    if few.mean_column is not None:
        sum_of_all = vocab_size * (normed @ few.mean_column.to(normed)[:, None])
        sum_of_others = sum_of_all - wanted_logits.sum(dim=-1, keepdim=True)
        other_logit = sum_of_others / max(1, vocab_size - len(tokens))
    return other_logit.expand(*normed.shape[:-1], vocab_size).index_copy(-1, tokens, wanted_logits)


def mean_unembedding_column(last_layers: LastLayers) -> Float[Tensor, " d"]:
    """Return the mean of the unembedding's columns, in at least float32. Its product gives the mean logit."""
    weight = last_layers.map.read()[0].detach()
    dtype = torch.promote_types(weight.dtype, torch.float32)
    columns_at_once = max(1, _WEIGHTS_AT_ONCE // len(weight))
    sums = [part.sum(dim=1, dtype=dtype) for part in weight.split(columns_at_once, dim=1)]
    return torch.stack(sums).sum(dim=0) / weight.shape[1]
