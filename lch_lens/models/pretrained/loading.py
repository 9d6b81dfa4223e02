"""Loading a model by name, for the command line."""

from __future__ import annotations

import os
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lch_lens import versions
from lch_lens.errors import CentroidError
from lch_lens.models.pretrained.origin import Origin, load_plain


def load_model(
    name: str, *, revision: str | None = None, device: str | None = None, dtype: str = "float32"
) -> nn.Module:
    """Return a model from the Hugging Face hub or a folder, with its weights as they were saved.

    It is a `TransformerBridge` if TransformerLens knows its architecture, or in release 2 a `HookedTransformer` if that
    knows its name, and else the plain transformers model.
    """
    import transformers

    device = _usable(device)
    if Path(name).is_dir() and not any(Path(name).glob("*.safetensors")):
        raise CentroidError(f"The folder {name} holds no .safetensors weights. Write it with model.save_pretrained.")
    if Path(name, "adapter_config.json").is_file() and not Path(name, "config.json").is_file():
        raise CentroidError(f"{name} holds only a peft adapter. Write model.merge_and_unload() with save_pretrained.")
    if name.startswith((".", "/", "~")) and not Path(name).is_dir():
        raise CentroidError(f"There is no folder {name!r}. Give a model's folder, or its name on the Hugging Face hub.")
    os.environ["DISABLE_SAFETENSORS_CONVERSION"] = "1"  # Or transformers asks the hub to convert a .bin checkpoint.
    transformers.logging.disable_progress_bar()
    try:
        config = transformers.AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
        architecture = (config.architectures or ["AutoModel"])[0]
        if (
            architecture.endswith(("CausalLM", "LMHeadModel"))
            and not revision
            and (hooked := versions.hooked_class(name))
        ):
            return hooked.from_pretrained_no_processing(name, device=device, dtype=getattr(torch, dtype)).eval()
        if (bridge := versions.bridge_class(architecture)) is None:
            return load_plain(Origin(name, revision), getattr(torch, dtype)).to(device)
        _require_processor(name, config)
        return bridge.boot_transformers(name, device=device, revision=revision, dtype=getattr(torch, dtype)).eval()
    except CentroidError:
        raise
    except (OSError, ValueError) as error:
        raise CentroidError(
            f"The model {name!r} can't be loaded: {str(error).splitlines()[0][:300]}\n"
            "Give a name from the Hugging Face hub, or a folder written by save_pretrained."
        ) from error


def _require_processor(name: str, config: Any) -> None:
    """Where a multimodal model's processor fails to load, TransformerLens runs `pip install torchvision`, which can
    replace torch."""
    import transformers

    if not any(hasattr(config, part) for part in ("vision_config", "audio_config", "vq_config")):
        return
    try:
        import_module("torchvision")
    except (ImportError, RuntimeError) as missing:
        try:
            transformers.AutoProcessor.from_pretrained(name, trust_remote_code=False)
        except Exception as error:  # As wide as TransformerLens's own.
            raise CentroidError(
                f"{name} is multimodal, and its processor can't be loaded "
                f"({str(error).strip().splitlines()[0][:200]}). "
                f"torchvision is missing too ({missing}). Install the torchvision that is built for torch "
                f"{torch.__version__}, and check that the processor's files are there."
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
