"""`StreamLedger`: the account of what each source wrote to the residual stream in one pass.

It gives each target the stream plus a weighted sum of the sources' changes. That is right only if the stream is the
sum of what the sources wrote, so the ledger also keeps that sum, and checks it against the real stream.

A block may scale the whole stream. Each change is then recorded divided by the product of all such scales so far, and
read multiplied by the product at that time, so that nothing already recorded has to be touched.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from jaxtyping import Float, Int
from torch import Tensor

from lch_lens.engine.edges.edge_weights import Targets, Weights, weights_without_the_stream
from lch_lens.engine.edges.probing import adds_up, no_edges_error
from lch_lens.engine.edges.source_changes import Change, SourceChanges
from lch_lens.engine.edits import ByPosition
from lch_lens.engine.forward import ForwardPass
from lch_lens.engine.reapplied_hooks import HookWatch
from lch_lens.engine.state.pending_checks import failing_check
from lch_lens.models.parts.sites import Site

_ROUNDING = 2e-6
"""The share of the stream that can be left of it in float32, when all that was written to it is taken out again."""
_NOT_A_SUM = (
    "its embedding, heads and MLPs don't add up to what its layers read. A scale or another kind of layer does that. "
    'So does a hook, an SAE or a circuit of "residual" that changes the residual stream itself by more than a fixed '
    "vector, since that change can't be shared out among the sources"
)


@dataclass(frozen=True)
class Subtotal:
    """What the sources have written to the stream, up to some point of the pass."""

    total: Float[Tensor, "token d_model"]
    """All of it, without an autograd graph."""
    unchanged: Float[Tensor, "token d_model"]
    """The part that isn't among the changes: the sources' outputs at their baselines, and biases."""


@dataclass(frozen=True)
class TokenWeights:
    """Gives each token of a pass the weights of its row, and of its position among that row's real tokens."""

    token_shape: torch.Size
    """The number of rows and of positions in the pass."""
    positions: Int[Tensor, "#row pos"] | None
    """Each token's position. None if the masks are the same at all positions."""
    template: Tensor
    """Has the dtype and the device of the result."""
    scale: float = 1.0
    """A factor on all weights."""

    def __call__(self, weights: Float[Tensor, "#row #position reader source"]) -> Float[Tensor, "token reader source"]:
        weights = weights.to(self.template)
        if self.scale != 1:
            weights = weights * self.scale
        if self.positions is not None:
            weights = ByPosition(weights.flatten(2)).at(self.positions).unflatten(2, weights.shape[2:])
        return weights.expand(*self.token_shape, -1, -1).flatten(end_dim=1)

    def mask_rows(self, n_rows: int, n_positions: int) -> Int[Tensor, " token"]:
        """Return the index of each token's weights, along a mask's `n_rows` and `n_positions` together."""
        rows = torch.arange(n_rows * n_positions, device="cpu").view(n_rows, n_positions, 1)
        if self.positions is not None:
            rows = ByPosition(rows).at(self.positions)
        return rows.expand(*self.token_shape, 1).flatten()


