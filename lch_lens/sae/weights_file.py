"""The checksum of an SAE's `sae_weights.safetensors`.

It lies in that file's own header. SAELens ignores it, and writes none when a user saves a changed copy of the SAE. A
checksum in the config would go with such a copy, which would then seem damaged.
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

_KEY = "lch_lens.sha256"


def with_checksum(path: Path) -> bytes:
    """Return the content of a file that SAELens wrote, with a checksum of its tensors."""
    tensors, _ = read_tensors(path)
    return safetensors.torch.save(tensors, {_KEY: checksum(tensors, "")})


def require_whole(folder: Path, sae: SAE) -> None:
    """Refuse the weights of an SAE that was just read from a folder, if we wrote them and they are damaged."""
    path = folder / SAE_WEIGHTS_FILENAME
    with safetensors.safe_open(path, "pt") as file:
        expected = (file.metadata() or {}).get(_KEY)
        if expected is None:
            is_damaged = _has_zeroed_tail(path, sae)
        else:
            names = file.keys()
            is_damaged = checksum({name: file.get_tensor(name) for name in names}, "") != expected
    if is_damaged:
        raise DataError(f"The SAE in {folder} is damaged: {path.name} doesn't match its checksum. Copy it again.")


def _has_zeroed_tail(path: Path, sae: SAE) -> bool:
    """A record of version 1 has the checksum only in the config. So a mismatch there may be a user's own change, and
    counts only with the zeros that an interrupted copy leaves."""
    record = sae.cfg.metadata.lch_lens or {}
    if record.get("version") != 1 or "weights_sha256" not in record:
        return False
    content = path.read_bytes()
    return content.endswith(bytes(4)) and hashlib.sha256(content).hexdigest() != record["weights_sha256"]
