"""The report on held-out examples that ends a training run.

A centroid SAE and an activation SAE reconstruct different things, so their own explained variances can't be compared.
Both can stand in for the span's output, the first through its decoder, so the report is of that output. The held-out
rows give the explained variance and the sparsity. The KL and the losses come from splicing each SAE into the model.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import pandas as pd
from sae_lens import SAE

from lch_lens.circuits.interventions.retained_text import why_unmeasurable
from lch_lens.data.example import Example
from lch_lens.data.packing import split_document
from lch_lens.errors import CentroidError, is_out_of_memory
from lch_lens.latents.splice import Splice
from lch_lens.sae.code_collector import CodeCollector
from lch_lens.sae.evaluating.sae_evaluation import evaluate_splice
from lch_lens.sae.evaluating.sae_report import FIGURE_STYLES
from lch_lens.sae.training.row_sources import ModelRows, RowSource
from lch_lens.sae.training.training_data import TrainingData

Report = dict[str, Any]

_REPORT_ROWS = 2**15
"""The report reads held-out rows until it has at least this many."""
_TRAINED_PER_SPLICED_TOKEN = 16
_LEAST_SPLICED_TOKENS = 2**10
"""Splicing takes four whole passes. So it gets a share of the run's tokens, from this many up to `_REPORT_ROWS`."""
_TOKENS_PER_OTHER_EXAMPLE = 16
"""What an example that isn't text, such as an image, counts as."""
_SPLICED_FIGURES = ("kl", "loss_recovered", "loss_recovered_zero")


def held_out_reports(saes: Sequence[SAE], data: TrainingData) -> list[Report | None]:
    """Return the report of a run's centroid SAE, and of any activation SAE. Their metadata must be filled in.

    A report is None with under two rows, which have no variance.
    """
    reports = _reports_on_rows(saes, data)
    if not reports:
        return [None for _ in saes]
    return [report | _spliced_figures(sae, data.rows) for sae, report in zip(saes, reports, strict=True)]


def _reports_on_rows(saes: Sequence[SAE], data: TrainingData) -> list[Report]:
    """Return each SAE's `Codes.report` on the held-out rows, and the `target` whose variance it explains."""
    centroid_sae, *activation_saes = saes
    rows_with_outputs = data.rows_with_mlp_outputs() if hasattr(centroid_sae, "W_out") else None
    of_centroids = CodeCollector(centroid_sae)
    through_decoder = None if rows_with_outputs is None else CodeCollector(centroid_sae, decodes_to_output=True)
    of_activations = [CodeCollector(sae) for sae in activation_saes]
    n_rows = 0
    for rows in (rows_with_outputs or data.rows).held_out():
        of_centroids.add(rows.centroids[0], rows)
        if through_decoder is not None:
            through_decoder.add(rows.centroids[0], rows, targets=rows.activations[0])
        for collector in of_activations:
            collector.add(rows.activations[0], rows)
        n_rows += len(rows.example)
        if n_rows >= _REPORT_ROWS:
            break
    if n_rows < 2:
        return []

    report: Report = {**of_centroids.to_codes().report(), "target": "centroids"}
    report["centroid_explained_variance"] = report["explained_variance"]
    if through_decoder is not None:
        report |= {"explained_variance": through_decoder.to_codes().explained_variance, "target": "output"}
    return [report, *({**collector.to_codes().report(), "target": "output"} for collector in of_activations)]


def _spliced_figures(sae: SAE, source: RowSource) -> Report:
    """Return the KL and the losses recovered on the first held-out examples. Any that can't be had is None."""
    missing: Report = dict.fromkeys(_SPLICED_FIGURES) | {"intervals": {}, "spliced_tokens": 0}
    reason = _why_not_spliced(sae, source)
    if reason is not None:
        return missing | {"reason": f"There is no KL or loss: {reason}."}
    assert isinstance(source, ModelRows)
    share_of_run = sae.cfg.metadata.lch_lens["training"]["training_tokens"] // _TRAINED_PER_SPLICED_TOKEN
    read = partial(_first_pieces, source, min(max(share_of_run, _LEAST_SPLICED_TOKENS), _REPORT_ROWS))
    try:
        splice = Splice(sae, source.preprocessor.anatomy)
        evaluation = evaluate_splice(splice, source.preprocessor, read, batch_size=source.users_batch_size)
    except CentroidError as error:
        if is_out_of_memory(error):
            raise
        return missing | {"reason": f"There is no KL or loss: the SAE can't be spliced in. {error}"}
    figures = {figure: getattr(evaluation, figure) for figure in _SPLICED_FIGURES}
    # JSON has no infinity and no NaN.
    intervals = {
        figure: list(interval)
        for figure, interval in evaluation.intervals.items()
        if figure in figures and all(map(math.isfinite, interval))
    }
    return figures | {"intervals": intervals, "spliced_tokens": evaluation.n_tokens, "reason": evaluation.reason}


def _why_not_spliced(sae: SAE, source: RowSource) -> str | None:
    """Return a clause that says why splicing an SAE in would give no figure, if that is known without a pass."""
    if not isinstance(source, ModelRows):
        return "a store has no inputs to run the model on, so call lch.sae.evaluate on some"
    if sae.cfg.metadata.lch_lens["kind"] == "centroids" and not hasattr(sae, "W_out"):
        return "these centroids have no decoder to the span's output"
    return why_unmeasurable(source.preprocessor.anatomy)


def _first_pieces(source: ModelRows, n_tokens: int) -> Iterator[Example]:
    """Yield the held-out examples, split to fit the model's context, until they have given `n_tokens` tokens."""
    for example in source.held_out_examples():
        for piece in split_document(example, source.preprocessor):
            yield piece
            n_tokens -= _TOKENS_PER_OTHER_EXAMPLE if piece.tokens is None else len(piece.tokens)
            if n_tokens <= 0:
                return


def format_reports(reports: Mapping[str, Report]) -> str:
    """Return a table with a column for each kind of SAE. The figures in one row are of one target."""
    table = pd.DataFrame({kind: _printed_figures(report) for kind, report in reports.items()})
    reasons = dict.fromkeys(report["reason"] for report in reports.values() if report["reason"])
    n_rows = next(iter(reports.values()))["rows"]
    return "\n".join([f"On {n_rows:,} held-out rows, with 95% intervals:", table.fillna("").to_string(), *reasons])


def _printed_figures(report: Report) -> dict[str, str]:
    """Return the figures of one report as text, by their names. Those that couldn't be had are left out."""

    def with_interval(figure: str, number_format: str) -> str:
        text = f"{report[figure]:{number_format}}"
        if figure not in report["intervals"]:
            return f"{text} (unreliable)"
        low, high = report["intervals"][figure]
        return f"{text} ({low:{number_format}} to {high:{number_format}})"

    printed = {
        FIGURE_STYLES[figure].name: with_interval(figure, FIGURE_STYLES[figure].number_format)
        for figure in _SPLICED_FIGURES
        if report[figure] is not None
    }
    printed[f"explained variance of the {report['target']}"] = f"{report['explained_variance']:.3f}"
    printed["L0"] = f"{report['l0']:.1f}"
    printed["dead latents"] = f"{report['dead']:,} of {report['latents']:,}"
    printed["dense latents"] = f"{report['dense']:,}"
    return printed
