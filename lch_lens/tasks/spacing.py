"""The space between a prompt and its answer.

Most tokenizers make a space part of the word that follows it. So "The keys" with "are", and "The keys " with "are",
both mean the tokens of "The keys" and then " are". Where the answer could as well continue the prompt's last word, as
"s" does after "The key", the task is refused until `separator=` says which is meant. So is a word after any sign
that no rule here knows.
"""

from __future__ import annotations

import json
import re
import unicodedata
from dataclasses import dataclass, replace
from typing import Literal

import torch

from lch_lens.data.batching import Preprocessor
from lch_lens.data.example import Example
from lch_lens.errors import CentroidError, DataError
from lch_lens.models.pretrained.tokens import Chat, vocabulary_texts
from lch_lens.tasks.answers import Answer, first_parts, with_first_parts
from lch_lens.tasks.task import Case

Gap = Literal["space", "none", "unclear"]
_UNSPACED_SCRIPT = re.compile("CJK|IDEOGRAPHIC|HIRAGANA|KATAKANA|HALFWIDTH|FULLWIDTH|THAI|LAO|KHMER|MYANMAR|TIBETAN")
"""How Unicode's names begin, for the letters of scripts that put no spaces between words."""
_PUNCTUATION = ".,:;?!)"
_SPACED_SIGNS = (" =", " ==", " ->", " =>", " →", " —", " –")
"""Those that have a space after them if they have one before."""
_ENDINGS = {"es", "ed", "en", "er", "ers", "est", "ing", "ly", "ness", "less", "ful", "able", "ish", "self", "selves"}
"""English suffixes. After a rare or made-up word, the tokenizer gives no sign that they belong to it."""
_CONTRACTIONS = {"ll", "re", "ve", "em"}
_QUOTES = "\"'“”‘’«»‹›`"
_JOINING_END = re.compile(r"(\w[-‐–—/]|[^\W_]_|://|[¿¡]|[\w)\]](==?|->|=>|→)|<\|\w+\|>|^<\w+>)\Z")
"""As in "well-", "and/", "max_", "3+4=" and a special token, which whatever follows is joined to."""
_BEFORE_A_NUMBER = re.compile(r"([\w)\]](\*\*|[<>!]=|[-+*/^<>×÷−])|[=(\[][-−]|#)\Z")
"""As in "3+", "x=-" and "#", which a number is joined to."""
_KEYWORD_END = re.compile(r"(:\n(.*\n)*[ \t]+(return|yield)|^[ \t]*(from \S+ )?import \S+ as)\Z", re.MULTILINE)
"""Python that a name must follow."""
_CONTEXT = 64
"""How many of a prompt's last tokens are read, if it was given as tokens."""


@dataclass(frozen=True)
class Spaced:
    """An example whose space is where the model's tokenizer has it."""

    case: Case
    adds_space: bool = False
    """Whether a space is still to be put after its halves, as a token of its own."""


