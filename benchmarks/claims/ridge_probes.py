"""The probe of `when-to-use`: a ridge classifier, whose penalty is chosen on validation examples.

It is tested in three regimes: on its own set, on that set after training on a few labels, and on another set.
"""

from typing import NamedTuple

import torch
from torch.nn.functional import one_hot

PENALTIES = torch.tensor([1, 0.1, 10, 0.01, 0.001])
"""Ridge penalties, as shares of the number of features. If several validate equally well, the first is taken."""
FEW_LABELS_PER_CLASS = 8
FEW_LABEL_DRAWS = 3
IN_DISTRIBUTION = "in distribution"
FEW_LABELS = "few labels"
UNDER_SHIFT = "under shift"
REGIMES = [IN_DISTRIBUTION, FEW_LABELS, UNDER_SHIFT]


class ProbeResult(NamedTuple):
    """How one probe did, at its best penalty."""

    regime: str
    task: str
    draw: int
    """Which draw of few labels the probe was trained on. In the other regimes it is 0."""
    validation: float
    """The accuracy on the validation examples."""
    right: list
    """Whether each test example was classified rightly."""


def ridge_scores(train_features, targets, features):
    """Fit a ridge regression for each penalty, and return its scores for `features`: `[penalty, row, target]`.

    It is solved in the dual, since features outnumber examples. One eigendecomposition serves all the penalties.
    """
    n_features = features.shape[1]
    spread, mean = torch.std_mean(train_features, dim=0)
    spread = spread + 1e-3 * spread.mean() + 1e-30  # A constant feature must not divide by zero.
    standardised = (train_features - mean) / spread
    eigenvalues, eigenvectors = torch.linalg.eigh((standardised @ standardised.T).double() / n_features)
    rotated_targets = eigenvectors.T @ (targets - targets.mean(dim=0))
    duals = eigenvectors @ (rotated_targets[None] / (eigenvalues + PENALTIES[:, None])[..., None])
    kernel = (((features - mean) / spread) @ standardised.T).double() / n_features
    return kernel @ duals + targets.mean(dim=0)


def best_penalty(guesses, classes):
    """Return the highest accuracy of guesses that are `[penalty, row]`, and the index of that penalty."""
    accuracy, index = (guesses == classes).double().mean(dim=1).max(dim=0)
    return float(accuracy), index


def few_label_results(features, classes, labelled, task):
    """Yield the result of a probe for each draw of a few training examples from every class."""
    train = torch.arange(labelled.train.stop)
    held_out = features[labelled.validation.start : labelled.test.stop]
    n_validation = len(classes[labelled.validation])
    rows_by_class = [train[classes[train] == value] for value in classes.unique()]
    for draw in range(FEW_LABEL_DRAWS):
        few = torch.cat([rows.roll(-draw * FEW_LABELS_PER_CLASS)[:FEW_LABELS_PER_CLASS] for rows in rows_by_class])
        guesses = ridge_scores(features[few], one_hot(classes[few]).double(), held_out).argmax(dim=2)
        accuracy, best = best_penalty(guesses[:, :n_validation], classes[labelled.validation])
        is_right = guesses[best, n_validation:] == classes[labelled.test]
        yield ProbeResult(FEW_LABELS, task, draw, accuracy, is_right.tolist())


def probe_results(features, name, labelled, shifted_sets):
    """Yield a result for each label of a `LabelledSet`, in each regime.

    `features` has the set's rows, and then the test rows of each of the named `shifted_sets`. A shifted set is moved to
    the training rows' mean, and is tested only on its first label.
    """
    train = features[labelled.train]
    shifted_sizes = [len(other.inputs[other.test]) for other in shifted_sets.values()]
    held_out = [features[labelled.validation], features[labelled.test]]
    for rows in features[len(labelled.inputs) :].split(shifted_sizes):
        held_out.append(rows - rows.mean(dim=0) + train.mean(dim=0))

    # One regression fits the classes of all the labels.
    labels = {label: torch.from_numpy(classes) for label, classes in labelled.labels.items()}
    targets = [one_hot(classes[labelled.train]).double() for classes in labels.values()]
    all_scores = ridge_scores(train, torch.cat(targets, dim=1), torch.cat(held_out))
    scores_by_label = all_scores.split([target.shape[1] for target in targets], dim=2)
    for (label, classes), scores in zip(labels.items(), scores_by_label, strict=True):
        task = f"{name}: {label}"
        on_validation, on_test, *on_shifted = scores.argmax(dim=2).split([len(rows) for rows in held_out], dim=1)
        accuracy, best = best_penalty(on_validation, classes[labelled.validation])
        yield ProbeResult(IN_DISTRIBUTION, task, 0, accuracy, (on_test[best] == classes[labelled.test]).tolist())
        for (other_name, other), guesses in zip(shifted_sets.items(), on_shifted, strict=True):
            if label == next(iter(other.labels)):
                is_right = guesses[best] == torch.from_numpy(other.labels[label][other.test])
                yield ProbeResult(UNDER_SHIFT, f"{name} to {other_name}", 0, accuracy, is_right.tolist())
        yield from few_label_results(features, classes, labelled, task)
