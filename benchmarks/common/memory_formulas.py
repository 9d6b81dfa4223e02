"""Each main call's peak memory beyond the weights, as a formula in a model's sizes. The docs print these very texts.

They count what the code holds at its peak, for a Llama with fused attention. `docs/results/memory.md` explains each
letter and term.
"""

from dataclasses import asdict, dataclass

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
    "edges": "b*T*L*(A + 8*d)",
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
    def n_weights(self):
        """The number of weights, with an unembedding of its own."""
        return self.L * self.d * (3 * self.m + 2 * self.d + 2 * self.k) + 2 * self.V * self.d


LARGE_MODELS = {
    "8B": Sizes(L=32, d=4096, m=14336, H=32, k=1024, V=128256),
    "32B": Sizes(L=64, d=5120, m=27648, H=40, k=1024, V=152064),
}


def predicted_bytes(call, sizes, n_tokens, *, bytes_per_number, has_counterfactual):
    """Evaluate a call's formula, for `n_tokens` in one pass."""
    letters = {**asdict(sizes), "T": n_tokens, "b": bytes_per_number, "c": int(has_counterfactual)}
    letters["A"] = eval(BACKWARD, {}, letters)
    return eval(FORMULAS[call], {}, letters)