class Spacing:
    """Places the spaces of a task's examples, for one decoder-only model."""

    def __init__(self, preprocessor: Preprocessor, *, as_written: bool) -> None:
        """With `as_written`, a space may move from a prompt to its answers, but none is added or dropped."""
        self._preprocessor = preprocessor
        self._as_written = as_written
        self._known_ids: dict[str, list[int] | None] = {}

    def spaced(self, case: Case) -> Spaced:
        """Return an example with the space in its place."""
        is_text = isinstance(case.prompt.value, str)
        parts = [*first_parts(case.toward), *first_parts(case.versus)]
        texts = sorted(part for part in parts if isinstance(part, str))
        if not (is_text or texts) or not (prompt := self._text_of(case.prompt)):
            return Spaced(case)
        if not self._as_written:
            _refuse_several_spaces(case.prompt.name, prompt if is_text else prompt.rstrip(" "), texts)
        if is_text and prompt.endswith(" "):
            return self._with_final_space(case, prompt, parts)
        # Whoever lists both "Paris" and " Paris" means each as it is.
        bare = [] if self._as_written else [text for text in texts if f" {text}" not in texts]
        words = [text for text in bare if self._needs_space(case.prompt.name, prompt, text)]
        if is_text and words and len(words) == len(parts) and all(map(self._space_stands_alone, words)):
            return Spaced(_without_final_spaces(case), adds_space=True)
        case = _with_spaced_answers(case, words)
        other = self._text_of(case.counterfactual) if case.counterfactual else ""
        if other.endswith(" ") and not self._as_written and (words or any(map(self._starts_word, parts))):
            case = _without_final_spaces(case)
        return Spaced(case)

    def tokenised(self, half: Example, *, adds_space: bool) -> Example:
        """Return a prompt or a counterfactual, which is a text, as tokens."""
        if adds_space and not isinstance(half.value, Chat):
            return replace(half, value=self._preprocessor.tensor(replace(half, value=f"{half.value!s} ")))
        tokens = self._preprocessor.tensor(half)
        if adds_space:  # A chat template may trim a message, so the space follows the template's text.
            tokens = torch.cat([tokens, tokens.new_tensor(self._preprocessor.answer_ids(" ", "toward"))])
        return replace(half, value=tokens)

    def _with_final_space(self, case: Case, prompt: str, parts: list[str | int]) -> Spaced:
        """Return an example whose prompt ends in a space."""
        if not prompt.strip():
            return Spaced(case)
        may_drop = not self._as_written and not prompt[-2].isspace()  # An indentation keeps its width.
        if not parts:
            # Whatever follows takes the space, unless it may be a number and the tokenizer parts the two.
            stays = bool(re.search(r"\d", prompt)) and self._space_stands_alone("0")
            return Spaced(_without_final_spaces(case), adds_space=stays) if may_drop else Spaced(case)
        bare = [part for part in parts if not self._starts_word(part)]
        if not (bare or may_drop):
            return Spaced(case)
        # A token's number is taken as it is.
        if bare == parts and all(isinstance(part, int) or self._space_stands_alone(part) for part in parts):
            return Spaced(_without_final_spaces(case), adds_space=True)
        taking_space = bare if may_drop else parts
        texts = [part for part in taking_space if isinstance(part, str)]
        if len(texts) < len(taking_space):
            raise DataError(
                f"The prompt of {case.prompt.name} ends in a space, which belongs to some of its answers, but can't be "
                "added to those that are token numbers. Remove the space, or give every answer as a text."
            )
        return Spaced(_with_spaced_answers(_without_final_spaces(case), texts))

    def _needs_space(self, name: str, prompt: str, answer: str) -> bool:
        gap = _gap_by_characters(prompt, answer)
        if gap == "none" or (self._ids(answer) and self._ids(answer) == self._ids(f" {answer}")):
            return False
        if _is_name_after_keyword(prompt, answer):
            return True
        is_between_letters = _is_letter(prompt[-1]) and _is_letter(answer[0])
        if gap == "unclear" or (is_between_letters and self._may_be_one_word(prompt.split()[-1], answer)):
            ending = prompt[-30:]
            raise DataError(
                f"The answer of {name} could be meant as {ending + answer!r} or as {f'{ending} {answer}'!r}. Pass "
                'separator="" (--separator) to join answers as they are written, or separator=" " to put a space '
                "before each. An answer that starts with a space needs neither."
            )
        return True

    def _may_be_one_word(self, last_word: str, answer: str) -> bool:
        """Return whether the tokenizer knows the two better joined than apart, or hardly knows the answer."""
        word = answer.split()[0]
        alone = self._ids(f" {word}")
        if alone is None or (not word.isascii() and len(alone) > 1):
            return True
        joined = self._ids(f" {last_word}{word}")
        apart = self._ids(f" {last_word} {word}")
        return joined is not None and apart is not None and len(joined) < len(apart)

    def _space_stands_alone(self, answer: str) -> bool:
        """Return whether a space before an answer is a token of its own, as before a digit in Llama and Qwen."""
        spaced = self._ids(f" {answer}")
        return spaced is not None and spaced[1:] == self._ids(answer)

    def _starts_word(self, part: str | int) -> bool:
        """Return whether an answer, which may be a token's number, starts with a space."""
        if isinstance(part, str):
            return part.startswith(" ")
        tokenizer = self._preprocessor.tokenizer
        return part < len(tokenizer) and vocabulary_texts(tokenizer, [part])[0].startswith(" ")

    def _ids(self, text: str) -> list[int] | None:
        """Return a text's tokens where it follows a prompt, or None if the vocabulary lacks some of it."""
        if text not in self._known_ids:
            try:
                self._known_ids[text] = self._preprocessor.answer_ids(text, "toward")
            except CentroidError:
                self._known_ids[text] = None
        return self._known_ids[text]

    def _text_of(self, prompt: Example) -> str:
        """Return the text that an answer follows. In a chat, that is what the assistant has said so far."""
        if isinstance(prompt.value, Chat):
            return prompt.value.prefill
        if isinstance(prompt.value, str):
            return prompt.value
        return "" if prompt.tokens is None else self._preprocessor.tokenizer.decode(prompt.tokens[-_CONTEXT:].tolist())


