"""`train_sae`."""

from __future__ import annotations

import copy
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import filterfalse
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from sae_lens import SAE, SAETrainer
from torch import Tensor, nn

from lch_lens.calls import public, warn
from lch_lens.data.batching import BATCH_SIZE, Preprocessor
from lch_lens.data.distributed import Processes, joined
from lch_lens.data.example import Source
from lch_lens.data.locking import locked, read_only
from lch_lens.data.packing import is_empty, packed, pieces_of
from lch_lens.data.rows import RowMaker, Rows, Tokens
from lch_lens.data.sources import open_data
from lch_lens.engine.batch import described_arguments
from lch_lens.engine.centroids.readout import Readout, described
from lch_lens.engine.modes import differentiating
from lch_lens.engine.positions import EndPos, plain
from lch_lens.errors import CentroidError, DataError, SpanError, check_count
from lch_lens.identity.behaviour import changed_by_hooks
from lch_lens.identity.same_model import model_entry
from lch_lens.latents.metadata import OWN, RowMetadata
from lch_lens.models import Anatomy, anatomy_of
from lch_lens.models.pretrained.tokens import bos_of
from lch_lens.sae.codes import Coder
from lch_lens.sae.decoder import MOST_LATENTS, fit_to, load
from lch_lens.sae.row_stream import ModelRows, RowSource, RowStream, StoreRows, Witness
from lch_lens.sae.training.run_folder import RunFolder, RunModel
from lch_lens.sae.training.trainer import Plan, finished
from lch_lens.spans import Span
from lch_lens.store import CentroidStore
from lch_lens.store.matching import as_store, require_made_as

