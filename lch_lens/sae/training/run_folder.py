"""A training run's folder: its checkpoint while the run lasts, and then its SAEs.

SAELens's own checkpoints are pickles, written in several files. Ours is a single safetensors file, so that it is whole
or absent, and safe to open. Both the checkpoint and a finished SAE's config record the run's model, settings and
witness (see `witness.py`), by which a later call tells whether it is the same run.
"""

from __future__ import annotations

import hashlib
import json
import os
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypedDict

import torch
from sae_lens import SAE, SAETrainer
from sae_lens.constants import SAE_CFG_FILENAME, SAE_WEIGHTS_FILENAME
from torch import Tensor

from lch_lens.calls import warn
from lch_lens.errors import DataError
from lch_lens.files import PARTIAL_SUFFIX, Format, json_checksum, write_atomically
from lch_lens.latents.coverage import Coverage
from lch_lens.sae.sae_files import load, save_decoder
from lch_lens.sae.training.row_stream import RowStream, StreamPlace
from lch_lens.sae.training.trainer_state import restore_trainer, trainer_fields, trainer_tensors
from lch_lens.sae.training.training_data import TrainingData
from lch_lens.sae.training.witness import WitnessRecord
from lch_lens.sae.weights_file import weights_with_checksum
from lch_lens.store.store_format import MANIFEST

_REMEDY = "Write to another folder, or start again with overwrite=True (--overwrite)."
_CHECKPOINT = "checkpoint.safetensors"
_CHECKPOINT_FORMAT = Format(
    "sae_checkpoint", 3, "train_sae", fields_key="state", may_lack_checksum=True, remedy=_REMEDY
)

_DATA_SETTINGS = ("data", "examples")
"""The settings that are hashes of the data, whose values would tell a user nothing."""
_OPTIONAL_SETTINGS = ("examples", "model_kwargs", "template_day")
"""The settings that older runs didn't record."""

# How far a refilled buffer's statistic may be from the checkpoint's, as a share of it.
_BUFFER_TOLERANCE = 1e-3
_HALF_PRECISION_BUFFER_TOLERANCE = 5e-2


class _CheckpointFields(TypedDict):
    """What a checkpoint holds beside its tensors. Version 1 may lack "model" and "witness", and 2 lacks "coverage"."""

    settings: dict[str, Any]
    """The arguments that decide the run's result."""
    model: Mapping[str, Any]
    """The name and identity of the model."""
    place: dict[str, Any]
    """The fields of the `StreamPlace` of the next batch."""
    check: float
    """The stream's `buffer_statistic`."""
    trainers: list[dict[str, Any]]
    """Each trainer's `trainer_fields`."""
    witness: WitnessRecord | None
    """None if the rows come from a store."""
    coverage: dict[str, Any]
    """The fields of the `Coverage` that says which tokens give rows."""