def _gap_by_characters(prompt: str, answer: str) -> Gap:
    """Return what lies between a prompt and its answer in ordinary writing."""
    last = prompt[-1]
    first = answer[0]
    if last.isspace() or _is_unspaced(last) or not _may_follow_a_space(answer):
        return "none"
    if prompt.endswith(_SPACED_SIGNS):
        return "space"
    if last in _PUNCTUATION:
        return _gap_after_punctuation(prompt, answer)
    if last in _QUOTES:
        return _gap_after_quote(prompt, answer)
    if last.isdecimal():
        return "none" if first.isdecimal() else "unclear"  # "17" and "32" are a year, but "5" and "th" or "is"?
    if not _is_letter(last):
        return _gap_after_sign(prompt, answer)
    last_word = prompt.split()[-1].lstrip("\"'“‘(")
    is_prose = all(_is_letter(character) or character in "'’-" for character in last_word)
    if not (is_prose and (_is_letter(first) or first.isdecimal())):
        return "unclear"
    if last.isupper() and not first.islower():  # As in "CE" and "O", or "GPT" and "2".
        return "unclear"
    if first.isdecimal():
        return "space" if len(last_word) > 1 else "unclear"
    return "space" if _is_whole_word(answer) else "unclear"


def _may_follow_a_space(answer: str) -> bool:
    """Return whether an answer starts like a word, a number or a symbol, unlike "," and "'s" and " are"."""
    first = answer[0]
    if _is_unspaced(first):
        return False
    is_symbol = unicodedata.category(first) in ("Sc", "Sm", "So") and first != "<"  # That starts a special token.
    is_opening = first in "([“‘«¿¡" or re.match(r'["#@]\w|-\d', answer) is not None
    return _is_letter(first) or first.isdecimal() or is_symbol or is_opening


def _is_whole_word(answer: str) -> bool:
    """Return whether an answer starts with a word, and not with what may be the end of one."""
    if not _is_letter(answer[0]) or _script_of(answer[0]) == "HANGUL":  # Korean joins its particles to their words.
        return False
    word = answer.split()[0]
    return word not in _ENDINGS and (len(word) > 1 or word in "aI")


def _is_name_after_keyword(prompt: str, answer: str) -> bool:
    return answer.isidentifier() and answer not in {"s", *_ENDINGS} and _KEYWORD_END.search(prompt) is not None


def _gap_after_quote(prompt: str, answer: str) -> Gap:
    """Return the gap after a quotation mark or an apostrophe. Its place tells whether it opens or closes."""
    mark = prompt[-1]
    before = prompt[:-1]
    closes_a_pair = mark in '"`' and prompt.count(mark) % 2 == 0
    if not closes_a_pair and re.search(r"(^|[\s(\[{=:])\Z", before):
        return "unclear" if mark in "”’»›" else "none"
    if mark in "'’":  # Unlike those in "don't" and "l'homme", these end a possessive or a quotation.
        closes = re.search(r"(\w\ws|(^|\s)['‘]\w+|\w[.!?])\Z", before) is not None
    else:
        closes = (closes_a_pair or mark in "”»›") and re.search(r"[\w.,!?)]\Z", before) is not None
    return "space" if closes and _is_whole_word(answer) and answer not in _CONTRACTIONS else "unclear"


