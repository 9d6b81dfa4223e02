"""A training run's folder: its checkpoint while it lasts, and then its SAEs.

SAELens's own checkpoints are pickles, written in several files. This one is a single safetensors file, so that it is
whole or absent, and safe to open.
"""

from __future__ import annotations

import hashlib
import json
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from sae_lens import SAE, SAETrainer
from sae_lens.constants import SAE_CFG_FILENAME, SAE_WEIGHTS_FILENAME

from lch_lens.calls import warn
from lch_lens.errors import DataError
from lch_lens.files import PARTIAL, UNREADABLE, checksum, json_checksum, read_tensors, write_atomically
from lch_lens.identity.same_model import are_of_one_model, why_not_resumable
from lch_lens.models import Anatomy
from lch_lens.sae.decoder import save_decoder
from lch_lens.sae.row_stream import Place, Witness
from lch_lens.sae.weights_file import with_checksum
from lch_lens.store.store_format import MANIFEST

FORMAT, VERSION = "lch_lens.sae_checkpoint", 2
CHECKPOINT, MATCHED = "checkpoint.safetensors", "activations"
_TENSORS = ("act_freq_scores", "n_forward_passes_since_fired")
_COUNTS = ("n_training_samples", "n_training_steps", "n_frac_active_samples")
_DIGESTS = {"data": "other data", "examples": "other data"}
_ADDED_LATER = ("examples", "model_kwargs")
_REMEDY = "Write to another folder, or start again with overwrite=True (--overwrite)."


@dataclass(frozen=True)
class RunModel:
    """The model whose rows a run trains on."""

    entry: Mapping[str, Any]
    anatomy: Anatomy | None
    """None if the rows come from a store."""

    def difference_from(self, recorded: Mapping[str, Any]) -> str | None:
        """Return a clause that says why it isn't the model that a run recorded, or None if it is."""
        if self.anatomy is not None and "identity" in recorded:
            return why_not_resumable(recorded, self.anatomy)
        return None if are_of_one_model(recorded, self.entry) else "it has other weights, adapters or hooks"


