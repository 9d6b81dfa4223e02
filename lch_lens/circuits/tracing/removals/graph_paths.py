"""Path patching in one prompt's graph: what removing a source does through one target alone.

It takes two steps. With every other unit held, the source is removed, and the change that the target would have had is
read. That gives the *share* of the target's departure from its baseline that the source is responsible for, which no
backup can hide. Then only the target is given that change, and the rest of the model runs freely to the metric.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from lch_lens.circuits.explaining.path_patcher import HeadInputs
from lch_lens.circuits.tracing.node_gradients import Node
from lch_lens.circuits.tracing.removals.unit_holding import HeldUnits
from lch_lens.circuits.tracing.removals.variants import NodeChanges, Variant, VariantRunner
from lch_lens.engine.edges.projection_search import search_projections
from lch_lens.models.parts.stream import VIAS, has_keys


@dataclass(frozen=True, eq=False)
class GraphPath:
    """The direct route from some units to some nodes, or to the metric."""

    sources: Int[Tensor, " chosen"]
    """The ids of the units that are removed together."""
    targets: Sequence[Node] = ()
    """The nodes that see that. With none, only the metric does."""
    via: str | None = None
    """Whether the targets, which are then heads, see it only by their "query", "key" or "value"."""


class PathChange(NamedTuple):
    """What removing a path's sources does to its targets."""

    path: GraphPath
    changes: NodeChanges
    direct_fall: float
    """For a path to the metric, how far that falls."""

    @property
    def shares(self) -> list[float]:
        """For each target, the share of its departure from its baseline that is taken away."""
        return [node.share_lost(self.changes[node]) for node in self.path.targets]


def find_projections(runner: VariantRunner, nodes: Sequence[Node]) -> HeadInputs:
    """Return, by layer of some nodes' heads, where queries, keys and values are computed, if all can be found."""
    layers = {node.group.layer for node in nodes if node.group.kind == "heads" and not node.group.mixer}
    if not layers:
        return {}
    search, results = search_projections(runner.units.anatomy, layers, runner.batch.prompts)
    return {layer: parts for layer, parts in search.projections_in(results).items() if has_keys(parts)}


def path_changes(runner: VariantRunner, paths: Sequence[GraphPath], projections: HeadInputs) -> list[PathChange]:
    """Return what each path's sources do to its targets. Paths with the same sources and `via` share one row.

    `projections` must have the layers of all targets of the paths that have a `via`.
    """
    keys = [(tuple(path.sources.tolist()), path.via) for path in paths]
    paths_by_key: dict[object, list[GraphPath]] = {}
    for key, path in zip(keys, paths, strict=True):
        paths_by_key.setdefault(key, []).append(path)
    variants = [_variant_for(alike) for alike in paths_by_key.values()]
    split_layers = {node.group.layer for path in paths if path.via for node in path.targets}
    held = HeldUnits(runner.sites_to_hold, [part for layer in split_layers for part in projections[layer]])
    targets = list(dict.fromkeys(node for path in paths for node in path.targets))
    outcomes = dict(zip(paths_by_key, runner.outcomes(variants, targets, held=held), strict=True))
    return [
        PathChange(path, {node: outcomes[key].changes[node] for node in path.targets}, outcomes[key].fall)
        for key, path in zip(keys, paths, strict=True)
    ]


def path_effects(runner: VariantRunner, changes: Sequence[PathChange]) -> Float[Tensor, " path"]:
    """Return how far the metric falls through each path. Each path to nodes takes one more row."""
    falls = torch.tensor([change.direct_fall for change in changes], dtype=torch.float64, device="cpu")
    to_nodes = [number for number, change in enumerate(changes) if change.path.targets]
    falls[to_nodes] = runner.falls([Variant(shifts=changes[number].changes) for number in to_nodes])
    return falls


def _variant_for(paths: Sequence[GraphPath]) -> Variant:
    """Return the variant that serves some paths with the same sources and `via`. It ends at their last target."""
    first = paths[0]
    last_layer = None
    if all(path.targets for path in paths):
        last_layer = max(node.group.layer for path in paths for node in path.targets)
    return Variant(first.sources, via=None if first.via is None else VIAS.index(first.via), last_layer=last_layer)
