"""Cells whose text could mean something else than it says."""

from __future__ import annotations

import re
import unicodedata

from lch_lens.errors import DataError

_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""", re.DOTALL)
_CONSTRUCTOR = re.compile(r"(tensor|array|frozenset|np\.\w+)\(.*\)|<PIL\..*>", re.DOTALL)
_BRACKETED = re.compile(r"\[.*\]|\{.*\}|\(.*,.*\)", re.DOTALL)
_BETWEEN_ITEMS = re.compile(r"np\.\w+|array|dtype=\w+|None|null|[\s,:.\[\]{}()-]")
_MISSING = re.compile(r"NA|N/A|n/a|nan|NaN|NULL|null|<NA>|#N/A|#[A-Z/0]+[!?]")
_ODD_SPACE = re.compile("[\u00a0\u00ad\u2000-\u200b\u202f\u205f\u2060\ufeff]")
"""Spaces that look like the ordinary one, and characters that can't be seen."""


def doubtful(name: str, text: str, doubt: str, remedy: str) -> DataError:
    """Return the refusal of a cell, which `name` refers to."""
    return DataError(
        f"{name} is {text!r:.80}, which {doubt}. {remedy}. If it is meant as just that text, pass verbatim=True "
        "(--verbatim)."
    )


def refuse_written_out(name: str, text: str) -> None:
    """Refuse what pandas writes in a CSV for a list, a set, an array or a tensor."""
    stripped = text.strip()
    items = _BETWEEN_ITEMS.sub("", _QUOTED.sub("0", stripped))
    if _CONSTRUCTOR.fullmatch(stripped) or (_BRACKETED.fullmatch(stripped) and items.isdecimal()):
        raise doubtful(
            name, text, "looks like a list or a set written out as text", "Save lists in .json, .jsonl or .parquet"
        )


def refuse_missing(name: str, text: str) -> None:
    """Refuse what R, pandas or a spreadsheet writes where a value is missing."""
    if _MISSING.fullmatch(text):
        raise doubtful(name, text, "may stand for a missing value", "Fill it in, or remove the row")


def refuse_unseen(name: str, text: str) -> None:
    """Refuse a text that would have other tokens than it seems to, as after pasting from a page or a PDF."""
    if odd := _ODD_SPACE.search(text):
        doubt = f"has a {unicodedata.name(odd[0]).lower()} ({odd[0]!a})"
        raise doubtful(name, text, doubt, "Replace that with an ordinary space, or delete it")
    if len(unicodedata.normalize("NFC", text)) < len(text):
        doubt = "has accents that are stored apart from their letters"
        raise doubtful(name, text, doubt, 'Join them with unicodedata.normalize("NFC", text)')
