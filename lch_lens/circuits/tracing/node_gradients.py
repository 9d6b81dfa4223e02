"""The predicted effect of every unit at every position of one prompt, from one backward pass.

This is attribution patching. A unit's effect is its change from its baseline, times the gradient of the metric in the
unit's value, which is the centroid of the span from the unit to the metric. The gradient goes through attention and
norms as they really are: nothing is frozen.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from lch_lens.circuits.explaining.promoted_tokens import output_weights
from lch_lens.engine.edits import Edit
from lch_lens.engine.forward import run
from lch_lens.engine.reads import Activation
from lch_lens.errors import CentroidError
from lch_lens.models.parts.layer_units import Units
from lch_lens.models.parts.sites import Site
from lch_lens.models.rounding import tolerance
from lch_lens.patching.baselines import Baseline
from lch_lens.patching.kinds import KINDS
from lch_lens.patching.patcher import require_finite
from lch_lens.patching.units.unit_set import UnitTable
from lch_lens.spans import Span
from lch_lens.targets.located_targets import LocatedTarget
from lch_lens.tasks.pair_batch import PairBatch


@dataclass(frozen=True, eq=False)
class Node:
    """One unit at one position. A head or a token has a width of many entries, and a neuron or a latent has one.

    In an image's graph a unit is *pooled*: it is taken at all positions at once, and its tensors have an axis for them.
    """

    group: Units
    """The unit's kind and layer."""
    position: int | None
    """None for a pooled unit."""
    entries: slice
    """Which entries of its group's values belong to the unit."""
    value: Float[Tensor, "*position width"]
    baseline: Float[Tensor, "*position width"]
    gradient: Float[Tensor, "*position width"]
    """The gradient of the metric in the unit's value."""
    written: Float[Tensor, "*position d_model"]
    """What the unit's change from its baseline adds to its group's output, such as the MLP's."""
    decoder: Float[Tensor, "*position d_model"] | None = None
    """For a latent, what a change of 1 in it adds to its site's tensor."""
    lookups: Sequence[Node] = ()
    """For a token, its further lookups, such as its embeddings for each layer. Their effects are part of its own."""

    def place(self, start: int = 0) -> int | slice:
        """Return the unit's index along the positions of a pass that begins at the position `start`."""
        return slice(None) if self.position is None else self.position - start

    @property
    def effect(self) -> float:
        """The predicted fall in the metric when the unit takes its baseline."""
        return sum(float(((node.value - node.baseline) * node.gradient).sum()) for node in (self, *self.lookups))

    def share_lost(self, change: Float[Tensor, "*position width"]) -> float:
        """Return how much of the unit's departure from its baseline a change takes away. Removing it takes away 1."""
        departure = (self.value - self.baseline).to(change)
        return -float((change * departure).sum() / departure.square().sum())

    def change_at_site(self, change: Float[Tensor, "*position width"]) -> Float[Tensor, "*position entry"]:
        """Return what to add to the tensor at the unit's site and position, to change its value by so much."""
        if self.decoder is not None:
            return self.decoder * change.to(self.decoder)
        return nn.functional.pad(change, (self.entries.start, self.group.count * self.group.width - self.entries.stop))


def locate_outputs(units: UnitTable) -> dict[Units, Site]:
    """Return the site where each group's edges start: the output of its attention or MLP, or else its own site."""
    output_sites = {}
    for group in units.groups:
        sublayer = None if group.mixer else KINDS[group.kind].sublayer
        output_sites[group] = group.site if sublayer is None else units.anatomy.locate(sublayer(group.layer)).end
    return output_sites


