"""Comparing SAEs: by how well a probe reads labels from their codes, and by how alike their decoders are."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from sae_lens import SAE
from scipy import sparse
from sklearn.linear_model import LogisticRegression
from torch import Tensor
from torch.nn.functional import normalize
from tqdm.auto import tqdm

from lch_lens.calls import public
from lch_lens.data.distributed import Processes
from lch_lens.errors import CentroidError, DataError
from lch_lens.latents.sae_sites import CENTROID_SPACE, UNKNOWN_SPACE, decoder_space
from lch_lens.sae.codes import Codes

_VALUES_AT_ONCE = 2**24
"""About the most cosines that are held at a time."""
_TINY = 1e-30


@public
def probe_accuracy(train: Codes, test: Codes, *, C: float = 1.0) -> float:
    """Fit a logistic probe to each training example's mean code, and return its accuracy on the test examples.

    The codes are first divided by their mean length, so that `C` means the same for any SAE.

    Args:
        train: The codes of labelled examples to fit on.
        test: The codes of labelled examples to test on, from the same SAE.
        C: The inverse strength of the L2 penalty.

    Returns:
        The share of the test examples that the probe gets right.

    Example:
        >>> lch.sae.probe_accuracy(codes, codes)
    """
    if train.matrix.shape[1] != test.matrix.shape[1]:
        raise CentroidError("These codes are of different SAEs. Encode both sets with one.")
    train_codes, train_labels = _mean_codes_and_labels(train, "train")
    test_codes, test_labels = _mean_codes_and_labels(test, "test")
    if len(set(train_labels)) < 2:
        raise DataError(f"Every training example has the label {train_labels[0]}. A probe needs at least two classes.")
    unseen = sorted(set(test_labels) - set(train_labels))
    if unseen:
        raise DataError(f"The test labels {unseen[:5]} aren't among the training labels. Label both sets alike.")
    lengths = np.sqrt(train_codes.multiply(train_codes).sum(axis=1))
    scale = 1 / max(lengths.mean(), _TINY)
    probe = LogisticRegression(C=C, max_iter=2000).fit(train_codes * scale, train_labels)
    return float(probe.score(test_codes * scale, test_labels))


def _mean_codes_and_labels(codes: Codes, name: str) -> tuple[sparse.csr_array, list[str]]:
    """Return a probe's data: each example's mean code, and its label as text. `name` is what an error calls the set."""
    unlabelled = DataError(f"Examples of the {name} codes have no label. Encode labelled data, such as class folders.")
    if codes.labels is None:
        raise unlabelled
    pooled = codes.pooled()
    labels = [codes.labels[example] for example in pooled.examples.tolist()]
    if None in labels:
        raise unlabelled
    return pooled.matrix.astype(np.float64), [str(label) for label in labels]


@public
@torch.no_grad()
def dictionary_similarity(sae: SAE, other: SAE, *, seed: int = 0, progress: bool = True) -> pd.DataFrame:
    """Return each latent's nearest decoder direction in another SAE, and the cosine between them.

    Models that were trained apart share no basis, so between their SAEs expect no more than the `random` baseline.

    Args:
        sae: A SAELens SAE.
        other: Another SAE, whose decoder directions are in the same space. An SAE of centroids and one of activations
            are refused, as are two of unlike activations, such as the residual stream's and some heads'.
        seed: Seeds the random directions. The global generator is left alone.
        progress: Whether to show a progress bar.

    Returns:
        A row for each `latent` of `sae`, with the `nearest` latent of `other` and their `cosine`. `random` is the
        cosine with the nearest of as many random directions as `other` has latents.

    Example:
        >>> similarity = lch.sae.dictionary_similarity(sae, sae)
    """
    _require_one_space(sae, other)
    directions = sae.W_dec.float()
    other_directions = other.W_dec.to(directions.device, torch.float32)
    if directions.shape[1] != other_directions.shape[1]:
        raise CentroidError(
            f"These SAEs have {directions.shape[1]} and {other_directions.shape[1]} dimensions. Cosines need one size."
        )
    generator = torch.Generator().manual_seed(seed)
    random_directions = torch.randn(other_directions.shape, generator=generator, device="cpu").to(other_directions)
    with Processes().bar(2 * len(directions), "Compare", shown=progress, delay=2, unit=" latents") as bar:
        in_other = _nearest_directions(directions, other_directions, bar)
        in_random = _nearest_directions(directions, random_directions, bar)
    return pd.DataFrame(
        {
            "latent": range(len(directions)),
            "nearest": in_other.index_of_nearest,
            "cosine": in_other.cosine,
            "random": in_random.cosine,
        }
    )


def _require_one_space(sae: SAE, other: SAE) -> None:
    """Refuse two SAEs whose metadata shows that their decoders' directions are in different spaces."""
    space = decoder_space(sae)
    other_space = decoder_space(other)
    spaces = {space, other_space}
    may_be_alike = None in spaces or (UNKNOWN_SPACE in spaces and CENTROID_SPACE not in spaces)
    if space != other_space and not may_be_alike:
        raise CentroidError(
            f"One of these SAEs decodes to {space} and the other to {other_space}, so a cosine between their "
            "directions means nothing. Compare them by what they do to the model, with lch.sae.evaluate."
        )


class _Matches(NamedTuple):
    """The nearest candidate to each of some directions."""

    index_of_nearest: Int[np.ndarray, " latent"]
    """Which candidate it is."""
    cosine: Float[np.ndarray, " latent"]
    """The cosine between the direction and that candidate."""


def _nearest_directions(
    directions: Float[Tensor, "latent d"], candidates: Float[Tensor, "candidate d"], bar: tqdm
) -> _Matches:
    """Return the candidate with the highest cosine to each direction. It takes a few at a time, to save memory."""
    unit_candidates = normalize(candidates, dim=1)
    block_size = _VALUES_AT_ONCE // len(candidates) + 1
    indices = []
    cosines = []
    for block in normalize(directions, dim=1).split(block_size):
        best = (block @ unit_candidates.T).max(dim=1)
        indices.append(best.indices)
        cosines.append(best.values)
        bar.update(len(block))
    return _Matches(torch.cat(indices).cpu().numpy(), torch.cat(cosines).cpu().numpy())