class RunFolder:
    """The folder of one run. Making it only reads what is there, and refuses a folder that holds another run.

    This object is pickled and sent to the job's other processes, so it keeps neither the data nor the model.

    Args:
        path: The folder.
        settings: The arguments that decide the run's result.
        data: The run's data, whose model and witness must match the folder's.
        overwrite: Replace a finished run, or any other run. An unfinished run with these very settings is still
            resumed, so that a command that was killed can be given again unchanged.
    """

    def __init__(self, path: Path, settings: Mapping[str, Any], data: TrainingData, *, overwrite: bool) -> None:
        self.path = path
        self.is_finished = False
        """Whether the folder already holds this run's trained SAE, though perhaps not its decoder or its report."""
        self.can_write = True
        """Whether this job may write to the folder. A finished run is also returned from one that is read-only."""
        self.checkpoint: _CheckpointFields | None = None
        """The fields of the checkpoint to resume from, or None to start at the first step."""
        self._checkpoint_path = path / _CHECKPOINT
        self._activations_folder = path / "activations"
        self._settings = json.loads(json.dumps(settings))  # As a file gives them back, with lists for tuples.
        self._model_entry = data.model_entry
        self._overwrite = overwrite
        self._witness = None if data.witness is None else data.witness.record()
        if (path / MANIFEST).exists():
            raise DataError(f"{path} is a store. Name another folder for the SAE.")
        try:
            if self._checkpoint_path.exists():
                self.checkpoint = self._read_matching_checkpoint(data)
            elif not overwrite or _awaits_report(path):
                self.is_finished = self._holds_finished_run(data)
        except DataError:
            if not overwrite:
                raise

    # ---- Is it the same run?

    def _read_matching_checkpoint(self, data: TrainingData) -> _CheckpointFields:
        """Return the fields of the folder's checkpoint. Refuse one that is damaged, or is of another run."""
        _, fields = _CHECKPOINT_FORMAT.load(self._checkpoint_path)
        # Version 1 has only a checksum of the model's weights, among its settings.
        model_entry = fields.get("model") or fields["settings"]
        self._require_same_run(data, model_entry, fields["settings"], fields.get("witness"))
        return fields

    def _holds_finished_run(self, data: TrainingData) -> bool:
        """Return whether the folder has this run's finished SAE. Refuse to write where another run's SAE lies."""
        activations_record = _read_training_record(self._activations_folder) if self._settings["activations"] else None
        centroids_record = _read_training_record(self.path)
        record = centroids_record or activations_record
        if record is None:
            return False
        self._require_same_run(data, record["model"], record["training"], record.get("witness"))
        return centroids_record is not None and (self.path / SAE_WEIGHTS_FILENAME).exists()

    def _require_same_run(
        self,
        data: TrainingData,
        recorded_model: Mapping[str, Any],
        recorded_settings: Mapping[str, Any],
        recorded_witness: WitnessRecord | None,
    ) -> None:
        """Refuse to go on with the folder's run if this call has another model, other settings or other first rows.

        The witness, a sample of those rows, reveals changed hooks and the like, which the settings can't record.
        """
        difference = data.model_difference(recorded_model)
        if difference is not None:
            raise self._other_run_error(f"another model than this one: {difference}")
        self._require_same_settings(recorded_settings)
        if recorded_witness and data.witness and not data.witness.agrees_with(recorded_witness):
            raise self._other_run_error("other hooks, or another readout function or processor")
        if _records_only_data_length(recorded_settings):
            warn(f"The run in {self.path} recorded only its data's length, so check that it was this data.")

    def _require_same_settings(self, recorded: Mapping[str, Any]) -> None:
        """Refuse this call if one of its settings differs from the recorded one, and name that setting."""
        for name, value in self._settings.items():
            was_not_recorded = name in _OPTIONAL_SETTINGS and name not in recorded
            if was_not_recorded or recorded.get(name) == value:
                continue
            if name in _DATA_SETTINGS:
                raise self._other_run_error("other data")
            raise self._other_run_error(f"{name} = {recorded.get(name)!r:.80}, not {value!r:.80}")

    def _other_run_error(self, difference: str) -> DataError:
        """Return the error for a folder whose run had `difference`, a phrase such as "other data"."""
        return DataError(f"The run in {self.path} had {difference}. {_REMEDY}")

    def checkpoint_matches(self, stream: RowStream) -> bool:
        """Return whether the rows that a resumed run has just buffered are those of the checkpoint, by one statistic.

        If they aren't, the call is refused, unless `overwrite` lets the caller start again.
        """
        assert self.checkpoint is not None
        is_half_precision = stream.buffer[0].itemsize < 4
        tolerance = _HALF_PRECISION_BUFFER_TOLERANCE if is_half_precision else _BUFFER_TOLERANCE
        recorded = self.checkpoint["check"]
        if abs(stream.buffer_statistic() - recorded) <= tolerance * recorded:
            return True
        if not self._overwrite:
            raise self._other_run_error("other data, hooks, readout function or processor")
        return False

    # ---- The checkpoint

    def save_checkpoint(self, trainers: Sequence[SAETrainer], stream: RowStream) -> None:
        """Write everything that the next step depends on, so that a resumed run ends with the very same weights."""
        tensors: dict[str, Tensor] = {}
        for index, trainer in enumerate(trainers):
            tensors |= trainer_tensors(trainer, prefix=f"{index}/")
        fields: _CheckpointFields = {
            "settings": self._settings,
            "model": self._model_entry,
            "place": asdict(stream.place),
            "check": stream.buffer_statistic(),
            "trainers": [trainer_fields(trainer) for trainer in trainers],
            "witness": self._witness,
            "coverage": asdict(stream.source.coverage),
        }
        _CHECKPOINT_FORMAT.save(self._checkpoint_path, tensors, fields)

    def checkpoint_place(self) -> StreamPlace:
        """Return the epoch and the point in the training data at which the checkpoint's next batch lies."""
        assert self.checkpoint is not None
        fields: dict[str, Any] = {"in_runs": False} | self.checkpoint["place"]
        return StreamPlace(**fields)

    def checkpoint_coverage(self) -> Coverage | None:
        """Return which tokens the checkpoint's run covers, or None if it is from before that was recorded."""
        assert self.checkpoint is not None
        return Coverage.from_dict(self.checkpoint["coverage"]) if "coverage" in self.checkpoint else None

    def restore_trainers(self, trainers: Sequence[SAETrainer]) -> None:
        """Put new trainers into the state in which `save_checkpoint` found the run's trainers."""
        assert self.checkpoint is not None
        tensors, _ = _CHECKPOINT_FORMAT.load(self._checkpoint_path)
        for index, (trainer, fields) in enumerate(zip(trainers, self.checkpoint["trainers"], strict=True)):
            restore_trainer(trainer, tensors, f"{index}/", fields)

    # ---- The finished SAEs

    def save_saes(self, centroid_sae: SAE, activation_sae: SAE | None = None) -> None:
        """Write the finished SAEs as SAELens does, in place of any earlier ones, and delete the checkpoint.

        The order is safe against a kill. The centroid SAE's weights mark the run as finished, so they are the last file
        to be written. The checkpoint is deleted only after that.
        """
        _delete_sae(self.path)
        # An earlier run's activation SAE would pass for this run's. A user's own SAE there is kept, if it can be.
        if self._overwrite or activation_sae is not None or _holds_our_sae(self._activations_folder):
            _delete_sae(self._activations_folder)
        save_decoder(centroid_sae, self.path)
        if activation_sae is not None:
            self._write_sae(activation_sae, self._activations_folder)
        self._write_sae(centroid_sae, self.path)
        for leftover in [*self.path.glob(f".*{PARTIAL_SUFFIX}"), self._checkpoint_path]:
            leftover.unlink(missing_ok=True)

    def load_saes(self, device: torch.device) -> list[SAE]:
        """Return the SAEs that `save_saes` wrote. The activation SAE is left out unless its report is still due."""
        needs_both = self._settings["activations"] and _awaits_report(self.path)
        return [load(folder, device) for folder in self._sae_folders[: 2 if needs_both else 1]]

    def add_to_records(self, additions: Sequence[Mapping[str, Any]]) -> None:
        """Add entries to each saved SAE's record. The centroid SAE's is last, since its report marks the run's end."""
        for folder, entries in reversed(list(zip(self._sae_folders, additions, strict=False))):
            config = json.loads((folder / SAE_CFG_FILENAME).read_bytes())
            config["metadata"]["lch_lens"].update(entries)
            _write_config(config, folder)

    @property
    def _sae_folders(self) -> list[Path]:
        """The folder of the centroid SAE, and that of any activation SAE."""
        return [self.path, self._activations_folder]

    def _write_sae(self, sae: SAE, folder: Path) -> None:
        """Write SAELens's two files for an SAE, each whole or not at all, with the witness and checksums added."""
        folder.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory() as scratch:
            sae.save_model(scratch)
            weights = weights_with_checksum(Path(scratch, SAE_WEIGHTS_FILENAME))
            config = json.loads(Path(scratch, SAE_CFG_FILENAME).read_bytes())
        record = config["metadata"]["lch_lens"]
        record["witness"] = self._witness
        record["weights_sha256"] = hashlib.sha256(weights).hexdigest()
        # The config goes first: weights without it would look like another program's, and be refused.
        _write_config(config, folder)
        write_atomically(folder / SAE_WEIGHTS_FILENAME, weights)