def run_with_gradients(
    units: UnitTable, batch: PairBatch, edits: Sequence[Edit], reads: Mapping[Any, Activation]
) -> tuple[Float[Tensor, ""], dict[Any, Any]]:
    """Run a batch of one prompt, and return its metric and reads, with an autograd graph from the tokens on."""
    anatomy = units.anatomy
    # Adding a zero that requires a gradient starts the graph, also if the model's weights are frozen.
    zero = anatomy.activation_template.new_zeros((), requires_grad=True)
    starts = [Edit(group.site, shift=zero) for group in units.groups if group.kind == "tokens"]
    results = run(anatomy, batch.prompts, {"output": batch.metric_read(), **reads}, [*starts, *edits])
    output = results.pop("output")
    return batch.metric(output, lambda: output)[0], results


class _GroupTensors(NamedTuple):
    """What one group's effects are made of."""

    values: Float[Tensor, "position entry"]
    baseline: Float[Tensor, "position entry"]
    gradient: Float[Tensor, "position entry"]


class PromptEffects:
    """Runs one prompt forward and backward, and gives units' effects, one group at a time, on their device.

    Units that aren't taken by position are pooled. Their effects are summed over the positions, which count as one.

    Attributes:
        metric: The unedited model's metric.
        is_readout: Whether the logits read the last residual stream at each position, or a target is read there.
    """

    def __init__(self, units: UnitTable, baseline: Baseline, batch: PairBatch) -> None:
        """Run one prompt forward and backward, and keep what each unit's effect at each position follows from."""
        self._units = units
        last_stream = units.anatomy.locate(Span.blocks(-1)).end
        self._output_sites = locate_outputs(units)
        sites = [*(group.site for group in units.groups), *self._output_sites.values()]
        # A causal language model's answer is read at a known token. Its stream may be several, as Gemma 3n's is.
        answer_columns = batch.columns if units.anatomy.is_causal and not units.anatomy.classes else None
        if answer_columns is None and batch.target is None:
            sites.append(last_stream)
        self.metric, self._site_gradients = _forward_and_backward(units, batch, sites)
        self.is_readout: Bool[Tensor, " position"]
        if not units.by_position:
            self.is_readout = torch.ones(1, dtype=torch.bool, device="cpu")
        elif isinstance(batch.target, LocatedTarget):
            n_positions = len(self._site_gradients[units.groups[0].site])
            self.is_readout = torch.arange(n_positions, device="cpu") == batch.target.position_in(
                n_positions, "the input"
            )
        elif answer_columns is None:
            self.is_readout = self._site_gradients[last_stream].any(dim=-1).cpu()
        else:
            positions = torch.arange(batch.prompts.input.shape[1], device="cpu")
            self.is_readout = torch.isin(positions, answer_columns[0].cpu())

        # These take passes of their own, so that they aren't in memory together with the autograd graph.
        reads = {site: Activation(site) for group in units.groups for site in group.read_at}
        self._activations = {site: read.tensor for site, read in run(units.anatomy, batch.prompts, reads).items()}
        self._baselines = dict(zip(units.groups, cast("Sequence[Tensor]", baseline.values(units, batch)), strict=True))
        self._first_position = baseline.first_position
        self._lookups = [group for group in units.groups[1:] if group.kind == "tokens"]

    @torch.no_grad()
    def _tensors_of(self, group: Units, site_gradient: Tensor | None = None) -> _GroupTensors:
        """Return one group's tensors. An SAE's are large, so they are computed only when they are needed.

        `site_gradient` is a gradient in the tensor at the group's site. It defaults to the metric's.
        """
        if site_gradient is None:
            site_gradient = self._site_gradients[group.site]
        values = group.values(self._activations)[0]
        baseline = self._baselines[group]
        # A mean is one vector for all positions, while a counterfactual's values have a batch axis.
        unbatched = baseline[0] if baseline.ndim > 1 else baseline
        gradient = group.gradient_in_values(site_gradient[None], self._activations)[0]
        # An SAE's error is on the SAE's device, and the gradient at its site is on the model's.
        return _GroupTensors(values, unbatched.to(values).expand_as(values), gradient.to(values.device))

    def effects_by_group(self) -> Iterator[Float[Tensor, "position unit"]]:
        """Yield each group's effects. Those of a token's further lookups count as the token's, and not as their own."""
        tokens, *later_groups = self._units.groups
        of_tokens = self.effects_of(tokens)
        yield sum((self.effects_of(lookup).to(of_tokens) for lookup in self._lookups), start=of_tokens)
        for group in later_groups:
            yield torch.zeros_like(of_tokens) if group.kind == "tokens" else self.effects_of(group)

    def effects_of(self, group: Units) -> Float[Tensor, "position unit"]:
        """Return one group's effects: change from the baseline times gradient, or zero where nothing is edited."""
        effects = self.products_with(group, self._site_gradients[group.site])
        require_finite(effects.sum())
        return effects

    def products_with(
        self, group: Units, site_gradient: Float[Tensor, "position entry"]
    ) -> Float[Tensor, "position unit"]:
        """Return the effects of a group's units on anything, given that thing's gradient at the group's site."""
        values, baseline, gradient = self._tensors_of(group, site_gradient)
        products = group.sum_over_entries((values.float() - baseline) * gradient)
        products[: self._first_position] = 0
        return self._pooled(products)

    def _pooled(self, figures: Float[Tensor, "position unit"]) -> Float[Tensor, "#position unit"]:
        """Return some figures summed over the positions if the units are pooled, and else as they are."""
        return figures if self._units.by_position else figures.sum(dim=0, keepdim=True)

    def gradient_lengths(self, group: Units) -> Float[Tensor, "position unit"]:
        """Return the length of the metric's gradient in each of a group's units."""
        return group.sum_over_entries(self._tensors_of(group).gradient.float().square()).sqrt()

    def bounds_of(self, group: Units) -> Float[Tensor, "position unit"]:
        """Return the effect that each of a group's units would have if its change lay along its gradient."""
        values, baseline, _ = self._tensors_of(group)
        bounds = group.sum_over_entries((values.float() - baseline).square()).sqrt() * self.gradient_lengths(group)
        bounds[: self._first_position] = 0
        return self._pooled(bounds)

    def steadiness_of(self, group: Units) -> Float[Tensor, "1 unit"]:
        """Return the share of each pooled unit's changes from its mean that doesn't cancel over the positions.

        It is 1 against a counterfactual, where changes that cancel mean that something has moved.
        """
        values, baseline, _ = self._tensors_of(group)
        changes = (values.float() - baseline)[self._first_position :]
        net_change = group.sum_over_entries(self._pooled(changes).square()).sqrt()
        total_change = self._pooled(group.sum_over_entries(changes.square()).sqrt())
        is_mean = self._baselines[group].ndim == 1
        return (net_change / total_change).nan_to_num(1) if is_mean else torch.ones_like(net_change)

    def nodes(self, ids: Int[Tensor, " node"]) -> list[Node]:
        """Return a node for each id. The nodes hold copies, so this object's large tensors can then be freed."""
        group_numbers = self._units.group_of(ids)
        indices = self._units.index_in_group(ids).tolist()
        positions = (ids // self._units.count).tolist() if self._units.by_position else [None] * len(ids)
        nodes = {}
        for number in np.unique(group_numbers):
            group = self._units.groups[number]
            tensors = self._tensors_of(group)
            for row in np.flatnonzero(group_numbers == number).tolist():
                node = self._node(group, tensors, indices[row], positions[row])
                nodes[row] = self._with_lookups(node) if group.kind == "tokens" else node
        return [nodes[row] for row in range(len(ids))]

    def _with_lookups(self, token: Node) -> Node:
        """Return a token's node with the nodes of its further lookups."""
        lookups = [self._node(group, self._tensors_of(group), 0, token.position) for group in self._lookups]
        return replace(token, lookups=lookups)

    def _node(self, group: Units, tensors: _GroupTensors, index: int, position: int | None) -> Node:
        """Return one unit as a graph's node, with copies of the vectors that its edges come from."""
        entries = slice(index * group.width, (index + 1) * group.width)
        place = slice(None) if position is None else position
        value, baseline, gradient = (tensor[place, entries].float().clone() for tensor in tensors)
        change = value - baseline
        decoder = None
        if group.kind == "latents":
            unit_change = change.new_zeros(1, *tensors.values.shape)
            unit_change[0, place, entries] = 1
            decoder = group.change_at_site(unit_change, self._activations)[0, place].float().clone()
            written = change.to(decoder) * decoder
        elif group.slope is not None:  # A norm may lie between a mixture's neurons and its output.
            slopes = [group.slope(values, index) for values in torch.atleast_2d(tensors.values[place])]
            written = change * torch.stack(slopes).squeeze(0).to(change)
        else:
            written = self._written_by(group, index, entries, change)
        node = Node(group, position, entries, value, baseline, gradient, written, decoder)
        self._require_same_effect_at_output(node)
        return node

    def _written_by(
        self, group: Units, index: int, entries: slice, change: Float[Tensor, "*position width"]
    ) -> Float[Tensor, "*position d_model"]:
        """Return the vector that a change in one unit adds to its MLP's or attention's output, for its edges."""
        if group.kind == "neurons":
            return change @ output_weights(self._units.anatomy, group.layer, [index]).to(change)
        if group.mixer:  # Its edges start at the heads themselves, whatever follows them.
            return nn.functional.pad(change, (entries.start, group.count * group.width - entries.stop))
        if group.kind == "heads" and group.writer is not None:
            return change @ group.writer()[entries].detach().to(change)
        return change  # A token, a whole MLP and an SAE's error are vectors of the output already.

    def _require_same_effect_at_output(self, node: Node) -> None:
        """Refuse a node whose effect differs when it is computed from what the node writes to its group's output.

        Edges are computed from `written`. If anything but the weights lies between, such as a hook, they'd be wrong.
        """
        anatomy = self._units.anatomy
        output_gradient = self._site_gradients[self._output_sites[node.group]][node.place()].to(node.written)
        if node.written.shape == output_gradient.shape:
            effect_at_unit = ((node.value - node.baseline) * node.gradient).sum()
            effect_at_output = (node.written * output_gradient).sum()
            relative_tolerance = max(1e-3, 4 * tolerance(anatomy.compute_dtype))
            allowed = relative_tolerance * node.written.norm() * output_gradient.norm()
            if abs(effect_at_output - effect_at_unit) <= allowed:
                return
        raise CentroidError(
            f"The {node.group.kind} of layer {node.group.layer} don't reach its output by their weights alone, so they "
            "have no edges. Take off any hook there, or use effects with by_position=True."
        )


class _PassResults(NamedTuple):
    """What one forward and backward pass on a prompt gives."""

    metric: float
    gradients: dict[Site, Float[Tensor, "position entry"]]
    """The metric's gradient at each site that was asked for."""


def _forward_and_backward(units: UnitTable, batch: PairBatch, sites: Sequence[Site]) -> _PassResults:
    """Run one prompt for attribution patching: its metric, and the gradient at each of `sites`."""
    zeros: dict[Site, Tensor] = {}

    def add_zeros(site: Site, tensor: Tensor, _layout: object) -> Tensor:
        """Return zeros to add to a site's tensor. The gradient in them is the gradient in that tensor."""
        return zeros.setdefault(site, tensor.new_zeros(()).expand_as(tensor).requires_grad_())

    edits = [Edit(site, shift=partial(add_zeros, site)) for site in dict.fromkeys(sites)]
    metric, _ = run_with_gradients(units, batch, edits, {})
    gradients = torch.autograd.grad(metric, list(zeros.values()), materialize_grads=True)
    gradient_by_site = {site: gradient[0] for site, gradient in zip(zeros, gradients, strict=True)}
    return _PassResults(float(require_finite(metric)), gradient_by_site)
