"""What follows the last training step: the SAEs' metadata, the second decoder, and the report on held-out rows.

The SAEs are described and saved first. Whatever then fails, they are kept, and the same call completes the rest.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from sae_lens import SAE

from lch_lens.calls import warn
from lch_lens.data.distributed import Processes
from lch_lens.latents.metadata import OWN_CENTROID_SUFFIX, RowMetadata
from lch_lens.models import Anatomy
from lch_lens.models.pretrained.tokens import bos_of
from lch_lens.sae.decoder import fit_decoder_to_rows
from lch_lens.sae.sae_files import save_decoder
from lch_lens.sae.training.held_out_report import format_reports, held_out_reports
from lch_lens.sae.training.run_folder import RunFolder
from lch_lens.sae.training.training_data import TrainingData


def describe_saes(
    saes: Sequence[SAE],
    records: Sequence[RowMetadata],
    data: TrainingData,
    anatomy: Anatomy | None,
    settings: Mapping[str, Any],
) -> None:
    """Fill in trained SAEs' metadata, but for the held-out report. No model is run.

    Args:
        saes: The centroid SAE, and perhaps the activation SAE.
        records: What the rows of each SAE are.
        data: What they were trained on.
        anatomy: The model's anatomy, or None if a store was given without its model.
        settings: The arguments that decided the run's result.
    """
    for sae, record in zip(saes, records, strict=True):
        metadata = sae.cfg.metadata
        metadata.model_name = data.model_entry["name"]
        metadata.prepend_bos = _starts_with_bos(data, anatomy)
        metadata.hook_name = _hook_name(record, anatomy)
        metadata.lch_lens = record.to_dict() | {"training": settings, "n_empty": data.count_empty_examples()}
        coverage = data.rows.coverage
        if record.kind == "activations":  # It is used where no centroid is computed.
            coverage = coverage.without_limits("centroids")
        coverage.write_to(sae)


def complete_saes(
    saes: Sequence[SAE], data: TrainingData, anatomy: Anatomy | None, folder: RunFolder | None, processes: Processes
) -> None:
    """Give described SAEs whichever they lack of the decoder and the report, and add each to the folder, if any."""
    centroid_sae = saes[0]
    rows_with_outputs = None if hasattr(centroid_sae, "W_out") else data.rows_with_mlp_outputs()
    if rows_with_outputs is not None:
        fit_decoder_to_rows(centroid_sae, (chunk.rows for chunk in rows_with_outputs.training(0)))
        if folder is not None:
            processes.run_in_first(partial(save_decoder, centroid_sae, folder.path))

    record = centroid_sae.cfg.metadata.lch_lens
    if "held_out" in record:
        return
    reports = held_out_reports(saes, data)
    n_empty = max(record["n_empty"], data.count_empty_examples())
    additions = [{"held_out": report, "n_empty": n_empty} for report in reports]
    for sae, entries in zip(saes, additions, strict=True):
        sae.cfg.metadata.lch_lens.update(entries)
    if folder is not None:
        processes.run_in_first(partial(folder.add_to_records, additions))


def print_summary(saes: Sequence[SAE], *, progress: bool) -> None:
    """Warn of any empty examples that a run skipped, and with `progress`, print its SAEs' held-out reports."""
    records = [sae.cfg.metadata.lch_lens for sae in saes]
    n_empty = records[0]["n_empty"]
    if n_empty:
        warn(f"{n_empty:,} empty examples were skipped.")
    reports = {record["kind"]: record.get("held_out") for record in records}
    if progress and all(reports.values()):
        print(format_reports(reports), file=sys.stderr)


def _starts_with_bos(data: TrainingData, anatomy: Anatomy | None) -> bool | None:
    """Return whether the training texts began with BOS, or None if unknown, so that later calls tokenise alike."""
    bos = data.model_entry.get("bos_token_id") if anatomy is None else bos_of(anatomy.model)
    first_token = data.first_token()
    if bos is None or first_token is None:
        return None
    return first_token == bos


def _hook_name(record: RowMetadata, anatomy: Anatomy | None) -> str:
    """Return the `hook_name` for an SAE's metadata, at which SAELens's `add_sae` splices the SAE in.

    Only an SAE of activations gets the name of a real hook, and only if the model has one at the span's end. A centroid
    isn't part of the forward pass, so its SAE gets a name that no model has.
    """
    span_name = record.span.name
    if record.kind == "centroids":
        return span_name + OWN_CENTROID_SUFFIX if record.end_pos == "own" else span_name
    if anatomy is not None:
        end_name = anatomy.locate(record.span).end.name
        if end_name and end_name in getattr(anatomy.model, "hook_dict", {}):
            return end_name
    return span_name.replace("hook_centroid", "span_output")
