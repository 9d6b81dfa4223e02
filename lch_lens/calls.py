"""What every public function shares: a mistake in its arguments is named, and a warning points at the user's line.

Arguments are judged only after a call has failed, so whatever works is never refused. The one exception is a word such
as "no" for a switch, which Python takes as true.
"""

from __future__ import annotations

import difflib
import inspect
import os
import re
import sys
import traceback
import typing
import warnings
from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any, TypeVar

from lch_lens.errors import CentroidError

Public = TypeVar("Public", bound=Callable[..., Any])
_HOME = os.path.dirname(__file__) + os.sep
_OF_DATA = ("column", "label_column", "split", "subset", "streaming", "limit", "encoding")


class ArgumentError(CentroidError, TypeError):
    """An argument is unknown, missing, or of the wrong kind."""


class UnknownArgument(ArgumentError):
    """A keyword reached the model, which doesn't take it either."""

    def __init__(self, name: str, model: str, known: Iterable[str]) -> None:
        self.name, self.model, self.known = name, model, set(known)
        super().__init__(
            f"{name}= is neither an option of this function nor an argument of {model}'s forward pass. "
            + (
                f"Pass lch.open_data(data, {name}=...) as the data."
                if name in _OF_DATA
                else _suggestion(name, self.known) or "Check its spelling, with help() on the function."
            )
        )

    def __reduce__(self) -> Any:
        return type(self), (self.name, self.model, self.known)


def _suggestion(name: str, known: Iterable[str]) -> str:
    others = sorted(set(known) - {name})
    # By its letters alone, "position" is nearer to the model's "position_ids" than to "pos".
    shortened = [short] if (short := re.sub("positions?$", "pos", name)) in others else []
    nearest = shortened or difflib.get_close_matches(name, others, n=1)
    return f"Did you mean {nearest[0]}=?" if nearest else ""


def warn(message: str) -> None:
    """Warn at the nearest line outside lch_lens."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
    ours = (file.startswith(_HOME) or file.endswith("contextlib.py") for file in files)
    warnings.warn(message, stacklevel=next((level for level, is_ours in enumerate(ours, start=1) if not is_ours), 2))


def public(thing: Public) -> Public:
    """Make a function, or a class's constructor and methods, explain a mistake in its arguments."""
    if inspect.isclass(thing):
        for name, member in list(vars(thing).items()):
            function = getattr(member, "__func__", member)
            if inspect.isfunction(function) and (name == "__init__" or not name.startswith("_")):
                setattr(thing, name, public(function) if member is function else type(member)(public(function)))
        return thing

    parameters = inspect.signature(thing).parameters
    switches = {"prepend_bos", *(name for name, each in parameters.items() if isinstance(each.default, bool))}
    # A container's `KeyError` or `IndexError` is one that callers catch.
    explicable: Any = (TypeError, AttributeError, ValueError, RuntimeError, *[LookupError] * ("self" not in parameters))

    @wraps(thing)
    def explained(*args: Any, **kwargs: Any) -> Any:
        for name in switches.intersection(kwargs):
            if isinstance(word := kwargs[name], str) and word.lower() in ("no", "n", "false", "off", "0"):
                raise ArgumentError(f"{name}= takes True or False, and the text {word!r} would count as True.")
        try:
            return thing(*args, **kwargs)
        except UnknownArgument as error:
            own = [*parameters, *(thing.__doc__ or "").split("`")[1::2]]
            raise UnknownArgument(error.name, error.model, [*error.known, *filter(str.isidentifier, own)]) from None
        except CentroidError:
            raise
        except explicable as error:
            if (mistake := _mistake(thing, args, kwargs)) is None:
                raise
            raise ArgumentError(mistake) from error

    return typing.cast(Public, explained)


def _mistake(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    """Return what is wrong with a call's arguments, if anything is."""
    import numpy as np
    import typeguard

    signature, name = inspect.signature(function), function.__qualname__.removesuffix(".__init__")
    try:
        given = signature.bind(*args, **kwargs).arguments
    except TypeError as error:
        unknown = re.search(r"unexpected keyword argument '(\w+)'", str(error))
        return f"{name}: {error}. {_suggestion(unknown[1], signature.parameters) if unknown else ''}".strip()
    for key, hint in typing.get_type_hints(function).items():
        try:
            if key in given:  # NumPy's numbers pass for Python's.
                typeguard.check_type(given[key].item() if isinstance(given[key], np.generic) else given[key], hint)
        except typeguard.TypeCheckError as error:
            return f"In {name}, {key}= is of the wrong kind: {error}"
    return None
