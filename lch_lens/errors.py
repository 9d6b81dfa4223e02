"""The errors that lch_lens raises in place of a number it cannot vouch for."""

from numbers import Integral


class CentroidError(ValueError):
    """A request was refused. The message gives the cause and the remedy."""


class SpanError(CentroidError):
    """A span doesn't exist on this model, didn't run, or has no centroid."""


class ProcessedWeightsError(CentroidError):
    """TransformerLens's weight processing changed this centroid, and it can't be recovered."""


class DataError(CentroidError):
    """A file, a dataset or one of its examples can't be used."""


LIMITS = {
    **dict.fromkeys(["n_samples", "n_draws", "batch_size", "train_batch_size", "steps", "n_controls"], 2**20),
    **dict.fromkeys(["d_sae", "k", "pack"], 2**24),
    **dict.fromkeys(["n_steps", "grid"], 2**12),
    "buffer_size": 2**30,
}
"""The largest value of some options. Beyond it, a call could only end with the memory."""


def check_count(name: str, value: object, *, least: int = 1) -> None:
    """Refuse an option that isn't a whole number of at least `least`, or that is past its limit."""
    if not isinstance(value, Integral) or int(value) < least:
        raise CentroidError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    if name in LIMITS and int(value) > LIMITS[name]:
        raise CentroidError(f"{name}={value} is past the limit of {LIMITS[name]:,}. Pass less.")


def check_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    """Refuse an option that isn't one of `choices`."""
    if value not in choices:
        raise CentroidError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