def _write_config(config: dict[str, Any], folder: Path) -> None:
    """Write an SAE's config, with a checksum of it in our record."""
    record = config["metadata"]["lch_lens"]
    record.pop("sha256", None)
    record["sha256"] = json_checksum(config)
    write_atomically(folder / SAE_CFG_FILENAME, json.dumps(config).encode())


def _awaits_report(folder: Path) -> bool:
    """Return whether a folder holds an SAE whose run was cut off after its training, and so isn't to be replaced."""
    record = _read_training_record(folder)
    return record is not None and "held_out" not in record


def _records_only_data_length(settings: Mapping[str, Any]) -> bool:
    """Return whether an older run's settings have no hash of its data, so that any data of that length would pass."""
    if "examples" in settings or not isinstance(settings["data"], list):
        return False
    _, digest = settings["data"]
    return digest is None


def _delete_sae(folder: Path) -> None:
    """Delete SAELens's two files from a folder. The weights go first, so that they are never left without a config."""
    (folder / SAE_WEIGHTS_FILENAME).unlink(missing_ok=True)
    (folder / SAE_CFG_FILENAME).unlink(missing_ok=True)


def _holds_our_sae(folder: Path) -> bool:
    """Return whether a folder holds an SAE that `train_sae` wrote and nobody has changed, so that it may be deleted."""
    try:
        return _read_training_record(folder) is not None
    except DataError:
        return False


