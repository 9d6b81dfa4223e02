"""The peers of the edge benchmark: EAP (Syed et al.) and EAP-IG (Hanna et al.), which scores along the way from the
counterfactual's embeddings to the prompt's. They run on the library's passes, so that they have the shared prefix."""

import heapq

import numpy as np
import torch

from lch_lens.engine.edits import Edit
from lch_lens.patching.baselines import Counterfactual


def eap_scores(experiment, pairs, steps=5):
    """Return each peer's score for every edge: the source's whole change, times the gradient at the target."""
    units, shares = experiment.units, {"EAP": [1], "EAP-IG": (np.arange(steps) + 0.5) / steps}
    totals = dict.fromkeys(shares, 0)
    for patcher in experiment.patchers(pairs):
        clean, others = units.read(patcher.batch.prompts), Counterfactual().values(units, patcher.batch)
        changes = [own.tensor - other for own, other in zip(clean, others, strict=True)]
        baselines = [lambda live, _, change=change: live - change for change in changes]
        for name, share in ((name, share) for name, own in shares.items() for share in own):
            mask = torch.ones(1, 1, units.count, device=changes[0].device, requires_grad=True)
            between = Edit(units.groups[0].site, shift=(share - 1) * changes[0])
            metric = patcher.under([between, *units.edits(mask, baselines)])[0]
            totals[name] += torch.autograd.grad(metric.sum(), mask)[0].flatten().cpu()
    return totals


def grown(graph, scores, size):
    """Return the edges that come in one by one, each the best into a node that leads to the logits so far."""
    chosen, waiting, nodes = [], [], set()

    def reach(node):
        names = [] if node in nodes else [node, *(f"{node}<{via}>" for via in "qkv")]
        nodes.add(node)
        for target in (graph.targets.get_loc(name) for name in names if name in graph.targets):
            for edge in range(*graph.firsts[target : target + 2]):
                heapq.heappush(waiting, (-float(scores[edge]), edge, edge - graph.firsts[target]))

    reach("logits")
    while len(chosen) < size:
        _, edge, source = heapq.heappop(waiting)
        chosen.append(edge)
        reach(graph.sources[source])
    return torch.tensor(chosen)
