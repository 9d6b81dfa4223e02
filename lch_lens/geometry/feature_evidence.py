"""The measurements behind a verdict on each feature: probes, the tail's own logit, its gradients and its basin.

Everything is fitted on a training set and scored on a test set. A warning that arises for one feature doesn't stop the
others. It becomes a *note*, which the report keeps beside the numbers that it limits.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float
from sklearn.metrics import roc_auc_score
from torch import Tensor

from lch_lens.calls import warn
from lch_lens.geometry.arrays import Points
from lch_lens.geometry.basin import basin_scores, decoder_subspace
from lch_lens.geometry.gradients import GradientPca, gradient_consistency, gradient_pca
from lch_lens.geometry.tail import Tail
from lch_lens.probes import logistic_probe, metrics

CHANCE_AUC = 0.5
_COLUMNS = [
    "linear_auc",
    "linear_accuracy",
    "linear_margin_gap",
    "linear_overlap",
    "standardised_auc",
    "tail_auc",
    "tail_accuracy",
    "centroid_auc",
    "consistency",
    "radius_auc",
    "mahalanobis_auc",
    "subspace_auc",
    "quadratic_auc",
]
_SUBSPACE_DIMS = 3
_MISMATCH_MARGIN = 0.25
"""If another feature's logit fits some labels better than their own does by this much AUC, they may be mixed up."""


class LabelledTail(NamedTuple):
    """A tail on the training set or on the test set, with that set's labels."""

    tail: Tail
    labels: pd.DataFrame
    """A column for each feature, which is True for its positive class."""


class Evidence(NamedTuple):
    """What was measured of every feature, on the test set."""

    table: pd.DataFrame
    """A row for each feature. What couldn't be measured is NaN."""
    gradient_pca: GradientPca
    projections: dict[str, Points]
    """The test activations in each feature's decoder subspace."""
    notes: list[str]


@contextmanager
def recorded_warnings() -> Iterator[list[warnings.WarningMessage]]:
    """Collect a `with` block's warnings, unshown, to become a report's notes. A repeated `UserWarning` is kept too."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        yield caught


def gather_evidence(train_set: LabelledTail, test_set: LabelledTail, progress: bool) -> Evidence:
    """Measure, for each labelled feature, what its verdict of linear, nonlinear or absent rests on.

    Each set's `tail` holds a layer's activations and the rest of the model. Probes are fitted on the training set and
    scored on the test set. A feature's warnings become notes in the result.
    """
    train = _Measured(train_set.tail.activations, train_set.tail.gradients(progress=progress), train_set.labels)
    test = _Measured(test_set.tail.activations, test_set.tail.gradients(progress=progress), test_set.labels)
    test_logits = test_set.tail.logits(progress=progress)
    pca = gradient_pca(test.gradients)

    notes = _dead_unit_notes(train.activations)
    rows = {}
    projections = {}
    for name, logit in zip(train_set.tail.names, test_logits.T, strict=True):
        with recorded_warnings() as caught:
            row = _probe_scores(train, test, name, logit)
            if len(pca.points[name]) >= 2:  # Those points are the gradients that aren't zero.
                row["consistency"] = gradient_consistency(test.gradients[name])
            else:
                warn("Its gradients are zero, so they have no consistency.")
            subspace = decoder_subspace(train.activations, train.gradients[name], _SUBSPACE_DIMS)
            projections[name] = subspace.project(test.activations)
            train_points = subspace.project(train.activations)
            rows[name] = row | _basin_aucs(train_points, train.labels[name], projections[name], test.labels[name])
        notes += [f"{name}: {str(warning.message).splitlines()[0]}" for warning in caught]

    mismatches = _mismatches(train_set.tail.names, test.labels, test_logits)
    if mismatches:
        note = f"Labels and logits may be paired wrongly: {'; '.join(mismatches)}. Pair them with logits=."
        notes.insert(0, note)
        warn(note)
    table = pd.DataFrame.from_dict(rows, orient="index").reindex(columns=_COLUMNS)
    return Evidence(table, pca, projections, notes)


@dataclass(frozen=True)
class _Measured:
    """The activations, gradients and labels of the training set or of the test set."""

    activations: Float[Tensor, "example d"]
    gradients: dict[str, Float[Tensor, "example d"]]
    """The gradient of each feature's logit."""
    labels: pd.DataFrame

    @cached_property
    def centroids(self) -> Float[Tensor, "example d"]:
        """The centroid from the layer to the sum of all features' logits, for a probe to read: the gradients' sum."""
        return torch.stack(list(self.gradients.values())).sum(dim=0)


