"""Running many *variants* of one prompt, each with a few units removed or a few tokens swapped.

In a causal model a variant changes nothing before its first position, and in any model nothing below its first layer.
So variants are sorted by position into passes. A pass starts at its earliest variant's position, and reads the keys and
values of the tokens before that from one cache. Within a pass, `SharedLayers` runs each variant from its own layer on.

Each pass has the unedited prompt as its first row, and the others are measured against that, so that both round alike.
The first row must give the whole prompt's metric, and the first call repeats a few variants in a plain pass. If either
test fails, the model is run without the shortcut.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from lch_lens.circuits.explaining.path_patcher import sites_to_hold
from lch_lens.circuits.measuring.experiment import Experiment, PairPatcher
from lch_lens.circuits.tracing.images.patch_swaps import PatchSwapper
from lch_lens.circuits.tracing.node_gradients import Node
from lch_lens.circuits.tracing.removals.unit_holding import HeldUnits
from lch_lens.data.batching import chunked
from lch_lens.data.pass_limit import Part
from lch_lens.engine.batch import Batch
from lch_lens.engine.edits import Edit, Value
from lch_lens.engine.interfaces import PassEdit
from lch_lens.engine.reads import Activation
from lch_lens.engine.user_code import has_users_code
from lch_lens.errors import CentroidError, is_out_of_memory
from lch_lens.models.parts.sites import Site
from lch_lens.models.rounding import tolerance
from lch_lens.patching.baselines import Constant
from lch_lens.patching.patcher import Patcher, require_finite
from lch_lens.patching.prefix import CACHE_ERRORS, CachedPrompt
from lch_lens.patching.shared_layers import SharedLayers
from lch_lens.patching.units.sparse_masks import SparseMask, stack_masks
from lch_lens.patching.units.unit_set import UnitTable
from lch_lens.tasks.pair_batch import PairBatch

_ROOM_WITHOUT_GRADIENTS = 4
"""A pass without an autograd graph may have this many times the tokens of one with a graph, or of the whole prompt."""
_PASS_COST = 1 / 8
"""What a pass costs however small it is, as a share of the tokens that fill the device."""
_CACHED_TOKEN_COST = 1 / 16
"""The memory that an earlier token's keys and values take in a row, as a share of a running token's."""
_LEAST_TOLERANCE = 2e-4
"""In any dtype, two metrics count as the same if they differ by no more than this share of their size."""
_TRIAL_VARIANTS = 3

NodeChanges = Mapping[Node, Float[Tensor, "*position width"]]
"""By how much the values of some nodes change."""


@dataclass(frozen=True, eq=False)
class Variant:
    """One way to change the prompt's pass. With nothing given, it is the unedited pass."""

    removed: Int[Tensor, " chosen"] = field(default_factory=lambda: torch.zeros(0, dtype=torch.long, device="cpu"))
    """The ids of the units that take their baselines."""
    swaps: Mapping[int, int] = field(default_factory=dict)
    """By position, the id of the token that is put there; or for a patch, the number of the other image."""
    shifts: NodeChanges = field(default_factory=dict)
    """What is added to some nodes' values."""
    via: int | None = None
    """While units are held: whether heads feel the change only by their query, key or value (0, 1 or 2)."""
    last_layer: int | None = None
    """The last layer whose nodes are wanted, if the metric isn't. The variant isn't run beyond it."""


class Outcome(NamedTuple):
    """What one variant does."""

    fall: float
    """How far it lowers the metric."""
    probability: float | None
    """The answer's probability, if that was asked for."""
    changes: NodeChanges
    """How it changes each watched node."""


@dataclass(frozen=True)
class _Request:
    """What one call wants to know of all its variants."""

    watched: Sequence[Node] = ()
    held: HeldUnits | None = None
    with_probability: bool = False


class _Row(NamedTuple):
    """What one row of a pass gave, before it is compared with the unedited row."""

    metric: float
    probability: float | None
    values: NodeChanges


class _Shortcuts(NamedTuple):
    """What variants share."""

    tokens: bool
    layers: bool


class _ShortcutFailed(Exception):
    """A pass with shortcuts didn't give the plain pass's result."""


