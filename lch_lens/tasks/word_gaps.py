"""Whether ordinary writing puts a space between a prompt and its answer, judged from their characters alone.

The prompt's last character picks the rule: there is one each for punctuation, quotation marks, digits, other signs and
letters. A rule says "space" or "none" only where the other reading is implausible. Otherwise it says "unclear", and the
user is asked, since a wrong guess would silently score other tokens.
"""

from __future__ import annotations

import re
import unicodedata
from typing import Literal

Gap = Literal["space", "none", "unclear"]
"""What lies between a prompt and its answer."""

_UNSPACED_SCRIPT = re.compile("CJK|IDEOGRAPHIC|HIRAGANA|KATAKANA|HALFWIDTH|FULLWIDTH|THAI|LAO|KHMER|MYANMAR|TIBETAN")
"""How Unicode's names begin, for the letters of scripts that put no spaces between words."""
_PUNCTUATION = ".,:;?!)"
_QUOTES = "\"'“”‘’«»‹›`"
_SPACED_SIGNS = (" =", " ==", " ->", " =>", " →", " —", " –")
"""The signs that have a space after them if they have one before."""
_SUFFIXES = {"es", "ed", "en", "er", "ers", "est", "ing", "ly", "ness", "less", "ful", "able", "ish", "self", "selves"}
"""English suffixes. After a rare or made-up word, the tokenizer gives no sign that they belong to it."""
_CONTRACTIONS = {"ll", "re", "ve", "em"}
"""What may follow an apostrophe within a word, as in "we'll"."""

# Unicode's general categories.
_OPENING_BRACKET = "Ps"
_CURRENCY_SIGN = "Sc"
_SYMBOLS = (_CURRENCY_SIGN, "Sm", "So")

# These match the end of a prompt.
_JOINING_END = re.compile(r"(\w[-‐–—/]|[^\W_]_|://|[¿¡]|[\w)\]](==?|->|=>|→)|<\|\w+\|>|^<\w+>)\Z")
"""As in "well-", "and/", "max_", "3+4=" and a special token, which whatever follows is joined to."""
_JOINED_TO_A_NUMBER = re.compile(r"([\w)\]](\*\*|[<>!]=|[-+*/^<>×÷−])|[=(\[][-−]|#)\Z")
"""As in "3+", "x=-" and "#", which a number is joined to."""
_SPACED_OPERATOR = re.compile(r"[\d)] [+*/×÷<>]\Z")
"""As in "3 +", where the operator has a space before it."""
_WORD_ENDING_IN_A_SIGN = re.compile(r"(\d ?%|\w\+\+|\b[CF]#)\Z")
"""As in "50%", "C++" and "C#"."""
_PYTHON_KEYWORD = re.compile(r"(:\n(.*\n)*[ \t]+(return|yield)|^[ \t]*(from \S+ )?import \S+ as)\Z", re.MULTILINE)
"""Python code that a name must follow, such as "import numpy as"."""

# These match the end of the text before a quotation mark.
_BEFORE_OPENING_QUOTE = re.compile(r"(^|[\s(\[{=:])\Z")
_BEFORE_CLOSING_QUOTE = re.compile(r"[\w.,!?)]\Z")
_BEFORE_CLOSING_APOSTROPHE = re.compile(r"(\w\ws|(^|\s)['‘]\w+|\w[.!?])\Z")
"""A plural's possessive, a quoted word or a quoted sentence, unlike the starts of "don't" and "l'homme"."""

_SIGN_OF_CODE = re.compile(r"^\s|[=_{}\[<#@]|\w\(|\.\w\w")
"""Matches a line that is indented, or that has an operator, a call or a dotted name."""


def gap_by_characters(prompt: str, answer: str) -> Gap:
    """Return whether ordinary writing has a space between a prompt and its answer, or that this is unclear."""
    last = prompt[-1]
    if last.isspace() or _is_of_unspaced_script(last) or not _may_follow_a_space(answer):
        return "none"
    if prompt.endswith(_SPACED_SIGNS):
        return "space"
    if last in _PUNCTUATION:
        return _gap_after_punctuation(prompt, answer)
    if last in _QUOTES:
        return _gap_after_quote(prompt, answer)
    if last.isdecimal():
        # "17" and "32" make a year. But after "5", "th" is joined and "is" isn't.
        return "none" if answer[0].isdecimal() else "unclear"
    if is_letter(last):
        return _gap_after_letter(prompt, answer)
    return _gap_after_sign(prompt, answer)


def is_name_after_keyword(prompt: str, answer: str) -> bool:
    """Return whether the answer is a name that follows a Python keyword, as "np" follows "import numpy as".

    A space is then certain, however little the name looks like a word.
    """
    could_be_suffix = answer == "s" or answer in _SUFFIXES
    return answer.isidentifier() and not could_be_suffix and _PYTHON_KEYWORD.search(prompt) is not None


def is_letter(character: str) -> bool:
    """Return whether a character is a letter or an accent, of a script that puts spaces between words."""
    is_letter_or_mark = unicodedata.category(character).startswith(("L", "M"))
    return is_letter_or_mark and not _is_of_unspaced_script(character)


