"""The probes, and how they are scored."""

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
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from lch_lens.calls import public
from lch_lens.errors import CentroidError, DataError
from lch_lens.probes.labels import Classes

MOST_QUADRATIC = 128
"""Dimensions that a quadratic probe takes: they make 8,384 terms."""


def as_array(values: Any) -> Any:
    """Return a tensor of any device and dtype as numpy has it, in float64 if it is real. Leave the rest alone."""
    if isinstance(values, Tensor):
        return (values.cpu().double() if values.is_floating_point() else values.cpu()).detach().numpy()
    return values


def as_numbers(values: Any, name: str) -> np.ndarray:
    """Return a tensor, an array or nested lists in float64."""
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
        """Fit to rows and their labels, which may be tensors.

        Args:
            X: The rows, `[row, d]`.
            y: Their labels.
        """
        x, labels = validate_data(self, as_array(X), as_array(y), dtype=np.float64)
        check_classification_targets(labels)
        self.classes_, codes = np.unique(labels, return_inverse=True)
        if len(self.classes_) == 1:
            raise DataError(f"Every label is {self.classes_[0]}, and that is one class. A probe needs two.")
        if len(self.classes_) > 2:
            raise DataError(f"Only binary classification is supported. These labels have {len(self.classes_)} values.")
        means = np.stack([x[codes == code].mean(axis=0) for code in (0, 1)])
        direction = means[1] - means[0]
        if self.covariance:
            _, sizes, axes = np.linalg.svd(x - means[codes], full_matrices=False)
            # Rows are float32 at best, and inverting their rounding error would drown the rest.
            kept = sizes > 1e-6 * sizes[0]
            direction = axes[kept].T @ (axes[kept] @ direction * len(x) / sizes[kept] ** 2)
        self.coef_, self.intercept_ = direction[None], -means.mean(axis=0)[None] @ direction
        return self

    def decision_function(self, X: ArrayLike) -> Float[np.ndarray, " row"]:
        """Return each row's score, which is above zero on the side of `classes_[1]`.

        Args:
            X: The rows, `[row, d]`.
        """
        check_is_fitted(self)
        return validate_data(self, as_array(X), reset=False, dtype=np.float64) @ self.coef_[0] + self.intercept_[0]

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Return each row's class.

        Args:
            X: The rows, `[row, d]`.
        """
        is_second = self.decision_function(X) > 0
        return self.classes_[is_second.astype(int)]

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Return the accuracy.

        Args:
            X: The rows, `[row, d]`.
            y: Their labels.
            sample_weight: A weight for each row.
        """
        return super().score(X, as_array(y), sample_weight)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags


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
    return make_pipeline(FunctionTransformer(as_array), *[StandardScaler()] * standardise, _logistic(C))


@public
def quadratic_probe(*, C: float = 1.0) -> Pipeline:
    """Return the same on standardised linear, squared and product terms, of at most 128 dimensions.

    Args:
        C: The inverse strength of the L2 penalty.

    Returns:
        An estimator to `fit`.

    Example:
        >>> lch.probes.quadratic_probe().fit(rows, labels).score(rows, labels)
    """
    terms = PolynomialFeatures(2, include_bias=False)
    return make_pipeline(FunctionTransformer(_narrow), StandardScaler(), terms, StandardScaler(), _logistic(C))


def _logistic(C: float) -> LogisticRegression:
    return LogisticRegression(C=C, class_weight="balanced", max_iter=5000)


def _narrow(x: Any) -> Any:
    if (width := np.shape(x)[-1]) > MOST_QUADRATIC:
        raise CentroidError(
            f"A quadratic probe takes at most {MOST_QUADRATIC} dimensions, not {width}. Reduce them first, as with "
            "sklearn.pipeline.make_pipeline(PCA(32), quadratic_probe())."
        )
    return as_array(x)


@public
def metrics(scores: ArrayLike | Tensor, labels: ArrayLike | Tensor) -> dict[str, float]:
    """Score a probe's `decision_function`, which is above zero for 1, true, or the later of two words.

    Args:
        scores: One score for each row.
        labels: Each row's label, of two classes.

    Returns:
        `auc`; `accuracy`; `margin_gap`, the difference of the classes' mean scores; and `overlap`, the share of rows on
        the wrong side of zero.

    Example:
        >>> lch.probes.metrics([0.9, -0.2, 0.3], [1, 0, 0])
    """
    values, listed = as_numbers(scores, "scores"), np.array(as_array(labels), dtype=object, ndmin=1).tolist()
    if values.shape != (len(listed),) or not np.isfinite(values).all():
        raise DataError(f"There must be one finite score for each of the {len(listed)} labels, not {values.shape}.")
    truth = Classes.of(listed, "these scores").codes(listed, "these scores")
    accuracy, gap = float(((values > 0) == truth).mean()), float(values[truth].mean() - values[~truth].mean())
    return {
        "auc": float(roc_auc_score(truth, values)),
        "accuracy": accuracy,
        "margin_gap": gap,
        "overlap": 1 - accuracy,
    }
