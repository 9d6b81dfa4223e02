"""The files of an SAE's folder: SAELens's config and weights, and beside them our decoder to an MLP's output.

SAELens refuses weights that it doesn't know, so that decoder has a file of its own, and SAELens alone can still open
the folder.
"""

from __future__ import annotations

import os
from pathlib import Path

import torch
from sae_lens import SAE
from sae_lens.constants import SAE_CFG_FILENAME

from lch_lens.calls import public
from lch_lens.errors import DataError, is_out_of_memory
from lch_lens.files import UNREADABLE, Format
from lch_lens.latents.dictionary import fingerprint
from lch_lens.latents.marks import is_same_sae
from lch_lens.latents.output_decoder import attach_decoder, output_decoder
from lch_lens.sae.weights_file import require_undamaged_weights

_DECODER_FILE = "output_decoder.safetensors"
_DECODER_FORMAT = Format("output_decoder", 2, "train_sae or fit_decoder")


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
    folder = Path(path).expanduser()
    if not (folder / SAE_CFG_FILENAME).is_file():
        raise DataError(f"{folder} holds no {SAE_CFG_FILENAME}, so it isn't an SAE's folder. Check the path.")
    try:
        sae = SAE.load_from_disk(folder, device="cpu")
    except (*UNREADABLE, TypeError) as error:
        if is_out_of_memory(error):
            raise
        raise DataError(f"The SAE in {folder} is damaged ({error!r:.200}). Copy it again.") from error
    require_undamaged_weights(folder, sae)
    sae = sae.to(device)
    if (folder / _DECODER_FILE).exists():
        _load_decoder(sae, folder / _DECODER_FILE)
    return sae


def save_decoder(sae: SAE, folder: Path) -> None:
    """Write an SAE's decoder to its MLP's output into its folder. If it has none, delete any earlier SAE's there."""
    path = folder / _DECODER_FILE
    if not hasattr(sae, "W_out"):
        path.unlink(missing_ok=True)
        return
    fields = {"sae": fingerprint(sae, with_output_decoder=False)}
    weight, bias = output_decoder(sae)
    _DECODER_FORMAT.save(path, {"W_out": weight, "b_out": bias}, fields)


def _load_decoder(sae: SAE, path: Path) -> None:
    """Attach the decoder in a file to an SAE. Refuse one that was fitted to other weights, whose latents differ."""
    tensors, fields = _DECODER_FORMAT.load(path)
    if not is_same_sae(fields["sae"], fingerprint(sae)):
        raise DataError(f"{path} is another SAE's, or this one has changed. Delete it, and call fit_decoder.")
    attach_decoder(sae, tensors["W_out"], tensors["b_out"])
