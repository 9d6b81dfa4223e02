"""What sets each of the zoo's transformers apart, as far as its forward pass goes."""

from dataclasses import dataclass, replace
from functools import partial

from torch.nn import functional

TANH_GELU = partial(functional.gelu, approximate="tanh")


@dataclass(frozen=True)
class Rotary:
    """Queries and keys are turned, pair by pair, by angles that grow with the position."""

    width: int = 8
    """How many of a head's first entries are paired."""
    bases: tuple = (1e4, 1e4, 1e4)
    """One for each layer."""
    are_neighbours: bool = False
    """Whether an entry is paired with the next, and not with its like in the second half."""
    turning_pairs: tuple = (4, 4, 4)
    """How many pairs turn at all, in each layer."""


@dataclass(frozen=True)
class Design:
    attention_norm: str | None = "input_layernorm"
    mlp_norm: str | None = "post_attention_layernorm"
    after_attention: str | None = None
    after_mlp: str | None = None
    normalises_stream: bool = False
    """Whether those last two act on the stream after the sum, as in BERT."""
    is_parallel: bool = False
    centres: bool = False
    """LayerNorm does, and RMSNorm doesn't."""
    eps: float = 1e-5
    gain_offset: int = 0
    activation: object = functional.silu
    fused_qkv: str | None = None
    """Which of query, key and value each eight outputs of one matrix are."""
    rotary: Rotary | None = None
    has_alibi: bool = False
    is_causal: bool = True
    score_scale: float = 8**-0.5
    score_cap: float | None = None
    logit_cap: float | None = None
    embedding_scale: int = 1
    first_position: int = 0
    normalises_values: bool = False
    renormalises_routing: bool = True
    stores_transposed: bool = False
    """Whether the blocks' matrices are [input, output]."""


_LLAMA = Design(eps=1e-6, rotary=Rotary())
_CLASSIC = Design(centres=True, activation=functional.gelu)
_GEMMA = replace(
    _LLAMA,
    after_attention="post_attention_layernorm",
    mlp_norm="pre_feedforward_layernorm",
    after_mlp="post_feedforward_layernorm",
    gain_offset=1,
    activation=TANH_GELU,
    embedding_scale=4,
)
_VISION = replace(_CLASSIC, is_causal=False)
DESIGNS = {
    "gpt2": replace(
        _CLASSIC,
        attention_norm="ln_1",
        mlp_norm="ln_2",
        activation=TANH_GELU,
        fused_qkv="qqkkvv",
        stores_transposed=True,
    ),
    "neox": replace(_CLASSIC, is_parallel=True, fused_qkv="qkvqkv", rotary=Rotary(width=2)),
    "gptj": replace(
        _CLASSIC,
        attention_norm="ln_1",
        mlp_norm="ln_1",
        is_parallel=True,
        activation=TANH_GELU,
        rotary=Rotary(width=4, are_neighbours=True),
    ),
    "falcon": replace(_CLASSIC, mlp_norm="input_layernorm", is_parallel=True, fused_qkv="qqkv", rotary=Rotary()),
    "opt": replace(
        _CLASSIC,
        attention_norm="self_attn_layer_norm",
        mlp_norm="final_layer_norm",
        activation=functional.relu,
        first_position=2,
    ),
    "bloom": replace(_CLASSIC, activation=TANH_GELU, fused_qkv="qkvqkv", has_alibi=True),
    "llama": _LLAMA,
    "qwen3": _LLAMA,
    "phi3": replace(_LLAMA, eps=1e-5, fused_qkv="qqkv"),
    "glm4": replace(
        _LLAMA,
        eps=1.5625e-7,
        after_attention="post_self_attn_layernorm",
        after_mlp="post_mlp_layernorm",
        rotary=Rotary(width=4, are_neighbours=True),
    ),
    "olmo2": replace(
        _LLAMA,
        eps=1e-5,
        attention_norm=None,
        mlp_norm=None,
        after_attention="post_attention_layernorm",
        after_mlp="post_feedforward_layernorm",
    ),
    "mixtral": replace(_LLAMA, eps=1e-5, rotary=Rotary(bases=(1e6,) * 3)),
    "qwen3_moe": replace(_LLAMA, renormalises_routing=False),
    "gemma2": replace(_GEMMA, score_cap=50, logit_cap=30),
    "gemma3": replace(_GEMMA, score_scale=1 / 16),
    "gemma4": replace(
        _GEMMA, gain_offset=0, score_scale=1, normalises_values=True, rotary=Rotary(turning_pairs=(4, 4, 1))
    ),
    "bert": replace(
        _CLASSIC,
        eps=1e-12,
        is_causal=False,
        attention_norm=None,
        mlp_norm=None,
        after_attention="attention.output.LayerNorm",
        after_mlp="output.LayerNorm",
        normalises_stream=True,
    ),
    "modernbert": replace(
        _CLASSIC,
        is_causal=False,
        attention_norm="attn_norm",
        mlp_norm="mlp_norm",
        fused_qkv="qqkkvv",
        rotary=Rotary(bases=(1.6e5, 1e4, 1e4)),
    ),
    "vit": replace(_VISION, eps=1e-12, attention_norm="layernorm_before", mlp_norm="layernorm_after"),
    "dinov2_classifier": replace(
        _VISION,
        eps=1e-6,
        attention_norm="norm1",
        mlp_norm="norm2",
        after_attention="layer_scale1",
        after_mlp="layer_scale2",
    ),
}