CHECKPOINT_SECONDS = 15
"""Between checkpoints, unless writing them would then take more than a thirtieth of the time."""
_REPORT_ROWS = 2**15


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
        model: The model, or None if `data` is a store.
        data: As in `extract`, or a store. A text beyond the context is split, and an empty one is skipped and counted.
        span: The span whose centroids are learned. It may be left out if `data` is a store of one span.
        d_sae: Latents. Left out: eight for each dimension.
        k: Latents that fire on a row. Left out: 32, or half the dimension if that is less.
        training_tokens: Rows to train on. The data is reused if it has fewer.
        out: The folder for the SAE, and for checkpoints until then.
        activations: Also train an SAE on the span's outputs, from the same passes, into `out`/activations.
        tokens: Which get a row, as in `extract`. Left out: all but padding and BOS.
        readout: The `v` of `Jᵀv`: a tensor that broadcasts to the span's end, or a function from that end to one number
            for each example. Left out: all ones.
        end_pos: The end positions that are summed, or "own" for each position's own. Left out: all but padding.
        architecture: Any that SAELens can train.
        sae_options: Other fields of that architecture's config.
        lr: The learning rate.
        train_batch_size: Rows in a step. Left out: a two-thousandth of the run, from 64 to 4,096.
        buffer_size: Rows that are held and shuffled together.
        held_out: The share of examples, up to 4,096 of them, that is kept for the closing report.
        seed: Seeds all that is random. The global generator is left alone.
        device: The SAE's. Left out: the model's.
        wandb_project: Log to this project.
        batch_size: Examples in a forward pass. Left out: 16.
        processor: The tokenizer or image processor, if not the model's own.
        max_tokens: Cut texts to this length. Left out: a long text is split.
        pack: Put the texts end to end, in contexts of this many tokens.
        overwrite: Replace a run that is already in `out`, unless it is this very run and unfinished.
        progress: Whether to show a progress bar.
        distributed: Under `torchrun`, share the model's passes. Every process makes this call, and gets the one SAE.
        **model_kwargs: `prepend_bos`, and other arguments of the model's forward pass.

    Returns:
        The centroid SAE. `cfg.metadata.lch_lens` holds what it was trained on, and the held-out report. That of a plain
        or gated MLP also has a decoder to the MLP's output, as from `sae.fit_decoder`.

    Example:
        >>> sae = lch.train_sae(model, "texts.txt", lch.Span.mlp(6), d_sae=64, k=4, training_tokens=10_000)
    """
    for name, value in {"training_tokens": training_tokens, "buffer_size": buffer_size}.items():
        check_count(name, value)
    check_count("batch_size", 1 if batch_size is None else batch_size)
    if not 0 <= held_out < 1:
        raise CentroidError(f"held_out is a share of the examples, from 0 to below 1, not {held_out!r}.")
    if activations and out is None:
        raise CentroidError("activations=True writes a second SAE, into out/activations. Name a folder with out=.")
    if train_batch_size is None:
        train_batch_size = 2 ** min(12, max(6, int(training_tokens // 2000).bit_length() - 1))
    plan = Plan(architecture, d_sae, k, training_tokens, train_batch_size, lr, seed, dict(sae_options or {}))

    anatomy = None if model is None else anatomy_of(model)
    if (store := as_store(data)) is not None:
        asked = {"tokens": tokens, "readout": readout, "end_pos": end_pos, "max_tokens": max_tokens, "pack": pack}
        require_made_as(store, model, asked | model_kwargs)
        supply = _from_store(store, span, activations, held_out, seed)
    elif anatomy is None or not isinstance(span, Span):
        raise SpanError("Without a store, training needs a model and one Span, such as Span.mlp(6) (--span mlp:6).")
    else:
        preprocessor = Preprocessor(anatomy, processor, max_tokens, model_kwargs)
        maker = RowMaker(anatomy, span, tokens or "all", readout, end_pos, activations)
        source = open_data(data, allow_empty=True)
        supply = _from_model(preprocessor, maker, source, pack, batch_size or BATCH_SIZE, held_out, seed)
    records = [supply.record] + [replace(supply.record, kind="activations")] * bool(activations)
    if anatomy is not None and supply.like is not None:
        records = [record.probed(anatomy, supply.like, readout) for record in records]

    described_rows = {name: supply.record.to_dict()[name] for name in ("span", "readout", "end_pos", "tokens")}
    settings = {"data": supply.data, **described_rows, **asdict(plan)}
    settings |= {"activations": activations, "buffer_size": buffer_size, "held_out": held_out, "max_tokens": max_tokens}
    settings |= {"pack": pack, "examples": supply.examples() if out is not None else None}
    settings |= {"model_kwargs": described_arguments(model_kwargs) if store is None else {}}
    device = torch.device(device or ("cpu" if anatomy is None else anatomy.like.device))
    with joined(distributed) as processes, ExitStack() as stack:
        is_first, rows = not processes.rank, supply.row_source
        if isinstance(rows, ModelRows):
            rows.processes = processes
        folder, can_write = None, True
        if out is not None:
            path, witness = Path(out).expanduser(), Witness(rows) if isinstance(rows, ModelRows) else None
            run_model = RunModel(supply.identity, anatomy if store is None else None)
            can_write = stack.enter_context(locked(path, processes))
            folder = processes.first(partial(RunFolder, path, settings, run_model, witness, overwrite=overwrite))
        if folder is not None and not (can_write or folder.is_finished):
            raise read_only(folder.path)
        if folder is not None and folder.is_finished:
            sae = load(folder.path, device)
            if anatomy is not None:
                RowMetadata.of(sae).require_model(anatomy, readout if callable(readout) else None)
            return sae

        with differentiating():
            size = min(buffer_size, training_tokens)
            stream = RowStream(rows, None if folder is None else folder.place, size, train_batch_size, seed)
            allowed = 1e-3 if stream.buffer[0].itemsize >= 4 else 5e-2
            if (
                folder is not None
                and folder.state
                and not processes.first(partial(folder.had_these_rows, _check(stream), allowed))
            ):
                folder.state, stream = None, RowStream(rows, None, size, train_batch_size, seed)
            trainers = [plan.trainer(part, device, logs=wandb_project is not None) for part in stream.buffer]
            if folder is not None and folder.state is not None:
                processes.together(partial(folder.restore, trainers))
            _fit(
                trainers, stream, plan.steps, *((folder, wandb_project, progress) if is_first else (None, None, False))
            )
            saes = [finished(trainer) for trainer in trainers]
        for sae in saes if processes.world > 1 else []:  # GPUs may round differently, and one SAE is to come out.
            sae.load_state_dict(processes.first(partial(_weights_of, sae)))
        reports, n_empty = _reports(saes, rows.held_out()), len(getattr(rows, "empty", ()))
        if (with_outputs := supply.with_outputs()) is not None and saes[0].cfg.d_sae <= MOST_LATENTS:
            fit_to(saes[0], (own for own, _ in with_outputs.training(0)))
        for sae, record, report in zip(saes, records, reports, strict=True):
            sae.cfg.metadata.model_name = supply.identity["name"]
            sae.cfg.metadata.prepend_bos = _has_bos(supply, anatomy)
            sae.cfg.metadata.hook_name = _hook_name(anatomy, record)
            sae.cfg.metadata.lch_lens = record.to_dict() | {
                "training": settings,
                "held_out": report,
                "n_empty": n_empty,
            }
        if folder is not None:
            processes.first(partial(folder.finish, saes))
    if is_first and n_empty:
        warn(f"{n_empty:,} empty examples were skipped.")
    if is_first and progress and all(reports):
        table = pd.DataFrame(reports, index=[record.kind for record in records])
        print(f"On held-out examples:\n{table.to_string(float_format='{:.3f}'.format)}", file=sys.stderr)
    return saes[0]


def _has_bos(supply: _Supply, anatomy: Anatomy | None) -> bool | None:
    """Return whether the texts began with BOS, where the first token is known."""
    bos = supply.identity.get("bos_token_id") if anatomy is None else bos_of(anatomy.model)
    is_known = supply.like is not None and supply.like.ndim == 1 and not supply.like.is_floating_point()
    is_known &= isinstance(supply.row_source, ModelRows) or supply.record.tokens == "all"
    return bool(supply.like[0] == bos) if supply.like is not None and is_known and bos is not None else None


def _weights_of(sae: SAE) -> dict[str, Tensor]:
    return {name: weight.cpu() for name, weight in sae.state_dict().items()}


@dataclass(frozen=True)
class _Supply:
    """Where the rows come from."""

    row_source: RowSource
    record: RowMetadata
    identity: Mapping[str, Any]
    data: Any
    """What changes with the data."""
    like: Tensor | None
    """One input of the model, if any is known."""
    examples: Callable[[], Any]
    """Returns what changes with the examples themselves, or with a store's rows."""
    with_outputs: Callable[[], RowSource | None]
    """Returns the same rows beside their MLP's outputs, if those can be had."""