def _probe_scores(train: _Measured, test: _Measured, name: str, logit: Float[Tensor, " example"]) -> dict[str, float]:
    """Return how well one feature's test labels are predicted by three linear probes, and by the model's own logit.

    Two probes read the activations, as they are and standardised, since a penalised probe can miss a feature whose
    scale is small. The third reads the centroids.
    """
    is_positive = test.labels[name].to_numpy()

    def probe_metrics(train_rows: Tensor, test_rows: Tensor, *, standardise: bool = True) -> dict[str, float]:
        """Fit a logistic probe for this feature on the training rows, and score it on the test rows."""
        probe = logistic_probe(standardise=standardise).fit(train_rows, train.labels[name].to_numpy())
        return metrics(probe.decision_function(test_rows), is_positive)

    linear_metrics = probe_metrics(train.activations, test.activations, standardise=False)
    tail_metrics = metrics(logit, is_positive)
    return {
        **{f"linear_{metric}": value for metric, value in linear_metrics.items()},
        "standardised_auc": probe_metrics(train.activations, test.activations)["auc"],
        "tail_auc": tail_metrics["auc"],
        "tail_accuracy": tail_metrics["accuracy"],
        "centroid_auc": probe_metrics(train.centroids, test.centroids)["auc"],
    }


def _basin_aucs(
    train_points: Points, train_labels: pd.Series, test_points: Points, test_labels: pd.Series
) -> dict[str, float]:
    """Return the test AUCs that show whether a feature's positives form a compact region among the negatives.

    The points are activations along the axes in which the feature's gradients vary. With no such axes, there are none.
    """
    n_axes = test_points.shape[1]
    if n_axes < _SUBSPACE_DIMS:
        warn(f"Its gradients vary along {n_axes} axes, so its subspace has no more.")
    if not n_axes:
        return {}
    # `linear_auc` is already the name of the probe on the whole layer.
    scores = basin_scores(train_points, train_labels.to_numpy(), test_points).rename(columns={"linear": "subspace"})
    return {f"{kind}_auc": roc_auc_score(test_labels.to_numpy(), score) for kind, score in scores.items()}


def _dead_unit_notes(activations: Float[Tensor, "example d"]) -> list[str]:
    """Return a note that counts the layer's units that have one value on every training example, if there are any."""
    n_dead = int((activations == activations[0]).all(dim=0).sum())
    if not n_dead:
        return []
    return [f"{n_dead} of the layer's {activations.shape[1]} units are dead: constant on the training set."]


def _mismatches(names: list[str], labels: pd.DataFrame, logits: Float[Tensor, "example feature"]) -> list[str]:
    """Return a phrase for each feature whose labels fit another feature's logit far better than its own.

    That happens when the user's columns of labels are in another order than the model's outputs.
    """
    phrases = []
    for index, name in enumerate(names):
        fits = [_distance_from_chance(labels[name].to_numpy(), logit) for logit in logits.T]
        if max(fits) > fits[index] + _MISMATCH_MARGIN:
            phrases.append(f"{name!r} fits the logit of {names[int(np.argmax(fits))]!r}")
    return phrases


def _distance_from_chance(is_positive: Bool[np.ndarray, " example"], logit: Float[Tensor, " example"]) -> float:
    """Return how far a logit's AUC is from chance, to either side. A logit of the opposite sign fits just as well."""
    return abs(roc_auc_score(is_positive, logit) - CHANCE_AUC)
