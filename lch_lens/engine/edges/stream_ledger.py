"""`StreamLedger`: the account of what each source wrote to the residual stream in one pass.

It gives each target the stream plus a weighted sum of the sources' changes. That is right only if the stream is the
sum of what the sources wrote, so the ledger also keeps that sum, and checks it against the real stream.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from lch_lens.engine.edges.edge_weights import Targets, weights_without_the_stream
from lch_lens.engine.edges.source_changes import SourceChanges
from lch_lens.engine.edges.wiring import adds_up, no_edges_error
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


class StreamLedger:
    """What the sources of one pass have written so far, under one mask or several nested ones.

    Attributes:
        token_shape: The number of rows and of positions in the pass. Tensors here have the two as one axis.
        summed_mask: The index of the mask whose changes and baselines the subtotals are added up from. A mask with a
            zero baseline is preferred: its changes then cancel the subtotal exactly where all edges are removed.
        latest: The subtotal of all sources so far.
        before_latest: The subtotal without the sources that were written last. A parallel block's MLP reads this.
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
        embedding: Float[Tensor, "token d_model"],
        token_shape: torch.Size,
    ) -> None:
        """Start a pass's record of what the sources write to the residual stream, from which targets' inputs are made.

        Args:
            changes: For each mask, where to keep the sources' outputs less their baselines.
            zero_masks: The indices of the masks whose baseline is zero.
            is_users_pass: Whether every mask is on a pass that the user makes, and so may differentiate.
            watch: Tells where the user's hooks have changed a tensor in this pass.
            stream_sites: The sites on the stream itself, after the embedding.
            embedding: The first source. Sums are kept in its dtype and on its device.
        """
        self._forward = forward
        self._changes = changes
        self._zero_masks = zero_masks
        self._is_users_pass = is_users_pass
        self._watch = watch
        self._stream_sites = stream_sites
        self._hook_vectors: dict[Site, Tensor] = {}
        """The fixed vector that the user's hooks add at each site on the stream."""
        self.token_shape = token_shape
        self.summed_mask = zero_masks[-1] if zero_masks else -1
        self.latest = Subtotal(total=embedding.new_zeros(()), unchanged=embedding.new_zeros(()))
        self.before_latest = self.latest

    def write(
        self, changes: Sequence[Float[Tensor, "token source d_model"]], unchanged: Float[Tensor, "token d_model"]
    ) -> None:
        """Record the next sources: the embedding, a layer's heads, or an MLP.

        Args:
            changes: For each mask, the sources' outputs less their baselines.
            unchanged: The rest of what they write: biases, and their baselines under the mask `summed_mask`.
        """
        for mask_changes, new_changes in zip(self._changes, changes, strict=True):
            mask_changes.write(new_changes)
        before = self.latest
        unchanged = unchanged.to(before.total)
        summed_changes = changes[self.summed_mask].detach().to(unchanged).sum(dim=1)
        self.before_latest = before
        self.latest = Subtotal(before.total + summed_changes + unchanged.detach(), before.unchanged + unchanged)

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

    def read(self, targets: Targets, stream: Tensor, subtotal: Subtotal) -> Float[Tensor, "token reader d_model"]:
        """Return some targets' inputs under the edge masks, given the real stream there and the sum of its sources.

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

        readers = start[:, None]
        with torch.autocast(total.device.type, enabled=False):
            for index, weights in weights_by_mask.items():
                readers = self._changes[index].read(readers, weights, self._at_tokens)
        if self._zero_masks:
            is_rounding = readers.norm(dim=-1, keepdim=True) < _ROUNDING * total.norm(dim=-1)[:, None, None]
            readers = readers - readers.detach() * is_rounding  # Exactly zero there, with the gradient unchanged.
        return readers.to(stream)

    def _can_leave_out(self, stream: Tensor) -> bool:
        """Return whether to sum the sources afresh, without the stream, to keep rounding out of a user's gradient.

        That is needed under a zero baseline. It is right only if the stream holds nothing that the sources don't:
        neither a hook's vector, nor the start of a span whose centroid is being taken.
        """
        if not (self._zero_masks and self._is_users_pass and stream.requires_grad):
            return False
        return not (self._forward.graph.is_open or self._watch.changes(self._stream_sites))

    def _at_tokens(
        self, weights: Float[Tensor, "#row #position reader source"]
    ) -> Float[Tensor, "token reader source"]:
        """Give each token of the pass the weights of its row and of its position among that row's real tokens."""
        weights = weights.to(self.latest.total)
        if weights.shape[1] > 1:
            positions = torch.from_numpy(self._forward.positions(self.token_shape[1]))
            weights = ByPosition(weights.flatten(2)).at(positions).unflatten(2, weights.shape[2:])
        return weights.expand(*self.token_shape, -1, -1).flatten(end_dim=1)
