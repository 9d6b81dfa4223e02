"""Placing the space between a prompt and its answer where the model's tokenizer has it.

Most tokenizers make a space part of the word that follows it. So "The keys" with "are", and "The keys " with "are",
both mean the tokens of "The keys" and then " are". Some keep the space before a digit as a token of its own, which then
goes at the end of the prompt. Where the answer could as well continue the prompt's last word, as "s" does after "The
key", the task is refused until `separator=` says which is meant. So is a word after a sign that `word_gaps` has no rule
for.

A *half* is either of an example's two inputs: its prompt or its counterfactual.
"""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, replace

import torch

from lch_lens.data.batching import Preprocessor
from lch_lens.data.example import Example
from lch_lens.errors import CentroidError, DataError
from lch_lens.models.pretrained.tokens import Chat, vocabulary_texts
from lch_lens.tasks.answers import AnswerPart, first_parts, with_first_parts
from lch_lens.tasks.case import Case
from lch_lens.tasks.word_gaps import gap_by_characters, is_letter, is_name_after_keyword

_DECODED_TOKENS = 64
"""How many of a prompt's last tokens are decoded to see how it ends, if it was given as tokens."""
_QUOTED_CHARACTERS = 30
"""How much of a prompt's end a message quotes."""


@dataclass(frozen=True)
class SpacedCase:
    """An example whose space is where the model's tokenizer has it."""

    case: Case
    adds_space: bool = False
    """Whether a space is still to be put after the prompt and the counterfactual, as a token of its own."""


class Spacing:
    """Places the space between each prompt and its answers, for one decoder-only model."""

    def __init__(self, preprocessor: Preprocessor, *, as_written: bool) -> None:
        """With `as_written`, a space may move from a prompt to its answers, but none is added or dropped."""
        self._preprocessor = preprocessor
        self._as_written = as_written
        self._token_cache: dict[str, list[int] | None] = {}

    def place_space(self, case: Case) -> SpacedCase:
        """Put the space between prompt and answer where the tokenizer has it: on the answer, alone, or nowhere."""
        is_text = isinstance(case.prompt.value, str)
        answer_starts = [*first_parts(case.toward), *first_parts(case.versus)]
        answer_texts = sorted(part for part in answer_starts if isinstance(part, str))
        if not (is_text or answer_texts):  # Tokens and token numbers are taken as they are.
            return SpacedCase(case)
        prompt = self._text_before_answer(case.prompt)
        if not prompt:
            return SpacedCase(case)
        if not self._as_written:
            _refuse_several_spaces(case.prompt.name, prompt if is_text else prompt.rstrip(" "), answer_texts)
        if is_text and prompt.endswith(" "):
            return self._move_final_space(case, prompt, answer_starts)

        words = self._answers_lacking_a_space(case.prompt.name, prompt, answer_texts)
        all_lack_a_space = bool(words) and len(words) == len(answer_starts)
        if is_text and all_lack_a_space and all(self._space_is_separate_token(word) for word in words):
            return SpacedCase(_without_final_spaces(case), adds_space=True)
        case = _with_spaced_answers(case, words)
        # If the answers bring a space, one at the end of the counterfactual would make two.
        counterfactual = self._text_before_answer(case.counterfactual) if case.counterfactual else ""
        may_drop_space = counterfactual.endswith(" ") and not self._as_written
        if may_drop_space and (words or any(self._starts_with_space(part) for part in answer_starts)):
            case = _without_final_spaces(case)
        return SpacedCase(case)

    def tokenise(self, half: Example, *, adds_space: bool) -> Example:
        """Return a text prompt or counterfactual as tokens, ending in a space's token if `adds_space`."""
        if adds_space and not isinstance(half.value, Chat):
            with_space = replace(half, value=f"{half.value!s} ")
            return replace(half, value=self._preprocessor.tensor(with_space))
        tokens = self._preprocessor.tensor(half)
        if adds_space:  # A chat template may trim a message, so the space follows the template's text.
            space = tokens.new_tensor(self._preprocessor.answer_ids(" ", "toward"))
            tokens = torch.cat([tokens, space])
        return replace(half, value=tokens)

    def _move_final_space(self, case: Case, prompt: str, answer_starts: list[AnswerPart]) -> SpacedCase:
        """Move the space that ends a prompt onto its answers, unless the tokenizer has it as a separate token there.

        `answer_starts` are the parts of the answers that come straight after the prompt. One that starts with a space
        already doesn't get a second, unless the text is to be kept as written or the prompt ends in an indentation.
        """
        if not prompt.strip():
            return SpacedCase(case)
        ends_in_indentation = prompt[-2].isspace()
        may_drop_space = not self._as_written and not ends_in_indentation
        if not answer_starts:
            # Whatever follows takes the space, unless it may be a number and the tokenizer parts the two.
            has_digits = re.search(r"\d", prompt) is not None
            keeps_space = has_digits and self._space_is_separate_token("0")
            if may_drop_space:
                return SpacedCase(_without_final_spaces(case), adds_space=keeps_space)
            return SpacedCase(case)

        unspaced = [part for part in answer_starts if not self._starts_with_space(part)]
        if not (unspaced or may_drop_space):
            return SpacedCase(case)
        # A token's number is taken as it is, so the space can't become part of it.
        can_follow_space_token = (isinstance(part, int) or self._space_is_separate_token(part) for part in unspaced)
        if unspaced == answer_starts and all(can_follow_space_token):
            return SpacedCase(_without_final_spaces(case), adds_space=True)
        taking_space = unspaced if may_drop_space else answer_starts
        texts = [part for part in taking_space if isinstance(part, str)]
        if len(texts) < len(taking_space):
            raise DataError(
                f"The prompt of {case.prompt.name} ends in a space, which belongs to some of its answers, but can't be "
                "added to those that are token numbers. Remove the space, or give every answer as a text."
            )
        return SpacedCase(_with_spaced_answers(_without_final_spaces(case), texts))

    def _answers_lacking_a_space(self, name: str, prompt: str, answers: list[str]) -> list[str]:
        """Return the answers that need a space put before them. `name` is the example's, for messages."""
        if self._as_written:
            return []
        # Whoever lists both "Paris" and " Paris" means each as it is.
        candidates = [answer for answer in answers if f" {answer}" not in answers]
        return [answer for answer in candidates if self._needs_space(name, prompt, answer)]

    def _needs_space(self, name: str, prompt: str, answer: str) -> bool:
        """Return whether a space belongs between a prompt and an answer, and refuse if it could be meant either way."""
        gap = gap_by_characters(prompt, answer)
        if gap == "none":
            return False
        tokens = self._tokens_of(answer)
        if tokens and tokens == self._tokens_of(f" {answer}"):  # This tokenizer ignores the space.
            return False
        if is_name_after_keyword(prompt, answer):
            return True
        is_between_letters = is_letter(prompt[-1]) and is_letter(answer[0])
        if gap == "unclear" or (is_between_letters and self._may_be_one_word(prompt.split()[-1], answer)):
            ending = prompt[-_QUOTED_CHARACTERS:]
            raise DataError(
                f"The answer of {name} could be meant as {ending + answer!r} or as {f'{ending} {answer}'!r}. Pass "
                'separator="" (--separator) to join answers as they are written, or separator=" " to put a space '
                "before each. An answer that starts with a space needs neither."
            )
        return True

    def _may_be_one_word(self, last_word: str, answer: str) -> bool:
        """Return whether the prompt's last word and the answer might be one word, as "foot" and "ball" are.

        They might if they take fewer tokens joined than apart, or if the tokenizer knows the answer too poorly to tell.
        """
        word = answer.split()[0]
        alone = self._tokens_of(f" {word}")
        if alone is None or (not word.isascii() and len(alone) > 1):
            return True
        joined = self._tokens_of(f" {last_word}{word}")
        apart = self._tokens_of(f" {last_word} {word}")
        return joined is not None and apart is not None and len(joined) < len(apart)

    def _space_is_separate_token(self, answer: str) -> bool:
        """Return whether a space before an answer is a token of its own, as before a digit in Llama and Qwen."""
        spaced = self._tokens_of(f" {answer}")
        return spaced is not None and spaced[1:] == self._tokens_of(answer)

    def _starts_with_space(self, part: AnswerPart) -> bool:
        """Return whether an answer, which may be a token's number, starts with a space and so needs none added."""
        if isinstance(part, str):
            return part.startswith(" ")
        tokenizer = self._preprocessor.tokenizer
        return part < len(tokenizer) and vocabulary_texts(tokenizer, [part])[0].startswith(" ")

    def _tokens_of(self, text: str) -> list[int] | None:
        """Return a text's tokens after a prompt, to compare ways of spacing it. None if it can't be tokenised."""
        if text not in self._token_cache:
            try:
                self._token_cache[text] = self._preprocessor.answer_ids(text, "toward")
            except CentroidError:
                self._token_cache[text] = None
        return self._token_cache[text]

    def _text_before_answer(self, prompt: Example) -> str:
        """Return the text that an answer follows, or "" for an image. In a chat, it is the assistant's words so far."""
        if isinstance(prompt.value, Chat):
            return prompt.value.prefill
        if isinstance(prompt.value, str):
            return prompt.value
        if prompt.tokens is None:
            return ""
        return self._preprocessor.tokenizer.decode(prompt.tokens[-_DECODED_TOKENS:].tolist())


