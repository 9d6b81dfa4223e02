"""The peers of the edge benchmark: EAP (Syed et al.) and EAP-IG (Hanna et al.), which scores along the way from the
counterfactual's embeddings to the prompt's. They run on the library's passes, so that they have the shared prefix."""

import heapq

import numpy as np
import torch

from lch_lens.engine.edits import Edit
from lch_lens.patching.baselines import Counterfactual


def eap_scores(experiment, pairs, steps=5):
    """Return each peer's score for every edge: the source's whole change, times the gradient at the target."""
    units = experiment.units
    # A gradient is taken at a share of the way from the counterfactual's embeddings to the prompt's.
    shares_by_peer = {"EAP": [1], "EAP-IG": (np.arange(steps) + 0.5) / steps}
    totals = dict.fromkeys(shares_by_peer, 0)
    for patcher in map(experiment.patcher, experiment.split_into_batches(pairs)):
        sources = units.read(patcher.batch.prompts)
        counterfactuals = Counterfactual().values(units, patcher.batch)
        changes = [source.tensor - other for source, other in zip(sources, counterfactuals, strict=True)]
        # With these baselines, a mask's gradient counts the source's whole change, wherever on the way the pass is.
        baselines = [lambda live, _, change=change: live - change for change in changes]
        for name, shares in shares_by_peer.items():
            for share in shares:
                mask = torch.ones(1, 1, units.count, device=changes[0].device, requires_grad=True)
                move_embeddings = Edit(units.groups[0].site, shift=(share - 1) * changes[0])
                metric = patcher.run_with_edits([move_embeddings, *units.edits(mask, baselines)])[0]
                totals[name] += torch.autograd.grad(metric.sum(), mask)[0].flatten().cpu()
    return totals


def grow_from_logits(graph, scores, size):
    """Choose `size` edges greedily: each is the best one left into the logits, or into a chosen edge's source."""
    candidates = []  # A heap, with the highest score first.
    reached_nodes = set()

    def add_edges_into(node):
        """Make the edges into a node candidates, unless they already are."""
        if node in reached_nodes:
            return
        reached_nodes.add(node)
        for name in (node, f"{node}<q>", f"{node}<k>", f"{node}<v>"):  # A head is three targets.
            if name in graph.targets:
                target = graph.targets.get_loc(name)
                edges = range(graph.first_edge_ids[target], graph.first_edge_ids[target + 1])
                for source, edge in enumerate(edges):
                    heapq.heappush(candidates, (-float(scores[edge]), edge, source))

    add_edges_into("logits")
    chosen = []
    while len(chosen) < size:
        _, edge, source = heapq.heappop(candidates)
        chosen.append(edge)
        add_edges_into(graph.sources[source])
    return torch.tensor(chosen)