class VariantRunner:
    """Measures variants of an experiment's one prompt. Every process of a job runs them all."""

    def __init__(self, experiment: Experiment) -> None:
        assert isinstance(experiment.units, UnitTable)
        self.experiment = experiment
        self.units = experiment.units
        self.batch = experiment.data.batch(experiment.pairs)
        self._n_positions = experiment.n_positions(self.batch)
        self._baselines = experiment.baseline.values(self.units, self.batch)
        anatomy = self.units.anatomy
        # A user's hook may be written for this very prompt, so it sees only passes of that shape.
        has_users_hooks = any(map(has_users_code, anatomy.modules))
        self._most_rows = 1 if has_users_hooks else experiment.data.batch_size
        self._shortcuts = _Shortcuts(tokens=CachedPrompt.may_work(anatomy, self.batch), layers=self._most_rows != 1)
        self._are_shortcuts_tried = False
        self._patchers: dict[tuple[int, bool], PairPatcher] = {}

    @cached_property
    def metric_batch(self) -> PairBatch:
        """The prompt, for passes that compute only the logits that the metric needs."""
        return self.experiment.with_fewer_logits(self.batch)

    @cached_property
    def metric(self) -> float:
        """The unedited model's metric. A caller that has it from a whole pass may set it, which saves one."""
        return float(self._patcher(start=0, all_logits=False).clean_metric)

    @cached_property
    def sites_to_hold(self) -> Sequence[Site]:
        """The sites of all the model's units, which are held so that a change travels by direct paths alone."""
        return sites_to_hold(self.units)

    def falls(self, variants: Sequence[Variant]) -> Float[Tensor, " variant"]:
        """Return how far each variant lowers the metric, on the CPU."""
        return torch.tensor([outcome.fall for outcome in self.outcomes(variants)], dtype=torch.float64, device="cpu")

    def outcomes(
        self,
        variants: Sequence[Variant],
        watched: Sequence[Node] = (),
        *,
        held: HeldUnits | None = None,
        with_probability: bool = False,
    ) -> list[Outcome]:
        """Return what each variant does.

        Args:
            watched: The nodes whose changes are wanted.
            held: Hold all other units at their unedited values, so that a change travels by direct paths alone. A
                watched node's change is then the one that it would have had.
            with_probability: Whether the answer's probability is wanted.
        """
        request = _Request(watched, held, with_probability)
        while any(self._shortcuts):
            try:
                outcomes = self._run(variants, request, self._shortcuts)
                self._try_shortcuts(variants, outcomes, request)
            except (_ShortcutFailed, CentroidError, *CACHE_ERRORS) as error:
                if is_out_of_memory(error):
                    raise
                # If the shortcuts aren't to blame, the plain passes below raise the error again.
                self._shortcuts = _Shortcuts(tokens=all(self._shortcuts), layers=False)
            else:
                return outcomes
        return self._run(variants, request, self._shortcuts)

    def _try_shortcuts(self, variants: Sequence[Variant], outcomes: Sequence[Outcome], request: _Request) -> None:
        """Once, repeat a few variants without shortcuts: the strongest at each of the last positions that have any."""
        measured = [number for number, variant in enumerate(variants) if variant.last_layer is None]
        if self._are_shortcuts_tried or not measured:
            return
        weakest_first = sorted(measured, key=lambda number: abs(outcomes[number].fall))
        strongest_by_position = {self._first_position(variants[number]): number for number in weakest_first}
        numbers = [strongest_by_position[position] for position in sorted(strongest_by_position)[-_TRIAL_VARIANTS:]]
        plain = self._run([variants[number] for number in numbers], request, _Shortcuts(tokens=False, layers=False))
        for number, expected in zip(numbers, plain, strict=True):
            self._require_same(outcomes[number].fall, expected.fall)
        self._are_shortcuts_tried = True

    def _require_same(self, with_shortcuts: float, plain: float) -> None:
        """Raise `_ShortcutFailed` if two figures differ by more than the metric's rounding."""
        share = max(_LEAST_TOLERANCE, 4 * tolerance(self.units.anatomy.compute_dtype))
        if abs(with_shortcuts - plain) > share * (abs(self.metric) + abs(plain)):
            raise _ShortcutFailed

    # ---- Dealing variants into passes

    def _run(self, variants: Sequence[Variant], request: _Request, shortcuts: _Shortcuts) -> list[Outcome]:
        """Return each variant's outcome, from passes that use some shortcuts."""
        positions = [self._first_position(variant) if shortcuts.tokens else 0 for variant in variants]
        start_by_position = self._starts_of_passes(positions)
        outcomes: dict[int, Outcome] = {}
        for start in set(start_by_position.values()):
            numbers = [number for number, position in enumerate(positions) if start_by_position[position] == start]
            results = self._run_from(start, [variants[number] for number in numbers], request, shortcuts)
            outcomes.update(zip(numbers, results, strict=True))
        return [outcomes[number] for number in range(len(variants))]

    def _starts_of_passes(self, positions: Sequence[int]) -> dict[int, int]:
        """Return, for each of the variants' first positions, where their pass starts.

        Later variants join a pass until the tokens that they would run for nothing cost more than another pass.
        """
        pass_cost = _PASS_COST * self.experiment.token_budget
        start = min(positions, default=0)
        wasted = 0
        start_by_position = {}
        for position, count in sorted(Counter(positions).items()):
            wasted += count * (position - start)
            if wasted > pass_cost:
                start = position
                wasted = 0
            start_by_position[position] = start
        return start_by_position

    def _first_position(self, variant: Variant) -> int:
        """Return the first position that a variant changes. The one where the metric is read must run in any case."""
        assert self.batch.columns is not None or not self._shortcuts.tokens
        read_at = 0 if self.batch.columns is None else int(self.batch.columns.min())
        removed = (variant.removed // self.units.count).tolist()
        return min([read_at, *removed, *variant.swaps, *(node.position or 0 for node in variant.shifts)])

    def _layers_of(self, variant: Variant) -> range:
        """Return the layers that a variant must run through: from the first that it changes."""
        groups = [self.units.groups[number] for number in set(self.units.group_of(variant.removed))]
        groups += [node.group for node in variant.shifts]
        end = len(self.units.anatomy.blocks) if variant.last_layer is None else variant.last_layer + 1
        return range(0 if variant.swaps else min((group.layer for group in groups), default=end), end)

    def _run_from(
        self, start: int, variants: Sequence[Variant], request: _Request, shortcuts: _Shortcuts
    ) -> Iterator[Outcome]:
        """Yield the outcomes of variants that change nothing before the position `start`, in as few passes as fit."""
        patcher = self._patcher(start=start, all_logits=request.with_probability)
        if request.held is not None:
            request = replace(request, held=request.held.without_values())
        run_rows = partial(self._run_rows, patcher, start, request, shortcuts.layers)
        tokens_per_row = round(self._n_positions - start + _CACHED_TOKEN_COST * start)
        room = _ROOM_WITHOUT_GRADIENTS * max(self.experiment.token_budget, self._n_positions)
        if request.watched:  # Each watched group's tensor is kept until the pass ends.
            room //= 2
        unedited: _Row | None = None

        def run_part(chunk: Sequence[Variant], part: Part) -> list[Outcome]:
            """Run some variants after the unedited prompt. A single one goes alone, as no more may fit."""
            nonlocal unedited
            if len(chunk[part.rows]) > 1:
                unedited, *rows = run_rows([Variant(), *chunk[part.rows]])
            else:
                unedited = unedited or run_rows([Variant()])[0]
                rows = run_rows(chunk[part.rows])
            if any(shortcuts):
                self._require_same(unedited.metric, self.metric)
            return [_compared(row, unedited) for row in rows]

        rows_per_pass = self._most_rows or room // tokens_per_row
        for chunk in chunked(variants, max(1, rows_per_pass - 1)):
            for outcomes in self.experiment.limit.map(partial(run_part, chunk), [tokens_per_row] * len(chunk)):
                yield from outcomes

    # ---- One pass

    @cached_property
    def _cached_prompt(self) -> CachedPrompt:
        """The keys and values of the whole unedited prompt."""
        return CachedPrompt(self.units.anatomy, self.batch.prompts)

    @cached_property
    def patch_swapper(self) -> PatchSwapper:
        """For an image, what makes its swaps."""
        return PatchSwapper(self.experiment.data, self.batch)

    def _patcher(self, start: int, all_logits: bool) -> PairPatcher:
        """Return the patcher of the prompt's tokens from the position `start` on."""
        if (start, all_logits) not in self._patchers:
            self._patchers[start, all_logits] = self._new_patcher(start, all_logits)
        return self._patchers[start, all_logits]

    def _new_patcher(self, start: int, all_logits: bool) -> PairPatcher:
        """Make the patcher that `_patcher` keeps."""
        batch = self.batch if all_logits else self.metric_batch
        baselines = self._baselines
        if start:
            assert batch.columns is not None
            batch = replace(batch, prompts=self._cached_prompt.rest_from(start), columns=batch.columns - start)
            baselines = [_from_position(start, baseline) for baseline in baselines]
        baseline = Constant(self.experiment.baseline.name, baselines, self.experiment.baseline.first_position)
        return Patcher(self.units, baseline, batch, copies=1, on_pass=self.experiment.data.bar.update)

    def _run_rows(
        self, patcher: PairPatcher, start: int, request: _Request, shares_layers: bool, variants: Sequence[Variant]
    ) -> list[_Row]:
        """Run one pass with a row for each variant. If there are several, the first is the unedited prompt."""
        edits: list[Edit | PassEdit] = []
        if shares_layers and len(variants) > 1:
            edits.append(SharedLayers([self._layers_of(variant) for variant in variants]))
        if request.held is not None:
            edits.append(request.held.for_rows([variant.via for variant in variants]))
        masks = stack_masks([SparseMask.removing(variant.removed) for variant in variants])
        edits += [*patcher.edits(masks[:, None]), *_shifting_edits(variants, start)]
        # Reading a site before its edits shows what it would have been if it weren't held.
        sites = [site for node in request.watched for site in node.group.read_at]
        reads = {site: Activation(site, before_edits=request.held is not None) for site in sites}
        inputs = self._inputs_of(patcher.batch.prompts, variants, start)
        patched = patcher.run_with_edits(edits, len(variants), reads, inputs)

        metrics = require_finite(patched.metrics[:, 0]).tolist()
        probabilities = self._probabilities(patched.output) if request.with_probability else [None] * len(variants)
        values = _values_of(request.watched, {site: read.tensor for site, read in patched.reads.items()}, start)
        return [
            _Row(metric, probability, {node: by_row[row] for node, by_row in values.items()})
            for row, (metric, probability) in enumerate(zip(metrics, probabilities, strict=True))
        ]

    def _inputs_of(self, prompt: Batch, variants: Sequence[Variant], start: int) -> Batch:
        """Return a copy of the prompt's tokens from `start` on for each variant, with its swaps."""
        inputs = CachedPrompt.repeat(prompt, len(variants)) if start else prompt.repeat(len(variants))
        if not any(variant.swaps for variant in variants):
            return inputs
        if not prompt.is_text:
            return replace(inputs, input=torch.stack([self.patch_swapper.swapped(each.swaps) for each in variants]))
        tokens = inputs.input.cpu().clone()
        for row, variant in enumerate(variants):
            for position, token in variant.swaps.items():
                tokens[row, position - start] = token
        return replace(inputs, input=tokens.to(inputs.input.device))

    def _probabilities(self, logits: Float[Tensor, "row 1 vocab"]) -> list[float]:
        """Return the answer's probability in each row."""
        (answer,) = self.batch.pairs[0].answers[0]
        return logits[:, 0].float().softmax(dim=-1)[:, list(answer.last_tokens)].sum(dim=-1).tolist()


def _from_position(start: int, baseline: Value) -> Value:
    """Return a group's baseline from a position on. A counterfactual's has a vector for each, and a mean only one."""
    return baseline[:, start:] if isinstance(baseline, Tensor) and baseline.ndim > 1 else baseline


def _compared(row: _Row, unedited: _Row) -> Outcome:
    """Return a row's outcome: its differences from the unedited row."""
    changes = {node: value - unedited.values[node] for node, value in row.values.items()}
    return Outcome(unedited.metric - row.metric, row.probability, changes)


def _values_of(nodes: Sequence[Node], tensors: Mapping[Site, Tensor], start: int) -> dict[Node, Tensor]:
    """Return each node's value in every row of a pass, on the CPU. One before `start` can't change, and gets zeros."""
    values = {}
    for group in dict.fromkeys(node.group for node in nodes):
        with torch.no_grad():
            of_group = group.values(tensors)
        for node in (node for node in nodes if node.group is group):
            is_before_start = (node.position or 0) < start
            value = of_group[:, 0 if is_before_start else node.place(start), node.entries].float().cpu().clone()
            values[node] = torch.zeros_like(value) if is_before_start else value
    return values


def _shifting_edits(variants: Sequence[Variant], start: int) -> list[Edit]:
    """Return an edit for each site at which any variant shifts a node."""

    def shift_at(site: Site, tensor: Tensor, _layout: object) -> Tensor:
        shift = torch.zeros_like(tensor)
        for row, variant in enumerate(variants):
            for node, change in variant.shifts.items():
                if node.group.site is site:
                    shift[row, node.place(start)] += node.change_at_site(change).to(shift)
        return shift

    sites = dict.fromkeys(node.group.site for variant in variants for node in variant.shifts)
    return [Edit(site, shift=partial(shift_at, site)) for site in sites]
