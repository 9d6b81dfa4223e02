"""SAELens's trainer, set up for rows of any scale.

Centroids vary in size from model to model and from layer to layer. So the trainer scales the rows to unit variance,
and the finished SAE has that scale folded into its weights. One learning rate then serves everywhere.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from importlib.metadata import version
from operator import attrgetter
from typing import Any

import torch
from jaxtyping import Float
from sae_lens import SAE, LoggingConfig, SAETrainer, TrainingSAE
from sae_lens.config import SAETrainerConfig
from sae_lens.registry import SAE_TRAINING_CLASS_REGISTRY
from torch import Tensor

from lch_lens.errors import CentroidError, DataError, check_choice, check_count
from lch_lens.latents.dictionary import for_inference

_RESERVED_OPTIONS = (
    "d_in",
    "d_sae",
    "k",
    "device",
    "dtype",
    "metadata",
    "normalize_activations",
    "reshape_activations",
)
"""The fields of a config that `sae_options` can't set. They are set here, or would undo the scaling of the rows."""

_TRAINER_INTERNALS = (
    "step",
    "maybe_reset_sparsity",
    "build_train_step_log_dict",
    "set_final_sae_metadata",
    "optimizer",
    "lr_scheduler",
    "coefficient_schedulers",
    "activation_scaler.scaling_factor",
    "act_freq_scores",
    "n_forward_passes_since_fired",
    "n_training_samples",
    "n_training_steps",
    "n_frac_active_samples",
    "sae.fold_activation_norm_scaling_factor",
    "sae.save_inference_model",
)
"""What we use of SAELens's trainer. Its `fit` can't be entered at a step, so we step the trainer from outside."""

_LATENTS_PER_DIMENSION = 8
_USUAL_K = 32
_MAX_WEIGHTS = 2**34
_NEGLIGIBLE_VARIANCE = 1e-12
"""Rows whose variance is below this share of their squared mean differ only by rounding."""

_THRESHOLD_ROWS = 2**13
_THRESHOLD_ROWS_AT_ONCE = 256

_USUAL_STEPS = 2000
_MIN_TRAIN_BATCH = 64
_MAX_TRAIN_BATCH = 4096


def default_train_batch_size(training_tokens: int) -> int:
    """Return the largest power of two that gives a run at least 2,000 steps, but from 64 to 4,096 rows."""
    batch_size = _MIN_TRAIN_BATCH
    while batch_size < _MAX_TRAIN_BATCH and 2 * batch_size * _USUAL_STEPS <= training_tokens:
        batch_size *= 2
    return batch_size


