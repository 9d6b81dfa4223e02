"""An SAE on its own: its inference form, its identity, and how its texts were tokenised."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
import xxhash
from sae_lens import SAE, TrainingSAE

from lch_lens.errors import CentroidError
from lch_lens.files import checksum
from lch_lens.models import Anatomy
from lch_lens.models.pretrained.tokens import bos_of
from lch_lens.models.unhooked_calls import untapped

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
_ENTRIES_AT_ONCE = {"cpu": 2**20, "other": 2**26}


def for_inference(sae: Any) -> SAE:
    """Return an SAE whose codes of a row depend on that row alone. In training, BatchTopK's depend on the batch."""
    if not isinstance(sae, SAE):
        raise CentroidError(
            f"The first argument is an SAE, not a {type(sae).__name__}, and the second its model. Open one with "
            "lch.sae.load."
        )
    if not isinstance(sae, TrainingSAE):
        return sae
    with tempfile.TemporaryDirectory() as folder, torch.random.fork_rng(devices=[]):
        sae.save_inference_model(folder)
        own = SAE.load_from_disk(folder, device="cpu").to(sae.W_dec.device)
        for weight in own.parameters():
            weight.data = weight.data.clone()  # They may be mapped from the file.
    return own.eval()


def fingerprint(sae: SAE, *, with_output_decoder: bool = True) -> str:
    """Return an SAE's mark, which `marks.is_same_sae` compares. It is the same on every device.

    It covers the encoder, any thresholds, the decoder and the settings; and unless that is left out, the decoder to an
    MLP's output.
    """
    # This thread may be computing in float32, where nothing is rounded to half precision.
    return untapped(partial(_fingerprint, sae, with_output_decoder))


def _fingerprint(sae: SAE, with_output_decoder: bool) -> str:
    sample = sae.W_dec.detach()[:: max(1, sae.cfg.d_sae // 16), :16].cpu().bfloat16().contiguous()
    tensors = dict(sae.state_dict())
    if with_output_decoder:
        tensors |= {name: getattr(sae, name) for name in _OUTPUT_DECODER if hasattr(sae, name)}
    settings = {name: value for name in _SETTINGS if (value := getattr(sae.cfg, name, None))}
    if hasattr(sae.activation_fn, "k"):  # Encoding reads this copy of the config's.
        settings["activation_k"] = sae.activation_fn.k
    shapes = {name: list(tensor.shape) for name, tensor in tensors.items()}
    header = json.dumps([sae.cfg.architecture(), settings, shapes], sort_keys=True, default=str)
    digests = {dtype: xxhash.xxh3_64(header.encode()) for dtype in (torch.bfloat16, torch.float16)}
    for _, tensor in sorted(tensors.items()):
        for piece in tensor.detach().reshape(-1).split(_ENTRIES_AT_ONCE["cpu" if tensor.is_cpu else "other"]):
            for dtype, digest in digests.items():
                digest.update(piece.to(dtype).cpu().view(torch.uint8).numpy().data)
    sampled = checksum({"W_dec": sample}, str(sae.cfg.d_sae))[:8]
    return "-".join([sampled, *(digest.hexdigest()[:12] for digest in digests.values())])


def with_own_bos(sae: SAE, anatomy: Anatomy, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return a call's options, with the `prepend_bos` that the SAE was trained with unless they have one."""
    metadata = sae.cfg.metadata
    given = (metadata.lch_lens or {}).get("training", {}).get("model_kwargs", {}).get("prepend_bos")
    trained = {"True": True, "False": False}.get(given, metadata.prepend_bos)
    if options.get("prepend_bos") is not None or trained is None or bos_of(anatomy.model) is None:
        return dict(options)
    return {**options, "prepend_bos": bool(trained)}
