"""Choosing the text that a circuit's knockout should leave alone, and splitting it between the fit and the report.

It is the user's `retain=`, or else the reference's data, or else the model's own text. What the user didn't ask for is
kept small, since every `find` and `evaluate` measures it.
"""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from typing import Any

from torch import nn

from lch_lens.circuits.fitting.ordinary_requests import ORDINARY_REQUESTS
from lch_lens.circuits.interventions.decoding import writes_text
from lch_lens.circuits.interventions.retained_text import (
    OWN_TEXT,
    RetainedRow,
    are_rows,
    read_examples,
    retained_rows,
    why_unmeasurable,
)
from lch_lens.data.example import Example, Source, Unpadded
from lch_lens.data.prompts import PromptPair, PromptSet
from lch_lens.data.sources import open_data
from lch_lens.errors import CentroidError, DataError, is_out_of_memory
from lch_lens.models import anatomy_of
from lch_lens.models.pretrained.preprocessing import context_of
from lch_lens.models.pretrained.tokens import Chat, bos_of, eos_of
from lch_lens.patching.prefix import CACHE_ERRORS
from lch_lens.reference.reference import Reference
from lch_lens.reference.sampled_texts import sample_texts
from lch_lens.tasks.pairs import key_of
from lch_lens.tasks.task_data import TaskData

_HELD_OUT_EVERY = 4
_MOST_EXAMPLES = 128
"""How many of the first examples of `retain=` are read."""

# Without `retain=`.
_N_REPORTED = 8
_N_FROM_REFERENCE = _HELD_OUT_EVERY * _N_REPORTED
_N_OWN_FITTED = 48
_REFERENCE_LENGTH = 32
_OWN_LENGTH = 16
"""The tokens in one of the model's own texts, or in its reply to a chat."""
_LONGEST_DEFAULT = 64
"""By position, the texts are made to reach past the task's prompts, up to this many tokens."""
_TOKENS_PAST_PROMPTS = 4


@dataclass(frozen=True)
class RetainRequest:
    """The arguments of a call that say what should be left alone."""

    retain: Any
    reference: Any
    """The data for means, which stands in for `retain`. Reading it doesn't use it up."""

    @classmethod
    def beside(cls, retain: Any, reference: Any) -> tuple[RetainRequest, Any]:
        """Return the request, and the reference to take means over in place of one that can be read only once."""
        if isinstance(reference, Reference):  # It has no texts.
            return cls(retain, None), reference
        source = open_data(reference) if isinstance(reference, Iterator) else reference
        if not (isinstance(source, Source) and source.is_single_use):
            return cls(retain, reference), reference
        remaining = source.read()
        first = list(islice(remaining, _N_FROM_REFERENCE))
        return cls(retain, source_of(first)), replace(source, read=partial(chain, first, remaining))

    def why_none(self, model: nn.Module, processor: Any) -> str | None:
        """Return why there is nothing to measure side effects on, or None if there is something."""
        reason = why_unmeasurable(anatomy_of(model))
        if reason is None and self.retain is None and self.reference is None:
            return _why_no_own_text(model, processor)
        return reason


@dataclass(frozen=True)
class RetainedSplit:
    """Retained text in two parts that share no example."""

    reported: Sequence[RetainedRow] = ()
    fitted: Sequence[RetainedRow] = ()
    fitted_keys: frozenset[int] = frozenset()
    """Digests of the fitted examples, by which later reports leave them out."""
    why_none: str | None = None
    """Why there are no rows, if there aren't."""


def source_of(examples: Sequence[Example]) -> Source:
    """Return examples that have been read already as data that any function takes."""
    return Source(partial(iter, examples), len(examples))


def text_to_report(data: TaskData, request: RetainRequest, fitted_keys: Collection[int] = ()) -> RetainedSplit:
    """Return retained text for a report alone. Only what the user passed as `retain=` is ever refused.

    Args:
        fitted_keys: Digests of the examples that the circuit was fitted on, which are left out.
    """
    reason = request.why_none(data.units.anatomy.model, data.preprocessor.known_tokenizer)
    if reason is not None and request.retain is None:
        return RetainedSplit(why_none=reason)
    choose = partial(_Chooser(data, request).for_report, fitted_keys)
    return data.processes.run_in_first(choose if request.retain is not None else partial(_or_reason, choose))


