"""Whether a graph's figures for tokens agree with fresh swaps by hand."""

from functools import partial

import numpy as np
from scipy.stats import sem

from benchmarks.circuits.graphs.by_hand import swap_falls
from benchmarks.circuits.graphs.kept_tables import kept

N_SWAPS = 30
"""All that a graph draws from, so their mean has no error. At the first position they are a random sample."""
N_CONTROL_SWAPS = 6
"""As many as a graph has for each token."""


def fresh_swaps(model, tokenizer, tokens, position, folder):
    """Return the falls for one token's swaps by hand, and for those of the control."""
    n_swaps = N_SWAPS if position else N_SWAPS + N_CONTROL_SWAPS
    random = np.random.default_rng([position, *tokens])
    question = ("likeliest swaps", model.name_or_path, model.dtype, tokens, position, n_swaps)
    falls = kept(folder, question, partial(swap_falls, model, tokenizer, tokens, position, n_swaps, random))
    if position:
        return falls, random.choice(falls, N_CONTROL_SWAPS, replace=False)
    return falls[:N_SWAPS], falls[N_SWAPS:]


def compare_tokens(model, tokenizer, tokens, graph, folder):
    """Yield each of a graph's token nodes beside fresh swaps, and as a control a second draw by hand beside those."""
    for node in graph.nodes[graph.nodes["kind"] == "tokens"].itertuples():
        falls, again = fresh_swaps(model, tokenizer, tokens, int(node.position), folder)
        by_hand = {"by hand": falls.mean(), "its stderr": 0 if node.position else sem(falls)}
        yield {"version": "the graph", "measured": node.measured, "stderr": node.stderr, **by_hand}
        yield {"version": "by hand again", "measured": again.mean(), "stderr": sem(again), **by_hand}


def summarise_tokens(rows):
    """Return each version's agreement. A sign counts only where the swaps by hand are two errors away from zero."""
    distance = (rows["measured"] - rows["by hand"]).abs()
    combined_error = np.hypot(rows["stderr"], rows["its stderr"])
    has_sign = rows["by hand"].abs() > 2 * rows["its stderr"]
    rows = rows.assign(
        distance=distance,
        is_within=distance <= 2 * combined_error,
        has_sign=has_sign,
        has_wrong_sign=has_sign & (rows["measured"] * rows["by hand"] < 0),
    )
    figures = {
        "tokens": ("distance", "size"),
        "within two errors": ("is_within", "mean"),
        "median distance": ("distance", "median"),
        "with a clear sign": ("has_sign", "sum"),
        "wrong signs": ("has_wrong_sign", "sum"),
    }
    return rows.groupby("version", sort=False).agg(**figures)
