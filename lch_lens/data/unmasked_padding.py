"""Taking the padding off prompts that were given as rows of tokens, without an attention mask.

A pad token that is never text is simply taken off. But many models pad with their BOS or end-of-text token, which a
prompt may really start or end with. All the rows together tell which it is. A tokenizer pads only up to its longest
text, so padding leaves some row untouched, while a real token is in every row once. Any other pattern is refused.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Literal

from lch_lens.calls import warn
from lch_lens.data.batching import Preprocessor
from lch_lens.data.example import Example, Unpadded
from lch_lens.data.prompts import AnyPromptPair, PromptSet
from lch_lens.errors import DataError
from lch_lens.models.pretrained.origin import config_of
from lch_lens.models.pretrained.tokens import bos_of

_Side = Literal["start", "end"]
_Rows = list[list[int]]
_GIVE_A_MASK = 'To say which tokens are real, give Task {"input_ids": tokens, "attention_mask": mask} as its prompts.'


@dataclass(frozen=True)
class _PadToken:
    """The token that pads a model's rows."""

    token: int
    is_bos: bool
    """Whether it is also the model's BOS token."""
    can_be_text: bool
    """Whether it can also be a real token, as a BOS or an end-of-text token can."""

    def run_length(self, row: Sequence[int], side: _Side) -> int:
        """Return how many pad tokens in succession a row of tokens has at one `side`. Each may be padding, or text."""
        tokens = row if side == "start" else reversed(row)
        return len(list(takewhile(lambda token: token == self.token, tokens)))


def without_padding(prompts: PromptSet[AnyPromptPair], preprocessor: Preprocessor) -> Sequence[AnyPromptPair]:
    """Return a prompt set's examples, with any padding taken off both ends of each prompt and counterfactual.

    If the token that was taken off could also have been text, this warns.
    """
    prompt_rows = _unmasked_rows([case.prompt for case in prompts._all_cases])
    counterfactual_rows = _unmasked_rows([case.counterfactual for case in prompts._all_cases])
    groups = [rows for rows in (prompt_rows, counterfactual_rows) if rows]
    pad = _pad_token_of(preprocessor) if groups else None
    if pad is None:
        return prompts._cases

    trimmer = _Trimmer(pad, _count_real_pad_tokens(groups, pad, "start"), _count_real_pad_tokens(groups, pad, "end"))
    cases = []
    for case in prompts._cases:
        prompt = trimmer.trim(case.prompt)
        counterfactual = None if case.counterfactual is None else trimmer.trim(case.counterfactual)
        cases.append(replace(case, prompt=prompt, counterfactual=counterfactual))
    if trimmer.shortened and pad.can_be_text:
        first, *others = trimmer.shortened
        where = f"{first} and others" if others else first
        warn(
            f"Token {pad.token} at the ends of {where} is taken as padding, since it only fills rows up to the longest "
            f"one. It can also be text. {_GIVE_A_MASK}"
        )
    return cases


class _Trimmer:
    """Takes the padding off rows of tokens, and lists in `shortened` the names of the examples that had any."""

    def __init__(self, pad: _PadToken, real_at_start: int, real_at_end: int) -> None:
        """`real_at_start` and `real_at_end` are how many pad tokens at each end of a row are text, and so stay."""
        self._pad = pad
        self._real_at_start = real_at_start
        self._real_at_end = real_at_end
        self.shortened: list[str] = []

    def trim(self, example: Example) -> Example:
        """Return an example without its padding. A text, an image or a row that came with a mask is left as it is."""
        if example.tokens is None or isinstance(example, Unpadded):
            return example
        row = example.tokens.tolist()
        pads_at_start = self._pad.run_length(row, "start")
        if pads_at_start == len(row):  # A prompt may be only BOS.
            kept = example.tokens[:1]
        else:
            start = max(0, pads_at_start - self._real_at_start)
            stop = len(row) - max(0, self._pad.run_length(row, "end") - self._real_at_end)
            kept = example.tokens[start:stop]
        if len(kept) < len(row):
            self.shortened.append(example.name)
        return replace(example, value=kept)


def _unmasked_rows(examples: Sequence[Example | None]) -> _Rows:
    """Return the tokens of the examples that may hold padding: the ones that were given as tokens, without a mask."""
    unmasked = (example for example in examples if example is not None and not isinstance(example, Unpadded))
    return [example.tokens.tolist() for example in unmasked if example.tokens is not None]


def _pad_token_of(preprocessor: Preprocessor) -> _PadToken | None:
    """Return the token that this model's rows are likely padded with, or None if it has no candidate."""
    model = preprocessor.anatomy.model
    tokenizer = preprocessor.find_tokenizer()
    sources = (tokenizer, config_of(model))
    end_tokens = _special_tokens(sources, "eos_token_id")
    # Where there is no pad token, people pad with the end of text.
    candidates = _special_tokens(sources, "pad_token_id") + end_tokens
    if not candidates:
        return None
    token = candidates[0]
    is_bos = token == bos_of(model, tokenizer)
    return _PadToken(token, is_bos, can_be_text=is_bos or token in end_tokens)


def _special_tokens(sources: Sequence[object], attribute: str) -> list[int]:
    """Return the ids in a tokenizer's and a config's `attribute`, such as "eos_token_id": one id, a list or None."""
    tokens = []
    for source in sources:
        value = getattr(source, attribute, None)
        values = value if isinstance(value, list) else [value]
        tokens += [token for token in values if isinstance(token, int)]
    return tokens


def _count_real_pad_tokens(groups: Sequence[_Rows], pad: _PadToken, side: _Side) -> int:
    """Return how many pad tokens at one end of each prompt are real, as a BOS is: 0 or 1. Refuse if it is unclear.

    Args:
        groups: The prompts' rows and the counterfactuals' rows, which may have been padded together or apart.
        pad: The pad token.
        side: Which end of the rows to look at.
    """
    if not pad.can_be_text:
        return 0
    rows_with_text = [row for rows in groups for row in rows if set(row) != {pad.token}]
    run_lengths = {pad.run_length(row, side) for row in rows_with_text}
    if run_lengths <= {0}:
        return 0
    if run_lengths == {1}:
        return 1

    may_be_bos = pad.is_bos and side == "start"
    may_be_padded = all(len({len(row) for row in rows}) == 1 for rows in groups)  # Padding makes lengths equal.
    if may_be_padded:
        # The longest text of a group has no padding, so the group's shortest run is all text.
        shortest_runs = {min(pad.run_length(row, side) for row in rows) for rows in groups}
        if shortest_runs == {0}:
            return 0
        if may_be_bos and shortest_runs == {1}:
            return 1
    elif may_be_bos and max(run_lengths) == 1:  # Some of the prompts have a BOS, and others don't.
        return 1
    raise DataError(
        f"Rows of this task {side} with token {pad.token}, which pads this model's rows but can also be text. Which it "
        f"is here can't be told. {_GIVE_A_MASK}"
    )