def _gap_after_letter(prompt: str, answer: str) -> Gap:
    """Return whether a space precedes the answer after a final letter: "space" between plain words, else "unclear"."""
    first = answer[0]
    last_word = prompt.split()[-1].lstrip("\"'“‘(")
    is_prose = all(is_letter(character) or character in "'’-" for character in last_word)
    if not (is_prose and (is_letter(first) or first.isdecimal())):
        return "unclear"
    if prompt[-1].isupper() and not first.islower():  # As in "CE" and "O", or "GPT" and "2".
        return "unclear"
    if first.isdecimal():
        return "space" if len(last_word) > 1 else "unclear"  # "x" and "1" may be one name.
    return "space" if _starts_with_whole_word(answer) else "unclear"


def _gap_after_punctuation(prompt: str, answer: str) -> Gap:
    """Return whether a space follows a prompt's final punctuation: yes in prose, not in a number, unclear in code."""
    mark = re.escape(prompt[-1])
    if prompt.endswith(".") and _starts_next_sentence(prompt, answer):
        return "space"
    is_between_digits = prompt[-2:-1].isdecimal() and answer[0].isdecimal()
    if is_between_digits:  # "3." and "14" are one number, but "1, 2," and "3" are a list.
        is_spaced_list = re.search(rf"\d{mark} \d", prompt) is not None
        return "space" if is_spaced_list else "none"
    # As in "os." and "path", or "a,b," and "c".
    has_mark_joined_to_letter = re.search(rf"{mark}[^\W\d]", prompt) is not None
    return "unclear" if prompt.endswith(".") or has_mark_joined_to_letter else "space"


def _starts_next_sentence(prompt: str, answer: str) -> bool:
    """Return whether the prompt's final full stop ends a sentence, unlike those in "x = torch.Tensor" and "the U.S"."""
    line = prompt.rpartition("\n")[2]
    if len(line.removesuffix(".").split()) < 2:
        return False
    starts_in_lower_case = line.lstrip("\"'“‘")[0].islower()
    if starts_in_lower_case or _SIGN_OF_CODE.search(line):
        return False
    next_word = answer.split()[0]
    is_capitalised = next_word[0].isupper() and not next_word[1:2].isupper()
    are_initials = len(next_word) == 1 and re.search(r"\b\w\.\Z", line) is not None
    return is_capitalised and not are_initials


def _gap_after_quote(prompt: str, answer: str) -> Gap:
    """Return whether a space follows a prompt's final quote: none if it opens, one if it closes, or else unclear."""
    mark = prompt[-1]
    before = prompt[:-1]
    completes_a_pair = mark in '"`' and prompt.count(mark) % 2 == 0
    if not completes_a_pair and _BEFORE_OPENING_QUOTE.search(before):
        has_closing_shape = mark in "”’»›"
        return "unclear" if has_closing_shape else "none"
    if mark in "'’":
        closes = _BEFORE_CLOSING_APOSTROPHE.search(before) is not None
    else:
        closes = (completes_a_pair or mark in "”»›") and _BEFORE_CLOSING_QUOTE.search(before) is not None
    is_new_word = _starts_with_whole_word(answer) and answer not in _CONTRACTIONS
    return "space" if closes and is_new_word else "unclear"


def _gap_after_sign(prompt: str, answer: str) -> Gap:
    """Return whether a space belongs between a prompt that ends in a sign, such as "(", "+" or "%", and its answer."""
    category = unicodedata.category(prompt[-1])
    if category == _OPENING_BRACKET or _JOINING_END.search(prompt):
        return "none"
    if answer[0].isdecimal():
        if category == _CURRENCY_SIGN or _JOINED_TO_A_NUMBER.search(prompt):
            return "none"
        return "space" if _SPACED_OPERATOR.search(prompt) else "unclear"
    if not _starts_with_whole_word(answer):
        return "unclear"
    if re.search(r"\s-\Z", prompt):  # A dash, unless it starts an option, as in "ls -" and "la".
        has_earlier_dash = re.search(r"\s- ", prompt) is not None
        return "space" if answer.istitle() or has_earlier_dash else "unclear"
    return "space" if _WORD_ENDING_IN_A_SIGN.search(prompt) else "unclear"


def _may_follow_a_space(answer: str) -> bool:
    """Return whether an answer could need a space before it, as a word or number can, but not ",", "'s" or " are"."""
    first = answer[0]
    if _is_of_unspaced_script(first):
        return False
    is_symbol = unicodedata.category(first) in _SYMBOLS and first != "<"  # "<" starts a special token.
    # A bracket, a quotation, a hashtag, a handle or a negative number.
    is_opening = first in "([“‘«¿¡" or re.match(r'["#@]\w|-\d', answer) is not None
    return is_letter(first) or first.isdecimal() or is_symbol or is_opening


def _starts_with_whole_word(answer: str) -> bool:
    """Return whether an answer starts with a word, and not with what may be the end of one, such as "s" or "ing"."""
    if not is_letter(answer[0]) or _script_of(answer[0]) == "HANGUL":  # Korean joins its particles to their words.
        return False
    word = answer.split()[0]
    return word not in _SUFFIXES and (len(word) > 1 or word in ("a", "I"))


def _script_of(character: str) -> str:
    """Return the first word of a character's Unicode name, which for a letter is its script, such as "LATIN"."""
    return unicodedata.name(character, "").partition(" ")[0]


def _is_of_unspaced_script(character: str) -> bool:
    """Return whether a character is a letter or a punctuation mark of a script that puts no spaces between words."""
    is_punctuation = unicodedata.category(character).startswith("P")
    is_wide_mark = is_punctuation and unicodedata.east_asian_width(character) == "W"
    return is_wide_mark or _UNSPACED_SCRIPT.match(_script_of(character)) is not None
