"""Fetching a pretrained SAE from one of SAELens's releases."""

from __future__ import annotations

import difflib

from sae_lens import SAE
from sae_lens.loading.pretrained_saes_directory import get_pretrained_saes_directory

from lch_lens.errors import DataError, is_out_of_memory
from lch_lens.files import UNREADABLE


def load_from_release(release: str, sae_id: str) -> SAE:
    """Return `SAE.from_pretrained(release, sae_id)`, on the CPU. A release may also be a Hugging Face repository."""
    _require_listed(release, sae_id)
    try:
        return SAE.from_pretrained(release, sae_id)
    except (*UNREADABLE, TypeError) as error:
        if is_out_of_memory(error):
            raise
        raise DataError(
            f"SAELens couldn't fetch {sae_id!r} of {release!r} ({error!r:.200}). Check the names and the connection, "
            "or give a folder."
        ) from error


def _require_listed(release: str, sae_id: str) -> None:
    """Refuse a name that SAELens's catalogue lacks, before any download, and suggest the nearest that it has."""
    catalogue = get_pretrained_saes_directory()
    if release in catalogue:
        ids = catalogue[release].saes_map
        if sae_id not in ids:
            nearest = difflib.get_close_matches(sae_id, ids, n=3, cutoff=0)
            raise DataError(f"The release {release!r} has no SAE {sae_id!r}. Its nearest ids are {nearest}.")
    elif "/" not in release:
        nearest = difflib.get_close_matches(release, catalogue, n=3, cutoff=0)
        raise DataError(f"SAELens has no release {release!r}. The nearest are {nearest}.")