@dataclass(frozen=True)
class Plan:
    """The arguments of `train_sae` that go to SAELens. A run's settings store these fields under their names."""

    architecture: str
    """The kind of SAE, by its name in SAELens's registry."""
    d_sae: int | None
    """The number of latents. None gives eight for each dimension."""
    k: int | None
    """How many latents fire on a row, for the architectures that fix that. None chooses a number."""
    training_tokens: int
    """How many rows to train on."""
    train_batch_size: int
    """Rows in a step."""
    lr: float
    """The learning rate."""
    seed: int
    """Seeds the first weights, and the order of the rows."""
    sae_options: Mapping[str, Any] = field(default_factory=dict)
    """Other fields of the architecture's config."""

    def __post_init__(self) -> None:
        """Refuse a bad choice now, before the model is run to fill a buffer."""
        check_choice("architecture", self.architecture, tuple(SAE_TRAINING_CLASS_REGISTRY))
        if self.d_sae is not None:
            check_count("d_sae", self.d_sae)
        if self.k is not None:
            check_count("k", self.k)
        check_count("train_batch_size", self.train_batch_size)
        check_count("seed", self.seed, least=0)
        if not 0 < self.lr < math.inf:
            raise CentroidError(f"lr must be above 0, not {self.lr!r}.")
        allowed = [name for name in self._config_fields if name not in _RESERVED_OPTIONS]
        refused = [name for name in self.sae_options if name not in allowed]
        if refused:
            raise CentroidError(f"sae_options can't set {refused}. A {self.architecture} SAE takes {allowed}.")
        if self.k is not None and "k" not in self._config_fields:
            raise CentroidError(f"A {self.architecture} SAE has no k. Leave it out, and see sae_options.")

    @property
    def _config_fields(self) -> list[str]:
        """The names of the fields that SAELens's config has for this architecture."""
        _, config_class = SAE_TRAINING_CLASS_REGISTRY[self.architecture]
        return [config_field.name for config_field in fields(config_class)]

    @property
    def n_steps(self) -> int:
        """How many batches it takes to train on at least `training_tokens` rows."""
        return math.ceil(self.training_tokens / self.train_batch_size)

    def make_trainer(self, rows: Float[Tensor, "row d_in"], device: torch.device, *, logs: bool) -> SAETrainer:
        """Return a trainer of a new SAE, whose decoder bias starts at the rows' mean.

        Args:
            rows: A sample of the training rows. Every batch is scaled by the factor that gives these unit variance.
            device: Where to train.
            logs: Whether the trainer should compute the metrics that go to Weights & Biases.
        """
        sae = self._new_sae(d_in=rows.shape[1]).to(device)
        variance, mean = torch.var_mean(rows.to(device, torch.float32), dim=0, correction=0)
        if variance.sum() <= _NEGLIGIBLE_VARIANCE * mean.square().sum():
            raise DataError("These rows are all the same, so there is nothing to learn. Is the span linear?")
        no_batches = iter(())  # The batches are passed to `step`, one at a time.
        trainer = SAETrainer(self._trainer_config(device, logs), sae, no_batches)
        _require_internals(trainer)
        scale = float(variance.mean().rsqrt())
        trainer.activation_scaler.scaling_factor = scale
        sae.b_dec.data = (scale * mean).to(sae.b_dec)
        return trainer

    def _new_sae(self, d_in: int) -> TrainingSAE:
        """Return an untrained SAE for rows of `d_in` values. Its weights come from the seed, and from nothing else."""
        d_sae = self.d_sae or _LATENTS_PER_DIMENSION * d_in
        if d_sae * d_in > _MAX_WEIGHTS:
            raise CentroidError(f"{d_sae:,} latents of {d_in:,} weights each are past the limit of 2³⁴. Lower d_sae.")
        config = {"d_in": d_in, "d_sae": d_sae, **self.sae_options}
        if "k" in self._config_fields:
            k = self.k or max(1, min(_USUAL_K, d_in // 2, d_sae))
            if k > d_sae:
                raise CentroidError(f"k = {self.k} is more than the {d_sae} latents. Raise d_sae.")
            config["k"] = k
        sae_class, config_class = SAE_TRAINING_CLASS_REGISTRY[self.architecture]
        # SAELens draws from the global generator, which is put back as the user had it.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.seed)
            return sae_class(config_class(**config))

    def _trainer_config(self, device: torch.device, logs: bool) -> SAETrainerConfig:
        """Return SAELens's schedule, scaled to the length of the run.

        The learning rate warms up over the first 2% of the steps, if there are at least 100, and decays over the last
        20%. A latent counts as dead once it hasn't fired for 5% of the steps, but from 20 to 1,000 of them.
        """
        n_steps = self.n_steps
        return SAETrainerConfig(
            n_steps * self.train_batch_size,
            self.train_batch_size,
            lr=self.lr,
            lr_end=self.lr,
            lr_warm_up_steps=n_steps // 50 if n_steps >= 100 else 0,
            lr_decay_steps=n_steps // 5,
            dead_feature_window=max(20, min(1000, n_steps // 20)),
            device=str(device),
            logger=LoggingConfig(log_to_wandb=logs),
        )


def _require_internals(trainer: SAETrainer) -> None:
    """Refuse a release of SAELens whose trainer lacks something that we use, before a long run fails at its end."""
    for name in _TRAINER_INTERNALS:
        try:
            attrgetter(name)(trainer)
        except AttributeError:
            raise CentroidError(
                f"train_sae doesn't know sae-lens {version('sae-lens')}: its trainer has no {name}. Upgrade lch_lens, "
                'or pip install "sae-lens==6.57.2". Training through SAELens\'s runner, with CentroidModel, '
                "needs neither."
            ) from None


def finished_sae(trainer: SAETrainer, rows: Float[Tensor, "row d_in"]) -> SAE:
    """Return a trainer's SAE in its form for inference, with the scaling folded in, so that it takes unscaled rows.

    `rows` are some of those that it was trained on.
    """
    trainer.sae.fold_activation_norm_scaling_factor(trainer.activation_scaler.scaling_factor)
    trainer.set_final_sae_metadata()
    sae = for_inference(trainer.sae)
    if not all(weight.isfinite().all() for weight in sae.parameters()):
        raise CentroidError("Training diverged: the SAE's weights aren't finite. Lower lr.")
    if hasattr(trainer.sae, "topk_threshold"):
        _set_threshold(sae, rows, trainer.sae.cfg.k)
    return sae.eval()


@torch.no_grad()
def _set_threshold(sae: SAE, rows: Float[Tensor, "row d_in"], k: float) -> None:
    """Give a BatchTopK SAE, in its form for inference, the threshold at which `k` latents fire on an average row.

    SAELens's own is a slow moving average from zero, which lags far behind after a short run.
    """
    chosen = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0), device="cpu")[:_THRESHOLD_ROWS]
    n_firings = round(k * len(chosen))
    sae.threshold.zero_()
    largest = sae.threshold.new_zeros(0)
    for block in chosen.split(_THRESHOLD_ROWS_AT_ONCE):
        values = torch.cat([largest, sae.encode(rows[block].to(sae.W_dec)).flatten()])
        largest = values.topk(min(n_firings + 1, len(values))).values
    sae.threshold.fill_(largest[-1])