def _refuse_several_spaces(name: str, prompt: str, answers: list[str]) -> None:
    """Refuse a run of spaces between a prompt and its answer as a likely slip, unless it indents a line."""
    last_line = prompt.rpartition("\n")[2]
    if not last_line.strip():
        return
    if prompt.endswith("  ") or any(answer.startswith("  ") and answer.strip() for answer in answers):
        raise DataError(
            f"There are several spaces between the prompt of {name} and its answer. Leave one, or if they are meant, "
            'pass separator="" (--separator).'
        )


def _with_spaced_answers(case: Case, texts: list[str]) -> Case:
    """Return an example with a space put before each answer, or first part of an answer, that is one of `texts`."""
    spaced: dict[AnswerPart, str] = {text: f" {text}" for text in texts}
    if not spaced:
        return case
    toward = None if case.toward is None else with_first_parts(case.toward, spaced)
    versus = None if case.versus is None else with_first_parts(case.versus, spaced)
    return replace(case, toward=toward, versus=versus)


def _without_final_spaces(case: Case) -> Case:
    """Take any one final space off a prompt and its counterfactual, since most tokenizers join it to the answer."""
    counterfactual = None if case.counterfactual is None else _without_final_space(case.counterfactual)
    return replace(case, prompt=_without_final_space(case.prompt), counterfactual=counterfactual)


def _without_final_space(half: Example) -> Example:
    """Return a text, or a chat's unfinished reply, without one final space. Any other input is returned as it is."""
    if not isinstance(half.value, str):
        return half
    if not isinstance(half.value, Chat):
        return replace(half, value=half.value.removesuffix(" "))
    if not half.value.prefill.endswith(" "):
        return half
    *earlier, reply = json.loads(half.value)
    shortened_reply = reply | {"content": reply["content"][:-1]}
    return replace(half, value=Chat.of([*earlier, shortened_reply]) or half.value)
