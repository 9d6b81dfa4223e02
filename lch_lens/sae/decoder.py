"""Fitting a centroid SAE's second decoder, from its codes to its MLP's output.

An SAE's own decoder gives back centroids, which aren't part of the forward pass. But a token's codes say which linear
map the MLP applies to it, so they also predict what the MLP outputs. A ridge regression from the codes to that output
gives a second decoder, with which the SAE can be spliced in as a transcoder is. Only the sparse codes are
kept for it (`sparse_regression.py`), so memory is linear in the number of latents.
"""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from sae_lens import SAE
from torch import nn

from lch_lens.calls import public
from lch_lens.data.batching import Batches, Preprocessor
from lch_lens.data.distributed import Processes
from lch_lens.data.rows import Rows
from lch_lens.errors import DataError
from lch_lens.latents.coverage import coverage_of
from lch_lens.latents.dictionary import with_training_bos
from lch_lens.latents.metadata import RowMetadata
from lch_lens.latents.mlp_latents import MlpLatents
from lch_lens.latents.output_decoder import attach_decoder
from lch_lens.sae.sae_files import load, save_decoder
from lch_lens.sae.sparse_regression import SparseRegression

_ROWS_PER_LATENT = 64
_MIN_ROWS = 2**15
_FIRINGS_PER_LATENT = 2**13
_MIN_FIRINGS = 2**24
"""Reading also stops at this many firings, or as many for each latent, so that dense codes can't fill the memory."""
_ROWS_AT_ONCE = 256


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
    least 32,768, or until it ends. Only the tokens that the SAE covers count.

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
    coverage = coverage_of(latents.sae, model, preprocessor.known_tokenizer)
    fit_decoder_to_rows(latents.sae, map(coverage.select, all_rows), progress=progress)
    if folder is not None:
        save_decoder(latents.sae, folder)
    return latents.sae


@torch.no_grad()
def fit_decoder_to_rows(sae: SAE, batches: Iterable[Rows], *, progress: bool = False) -> None:
    """Fit and attach an SAE's decoder to its MLP's output. It reads only as many batches of rows as it needs.

    Each row must have both the MLP's centroid and, as its activation, the MLP's output.
    """
    n_latents = sae.cfg.d_sae
    n_rows_wanted = max(_MIN_ROWS, _ROWS_PER_LATENT * n_latents)
    most_firings = max(_MIN_FIRINGS, _FIRINGS_PER_LATENT * n_latents)
    regression = SparseRegression(n_latents)
    with Processes().bar(n_rows_wanted, "Fit the decoder", shown=progress, delay=2, unit=" tokens") as bar:
        for rows in batches:
            centroid_blocks = rows.centroids[0].split(_ROWS_AT_ONCE)
            output_blocks = rows.activations[0].split(_ROWS_AT_ONCE)
            for centroids, outputs in zip(centroid_blocks, output_blocks, strict=True):
                regression.add(sae.encode(centroids.to(sae.W_dec)).to_dense(), outputs)
            Processes().advance(bar, len(rows.example))
            if regression.n_rows >= n_rows_wanted or regression.n_firings >= most_firings:
                break
    if regression.n_firings == 0:
        raise DataError("No latent fires on this data, so there is no decoder to fit. Pass data like the SAE's own.")
    attach_decoder(sae, *regression.solve())
