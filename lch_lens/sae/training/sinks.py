"""Choosing which tokens a new SAE is to cover, from a sample of its rows.

A text's first token and BOS are always left out. Some models also make sinks of later tokens, which no rule on the
text alone would find. Those show in the sample as a few rows that are far from the rest, all in one direction, and that
hold a good share of the variance. Only then does the SAE get a limit on its rows' distance from their centre.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from lch_lens.data.rows import Rows, Tokens
from lch_lens.latents.coverage import Coverage, SinkLimit, deviations_from

_SAMPLE_ROWS = 2**12
_LEAST_ROWS = 32
_RADIUS_IN_USUAL_DISTANCES = 4
"""The usual distance is the upper quartile. Pythia's and GPT-2's other tokens mostly stay within three times it."""
_LEAST_SHARE_OF_VARIANCE = 0.1
_LEAST_ALIGNMENT = 0.8
"""The length that the mean of the far rows' directions must have. Rare tokens that are merely large point anywhere."""


def choose_coverage(batches: Iterable[Rows], tokens: Tokens, bos: int | None, most_rows: int) -> Coverage:
    """Return the coverage of an SAE that is to be trained on rows like these. Only the first few thousand are read."""
    parts = []
    for rows in batches:
        parts.append(rows.to("cpu"))
        if sum(len(part.example) for part in parts) >= min(_SAMPLE_ROWS, most_rows):
            break
    if not any(len(part.example) for part in parts):
        return Coverage()
    sample = Rows.concatenate(parts)
    if tokens == "cls":
        return Coverage(positions=(0, 1))
    if tokens == "patches":
        return Coverage(positions=(int(sample.position.min()), None))
    is_text = bool(sample.token[0] >= 0)
    if not is_text:
        return Coverage()
    coverage = Coverage(positions=(1, None), excluded_tokens=() if bos is None else (bos,))
    return _with_sink_limits(coverage, sample) if tokens == "all" else coverage


def _with_sink_limits(coverage: Coverage, sample: Rows) -> Coverage:
    """Return a coverage that also leaves out the sample's sinks.

    The span's outputs are judged first, so that a centroid SAE and an activation SAE cover the same tokens. The
    centroids get a limit only if sinks still swamp them after that.
    """
    for kind in ("activations", "centroids"):
        tensors = getattr(coverage.select(sample), kind)
        limit = sink_limit(tensors[0]) if tensors else None
        if limit is not None:
            coverage = replace(coverage, sink_limits={**coverage.sink_limits, kind: limit})
    return coverage


def sink_limit(rows: Float[Tensor, "row d"]) -> SinkLimit | None:
    """Return a limit that leaves out the sinks among some rows, or None if no sinks swamp them."""
    if len(rows) < _LEAST_ROWS:
        return None
    centre = rows.float().median(dim=0).values
    deviations = deviations_from(centre, rows)
    distances = deviations.norm(dim=-1)
    radius = _RADIUS_IN_USUAL_DISTANCES * float(torch.quantile(distances, 0.75))
    is_far = distances > radius
    if radius == 0 or distances[is_far].square().sum() <= _LEAST_SHARE_OF_VARIANCE * distances.square().sum():
        return None
    if functional.normalize(deviations[is_far]).mean(dim=0).norm() < _LEAST_ALIGNMENT:
        return None
    return SinkLimit([float(f"{entry:.5g}") for entry in centre.tolist()], float(f"{radius:.5g}"))
