"""Is this the same SAE? Its mark says, and ends the keys of its units, as in "latents.3.mlp_out.MARK".

A mark is three digests, joined by "-". The last two are of all that the SAE computes with, rounded to bfloat16 and to
float16. A copy in either dtype shares that digest with the original. The first is of a sample of the decoder, and is
the whole mark in older files.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable

from lch_lens.models.parts.layer_units import CODED


def is_same_sae(mark: str, other: str) -> bool:
    """Return whether two marks are of one SAE, perhaps in two dtypes."""
    sample, *digests = mark.split("-")
    other_sample, *other_digests = other.split("-")
    if not (digests and other_digests):
        return sample == other_sample
    return any(ours == theirs for ours, theirs in zip(digests, other_digests, strict=True))


def are_among(marks: Iterable[str], others: Collection[str]) -> bool:
    """Return whether each of some SAEs is one of some others."""
    return all(any(is_same_sae(mark, other) for other in others) for mark in marks)


def are_nested(marks: Collection[str], others: Collection[str]) -> bool:
    """Return whether one set of SAEs holds all of another, so that none can have been replaced."""
    return are_among(marks, others) or are_among(others, marks)


def without_mark(key: str) -> str:
    """Return the kind, the layer and any site of some units' key."""
    return key.rpartition(".")[0] if key.startswith(CODED) else key


def mark_in(key: str) -> str:
    """Return the mark in the key of an SAE's units."""
    return key.rpartition(".")[2]


def marks_in(keys: Iterable[str]) -> list[str]:
    """Return the mark of each SAE that has units with one of these keys."""
    return list(dict.fromkeys(mark_in(key) for key in keys if key.startswith(CODED)))


def matching_key(key: str, keys: Iterable[str]) -> str | None:
    """Return the one among some keys that names the same units, if any does."""
    candidates = (other for other in keys if without_mark(other) == without_mark(key))
    if key.startswith(CODED):
        candidates = (other for other in candidates if is_same_sae(mark_in(key), mark_in(other)))
    return next(candidates, None)
