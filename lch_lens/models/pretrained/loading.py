"""Loading a model by name, for the command line."""

from __future__ import annotations

import os
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lch_lens import versions
from lch_lens.errors import CentroidError
from lch_lens.models.pretrained.origin import Origin, architecture_name, load_plain


def load_model(
    name: str, *, revision: str | None = None, device: str | None = None, dtype: str | None = None
) -> nn.Module:
    """Return a model from the Hugging Face hub or a folder, in eval mode, with its weights as they were saved.

    It is a `TransformerBridge` if TransformerLens knows its architecture, or in release 2 a `HookedTransformer` if that
    knows its name, and else the plain transformers model.

    Args:
        name: The model's name on the hub, or its folder.
        revision: A branch, a tag or a commit on the hub.
        device: Defaults to a GPU if there is one.
        dtype: The name of a torch dtype. Defaults to the checkpoint's on a GPU, and to float32 on a CPU.
    """
    import transformers

    device = _usable_device(device)
    _check_folder(name)
    os.environ["DISABLE_SAFETENSORS_CONVERSION"] = "1"  # Or transformers asks the hub to convert a .bin checkpoint.
    transformers.logging.disable_progress_bar()
    try:
        return _load_in_best_host(name, revision, device, dtype)
    except CentroidError:  # It is a ValueError too, and already has its message.
        raise
    except (OSError, ValueError) as error:
        raise CentroidError(
            f"The model {name!r} can't be loaded: {_first_line(error)[:300]}\n"
            "Give a name from the Hugging Face hub, or a folder written by save_pretrained."
        ) from error


def _load_in_best_host(name: str, revision: str | None, device: str, dtype_name: str | None) -> nn.Module:
    """Load a model with TransformerLens if the installed release supports it, and else with transformers."""
    import transformers

    config = transformers.AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
    dtype = getattr(torch, dtype_name or default_dtype(config.to_dict(), device))
    architecture = architecture_name(config)
    is_language_model = architecture.endswith(("CausalLM", "LMHeadModel"))
    hooked_class = versions.hooked_class(name) if is_language_model and not revision else None
    if hooked_class is not None:
        return hooked_class.from_pretrained_no_processing(name, device=device, dtype=dtype).eval()
    bridge_class = versions.bridge_class(architecture)
    if bridge_class is None:
        return load_plain(Origin(name, revision), dtype).to(device)
    if Path(name).is_dir() and Path(name).name == name:
        name = f"./{name}"  # TransformerLens would take a folder such as "gpt2-small" for its alias of a hub model.
    _prevent_torchvision_install(name, config)
    return bridge_class.boot_transformers(name, device=device, revision=revision, dtype=dtype).eval()


def default_dtype(config: Mapping[str, Any], device: str) -> str:
    """Return the name of the dtype to load a checkpoint in, given its config as a dictionary.

    On a GPU that is the half precision that it was saved in, if any, since float32 would take twice the memory. Most
    CPUs are slow in half precision.
    """
    if torch.device(device).type == "cpu":
        return "float32"
    # transformers 4.56 renamed the entry, and a model of several parts may have it only for its text.
    parts = (config, config.get("text_config") or {})
    recorded = (part.get(key) for part in parts for key in ("dtype", "torch_dtype"))
    saved = next(filter(None, recorded), None)
    return saved if saved in ("bfloat16", "float16") else "float32"


def _check_folder(name: str) -> None:
    """Refuse a folder that holds no whole model in safetensors, and a name that looks like a path but is no folder."""
    folder = Path(name)
    if not folder.is_dir():
        if name.startswith((".", "/", "~")):
            raise CentroidError(
                f"There is no folder {name!r}. Give a model's folder, or its name on the Hugging Face hub."
            )
        return
    if not any(folder.glob("*.safetensors")):
        raise CentroidError(f"The folder {name} holds no .safetensors weights. Write it with model.save_pretrained.")
    if (folder / "adapter_config.json").is_file() and not (folder / "config.json").is_file():
        raise CentroidError(f"{name} holds only a peft adapter. Write model.merge_and_unload() with save_pretrained.")


def _prevent_torchvision_install(name: str, config: object) -> None:
    """Refuse a model of images or sound whose processor can't be loaded while torchvision is missing.

    In that case TransformerLens would run `pip install torchvision`, which can replace the user's torch. It installs
    nothing anywhere else. It reads the processor from the main branch, whatever the revision, and so does this check.
    """
    import transformers

    is_multimodal = any(hasattr(config, part) for part in ("vision_config", "audio_config", "vq_config"))
    has_processor = type(config) in transformers.PROCESSOR_MAPPING  # Whisper has one, and none of those parts.
    if not (is_multimodal or has_processor):
        return
    try:
        import_module("torchvision")
    except (ImportError, RuntimeError, OSError, AttributeError) as missing:  # It may be built for another torch.
        try:
            transformers.AutoProcessor.from_pretrained(name, trust_remote_code=False)
        except Exception as error:
            # TransformerLens installs after an error of any type, so each type means the same here. Nothing is
            # swallowed: the refusal quotes the error, and has it as its cause.
            raise CentroidError(
                f"{name} is multimodal, and its processor can't be loaded ({_first_line(error)[:200]}). "
                f"torchvision is missing too ({missing}). Install the torchvision that is built for torch "
                f"{torch.__version__}, and check that the processor's files are there."
            ) from error


def _usable_device(device: str | None) -> str:
    """Return the device to load on, and refuse one that can't be used. Under `torchrun`, each process has its GPU."""
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    if device == "cuda" and torch.cuda.is_available():
        local_rank = int(os.environ.get("LOCAL_RANK", 0))
        device = f"cuda:{local_rank % torch.cuda.device_count()}"
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError) as error:  # A torch that was built without CUDA raises an AssertionError.
        raise CentroidError(f"The device {device!r} can't be used: {_first_line(error)}") from None
    return device


def _first_line(error: Exception) -> str:
    """Return the first line of a library's error message, which is often many lines long, to quote in a refusal."""
    return str(error).strip().partition("\n")[0]
