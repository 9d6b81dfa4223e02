"""Refusals of a task's cells whose text may not be what its author meant. The user can waive them with `verbatim`.

In each function, `name` is how the message refers to the cell.
"""

from __future__ import annotations

import re
import unicodedata

from lch_lens.errors import DataError

_STRING_LITERAL = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""", re.DOTALL)
_OBJECT_REPR = re.compile(r"(tensor|array|frozenset|np\.\w+)\(.*\)|<PIL\..*>", re.DOTALL)
"""How Python prints a tensor, an array, a frozen set, a NumPy number or an image."""
_BRACKETED = re.compile(r"\[.*\]|\{.*\}|\(.*,.*\)", re.DOTALL)
_CONTAINER_SYNTAX = re.compile(r"np\.\w+|array|dtype=\w+|None|null|[\s,:.\[\]{}()-]")
"""All that a printed container holds besides its strings and the digits of its numbers."""
_MISSING_VALUE = re.compile(r"NA|N/A|n/a|nan|NaN|NULL|null|<NA>|#N/A|#[A-Z/0]+[!?]")
_ODD_SPACE = re.compile("[\u00a0\u00ad\u2000-\u200b\u202f\u205f\u2060\ufeff]")
"""Spaces that look like the ordinary one, and characters that can't be seen."""


def doubtful_cell_error(name: str, text: str, doubt: str, remedy: str) -> DataError:
    """Return the error for a cell whose `text` could mean two things.

    `doubt` completes the sentence "The cell is ..., which", and `remedy` is a sentence without its full stop.
    """
    return DataError(
        f"{name} is {text!r:.80}, which {doubt}. {remedy}. If it is meant as just that text, pass verbatim=True "
        "(--verbatim)."
    )


def refuse_written_out(name: str, text: str) -> None:
    """Refuse the text that pandas writes in a CSV for a list, a set, an array or a tensor. It isn't a real prompt."""
    stripped = text.strip()
    if _OBJECT_REPR.fullmatch(stripped) or _is_printed_container(stripped):
        raise doubtful_cell_error(
            name, text, "looks like a list or a set written out as text", "Save lists in .json, .jsonl or .parquet"
        )


def _is_printed_container(text: str) -> bool:
    """Return whether a text looks like a printed list, set or dict of numbers and strings. "[MASK]" doesn't."""
    if not _BRACKETED.fullmatch(text):
        return False
    with_strings_as_digits = _STRING_LITERAL.sub("0", text)
    items = _CONTAINER_SYNTAX.sub("", with_strings_as_digits)
    return items.isdecimal()


def refuse_missing(name: str, text: str) -> None:
    """Refuse what R, pandas or a spreadsheet writes where a value is missing, such as "NA" or "#NAME?"."""
    if _MISSING_VALUE.fullmatch(text):
        raise doubtful_cell_error(name, text, "may stand for a missing value", "Fill it in, or remove the row")


def refuse_invisible_characters(name: str, text: str) -> None:
    """Refuse a text with odd spaces or separate accents, as after pasting from a web page or a PDF.

    It looks like ordinary text, but has other tokens.
    """
    odd_space = _ODD_SPACE.search(text)
    if odd_space:
        character = odd_space[0]
        doubt = f"has a {unicodedata.name(character).lower()} ({character!a})"
        raise doubtful_cell_error(name, text, doubt, "Replace that with an ordinary space, or delete it")
    if len(unicodedata.normalize("NFC", text)) < len(text):
        doubt = "has accents that are stored apart from their letters"
        raise doubtful_cell_error(name, text, doubt, 'Join them with unicodedata.normalize("NFC", text)')
