"""Looking through the components in which a `TransformerBridge` wraps each part of a transformers model."""

from __future__ import annotations

from torch import nn


def unbridged(module: nn.Module) -> nn.Module:
    """Return the transformers module that a bridge's component wraps. Any other module is returned as it is."""
    return getattr(module, "original_component", module)