class RunFolder:
    """Refuses to go on with, or to replace, a run that had other `settings`. Even with `overwrite`, an unfinished run
    with these very settings is resumed, so that a command which was killed can be given again as it was."""

    def __init__(
        self, path: Path, settings: Mapping[str, Any], model: RunModel, witness: Witness | None, *, overwrite: bool
    ) -> None:
        self.model = model.entry  # This object is sent to the other processes, so it holds no model.
        self.path, self.settings = path, json.loads(json.dumps(settings))
        self.is_finished, self.state, self.overwrite = False, None, overwrite
        self.witness = None if witness is None else witness.record()
        if (path / MANIFEST).exists():
            raise DataError(f"{path} is a store. Name another folder for the SAE.")
        try:
            if (path / CHECKPOINT).exists():
                state = self._read_checkpoint()[0]
                # Version 1 has only a checksum of the model's weights, among its settings.
                self._require_model(model, state.get("model") or state["settings"])
                self._require_same(state["settings"], state.get("witness"), witness)
                self.state = state
            elif not overwrite:
                matched, own = _record_in(path / MATCHED) if settings["activations"] else {}, _record_in(path)
                if own or matched:
                    self._require_model(model, (own or matched)["model"])
                    self._require_same((own or matched)["training"], (own or matched).get("witness"), witness)
                    self.is_finished = bool(own) and (path / SAE_WEIGHTS_FILENAME).exists()
        except DataError:
            if not overwrite:
                raise

    def _require_model(self, model: RunModel, recorded: Mapping[str, Any]) -> None:
        if (difference := model.difference_from(recorded)) is not None:
            raise DataError(f"The run in {self.path} had another model than this one: {difference}. {_REMEDY}")

    def _require_same(self, found: Mapping[str, Any], recorded: Any, witness: Witness | None) -> None:
        for name, value in self.settings.items():
            if found.get(name) != value and (name in found or name not in _ADDED_LATER):
                what = f"{name} = {found.get(name)!r:.80}, not {value!r:.80}"
                raise DataError(f"The run in {self.path} had {_DIGESTS.get(name, what)}. {_REMEDY}")
        if recorded and witness and not witness.agrees_with(recorded):
            raise DataError(
                f"The run in {self.path} had other hooks, or another readout function or processor. {_REMEDY}"
            )
        if "examples" not in found and isinstance(found["data"], list) and found["data"][1] is None:
            warn(f"The run in {self.path} recorded only its data's length, so check that it was this data.")

    def _read_checkpoint(self) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
        file = self.path / CHECKPOINT
        try:
            tensors, metadata = read_tensors(file)
            if metadata["format"] == FORMAT and int(metadata["version"]) <= VERSION:
                # The earliest files have no checksum.
                if "sha256" in metadata and metadata["sha256"] != checksum(tensors, metadata["state"]):
                    raise ValueError("its checksum differs")
                return json.loads(metadata["state"]), tensors
        except (*UNREADABLE, TypeError) as error:
            raise DataError(f"The checkpoint {file} is damaged ({error}). {_REMEDY}") from error
        raise DataError(f"{file} was written by a newer lch_lens, or by another program. Upgrade to resume it.")

    @property
    def place(self) -> Place:
        """Where the data goes on."""
        return Place() if self.state is None else Place(**self.state["place"])

    def save(self, trainers: Sequence[SAETrainer], place: Place, check: float) -> None:
        """Write all that the next step depends on. `check` is a number that only the same rows give."""
        tensors: dict[str, torch.Tensor] = {}
        states = []
        for index, trainer in enumerate(trainers):
            optimizer = trainer.optimizer.state_dict()
            own = {f"sae/{name}": tensor for name, tensor in trainer.sae.state_dict().items()}
            own |= {f"adam/{n}/{name}": t for n, moments in optimizer["state"].items() for name, t in moments.items()}
            own |= {name: getattr(trainer, name) for name in _TENSORS}
            tensors |= {f"{index}/{name}": tensor.detach().cpu().contiguous() for name, tensor in own.items()}
            states.append(
                {name: getattr(trainer, name) for name in _COUNTS}
                | {"groups": optimizer["param_groups"], "lr": trainer.lr_scheduler.state_dict()}
                | {"coefficients": {name: each.state_dict() for name, each in trainer.coefficient_schedulers.items()}}
                | {"scale": trainer.activation_scaler.scaling_factor}
            )
        state = {
            "settings": self.settings,
            "model": self.model,
            "place": asdict(place),
            "check": check,
            "trainers": states,
            "witness": self.witness,
        }
        metadata = {"format": FORMAT, "version": str(VERSION), "state": json.dumps(state)}
        metadata["sha256"] = checksum(tensors, metadata["state"])
        write_atomically(self.path / CHECKPOINT, safetensors.torch.save(tensors, metadata))

    def had_these_rows(self, check: float, tolerance: float) -> bool:
        """Return whether the checkpoint was written over the same buffer. If not, refuse; or with `overwrite`, forget
        it."""
        assert self.state is not None
        if abs(check - self.state["check"]) <= tolerance * self.state["check"]:
            return True
        if not self.overwrite:
            raise DataError(f"The run in {self.path} had other data, hooks, readout function or processor. {_REMEDY}")
        return False

    def restore(self, trainers: Sequence[SAETrainer]) -> None:
        """Put the trainers back as `save` found them."""
        assert self.state is not None
        tensors = self._read_checkpoint()[1]

        def under(prefix: str) -> dict[str, torch.Tensor]:
            return {name.removeprefix(prefix): t.clone() for name, t in tensors.items() if name.startswith(prefix)}

        for index, (trainer, state) in enumerate(zip(trainers, self.state["trainers"], strict=True)):
            trainer.sae.load_state_dict(under(f"{index}/sae/"))
            moments = {n: own for n in state["groups"][0]["params"] if (own := under(f"{index}/adam/{n}/"))}
            trainer.optimizer.load_state_dict({"state": moments, "param_groups": state["groups"]})
            trainer.lr_scheduler.load_state_dict(state["lr"])
            for name, each in trainer.coefficient_schedulers.items():
                each.load_state_dict(state["coefficients"][name])
            for name in _TENSORS:
                getattr(trainer, name).copy_(tensors[f"{index}/{name}"])
            for name in _COUNTS:
                setattr(trainer, name, state[name])
            trainer.activation_scaler.scaling_factor = state["scale"]

    def finish(self, saes: Sequence[SAE]) -> None:
        """Write the SAEs as SAELens does. The checkpoint goes last, so a kill here still resumes; and each config
        before its weights, since it says that they are ours."""
        for folder in (self.path, self.path / MATCHED):
            if self.overwrite or len(saes) > 1 or folder == self.path or _is_ours(folder):
                for name in (SAE_WEIGHTS_FILENAME, SAE_CFG_FILENAME):
                    (folder / name).unlink(missing_ok=True)
        save_decoder(saes[0], self.path)
        for sae, folder in reversed(list(zip(saes, (self.path, self.path / MATCHED), strict=False))):
            folder.mkdir(exist_ok=True)
            with tempfile.TemporaryDirectory() as scratch:
                sae.save_model(scratch)
                weights = with_checksum(Path(scratch, SAE_WEIGHTS_FILENAME))
                config = json.loads(Path(scratch, SAE_CFG_FILENAME).read_bytes())
            record = config["metadata"]["lch_lens"]
            record |= {"witness": self.witness, "weights_sha256": hashlib.sha256(weights).hexdigest()}
            record["sha256"] = json_checksum(config)
            write_atomically(folder / SAE_CFG_FILENAME, json.dumps(config).encode())
            write_atomically(folder / SAE_WEIGHTS_FILENAME, weights)
        for leftover in [*self.path.glob(f".*{PARTIAL}"), self.path / CHECKPOINT]:
            leftover.unlink(missing_ok=True)


def _is_ours(folder: Path) -> bool:
    try:
        return bool(_record_in(folder))
    except DataError:
        return False


def _record_in(folder: Path) -> dict[str, Any]:
    """Return what `train_sae` recorded of the SAE in a folder, if it holds one. Refuse another's, or a damaged one."""
    config_file, weights = folder / SAE_CFG_FILENAME, folder / SAE_WEIGHTS_FILENAME
    if not (config_file.exists() or weights.exists()):
        return {}
    try:
        config = json.loads(config_file.read_bytes())
        record = config["metadata"]["lch_lens"]
        record["training"].keys()
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
        name = SAE_CFG_FILENAME if config_file.exists() else SAE_WEIGHTS_FILENAME
        raise DataError(f"{folder} holds a {name} that train_sae didn't write, or that is damaged. {_REMEDY}") from None
    if "sha256" in record:  # The earliest records have none.
        is_whole = record.pop("sha256") == json_checksum(config)
        if not is_whole or (
            weights.exists() and hashlib.sha256(weights.read_bytes()).hexdigest() != record["weights_sha256"]
        ):
            raise DataError(f"The SAE in {folder} is damaged, or was changed after its training. {_REMEDY}")
    return record
