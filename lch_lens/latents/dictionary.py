"""An SAE on its own: its form for inference, its fingerprint, and how its texts were tokenised."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
import xxhash
from sae_lens import SAE, TrainingSAE
from torch import Tensor

from lch_lens.errors import CentroidError
from lch_lens.files import checksum
from lch_lens.models import Anatomy
from lch_lens.models.parts.unhooked_calls import untapped
from lch_lens.models.pretrained.tokens import bos_of

_SETTINGS = (
    "k",
    "apply_b_dec_to_input",
    "normalize_activations",
    "rescale_acts_by_decoder_norm",
    "max_iterations",
    "residual_threshold",
    "stop_on_duplicate_support",
)
"""The fields of a config that change what an SAE computes. Releases of SAELens add others that don't."""
_OUTPUT_DECODER = ("W_out", "b_out")
"""The attributes that hold a centroid SAE's second decoder, from its codes to the MLP's output."""
_ENTRIES_AT_ONCE_ON_CPU = 2**20
_ENTRIES_AT_ONCE_ON_DEVICE = 2**26
"""How many of a weight's entries are rounded and hashed at a time, so that it is never copied whole."""
_SAMPLE_SIZE = 16
"""The sample of a decoder has this many entries from each of about this many evenly spaced latents."""


def for_inference(sae: object) -> SAE:
    """Return an SAE whose codes of a row depend on that row alone, and refuse an argument that is no SAE.

    In training, a BatchTopK SAE's codes depend on the whole batch. So an SAE in its training form is converted, which
    SAELens does only by way of a file. Any other is returned as it is.
    """
    if not isinstance(sae, SAE):
        raise CentroidError(
            f"The first argument is an SAE, not a {type(sae).__name__}, and the second its model. Open one with "
            "lch.sae.load."
        )
    if not isinstance(sae, TrainingSAE):
        return sae
    # Making an SAE draws its first weights, which must not move the user's random numbers on.
    with tempfile.TemporaryDirectory() as folder, torch.random.fork_rng(devices=[]):
        sae.save_inference_model(folder)
        converted = SAE.load_from_disk(folder, device="cpu").to(sae.W_dec.device)
        for weight in converted.parameters():
            weight.data = weight.data.clone()  # It may be mapped from the file, which is about to be deleted.
    return converted.eval()


def fingerprint(sae: SAE, *, with_output_decoder: bool = True) -> str:
    """Return an SAE's mark: a hash by which saved results recognise it, through `marks.is_same_sae`, on any device.

    It covers the encoder, any thresholds, the decoder and the settings. With `with_output_decoder`, it also covers a
    centroid SAE's decoder to the MLP's output.
    """
    # This thread may be computing in float32, where nothing is rounded to half precision. `untapped` uses another.
    return untapped(partial(_compute_mark, sae, with_output_decoder))


def _compute_mark(sae: SAE, with_output_decoder: bool) -> str:
    """Return an SAE's fingerprint, as three digests joined by "-". Files hold it, so no step here may ever change."""
    tensors = dict(sae.state_dict())
    if with_output_decoder:
        tensors |= {name: getattr(sae, name) for name in _OUTPUT_DECODER if hasattr(sae, name)}
    shapes = {name: list(tensor.shape) for name, tensor in tensors.items()}
    header = json.dumps([sae.cfg.architecture(), _settings_of(sae), shapes], sort_keys=True, default=str)
    return "-".join([_digest_of_decoder_sample(sae), *_half_precision_digests(header, tensors)])


def _settings_of(sae: SAE) -> dict[str, object]:
    """Return the settings that change what an SAE computes, for its fingerprint. One that is off counts as absent."""
    settings = {name: getattr(sae.cfg, name) for name in _SETTINGS if getattr(sae.cfg, name, None)}
    if hasattr(sae.activation_fn, "k"):  # Encoding reads this copy of the config's `k`, and a user may change either.
        settings["activation_k"] = sae.activation_fn.k
    return settings


def _digest_of_decoder_sample(sae: SAE) -> str:
    """Return a hash of a few decoder entries. It starts an SAE's fingerprint, and in older files is all of it."""
    step = max(1, sae.cfg.d_sae // _SAMPLE_SIZE)
    sample = sae.W_dec.detach()[::step, :_SAMPLE_SIZE].cpu().bfloat16().contiguous()
    return checksum({"W_dec": sample}, str(sae.cfg.d_sae))[:8]


def _half_precision_digests(header: str, tensors: Mapping[str, Tensor]) -> list[str]:
    """Hash an SAE's tensors rounded to bfloat16, and to float16, so that a copy in either dtype shares one digest."""
    digests = {dtype: xxhash.xxh3_64(header.encode()) for dtype in (torch.bfloat16, torch.float16)}
    for name in sorted(tensors):
        entries = tensors[name].detach().reshape(-1)
        for piece in entries.split(_ENTRIES_AT_ONCE_ON_CPU if entries.is_cpu else _ENTRIES_AT_ONCE_ON_DEVICE):
            for dtype, digest in digests.items():
                digest.update(piece.to(dtype).cpu().view(torch.uint8).numpy().data)
    return [digest.hexdigest()[:12] for digest in digests.values()]


def with_training_bos(sae: SAE, anatomy: Anatomy, model_kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return a call's model arguments, with `prepend_bos` as it was in the SAE's training unless the user set it.

    An SAE that has only seen texts after a BOS token reconstructs others badly, and the other way round.
    """
    trained_with_bos = _prepend_bos_in_training(sae)
    if model_kwargs.get("prepend_bos") is not None or trained_with_bos is None or bos_of(anatomy.model) is None:
        return dict(model_kwargs)
    return {**model_kwargs, "prepend_bos": bool(trained_with_bos)}


def _prepend_bos_in_training(sae: SAE) -> bool | None:
    """Return whether an SAE's training texts began with BOS, by our record or else SAELens's. None if neither says."""
    metadata = sae.cfg.metadata
    training = (metadata.lch_lens or {}).get("training", {})
    recorded = training.get("model_kwargs", {}).get("prepend_bos")  # Arguments are recorded by their `repr`.
    return {"True": True, "False": False}.get(recorded, metadata.prepend_bos)
