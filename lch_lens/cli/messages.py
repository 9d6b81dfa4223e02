"""Messages are written for Python. On the command line they name flags."""

from __future__ import annotations

import re
from collections.abc import Collection

_QUOTED = r"(?<!\w)'.*?'(?!\w)"
"""Users' own text, which stays as it is."""
_VALUE = r'"[^"]*"|-?[\d.]*\d|True|False|None|Span\(\)'
_OPTION = rf"(?<![\w-])(?P<name>[a-z][a-z_]*)(?:(?P<equals>=| = )(?P<value>{_VALUE})?)?"
_OPTION += r"(?: \((?P<flag>--[a-z-]+)(?: [^)]*)?\))?"
_SPAN = r"Span\.(?P<kind>mlp|attn|blocks)\((?P<layers>[-\d, ]+)\)"


def with_flags(message: str, flags: Collection[str]) -> str:
    """Return a message with a command's flags in place of Python's arguments and spans."""

    def rewritten(match: re.Match[str]) -> str:
        if match["kind"]:
            return f"{match['kind']}:{match['layers'].replace(', ', '-')}"
        if not (name := match["name"]):
            return match[0]
        flag, value = match["flag"] or f"--{name.replace('_', '-')}", match["value"]
        is_subject = not match.start() and message[match.end() :].startswith(
            (" must ", " doesn't ", " is a ", " is the ")
        )
        if not (match["equals"] or match["flag"] or "_" in name or is_subject):
            return match[0]
        if flag not in flags:
            return match[0] + " (in Python)" * (match["equals"] == "=")
        if value in (None, "True"):
            return flag + " " * ((match["equals"] == " = " and not value) or message[match.end() :][:1] == "'")
        shown = {"Span()": "..", "None": "all" if flag == "--pos" else "left out"}.get(value, value)
        shown = re.sub(r'^"([a-z_]+)"$', r"\1", shown)
        return f"--no{flag[1:]}" if value == "False" and f"--no{flag[1:]}" in flags else f"{flag} {shown}"

    first, newline, rest = message.partition("\n    model = ")  # That line is Python, and is meant to be.
    return re.sub(f"{_QUOTED}|{_SPAN}|{_OPTION}", rewritten, first) + newline + rest