def _from_store(store: CentroidStore, span: Span | None, activations: bool, held_out: float, seed: int) -> _Supply:
    span, made, identity = store.spans[store._number(span)], store.metadata["settings"], store._manifest.model
    record = RowMetadata(span, "centroids", made["readout"], made["end_pos"], made["tokens"], identity)
    like = store.token_ids if store.token_ids[0] >= 0 else None
    return _Supply(
        StoreRows(store, span, activations, held_out, seed),
        record,
        identity,
        store._digest,
        like,
        lambda: [store.metadata["settings"], store._manifest.sample],
        lambda: StoreRows(store, span, True, held_out, seed) if made["activations"] and span._kind == "mlp" else None,
    )


def _from_model(
    preprocessor: Preprocessor,
    maker: RowMaker,
    documents: Source,
    pack: int | None,
    batch_size: int,
    held_out: float,
    seed: int,
) -> _Supply:
    source = documents if pack is None else packed(documents, preprocessor, pack)
    if source.once:
        raise DataError("Training reads the data again, and an iterator can be read once. Pass a list or a dataset.")
    if (first := next(filterfalse(is_empty, source.read()), None)) is None:
        raise DataError("The data is empty. Pass at least one text, image or example.")
    batch = preprocessor.batch(pieces_of(first, preprocessor)[:1])
    identity = model_entry(preprocessor.anatomy, batch.input[0], changed_by_hooks(preprocessor.anatomy, batch))
    record = RowMetadata(
        maker.spans[0], "centroids", described(maker.readout), plain(maker.end_pos), maker.tokens, identity
    )
    row_source = ModelRows(preprocessor, maker, source, batch_size, held_out, seed)
    return _Supply(
        row_source,
        record,
        identity,
        [source.length, source.identity()],
        batch.input[0],
        lambda: [documents.length, documents.fingerprint()],
        partial(_with_outputs, row_source),
    )