def _gap_after_sign(prompt: str, answer: str) -> Gap:
    """Return the gap after a character that is no letter, digit, quote or sentence's punctuation."""
    category = unicodedata.category(prompt[-1])
    if category == "Ps" or _JOINING_END.search(prompt):  # Ps is an opening bracket, and Sc a currency sign.
        return "none"
    if answer[0].isdecimal():
        if category == "Sc" or _BEFORE_A_NUMBER.search(prompt):
            return "none"
        return "space" if re.search(r"[\d)] [+*/×÷<>]\Z", prompt) else "unclear"
    if not _is_whole_word(answer):
        return "unclear"
    if re.search(r"\s-\Z", prompt):  # A dash, unless it starts an option, as in "ls -" and "la".
        return "space" if answer.istitle() or re.search(r"\s- ", prompt) else "unclear"
    return "space" if re.search(r"(\d ?%|\w\+\+|\b[CF]#)\Z", prompt) else "unclear"


def _starts_next_sentence(prompt: str, answer: str) -> bool:
    """Return whether a final full stop ends a sentence, unlike those in "x = torch.Tensor" and "the U.S"."""
    line = prompt.rpartition("\n")[2]
    words = line.removesuffix(".").split()
    if len(words) < 2 or line.lstrip("\"'“‘")[0].islower() or re.search(r"^\s|[=_{}\[<#@]|\w\(|\.\w\w", line):
        return False
    next_word = answer.split()[0]
    are_initials = len(next_word) == 1 and re.search(r"\b\w\.\Z", line) is not None
    return next_word[0].isupper() and not next_word[1:2].isupper() and not are_initials


def _gap_after_punctuation(prompt: str, answer: str) -> Gap:
    mark = re.escape(prompt[-1])
    if prompt.endswith(".") and _starts_next_sentence(prompt, answer):
        return "space"
    if prompt[-2:-1].isdecimal() and answer[0].isdecimal():  # "3." and "14" are one number, unless in a list.
        return "space" if re.search(rf"\d{mark} \d", prompt) else "none"
    is_code = prompt.endswith(".") or re.search(rf"{mark}[^\W\d]", prompt)  # As in "os." and "path", or "a,b," and "c".
    return "unclear" if is_code else "space"


def _script_of(character: str) -> str:
    return unicodedata.name(character, "").partition(" ")[0]


def _is_unspaced(character: str) -> bool:
    """Return whether it is a letter or a punctuation mark of a script that puts no spaces between words."""
    is_wide_mark = unicodedata.category(character)[0] == "P" and unicodedata.east_asian_width(character) == "W"
    return is_wide_mark or _UNSPACED_SCRIPT.match(_script_of(character)) is not None


def _is_letter(character: str) -> bool:
    """Return whether it is a letter or an accent, of a script that puts spaces between words."""
    return unicodedata.category(character)[0] in "LM" and not _is_unspaced(character)


def _refuse_several_spaces(name: str, prompt: str, answers: list[str]) -> None:
    """Refuse a run of spaces between a prompt and its answer, unless it indents a line."""
    if not prompt.rpartition("\n")[2].strip():
        return
    if prompt.endswith("  ") or any(answer.startswith("  ") and answer.strip() for answer in answers):
        raise DataError(
            f"There are several spaces between the prompt of {name} and its answer. Leave one, or if they are meant, "
            'pass separator="" (--separator).'
        )


def _with_spaced_answers(case: Case, texts: list[str]) -> Case:
    """Return an example with a space before each answer that begins with one of these texts."""
    spaced = {text: f" {text}" for text in texts}

    def changed(answer: Answer | None) -> Answer | None:
        return None if answer is None else with_first_parts(answer, spaced)

    return replace(case, toward=changed(case.toward), versus=changed(case.versus)) if texts else case


def _without_final_spaces(case: Case) -> Case:
    """Return an example without the last space of each half that ends in one."""
    counterfactual = case.counterfactual and _without_final_space(case.counterfactual)
    return replace(case, prompt=_without_final_space(case.prompt), counterfactual=counterfactual)


def _without_final_space(half: Example) -> Example:
    if isinstance(half.value, Chat):
        if not half.value.prefill.endswith(" "):
            return half
        *earlier, reply = json.loads(half.value)
        return replace(half, value=Chat.of([*earlier, reply | {"content": reply["content"][:-1]}]) or half.value)
    return replace(half, value=half.value.removesuffix(" ")) if isinstance(half.value, str) else half
