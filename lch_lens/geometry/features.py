"""`find_nonlinear_features`: every analysis of every labelled feature, and a verdict on each.

The verdict compares two AUCs on a test set: the best that a linear probe on the layer reaches, and the best that
anything reaches, the model's own tail included. A feature is *absent* if even the best is near chance, *nonlinear* if
the linear probe falls clearly short of the best, and otherwise *linear*. Gradients, steering curves and the landscape
don't enter the verdict. They explain it.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool
from torch import Tensor, nn

from lch_lens.calls import public
from lch_lens.errors import DataError, check_count
from lch_lens.geometry.arrays import Labels, Points, as_labels, as_points, principal_axes
from lch_lens.geometry.class_mean_steering import Steering, steer
from lch_lens.geometry.feature_evidence import CHANCE_AUC, LabelledTail, gather_evidence, recorded_warnings
from lch_lens.geometry.gradients import GradientPca
from lch_lens.geometry.landscape import Landscape, score_landscape
from lch_lens.geometry.tail import FeatureLogits, Tail
from lch_lens.spans import Span

_FEWEST_PER_CLASS = 20
"""How many examples of each class each set needs. With fewer, chance alone can give an AUC near 0.8."""
_LEAST_SIGNAL = 0.15
"""How far above chance the best AUC must be for a feature to be present."""
_LEAST_SHORTFALL = 0.2
"""What share of the best AUC's lead over chance a linear probe must miss for a feature to be nonlinear."""


@dataclass(frozen=True)
class _Effort:
    """How finely steering curves and landscapes are computed by default. Each of their points is a run of the model."""

    steps: int
    """How many strengths a steering curve has."""
    n_steered: int | None
    """How many test examples are steered. None is all."""
    grid: int
    """How many points each side of the landscape has."""


_EFFORT_ON_VECTORS = _Effort(steps=50, n_steered=None, grid=80)
_EFFORT_ON_OTHER_INPUTS = _Effort(steps=11, n_steered=32, grid=24)


