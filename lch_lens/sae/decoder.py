"""Fitting a centroid SAE's second decoder, from its codes to its MLP's output.

An SAE's own decoder gives back centroids, which aren't part of the forward pass. But a token's codes say which linear
map the MLP applies to it, so they also predict what the MLP outputs. A ridge regression from the codes to that output
gives a second decoder, with which the SAE can be spliced in as a transcoder is. The regression's normal equations are
summed batch by batch, so memory doesn't grow with the data, and are solved once at the end.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Float
from sae_lens import SAE
from torch import Tensor, nn

from lch_lens.calls import public
from lch_lens.data.batching import Batches, Preprocessor
from lch_lens.data.distributed import Processes
from lch_lens.data.rows import Rows
from lch_lens.engine.modes import to_float64
from lch_lens.errors import CentroidError, DataError
from lch_lens.latents.dictionary import with_training_bos
from lch_lens.latents.metadata import RowMetadata
from lch_lens.latents.mlp_latents import MlpLatents
from lch_lens.sae.bos_rows import without_bos
from lch_lens.sae.sae_files import attach_decoder, load, save_decoder

MAX_DECODER_LATENTS = 2**15
"""The widest SAE that gets a decoder. The normal equations hold a number for every pair of latents."""

_ROWS_PER_LATENT = 64
_MIN_ROWS = 2**15
_ROWS_AT_ONCE = 2048


@public
def fit_decoder(
    sae: SAE | str | os.PathLike[str],
    model: nn.Module,
    input: Any,
    *,
    batch_size: int | None = None,
    processor: Any = None,
    max_tokens: int | None = None,
    progress: bool = True,
    **model_kwargs: Any,
) -> SAE:
    """Give an SAE of an MLP's centroids a decoder to that MLP's output, so that its latents can be units of circuits.

    `train_sae` does this itself where it can. The input is read until it has given 64 tokens for each latent, and at
    least 32,768, or until it ends. An SAE of more than 32,768 latents is refused.

    Args:
        sae: The SAE; or its folder, to which the decoder is then added.
        model: The SAE's model.
        input: Texts, images, tensors, a dataset, or the `Path` of a file.
        batch_size: Examples in a forward pass. Defaults to up to 16, or a whole tensor, as fits in memory.
        processor: The tokenizer or image processor. Defaults to the model's.
        max_tokens: Cut texts to this length. By default, a text beyond the model's context is refused.
        progress: Whether to show a progress bar.
        **model_kwargs: `prepend_bos`, which defaults to the SAE's own, `template_options`, and other arguments of the
            model's forward pass.

    Returns:
        The SAE, with the decoder as `W_out` and `b_out`.

    Example:
        >>> lch.sae.fit_decoder(sae, model, Path("statements.csv"))
    """
    folder = Path(sae).expanduser() if isinstance(sae, str | os.PathLike) else None
    latents = MlpLatents(sae if folder is None else load(folder), model)
    anatomy = latents.anatomy
    preprocessor = Preprocessor(anatomy, processor, max_tokens, with_training_bos(latents.sae, anatomy, model_kwargs))
    # The maker of an activation SAE's rows gives both the centroids and the MLP's outputs.
    maker = replace(RowMetadata.of(latents.sae), kind="activations").row_maker(anatomy)
    all_rows = Batches(preprocessor, input, batch_size).map(maker)
    fit_decoder_to_rows(latents.sae, (without_bos(rows, preprocessor) for rows in all_rows), progress=progress)
    if folder is not None:
        save_decoder(latents.sae, folder)
    return latents.sae


@torch.no_grad()
def fit_decoder_to_rows(sae: SAE, batches: Iterable[Rows], *, progress: bool = False) -> None:
    """Fit and attach an SAE's decoder to its MLP's output. It reads only as many batches of rows as it needs.

    Each row must have both the MLP's centroid and, as its activation, the MLP's output.
    """
    n_latents = sae.cfg.d_sae
    if n_latents > MAX_DECODER_LATENTS:
        raise CentroidError(
            f"A decoder is fitted for up to {MAX_DECODER_LATENTS:,} latents, and this SAE has {n_latents:,}."
        )
    regression = _RidgeRegression(sae)
    n_rows_wanted = max(_MIN_ROWS, _ROWS_PER_LATENT * n_latents)
    with Processes().bar(n_rows_wanted, "Fit the decoder", shown=progress, delay=2, unit=" tokens") as bar:
        for rows in _join_small_batches(batches, n_rows_wanted):
            centroid_blocks = rows.centroids[0].split(_ROWS_AT_ONCE)
            output_blocks = rows.activations[0].split(_ROWS_AT_ONCE)
            for centroids, outputs in zip(centroid_blocks, output_blocks, strict=True):
                regression.add(centroids, outputs)
            Processes().advance(bar, len(rows.example))
    solution = regression.solve()
    attach_decoder(sae, weight=solution[:-1], bias=solution[-1])


def _join_small_batches(batches: Iterable[Rows], n_rows_wanted: int) -> Iterator[Rows]:
    """Yield batches joined into a few thousand rows each, and stop at the batch that reaches `n_rows_wanted`.

    Each update of the normal equations goes over a large matrix, so it should take in many rows at once.
    """
    pending: list[Rows] = []
    n_rows_read = 0
    for rows in batches:
        pending.append(rows)
        n_rows_read += len(rows.example)
        if n_rows_read >= n_rows_wanted:
            break
        if sum(len(part.example) for part in pending) >= _ROWS_AT_ONCE:
            joined_rows = Rows.concatenate(pending)
            pending = []
            yield joined_rows
    if pending:
        yield Rows.concatenate(pending)


class _RidgeRegression:
    """The normal equations of a regression from an SAE's codes to its MLP's outputs.

    The codes get a last column of ones, whose coefficients are the bias.
    """

    def __init__(self, sae: SAE) -> None:
        self._sae = sae
        n_columns = sae.cfg.d_sae + 1
        self._gram = to_float64(sae.W_dec.new_zeros(n_columns, n_columns))
        """The sum of ``codesᵀ codes``."""
        self._cross_products: Float[Tensor, "latent+1 d_out"] | None = None
        """The sum of ``codesᵀ outputs``."""
        self._n_firings = 0

    def add(self, centroids: Float[Tensor, "row d"], outputs: Float[Tensor, "row d_out"]) -> None:
        """Add some tokens to the normal equations that predict the MLP's `outputs` from the codes of `centroids`."""
        codes = self._sae.encode(centroids.to(self._sae.W_dec)).to_dense()
        codes = to_float64(nn.functional.pad(codes, (0, 1), value=1))
        transposed_codes = codes.T.to_sparse()
        self._gram.addmm_(transposed_codes, codes)
        products = transposed_codes @ to_float64(outputs).to(codes)
        self._cross_products = products if self._cross_products is None else self._cross_products + products
        self._n_firings += int(codes[:, :-1].count_nonzero())

    def solve(self) -> Float[Tensor, "latent+1 d_out"]:
        """Return each latent's direction in the MLP's output, then the bias. It alters the sums, so call it once."""
        if self._cross_products is None or self._n_firings == 0:
            raise DataError(
                "No latent fires on this data, so there is no decoder to fit. Pass data like the SAE's own."
            )
        # The penalty is as if each latent had fired once more, at the typical size, and added nothing to the output.
        # That keeps a rare latent from being fitted to its few rows.
        squared_values = self._gram.diagonal()[:-1]
        squared_values += squared_values.sum() / self._n_firings
        return torch.cholesky_solve(self._cross_products, torch.linalg.cholesky(self._gram)).float()
