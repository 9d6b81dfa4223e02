"""Keeping figures by hand between runs. They take minutes, and don't depend on the `trace` that they judge."""

import hashlib

import numpy as np


def kept(folder, question, compute):
    """Return the array that `compute` makes, from `folder` if it is there. `question` holds all that it depends on."""
    if folder is None:
        return compute()
    path = folder / f"{hashlib.sha256(repr(question).encode()).hexdigest()[:16]}.npy"
    if not path.exists():
        np.save(path, compute())
    return np.load(path)
