"""`train_sae`: a whole training run, from its arguments to the saved SAE.

The rows come from a model or from a store (`training_data.py`). With `out`, the folder is locked and compared with this
call (`run_folder.py`): a finished run is only loaded, an unfinished one is resumed, and another run is refused. Then
the SAEs are trained (`training_loop.py`) and written. The decoder and the report come last (`finishing.py`).
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from sae_lens import SAE
from torch import nn

from lch_lens.calls import public, warn
from lch_lens.data.batching import Preprocessor
from lch_lens.data.distributed import Processes, join_processes
from lch_lens.data.locking import lock_folder, read_only_error
from lch_lens.data.rows import RowMaker, Tokens
from lch_lens.data.sources import open_data
from lch_lens.engine.batch import describe_arguments
from lch_lens.engine.centroids.readout import Readout
from lch_lens.engine.positions import EndPos
from lch_lens.errors import CentroidError, SpanError, check_count
from lch_lens.latents.coverage import coverage_of
from lch_lens.latents.metadata import RowMetadata
from lch_lens.models import Anatomy, anatomy_of
from lch_lens.sae.training.finishing import complete_saes, describe_saes, print_summary
from lch_lens.sae.training.run_folder import RunFolder, resumed_template_day
from lch_lens.sae.training.trainer import Plan, default_train_batch_size
from lch_lens.sae.training.training_data import DataFromModel, DataFromStore, TrainingData
from lch_lens.sae.training.training_loop import TrainingLoop
from lch_lens.spans import Span
from lch_lens.store.matching import as_store, require_made_with


@public
def train_sae(
    model: nn.Module | None,
    data: Any,
    span: Span | None = None,
    *,
    d_sae: int | None = None,
    k: int | None = None,
    training_tokens: int = 2_000_000,
    out: str | os.PathLike[str] | None = None,
    activations: bool = False,
    tokens: Tokens | None = None,
    readout: Readout = None,
    end_pos: EndPos = None,
    architecture: str = "topk",
    sae_options: Mapping[str, Any] | None = None,
    lr: float = 2e-3,
    train_batch_size: int | None = None,
    buffer_size: int = 2**17,
    held_out: float = 0.05,
    seed: int = 0,
    device: torch.device | str | None = None,
    wandb_project: str | None = None,
    batch_size: int | None = None,
    processor: Any = None,
    max_tokens: int | None = None,
    pack: int | None = None,
    overwrite: bool = False,
    progress: bool = True,
    distributed: bool = False,
    **model_kwargs: Any,
) -> SAE:
    """Train a SAELens SAE on a span's centroids, or finish the run that the same call began in `out`.

    Args:
        model: The model. It may be None if `data` is a store.
        data: Anything that `extract` takes, or a store. A text beyond the model's context is split, and an empty one is
            skipped and counted.
        span: The span whose centroids are learned. It may be left out if `data` is a store of one span.
        d_sae: The number of latents. Defaults to eight for each dimension.
        k: How many latents fire on a row. Defaults to the least of 32, half the dimension and `d_sae`.
        training_tokens: How many rows to train on. The data is reused if it has fewer.
        out: The folder for the SAE, and for checkpoints until it is finished. The SAE is written before its decoder
            is fitted and its report made, and the same call adds those if they are missing.
        activations: Also train an SAE on the span's outputs, from the same passes, into `out`/activations.
        tokens: Which tokens get a row, as in `extract`. Defaults to all but padding, a text's first token, BOS and
            other sinks.
        readout: The `v` of `Jᵀv`: one vector for every token, or a function from the span's end to one number for each
            example. Defaults to all ones.
        end_pos: The end positions that are summed, or "own" for each token's own centroid. Defaults to all but padding.
        architecture: The name of any kind of SAE that SAELens can train.
        sae_options: Other fields of that architecture's config.
        lr: The learning rate.
        train_batch_size: Rows in a step. Defaults to about a two-thousandth of the run, from 64 to 4,096.
        buffer_size: How many rows are held and shuffled together.
        held_out: The share of examples, up to 4,096 of them, that is kept for the closing report.
        seed: Seeds everything that is random. The global generator is left alone.
        device: Where the SAE is trained. Defaults to the model's device, or without a model to the CPU.
        wandb_project: Log to this Weights & Biases project.
        batch_size: Examples in a forward pass. Defaults to 16, or fewer if they are long or don't fit.
        processor: The tokenizer or image processor. Defaults to the model's.
        max_tokens: Cut texts to this length. By default, a long text is split.
        pack: Put the texts end to end, in contexts of this many tokens.
        overwrite: Replace a run that is already in `out`. An unfinished run of this very call is still resumed.
        progress: Whether to show a progress bar, and print the closing report.
        distributed: Under `torchrun`, share the model's passes. Every process makes this call, and gets the same SAE.
        **model_kwargs: `prepend_bos`, `template_options`, and other arguments of the model's forward pass.

    Returns:
        The centroid SAE. Its `cfg.metadata.lch_lens` holds what it was trained on, and the held-out report. An SAE of a
        plain or gated MLP also has a decoder to the MLP's output, as from `sae.fit_decoder`, unless it was trained
        with a readout function or on a store without activations.

    Example:
        >>> sae = lch.train_sae(model, "texts.txt", lch.Span.mlp(6), d_sae=64, k=4, training_tokens=10_000)
    """
    _check_data_amounts(training_tokens, buffer_size, batch_size, held_out)
    if activations and out is None:
        raise CentroidError("activations=True writes a second SAE, into out/activations. Name a folder with out=.")
    if train_batch_size is None:
        train_batch_size = default_train_batch_size(training_tokens)
    plan = Plan(architecture, d_sae, k, training_tokens, train_batch_size, lr, seed, dict(sae_options or {}))

    anatomy = None if model is None else anatomy_of(model)
    store = as_store(data)
    training_data: TrainingData
    template_settings: dict[str, Any] = {}
    if store is not None:
        asked = {"tokens": tokens, "readout": readout, "end_pos": end_pos, "max_tokens": max_tokens, "pack": pack}
        require_made_with(store, model, asked | model_kwargs)
        training_data = DataFromStore(store, span, held_out, seed, activations=activations)
    elif anatomy is not None and isinstance(span, Span):
        preprocessor = Preprocessor(anatomy, processor, max_tokens, model_kwargs)
        maker = RowMaker(anatomy, span, tokens or "all", readout, end_pos, activations)
        documents = open_data(data, allow_empty=True)
        earlier_day = partial(resumed_template_day, out, overwrite=overwrite)
        template_settings = preprocessor.template_settings(documents, earlier_day)
        training_data = DataFromModel(preprocessor, maker, documents, pack, batch_size, held_out, seed)
    else:
        raise SpanError("Without a store, training needs a model and one Span, such as Span.mlp(6) (--span mlp:6).")
    records = _row_records(training_data, anatomy, readout, activations=activations)

    # Everything that decides the result. Only a call with the same settings may go on with a run.
    settings = {
        **_row_settings(training_data),
        **asdict(plan),
        "activations": activations,
        "buffer_size": buffer_size,
        "held_out": held_out,
        "max_tokens": max_tokens,
        "pack": pack,
        "examples": None if out is None else training_data.examples_digest(),
        "model_kwargs": describe_arguments(model_kwargs) if store is None else {},
        **template_settings,
    }
    device = _training_device(device, anatomy)

    with (
        join_processes(distributed) as processes,
        _locked_folder(out, settings, training_data, processes, overwrite) as folder,
    ):
        training_data.share_passes(processes)
        if folder is not None and folder.is_finished:
            return _finish_saved_run(folder, training_data, device, anatomy, readout, processes, progress=progress)
        saes = TrainingLoop(
            plan=plan,
            data=training_data,
            buffer_size=buffer_size,
            device=device,
            folder=folder,
            processes=processes,
            wandb_project=wandb_project,
            progress=progress,
        ).train()
        describe_saes(saes, records, training_data, anatomy, settings)
        if folder is not None:
            processes.run_in_first(partial(folder.save_saes, *saes))
        with _keeping_trained_sae(folder, processes):
            complete_saes(saes, training_data, anatomy, folder, processes)
    if processes.rank == 0:
        print_summary(saes, progress=progress)
    return saes[0]


@contextmanager
def _keeping_trained_sae(folder: RunFolder | None, processes: Processes) -> Iterator[None]:
    """Guard what follows the training. An error says where the SAE is saved, or if it isn't, becomes a warning."""
    try:
        yield
    except Exception as error:
        if folder is not None:
            warn(f"The trained SAE is saved in {folder.path}. Repeat this call to add its decoder and its report.")
        if folder is not None or processes.world > 1:  # The other processes would wait for this one.
            raise
        warn(f"The SAE is trained, but its decoder or its report failed, and is missing: {error!r:.300}")


