"""`find_nonlinear_features`: every step for every feature, and a verdict on each."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.metrics import roc_auc_score
from torch import nn

from lch_lens.calls import public, warn
from lch_lens.errors import DataError, check_count
from lch_lens.geometry.arrays import Points, as_labels, as_points, principal_axes
from lch_lens.geometry.basin import basin_scores, decoder_subspace
from lch_lens.geometry.class_mean_steering import Steering, steer
from lch_lens.geometry.gradients import GradientPca, gradient_consistency, gradient_pca
from lch_lens.geometry.landscape import Landscape, score_landscape
from lch_lens.geometry.tail import Logit, Tail
from lch_lens.probes import logistic_probe, metrics
from lch_lens.spans import Span

FEWEST = 20
"""Examples of each class, in each set. With fewer, chance alone can give an AUC near 0.8."""
_COLUMNS = [
    *("linear_auc", "linear_accuracy", "linear_margin_gap", "linear_overlap", "standardised_auc"),
    *("tail_auc", "tail_accuracy", "centroid_auc", "consistency"),
    *("radius_auc", "mahalanobis_auc", "subspace_auc", "quadratic_auc"),
]


@dataclass(frozen=True)
class FeatureReport:
    """The verdicts and their evidence, all on the test set. `plots.write_feature_page` shows it.

    Attributes:
        table: A row for each feature.
        notes: Dead units, zero gradients, singular covariances, and whatever else limits a number.
        projections: The activations in each feature's decoder subspace.
    """

    table: pd.DataFrame
    notes: list[str]
    labels: pd.DataFrame
    projections: Mapping[str, Points]
    steering: Steering
    gradients: GradientPca
    landscape: Landscape | None


@public
def find_nonlinear_features(
    model: nn.Module,
    layer: str | Span,
    input: Any,
    labels: Any,
    test: tuple[Any, Any] | None = None,
    *,
    logits: Mapping[str, Logit] | Sequence[str] | None = None,
    strength: float = 5.0,
    steps: int | None = None,
    grid: int | None = None,
    seed: int = 0,
    progress: bool = True,
    **options: Any,
) -> FeatureReport:
    """Say of each labelled feature whether a layer holds it linearly, nonlinearly or not at all, and why.

    Args:
        model: A bridge, a `HookedTransformer`, a `HookedViT`, or any torch module.
        layer: A hook name, or the path of the module whose input is meant; or a `Span`, to end before the output.
        input: What the model takes, a list of prompts or images, a dataset, or the `Path` of a file or folder.
        labels: A table or mapping with a column of two classes for each feature, or a `[rows, features]` array. Without
            `logits`, the columns are in the order of the model's outputs.
        test: Other inputs and their labels. Left out: a random quarter of the examples is held out.
        logits: For each feature's name, a logit's number, a token or a class, or a pair of them for their difference. A
            list of names stands for the outputs in order.
        strength: As in `steer`.
        steps: In each steering curve. Left out: 50 for a model of vectors; else 11, on 32 of the examples.
        grid: The landscape's points a side. Left out: 80 for a model of vectors, and else 24.
        seed: Seeds all that is random. The global generator is left alone.
        progress: Whether to show a progress bar.
        **options: `pos`, `batch_size`, `processor`, `max_tokens` and the model's own arguments, as in `Tail`.

    Returns:
        The report, whose `table` has a verdict and its evidence for each feature.

    Example:
        >>> report = lch.geometry.find_nonlinear_features(net, "1", rows, {"basin": labels})
    """
    check_count("seed", seed, least=0)
    if test is not None and not (isinstance(test, tuple | list) and len(test) == 2):
        raise DataError("test must be a pair: (inputs, labels).")
    if logits is None and isinstance(labels, Mapping | pd.DataFrame):
        logits = list(map(str, labels))
    train = Tail(model, layer, input, logits, **options)
    known = as_labels(labels, len(train), train.names)
    if test is None:
        is_held = torch.from_numpy(np.random.default_rng(seed).permutation(len(train)) < len(train) // 4)
        train, held = train._subset(~is_held), train._subset(is_held)
        known, truths = (known[side.numpy()].reset_index(drop=True) for side in (~is_held, is_held))
    else:
        held = Tail(model, layer, test[0], logits, **options)
        truths = as_labels(test[1], len(held), held.names)
    for where, each in (("training", known), ("test", truths)):
        if (fewest := np.minimum(each.sum(), (~each).sum())).min() < FEWEST:
            raise DataError(
                f"One class of {fewest.idxmin()!r} has {fewest.min()} examples in the {where} set, too few to tell it "
                f"from chance. Give at least {FEWEST} of each class in each set."
            )

    table, pca, projections, notes = _evidence(train, known, held, truths)
    is_cheap = train._takes_vectors
    steered = (
        held if is_cheap else held._subset(torch.from_numpy(np.random.default_rng(seed).permutation(len(held)) < 32))
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        steps = steps or (50 if is_cheap else 11)
        steering = steer(steered, train.activations, known, strength=strength, steps=steps, progress=progress)
    notes += [str(warning.message) for warning in caught]
    landscape = None
    if len(principal_axes(as_points(held.activations, "activations"), 2)) < 2:
        notes.append("The activations don't span a plane, so there is no landscape.")
    else:
        landscape = score_landscape(held, truths, grid=grid or (80 if is_cheap else 24))
    table = table.join([steering.table, pca.table, *([] if landscape is None else [landscape.table])])
    table.insert(0, "verdict", [_verdict(row, truths[name]) for name, row in table.iterrows()])
    return FeatureReport(table.rename_axis("feature"), notes, truths, projections, steering, pca, landscape)


def _evidence(
    train: Tail, known: pd.DataFrame, held: Tail, truths: pd.DataFrame
) -> tuple[pd.DataFrame, GradientPca, dict[str, Points], list[str]]:
    """Return the probes' and the basin's scores, the gradients' plane, the projections, and the notes."""
    slopes, held_slopes, logits = train.gradients(), held.gradients(), held.logits()
    centroids, held_centroids = (torch.stack(list(each.values())).sum(dim=0) for each in (slopes, held_slopes))
    pca, rows, projections, notes = gradient_pca(held_slopes), {}, {}, []
    if dead := int((train.activations == train.activations[0]).all(dim=0).sum()):
        notes.append(
            f"{dead} of the layer's {train.activations.shape[1]} units are dead: constant on the training set."
        )
    mismatched = []
    for index, name in enumerate(train.names):
        y, truth = known[name].to_numpy(), truths[name].to_numpy()

        def probed(x: Any, test: Any, y: Any = y, truth: Any = truth, **options: Any) -> dict[str, float]:
            return metrics(logistic_probe(**options).fit(x, y).decision_function(test), truth)

        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            linear, tail = (
                probed(train.activations, held.activations, standardise=False),
                metrics(logits[:, index], truth),
            )
            row = {f"linear_{key}": value for key, value in linear.items()}
            row["standardised_auc"] = probed(train.activations, held.activations)["auc"]
            row |= {"tail_auc": tail["auc"], "tail_accuracy": tail["accuracy"]}
            fits = [abs(roc_auc_score(truth, column) - 0.5) for column in logits.T]
            if max(fits) > fits[index] + 0.25:
                mismatched.append(f"{name!r} fits the logit of {train.names[int(np.argmax(fits))]!r}")
            row["centroid_auc"] = probed(centroids, held_centroids)["auc"]
            if len(held) - pca.table["zero_gradients"][name] >= 2:
                row["consistency"] = gradient_consistency(held_slopes[name])
            else:
                warn("Its gradients are zero, so they have no consistency.")
            subspace = decoder_subspace(train.activations, slopes[name])
            z = projections[name] = subspace.project(held.activations)
            if z.shape[1] < 3:
                warn(f"Its gradients vary along {z.shape[1]} axes, so its subspace has no more.")
            if z.shape[1]:
                scores = basin_scores(subspace.project(train.activations), y, z).rename(columns={"linear": "subspace"})
                row |= {f"{key}_auc": roc_auc_score(truth, score) for key, score in scores.items()}
        rows[name] = row
        notes += [f"{name}: {str(warning.message).splitlines()[0]}" for warning in caught]
    if mismatched:
        notes.insert(0, f"Labels and logits may be paired wrongly: {'; '.join(mismatched)}. Pair them with logits=.")
        warn(notes[0])
    return pd.DataFrame.from_dict(rows, orient="index").reindex(columns=_COLUMNS), pca, projections, notes


def _verdict(row: pd.Series, truth: pd.Series) -> str:
    """Compare the best linear AUC with the best of any kind, by how far each is above chance and above its noise."""
    positives, negatives = int(truth.sum()), int((~truth).sum())
    noise = math.sqrt((positives + negatives + 1) / (12 * positives * negatives))  # An AUC's deviation by chance.
    linear = row[["linear_auc", "standardised_auc"]].max() - 0.5
    best = np.nanmax([linear, abs(row["tail_auc"] - 0.5), row["quadratic_auc"] - 0.5])
    if best < max(0.15, 3 * noise):
        return "absent"
    return "nonlinear" if best - linear > max(0.2 * best, 2 * noise) else "linear"
