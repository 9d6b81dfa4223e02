"""SAELens's trainer, set up for rows of any scale."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from importlib.metadata import version
from operator import attrgetter
from typing import Any

import torch
from jaxtyping import Float
from sae_lens import SAE, LoggingConfig, SAETrainer
from sae_lens.config import SAETrainerConfig
from sae_lens.registry import SAE_TRAINING_CLASS_REGISTRY
from torch import Tensor

from lch_lens.errors import CentroidError, DataError, check_choice, check_count
from lch_lens.latents.dictionary import for_inference

# These are set here, or would undo the scaling that is folded into the finished SAE.
_OURS = ("d_in", "d_sae", "k", "device", "dtype", "metadata", "normalize_activations", "reshape_activations")
# `fit` can't be entered at a step, so the trainer is stepped from outside. A test holds that to what `fit` does.
_INTERNALS = (
    *("step", "maybe_reset_sparsity", "build_train_step_log_dict", "set_final_sae_metadata", "optimizer"),
    *("lr_scheduler", "coefficient_schedulers", "activation_scaler.scaling_factor", "act_freq_scores"),
    *("n_forward_passes_since_fired", "n_training_samples", "n_training_steps", "n_frac_active_samples"),
    *("sae.fold_activation_norm_scaling_factor", "sae.save_inference_model"),
)


@dataclass(frozen=True)
class Plan:
    """The choices that `train_sae` passes to SAELens."""

    architecture: str
    d_sae: int | None
    k: int | None
    training_tokens: int
    train_batch_size: int
    lr: float
    seed: int
    sae_options: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_choice("architecture", self.architecture, tuple(SAE_TRAINING_CLASS_REGISTRY))
        for name in ("d_sae", "k", "train_batch_size"):
            check_count(name, 1 if getattr(self, name) is None else getattr(self, name))
        check_count("seed", self.seed, least=0)
        if not 0 < self.lr < math.inf:
            raise CentroidError(f"lr must be above 0, not {self.lr!r}.")
        if unknown := [name for name in self.sae_options if name in _OURS or name not in self._fields]:
            known = [name for name in self._fields if name not in _OURS]
            raise CentroidError(f"sae_options can't set {unknown}. A {self.architecture} SAE takes {known}.")
        if self.k is not None and "k" not in self._fields:
            raise CentroidError(f"A {self.architecture} SAE has no k. Leave it out, and see sae_options.")

    @property
    def _fields(self) -> list[str]:
        return [each.name for each in fields(SAE_TRAINING_CLASS_REGISTRY[self.architecture][1])]

    @property
    def steps(self) -> int:
        """How many batches are trained on."""
        return math.ceil(self.training_tokens / self.train_batch_size)

    def trainer(self, rows: Float[Tensor, "row d_in"], device: torch.device, *, logs: bool) -> SAETrainer:
        """Return a trainer that scales rows like these to unit variance, with the decoder bias at their mean."""
        d_in = rows.shape[1]
        options = {"d_in": d_in, "d_sae": self.d_sae or 8 * d_in, **self.sae_options}
        if options["d_sae"] * d_in > 2**34:
            raise CentroidError(
                f"{options['d_sae']:,} latents of {d_in:,} weights each are past the limit of 2³⁴. Lower d_sae."
            )
        if "k" in self._fields:
            options["k"] = self.k or max(1, min(32, d_in // 2, options["d_sae"]))
            if options["k"] > options["d_sae"]:
                raise CentroidError(f"k = {self.k} is more than the {options['d_sae']} latents. Raise d_sae.")
        kind, config = SAE_TRAINING_CLASS_REGISTRY[self.architecture]
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.seed)
            sae = kind(config(**options)).to(device)
        variance, mean = torch.var_mean(rows.to(device, torch.float32), dim=0, correction=0)
        if variance.sum() <= 1e-12 * mean.square().sum():
            raise DataError("These rows are all the same, so there is nothing to learn. Is the span linear?")
        schedule = SAETrainerConfig(
            self.steps * self.train_batch_size,
            self.train_batch_size,
            lr=self.lr,
            lr_end=self.lr,
            lr_warm_up_steps=self.steps // 50 if self.steps >= 100 else 0,
            lr_decay_steps=self.steps // 5,
            dead_feature_window=max(20, min(1000, self.steps // 20)),
            device=str(device),
            logger=LoggingConfig(log_to_wandb=logs),
        )
        trainer = SAETrainer(schedule, sae, iter(()))
        _require_internals(trainer)
        scale = trainer.activation_scaler.scaling_factor = float(variance.mean().rsqrt())
        sae.b_dec.data = (scale * mean).to(sae.b_dec)
        return trainer


def _require_internals(trainer: SAETrainer) -> None:
    """Refuse a release of SAELens whose trainer lacks something that stepping, saving or finishing uses."""
    for name in _INTERNALS:
        try:
            attrgetter(name)(trainer)
        except AttributeError:
            raise CentroidError(
                f"train_sae doesn't know sae-lens {version('sae-lens')}: its trainer has no {name}. Upgrade lch_lens, "
                'or pip install "sae-lens==6.57.2". Training through SAELens\'s runner, with CentroidModel, '
                "needs neither."
            ) from None


def finished(trainer: SAETrainer) -> SAE:
    """Return the SAE for inference, which takes rows as they were before scaling."""
    trainer.sae.fold_activation_norm_scaling_factor(trainer.activation_scaler.scaling_factor)
    trainer.set_final_sae_metadata()
    sae = for_inference(trainer.sae)
    if not all(weight.isfinite().all() for weight in sae.parameters()):
        raise CentroidError("Training diverged: the SAE's weights aren't finite. Lower lr.")
    return sae.eval()
