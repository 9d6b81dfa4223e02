"""Where a model's checkpoint is, and reading it again."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import safetensors
import torch
from torch import Tensor, nn

from lch_lens import versions
from lch_lens.models.parts.weights import every_weight

_SAFETENSORS = ("model.safetensors", "model.safetensors.index.json")


@dataclass(frozen=True)
class Origin:
    """A name on the hub or a folder, and how to reach it."""

    name: str | None = None
    revision: str | None = None
    cache_dir: str | None = None
    token: str | None = field(default=None, repr=False)

    @property
    def options(self) -> dict[str, Any]:
        """The arguments of any `from_pretrained`."""
        return {"revision": self.revision, "cache_dir": self.cache_dir, "token": self.token}


TOLD: WeakKeyDictionary[nn.Module, Origin] = WeakKeyDictionary()
"""What users have told `attach`. No model records its cache folder, and a token must not be saved with one."""


def config_of(model: Any) -> Any:
    """Return a model's transformers config, if it has one."""
    return getattr(getattr(model, "original_model", model), "config", None)


def name_of(model: nn.Module) -> str | None:
    """Return the name or the folder that the model was loaded from, as far as it or its user says."""
    if told := TOLD.get(model, Origin()).name:
        return told
    if (config := config_of(model)) is not None:
        return getattr(config, "_name_or_path", None) or None
    cfg = getattr(model, "cfg", None)
    name, own = getattr(cfg, "tokenizer_name", None) or "", getattr(cfg, "model_name", None)
    # `model_name` has lost its organisation; `tokenizer_name` is often the repository that was loaded.
    return name if name.split("/")[-1] == own else None if own == "custom" else own


def origin_of(model: nn.Module) -> Origin:
    """Return where the model was loaded from."""
    told, name, cfg = TOLD.get(model, Origin()), name_of(model), getattr(model, "cfg", None)
    revision = told.revision or getattr(config_of(model), "_commit_hash", None)
    if name and not revision and getattr(cfg, "checkpoint_value", None) is not None:
        revision = f"{'checkpoint-' if name.startswith('stanford-crfm') else 'step'}{cfg.checkpoint_value}"  # type: ignore[union-attr]
    if name and not revision and config_of(model) is not None:
        revision = _cached_revision(name, told.cache_dir, getattr(model, "original_model", model))
    return Origin(name, revision, told.cache_dir, told.token)


def _cached_revision(name: str, cache_dir: str | None, root: Any) -> str | None:
    """transformers no longer records a model's commit. It is that of the cached files which hold its first matrix."""
    from huggingface_hub import constants

    repository = Path(cache_dir or constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}")
    if Path(name).is_dir() or not repository.is_dir():
        return None
    live = next((weight for weight, _ in every_weight(root) if weight.ndim > 1 and weight.is_floating_point()), None)
    main = [ref.read_text() for ref in repository.glob("refs/main")]
    files = sorted(repository.glob("snapshots/*/model*.safetensors"), key=lambda file: file.parent.name not in main)
    return next((file.parent.name for file in files if live is not None and _holds(file, live)), None)


def _holds(file: Path, live: Tensor) -> bool:
    def sample(weight: Tensor) -> Tensor:  # Without the means, which TransformerLens's processing takes out.
        rows = weight.detach()[:: max(1, len(weight) // 16)].flatten(1).cpu().float()
        return rows - rows.mean(dim=1, keepdim=True)

    own, allowed = sample(live), max(1e-5, 2 * torch.finfo(live.dtype).eps)
    with suppress(OSError, safetensors.SafetensorError), safetensors.safe_open(file, "pt") as opened:
        alike = (name for name in opened.offset_keys() if opened.get_slice(name).get_shape() == list(live.shape))
        return any((sample(opened.get_tensor(name)) - own).norm() <= allowed * own.norm() for name in alike)
    return False  # A download may have been cut short.


def load_plain(origin: Origin, dtype: torch.dtype | str = "auto", *, offline: bool = False) -> nn.Module:
    """Return the transformers model, on the CPU, from safetensors. An `OSError` or a `ValueError` says why not."""
    import transformers
    from transformers.utils import cached_file

    options = origin.options | {"local_files_only": offline}
    config = transformers.AutoConfig.from_pretrained(origin.name, trust_remote_code=False, **options)
    # Asked for safetensors that aren't there, transformers would have the hub convert the checkpoint.
    quiet = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
    if not any(cached_file(origin.name, file, **options, **quiet) for file in _SAFETENSORS):
        raise OSError(f"{origin.name} has no weights in safetensors.")
    kind = getattr(transformers, (config.architectures or ["AutoModel"])[0], transformers.AutoModel)
    with torch.random.fork_rng(devices=[]):
        return kind.from_pretrained(origin.name, use_safetensors=True, **options, **versions.dtype_option(dtype)).eval()
