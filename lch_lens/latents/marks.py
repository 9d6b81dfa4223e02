"""Telling whether two SAEs are the same, by their marks.

A *mark* is a fingerprint of an SAE, which `dictionary.fingerprint` computes. It ends the keys of the SAE's units, as in
"latents.3.mlp_out.MARK". This module doesn't import SAELens, so files can be checked without it.

A mark is three digests, joined by "-". The last two are of all that the SAE computes with, rounded to bfloat16 and to
float16. A copy of the SAE in either dtype shares that digest with the original. The first is of a sample of the
decoder, and is the whole mark in older files.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable

from lch_lens.models.parts.layer_units import SAE_KINDS


def is_same_sae(mark: str, other: str) -> bool:
    """Return whether two marks are of one SAE, perhaps in two dtypes."""
    sample, *digests = mark.split("-")
    other_sample, *other_digests = other.split("-")
    if not (digests and other_digests):  # One is from an older file.
        return sample == other_sample
    return any(digest == other_digest for digest, other_digest in zip(digests, other_digests, strict=True))


def are_among(marks: Iterable[str], others: Collection[str]) -> bool:
    """Return whether each SAE in `marks` is also in `others`. Plain `in` would miss a copy in another dtype."""
    return all(any(is_same_sae(mark, other) for other in others) for mark in marks)


def are_nested(marks: Collection[str], others: Collection[str]) -> bool:
    """Return whether one set of SAEs holds all of the other. Then SAEs were added or left out, but none replaced."""
    return are_among(marks, others) or are_among(others, marks)


def _is_of_an_sae(key: str) -> bool:
    """Return whether a group of units' key names an SAE's latents or error, and so ends in that SAE's mark."""
    return key.startswith(SAE_KINDS)


def without_mark(key: str) -> str:
    """Return a key without its SAE's mark, such as "latents.3.mlp_out". Other keys, such as "heads.3", have none."""
    return key.rpartition(".")[0] if _is_of_an_sae(key) else key


def mark_in(key: str) -> str:
    """Return the mark that ends the key of an SAE's latents or error."""
    return key.rpartition(".")[2]


def marks_in(keys: Iterable[str]) -> list[str]:
    """Return the mark of each SAE that the keys of some groups of units name, once. Keys like "heads.3" name none."""
    return list(dict.fromkeys(mark_in(key) for key in keys if _is_of_an_sae(key)))


def matching_key(key: str, keys: Iterable[str]) -> str | None:
    """Return the first of `keys` that names the same group of units as `key`, or None, to look up saved values by.

    It needn't be equal to `key`, since one SAE has other marks in another dtype or in an older file.
    """
    for other in keys:
        if without_mark(other) != without_mark(key):
            continue
        if not _is_of_an_sae(key) or is_same_sae(mark_in(key), mark_in(other)):
            return other
    return None