def resumed_template_day(out: str | os.PathLike[str] | None, *, overwrite: bool) -> str | None:
    """Return the day that the chat template read in the run that a call would resume. None if there is no such day."""
    if out is None:
        return None
    folder = Path(out).expanduser()
    with suppress(DataError):  # `RunFolder` refuses a damaged run, or replaces it.
        if (folder / _CHECKPOINT).exists():
            _, fields = _CHECKPOINT_FORMAT.load(folder / _CHECKPOINT)
            return fields["settings"].get("template_day")
        record = None if overwrite and not _awaits_report(folder) else _read_training_record(folder)
        if record is not None:
            return record["training"].get("template_day")
    return None


def _read_training_record(folder: Path) -> dict[str, Any] | None:
    """Return what `train_sae` recorded in the config of a folder's SAE, or None if the folder has no SAE.

    An SAE that another program wrote, or that was damaged or changed since its training, is refused.
    """
    config_path = folder / SAE_CFG_FILENAME
    weights_path = folder / SAE_WEIGHTS_FILENAME
    if not (config_path.exists() or weights_path.exists()):
        return None
    try:
        config = json.loads(config_path.read_bytes())
        record = config["metadata"]["lch_lens"]
        is_ours = isinstance(record["training"], dict)
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        is_ours = False
    if not is_ours:
        name = SAE_CFG_FILENAME if config_path.exists() else SAE_WEIGHTS_FILENAME
        raise DataError(f"{folder} holds a {name} that train_sae didn't write, or that is damaged. {_REMEDY}")
    if "sha256" not in record:  # The earliest records have no checksums.
        return record

    recorded_checksum = record.pop("sha256")  # It is of the config without this entry.
    is_unchanged = recorded_checksum == json_checksum(config)
    if is_unchanged and weights_path.exists():
        is_unchanged = hashlib.sha256(weights_path.read_bytes()).hexdigest() == record["weights_sha256"]
    if not is_unchanged:
        raise DataError(f"The SAE in {folder} is damaged, or was changed after its training. {_REMEDY}")
    return record
