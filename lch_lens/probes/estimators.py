"""Binary probes, as scikit-learn estimators that also take tensors, and the metrics that score them."""

from __future__ import annotations

from typing import Any

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import FunctionTransformer, PolynomialFeatures, StandardScaler
from sklearn.utils import Tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from lch_lens.calls import public
from lch_lens.errors import CentroidError, DataError
from lch_lens.probes.labels import Classes

MAX_QUADRATIC_WIDTH = 128
"""The most dimensions that a quadratic probe takes. They make 8,384 terms."""

_SINGULAR_VALUE_CUTOFF = 1e-6
"""A direction whose singular value is below this share of the largest holds only the rounding error of float32 rows."""


def as_array(values: Any) -> Any:
    """Return a tensor of any device and dtype as a NumPy array, in float64 if it is floating-point.

    Anything else is returned unchanged, for scikit-learn to convert or refuse.
    """
    if not isinstance(values, Tensor):
        return values
    tensor = values.detach().cpu()
    if tensor.is_floating_point():
        tensor = tensor.double()
    return tensor.numpy()


def as_numbers(values: object, name: str) -> Float[np.ndarray, "..."]:
    """Return a tensor, an array or nested lists as a float64 array. `name` is what an error calls the argument."""
    try:
        return np.asarray(as_array(values), dtype=np.float64)
    except (TypeError, ValueError):
        raise DataError(f"{name} must be a tensor or an array of numbers, not this {type(values).__name__}.") from None


class MassMeanProbe(ClassifierMixin, BaseEstimator):
    """Classifies along the difference of two classes' means, with the boundary half-way between them.

    Args:
        covariance: Multiply that difference by the pseudo-inverse of the covariance within the classes.

    Attributes:
        coef_: The direction, `[1, d]`, toward `classes_[1]`.

    Example:
        >>> lch.probes.MassMeanProbe().fit(rows, labels).score(rows, labels)
    """

    def __init__(self, covariance: bool = False) -> None:
        self.covariance = covariance

    def fit(self, X: ArrayLike, y: ArrayLike) -> MassMeanProbe:
        """Fit the probe to rows and their labels, which may be tensors, and return it.

        Args:
            X: The rows, `[row, d]`.
            y: Their labels, of exactly two classes.
        """
        rows, labels = validate_data(self, as_array(X), as_array(y), dtype=np.float64)
        check_classification_targets(labels)
        self.classes_, class_of_row = np.unique(labels, return_inverse=True)
        if len(self.classes_) == 1:
            raise DataError(f"Every label is {self.classes_[0]}, and that is one class. A probe needs two.")
        if len(self.classes_) > 2:
            raise DataError(f"Only binary classification is supported. These labels have {len(self.classes_)} values.")
        class_means = np.stack([rows[class_of_row == index].mean(axis=0) for index in (0, 1)])
        direction = class_means[1] - class_means[0]
        if self.covariance:
            direction = _times_inverse_covariance(direction, rows - class_means[class_of_row])
        midpoint = class_means.mean(axis=0)
        self.coef_ = direction[None]
        self.intercept_ = -midpoint[None] @ direction
        return self

    def decision_function(self, X: ArrayLike) -> Float[np.ndarray, " row"]:
        """Return each row's score, which is above zero on the side of `classes_[1]`.

        Args:
            X: The rows, `[row, d]`.
        """
        check_is_fitted(self)
        rows = validate_data(self, as_array(X), reset=False, dtype=np.float64)
        return rows @ self.coef_[0] + self.intercept_[0]

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Return each row's class.

        Args:
            X: The rows, `[row, d]`.
        """
        is_second_class = self.decision_function(X) > 0
        return self.classes_[is_second_class.astype(int)]

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Return the accuracy. Unlike scikit-learn's own method, this takes the labels as a tensor on any device.

        Args:
            X: The rows, `[row, d]`.
            y: Their labels.
            sample_weight: A weight for each row.
        """
        return super().score(X, as_array(y), sample_weight)

    def __sklearn_tags__(self) -> Tags:
        """Tell scikit-learn that this classifier takes only two classes."""
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags


