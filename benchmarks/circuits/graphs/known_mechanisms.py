"""Whether a graph shows a known mechanism. A head's role comes from its attention or a paper, never from the graph."""

from dataclasses import dataclass

import numpy as np

from benchmarks.circuits.graphs.by_hand import attention_patterns, encode

NAME_MOVERS = {(9, 6), (9, 9), (10, 0)}
S_INHIBITION_HEADS = {(7, 3), (7, 9), (8, 6), (8, 10)}
"""GPT-2's, as (layer, head), from Wang et al., "Interpretability in the Wild"."""
LEAST_ROLE_SCORE = 0.4
"""The mean attention to the previous token, or to the one after the earlier copy, that gives a head that role."""
LEAST_SUBJECT_SHARE = 0.5
"""How much of a head's attention must go to a fact's subject, leaving out the first token, where idle heads rest."""


@dataclass(frozen=True)
class Mechanism:
    """Units at some positions that feed some heads at the last token. Heads are given as (layer, head)."""

    source_positions: list[int]
    source_heads: set[tuple[int, int]] | None
    """None if any unit will do."""
    target_heads: set[tuple[int, int]]
    vias: tuple[str, ...]

    def find_in(self, graph):
        """Return whether a graph has both ends, an edge between them and a measured one, and its largest figure."""
        units = graph.nodes[graph.nodes["kind"] != "tokens"]
        sources = units[units["position"].isin(self.source_positions)]
        if self.source_heads is not None:
            sources = _heads_among(sources, self.source_heads)
        targets = _heads_among(units[units["position"] == len(graph.tokens) - 1], self.target_heads)
        edges = graph.edges
        links = edges[edges["source"].isin(sources.index) & edges["target"].isin(targets.index)]
        links = links[links["via"].isin(self.vias)]
        return {
            "source": len(sources) > 0,
            "target": len(targets) > 0,
            "both": len(sources) > 0 and len(targets) > 0,
            "an edge": len(links) > 0,
            "a measured edge": links["measured"].notna().any(),
            "one that helps": (links["measured"] > 0).any(),
            "strongest": links["measured"].max(),
        }


def _heads_among(units, heads):
    places = zip(units["layer"], units["index"], strict=True)
    return units[(units["kind"] == "heads") & np.array([place in heads for place in places], bool)]


def _heads_where(is_chosen):
    return {(layer, head) for layer, head in np.argwhere(is_chosen).tolist()}


class Mechanisms:
    """Gives the mechanism that is expected for a prompt of each kind, from a model with eager attention."""

    def __init__(self, eager_model, tokenizer):
        self._model = eager_model
        self._tokenizer = tokenizer
        length = 20
        random_tokens = np.random.default_rng(0).integers(1000, 20000, (8, length))
        patterns = attention_patterns(eager_model, np.tile(random_tokens, 2)).mean(axis=0)
        repeats = np.arange(length + 1, 2 * length)
        self.previous_token_heads = _heads_where(patterns[..., repeats, repeats - 1].mean(-1) >= LEAST_ROLE_SCORE)
        self.induction_heads = _heads_where(patterns[..., repeats, repeats - length + 1].mean(-1) >= LEAST_ROLE_SCORE)

    def induction(self, case):
        """A previous-token head at the answer's earlier copy feeds an induction head's key."""
        answer = encode(self._tokenizer, case.answer)[0]
        position = encode(self._tokenizer, case.prompt).index(answer)
        return Mechanism([position], self.previous_token_heads, self.induction_heads, ("key",))

    def indirect_object(self, case):
        """An S-inhibition head at the last token feeds a name mover's query."""
        last = len(encode(self._tokenizer, case.prompt)) - 1
        return Mechanism([last], S_INHIBITION_HEADS, NAME_MOVERS, ("query",))

    def fact(self, case):
        """A unit at the subject feeds a head that attends to the subject."""
        encoding = self._tokenizer(case.prompt, add_special_tokens=False)
        start = case.prompt.index(case.subject)
        first = max(1, encoding.char_to_token(start))
        subject = list(range(first, encoding.char_to_token(start + len(case.subject) - 1) + 1))
        from_last = attention_patterns(self._model, [encoding["input_ids"]])[0, :, :, -1]
        share = from_last[..., subject].sum(-1) / from_last[..., 1:].sum(-1)
        return Mechanism(subject, None, _heads_where(share >= LEAST_SUBJECT_SHARE), ("key", "value"))


def summarise_mechanisms(rows):
    """Return how many graphs show each part, given a table of `find_in` with a column `kind`."""
    groups = rows.groupby("kind", sort=False)
    return groups.sum().assign(strongest=groups["strongest"].median(), prompts=groups.size())