def _check_data_amounts(training_tokens: int, buffer_size: int, batch_size: int | None, held_out: float) -> None:
    """Refuse an argument of `train_sae` that says how much data to take, if it is out of range."""
    check_count("training_tokens", training_tokens)
    check_count("buffer_size", buffer_size)
    if batch_size is not None:
        check_count("batch_size", batch_size)
    if not 0 <= held_out < 1:
        raise CentroidError(f"held_out is a share of the examples, from 0 to below 1, not {held_out!r}.")


def _row_records(
    data: TrainingData, anatomy: Anatomy | None, readout: Readout, *, activations: bool
) -> list[RowMetadata]:
    """Return what each SAE will record of its rows: the centroid SAE, and with `activations` the second SAE.

    If the model is at hand, each record also gets the model's rows for a made-up input, to recognise it by later.
    """
    records = [data.record]
    if activations:
        records.append(replace(data.record, kind="activations"))
    if anatomy is None or data.sample_input is None:
        return records
    return [record.with_probe(anatomy, data.sample_input, readout) for record in records]


def _row_settings(data: TrainingData) -> dict[str, Any]:
    """Return the settings that say which rows a run trains on. Only a call with the same ones may resume the run."""
    record = data.record.to_dict()
    return {"data": data.data_digest} | {name: record[name] for name in ("span", "readout", "end_pos", "tokens")}


