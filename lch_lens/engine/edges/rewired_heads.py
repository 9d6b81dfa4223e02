"""One layer's heads under a mask on edges, where each head may have its own query, key and value input.

The model's own attention is given what most of the layer's targets read. Only the *distinct* targets, which read
something else, have their queries, keys and values computed here, and those are put into the projections' outputs.
A *via* is 0, 1 or 2, for a query, a key or a value.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from lch_lens.engine.edges.attention_calls import AttentionCalls
from lch_lens.engine.edges.edge_weights import Targets
from lch_lens.engine.edges.own_projections import all_entries, input_gradients, own_entries
from lch_lens.engine.edges.probing import adds_up
from lch_lens.engine.reapplied_hooks import reapply_hooks
from lch_lens.engine.state.pending_checks import failing_check
from lch_lens.engine.taps import Stage
from lch_lens.errors import CentroidError, SpanError
from lch_lens.models.parts.sites import Site
from lch_lens.models.parts.stream import QUERY, VIAS, Block, Projection

if TYPE_CHECKING:
    from lch_lens.engine.edges.rewiring import RewiredPass

_ByProjection = dict[Projection, Float[Tensor, "token reader d_head"]]


class RewiredHeads:
    """Taps one attention layer, and holds its state in the current pass.

    Attributes:
        calls: The calls of the attention that give heads which share keys and values their own.
    """

    def __init__(self, rewired: RewiredPass, block: Block, targets: Targets, lender: AttentionCalls | None) -> None:
        """Tap a layer. `lender` has the calls of the layer whose keys and values it uses, if not its own."""
        self._rewired = rewired
        self._block = block
        self._targets = targets
        n_heads = block.heads.count
        self._heads = [targets.distinct[targets.distinct // n_heads == via] % n_heads for via in range(len(VIAS))]
        """By via, the heads of the distinct targets."""
        with_own_keys = torch.cat(self._heads[QUERY + 1 :])
        if targets.differentiated is not None:  # Each head's key and value has a gradient of its own.
            with_own_keys = torch.arange(n_heads, device="cpu")
        self.calls = AttentionCalls(rewired, block, with_own_keys, lender)
        self.reset()
        rewired.tap(block.attention_input, self._rewire_input, Stage.REWIRING, edits=True)
        rewired.tap(block.attention_input, self._refuse_span_from_input, Stage.LAST)
        for site in dict.fromkeys(projection.site for projection in block.projections):
            rewired.tap(site, self._rewire_projection, Stage.BEFORE_HOOKS, edits=True)
        rewired.tap(block.heads.site, lambda *_: self.reset(), Stage.BEFORE_HOOKS)

    def reset(self) -> None:
        """Let go of a pass's tensors."""
        self._has_inputs = False
        """Whether the pass has reached this layer."""
        self._distinct_inputs: list[Float[Tensor, "token reader d_model"]] = []
        """For each via, the normed inputs of its distinct targets."""
        self._shared_input: Float[Tensor, "token 1 d_model"] | None = None
        """The normed input of all other targets. None if every target is distinct."""
        self._passed_inputs: list[Tensor] = []
        """The tensors that the attention was given as its input."""
        self._projected: _ByProjection = {}
        """The distinct targets' queries, keys or values."""
        self._gradients: _ByProjection = {}
        """Where a backward pass leaves the gradients in all heads' queries, keys and values, for `EdgeGradients`."""

    # ---- The attention's input

    def _rewire_input(self, _: Site, raw: Tensor) -> Tensor:
        """Return the input that most heads read under the edge mask, for the model's attention to run on.

        All inputs are computed only once, though a pass may come here again: attention may take three inputs, or be
        called repeatedly.
        """
        if not self._has_inputs:
            self._has_inputs = True
            self._compute_inputs(raw)
        passed = raw if self._shared_input is None else self._shared_input.reshape(raw.shape)
        self._passed_inputs.append(passed)  # So that `_refuse_span_from_input` can tell if a span replaces it.
        return passed

    def _compute_inputs(self, raw: Tensor) -> None:
        """Compute the targets' inputs, or in a large pass go straight on to their queries, keys and values."""
        rewired = self._rewired
        block = self._block
        read = rewired.attention_readers(block, self._targets, raw)
        if rewired.recomputes_inputs:
            project = partial(_project_all, block, self._heads, read)
            self._projected = checkpoint(project, use_reentrant=False, preserve_rng_state=False)
            return
        readers = read()
        if rewired.gradients is not None:
            pull_back = partial(_input_gradients, block, readers.detach(), self._gradients)
            rewired.gradients.add_stage(self._targets.stage, pull_back, rewired.ledger.scale)
        inputs = rewired.attention_inputs(block, readers)
        counts = [len(heads) for heads in self._heads]
        *self._distinct_inputs, shared = inputs.split([*counts, inputs.shape[1] - sum(counts)], dim=1)
        self._shared_input = shared if shared.numel() else None

    def _refuse_span_from_input(self, site: Site, raw: Tensor) -> None:
        """Refuse a span that starts at the attention's input, as its gradient would miss heads with their own inputs.

        A span's start shows as a new node of the autograd graph, in place of what `_rewire_input` returned.
        """
        was_replaced = raw.grad_fn is not None and all(raw.grad_fn is not old.grad_fn for old in self._passed_inputs)
        if len(self._targets.distinct) and was_replaced:
            raise SpanError(
                f"Under these edges, each head has its own input, so a span can't start at {site.name!r}. Use "
                "Span.blocks."
            )

    # ---- Queries, keys and values

    def _rewire_projection(self, site: Site, raw: Tensor) -> Tensor:
        """Return a projection's output, with new queries, keys or values for the heads that have their own inputs."""
        projections = [projection for projection in self._block.projections if projection.site is site]
        n_rows, n_positions = self._rewired.ledger.token_shape
        whole = site.view(raw).reshape(n_rows, -1, projections[0].linear.map.shape[1])
        n_past = whole.shape[1] - n_positions  # Latent attention may project the cached tokens' latents again.
        output = (whole[:, n_past:] if n_past else whole).flatten(end_dim=1)
        if not projections[0].is_linear:
            self._require_no_edit_on_the_way(projections[0], output)
        if self._shared_input is None:
            output = output.detach()  # No column that is used stays, so a backward pass needn't go this way.
        for projection in projections:
            output = self._with_own_entries(projection, output)
        if self._rewired.gradients is not None:
            heads = (self.calls.call_of_head == self.calls.current).nonzero()[:, 0]
            keep = partial(_keep_gradients, self._gradients, projections, heads)
            output = self._rewired.gradients.watched(output, keep)
        if n_past:
            output = torch.cat([whole[:, :n_past], output.unflatten(0, (n_rows, n_positions))], dim=1)
        return output.reshape(raw.shape)

    def _with_own_entries(self, projection: Projection, output: Float[Tensor, "token entry"]) -> Tensor:
        """Return a projection's output with the entries of the distinct targets that the current call serves.

        Heads that share a key or value can't differ in it, so each gets its own only in the attention call made for it.
        """
        heads = self._heads[projection.via]
        # Every head has its own query, so any call can take them all.
        is_served = (self.calls.call_of_head[heads] == self.calls.current) | (projection.via == QUERY)
        if not is_served.any():
            return output
        if projection not in self._projected:
            inputs = self._after_hooks(projection, self._distinct_inputs[projection.via])
            self._projected[projection] = own_entries(projection, inputs, heads, self._rewired.weight)
        replacements = self._projected[projection]
        if not is_served.all():
            replacements = replacements[:, is_served]
        columns = projection.columns[heads[is_served]].flatten().to(output.device)
        return output.index_copy(1, columns, replacements.flatten(1).to(output))

    def _after_hooks(self, projection: Projection, inputs: Float[Tensor, "token reader d_model"]) -> Tensor:
        """Return each reader's input after any hooks that the user has on the input of a projection."""
        hooks = self._rewired.watch.changes(self._block.projection_inputs[projection])
        if not hooks:
            return inputs
        return torch.stack([reapply_hooks(hooks, reader) for reader in inputs.unbind(1)], dim=1)

    def _require_no_edit_on_the_way(self, projection: Projection, output: Float[Tensor, "token entry"]) -> None:
        """Refuse the pass unless the weights alone give a projection's output, as they do for heads' own inputs."""
        error = partial(_edited_on_the_way, projection)
        if self._rewired.watch.changes([projection.first_linear.site]):
            raise error()
        with torch.no_grad():
            inputs = self._after_hooks(projection, self._passed_inputs[-1].reshape(len(output), 1, -1))
            expected = all_entries(projection, inputs.transpose(0, 1), Tensor.detach)[0]
        forward = self._rewired.forward
        forward.check_later(~adds_up(expected, output, forward.anatomy.compute_dtype), failing_check(error))