def _times_inverse_covariance(
    direction: Float[np.ndarray, " d"], centred_rows: Float[np.ndarray, "row d"]
) -> Float[np.ndarray, " d"]:
    """Return a direction times the pseudo-inverse of some centred rows' covariance, as in a linear discriminant.

    Axes along which the rows vary only by rounding are left out, since inverting that error would drown the rest.
    """
    _, singular_values, axes = np.linalg.svd(centred_rows, full_matrices=False)
    is_kept = singular_values > _SINGULAR_VALUE_CUTOFF * singular_values[0]
    # The variance along an axis is its squared singular value over the number of rows.
    coordinates = axes[is_kept] @ direction * len(centred_rows) / singular_values[is_kept] ** 2
    return axes[is_kept].T @ coordinates


@public
def logistic_probe(*, C: float = 1.0, standardise: bool = True) -> Pipeline:
    """Return scikit-learn's L2 logistic regression, with the classes weighted equally. It takes tensors too.

    Args:
        C: The inverse strength of the L2 penalty.
        standardise: Whether to scale each feature to unit variance first.

    Returns:
        An estimator to `fit`.

    Example:
        >>> lch.probes.logistic_probe().fit(rows, labels).score(rows, labels)
    """
    steps = [FunctionTransformer(as_array)]
    if standardise:
        steps.append(StandardScaler())
    return make_pipeline(*steps, _balanced_logistic_regression(C))


@public
def quadratic_probe(*, C: float = 1.0) -> Pipeline:
    """Return a logistic probe on the standardised features, their squares and their products in pairs.

    It takes rows of at most 128 dimensions, as tensors or arrays.

    Args:
        C: The inverse strength of the L2 penalty.

    Returns:
        An estimator to `fit`.

    Example:
        >>> lch.probes.quadratic_probe().fit(rows, labels).score(rows, labels)
    """
    return make_pipeline(
        FunctionTransformer(_narrow),
        StandardScaler(),
        PolynomialFeatures(2, include_bias=False),
        StandardScaler(),
        _balanced_logistic_regression(C),
    )


def _balanced_logistic_regression(C: float) -> LogisticRegression:
    """Return a probe's last step: a logistic regression in which a rare class counts as much as a common one."""
    return LogisticRegression(C=C, class_weight="balanced", max_iter=5000)


def _narrow(rows: ArrayLike) -> ArrayLike:
    """Return a quadratic probe's input as an array. Refuse wide rows, whose products would fill the memory.

    A pickled probe refers to this function by name, so renaming it would keep users' saved probes from opening.
    """
    width = np.shape(rows)[-1]
    if width > MAX_QUADRATIC_WIDTH:
        raise CentroidError(
            f"A quadratic probe takes at most {MAX_QUADRATIC_WIDTH} dimensions, not {width}. Reduce them first, as "
            "with sklearn.pipeline.make_pipeline(PCA(32), quadratic_probe())."
        )
    return as_array(rows)


@public
def metrics(scores: ArrayLike | Tensor, labels: ArrayLike | Tensor) -> dict[str, float]:
    """Measure how well a probe's scores separate two classes.

    Args:
        scores: The probe's `decision_function` for each row. Above zero stands for the positive class: 1, true, or
            the later of two words in the alphabet.
        labels: Each row's label, of two classes.

    Returns:
        `auc`; `accuracy`; `margin_gap`, the difference of the classes' mean scores; and `overlap`, the share of rows on
        the wrong side of zero.

    Example:
        >>> lch.probes.metrics([0.9, -0.2, 0.3], [1, 0, 0])
    """
    values = as_numbers(scores, "scores")
    label_list = np.array(as_array(labels), dtype=object, ndmin=1).tolist()
    if values.shape != (len(label_list),) or not np.isfinite(values).all():
        raise DataError(f"There must be one finite score for each of the {len(label_list)} labels, not {values.shape}.")
    classes = Classes.of(label_list, "these scores")
    is_positive = classes.is_positive(label_list, "these scores")
    accuracy = float(((values > 0) == is_positive).mean())
    return {
        "auc": float(roc_auc_score(is_positive, values)),
        "accuracy": accuracy,
        "margin_gap": float(values[is_positive].mean() - values[~is_positive].mean()),
        "overlap": 1 - accuracy,
    }
