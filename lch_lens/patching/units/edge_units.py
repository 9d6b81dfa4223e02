"""Edges as the units of a patcher."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from lch_lens.engine.batch import Batch
from lch_lens.engine.edges.edge_weights import EdgeMask
from lch_lens.engine.edges.rewiring import Rewiring
from lch_lens.engine.edges.wiring import blocks_of, no_edges
from lch_lens.engine.edits import Edit, Value
from lch_lens.models import Anatomy
from lch_lens.models.parts.layer_units import Units
from lch_lens.patching.units.edge_graph import EdgeGraph, on_paths
from lch_lens.patching.units.unit_set import UnitSet, UnitTable, drawn_alike


class EdgeTable(UnitSet):
    """Every edge of a transformer. Its `groups` are the sources, whose baselines the edges carry."""

    fewest = 24

    def __init__(self, anatomy: Anatomy, by_position: bool, example: Batch | None = None) -> None:
        layers = range(len(anatomy.blocks))
        if not layers or anatomy.is_encoder_decoder or not all(map(anatomy.has_attention, layers)):
            raise no_edges("it isn't one stack of blocks that each have attention")
        sizes = [anatomy.units("heads", layer).count for layer in layers], [n in anatomy.mlp_layers() for n in layers]
        EdgeGraph(*sizes, True, 0).checked()
        self.blocks = blocks_of(anatomy, example)
        if len(parallel := {block.is_parallel for block in self.blocks if block.mlp}) > 1:
            raise no_edges("only some of its blocks are parallel")
        d_model = self.blocks[0].projections[0].linear.map.shape[0]
        self.graph, groups = (
            EdgeGraph(*sizes, any(parallel), d_model),
            [Units("input", 0, self.blocks[0].start, 1, d_model)],
        )
        for layer, block in enumerate(self.blocks):
            groups += [block.heads, *([Units("mlps", layer, block.mlp.end, 1, d_model)] if block.mlp else [])]
        super().__init__(anatomy, groups, ["edges"], None, by_position, self.graph.count)
        self.sources = UnitTable(anatomy, groups, ["input", "heads", "mlps"], None, False)

    @cached_property
    def model_entries(self) -> int:
        return super().model_entries + len(self.graph.targets) * self.graph.d_model // 4

    def edits(
        self, masks: Float[Tensor, "#row #position unit"], baselines: Sequence[Value], **options: Any
    ) -> list[Rewiring]:
        sources = [Edit(own.site, baseline=value, **options) for own, value in zip(self.groups, baselines, strict=True)]
        return [Rewiring(self.blocks, sources, EdgeMask(masks, self.graph.shapes, options.get("first_position", 0)))]

    def by_source(self, values: Float[Tensor, "*rows unit"]) -> Float[Tensor, "*rows source"]:
        """Return the sum over each source's edges."""
        sources = torch.from_numpy(self.graph.ends(np.arange(self.count))[0]).to(values.device)
        return values.new_zeros(*values.shape[:-1], self.sources.count).index_add_(-1, sources, values)

    def to_frame(self, ids: Int[Tensor, " chosen"]) -> pd.DataFrame:
        positions, edges = np.divmod(ids.numpy(), self.count)
        return self.graph.to_frame(edges).assign(**{"position": positions} if self.by_position else {})

    def ids(self, table: pd.DataFrame) -> Int[Tensor, " chosen"]:
        return torch.from_numpy(self.graph.ids(table))

    def alike(self, ids: Int[Tensor, " chosen"], random: np.random.Generator) -> Int[Tensor, " chosen"]:
        """Return other edges, each into the same target as one of these."""
        targets, firsts = self.graph.ends(ids.numpy())[1], self.graph.firsts
        return drawn_alike(ids, firsts[targets], np.diff(firsts)[targets], random)

    def first(self, ranking: Int[Tensor, " ranked"], size: int) -> Int[Tensor, " chosen"]:
        """Return up to so many of the best edges, of which none dangles."""
        return ranking[on_paths(self.to_frame(ranking), size)]