def _with_outputs(rows: ModelRows) -> ModelRows | None:
    mlp = rows.preprocessor.anatomy.locate(rows.maker.spans[0]).mlp
    if mlp is None or mlp.hidden is None or callable(rows.maker.readout):
        return None
    rows = copy.copy(rows)
    rows.maker = copy.copy(rows.maker)
    rows.maker.activations = True
    return rows


def _check(stream: RowStream) -> float:
    return float(stream.buffer[0].norm(dim=1, dtype=torch.promote_types(stream.buffer[0].dtype, torch.float32)).std())


def _fit(
    trainers: Sequence[SAETrainer],
    stream: RowStream,
    steps: int,
    folder: RunFolder | None,
    wandb_project: str | None,
    progress: bool,
) -> None:
    """Step the trainers in turn, as SAELens's own `MultiSAETrainer` does."""
    first, due = trainers[0].n_training_steps, time.monotonic() + CHECKPOINT_SECONDS
    with ExitStack() as stack:
        bar = stack.enter_context(Processes().bar(steps, "Train", shown=progress, initial=first, unit=" steps"))
        if wandb_project is not None:
            import wandb

            logger = stack.enter_context(wandb.init(project=wandb_project))
        for step in range(first, steps):
            for trainer, rows, kind in zip(trainers, next(stream), ("centroids", "activations"), strict=False):
                trainer.maybe_reset_sparsity()
                output = trainer.step(rows.float())
                if wandb_project is not None and (step + 1) % trainer.cfg.logger.wandb_log_frequency == 0:
                    values = trainer.build_train_step_log_dict(output, trainer.n_training_samples)
                    logger.log({f"{kind}/{name}": value for name, value in values.items()}, step=step)
                trainer.n_training_steps += 1
            bar.update()
            if folder is not None and (now := time.monotonic()) >= due:
                folder.save(trainers, stream.place, _check(stream))
                due = time.monotonic() + (CHECKPOINT_SECONDS and max(CHECKPOINT_SECONDS, 30 * (time.monotonic() - now)))


def _reports(saes: Sequence[SAE], held_out: Iterator[Rows]) -> list[dict[str, float] | None]:
    coders, count = [Coder(sae) for sae in saes], 0
    for rows in held_out:
        for coder, tensor in zip(coders, (*rows.centroids, *rows.activations), strict=True):
            coder.add(tensor, rows)
        if (count := count + len(rows.example)) >= _REPORT_ROWS:
            break
    return [coder.codes().report() if count > 1 else None for coder in coders]


def _hook_name(anatomy: Anatomy | None, record: RowMetadata) -> str:
    """Only an activation SAE gets the name of a real hook, by which `add_sae` splices it in."""
    if record.kind == "centroids":
        return record.span.name + OWN * (record.end_pos == "own")
    end = None if anatomy is None else anatomy.locate(record.span).end.name
    is_hook = anatomy is not None and end in getattr(anatomy.model, "hook_dict", {})
    return end if end and is_hook else record.span.name.replace("hook_centroid", "span_output")
