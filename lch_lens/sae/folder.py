"""A training run's folder: its checkpoint while it lasts, and then its SAEs.

SAELens's own checkpoints are pickles, written in several files. This one is a single safetensors file, so that it is
whole or absent, and safe to open.
"""

from __future__ import annotations

import json
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from sae_lens import SAE, SAETrainer
from sae_lens.constants import SAE_CFG_FILENAME, SAE_WEIGHTS_FILENAME

from lch_lens.errors import DataError
from lch_lens.files import PARTIAL, write_atomically
from lch_lens.sae.row_stream import Place
from lch_lens.store.layout import MANIFEST

FORMAT, VERSION = "lch_lens.sae_checkpoint", 1
CHECKPOINT, MATCHED = "checkpoint.safetensors", "activations"
_TENSORS = ("act_freq_scores", "n_forward_passes_since_fired")
_COUNTS = ("n_training_samples", "n_training_steps", "n_frac_active_samples")
_DIGESTS = ("weights", "data")
_REMEDY = "Write to another folder, or start again with overwrite=True (--overwrite)."


class RunFolder:
    """Refuses to go on with, or to replace, a run that had other `settings`."""

    def __init__(self, path: Path, settings: Mapping[str, Any], *, overwrite: bool) -> None:
        self.path, self.settings = path, json.loads(json.dumps(settings))
        self.is_finished, self.state, self._overwrite = False, None, overwrite
        if path.exists() and not path.is_dir():
            raise DataError(f"{path} is a file. Name a folder for the SAE.")
        if (path / MANIFEST).exists():
            raise DataError(f"{path} is a store. Name another folder for the SAE.")
        path.mkdir(parents=True, exist_ok=True)
        if overwrite:
            return
        if (path / CHECKPOINT).exists():
            self.state = self._read_state()
            self._require_same(self.state["settings"])
        elif (path / SAE_CFG_FILENAME).exists():
            try:
                found = json.loads((path / SAE_CFG_FILENAME).read_bytes())["metadata"]["lch_lens"]["training"]
            except (ValueError, KeyError, TypeError):
                raise DataError(f"{path} holds a {SAE_CFG_FILENAME} that train_sae didn't write. {_REMEDY}") from None
            self._require_same(found)
            self.is_finished = True

    def _require_same(self, found: Mapping[str, Any]) -> None:
        for name, value in self.settings.items():
            if found.get(name) != value:
                what = f"{name} = {found.get(name)!r:.80}, not {value!r:.80}"
                raise DataError(
                    f"The run in {self.path} had {f'other {name}' if name in _DIGESTS else what}. {_REMEDY}"
                )

    def _read_state(self) -> dict[str, Any]:
        file = self.path / CHECKPOINT
        try:
            with safetensors.safe_open(file, "pt") as opened:
                metadata = opened.metadata()
            if metadata["format"] == FORMAT and int(metadata["version"]) <= VERSION:
                return json.loads(metadata["state"])
        except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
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
        state = {"settings": self.settings, "place": asdict(place), "check": check, "trainers": states}
        metadata = {"format": FORMAT, "version": str(VERSION), "state": json.dumps(state)}
        write_atomically(self.path / CHECKPOINT, safetensors.torch.save(tensors, metadata))

    def restore(self, trainers: Sequence[SAETrainer], check: float, tolerance: float) -> None:
        """Put the trainers back as `save` found them."""
        assert self.state is not None
        if abs(check - self.state["check"]) > tolerance * self.state["check"]:
            raise DataError(f"The run in {self.path} had other data, hooks, readout function or processor. {_REMEDY}")
        tensors = safetensors.torch.load((self.path / CHECKPOINT).read_bytes())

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
        """Write the SAEs as SAELens does. The checkpoint goes last, so a kill here still resumes."""
        (self.path / SAE_CFG_FILENAME).unlink(missing_ok=True)
        for name in (SAE_CFG_FILENAME, SAE_WEIGHTS_FILENAME) if self._overwrite else ():
            (self.path / MATCHED / name).unlink(missing_ok=True)
        for sae, folder in reversed(list(zip(saes, (self.path, self.path / MATCHED), strict=False))):
            folder.mkdir(exist_ok=True)
            with tempfile.TemporaryDirectory() as scratch:
                for file in sae.save_model(scratch):
                    write_atomically(folder / file.name, file.read_bytes())
        for leftover in [*self.path.glob(f".*{PARTIAL}"), self.path / CHECKPOINT]:
            leftover.unlink(missing_ok=True)