def _training_device(device: torch.device | str | None, anatomy: Anatomy | None) -> torch.device:
    """Return the device to train on: the one that the user named, or else the model's, or else the CPU."""
    if device:
        return torch.device(device)
    return torch.device("cpu") if anatomy is None else anatomy.activation_template.device


@contextmanager
def _locked_folder(
    out: str | os.PathLike[str] | None,
    settings: Mapping[str, Any],
    data: TrainingData,
    processes: Processes,
    overwrite: bool,
) -> Iterator[RunFolder | None]:
    """Lock the run's folder against other jobs during a `with` block, and give it. Without `out`, give None.

    A folder that can't be written to is refused before any training, unless the run in it is already finished.
    """
    if out is None:
        yield None
        return
    path = Path(out).expanduser()
    with lock_folder(path, processes) as can_write:
        folder = processes.run_in_first(partial(RunFolder, path, settings, data, overwrite=overwrite))
        if not (can_write or folder.is_finished):
            raise read_only_error(path)
        folder.can_write = can_write
        yield folder


def _finish_saved_run(
    folder: RunFolder,
    data: TrainingData,
    device: torch.device,
    anatomy: Anatomy | None,
    readout: Readout,
    processes: Processes,
    *,
    progress: bool,
) -> SAE:
    """Return the SAE that an earlier call trained in a folder, with its decoder and report added if they are missing.

    It is refused if the model no longer gives its rows.
    """
    saes = folder.load_saes(device)
    processes.run_in_all(lambda: None)  # All must have read the folder before the first process adds to it.
    sae = saes[0]
    if anatomy is not None:
        # A readout vector is in the SAE's record, and only a function has to be passed.
        RowMetadata.of(sae).require_model(anatomy, readout if callable(readout) else None)
    record = sae.cfg.metadata.lch_lens
    had_report = "held_out" in record
    data.rows.coverage = coverage_of(sae, None) if record["version"] >= 3 else data.coverage_before_version_3()
    complete_saes(saes, data, anatomy, folder if folder.can_write else None, processes)
    if not had_report and processes.rank == 0:
        print_summary(saes, progress=progress)
    return sae
