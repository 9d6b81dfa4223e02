"""The checksum of an SAE's `sae_weights.safetensors`.

It lies in that file's own header. SAELens ignores it, and writes none when a user saves a changed copy of the SAE. A
checksum in the config would be copied along with the config, and the changed SAE would then seem damaged.
"""

from __future__ import annotations

import hashlib
from pathlib import Path

import safetensors
import safetensors.torch
from sae_lens import SAE
from sae_lens.constants import SAE_WEIGHTS_FILENAME

from lch_lens.errors import DataError
from lch_lens.files import checksum, read_tensors

_CHECKSUM_KEY = "lch_lens.sha256"
_ZEROED_FLOAT = bytes(4)


def weights_with_checksum(path: Path) -> bytes:
    """Return the bytes of a SAELens weights file with a checksum in its header, by which `load` detects damage."""
    tensors, _ = read_tensors(path)
    return safetensors.torch.save(tensors, {_CHECKSUM_KEY: checksum(tensors, "")})


def require_undamaged_weights(folder: Path, sae: SAE) -> None:
    """Refuse an SAE that was just read from a folder, if `train_sae` wrote its weights and they are now damaged."""
    path = folder / SAE_WEIGHTS_FILENAME
    with safetensors.safe_open(path, "pt") as file:
        expected = (file.metadata() or {}).get(_CHECKSUM_KEY)
        if expected is None:
            is_damaged = _is_interrupted_copy(path, sae)
        else:
            names = file.keys()
            tensors = {name: file.get_tensor(name) for name in names}
            is_damaged = checksum(tensors, "") != expected
    if is_damaged:
        raise DataError(f"The SAE in {folder} is damaged: {path.name} doesn't match its checksum. Copy it again.")


def _is_interrupted_copy(path: Path, sae: SAE) -> bool:
    """Return whether a weights file of version 1, which has its checksum only in the config, was only partly copied.

    A mismatch with the config's checksum may be a user's own change to the weights. So it counts as damage only if the
    file also ends in the zeros that an interrupted copy leaves.
    """
    record = sae.cfg.metadata.lch_lens or {}
    if record.get("version") != 1 or "weights_sha256" not in record:
        return False
    content = path.read_bytes()
    return content.endswith(_ZEROED_FLOAT) and hashlib.sha256(content).hexdigest() != record["weights_sha256"]
