"""How useful a dictionary is, and how like another."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
import torch
from sae_lens import SAE
from sklearn.linear_model import LogisticRegression
from torch import Tensor
from torch.nn.functional import normalize

from lch_lens.calls import public
from lch_lens.errors import CentroidError, DataError
from lch_lens.sae.codes import Codes

_VALUES_AT_ONCE = 2**24


@public
def probe_accuracy(train: Codes, test: Codes, *, C: float = 1.0) -> float:
    """Fit a logistic probe to each training example's mean code, and return its accuracy on the test examples.

    The codes are first divided by their mean length, so that `C` means the same for any SAE.

    Args:
        train: The codes of labelled examples to fit on.
        test: Those to test on.
        C: The inverse strength of the L2 penalty.

    Returns:
        The share of the test examples that it gets right.

    Example:
        >>> lch.sae.probe_accuracy(codes, codes)
    """
    if train.matrix.shape[1] != test.matrix.shape[1]:
        raise CentroidError("These codes are of different SAEs. Encode both sets with one.")
    (x, y), (test_x, test_y) = _labelled(train, "train"), _labelled(test, "test")
    if len(set(y)) < 2:
        raise DataError(f"Every training example has the label {y[0]}. A probe needs at least two classes.")
    if unseen := sorted(set(test_y) - set(y)):
        raise DataError(f"The test labels {unseen[:5]} aren't among the training labels. Label both sets alike.")
    scale = 1 / max(np.sqrt(x.multiply(x).sum(axis=1)).mean(), 1e-30)
    return float(LogisticRegression(C=C, max_iter=2000).fit(x * scale, y).score(test_x * scale, test_y))


def _labelled(codes: Codes, name: str) -> tuple[Any, list[str]]:
    pooled = codes.pooled()
    labels = [None] if codes.labels is None else [codes.labels[example] for example in pooled.examples.tolist()]
    if None in labels:
        raise DataError(f"Examples of the {name} codes have no label. Encode labelled data, such as class folders.")
    return pooled.matrix.astype(np.float64), list(map(str, labels))


@public
@torch.no_grad()
def dictionary_similarity(sae: SAE, other: SAE, *, seed: int = 0) -> pd.DataFrame:
    """Return each latent's nearest decoder direction in another SAE, and the cosine between them.

    The column `random` has the cosine with the nearest of as many random directions. Models that were trained apart
    share no basis, so between them expect no more than that.

    Args:
        sae: A SAELens SAE.
        other: Another, of the same width.
        seed: Seeds all that is random. The global generator is left alone.

    Returns:
        A row for each latent of `sae`.

    Example:
        >>> similarity = lch.sae.dictionary_similarity(sae, sae)
    """
    own, theirs = sae.W_dec.float(), other.W_dec.to(sae.W_dec.device, torch.float32)
    if own.shape[1] != theirs.shape[1]:
        raise CentroidError(f"These SAEs have {own.shape[1]} and {theirs.shape[1]} dimensions. Cosines need one size.")
    random = torch.randn(theirs.shape, generator=torch.Generator().manual_seed(seed), device="cpu").to(theirs)

    def nearest(directions: Tensor) -> list[np.ndarray]:
        units, parts = normalize(directions, dim=1), normalize(own, dim=1).split(_VALUES_AT_ONCE // len(theirs) + 1)
        best = [(part @ units.T).max(dim=1) for part in parts]
        return [torch.cat(column).cpu().numpy() for column in zip(*best, strict=True)]

    (cosine, index), (baseline, _) = nearest(theirs), nearest(random)
    return pd.DataFrame({"latent": range(len(own)), "nearest": index, "cosine": cosine, "random": baseline})
