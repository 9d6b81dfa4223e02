"""What every public function shares: a mistake in its arguments is named, and a warning points at the user's line.

`public` checks a call's arguments against the signature and its type hints only after the call has failed, so whatever
works is never refused. The one exception is a word such as "no" for a boolean option, which Python would take as true.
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
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import wraps
from typing import Any, TypeVar

from tqdm import tqdm

from lch_lens.errors import CentroidError

Public = TypeVar("Public", bound=Callable[..., Any])

_PACKAGE_FOLDER = os.path.dirname(__file__) + os.sep
_OPEN_DATA_OPTIONS = ("column", "label_column", "split", "subset", "streaming", "limit", "encoding")
_WORDS_FOR_FALSE = ("no", "n", "false", "off", "0")
_CAUSED_BY_MISTAKES = (TypeError, AttributeError, ValueError, RuntimeError)
"""The errors that an argument of the wrong kind may cause somewhere inside a call."""


class ArgumentError(CentroidError, TypeError):
    """An argument is unknown, missing, or of the wrong kind."""


class UnknownArgument(ArgumentError):
    """A keyword was passed on as an argument of the model, whose forward pass doesn't take it either.

    Args:
        name: The keyword.
        model: The name of the model's class.
        valid_names: The keywords that would have worked, of which the nearest is suggested.
    """

    def __init__(self, name: str, model: str, valid_names: Iterable[str]) -> None:
        self.name = name
        self.model = model
        self.valid_names = set(valid_names)
        if name in _OPEN_DATA_OPTIONS:
            remedy = f"Pass lch.open_data(data, {name}=...) as the data."
        else:
            remedy = _suggest_keyword(name, self.valid_names) or "Check its spelling, with help() on the function."
        super().__init__(
            f"{name}= is neither an option of this function nor an argument of {model}'s forward pass. {remedy}"
        )

    def __reduce__(self) -> tuple[type[UnknownArgument], tuple[str, str, set[str]]]:
        """Let the error be pickled for other processes. By default, `__init__` would be given only the message."""
        return type(self), (self.name, self.model, self.valid_names)


def _suggest_keyword(mistyped: str, valid_names: Iterable[str]) -> str:
    """Return "Did you mean ...=?" with the valid keyword nearest to a mistyped one, or "" if none is near."""
    candidates = sorted(set(valid_names) - {mistyped})
    # By its letters alone, "position" is nearer to the model's "position_ids" than to our "pos".
    abbreviated = re.sub("positions?$", "pos", mistyped)
    if abbreviated in candidates:
        return f"Did you mean {abbreviated}=?"
    nearest = difflib.get_close_matches(mistyped, candidates, n=1)
    return f"Did you mean {nearest[0]}=?" if nearest else ""


def warn(message: str) -> None:
    """Issue a `UserWarning` that points at the user's own line, however deep inside lch_lens it arises."""
    stacklevel = 2
    for level, (frame, _) in enumerate(traceback.walk_stack(sys._getframe()), start=1):
        file = frame.f_code.co_filename
        # contextlib's frames lie between a user's `with` and our context managers.
        if not (file.startswith(_PACKAGE_FOLDER) or file.endswith("contextlib.py")):
            stacklevel = level
            break
    with tqdm.external_write_mode(file=sys.stderr):  # Otherwise the warning would run on from a progress bar's line.
        warnings.warn(message, stacklevel=stacklevel)


def public(function_or_class: Public) -> Public:
    """Make a function, or a class's constructor and public methods, explain a mistake in the arguments of a call."""
    if inspect.isclass(function_or_class):
        _wrap_methods(function_or_class)
        return function_or_class
    return typing.cast(Public, _wrap_function(function_or_class))


def _wrap_methods(cls: type) -> None:
    """Replace the constructor and public methods that a class defines with ones that explain a mistaken argument."""
    for name, member in list(vars(cls).items()):
        if name.startswith("_") and name != "__init__":
            continue
        if isinstance(member, classmethod | staticmethod):
            setattr(cls, name, type(member)(_wrap_function(member.__func__)))
        elif inspect.isfunction(member):
            setattr(cls, name, _wrap_function(member))


def _wrap_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a wrapper of `function` that raises an `ArgumentError` if a wrong argument makes the call fail."""
    parameters = inspect.signature(function).parameters
    boolean_options = {name for name, parameter in parameters.items() if isinstance(parameter.default, bool)}
    boolean_options.add("prepend_bos")  # It defaults to None, or is among the model's arguments.
    # A method's `KeyError` or `IndexError` is left as it is, since callers of a container catch those.
    is_method = "self" in parameters
    suspect_errors = _CAUSED_BY_MISTAKES if is_method else (*_CAUSED_BY_MISTAKES, LookupError)

    @wraps(function)
    def call_and_explain(*args: Any, **kwargs: Any) -> Any:
        """Call the function. If it fails and an argument is at fault, say which; leave any other error as it is."""
        _refuse_words_for_false(kwargs, boolean_options)
        try:
            return function(*args, **kwargs)
        except UnknownArgument as error:
            # Where it was raised, only the model's arguments were known. The user may have meant one of ours.
            valid_names = [*error.valid_names, *parameters, *_names_in_backticks(function.__doc__ or "")]
            raise UnknownArgument(error.name, error.model, valid_names) from None
        except CentroidError:
            raise
        except suspect_errors as error:
            mistake = _describe_mistake(function, args, kwargs)
            if mistake is None:
                raise
            raise ArgumentError(mistake) from error

    return call_and_explain


def _refuse_words_for_false(kwargs: Mapping[str, Any], boolean_options: Collection[str]) -> None:
    """Refuse a string such as "no" or "False" for a boolean option. It would silently count as true."""
    for name, value in kwargs.items():
        if name in boolean_options and isinstance(value, str) and value.lower() in _WORDS_FOR_FALSE:
            raise ArgumentError(f"{name}= takes True or False, and the text {value!r} would count as True.")


def _names_in_backticks(docstring: str) -> list[str]:
    """Return the identifiers that a docstring quotes, to suggest for a mistyped keyword. A signature may lack some."""
    quoted = docstring.split("`")[1::2]
    return [text for text in quoted if text.isidentifier()]


def _describe_mistake(function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> str | None:
    """Return a message if a failed call's arguments don't fit the function's signature or type hints, or else None."""
    # Importing lch_lens loads this module, and must stay quick.
    import numpy as np
    import typeguard

    signature = inspect.signature(function)
    function_name = function.__qualname__.removesuffix(".__init__")
    try:
        arguments = signature.bind(*args, **kwargs).arguments
    except TypeError as error:
        unknown = re.search(r"unexpected keyword argument '(\w+)'", str(error))
        suggestion = _suggest_keyword(unknown[1], signature.parameters) if unknown else ""
        return f"{function_name}: {error}. {suggestion}".strip()
    for name, hint in typing.get_type_hints(function).items():
        if name not in arguments:
            continue
        value = arguments[name]
        if isinstance(value, np.generic):  # NumPy's numbers pass for Python's.
            value = value.item()
        try:
            typeguard.check_type(value, hint)
        except typeguard.TypeCheckError as error:
            return f"In {function_name}, {name}= is of the wrong kind: {error}"
    return None