@dataclass(frozen=True)
class FeatureReport:
    """The verdicts and their evidence, all on the test set. `plots.write_feature_page` shows it.

    Attributes:
        table: A row for each feature, with its `verdict` and every measurement.
        notes: Dead units, zero gradients, singular covariances, and whatever else limits a number.
        labels: The test set's labels, with a column for each feature that is True for its positive class.
        projections: The activations in each feature's decoder subspace.
        steering: What `steer` returned.
        gradients: What `gradient_pca` returned.
        landscape: What `score_landscape` returned, or None if the activations don't span a plane.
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
    labels: Labels,
    test: tuple[Any, Labels] | None = None,
    *,
    logits: FeatureLogits = None,
    pos: int | None = None,
    strength: float = 5.0,
    steps: int | None = None,
    grid: int | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    processor: Any = None,
    max_tokens: int | None = None,
    progress: bool = True,
    **model_kwargs: Any,
) -> FeatureReport:
    """Say of each labelled feature whether a layer holds it linearly, nonlinearly or not at all, and why.

    Args:
        model: A bridge, a `HookedTransformer`, a `HookedViT`, or any torch module.
        layer: A hook name, or the path of the module whose input is meant; or a `Span`, to end before the output.
        input: What the model takes, a list of prompts or images, a dataset, or the `Path` of a file or folder.
        labels: A table or mapping with a column of two classes for each feature, or a `[rows, features]` array. Without
            `logits`, the columns are in the order of the model's outputs.
        test: Other inputs and their labels. By default, a random quarter of the examples is held out.
        logits: For each feature's name, a logit's number, a token or a class, or a pair of them for their difference. A
            list of names stands for the outputs in order.
        pos: The position whose activation is meant. Defaults to the class token, or else to the last.
        strength: The longest step of steering, in the activations' units.
        steps: How many strengths each steering curve has. Defaults to 50 if the inputs are vectors. For other inputs it
            defaults to 11, and only 32 test examples are steered.
        grid: How many points each side of the landscape has. Defaults to 80 for vectors, and otherwise to 24.
        seed: Seeds all that is random. The global generator is left alone.
        batch_size: How many examples a forward pass takes. Defaults to 16, or to 4,096 if the inputs are vectors.
        processor: The tokenizer or image processor. Defaults to the model's.
        max_tokens: Cut texts to this length. By default, a text beyond the model's context is refused.
        progress: Whether to show a progress bar for each long step.
        **model_kwargs: `prepend_bos`, `template_options`, and other arguments of the model's forward pass.

    Returns:
        The report, whose `table` has a verdict and its evidence for each feature.

    Example:
        >>> report = lch.geometry.find_nonlinear_features(net, "1", rows, {"basin": labels})
    """
    check_count("seed", seed, least=0)
    if test is not None and not (isinstance(test, tuple | list) and len(test) == 2):
        raise DataError("test must be a pair: (inputs, labels).")
    if logits is None and isinstance(labels, Mapping | pd.DataFrame):
        logits = [str(name) for name in labels]
    tail_on = partial(
        Tail,
        model,
        layer,
        logits=logits,
        pos=pos,
        batch_size=batch_size,
        processor=processor,
        max_tokens=max_tokens,
        progress=progress,
        **model_kwargs,
    )
    train_set = _with_labels(tail_on(input=input), labels)
    if test is None:
        train_set, test_set = _hold_out_a_quarter(train_set, seed)
    else:
        test_input, test_labels = test
        test_set = _with_labels(tail_on(input=test_input), test_labels)
    _check_class_sizes(train_set.labels, "training")
    _check_class_sizes(test_set.labels, "test")

    evidence = gather_evidence(train_set, test_set, progress)
    effort = _EFFORT_ON_VECTORS if train_set.tail._takes_vectors else _EFFORT_ON_OTHER_INPUTS
    with recorded_warnings() as caught:
        steering = steer(
            _random_subset(test_set.tail, effort.n_steered, seed),
            train_set.tail.activations,
            train_set.labels,
            strength=strength,
            steps=steps or effort.steps,
            progress=progress,
        )
    notes = evidence.notes + [str(warning.message) for warning in caught]
    further_tables = [steering.table, evidence.gradient_pca.table]

    landscape = None
    if _spans_a_plane(test_set.tail):
        landscape = score_landscape(test_set.tail, test_set.labels, grid=grid or effort.grid, progress=progress)
        further_tables.append(landscape.table)
    else:
        notes.append("The activations don't span a plane, so there is no landscape.")

    table = evidence.table.join(further_tables).rename_axis("feature")
    table.insert(0, "verdict", [_verdict(row, test_set.labels[name]) for name, row in table.iterrows()])
    return FeatureReport(
        table, notes, test_set.labels, evidence.projections, steering, evidence.gradient_pca, landscape
    )


def _with_labels(tail: Tail, labels: Labels) -> LabelledTail:
    """Pair a layer's activations (`tail`) with the user's labels, which must cover each feature and each example."""
    return LabelledTail(tail, as_labels(labels, len(tail), tail.names))


def _random_mask(n_examples: int, n_chosen: int, seed: int) -> Bool[Tensor, " example"]:
    """Return a mask that is True at `n_chosen` random examples, or at all of them if there are fewer."""
    return torch.from_numpy(np.random.default_rng(seed).permutation(n_examples) < n_chosen)


def _hold_out_a_quarter(examples: LabelledTail, seed: int) -> tuple[LabelledTail, LabelledTail]:
    """Split labelled examples at random, and return a training set of three quarters and a test set of one."""

    def select(mask: Bool[Tensor, " example"]) -> LabelledTail:
        return LabelledTail(examples.tail._subset(mask), examples.labels[mask.numpy()].reset_index(drop=True))

    n_examples = len(examples.tail)
    is_held_out = _random_mask(n_examples, n_examples // 4, seed)
    return select(~is_held_out), select(is_held_out)


def _random_subset(tail: Tail, n_examples: int | None, seed: int) -> Tail:
    """Cut a `Tail` to at most `n_examples` random examples, to make steering cheaper. With None, return it whole."""
    return tail if n_examples is None else tail._subset(_random_mask(len(tail), n_examples, seed))


def _check_class_sizes(labels: pd.DataFrame, set_name: str) -> None:
    """Refuse a set in which some feature has so few examples of one class that its AUC couldn't be told from chance."""
    smaller_class_sizes = np.minimum(labels.sum(), (~labels).sum())
    fewest = smaller_class_sizes.min()
    if fewest < _FEWEST_PER_CLASS:
        raise DataError(
            f"One class of {smaller_class_sizes.idxmin()!r} has {fewest} examples in the {set_name} set, too few to "
            f"tell it from chance. Give at least {_FEWEST_PER_CLASS} of each class in each set."
        )


def _spans_a_plane(tail: Tail) -> bool:
    """Return whether a layer's activations vary along two axes or more, so that logits can be mapped over a plane."""
    return len(principal_axes(as_points(tail.activations, "activations"), 2)) == 2


def _verdict(row: pd.Series, is_positive: pd.Series) -> str:
    """Return "absent", "nonlinear" or "linear", from one feature's row of the evidence and its test labels.

    Each AUC counts by its lead over chance. A feature is present if the best lead is large, and nonlinear if the linear
    probes' lead is much smaller. Both must also be beyond what the noise of a test set of this size could give.
    """
    n_positive = int(is_positive.sum())
    n_negative = len(is_positive) - n_positive
    # This is the standard deviation of the AUC of random scores.
    noise = math.sqrt((n_positive + n_negative + 1) / (12 * n_positive * n_negative))
    linear_lead = row[["linear_auc", "standardised_auc"]].max() - CHANCE_AUC
    tail_lead = abs(row["tail_auc"] - CHANCE_AUC)  # The model's logit may be high for either class.
    quadratic_lead = row["quadratic_auc"] - CHANCE_AUC  # It is NaN if the feature has no decoder subspace.
    best_lead = np.nanmax([linear_lead, tail_lead, quadratic_lead])
    if best_lead < max(_LEAST_SIGNAL, 3 * noise):
        return "absent"
    if best_lead - linear_lead > max(_LEAST_SHORTFALL * best_lead, 2 * noise):
        return "nonlinear"
    return "linear"
