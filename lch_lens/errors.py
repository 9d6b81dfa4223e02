"""The errors that lch_lens raises in place of a number it cannot vouch for, and checks of options that raise them."""

from numbers import Integral


class CentroidError(ValueError):
    """A request was refused. The message gives the cause and the remedy."""


class SpanError(CentroidError):
    """A span doesn't exist on this model, didn't run, or has no centroid."""


class ProcessedWeightsError(CentroidError):
    """TransformerLens's weight processing changed this centroid, and it can't be recovered."""


class DataError(CentroidError):
    """A file, a dataset or one of its examples can't be used."""


_LARGEST_VALUES = {
    "batch_size": 2**20,
    "buffer_size": 2**30,
    "d_sae": 2**24,
    "grid": 2**12,
    "k": 2**24,
    "n_controls": 2**20,
    "n_draws": 2**20,
    "n_samples": 2**20,
    "n_steps": 2**12,
    "pack": 2**24,
    "steps": 2**20,
    "train_batch_size": 2**20,
}
"""The largest value of each option that sizes a tensor. With more, a call would only run out of memory."""

_OUT_OF_MEMORY_PHRASES = ("out of memory", "can't allocate memory", "not enough memory")
"""What torch says on an accelerator, on a CPU, and on a CPU under Windows."""


def check_count(name: str, value: object, *, least: int = 1) -> None:
    """Refuse the option `name` if it isn't a whole number of at least `least`, or is too large for any memory."""
    if not isinstance(value, Integral) or int(value) < least:
        raise CentroidError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    if name in _LARGEST_VALUES and int(value) > _LARGEST_VALUES[name]:
        raise CentroidError(f"{name}={value} is past the limit of {_LARGEST_VALUES[name]:,}. Pass less.")


def check_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    """Refuse the option `name` if its value isn't one of `choices`."""
    if value not in choices:
        raise CentroidError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether an error says that memory ran out. Code that catches `RuntimeError` should let that one through.

    torch has a class for it only on a GPU. On a CPU it raises a plain `RuntimeError`, so the message has to be read.
    """
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    return isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in _OUT_OF_MEMORY_PHRASES)
