"""Rewording the library's messages for the command line.

Errors and warnings are written once, for Python: "Pass method="exact", or radius=0." Before the command prints one,
each argument becomes its flag and each span takes the command's spelling: "Pass --method exact, or --radius 0."
"""

from __future__ import annotations

import re
from collections.abc import Collection

_QUOTED_TEXT = r"(?<!\w)'.*?'(?!\w)"
"""Users' text in single quotes. It is matched only so that nothing inside it is reworded."""
_SPAN = r"Span\.(?P<constructor>mlp|attn|blocks)\((?P<layers>[-\d, ]+)\)"
_VALUE = r'"[^"]*"|-?[\d.]*\d|True|False|None|Span\(\)'
_WORD = (
    r"(?<![\w-])(?P<name>[a-z][a-z_]*)"
    rf"(?:(?P<equals>=| = )(?P<value>{_VALUE})?)?"
    r"(?: \((?P<flag>--[a-z-]+)(?: [^)]*)?\))?"
)
"""Any lower-case word, perhaps with "=" and a value, and perhaps with its flag in brackets: "size=3 (--size)"."""
_VERBS_AFTER_AN_ARGUMENT = (" must ", " doesn't ", " is a ", " is the ")
_RELOADING_LINE = "\n    model = "
"""Starts the Python code that some refusals end with. That code is to be copied, so it isn't reworded."""


def with_flags(message: str, flags: Collection[str]) -> str:
    """Return a message with a subcommand's `flags` in place of Python's arguments, and with its spelling of spans."""

    def reword(match: re.Match[str]) -> str:
        if match["constructor"]:
            return f"{match['constructor']}:{match['layers'].replace(', ', '-')}"
        text_after = message[match.end() :]
        if match["name"] and _is_an_argument(match, text_after):
            return _as_flag(match, text_after, flags)
        return match[0]

    prose, code_start, code = message.partition(_RELOADING_LINE)
    return re.sub(f"{_QUOTED_TEXT}|{_SPAN}|{_WORD}", reword, prose) + code_start + code


def _is_an_argument(word: re.Match[str], text_after: str) -> bool:
    """Return whether a word of an error message names a Python argument, to reword as a flag, and isn't English."""
    if word["equals"] or word["flag"] or "_" in word["name"]:
        return True
    return word.start() == 0 and text_after.startswith(_VERBS_AFTER_AN_ARGUMENT)


def _as_flag(argument: re.Match[str], text_after: str, flags: Collection[str]) -> str:
    """Return an argument and its value as they are typed on the command line, or say that only Python has it."""
    flag = argument["flag"] or f"--{argument['name'].replace('_', '-')}"
    value = argument["value"]
    if flag not in flags:
        return f"{argument[0]} (in Python)" if argument["equals"] == "=" else argument[0]
    if value is None or value == "True":
        # A value that the pattern didn't take, such as a quoted text, still follows and needs a space before it.
        value_follows = (argument["equals"] == " = " and value is None) or text_after.startswith("'")
        return f"{flag} " if value_follows else flag
    negated_flag = f"--no-{flag.removeprefix('--')}"
    if value == "False" and negated_flag in flags:
        return negated_flag
    return f"{flag} {_typed_value(flag, value)}"


def _typed_value(flag: str, value: str) -> str:
    """Spell a Python value from an error message as the user would type it after `flag` on the command line."""
    if value == "Span()":
        return ".."
    if value == "None":
        return "all" if flag == "--pos" else "left out"
    return re.sub(r'^"([a-z_]+)"$', r"\1", value)
