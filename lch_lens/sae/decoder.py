"""A centroid SAE's second decoder, to its MLP's output.

A token's codes say which linear map the MLP applies to it, so a least-squares decoder takes them to what the MLP gives.
With that the SAE can be spliced in, as a transcoder is.
"""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from sae_lens import SAE
from sae_lens.constants import SAE_CFG_FILENAME
from torch import Tensor, nn

from lch_lens.calls import public
from lch_lens.data.batching import Batches, Preprocessor
from lch_lens.data.rows import Rows
from lch_lens.engine.modes import widened
from lch_lens.errors import CentroidError, DataError
from lch_lens.files import UNREADABLE, Format
from lch_lens.latents.dictionary import fingerprint, with_own_bos
from lch_lens.latents.marks import is_same_sae
from lch_lens.latents.metadata import RowMetadata
from lch_lens.latents.mlp_latents import MlpLatents
from lch_lens.sae.row_stream import without_bos
from lch_lens.sae.weights_file import require_whole

DECODER, MOST_LATENTS = "output_decoder.safetensors", 2**15
_FORMAT = Format("output_decoder", 2, "train_sae or fit_decoder")
_ROWS_FOR_EACH_LATENT, _FEWEST_ROWS, _ROWS_AT_ONCE = 64, 2**15, 2048


@torch.no_grad()
def fit_to(sae: SAE, parts: Iterable[Rows]) -> None:
    """Give an SAE its decoder, from the first rows that have both centroids and outputs."""
    size, count, waiting = sae.cfg.d_sae, 0, list[Rows]()
    if size > MOST_LATENTS:
        raise CentroidError(f"A decoder is fitted for up to {MOST_LATENTS:,} latents, and this SAE has {size:,}.")
    gram, fired = widened(sae.W_dec.new_zeros(size + 1, size + 1)), 0
    products: Any = 0

    def take_in() -> None:
        nonlocal products, fired
        rows = Rows.joined(waiting)
        waiting.clear()
        for x, y in zip(*(own[0].split(_ROWS_AT_ONCE) for own in (rows.centroids, rows.activations)), strict=True):
            codes = widened(nn.functional.pad(sae.encode(x.to(sae.W_dec)).to_dense(), (0, 1), value=1))
            sparse = codes.T.to_sparse()
            gram.addmm_(sparse, codes)
            products, fired = products + sparse @ widened(y).to(codes), fired + int(codes[:, :-1].count_nonzero())

    for rows in parts:
        waiting.append(rows)
        if (count := count + len(rows.example)) >= max(_FEWEST_ROWS, _ROWS_FOR_EACH_LATENT * size):
            break
        if sum(len(own.example) for own in waiting) >= _ROWS_AT_ONCE:
            take_in()
    if waiting:
        take_in()
    if not fired:
        raise DataError("No latent fires on this data, so there is no decoder to fit. Pass data like the SAE's own.")
    # As if each latent had fired once more and added nothing, so that a rare one isn't fitted to its few rows.
    gram.diagonal()[:-1] += gram.diagonal()[:-1].sum() / fired
    solution = torch.cholesky_solve(products, torch.linalg.cholesky(gram)).float()
    _attach(sae, solution[:-1], solution[-1])


def _attach(sae: SAE, weight: Tensor, bias: Tensor) -> None:
    """SAELens refuses weights that it doesn't know, so these stay out of the SAE's own file."""
    with torch.inference_mode(False):
        for name, tensor in (("W_out", weight), ("b_out", bias)):
            sae.register_buffer(name, tensor.to(sae.W_dec, copy=True), persistent=False)


def save_decoder(sae: SAE, folder: Path) -> None:
    """Write an SAE's decoder into its folder, or remove another's if it has none."""
    if hasattr(sae, "W_out"):
        fields = {"sae": fingerprint(sae, with_output_decoder=False)}
        _FORMAT.save(folder / DECODER, {"W_out": sae.W_out, "b_out": sae.b_out}, fields)
    else:
        (folder / DECODER).unlink(missing_ok=True)


@public
def load(path: str | os.PathLike[str], device: torch.device | str = "cpu") -> SAE:
    """Open an SAE's folder as SAELens does, and with it any decoder to its MLP's output.

    Weights that `train_sae` wrote are checked against their checksum.

    Args:
        path: The folder.
        device: Where to put the SAE.

    Returns:
        The SAE.

    Example:
        >>> lch.train_sae(model, ["The cat", "A dog"], lch.Span.mlp(0), d_sae=8, training_tokens=64, out="a-sae")
        >>> sae = lch.sae.load("a-sae")
    """
    if not ((folder := Path(path).expanduser()) / SAE_CFG_FILENAME).is_file():
        raise DataError(f"{folder} holds no {SAE_CFG_FILENAME}, so it isn't an SAE's folder. Check the path.")
    try:
        sae = SAE.load_from_disk(folder, device="cpu").to(device)
    except (*UNREADABLE, TypeError) as error:
        raise DataError(f"The SAE in {folder} is damaged ({error!r:.200}). Copy it again.") from error
    require_whole(folder, sae)
    if (folder / DECODER).exists():
        tensors, fields = _FORMAT.load(folder / DECODER)
        if not is_same_sae(fields["sae"], fingerprint(sae)):
            raise DataError(
                f"{folder / DECODER} is another SAE's, or this one has changed. Delete it, and call fit_decoder."
            )
        _attach(sae, tensors["W_out"], tensors["b_out"])
    return sae


@public
def fit_decoder(sae: SAE | str | os.PathLike[str], model: nn.Module, input: Any, **options: Any) -> SAE:
    """Give an SAE of an MLP's centroids a decoder to that MLP's output, so that its latents can be units of circuits.

    `train_sae` does this itself. It takes one pass over up to 64 tokens for each latent, and at least 32,768.

    Args:
        sae: The SAE; or its folder, to which the decoder is then added.
        model: Its model.
        input: Texts, images, tensors, a dataset, or the `Path` of a file.
        **options: `batch_size`, `processor`, `max_tokens`, `prepend_bos` and the model's own arguments.

    Returns:
        The SAE, with the decoder as `W_out` and `b_out`.

    Example:
        >>> lch.sae.fit_decoder(sae, model, Path("statements.csv"))
    """
    folder = Path(sae).expanduser() if isinstance(sae, str | os.PathLike) else None
    latents = MlpLatents(sae if folder is None else load(folder), model)
    size, *given = (options.pop(name, None) for name in ("batch_size", "processor", "max_tokens"))
    preprocessor = Preprocessor(
        latents.anatomy, given[0], given[1], with_own_bos(latents.sae, latents.anatomy, options)
    )
    maker = replace(RowMetadata.of(latents.sae), kind="activations").maker(latents.anatomy)
    fit_to(latents.sae, (without_bos(maker(batch), preprocessor) for batch in Batches(preprocessor, input, size)))
    if folder is not None:
        save_decoder(latents.sae, folder)
    return latents.sae