class StreamLedger:
    """What the sources of one pass have written so far, under one mask or several nested ones.

    Attributes:
        token_shape: The number of rows and of positions in the pass. Tensors here have the two as one axis.
        summed_mask: The index of the mask whose changes and baselines the subtotals are added up from. A mask with a
            zero baseline is preferred: its changes then cancel the subtotal exactly where all edges are removed.
        latest: The subtotal of all sources so far.
        before_latest: The subtotal without the sources that were written last. A parallel block's MLP reads this.
        scale: The product of the scales that blocks have put on the stream so far.
    """

    def __init__(
        self,
        forward: ForwardPass,
        changes: Sequence[SourceChanges],
        *,
        zero_masks: Sequence[int],
        is_users_pass: bool,
        watch: HookWatch,
        stream_sites: Sequence[Site],
        at_tokens: TokenWeights,
    ) -> None:
        """Start a pass's record of what the sources write to the residual stream, from which targets' inputs are made.

        Args:
            changes: For each mask, where to keep the sources' outputs less their baselines.
            zero_masks: The indices of the masks whose baseline is zero.
            is_users_pass: Whether every mask is on a pass that the user makes, and so may differentiate.
            watch: Tells where the user's hooks have changed a tensor in this pass.
            stream_sites: The sites on the stream itself, after the embedding.
            at_tokens: Has the pass's shape, and the dtype and the device in which sums are kept.
        """
        self._forward = forward
        self._changes = changes
        self._zero_masks = zero_masks
        self._is_users_pass = is_users_pass
        self._watch = watch
        self._stream_sites = stream_sites
        self._hook_vectors: dict[Site, Tensor] = {}
        """The fixed vector that the user's hooks add at each site on the stream."""
        self._at_tokens = at_tokens
        self.token_shape = at_tokens.token_shape
        self.scale = 1.0
        self.summed_mask = zero_masks[-1] if zero_masks else -1
        self.latest = Subtotal(total=at_tokens.template.new_zeros(()), unchanged=at_tokens.template.new_zeros(()))
        self.before_latest = self.latest

    def write(self, changes: Sequence[Change], unchanged: Float[Tensor, "token d_model"]) -> list[Change]:
        """Record the next sources, such as a layer's heads, and return their changes without the stream's scale.

        Args:
            changes: For each mask, the sources' outputs less their baselines.
            unchanged: The rest of what they write: biases, and their baselines under the mask `summed_mask`.
        """
        changes = [replace(change, factor=1 / self.scale) for change in changes]
        sums = [kept.write(change) for kept, change in zip(self._changes, changes, strict=True)]
        before = self.latest
        unchanged = unchanged.to(before.total)
        total = before.total.add(sums[self.summed_mask].detach(), alpha=self.scale) + unchanged.detach()
        self.before_latest = before
        self.latest = Subtotal(total, before.unchanged + unchanged)
        return changes

    def multiply(self, factor: float) -> None:
        """Record that a block has scaled the whole stream, with all that sources and hooks have added to it."""
        self._with_hook_vectors(self.latest.total)  # This measures any that aren't known yet.
        self._hook_vectors = {site: vector * factor for site, vector in self._hook_vectors.items()}
        self.latest = Subtotal(self.latest.total * factor, self.latest.unchanged * factor)
        self.scale *= factor

    def require_sum(self, stream: Tensor, subtotal: Subtotal) -> None:
        """Refuse the pass unless the stream is the sum of its sources and hooks' fixed vectors, as edges assume.

        The verdict is read later, with the pass's other checks, so as not to wait for the device.
        """
        expected = self._with_hook_vectors(subtotal.total)
        is_sum = adds_up(expected, stream.reshape(subtotal.total.shape), self._forward.anatomy.compute_dtype)
        self._forward.check_later(~is_sum, failing_check(partial(no_edges_error, _NOT_A_SUM)))

    def _with_hook_vectors(self, total: Float[Tensor, "token d_model"]) -> Float[Tensor, "token d_model"]:
        """Return a sum of sources plus what the user's hooks have added to the stream, if they add fixed vectors."""
        for call in self._watch.changes(self._stream_sites):
            if call.site not in self._hook_vectors:
                # Measure it on another stream. If the hook adds no fixed vector, `require_sum` then fails.
                other_stream = -call.before.detach()
                added = (call.reapply(other_stream) - other_stream).detach()
                self._hook_vectors[call.site] = added.reshape(total.shape).to(total)
            total = total + self._hook_vectors[call.site]
        return total

    def reading(
        self, targets: Targets, stream: Tensor, subtotal: Subtotal
    ) -> Callable[[], Float[Tensor, "token reader d_model"]]:
        """Return a function that gives some targets' inputs, from the real stream there and the sum of its sources.

        The function refers to nothing that is written later, so a backward pass can keep it and call it again.

        A zero baseline needs care. A target without edges should then read exactly zero, but the stream less all its
        sources leaves rounding, which the target's norm would blow up. The norm's gradient at zero is huge too, and
        would leave rounding if it were added to the stream's gradient and taken from the sources'.
        """
        total = subtotal.total
        if stream.numel() != total.numel():
            raise no_edges_error(
                "each head has its own copy of the stream. Turn off use_split_qkv_input and use_attn_in"
            )
        start = stream.reshape(total.shape).to(total)
        weights_by_mask = dict(enumerate(targets.weights))
        if self._can_leave_out(stream):
            start = subtotal.unchanged
            weights_by_mask = weights_without_the_stream(targets.weights, self._zero_masks)
        elif self._zero_masks:
            # The value of the ledger's sum, which the changes cancel more exactly, with the gradient of the stream.
            start = self._with_hook_vectors(total) + (start - start.detach())
        terms = [(copy.copy(self._changes[index]), weights) for index, weights in weights_by_mask.items()]
        rounding = _ROUNDING * total.norm(dim=-1) if self._zero_masks else None
        at_tokens = replace(self._at_tokens, scale=self.scale)
        return partial(_mixtures, start, terms, at_tokens, rounding, stream.new_empty(0).detach())

    def _can_leave_out(self, stream: Tensor) -> bool:
        """Return whether to sum the sources afresh, without the stream, to keep rounding out of a user's gradient.

        That is needed under a zero baseline. It is right only if the stream holds nothing that the sources don't:
        neither a hook's vector, nor the start of a span whose centroid is being taken.
        """
        if not (self._zero_masks and self._is_users_pass and stream.requires_grad):
            return False
        return not (self._forward.graph.is_open or self._watch.changes(self._stream_sites))


def _mixtures(
    stream: Float[Tensor, "token d_model"],
    terms: Sequence[tuple[SourceChanges, Weights]],
    at_tokens: TokenWeights,
    rounding: Float[Tensor, " token"] | None,
    template: Tensor,
) -> Float[Tensor, "token reader d_model"]:
    """Return the stream plus each reader's weighted sums of changes, in the dtype and on the device of `template`.

    Args:
        rounding: An input that is shorter than this is taken to be zero.
    """
    readers = stream[:, None]
    with torch.autocast(stream.device.type, enabled=False):
        for changes, weights in terms:
            readers = changes.read(readers, weights, at_tokens)
    if rounding is not None:
        is_rounding = readers.detach().norm(dim=-1, keepdim=True) < rounding[:, None, None]
        readers = readers - readers.detach() * is_rounding  # Exactly zero there, with the gradient unchanged.
    return readers.to(template)
