"""`compare`: the same probe on centroids and on activations.

Each example becomes one vector for each span and each kind of row, centroids or activations: the mean of its chosen
tokens' rows. A fresh copy of the probe is fitted to each of these on the training set, and scored on every test set.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float
from sklearn.base import BaseEstimator, clone
from torch import nn

from lch_lens.calls import public
from lch_lens.data.batching import Preprocessor
from lch_lens.data.distributed import Processes
from lch_lens.data.rows import RowMaker, Tokens
from lch_lens.engine.centroids.readout import Readout
from lch_lens.engine.positions import EndPos
from lch_lens.errors import CentroidError, check_choice
from lch_lens.models import Anatomy, anatomy_of
from lch_lens.models.pretrained.preprocessing import has_class_token
from lch_lens.probes.estimators import MassMeanProbe, as_array, logistic_probe, metrics, quadratic_probe
from lch_lens.probes.labels import Classes
from lch_lens.probes.probe_sets import LabelledSet, name_test_sets
from lch_lens.spans import Span
from lch_lens.store import CentroidStore
from lch_lens.store.matching import require_made_with

_PROBES: dict[str, Callable[[], BaseEstimator]] = {
    "mass-mean": MassMeanProbe,
    "covariance": partial(MassMeanProbe, covariance=True),
    "logistic": logistic_probe,
    "quadratic": quadratic_probe,
}


@public
def compare(
    model: nn.Module,
    train: Any,
    tests: Any,
    layers: int | Iterable[int] | None = None,
    *,
    spans: Span | Sequence[Span] | None = None,
    probe: Any = "mass-mean",
    centre_each: bool = False,
    tokens: Tokens | None = None,
    readout: Readout = None,
    end_pos: EndPos = None,
    batch_size: int | None = None,
    processor: Any = None,
    max_tokens: int | None = None,
    progress: bool = True,
    **model_kwargs: Any,
) -> pd.DataFrame:
    """Fit a probe on one labelled set and test it on others, on each span's centroids and on its outputs.

    Args:
        model: A bridge, a `HookedTransformer`, a `HookedViT`, or any torch module.
        train: Labelled data, a store with activations, or a pair `(inputs, labels)`.
        tests: One set of any of those kinds, a dict of several by name, or a list of files.
        layers: The layers whose MLPs are probed. Defaults to the spans of a store among the sets, or else to all MLPs.
        spans: Any other spans to probe, in place of `layers`.
        probe: "mass-mean", "covariance", "logistic", "quadratic", or an estimator with a `decision_function`.
        centre_each: Subtract each set's own mean from it. That looks at the test set, and suits only balanced sets.
        tokens: The tokens whose mean row stands for an example. Defaults to the tokens of a store among the sets; or
            else to "cls" if the model has a class token, "last" if it is causal, and "all" otherwise.
        readout: The `v` of `Jᵀv`: one vector for every token, or a function from the span's end to one number for each
            example. Defaults to all ones.
        end_pos: The end positions that are summed, or "own" for each token's own centroid. Defaults to all but padding.
        batch_size: Examples in a forward pass. Defaults to 16, or fewer if they are long or don't fit.
        processor: The tokenizer or image processor. Defaults to the model's.
        max_tokens: Cut texts to this length. By default, a text beyond the model's context is refused.
        progress: Whether to show a progress bar.
        **model_kwargs: `prepend_bos`, `template_options`, and other arguments of the model's forward pass.

    Returns:
        A row for each `span`, `kind` ("centroids" or "activations") and `test` set. It has the span's first `layer`,
        the set's size `n`, and the columns of `metrics`.

    Example:
        >>> table = lch.probes.compare(model, "statements.csv", ["other-statements.csv"], layers=[4, 8])
    """
    estimator = _as_estimator(probe)
    if layers is not None and spans is not None:
        raise CentroidError("layers= (--layers) and spans= (--span) each say what to probe. Choose one.")
    anatomy = anatomy_of(model)
    train_set = LabelledSet.open("train", train)
    test_sets = [LabelledSet.open(name, data) for name, data in name_test_sets(tests).items()]
    all_sets = [train_set, *test_sets]
    classes = Classes.of(train_set.labels, "the training set")
    train_labels, *test_labels = [classes.is_positive(item.labels, f"the set {item.name!r}") for item in all_sets]

    stores = [item.data for item in all_sets if isinstance(item.data, CentroidStore)]
    spans = _spans_to_probe(anatomy, layers, spans, stores)
    tokens = tokens or _default_tokens(model, anatomy, stores)
    maker = RowMaker(anatomy, spans, tokens, readout, end_pos, activations=True)
    for store in stores:
        require_made_with(store, model, {"tokens": tokens, "readout": readout, "end_pos": end_pos}, exactly=True)
        require_made_with(store, None, {"template_options": model_kwargs.get("template_options")})
    preprocessor = Preprocessor(anatomy, processor, max_tokens, model_kwargs)
    sources = [item.data for item in all_sets if not isinstance(item.data, CentroidStore)]
    if sources:
        preprocessor.require_chat(*sources)
    probe_columns = [_describe_probe(span, kind) for kind in ("centroids", "activations") for span in maker.spans]

    table = []
    n_examples = sum(len(item.labels) for item in all_sets)
    with Processes().bar(n_examples, "Probe", shown=progress, delay=2) as bar:

        def features_of(labelled_set: LabelledSet) -> Iterator[Float[np.ndarray, "example d"]]:
            """Yield a set's input to each probe, in the order of `probe_columns`. One at a time is held in float64."""
            for mean_rows in labelled_set.mean_rows(maker, preprocessor, batch_size, bar):
                features = as_array(mean_rows)
                yield features - features.mean(axis=0) if centre_each else features

        probes = [clone(estimator).fit(features, train_labels) for features in features_of(train_set)]
        for test_set, labels in zip(test_sets, test_labels, strict=True):
            for columns, fitted, features in zip(probe_columns, probes, features_of(test_set), strict=True):
                test_metrics = metrics(fitted.decision_function(features), labels)
                table.append({**columns, "test": test_set.name, "n": len(labels), **test_metrics})
    return pd.DataFrame(table)