def _edited_on_the_way(projection: Projection) -> CentroidError:
    """Return the error for a hook or an edit between a layer's first projection and the heads' own entries."""
    return CentroidError(
        f"A hook or an edit changes {projection.first_linear.site.name!r}, or what follows it before the heads have "
        f"a {VIAS[projection.via]} each. Under edges, each head has its own copy of that tensor. Move the change to "
        f"the output of {projection.site.name!r}, or to the heads' outputs."
    )


def _project_all(
    block: Block, heads: list[Int[Tensor, " reader"]], read: Callable[[], Float[Tensor, "token reader d_model"]]
) -> _ByProjection:
    """Return every head's queries, keys and values, in a pass where all targets are distinct and no hook is on."""
    inputs = block.attention_norm.plain(read()).split([len(via_heads) for via_heads in heads], dim=1)
    return {
        projection: own_entries(projection, inputs[projection.via], heads[projection.via], Tensor.detach)
        for projection in block.projections
    }


def _keep_gradients(
    kept: _ByProjection,
    projections: list[Projection],
    heads: Int[Tensor, " head"],
    gradient: Float[Tensor, "token entry"],
) -> None:
    """Keep the gradients in the entries of some heads, from the attention call that served those heads."""
    for projection in projections:
        if projection not in kept:
            kept[projection] = gradient.new_zeros(len(gradient), *projection.columns.shape)
        kept[projection][:, heads] = gradient[:, projection.columns[heads]]


def _input_gradients(
    block: Block, stream: Float[Tensor, "token 1 d_model"], gradients: Mapping[Projection, Tensor], tokens: slice
) -> Float[Tensor, "token target d_model"]:
    """Return the gradient in each target's input at some tokens, given the `gradients` in what it was projected to."""
    with torch.enable_grad():
        readers = stream[tokens].expand(-1, block.heads.count, -1).requires_grad_()
        inputs = block.attention_norm.plain(readers)
    after_norm: dict[int, Tensor] = {}
    for projection in block.projections:
        gradient = input_gradients(projection, inputs, gradients[projection][tokens]).to(inputs)
        after_norm[projection.via] = after_norm[projection.via] + gradient if projection.via in after_norm else gradient
    by_via = [torch.autograd.grad(inputs, readers, gradient, retain_graph=True)[0] for gradient in after_norm.values()]
    return torch.cat(by_via, dim=1)
