"""Loading a model by name, for the command line."""

from __future__ import annotations

import torch
from torch import nn

from lch_lens.errors import CentroidError


def load_model(name: str, *, device: str | None = None, dtype: str = "float32") -> nn.Module:
    """Return a model from the Hugging Face hub or a folder, with its weights as they were saved."""
    from transformer_lens.model_bridge import TransformerBridge

    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError) as error:
        raise CentroidError(f"The device {device!r} can't be used: {error}") from None
    try:
        return TransformerBridge.boot_transformers(name, device=device, dtype=getattr(torch, dtype)).eval()
    except (OSError, ValueError) as error:
        raise CentroidError(
            f"The model {name!r} can't be loaded: {str(error).splitlines()[0][:300]}\n"
            "Give a name from the Hugging Face hub, or a folder written by save_pretrained."
        ) from error
