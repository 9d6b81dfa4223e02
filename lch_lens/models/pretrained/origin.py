"""Where a model's checkpoint is, and reading it again, as for its tokenizer or its unprocessed weights."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import safetensors
import torch
from jaxtyping import Float
from torch import Tensor, nn

from lch_lens import versions
from lch_lens.models.parts.weights import every_weight
from lch_lens.models.rounding import tolerance

_SAFETENSORS_FILES = ("model.safetensors", "model.safetensors.index.json")
"""A checkpoint in safetensors has the first of these, or the second if it is in several files."""
_N_SAMPLED_ROWS = 16


@dataclass(frozen=True)
class Origin:
    """Where a checkpoint is, and how to reach it. A field is None if it isn't known or isn't needed."""

    name: str | None = None
    """Its name on the Hugging Face hub, or its folder."""
    revision: str | None = None
    """A branch, a tag or a commit on the hub."""
    cache_dir: str | None = None
    """The folder that downloads go to, if that isn't the default one."""
    token: str | None = field(default=None, repr=False)
    """The access token for a gated model. It is never printed."""

    @property
    def options(self) -> dict[str, Any]:
        """The keyword arguments with which any `from_pretrained` reaches this checkpoint, given its name."""
        return {"revision": self.revision, "cache_dir": self.cache_dir, "token": self.token}


ATTACHED_ORIGINS: WeakKeyDictionary[nn.Module, Origin] = WeakKeyDictionary()
"""By model, what its user told `attach` about its origin. It isn't kept on the model, so that no token is saved."""


def config_of(model: object) -> Any:
    """Return the transformers config of a model, or of the model inside a bridge; or None if there is none."""
    return getattr(getattr(model, "original_model", model), "config", None)


def name_of(model: nn.Module) -> str | None:
    """Return the hub name or the folder that a model was loaded from, as its user or the model itself says; or None."""
    told_name = ATTACHED_ORIGINS.get(model, Origin()).name
    if told_name:
        return told_name
    config = config_of(model)
    if config is not None:
        return getattr(config, "_name_or_path", None) or None
    return _name_in_cfg(getattr(model, "cfg", None))


def _name_in_cfg(cfg: object) -> str | None:
    """Return the checkpoint's name by a TransformerLens config; or None for a model that was built from scratch."""
    model_name = getattr(cfg, "model_name", None)
    tokenizer_name = getattr(cfg, "tokenizer_name", None) or ""
    # `model_name` has lost its organisation. `tokenizer_name` has it, and is often the repository that was loaded.
    if tokenizer_name.split("/")[-1] == model_name:
        return tokenizer_name
    return None if model_name == "custom" else model_name


def origin_of(model: nn.Module) -> Origin:
    """Return where a model was loaded from. What its user told `attach` comes before what the model shows."""
    told = ATTACHED_ORIGINS.get(model, Origin())
    name = name_of(model)
    revision = told.revision or getattr(config_of(model), "_commit_hash", None)
    if name and not revision:
        revision = _infer_revision(model, name, told.cache_dir)
    return Origin(name, revision, told.cache_dir, told.token)


def _infer_revision(model: nn.Module, name: str, cache_dir: str | None) -> str | None:
    """Return the revision of a model that records none: from its training step, or the hub's cache; or else None."""
    training_step = getattr(getattr(model, "cfg", None), "checkpoint_value", None)
    if training_step is not None:
        # Stanford's models and Pythia name the branches of their training checkpoints differently.
        return f"checkpoint-{training_step}" if name.startswith("stanford-crfm") else f"step{training_step}"
    if config_of(model) is None:
        return None
    return _cached_revision(name, cache_dir, getattr(model, "original_model", model))


def _cached_revision(name: str, cache_dir: str | None, root: nn.Module) -> str | None:
    """Return the commit whose downloaded files hold a model's first matrix; or None if no cached commit does.

    Newer releases of transformers don't record which commit they loaded, and it need not be the main branch's.
    """
    from huggingface_hub import constants

    repository = Path(cache_dir or constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}")
    if Path(name).is_dir() or not repository.is_dir():
        return None
    matrices = (weight for weight, _ in every_weight(root) if weight.ndim > 1 and weight.is_floating_point())
    first_matrix = next(matrices, None)
    if first_matrix is None:
        return None
    main_commits = [ref.read_text() for ref in repository.glob("refs/main")]
    files = repository.glob("snapshots/*/model*.safetensors")  # Each snapshot's folder is named after its commit.
    for file in sorted(files, key=lambda file: file.parent.name not in main_commits):  # The main branch's first.
        if _file_holds(file, first_matrix):
            return file.parent.name
    return None


def _file_holds(file: Path, matrix: Tensor) -> bool:
    """Return whether a safetensors file holds a model's matrix, by a sample of rows, to tell which commit it is."""
    sample = _centred_sample(matrix)
    allowed = tolerance(matrix.dtype) * sample.norm()
    try:
        with safetensors.safe_open(file, "pt") as saved:
            same_shape = (key for key in saved.offset_keys() if saved.get_slice(key).get_shape() == list(matrix.shape))
            return any((_centred_sample(saved.get_tensor(key)) - sample).norm() <= allowed for key in same_shape)
    except (OSError, safetensors.SafetensorError):  # A download may have been cut short.
        return False


def _centred_sample(weight: Tensor) -> Float[Tensor, "row column"]:
    """Return a few rows by which to recognise a weight, without their means, which processing may have removed."""
    step = max(1, len(weight) // _N_SAMPLED_ROWS)
    rows = weight.detach()[::step].flatten(1).cpu().float()
    return rows - rows.mean(dim=1, keepdim=True)


def architecture_name(config: Any) -> str:
    """Return the name of the transformers class that a checkpoint was saved from; or "AutoModel" if it doesn't say."""
    return config.architectures[0] if config.architectures else "AutoModel"


def load_plain(origin: Origin, dtype: torch.dtype | str = "auto", *, offline: bool = False) -> nn.Module:
    """Return a checkpoint as a transformers model on the CPU, in eval mode, or raise an `OSError` or a `ValueError`.

    Only safetensors are read, and no code from the hub is run. With `offline`, nothing is downloaded.
    """
    import transformers
    from transformers.utils import cached_file

    hub_arguments = origin.options | {"local_files_only": offline}
    config = transformers.AutoConfig.from_pretrained(origin.name, trust_remote_code=False, **hub_arguments)
    # Asked for safetensors that aren't there, transformers would have the hub convert the checkpoint.
    quiet = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
    if not any(cached_file(origin.name, file, **hub_arguments, **quiet) for file in _SAFETENSORS_FILES):
        raise OSError(f"{origin.name} has no weights in safetensors.")
    model_class = getattr(transformers, architecture_name(config), transformers.AutoModel)
    with torch.random.fork_rng(devices=[]):  # Building a model draws random numbers, which must not be the user's.
        model = model_class.from_pretrained(
            origin.name, use_safetensors=True, **hub_arguments, **versions.dtype_option(dtype)
        )
    return model.eval()
