"""Loading a model by name, for the command line."""

from __future__ import annotations

import os
from pathlib import Path

import torch
from torch import nn

from lch_lens.errors import CentroidError


def load_model(
    name: str, *, revision: str | None = None, device: str | None = None, dtype: str = "float32"
) -> nn.Module:
    """Return a model from the Hugging Face hub or a folder, with its weights as they were saved.

    It is a `TransformerBridge` if TransformerLens knows its architecture, and else the plain transformers model.
    """
    import transformers
    from transformer_lens.factories.architecture_adapter_factory import SUPPORTED_ARCHITECTURES
    from transformer_lens.model_bridge import TransformerBridge

    device = _usable(device)
    if Path(name).is_dir() and not any(Path(name).glob("*.safetensors")):
        raise CentroidError(f"The folder {name} holds no .safetensors weights. Write it with model.save_pretrained.")
    if name.startswith((".", "/", "~")) and not Path(name).is_dir():
        raise CentroidError(f"There is no folder {name!r}. Give a model's folder, or its name on the Hugging Face hub.")
    transformers.logging.disable_progress_bar()
    try:
        config = transformers.AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
        architecture = (config.architectures or ["AutoModel"])[0]
        options = {"revision": revision, "dtype": getattr(torch, dtype)}
        if architecture in SUPPORTED_ARCHITECTURES:
            return TransformerBridge.boot_transformers(name, device=device, **options).eval()
        kind = getattr(transformers, architecture, transformers.AutoModel)
        return kind.from_pretrained(name, use_safetensors=True, **options).to(device).eval()
    except (OSError, ValueError) as error:
        raise CentroidError(
            f"The model {name!r} can't be loaded: {str(error).splitlines()[0][:300]}\n"
            "Give a name from the Hugging Face hub, or a folder written by save_pretrained."
        ) from error


def _usable(device: str | None) -> str:
    """Return the device; under `torchrun`, "cuda" means each process's own GPU."""
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    if device == "cuda" and torch.cuda.is_available():
        device = f"cuda:{int(os.environ.get('LOCAL_RANK', 0)) % torch.cuda.device_count()}"
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError) as error:
        raise CentroidError(f"The device {device!r} can't be used: {str(error).splitlines()[0]}") from None
    return device