def text_to_fit(data: TaskData, request: RetainRequest) -> RetainedSplit:
    """Return retained text of which a part is to be fitted on, if there is any. Refuse text that wouldn't do."""
    return data.processes.run_in_first(_Chooser(data, request).for_fit)


def why_out_of_reach(data: TaskData, rows: Sequence[RetainedRow], last_position: int) -> str | None:
    """Return why rows can't show what units by position do, up to `last_position`; or None if they can."""
    if rows[0].n_prompt is None:
        return None
    model = data.units.anatomy.model
    counts_positions = data.units.by_position or data.baseline_name == "position_mean"
    bos = bos_of(model, data.preprocessor.known_tokenizer)
    has_bos = data.has_bos
    if counts_positions and has_bos is not None and any((row.tokens[0] == bos) != has_bos for row in rows):
        return "the retained texts and the prompts differ in their BOS token, so their positions don't correspond"
    longest = max(len(row.tokens) for row in rows)
    if data.units.by_position and longest < last_position + 2 and longest != context_of(model):
        return f"no retained text goes on past position {last_position}"
    return None


def failure_in_words(error: Exception) -> str:
    """Return why text that the user didn't ask for couldn't be run. Lack of memory is raised again."""
    if is_out_of_memory(error):
        raise error
    return f"the model couldn't be run on ordinary text ({str(error).partition(chr(10))[0].rstrip('.')})"


def _or_reason(choose: partial[RetainedSplit]) -> RetainedSplit:
    """Return the chosen text, or why there is none. A user's hook may be written for the task's own prompts."""
    try:
        return choose()
    except (CentroidError, *CACHE_ERRORS) as error:
        return RetainedSplit(why_none=failure_in_words(error))


def _cannot_spare(reason: str) -> CentroidError:
    """Return the refusal of a fit whose retained text wouldn't show the damage."""
    return CentroidError(f'goal="remove" is fitted to spare other text, but {reason}. Give other texts as retain=.')


def _why_no_own_text(model: nn.Module, tokenizer: Any) -> str | None:
    """Return why a model can't write text from nothing, or None if it can."""
    if writes_text(anatomy_of(model)) and (bos_of(model, tokenizer), eos_of(model, tokenizer)) != (None, None):
        return None
    return "this model writes no text of its own, and retain= gave no data"


