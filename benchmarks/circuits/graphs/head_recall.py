"""Whether a graph of heads holds those that help most, when every head is removed at every position by hand."""

from functools import cache

import numpy as np

from benchmarks.circuits.graphs.by_hand import every_head_removed, head_means
from benchmarks.circuits.graphs.kept_tables import kept

N_BEST = 20
_means_of = cache(head_means)


def brute_force(model, tokens, texts, folder):
    """Return `every_head_removed`, against the heads' means over some rows of tokens."""
    question = ("heads", model.name_or_path, model.dtype, tokens, texts.tolist())
    return kept(folder, question, lambda: every_head_removed(model, tokens, _means_of(model, texts)).numpy())


def recall(graph, falls):
    """Return how many of the 20 heads and positions that help most a graph holds, and whether it holds the best."""
    units = graph.nodes[graph.nodes["kind"] == "heads"]
    places = units[["position", "layer", "index"]].to_numpy(int).T
    held = np.ravel_multi_index(places, falls.shape)
    best = np.argsort(-falls, axis=None)[:N_BEST]
    return {
        "held": np.isin(best, held).sum(),
        "holds the best": best[0] in held,
        "error": (units.get("measured", units["effect"]) - falls.flat[held]).abs().max(),
    }


def summarise_recall(rows):
    """Return the figures of each way to call `trace`, given a table of `recall` with a column `version`."""
    figures = {
        f"median of {N_BEST}": ("held", "median"),
        "mean": ("held", "mean"),
        "fewest": ("held", "min"),
        "prompts with the best": ("holds the best", "sum"),
        "prompts": ("held", "size"),
        "largest error of a figure, in thousandths": ("error", lambda errors: 1000 * errors.max()),
    }
    return rows.groupby("version", sort=False).agg(**figures)
