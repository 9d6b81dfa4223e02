"""The state of a SAELens trainer as named tensors and JSON, which is what a checkpoint can hold."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from sae_lens import SAETrainer
from torch import Tensor

_TENSOR_ATTRIBUTES = ("act_freq_scores", "n_forward_passes_since_fired")
_COUNTER_ATTRIBUTES = ("n_training_samples", "n_training_steps", "n_frac_active_samples")


def trainer_tensors(trainer: SAETrainer, prefix: str) -> dict[str, Tensor]:
    """Return a checkpoint's tensors, with `prefix` on their names: the weights, Adam's moments and firing counts."""
    tensors = {f"sae/{name}": tensor for name, tensor in trainer.sae.state_dict().items()}
    for parameter_index, moments in trainer.optimizer.state_dict()["state"].items():
        for name, tensor in moments.items():
            tensors[f"adam/{parameter_index}/{name}"] = tensor
    for name in _TENSOR_ATTRIBUTES:
        tensors[name] = getattr(trainer, name)
    return {prefix + name: tensor for name, tensor in tensors.items()}


def trainer_fields(trainer: SAETrainer) -> dict[str, Any]:
    """Return what a checkpoint stores of a trainer as JSON: its counters, its schedules and the rows' scale."""
    fields = {name: getattr(trainer, name) for name in _COUNTER_ATTRIBUTES}
    fields["groups"] = trainer.optimizer.state_dict()["param_groups"]
    fields["lr"] = trainer.lr_scheduler.state_dict()
    fields["coefficients"] = {name: schedule.state_dict() for name, schedule in trainer.coefficient_schedulers.items()}
    fields["scale"] = trainer.activation_scaler.scaling_factor
    return fields


def restore_trainer(trainer: SAETrainer, tensors: Mapping[str, Tensor], prefix: str, fields: Mapping[str, Any]) -> None:
    """Put a new trainer into the state that `trainer_tensors`, with this `prefix`, and `trainer_fields` recorded."""
    trainer.sae.load_state_dict(_copy_tensors_under(tensors, f"{prefix}sae/"))
    adam_state = {}
    for parameter_index in fields["groups"][0]["params"]:
        moments = _copy_tensors_under(tensors, f"{prefix}adam/{parameter_index}/")
        if moments:  # A parameter that has never had a gradient has none.
            adam_state[parameter_index] = moments
    trainer.optimizer.load_state_dict({"state": adam_state, "param_groups": fields["groups"]})
    trainer.lr_scheduler.load_state_dict(fields["lr"])
    for name, schedule in trainer.coefficient_schedulers.items():
        schedule.load_state_dict(fields["coefficients"][name])
    for name in _TENSOR_ATTRIBUTES:
        getattr(trainer, name).copy_(tensors[prefix + name])
    for name in _COUNTER_ATTRIBUTES:
        setattr(trainer, name, fields[name])
    trainer.activation_scaler.scaling_factor = fields["scale"]


def _copy_tensors_under(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """Return copies of the tensors whose names start with `prefix`, named without it, for training to update."""
    return {name.removeprefix(prefix): tensor.clone() for name, tensor in tensors.items() if name.startswith(prefix)}