def _as_estimator(probe: str | BaseEstimator) -> BaseEstimator:
    """Return the estimator that a probe's name stands for, or the user's own if it gives scores for `metrics`."""
    if isinstance(probe, str):
        check_choice("probe", probe, tuple(_PROBES))
        return _PROBES[probe]()
    if not hasattr(probe, "decision_function"):
        raise CentroidError(f"probe must be one of {list(_PROBES)}, or an estimator with a decision_function.")
    return probe


def _spans_to_probe(
    anatomy: Anatomy,
    layers: int | Iterable[int] | None,
    spans: Span | Sequence[Span] | None,
    stores: Sequence[CentroidStore],
) -> Span | Sequence[Span]:
    """Return the spans that `layers` or `spans` names. Without either, take the first store's, or else every MLP."""
    if isinstance(layers, Iterable):
        return [Span.mlp(layer) for layer in layers]
    if layers is not None:
        return [Span.mlp(layers)]
    if spans is not None:
        return spans
    return stores[0].spans if stores else anatomy.mlp_spans()


def _default_tokens(model: nn.Module, anatomy: Anatomy, stores: Sequence[CentroidStore]) -> Tokens:
    """Return the tokens to probe: a store's, or else the class token, a causal model's last token, or all of them."""
    if stores:
        return stores[0].metadata["settings"]["tokens"]
    if has_class_token(model):
        return "cls"
    return "last" if anatomy.is_causal else "all"


def _describe_probe(span: Span, kind: str) -> dict[str, object]:
    """Return the table's columns that say what a probe reads. A span between two named hooks has no layer."""
    layer = span._layers[0] if span._kind else None
    return {"layer": layer, "span": repr(span), "kind": kind}
