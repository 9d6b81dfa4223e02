"""The kinds that tables show, but that `units=` doesn't take by name.

Passing an SAE implies its latents and its error, a graph has its prompt's tokens, and edges start at the input.
"""

from __future__ import annotations

from lch_lens.patching.kinds.unit_kind import UnitKind

LATENTS = UnitKind(name="latents", noun="latent", description="sae latent", is_drawn_round=True)
ERROR = UnitKind(
    name="error", noun="error", description="sae reconstruction error", label="error {layer}", node_label="error"
)
"""What an SAE fails to reconstruct, as one unit."""

TOKENS = UnitKind(
    name="tokens", noun="token", description="embedding", label="the token", node_label="{token}", row_label="tokens"
)
"""A token's embedding, or an image's patch, as a node of one prompt's graph."""
INPUT = UnitKind(
    name="input", noun="input", description="embedding", label="the input", node_label="input", row_label="input"
)
"""The residual stream before the first block, as the source of edges."""
PER_LAYER = UnitKind(
    name="per_layer",
    noun="per-layer embedding",
    description="per-layer embedding",
    label="{noun} {layer}",
    node_label="p{layer}",
    row_label="embedding {layer}",
    place="resid_post",
)
"""The step by which a block of Gemma 4 adds another embedding of the token, as a source and a target of edges."""
