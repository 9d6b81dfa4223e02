"""Edges as the units of a patcher."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, cached_property, partial

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from lch_lens.engine.batch import Batch
from lch_lens.engine.edges.edge_weights import EdgeMask
from lch_lens.engine.edges.place_attention import can_attend_by_place
from lch_lens.engine.edges.probing import no_edges_error
from lch_lens.engine.edges.rewiring import Rewiring
from lch_lens.engine.edges.wiring import blocks_of
from lch_lens.engine.edits import Edit, FirstPosition, Value
from lch_lens.engine.flow.model_heads import ends_of, mixer_heads
from lch_lens.engine.positions import Pos
from lch_lens.errors import SpanError
from lch_lens.models import Anatomy
from lch_lens.models.parts.layer_units import Units
from lch_lens.models.parts.stream import Block
from lch_lens.models.parts.unhooked_calls import untapped
from lch_lens.patching.units.edge_graph import EdgeGraph, best_edges_on_paths
from lch_lens.patching.units.sparse_masks import Masks
from lch_lens.patching.units.unit_names import EdgeNames
from lch_lens.patching.units.unit_set import UnitSet, UnitTable, draw_substitutes


class EdgeTable(UnitSet):
    """Every edge of a transformer. Its `groups` are the edges' sources: a removed edge carries its source's baseline.

    Attributes:
        blocks: How each layer reads and writes the residual stream.
        graph: The edges' names and numbers.
        sources: The embedding, the heads, the MLPs and any steps that add per-layer embeddings, as a table of units.
        renormalises: Whether to follow MIB, where a norm after the attention acts on each target's mixture of heads.
    """

    smallest_circuit_size = 24

    def __init__(self, anatomy: Anatomy, by_position: bool, example: Batch | None = None) -> None:
        layers = range(len(anatomy.blocks))
        if not layers or anatomy.is_encoder_decoder or not all(map(anatomy.has_attention, layers)):
            _refuse_other_mixers(anatomy)
            raise no_edges_error("it isn't one stack of blocks that each have attention")
        try:
            n_heads = [anatomy.units("heads", layer).count for layer in layers]
        except SpanError as error:
            raise no_edges_error("its heads don't write to the residual stream through one output matrix") from error
        has_mlp = [layer in anatomy.mlp_layers() for layer in layers]
        # Refuse too large a model before running it. Parallel blocks have the fewest edges.
        EdgeGraph(n_heads, has_mlp, is_parallel=True, d_model=0).within_size_limit()
        _refuse_other_mixers(anatomy)

        self.blocks = blocks_of(anatomy, example)
        are_parallel = {block.is_parallel for block in self.blocks if block.mlp}
        if len(are_parallel) > 1:
            raise no_edges_error("only some of its blocks are parallel")
        d_model = self.blocks[0].projections[0].first_linear.map.shape[0]
        without_keys = [layer for layer in layers if self.blocks[layer].keys_from is not None]
        with_embeddings = [layer for layer in layers if self.blocks[layer].per_layer is not None]
        self.graph = EdgeGraph(n_heads, has_mlp, any(are_parallel), d_model, without_keys, with_embeddings)

        sources = _sources_of(self.blocks, d_model)
        groups = [*sources, *_per_layer_inputs(self.blocks)]
        super().__init__(anatomy, groups, ["edges"], None, by_position, self.graph.count)
        kinds = ["input", "heads", "mlps", "per_layer"]
        self.sources = UnitTable(anatomy, sources, kinds, layers=None, by_position=False)
        self.renormalises = False
        trial = partial(can_attend_by_place, anatomy, self.blocks, example)
        self._can_attend_by_place = cache(partial(untapped, trial))

    @cached_property
    def activations_per_token(self) -> int:
        """About how many activations a pass holds for one token, from which the size of a batch is chosen.

        Beside heads and neurons, each edge target holds its own copy of the residual stream, which counts for a
        quarter.
        """
        return super().activations_per_token + len(self.graph.targets) * self.graph.d_model // 4

    def edits(
        self,
        masks: Masks,
        baselines: Sequence[Value],
        *,
        pos: Pos = None,
        first_position: FirstPosition = 0,
    ) -> list[Rewiring]:
        """Return one edit of the whole pass, which gives each target its own view of the residual stream."""
        source_removals = [
            Edit(group.site, baseline=baseline, pos=pos, first_position=first_position)
            for group, baseline in zip(self.groups, baselines, strict=True)
        ]
        # Before a row's own first position, its sources' baselines are their live values, so no mask has any effect.
        mask = EdgeMask(self.dense(masks), self.graph.shapes, 0 if callable(first_position) else first_position)
        return [Rewiring(self.blocks, source_removals, mask, self._can_attend_by_place, self.renormalises)]

    def by_source(self, values: Float[Tensor, "*rows unit"]) -> Float[Tensor, "*rows source"]:
        """Given a value for each edge, return for each source the sum over the edges that leave it."""
        source_of_edge, _ = self.graph.ends(np.arange(self.count))
        sums = values.new_zeros(*values.shape[:-1], self.sources.count)
        return sums.index_add_(-1, torch.from_numpy(source_of_edge).to(values.device), values)

    @property
    def names(self) -> EdgeNames:
        """What gives each edge's `source` and `target`, and its `position` if edges are taken by position."""
        return EdgeNames(self.graph, self.by_position)

    def ids(self, table: pd.DataFrame) -> Int[Tensor, " chosen"]:
        """Return the id of each row's edge. A circuit keeps an edge at every position, so no position is read."""
        return torch.from_numpy(self.graph.ids(table))

    def draw_similar(self, ids: Int[Tensor, " chosen"], random: np.random.Generator) -> Int[Tensor, " chosen"]:
        """Return a random other edge into the target of each of `ids`, as a circuit's control; -1 if none is left."""
        _, targets = self.graph.ends(ids.numpy())
        first_edges = self.graph.first_edge_ids
        pools = (np.arange(first_edges[target], first_edges[target + 1]) for target in targets)
        return draw_substitutes(ids, pools, random)

    def best_of_ranking(self, ranking: Int[Tensor, " ranked"], size: int) -> Int[Tensor, " chosen"]:
        """Return up to `size` of a ranking's best edges, which all lie on paths from the input to the logits."""
        return ranking[best_edges_on_paths(self.to_frame(ranking), size)]


