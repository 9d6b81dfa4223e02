"""What every public function shares: a mistake in its arguments is named, and a warning points at the user's line.

Arguments are judged only after a call has failed, so whatever works is never refused. The one exception is a word such
as "no" for a switch, which Python takes as true.
"""

from __future__ import annotations

import builtins
import difflib
import inspect
import os
import re
import sys
import traceback
import types
import typing
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import wraps
from numbers import Integral, Real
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
        except (TypeError, AttributeError, LookupError, ValueError, RuntimeError) as error:
            if _is_our_own(error) or (mistake := _mistake(thing, args, kwargs)) is None:
                raise
            raise ArgumentError(mistake) from error

    return typing.cast(Public, explained)


def _is_our_own(error: Exception) -> bool:
    """Return whether lch_lens raised it on purpose, as a container does its `KeyError`, which callers may catch."""
    origin = traceback.extract_tb(error.__traceback__)[-1]
    return origin.filename.startswith(_HOME) and (origin.line or "").startswith("raise ")


def _mistake(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    """Return what is wrong with a call's arguments, if anything is."""
    signature, name = inspect.signature(function), function.__qualname__.removesuffix(".__init__")
    parameters = {key: each for key, each in signature.parameters.items() if key not in ("self", "cls")}
    leading = [key for key, each in parameters.items() if each.kind < each.VAR_POSITIONAL]
    usage = f"It is called as {name}({', '.join(leading)})."
    try:
        given = signature.bind(*args, **kwargs).arguments
    except TypeError as error:
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        if not takes_any and (unknown := [key for key in kwargs if key not in parameters]):
            return f"{name} has no option {unknown[0]}=. {_suggestion(unknown[0], parameters) or f'See help({name}).'}"
        return f"{name}: {error}. {usage}"
    for key in (
        key for key in given if key in parameters and parameters[key].kind is not inspect.Parameter.VAR_KEYWORD
    ):
        with suppress(AttributeError, TypeError):  # An annotation may need a module that was imported only for mypy.
            hint = parameters[key].annotation
            hint = eval(hint, {}, _Names(inspect.unwrap(function).__globals__)) if isinstance(hint, str) else hint
            if not _fits(given[key], hint):
                wanted = parameters[key].annotation
                if wanted.isidentifier() and typing.get_origin(hint):  # An alias's name tells users nothing.
                    wanted = re.sub(r"\w+\.(?=\w)", "", str(hint))
                return f"In {name}, {key}= takes {wanted}, not {type(given[key]).__name__}. {usage}"
    return None


class _Names(dict[str, Any]):
    """A module's names. One that it imports only for mypy stands for any class of that name."""

    def __missing__(self, name: str) -> Any:
        return getattr(builtins, name, None) or type(name, (), {})


def _fits(value: Any, hint: Any) -> bool:
    """Return whether a value is of an annotation's kind, as far as its class shows."""
    origin = typing.get_origin(hint) or hint
    if origin in (typing.Union, types.UnionType):
        return any(_fits(value, each) for each in typing.get_args(hint))
    if origin is typing.Literal:
        return value in typing.get_args(hint)
    kind: Any = {int: Integral, float: Real, None: type(None)}.get(origin, origin)
    is_plain_class = inspect.isclass(kind) and kind not in (Any, inspect.Parameter.empty)
    if not is_plain_class or kind.__module__.startswith("jaxtyping"):
        return True
    return isinstance(value, kind) or any(cls.__name__ == kind.__name__ for cls in type(value).__mro__)
