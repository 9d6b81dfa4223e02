"""The training loop: from a source of rows, and perhaps a checkpoint, to finished SAEs.

There is one trainer for each kind of row: centroids, and perhaps activations. Each step gives every trainer its kind of
the same batch, as SAELens's own `MultiSAETrainer` does. In a job of several processes, all of them take every step,
since all must take part in making the rows. Only the first writes checkpoints, logs and draws a progress bar.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import torch
from sae_lens import SAE, SAETrainer
from torch import Tensor

from lch_lens.data.distributed import Processes
from lch_lens.engine.modes import gradients_enabled
from lch_lens.sae.training.row_stream import RowsByKind, RowStream, StreamPlace
from lch_lens.sae.training.run_folder import RunFolder
from lch_lens.sae.training.trainer import Plan, finished_sae
from lch_lens.sae.training.training_data import TrainingData

if TYPE_CHECKING:
    import wandb

CHECKPOINT_SECONDS = 15
"""The least time between two checkpoints."""
TRAINING_PER_WRITING = 30
"""The time between two checkpoints is also at least this many times as long as writing one took."""


@dataclass(frozen=True, kw_only=True)
class TrainingLoop:
    """Trains a run's SAEs to its last step."""

    plan: Plan
    """What to train, and for how long."""
    data: TrainingData
    """What to train on. The loop sets the `coverage` of its rows."""
    buffer_size: int
    """How many rows are held and shuffled together."""
    device: torch.device
    """Where the SAEs are trained."""
    folder: RunFolder | None
    """Where checkpoints are read and written, if anywhere."""
    processes: Processes
    """The job's processes, each of which runs this loop."""
    wandb_project: str | None
    """The Weights & Biases project to log to, if any."""
    progress: bool
    """Whether to show a progress bar."""

    def train(self) -> list[SAE]:
        """Return the finished centroid SAE, followed by the activation SAE if the rows have activations."""
        with gradients_enabled():  # The caller may have switched gradients off.
            stream = self._open_stream()
            logs = self.wandb_project is not None
            trainers = [self.plan.make_trainer(rows, self.device, logs=logs) for rows in stream.buffer]
            if self.folder is not None and self.folder.checkpoint is not None:
                self.processes.run_in_all(partial(self.folder.restore_trainers, trainers))
            self._take_remaining_steps(trainers, stream)
            saes = [finished_sae(trainer, rows) for trainer, rows in zip(trainers, stream.buffer, strict=True)]
        if self.processes.world > 1:
            # GPUs may round differently, and every process is to return the same SAE.
            for sae in saes:
                sae.load_state_dict(self.processes.run_in_first(partial(_weights_on_cpu, sae)))
        return saes

    def _open_stream(self) -> RowStream:
        """Return the stream of batches, at the checkpoint's place if there is a checkpoint, and else at its start.

        A checkpoint that turns out to be of other rows is refused, or with `overwrite` is forgotten.
        """
        buffer_size = min(self.buffer_size, self.plan.training_tokens)
        stream_at = partial(
            RowStream,
            self.data.rows,
            buffer_size=buffer_size,
            batch_size=self.plan.train_batch_size,
            seed=self.plan.seed,
        )
        folder = self.folder
        if folder is not None and folder.checkpoint is not None:
            self.data.rows.coverage = folder.checkpoint_coverage() or self.data.coverage_before_version_3()
            stream = stream_at(folder.checkpoint_place())
            if self.processes.run_in_first(partial(folder.checkpoint_matches, stream)):
                return stream
            folder.checkpoint = None
        self.data.rows.coverage = self.data.new_coverage(self.plan.training_tokens)
        return stream_at(StreamPlace())

    def _take_remaining_steps(self, trainers: Sequence[SAETrainer], stream: RowStream) -> None:
        """Step the trainers from where they stand to the plan's last step, with a checkpoint from time to time."""
        is_first_process = self.processes.rank == 0
        first_step = trainers[0].n_training_steps
        checkpoint_due = time.monotonic() + CHECKPOINT_SECONDS
        bar = self.processes.bar(self.plan.n_steps, "Train", shown=self.progress, initial=first_step, unit=" steps")
        with bar, ExitStack() as stack:
            wandb_run = None
            if is_first_process and self.wandb_project is not None:
                import wandb

                wandb_run = stack.enter_context(wandb.init(project=self.wandb_project))
            for step in range(first_step, self.plan.n_steps):
                _take_step(trainers, next(stream), step, wandb_run)
                bar.update()
                if is_first_process and self.folder is not None and time.monotonic() >= checkpoint_due:
                    checkpoint_due = _save_and_schedule_next(self.folder, trainers, stream)


def _take_step(trainers: Sequence[SAETrainer], batch: RowsByKind, step: int, wandb_run: wandb.Run | None) -> None:
    """Train each SAE for one step, on the batch's centroids or activations, with the bookkeeping of SAELens's `fit`."""
    for trainer, rows, kind in zip(trainers, batch, ("centroids", "activations"), strict=False):
        trainer.maybe_reset_sparsity()
        output = trainer.step(rows.float())
        if wandb_run is not None and (step + 1) % trainer.cfg.logger.wandb_log_frequency == 0:
            metrics = trainer.build_train_step_log_dict(output, trainer.n_training_samples)
            wandb_run.log({f"{kind}/{name}": value for name, value in metrics.items()}, step=step)
        trainer.n_training_steps += 1


def _save_and_schedule_next(folder: RunFolder, trainers: Sequence[SAETrainer], stream: RowStream) -> float:
    """Write a checkpoint, and return the `time.monotonic()` at which the next is due. A slow disk gets fewer."""
    start = time.monotonic()
    folder.save_checkpoint(trainers, stream)
    end = time.monotonic()
    return end + max(CHECKPOINT_SECONDS, TRAINING_PER_WRITING * (end - start))


def _weights_on_cpu(sae: SAE) -> dict[str, Tensor]:
    """Return an SAE's state on the CPU, in which form it can be sent to a process that has another GPU."""
    return {name: weight.cpu() for name, weight in sae.state_dict().items()}
