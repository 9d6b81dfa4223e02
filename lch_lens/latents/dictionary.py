"""An SAE on its own: its inference form, its identity, and how its texts were tokenised."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping
from typing import Any

import torch
from sae_lens import SAE, TrainingSAE

from lch_lens.errors import CentroidError
from lch_lens.files import checksum
from lch_lens.models import Anatomy
from lch_lens.models.tokens import bos_of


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


def fingerprint(sae: SAE) -> str:
    """Return a short name that other SAEs don't share, and that a change of device or to bfloat16 keeps."""
    sample = sae.W_dec.detach()[:: max(1, sae.cfg.d_sae // 16), :16].cpu().bfloat16().contiguous()
    return checksum({"W_dec": sample}, str(sae.cfg.d_sae))[:8]


def with_own_bos(sae: SAE, anatomy: Anatomy, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return a call's options, with the `prepend_bos` that the SAE was trained with unless they have one."""
    metadata = sae.cfg.metadata
    given = (metadata.lch_lens or {}).get("training", {}).get("model_kwargs", {}).get("prepend_bos")
    trained = {"True": True, "False": False}.get(given, metadata.prepend_bos)
    if options.get("prepend_bos") is not None or trained is None or bos_of(anatomy.model) is None:
        return dict(options)
    return {**options, "prepend_bos": bool(trained)}