def _refuse_other_mixers(anatomy: Anatomy) -> None:
    """Refuse a hybrid model, in which something besides each layer's attention mixes positions."""
    for heads in mixer_heads(anatomy):
        raise no_edges_error(
            f"an edge enters a head by the query, key or value of its layer's own attention, and "
            f"{ends_of(anatomy, heads).start.name} mixes positions besides"
        )


def _sources_of(blocks: Sequence[Block], d_model: int) -> list[Units]:
    """Return the units that edges can start from, in order: the embedding, and each layer's parts."""
    sources = [Units("input", 0, blocks[0].start, count=1, width=d_model)]
    for layer, block in enumerate(blocks):
        sources.append(block.heads)
        if block.mlp:
            sources.append(Units("mlps", layer, block.mlp.end, count=1, width=d_model))
        if block.per_layer:
            sources.append(Units("per_layer", layer, block.per_layer.written, count=1, width=d_model))
    return sources


def _per_layer_inputs(blocks: Sequence[Block]) -> list[Units]:
    """Return the per-layer embeddings that blocks are given. Edges from the input carry them, and need baselines."""
    steps = {layer: block.per_layer for layer, block in enumerate(blocks) if block.per_layer}
    # Each layer's unit 0 of this kind is what the step writes.
    return [
        Units("per_layer", layer, step.embedding, count=1, width=step.width, first=1) for layer, step in steps.items()
    ]