class _Chooser:
    """Reads or writes one call's retained text, tokenised as the task's prompts are."""

    def __init__(self, data: TaskData, request: RetainRequest) -> None:
        self._data = data
        self._request = request
        self._preprocessor = copy.copy(data.preprocessor)

    def for_report(self, fitted_keys: Collection[int]) -> RetainedSplit:
        """Return the examples that weren't fitted on."""
        examples = [example for example in self._given_examples() if key_of(example) not in fitted_keys]
        if self._request.retain is not None:
            if not examples:
                return RetainedSplit(why_none="the circuit was fitted on all of retain=")
            return RetainedSplit(self._rows_of(examples))
        if examples:
            return RetainedSplit(self._rows_of(examples[:_N_REPORTED]))
        reason = _why_no_own_text(self._preprocessor.anatomy.model, self._preprocessor.known_tokenizer)
        return RetainedSplit(why_none=reason) if reason else RetainedSplit(self._own_rows(_N_REPORTED))

    def for_fit(self) -> RetainedSplit:
        """Return the text in two parts. Of the user's data, every fourth example from the first is held out."""
        split = self._split(self._given_examples()) or self._own_split()
        reason = why_out_of_reach(self._data, split.fitted, self._data.n_positions - 1) if split.fitted else None
        if reason is not None:
            raise _cannot_spare(reason)
        return split

    def _split(self, examples: Sequence[Example]) -> RetainedSplit | None:
        """Split the user's examples, with copies of one on the same side. None if the reference has too few."""
        keys = [key_of(example) for example in examples]
        fitted_keys = frozenset(keys) - frozenset(keys[::_HELD_OUT_EVERY])
        if not fitted_keys and self._request.retain is not None:
            raise DataError("retain= needs several different examples: some to fit on, and some for the report.")
        if not fitted_keys:
            return None
        reported = [example for example, key in zip(examples, keys, strict=True) if key not in fitted_keys]
        fitted = [example for example, key in zip(examples, keys, strict=True) if key in fitted_keys]
        return RetainedSplit(self._rows_of(reported), self._rows_of(fitted), fitted_keys)

    def _own_split(self) -> RetainedSplit:
        """Return the model's own text in two parts. Its first rows are those of any other report."""
        reason = _why_no_own_text(self._preprocessor.anatomy.model, self._preprocessor.known_tokenizer)
        if reason is not None:
            return RetainedSplit(why_none="the reference has too few examples besides the task's prompts")
        try:
            rows = self._own_rows(_N_REPORTED + _N_OWN_FITTED)
        except CACHE_ERRORS as error:
            raise _cannot_spare(failure_in_words(error)) from error
        fitted = rows[_N_REPORTED:]
        return RetainedSplit(rows[:_N_REPORTED], fitted, frozenset(key_of(row.example) for row in fitted))

    @property
    def _given(self) -> Any:
        """The user's data, or None."""
        return self._request.reference if self._request.retain is None else self._request.retain

    def _given_examples(self) -> list[Example]:
        """Return the first examples of `retain=`, or else those of the reference that aren't the task's prompts."""
        if are_rows(self._request.retain):
            return [row.example for row in self._request.retain]
        if self._request.retain is not None:
            return list(islice(read_examples(self._preprocessor, self._given), _MOST_EXAMPLES))
        if self._given is None:
            return []
        source = self._given if isinstance(self._given, PromptSet) else open_data(self._given)
        prompts = {key for pair in self._data.pairs for key in (pair.keys[0], *pair.text_keys[:1])}
        examples = islice(read_examples(self._preprocessor, source), _N_FROM_REFERENCE)
        return [example for example in examples if key_of(example) not in prompts]

    def _rows_of(self, examples: Sequence[Example]) -> list[RetainedRow]:
        """Return some of the user's examples as rows. A reference's are cut short."""
        if are_rows(self._request.retain):
            keys = set(map(key_of, examples))
            return [row for row in self._request.retain if key_of(row.example) in keys]
        given: Source | PromptSet[PromptPair] = source_of(examples)
        if isinstance(self._given, PromptSet):  # In a task, a chat's last turn is left open.
            given = PromptSet([PromptPair(prompt=example, counterfactual=None) for example in examples])
        lengths = {}
        if self._request.retain is None:
            lengths = {"max_tokens": self._long_enough(_REFERENCE_LENGTH), "max_new_tokens": _OWN_LENGTH}
        rows = list(retained_rows(self._preprocessor, given, batch_size=self._data.batch_size, **lengths))
        if not rows:
            raise DataError("The retained texts have one token each, so there is nothing to predict. Pass longer ones.")
        return rows

    def _own_rows(self, count: int) -> list[RetainedRow]:
        """Return up to `count` rows that the model writes: replies if the task's prompts are chats, and else texts."""
        if isinstance(self._data.pairs[0].case.prompt.value, Chat) and (chats := self._ordinary_chats()):
            given = source_of(chats[:count])
            batch_size = self._data.batch_size
            return list(retained_rows(self._preprocessor, given, max_new_tokens=_OWN_LENGTH, batch_size=batch_size))
        texts = sample_texts(self._preprocessor, seed=0, n_texts=count, length=self._long_enough(_OWN_LENGTH))
        if self._data.has_bos is False:
            texts = texts[:, 1:]
        return [RetainedRow(Unpadded(text, f"own text {index}"), 1, OWN_TEXT) for index, text in enumerate(texts)]

    def _ordinary_chats(self) -> list[Example]:
        """Return a chat for each ordinary request, or none if the model's context has no room for their replies."""
        chats = [Chat.of([{"role": "user", "content": request}]) for request in ORDINARY_REQUESTS]
        examples = [Example(chat, "an ordinary chat") for chat in chats if chat is not None]
        longest = max(len(self._preprocessor.tokens(chat)) for chat in chats if chat is not None)
        context = context_of(self._preprocessor.anatomy.model)
        return examples if context is None or longest + _OWN_LENGTH <= context else []

    def _long_enough(self, length: int) -> int:
        """Return `length`, or more if texts need that to reach the positions of the task's units."""
        if not self._data.units.by_position:
            return length
        return max(length, min(self._data.n_positions + _TOKENS_PAST_PROMPTS, _LONGEST_DEFAULT))
