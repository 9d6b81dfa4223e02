"""Each main call's peak memory beyond the weights, as a formula in a model's sizes. The docs print these very texts.

They count what the code holds at its peak, for a Llama with fused attention. `docs/results/memory.md` explains each
letter and term.
"""

from bisect import bisect_right
from dataclasses import asdict, dataclass

from lch_lens.patching.units.edge_graph import MOST_EDGES

BACKWARD = "3*m + 4*d + 2*k"
"""`A`: the numbers that autograd keeps for one token in one layer, if the weights are frozen."""

FORMULAS = {
    "a plain backward pass": "b*T*L*A",
    "the centroid cache": "b*T*(L*(d + 2*k) + max(8*m + 4*d, V))",
    "a sweep": "max(b*T*(2*k*L + 3*m + 4*d), 4*256*m*(L + 10))",
    "extraction": "b*T*(2*k*L + 8*m + 4*d)",
    "effects": "b*T*L*(A + m + c*(m + d))",
    "effects by position": "b*T*L*(A + c*(m + d))",
    "path effects by position": "T*L*(b*(A + c*(m + d)) + 4*m)",
    "find": "b*T*L*(A + m + c*(m + d))",
    "find by position": "T*L*(b*(A + c*(m + d)) + 12*m)",
    "trace": "b*T*L*(A + c*d)",
    "edges": "b*T*L*(A + 6*d) + 20*E",
}


@dataclass(frozen=True)
class Sizes:
    """A model's sizes, under the letters that the formulas use."""

    L: int
    """The number of layers."""
    d: int
    """The width of the residual stream."""
    m: int
    """The number of neurons in a layer."""
    H: int
    """The number of heads in a layer."""
    k: int
    """The width of all of a layer's keys."""
    V: int
    """The size of the vocabulary."""

    @classmethod
    def of(cls, config):
        """Read the sizes from a Llama's config."""
        key_width = config.num_key_value_heads * config.hidden_size // config.num_attention_heads
        widths = (config.hidden_size, config.intermediate_size, config.num_attention_heads, key_width)
        return cls(config.num_hidden_layers, *widths, config.vocab_size)

    @property
    def n_edges(self):
        """About the number of edges: a head's three inputs, and an MLP, read every earlier head and MLP."""
        return (3 * self.H + 1) * (self.H + 1) * self.L**2 // 2

    @property
    def n_weights(self):
        """The number of weights, with an unembedding of its own."""
        return self.L * self.d * (3 * self.m + 2 * self.d + 2 * self.k) + 2 * self.V * self.d


LARGE_MODELS = {
    "8B": Sizes(L=32, d=4096, m=14336, H=32, k=1024, V=128256),
    "32B": Sizes(L=64, d=5120, m=27648, H=40, k=1024, V=152064),
}


IN_MODELS_DTYPE = ("a plain backward pass", "the centroid cache", "a sweep", "extraction")
"""The other calls compute in float32 by default, also on a model in half precision."""
CARD_BYTES = 80e9
N_TOKENS = 2000


def predicted_bytes(call, sizes, n_tokens, bytes_per_weight):
    """Evaluate a call's formula for `n_tokens` in one pass: with counterfactuals, but for `trace` with means."""
    letters = {**asdict(sizes), "E": sizes.n_edges, "T": n_tokens, "c": int(call != "trace")}
    letters["b"] = bytes_per_weight if call in IN_MODELS_DTYPE else 4
    letters["A"] = eval(BACKWARD, {}, letters)
    return eval(FORMULAS[call], {}, letters)


def most_tokens(call, sizes):
    """Return the most tokens, rounded down to hundreds, with which a call fits on a card beside bfloat16 weights."""
    free_bytes = CARD_BYTES - 2 * sizes.n_weights
    lengths = range(100, 10**7, 100)
    return 100 * bisect_right(lengths, free_bytes, key=lambda length: predicted_bytes(call, sizes, length, 2))


def docs_rows():
    """Yield each call's row of the docs' table: its formula, and for each large model its GB and its most tokens."""
    for call, formula in FORMULAS.items():
        cells = [call, f"`{formula}`"]
        for sizes in LARGE_MODELS.values():
            if call == "edges" and sizes.n_edges > MOST_EDGES:
                cells += ["refused", "refused"]
            else:
                cells += [f"{predicted_bytes(call, sizes, N_TOKENS, 2) / 1e9:.1f}", f"{most_tokens(call, sizes):,}"]
        yield f"| {' | '.join(cells)} |"
